"""Compare each cell's mean with the published data."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from fabrepro.claims.findings import CLOSE_SHARE, Findings, Pair, agreement, cell_pairs
from fabrepro.core.text import count
from fabrepro.plan.cell import label
from fabrepro.record.published import DataSet
from fabrepro.report.blocks import Block, Folded, Heading, Paragraph, Table, aside, truncated_table
from fabrepro.report.figures import COLOURS, GREY, MARKERS, Drawing, Gallery, panels, plain_numbers, with_unit
from fabrepro.study.units import show
from fabrepro.workloads.base import Metric


def blocks(findings: Findings, gallery: Gallery) -> Iterator[Block]:
    """Yield the comparison with each published data set, or the reason why there is none."""
    if findings.data_sets:
        yield Heading(2, "Against the published data")
    for number, data in enumerate(findings.data_sets, 1):
        about = data.about
        yield Heading(3, about.label)
        yield aside(f"Published by {about.credit}, in github.com/{about.repository} at {about.commit[:12]}.")
        if data.missing:
            hint = "No verdict depends on it. The next report tries to get it again."
            yield Paragraph(f"This data could not be had: {data.missing}. {hint}", tone="warning")
        else:
            yield from _compare(findings, data, f"comparison-{number}", gallery)


def _compare(findings: Findings, data: DataSet, name: str, gallery: Gallery) -> Iterator[Block]:
    """Yield a summary, a figure and the cells that differ most, for the headline metrics of one data set."""
    compared = [
        (metric, pairs)
        for metric in findings.metrics.values()
        if metric.headline and (pairs := cell_pairs(findings.plan, findings.evidence, data, metric))
    ]
    if not compared:
        yield Paragraph("None of its cells was run here with the study's settings, so nothing is compared.")
        return
    header = [
        "Mean of",
        "Cells",
        "Median difference",
        f"Cells within {CLOSE_SHARE:.0%}",
        "Largest difference",
    ]
    yield Table(header, [row for metric, pairs in compared for row in _agreement_rows(metric, pairs)])
    apart = data.about.apart
    if apart and any(pair.apart for _, pairs in compared for pair in pairs):
        yield Paragraph(apart.says, f"Set apart: {apart.where.text}.", "warning")
    origin = f"{gallery.origin} Published: {data.about.label}, by {data.about.credit}."
    yield gallery.add(name, _draw(compared, origin, findings.provenance))
    header = ["Cell", findings.provenance.capitalize(), "Published", "Difference", ""]
    for metric, pairs in compared:
        rows = []
        far = [pair for pair in pairs if abs(pair.difference) > CLOSE_SHARE]
        for pair in sorted(far, key=lambda pair: -abs(pair.difference)):
            means = [show(mean, metric.kind, 4) for mean in (pair.measured, pair.published)]
            remark = "set apart" if pair.apart else ""
            rows.append([label(pair.cell.values), *means, _signed(pair.difference), remark])
        if rows:
            summary = (
                f"{count(len(rows), 'cell')} with a difference of over {CLOSE_SHARE:.0%} in {metric.title}"
            )
            yield Folded(summary, truncated_table(header, rows, 300, "comparison.csv"))


def _agreement_rows(metric: Metric, pairs: Sequence[Pair]) -> Iterator[list[str]]:
    """Yield a row for all cells and, if the study sets some apart, one for those and one for the rest."""
    parts = {"all": pairs}
    if apart := [pair for pair in pairs if pair.apart]:
        parts |= {"set apart": apart, "the rest": [pair for pair in pairs if not pair.apart]}
    for name, part in parts.items():
        if part:
            agreed = agreement(part)
            close = f"{agreed.close} of {agreed.cells}"
            yield [metric.title, name, show(agreed.median, "fraction", 2), close, _signed(agreed.largest)]


def _signed(share: float) -> str:
    return "the published mean is 0" if share == float("inf") else f"{share:+.1%}"


def _draw(compared: Sequence[tuple[Metric, Sequence[Pair]]], origin: str, ours: str) -> Drawing:
    """Plot each cell's mean against the published one. `ours` is a word such as "measured"."""
    figure, all_axes = panels(len(compared), 3, 4.6 if len(compared) < 3 else 3.7, 3.9)
    rows = []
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
                xs, ys = [pair.published / size for pair in chosen], [pair.measured / size for pair in chosen]
                axes.plot(xs, ys, MARKERS[number], color=COLOURS[number], ms=3.5, alpha=0.65, label=name)
        axes.set(xlim=limits, ylim=limits, xlabel=f"published {title}", ylabel=f"{ours} {title}")
        plain_numbers(axes.xaxis)
        plain_numbers(axes.yaxis)
        axes.legend(loc="upper left")
        for pair in pairs:
            both = {"measured_mean": pair.measured, "published_mean": pair.published}
            rows.append({**pair.cell.columns, "metric": metric.column, **both})
    caption = f"Each point is one cell: its {ours} mean against its published mean, on log scales."
    return Drawing(figure, caption, rows, origin)
