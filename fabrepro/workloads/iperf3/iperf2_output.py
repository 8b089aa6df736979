"""Read the tests in iperf 2's output, which is what Mininet's users have."""

from __future__ import annotations

import math
import re
from dataclasses import replace
from itertools import groupby

from fabrepro.workloads.iperf3.iperf2_rows import CSV_HEADER, CSV_ROW, ROW, Row, Stream, Test, join_ends
from fabrepro.workloads.iperf3.iperf2_text import CLIENT, CONNECTION, REFUSAL, SERVER, UDP_LINE, split_tests
from fabrepro.workloads.iperf3.result import Result, Total, bits_per_second, failed, log_excerpt, measured
from fabrepro.workloads.iperf3.text_log import MAX_LINE_LENGTH, is_iperf3_line

_IPERF2 = Result(tool="iperf2")
_TOOL_NOTE = "read as iperf 2"
_UNKNOWN_END = "the output does not show which end printed it, so its rate is given as the sender's"
_RATE = r"u?'(\d{1,20}(?:\.\d{1,9})?) ([KMGT]?)(bits|Bytes)/sec'"
# Mininet's `iperf` command prints the server's rate and then the client's, after the offered one for UDP.
_MININET = re.compile(rf"\*\*\* Results: \[(u?'[^']*', )??{_RATE}, {_RATE}\]")
_IPERF2_LINES = (CLIENT, SERVER, CONNECTION, REFUSAL, UDP_LINE, CSV_ROW, CSV_HEADER, _MININET)
_USUAL_INTERVALS_S = (0.5, 1)
_SUM_SIZE_TOLERANCE = 0.02  # Each size has three digits.
_SUM_TIME_TOLERANCE = 0.05


def split_by_tool(text: str) -> list[tuple[bool, str]]:
    """Split the text where the tool changes. Return pairs of whether a part is iperf 2's, and the part."""
    is_iperf2 = False

    def follow(line: str) -> bool:
        nonlocal is_iperf2
        if len(line) <= MAX_LINE_LENGTH and "\\n" not in line:
            is_iperf2 = not is_iperf3_line(line) if is_iperf2 else _is_iperf2_line(line)
        return is_iperf2

    return [(key, "\n".join(lines)) for key, lines in groupby(text.splitlines(), key=follow)]


def read_iperf2(text: str) -> list[Result]:
    """Return a result for each direction of each test."""
    lines = [line for line in text.splitlines() if len(line) <= MAX_LINE_LENGTH and "\\n" not in line]
    tests = join_ends(_distinct(split_tests(lines)))
    summaries = filter(None, map(_MININET.search, lines))
    return [*map(_read_test, tests), *map(_read_mininet, summaries)]


def _is_iperf2_line(line: str) -> bool:
    if row := ROW.search(line):
        # iperf3 prints two decimals and pads them. iperf 2 prints one or four, or two with no padding.
        has_two_decimals = len(row["stop"].partition(".")[2]) == 2
        is_unpadded = f"] {row['start']}-{row['stop']} sec  " in line and float(row["start"]) < 100
        return (is_unpadded or not has_two_decimals) and not is_iperf3_line(line)
    return any(pattern.search(line.rstrip()) for pattern in _IPERF2_LINES)


def _distinct(tests: list[Test]) -> list[Test]:
    """Drop a second copy of a test. Without its ports, equal figures may be two tests."""
    first: dict[object, Test] = {}
    for test in tests:
        has_ports = test.streams and all(stream.flow for stream in test.streams)
        content = tuple((stream.flow, stream.end, *stream.rows) for stream in test.streams)
        first.setdefault(content if has_ports else test, test)
    return list(first.values())


def _read_mininet(match: re.Match[str]) -> Result:
    received, sent = (Total(bits_per_second(*match.group(n, n + 1, n + 2)), None, None) for n in (2, 5))
    setup = replace(_IPERF2, protocol="UDP" if match[1] else "TCP", streams=1, direction="forward")
    # For UDP, what Mininet takes from the client's output is the server's report again.
    return measured(setup, None if match[1] else sent, received, f"{_TOOL_NOTE}, from Mininet's summary")


