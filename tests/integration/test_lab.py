"""Real guests: whether the lab measures what it should, and the same every time."""

import math
import os
import statistics
import subprocess
import sys
from dataclasses import replace

import pytest
from support import fabrepro, plan_of, rows, run_cells, with_step

from fabrepro.backends.base import Request
from fabrepro.backends.lab import build
from fabrepro.backends.lab.backend import Lab
from fabrepro.core import environment
from fabrepro.testbed.job import Command, Cost, Job, output_of
from fabrepro.testbed.topology import Topology

# This is the payload of a 1,514-byte frame, with TCP timestamps.
MSS = 1448


def study(topology, workload="duration: 20s, flows: [{cc: cubic}]", sweep="{}"):
    return (
        f"topology: {{builder: line, {topology}}}\nworkload: {{kind: iperf3, {workload}}}\nsweep: {sweep}\n"
    )


def goodput(judgements):
    assert [(run.status, run.reason) for run in judgements] == [("valid", "")] * len(judgements)
    return statistics.fmean(run.metrics["goodput_bps"] for run in judgements)


def test_a_clean_link_is_filled_at_every_rate(tmp_path):
    text = study("rate: $rate, rtt: 10ms, buffer: 4bdp", sweep="{rate: [2Mbit, 50Mbit, 2Gbit]}")
    for cell, judgements in run_cells(plan_of(text), tmp_path).items():
        assert goodput(judgements) == pytest.approx(cell.values["rate"].value * MSS / 1514, rel=0.02)


def test_reno_under_random_loss_follows_mathis(tmp_path):
    text = study(
        "rate: 100Mbit, rtt: 25ms, buffer: 2bdp, loss: $loss",
        "duration: 60s, flows: [{cc: reno}]",
        "{loss: [0.1%, 0.3%, 1%]}",
    )
    for cell, judgements in run_cells(plan_of(text), tmp_path, seeds=(1, 2)).items():
        mathis = 1.22 * 8 * MSS / (0.025 * math.sqrt(cell.values["loss"].value))
        assert goodput(judgements) == pytest.approx(mathis, rel=0.3)


def test_flows_together_stay_under_the_rate(tmp_path):
    text = study("rate: 50Mbit, rtt: 20ms, buffer: 2bdp", "duration: 10s, flows: [{cc: cubic}, {cc: bbr1}]")
    [[judgement]] = run_cells(plan_of(text), tmp_path).values()
    assert [flow["cc"] for flow in judgement.flows] == ["cubic", "bbr1"]
    assert all(flow["goodput_bps"] > 1e6 for flow in judgement.flows)
    assert 45e6 < goodput([judgement]) < 50e6


def test_flows_under_loss_share_one_window(tmp_path):
    """Lost handshakes would start them seconds apart, and their rates would add up past the link's."""
    flows = ", ".join(["{cc: bbr1}"] * 8)
    text = study("rate: 5Mbit, rtt: 20ms, buffer: 1bdp, loss: 10%", f"duration: 3s, flows: [{flows}]")
    [judgements] = run_cells(plan_of(text), tmp_path, seeds=range(3)).values()
    for run in judgements:
        assert 4e6 < goodput([run]) <= 5e6 * MSS / 1514
        assert sum(flow["goodput_bps"] for flow in run.flows) == pytest.approx(goodput([run]), abs=8)


def test_a_stall_under_heavy_loss_is_a_measurement(tmp_path):
    text = study("rate: 10Mbit, rtt: 50ms, buffer: 2bdp, loss: 30%")
    [judgements] = run_cells(plan_of(text), tmp_path, seeds=range(4)).values()
    assert goodput(judgements) < 0.5e6


def test_every_congestion_control_that_the_lab_declares_runs(tmp_path):
    sweep = f"{{cc: [{', '.join(sorted(Lab().offers))}]}}"
    path = "rate: 10Mbit, rtt: 10ms, buffer: 100p, queue: fq_codel, ecn: on"
    text = study(path, "duration: 3s, flows: [{cc: $cc}]", sweep)
    assert all(goodput(runs) > 5e6 for runs in run_cells(plan_of(text), tmp_path).values())


