"""Read the tests in iperf3's text output."""

from __future__ import annotations

import re

from fabrepro.workloads.iperf3.result import (
    NOT_IPERF3,
    Direction,
    Result,
    Total,
    bidir_note,
    failed,
    measured,
    printable,
    unless_placeholder,
)
from fabrepro.workloads.iperf3.text_log import Log, Row, split_log

_POWER = {"": 0, "K": 1, "M": 2, "G": 3, "T": 4}
_OPTIONS = re.compile(r"(\w+), (\d{1,4}) streams(?:.* (\d{1,9}) second test)?")
_RETRANSMITS = re.compile(r"\s+(\d{1,18})\s+sender")


def read_text(text: str, lone_errors: bool = True) -> list[Result]:
    """A result for each distinct test, and with `lone_errors` for each error that no test explains."""
    logs = split_log(text)
    results = []
    seen = set()
    for log in logs:
        # Two tests differ at least in their ports. Without those lines, equal figures may be two tests.
        lines = tuple(line for line in log.lines if "iperf3: " not in line)
        if log.sockets and lines in seen:
            continue
        seen.add(lines)
        if log.began or (lone_errors and log.error and log.side != "server"):
            results.append(_read_log(log))
    if not results and lone_errors:
        results = [_read_log(log) for log in logs if log.error or log.side or log.version][:1]
    return results


def _read_log(log: Log) -> Result:
    if log.side == "iperf2":
        return Result(reason=f"{NOT_IPERF3} (iperf 2)")
    rows = [*log.intervals, *log.summary.values()]
    bidir = any(row.role for row in rows)
    options = _OPTIONS.match(log.options)
    streams = int(options[2]) if options else _count_streams(log, rows, bidir)

    # Several streams have a [SUM] row; one of theirs must never stand in for it.
    stream = "SUM" if streams != 1 else next((row.stream for row in rows if not row.from_server), "")
    sent_row = log.summary.get((stream, False, "sender")) or _old_udp_summary(log, stream)
    received_row = log.summary.get((stream, False, "receiver"))
    sent, received = _total(sent_row), _total(received_row)

    setup = Result(
        version=log.version,
        protocol=printable(options[1]) if options else _protocol(log, rows),
        streams=streams,
        cc=log.cc and printable(log.cc),
        direction="bidir" if bidir else _direction(log, sent, received),
    )
    if log.error:
        return failed(setup, log.error)
    # Apart from old UDP, a client prints both ends and a server at least its own.
    one_end_will_do = log.side == "server" or (sent_row is not None and not log.summary)
    if not (sent and received) and not (one_end_will_do and (sent or received)):
        return failed(setup, "truncated: the output has no complete summary")
    if _interrupted(log, sent, received, int(options[3]) if options and options[3] else 0):
        return failed(setup, "incomplete: the test was interrupted, or its output is truncated")

    if log.side == "server":
        sent = unless_placeholder(sent)
        received = None if setup.direction == "reverse" else received
    notes = [bidir_note(_received_by_client(log, streams))] if bidir else []
    if any(row and _rate_is_coarse(row) for row in (sent_row, received_row)):
        notes.append("a rate printed with too few digits was worked out from bytes and time")
    return measured(setup, sent, received, *notes)


def _interrupted(log: Log, sent: Total | None, received: Total | None, asked_s: int) -> bool:
    """An interrupted test prints a summary too, and its error is lost when only stdout was kept."""
    if log.side == "server":
        seconds = max(total.seconds or 0 for total in (sent, received) if total)
        return log.repeats_last_interval or seconds < 0.9 * asked_s
    # Figures from both ends show that they exchanged results, which they do only at the finish.
    return not log.done and not (unless_placeholder(sent) and unless_placeholder(received))


def _count_streams(log: Log, rows: list[Row], bidir: bool) -> int | None:
    names = {row.stream for row in rows if not row.from_server}
    count = max(len(names - {"SUM"}), len(log.sockets) // (2 if bidir else 1))
    if "SUM" in names and (count == 1 or not log.headers):
        return None  # the tail of a log, which shows only some of the streams
    return count or None


def _protocol(log: Log, rows: list[Row]) -> str | None:
    if any("Datagrams" in header for header in log.headers) or any(" ms " in row.rest for row in rows):
        return "UDP"
    return "TCP" if rows else None


def _direction(log: Log, sent: Total | None, received: Total | None) -> Direction | None:
    if log.reverse:
        return "reverse"
    if log.side == "client":
        return "forward" if log.sockets else None
    if log.side != "server":
        return None
    # A server's log does not name the direction, but has figures for its own end only.
    if unless_placeholder(sent):
        return None if unless_placeholder(received) or not log.summary else "reverse"
    return "forward" if received else None


def _old_udp_summary(log: Log, stream: str) -> Row | None:
    """Up to 3.1, when the column was "Bandwidth", UDP had one unlabelled row: the offered rate."""
    if log.summary or len(log.headers) < 2 or not re.search("Bandwidth.*Jitter", log.headers[-1]):
        return None
    table = log.intervals[log.last_table :]
    return next((row for row in table if row.stream == stream and float(row.start) == 0), None)


def _received_by_client(log: Log, streams: int | None) -> Total | None:
    for (stream, from_server, end), row in log.summary.items():
        if log.side != "server" and from_server and end == "receiver" and (streams == 1 or stream == "SUM"):
            return _total(row)
    return None


def _total(row: Row | None) -> Total | None:
    if row is None:
        return None
    size = round(float(row.size) * 1024 ** _POWER[row.size_prefix])
    seconds = float(row.end) - float(row.start)
    if _rate_is_coarse(row):
        bps = float(round(8 * size / seconds))
    elif row.rate_unit == "bits":  # iperf3 counts bits in thousands and bytes in 1,024s
        bps = float(f"{row.rate}e{3 * _POWER[row.rate_prefix]}")
    else:
        bps = 8 * float(row.rate) * 1024 ** _POWER[row.rate_prefix]
    if seconds < 0 or (size and not bps):
        return None
    retransmits = _RETRANSMITS.match(row.rest)
    return Total(bps, size, seconds, int(retransmits[1]) if retransmits else None)


def _rate_is_coarse(row: Row) -> bool:
    """`-f g` prints 2 Mbit/s as 0.00. Then the size, which always has three digits, says more."""
    rate, seconds = float(row.rate), float(row.end) - float(row.start)
    # Rounding is off by up to 0.005 in the rate and in the time, and by 0.5% in the size.
    return float(row.size) > 0 and seconds > 0 and rate * (1 + 1 / seconds) < 1
