"""Whether a cell differs between two records. docs/compare.md explains the method."""

from __future__ import annotations

import math
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Literal

from fabrepro.claims.intervals import ALPHA, MIN_REPEATS, ONE_SIDED_ERROR, UNKNOWN, Interval

Finding = Literal[
    "different",
    "possibly different",
    "no clear difference",
    "identical",
    "same runs",
    "flagged",
    "too few repeats",
]
# The binomial tail beyond which a number of cells is not put down to luck.
_LUCK = ALPHA / 2


@dataclass(frozen=True)
class Samples:
    """One cell's repeats in two records. They are not paired, and their numbers may differ."""

    reference: Sequence[float]
    other: Sequence[float]
    # Why the cell may not be called, whatever its values.
    obstacle: Literal["", "same runs", "flagged"] = ""

    @property
    def on_logs(self) -> bool:
        return min(*self.reference, *self.other) > 0

    @property
    def repeats(self) -> int:
        """Return the number of repeats in the record that has fewer."""
        return min(len(self.reference), len(self.other))

    @property
    def varies(self) -> bool:
        return len(set(self.reference)) > 1 or len(set(self.other)) > 1

    def typical(self, values: Sequence[float]) -> float:
        if len(set(values)) == 1:
            return values[0]
        return statistics.geometric_mean(values) if self.on_logs else statistics.fmean(values)


@dataclass(frozen=True)
class Difference:
    samples: Samples
    finding: Finding
    # Other minus reference, in the metric's unit: at 95%, and allowing for the number of comparisons.
    interval: Interval
    wide: Interval

    @property
    def fraction(self) -> Interval:
        """The 95% interval as a share of the reference's typical run, which 0 does not have."""
        base, found = self.samples.typical(self.samples.reference), self.interval
        if base <= 0:
            return Interval(0.0, found.low, found.high) if self.finding == "identical" else UNKNOWN
        return Interval(found.estimate / base, found.low / base, found.high / base)


def differences(families: Sequence[Sequence[Samples]]) -> list[list[Difference]]:
    """A family is one metric in the cells that two records share. The error rate is over all families."""
    callable_ = [[each for each in family if _may_be_called(each)] for family in families]
    alpha = ALPHA / max(1, sum(map(len, callable_)))
    groups = sum(len({each.repeats for each in family}) for family in callable_)
    return [_family(family, alpha, _LUCK / max(1, groups)) for family in families]


def difference_interval(samples: Samples, alpha: float = ALPHA) -> Interval:
    """The two t intervals added in quadrature, on logs for positive values, widened to cover every pair.

    Welch's is narrower, but it calls far too many cells when the noisier record has the fewer repeats.
    """
    base = samples.typical(samples.reference)
    estimate = samples.typical(samples.other) - base
    if samples.repeats < 2:
        return Interval(estimate, -math.inf, math.inf)
    if not samples.varies:
        return Interval(estimate, estimate, estimate)
    old, new = samples.reference, samples.other
    if on_logs := samples.on_logs:
        old, new = [math.log(value) for value in old], [math.log(value) for value in new]
    middle = statistics.fmean(new) - statistics.fmean(old)
    half = math.hypot(_half_width(old, alpha), _half_width(new, alpha))
    low, high = min(middle - half, min(new) - max(old)), max(middle + half, max(new) - min(old))
    if on_logs:
        low, high = (base * math.expm1(end) if end < 300 else math.inf for end in (low, high))
    return Interval(estimate, min(low, estimate), max(high, estimate))


def by_luck(family: Sequence[Samples]) -> int:
    """Return how many of these cells luck alone could well set apart."""
    return sum(_allowances(family, _LUCK).values())


def _may_be_called(samples: Samples) -> bool:
    return not samples.obstacle and samples.repeats >= MIN_REPEATS


def _family(family: Sequence[Samples], alpha: float, tail: float) -> list[Difference]:
    wide = [difference_interval(each, alpha) if _may_be_called(each) else UNKNOWN for each in family]
    apart = [found.low > 0 or found.high < 0 for found in wide]
    # No interval from a few repeats can see a second hump that they all missed. Only the number of cells can.
    counted = Counter(each.repeats for each, is_apart in zip(family, apart, strict=True) if is_apart)
    allowances = _allowances(family, tail)
    results = []
    for samples, found, is_apart in zip(family, wide, apart, strict=True):
        finding: Finding
        usual = difference_interval(samples)
        if samples.obstacle:
            finding = samples.obstacle
        elif not _may_be_called(samples):
            finding = "too few repeats"
        elif is_apart and counted[samples.repeats] > allowances[samples.repeats]:
            finding = "different"
        elif usual.low > 0 or usual.high < 0:
            finding = "possibly different"
        else:
            finding = "no clear difference" if samples.varies else "identical"
        if finding == "same runs":
            usual = Interval(usual.estimate, -math.inf, math.inf)
        results.append(Difference(samples, finding, usual, found))
    return results


def _half_width(values: Sequence[float], alpha: float) -> float:
    from scipy.special import stdtrit

    count, mean = len(values), statistics.fmean(values)
    deviation = math.hypot(*(value - mean for value in values)) / math.sqrt(count - 1)
    return float(stdtrit(count - 1, 1 - alpha / 2)) * deviation / math.sqrt(count)


def _allowances(family: Sequence[Samples], tail: float) -> dict[int, int]:
    """Return, by the number of repeats, how many cells luck could set apart."""
    cells = Counter(each.repeats for each in family if _may_be_called(each))
    if cells.total() == 1:
        # A single cell is held to the level of a verdict on one cell.
        tail = 2 * ONE_SIDED_ERROR
    return {repeats: _most_by_luck(number, repeats, tail) for repeats, number in cells.items()}


@cache
def _most_by_luck(cells: int, repeats: int, tail: float) -> int:
    from scipy.special import bdtrc

    # The chance that so many repeats all lie on one side of their median. It is enough to set them apart
    # from a quieter record with the same median, however many repeats that one has.
    chance = 2 * 0.5**repeats
    for most in range(cells):
        # Rounding must not decide where the chance equals the level.
        if round(float(bdtrc(most, cells, chance)), 12) <= tail:
            return most
    return cells
