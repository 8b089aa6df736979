"""Carry the errors of several metrics through any function of them, by Monte Carlo."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from random import Random
from statistics import NormalDist

from fabrepro.claims.intervals import Interval

_DRAWS = 21
# Evenly spaced quantiles of a normal error, from 2.5% to 97.5%, as shares of the way to an interval's end.
_STEPS = [
    NormalDist().inv_cdf(0.025 + 0.95 * step / (_DRAWS - 1)) / NormalDist().inv_cdf(0.975)
    for step in range(_DRAWS)
]

Rows = Sequence[Mapping[str, float]]


def propagate(function: Callable[[Rows], float], rows: Sequence[Mapping[str, Interval]]) -> Interval | None:
    """Return the function's value at the estimates, and its extremes over a Latin hypercube sample.

    Cells may err each in its own way or all alike, so both are sampled. Draws at which the function gives
    no number are left out. The result is None if it gives none at all.
    """
    results = []
    for alike in (False, True) if len(rows) > 1 else (False,):
        steps = [
            {column: Random(f"{0 if alike else number} {column}").sample(_STEPS, _DRAWS) for column in row}
            for number, row in enumerate(rows)
        ]
        for draw in range(_DRAWS):
            moved = [
                {column: _moved(error, own[column][draw]) for column, error in row.items()}
                for row, own in zip(rows, steps, strict=True)
            ]
            results.append(function(moved))
    centre = function([{column: error.estimate for column, error in row.items()} for row in rows])
    if not (finite := sorted(value for value in (*results, centre) if math.isfinite(value))):
        return None
    return Interval(centre if math.isfinite(centre) else finite[len(finite) // 2], finite[0], finite[-1])


def _moved(error: Interval, step: float) -> float:
    end = error.high if step > 0 else error.low
    return error.estimate + abs(step) * (end - error.estimate)
