"""The wait that follows from a queue's samples, against that of each packet in a simulated queue."""

import statistics
from random import Random

import pytest

from fabrepro.testbed.watching import QueueSample
from fabrepro.workloads.common.path import mean_wait_s

STEPS_PER_S = 1000


def simulate(arrives, sends, seconds):
    """Return a FIFO's samples, and when each packet left and how long it had waited."""
    queue, waits, samples = [], [], []
    for step in range(seconds * STEPS_PER_S):
        now_s = step / STEPS_PER_S
        queue += [now_s] * arrives(now_s)
        for _ in range(min(len(queue), sends(now_s))):
            waits.append((now_s, now_s - queue.pop(0)))
        if step % 100 == 50:
            samples.append(QueueSample(now_s, 1000 * len(queue), 0, 0, 1000 * len(waits)))
    return samples, waits


def mean_rate(sends):
    return lambda from_s, to_s: statistics.fmean(sends(from_s + (to_s - from_s) * n / 50) for n in range(50))


@pytest.mark.parametrize("seed", range(5))
def test_the_wait_holds_while_the_rate_and_the_load_change(seed):
    draw = Random(seed)
    loads, rates = ([draw.choice(choices) for _ in range(12)] for choices in ([0, 2, 4], [0, 1, 4]))

    def sends(now_s):
        return rates[int(now_s)]

    samples, waits = simulate(lambda now_s: loads[int(now_s)], sends, 12)
    for from_s, to_s in ((0, 11), (4, 11)):
        real_s = statistics.fmean(wait_s for left_s, wait_s in waits if from_s <= left_s < to_s)
        assert mean_wait_s(samples, from_s, to_s, mean_rate(sends)) == pytest.approx(
            real_s, rel=0.03, abs=0.01
        )


def test_an_outage_has_no_wait_and_the_time_after_it_has_all():
    def sends(now_s):
        return 0 if 2 <= now_s < 4 else 10

    samples, _ = simulate(lambda now_s: int(now_s < 3), sends, 6)
    waits_s = [mean_wait_s(samples, *span, mean_rate(sends)) for span in ((0, 1), (2, 4), (4, 6))]
    assert waits_s == [0, None, pytest.approx(1.55, rel=0.06)]
