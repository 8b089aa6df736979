"""Find and read iperf3's JSON documents in a file, which may also hold cut-off ones and other text."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby, pairwise
from typing import Any

from fabrepro.workloads.iperf3.result import (
    Direction,
    Result,
    Total,
    bidir_note,
    failed,
    is_possible_count,
    log_excerpt,
    measured,
    unless_placeholder,
)

Document = dict[str, Any]

_TRUNCATED = "truncated: the JSON ends before its document does"
_DAMAGED = "damaged: the JSON is not valid"

_CLOSED = re.compile(r"\n[ \t]{1,8}[}\]]\r?\n\}")  # how iperf3 ends a document
_OBJECT = re.compile(r'\{\s*"')
_START = re.compile(r'"start"\s*:\s*(?=\{)')
_EVENT = re.compile(r'\{\s*"event"')
_BOUNDARY = re.compile(r'\{\s*"(?:(?:start|end)"\s*:\s*\{|event")')
# With --get-server-output, the server's document is inside the client's, after this key.
_SERVERS_COPY = re.compile(r'"server_output_json"\s*(?:,\s*"data"\s*)?:\s*')
_BARE_NAN = re.compile(r'":\s*-?(?:nan|inf)\b')


def split_documents(text: str) -> list[str | Document]:
    """Return the documents and the text between them, in order.

    The events of --json-stream come back as the document that -J would have printed.
    A cut-off or damaged document comes back with an `error`.
    """
    if not _OBJECT.search(text):
        return [text]
    if "nan" in text or "inf" in text:
        text = _BARE_NAN.sub('":null', text)
    inside = {match.end() for match in _SERVERS_COPY.finditer(text)}
    # Cutting first keeps a cut-off document from swallowing the next, and the time linear.
    cuts = [match.start() for match in _BOUNDARY.finditer(text) if match.start() not in inside]
    pieces: list[str | Document] = []
    streamed: list[Document] = []
    for begin, end in pairwise([0, *cuts, len(text)]):
        for piece in _scan(text[begin:end]):
            if isinstance(piece, str):
                pieces.append(piece)
            elif "event" in piece:
                pieces += _add_event(streamed, piece)
            elif _is_iperf3(piece) and not _announces_servers_copy(pieces[-2:]):
                pieces.append(piece)
    _settle_streams(streamed)
    return _join_text(pieces)


def distinct(pieces: list[str | Document]) -> list[str | Document]:
    """Drop repeats of a document. If any copy of it reports an error, the one kept does."""
    first: dict[tuple[object, ...], Document] = {}
    kept: list[str | Document] = []
    for piece in pieces:
        if isinstance(piece, str):
            kept.append(piece)
            continue
        original = first.setdefault(_identity(piece), piece)
        if original is piece:
            kept.append(piece)
        elif "error" in piece:
            original.setdefault("error", piece["error"])
    return kept


def read_document(document: Document) -> Result:
    """Return the result of the test that one document describes."""
    start, end = _object(document, "start"), _object(document, "end")
    setup = _setup(start, end)
    if document.get("error") is not None:
        # An interrupted test still prints sums, with zeros for the other end.
        return failed(setup, _text(document["error"]) or "iperf3 reported an error")

    sent, received = _total(end, "sum_sent"), _total(end, "sum_received")
    only_offered = setup.protocol == "UDP" and "sum_sent" not in end and "sum_received" not in end
    if only_offered:
        sent = unless_placeholder(_total(end, "sum"))
    elif sent is None or received is None:
        return failed(setup, _why_unusable(end, "sum_sent" if sent is None else "sum_received"))
    if sent and (wrapped := _wrapped_count(end)) is not None:
        sent = replace(sent, retransmits=wrapped)

    back = _total(end, "sum_received_bidir_reverse")
    if "connecting_to" not in start:
        # Only a client hears from both ends. A server's own zero is a stall, and is kept.
        sent, back = unless_placeholder(sent), unless_placeholder(back)
        if "accepted_connection" not in start or setup.direction not in ("forward", "bidir"):
            received = unless_placeholder(received)
    elif sent and received and _stopped_early(_object(start, "test_start"), sent, received):
        return failed(setup, "incomplete: the test stopped early and one end reported nothing")
    return measured(setup, sent, received, bidir_note(back) if setup.direction == "bidir" else "")


def _scan(chunk: str) -> Iterator[str | Document]:
    """Yield the text and the JSON objects of a chunk, with a stand-in for an object that cannot be read."""
    position = 0
    while match := _OBJECT.search(chunk, position):
        yield chunk[position : match.start()]
        try:
            document, position = _DECODER.raw_decode(chunk, match.start())
        except (ValueError, RecursionError) as error:
            rest = chunk[match.start() :]
            cause = _why_unreadable(rest, error)
            if _EVENT.match(rest):
                yield {"event": "cut", "data": cause}
            elif start := _START.search(rest):
                yield {"start": _salvage(rest, start.end()), "error": cause}
            elif _BOUNDARY.match(rest):
                yield {"start": {}, "error": cause}
            yield rest  # A test in text format may follow the cut.
            return
        yield document
    yield chunk[position:]


def _why_unreadable(text: str, error: Exception) -> str:
    """Tell a document that was cut off from one that reaches its end, where its braces are closed."""
    if text.count("{") > text.count("}") and not _CLOSED.search(text):
        return _TRUNCATED
    if not isinstance(error, json.JSONDecodeError):
        return f"{_DAMAGED}: it is nested too deeply"
    excerpt = error.doc[error.pos : error.pos + 60].partition("\n")[0]
    return f"{_DAMAGED} at `{excerpt}`"


def _salvage(text: str, position: int) -> object:
    try:
        return _DECODER.raw_decode(text, position)[0]
    except (ValueError, RecursionError):
        return {}


def _is_iperf3(document: Document) -> bool:
    return isinstance(document.get("start"), dict) and not {"intervals", "end", "error"}.isdisjoint(document)


def _add_event(streamed: list[Document], event: Document) -> list[Document]:
    """Put the event in its test's document. Return that document in a list if the event began it."""
    name = event["event"]
    if name not in ("start", "interval", "end", "error", "cut"):
        return []
    begun: list[Document] = [{}] if name == "start" or not streamed or "end" in streamed[-1] else []
    streamed += begun
    if name == "cut":
        streamed[-1].setdefault("error", event.get("data"))
    elif name != "interval":
        streamed[-1].setdefault(name, event.get("data"))
    return begun


