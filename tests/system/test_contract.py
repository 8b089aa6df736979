"""What the sweep relies on, from every back end."""

import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from fabric_stand_in import behind, slivers
from hosts import line_of_hosts
from support import ROOT, plan_of

from fabrepro.backends.base import Request
from fabrepro.backends.fabric.backend import Fabric
from fabrepro.backends.lab.backend import Lab
from fabrepro.backends.local import Local
from fabrepro.backends.ssh.backend import Ssh
from fabrepro.testbed.job import Command, Cost, Job, Read, Wait, files_read, output_of, sysctl_path
from fabrepro.testbed.real_hosts import fitted

# One flow: on a busy machine a second may start late, which rightly makes so short a run invalid.
STUDY = """
topology: {builder: line, rate: 10Mbit, buffer: 100KB}
workload: {kind: iperf3, duration: 2s, flows: [{cc: cubic}]}
"""
SYSCTL = "net.ipv4.tcp_no_metrics_save"


@pytest.mark.parametrize("name", ["lab", "ssh", "fabric"])
def test_jobs_are_carried_out_as_given(name, tmp_path):
    if name == "lab":
        check(Lab(), tmp_path)
        return
    if name == "fabric" and sys.version_info < (3, 11):
        pytest.skip("FABlib needs Python 3.11")
    with line_of_hosts(tmp_path / "hosts") as line:
        if name == "ssh":
            check(Ssh(line.inventory), tmp_path)
            return
        with behind(line, tmp_path) as fabric:
            fabric.reset(image_user="root", bastion_username="root")
            fabric.state(machines={"A": slivers(fabric, line)}, slow_looks=1)
            # In a process of its own, which is in the bastion's namespace and has the stand-in's home.
            argv = [*fabric.inside, sys.executable, __file__, tmp_path]
            environment = fabric.environment() | {"PYTHONPATH": f"{ROOT}:{ROOT / 'tests'}"}
            done = subprocess.run(argv, env=environment, capture_output=True, text=True)
            assert done.returncode == 0, done.stderr
            assert [each["state"] for each in fabric.state()["slices"].values()] == ["Dead"]


def test_jobs_are_carried_out_as_given_on_this_machine(tmp_path):
    plan = plan_of("topology: {builder: single_node}\nworkload: {kind: lammps, benchmark: lj}")
    request = Request(
        plan.programs(),
        topologies=plan.topologies(),
        files=files_in(tmp_path),
        software=plan.software(),
        confirm=print,
    )
    with Local().acquire(request) as lease:
        jobs = plain_jobs(plan.cells[0].topology, {}, "node", "node", "node")
        check_plain_jobs(tmp_path, {job.key: outcome for job, outcome in lease.execute(jobs, tmp_path)})
    assert list(files_read(tmp_path / "endless", "look")) == [sysctl_path(SYSCTL)]


def files_in(folder):
    (folder / "given.sh").write_text("#!/bin/sh\necho mine\n")
    return {"given.sh": folder / "given.sh"}


def plain_jobs(topology, sysctls, first, second, third):
    look = Read("look", third, (sysctl_path(SYSCTL), "/no/such/file"))
    steps = (
        Command("lasting", second, ("sleep", "1d"), background=True, outlasts=True),
        Command("own", third, ("sh", "-c", "./given.sh; touch left"), is_users=True),
        Command("again", third, ("ls",), is_users=True),
        Command("text", first, ("echo", "$HOME; `x` 'é'")),
        Command("input", second, ("sh", "-c", "cat; echo bad >&2; exit 7"), "given\n"),
        Command("slow", third, ("sh", "-c", "sleep 1; echo late"), background=True),
        Wait(),
        look,
    )
    fresh = Command("fresh", third, ("ls",), is_users=True)
    endless = (fresh, Command("z", second, ("sleep", "1d"), background=True), Wait(), look)
    return [
        Job("steps", 1, topology, sysctls, steps, 60, Cost(1)),
        Job("endless", 1, topology, {}, endless, 1, Cost(1)),
    ]


def check_plain_jobs(into, outcomes):
    assert output_of(into / "steps", "text") == "$HOME; `x` 'é'\n"
    assert [output_of(into / "steps", "input", stream) for stream in ("out", "err")] == ["given\n", "bad\n"]
    assert output_of(into / "steps", "slow") == "late\n"
    assert outcomes["steps"].exit_statuses.items() >= {("text", 0), ("input", 7), ("slow", 0)}
    # Ended by SIGTERM. Hosts report that as success, since they stop after a row of failures.
    assert outcomes["steps"].exit_statuses["lasting"] in (0, 128 + signal.SIGTERM)
    assert output_of(into / "steps", "own") == "mine\n"
    # A job's commands share a folder, and the next job has a new one.
    assert output_of(into / "steps", "again").split() == ["given.sh", "left"]
    assert output_of(into / "endless", "fresh").split() == ["given.sh"]
    assert (outcomes["steps"].timed_out, outcomes["endless"].timed_out) == (False, True)


def check(backend, tmp_path):
    plan = plan_of(STUDY)
    [cell], into = plan.cells, tmp_path / "scratch"
    into.mkdir()
    request = Request(
        plan.programs(), into, tmp_path, plan.topologies(), cell.needs, plan.costs(), confirm=print
    )
    with backend.acquire(replace(request, files=files_in(tmp_path))) as lease:
        [kernel] = lease.kernels
        [facts] = lease.boot(kernel)
        topology = fitted(cell.topology, facts.wiring)
        jobs = [
            *plain_jobs(topology, {"receiver": {SYSCTL: "1"}}, "sender", "router", "receiver"),
            cell.workload.job("iperf3", 1, cell.settings, topology, facts),
        ]
        lease.announce(jobs)
        outcomes = {job.key: outcome for job, outcome in lease.execute(jobs, into)}
        assert not list(lease.leftovers(into))

    assert (
        facts.kernel and facts.tools["iperf3"].startswith("iperf 3") and "cubic" in facts.congestion_controls
    )
    assert (kernel.release, kernel.offers) == (facts.kernel, set(facts.congestion_controls))
    check_plain_jobs(into, outcomes)
    # One job's settings do not reach the next.
    assert [files_read(into / key, "look") for key in ("steps", "endless")] == [
        {sysctl_path(SYSCTL): v} for v in "10"
    ]
    judgement = cell.workload.judge(cell.settings, jobs[2], outcomes["iperf3"], into / "iperf3")
    assert (judgement.status, judgement.reason) == ("valid", "")
    assert judgement.metrics["goodput_bps"] == pytest.approx(9.56e6, rel=0.2)
    assert not list(tmp_path.glob(".held*"))


if __name__ == "__main__":
    check(Fabric("A"), Path(sys.argv[1]))
