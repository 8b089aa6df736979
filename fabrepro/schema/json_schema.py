"""The JSON Schema of study.yaml, in draft 7, which yaml-language-server knows best.

Rules between keys, and the ranges of quantities, are left to the reader.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from fabrepro import __version__
from fabrepro.schema.forms import (
    NOTHING,
    OWN_BUILDER,
    Block,
    Choice,
    Either,
    Form,
    Key,
    ListOf,
    MapOf,
    Number,
    Plain,
    alternatives,
    family,
    in_words,
    keys_of,
)
from fabrepro.study import units
from fabrepro.study.fields import Amount, Later, Pattern, Span
from fabrepro.study.model import Study
from fabrepro.study.pipeline import Pipeline
from fabrepro.study.units import EXAMPLE, NUMBER, Kind
from fabrepro.testbed.settings import Shaping

# MERGED: Regular expressions for what the reader takes. They suit both Python and JavaScript, so have no flags.
SWEPT = r"\$\w+"


def any_case(words: Iterable[str]) -> str:
    return "|".join("".join(map(_either_case, word)) for word in words)


@cache
def amount(kind: Kind) -> str:
    spellings = (_unit(unit) for unit, (own, _) in units.UNITS.items() if own == kind)
    return rf"\+?{NUMBER}\s*({'|'.join(spellings)})"


def _either_case(letter: str) -> str:
    return f"[{letter.lower()}{letter.upper()}]" if letter.isascii() and letter.isalpha() else letter


def _unit(unit: str) -> str:
    """The case of a `b` may tell bits from bytes, and the reader knows where."""
    taken = "".join(b for b in "bB" if _is_unit(unit.replace("b", b)))
    # kib is a careless KiB, and Kib the proper spelling of kibibits.
    not_bits = f"(?!{unit.title()})" * (_is_unit(unit) and not _is_unit(unit.title()))
    return not_bits + any_case([unit]).replace("[bB]", f"[{taken}]")


def _is_unit(unit: str) -> bool:
    try:
        units.parse_quantity(f"1{unit}")
    except ValueError:
        return False
    return True


Schema = dict[str, Any]
_SWITCH = ("true", "false", "on", "off", "yes", "no")


@dataclass(frozen=True)
class _Place:
    definitions: dict[str, Schema]
    # Any single value may be `$name`.
    is_swept: bool = False
    # It changes another block, so no key is required.
    is_partial: bool = False

    def define(self, name: str, make: Callable[[], Schema]) -> Schema:
        if name not in self.definitions:
            self.definitions[name] = make()
        return {"$ref": f"#/definitions/{name}"}


def study_schema() -> Schema:
    place = _Place({})
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "$comment": f"Written by fabrepro {__version__}: `fabrepro schema`.",
        **_object(keys_of(Study), place),
        "definitions": place.definitions,
    }


def as_text() -> str:
    return json.dumps(study_schema(), indent=1) + "\n"


def _object(keys: Iterable[Key], place: _Place) -> Schema:
    keys = list(keys)
    schema: Schema = {
        "type": "object",
        "properties": {key.name: _property(key, place) for key in keys},
        "additionalProperties": False,
    }
    needed = [key for key in keys if key.is_required and not place.is_partial]
    if own := [key.name for key in needed if not key.in_place_of]:
        schema["required"] = own
    if inline := [key for key in needed if key.in_place_of]:
        # They go together. Whether a block may do without them is a rule between keys.
        schema["dependencies"] = {a.name: [b.name for b in inline if b is not a] for a in inline}
    return schema


def _property(key: Key, place: _Place) -> Schema:
    # A key with nothing after it is left at its default.
    is_needed = key.is_required and not (place.is_partial or key.in_place_of)
    schema = _schema(key.form if is_needed else Either((key.form, NOTHING)), place)
    words = in_words(key.form)
    lines = [key.says, f"Value: {words}." * (words != "keys"), f"Default: {key.default}." * bool(key.default)]
    # Draft 7 ignores whatever stands beside a $ref.
    return {"description": "\n\n".join(filter(None, lines))} | (
        {"allOf": [schema]} if "$ref" in schema else schema
    )


def _schema(form: Form, place: _Place) -> Schema:
    """Where none of several fits, an editor explains the first."""
    forms = sorted(alternatives(form), key=lambda each: not isinstance(each, Choice))
    found = [schema for each in forms for schema in _schemas(each, place)]
    if place.is_swept and any(map(_is_single, forms)):
        found.append(place.define("swept", lambda: _text(SWEPT, "")))
    found = [schema for index, schema in enumerate(found) if schema not in found[:index]]
    # With more than two, yaml-language-server puts stray bars into a key's description.
    found = [found[0], {"anyOf": found[1:]}] if len(found) > 2 else found
    return found[0] if len(found) == 1 else {"anyOf": found}


def _is_single(form: Form) -> bool:
    if isinstance(form, ListOf):
        return form.may_be_bare
    return form != NOTHING and not isinstance(form, Block | Later | MapOf)


def _schemas(form: Form, place: _Place) -> list[Schema]:
    """The reader keeps every scalar as text. An editor's YAML makes numbers and booleans of some."""
    match form:
        case Plain("switch"):
            return [{"type": "boolean"}, _text(any_case(_SWITCH), "Write true or false.")]
        case Plain("anything"):
            return [{}]
        case Plain("nothing"):
            return [{"type": "null"}]
        case Plain(kind):
            # Editors offer true and false wherever a boolean fits.
            return [{"type": ["string", "number", *["boolean"] * (kind == "text")]}]
        case Number(is_whole, least, most):
            number = _given(type="integer" if is_whole else "number", minimum=least, maximum=most)
            return [number, _text(r"\d+(_\d+)*" if is_whole else f"[-+]?{NUMBER}", "Give a number.")]
        case Choice(words):
            switch: list[Schema] = [{"type": "boolean"}] * ("on" in words)
            return [{"enum": list(words)}, _text(any_case(words), ""), *switch]
        case Amount("number", least, most):
            return _schemas(Number(False, least, most), place)
        case Amount(kind, least):
            hint = f"Give {EXAMPLE[kind]}."
            with_unit = place.define(kind, lambda: _text(amount(kind), hint))
            return [with_unit, *[{"enum": [0, "0"], "errorMessage": hint}] * (not least)]
        case Span(end, may_be_list):
            one = amount(end.kind) + "|0" * (not end.least)
            span = _text(rf"({one}) [tT][oO] +({one})", "Write a range, as in 10s to 20s.")
            return [span, *_schemas(ListOf(end, 2, 2), place)] if may_be_list else [span]
        case Pattern(regex, hint):
            return [_text(regex, hint) | ({"type": ["string", "number"]} if _takes_digits(regex) else {})]
        case Block(model):
            name = f"{model.__module__.removeprefix('fabrepro.')}.{model.__name__}"
            return [
                place.define(name + ".partial" * place.is_partial, lambda: _object(keys_of(model), place))
            ]
        case Later("pipeline", is_partial):
            return _schemas(Block(Pipeline), replace(place, is_partial=is_partial))
        case Later(block, True):
            return [_of_any_member(block, replace(place, is_swept=True))]
        case Later(block):
            return [place.define(block, lambda: _chosen(block, replace(place, is_swept=True)))]
        case ListOf(item, least, most, may_be_bare):
            # A list replaces a list, so its items are whole.
            items = _schema(item, replace(place, is_partial=False))
            bare = [schema for each in alternatives(item) for schema in _schemas(each, place) if may_be_bare]
            return [*bare, _given(type="array", items=items, minItems=least, maxItems=most)]
        case MapOf(name, value, least, most):
            names = _text(name.regex, name.hint) if isinstance(name, Pattern) else None
            limits = _given(minProperties=None if place.is_partial else least, maxProperties=most)
            return [
                _given(type="object", propertyNames=names, additionalProperties=_schema(value, place))
                | limits
            ]
    raise AssertionError(form)


