"""Find the line of an inventory that a mistake is on, since Ansible's own messages seldom give it."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterator
from pathlib import Path

import yaml

from fabrepro.core.errors import BadInput, suggest
from fabrepro.core.text import decode, join

_YAML_SUFFIXES = (".yml", ".yaml", ".json")
_SECTION = re.compile(r"\[([^:\]\s]+)(?::(\w+))?\]\s*(?:#.*)?$")
_RANGES = re.compile(r"(?:[^\[\]]|\[(?:\d*:\d+|[a-zA-Z]:[a-zA-Z])(?::\d+)?\])+")
_GROUP_KEYS = ("hosts", "vars", "children")

_Mistake = tuple[int, str, str]  # It holds the line, the cause and a hint.


def first_mistake(inventory: Path) -> BadInput | None:
    """Look for what is wrong with an inventory that Ansible refused, or in which a node has no host."""
    for file in _sources(inventory):
        text = _text(file)
        if "\0" in text:
            return BadInput("this is not a text file", "Name an INI or YAML inventory.", str(file))
        is_yaml = file.suffix.lower() in _YAML_SUFFIXES or (not file.suffix and _begins_as_yaml(text))
        if mistake := next(_yaml_mistakes(text) if is_yaml else _ini_mistakes(text), None):
            line, cause, hint = mistake
            return BadInput(cause, hint, f"{file}:{line}")
    for file in _variable_files(inventory):
        parsed = _composed(_text(file)) if file.suffix.lower() in ("", *_YAML_SUFFIXES) else None
        if isinstance(parsed, tuple):
            line, cause, hint = parsed
            return BadInput(cause, hint, f"{file}:{line}")
    return None


def place_of(inventory: Path, key: str, host: str, value: object) -> str:
    """Return the file and line that most likely give the host this variable, or else the inventory."""
    key_word, host_word = (re.compile(rf"(?<![\w.-]){re.escape(word)}(?![\w.-])") for word in (key, host))
    # The best line has the value. After that, a line that belongs to this host is preferred.
    scores = {
        f"{file}:{number}": (str(value) in line, bool(host_word.search(line)) or file.stem == host)
        for file in (*_sources(inventory), *_variable_files(inventory))
        for number, line in enumerate(_text(file).splitlines(), 1)
        if key_word.search(line) and not line.lstrip().startswith(("#", ";"))
    }
    return max(scores, key=lambda place: scores[place], default=str(inventory))


def _sources(inventory: Path) -> list[Path]:
    return sorted(filter(Path.is_file, inventory.iterdir() if inventory.is_dir() else [inventory]))


def _variable_files(inventory: Path) -> list[Path]:
    folder = inventory if inventory.is_dir() else inventory.parent
    paths = (file for name in ("host_vars", "group_vars") for file in sorted((folder / name).rglob("*")))
    return list(filter(Path.is_file, paths))


def _text(file: Path) -> str:
    try:
        raw = file.read_bytes()
    except OSError:
        return ""
    text = decode(raw)
    return "" if text.startswith("#!") else text  # An inventory script is not checked.


def _begins_as_yaml(text: str) -> bool:
    first = next((line for line in text.splitlines() if line.strip() and not line.startswith("#")), "")
    return bool(re.match(r"---|\{|\w+:(\s|$)", first))


def _ini_mistakes(text: str) -> Iterator[_Mistake]:
    lines = [(number, line.strip()) for number, line in enumerate(text.splitlines(), 1)]
    sections = list(filter(None, (_SECTION.match(line) for _, line in lines)))
    groups = {"all", "ungrouped"} | {heading[1] for heading in sections if heading[2] != "vars"}
    kind, group = "hosts", "ungrouped"
    ancestors: dict[str, set[str]] = {}
    for number, line in lines:
        if not line or line.startswith(("#", ";")):
            continue
        if section := _SECTION.match(line):
            kind, group = section[2] or "hosts", section[1]
            if kind not in _GROUP_KEYS:
                yield number, f"'{kind}' is not a kind of section", suggest(kind, _GROUP_KEYS)
            elif section[1] not in groups:
                yield number, f"there is no group '{section[1]}'", suggest(section[1], groups)
        elif line.startswith("[") and ("]" not in line or line.endswith("]")):
            yield (
                number,
                "this is not a valid section heading",
                "Write [group] or [group:vars], with no spaces.",
            )
        elif kind == "vars" and "=" not in line:
            yield number, "a line under [group:vars] must be name=value", "Put hosts above that heading."
        elif kind == "children":
            child = line.split()[0]
            above = {group, *ancestors.get(group, ())}
            if child not in groups:
                yield number, f"there is no group '{child}'", suggest(child, groups)
            elif child in above:
                yield number, f"the group '{child}' would contain itself", "Remove this line."
            ancestors.setdefault(child, set()).update(above)
        elif kind == "hosts" and (mistake := _host_line_mistake(line)):
            yield number, *mistake


def _host_line_mistake(line: str) -> tuple[str, str] | None:
    try:
        host, *settings = shlex.split(line, comments=True)
    except ValueError as error:
        return f"this host's line cannot be split into words: {str(error).lower()}", "Close the quote."
    if host == "---" or host.endswith(":"):
        return "this line is YAML, and the file is read as INI", "End the file's name in .yml, or write INI."
    if "=" in host:
        return "this line has variables but no host", "Put them on the host's line, or under [all:vars]."
    if "[" in host and not host.startswith("[") and not _RANGES.fullmatch(host):
        return f"'{host}' has no valid range", "Write it as node[1:4] or node[a:d]."
    for position, setting in enumerate(settings, 2):
        if "=" not in setting:
            hint = "Write ansible_host=ADDRESS, with no spaces around =, and quote values with spaces."
            return f"word {position} of {host}'s line is not name=value", hint
    return None


def _composed(text: str) -> yaml.Node | _Mistake | None:
    """Return the YAML's nodes, which know their lines, or else the mistake in its syntax."""
    try:
        root: yaml.Node | None = yaml.compose(text, Loader=yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        # An open quote or bracket is noticed only at the end of the file, far from where it began.
        is_at_end = error.problem_mark is None or error.problem_mark.index >= len(text.rstrip())
        mark = error.context_mark if is_at_end and error.context_mark else error.problem_mark
        cause = "this is not valid YAML: " + join([error.context or "", error.problem or ""], ", ")
        return mark.line + 1 if mark else 1, cause, "Check the indentation and quotes."
    except (yaml.YAMLError, RecursionError):
        return None
    return root


def _yaml_mistakes(text: str) -> Iterator[_Mistake]:
    root = _composed(text)
    if isinstance(root, tuple):
        yield root
    elif isinstance(root, yaml.MappingNode):
        if all(key.value != "plugin" for key, _ in root.value):
            for key, group in root.value:
                yield from _group_mistakes(key, group, ())
    elif root:
        hint = "Begin it with all:, or end its name in .ini."
        yield _line(root), "a YAML inventory is a mapping of groups", hint


def _group_mistakes(name: yaml.Node, group: yaml.Node, parents: tuple[yaml.Node, ...]) -> Iterator[_Mistake]:
    if _is_empty(group) or group in parents:
        return
    if not isinstance(group, yaml.MappingNode):
        yield _line(name), f"the group '{name.value}' is not a mapping", "Put its hosts under hosts:."
        return
    for key, section in group.value:
        if key.value == "<<":
            continue
        if key.value not in _GROUP_KEYS:
            yield _line(key), f"a group has no key '{key.value}'", suggest(str(key.value), _GROUP_KEYS)
        elif isinstance(section, yaml.SequenceNode):
            yield _line(key), f"'{key.value}' is a list", "Write each entry as NAME: with no dash."
        elif isinstance(section, yaml.MappingNode):
            for member, value in section.value:
                if key.value == "children":
                    yield from _group_mistakes(member, value, (*parents, group))
                elif key.value == "hosts" and not (_is_empty(value) or isinstance(value, yaml.MappingNode)):
                    cause = f"the variables of the host '{member.value}' are not a mapping"
                    yield _line(member), cause, "Write ansible_host: ADDRESS on an indented line under it."


def _is_empty(node: yaml.Node) -> bool:
    return node.tag.endswith(":null")


def _line(node: yaml.Node) -> int:
    return int(node.start_mark.line) + 1
