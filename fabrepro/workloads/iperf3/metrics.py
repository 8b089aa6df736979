"""What an iperf3 run yields, and the metrics that follow from others."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from fabrepro.study.units import show
from fabrepro.testbed.topology import Topology
from fabrepro.workloads.iperf3.settings import Settings
from fabrepro.workloads.seam import Metric, Metrics

_OF_EVERY_RUN = (
    Metric("goodput", "rate", "goodput", headline=True),
    Metric("retransmits", "number", "retransmissions", headline=True),
    Metric("measured", "time", "time measured at the receiver"),
    Metric("ping_rtt", "time", "RTT of the idle path"),
    Metric("mean_rtt", "time", "RTT under load"),
    Metric("queue_delay", "time", "queue delay"),
    Metric("queue_fill", "fraction", "queue's share of the buffer"),
    Metric("jain", "number", "Jain's index", headline=True),
)


def metrics(written: Mapping[str, Any]) -> list[Metric]:
    flows = written.get("flows")
    names = (
        flow.get("name") for flow in (flows if isinstance(flows, list) else ()) if isinstance(flow, dict)
    )
    named = dict.fromkeys(name.lower() for name in names if isinstance(name, str))
    return [*_OF_EVERY_RUN, *(metric for name in named for metric in _of_group(name))]


def _of_group(name: str) -> list[Metric]:
    return [
        Metric(f"{name}_goodput", "rate", "goodput", group=name),
        Metric(f"{name}_per_flow", "rate", "goodput per flow", headline=True, group=name),
        Metric(f"{name}_share", "fraction", "share of the goodput", group=name),
        Metric(f"{name}_link_share", "fraction", "share of the link's rate", group=name),
    ]


def jain(goodputs: Sequence[float]) -> float | None:
    squares = sum(goodput**2 for goodput in goodputs)
    return min(1.0, sum(goodputs) ** 2 / (len(goodputs) * squares)) if len(goodputs) > 1 and squares else None


def complete(settings: Settings, topology: Topology, given: Metrics) -> dict[str, float | None]:
    """With all that follows from them. A group without flows has a goodput of 0, and none per flow."""
    found = {column: value for column, value in given.items() if value is not None}
    neck, counts = topology.paths[0].bottleneck, flows_by_name(settings)
    for name, count in counts.items():
        if not count:
            found.setdefault(f"{name}_goodput_bps", 0.0)
        elif (each := found.get(f"{name}_per_flow_bps")) is not None:
            found.setdefault(f"{name}_goodput_bps", each * count)
        elif neck and (share := found.get(f"{name}_link_share_fraction")) is not None:
            found.setdefault(f"{name}_goodput_bps", share * neck.rate_bps)
    totals = {name: found[column] for name in counts if (column := f"{name}_goodput_bps") in found}
    if sum(counts[name] for name in totals) == settings.flow_count:
        found.setdefault("goodput_bps", sum(totals.values()))
    for name, total in totals.items():
        if counts[name]:
            found.setdefault(f"{name}_per_flow_bps", total / counts[name])
        if found.get("goodput_bps"):
            found.setdefault(f"{name}_share_fraction", total / found["goodput_bps"])
        if neck:
            found.setdefault(f"{name}_link_share_fraction", total / neck.rate_bps)
    if neck:
        drain_s = 8 * neck.buffer_bytes / neck.rate_bps
        if "queue_delay_s" in found:
            found.setdefault("queue_fill_fraction", found["queue_delay_s"] / drain_s)
        if "queue_fill_fraction" in found:
            found.setdefault("queue_delay_s", found["queue_fill_fraction"] * drain_s)
    return {**given, **found}


def most_goodput_bps(settings: Settings, topology: Topology, from_s: float) -> float:
    if not (neck := topology.paths[0].bottleneck):
        return float("inf")
    # Data that waited behind a loss during the warm-up is counted after it.
    held = max(path.pipe_bytes for path in topology.paths) if from_s else 0
    return neck.rate_bps + 8 * (neck.burst_bytes + held) / (settings.duration - from_s)


def above_the_link(what: str, goodput_bps: float, topology: Topology) -> str:
    return (
        f"{what} {show(goodput_bps, 'rate', 4)}, above the link's {show(topology.paths[0].rate_bps, 'rate')}"
    )


def by_group(settings: Settings, goodputs: Iterable[tuple[str | None, float]]) -> dict[str, float]:
    totals = dict.fromkeys(flows_by_name(settings), 0.0)
    for name, goodput in goodputs:
        if name:
            totals[name] += goodput
    return {f"{name}_goodput_bps": round(total) for name, total in totals.items()}


def flows_by_name(settings: Settings) -> dict[str, int]:
    """Entries of one name are one group."""
    counts: dict[str, int] = {}
    for flow, count in zip(settings.flows, settings.counts, strict=True):
        if flow.name:
            counts[flow.name] = counts.get(flow.name, 0) + count
    return counts
