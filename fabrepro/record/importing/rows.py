"""Read a table's rows as values."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from fabrepro.core.table import Table
from fabrepro.plan.cell import Cell, metrics_of
from fabrepro.record.importing.columns import (
    ABOUT,
    MARKS,
    Column,
    NoUnit,
    decimal_mark,
    ignore_option,
    is_missing,
    setting_key,
)
from fabrepro.record.importing.headings import ONE_WAY_DELAY, VERSION, Key, usual_spelling
from fabrepro.record.manifest import Imported
from fabrepro.study.fields import split_message
from fabrepro.study.units import Quantity, Value
from fabrepro.workloads.base import Metric

NOT_MEASURED = ("simulated", "synthetic", "modelled")
_CHOICES = {
    "status": ("valid", "invalid", "failed"),
    "origin": ("measured", "imported", "published", *NOT_MEASURED),
}
_RELEASE = re.compile(r"\d+\.\d")
_STATUSES = {"ok": "valid", "success": "valid", "error": "failed", "fail": "failed"}


@dataclass(frozen=True)
class Entry:
    line: int
    # What places it in a cell.
    setting: dict[Key, Value]
    metrics: dict[str, float]
    about: dict[str, str]


class MissingUnit(Exception):
    """A row has a bare number in a column that has no unit."""

    def __init__(self, line: int, column: Column, field: str) -> None:
        super().__init__(field)
        self.line, self.column, self.field = line, column, field


class RowReader:
    """Reads the fields of one table. With `literal`, no word is taken for another spelling of a word."""

    def __init__(
        self,
        table: Table,
        columns: Sequence[Column],
        cells: Sequence[Cell],
        options: Imported,
        literal: bool = False,
    ) -> None:
        self.metrics = metrics_of(cells)
        numeric = [column for column in columns if column.kinds and not column.constant]
        fields = ((line, column.field(row)) for line, row in table.rows for column in numeric)
        self.mark = MARKS.get(options.decimal) or decimal_mark(table, fields)
        self._table, self._columns, self._literal = table, columns, literal
        self._swept = {name for cell in cells for name in cell.values} - self.metrics.keys()
        self._words = {old.lower(): new.lower() for old, new in options.words.items()}
        # A study may sweep a word, such as none, that otherwise marks a missing value.
        self._values = {
            each for cell in cells for each in (*cell.values.items(), ("experiment", cell.experiment))
        }
        if not literal:
            self._values |= {("queue", "none"), ("ecn", "none")}
            # `fabrepro parse` leaves a CPU run's accelerator empty, and runs.csv one that is not swept.
            is_runs_csv = any(column.name == "experiment" and not column.constant for column in columns)
            if any(cell.computation for cell in cells) and not is_runs_csv:
                self._values |= {("accelerator", "none"), ("accelerator", "")}

    def entries(self) -> list[Entry]:
        """Return an entry for each row. Raise MissingUnit or BadInput for a field that cannot be read."""
        found = []
        for line, row in self._table.rows:
            found.append(entry := Entry(line, {}, {}, {}))
            for column in self._columns:
                try:
                    self._read(entry, column, row)
                except NoUnit:
                    raise MissingUnit(line, column, column.field(row)) from None
                except ValueError as error:
                    cause, hint = split_message(error)
                    if column.is_synonym:
                        hint += f" If this is not {column.name}, use {ignore_option(column.heading)}."
                    raise self._table.error(line, f"{column.heading}: {cause}", hint) from None
        return found

    def readable_settings(self, row: Sequence[str], columns: Sequence[Column]) -> dict[Key, Value]:
        """Return the settings that these columns give, and skip those that cannot be read."""
        entry = Entry(0, {}, {}, {})
        for column in columns:
            with suppress(ValueError):
                self._read(entry, column, row)
        return entry.setting

    def _read(self, entry: Entry, column: Column, row: Sequence[str]) -> None:
        field = column.field(row)
        word = self._words.get(field.lower(), field.lower())
        if is_missing(field) and (column.name, word) not in self._values:
            return
        if not self._literal:
            word = usual_spelling(column.name, word or "none")
        # A study may sweep a `version` of its own, which is not the release that `fabrepro parse` prints.
        is_release = not column.kinds and (column.name, word) not in self._values and _RELEASE.match(field)
        if column.name in self._swept and not (column.name == VERSION and (self._literal or is_release)):
            _take_setting(entry, column, field, word, self.mark)
        else:
            _take(entry, column, field, word, self.mark, self.metrics)


def _take(
    entry: Entry, column: Column, field: str, word: str, mark: str, metrics: Mapping[str, Metric]
) -> None:
    name = column.name
    if name in metrics:
        entry.metrics[metrics[name].column] = column.quantity(field, mark).value
    elif name in ("repeat", "attempt"):
        if not (number := column.quantity(field, mark).value).is_integer() or not 0 <= number < 1e9:
            raise ValueError(f"'{field}' does not number a run. Use whole numbers.")
        entry.about[name] = f"{number:.0f}"
    elif choices := _CHOICES.get(name):
        if (word := _STATUSES.get(word, word)) not in choices:
            raise ValueError(
                f"'{field[:50]}' is none of {', '.join(choices)}. Say which, with --word THEIRS=OURS."
            )
        entry.about[name] = word
    elif name in ABOUT:
        entry.about[name] = "".join(filter(str.isprintable, field[:500]))
    else:
        _take_setting(entry, column, field, word, mark)


def _take_setting(entry: Entry, column: Column, field: str, word: str, mark: str) -> None:
    name = column.name
    if column.kinds:
        value = column.quantity(field, mark)
        if name == ONE_WAY_DELAY:
            value = Quantity(2 * value.value, value.kind)
        _set(entry, setting_key(name, value.kind), value)
    elif word == "bbr" and name != "experiment":
        raise ValueError(
            "'bbr' means version 1 on some kernels and 3 on others. Say which, as in --word bbr=bbr1."
        )
    else:
        _set(entry, (name, ""), word)


def _set(entry: Entry, key: Key, value: Value) -> None:
    earlier = entry.setting.setdefault(key, value)
    if isinstance(earlier, Quantity) and isinstance(value, Quantity):
        agrees = math.isclose(earlier.value, value.value, rel_tol=1e-6)
    else:
        agrees = earlier == value
    if not agrees:
        raise ValueError(
            f"{key[0]} is {str(value)[:50]} here, and {str(earlier)[:50]} by another column or --set."
            " Use --ignore for the column that is not the run's setting."
        )
