"""A study's experiments under a profile: their axes, and the blocks that `$name` fills."""

from __future__ import annotations

import itertools
import keyword
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from fabrepro.core.errors import suggest
from fabrepro.study.claim import swept_value
from fabrepro.study.fields import split_message
from fabrepro.study.load import Source
from fabrepro.study.model import Experiment, Profile
from fabrepro.study.units import EXAMPLE, ZERO, Kind, Quantity, Value
from fabrepro.study.where import Condition
from fabrepro.study.yamlfile import Document, Items, Keys, Text, key_in, texts
from fabrepro.workloads.common.commands import names_in

# MERGED: A `sweep:` as axes. A point on an axis gives one name a value, or several for a bundle.
Point = dict[str, Text]

RUN_COLUMNS = ("repeat", "status", "reason")
ORIGIN_COLUMNS = ("key", "experiment", "attempt", "seed", "backend", "site", "kernel", "origin")
_LIST = "List every value, as a quantity or a plain word: [10ms, 50ms] or [cubic, bbr1]."
_RESERVED = {*RUN_COLUMNS, *ORIGIN_COLUMNS, "bdp"}


@dataclass(frozen=True)
class Axis:
    name: str
    points: tuple[Point, ...]
    # A bundle's own name labels its points; only the names inside it are substituted.
    is_bundle: bool


def read_axes(document: Document, sweep: object) -> dict[str, Axis]:
    if sweep is None:
        return {}
    if not isinstance(sweep, Keys):
        raise document.error(sweep, "a sweep gives each name its values", "Write, say, rtt: [10ms, 50ms].")
    if (key := ("axes", id(sweep))) not in document.memo:
        document.memo[key] = _read_axes(document, sweep)
    return dict(document.memo[key])


def _read_axes(document: Document, sweep: Keys) -> dict[str, Axis]:
    axes = {name: _axis(document, name, values) for name, values in sweep.items()}
    seen: set[str] = set()
    for name in (name for axis in axes.values() for name in axis.points[0]):
        if not re.fullmatch(r"[a-z]\w{0,63}", name, re.ASCII) or keyword.iskeyword(name) or name in _RESERVED:
            hint = "Leave out the '$' here." if name.startswith("$") else "Choose another plain word."
            raise document.error(name, f"'{name[:70]}' cannot be a swept name", hint)
        if name in seen:
            raise document.error(name, f"'{name}' is swept twice", "Keep it in one place.")
        seen.add(name)
    return axes


def kinds_of(document: Document, axes: Iterable[Axis]) -> dict[str, Kind | None]:
    """Each name's kind of quantity over the whole study, or None for words. A buffer in BDP is a size."""
    found: dict[str, dict[Kind | None, Text]] = {}
    for name, text in (item for axis in axes for point in axis.points for item in point.items()):
        value = _value(document, text)
        kinds = found.setdefault(name, {})
        if value != ZERO:
            kinds.setdefault(
                None if isinstance(value, str) else "size" if value.kind == "bdp" else value.kind, text
            )
    for name, kinds in found.items():
        if len(kinds) > 1:
            usual = next((kind for kind in kinds if kind not in (None, "number")), None)
            odd = next(text for kind, text in kinds.items() if kind != usual)
            cause = "has no unit" if odd is kinds.get("number") and usual else "is not of the others' kind"
            raise document.error(
                odd, f"{name}: '{odd}' {cause}", f"Give {EXAMPLE[usual] if usual else 'a word'}."
            )
    return {name: next(iter(kinds), "number") for name, kinds in found.items()}


def typed(text: str, kind: Kind | None) -> Value:
    value = swept_value(text)
    return Quantity(0.0, kind) if kind and value == ZERO else value


def _axis(document: Document, name: str, values: object) -> Axis:
    listed = [values] if isinstance(values, Text) else values
    points: list[Point]
    if isinstance(listed, Keys) and listed and all(isinstance(b, Keys) and b for b in listed.values()):
        points = [{name: label, **bundle} for label, bundle in listed.items()]  # type: ignore[dict-item]
    elif isinstance(listed, Items) and listed and all(isinstance(bundle, Keys) for bundle in listed):
        points = listed
    elif isinstance(listed, list) and listed:
        points = [{name: value} for value in listed]
    else:
        raise document.error(
            name,
            f"'{name[:70]}' has no list of values",
            f"Write {name[:70]}: [first, second], with every value.",
        )

    if isinstance(listed, Items):
        _refuse_decimal_comma(document, name, listed)
    seen = set()
    for point in points:
        if not point or not all(isinstance(text, Text) for text in point.values()):
            raise document.error(name, f"'{name}' has an empty or nested value", "Give plain values.")
        where = next(iter(point.values()))
        if point.keys() != points[0].keys():
            raise document.error(
                where, f"the bundles of '{name}' differ", f"Give each: {', '.join(points[0])}."
            )
        values_of = (_value(document, point[key]) for key in points[0])
        identity = tuple(0 if isinstance(v, Quantity) and not v.value else v for v in values_of)
        if identity in seen:
            raise document.error(
                where, f"{name}: '{where}' is listed twice", "Keep one; `repeats` runs a cell again."
            )
        seen.add(identity)
    is_bundle = isinstance(listed, Keys) and not any(name in bundle for bundle in listed.values())
    return Axis(name, tuple(points), is_bundle)


