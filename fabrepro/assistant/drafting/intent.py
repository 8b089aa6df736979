"""A typed intent: all that a study is generated from."""

from __future__ import annotations

from typing import Literal

from pydantic import BaseModel

from fabrepro.study.model import Asked

DEFAULT = "the domain's default"


class Expected(BaseModel):
    """What the text says will happen."""

    form: Literal["higher", "rises", "falls", "at least", "at most", "named"]
    # A measure; or for `named`, one of the block's own expectations.
    measure: str
    parameter: str = ""
    high: str = ""
    low: str = ""
    # The text's own: a factor for `higher`, or a quantity.
    threshold: str = ""
    quote: str = ""
    # The values that its quote confines it to.
    when: dict[str, list[str]] = {}


class Intent(BaseModel):
    title: str
    domain: str
    block: str
    settings: list[Asked]
    claims: list[Expected]
    # Those that need keys of their own, such as a probe.
    measures: list[str] = []

    @property
    def values(self) -> dict[str, tuple[str, ...]]:
        """Return each parameter's values, by its name."""
        return {setting.name: setting.values for setting in self.settings}


class Stop(Exception):
    """No study can be drafted. `kind` is questions, by hand, cannot or failed."""

    def __init__(self, kind: str, *lines: str) -> None:
        super().__init__(kind)
        self.kind, self.lines = kind, lines
