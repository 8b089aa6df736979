"""YAML in which every key and value knows its line. Scalars stay text, so `no` and `1e3` are as typed."""

from __future__ import annotations

import codecs
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError

from fabrepro.errors import BadInput
from fabrepro.study.fields import UnknownKey

MOST_BYTES = 256_000
_MOST_DEPTH = 20
_MOST_VALUES = 100_000
_M = TypeVar("_M", bound=BaseModel)


class Text(str):
    line = 1


class Items(list[Any]):
    line = 1


class Keys(dict[str, Any]):
    line = 1


@dataclass(frozen=True)
class Document:
    file_name: str
    data: Keys

    def error(self, node: object, cause: str, way_out: str = "") -> BadInput:
        return BadInput(cause, way_out, f"{self.file_name}:{getattr(node, 'line', 1)}")

    def node(self, *path: str | int) -> object:
        return _deepest(self.data, path)

    def mention(self, word: str) -> object:
        return next((text for text in texts(self.data) if text.lower() == word), None)

    def validate(self, model: type[_M], data: object, context: str = "") -> _M:
        """`context` is added where the values are wrong together, and so no single line is to blame."""
        try:
            return model.model_validate(data)
        except ValidationError as invalid:
            # A misspelt key explains a missing one, so it comes first.
            error = min(invalid.errors(), key=lambda error: error["type"] == "missing")
        path, cause = error["loc"], error.get("ctx", {}).get("error")
        key = next((part for part in reversed(path) if isinstance(part, str) and "[" not in part), "")
        node = _deepest(data, path)
        if isinstance(cause, UnknownKey):
            node = next((own for own in getattr(node, "keys", tuple)() if own == cause.key), node)
        elif error["type"] == "missing":
            raise self.error(node, f"the key '{key}' is missing", f"Add '{key}:' with its value.")
        problem, _, way_out = (str(cause) if cause else _reworded(error)).partition(". ")
        named = key and not isinstance(cause, UnknownKey)
        together = context if not path and not isinstance(cause, UnknownKey) else ""
        raise self.error(node, (f"{key}: {problem}" if named else problem) + together, way_out)

    @contextmanager
    def at(self, node: object) -> Iterator[None]:
        """Show a ValueError, which is a cause and then a way out, at this node's line."""
        try:
            yield
        except ValueError as error:
            cause, _, way_out = str(error).partition(". ")
            raise self.error(node, cause, way_out) from None


def texts(node: object) -> Iterator[Text]:
    if isinstance(node, Text):
        yield node
    elif isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from texts(child)


def decode(raw: bytes, file_name: str) -> str:
    if len(raw) > MOST_BYTES:
        raise BadInput(
            f"the file is over the limit of {MOST_BYTES:,} bytes", "Split the study.", f"{file_name}:1"
        )
    try:
        text = raw.decode(
            "utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
        )
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise BadInput("the file is not UTF-8 text", "Save it as UTF-8.", f"{file_name}:{line}") from None
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\N{NO-BREAK SPACE}", " ")


def parse(text: str, file_name: str) -> Document:
    empty = Document(file_name, Keys())
    try:
        events = yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
        found = [node for node in _Builder(empty, events).documents() if node is not None]
    except yaml.YAMLError as error:
        raise _syntax_error(error, text, file_name) from None
    if len(found) != 1 or not isinstance(found[0], Keys):
        raise empty.error(
            found[-1] if found else None,
            "a study file holds one mapping, with keys such as title, topology and workload",
            "`fabrepro new NAME` writes one to start from.",
        )
    return Document(file_name, found[0])


