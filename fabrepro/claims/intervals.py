"""Compute confidence intervals from repeats, and combine them.

docs/concepts/statistics.md explains the method.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from random import Random
from statistics import NormalDist

ALPHA = 0.05
MIN_REPEATS = 3
# This is the chance that five repeats all fall on a given side of their median, whatever their distribution.
ONE_SIDED_ERROR = 1 / 32
_DRAWS = 21
# These are evenly spaced normal quantiles, from 2.5% to 97.5%, as shares of the way to an interval's end.
_STEPS = [
    NormalDist().inv_cdf(0.025 + 0.95 * step / (_DRAWS - 1)) / NormalDist().inv_cdf(0.975)
    for step in range(_DRAWS)
]
_Rows = Sequence[Mapping[str, float]]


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
        """Return the interval of the exponential, which undoes `log`."""
        ends = self.estimate, self.low, self.high
        return Interval(*(math.exp(end) if end < 700 else math.inf for end in ends))


UNKNOWN = Interval(math.nan, -math.inf, math.inf)


@dataclass(frozen=True)
class Level:
    """How strict an interval is."""

    # This is the two-sided error of the t interval. None leaves the t interval out.
    alpha: float | None = ALPHA
    # This is the one-sided error of the order statistics. With too few repeats, the extremes are taken.
    one_sided_error: float = ONE_SIDED_ERROR


USUAL = Level()
# This goes from the lowest repeat to the highest. It describes the runs, and is not a confidence interval.
RANGE = Level(None, 0.0)


@dataclass(frozen=True)
class Sample:
    """A measure's runs in one cell. A ratio also has `divisors`, and a difference has `subtracted`."""

    values: Sequence[float]
    divisors: Sequence[float] | None = None
    subtracted: Sequence[float] | None = None
    # The two sides were run in the same passes, and are listed in the same order.
    is_paired: bool = True
    # Differences and correlations have no logarithmic scale, even when they happen to be positive.
    signed: bool = False
    obstacle: str = ""  # why the cell may not decide a claim, whatever its values
    limit: float = math.inf  # the largest size that the measure can have, such as 1 for a correlation
    # For lab runs, this has for each side the interval in which a testbed's result is expected.
    lab_errors: Sequence[Interval] = ()
    # This is a trend or a function of the cells' medians. Noise in single runs can bias `values`.
    of_medians: float = math.nan
    # The study declares that every run gives the same result, so one run is enough.
    is_deterministic: bool = False
    # The runs are of something less than the set-up that the claim is about, so they cannot refute it.
    is_stand_in: bool = False
    # The values measure something else, such as a lack of cores. They show no lean, and repeats cannot help.
    is_confounded: bool = False

    @cached_property
    def sides(self) -> list[Sequence[float]]:
        """Return the lists of values: two for a ratio or a difference, and otherwise one."""
        return [side for side in (self.values, self.divisors, self.subtracted) if side is not None]

    @cached_property
    def repeats(self) -> int:
        """Return the number of runs on the side that has fewer."""
        return min(map(len, self.sides))

    @cached_property
    def is_finite(self) -> bool:
        """Return whether no value is infinite or NaN."""
        return all(all(map(math.isfinite, side)) for side in self.sides)

    @property
    def is_constant(self) -> bool:
        """Return whether every repeat gives the same value of the measure, but for rounding."""
        series = self.sides
        if self.is_paired and self.divisors and all(self.divisors):
            series = [[of / to for of, to in zip(self.values, self.divisors, strict=True)]]
        elif self.is_paired and self.subtracted:
            series = [[of - to for of, to in zip(self.values, self.subtracted, strict=True)]]
        return all(_snapped(value, side[0]) == side[0] for side in series for value in side)

    @property
    def is_typically_undefined(self) -> bool:
        """Return whether this is a ratio whose typical run is 0 ÷ 0."""
        if not (self.values and self.divisors):
            return False
        return statistics.median(self.values) == 0 == statistics.median(self.divisors)

    def without_lab_error(self) -> Sample:
        """Return a copy whose interval comes from the repeats alone."""
        return replace(self, lab_errors=())


def sample_interval(sample: Sample, threshold: float, level: Level = USUAL) -> Interval:
    """Return the interval to compare with `threshold`, clipped to the values that the measure can have."""
    if not sample.is_finite or not sample.repeats:
        return UNKNOWN
    result = _unclipped(sample, threshold, level)
    if not math.isfinite(result.estimate) or (result.low, result.high) == (-math.inf, math.inf):
        return result
    floor = -sample.limit if sample.signed or min(sample.values) < 0 else 0.0
    ends = result.estimate, max(result.low, floor), min(result.high, sample.limit)
    return Interval(*(_snapped(end, threshold) for end in ends))


def metric_interval(values: Sequence[float]) -> Interval:
    """Return the interval that a metric's repeats give by themselves."""
    return sample_interval(Sample(values), 0.0)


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


