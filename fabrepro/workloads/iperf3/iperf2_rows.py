"""Read the rows of iperf 2, in text or CSV, and sort them into streams and tests."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Literal, NamedTuple

from fabrepro.workloads.iperf3.result import POWERS, Direction, bits_per_second

End = Literal["sender", "receiver"]

SUM = "SUM"
_MAX_BPS = 1e13  # Old versions overflow, and print rates of 1e20 bit/s.

_DEFAULT_PORT = 5001
_FIRST_EPHEMERAL_PORT = 32768
_TIME_SLACK_S = 0.11  # Old versions round times to a tenth of a second.
_MAX_START_GAP_S = 1.5  # Time stamps are whole seconds, so parallel streams can seem a second apart.

_TIME = r"\d{1,9}\.\d{1,6}"
_AMOUNT = r"\d{1,24}(?:\.\d{1,9})?"
ROW = re.compile(
    rf"\[ *(?P<star>\*)? *(?P<id>\d{{1,9}}|SUM)(?:-(?P<streams>\d{{1,4}}))?\] *"
    rf"(?P<start>{_TIME}) *- *(?P<stop>{_TIME})\s+sec\s+(?P<size>{_AMOUNT})\s+(?P<size_prefix>[KMGT]?)Bytes"
    r"\s+(?P<rate>\S{1,40})\s+(?P<rate_prefix>[KMGT]?|\(null\))(?P<unit>bits|Bytes|s)/sec(?P<rest>.*)"
)
CSV_ROW = re.compile(
    r"(?P<stamp>\d{14})(?:\.\d+)?,(?P<host>[^,]*),(?P<port>\d{0,5}),(?P<peer>[^,]*),(?P<peer_port>\d{0,5}),"
    rf"(?P<id>-1|\d{{1,9}}),(?P<start>{_TIME})[-,](?P<stop>{_TIME}),(?P<size>\d{{1,24}}),(?P<rate>-?\d{{1,24}})"
    r"(?P<rest>(?:,[^,]*)*)$"
)
CSV_HEADER = re.compile(r"time,srcaddress,srcport,dstaddr,dstport,transferid,istart,iend,bytes,speed(,.*)")

_DATAGRAMS = re.compile(r"\s+\S+ ms\s+(-?\d{1,18})/ *(\d{1,18}) +\(")
_READS = re.compile(r"\s\d+=\d+:\d+:")
_WRITES = re.compile(r"\s+\d+/\d+(?!\d| +\()(?:\s+(-?\d{1,20})(?=\s+\S+/))?")
_SUMMED_RETRIES = re.compile(r"\s+\d+/\d+\s+(-?\d{1,20})\s*$")


class Address(NamedTuple):
    host: str
    port: int


@dataclass(frozen=True)
class Row:
    """One interval or total. A rate that is no usable number is None."""

    start_s: float
    stop_s: float
    size_bytes: int
    bps: float | None
    end: End | None = None  # where the row's own columns show who printed it
    is_udp: bool = False
    retransmits: int | None = None
    datagrams: int | None = None  # those that arrived
    note: str = ""


@dataclass(eq=False)
class Stream:
    """What one end printed about one direction of one connection."""

    label: str
    end: End | None = None
    flow: tuple[Address, Address] | None = None  # from the sender to the receiver
    count: int | None = 1  # A sum whose streams are not shown stands for several.
    rows: list[Row] = field(default_factory=list)
    sums: list[Row] = field(default_factory=list)  # the [SUM] rows from time 0 that followed its rows
    peer: Stream | None = None  # for a sender, what the receiver printed

    @property
    def total(self) -> Row | None:
        """Return the last row if it starts at 0. That is the total, which iperf 2 does not label."""
        return self.rows[-1] if self.rows and self.rows[-1].start_s == 0 else None

    @property
    def is_finished(self) -> bool:
        """Say whether the total was printed. A single row from time 0 may only be the first interval."""
        return len(self.rows) > 1 and self.total is not None

    @property
    def printed_by(self) -> End | None:
        """Return the end that printed the rows, going by their columns where those show it."""
        return next((row.end for row in reversed(self.rows) if row.end), self.end)

    def is_covered_by(self, row: Row) -> bool:
        """Say whether the row spans all of this stream's rows, as their total does."""
        return bool(self.rows) and row.start_s == 0 and row.stop_s >= self.rows[-1].stop_s - _TIME_SLACK_S


