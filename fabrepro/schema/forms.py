"""Describe how each key of a study is written: its form, default and meaning."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

from pydantic.fields import FieldInfo

from fabrepro import workloads
from fabrepro.core.plugins import WORKLOADS
from fabrepro.plan import builders
from fabrepro.study.fields import (
    Amount,
    Later,
    Mark,
    Model,
    OneOrMore,
    Pattern,
    Prose,
    ShortFor,
    Span,
    Written,
)
from fabrepro.study.units import Kind, Quantity, spell

# MERGED: How a value is written, worked out from its type, validators and markers.
_T = TypeVar("_T")


@dataclass(frozen=True)
class Plain:
    kind: Literal["prose", "text", "switch", "nothing", "anything"]


@dataclass(frozen=True)
class Number:
    is_whole: bool
    least: float | None
    most: float | None


@dataclass(frozen=True)
class Choice:
    words: tuple[str, ...]


@dataclass(frozen=True)
class Block:
    model: type[Model]


@dataclass(frozen=True)
class ListOf:
    item: Form
    least: int | None = None
    most: int | None = None
    # One item needs no brackets.
    may_be_bare: bool = False


@dataclass(frozen=True)
class MapOf:
    name: Form
    value: Form
    least: int | None
    most: int | None


@dataclass(frozen=True)
class Either:
    """The full form is the first."""

    forms: tuple[Form, ...]
    called: str = ""


Form = Plain | Number | Choice | Amount | Span | Pattern | Block | Later | ListOf | MapOf | Either
NOTHING = Plain("nothing")


def form_of(hint: Any, marks: Sequence[object] = ()) -> Form:
    """`marks` is what `Annotated` holds besides the type."""
    if get_origin(hint) is Annotated:
        inner, *own = get_args(hint)
        return form_of(inner, [*own, *marks])
    marks = [each for mark in marks for each in (mark.metadata if isinstance(mark, FieldInfo) else [mark])]
    if written := first(Written, marks):
        limits = [mark for mark in marks if mark is not written and not hasattr(mark, "func")]
        return Either(tuple(form_of(form, limits) for form in written.forms), written.called)
    if isinstance(hint, Amount | Span | Pattern):
        return hint
    readers = [getattr(mark, "func", None) for mark in marks]
    if told := first(Later, marks) or first(Amount, readers) or first(Pattern, readers):
        return told
    return _with_shorthand(_of_type(hint, marks), marks)


def first(kind: type[_T], marks: Sequence[object]) -> _T | None:
    return next((mark for mark in marks if isinstance(mark, kind)), None)


def _of_type(hint: Any, marks: Sequence[object]) -> Form:
    def limit(name: str) -> Any:
        return next((getattr(mark, name) for mark in marks if hasattr(mark, name)), None)

    origin, parts = get_origin(hint), get_args(hint)
    if origin in (Union, UnionType):
        return Either(tuple(form_of(part, marks) for part in parts))
    if origin is Literal:
        return Choice(parts)
    if origin is tuple and parts[-1] is ...:
        return ListOf(form_of(parts[0]), limit("min_length"), limit("max_length"), OneOrMore in marks)
    if origin is dict:
        name, value = map(form_of, parts)
        value = Either((value, NOTHING)) if Mark.MAY_BE_EMPTY in marks else value
        return MapOf(name, value, limit("min_length"), limit("max_length"))
    if hint in (int, float):
        return Number(hint is int, limit("ge"), limit("le"))
    if hint is str:
        return Plain("prose" if get_args(Prose)[1] in marks else "text")
    if plain := {bool: Plain("switch"), NoneType: NOTHING, Any: Plain("anything")}.get(hint):
        return plain
    if isinstance(hint, type) and issubclass(hint, Model):
        return Block(hint)
    raise TypeError(f"nothing says how {hint} is written. Mark it with Written(...).")


def _with_shorthand(form: Form, marks: Sequence[object]) -> Form:
    if isinstance(form, Block) and (short := first(ShortFor, marks)):
        field = form.model.model_fields[short.key]
        return Either((form, form_of(field.annotation, field.metadata)))
    if isinstance(form, Block | MapOf) and Mark.KEYS_ALONE in marks:
        names = form.name if isinstance(form, MapOf) else Choice(tuple(form.model.model_fields))
        return Either((form, ListOf(names, may_be_bare=True)))
    return form


def alternatives(form: Form) -> list[Form]:
    return (
        [each for part in form.forms for each in alternatives(part)] if isinstance(form, Either) else [form]
    )


# MERGED: A form in words, with its range.
KINDS: dict[Kind, str] = {"fraction": "percentage", "bdp": "BDPs"}
# The ends of ranges are larger than what reports show.
_LARGE: dict[Kind, dict[str, float]] = {"time": {"h": 3600}, "size": {"TB": 1e12, "GiB": 1 << 30}}
_PLAIN = {"prose": "text", "switch": "`true` or `false`"}


def spelt(value: float, kind: Kind) -> str:
    for unit, size in _LARGE.get(kind, {}).items():
        if value and not value % size:
            return f"{value / size:.0f}{unit}"
    if kind == "size" and value % 1000 and value % 1024:
        return f"{value:.0f}B"
    return spell(Quantity(value, kind)).replace("packets", "p") if value else "0"


def in_words(form: Form, block: Callable[[Block | Later], str] = lambda _: "keys") -> str:
    """`block` gives the words for keys that are described elsewhere."""
    match form:
        case Plain(kind):
            return _PLAIN.get(kind, kind)
        case Number(is_whole, least, most):
            if least is None:
                return "whole number" if is_whole else "number"
            return f"{least} or more" if most is None else f"{least} to {most:,}"
        case Choice(words):
            return _one_of([f"`{word}`" for word in words])
        case Amount(kind, least, most, in_whole_seconds):
            name = "whole seconds" if in_whole_seconds else KINDS.get(kind, kind)
            return name if math.isinf(most) else f"{name}, {spelt(least, kind)} to {spelt(most, kind)}"
        case Span(end):
            return f"`{end.kind.upper()} to {end.kind.upper()}`"
        case Pattern():
            return form.called
        case Block() | Later():
            return block(form)
        case ListOf(item, _, most, may_be_bare):
            listed = in_words(item, block)
            return (f"{listed}, or a list" if may_be_bare else f"list of {listed}") + _at_most(most)
        case MapOf(name, value, _, most):
            called = name.called if isinstance(name, Pattern) else "name"
            return f"{called} → {in_words(value, block)}{_at_most(most)}"
        case Either(forms, called):
            parts = [in_words(each, block) for each in forms if each != NOTHING]
            is_long = any("," in part or " or " in part or "→" in part for part in parts)
            return called or ("; or ".join(parts) if is_long else _one_of(parts))


def _one_of(words: Sequence[str]) -> str:
    return " or ".join(filter(None, (", ".join(words[:-1]), words[-1])))


def _at_most(most: int | None) -> str:
    return f" (up to {most})" if most else ""


# MERGED: The keys of each block: their forms, defaults and meanings.
OWN_BUILDER = Pattern(r".+\.py", "Name a builder, or your own NAME.py.", "`NAME.py`")


@dataclass(frozen=True)
class Key:
    name: str
    form: Form
    says: str
    is_required: bool = True
    # As a study would write it.
    default: str = ""
    owner: type = Model
    # The key of the list whose single item this one describes, as a claim's `expect` does for `tests`.
    in_place_of: str = ""


@dataclass(frozen=True)
class Family:
    """Models, of which one key of the block chooses."""

    chooser: Key
    models: Mapping[str, type[Model]]


@cache
def family(block: str) -> Family:
    if block == "topology":
        form = Either((Choice(tuple(builders.names())), OWN_BUILDER))
        says = "What builds it. One of your own is among the study's `files`, and may have keys of its own."
        models = {name: builders.builder(name).Settings for name in builders.names()}
        return Family(Key("builder", form, says), models)
    says = "What runs: flows of traffic, LAMMPS, or only commands of your own."
    models = {kind: workloads.workload(kind).Settings for kind in WORKLOADS.names()}
    return Family(Key("kind", Choice(tuple(models)), says), models)


@cache
def keys_of(model: type[Model]) -> tuple[Key, ...]:
    keys: list[Key] = []
    for name, field in model.model_fields.items():
        form = form_of(field.annotation, field.metadata)
        if Mark.INLINE in field.metadata:
            assert isinstance(form, ListOf) and isinstance(form.item, Block)
            keys += [replace(key, in_place_of=name) for key in keys_of(form.item.model)]
        says = " ".join((field.description or "").split())
        owner = next(base for base in model.__mro__ if name in inspect.get_annotations(base))
        keys.append(Key(field.alias or name, form, says, field.is_required(), _default(field, form), owner))
    return tuple(keys)


def _default(field: FieldInfo, form: Form) -> str:
    if (written := first(Written, field.metadata)) and written.default:
        return written.default
    value = field.default
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float) and (amount := first(Amount, alternatives(form))):
        return spelt(value, amount.kind)
    if isinstance(value, tuple) and value:
        return f"[{', '.join(value)}]"
    return str(value) if isinstance(value, str | int | float) else ""
