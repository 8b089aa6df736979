"""Parse LAMMPS logs and screen output of any version into loops."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from fabrepro.core.text import join
from fabrepro.workloads.iperf3.parse import log_text
from fabrepro.workloads.iperf3.result import log_excerpt
from fabrepro.workloads.lammps import log_tables
from fabrepro.workloads.lammps.log_tables import LOOP_TIME, Summary, Thermo

_TIMED_OUT = "timed out: the limit set by `timer timeout` was reached"
_CUT_SUMMARY = "cut off: the timing summary is incomplete"
_NO_END = "the log has no `Total wall time`, so it does not show whether LAMMPS went on after this loop"
_MAX_LINE_LENGTH = 100_000

_LINE = re.compile(r"[^\r\n]+")
_RANK_LABEL = re.compile(r"(?:\[\d+\]|\[[\d,]+\]<std(?:out|err)>:|\d+:(?!\S)) ?")  # MPICH, Open MPI, srun
_BANNER = re.compile(r"LAMMPS \((\d\d? [A-Za-z]{3,9} (\d{4})[^()]{0,200})\)$")
_ERROR = re.compile(r"ERROR(?: on proc \d+)?: ")
_SOURCE = re.compile(r"\.(?:cpp|h):\d+\)$")
_GRID = re.compile(r"(\d{1,6}) by (\d{1,6}) by (\d{1,6}) (?:MPI )?processor grid")
_OPENMP = re.compile(r"using \d+ OpenMP thread")
_ACCELERATOR = re.compile(r"KOKKOS mode .{0,60}is enabled|package\s+gpu\b|- Using acceleration for")
_PARTITIONS = re.compile(r"Running on (\d{1,6}) partitions of processors")
_FIX_PRINT = re.compile(r"""fix\s+\S+\s+\S+\s+print\s+\S+\s+(["'])(.*?)\1""")
_FIX_HALT = re.compile(r"fix\s+\S+\s+\S+\s+halt\s.*\smessage\s+no\b")
_COMMAND = re.compile(r"(?:run|minimize)\s+[\d.][^$#]*(?:#|$)")  # a line with $ is echoed again, filled in


@dataclass(frozen=True)
class Loop:
    """One `run` or `minimize`. Missing is None, never 0, and a failed loop has no metrics."""

    status: Literal["valid", "failed"] = "failed"
    reason: str = ""
    loop_time_s: float | None = None
    procs: int | None = None  # ranks times threads
    ranks: int | None = None
    threads: int | None = None
    steps: int | None = None
    atoms: int | None = None
    timesteps_per_s: float | None = None
    shares: Mapping[str, float] = field(default_factory=dict)  # of the loop time, by section
    total_energy: float | None = None
    version: str = ""
    accelerator: str = ""  # kokkos or gpu, where the log shows one


@dataclass
class _Log:
    """One start of LAMMPS, as far as it has been read."""

    version: str = ""
    modern: bool = False  # ends with "Total wall time"
    is_lammps: bool = False  # some line has shown that LAMMPS printed this
    ended: bool = False
    loops: list[Loop] = field(default_factory=list)
    grid_ranks: int = 0
    openmp: bool = False
    accelerator: str = ""
    has_timeout: bool = False
    command: str = ""  # an echoed `run` or `minimize` that has no `Loop time` yet
    thermo: Thermo = field(default_factory=Thermo)
    summary: Summary | None = None
    partitions: int = 0  # where this is the master log of `-partition`
    moved_to: str = ""  # the file that an echoed `log` command opened after the last loop
    printed_widths: set[int] = field(default_factory=set)  # of the rows of each echoed `fix print`
    halts_silently: bool = False
    setting_up: bool = False
    lost_atoms: str = ""  # the warning, which LAMMPS gives once though every later loop lacks them too
    error: str = ""
    error_is_own: bool = False  # LAMMPS names its source line; `print` and batch systems do not


def is_lammps(data: bytes) -> bool:
    """Return whether the data hold a LAMMPS log or screen output, even a failed or partial one."""
    text = log_text(data)
    if not any(mark in text for mark in ("LAMMPS (", "Loop time of", "lammps.cpp:")):
        return False
    return any(_banner(line) or _begins_log(line) for line, _ in _lines(text))


def parse_log(data: bytes) -> list[Loop]:
    """Return one result for each loop, in order, and at least one. Bad input gives a failed loop."""
    text = log_text(data)
    loops: list[Loop] = []
    log = _Log()
    for line, is_indented in _lines(text):
        if banner := _banner(line):
            loops += _finish(log)
            log = _Log(log_excerpt(banner[1]), modern=int(banner[2]) > 2015, is_lammps=True)
            continue
        log.is_lammps = log.is_lammps or _begins_log(line)
        _read(log, line, is_indented)
        if log.ended:
            loops += _finish(log)
            log = _Log()
    loops += _finish(log)
    return loops or [Loop(reason="not a LAMMPS log" if text.strip() else "empty: there is no output")]


def _lines(text: str) -> Iterator[tuple[str, bool]]:
    """Yield each line that may be LAMMPS's own, without a launcher's label, and whether it is indented."""
    echoed_print = ""
    for match in _LINE.finditer(text):
        line = match[0].rstrip().replace("\xa0", " ")  # as in a log copied from a web page
        if label := _RANK_LABEL.match(line.lstrip()):
            line = line.lstrip()[label.end() :]
        is_indented = line.startswith("  ")
        line = line.strip()
        if 0 < len(line) <= _MAX_LINE_LENGTH:
            if line not in echoed_print:
                yield line, is_indented
            echoed_print = line if line.startswith("print") else ""


def _banner(line: str) -> re.Match[str] | None:
    """Return the match of the line with which LAMMPS starts, unless that is in a comment."""
    # After a log that was cut off, the next one begins in the middle of a line.
    match = _BANNER.search(line)
    before = line[: match.start()] if match else ""
    return None if "#" in before and before.endswith(("#", " ", "\t")) else match


def _begins_log(line: str) -> bool:
    """Return whether a line shows LAMMPS without a banner, as after `log` or a bad command line."""
    return bool(LOOP_TIME.match(line) or (_ERROR.match(line) and "lammps.cpp:" in line))


def _read(log: _Log, line: str, is_indented: bool) -> None:
    """Update the state of the log with its next line."""
    if _ERROR.match(line):
        if not log.error_is_own:  # every rank may repeat it
            log.error, log.error_is_own = line, bool(_SOURCE.search(line))
    elif log.error and line.startswith(("For more information see", "Last command:", "Last input line:")):
        log.error_is_own = True
    elif loop_time := LOOP_TIME.match(line):
        _close_summary(log)
        _close_error(log)
        log.thermo.halted = log.thermo.halted or log.halts_silently
        log.summary = log_tables.open_summary(loop_time, log.thermo)
        if re.search(r"\spost\s+no\b", log.command):
            _close_summary(log)
        log.thermo, log.command = Thermo(), ""
        log.moved_to, log.setting_up = "", False
    elif line.startswith("Dangerous builds"):
        _close_summary(log)
        _close_untimed(log)
    elif line.startswith(("Per MPI rank memory", "Memory usage per processor")):
        _close_summary(log)
        printed_widths = log.printed_widths | log.thermo.printed_widths
        # `prd` and `tad` also set up without running, which prints one row.
        if log.thermo.is_loop and (log.thermo.rows != 1 or log.command or log.error_is_own):
            _close_untimed(log)
        problem = log.thermo.problem or log.lost_atoms
        log.thermo = Thermo(started=True, is_loop=True, printed_widths=printed_widths, problem=problem)
    elif command := _COMMAND.match(line):
        _close_summary(log)
        _close_untimed(log)
        log.command = command[0]
    elif line.startswith("Total wall time:") or line.split()[:2] in (["quit"], ["quit", "0"]):
        log.ended = True
    elif line.split()[0] == "quit" and line.split()[1].isdigit():
        log.error, log.error_is_own, log.ended = f"the input ended with `{line}`", True, True
    elif line.startswith("WARNING: Wall time limit reached"):
        log.thermo.problem = _TIMED_OUT
    elif line.startswith("WARNING: Lost atoms"):
        log.thermo.problem = log.lost_atoms = line
    elif line.split()[0] == "clear":
        log.lost_atoms = ""
    elif line.startswith("New timer settings:"):
        log.has_timeout = "timeout=off" not in line
    elif "Fix halt condition" in line and not line.startswith("#"):
        log.thermo.halted = True
    elif not _read_setting(log, line) and not line.startswith(("#", "WARNING")):
        log_tables.read_thermo(log.thermo, line, is_indented)
        if log.thermo.started:
            _close_summary(log)
        elif log.summary and line == "Stopping criterion = walltime limit reached":
            log.summary.problem = _TIMED_OUT
        elif log.summary:
            log_tables.read_summary(log.summary, line)


def _read_setting(log: _Log, line: str) -> bool:
    """Take in a line that says how LAMMPS is set up. Return False for any other line."""
    if grid := _GRID.match(line):
        log.grid_ranks = math.prod(map(int, grid.groups()))
    elif _OPENMP.match(line):
        log.openmp = True
    elif match := _ACCELERATOR.match(line):
        log.accelerator = "kokkos" if match[0].startswith("KOKKOS") else "gpu"
    elif match := _PARTITIONS.match(line):
        log.partitions = int(match[1])
    elif match := _FIX_PRINT.match(line):
        log.printed_widths.add(len(match[2].split()))
    elif _FIX_HALT.match(line):
        log.halts_silently = True
    elif line.startswith(("Setting up ", "Neighbor list info")):
        log.setting_up = True
    elif line.startswith(("log ", "log\t")):
        log.moved_to = line.split()[1]
    else:
        return False
    return True


def _fail(log: _Log, reason: str) -> None:
    log.loops.append(Loop(reason=log_excerpt(reason), version=log.version))


def _close_summary(log: _Log) -> None:
    """Add the loop whose timing summary was being read, if there is one."""
    summary, log.summary = log.summary, None
    if summary is None:
        return
    log.modern |= summary.modern
    if summary.problem or summary.in_table:
        _fail(log, summary.problem or _CUT_SUMMARY)
        return
    ranks, threads = summary.ranks, summary.threads
    if ranks is None and log.grid_ranks and summary.procs % log.grid_ranks == 0:
        ranks = log.grid_ranks
        threads = summary.procs // log.grid_ranks if log.openmp else None
    log.loops.append(
        Loop(
            status="valid",
            loop_time_s=summary.loop_time_s,
            procs=summary.procs,
            ranks=ranks,
            threads=threads,
            steps=summary.steps,
            atoms=summary.atoms,
            timesteps_per_s=summary.timesteps_per_s,
            shares=summary.shares,
            total_energy=summary.total_energy,
            accelerator=log.accelerator,
            version=log.version,
        )
    )


def _close_untimed(log: _Log) -> None:
    """Fail a loop that has no `Loop time` yet. LAMMPS has moved on, so it will get none."""
    if log.error_is_own:
        _close_error(log)
    elif log.thermo.is_loop:
        _fail(log, log.thermo.problem or "not timed: the loop has no `Loop time`, as after `timer off`")
    elif log.command and log.has_timeout:
        _fail(log, f"{_TIMED_OUT} before `{log.command.rstrip('# ')}`")
    log.thermo, log.command = Thermo(), ""


def _close_error(log: _Log) -> None:
    """Record an ERROR that LAMMPS survived, as when Python drives it, but only if LAMMPS printed it."""
    if log.error_is_own:
        _fail(log, log.error)
    log.error, log.error_is_own = "", False


def _finish(log: _Log) -> list[Loop]:
    """Return the loops of one start of LAMMPS, with a failed one at the end if its output was cut off."""
    if not log.is_lammps:
        return []
    if log.ended or log.error_is_own or (log.partitions and not log.error):
        _close_summary(log)
        if log.partitions and not log.error_is_own:
            log.thermo = Thermo()  # The master's table is of swaps or replicas.
        _close_untimed(log)
        if not log.loops:
            _fail(log, _why_no_loop(log))
        return log.loops
    if log.summary and _needs_no_summary(log, log.summary):
        _close_summary(log)
    if log.summary:
        cause, problem = _CUT_SUMMARY, log.summary.problem
    elif log.moved_to and not log.loops and not log.thermo.is_loop and not log.command:
        cause, problem = f"no loop: the `log` command sent the rest of the output to {log.moved_to}", ""
    elif log.thermo.is_loop or log.command or not log.loops or (log.setting_up and not log.moved_to):
        cause, problem = "cut off: the log ends before `Loop time`", log.thermo.problem
    elif log.error:
        cause, problem = "cut off: the log ends before `Total wall time`", ""
    else:
        # `quit`, `log` and a program that drives LAMMPS as a library all end a log in this way.
        if log.modern and log.loops[-1].status == "valid":
            log.loops[-1] = replace(log.loops[-1], reason=_NO_END)
        return log.loops
    _fail(log, join((cause, problem, log.error), "; "))
    return log.loops


def _needs_no_summary(log: _Log, summary: Summary) -> bool:
    """Say whether `Loop time` is the loop's last line by design. The screen does not echo `post no`."""
    if summary.timesteps_per_s or summary.modern or summary.in_table or summary.shares or log.error:
        return False
    previous = log.loops[-1] if log.loops else None
    if previous:
        return previous.status == "valid" and not previous.shares and not previous.timesteps_per_s
    return not log.version  # A program that drives LAMMPS may show no banner.


def _why_no_loop(log: _Log) -> str:
    if log.partitions:
        return (
            f"no loop: this is the master log of {log.partitions} partitions, and the loops are in the "
            "partitions' logs (log.lammps.0 or screen.0, and so on)"
        )
    return "no loop: LAMMPS ended without a `run` or `minimize`"