class _Builder:
    def __init__(self, document: Document, events: Iterator[Any]) -> None:
        self.error = document.error
        self.events = events
        self.anchors: dict[str, tuple[object, int]] = {}
        self.values = 0

    def documents(self) -> Iterator[object]:
        for event in self.events:
            if isinstance(event, yaml.NodeEvent):
                yield self.build(event, 0)

    def build(self, event: Any, depth: int) -> Any:
        here = _at(Text(getattr(event, "value", "")), event)
        if depth > _MOST_DEPTH or self.values > _MOST_VALUES:
            raise self.error(here, "the file is too deeply nested, or its aliases too many", "Simplify it.")
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                raise self.error(here, f"unknown alias '*{event.anchor}'", "Quote text that starts with '*'.")
            aliased, size = self.anchors[event.anchor]
            self.values += size
            return aliased
        if event.tag:
            raise self.error(here, f"the tag {event.tag} is not allowed", "Remove it, or quote the text.")
        before, self.values = self.values, self.values + 1
        node: object
        if isinstance(event, yaml.SequenceStartEvent):
            node = _at(Items(self.children(depth)), event)
        elif isinstance(event, yaml.MappingStartEvent):
            node = _at(self.mapping(here, list(self.children(depth))), event)
        else:
            node = None if not event.style and here.lower() in ("", "~", "null") else here
        if event.anchor:
            self.anchors[event.anchor] = node, self.values - before
        return node

    def children(self, depth: int) -> Iterator[Any]:
        while not isinstance(event := next(self.events), yaml.CollectionEndEvent):
            yield self.build(event, depth + 1)

    def mapping(self, start: Text, children: list[Any]) -> Keys:
        keys = Keys()
        for given, value in zip(children[::2], children[1::2], strict=True):
            if not isinstance(given, Text):
                raise self.error(given or start, "a key must be a word", "Check the brackets and colons.")
            key = Text(given.strip().lower())
            key.line = given.line
            if key in keys:
                first = next(own for own in keys if own == key)
                cause = f"the key '{key}' is repeated; it is also on line {getattr(first, 'line', 1)}"
                raise self.error(key, cause, "Keep one of them.")
            if isinstance(value, Keys | Items):
                # What is wrong with a block as a whole belongs to the line that names it.
                value.line = min(value.line, key.line)
            keys[key] = value
        return keys


def _at(node: Any, event: Any) -> Any:
    node.line = event.start_mark.line + 1
    return node


def _deepest(node: Any, path: tuple[str | int, ...]) -> object:
    for part in path:
        if isinstance(node, dict) and part in node:
            node = node[part] if node[part] is not None else next(key for key in node if key == part)
        elif isinstance(node, list) and isinstance(part, int) and part < len(node) and node[part] is not None:
            node = node[part]
    return node


def _reworded(error: Any) -> str:
    shapes = {
        "dict_type": "keys and values",
        "model_type": "keys and values",
        "tuple_type": "a list, such as [a, b]",
        "string_type": "text",
        "int_type": "a whole number",
        "int_parsing": "a whole number",
        "too_short": "at least one item",
    }
    wanted = shapes.get(error["type"]) or error["msg"].removeprefix("Input should be ")
    given = f"'{error['input'][:50]}'" if isinstance(error["input"], str) else "this"
    return f"{given} does not fit. Expected {wanted}."


def _syntax_error(error: yaml.YAMLError, text: str, file_name: str) -> BadInput:
    problem = getattr(error, "problem", None) or getattr(error, "reason", "")
    mark, context = getattr(error, "problem_mark", None), getattr(error, "context_mark", None)
    if context and (
        problem.startswith(("did not find expected ','", "expected ','")) or "end of stream" in problem
    ):
        mark = context  # where the bracket or quote was opened
    index = mark.line if mark else text.encode().count(b"\n", 0, getattr(error, "position", 0))
    line = [*text.split("\n"), "", ""][index]
    if "\t" in line:
        way_out = "Indent with spaces, not tabs."
    elif ": >" in line:
        way_out = 'Put text that starts with ">" in quotes, as in expect: ">= 5".'
    else:
        way_out = 'Check the indentation and brackets, and quote text that holds ": ".'
    return BadInput(f"this is not valid YAML: {problem}", way_out, f"{file_name}:{index + 1}")
