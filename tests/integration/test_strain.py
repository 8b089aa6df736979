"""Whether hosts kept up. The watcher runs in lab guests here, whose shapers can be made to lag at will."""

import json
import re
from dataclasses import replace

import pytest
from support import plan_of, run_cells, with_step

from fabrepro.testbed import real_hosts
from fabrepro.testbed.job import Command, Cost, Job, Outcome

STUDY = """
topology: {builder: line, rate: 20Mbit, rtt: 20ms, buffer: 2bdp, loss: $loss}
workload: {kind: iperf3, duration: 4s, flows: [{cc: cubic}]}
sweep: {loss: [0%, 3%]}
"""


def watchers(topology):
    return tuple(start(0.0) for start in real_hosts.watch_strain(replace(topology, is_real=True), 4))


def finished(job):
    return Outcome({step.name: 0 for step in job.steps if isinstance(step, Command)})


def test_a_shaper_that_lags_is_a_fault_and_a_flow_that_is_slow_for_loss_is_none(tmp_path):
    jobs = []

    def lagging(step):
        slower = r"\1 handle 9: tbf rate 14mbit burst 70000 limit 1\nqdisc add dev \2 parent 9:1 handle 2:"
        return replace(step, stdin=re.sub(r"(dev (\S+) (?:root|parent \S+)) handle 2:", slower, step.stdin))

    def watched(job):
        if job.seed == 2:
            job = with_step(job, "router-shape", lagging)
        at = next(n for n, step in enumerate(job.steps) if getattr(step, "name", "") == "backlog")
        jobs.append(replace(job, steps=(*job.steps[:at], *watchers(job.topology), *job.steps[at:])))
        return jobs[-1]

    plan = plan_of(STUDY)
    _, lossy = run_cells(plan, tmp_path, change=watched, seeds=(1, 2)).values()
    full, lagged, slow = (
        cell.workload.judge(cell.settings, job, finished(job), tmp_path / job.key)
        for cell, job in zip((plan.cells[0], *plan.cells), jobs, strict=False)
    )
    assert (full.status, lagged.status, slow.status) == ("valid", "invalid", "valid")
    assert "the shaper on router:" in lagged.reason and "rate of 20 Mbit/s" in lagged.reason
    assert lossy[0].metrics["goodput_bps"] < 10e6


IDLE, STOLEN, INTERRUPTS = (0, 0.02, 0.6, 0.01), (0.4, 0, 0, 0), (0, 0.97, 0, 0)
IPERF3, STARVED = (0, 0.1, 1.0, 0), (0, 0.1, 0.7, 0.6)


@pytest.mark.parametrize(
    ("shares", "used", "cause"),
    [
        (STOLEN, 0.5, "a hypervisor took 40% of a core of sender"),
        (INTERRUPTS, 0.5, "interrupts took 97% of a core of sender"),
        (IPERF3, 0.5, "iperf3 on sender was using or waiting for a core"),
        (STARVED, 0.8, "iperf3 on sender waited for a core for 60%"),
        (IPERF3, 0.99, ""),
        (IDLE, 0.1, ""),
    ],
)
def test_a_busy_core_is_a_fault_only_where_the_link_was_not_filled(shares, used, cause, tmp_path):
    """Use synthetic output in place of the watchers'."""
    topology = plan_of(STUDY).cells[0].topology
    steps = watchers(topology)
    for step in steps:
        queue = [[n / 50, 0, round(used * 2.5e6 * n / 50)] for n in range(200)]
        cores = [[n / 2, *(shares if step.node == "sender" else IDLE)] for n in range(1, 8)]
        queues = {port.name: queue for port in topology.ports(step.node) if port.bottleneck}
        (tmp_path / f"{step.name}.out").write_text(json.dumps({"queues": queues, "cores": cores}))
    job = Job("job", 1, topology, {}, steps, 60, Cost(4))
    faults = "; ".join(real_hosts.strain_faults(job, tmp_path))
    assert cause in faults and bool(cause) == bool(faults)

    (tmp_path / "router-strain.out").unlink()
    assert list(real_hosts.strain_faults(job, tmp_path)) == ["the load of router was not read back"]
    stored_without = replace(job, steps=(Command("ping", "sender", ("ping",)),))
    assert not list(real_hosts.strain_faults(stored_without, tmp_path))


@pytest.mark.parametrize(
    ("times_s", "cause"), [([0.5, 1.1, 3.0, 3.6], "sender stood still for 45%"), ([0.5, 1.2, 2.0, 2.7], "")]
)
def test_a_node_that_was_paused_is_a_fault(times_s, cause, tmp_path):
    """Use synthetic output in place of the watchers'."""
    topology = plan_of(STUDY).cells[0].topology
    steps = watchers(topology)
    for step in steps:
        queue = [[n / 50, 0, 25_000 * n] for n in range(200)]
        cores = [[at_s, *IDLE] for at_s in (times_s if step.node == "sender" else (0.5, 1, 1.5))]
        queues = {port.name: queue for port in topology.ports(step.node) if port.bottleneck}
        (tmp_path / f"{step.name}.out").write_text(json.dumps({"queues": queues, "cores": cores}))
    faults = "; ".join(real_hosts.strain_faults(Job("job", 1, topology, {}, steps, 60, Cost(4)), tmp_path))
    assert cause in faults and bool(cause) == bool(faults)
