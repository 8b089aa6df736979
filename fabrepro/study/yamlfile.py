"""Read YAML so that every key and value knows its line. Scalars stay text, so `no` and `1e3` are as typed."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError

import fabrepro.core.text
from fabrepro.core.errors import BadInput
from fabrepro.study.fields import UnknownKey, ValueConflict, split_message

MAX_BYTES = 256_000
_MAX_DEPTH = 20
_MAX_VALUES = 100_000
_M = TypeVar("_M", bound=BaseModel)
_EXPECTED = {
    "dict_type": "keys and values",
    "model_type": "keys and values",
    "tuple_type": "a list",
    "string_type": "text",
    "bool_type": "on or off",
    "bool_parsing": "on or off",
    "int_type": "a whole number",
    "int_parsing": "a whole number",
    "int_parsing_size": "a smaller number",
    "too_short": "at least one item",
    "too_long": "at most {max_length} items",
    "greater_than_equal": "{ge} or more",
    "less_than_equal": "{le} or less",
}
_EXAMPLES = {
    "flows": "[{cc: cubic}]",
    "measure": "{value: goodput}",
    "of": "{cc: bbr1}",
    "to": "{cc: cubic}",
    "over": "[cc]",
    "claims": "[{id: NAME, says: ...}]",
    "figures": "[{x: rtt, y: goodput}]",
    "profiles": "{quick: {repeats: 3}}",
    "experiments": "{NAME: {sweep: ...}}",
}
_SPACE_AFTER_COLON = "Write key: value, with a colon and a space."


class ConflictInCell(BadInput):
    """The values of one cell are wrong together, though each is valid alone."""


class _NotYaml(BadInput):
    """The text does not parse."""


class Text(str):
    """A key or a scalar value that knows its place in the file."""

    # Keys are read in lower case. This has a key as it was typed.
    spelt: str
    line = 1
    column = 0
    is_quoted = False


class Items(list[Any]):
    """A list that knows its line."""

    line = 1


class Keys(dict[str, Any]):
    """A mapping that knows its line."""

    line = 1


@dataclass(frozen=True)
class Document:
    """A parsed file, which turns a mistake in one of its nodes into an error with a line number."""

    file_name: str
    data: Keys
    # This caches what was computed from a node. A key is the purpose and the node's id.
    memo: dict[tuple[str, int], Any] = field(default_factory=dict, compare=False, repr=False)

    def error(self, node: object, cause: str, hint: str = "") -> BadInput:
        """Return an error that points at the node's line."""
        return BadInput(cause, hint, f"{self.file_name}:{getattr(node, 'line', 1)}")

    def node(self, *path: str | int) -> object:
        """Return the node at this path. Steps of the path that the file lacks are skipped."""
        return _deepest(self.data, path)

    def mention(self, word: str) -> object:
        """Return the first value in the file that is this word, if there is one."""
        return next((text for text in texts(self.data) if text.lower() == word.lower()), None)

    def validate(self, model: type[_M], data: object, cell: str = "", written: object = None) -> _M:
        """Check data against a model, and report the first mistake at its line.

        `cell` labels the cell whose values fill the data. `written` is the data with `$name` not filled in.
        """
        try:
            return model.model_validate(data)
        except ValidationError as invalid:
            # A misspelt key explains a missing key, and a wrong item explains a list that is too short.
            error = min(invalid.errors(), key=lambda e: (e["type"] == "too_short", e["type"] == "missing"))
        path, raised = error["loc"], error.get("ctx", {}).get("error")
        key = next((part for part in reversed(path) if isinstance(part, str) and "[" not in part), "")
        node = _deepest(written if written and error["type"].endswith("_type") else data, path)
        if error["type"] == "missing":
            raise self.error(node, f"the key '{key}' is missing", f"Add '{key}:' with its value.")
        cause, hint = split_message(raised or _reworded(error, key))
        if isinstance(raised, UnknownKey):
            raise self.error(key_in(node, raised.key) or node, cause, hint)
        if isinstance(raised, ValueConflict):
            node = _deepest(node, (raised.key,))
        if cell and not key:
            raise ConflictInCell(f"{cause} (in the cell {cell})", hint, self.error(node, cause).place)
        raise self.error(node, f"{key[:70]}: {cause}" if key else cause, hint)

    @contextmanager
    def at(self, node: object) -> Iterator[None]:
        """Report a ValueError at this node's line. Its message must be a cause followed by a hint."""
        try:
            yield
        except ValueError as error:
            blamed = _deepest(node, (error.key,)) if isinstance(error, ValueConflict) else node
            raise self.error(blamed, *split_message(error)) from None


