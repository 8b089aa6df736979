"""Each speed short cut, on and off, in cells where TCP is steady enough to show a small change."""

import pytest
from short_cuts import WITHOUT, measure
from support import plan_of

STUDY = """
topology: {builder: line, rate: $rate, rtt: 20ms, buffer: 1MB}
workload: {kind: iperf3, duration: 15s, flows: [{cc: $cc}]}
sweep: {rate: [20Mbit, 100Mbit], cc: [cubic, bbr1]}
"""


@pytest.fixture(scope="module")
def usual():
    plan = plan_of(STUDY)
    return plan, measure(plan, [1])


@pytest.mark.parametrize("name", WITHOUT)
def test_goodput_does_not_depend_on_it(name, usual):
    plan, with_it = usual
    without = measure(plan, [1], WITHOUT[name])
    for cell in plan.cells:
        assert with_it[cell].goodput == pytest.approx(without[cell].goodput, rel=0.01)


def test_timed_reads_hide_no_retransmissions(usual):
    """A receiver that holds data back can close its window, and so hide a sender's overshoot."""
    plan, with_it = usual
    without = measure(plan, [1], WITHOUT["timed reads"])
    assert any(each.retransmits > 20 for each in without.values())
    for cell in plan.cells:
        # The counts are not identical: docs/lab.md gives the measured change.
        assert with_it[cell].retransmits == pytest.approx(without[cell].retransmits, rel=0.25)
