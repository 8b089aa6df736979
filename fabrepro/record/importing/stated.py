"""Refuse a table whose free text, such as a title or a command line, states another set-up."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress

from fabrepro.plan.cell import Cell
from fabrepro.record.importing.columns import ignore_option
from fabrepro.record.importing.settings import settings_of, usual_spelling
from fabrepro.study.units import SUFFIX, Quantity, parse_quantity
from fabrepro.table import Table

_RATE = "[kmg](?:bit(?:/s)?|bps)"


def _quantity(words: str, units: str) -> str:
    """Return a pattern for a quantity before or after its name, as in `loss of 2%` and `2% loss`."""
    value = rf"(\d[\d.]* ?(?:{units}))(?![a-z])"
    filler = "(?:[ =:_]+(?:of|is|was|at|rate|random|size))*"
    return rf"(?<![a-z])(?:{words}){filler}[ =:_]*{value}|(?<![\d.,]){value}[ _]?(?:packet )?(?:{words})"


# Each is a setting, a pattern whose first matching group has its value, and a template for that value.
_PHRASES = [
    (name, re.compile(pattern), template)
    for name, pattern, template in (
        ("rtt", "(?i)" + _quantity("rtt|delay", "ms|us") + r"|_(\d[\d.]*ms)[_.]", "{}"),
        ("loss", "(?i)" + _quantity("loss", "%"), "{}"),
        ("rate", "(?i)" + _quantity("rate|bw|bandwidth|capacity|link|bottleneck", _RATE), "{}"),
        ("rate", rf"(?i)_(\d[\d.]*{_RATE})[_.]", "{}"),
        ("buffer", "(?i)" + _quantity("buffer", "packets|bdp|[km]i?b"), "{}"),
        ("duration", "(?i)" + _quantity("duration", "s|min"), "{}"),
        ("queue", r"(?i)\b(?:queue|qdisc|aqm)[ =:]+((?:fq_)?(?:codel|pie)|cake|[bp]?fifo|droptail)\b", "{}"),
        ("cc", r"(?i)(?:\bcca?|congestion.control)[ =:]+(cubic|reno|bbr\d?|vegas|dctcp|htcp)\b", "{}"),
        ("cc", r"iperf.* (?:-C|--congestion)[ =]?(\w+)", "{}"),
        ("duration", r"iperf.* (?:-t|--time)[ =]?(\d+)", "{}s"),
        ("streams", r"iperf.* (?:-P|--parallel)[ =]?(\d+)", "{}"),
        ("protocol", r"iperf.* (-u|--udp)\b", "udp"),
        ("reverse", r"iperf.* (-R|--reverse)\b", "on"),
    )
]
_SIMULATED = re.compile(r"(?i)(?<!not )(?<![a-z])(?:simulat(?:ed|ions?|or)|ns-?[23]|omnet)(?![a-z\d])")
# People round, and may give the value that they measured.
_TOLERANCE = 0.2
_MAX_CHARACTERS = 1000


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


def refuse_simulations(table: Table, places: Sequence[int]) -> None:
    """Refuse a table with no column `origin` whose text says that its rows come from a simulator."""
    unread = [(line, [fields[place] for place in places]) for line, fields in table.rows]
    for line, fields in (*table.remarks, *unread):
        if found := _SIMULATED.search(" ".join(fields)[:_MAX_CHARACTERS]):
            cause = f"this line says '{found[0]}', so the rows may not be measurements"
            raise table.error(line, cause, "Say which with --set origin=simulated or --set origin=measured.")


def _contradictions(text: str, cells: Collection[Cell]) -> Iterator[str]:
    """Yield each phrase of the text that gives a setting a value which none of the cells has."""
    for name, pattern, template in _PHRASES:
        for found in pattern.finditer(text[:_MAX_CHARACTERS]):
            stated = template.format(next(filter(None, found.groups())))
            with suppress(ValueError):
                agrees = [agreement for cell in cells for agreement in _agreements(name, stated, cell)]
                if agrees and not any(agrees):
                    yield found[0][-60:]


def _agreements(name: str, stated: str, cell: Cell) -> Iterator[bool]:
    """Yield, for each value that the cell has for a setting, whether the stated one agrees with it."""
    if not stated[0].isdigit():
        if isinstance(own := settings_of(cell).get((name, "")), str):
            # A plain `bbr` may be any version.
            word = usual_spelling(name, stated.lower())
            yield any(part.startswith(word) for part in own.split("+"))
        return
    quantity = parse_quantity(stated)
    if name == "streams":
        # The command may be that of one group of the cell's flows.
        yield from (quantity.value <= value for value in _values(name, quantity, cell))
    else:
        for value in _values(name, quantity, cell):
            yield math.isclose(quantity.value, value, rel_tol=_TOLERANCE)


def _values(name: str, stated: Quantity, cell: Cell) -> Iterator[float]:
    """Yield what the cell has for a setting. A delay may be that of one direction."""
    if name not in ("loss", "rtt", "rate"):
        own = settings_of(cell).get((name, SUFFIX[stated.kind]))
        if isinstance(own, Quantity):
            yield own.value
    for path in cell.topology.paths:
        if name == "loss":
            yield path.loss_fraction
        elif name == "rtt" and path.rtt_s:
            yield from (path.rtt_s, path.rtt_s / 2)
        elif name == "rate" and path.bottleneck:
            yield path.bottleneck.rate_bps
