"""Cells that may have cleared the line by luck.

A cell that truly sits on the line has all of its 5 repeats on a given side once in 32 times, and under skewed
or two-humped noise those repeats also lie close together. Its own interval cannot show that. The claim's
other cells can: for each lucky cell, many more are left with an interval across the line.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from fabrepro.claims.intervals import ALPHA, Interval
from fabrepro.study.claim import Bound


def reaches(
    own: Sequence[Interval], wide: Sequence[Interval], repeats: Sequence[int], bound: Bound
) -> dict[int, float]:
    """From the index of each doubtful cell to the point across the line that its interval must reach."""

    def crosses(cell: Interval) -> bool:
        return bound.met_by(cell.low) != bound.met_by(cell.high)

    line = bound.threshold.value
    crossing = [cell for cell in own if _is_astride(cell, line)]
    if not crossing:
        return {}
    # The outer quartiles: how far a cell on the line strays, whatever the wildest ones did.
    quarter = (len(crossing) + 1) // 4
    least = sorted(cell.low for cell in crossing)[quarter]
    most = sorted(cell.high for cell in crossing)[-1 - quarter]

    found = {}
    for meets in (True, False):
        near = [
            index
            for index, cell in enumerate(own)
            if bound.met_by(cell.low) == bound.met_by(cell.high) == meets and least <= cell.estimate <= most
        ]
        if len(near) > 2 * len(crossing):
            # Here the noisy cells are the exception, and say little about one that clears the line well.
            near = [index for index in near if crosses(wide[index])]
        near.sort(key=lambda index: abs(own[index].estimate - line))
        for lucky, index in enumerate(near, 1):
            if _chance(lucky, lucky + len(crossing), repeats[index]) > ALPHA / 2:
                found[index] = least if meets == bound.is_lower else most
    return found


def _is_astride(cell: Interval, line: float) -> bool:
    """The line runs well inside the interval, and not just through the end that one stray repeat gave it."""
    if not math.isfinite(cell.high - cell.low):
        return False
    return (2 * cell.low + cell.estimate) / 3 < line < (2 * cell.high + cell.estimate) / 3


def _chance(lucky: int, cells: int, repeats: int) -> float:
    """That so many or more of the cells, all truly on the line, have every repeat on a given side of it."""
    from scipy.special import bdtrc

    return float(bdtrc(lucky - 1, cells, 0.5**repeats))
