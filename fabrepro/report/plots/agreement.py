"""Measured cell means against published ones."""

from __future__ import annotations

from collections.abc import Sequence

from fabrepro.claims.agreement import Pair
from fabrepro.report.plots.gallery import COLOURS, GREY, MARKERS, Drawing, panels
from fabrepro.report.plots.scales import plain_numbers, with_unit
from fabrepro.workloads.seam import Metric


def draw(compared: Sequence[tuple[Metric, Sequence[Pair]]], origin: str, ours: str) -> Drawing:
    figure, all_axes = panels(len(compared), 3, 4.6 if len(compared) < 3 else 3.7, 3.9)
    for axes, (metric, pairs) in zip(all_axes, compared, strict=True):
        means = [mean for pair in pairs for mean in (pair.measured, pair.published)]
        title, size = with_unit(metric.title, means, metric.kind)
        positive = [mean / size for mean in means if mean > 0] or [1.0]
        limits = (min(positive) / 1.5 if min(means) > 0 else -0.2 * min(positive), 1.5 * max(positive))
        for set_scale in (axes.set_xscale, axes.set_yscale):
            if min(means) > 0:
                set_scale("log")
            else:
                set_scale("symlog", linthresh=10 ** len(str(int(min(positive)))))
        axes.plot(limits, limits, color=GREY, linewidth=0.8, label="equal")
        for number, (apart, name) in enumerate(((False, "cell"), (True, "cell set apart"))):
            if chosen := [pair for pair in pairs if pair.apart == apart]:
                places = [
                    [pair.published / size for pair in chosen],
                    [pair.measured / size for pair in chosen],
                ]
                axes.plot(*places, MARKERS[number], color=COLOURS[number], ms=3.5, alpha=0.65, label=name)
        axes.set(xlim=limits, ylim=limits, xlabel=f"published {title}", ylabel=f"{ours} {title}")
        plain_numbers(axes.xaxis)
        plain_numbers(axes.yaxis)
        axes.legend(loc="upper left")
    rows = [
        {
            **pair.cell.columns,
            "metric": metric.column,
            "measured_mean": pair.measured,
            "published_mean": pair.published,
        }
        for metric, pairs in compared
        for pair in pairs
    ]
    return Drawing(figure, f"Each cell's mean, {ours} against published, on log scales.", rows, origin)
