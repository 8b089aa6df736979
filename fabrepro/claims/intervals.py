"""The interval of one list of repeats, and how intervals combine. docs/statistics.md explains the method."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

ALPHA = 0.05
LEAST_REPEATS = 3
# The chance that five repeats all fall on a given side of their median, whatever their distribution.
ONE_SIDED_ERROR = 1 / 32


@dataclass(frozen=True)
class Interval:
    estimate: float
    low: float
    high: float

    def scaled(self, factor: float) -> Interval:
        """Return the interval of this quantity multiplied by `factor`."""
        low, high = sorted((self.low * factor, self.high * factor))
        return Interval(self.estimate * factor, low, high)

    def log(self) -> Interval:
        """Return the interval of the logarithm. An end at or below 0 becomes minus infinity."""
        ends = self.estimate, self.low, self.high
        return Interval(*(math.log(end) if end > 0 else -math.inf for end in ends))

    def exp(self) -> Interval:
        """Undo `log`."""
        ends = self.estimate, self.low, self.high
        return Interval(*(math.exp(end) if end < 700 else math.inf for end in ends))


UNKNOWN = Interval(math.nan, -math.inf, math.inf)


@dataclass(frozen=True)
class Level:
    """How strict an interval is."""

    # The two-sided error of the t interval. None leaves the t interval out.
    alpha: float | None = ALPHA
    # The one-sided error of the order statistics. With too few repeats for it, the extremes are taken.
    one_sided_error: float = ONE_SIDED_ERROR


USUAL = Level()
# From the lowest repeat to the highest. This describes the runs, and is no confidence interval.
RANGE = Level(None, 0.0)


def interval(values: Sequence[float], signed: bool = False, level: Level = USUAL) -> Interval:
    """Return the median, with the t interval widened to the order statistics that bound the median.

    The t interval is taken on logarithms if every value is positive and the measure is not `signed`.
    """
    if not values:
        return UNKNOWN
    ordered = sorted(values)
    median = statistics.median(ordered)
    inwards = _ranks_inwards(len(ordered), level.one_sided_error)
    low, high = ordered[inwards], ordered[-1 - inwards]
    if level.alpha is None:
        return Interval(median, low, high)
    if len(ordered) == 1:
        return Interval(median, -math.inf, math.inf)
    if ordered[0] == ordered[-1]:
        return Interval(median, low, high)
    if ordered[0] > 0 and not signed:
        student = _t_interval(list(map(math.log, ordered)), level.alpha).exp()
    else:
        student = _t_interval(ordered, level.alpha)
    return Interval(median, min(low, student.low), max(high, student.high))


def difference(first: Interval, second: Interval) -> Interval:
    """Return the interval of `first − second` for independent quantities.

    This is the method of variance estimates recovery (MOVER): the distances from each estimate to its
    ends are added in quadrature, side by side.
    """
    estimate = first.estimate - second.estimate
    below = math.hypot(first.estimate - first.low, second.high - second.estimate)
    above = math.hypot(first.high - first.estimate, second.estimate - second.low)
    return Interval(estimate, estimate - below, estimate + above)


def widened(found: Interval, error: Interval) -> Interval:
    """Add an independent error to an interval, in quadrature on each side."""
    below = math.hypot(found.estimate - found.low, error.estimate - error.low)
    above = math.hypot(found.high - found.estimate, error.high - error.estimate)
    return Interval(found.estimate, found.estimate - below, found.estimate + above)


def repeats_for(one_sided_error: float) -> int:
    """Return the least number of repeats whose extremes bound their median with this error."""
    return math.ceil(-math.log2(one_sided_error) - 1e-9)


def _t_interval(ordered: Sequence[float], alpha: float) -> Interval:
    """Return Tukey and McLaughlin's trimmed t interval, which is Student's for under ten values.

    A tenth is trimmed at each end. Otherwise one stalled run would hold a cell open however many followed.
    """
    count, trimmed = len(ordered), len(ordered) // 10
    kept = ordered[trimmed : count - trimmed]
    winsorized = [*[kept[0]] * trimmed, *kept, *[kept[-1]] * trimmed]
    centre = math.fsum(winsorized) / count
    error = math.dist(winsorized, [centre] * count) / math.sqrt(len(kept) * (len(kept) - 1))
    mean, half = math.fsum(kept) / len(kept), _t_quantile(len(kept) - 1, alpha) * error
    return Interval(mean, mean - half, mean + half)


@cache
def _ranks_inwards(count: int, one_sided_error: float) -> int:
    """Return how many repeats may lie beyond each end, as the sign test gives it."""
    from scipy.special import bdtr

    inwards = 0
    while one_sided_error and bdtr(inwards + 1, count, 0.5) <= one_sided_error:
        inwards += 1
    return inwards


@cache
def _t_quantile(freedom: int, alpha: float) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(freedom, 1 - alpha / 2))
