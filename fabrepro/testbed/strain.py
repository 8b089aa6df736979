"""Whether real hosts kept up with a run, so that the study's link and nothing else was its limit.

A flow that is slow for loss or delay leaves the queue empty and the cores idle, and passes these checks.
"""

from __future__ import annotations

import math
import pathlib
import statistics
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from pydantic import BaseModel, ValidationError

from fabrepro.study.units import show
from fabrepro.testbed import watching
from fabrepro.testbed.changes import stages
from fabrepro.testbed.job import Command, Job, output_of
from fabrepro.testbed.topology import Port, Topology

# A shaper that sends this share of its rate has kept up.
_ENOUGH = 0.9
# A node's clock may be this far from its events, and from the traffic's start and end.
_SLACK_S = 0.5
# A core is the limit if it is over its mark in more than this share of the samples.
_MAX_STRAINED = 0.2
_CORE_MARKS = (
    ("stolen", 0.25, "a hypervisor took {share:.0%} of a core of {node}"),
    ("interrupts", 0.9, "interrupts took {share:.0%} of a core of {node}"),
    ("runnable", 0.9, "iperf3 on {node} was using or waiting for a core for {share:.0%} of its time"),
    ("waiting", 0.4, "iperf3 on {node} waited for a core for {share:.0%} of its time"),
)
# With these options a queue holds packets back by itself.
_SELF_PACED = {"maxrate", "bandwidth"}


class QueueSample(NamedTuple):
    time_s: float
    waiting_bytes: int
    sent_bytes: int


class CoreSample(NamedTuple):
    time_s: float
    stolen: float
    interrupts: float
    # Of iperf3's threads.
    runnable: float
    waiting: float


class Strain(BaseModel):
    """What on_node/strain.py saw on one node."""

    queues: dict[str, list[QueueSample]]
    cores: list[CoreSample]


def watch(topology: Topology, for_s: float) -> Iterator[watching.Timed]:
    """Yield a watcher for each real node. A path with no rate is measured as it is, hosts included."""

    def on(node: str) -> watching.Timed:
        devices = [port.name for port in topology.ports(node) if port.bottleneck]
        return lambda after_s: watching.on_node(_step(node), node, "strain", after_s, for_s, *devices)

    if topology.is_real and topology.narrow_ports:
        yield from (on(node.name) for node in topology.nodes)


def faults(job: Job, folder: pathlib.Path) -> Iterator[str]:
    """Yield why the hosts were the limit. A stored job without the watchers has no such fault."""
    steps = {step.name for step in job.steps if isinstance(step, Command)}
    seen = {}
    for node in (node.name for node in job.topology.nodes if _step(node.name) in steps):
        try:
            seen[node] = Strain.model_validate_json(output_of(folder, _step(node)))
        except ValidationError:
            yield f"the load of {node} was not read back"
    used = []
    for port in (port for port in job.topology.narrow_ports if port.node in seen):
        samples = seen[port.node].queues.get(port.name, [])
        yield from _shaper_faults(port, samples, _rates_bps(job.topology, port, samples))
        inner = [each for each in samples if _SLACK_S <= each.time_s <= samples[-1].time_s - _SLACK_S]
        if could := sum(_could_send(inner, _rates_bps(job.topology, port, inner))):
            used.append((inner[-1].sent_bytes - inner[0].sent_bytes) / could)
    # Where a bottleneck was kept full, it was the limit, however busy the cores were.
    if used and max(used) < _ENOUGH:
        for node, strain in seen.items():
            if cause := next(_core_faults(node, strain.cores), None):
                yield f"the CPU was the limit: {cause}, while the link was {max(used):.0%} used"


def _shaper_faults(port: Port, samples: Sequence[QueueSample], rates_bps: Sequence[float]) -> Iterator[str]:
    """Compare what was sent with the least that a shaper sends, which is its rate while packets wait."""
    assert port.bottleneck
    if _SELF_PACED.intersection(name for name, _ in port.bottleneck.options):
        return
    waiting = [number for number, sample in enumerate(samples) if sample.waiting_bytes]
    if len(waiting) < 2:
        return
    # The time before the traffic began and after it ended says nothing.
    samples, rates_bps = samples[waiting[0] : waiting[-1] + 1], rates_bps[waiting[0] : waiting[-1]]
    could = _could_send(samples, rates_bps)
    due = [
        size * statistics.fmean(bool(sample.waiting_bytes) for sample in ends)
        for size, ends in zip(could, pairwise(samples), strict=True)
    ]
    # The samples may have happened to meet bursts, so this allows four standard errors. Two more samples
    # are taken to be idle, since a few that all met packets do not show a standing queue.
    busy_share = len(waiting) / (len(samples) + 2)
    chance = 4 * math.sqrt(busy_share * (1 - busy_share) * sum(size**2 for size in could))
    sent = samples[-1].sent_bytes - samples[0].sent_bytes
    if sent + port.bottleneck.burst_bytes < min(_ENOUGH * sum(due), sum(due) - chance):
        rate = show(max(rates_bps), "rate")
        yield (
            f"the shaper on {port.node}:{port.name} was the limit: while packets waited, it sent at most"
            f" {sent / sum(due):.0%} of what its rate of {rate} allows"
        )


def _core_faults(node: str, samples: Sequence[CoreSample]) -> Iterator[str]:
    for name, mark, cause in _CORE_MARKS:
        over = [share for sample in samples if (share := getattr(sample, name)) >= mark]
        # A single sample may be the flows' start.
        if len(over) > max(1, _MAX_STRAINED * len(samples)):
            yield cause.format(share=min(1, sum(over) / len(over)), node=node)


def _could_send(samples: Sequence[QueueSample], rates_bps: Sequence[float]) -> list[float]:
    spans = zip(pairwise(samples), rates_bps, strict=True)
    return [rate_bps / 8 * (second.time_s - first.time_s) for (first, second), rate_bps in spans]


def _rates_bps(topology: Topology, port: Port, samples: Sequence[QueueSample]) -> list[float]:
    """Return the port's rate between each two samples. Near an event, that is the lower of the two."""
    necks = [
        each.bottleneck
        for stage in stages(topology)
        for each in stage.ports(port.node)
        if each.name == port.name
    ]
    edges = [-math.inf, *(event.at_s for event in topology.events), math.inf]
    spans = [(neck.rate_bps, *span) for neck, span in zip(necks, pairwise(edges), strict=True) if neck]
    return [
        min(
            rate_bps
            for rate_bps, from_s, to_s in spans
            if from_s - _SLACK_S <= second.time_s and first.time_s <= to_s + _SLACK_S
        )
        for first, second in pairwise(samples)
    ]


def _step(node: str) -> str:
    return f"{node}-strain"
