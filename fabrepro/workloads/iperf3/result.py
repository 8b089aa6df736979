"""What one iperf3 test measured, whichever format it was printed in."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

Direction = Literal["forward", "reverse", "bidir"]

NOT_IPERF3 = "not iperf3 output"


@dataclass(frozen=True)
class Result:
    """One test. Missing is None, never 0, and a failed test has no metrics."""

    status: Literal["valid", "failed"] = "failed"
    reason: str = ""  # why it failed; on a valid test, what to know before using the figures
    version: str | None = None
    protocol: str | None = None
    streams: int | None = None  # in each direction
    cc: str | None = None  # the sender's, as iperf3 names it
    direction: Direction | None = None  # for "bidir", the other fields are client to server
    goodput_bps: float | None = None  # the receiver's figure
    sender_bps: float | None = None
    retransmits: int | None = None
    received_bytes: int | None = None
    duration_s: float | None = None  # as the sender measured it
    receiver_duration_s: float | None = None


@dataclass(frozen=True)
class Total:
    """One end's summary of one direction."""

    bps: float
    size_bytes: int | None
    seconds: float | None
    retransmits: int | None = None


def failed(setup: Result, reason: str) -> Result:
    """The test that `setup` describes, with no metrics."""
    return replace(setup, status="failed", reason=printable(reason))


def measured(setup: Result, sent: Total | None, received: Total | None, *notes: str) -> Result:
    """The test that `setup` describes, with the totals of the ends that reported."""
    if sent is None and received is None:
        return failed(setup, "incomplete: neither end's rate is reported")
    return replace(
        setup,
        status="valid",
        reason="; ".join(note for note in (_caution(sent, received), *notes) if note),
        goodput_bps=received.bps if received else None,
        sender_bps=sent.bps if sent else None,
        retransmits=sent.retransmits if sent else None,
        received_bytes=received.size_bytes if received else None,
        duration_s=sent.seconds if sent else None,
        receiver_duration_s=received.seconds if received else None,
    )


def unless_placeholder(total: Total | None) -> Total | None:
    """For an end that was not heard from, iperf3 prints zeros."""
    return total if total and total.bps else None


def bidir_note(received_by_client: Total | None) -> str:
    """A test is one result, so the other direction of --bidir is given in words."""
    note = "the figures are client to server"
    if received_by_client is None:
        return note
    return f"{note}; goodput from server to client was {received_by_client.bps:.0f} bit/s"


def printable(text: str) -> str:
    """Text from the file, made fit for a terminal and a table."""
    return "".join(char if char.isprintable() else " " for char in text[:300]).strip()


def _caution(sent: Total | None, received: Total | None) -> str:
    if received is None:
        return "no goodput: the output lacks the receiver's figure"
    if received.bps == 0:
        return "the receiver got 0 bytes"
    if sent and sent.bps > 2 * received.bps:
        return f"the sender's figure is {sent.bps / received.bps:.1f} times the receiver's"
    return ""
