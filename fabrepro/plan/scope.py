"""The cells that a claim's test is about."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from fabrepro.plan.cell import Cell, label, matching
from fabrepro.study.claim import Measure, Test
from fabrepro.study.units import Quantity, Value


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
    measure = test.measure
    varied = {*measure.of, *measure.over, *([measure.along] if measure.along else [])}
    gathered: dict[frozenset[tuple[str, Value]], tuple[dict[str, Value], list[Cell]]] = {}
    for cell in matching(test.where, cells, known):
        coordinates = _coordinates(cell)
        if not varied <= coordinates.keys():
            continue
        # The other members of a bundle vary along with the one that is named.
        axes = {cell.axes.get(name, name) for name in varied}
        fixed = {name: value for name, value in coordinates.items() if cell.axes.get(name, name) not in axes}
        gathered.setdefault(frozenset(fixed.items()), (fixed, []))[1].append(cell)
    found = [Group(fixed, _members(measure, members)) for fixed, members in gathered.values()]
    return [group for group in found if group.members]


def _coordinates(cell: Cell) -> dict[str, Value]:
    return {"experiment": cell.experiment, **cell.values}


def _members(measure: Measure, cells: list[Cell]) -> tuple[Cell, ...]:
    if measure.along:
        return tuple(cells) if len({cell.values[measure.along] for cell in cells}) > 1 else ()
    if not measure.of:
        return tuple(cells)
    pair = []
    for side in (measure.of, measure.to):
        chosen = [cell for cell in cells if all(is_same(_coordinates(cell)[k], v) for k, v in side.items())]
        if len(chosen) > 1:
            raise ValueError(f"{label(side)} fits several bundles. Name one of them by more of its values.")
        pair += chosen
    return tuple(pair) if len(pair) == 2 else ()


def is_same(swept: Value, named: Value) -> bool:
    return swept == named or (
        isinstance(swept, Quantity) and not swept.value and named == Quantity(0, "number")
    )
