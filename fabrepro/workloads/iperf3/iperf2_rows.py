"""Read one row of iperf 2's table, in text or in the CSV of `-y C`."""

from __future__ import annotations

import re
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal, NamedTuple

from fabrepro.workloads.iperf3.result import POWERS, bits_per_second

End = Literal["sender", "receiver"]

SUM = "SUM"
MAX_BPS = 1e13  # Old versions overflow, and print rates of 1e20 bit/s.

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


def text_row(match: re.Match[str]) -> Row:
    """Read a match of ROW."""
    start_s, stop_s, rest = float(match["start"]), float(match["stop"]), match["rest"]
    size_bytes = round(float(match["size"]) * 1024 ** POWERS[match["size_prefix"]])
    bps, note = _text_rate(match, size_bytes, stop_s - start_s)
    end: End | None = None
    retransmits = datagrams = None
    if counted := _DATAGRAMS.match(rest):
        end, datagrams = "receiver", int(counted[2]) - int(counted[1])
    elif _READS.search(rest) and match["id"] != SUM:  # A server that sends still prints it for a sum.
        end = "receiver"
    elif writes := _WRITES.match(rest):
        end = "sender"
        if match["id"] == SUM:
            writes = _SUMMED_RETRIES.match(rest) or writes
        retransmits = int(writes[1]) if writes[1] else None
    is_udp = datagrams is not None or " pps" in rest
    return Row(start_s, stop_s, size_bytes, bps, end, is_udp, retransmits, datagrams, note)


def _text_rate(match: re.Match[str], size_bytes: int, seconds: float) -> tuple[float | None, str]:
    """Return the rate and what to know about it. `-f` with too large a unit rounds the digits away."""
    if not re.fullmatch(_AMOUNT, match["rate"]) or match["unit"] == "s" or match["rate_prefix"] not in POWERS:
        return None, f"is printed as {match['rate']}"
    bps = bits_per_second(match["rate"], match["rate_prefix"], match["unit"])
    if bps > MAX_BPS:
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


def csv_row(match: re.Match[str], more_columns: list[str]) -> Row:
    """Read a match of CSV_ROW. `more_columns` names the fields after the rate, where 2.2 prints a header."""
    fields = match["rest"].split(",")[1:]
    named = dict(zip(more_columns, fields, strict=True)) if len(more_columns) == len(fields) else {}
    is_udp = "jitter" in named if named else len(fields) == 5
    end: End | None = "sender" if "writecnt" in named else "receiver" if "readcnt" in named else None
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
    if not 0 <= float(match["rate"]) <= MAX_BPS:
        bps, note = None, f"is printed as {match['rate']} bit/s, which is an overflow"
    elif float(match["rate"]) * (stop_s - start_s + 0.1) < 4 * size_bytes:
        bps, note = None, "lacks digits, as it is far too low for the bytes and the time"
    elif stop_s <= start_s and not size_bytes:
        bps, note = None, "covers no time and no data"
    retransmits = _integer(named.get("tcpretry", ""))
    return Row(start_s, stop_s, size_bytes, bps, end, is_udp, retransmits, datagrams, note)


def csv_time(match: re.Match[str]) -> float | None:
    """Return when a match of CSV_ROW was printed, in seconds. Without `-i`, 2.1.8 prints 1970."""
    try:
        printed = datetime.strptime(match["stamp"], "%Y%m%d%H%M%S").replace(tzinfo=UTC)
    except ValueError:
        return None
    return printed.timestamp() if printed.year > 1970 else None


def _integer(text: str) -> int | None:
    return int(text) if re.fullmatch(r"-?\d{1,20}", text.strip()) else None
