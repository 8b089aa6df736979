"""Try a column of bare numbers in other units, to offer the right one and to question a wrong one."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from fabrepro.errors import BadInput
from fabrepro.record.importing import headings
from fabrepro.record.importing.columns import Column, ignore_option
from fabrepro.record.importing.matching import Index
from fabrepro.record.importing.rows import MissingUnit, RowReader
from fabrepro.record.importing.settings import ONE_WAY_DELAY
from fabrepro.study.units import EXAMPLE, Kind
from fabrepro.table import Table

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
