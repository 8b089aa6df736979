"""Whether a cell differs between two records. docs/compare.md explains the method."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Literal

from fabrepro.claims.intervals import ALPHA, LEAST_REPEATS, UNKNOWN, Interval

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
    def sizes(self) -> tuple[int, int]:
        fewer, more = sorted((len(self.reference), len(self.other)))
        return fewer, more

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
    groups = sum(len({each.sizes for each in family}) for family in callable_)
    return [_family(family, alpha, _LUCK / max(1, groups)) for family in families]


def difference_interval(samples: Samples, alpha: float = ALPHA) -> Interval:
    """The two t intervals added in quadrature, on logs for positive values, widened to cover every pair.

    Welch's is narrower, but it calls far too many cells when the noisier record has the fewer repeats.
    """
    base = samples.typical(samples.reference)
    estimate = samples.typical(samples.other) - base
    if samples.sizes[0] < 2:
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
    """How many of these cells luck alone could well set apart."""
    sizes = [each.sizes for each in family if _may_be_called(each)]
    return sum(_most_by_luck(sizes.count(each), each, _LUCK) for each in set(sizes))


def _may_be_called(samples: Samples) -> bool:
    return not samples.obstacle and samples.sizes[0] >= LEAST_REPEATS


def _family(family: Sequence[Samples], alpha: float, tail: float) -> list[Difference]:
    wide = [difference_interval(each, alpha) if _may_be_called(each) else UNKNOWN for each in family]
    apart = [found.low > 0 or found.high < 0 for found in wide]
    sizes = [each.sizes if _may_be_called(each) else None for each in family]
    # No interval from a few repeats can see a second hump that they all missed. Only the number of cells can.
    beyond_luck = {
        size: sum(is_apart for is_apart, own in zip(apart, sizes, strict=True) if own == size)
        > _most_by_luck(sizes.count(size), size, tail)
        for size in set(sizes)
        if size
    }
    results = []
    for samples, found, is_apart in zip(family, wide, apart, strict=True):
        finding: Finding
        usual = difference_interval(samples)
        if samples.obstacle:
            finding = samples.obstacle
        elif not _may_be_called(samples):
            finding = "too few repeats"
        elif is_apart and beyond_luck[samples.sizes]:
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


@cache
def _most_by_luck(cells: int, sizes: tuple[int, int], tail: float) -> int:
    from scipy.special import bdtrc

    # That one record's repeats all lie beyond the other's. It holds for noise of any shape.
    chance = 2 / math.comb(sum(sizes), sizes[0])
    return next((most for most in range(cells) if bdtrc(most, cells, chance) <= tail), cells)
