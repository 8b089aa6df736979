"""The command workload: a user's own programs, on a network or on one machine."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import model_validator

from fabrepro.study.fields import ValueConflict
from fabrepro.testbed import readback
from fabrepro.testbed.changes import packet_by_packet, with_way_back
from fabrepro.testbed.job import Cost, Facts, Job, Outcome
from fabrepro.testbed.netem import with_ack_bursts
from fabrepro.testbed.topology import Topology
from fabrepro.workloads.base import Doubt, Judgement, Metric, Metrics, Series
from fabrepro.workloads.common import commands, job_builder, path, timing
from fabrepro.workloads.common.settings import SharedSettings

# For the steps before and after, whose packets may be lost again and again.
_GRACE_S = 600


class Settings(SharedSettings):
    @model_validator(mode="after")
    def _has_commands(self) -> Settings:
        if not self.commands:
            raise ValueError(
                "the key 'commands' is missing. Add it, as in commands: {hello: {run: [echo, hi]}}"
            )
        if self.tcp_period_s:
            raise ValueConflict(
                "probes", "the tcp probe watches iperf3's flows. Use kind: iperf3, which takes commands too."
            )
        return self


def metrics(written: Mapping[str, Any]) -> list[Metric]:
    over_time = [*path.of_the_ping(written), *path.OF_THE_QUEUE]
    idle = Metric("ping_rtt", "time", "RTT of the idle path")
    return [*commands.metrics(written), idle, *over_time, *path.in_phases(written, over_time)]


def arrange(settings: Settings, topology: Topology) -> Topology:
    """A program's data may flow either way."""
    return packet_by_packet(with_way_back(topology))


def cost(settings: Settings, topology: Topology) -> Cost:
    beside = job_builder.cost_beside(settings, topology)
    disk = 20_000 * len(topology.nodes) + 250 * len(topology.narrow_ports) * round(settings.duration)
    return replace(beside, disk_bytes=beside.disk_bytes + disk)


def job(key: str, seed: int, settings: Settings, topology: Topology, facts: Facts) -> Job:
    traffic = job_builder.Traffic(settings.duration + _GRACE_S, {"net.ipv4.tcp_no_metrics_save": "1"})
    return job_builder.job(
        key, seed, settings, with_ack_bursts(topology, seed), facts, traffic, cost(settings, topology)
    )


def judge(settings: Settings, job: Job, outcome: Outcome, folder: Path) -> Judgement:
    if (
        failures := [outcome.fault]
        if outcome.fault
        else list(job_builder.failures(settings, job, outcome, folder))
    ):
        return job_builder.failed(settings, outcome, folder, failures)
    topology, watched = job.topology, path.Watched.read(job.topology, folder, has_bursts=True)
    own, unread = commands.measured(settings, folder)
    if faults := [
        *job_builder.faults(job, outcome, folder),
        *watched.faults(settings, outcome.exit_statuses),
        *unread,
    ]:
        return Judgement("invalid", "; ".join(faults))
    found = watched.within(0, settings.duration)
    for phase, span in settings.phases.items():
        found |= {f"{phase}_{column}": value for column, value in watched.within(*span).items()}
    idle_s = readback.measured_rtt(topology, topology.path, folder) if topology.path else None
    gaps = "; ".join(watched.gaps(path.spans_of(settings, 0)))
    valid = Judgement("valid", gaps, {**own, "ping_rtt_s": idle_s, **path.rounded(found)})
    return timing.with_obstacles(valid, settings, job, outcome, folder)


def series(settings: Settings, job: Job, folder: Path) -> Iterator[Series]:
    return path.Watched.read(job.topology, folder, has_bursts=True).series(0)


def doubts(settings: Settings, topology: Topology, given: Metrics) -> Iterator[Doubt]:
    return (Doubt(reason, True) for reason in commands.broken_rule(settings, given))


class _Command(job_builder.SharedWorkload):
    Settings = Settings
    metrics = staticmethod(metrics)
    cost = staticmethod(cost)
    job = staticmethod(job)
    judge = staticmethod(judge)
    why_unsupported = staticmethod(job_builder.why_unsupported)
    why_absent = staticmethod(path.why_absent)
    arrange = staticmethod(arrange)
    series = staticmethod(series)
    doubts = staticmethod(doubts)


COMMAND = _Command()
