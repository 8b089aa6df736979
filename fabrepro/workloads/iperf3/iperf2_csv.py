"""Sort the lines of `iperf -y C` into streams and tests."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from fabrepro.workloads.iperf3.iperf2_rows import SUM, Address, End, Row, csv_row, csv_time
from fabrepro.workloads.iperf3.iperf2_streams import Stream, Test, is_server_port

_MAX_START_GAP_S = 1.5  # Time stamps are whole seconds, so parallel streams can seem a second apart.


@dataclass
class CsvLog:
    """The CSV lines so far. They have no banners, so addresses and time stamps must say it all."""

    tests: list[Test]
    more_columns: list[str] = field(default_factory=list)
    _streams: dict[tuple[object, ...], Stream] = field(default_factory=dict)
    _started: dict[tuple[object, ...], tuple[Test, float | None]] = field(default_factory=dict)
    _latest: Stream | None = None

    def add(self, match: re.Match[str]) -> None:
        """Take in a match of CSV_ROW."""
        row = csv_row(match, self.more_columns)
        is_sum = match["id"] == "-1"
        if is_sum and self._latest:
            if row.start_s == 0:
                self._latest.sums.append(row)
            return
        first = Address(match["host"], int(match["port"] or 0))
        second = Address(match["peer"], int(match["peer_port"] or 0))
        key = (first, second, match["id"], row.is_udp)
        stream = self._streams.get(key)
        if stream is None or _begins_anew(stream, row):
            stream = self._streams[key] = self._open(match, first, second, row)
        stream.rows.append(row)
        if not is_sum:
            self._latest = stream

    def _open(self, match: re.Match[str], first: Address, second: Address, row: Row) -> Stream:
        printed_at = csv_time(match)
        server_is_first = is_server_port(first.port, second.port)
        # Up to 2.1.7 the first address is the printing end's. Since then it is the sender's, at both ends.
        sender_is_first = printed_at is None or bool(self.more_columns)
        end: End | None = row.end
        if end is None and server_is_first and not sender_is_first:
            end = "receiver"
        is_swapped = end == "receiver" and server_is_first is not False and not sender_is_first
        flow = (second, first) if is_swapped else (first, second)
        stream = Stream(SUM, end, count=None) if match["id"] == "-1" else Stream(match["id"], end, flow)

        started_at = None if printed_at is None else printed_at - row.stop_s
        server_port = first.port if server_is_first else second.port
        key = (first.host, second.host, server_port, row.is_udp, end)
        test, test_started_at = self._started.get(key, (None, None))
        if test is None or not _is_parallel(test, stream, started_at, test_started_at, row):
            # An old UDP client prints the same fields as TCP, but a UDP server prints more.
            test = Test(protocol="TCP" if end == "receiver" and not row.is_udp else None)
            if printed_at is None:
                stream.count = None
                test.note = "it has no time stamps to show which streams ran together, so this is one stream"
            self.tests.append(test)
            self._started[key] = test, started_at
        test.streams.append(stream)
        return stream


def _begins_anew(stream: Stream, row: Row) -> bool:
    """Say whether the row is another test's. Addresses repeat in sums and with a fixed client port."""
    if stream.is_finished:
        return True
    if row.start_s > 0:
        return False
    if not stream.is_covered_by(row) or (row.end and stream.printed_by and row.end != stream.printed_by):
        return True
    return stream.label == SUM and len(stream.rows) == 1


def _is_parallel(
    test: Test, stream: Stream, started_at: float | None, test_started_at: float | None, row: Row
) -> bool:
    if started_at is None or test_started_at is None:
        return False
    if any(other.label == stream.label or other.is_finished for other in test.streams):
        return False
    return abs(started_at - test_started_at) < min(_MAX_START_GAP_S, max(0.75 * row.stop_s, 1))