def test_one_seed_gives_the_same_runs_alone_and_under_load(record):
    spinners = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(2)]
    try:
        fabrepro("reproduce", "study.yaml", "--out", "again", "--jobs", "1", cwd=record.parent, timeout=300)
    finally:
        for spinner in spinners:
            spinner.kill()
            spinner.wait()
    assert (record.parent / "again/runs.csv").read_text() == (record / "runs.csv").read_text()
    for file in record.glob("runs/*/client1.out"):
        assert (record.parent / "again" / file.relative_to(record)).read_bytes() == file.read_bytes()


def test_repeats_differ_from_each_other(finished_record):
    lossy = [row for row in rows(finished_record / "runs.csv") if row["loss_fraction"] != "0"]
    assert len({row["goodput_bps"] for row in lossy}) == len(lossy) == 6


@pytest.fixture(scope="module")
def with_own_iperf3(tmp_path_factory):
    text = study(
        "rate: $rate, rtt: 50ms, buffer: 2bdp",
        "duration: 20s, flows: [{cc: $cc}]",
        "{rate: [10Mbit, 500Mbit], cc: [cubic, bbr1]}",
    )
    plan = plan_of(text)
    return plan, run_cells(plan, tmp_path_factory.mktemp("usual"))


@pytest.mark.parametrize("suite", ["bullseye", "trixie", "sid"])
def test_other_releases_of_iperf3_measure_the_same(suite, with_own_iperf3, tmp_path, monkeypatch):
    folder = environment.cache() / "test-iperf3" / suite / "bin"
    if not (folder / "iperf3").exists():
        pytest.skip(f"scripts/set_up_tests.py could not get iperf3 from Debian {suite}")
    plan, usual = with_own_iperf3
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
    other = run_cells(plan, tmp_path / "other")
    version = subprocess.run(["iperf3", "--version"], capture_output=True, text=True).stdout.split()[1]
    assert all(f'"iperf {version}"' in file.read_text() for file in tmp_path.glob("other/*/client1.out"))
    for cell in plan.cells:
        assert goodput(other[cell]) == pytest.approx(goodput(usual[cell]), rel=0.02)


def test_a_guest_cannot_write_to_the_host_and_takes_arguments_as_text(tmp_path):
    steps = (
        Command("touch", "", ("touch", str(tmp_path / "escaped"))),
        Command("echo", "", ("echo", "$(reboot); `x` 'y'")),
    )
    job = Job("job", 1, Topology(()), {}, steps, 10, Cost(0))
    with Lab().acquire(Request({}, tmp_path)) as lease:
        [(_, outcome)] = lease.execute([job], tmp_path)
        [(_, endless)] = lease.execute(
            [replace(job, key="endless", steps=(Command("sleep", "", ("sleep", "1d")),))], tmp_path
        )
    assert outcome.exit_statuses["touch"] == 1 and not (tmp_path / "escaped").exists()
    assert output_of(tmp_path / "job", "echo") == "$(reboot); `x` 'y'\n"
    assert endless.timed_out and not outcome.timed_out


def test_a_guest_that_stops_early_says_why(tmp_path):
    def misplace_ping(job):
        return with_step(job, "ping", lambda step: replace(step, node="nowhere"))

    plan = plan_of(study("rate: 1Mbit, rtt: 10ms, buffer: 100KB"))
    [[judgement]] = run_cells(plan, tmp_path, change=misplace_ping).values()
    assert judgement.reason == "the guest stopped early: nowhere: Bad file descriptor"


def test_the_guests_first_process_refuses_to_run_on_the_host():
    done = subprocess.run([build.helpers_folder() / "init"], capture_output=True, text=True)
    assert (done.returncode, "only as the first process" in done.stderr) == (1, True)
