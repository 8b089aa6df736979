"""Question a reading of a table under which some rows fit no cell.

Rows of other set-ups are left out. But so are rows whose column is misread, and then those that do fit
may be in the wrong cells, or may be a biased choice.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from fabrepro.core.errors import BadInput
from fabrepro.core.table import Table
from fabrepro.record.importing import headings
from fabrepro.record.importing.columns import Column, ignore_option
from fabrepro.record.importing.headings import ONE_WAY_DELAY, Key
from fabrepro.record.importing.matching import Index
from fabrepro.record.importing.rows import Entry, MissingUnit, RowReader
from fabrepro.study.units import EXAMPLE, Kind, Quantity

# MERGED: Try a column of bare numbers in other units, to offer the right one and to question a wrong one.
# The most usual unit of each kind comes first.
_UNITS: Mapping[Kind, Sequence[str]] = {
    "rate": ("Mbit", "kbit", "Gbit", "bit", "Mbyte/s"),
    "time": ("ms", "s", "us"),
    "size": ("KB", "KiB", "B", "MB", "MiB"),
    "bdp": ("bdp",),
    "packets": ("packets",),
    "fraction": ("%", "fraction"),
}


@dataclass(frozen=True, order=True)
class Fit:
    # The rows whose settings, as far as they can be read, are those of a cell.
    rows: int
    # The rows whose value in the one column is in the study. It counts where another column is misread too.
    values: int


def fit_of(table: Table, column: Column, others: Sequence[Column], reader: RowReader, index: Index) -> Fit:
    """Count the rows that fit the study when the column is read this way."""
    places = [each.place for each in (column, *others) if not each.constant]
    alike = Counter(tuple(row[place] for place in places) for _, row in table.rows)
    examples = {tuple(row[place] for place in places): row for _, row in table.rows}
    rows = values = 0
    for key, row in examples.items():
        own = reader.readable_settings(row, [column])
        if own and all(index.has(*item) for item in own.items()):
            values += alike[key]
            if index.lookup(reader.readable_settings(row, others) | own):
                rows += alike[key]
    return Fit(rows, values)


def alternatives(
    table: Table, column: Column, others: Sequence[Column], reader: RowReader, index: Index
) -> list[tuple[Fit, str]]:
    """Return the options that can read a setting's column, those under which most rows fit first."""
    found = []
    for name in _names(column):
        for unit in (unit for kind in column.kinds for unit in _UNITS.get(kind, ())):
            other = replace(column, name=name, unit=headings.read_unit(unit))
            found.append((fit_of(table, other, others, reader, index), column.option(unit, name)))
    return sorted(found, key=lambda each: each[0], reverse=True)


def settings_beside(column: Column, used: Sequence[Column], metrics: Collection[str]) -> list[Column]:
    """Return the other columns that place a row in a cell."""
    return [each for each in used if each is not column and each.is_setting(metrics)]


def ask_for_unit(
    table: Table, missing: MissingUnit, used: Sequence[Column], reader: RowReader, index: Index
) -> BadInput:
    """Return the error for a number without a unit. For a setting, it offers the unit that fits best."""
    column, written = missing.column, headings.split(missing.column.heading).unit_text
    cause = f"'{written}' is no clear unit of {column.name}" if written else f"'{missing.field}' has no unit"
    first, *others = (unit for kind in column.kinds for unit in _UNITS[kind])
    hint = f"Say which unit it is, as in {column.option(first)}."
    if others:
        hint += f" The others are {', '.join(others)}."
    if first == "Mbit" and (found_prefix := re.match(r"(?i)([kmg]?)b", written)):
        prefix = found_prefix[1].upper()
        hint = (
            f"Use {column.option(prefix + 'bit')} for bits, or {column.option(prefix + 'byte/s')} for bytes."
        )
        if prefix:
            hint += f" iperf's {prefix}Bytes/sec are {prefix}iB/s."
    elif column.constant:
        hint = f"Give {EXAMPLE[column.kinds[0]]}."
    elif column.is_setting(reader.metrics):
        found = alternatives(table, column, settings_beside(column, used, reader.metrics), reader, index)
        if (best := found[0][0]).values:
            options = " or ".join([option for fit, option in found if fit == best][:3])
            fitting = f"{best.rows or best.values:,} of {len(table.rows):,}"
            hint = f"Say which unit it is. With {options}, {fitting} values fit the study."
        else:
            hint += f" If it is not the run's setting, use {ignore_option(column.heading)}."
    return table.error(missing.line, f"{column.heading}: {cause}", hint)