def _settle_streams(streamed: list[Document]) -> None:
    """Mark the --json-stream documents that have no end as truncated, and place stray errors."""
    for index, document in enumerate(streamed):
        is_unreadable = str(document.get("error")).startswith((_TRUNCATED, _DAMAGED))
        if index and list(document) == ["error"] and not is_unreadable:
            # With no start or end of its own, the error is about the test before it.
            streamed[index - 1].setdefault("error", document.pop("error"))
        elif "end" not in document:
            document.setdefault("error", _TRUNCATED)


def _announces_servers_copy(pieces: list[str | Document]) -> bool:
    """Say whether the text ends in the heading under which a client shows the server's JSON."""
    return any(isinstance(piece, str) and "Server JSON output:" in piece[-80:] for piece in pieces)


def _join_text(pieces: list[str | Document]) -> list[str | Document]:
    """Join the pieces of text that follow each other, and drop the empty ones."""
    joined: list[str | Document] = []
    for is_text, group in groupby(filter(None, pieces), key=lambda piece: isinstance(piece, str)):
        run = list(group)
        joined += ["\n".join(map(str, run))] if is_text else run
    return joined


def _keep_first(pairs: list[tuple[str, Any]]) -> Document:
    """Keep the first value of a repeated key. Old versions print each sum of --bidir twice."""
    if len(members := dict(pairs)) == len(pairs):
        return members
    # The second sum is from server to client, so it gets the key that newer versions give it.
    members = {}
    for key, value in pairs:
        repeated_sum = key in members and key.startswith("sum")
        members.setdefault(f"{key}_bidir_reverse" if repeated_sum else key, value)
    return members


