"""A topology on a real path."""

from dataclasses import replace

import pytest
from support import fabrepro, plan_of

from fabrepro.testbed.job import Wiring
from fabrepro.testbed.real_hosts import fitted, why_impossible

STUDY = """\
topology: {builder: line, rate: 100Mbit, rtt: 50ms, buffer: 1bdp, loss: 1%}
workload: {kind: iperf3, duration: 5s, flows: [{cc: cubic}]}
"""
DEVICES = {"sender": {"data0": "a"}, "router": {"data0": "b", "data1": "c"}, "receiver": {"data0": "d"}}
WIRING = Wiring(DEVICES, base_rtts_s={"sender": 0.02}, capacity_bps=1e9, mtu_bytes=1500)
[TOPOLOGY] = plan_of(STUDY).topologies()


def test_the_asked_rtt_includes_the_paths_own():
    real = fitted(TOPOLOGY, WIRING)
    assert [(port.name, port.netem.delay_s) for port in real.ports("router")] == [("b", 0.03), ("c", 0)]
    assert (real.path.rtt_s, real.path.bottleneck.buffer_bytes) == (0.05, 625_000)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({}, ""),
        ({"base_rtts_s": {"sender": 0.0505}}, ""),
        (
            {"base_rtts_s": {"sender": 0.06}},
            "the study asks for an RTT of 50 ms, and the path's own is 60 ms",
        ),
        ({"capacity_bps": 94e6}, "the study asks for 100 Mbit/s, and the unshaped path carries 94 Mbit/s"),
    ],
)
def test_what_a_path_cannot_give_is_refused(change, cause):
    assert why_impossible(TOPOLOGY, replace(WIRING, **change)) == cause


@pytest.mark.parametrize(
    ("queue", "mtu", "is_refused"),
    [
        ("buffer: 1bdp", 9000, False),
        ("buffer: 5KB", 9000, True),
        ("buffer: 100p", 9000, True),
        ("buffer: 1bdp, queue: codel", 9000, True),
        ("buffer: 1bdp, queue: codel", 1450, False),
        ("buffer: 1bdp, queue: codel, mtu: 1500", 9000, False),
    ],
)
def test_a_queue_that_jumbo_frames_would_resize_is_refused(queue, mtu, is_refused):
    [topology] = plan_of(STUDY.replace("buffer: 1bdp", queue)).topologies()
    cause = why_impossible(topology, replace(WIRING, mtu_bytes=mtu))
    assert ("the hosts have 9000" in cause) if is_refused else cause == ""


def test_only_real_hosts_may_leave_out_the_rate_and_rtt(tmp_path):
    (tmp_path / "s.yaml").write_text(STUDY.replace(", rate: 100Mbit, rtt: 50ms, buffer: 1bdp, loss: 1%", ""))
    assert "s.yaml:1: the key 'rate' is missing" in fabrepro("plan", "s.yaml", cwd=tmp_path, status=2).stderr
    assert "ssh" in fabrepro("plan", "s.yaml", "--backend", "ssh", cwd=tmp_path).stdout
