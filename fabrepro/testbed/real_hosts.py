"""Fit a topology to real hosts, and check that they kept up with a run."""

from __future__ import annotations

import math
import pathlib
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from pydantic import BaseModel, ValidationError

from fabrepro.study.units import show
from fabrepro.testbed import watching
from fabrepro.testbed.changes import network_states, why_too_short
from fabrepro.testbed.graph import ports_along, within
from fabrepro.testbed.job import Command, Job, Wiring, output_of
from fabrepro.testbed.readback import is_same_rtt
from fabrepro.testbed.topology import ETHERNET_BYTES, FRAME_BYTES, Node, Path, Port, Topology

# Builders use 10.10.0.0/16, and so do CloudLab and many a group's own network. RFC 2544 keeps this for tests.
REAL_PREFIX = "198.18."
# This share of a frame is TCP's payload, at an MTU of 1,500.
_PAYLOAD_SHARE = 1448 / 1514
_MAX_LOSS = 0.5
_COUNTS_BYTES = ("bfifo", "cake")

# A shaper that sends this share of its rate has kept up.
_MIN_RATE_SHARE = 0.9
# A node's clock may be this far from its events, and from the traffic's start and end.
_SLACK_S = 0.5
# A core is the limit if it is over its threshold in more than this share of the samples.
_MAX_STRAINED = 0.2
# on_node/strain.py samples the cores this often. A gap of over twice that means that the node stood still.
_CORE_PERIOD_S = 0.5
_MAX_STOOD_STILL = 0.15
_CORE_THRESHOLDS = (
    ("stolen", 0.25, "a hypervisor took {share:.0%} of a core of {node}"),
    ("interrupts", 0.9, "interrupts took {share:.0%} of a core of {node}"),
    ("runnable", 0.9, "iperf3 on {node} was using or waiting for a core for {share:.0%} of its time"),
    ("waiting", 0.4, "iperf3 on {node} waited for a core for {share:.0%} of its time"),
)
# With these options a queue holds packets back by itself.
_SELF_PACED = {"maxrate", "bandwidth"}


class _QueueSample(NamedTuple):
    time_s: float
    waiting_bytes: int
    sent_bytes: int


class _CoreSample(NamedTuple):
    time_s: float
    stolen: float
    interrupts: float
    # These two are shares of the time of iperf3's threads.
    runnable: float
    waiting: float


class _Strain(BaseModel):
    """What on_node/strain.py saw on one node."""

    queues: dict[str, list[_QueueSample]]
    cores: list[_CoreSample]


def fitted(topology: Topology, wiring: Wiring | None) -> Topology:
    """Return the topology with the machines' device names, and only the delay that each real path lacks."""
    if wiring is None:
        return topology
    topology = within(topology, wiring.devices)
    delays: dict[Port, float] = {}
    for path in topology.paths:
        asked = {p: p.netem.delay_s for p in ports_along(path, topology) if p.netem and p.netem.holds_rtt}
        kept = max(0.0, 1 - wiring.base_rtt_s(path) / sum(asked.values())) if asked else 0.0
        delays |= {port: round(delay_s * kept, 6) for port, delay_s in asked.items()}

    def real_port(asked: Port) -> Port:
        netem = asked.netem and replace(asked.netem, delay_s=delays.get(asked, asked.netem.delay_s))
        name = wiring.devices[asked.node][asked.name]
        return replace(asked, name=name, address=_real_address(asked.address), netem=netem)

    def real_path(asked: Path) -> Path:
        address = _real_address(asked.receiver_address)
        base = wiring.base_rtt_s(asked)
        return replace(asked, receiver_address=address, base_rtt_s=base, capacity_bps=wiring.capacity_bps)

    def real_node(asked: Node) -> Node:
        routes = tuple((_real_address(subnet), _real_address(gateway)) for subnet, gateway in asked.routes)
        return replace(asked, routes=routes)

    return replace(
        topology,
        nodes=tuple(map(real_node, topology.nodes)),
        links=tuple(tuple(map(real_port, link)) for link in topology.links),
        path=topology.path and real_path(topology.path),
        other_paths=tuple(map(real_path, topology.other_paths)),
        is_real=True,
    )


