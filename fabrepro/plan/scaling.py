"""Cells that solve one problem on more and more ranks, or GPUs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from fabrepro.plan.cell import Cell
from fabrepro.plan.scope import Group
from fabrepro.study.claim import Measure
from fabrepro.study.units import Quantity
from fabrepro.workloads.seam import EFFICIENCY, SPEEDUP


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


def curves_of(every: Iterable[Cell]) -> list[Curve]:
    """A profile's cells come before the whole study's."""
    by_experiment: dict[str, list[Cell]] = {}
    for cell in (cell for cell in every if cell.computation):
        by_experiment.setdefault(cell.experiment, []).append(cell)
    return [curve for cells in by_experiment.values() for curve in _of_experiment(cells)]


def is_relative(measure: Measure) -> bool:
    return not measure.function and not {SPEEDUP.name, EFFICIENCY.name}.isdisjoint(measure.subjects)


def informative(measure: Measure, found: list[Group], curves: Iterable[Curve]) -> list[Group]:
    """A curve's smallest cell has a speed-up of 1 by definition, which is evidence of nothing."""
    if not is_relative(measure):
        return found
    larger = {cell.id for curve in curves for cell in curve.cells[1:]}
    return [group for group in found if any(cell.id in larger for cell in group.members)]


def _of_experiment(cells: Sequence[Cell]) -> Iterator[Curve]:
    # Whatever is bundled with the ranks, such as the number of nodes, grows along the curve.
    along = {
        axis
        for name, axis in cells[0].axes.items()
        if all(cell.values[name] == Quantity(size_of(cell), "number") for cell in cells)
    }
    found: dict[object, dict[object, Cell]] = {}
    for cell in cells:
        assert cell.computation
        others = tuple(value for name, value in cell.values.items() if cell.axes[name] not in along)
        found.setdefault((others, cell.computation.problem), {}).setdefault(
            frozenset(cell.values.items()), cell
        )
    for own in (sorted(each.values(), key=size_of) for each in found.values()):
        if (about := own[0].computation) and len(set(map(size_of, own))) == len(own) > 1:
            yield Curve(tuple(own), "gpus" if about.demand.gpus else "ranks", about.is_weak)
