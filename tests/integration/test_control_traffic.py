"""iperf3 on paths that would defeat its own messages, and what its runs then measure, in real guests."""

from dataclasses import replace

import pytest
from support import plan_of, run_cells, with_step


def judged(path, workload, folder, **options):
    text = f"topology: {{builder: line, {path}}}\nworkload: {{kind: iperf3, {workload}}}"
    [[judgement]] = run_cells(plan_of(text), folder, **options).values()
    return judgement


def measured(path, workload, folder):
    judgement = judged(path, workload, folder)
    assert judgement.status == "valid", judgement.reason
    return judgement.metrics


def test_goodput_leaves_out_the_round_trip_before_the_first_data(tmp_path):
    flows = "[{name: a, udp: 400kbit}, {name: b, udp: 400kbit, direction: reverse, start: 3s}]"
    workload = f"duration: 6s, flows: {flows}, phases: {{first: 0s to 2s}}"
    run = measured("rate: 5Mbit, rtt: 700ms, buffer: 1bdp", workload, tmp_path)
    rates = [run[f"{name}_goodput_bps"] for name in ("a", "b", "first_a")]
    assert rates == pytest.approx([400e3] * 3, rel=0.025)


def test_udp_joins_a_lossy_and_overloaded_path_on_time(tmp_path):
    flows = "[{udp: 900kbit}, {name: late, udp: 50kbit, count: 8, start: 2s}]"
    run = judged("rate: 200kbit, rtt: 30ms, buffer: 5p, loss: 60%", f"duration: 4s, flows: {flows}", tmp_path)
    assert run.status == "valid", run.reason
    assert run.flows[-1]["start_s"] == pytest.approx(2, abs=0.1)
    # The data met both the loss and the shaper.
    assert run.metrics["goodput_bps"] == pytest.approx(190e3, rel=0.1) and run.metrics["drops"] > 0


def test_a_queue_of_minutes_is_measured(tmp_path):
    workload = "duration: 200s, interval: 20s, flows: [{cc: reno}]"
    run = measured("rate: 30kbit, rtt: 50ms, buffer: 800p", workload, tmp_path)
    assert run["goodput_bps"] == pytest.approx(30e3 * 1448 / 1514, rel=0.1) and run["queue_delay_s"] > 20


OUTAGES = "events: [{at: 1s, rate: 0}, {at: 3s, rate: 2Mbit}, {at: 4s, loss: 100%}]"
PATH = f"rate: 2Mbit, rtt: 10ms, buffer: 100p, {OUTAGES}"


def test_a_stopped_link_keeps_its_packets_and_total_loss_does_not(tmp_path):
    phases = "phases: {stopped: 1s to 3s, again: 3s to 4s, lost: 4s to 5s}"
    run = measured(PATH, f"duration: 5s, flows: [{{udp: 200kbit}}], {phases}", tmp_path)
    assert max(run["stopped_goodput_bps"], run["lost_goodput_bps"]) < 15e3
    assert run["again_goodput_bps"] == pytest.approx(3 * 200e3, rel=0.06) and run["drops"] == 0
    # Two thirds of those packets had waited, for a little over a second on average.
    assert (run["stopped_queue_delay_s"], run["again_queue_delay_s"]) == (None, pytest.approx(0.7, abs=0.1))


def test_a_link_that_did_not_stop_makes_the_run_invalid(tmp_path):
    def ungated(job):
        return with_step(
            job,
            "router-events",
            lambda s: replace(s, argv=tuple("" if "tbf" in w and "qdisc" in w else w for w in s.argv)),
        )

    run = judged(PATH, "duration: 5s, flows: [{udp: 20kbit}]", tmp_path, change=ungated)
    assert run.status == "invalid" and "the link on router:data1 is not stopped" in run.reason
