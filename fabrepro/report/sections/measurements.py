"""What was measured: the study's own figures, the default plots and each cell's numbers."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from fabrepro.claims.findings import Findings
from fabrepro.claims.intervals import metric_interval
from fabrepro.claims.reasons import show_interval
from fabrepro.core.text import count
from fabrepro.plan.cell import Cell, label, matching
from fabrepro.plan.scope import Group, gather
from fabrepro.record.tables import series_of_run
from fabrepro.report import plot_cells as plot
from fabrepro.report.blocks import Block, Folded, Heading, Paragraph, Table, capital, table
from fabrepro.report.datafiles import group_columns
from fabrepro.report.figures import Drawing, Gallery
from fabrepro.study import analysis
from fabrepro.study.claim import Measure
from fabrepro.study.model import Figure, Prediction
from fabrepro.study.units import Kind, show
from fabrepro.workloads.base import Metric, samples_of

_MAX_ROWS_IN_VIEW = 24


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
        if figure.kind == "series":
            continue
        cells, name = matching(figure.where, plan.cells, plan.known_names), figure.name or f"figure-{number}"
        if found := _draw(findings, figure, cells):
            drawing, title = found
            where = f", where {figure.where.text}" if figure.where else ""
            caption = f"{figure.title.rstrip('.') or title}{where}. {drawing.caption}"
            yield gallery.add(name, replace(drawing, caption=caption))
        else:
            yield Paragraph(f"The figure '{figure.title or name}' has no valid runs to show.", tone="aside")


def _by_default(findings: Findings, gallery: Gallery) -> Iterator[Block]:
    plan, study = findings.plan, findings.plan.source.study
    wheres = [f.where for f in study.figures if f.kind != "series"] + [model.where for model in study.models]
    drawn = {cell.experiment for where in wheres for cell in matching(where, plan.cells, plan.known_names)}
    experiments = list(dict.fromkeys(cell.experiment for cell in plan.cells))
    for experiment in experiments:
        cells = [cell for cell in plan.cells if cell.experiment == experiment]
        pictures = list(_of_experiment(findings, cells, experiment * (len(experiments) > 1), gallery))
        if pictures and experiment in drawn and len(experiments) > 1:
            yield Folded(f"The default plots of the experiment {experiment}", pictures)
        else:
            yield from pictures


def _of_experiment(
    findings: Findings, cells: Sequence[Cell], experiment: str, gallery: Gallery
) -> Iterator[Block]:
    # The groups of flows share a figure.
    alike: dict[str, list[Metric]] = {}
    headline = [metric for metric in cells[0].metrics if metric.headline]
    # The section on scaling has the rest.
    scales = any(curve.base.experiment == cells[0].experiment for curve in findings.plan.curves)
    for metric in headline[:1] if scales else headline:
        alike.setdefault(metric.label, []).append(metric)
    for metrics in alike.values():
        points = [point for metric in metrics for point in _points(findings, cells, metric)]
        if points and (found := _draw(findings, plot.default_figure(points, metrics), cells)):
            (drawing, title), name = found, metrics[0].name.removeprefix(f"{metrics[0].group}_")
            if experiment:
                title, name = f"{title} in the experiment {experiment}", f"{experiment}-{name}"
            yield gallery.add(name, replace(drawing, caption=f"{title}. {drawing.caption}"))


def _draw(findings: Findings, figure: Figure, cells: Sequence[Cell]) -> tuple[Drawing, str] | None:
    """With a title for it."""
    samples = samples_of(findings.metrics)
    metrics = [(samples | dict(findings.metrics))[name] for name in plot.metrics_in(figure)]
    if figure.function:
        metric = Metric(figure.function, "number", figure.function.replace("_", " "))
        points = list(_computed(findings, figure, cells))
    elif len(metrics) > 1:
        is_alike = len({each.label for each in metrics}) == 1
        metric = Metric("value", metrics[0].kind, metrics[0].label if is_alike else metrics[0].kind)
        points = [
            plot.Point(
                {**p.values, plot.LINE: m.variant if is_alike else m.title},
                {**p.columns, "metric": m.column},
                p.repeats,
            )
            for m in metrics
            for p in _points(findings, cells, m)
        ]
        figure = figure.model_copy(update={"hue": plot.LINE})
    elif metrics[0].name in samples:
        metric, points = metrics[0], list(_pooled(findings, cells, metrics[0].name))
    else:
        metric, points = metrics[0], _points(findings, cells, metrics[0])
    points = [point for point in points if all(name in point.values for name in plot.swept_in(figure))]
    return (plot.draw(figure, points, metric, findings.provenance), capital(metric.title)) if points else None


def _points(findings: Findings, cells: Iterable[Cell], metric: Metric) -> list[plot.Point]:
    tried = (cell for cell in cells if cell.id in findings.evidence)
    points = (plot.Point.of(cell, findings.evidence[cell.id].values(metric.column)) for cell in tried)
    return [point for point in points if point.repeats]


def _pooled(findings: Findings, cells: Sequence[Cell], name: str) -> Iterator[plot.Point]:
    values: dict[str, list[float]] = {cell.id: [] for cell in cells}
    for run in (run for run in findings.runs if run.is_valid and run.cell.id in values):
        for each in (each for each in series_of_run(run) if each.name == name):
            values[run.cell.id] += [value for time_s, value in each.points if time_s >= each.counts_from_s]
    return (
        replace(plot.Point.of(cell, values[cell.id]), are_samples=True) for cell in cells if values[cell.id]
    )


def _computed(findings: Findings, figure: Figure, cells: Sequence[Cell]) -> Iterator[plot.Point]:
    measure = Measure(function=figure.function, over=figure.over)
    for group in (Group(*found) for found in gather(measure, cells)):
        if findings.measured.was_tried(group) and (
            values := findings.measured.repeats(measure, group).values
        ):
            yield plot.Point(group.values, group_columns(group), values)


def _numbers(findings: Findings) -> Iterator[Block]:
    cells = [cell for cell in findings.plan.cells if cell.id in findings.evidence]
    metrics = [
        metric for metric in findings.metrics.values() if metric.headline and _points(findings, cells, metric)
    ]
    several = len({cell.experiment for cell in cells}) > 1
    header = ["Cell", "Repeats"]
    for metric in metrics:
        header += [f"{capital(metric.title)} (95% interval)", "Spread of the runs"]
    rows = [
        [
            f"{cell.experiment}: " * several
            + label(cell.values)
            + " (flagged)" * findings.evidence[cell.id].too_many_failures,
            str(len(findings.evidence[cell.id].by_repeat)),
            *(text for metric in metrics for text in _interval_and_spread(findings, cell, metric)),
        ]
        for cell in cells
    ]
    numbers = table(header, rows, 1000, "cells.csv")
    if len(rows) > _MAX_ROWS_IN_VIEW:
        yield Folded(f"The numbers for {count(len(rows), 'cell')}", numbers)
    elif rows:
        yield from numbers
    lab = "Each interval includes the lab's own error. " if findings.measured.is_lab else ""
    yield Paragraph(f"{lab}cells.csv has each cell's interval, and runs.csv each run.", tone="aside")


def _interval_and_spread(findings: Findings, cell: Cell, metric: Metric) -> tuple[str, str]:
    values = findings.evidence[cell.id].values(metric.column)
    spread = ""
    if len(values) > 1:
        spread = f"{show(min(values), metric.kind, 4)} to {show(max(values), metric.kind, 4)}"
    return show_interval(findings.measured.interval(cell, metric), metric.kind), spread


# MERGED: The results against a study's analytical models.
def model_blocks(findings: Findings, gallery: Gallery) -> Iterator[Block]:
    models, plan = findings.plan.source.study.models, findings.plan
    if models:
        yield Heading(2, "Against the models")
    for number, model in enumerate(models, 1):
        yield Heading(3, model.name)
        yield Paragraph(model.says, tone="aside")
        metric, points = findings.metrics[model.predicts], _model_points(findings, model)
        errors = {
            cell: metric_interval(p.repeats).estimate - p.modelled
            for cell, p in points.items()
            if not math.isnan(p.modelled)
        }
        if not errors:
            yield Paragraph("No cell has both a valid run and a value from this model.")
            continue
        figure = Figure(x=model.x, y=(metric.name,), hue=model.hue)
        drawing = plot.draw(figure, list(points.values()), metric, findings.provenance)
        caption = f"Lines and crosses are modelled, not {findings.provenance}. {drawing.caption}"
        origin = f"{gallery.measured} Modelled: {model.name}."
        yield gallery.add(f"model-{number}", replace(drawing, caption=caption, origin=origin))
        regimes = {"all": list(errors)} | {
            where.text: matching(where, errors, plan.known_names) for where in model.regimes
        }
        header = ["Regime", "Cells", "Median size of the error", "Median error", "Largest error"]
        rows = [
            [name, *_row([errors[c] for c in cells], metric.kind)] for name, cells in regimes.items() if cells
        ]
        yield Table(header, rows)
        yield Paragraph(f"An error is a cell's typical {metric.title} less the model's.", tone="aside")


def _model_points(findings: Findings, model: Prediction) -> dict[Cell, plot.Point]:
    column, points = findings.metrics[model.predicts].column, {}
    for cell in matching(model.where, findings.plan.cells, findings.plan.known_names):
        is_drawable = {model.x, model.hue or model.x} <= {*cell.values, "experiment"}
        if (
            is_drawable
            and cell.id in findings.evidence
            and (values := findings.evidence[cell.id].values(column))
        ):
            with analysis.blamed():
                value = findings.measured.functions[model.function](
                    {**cell.columns, "experiment": cell.experiment}
                )
                points[cell] = replace(
                    plot.Point.of(cell, values), modelled=math.nan if value is None else float(value)
                )
    return points


def _row(errors: Sequence[float], kind: Kind) -> list[str]:
    def shown(error: float, sign: str) -> str:
        if kind == "fraction":
            return f"{100 * error:{sign}.1f} points"
        return sign * (error > 0) + show(error, kind, 2)

    signed = (shown(error, "+") for error in (statistics.median(errors), max(errors, key=abs)))
    return [str(len(errors)), shown(statistics.median(map(abs, errors)), ""), *signed]
