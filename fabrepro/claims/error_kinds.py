"""The kinds of cell that the lab's error is stated for, and that error. docs/lab-error.md has the method."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Literal

# Added to a count before its logarithm is taken, so that 0 and 1 are close.
COUNT_OFFSET = 5
Scale = Literal["log", "count", "angle"]


@dataclass(frozen=True)
class Kind:
    """A kind of cell, with the range of a testbed's mean less the lab's value, both taken on `scale`."""

    name: str
    scale: Scale
    low: float
    high: float
    is_measured: bool = True

    def around(self, value: float) -> tuple[float, float]:
        """Return the range in the unit of `value`."""
        low, high = (_unscaled(scaled(value, self.scale) + end, self.scale) for end in (self.low, self.high))
        return min(low, value), max(high, value)

    def borrowed(self) -> Kind:
        """Return the same range as a default, for a cell that no published data covers."""
        return replace(self, is_measured=False)


def scaled(value: float, scale: Scale) -> float:
    """Return the value on a scale where the error's size depends little on the value."""
    if scale == "angle":
        return math.asin(math.sqrt(min(max(value, 0.0), 1.0)))
    shifted = value + COUNT_OFFSET if scale == "count" else value
    return math.log(shifted) if shifted > 0 else -math.inf


def _unscaled(value: float, scale: Scale) -> float:
    if scale == "angle":
        return math.sin(min(max(value, 0.0), math.pi / 2)) ** 2
    return max(0.0, math.exp(value) - COUNT_OFFSET) if scale == "count" else math.exp(value)


def assumed(name: str, share: float) -> Kind:
    """Return a default: a factor of 1 + `share` either way."""
    return Kind(name, "log", -math.log1p(share), math.log1p(share), is_measured=False)


# scripts/measure_lab_error.py prints the measured ranges. Goodput:
FULL_LINK = Kind("a full link", "log", -0.0095, 0.0097)
LOSS_LIMITED = Kind("a loss-limited flow", "log", -0.0573, 0.0334)
TINY_BUFFER = Kind("a buffer tiny for the BDP", "log", -0.7624, 0.293)
LONG_QUEUE = Kind("a queue of many seconds", "log", -0.0906, 0.0473)
# A group's share of the goodput, and Jain's index:
SETTLED_SHARE = Kind("competing flows that have settled", "angle", -0.0324, 0.0167)
EARLY_SHARE = Kind("competing flows, counted from their start", "angle", -0.1133, 0.0982)
FAIRNESS = Kind("competing flows", "angle", -0.1061, 0.1074)
# Retransmissions:
NO_LOSSES = Kind("a flow without losses", "count", 0.0, 0.0)
PACED_LOSSES = Kind("a paced flow", "count", -0.1653, 0.2556)
SLOW_LINK_LOSSES = Kind("an unpaced flow on a slow link", "count", -1.4608, 0.7909)
UNPACED_LOSSES = Kind("an unpaced flow", "count", -0.454, 0.7527)

# No published data applies to these.
EXACT = assumed("a value that the study sets", 0)
SCHEDULED_SHARE = Kind("flows that a queue keeps apart", "angle", -0.03, 0.03, is_measured=False)
ALGORITHM = assumed("a constant of the algorithm", 0.02)
WINDOW = assumed("a congestion window", 0.25)
JITTER = assumed("jitter", 1.0)
OWN_PROGRAM = assumed("a program of the study's own", 0.10)
