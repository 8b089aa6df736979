"""The streams and tests of an iperf 2 log, which its text and its CSV both come down to."""

from __future__ import annotations

from dataclasses import dataclass, field

from fabrepro.workloads.iperf3.iperf2_rows import Address, End, Row
from fabrepro.workloads.iperf3.result import Direction

_DEFAULT_PORT = 5001
_FIRST_EPHEMERAL_PORT = 32768
_TIME_SLACK_S = 0.11  # Old versions round times to a tenth of a second.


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
        """iperf 2 does not label its total. That is the last row, if it starts at 0."""
        return self.rows[-1] if self.rows and self.rows[-1].start_s == 0 else None

    @property
    def is_finished(self) -> bool:
        """One row from time 0 may still turn out to be the first interval."""
        return len(self.rows) > 1 and self.total is not None

    @property
    def printed_by(self) -> End | None:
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
    unanswered: str = ""  # what a UDP client's reading of the server's report failed with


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
