"""Tell from a result's name or label whether it depends on how fast a program ran."""

from __future__ import annotations

import re

_SPEED = re.compile(
    r"speed|run.?time|elapsed|latency|throughput|bandwidth|flops|(wall|cpu).?(time|clock)"
    r"|(parallel|scaling).?efficiency|(?<![a-z])(i?ops|[fqrt]ps|per.s(ec(ond)?)?)(?![a-z])|/s(ec)?\b",
    re.IGNORECASE,
)
_DURATION = re.compile(r"seconds?|(?<![a-z])(time|secs?|[mnuµ]s)(?![a-z])", re.IGNORECASE)


def names_a_speed(text: str) -> bool:
    """Return whether the text has a word for a program's speed, such as `runtime` or `speedup`."""
    return bool(_SPEED.search(text))


def names_a_duration(text: str) -> bool:
    """Return whether the text has a word for any length of time, such as `time` or `ms`."""
    return bool(_DURATION.search(text))
