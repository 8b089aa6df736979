"""The runs of one cell of a claim, and the interval of its measure."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from fabrepro.claims.intervals import UNKNOWN, USUAL, Interval, Level, difference, interval, widened


@dataclass(frozen=True)
class Sample:
    """A measure's runs. A ratio divides `values` by `divisors`, and a difference takes `subtracted` away."""

    values: Sequence[float]
    divisors: Sequence[float] | None = None
    subtracted: Sequence[float] | None = None
    # The two sides were run in the same passes, and are listed in the same order.
    is_paired: bool = True
    # Differences and correlations have no logarithmic scale, even when they happen to be positive.
    signed: bool = False
    # Why the cell may not decide a claim, whatever its values.
    obstacle: str = ""
    # The largest size that the measure can have: 1 for a correlation.
    limit: float = math.inf
    # For lab runs, where a testbed's result is expected: one interval for each side.
    lab_errors: Sequence[Interval] = ()
    # A trend or a function of the cells' medians. Noise in single runs can bias the values away from it.
    of_medians: float = math.nan
    # The study declares that every run gives the same result, so one run is enough.
    is_deterministic: bool = False
    # The runs are of something less than the set-up that the claim is about, so they cannot refute it.
    is_stand_in: bool = False
    # The values measure something else, such as a lack of cores. They show no lean, and repeats cannot help.
    is_spoilt: bool = False

    @cached_property
    def sides(self) -> list[Sequence[float]]:
        return [side for side in (self.values, self.divisors, self.subtracted) if side is not None]

    @cached_property
    def repeats(self) -> int:
        """Return the number of runs on the side that has fewer."""
        return min(map(len, self.sides))

    @cached_property
    def is_finite(self) -> bool:
        return all(all(map(math.isfinite, side)) for side in self.sides)

    @property
    def is_constant(self) -> bool:
        """Return whether every repeat gives the same value of the measure, but for rounding."""
        series = self.sides
        if self.is_paired and self.divisors and all(self.divisors):
            series = [[of / to for of, to in zip(self.values, self.divisors, strict=True)]]
        elif self.is_paired and self.subtracted:
            series = [[of - to for of, to in zip(self.values, self.subtracted, strict=True)]]
        return all(snapped(value, each[0]) == each[0] for each in series for value in each)

    @property
    def is_typically_undefined(self) -> bool:
        """Return whether this is a ratio whose typical run is 0 ÷ 0."""
        if not (self.values and self.divisors):
            return False
        return statistics.median(self.values) == 0 == statistics.median(self.divisors)

    def without_lab_error(self) -> Sample:
        return replace(self, lab_errors=())


def metric_interval(values: Sequence[float]) -> Interval:
    """Return the interval that a metric's repeats give by themselves."""
    return sample_interval(Sample(values), 0.0)


def sample_interval(sample: Sample, threshold: float, level: Level = USUAL) -> Interval:
    """Return the interval that is held against `threshold`, within what the measure can be."""
    if not sample.is_finite or not sample.repeats:
        return UNKNOWN
    found = _unclipped(sample, threshold, level)
    if not math.isfinite(found.estimate) or (found.low, found.high) == (-math.inf, math.inf):
        return found
    floor = -sample.limit if sample.signed or min(sample.values) < 0 else 0.0
    ends = found.estimate, max(found.low, floor), min(found.high, sample.limit)
    return Interval(*(snapped(end, threshold) for end in ends))


def snapped(value: float, threshold: float) -> float:
    """Return `threshold` if `value` differs from it only by rounding, and otherwise `value`.

    0.3 ÷ 0.1 is a hair under 3 in floating point, which must not refute "≥ 3".
    """
    if not math.isclose(value, threshold, rel_tol=1e-12):
        return value
    # Two large counts can be that close and still differ.
    return value if float(value).is_integer() and float(threshold).is_integer() else threshold


def _unclipped(sample: Sample, threshold: float, level: Level) -> Interval:
    if sample.subtracted is not None:
        return _margin(sample, sample.subtracted, 1.0, level)
    if sample.divisors is None:
        found = interval(sample.values, sample.signed, level)
        if math.isfinite(sample.of_medians):
            low, high = min(found.low, sample.of_medians), max(found.high, sample.of_medians)
            found = Interval(found.estimate, low, high)
        return widened(found, sample.lab_errors[0]) if sample.lab_errors else found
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
        found = interval(ratios, sample.signed, level)
    else:
        of, to = (interval(side, level=level) for side in sample.sides)
        found = difference(of.log(), to.log()).exp()
    if sample.lab_errors:
        of_error, to_error = sample.lab_errors
        found = widened(found.log(), difference(of_error.log(), to_error.log())).exp()
    if sample.repeats == 1 and level.alpha is not None:
        return Interval(found.estimate, -math.inf, math.inf)
    return found


def _margin(sample: Sample, others: Sequence[float], weight: float, level: Level) -> Interval:
    """Return the interval of `values − weight × others`."""
    weighted = [weight * value for value in others]
    if sample.is_paired:
        found = interval([of - to for of, to in zip(sample.values, weighted, strict=True)], True, level)
    else:
        found = difference(interval(sample.values, True, level), interval(weighted, True, level))
    if sample.lab_errors:
        of_error, to_error = sample.lab_errors
        found = widened(found, difference(of_error, to_error.scaled(weight)))
    return found
