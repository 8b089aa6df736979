"""The kinds of cell that the lab's error is stated for, and that error. docs/lab-error.md has the method."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Literal

# Added to a count before its logarithm is taken, so that 0 and 1 are close.
COUNT_OFFSET = 5
# A share of 0 has no log-odds.
_LEAST_SHARE = 1e-4
Scale = Literal["log", "count", "angle", "odds"]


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

    def mirrored(self) -> Kind:
        """Return the range of the rest, 1 less a share that has this range."""
        return replace(self, low=-self.high, high=-self.low)

    def borrowed(self) -> Kind:
        """Return a default for a cell without published data: this range's wider side, both ways."""
        wider = max(-self.low, self.high)
        return replace(self, low=-wider, high=wider, is_measured=False)


def scaled(value: float, scale: Scale) -> float:
    """Return the value on a scale where the error's size depends little on the value."""
    if scale == "angle":
        return math.asin(math.sqrt(min(max(value, 0.0), 1.0)))
    if scale == "odds":
        share = min(max(value, _LEAST_SHARE), 1 - _LEAST_SHARE)
        return math.log(share / (1 - share))
    shifted = value + COUNT_OFFSET if scale == "count" else value
    return math.log(shifted) if shifted > 0 else -math.inf


def _unscaled(value: float, scale: Scale) -> float:
    if scale == "angle":
        return math.sin(min(max(value, 0.0), math.pi / 2)) ** 2
    if scale == "odds":
        return 1 / (1 + math.exp(-value))
    return max(0.0, math.exp(value) - COUNT_OFFSET) if scale == "count" else math.exp(value)


def assumed(name: str, share: float) -> Kind:
    """Return a default: a factor of 1 + `share` either way."""
    return Kind(name, "log", -math.log1p(share), math.log1p(share), is_measured=False)


# scripts/measure_lab_error.py prints the measured ranges. Goodput:
FULL_LINK = Kind("a full link", "log", -0.0102, 0.0062)
LOSS_LIMITED = Kind("a loss-limited flow", "log", -0.0611, 0.0293)
TINY_BUFFER = Kind("a buffer tiny for the BDP", "log", -0.4144, 0.368)
LONG_QUEUE = Kind("a queue of many seconds", "log", -0.0911, 0.0455)
# A group's share of the goodput, and Jain's index:
SETTLED_SHARE = Kind("competing flows that have settled", "angle", -0.0356, 0.0232)
EARLY_SHARE = Kind("competing flows, counted from their start", "angle", -0.1118, 0.0972)
STARVED_SHARE = Kind("loss-based flows that BBR starves", "odds", -1.0293, 0.2454)
FAIRNESS = Kind("competing flows", "angle", -0.1069, 0.1078)
# Retransmissions:
NO_LOSSES = Kind("a flow without losses", "count", 0.0, 0.0)
PACED_LOSSES = Kind("a paced flow", "count", -0.1559, 0.2525)
BROKEN_TRAIN_LOSSES = Kind("an unpaced flow with offload on a slow link", "count", -2.2105, 1.0574)
LONG_PATH_LOSSES = Kind("an unpaced flow on a long, shallow path", "count", -0.5451, 0.371)
UNPACED_LOSSES = Kind("an unpaced flow", "count", -0.4662, 0.7244)

# No published data applies to these.
EXACT = assumed("a value that the study sets", 0)
SCHEDULED_SHARE = Kind("flows that a queue keeps apart", "angle", -0.03, 0.03, is_measured=False)
ALGORITHM = assumed("a constant of the algorithm", 0.02)
WINDOW = assumed("a congestion window", 0.25)
JITTER = assumed("jitter", 1.0)
OWN_PROGRAM = assumed("a program of the study's own", 0.10)