def _refuse_decimal_comma(document: Document, name: str, listed: Items) -> None:
    """YAML reads [0,5%, 1%] as 0, 5% and 1%. A list with no spaces at all, as in [0,1%,5%], means that."""
    if "0" not in listed or not all(isinstance(text, Text) for text in listed):
        return
    pairs = list(itertools.pairwise(listed))
    glued = [(a, b) for a, b in pairs if (b.line, b.column) == (a.line, a.column + len(a) + 1)]
    for first, second in glued if len(glued) < len(pairs) or len(pairs) == 1 else ():
        if first == "0" and re.fullmatch(r"\d+ ?[^\d.]+", second):
            raise document.error(
                first,
                f"{name}: '0,{second[:50]}' could be one value or two",
                "Write decimals with a point, or put a space after the comma.",
            )


def _value(document: Document, text: Text) -> Value:
    try:
        value = swept_value(text)
    except ValueError as error:
        cause, hint = split_message(error)
        raise document.error(text, cause, _LIST if re.search(r", |\.\.", text) else hint) from None
    if isinstance(value, str) and not re.fullmatch(r"\w[\w.-]{0,63}", value, re.ASCII):
        raise document.error(text, f"'{text[:70]}' cannot be swept", _LIST)
    return value


ONLY_EXPERIMENT = "main"
_Node = TypeVar("_Node", bound=Keys | Items | Text)


@dataclass(frozen=True)
class Sweep:
    name: str
    topology: Keys
    workload: Keys
    axes: dict[str, Axis]
    exclude: tuple[tuple[Condition, object], ...]  # each with its node
    needs: frozenset[str]
    scope: Condition | None


def swept_kinds(source: Source) -> dict[str, Kind | None]:
    return kinds_of(source.document, all_axes(source))


def all_axes(source: Source) -> list[Axis]:
    study = source.study
    given = [
        study.sweep,
        *(e.sweep for e in study.experiments.values()),
        *(p.sweep for p in study.profiles.values()),
    ]
    return [axis for sweep in given for axis in read_axes(source.document, sweep).values()]


def sweeps(source: Source, profile_name: str | None, whole: bool) -> Iterator[Sweep]:
    """An experiment takes from the top level the topology, workload and swept names that it does not give."""
    study, document = source.study, source.document
    profile = study.profiles[profile_name] if profile_name else Profile()
    shared, overrides = read_axes(document, study.sweep), read_axes(document, profile.sweep)
    swept: set[str] = set()
    for name, own in (study.experiments or {ONLY_EXPERIMENT: Experiment()}).items():
        place = document.node("experiments", name)
        topology = _block(document, place, "topology", own.topology or study.topology)
        workload = _block(document, place, "workload", own.workload or study.workload)
        axes = shared | read_axes(document, own.sweep)
        swept.update(axes)
        workload = _with_commands(workload, axes)
        _check_references(document, axes, topology, workload, experiment=name * bool(study.experiments))
        for axis in (axis for axis in overrides.values() if axis.name in axes):
            if axis.points[0].keys() != (members := axes[axis.name].points[0].keys()):
                raise document.error(
                    axis.name, f"the profile's '{axis.name}' differs", f"Give: {', '.join(members)}."
                )
            axes[axis.name] = axis
        for key, value in _workload_changes(document, profile).items():
            if isinstance(given := workload.get(key), str) and given.startswith("$"):
                # Its cells would be labelled with durations that they did not have.
                raise document.error(
                    value,
                    f"the study sweeps the {key}, as {given}, so a profile cannot fix it",
                    f"Give the profile sweep: {{{given[1:]}: [...]}} instead.",
                )
            workload = _with_commands(_like(workload, Keys(workload | {key: value})), axes)
            _check_references(document, axes, workload, all_used=False)
        exclude = [
            (condition, document.node(*path, "exclude", index))
            for part, path in (
                (study, ()),
                (own, ("experiments", name)),
                (profile, ("profiles", profile_name or "")),
            )
            for index, condition in enumerate(part.exclude)
        ]
        scope = study.scope.where if study.scope and not whole else None
        yield Sweep(name, topology, workload, axes, tuple(exclude), frozenset(study.needs + own.needs), scope)
    for axis in overrides.values():
        if axis.name not in swept:
            raise document.error(
                axis.name, f"the study does not sweep '{axis.name}'", suggest(axis.name, swept)
            )


