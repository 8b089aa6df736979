"""Cells that solve one problem on more and more ranks, or GPUs."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from fabrepro.plan.cell import Cell
from fabrepro.plan.plan import Plan


@dataclass(frozen=True)
class Curve:
    # The smallest first, which speed-up is measured against. It may be one that a profile leaves out.
    cells: tuple[Cell, ...]
    unit: str
    is_weak: bool

    @property
    def base(self) -> Cell:
        return self.cells[0]


def size_of(cell: Cell) -> int:
    assert cell.computation
    return cell.computation.demand.gpus or cell.computation.demand.ranks


def curves(plan: Plan) -> list[Curve]:
    found: dict[tuple[str, str, str, bool], dict[str, Cell]] = {}
    for cell in (*plan.cells, *plan.full):
        if about := cell.computation:
            unit = "gpus" if about.demand.gpus else "ranks"
            found.setdefault((cell.experiment, about.problem, unit, about.is_weak), {}).setdefault(
                cell.id, cell
            )
    ordered = ((sorted(cells.values(), key=size_of), *key[2:]) for key, cells in found.items())
    return [
        Curve(tuple(part), unit, is_weak)
        for cells, unit, is_weak in ordered
        for part in _by_topology(cells)
        if size_of(part[0]) < size_of(part[-1])
    ]


def _by_topology(cells: list[Cell]) -> Iterable[list[Cell]]:
    """A cluster that grows with the ranks is one curve. The same ranks on several are a curve each."""
    if len(set(map(size_of, cells))) == len(cells):
        return [cells]
    parts: dict[object, list[Cell]] = {}
    for cell in cells:
        parts.setdefault(cell.topology, []).append(cell)
    return parts.values()
