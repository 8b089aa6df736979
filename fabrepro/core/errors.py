"""The two kinds of error that a user sees, without a traceback."""

from __future__ import annotations

import difflib
from collections.abc import Iterable


class Failure(Exception):
    """The work could not be done. The `cause` says why, the `hint` what to do, and the `place` where."""

    exit_status = 1

    def __init__(self, cause: str, hint: str = "", place: str = "") -> None:
        super().__init__(cause)
        self.cause = cause
        self.hint = hint
        self.place = place

    def __str__(self) -> str:
        head = f"{self.place}: {self.cause}" if self.place else self.cause
        return f"{head}\n  {self.hint}" if self.hint else head


class BadInput(Failure):
    """The user's file or option is wrong."""

    exit_status = 2


def suggest(word: str, known: Iterable[str]) -> str:
    """Return a hint for an unknown name: the nearest known name, or else all of them."""
    names = sorted(known)
    nearest = difflib.get_close_matches(word.lower(), names, n=1)
    if nearest:
        return f"Did you mean '{nearest[0]}'?"
    return f"Use one of: {', '.join(names)}." if names else "None is defined here."
