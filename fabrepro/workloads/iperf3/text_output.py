"""Read the tests in iperf3's text output."""

from __future__ import annotations

import math
import re
from dataclasses import replace

from fabrepro.workloads.iperf3.result import (
    POWERS,
    Direction,
    Result,
    Total,
    bidir_note,
    bits_per_second,
    failed,
    is_possible_count,
    log_excerpt,
    measured,
    unless_placeholder,
)
from fabrepro.workloads.iperf3.text_log import Log, Row, split_log

_OPTIONS = re.compile(r"(\w+), (\d{1,4}) streams(?:.* (\d{1,9}) second test)?")
_RETRANSMITS = re.compile(r"\s+(-?\d{1,20})\s+sender")
_DATAGRAMS = re.compile(r" ms\s+(-?\d{1,18})/(\d{1,18}) .*receiver")


def read_text(text: str, lone_errors: bool = True) -> list[Result]:
    """Return a result for each distinct test, and with `lone_errors` for each error outside any test."""
    logs = [part for log in split_log(text) for part in _separate_tests(log)]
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


def _separate_tests(log: Log) -> list[Log]:
    """Split the rows that grep took from several tests. Only a [SUM] row shows that streams ran together."""
    names = list(dict.fromkeys(stream for stream, _, _ in log.summary if stream != "SUM"))
    rows = list(log.summary.values())
    may_be_cut = bool(log.side or log.headers) and not _has_only_receivers(log)
    if not log.is_excerpt or may_be_cut or log.error or any(row.role for row in rows):
        return [log]
    alone = names[:-1]
    if summed := next((key for key in log.summary if key[0] == "SUM"), None):
        stream_rows = [log.summary.get((name, *summed[1:])) for name in names]
        sizes = [_size(row) if row else 0 for row in stream_rows]
        whole = _size(log.summary[summed])
        first = next((n for n in range(len(names)) if math.isclose(sum(sizes[n:]), whole, rel_tol=0.01)), 0)
        alone = names[:first]
    parts = [
        Log(began=True, summary={key: log.summary.pop(key) for key in list(log.summary) if key[0] == name})
        for name in alone
    ]
    return [*parts, log]


def _has_only_receivers(log: Log) -> bool:
    """Say whether a filter dropped the senders' rows. A cut cannot, since a client prints those first."""
    return log.side != "server" and bool(log.summary) and all(end == "receiver" for _, _, end in log.summary)


def _read_log(log: Log) -> Result:
    """Return the result of one test, from its summary rows."""
    rows = [*log.intervals, *log.summary.values()]
    bidir = any(row.role for row in rows)
    options = _OPTIONS.match(log.options)
    streams = int(options[2]) if options else _count_streams(log, rows, bidir)

    # A test with several streams is read from its [SUM] row, and never from the row of one stream.
    stream = "SUM" if streams != 1 else next((row.stream for row in rows if not row.from_server), "")
    sent_row = log.summary.get((stream, False, "sender")) or _old_udp_summary(log, stream)
    received_row = log.summary.get((stream, False, "receiver"))
    sent, received = _total(sent_row), _total(received_row)

    setup = Result(
        version=log.version,
        protocol=log_excerpt(options[1]) if options else _protocol(log, rows),
        streams=streams,
        cc=log.cc and log_excerpt(log.cc),
        direction="bidir" if bidir else _direction(log, sent, received),
    )
    if log.error:
        return failed(setup, log.error)
    if problem := _unusable(log, sent_row, received_row) or _missing_summary(log, sent, received):
        return failed(setup, problem)
    asked_s = int(options[3]) if options and options[3] else 0
    if _interrupted(log, sent, received, asked_s):
        sign = "it stopped early" if log.side == "server" else "one end's figures are zeros"
        return failed(setup, f"incomplete: {sign}, as when a test is interrupted")
    if sent:
        sent = replace(sent, retransmits=_retransmits(log, sent))

    if log.side == "server":
        sent = unless_placeholder(sent)
        received = None if setup.direction == "reverse" else received
    notes = [bidir_note(_received_by_client(log, streams))] if bidir else []
    if any(row and _rate_is_coarse(row) for row in (sent_row, received_row)):
        notes.append("a rate printed with too few digits was worked out from bytes and time")
    return measured(setup, sent, received, *notes)


