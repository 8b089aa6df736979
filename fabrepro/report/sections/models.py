"""The results against a study's analytical models."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import replace

from fabrepro.claims.samples import metric_interval
from fabrepro.plan.cell import Cell, matching
from fabrepro.report.blocks import Block, Heading, Paragraph, Table
from fabrepro.report.findings import Findings
from fabrepro.report.plots import cells as plot
from fabrepro.report.plots.gallery import Gallery
from fabrepro.study import analysis
from fabrepro.study.model import Figure, Prediction
from fabrepro.study.units import Kind, show


def blocks(findings: Findings, gallery: Gallery) -> Iterator[Block]:
    models, plan = findings.plan.source.study.models, findings.plan
    if models:
        yield Heading(2, "Against the models")
    for number, model in enumerate(models, 1):
        yield Heading(3, model.name)
        yield Paragraph(model.says, tone="aside")
        metric, points = findings.metrics[model.predicts], _points(findings, model)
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


def _points(findings: Findings, model: Prediction) -> dict[Cell, plot.Point]:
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
