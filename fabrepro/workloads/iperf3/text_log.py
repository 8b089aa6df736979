"""Cut iperf3's text output into tests, and give each error line to its test."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import NamedTuple

# No pattern is anchored at the start of a line, so the prefixes of --timestamps and -T do no harm.
_ROW = re.compile(
    r"\[ *(\d+|SUM)\](?:\[([TR]X-[CS])\])?\s+(\d{1,9}\.\d{1,6})-\s*(\d{1,9}\.\d{1,6})\s+sec"
    r"\s+(\d{1,20}(?:\.\d+)?)\s+([KMGT]?)Bytes\s+(\d{1,20}(?:\.\d+)?)\s+([KMGT]?)(bits|Bytes)/sec(.*)"
)
_MARK = re.compile(
    r"iperf3: (?P<error>(?:error|interrupt|parameter error) - .*|the (?:client|server) has .*)"
    r"|iperf (?P<version>3[\w.+-]*)\s*$"
    r"|(?P<client>Connecting to host )"
    r"|(?P<listening>Server listening on \d)"
    r"|(?P<accepted>Accepted connection from )"
    r"|\[ *(?P<socket>\d+)\] local \S+ port \d+ connected to "
    r"|(?P<reverse>Reverse mode, )"
    r"|Starting Test: protocol: (?P<options>.*)"
    r"|\[ *ID\](?P<header>.*Interval.*)"
    r"|snd_tcp_congestion (?P<cc>\S+)"
    r"|(?P<servers_copy>Server output:)"
    r"|(?P<done>iperf Done\.)"
)
_SUMMARY_ROW = re.compile(r"\[ *(?:\d+|SUM)\]\S*\s+(\S+\s+sec\s.*\S)\s+(sender|receiver)\s*$")
_TITLE = re.compile(r"(?<!\S)(\S+):  ")
MAX_LINE_LENGTH = 500  # iperf3's lines are far shorter. The limit keeps the patterns' time linear.


class Row(NamedTuple):
    """A line of the table, as printed."""

    stream: str
    role: str | None  # TX-C and so on, with --bidir
    start: str
    end: str
    size: str
    size_prefix: str
    rate: str
    rate_prefix: str
    rate_unit: str
    rest: str

    @property
    def from_server(self) -> bool:
        """Say whether the row is about the direction from server to client of a --bidir test."""
        return self.role in ("RX-C", "TX-S")


@dataclass
class Log:
    """What was printed about one test."""

    side: str | None = None  # client or server
    version: str | None = None
    options: str = ""  # the rest of the "Starting Test" line of -V
    cc: str | None = None
    reverse: bool = False
    began: bool = False  # False for a server that only listens
    done: bool = False
    error: str | None = None
    headers: list[str] = field(default_factory=list)
    sockets: list[str] = field(default_factory=list)
    intervals: list[Row] = field(default_factory=list)
    last_table: int = 0  # where in `intervals` the latest header stands
    summary: dict[tuple[str, bool, str], Row] = field(default_factory=dict)  # by stream, from_server, end
    unreadable: dict[str, str] = field(default_factory=dict)  # summary rows with no numbers, by end
    lines: list[str] = field(default_factory=list)
    late_errors: list[str] = field(default_factory=list)  # These may belong to the next test.

    @property
    def is_excerpt(self) -> bool:
        """Say whether only summary rows are left of it, as after grep or tail."""
        return not (self.sockets or self.intervals)

    @property
    def repeats_last_interval(self) -> bool:
        """Say whether the last interval is printed twice, as iperf3 does when its peer is interrupted."""
        return bool(self.intervals) and self.intervals.count(self.intervals[-1]) > 1


def is_iperf3_line(line: str) -> bool:
    """Say whether iperf3 printed this line, and iperf 2 cannot have."""
    mark = _MARK.search(line)
    return bool(mark and mark.lastgroup != "header") or bool(_SUMMARY_ROW.search(line))


def split_log(text: str) -> list[Log]:
    """Return the tests in order. One whose `began` is False is an idle server, or an error with no test."""
    # A line with an escaped newline is a log quoted in a JSON string.
    lines = [line for line in text.splitlines() if len(line) <= MAX_LINE_LENGTH and "\\n" not in line]
    return [log for group in _by_title(lines) for log in _place_errors(_split(group))]


def _by_title(lines: list[str]) -> list[list[str]]:
    """Group the lines by their -T title, since clients that run side by side interleave their lines."""
    titles = {m[1] for line in lines if ":  Connecting to host" in line and (m := _TITLE.search(line))}
    if len(titles) < 2:
        return [lines]
    groups: dict[str, list[str]] = {}
    title = ""
    for line in lines:
        if (match := _TITLE.search(line)) and match[1] in titles:
            title = match[1]
        groups.setdefault(title, []).append(line)
    return list(groups.values())


def _split(lines: list[str]) -> list[Log]:
    """Split the lines into tests. The server's output that a client repeats is skipped."""
    logs = [Log()]
    in_servers_copy = False
    for line in lines:
        # A line with two rates is two rows that ran together, and its label may belong to either.
        if line.count("/sec") == 1 and (match := _ROW.search(line)):
            if not in_servers_copy:
                _add_row(logs, Row._make(match.groups()))
                logs[-1].lines.append(line)
        elif match := _SUMMARY_ROW.search(line):
            if not in_servers_copy:
                _add_unreadable(logs, match[2], " ".join(match[1].split()))
                logs[-1].lines.append(line)
        elif (match := _MARK.search(line)) and (kind := match.lastgroup):
            if kind in ("servers_copy", "done", "client", "error"):
                in_servers_copy = kind == "servers_copy"
            if not in_servers_copy:
                if _opens_test(logs[-1], kind):
                    logs.append(Log())
                _add_mark(logs[-1], kind, match[kind].strip())
                logs[-1].lines.append(line)
    return logs