@dataclass(eq=False)
class Test:
    """One direction of one test: its parallel streams, as one end saw them."""

    streams: list[Stream] = field(default_factory=list)
    protocol: str | None = None
    direction: Direction | None = None
    cc: str | None = None
    error: str = ""
    note: str = ""
    unanswered: str = ""  # the error of a UDP client that could not read the server's report


@dataclass
class CsvLog:
    """The CSV lines read so far. They have no banners, so only addresses and times tell tests apart."""

    tests: list[Test]
    more_columns: list[str] = field(default_factory=list)
    _streams: dict[tuple[object, ...], Stream] = field(default_factory=dict)
    _started: dict[tuple[object, ...], tuple[Test, float | None]] = field(default_factory=dict)
    _latest: Stream | None = None

    def add(self, match: re.Match[str]) -> None:
        """Add a match of CSV_ROW to its stream, or start a new stream with it."""
        row = _csv_row(match, self.more_columns)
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
        """Start a stream, and add it to the test that it is parallel to or to a new one."""
        printed_at = _csv_time(match)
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


def text_row(match: re.Match[str]) -> Row:
    """Read a match of ROW."""
    start_s, stop_s = float(match["start"]), float(match["stop"])
    rest = match["rest"]
    size_bytes = round(float(match["size"]) * 1024 ** POWERS[match["size_prefix"]])
    bps, note = _text_rate(match, size_bytes, stop_s - start_s)
    end: End | None = None
    retransmits = datagrams = None
    if counted := _DATAGRAMS.match(rest):
        end = "receiver"
        datagrams = int(counted[2]) - int(counted[1])
    elif _READS.search(rest) and match["id"] != SUM:  # A sending server prints reads for a sum too.
        end = "receiver"
    elif writes := _WRITES.match(rest):
        end = "sender"
        if match["id"] == SUM:
            writes = _SUMMED_RETRIES.match(rest) or writes
        retransmits = int(writes[1]) if writes[1] else None
    is_udp = datagrams is not None or " pps" in rest
    return Row(start_s, stop_s, size_bytes, bps, end, is_udp, retransmits, datagrams, note)


def is_server_port(port: int, other: int) -> bool | None:
    """Say whether `port` is the server's end of a connection, or return None if the numbers do not show."""
    if port != other and _DEFAULT_PORT in (port, other):
        return port == _DEFAULT_PORT
    if min(port, other) < _FIRST_EPHEMERAL_PORT <= max(port, other):
        return port < other
    return None


def join_ends(tests: list[Test]) -> list[Test]:
    """Give each sender its receiver's rows, where the file has both, and drop the tests that this empties."""
    senders: dict[tuple[Address, Address], list[Stream]] = {}
    for stream in (stream for test in tests for stream in test.streams):
        if stream.flow and stream.printed_by != "receiver":
            senders.setdefault(stream.flow, []).append(stream)
    for waiting in senders.values():
        waiting.reverse()  # A fixed client port repeats a flow, and its tests are then paired in order.
    kept = []
    for test in tests:
        alone = []
        for stream in test.streams:
            if stream.flow and stream.printed_by == "receiver" and senders.get(stream.flow):
                sender = senders[stream.flow].pop()
                if stream.total or not sender.peer:
                    sender.end, sender.peer = "sender", stream
            else:
                alone.append(stream)
        if alone or not test.streams:
            test.streams = alone
            kept.append(test)
    return kept