def key_in(node: object, key: str) -> Text | None:
    """Return the mapping's own copy of a key, which knows its line."""
    return next((text for text in node if text == key), None) if isinstance(node, dict) else None


def texts(node: object) -> Iterator[Text]:
    """Yield every scalar value in a node, at any depth."""
    if isinstance(node, Text):
        yield node
    elif isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from texts(child)


def overlaid(below: Any, above: Any) -> Any:
    """Merge two mappings key by key, with `above` winning. Any other value replaces the one below it."""
    if not (isinstance(below, Keys) and isinstance(above, Keys)):
        return above
    merged = Keys(below | {key: overlaid(below.get(key), value) for key, value in above.items()})
    merged.line = below.line
    return merged


def text_of(raw: bytes, file_name: str) -> str:
    """Decode a file of a study, with plain line ends and spaces. Refuse one that is too long or not text."""
    if len(raw) > MAX_BYTES:
        cause = f"the file is over the limit of {MAX_BYTES:,} bytes"
        raise BadInput(cause, "Split the study.", f"{file_name}:1")
    try:
        text = fabrepro.core.text.decode(raw, "strict")
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
        raise BadInput("the file is not UTF-8 text", "Save it as UTF-8.", f"{file_name}:{line}") from None
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\N{NO-BREAK SPACE}", " ")


def parse(text: str, file_name: str) -> Document:
    """Parse a file that holds one YAML mapping."""
    try:
        roots = _Builder(text, text, file_name).documents()
    except _NotYaml:
        if not re.search(r"(?m)^[ -]*\t", text):
            raise
        roots = _with_tabs(text, file_name)
    if len(roots) != 1 or not isinstance(roots[0], Keys):
        cause = "a study file must hold one mapping, with keys such as title, topology and workload"
        hint = "Run `fabrepro new NAME` to get a study to start from."
        raise Document(file_name, Keys()).error(roots[-1] if roots else None, cause, hint)
    return Document(file_name, roots[0])


def _with_tabs(text: str, file_name: str) -> list[object]:
    """Parse text that is indented with tabs, which YAML forbids, if all usual widths that parse agree."""
    readings: list[list[object]] = []
    errors: list[BadInput] = []
    for width in (2, 4, 8):
        try:
            readings.append(_Builder(_spaced(text, width), text, file_name).documents())
        except BadInput as error:
            errors.append(error)
    if not readings:
        # The width that got furthest is probably the one that the author used.
        raise max(errors, key=lambda e: (int(e.place.rpartition(":")[2]), not isinstance(e, _NotYaml)))
    if any(_meaning(reading) != _meaning(readings[0]) for reading in readings):
        line = next(number for number, row in enumerate(text.split("\n"), 1) if re.match(r"[ -]*\t", row))
        cause = "what this file means depends on the width of a tab"
        raise BadInput(cause, "Indent with spaces, not tabs.", f"{file_name}:{line}")
    return readings[0]


def _meaning(node: object) -> object:
    """Return a node without the spacing of its text, so that two readings can be compared."""
    if isinstance(node, dict):
        return {key: _meaning(value) for key, value in node.items()}
    if isinstance(node, list):
        return [_meaning(item) for item in node]
    return " ".join(node.split()) if isinstance(node, str) else node


def _spaced(text: str, width: int) -> str:
    return re.sub(r"(?m)^[ \t-]+", lambda indent: indent[0].expandtabs(width), text)