def _read_test(test: Test) -> Result:
    """Return a test's result, with notes on whatever its output leaves in doubt."""
    streams = test.streams
    peers = [stream.peer for stream in streams if stream.peer and stream.peer.total]
    is_udp = any(row.is_udp for stream in (*streams, *peers) for row in stream.rows)
    setup = replace(
        _IPERF2,
        protocol="UDP" if is_udp else test.protocol,
        streams=_count_streams(streams),
        cc=test.cc and log_excerpt(test.cc),
        direction=test.direction,
    )
    end = streams[0].printed_by if streams else None
    if problem := _problem(test, bool(peers)):
        return failed(setup, f"{problem} (iperf 2)")

    total = _total(streams)
    notes = [_TOOL_NOTE, test.note, *(stream.total.note for stream in streams if stream.total)]
    if all(len(stream.rows) == 1 and stream.rows[0].stop_s in _USUAL_INTERVALS_S for stream in streams):
        notes.append("its only row is short, and may be the first interval of a longer test")
    if end == "receiver":
        return measured(setup, None, total, *dict.fromkeys(notes))
    unusable = [peer.rows[-1].note for peer in peers if peer.rows[-1].bps is None]
    if end is None:
        notes.append(_UNKNOWN_END)
    elif unusable:
        notes.append(f"the receiver's rate {unusable[0]}")
    elif 0 < len(peers) < len(streams):
        notes.append(f"the receiver reported on {len(peers)} of {len(streams)} streams")
    elif test.unanswered and not peers:
        notes.append("the server's report never arrived")
    received = _total(peers) if len(peers) == len(streams) and not unusable else None
    return measured(setup, total, received, *dict.fromkeys(notes))


def _problem(test: Test, has_report: bool) -> str:
    """Return why the test has no usable result, or "" if it has one."""
    if test.error:
        return test.error
    if "refused" in test.unanswered and not has_report:
        return f"{test.unanswered}, so no server was listening"
    for stream in test.streams:
        if not stream.rows:
            return "truncated: the output has a connection but no figures, as when iperf is killed"
        if stream.total is None:
            stop = f"{stream.rows[-1].stop_s:g} s"
            if stream.flow is None:
                return f"no total: the output has only intervals, up to {stop}"
            return f"truncated: the intervals end at {stop} with no total, as when iperf is killed"
        if stream.total.bps is None:
            return f"unusable: the total's rate {stream.total.note}"
    return ""


def _count_streams(streams: list[Stream]) -> int | None:
    if len(streams) == 1:
        return streams[0].count
    printed = _printed_sum(streams)
    if printed and not _adds_up(printed, streams):
        return None  # The tail of a log shows only some of the streams.
    return len(streams) or None


def _total(streams: list[Stream]) -> Total:
    """Sum the streams, each of which has a usable total."""
    totals = [stream.rows[-1] for stream in streams]
    seconds = max(row.stop_s for row in totals)
    size_bytes = sum(row.size_bytes for row in totals)
    retransmits = [row.retransmits for row in totals if row.retransmits is not None]
    datagrams = [row.datagrams for row in totals if row.datagrams is not None]
    if printed := _printed_sum(streams):
        if not _adds_up(printed, streams):
            return Total(printed.bps or 0, printed.size_bytes, printed.stop_s, printed.retransmits)
        bps, size_bytes, seconds = printed.bps or 0, printed.size_bytes, printed.stop_s
    elif len(totals) > 1 and seconds:
        bps = float(round(sum((row.bps or 0) * row.stop_s for row in totals) / seconds))
    else:
        bps = sum(row.bps or 0 for row in totals)
    return Total(
        bps,
        size_bytes,
        seconds,
        retransmits=sum(retransmits) if len(retransmits) == len(totals) else None,
        datagrams=sum(datagrams) if datagrams else None,
    )


def _printed_sum(streams: list[Stream]) -> Row | None:
    """Find the [SUM] row of just these streams. With -d, iperf 2 also sums both directions."""
    if len(streams) < 2 or not all(stream.total for stream in streams):
        return None
    longest_s = max(stream.rows[-1].stop_s for stream in streams)
    is_excerpt = not any(stream.flow for stream in streams)
    rows = [
        row
        for stream in streams
        for row in stream.sums
        if row.bps is not None and row.stop_s >= (1 - _SUM_TIME_TOLERANCE) * longest_s
        if is_excerpt or _adds_up(row, streams)
    ]
    return max(rows, key=lambda row: row.stop_s, default=None)


def _adds_up(printed: Row, streams: list[Stream]) -> bool:
    """Say whether the size in a [SUM] row is the sum of these streams' totals."""
    size_bytes = sum(stream.rows[-1].size_bytes for stream in streams)
    return math.isclose(printed.size_bytes, size_bytes, rel_tol=_SUM_SIZE_TOLERANCE)
