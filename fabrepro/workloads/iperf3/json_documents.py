"""Find iperf3's JSON documents in a file that may hold several, cut-off ones, and other text."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from itertools import groupby, pairwise
from typing import Any

Document = dict[str, Any]

TRUNCATED = "truncated: the JSON ends before its document does"
_DAMAGED = "damaged: the JSON is not valid"

_CLOSED = re.compile(r"\n[ \t]{1,8}[}\]]\r?\n\}")  # how iperf3 ends a document
_OBJECT = re.compile(r'\{\s*"')
_START = re.compile(r'"start"\s*:\s*(?=\{)')
_EVENT = re.compile(r'\{\s*"event"')
_BOUNDARY = re.compile(r'\{\s*"(?:(?:start|end)"\s*:\s*\{|event")')
# Ahead of the server's copy from --get-server-output, which is inside the client's document.
_SERVERS_COPY = re.compile(r'"server_output_json"\s*(?:,\s*"data"\s*)?:\s*')
_BARE_NAN = re.compile(r'":\s*-?(?:nan|inf)\b')


def split_documents(text: str) -> list[str | Document]:
    """The documents and the text between them, in order.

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


def _scan(chunk: str) -> Iterator[str | Document]:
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
            yield rest  # a text test may follow the cut
            return
        yield document
    yield chunk[position:]


def _why_unreadable(text: str, error: Exception) -> str:
    """Tell a document that was cut off from one that reaches its end, where its braces are closed."""
    if text.count("{") > text.count("}") and not _CLOSED.search(text):
        return TRUNCATED
    if not isinstance(error, json.JSONDecodeError):
        return f"{_DAMAGED}: it is nested too deeply"
    found = error.doc[error.pos : error.pos + 60].partition("\n")[0]
    return f"{_DAMAGED} at `{found}`"


def _salvage(text: str, position: int) -> object:
    try:
        return _DECODER.raw_decode(text, position)[0]
    except (ValueError, RecursionError):
        return {}


def _is_iperf3(document: Document) -> bool:
    return isinstance(document.get("start"), dict) and not {"intervals", "end", "error"}.isdisjoint(document)


def _add_event(streamed: list[Document], event: Document) -> list[Document]:
    """Put the event in its test's document. Returns that document if the event began it."""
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
    for index, document in enumerate(streamed):
        is_unreadable = str(document.get("error")).startswith((TRUNCATED, _DAMAGED))
        if index and list(document) == ["error"] and not is_unreadable:
            # With no start or end of its own, the error is about the test before it.
            streamed[index - 1].setdefault("error", document.pop("error"))
        elif "end" not in document:
            document.setdefault("error", TRUNCATED)


def _announces_servers_copy(pieces: list[str | Document]) -> bool:
    """A client that prints text shows the server's JSON under this heading."""
    return any(isinstance(piece, str) and "Server JSON output:" in piece[-80:] for piece in pieces)


def _join_text(pieces: list[str | Document]) -> list[str | Document]:
    joined: list[str | Document] = []
    for is_text, group in groupby(filter(None, pieces), key=lambda piece: isinstance(piece, str)):
        run = list(group)
        joined += ["\n".join(map(str, run))] if is_text else run
    return joined


def _keep_first(pairs: list[tuple[str, Any]]) -> Document:
    """Before the `_bidir_reverse` keys, --bidir printed each sum twice, client to server first."""
    if len(members := dict(pairs)) == len(pairs):
        return members
    members = {}
    for key, value in pairs:
        repeated_sum = key in members and key.startswith("sum")
        members.setdefault(f"{key}_bidir_reverse" if repeated_sum else key, value)
    return members


# Integers are read as floats because int() refuses very long ones.
_DECODER = json.JSONDecoder(object_pairs_hook=_keep_first, parse_int=float, strict=False)
