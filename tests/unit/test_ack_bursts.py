"""The gaps between the lab's bursts of ACKs."""

import statistics

import pytest
from support import plan_of

from fabrepro.testbed.netem import gaps_s, tables, with_ack_bursts

STUDY = """\
topology: {builder: line, rate: 100Mbit, rtt: RTT, buffer: 1MB}
workload: {kind: iperf3, duration: 5s, flows: [{cc: cubic}]}
"""


def drawn(rtt_s, seed):
    [topology] = plan_of(STUDY.replace("RTT", f"{rtt_s * 1e6:.0f}us")).topologies()
    topology = with_ack_bursts(topology, seed)
    [netem] = (port.netem for port in topology.ports("router") if port.netem and port.netem.slot_s)
    return topology, netem


@pytest.mark.parametrize("rtt_s", [0.0001, 0.005, 0.04, 0.6])
def test_no_gap_is_over_a_fifth_of_the_rtt_and_the_table_fits_netem(rtt_s):
    topology, netem = drawn(rtt_s, seed=1)
    gaps = gaps_s(netem)
    assert max(gaps) <= rtt_s / 5 and statistics.fmean(gaps) < rtt_s / 19
    [table] = tables(topology).values()
    entries = [int(word) for word in table.split()]
    assert len(entries) == len(gaps) and min(entries) >= 0 and max(entries) < 2**15


@pytest.mark.parametrize("seed", range(5))
def test_a_stall_of_over_a_millisecond_comes_about_three_times_in_two_seconds(seed):
    gaps = gaps_s(drawn(0.1, seed)[1])
    assert sum(gap > 0.001 for gap in gaps) / sum(gaps) == pytest.approx(1.5, abs=0.25)


def test_each_seed_has_its_own_usual_gap():
    gaps = {drawn(0.1, seed)[1].slot_s for seed in range(10)}
    assert len(gaps) > 5 and min(gaps) >= 280e-6 and max(gaps) <= 630e-6
