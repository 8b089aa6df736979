"""Refuse a table whose free text, such as a title, states another path than the study's."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress

from fabrepro.plan.cell import Cell
from fabrepro.record.importing.columns import ignore_option
from fabrepro.study.units import parse_quantity
from fabrepro.table import Table

# For each setting, the words that name it and the units that it takes.
_SETTINGS = {
    "rtt": ("rtt|delay", "ms|us"),
    "loss": ("loss", "%"),
    "rate": ("rate|bw|bandwidth|capacity|link|bottleneck", "[kmg](?:bit(?:/s)?|bps)"),
}
_PHRASES = {
    name: re.compile(
        rf"(?i)(?<![a-z])(?:{words})[ =:_]*(\d[\d.]* ?(?:{units}))"
        rf"|(?<![\d.,])(\d[\d.]* ?(?:{units}))[ _]?(?:{words})"
    )
    for name, (words, units) in _SETTINGS.items()
}
# People round, and may give the value that they measured.
_TOLERANCE = 0.2


def refuse_other_paths(table: Table, places: Sequence[int], cell_of: Mapping[int, Cell]) -> None:
    """Hold each title or comment to the cells of the whole table, and each unread field to its row's."""
    cells = set(cell_of.values())
    for line, fields in table.remarks:
        for phrase in _contradictions(" ".join(fields), cells):
            cause = f"this line says '{phrase}', which none of the rows' cells has"
            raise table.error(line, cause, "Import the rows into a study of that path, or correct the line.")
    for line, fields in (row for row in table.rows if row[0] in cell_of):
        for place in places:
            for phrase in _contradictions(fields[place], [cell_of[line]]):
                heading = table.header[1][place]
                cause = f"'{heading[:60]}' says '{phrase}', which this row's cell does not have"
                hint = f"Import the rows into a study of that path, or use {ignore_option(heading)}."
                raise table.error(line, cause, hint)


def _contradictions(text: str, cells: Collection[Cell]) -> Iterator[str]:
    for name, pattern in _PHRASES.items():
        for found in pattern.finditer(text[:1000]):
            with suppress(ValueError):
                stated = parse_quantity(found[1] or found[2]).value
                known = [value for cell in cells for value in _values(name, cell)]
                if known and not any(math.isclose(stated, value, rel_tol=_TOLERANCE) for value in known):
                    yield found[0]


def _values(name: str, cell: Cell) -> Iterator[float]:
    """Yield what the cell's paths have for a setting. A delay may be that of one direction."""
    for path in cell.topology.paths:
        if name == "loss":
            yield path.loss_fraction
        elif name == "rtt" and path.rtt_s:
            yield from (path.rtt_s, path.rtt_s / 2)
        elif name == "rate" and path.bottleneck:
            yield path.bottleneck.rate_bps
