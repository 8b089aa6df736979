"""The base model and field types of everything that a study file holds."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, model_validator

from fabrepro.errors import suggest
from fabrepro.study.units import Kind, require, show


class UnknownKey(ValueError):
    def __init__(self, key: str, way_out: str) -> None:
        super().__init__(f"unknown key '{key}'. {way_out}")
        self.key = key


class Model(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        known = [field.alias or name for name, field in cls.model_fields.items()]
        given = {}
        for key, value in data.items():
            if key.lower() not in known:
                raise UnknownKey(key, suggest(key, known))
            # A key with nothing after it is left at its default.
            if value is not None:
                given[key.lower()] = value
        return given


def quantity(kind: Kind, least: float, most: float) -> Callable[[object], float]:
    def read(text: object) -> float:
        value = require(text, kind).value
        if not least <= value <= most:
            raise ValueError(f"'{text}' is out of range. Give {show(least, kind)} to {show(most, kind)}.")
        return value

    return read


def matching(pattern: str, way_out: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text, re.ASCII):
            raise ValueError(f"'{text[:70]}' cannot be used here. {way_out}")
        return text

    return AfterValidator(check)


def _lower(text: object) -> object:
    return text.lower() if isinstance(text, str) else text


LowerCase = BeforeValidator(_lower)
# Labels become file names and HTML ids.
Label = Annotated[str, matching(r"\w[\w.-]{0,63}", "Use up to 64 letters, digits, '-', '_' and '.'.")]
Name = Annotated[str, matching(r"[A-Za-z]\w{0,63}", "Use letters, digits and '_', starting with a letter.")]
Prose = Annotated[str, AfterValidator(lambda text: " ".join(text.split()))]
