"""The cells that a claim's test is about."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from fabrepro.plan.cell import Cell, CellOutline, label, matching
from fabrepro.study.claim import Measure, Test
from fabrepro.study.units import ZERO, Quantity, Value
from fabrepro.workloads.base import EFFICIENCY, SPEEDUP


# MERGED: Cells that solve one problem on more and more ranks, or GPUs.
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


_C = TypeVar("_C", bound=CellOutline)


@dataclass(frozen=True)
class Group:
    """One cell of a claim: the cells of the sweep that give one value of its measure per repeat."""

    values: Mapping[str, Value]
    # `of` then `to`, for a ratio or a difference.
    members: tuple[Cell, ...]

    @property
    def identity(self) -> frozenset[tuple[str, Value]]:
        return frozenset(self.values.items())


def groups(test: Test, cells: Sequence[Cell], known: Collection[str]) -> list[Group]:
    cells = [cell for cell in cells if cell.can_give(test.measure)]
    return [Group(*found) for found in gather(test.measure, matching(test.where, cells, known))]


def gather(measure: Measure, cells: Iterable[_C]) -> Iterator[tuple[dict[str, Value], tuple[_C, ...]]]:
    """The values that each group's cells share, and those cells."""
    varied = {*measure.of, *measure.over, *([measure.along] if measure.along else [])}
    gathered: dict[frozenset[tuple[str, Value]], tuple[dict[str, Value], list[_C]]] = {}
    fixed_in: dict[str, list[str] | None] = {}
    for cell in cells:
        coordinates = _coordinates(cell)
        if cell.experiment not in fixed_in:
            # The other members of a bundle vary along with the one that is named.
            axes = {cell.axes.get(name, name) for name in varied}
            others = [name for name in coordinates if cell.axes.get(name, name) not in axes]
            fixed_in[cell.experiment] = others if varied <= coordinates.keys() else None
        if (names := fixed_in[cell.experiment]) is not None:
            fixed = {name: coordinates[name] for name in names}
            gathered.setdefault(frozenset(fixed.items()), (fixed, []))[1].append(cell)
    for fixed, candidates in gathered.values():
        if members := _members(measure, candidates):
            yield fixed, members


def is_on(side: Mapping[str, Value], cell: CellOutline) -> bool:
    """Whether the cell has the values of an `of` or a `to`."""
    for name, value in side.items():
        if not is_same(cell.experiment if name == "experiment" else cell.values.get(name, ""), value):
            return False
    return True


def _coordinates(cell: CellOutline) -> dict[str, Value]:
    return {"experiment": cell.experiment, **cell.values}


def _members(measure: Measure, cells: list[_C]) -> tuple[_C, ...]:
    if not measure.of:
        varied = [measure.along] if measure.along else measure.over
        return tuple(cells) if all(len({_coordinates(c)[name] for c in cells}) > 1 for name in varied) else ()
    pair = []
    for side in (measure.of, measure.to):
        chosen = [cell for cell in cells if is_on(side, cell)]
        if len(chosen) > 1:
            raise ValueError(f"{label(side)} fits several bundles. Name one of them by more of its values.")
        pair += chosen
    return tuple(pair) if len(pair) == 2 and pair[0] is not pair[1] else ()


def is_same(swept: Value, named: Value) -> bool:
    return swept == named or (isinstance(swept, Quantity) and not swept.value and named == ZERO)
