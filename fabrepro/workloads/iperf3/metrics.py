"""What an iperf3 run yields, and the metrics that follow from others."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from fabrepro.study.units import show
from fabrepro.testbed.changes import mean_rate_bps
from fabrepro.testbed.topology import Topology
from fabrepro.workloads.base import Metric, Metrics
from fabrepro.workloads.common import commands, path
from fabrepro.workloads.iperf3.settings import Settings

_EVENT_TAKES_S = 0.5
_OF_THE_FLOWS = (
    Metric("goodput", "rate", "goodput", headline=True),
    Metric("retransmits", "number", "retransmissions", headline=True),
    Metric("measured", "time", "time measured at the receiver"),
    Metric("ping_rtt", "time", "RTT of the idle path"),
    Metric("mean_rtt", "time", "RTT under load"),
)
_JAIN = Metric("jain", "number", "Jain's index", headline=True)
_OF_UDP = (
    Metric("udp_loss", "fraction", "UDP's loss", headline=True),
    Metric("udp_jitter", "time", "UDP's jitter"),
)
_OF_WINDOWS = (
    Metric("cwnd", "packets", "congestion window", headline=True, statistic="mean"),
    Metric("ssthresh", "packets", "slow-start threshold", statistic="mean"),
    Metric("backoff", "number", "window after a loss over the one before", statistic="median"),
)
_OF_TRANSFERS = (
    *path.distribution("fct", "flow completion time", "p50"),
    Metric("transfers", "number", "flows of a fixed size"),
    Metric("unfinished", "number", "flows that did not finish"),
)


def metrics_of_block(written: Mapping[str, Any]) -> list[Metric]:
    listed = written.get("flows")
    flows = [flow for flow in (listed if isinstance(listed, list) else ()) if isinstance(flow, dict)]
    sized = [flow for flow in flows if flow.get("size")]
    lasting = [flow for flow in flows if not flow.get("size")]
    has_windows = path.has_probe(written, "tcp")
    over_time = [
        *_OF_THE_FLOWS,
        *path.OF_THE_QUEUE,
        _JAIN,
        *(metric for name in _names(lasting) for metric in _of_group(name)),
        *path.of_the_ping(written),
        *_with_groups(_OF_UDP, [flow for flow in flows if flow.get("udp")]),
        *_with_groups(_OF_WINDOWS, [flow for flow in lasting if has_windows and not flow.get("udp")]),
        *_with_groups(_OF_TRANSFERS, sized),
    ]
    in_phases = path.in_phases(
        written, [each for each in over_time if each.name not in ("measured", "ping_rtt")]
    )
    return [*over_time, *commands.metrics(written), *in_phases]


def _names(flows: Iterable[Mapping[str, Any]]) -> list[str]:
    return list(dict.fromkeys(flow["name"].lower() for flow in flows if isinstance(flow.get("name"), str)))


def _with_groups(metrics: Sequence[Metric], flows: Sequence[Mapping[str, Any]]) -> list[Metric]:
    """Of all those flows, if there are any, and of each name among them."""
    named = (
        replace(m, name=f"{name}_{m.name}", group=name, headline=False)
        for name in _names(flows)
        for m in metrics
    )
    return [*metrics, *named] if flows else []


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


def complete(
    settings: Settings, topology: Topology, given: Metrics, span: tuple[float, float] | None = None
) -> dict[str, float | None]:
    """With all that follows from them. A group without flows has a goodput of 0, and none per flow."""
    span = span or (settings.measured_from_s, settings.duration)

    def rate_bps(name: str) -> float:
        is_back = all(flow.is_reverse for flow in settings.flows if flow.name == name)
        return mean_rate_bps(topology, is_back, *span)

    found = {column: value for column, value in given.items() if value is not None}
    neck, counts = topology.paths[0].bottleneck, flows_by_name(settings)
    for name, count in counts.items():
        if not count:
            found.setdefault(f"{name}_goodput_bps", 0.0)
        elif (each := found.get(f"{name}_per_flow_bps")) is not None:
            found.setdefault(f"{name}_goodput_bps", each * count)
        elif neck and (share := found.get(f"{name}_link_share_fraction")) is not None:
            found.setdefault(f"{name}_goodput_bps", share * rate_bps(name))
    totals = {name: found[column] for name in counts if (column := f"{name}_goodput_bps") in found}
    if sum(counts[name] for name in totals) == settings.flow_count > 0:
        found.setdefault("goodput_bps", sum(totals.values()))
    for name, total in totals.items():
        if counts[name]:
            found.setdefault(f"{name}_per_flow_bps", total / counts[name])
        if found.get("goodput_bps"):
            found.setdefault(f"{name}_share_fraction", total / found["goodput_bps"])
        if neck and rate_bps(name):
            found.setdefault(f"{name}_link_share_fraction", total / rate_bps(name))
    if neck and not topology.events and len(topology.narrow_ports) == 1:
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
    held = max(each.pipe_bytes for each in topology.paths) if from_s else 0
    # The way back carries only acknowledgements, unless flows take it.
    ways = {group.flow.is_reverse for group in settings.groups}
    rates = [
        max(
            mean_rate_bps(topology, port.is_back, at_s, at_s)
            for at_s in (0, *(e.at_s for e in topology.events))
        )
        for port in topology.narrow_ports
        if port.is_back in ways
    ]
    return sum(rates) + len(rates) * 8 * (neck.burst_bytes + held) / (settings.duration - from_s)


def most_carried_bps(settings: Settings, topology: Topology, from_s: float, to_s: float) -> float:
    """All that can cross the bottlenecks and arrive in that time, headers included."""
    if not (neck := topology.paths[0].bottleneck):
        return float("inf")
    since_s = from_s - max(path.rtt_s or path.base_rtt_s for path in topology.paths)
    # An outage allows for nothing, so even the moment that its event takes would look like too much.
    if any(since_s <= event.at_s <= from_s and not event.bottleneck.rate_bps for event in topology.events):
        since_s -= _EVENT_TAKES_S
    ways = {group.flow.is_reverse for group in settings.groups}
    rates = [
        mean_rate_bps(topology, p.is_back, since_s, to_s) for p in topology.narrow_ports if p.is_back in ways
    ]
    return sum(rate * (to_s - since_s) + 8 * neck.burst_bytes for rate in rates) / (to_s - from_s)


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
        if flow.name and not flow.size:
            counts[flow.name] = counts.get(flow.name, 0) + count
    return counts