# Integers are read as floats because int() refuses very long ones.
_DECODER = json.JSONDecoder(object_pairs_hook=_keep_first, parse_int=float, strict=False)


def _identity(document: Document) -> tuple[object, ...]:
    """Return what two copies of one document have in common."""
    # The cookie alone is not enough, because people blank it before they share a file.
    start = _object(document, "start")
    try:
        content = repr((start, document.get("end")))
    except RecursionError:
        return (id(document),)
    return content, None if "cookie" in start else _text(document.get("error"))


def _setup(start: Document, end: Document) -> Result:
    """Return a result with the test's options, and no figures yet."""
    options = _object(start, "test_start")
    direction = _direction(options, end)
    # With --bidir, iperf3 names the two algorithms for its last summary, the one from server to client.
    sender_cc = "receiver_tcp_congestion" if direction == "bidir" else "sender_tcp_congestion"
    version = _text(start.get("version"))
    return Result(
        version=version and version.removeprefix("iperf "),
        protocol=_text(options.get("protocol")),
        streams=_count(options.get("num_streams")),
        cc=_text(end.get(sender_cc)),
        direction=direction,
    )


def _direction(options: Document, end: Document) -> Direction | None:
    if options.get("bidir") or any(key.endswith("_bidir_reverse") for key in end):
        return "bidir"
    if "reverse" not in options:
        return None
    return "reverse" if options["reverse"] else "forward"


def _stopped_early(options: Document, sent: Total, received: Total) -> bool:
    """Tell an interruption that left no `error` from a stall, which lasts its full time."""
    asked_s = _number(options.get("duration"))
    if (sent.bps and received.bps) or not asked_s or options.get("bytes") or options.get("blocks"):
        return False
    return max(sent.seconds or 0, received.seconds or 0) < 0.9 * asked_s


def _total(end: Document, key: str) -> Total | None:
    fields = _object(end, key)
    bps = _number(fields.get("bits_per_second"))
    size_bytes = _count(fields.get("bytes"))
    if bps is None or (size_bytes and not bps):
        return None
    packets, lost = _count(fields.get("packets")), _count(fields.get("lost_packets"))
    arrived = packets - lost if packets is not None and lost is not None else None
    return Total(
        bps, size_bytes, _number(fields.get("seconds")), _integer(fields.get("retransmits")), arrived
    )


def _why_unusable(end: Document, key: str) -> str:
    fields = _object(end, key)
    if not fields:
        return "incomplete: the document has no usable summary"
    whose = "sender" if key == "sum_sent" else "receiver"
    rate = fields.get("bits_per_second")
    printed = f"{rate:g}" if isinstance(rate, float) else "not a number"
    over = ", over 0 s" if fields.get("seconds") == 0 else ""
    return f"incomplete: the {whose}'s summary has no valid rate: bits_per_second is {printed}{over}"


def _wrapped_count(end: Document) -> int | None:
    """Return a stream's impossible count of retransmits, since a sum that holds it can look right."""
    streams = end.get("streams")
    for stream in streams if isinstance(streams, list) else []:
        count = _integer(_object(stream, "sender").get("retransmits")) if isinstance(stream, dict) else None
        if count is not None and not is_possible_count(count, None):
            return count
    return None


def _object(parent: Document, key: str) -> Document:
    value = parent.get(key)
    return value if isinstance(value, dict) else {}


def _text(value: object) -> str | None:
    return (log_excerpt(value) or None) if isinstance(value, str) else None


def _number(value: object) -> float | None:
    return value if isinstance(value, float) and math.isfinite(value) and value >= 0 else None


def _integer(value: object) -> int | None:
    return int(value) if isinstance(value, float) and value.is_integer() else None


def _count(value: object) -> int | None:
    number = _number(value)
    return int(number) if number is not None and number.is_integer() else None