class _Builder:
    """Builds nodes from the events of the YAML parser, within limits on their number and depth."""

    def __init__(self, text: str, as_typed: str, file_name: str) -> None:
        self.document = Document(file_name, Keys())
        self.error = self.document.error
        self.as_typed = as_typed
        self.events = yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
        self.anchors: dict[str, tuple[object, int, int]] = {}  # Each node has its size and height.
        self.value_count = 0
        self.deepest = 0
        self.last_event: Any = None

    def documents(self) -> list[object]:
        """Return the root node of each YAML document that is not empty."""
        try:
            nodes = [self._build(event, 0) for event in self.events if isinstance(event, yaml.NodeEvent)]
        except yaml.YAMLError as error:
            line, cause, hint = _syntax_error(error, self.as_typed, self.last_event)
            place = f"{self.document.file_name}:{line}"
            raise _NotYaml(f"this is not valid YAML: {cause}", hint, place) from None
        return [node for node in nodes if node is not None]

    def _build(self, event: Any, depth: int) -> Any:
        """Build the node that starts with this event, and everything inside it."""
        self.last_event = event
        here = _at_line_of(Text(getattr(event, "value", "")), event)
        here.column = event.start_mark.column
        here.is_quoted = bool(getattr(event, "style", None))
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                hint = "Mark it with '&' further up, or quote text that starts with '*'."
                raise self.error(here, f"unknown alias '*{event.anchor!s:.70}'", hint)
            aliased, size, height = self.anchors[event.anchor]
            self._count(here, size, depth + height)
            return aliased
        if event.tag:
            tag = event.tag.replace("tag:yaml.org,2002:", "!!")[:70]
            raise self.error(here, f"the tag {tag} is not allowed", "Remove it, or quote the text.")
        count_before, deepest_before = self.value_count, self.deepest
        self.deepest = depth
        # Long text counts as many values, since each alias of it is checked again.
        self._count(here, 1 + len(here) // 20, depth)
        node: object
        if isinstance(event, yaml.SequenceStartEvent):
            node = _at_line_of(Items(self._children(depth, may_be_empty=False)), event)
        elif isinstance(event, yaml.MappingStartEvent):
            node = _at_line_of(self._mapping(here, list(self._children(depth, may_be_empty=True))), event)
        else:
            node = None if not event.style and here.lower() in ("", "~", "null") else here
        if event.anchor:
            self.anchors[event.anchor] = node, self.value_count - count_before, self.deepest - depth
        self.deepest = max(self.deepest, deepest_before)
        return node

    def _count(self, here: Text, values: int, depth: int) -> None:
        """Add to the number of values so far, and refuse a file that is too large or too deep."""
        self.value_count += values
        self.deepest = max(self.deepest, depth)
        if depth > _MAX_DEPTH:
            raise self.error(here, f"the file is nested over {_MAX_DEPTH} levels deep", "Simplify it.")
        if self.value_count > _MAX_VALUES:
            cause = f"the file has over {_MAX_VALUES:,} values, counting what its aliases repeat"
            raise self.error(here, cause, "Simplify it.")

    def _children(self, depth: int, may_be_empty: bool) -> Iterator[Any]:
        while not isinstance(event := next(self.events), yaml.CollectionEndEvent):
            child = self._build(event, depth + 1)
            if child is None and not may_be_empty:
                hint = "Fill it in or remove it."
                raise self.error(_at_line_of(Text(), event), "this list has an empty item", hint)
            yield child

    def _mapping(self, start: Text, children: list[Any]) -> Keys:
        """Match keys with values. Refuse a repeated key, and merge in the blocks under `<<`."""
        keys = Keys()
        for given, value in zip(children[::2], children[1::2], strict=True):
            if not isinstance(given, Text):
                hint = "Check the brackets and colons. A swept value is written $name."
                raise self.error(given or start, "a key must be a word", hint)
            key = Text(given.strip().lower())
            key.spelt = given.strip()
            key.line = given.line
            if value is None and re.search(r"[:$%]|^\d+[a-z]+$", key):
                hint = _SPACE_AFTER_COLON
                if given[:1].isdigit():
                    hint = "Inside {...} a comma ends the value: quote text, and write decimals with a point."
                raise self.error(key, f"'{given[:70]}' stands alone, as a key with no value", hint)
            first = key_in(keys, key) if key in keys else None
            if first:
                cause = f"the key '{key[:70]}' is repeated; it is also on line {first.line}"
                raise self.error(key, cause, "Keep one of them.")
            if isinstance(value, Keys | Items):
                # A mistake in a block as a whole is shown at the line of the block's key.
                value.line = min(value.line, key.line)
            keys[key] = value
        if merge := key_in(keys, "<<"):
            shared = keys.pop(merge)
            for block in shared if isinstance(shared, Items) else [shared]:
                if not isinstance(block, Keys):
                    raise self.error(merge, "'<<' takes keys and values", "Write <<: *name.")
                keys.update({key: value for key, value in block.items() if key not in keys})
        return keys


def _at_line_of(node: Any, event: Any) -> Any:
    node.line = event.start_mark.line + 1
    return node


def _deepest(node: Any, path: tuple[str | int, ...]) -> object:
    """Follow a path as far as the data has it. For an empty value return its key, which has a line."""
    for part in path:
        if isinstance(node, dict) and part in node:
            node = node[part] if node[part] is not None else next(key for key in node if key == part)
        elif isinstance(node, list) and isinstance(part, int) and part < len(node) and node[part] is not None:
            node = node[part]
    return node


def _reworded(error: Any, key: str) -> str:
    """Word one of pydantic's errors as a cause and a hint."""
    kind, given = error["type"], error["input"]
    expected = _EXPECTED.get(kind, "").format(**error.get("ctx", {}))
    wanted = expected or error["msg"].removeprefix("Input should be ")
    if key in _EXAMPLES and kind.endswith("_type"):
        wanted += f", as in {key}: {_EXAMPLES[key]}"
    elif kind == "string_type" and isinstance(given, dict):
        wanted += ', in quotes if it holds ": "'
    shown = f"'{given[:50]}'" if isinstance(given, str) else "this"
    return f"{shown} does not fit. Expected {wanted}."


def _syntax_error(error: yaml.YAMLError, text: str, last: Any) -> tuple[int, str, str]:
    """Return the line, the cause and the hint. The parser often stops a line or more after the mistake."""
    problem = getattr(error, "problem", None) or getattr(error, "reason", "")
    mark, context = getattr(error, "problem_mark", None), getattr(error, "context_mark", None)
    if not mark:
        position = re.search(r"[^\t\n\r -~\x85\xa0-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]", text)
        line = text.count("\n", 0, position.start()) + 1 if position else 1
        return line, problem, "Remove the invisible character, or save the file as UTF-8."
    if getattr(last, "style", None) in ('"', "'") and last.start_mark.line < last.end_mark.line == mark.line:
        return last.start_mark.line + 1, "a quote is not closed", "Close it on this line."
    if context and re.search("expected '[,:]'|end of stream", problem):
        mark = context  # This is where the bracket, quote or key began.

    lines = text.split("\n")
    index = min(mark.line, len(lines) - 1)
    before = next((n for n in reversed(range(index)) if lines[n].partition("#")[0].strip()), index)
    for suspect in (index, before) if "mapping values" in problem else (index,):
        if re.match(r"[\s-]*\w+(:\S| *=)", lines[suspect]):
            return suspect + 1, problem, _SPACE_AFTER_COLON
    hints = {
        r"^\s*```": "Remove the lines of backticks around the study.",
        r":\s+>": 'Put text that starts with ">" in quotes, as in expect: ">= 5".',
        r"^[ -]*\t": "Indent with spaces, not tabs, and check the brackets and quotes.",
        r" in \[|\$\{": "Inside [...] or {...}, quote text that holds brackets, and write plain $name.",
        r'"[^"]*\\': "Use single quotes around text that holds a backslash.",
        r"""^[^:]*:\s+([@`%]|(["']).*\2\s*[^\s#,\]}])""": "Put the whole value in quotes.",
    }
    usual = 'Check the indentation and brackets, and quote text that holds ": ".'
    hint = next((hint for sign, hint in hints.items() if re.search(sign, lines[index][:500])), usual)
    return index + 1, problem, hint