def _add_row(logs: list[Log], row: Row) -> None:
    """Add a row to the last test, or start a new test if the row cannot be part of that one."""
    log = logs[-1]
    end = ""
    if "sender" in row.rest or "receiver" in row.rest:
        end = "sender" if "sender" in row.rest else "receiver"
    key = (row.stream, row.from_server, end) if end else None
    follows_sum = row.stream != "SUM" and not row.role and ("SUM", False, end) in log.summary
    follows_unreadable = log.is_excerpt and (end in log.unreadable or "receiver" in log.unreadable)
    if log.done or key in log.summary or follows_sum or follows_unreadable:
        log = Log()
        logs.append(log)
    log.began = True
    if key:
        log.summary[key] = row
    else:
        log.intervals.append(row)


def _add_unreadable(logs: list[Log], end: str, figures: str) -> None:
    log = logs[-1]
    if log.done or (log.is_excerpt and (end in log.unreadable or any(key[2] == end for key in log.summary))):
        log = Log()
        logs.append(log)
    log.began = True
    log.unreadable.setdefault(end, figures)


def _opens_test(log: Log, kind: str) -> bool:
    """Say whether a line of this kind belongs to a new test, and not to `log`."""
    if kind == "version":
        return log != Log()
    if kind in ("client", "listening"):
        return log.began or log.side is not None or (bool(log.late_errors) and not log.version)
    if kind == "accepted":
        return log.began
    if kind == "socket":
        return log.done or bool(log.summary or log.intervals)
    return kind == "header" and (log.done or bool(log.summary))


def _add_mark(log: Log, kind: str, value: str) -> None:
    """Note what a line outside the table says about its test. `kind` names the group of _MARK."""
    if kind in ("client", "accepted", "socket"):
        log.began = True
    if kind == "error":
        if log.done or (log.summary and log.side == "server") or not (log.began or log.side or log.version):
            log.late_errors.append(value)
        else:
            log.error = log.error or value
    elif kind == "client":
        log.side = kind
    elif kind in ("listening", "accepted"):
        log.side = "server"
    elif kind == "version":
        log.version = value
    elif kind == "options":
        log.options = value
    elif kind == "socket":
        log.sockets.append(value)
    elif kind == "header":
        log.headers.append(value)
        log.last_table = len(log.intervals)
    elif kind == "cc":
        # --bidir names an algorithm after each direction's summary.
        if log.summary and not next(reversed(log.summary.values())).from_server:
            log.cc = value
    elif kind == "reverse":
        log.reverse = True
    elif kind == "done":
        log.done = True


def _place_errors(logs: list[Log]) -> list[Log]:
    """Give each error to its test. A terminal shows stderr after the test, and a redirected file before."""
    placed = []
    for log, following in zip(logs, [*logs[1:], Log()], strict=True):
        placed.append(log)
        errors = log.late_errors
        if "server" in (log.side, following.side) and log.side != "client":
            _place_server_errors(errors, log, following)
            continue
        if errors and following.began and not following.done and not following.error:
            following.error = errors.pop()
        placed += [Log(error=error, lines=[error]) for error in errors]
    return placed


def _place_server_errors(errors: list[str], before: Log, after: Log) -> None:
    """Give each error that a server printed between two tests to the test that it cut short."""
    if not errors:
        return
    tests = [log for log in (before, after) if log.began]
    cut = [log for log in tests if log.repeats_last_interval or not log.summary]
    for error in errors:
        if "start listener" in error:  # A second server tried the same port, which harms no test.
            suspects = [] if tests else [after]
        elif "server has terminated" in error and after.side and not after.began:
            suspects = [after]  # The server was stopped while it waited for the next client.
        else:
            # If nothing shows which of the two tests had the error, both are marked as failed.
            suspects = [log for log in cut if not log.error][:1] or cut or tests or [after]
        for log in suspects:
            log.error = log.error or error
