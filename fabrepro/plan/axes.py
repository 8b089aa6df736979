"""A `sweep:` as axes. A point on an axis gives one name a value, or several for a bundle."""

from __future__ import annotations

import itertools
import keyword
import re
from collections.abc import Iterable
from dataclasses import dataclass

from fabrepro.study.claim import swept_value
from fabrepro.study.fields import split_message
from fabrepro.study.units import EXAMPLE, ZERO, Kind, Quantity, Value
from fabrepro.study.yamlfile import Document, Items, Keys, Text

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
            way_out = "Leave out the '$' here." if name.startswith("$") else "Choose another plain word."
            raise document.error(name, f"'{name[:70]}' cannot be a swept name", way_out)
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
        cause, way_out = split_message(error)
        raise document.error(text, cause, _LIST if re.search(r", |\.\.", text) else way_out) from None
    if isinstance(value, str) and not re.fullmatch(r"\w[\w.-]{0,63}", value, re.ASCII):
        raise document.error(text, f"'{text[:70]}' cannot be swept", _LIST)
    return value