def propagate(function: Callable[[_Rows], float], rows: Sequence[Mapping[str, Interval]]) -> Interval | None:
    """Carry the errors of several metrics through any function of them, by Latin hypercube sampling.

    Return the function's value at the estimates and its extremes over the draws, or None if it never gives a
    number. The cells may have independent errors or the same error, so both cases are sampled.
    """
    results = []
    for alike in (False, True) if len(rows) > 1 else (False,):
        steps = [
            {column: Random(f"{0 if alike else number} {column}").sample(_STEPS, _DRAWS) for column in row}
            for number, row in enumerate(rows)
        ]
        for draw in range(_DRAWS):
            moved = [
                {column: _moved(error, row_steps[column][draw]) for column, error in row.items()}
                for row, row_steps in zip(rows, steps, strict=True)
            ]
            results.append(function(moved))
    centre = function([{column: error.estimate for column, error in row.items()} for row in rows])
    finite = sorted(value for value in (*results, centre) if math.isfinite(value))
    if not finite:
        return None
    return Interval(centre if math.isfinite(centre) else finite[len(finite) // 2], finite[0], finite[-1])


def repeats_for(one_sided_error: float) -> int:
    """Return the least number of repeats whose extremes bound their median with this error."""
    return math.ceil(-math.log2(one_sided_error) - 1e-9)


def _difference(first: Interval, second: Interval) -> Interval:
    """Return the interval of `first − second` for independent quantities.

    This is the method of variance estimates recovery (MOVER): the distances from each estimate to its
    ends are added in quadrature, side by side.
    """
    estimate = first.estimate - second.estimate
    below = math.hypot(first.estimate - first.low, second.high - second.estimate)
    above = math.hypot(first.high - first.estimate, second.estimate - second.low)
    return Interval(estimate, estimate - below, estimate + above)


def _widened(base: Interval, error: Interval) -> Interval:
    """Add an independent error to an interval, in quadrature on each side."""
    below = math.hypot(base.estimate - base.low, error.estimate - error.low)
    above = math.hypot(base.high - base.estimate, error.high - error.estimate)
    return Interval(base.estimate, base.estimate - below, base.estimate + above)


def _t_interval(ordered: Sequence[float], alpha: float) -> Interval:
    """Return Tukey and McLaughlin's trimmed t interval, which is Student's for under ten values.

    A tenth is trimmed at each end. Otherwise one stalled run would keep a cell undecided for ever.
    """
    count = len(ordered)
    trimmed = count // 10
    kept = ordered[trimmed : count - trimmed]
    winsorized = [*[kept[0]] * trimmed, *kept, *[kept[-1]] * trimmed]
    centre = math.fsum(winsorized) / count
    error = math.dist(winsorized, [centre] * count) / math.sqrt(len(kept) * (len(kept) - 1))
    mean = math.fsum(kept) / len(kept)
    half = _t_quantile(len(kept) - 1, alpha) * error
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


def _moved(error: Interval, step: float) -> float:
    end = error.high if step > 0 else error.low
    return error.estimate + abs(step) * (end - error.estimate)


def _snapped(value: float, threshold: float) -> float:
    """Return `threshold` if `value` differs from it only by rounding, and otherwise `value`.

    0.3 ÷ 0.1 is just under 3 in floating point, which must not refute "≥ 3".
    """
    if not math.isclose(value, threshold, rel_tol=1e-12):
        return value
    # Two large counts can be that close and still differ.
    return value if float(value).is_integer() and float(threshold).is_integer() else threshold


def _unclipped(sample: Sample, threshold: float, level: Level) -> Interval:
    if sample.subtracted is not None:
        return _margin(sample, sample.subtracted, 1.0, level)
    if sample.divisors is None:
        result = interval(sample.values, sample.signed, level)
        if math.isfinite(sample.of_medians):
            low, high = min(result.low, sample.of_medians), max(result.high, sample.of_medians)
            result = Interval(result.estimate, low, high)
        return _widened(result, sample.lab_errors[0]) if sample.lab_errors else result
    if min(*sample.values, *sample.divisors) > 0 and (sample.is_paired or not sample.signed):
        return _ratio(sample, sample.divisors, level)

    # With a zero in it, the ratio is judged as `of − threshold × to`, and shown on the ratio's scale.
    if sample.is_typically_undefined:
        return UNKNOWN
    margin = _margin(sample, sample.divisors, threshold, level)
    if 0 in sample.values and 0 in sample.divisors:
        # A repeat of 0 ÷ 0 has a margin of 0 at any threshold, so an end that it sets is no bound.
        margin = Interval(margin.estimate, margin.low or -math.inf, margin.high or math.inf)
    divisor = statistics.median(sample.divisors) or statistics.fmean(sample.divisors)
    if divisor > 0:
        return Interval(*(threshold + end / divisor for end in (margin.estimate, margin.low, margin.high)))
    return Interval(math.inf, math.inf if margin.low > 0 else 0.0, math.inf)


def _ratio(sample: Sample, divisors: Sequence[float], level: Level) -> Interval:
    """Return the interval of a ratio of positive numbers."""
    if sample.is_paired:
        ratios = [of / to for of, to in zip(sample.values, divisors, strict=True)]
        result = interval(ratios, sample.signed, level)
    else:
        of, to = (interval(side, level=level) for side in sample.sides)
        result = _difference(of.log(), to.log()).exp()
    if sample.lab_errors:
        of_error, to_error = sample.lab_errors
        result = _widened(result.log(), _difference(of_error.log(), to_error.log())).exp()
    if sample.repeats == 1 and level.alpha is not None:
        return Interval(result.estimate, -math.inf, math.inf)
    return result


def _margin(sample: Sample, others: Sequence[float], weight: float, level: Level) -> Interval:
    """Return the interval of `values − weight × others`."""
    weighted = [weight * value for value in others]
    if sample.is_paired:
        result = interval([of - to for of, to in zip(sample.values, weighted, strict=True)], True, level)
    else:
        result = _difference(interval(sample.values, True, level), interval(weighted, True, level))
    if sample.lab_errors:
        of_error, to_error = sample.lab_errors
        result = _widened(result, _difference(of_error, to_error.scaled(weight)))
    return result