def _chosen(block: str, place: _Place) -> Schema:
    """`builder` or `kind` decides what the other keys are."""
    chooser, models = family(block).chooser, family(block).models
    cases = {any_case([name]): _object([chooser, *keys_of(m)], place) for name, m in models.items()}
    cases[SWEPT] = _of_any_member(block, place)
    if OWN_BUILDER in alternatives(chooser.form):
        cases[OWN_BUILDER.regex] = _object([chooser, *keys_of(Shaping)], place) | {
            "additionalProperties": True
        }
    return {
        "type": "object",
        "properties": {chooser.name: _property(chooser, place)},
        "required": [chooser.name],
        "allOf": [
            {"if": {"properties": {chooser.name: _text(regex, "")}, "required": [chooser.name]}, "then": keys}
            for regex, keys in cases.items()
        ],
    }


def _of_any_member(block: str, place: _Place) -> Schema:
    """Where the file does not show which is chosen."""
    keys = [
        family(block).chooser,
        *(key for model in family(block).models.values() for key in keys_of(model)),
    ]
    return _object((replace(key, is_required=False) for key in keys), place)


def _takes_digits(regex: str) -> bool:
    return any(re.fullmatch(regex, "1" * length) for length in (1, 40, 64))


def _text(regex: str, hint: str) -> Schema:
    # Editors show errorMessage, an extension. They put their own in its place unless the type is a list.
    return _given(type=["string"], pattern=f"^({regex})$", errorMessage=hint or None)


def _given(**keywords: object) -> Schema:
    return {name: value for name, value in keywords.items() if value is not None}
