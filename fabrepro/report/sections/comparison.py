"""Cell by cell against the published data."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from fabrepro.claims.findings import CLOSE, Findings, Pair, agreement, cell_pairs
from fabrepro.core.text import count
from fabrepro.plan.cell import label
from fabrepro.record.published import DataSet
from fabrepro.report.blocks import Block, Folded, Heading, Paragraph, Table, table
from fabrepro.report.figures import COLOURS, GREY, MARKERS, Drawing, Gallery, panels, plain_numbers, with_unit
from fabrepro.study.units import show
from fabrepro.workloads.base import Metric


# MERGED: Measured cell means against published ones.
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


def blocks(findings: Findings, gallery: Gallery) -> Iterator[Block]:
    if findings.data_sets:
        yield Heading(2, "Against the published data")
    for number, data in enumerate(findings.data_sets, 1):
        about = data.about
        yield Heading(3, about.label)
        source = f"Published by {about.credit}, in github.com/{about.repository} at {about.commit[:12]}."
        yield Paragraph(source, tone="aside")
        if data.missing:
            hint = "No verdict depends on it. The next report tries again."
            yield Paragraph(f"This data could not be had: {data.missing}. {hint}", tone="warning")
        else:
            yield from _compare(findings, data, f"comparison-{number}", gallery)


def _compare(findings: Findings, data: DataSet, name: str, gallery: Gallery) -> Iterator[Block]:
    compared = [
        (metric, found)
        for metric in findings.metrics.values()
        if metric.headline and (found := cell_pairs(findings.plan, findings.evidence, data, metric))
    ]
    if not compared:
        yield Paragraph("None of its cells was run here as the study has it, so there is nothing to compare.")
        return
    header = ["Cell means of", "Cells", "Median difference", f"Within {CLOSE:.0%}", "Largest difference"]
    yield Table(header, [row for metric, found in compared for row in _agreements(metric, found)])
    apart = data.about.apart
    if apart and any(pair.apart for _, found in compared for pair in found):
        yield Paragraph(apart.says, f"Set apart: {apart.where.text}.", "warning")
    origin = f"{gallery.measured} Published: {data.about.label}, by {data.about.credit}."
    yield gallery.add(name, draw(compared, origin, findings.provenance))
    for metric, found in compared:
        far = sorted((p for p in found if abs(p.difference) > CLOSE), key=lambda p: -abs(p.difference))
        rows = [
            [
                label(pair.cell.values),
                *(show(mean, metric.kind, 4) for mean in (pair.measured, pair.published)),
                _signed(pair.difference),
                "set apart" * pair.apart,
            ]
            for pair in far
        ]
        if rows:
            summary = f"{count(len(rows), 'cell')} more than {CLOSE:.0%} off in {metric.title}"
            yield Folded(
                summary,
                table(
                    ["Cell", findings.provenance.capitalize(), "Published", "Difference", ""],
                    rows,
                    300,
                    "comparison.csv",
                ),
            )


def _agreements(metric: Metric, found: Sequence[Pair]) -> Iterator[list[str]]:
    parts = {"all": found}
    if apart := [pair for pair in found if pair.apart]:
        parts |= {"set apart": apart, "the rest": [pair for pair in found if not pair.apart]}
    for name, part in parts.items():
        if part:
            each = agreement(part)
            close = f"{each.close} of {each.cells}"
            yield [metric.title, name, show(each.median, "fraction", 2), close, _signed(each.largest)]


def _signed(share: float) -> str:
    return "published is 0" if share == float("inf") else f"{share:+.1%}"
