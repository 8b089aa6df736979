"""Curves over ranks beside the ideal line, and where a run's time went."""

from __future__ import annotations

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from fabrepro.claims.samples import metric_interval
from fabrepro.report.plots.gallery import COLOURS, GREY, MARKERS, Drawing, panels, wrapped
from fabrepro.report.plots.scales import lay_out_x, plain_numbers
from fabrepro.study.units import Quantity
from fabrepro.workloads.seam import Metric

Repeats = Mapping[int, Sequence[float]]  # by ranks
_PART_COLOURS = (
    COLOURS[1],
    COLOURS[4],
    COLOURS[0],
    COLOURS[5],
    COLOURS[2],
    COLOURS[3],
    "#f0e442",
    "#000000",
    "#b0b5bb",
)


@dataclass(frozen=True)
class Panel:
    title: str
    unit: str
    results: Mapping[Metric, Repeats]
    # Lines that are not data, by name.
    modelled: Mapping[str, Mapping[int, float]] = field(default_factory=dict)


def curves(shown: Sequence[Panel], label: str, origin: str, is_log: bool = False) -> Drawing:
    figure, all_axes = _panels(len(shown))
    rows: list[dict[str, object]] = []
    for axes, panel in zip(all_axes, shown, strict=True):
        sizes = sorted({size for repeats in panel.results.values() for size in repeats})
        lay_out_x(axes, panel.unit, [Quantity(float(size), "number") for size in sizes])
        first = next(iter(panel.results))
        scale = 100 if first.kind == "fraction" else 1
        for number, (name, line) in enumerate(panel.modelled.items()):
            ys = [scale * value for value in line.values()]
            axes.plot(list(line), ys, ("--", ":")[number], color=(GREY, "black")[number], lw=1.1, label=name)
            rows += [_row(panel, size, first, value, f"modelled: {name}") for size, value in line.items()]
        for number, (metric, repeats) in enumerate(panel.results.items()):
            found = {size: metric_interval(values) for size, values in repeats.items()}
            bars = {size: each for size, each in found.items() if len(repeats[size]) > 1}
            ends = [scale * each.low for each in bars.values()], [scale * each.high for each in bars.values()]
            axes.vlines(list(bars), *ends, COLOURS[number], lw=1)
            estimates = [scale * each.estimate for each in found.values()]
            axes.plot(
                list(found),
                estimates,
                color=COLOURS[number],
                marker=MARKERS[number],
                ms=4,
                lw=1.2,
                label=metric.label,
            )
            rows += [_row(panel, size, metric, v, origin) for size, values in repeats.items() for v in values]
        if is_log and axes.get_xscale() == "log":
            axes.set_yscale("log")
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        else:
            axes.set_ylim(0, 1.08 * axes.get_ylim()[1])
        axes.set(title=wrapped(panel.title, 38), ylabel=label + " (%)" * (scale > 1))
        plain_numbers(axes.yaxis)
        axes.grid(axis="y")
    # One scale, since the panels are there to be compared.
    top = max(axes.get_ylim()[1] for axes in all_axes)
    for axes in all_axes:
        axes.set_ylim(top=top)
    _legend(figure, all_axes)
    return Drawing(figure, "Markers are each cell's typical run, and bars any 95% interval.", rows)


def breakdown(shown: Sequence[Panel], parts: Sequence[Metric], origin: str) -> Drawing:
    figure, all_axes = _panels(len(shown))
    rows: list[dict[str, object]] = []
    for axes, panel in zip(all_axes, shown, strict=True):
        sizes = sorted({size for repeats in panel.results.values() for size in repeats})
        below = [0.0] * len(sizes)
        for metric, repeats in panel.results.items():
            means = [100 * statistics.fmean(repeats.get(size, [0])) for size in sizes]
            colour = _PART_COLOURS[parts.index(metric) % len(_PART_COLOURS)]
            axes.bar(range(len(sizes)), means, 0.75, below, color=colour, label=metric.part, linewidth=0)
            below = [a + b for a, b in zip(below, means, strict=True)]
            rows += [_row(panel, size, metric, v, origin) for size, values in repeats.items() for v in values]
        axes.set_xticks(
            range(len(sizes)), list(map(str, sizes)), rotation=90 * (len(sizes) * len(shown) > 16)
        )
        axes.set(
            title=wrapped(panel.title, 38), xlabel=panel.unit, ylabel="share of the time (%)", ylim=(0, 100)
        )
    _legend(figure, all_axes)
    return Drawing(figure, "Each part is the mean over ranks and repeats.", rows)


def _panels(count: int) -> tuple[Figure, list[Axes]]:
    return panels(count, 4, *{1: (6.5, 3.3), 2: (4.8, 3.0), 3: (3.6, 2.7)}.get(count, (2.75, 2.4)))


def _row(panel: Panel, size: int, metric: Metric, value: float, origin: str) -> dict[str, object]:
    return {"curve": panel.title, panel.unit: size, "metric": metric.column, "value": value, "origin": origin}


def _legend(figure: Figure, all_axes: Sequence[Axes]) -> None:
    named = {
        text: handle
        for axes in all_axes
        for handle, text in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    figure.legend(named.values(), named, loc="outside upper center", ncols=len(named), columnspacing=1.2)
