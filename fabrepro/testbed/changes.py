"""What any builder's path gets besides its first shape: jitter, ECN, a shaped way back, and events."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from fabrepro.study.units import show
from fabrepro.testbed.graph import ports_along, with_rtts
from fabrepro.testbed.settings import Shaping
from fabrepro.testbed.topology import Bottleneck, Event, Netem, Port, Topology

ECN = "net.ipv4.tcp_ecn"


def completed(topology: Topology, settings: Shaping) -> Topology:
    if settings.mtu:
        topology = replace(topology, mtu_bytes=round(settings.mtu))
    # A lost SYN would otherwise be sent again without ECN, and a host may ask for it by default.
    asked = {ECN: "1", f"{ECN}_fallback": "0"} if settings.ecn else {ECN: "0"}
    topology = replace(topology, sysctls=tuple((n, *each) for n in topology.ends for each in asked.items()))
    if not topology.narrow_ports:
        return topology
    topology = replace(
        topology, back=settings.back, events=tuple(_events(settings)), keeps_offload=settings.offload == "on"
    )
    if settings.has_loss or settings.jitter:
        netem = Netem(
            settings.jitter, settings.loss, settings.netem_limit, 0.0, settings.jitter, bool(settings.jitter)
        )
        if settings.jitter:
            # The mean of that delay comes out of the RTT's own.
            met = {
                path: sum(bool(port.bottleneck) for port in ports_along(path, topology))
                for path in topology.paths
            }
            shorter = {
                path.sender: (path.rtt_s or 0) - settings.jitter * count for path, count in met.items()
            }
            topology = with_rtts(topology, shorter).with_paths(topology.paths)
        topology = topology.with_ports({port: replace(port, netem=netem) for port in topology.narrow_ports})
    if settings.events or settings.jitter or settings.reverse_rate:
        peaks = (
            replace(p, peak_rate_bps=settings.peak_rate, more_rtt_s=settings.more_rtt) for p in topology.paths
        )
        topology = topology.with_paths(peaks)
    return with_way_back(topology) if settings.reverse_rate else topology


def with_way_back(topology: Topology) -> Topology:
    """With a bottleneck and loss for what the receivers send."""
    if not (back := topology.back) or any(port.is_back for port in topology.narrow_ports):
        return topology
    changed = {}
    for narrow in topology.narrow_ports:
        port, netem = _facing_back(narrow, topology), narrow.netem
        if netem and (netem.loss_fraction or any(event.loss_fraction for event in topology.events)):
            netem = replace(
                port.netem or Netem(0.0, 0.0, netem.limit_packets), loss_fraction=netem.loss_fraction
            )
        else:
            netem = port.netem
        changed[port] = replace(port, netem=netem, bottleneck=back, is_back=True)
    # Each direction's acknowledgements wait in the other's queue.
    wait_s = max(8 * neck.buffer_bytes / neck.rate_bps for p in topology.paths if (neck := p.bottleneck))
    wait_s = max(wait_s, 8 * back.buffer_bytes / back.rate_bps)
    return topology.with_ports(changed).with_paths(
        replace(p, more_rtt_s=p.more_rtt_s + wait_s) for p in topology.paths
    )


def packet_by_packet(topology: Topology) -> Topology:
    """Without offload, whose bursts pass a bottleneck at once and hold up whatever is behind them."""
    return (
        replace(topology, offload=False) if topology.narrow_ports and not topology.keeps_offload else topology
    )


def stages(topology: Topology) -> list[Topology]:
    """As it begins, and after each event."""
    return [topology, *(_after(topology, event) for event in topology.events)]


def mean_rate_bps(topology: Topology, is_back: bool, from_s: float, to_s: float) -> float:
    """At a moment, where the two times are the same."""
    first = topology.back if is_back else topology.paths[0].bottleneck
    assert first
    rates = [first.rate_bps, *((e.back if is_back else e.bottleneck).rate_bps for e in topology.events)]
    starts = [-1.0, *(event.at_s for event in topology.events)]
    if len(rates) == 1 or from_s == to_s:
        return rates[sum(start <= from_s for start in starts) - 1]
    spans = zip(rates, starts, [*starts[1:], to_s], strict=True)
    return sum(rate * max(0, min(end, to_s) - max(start, from_s)) for rate, start, end in spans) / (
        to_s - from_s
    )


def time_to_send_s(topology: Topology, is_back: bool, from_s: float, size_bytes: float) -> float:
    """Return how long the bottleneck takes for so many bytes from that moment, at the rates that follow."""
    bits, now_s = 8 * size_bytes, from_s
    for until_s in (*(event.at_s for event in topology.events if event.at_s > from_s), math.inf):
        if rate_bps := mean_rate_bps(topology, is_back, now_s, now_s):
            if bits <= rate_bps * (until_s - now_s):
                return now_s - from_s + bits / rate_bps
            bits -= rate_bps * (until_s - now_s)
        now_s = until_s
    return math.inf


def why_too_short(topology: Topology) -> str:
    """Jitter takes its share of the RTT, and so does a real path."""
    has_jitter = any(port.netem and port.netem.jitter_s for port in topology.narrow_ports)
    less_s = min([0, *(event.more_rtt_s for event in topology.events)])
    for path in topology.paths if has_jitter or less_s else ():
        jitter_s = sum(port.netem.jitter_s for port in ports_along(path, topology) if port.netem)
        if (rtt_s := (path.rtt_s or 0) + less_s) <= jitter_s + path.base_rtt_s:
            parts = {"the jitter": jitter_s, "the path's own": path.base_rtt_s}
            taken = " and ".join(f"{name} of {show(s, 'time', 3)}" for name, s in parts.items() if s)
            return (
                f"the RTT from {path.sender} would come to {show(rtt_s, 'time')}"
                + f", no more than {taken}" * bool(taken)
            )
    return ""


def _events(settings: Shaping) -> Iterator[Event]:
    neck, back, more_s, loss = settings.bottleneck, settings.back, 0.0, settings.loss
    for change in settings.events:
        assert neck and back
        if change.rate is not None:
            neck = replace(neck, rate_bps=round(change.rate), burst_bytes=settings.burst_bytes(change.rate))
            back = back if settings.reverse_rate else neck
        more_s = round(change.rtt - (settings.rtt or 0), 6) if change.rtt else more_s
        loss = loss if change.loss is None else change.loss
        yield Event(change.at, neck, back, more_s, loss)


def _after(topology: Topology, event: Event) -> Topology:
    def changed(port: Port, neck: Bottleneck) -> Port:
        netem = port.netem and replace(port.netem, loss_fraction=event.loss_fraction)
        return replace(port, bottleneck=neck, netem=netem)

    ports = {
        port: changed(port, event.back if port.is_back else event.bottleneck)
        for port in topology.narrow_ports
    }
    rtts = {path.sender: (path.rtt_s or 0) + event.more_rtt_s for path in topology.paths if event.more_rtt_s}
    return with_rtts(topology.with_ports(ports), rtts)


def _facing_back(narrow: Port, topology: Topology) -> Port:
    """On a router, since a queue on the host that sends would hold its own TCP back."""
    [far] = (port for link in topology.links if narrow in link for port in link if port != narrow)
    if far.node not in topology.ends:
        return far
    return next(port for port in topology.ports(narrow.node) if port != narrow)