def _unusable(log: Log, sent_row: Row | None, received_row: Row | None) -> str:
    """Describe the first summary row that is printed but has no valid rate, or return ""."""
    printed = dict(log.unreadable)
    for end, row in ("sender", sent_row), ("receiver", received_row):
        if row and _total(row) is None:
            size = f"{row.size} {row.size_prefix}Bytes"
            rate = f"{row.rate} {row.rate_prefix}{row.rate_unit}/sec"
            printed[end] = f"{row.start}-{row.end} sec {size} {rate}"
    if not printed:
        return ""
    end, figures = next(iter(printed.items()))
    return f"unusable summary: the {end}'s row has no valid rate: {figures}"


def _missing_summary(log: Log, sent: Total | None, received: Total | None) -> str:
    """Return why the summary is not enough for a result, or "" if it is enough."""
    if received:
        return ""
    # The receiver's row comes last. Old UDP and a sending server have none, and grep may have dropped it.
    if sent and (log.side == "server" or not log.summary or log.done or log.is_excerpt):
        return ""
    if log.side == "server" and not log.began:
        return "no test: the server was listening, and no client's test is shown"
    if log.done or _has_only_receivers(log) or not (log.side or log.version or log.sockets or log.summary):
        lacking = "no [SUM] row for its streams" if log.summary else "no sender's or receiver's row"
        return f"no summary: the output has {lacking}"
    return "truncated: the test's output ends before its summary is complete"


def _retransmits(log: Log, sent: Total) -> int | None:
    """Return the count, or a stream's impossible one, since a sum that holds it can look right."""
    for row in log.summary.values():
        count = _RETRANSMITS.match(row.rest)
        if count and not row.from_server and not is_possible_count(int(count[1]), None):
            return int(count[1])
    return sent.retransmits


def _interrupted(log: Log, sent: Total | None, received: Total | None, asked_s: int) -> bool:
    """Say whether the test was interrupted. It still prints a summary, and its error may not be kept."""
    if log.side == "server":
        seconds = max(total.seconds or 0 for total in (sent, received) if total)
        return log.repeats_last_interval or seconds < 0.9 * asked_s
    # Figures from both ends show that they exchanged results, which they do only at the finish.
    zeros = [total for total in (sent, received) if total and not total.bps]
    return bool(zeros) and not (log.done and sent and received)


def _count_streams(log: Log, rows: list[Row], bidir: bool) -> int | None:
    names = {row.stream for row in rows if not row.from_server}
    count = max(len(names - {"SUM"}), len(log.sockets) // (2 if bidir else 1))
    if "SUM" in names and (count == 1 or not log.headers):
        return None  # The tail of a log shows only some of the streams.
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
    """Return the one unlabelled row, with the offered rate, that iperf3 printed for UDP up to 3.1."""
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
    """Return the figures of a summary row, or None if there is no row or its rate cannot be right."""
    if row is None:
        return None
    size = _size(row)
    seconds = float(row.end) - float(row.start)
    if _rate_is_coarse(row):
        bps = float(round(8 * size / seconds))
    else:
        bps = bits_per_second(row.rate, row.rate_prefix, row.rate_unit)
    if seconds < 0 or (size and not bps):
        return None
    retransmits = _RETRANSMITS.match(row.rest)
    counted = _DATAGRAMS.search(row.rest)
    arrived = int(counted[2]) - int(counted[1]) if counted else None
    return Total(bps, size, seconds, int(retransmits[1]) if retransmits else None, arrived)


def _size(row: Row) -> int:
    return round(float(row.size) * 2.0 ** (10 * POWERS[row.size_prefix]))


def _rate_is_coarse(row: Row) -> bool:
    """Say whether the rate has fewer digits than the size's three. `-f g` prints 2 Mbit/s as 0.00."""
    rate, seconds = float(row.rate), float(row.end) - float(row.start)
    # Rounding is off by up to 0.005 in the rate and in the time, and by 0.5% in the size.
    return float(row.size) > 0 and seconds > 0 and rate * (1 + 1 / seconds) < 1
