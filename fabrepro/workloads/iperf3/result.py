"""What one test of iperf3 or iperf 2 measured, whichever format it was printed in."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

from fabrepro.core.text import join, without_controls

Direction = Literal["forward", "reverse", "bidir"]

NOT_IPERF3 = "not iperf3 output"
POWERS = {"": 0, "K": 1, "M": 2, "G": 3, "T": 4}

_WRAPPED_COUNT = 2**31  # From here up, a count is a negative number that was printed as unsigned.
_MAX_BUFFERED_BYTES = 8 * 2**20  # This is twice Linux's largest default send buffer.


@dataclass(frozen=True)
class Result:
    """The figures of one test. A missing figure is None, never 0, and a failed test has no metrics."""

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
    tool: Literal["iperf3", "iperf2"] = "iperf3"


@dataclass(frozen=True)
class Total:
    """One end's summary of one direction."""

    bps: float
    size_bytes: int | None
    seconds: float | None
    retransmits: int | None = None
    datagrams: int | None = None  # those that a UDP receiver says arrived


def bits_per_second(number: str, prefix: str, unit: str) -> float:
    """Convert a printed rate. Both tools count bits in thousands and bytes in 1,024s."""
    if unit == "bits":
        return float(f"{number}e{3 * POWERS[prefix]}")
    return 8 * float(number) * 2.0 ** (10 * POWERS[prefix])


def is_possible_count(retransmits: int, sent_bytes: int | None) -> bool:
    """Say whether a sender can have retransmitted so often. iperf prints garbage where TCP_INFO fails."""
    if not 0 <= retransmits < _WRAPPED_COUNT:
        return False
    return sent_bytes is None or retransmits <= max(1_000_000, sent_bytes // 10)


def failed(setup: Result, reason: str) -> Result:
    """Return the test that `setup` describes as a failure, with no metrics."""
    return replace(setup, status="failed", reason=log_excerpt(reason))


def measured(setup: Result, sent: Total | None, received: Total | None, *notes: str) -> Result:
    """Return the test that `setup` describes, with the totals of the ends that reported."""
    if sent is None and received is None:
        return failed(setup, "incomplete: neither end's rate is reported")
    cautions = [_caution(sent, received)]
    if contradiction := _contradicts_zero(sent, received):
        cautions = [f"no goodput: the receiver reports 0 bytes, but {contradiction}"]
        received = None
    if sent and sent.retransmits is not None and not is_possible_count(sent.retransmits, sent.size_bytes):
        cautions.append(
            f"no retransmits: the count of {sent.retransmits} is impossible, so the counter wrapped"
        )
        sent = replace(sent, retransmits=None)
    return replace(
        setup,
        status="valid",
        reason=join([*cautions, *notes], "; "),
        goodput_bps=received.bps if received else None,
        sender_bps=sent.bps if sent else None,
        retransmits=sent.retransmits if sent else None,
        received_bytes=received.size_bytes if received else None,
        duration_s=sent.seconds if sent else None,
        receiver_duration_s=received.seconds if received else None,
    )


def unless_placeholder(total: Total | None) -> Total | None:
    """Return None for a total of zero, which iperf3 prints for an end that it did not hear from."""
    return total if total and total.bps else None


def bidir_note(received_by_client: Total | None) -> str:
    """Describe the second direction of --bidir in words, since a result has figures for only one."""
    note = "the figures are client to server"
    if received_by_client is None:
        return note
    return f"{note}; goodput from server to client was {received_by_client.bps:.0f} bit/s"


def log_excerpt(text: str) -> str:
    """Return at most 300 characters of a log's text, with spaces in place of control characters."""
    return without_controls(text[:300]).strip()


def _contradicts_zero(sent: Total | None, received: Total | None) -> str:
    """Return the sign that a receiver's 0 is a mistake of iperf. A real stall has no such sign."""
    if received is None or received.bps:
        return ""
    if received.datagrams and received.datagrams > 0:
        return f"also that {received.datagrams} datagrams arrived"
    if sent and sent.retransmits == 0 and (sent.size_bytes or 0) > _MAX_BUFFERED_BYTES:
        return f"TCP sent {sent.size_bytes} bytes with no retransmission"
    return ""


def _caution(sent: Total | None, received: Total | None) -> str:
    if received is None:
        return "no goodput: the output lacks the receiver's figure"
    if received.bps == 0:
        return "the receiver got 0 bytes"
    if sent and sent.bps > 2 * received.bps:
        return f"the sender's figure is {sent.bps / received.bps:.1f} times the receiver's"
    return ""
