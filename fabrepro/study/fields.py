"""The base model and field types of everything that a study file holds."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum
from functools import cache
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    model_validator,
)

from fabrepro.core.errors import suggest
from fabrepro.study.units import Kind, require, show

# Keys that people put in the wrong place, where the nearest spelling would mislead.
_ELSEWHERE = {
    "seed": "The seed is an option of the command: --seed N.",
    "duration": "It belongs under workload, or in a profile.",
    "warmup": "It belongs under workload, or in a profile.",
    "repeats": "It belongs at the top of the study, or in a profile.",
    "cc": "It belongs in a flow, as in flows: [{cc: cubic}], and its values under sweep.",
    **dict.fromkeys(
        ("rate", "rtt", "buffer", "loss", "queue", "ecn", "mtu", "jitter", "events", "sysctls", "setup"),
        "It belongs under topology, and its values under sweep.",
    ),
    **dict.fromkeys(("probes", "phases", "commands"), "It belongs under workload."),
}


class UnknownKey(ValueError):
    def __init__(self, key: str, hint: str) -> None:
        super().__init__(f"unknown key '{key[:100]}'. {hint}")
        self.key = key


class ValueConflict(ValueError):
    """Values that are wrong together, shown at the line of the one under `key`."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key


def split_message(error: object) -> tuple[str, str]:
    """A message's first sentence is the cause and the rest the way out. Quoted text ends no sentence."""
    message = str(error)
    for found in re.finditer(r"(?s)(?<!\S)'.*?'(?=[.,;]? |$)|\. ", message):
        if found[0] == ". ":
            return message[: found.start()], message[found.end() :]
    return message, ""


def refuse_unknown(keys: Iterable[str], known: list[str]) -> None:
    for key in keys:
        if key not in known:
            raise UnknownKey(key, _ELSEWHERE.get(key) or suggest(key[:100], known))


@cache
def _keys_of(model: type[BaseModel]) -> list[str]:
    return [field.alias or name for name, field in model.model_fields.items()]


class Model(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True, use_attribute_docstrings=True)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        refuse_unknown(data, _keys_of(cls))
        # A key with nothing after it is left at its default.
        return {key: value for key, value in data.items() if value is not None}


# The readers and markers below keep their terms as data, for fabrepro.schema.
@dataclass(frozen=True)
class Amount:
    kind: Kind
    least: float = 0
    most: float = math.inf
    in_whole_seconds: bool = False

    def __call__(self, text: object) -> float:
        value = require(text, self.kind).value
        if not self.least <= value <= self.most:
            least, most = show(self.least, self.kind), show(self.most, self.kind)
            raise ValueError(f"'{text}' is out of range. Give {least} to {most}.")
        if self.in_whole_seconds and not value.is_integer():
            raise ValueError(f"{value:g} s cannot be used here. Give whole seconds.")
        return value


@dataclass(frozen=True)
class Pattern:
    # Editors get it too, so it must mean the same in JavaScript.
    regex: str
    hint: str
    called: str = "word"

    def __call__(self, text: str) -> str:
        if not re.fullmatch(self.regex, text, re.ASCII):
            raise ValueError(f"'{text[:70]}' cannot be used here. {self.hint}")
        return text


@dataclass(frozen=True)
class Span:
    """Two amounts, as in 10s to 20s."""

    end: Amount
    may_be_list: bool = False


class Written:
    """Marks a value whose type does not show how it is written. A form is a type, or one of the above."""

    def __init__(self, *forms: object, called: str = "", default: str = "") -> None:
        self.forms, self.called, self.default = forms, called, default


@dataclass(frozen=True)
class ShortFor:
    """Marks a block for which the value of this key may stand alone."""

    key: str


class Mark(Enum):
    KEYS_ALONE = "one of its keys, or a list of them, may stand for the mapping"
    MAY_BE_EMPTY = "its names need nothing after them"
    INLINE = "the keys of a single item may stand in the place of the list's own key"


@dataclass(frozen=True)
class Later:
    """Marks a block that is left as it was read, and checked later by a model of its own."""

    block: Literal["topology", "workload", "pipeline"]
    # It changes another, so none of its keys is required.
    is_partial: bool = False


def quantity(kind: Kind, least: float, most: float) -> Amount:
    return Amount(kind, least, most)


def whole_seconds(least: float, most: float) -> BeforeValidator:
    return BeforeValidator(Amount("time", least, most, in_whole_seconds=True))


def matching(pattern: str, hint: str, called: str = "word") -> AfterValidator:
    return AfterValidator(Pattern(pattern, hint, called))


def _lower(text: object) -> object:
    return text.lower() if isinstance(text, str) else text


def _one_line(text: str) -> str:
    # Control characters would reach the terminal.
    return " ".join("".join(letter if letter.isprintable() else " " for letter in text).split())


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _as_spelt(given: object) -> object:
    if not isinstance(given, dict):
        return given
    return {getattr(key, "spelt", key): value for key, value in given.items()}


# Keys are read in lower case, except where they name files or another program's variables.
AsSpelt = BeforeValidator(_as_spelt)
OneOrMore = BeforeValidator(_as_list)
LowerCase = BeforeValidator(_lower)
# Labels become file names and HTML ids.
Label = Annotated[str, matching(r"\w[\w.-]{0,63}", "Use up to 64 letters, digits, '-', '_' and '.'.", "name")]
Name = Annotated[
    str,
    LowerCase,
    matching(r"[A-Za-z]\w{0,63}", "Use letters, digits and '_', starting with a letter.", "name"),
]
Prose = Annotated[str, AfterValidator(_one_line)]
Cores = Annotated[int, Field(ge=1, le=64)]
Memory = Annotated[float, BeforeValidator(quantity("size", 1e9, 256 << 30))]
Repository = Annotated[str, matching(r"\w[\w.-]*/\w[\w.-]*", "Write owner/name, as on GitHub.", "owner/name")]
Commit = Annotated[str, LowerCase, matching("[0-9a-fA-F]{40}", "Give all 40 digits.", "SHA-1")]
Sha256 = Annotated[str, LowerCase, matching("[0-9a-fA-F]{64}", "Give all 64 digits.", "SHA-256")]
FileName = Annotated[
    str,
    matching(r"\w[\w.+-]{0,99}(/\w[\w.+-]{0,99}){0,9}", "Name a file beside the study, or below it.", "file"),
]
