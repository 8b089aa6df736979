"""What LAMMPS prints for one loop: the thermo table, then `Loop time` and the timing summary.

A pattern reaches past the end of each number that it takes, so that a cut line does not match.
"""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field
from decimal import Decimal

SECTIONS = ("pair", "bond", "kspace", "neigh", "comm", "output", "modify", "sync", "other")

_OLD_NAMES = {"kspce": "kspace", "outpt": "output"}
_COUNT = r"(\d{1,18})"
_NUMBER = r"(\d{1,20}(?:\.\d{1,20})?(?:e[-+]0?\d\d?)?)"
LOOP_TIME = re.compile(
    rf"Loop time of {_NUMBER} on {_COUNT} procs (?:\({_COUNT} MPI x {_COUNT} OpenMP\) )?"
    rf"for {_COUNT} steps with {_COUNT} atoms"
)
_RATE = re.compile(rf"Performance:.{{0,200}}? {_NUMBER} timesteps/s")
_CPU_USE = re.compile(rf"\S+% CPU use with {_COUNT} MPI tasks x (?:{_COUNT}|no) OpenMP threads")
_ROW = re.compile(r"(\w+) *(?:\|[^|]*){4,5}\| *(?:(-?\d{1,9}\.\d\d)|-?nan|-?inf)$")
_OLD_ROW = re.compile(rf"(\w+) +time \(%\) = \S+ \((?:(-?{_NUMBER})|-?nan|-?inf)\)")
_BLOCK = re.compile(rf"-+ Step +{_COUNT} -+ CPU")
_OTHER_TABLE = re.compile(r"(?:PRD|TAD|Hyper) stats:")
_ENERGIES = ("TotEng", "PotEng", "KinEng")
_YAML_PUNCTUATION = str.maketrans("[],'", "    ")


@dataclass
class Thermo:
    """A loop's thermo output so far."""

    started: bool = False
    is_loop: bool = False  # and not only a table that the input prints
    columns: list[str] = field(default_factory=list)
    first_step: float | None = None
    last_step: float | None = None
    rows: int = 0
    layout: str = ""  # of its first row, which the later ones share
    energies: dict[str, float] = field(default_factory=dict)  # in its last row
    printed_widths: set[int] = field(default_factory=set)  # of rows that `fix print` may add
    halted: bool = False
    problem: str = ""

    @property
    def energy(self) -> float | None:
        """Return TotEng, or else its definition, since the style `yaml` prints only the two parts."""
        if "TotEng" in self.energies:
            return self.energies["TotEng"]
        if "PotEng" in self.energies and "KinEng" in self.energies:
            return float(Decimal(repr(self.energies["PotEng"])) + Decimal(repr(self.energies["KinEng"])))
        return None


@dataclass
class Summary:
    """A loop's `Loop time` line and what has followed it so far."""

    loop_time_s: float
    procs: int
    ranks: int | None
    threads: int | None
    steps: int
    atoms: int
    total_energy: float | None
    problem: str
    timesteps_per_s: float | None = None
    shares: dict[str, float] = field(default_factory=dict)
    in_table: bool = False
    past_table: bool = False
    # `prd`, `tad` and `hyper` first print a table of their own, with some of the same names.
    in_other_table: bool = False
    modern: bool = False  # in the format that came with "Total wall time", in 2015


def read_thermo(thermo: Thermo, line: str, is_indented: bool) -> None:
    """Take in a line of the style `one`, `multi` or YAML. Any other line changes nothing."""
    if block := _BLOCK.match(line):
        thermo.columns, thermo.energies, thermo.is_loop = [], {}, True
        _record(thermo, [float(block[1])], ["Step"])
        return
    # Thermo pads its columns, and `fix print` does not unless it is told to.
    layout = "padded" if is_indented or "  " in line else "plain"
    if line.startswith(("keywords: [", "- [")):
        layout = "yaml"
        line = line.partition("[")[2].translate(_YAML_PUNCTUATION)
    words = line.split()
    if len(words) > 2 and set(words[1::3]) == {"="}:
        in_block = thermo.last_step is not None and not thermo.columns
        if in_block and (values := _numbers(words[2::3])):
            _record(thermo, values, words[::3])
    elif values := _numbers(words):
        if not thermo.columns:
            thermo.printed_widths.add(len(values))
        elif len(values) == len(thermo.columns):
            _add_row(thermo, values, layout)
    elif _is_header(thermo, words):
        thermo.columns = words