def why_impossible(topology: Topology, wiring: Wiring) -> str:
    """Return why these machines cannot give the topology what it asks for, or "" if they can."""
    for path in topology.paths:
        base_s = wiring.base_rtt_s(path)
        if path.rtt_s and path.rtt_s < base_s and not is_same_rtt(base_s, path.rtt_s):
            base = show(base_s, "time", 3)
            return f"the study asks for an RTT of {show(path.rtt_s, 'time')}, and the path's own is {base}"
        # Above their capacity, the machines would be the bottleneck, and the study's buffer would never fill.
        if path.bottleneck and path.max_rate_bps * _PAYLOAD_SHARE > wiring.capacity_bps:
            rate, capacity = show(path.max_rate_bps, "rate"), show(wiring.capacity_bps, "rate", 3)
            return f"the study asks for {rate}, and the unshaped path carries {capacity}"
    if cause := _why_out_of_reach(topology) or _why_missized(topology, wiring):
        return cause
    return why_too_short(fitted(topology, wiring)) if topology.bottleneck_ports else ""


def watch_strain(topology: Topology, for_s: float) -> Iterator[watching.StepAt]:
    """Yield a watcher for each real node. A path with no rate is measured as it is, hosts included."""

    def on(node: str) -> watching.StepAt:
        devices = [port.name for port in topology.ports(node) if port.bottleneck]
        return lambda after_s: watching.on_node(_step(node), node, "strain", after_s, for_s, *devices)

    if topology.is_real and topology.bottleneck_ports:
        yield from (on(node.name) for node in topology.nodes)


def strain_faults(job: Job, folder: pathlib.Path) -> Iterator[str]:
    """Yield why the hosts, and not the study's link, were the limit. A job without watchers has no fault.

    A flow that is slow because of loss or delay leaves the queue empty and the cores idle, so it passes.
    """
    steps = {step.name for step in job.steps if isinstance(step, Command)}
    strains = {}
    for node in (node.name for node in job.topology.nodes if _step(node.name) in steps):
        try:
            strains[node] = _Strain.model_validate_json(output_of(folder, _step(node)))
        except ValidationError:
            yield f"the load of {node} was not read back"
    used = []
    for port in (port for port in job.topology.bottleneck_ports if port.node in strains):
        samples = strains[port.node].queues.get(port.name, [])
        yield from _shaper_faults(port, samples, _rates_bps(job.topology, port, samples))
        inner = [sample for sample in samples if _SLACK_S <= sample.time_s <= samples[-1].time_s - _SLACK_S]
        if possible_bytes := sum(_could_send(inner, _rates_bps(job.topology, port, inner))):
            used.append((inner[-1].sent_bytes - inner[0].sent_bytes) / possible_bytes)
    # Where a bottleneck was kept full, it was the limit, however busy the cores were.
    if used and max(used) < _MIN_RATE_SHARE:
        for node, strain in strains.items():
            if cause := next(_core_faults(node, strain.cores), None):
                yield f"the CPU was the limit: {cause}, while the link was {max(used):.0%} used"


def _why_missized(topology: Topology, wiring: Wiring) -> str:
    """Say why the study's queue would have another size than it asks for, on hosts with another MTU.

    Without an `mtu`, packets and bytes were converted at the usual one.
    """
    frame_bytes = wiring.mtu_bytes + ETHERNET_BYTES
    if topology.mtu_bytes or not wiring.mtu_bytes or math.isclose(frame_bytes, FRAME_BYTES, rel_tol=0.05):
        return ""
    for bottleneck in filter(None, (port.bottleneck for port in topology.bottleneck_ports)):
        if bottleneck.queue not in _COUNTS_BYTES or bottleneck.buffer_bytes < frame_bytes:
            cause = f"the study's queue is sized for an MTU of 1500, and the hosts have {wiring.mtu_bytes}"
            return f"{cause}. Give the topology an `mtu`"
    return ""


