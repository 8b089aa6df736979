"""Question a reading of a table under which some rows fit no cell.

Rows of other set-ups are left out. But so are rows whose column is misread, and then those that do fit
may be in the wrong cells, or may be a biased choice.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from fabrepro.record.importing import headings, units
from fabrepro.record.importing.columns import Column, ignore_option
from fabrepro.record.importing.matching import Index
from fabrepro.record.importing.rows import Entry, RowReader
from fabrepro.record.importing.settings import Key
from fabrepro.study.units import Quantity
from fabrepro.table import Table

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
        others = units.settings_beside(column, used, reader.metrics)
        present = units.fit_of(table, column, others, reader, index)
        best, option = units.alternatives(table, column, others, reader, index)[0]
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
