"""Runs over time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from fabrepro.plan.cell import Cell, label, matching
from fabrepro.report.blocks import Block, Heading, Paragraph
from fabrepro.report.findings import Findings
from fabrepro.report.plots import series as plot
from fabrepro.report.plots.gallery import Gallery

_MOST_CELLS = 3


def blocks(findings: Findings, gallery: Gallery) -> list[Block]:
    found = [] if findings.manifest.imported else list(_figures(findings, gallery))
    return [Heading(2, "Over time"), *found] if found else []


def _figures(findings: Findings, gallery: Gallery) -> Iterator[Block]:
    plan = findings.plan
    asked = [
        (
            figure.name or f"figure-{number}",
            figure.title.rstrip("."),
            matching(figure.where, plan.cells, plan.known_names),
        )
        for number, figure in enumerate(plan.source.study.figures, 1)
        if figure.kind == "series"
    ]
    for name, title, cells in asked or [("series", "", list(plan.cells))]:
        ran = [
            cell for cell in cells if cell.id in findings.evidence and findings.evidence[cell.id].by_repeat
        ]
        shown = [each for cell in _spread(ran) if (each := _first_run(findings, cell)).series]
        if shown:
            drawing = plot.draw(shown)
            more = f" These are {len(shown)} of {len(ran):,} cells; a series with 'where' shows others."
            caption = f"{title}. " * bool(title) + drawing.caption + more * (len(shown) < len(ran))
            yield gallery.add(name, replace(drawing, caption=caption))
        elif asked:
            yield Paragraph(f"The figure '{title or name}' has no valid runs to show.", tone="aside")


def _spread(cells: Sequence[Cell]) -> Sequence[Cell]:
    if len(cells) <= _MOST_CELLS:
        return cells
    return [cells[place * (len(cells) - 1) // (_MOST_CELLS - 1)] for place in range(_MOST_CELLS)]


def _first_run(findings: Findings, cell: Cell) -> plot.Shown:
    valid = (run for run in findings.runs if run.cell.id == cell.id and run.is_valid)
    run = min(valid, key=lambda run: run.stored.repeat)
    series = cell.workload.series(cell.settings, run.stored.job, run.folder) if run.folder else ()
    return plot.Shown(label(cell.values), run, [each for each in series if each.points])