def _names(column: Column) -> Iterator[str]:
    yield column.name
    is_unclear = headings.ONE_OR_BOTH_WAYS.fullmatch(headings.split(column.heading).stem)
    if is_unclear and column.name in ("rtt", ONE_WAY_DELAY):
        yield ONE_WAY_DELAY if column.name == "rtt" else "rtt"


# The results that are often given under the name of a setting.
_MEASURED = {"rtt": ("mean_rtt", "ping_rtt"), "rate": ("goodput",), "loss": ("udp_loss", "ping_loss")}
_NEAR = 0.1


@dataclass(frozen=True)
class Question:
    doubt: str
    hint: str
    # The import stops for it, unless the user has said that the other rows are to be left out.
    stops: bool


def about_columns(
    table: Table, used: Sequence[Column], reader: RowReader, index: Index
) -> Iterator[Question]:
    """Yield a question for each column that fits better in another unit, or looks like a result."""
    repeats = {each.field(row) for each in used if each.name == "repeat" for _, row in table.rows}
    for column in used:
        if not column.unit or column.constant or not column.is_setting(reader.metrics):
            continue
        others = settings_beside(column, used, reader.metrics)
        present = fit_of(table, column, others, reader, index)
        best, option = alternatives(table, column, others, reader, index)[0]
        values = _values(table, column, reader)
        if best.rows > present.rows or (not best.rows and best.values > present.values):
            doubt = f"'{column.heading}' fits the study better in another reading"
            fitting = f"{best.rows or best.values:,} of {len(table.rows):,} values fit"
            # A 0 is in the right cell under either reading.
            misfiles = any(value.value and index.has(key, value) for key, value in values)
            stops = misfiles or headings.split(column.heading).unit != column.unit
            yield Question(doubt, f"Is it misread? With {option}, {fitting}.", stops)
        elif column.name in _MEASURED and _look_measured(values, index, len(repeats) > 1):
            options = [column.option(name=name) for name in _MEASURED[column.name] if name in reader.metrics]
            hint = f"If it is a result, use {' or '.join([*options, ignore_option(column.heading)])}."
            yield Question(f"the values of '{column.heading}' scatter as measured ones do", hint, True)


def about_gaps(placed: Sequence[Entry], strays: Sequence[Entry], index: Index) -> Iterator[Question]:
    """Question an empty setting in a column that elsewhere has a value which the study lacks.

    A spreadsheet's merged cells are saved like that, with the value in their first row alone.
    """
    foreign: dict[str, Entry] = {}
    for entry in strays:
        for key, value in entry.setting.items():
            if not index.has(key, value):
                foreign.setdefault(key[0], entry)
    for entry in placed:
        # A runs.csv leaves empty what a row's experiment does not sweep.
        if ("experiment", "") in entry.setting or not entry.metrics:
            continue
        for name in sorted(foreign.keys() - {name for name, _ in entry.setting}):
            doubt = (
                f"line {entry.line} gives no {name}, and line {foreign[name].line} one that the study lacks"
            )
            yield Question(doubt, f"Fill in {name} on every row.", True)
            return


def _values(table: Table, column: Column, reader: RowReader) -> Counter[tuple[Key, Quantity]]:
    """Count the rows that have each of the column's values."""
    found = (item for _, row in table.rows for item in reader.readable_settings(row, [column]).items())
    return Counter((key, value) for key, value in found if isinstance(value, Quantity))


def _look_measured(values: Counter[tuple[Key, Quantity]], index: Index, has_repeats: bool) -> bool:
    """Say whether the values scatter. A sweep gives each of its values as many rows as the next."""
    strays = [each for each in values if not index.has(*each)]
    if has_repeats and sum(values[each] == 1 for each in strays) > 1:
        return True
    usual = max((rows for each, rows in values.items() if index.has(*each)), default=0)
    return any(
        isinstance(asked, Quantity) and abs(value.value - asked.value) <= _NEAR * asked.value
        for key, value in strays
        if values[key, value] != usual and (usual or len(strays) > 1)
        for asked in index.values_of(key)
    )