def _add_row(thermo: Thermo, values: list[float], layout: str) -> None:
    thermo.layout = thermo.layout or layout
    if layout != thermo.layout:
        thermo.printed_widths.discard(len(values))  # The printed rows can be told from thermo's.
        return
    thermo.is_loop = thermo.is_loop or layout != "plain"
    thermo.rows += 1
    _record(thermo, values, thermo.columns)


def _is_header(thermo: Thermo, words: list[str]) -> bool:
    if thermo.last_step is not None or thermo.energies or "#" in words:
        return False  # Text between the rows is something that the input prints.
    # `thermo_style custom` may name neither column; then the header is what follows the set-up.
    follows_set_up = thermo.started and not thermo.columns
    return follows_set_up or "Step" in words or "TotEng" in words or "PotEng" in words


def _numbers(words: list[str]) -> list[float]:
    try:
        return [float(word.removesuffix("(ind)")) for word in words]  # Windows prints -nan(ind)
    except ValueError:
        return []


def _record(thermo: Thermo, values: list[float], names: list[str]) -> None:
    thermo.started = True
    for name, value in zip(names, values, strict=False):
        if not math.isfinite(value):
            problem = "NaN" if math.isnan(value) else "infinite"
            thermo.problem = thermo.problem or f"unstable: {name} is {problem} in the thermo output"
        elif name in _ENERGIES:
            thermo.energies[name] = value
        elif name == "Step":
            thermo.last_step = value
            thermo.first_step = value if thermo.first_step is None else thermo.first_step


def open_summary(loop_time: re.Match[str], thermo: Thermo) -> Summary:
    """Return the summary that begins with this match of LOOP_TIME."""
    seconds, procs, ranks, threads, steps, atoms = loop_time.groups()
    # If the last row is garbled, or `fix halt` left it out, the energy at hand is an earlier step's.
    first, last = thermo.first_step, thermo.last_step
    stale = first is not None and last is not None and last - first < int(steps)
    if thermo.halted and (last is None or len(thermo.columns) in thermo.printed_widths):
        stale = True  # Nothing shows that the last row is thermo's, and that of the last step.
    return Summary(
        loop_time_s=float(seconds),
        procs=int(procs),
        ranks=int(ranks) if ranks else None,
        threads=int(threads) if threads else None,
        steps=int(steps),
        atoms=int(atoms),
        total_energy=None if stale else thermo.energy,
        problem=thermo.problem,
    )


def read_summary(summary: Summary, line: str) -> None:
    """Take in a line that follows `Loop time`. One that is no part of the summary changes nothing."""
    if summary.past_table:
        return  # The per-thread table repeats the rows' names.
    if rate := _RATE.match(line):
        summary.timesteps_per_s = float(rate[1])
    elif use := _CPU_USE.match(line):
        summary.ranks, summary.threads = int(use[1]), int(use[2]) if use[2] else None
        summary.modern = True
    elif line.startswith("MPI task timing"):
        summary.in_table, summary.in_other_table = True, False
    elif _OTHER_TABLE.match(line):
        summary.in_other_table = True
    elif summary.in_other_table:
        summary.in_other_table = not line.startswith("Other")
    elif line.startswith("Thread timing"):
        summary.past_table = True
    elif row := _ROW.match(line) or _OLD_ROW.match(line):
        name = _OLD_NAMES.get(row[1].lower(), row[1].lower())
        if name in summary.shares:
            summary.problem = "garbled: two timing tables are mixed, as when programs share one output"
        if name in SECTIONS:
            summary.past_table = name == "other"
            summary.in_table = not summary.past_table
            if row[2]:
                summary.shares[name] = float(Decimal(row[2]) / 100)
