"""How long packets waited in a queue, from its cumulative arrivals and departures."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise

from fabrepro.testbed.watching import QueueSample

# The link's mean rate between two times.
MeanRate = Callable[[float, float], float]


def mean_wait_s(
    samples: Sequence[QueueSample], from_s: float, to_s: float, mean_rate: MeanRate
) -> float | None:
    """Return the mean wait of the bytes that left the queue in that time, or None if it held them all.

    A byte's wait is the horizontal distance between the two curves, which are straight between samples.
    So this holds while the rate changes, and through an outage. The rate only places the span's ends.
    """
    times = [0.0, *(each.time_s for each in samples)]
    left = [each.left_bytes or 0 for each in samples]
    departed = [left[0], *left]
    # The size of dropped packets is an estimate, which must not turn the curve back.
    entered = (size + each.backlog_bytes for size, each in zip(left, samples, strict=True))
    arrived = list(accumulate([left[0], *entered], max))
    first, last = (_departed_by(time_s, times, departed, mean_rate) for time_s in (from_s, to_s))
    # A few packets slip through as an outage begins, and they would say nothing of those that it holds.
    if first == last or not mean_rate(from_s, to_s):
        is_held = any(each.backlog_bytes for each in samples if from_s < each.time_s <= to_s)
        return None if is_held else 0.0
    total = _sum_of_times(times, departed, first, last) - _sum_of_times(times, arrived, first, last)
    return max(0.0, total / (last - first))


def _departed_by(
    time_s: float, times: Sequence[float], departed: Sequence[int], mean_rate: MeanRate
) -> float:
    """Share the bytes between two samples out by what the link could send before that time and after it."""
    late = bisect_left(times, time_s)
    if late in (0, len(times)):
        return departed[min(late, len(times) - 1)]
    early_s, late_s = times[late - 1], times[late]
    before = mean_rate(early_s, time_s) * (time_s - early_s)
    after = mean_rate(time_s, late_s) * (late_s - time_s)
    share = before / (before + after) if before else 0.0
    return departed[late - 1] + share * (departed[late] - departed[late - 1])


def _sum_of_times(times: Sequence[float], curve: Sequence[int], first: float, last: float) -> float:
    """Add up, for each byte from `first` to `last`, the time at which the curve passed it."""
    total, start = 0.0, max(0, bisect_left(curve, first) - 1)
    for (early_s, low), (late_s, high) in pairwise(zip(times[start:], curve[start:], strict=True)):
        if low >= last:
            break
        bottom, top = max(low, first), min(high, last)
        if top > bottom:
            middle_s = early_s + (late_s - early_s) * ((bottom + top) / 2 - low) / (high - low)
            total += middle_s * (top - bottom)
    return total