def _workload_changes(document: Document, profile: Profile) -> dict[str, Any]:
    if not isinstance(profile.workload, Keys | None):
        raise document.error(
            profile.workload, "a profile's workload has no keys", "Write, say, {threads: 2}."
        )
    changes = {"duration": profile.duration, "warmup": profile.warmup, **(profile.workload or {})}
    return {key: value for key, value in changes.items() if value is not None}


def _block(document: Document, place: object, key: str, block: object) -> Keys:
    example = "{builder: line, rate: 100Mbit, rtt: 25ms, buffer: 2bdp}"
    if key == "workload":
        example = "{kind: iperf3, duration: 30s, flows: [{cc: cubic}]}"
    if not isinstance(block, Keys):
        raise document.error(
            block or place, f"'{key}' is missing or has no keys", f"Write, say, {key}: {example}"
        )
    return block


def _check_references(
    document: Document, axes: dict[str, Axis], *blocks: Keys, all_used: bool = True, experiment: str = ""
) -> None:
    names = [name for axis in axes.values() for name in axis.points[0]]
    counts = Counter(names)
    labels = {axis.name for axis in axes.values() if axis.is_bundle}
    within = f" in the experiment '{experiment}'" if experiment else ""
    used = set()
    for text in (text for text in texts(list(blocks)) if "$" in text and not isinstance(text, _Verbatim)):
        if not re.fullmatch(r"\$\w+", text):
            hint = "Write $name alone, with the units under sweep, and a space after a key's colon."
            raise document.error(text, f"'{text[:70]}' is not a $name", hint)
        used.add(name := text[1:].lower())
        if name not in counts:
            hint = f"{suggest(name[:70], names)} Or add" if names else "Add"
            raise document.error(
                text, f"unknown name '{text[:70]}'{within}", f"{hint} it under sweep: {name[:70]}: [...]"
            )
    for name in reversed(names):
        if counts[name] > 1:
            raise document.error(name, f"'{name}' is swept twice{within}", "Keep it in one place.")
    for name in names:
        # Its cells would all be the same run, and a claim about it would be judged on nothing.
        if all_used and name not in used and name not in labels:
            key = next(filter(None, (key_in(block, name) for block in blocks)), None)
            place = f"on line {key.line}" if key else "where it belongs, under topology or workload"
            raise document.error(
                name,
                f"'{name}' is swept but never used{within}",
                f"Write ${name} {place}, or do not sweep it.",
            )


class _Verbatim(Text):
    """A command's argument or a pattern, in which `$` has a meaning of its own."""


def is_reference(text: str) -> bool:
    return text.startswith("$") and not isinstance(text, _Verbatim)


def _with_commands(workload: Keys, axes: dict[str, Axis]) -> Keys:
    """A name may stand inside an argument, so each command gets those that it uses under `values`."""
    if not isinstance(written := workload.get("commands"), Keys):
        return workload
    swept = {name for axis in axes.values() for name in axis.points[0]}

    def prepared(command: object) -> object:
        if not isinstance(command, Keys) or not isinstance(values := command.get("values") or Keys(), Keys):
            return command
        used = {
            n: _like(word, Text(f"${n}"))
            for word in texts(command.get("run"))
            for n in names_in(word)
            if n in swept
        }
        verbatim = {key: _verbatim(command[key]) for key in ("run", "metrics") if key in command}
        return _like(command, Keys(command | verbatim | {"values": _like(command, Keys(used | values))}))

    commands = _like(written, Keys({name: prepared(command) for name, command in written.items()}))
    return _like(workload, Keys(workload | {"commands": commands}))


def _verbatim(node: Any) -> Any:
    if isinstance(node, Keys):
        return _like(node, Keys({key: _verbatim(value) for key, value in node.items()}))
    if isinstance(node, Items):
        return _like(node, Items(map(_verbatim, node)))
    return node if node is None else _like(node, _Verbatim(node))


def substitute(node: Any, point: Point) -> Any:
    if isinstance(node, Keys):
        return _like(node, Keys({key: substitute(value, point) for key, value in node.items()}))
    if isinstance(node, Items):
        return _like(node, Items(substitute(value, point) for value in node))
    return point[node[1:].lower()] if node and is_reference(node) else node


def _like(original: Any, copy: _Node) -> _Node:
    copy.line = original.line
    return copy
