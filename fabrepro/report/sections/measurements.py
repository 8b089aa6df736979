"""What was measured: the study's own figures, the default plots and each cell's numbers."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

from fabrepro.claims.intervals import metric_interval
from fabrepro.claims.reasons import show_interval
from fabrepro.plan.cell import Cell, label, matching
from fabrepro.report.blocks import Block, Folded, Heading, Paragraph, count, table
from fabrepro.report.findings import Findings
from fabrepro.report.plots import cells as plot
from fabrepro.report.plots.gallery import Gallery
from fabrepro.workloads.seam import Metric

_MOST_ROWS_IN_VIEW = 24


def blocks(findings: Findings, gallery: Gallery) -> list[Block]:
    return [
        Heading(2, "Measurements"),
        *_asked_for(findings, gallery),
        *_by_default(findings, gallery),
        *_numbers(findings),
    ]


def _asked_for(findings: Findings, gallery: Gallery) -> Iterator[Block]:
    plan = findings.plan
    for number, figure in enumerate(plan.source.study.figures, 1):
        metric, name = findings.metrics[plot.metric_of(figure)], figure.name or f"figure-{number}"
        points = [
            point
            for point in _points(findings, matching(figure.where, plan.cells, plan.known_names), metric)
            if all(swept in point.values for swept in plot.swept_in(figure))
        ]
        if not points:
            yield Paragraph(f"The figure '{figure.title or name}' has no valid runs to show.", tone="aside")
            continue
        drawing = plot.draw(figure, points, metric)
        title = figure.title.rstrip(".") or metric.label.capitalize()
        where = f", where {figure.where.text}" if figure.where else ""
        yield gallery.add(name, replace(drawing, caption=f"{title}{where}. {drawing.caption}"))


def _by_default(findings: Findings, gallery: Gallery) -> Iterator[Block]:
    experiments = list(dict.fromkeys(cell.experiment for cell in findings.plan.cells))
    for experiment in experiments:
        cells = [cell for cell in findings.plan.cells if cell.experiment == experiment]
        for metric in findings.metrics.values():
            if metric.headline and (points := _points(findings, cells, metric)):
                drawing = plot.draw(plot.default_figure(points, metric), points, metric)
                title, name = metric.label.capitalize(), metric.name
                if len(experiments) > 1:
                    title, name = f"{title} in the experiment {experiment}", f"{experiment}-{name}"
                yield gallery.add(name, replace(drawing, caption=f"{title}. {drawing.caption}"))


def _points(findings: Findings, cells: Iterable[Cell], metric: Metric) -> list[plot.Point]:
    tried = (cell for cell in cells if cell.id in findings.evidence)
    points = (plot.Point(cell, findings.evidence[cell.id].values(metric.column)) for cell in tried)
    return [point for point in points if point.repeats]


def _numbers(findings: Findings) -> Iterator[Block]:
    metrics = [metric for metric in findings.metrics.values() if metric.headline]
    cells = [cell for cell in findings.plan.cells if cell.id in findings.evidence]
    several = len({cell.experiment for cell in cells}) > 1
    header = ["Cell", "Repeats", *(f"{metric.label.capitalize()} (95% interval)" for metric in metrics)]
    rows = [
        [
            f"{cell.experiment}: " * several
            + label(cell.values)
            + " (flagged)" * findings.evidence[cell.id].is_flagged,
            str(len(findings.evidence[cell.id].by_repeat)),
            *(
                show_interval(metric_interval(findings.evidence[cell.id].values(m.column)), m.kind)
                for m in metrics
            ),
        ]
        for cell in cells
    ]
    numbers = table(header, rows, 1000, "cells.csv")
    if len(rows) > _MOST_ROWS_IN_VIEW:
        yield Folded(f"The numbers for {count(len(rows), 'cell')}", numbers)
    elif rows:
        yield from numbers
    yield Paragraph("cells.csv has each cell's interval, and runs.csv each run.", tone="aside")
