"""The range around a lab's value in which a testbed's mean is expected."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import plan_of

from fabrepro.claims.lab_error import lab_error

PAYLOAD = 1448 / 1514


def cell_of(path, flows="{cc: cubic}", more=""):
    workload = f"{{kind: iperf3, duration: 60s, flows: [{flows}]{more}}}"
    return plan_of(f"topology: {{builder: line, {path}}}\nworkload: {workload}").cells[0]


def error_of(cell, name, **typical):
    return lab_error(cell, next(metric for metric in cell.metrics if metric.name == name), typical)


@pytest.mark.parametrize(
    ("path", "cc", "goodput", "queue_s", "kind", "is_measured"),
    [
        ("rate: 40Mbit, rtt: 20ms, buffer: 2bdp", "cubic", 38.1e6, 0.03, "a full link", True),
        ("rate: 40Mbit, rtt: 180ms, buffer: 90KB", "cubic", 30e6, 0.002, "a loss-limited flow", True),
        ("rate: 600Mbit, rtt: 60ms, buffer: 90KB", "cubic", 200e6, 0.0, "a buffer tiny for the BDP", True),
        ("rate: 600Mbit, rtt: 60ms, buffer: 90KB", "bbr1", 545e6, 0.0, "a full link", True),
        ("rate: 8Mbit, rtt: 20ms, buffer: 6MB", "cubic", 7.6e6, 4.0, "a queue of many seconds", True),
        ("rate: 40Mbit, rtt: 20ms, buffer: 2bdp", "vegas", 38.1e6, 0.001, "a full link", False),
        ("rate: 40Mbit, rtt: 20ms, buffer: 2bdp, loss: 1%", "cubic", 6e6, 0.0, "a flow below", False),
    ],
)
def test_the_kind_of_cell_follows_from_its_physics(path, cc, goodput, queue_s, kind, is_measured):
    error = error_of(cell_of(path, f"{{cc: {cc}}}"), "goodput", goodput_bps=goodput, queue_delay_s=queue_s)
    assert error.kind.startswith(kind) and error.is_measured == is_measured
    assert error.low < goodput < error.high


def test_a_full_link_has_a_small_error_and_cannot_be_fuller():
    full = 40e6 * PAYLOAD
    error = error_of(cell_of("rate: 40Mbit, rtt: 20ms, buffer: 2bdp"), "goodput", goodput_bps=full)
    assert 0.98 * full < error.low < full and error.high == pytest.approx(full)


def test_a_udp_stream_far_below_the_rate_has_a_small_error_even_beside_tcp():
    cell = cell_of("rate: 40Mbit, rtt: 20ms, buffer: 2bdp", "{name: voice, udp: 2Mbit}, {cc: cubic}")
    error = error_of(cell, "voice_goodput", voice_goodput_bps=2e6, goodput_bps=38e6)
    assert 1.97e6 < error.low < 2e6 == error.high


def test_a_phase_is_judged_by_its_own_rate():
    path = "rate: 40Mbit, rtt: 20ms, buffer: 2bdp, events: [{at: 30s, rate: 4Mbit}]"
    cell = cell_of(path, more=", phases: {slow: 40s to 60s}")
    assert error_of(cell, "slow_goodput", slow_goodput_bps=3.8e6, goodput_bps=21e6).kind == "a full link"


EVERYTHING = cell_of(
    "rate: 40Mbit, rtt: 20ms, buffer: 2bdp",
    "{name: a, cc: bbr1}, {name: b, cc: cubic, count: 2}, {name: none, cc: reno, count: 0},"
    " {name: u, udp: 1Mbit}, {name: web, cc: cubic, size: 50KB, every: 1s}, {cc: cubic, direction: reverse}",
    ", probes: [ping, tcp], phases: {late: 30s to 60s},"
    " commands: {own: {run: [echo], metrics: {hits: {pattern: '(\\d+)'}}}}",
)
LARGEST = {"rate": 38e6, "time": 3.0, "fraction": 1.0, "number": 1.0, "packets": 500.0}


@settings(max_examples=10, derandomize=True, deadline=None)
@given(st.randoms(use_true_random=True))
def test_every_metric_gets_a_range_that_holds_its_value_and_is_possible(random):
    typical = {m.column: random.choice([0, 1, random.random()]) * LARGEST[m.kind] for m in EVERYTHING.metrics}
    for metric in EVERYTHING.metrics:
        error = lab_error(EVERYTHING, metric, typical)
        assert 0 <= error.low <= typical[metric.column] <= error.high < math.inf, metric.name
        assert error.kind != "a metric of another kind", metric.name
        if metric.name.endswith(("jain", "_loss", "_fill")) or metric.label == "share of the goodput":
            assert error.high <= 1, metric.name


def test_the_errors_of_two_rival_groups_mirror_each_other():
    cell = cell_of("rate: 40Mbit, rtt: 20ms, buffer: 1bdp", "{name: a, cc: bbr1}, {name: b, cc: cubic}")
    typical = {"goodput_bps": 38e6, "a_goodput_bps": 37.8e6, "b_goodput_bps": 0.2e6}
    starved = error_of(cell, "b_goodput", **typical)
    assert 0.1e6 < starved.low < 0.2e6 and 0.4e6 < starved.high < 1e6
    assert error_of(cell, "a_goodput", **typical).low < 38e6 - starved.high


def test_retransmissions_on_a_slow_link_are_less_certain_with_offload():
    path = "rate: 8Mbit, rtt: 120ms, buffer: 90KB"
    off, on = (
        error_of(cell_of(variant), "retransmits", retransmits=100)
        for variant in (path, f"{path}, offload: on")
    )
    assert on.low < off.low < 100 < off.high < on.high
