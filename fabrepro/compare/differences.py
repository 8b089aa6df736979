"""Test whether a cell differs between two records. docs/guides/compare.md explains the method."""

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
Obstacle = Literal["", "same runs", "flagged"]
# If chance gives so many differing cells less often than this, they are not taken for false positives.
_TAIL_PROBABILITY = ALPHA / 2


@dataclass(frozen=True)
class Samples:
    """One cell's repeats in two records. They are not paired, and their numbers may differ."""

    reference: Sequence[float]
    other: Sequence[float]
    # This says why the cell must not be tested, whatever its values are.
    obstacle: Obstacle = ""

    @property
    def on_logs(self) -> bool:
        """Return whether logarithms are compared, which needs every value to be positive."""
        return min(*self.reference, *self.other) > 0

    @property
    def repeats(self) -> int:
        """Return the number of repeats in the record that has fewer."""
        return min(len(self.reference), len(self.other))

    @property
    def varies(self) -> bool:
        """Return whether the repeats differ from each other in either record."""
        return len(set(self.reference)) > 1 or len(set(self.other)) > 1

    @property
    def is_testable(self) -> bool:
        """Return whether the cell has no obstacle, and enough repeats in both records."""
        return not self.obstacle and self.repeats >= MIN_REPEATS

    def typical(self, values: Sequence[float]) -> float:
        """Return the mean of one record's values, which is geometric if logarithms are compared."""
        if len(set(values)) == 1:
            return values[0]
        return statistics.geometric_mean(values) if self.on_logs else statistics.fmean(values)


@dataclass(frozen=True)
class Difference:
    """The result for one cell. The intervals are for the other record minus the reference."""

    samples: Samples
    finding: Finding
    # Both are in the metric's unit. The first is at 95%, and the second allows for the number of tests.
    interval: Interval
    adjusted: Interval

    @property
    def fraction(self) -> Interval:
        """Return the 95% interval as a fraction of the reference's typical value, if that is positive."""
        base, interval = self.samples.typical(self.samples.reference), self.interval
        if base <= 0:
            return Interval(0.0, interval.low, interval.high) if self.finding == "identical" else UNKNOWN
        return Interval(interval.estimate / base, interval.low / base, interval.high / base)


def differences(families: Sequence[Sequence[Samples]]) -> list[list[Difference]]:
    """Judge every cell, with one error rate for all the families together.

    A family is one metric in the cells that two records share.
    """
    testable = [[samples for samples in family if samples.is_testable] for family in families]
    alpha = ALPHA / max(1, sum(map(len, testable)))
    groups = sum(len({samples.repeats for samples in family}) for family in testable)
    return [_test_family(family, alpha, _TAIL_PROBABILITY / max(1, groups)) for family in families]


def difference_interval(samples: Samples, alpha: float = ALPHA) -> Interval:
    """Add the two t intervals in quadrature, and widen the result to cover every pair of repeats.

    Positive values are compared as logarithms.
    Welch's interval is narrower, but has far too many false positives if the noisier side has fewer repeats.
    """
    base = samples.typical(samples.reference)
    estimate = samples.typical(samples.other) - base
    if samples.repeats < 2:
        return Interval(estimate, -math.inf, math.inf)
    if not samples.varies:
        return Interval(estimate, estimate, estimate)
    old, new, on_logs = samples.reference, samples.other, samples.on_logs
    if on_logs:
        old, new = [math.log(value) for value in old], [math.log(value) for value in new]
    middle = statistics.fmean(new) - statistics.fmean(old)
    half = math.hypot(_half_width(old, alpha), _half_width(new, alpha))
    low, high = min(middle - half, min(new) - max(old)), max(middle + half, max(new) - min(old))
    if on_logs:
        low, high = (base * math.expm1(end) if end < 300 else math.inf for end in (low, high))
    return Interval(estimate, min(low, estimate), max(high, estimate))


def max_false_positives(family: Sequence[Samples]) -> int:
    """Return how many of these cells could plausibly seem to differ by chance alone."""
    return sum(_false_positives_by_repeats(family, _TAIL_PROBABILITY).values())


def _test_family(family: Sequence[Samples], alpha: float, tail: float) -> list[Difference]:
    """Judge each cell of a family. `alpha` and `tail` already allow for the number of tests."""
    tests = [(cell, difference_interval(cell, alpha) if cell.is_testable else UNKNOWN) for cell in family]
    # A few repeats can all miss the second mode of a distribution, and no interval can show that. So a cell
    # is called different only if more cells differ than such misses would explain.
    differing = Counter(samples.repeats for samples, adjusted in tests if _excludes_zero(adjusted))
    by_chance = _false_positives_by_repeats(family, tail)
    results = []
    for samples, adjusted in tests:
        finding: Finding
        interval = difference_interval(samples)
        if samples.obstacle:
            finding = samples.obstacle
        elif not samples.is_testable:
            finding = "too few repeats"
        elif _excludes_zero(adjusted) and differing[samples.repeats] > by_chance[samples.repeats]:
            finding = "different"
        elif _excludes_zero(interval):
            finding = "possibly different"
        else:
            finding = "no clear difference" if samples.varies else "identical"
        if finding == "same runs":
            interval = Interval(interval.estimate, -math.inf, math.inf)
        results.append(Difference(samples, finding, interval, adjusted))
    return results


def _excludes_zero(interval: Interval) -> bool:
    return interval.low > 0 or interval.high < 0


def _half_width(values: Sequence[float], alpha: float) -> float:
    from scipy.special import stdtrit

    count, mean = len(values), statistics.fmean(values)
    deviation = math.hypot(*(value - mean for value in values)) / math.sqrt(count - 1)
    return float(stdtrit(count - 1, 1 - alpha / 2)) * deviation / math.sqrt(count)


def _false_positives_by_repeats(family: Sequence[Samples], tail: float) -> dict[int, int]:
    """Return, for each number of repeats, how many cells could seem to differ by chance."""
    cells = Counter(samples.repeats for samples in family if samples.is_testable)
    if cells.total() == 1:
        # A single cell has the same error rate as a verdict on one cell.
        tail = 2 * ONE_SIDED_ERROR
    return {repeats: _max_by_chance(number, repeats, tail) for repeats, number in cells.items()}


@cache
def _max_by_chance(cells: int, repeats: int, tail: float) -> int:
    from scipy.special import bdtrc

    # This is the chance that all the repeats lie on one side of their true median. That is enough to make
    # them differ from a less noisy record with the same median, however many repeats that one has.
    chance = 2 * 0.5**repeats
    for number in range(cells):
        # A rounding error must not decide the result when the probability equals the tail.
        if round(float(bdtrc(number, cells, chance)), 12) <= tail:
            return number
    return cells
