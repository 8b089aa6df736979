"""Find the cell of the study that each row is a run of."""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from functools import cached_property

from fabrepro.plan.cell import Cell
from fabrepro.record.importing.rows import Entry
from fabrepro.record.importing.settings import Key, Settings, settings_of
from fabrepro.study.units import Quantity, Value, spell
from fabrepro.study.where import listing
from fabrepro.table import Table

_DURATION = ("duration", "_s")
# iperf3 reports a little more than it was asked for.
_DURATION_TOLERANCE = 0.02


class Index:
    """The study's cells, looked up by whichever settings a row gives."""

    def __init__(self, cells: Sequence[Cell]) -> None:
        self.settings: Mapping[Cell, Settings] = {cell: self.settings_of(cell) for cell in cells}
        self._by_shape: dict[tuple[Key, ...], dict[Hashable, list[Cell]]] = {}

    def settings_of(self, cell: Cell) -> Settings:
        return settings_of(cell)

    def told_by(self, cell: Cell, name: str) -> Collection[str]:
        """Return the settings that give a swept name, as `rtt` gives `delay` under `rtt: $delay`."""
        return self._aliases[cell.experiment, name]

    def lookup(self, setting: Settings) -> list[Cell]:
        """Return the cells that have these settings, whatever their duration."""
        given = {key: value for key, value in setting.items() if key != _DURATION}
        if (shape := tuple(given)) not in self._by_shape:
            self._by_shape[shape] = {}
            for cell, own in self.settings.items():
                if own.keys() >= given.keys():
                    self._by_shape[shape].setdefault(_identity(own[key] for key in shape), []).append(cell)
        return self._by_shape[shape].get(_identity(given.values()), [])

    def candidates(self, entry: Entry) -> list[Cell]:
        found = [cell for cell in self.lookup(entry.setting) if not self._untold(entry, cell)]
        if in_full := [cell for cell in found if abs(self._overrun(entry, cell)) < _DURATION_TOLERANCE]:
            return in_full
        # A run that broke off still counts against its cell.
        is_bad = entry.about.get("status", "valid") != "valid"
        return [cell for cell in found if is_bad and self._overrun(entry, cell) < 0]

    def has(self, key: Key, value: Value) -> bool:
        """Say whether any cell has this value."""
        if key == _DURATION:
            return any(_agree(key, value, own) for own in self.values_of(key))
        return _identity([value]) in self._values.get(key, {})

    def values_of(self, key: Key) -> Collection[Value]:
        return self._values.get(key, {}).values()

    def why_none(self, entry: Entry) -> str:
        """Name the values in which the row differs from the cell that is nearest to it."""
        nearest = min(self.settings, key=lambda cell: self._distance(entry, cell))
        own, reasons = self.settings[nearest], []
        for key, value in self._differences(entry, nearest).items():
            said, theirs = f"{key[0]} {_shown(value)}", _shown(own.get(key, "none"))
            if key not in self._values:
                reasons.append(f"it has {said}, which the study does not set")
            elif not self.has(key, value):
                known = f"the study has {listing(self.values_of(key))}"
                reasons.append(
                    f"no cell has {said} ({f'the nearest has {theirs}' if _is_size(value) else known})"
                )
            else:
                reasons.append(f"no cell has {said} with the row's other values (the nearest has {theirs})")
        if untold := self._untold(entry, nearest):
            reasons.append(f"it does not give {' or '.join(untold)}, which the study sweeps")
        return "; ".join(reasons)

    @cached_property
    def _values(self) -> dict[Key, dict[Hashable, Value]]:
        values: dict[Key, dict[Hashable, Value]] = {}
        for key, value in {item for own in self.settings.values() for item in own.items()}:
            values.setdefault(key, {})[_identity([value])] = value
        return values

    @cached_property
    def _aliases(self) -> dict[tuple[str, str], set[str]]:
        aliases: dict[tuple[str, str], set[str]] = {}
        for cell, own in self.settings.items():
            for name, swept in cell.values.items():
                equal = {key[0] for key, value in own.items() if value == swept}
                aliases[cell.experiment, name] = aliases.get((cell.experiment, name), equal) & equal
        return aliases

    def _differences(self, entry: Entry, cell: Cell) -> dict[Key, Value]:
        own = self.settings[cell]
        return {key: value for key, value in entry.setting.items() if not _agree(key, value, own.get(key))}

    def _distance(self, entry: Entry, cell: Cell) -> tuple[int, float]:
        """Return how many values differ, and then by how much."""
        differences, gap = self._differences(entry, cell), 0.0
        for key, value in differences.items():
            own = self.settings[cell].get(key)
            if isinstance(value, Quantity) and isinstance(own, Quantity) and math.isfinite(value.value):
                gap += abs(value.value - own.value) / (abs(value.value) + abs(own.value))
            else:
                gap += 1
        return len(differences) + len(self._untold(entry, cell)), gap

    def _overrun(self, entry: Entry, cell: Cell) -> float:
        """Return how much longer than the cell's duration the row's is, as a share of it."""
        given, asked = entry.setting.get(_DURATION), self.settings[cell].get(_DURATION)
        if not isinstance(given, Quantity):
            return 0
        return given.value / asked.value - 1 if isinstance(asked, Quantity) and asked.value else math.inf

    def _untold(self, entry: Entry, cell: Cell) -> list[str]:
        """Return the swept names that the row says nothing about. They are never guessed."""
        given = {name for name, _ in entry.setting}
        told = {
            cell.axes[name]
            for name in cell.values
            if name in given or given.intersection(self.told_by(cell, name))
        }
        return [name for name in cell.values if cell.axes[name] not in told]


def placed(
    table: Table, entries: Sequence[Entry], index: Index, optional: Collection[str]
) -> dict[int, Cell]:
    """Return the cells by line. A row that fits no cell is left out, and one that fits several is refused."""
    candidates = {entry.line: found for entry in entries if (found := index.candidates(entry))}
    sure = (frozenset.intersection(*(cell.needs for cell in found)) for found in candidates.values())
    # A control for an algorithm that the table lacks is not what a row was a run of.
    absent = set(optional).difference(*sure)
    cells = {}
    for line, found in candidates.items():
        first, *others = [cell for cell in found if cell.needs.isdisjoint(absent)] or found
        if others:
            one, other = ({"experiment": cell.experiment, **cell.values} for cell in (first, others[0]))
            name = next(name for name in one if one[name] != other.get(name))
            hint = f"Add a column '{name}', or give all rows one, as in --set {name}={spell(one[name])}."
            raise table.error(line, f"this row fits {name} {one[name]} as well as {other[name]}", hint)
        cells[line] = first
    return cells


def _identity(values: Iterable[Value]) -> Hashable:
    return tuple(value if isinstance(value, str) else f"{value.value:.6g}" for value in values)


def _agree(key: Key, value: Value, own: Value | None) -> bool:
    if key == _DURATION and isinstance(value, Quantity) and isinstance(own, Quantity):
        return abs(value.value - own.value) < _DURATION_TOLERANCE * own.value
    return own is not None and _identity([value]) == _identity([own])


def _is_size(value: Value) -> bool:
    return isinstance(value, Quantity) and value.kind == "size" and 1000 <= value.value < math.inf


def _shown(value: Value) -> str:
    """Give a size in bytes too, since 100 KB and 100 KiB look alike."""
    if isinstance(value, Quantity) and _is_size(value):
        return f"{value.value:,.0f} B = {spell(value)}"
    return str(value)[:50]