def _csv_row(match: re.Match[str], more_columns: list[str]) -> Row:
    """Read a match of CSV_ROW. `more_columns` names the fields after the rate, where 2.2 prints a header."""
    fields = match["rest"].split(",")[1:]
    named = dict(zip(more_columns, fields, strict=True)) if len(more_columns) == len(fields) else {}
    is_udp = "jitter" in named if named else len(fields) == 5
    end: End | None = None
    if "writecnt" in named or "readcnt" in named:
        end = "sender" if "writecnt" in named else "receiver"
    datagrams = None
    if is_udp and end != "sender":
        lost, total = _integer(fields[1]) or 0, _integer(fields[2]) or 0
        datagrams = total - lost if total > 0 else None
        if total < 0:
            end = "sender"
        elif lost > 0 or fields[0].strip("0."):  # Only a receiver knows loss and jitter.
            end = "receiver"
    start_s, stop_s, size_bytes = float(match["start"]), float(match["stop"]), int(match["size"])
    bps: float | None = float(match["rate"])
    note = ""
    if not 0 <= float(match["rate"]) <= _MAX_BPS:
        bps, note = None, f"is printed as {match['rate']} bit/s, which is an overflow"
    elif float(match["rate"]) * (stop_s - start_s + 0.1) < 4 * size_bytes:
        bps, note = None, "lacks digits, as it is far too low for the bytes and the time"
    elif stop_s <= start_s and not size_bytes:
        bps, note = None, "covers no time and no data"
    retransmits = _integer(named.get("tcpretry", ""))
    return Row(start_s, stop_s, size_bytes, bps, end, is_udp, retransmits, datagrams, note)


def _csv_time(match: re.Match[str]) -> float | None:
    """Return when a match of CSV_ROW was printed, in seconds. Without `-i`, 2.1.8 prints 1970."""
    try:
        printed = datetime.strptime(match["stamp"], "%Y%m%d%H%M%S").replace(tzinfo=UTC)
    except ValueError:
        return None
    return printed.timestamp() if printed.year > 1970 else None


def _text_rate(match: re.Match[str], size_bytes: int, seconds: float) -> tuple[float | None, str]:
    """Return the rate and a note about it. `-f` with too large a unit rounds the digits away."""
    if not re.fullmatch(_AMOUNT, match["rate"]) or match["unit"] == "s" or match["rate_prefix"] not in POWERS:
        return None, f"is printed as {match['rate']}"
    bps = bits_per_second(match["rate"], match["rate_prefix"], match["unit"])
    if bps > _MAX_BPS:
        return None, f"is printed as {bps:.3g} bit/s, which is an overflow"
    if not bps and not size_bytes:
        if seconds <= 0:
            return None, "covers no time and no data"
        if match["size_prefix"] not in ("", "K"):
            return None, "is rounded to 0 by too large a unit (-f)"
        return 0.0, ""
    error = _rounding_error(match["rate"])
    if error > 0.01 and seconds > 0:
        if _rounding_error(match["size"]) + _rounding_error(match["stop"]) < error:
            note = "a rate printed with too few digits was worked out from bytes and time"
            return float(round(8 * size_bytes / seconds)), note
        return bps, f"a rate is printed with few digits, and may be off by {error:.0%}"
    return (bps, "") if bps else (None, "is printed as 0 although data moved")


def _rounding_error(number: str) -> float:
    """Return the largest relative error that rounding to the printed digits can have made."""
    half_a_digit: float = 0.5 / 10 ** len(number.partition(".")[2])
    return half_a_digit / float(number) if float(number) else float("inf")


def _integer(text: str) -> int | None:
    return int(text) if re.fullmatch(r"-?\d{1,20}", text.strip()) else None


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
    """Say whether the stream started together with the test's streams, and so is one of them."""
    if started_at is None or test_started_at is None:
        return False
    if any(other.label == stream.label or other.is_finished for other in test.streams):
        return False
    return abs(started_at - test_started_at) < min(_MAX_START_GAP_S, max(0.75 * row.stop_s, 1))