def _why_out_of_reach(topology: Topology) -> str:
    """Return why the first host could not start or stop the others' programs over the shaped links."""
    losses = [path.loss_fraction for path in topology.paths]
    is_stopped = False
    if topology.events:
        losses.append(topology.events[-1].loss_fraction)
        is_stopped = not topology.events[-1].bottleneck.rate_bps
    if is_stopped or max(losses, default=0) > _MAX_LOSS:
        asked = "a run that begins or ends in an outage, or with over 50% loss"
        return f"the study asks for {asked}, and real hosts are driven over that link"
    return ""


def _real_address(address: str) -> str:
    return REAL_PREFIX + address.split(".", 2)[2]


def _shaper_faults(port: Port, samples: Sequence[_QueueSample], rates_bps: Sequence[float]) -> Iterator[str]:
    """Compare what was sent with the least that a shaper sends, which is its rate while packets wait."""
    assert port.bottleneck
    if _SELF_PACED.intersection(name for name, _ in port.bottleneck.options):
        return
    waiting = [number for number, sample in enumerate(samples) if sample.waiting_bytes]
    if len(waiting) < 2:
        return
    # The time before the traffic began and after it ended says nothing.
    samples, rates_bps = samples[waiting[0] : waiting[-1] + 1], rates_bps[waiting[0] : waiting[-1]]
    possible = _could_send(samples, rates_bps)
    due = [
        size * statistics.fmean(bool(sample.waiting_bytes) for sample in ends)
        for size, ends in zip(possible, pairwise(samples), strict=True)
    ]
    # The samples may have happened to meet bursts, so this allows four standard errors. Two more samples
    # are taken to be idle, since a few that all met packets do not show a standing queue.
    busy_share = len(waiting) / (len(samples) + 2)
    margin = 4 * math.sqrt(busy_share * (1 - busy_share) * sum(size**2 for size in possible))
    sent = samples[-1].sent_bytes - samples[0].sent_bytes
    if sent + port.bottleneck.burst_bytes < min(_MIN_RATE_SHARE * sum(due), sum(due) - margin):
        rate = show(max(rates_bps), "rate")
        yield (
            f"the shaper on {port.node}:{port.name} was the limit: while packets waited, it sent at most"
            f" {sent / sum(due):.0%} of what its rate of {rate} allows"
        )


def _core_faults(node: str, samples: Sequence[_CoreSample]) -> Iterator[str]:
    """Yield each way in which a node's cores were overloaded, or the node was paused."""
    for name, threshold, cause in _CORE_THRESHOLDS:
        over = [share for sample in samples if (share := getattr(sample, name)) >= threshold]
        # A single sample may be the flows' start.
        if len(over) > max(1, _MAX_STRAINED * len(samples)):
            yield cause.format(share=min(1, sum(over) / len(over)), node=node)
    # Some hypervisors pause a guest without reporting the time as stolen.
    gaps_s = [later.time_s - earlier.time_s for earlier, later in pairwise(samples)]
    paused_s = sum(gap_s - _CORE_PERIOD_S for gap_s in gaps_s if gap_s > 2 * _CORE_PERIOD_S)
    if paused_s > _MAX_STOOD_STILL * sum(gaps_s):
        yield f"{node} stood still for {paused_s / sum(gaps_s):.0%} of the run"


def _could_send(samples: Sequence[_QueueSample], rates_bps: Sequence[float]) -> list[float]:
    """Return how many bytes the shaper could have sent between each two samples."""
    spans = zip(pairwise(samples), rates_bps, strict=True)
    return [rate_bps / 8 * (second.time_s - first.time_s) for (first, second), rate_bps in spans]


def _rates_bps(topology: Topology, port: Port, samples: Sequence[_QueueSample]) -> list[float]:
    """Return the port's rate between each two samples. Near an event, that is the lower of the two."""
    ports = (other for state in network_states(topology) for other in state.ports(port.node))
    shapers = [other.bottleneck for other in ports if other.name == port.name]
    edges = [-math.inf, *(event.at_s for event in topology.events), math.inf]
    spans = [
        (shaper.rate_bps, *span) for shaper, span in zip(shapers, pairwise(edges), strict=True) if shaper
    ]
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
