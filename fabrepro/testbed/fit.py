"""A builder's topology as it lies on real machines."""

from __future__ import annotations

import math
from dataclasses import replace

from fabrepro.study.units import show
from fabrepro.testbed.changes import why_too_short
from fabrepro.testbed.graph import ports_along, within
from fabrepro.testbed.job import Wiring
from fabrepro.testbed.readback import is_same_rtt
from fabrepro.testbed.topology import ETHERNET_BYTES, FRAME_BYTES, Path, Port, Topology

# Builders use 10.10.0.0/16, and so do CloudLab and many a group's own network. RFC 2544 keeps this for tests.
REAL_PREFIX = "198.18."
# Of a frame at an MTU of 1,500.
_PAYLOAD_SHARE = 1448 / 1514
_MAX_LOSS = 0.5
_COUNTS_BYTES = ("bfifo", "cake")


def fitted(topology: Topology, wiring: Wiring | None) -> Topology:
    """With the machines' device names, and with only the delay that each real path lacks."""
    if wiring is None:
        return topology
    topology = within(topology, wiring.devices)
    delays: dict[Port, float] = {}
    for each in topology.paths:
        asked = {p: p.netem.delay_s for p in ports_along(each, topology) if p.netem and p.netem.holds_rtt}
        kept = max(0.0, 1 - wiring.base_rtt_s(each) / sum(asked.values())) if asked else 0.0
        delays |= {port: round(delay_s * kept, 6) for port, delay_s in asked.items()}

    def port(asked: Port) -> Port:
        netem = asked.netem and replace(asked.netem, delay_s=delays.get(asked, asked.netem.delay_s))
        name = wiring.devices[asked.node][asked.name]
        return replace(asked, name=name, address=_moved(asked.address), netem=netem)

    def path(asked: Path) -> Path:
        address, base = _moved(asked.receiver_address), wiring.base_rtt_s(asked)
        return replace(asked, receiver_address=address, base_rtt_s=base, capacity_bps=wiring.capacity_bps)

    return replace(
        topology,
        nodes=tuple(
            replace(node, routes=tuple((_moved(subnet), _moved(gateway)) for subnet, gateway in node.routes))
            for node in topology.nodes
        ),
        links=tuple(tuple(map(port, link)) for link in topology.links),
        path=topology.path and path(topology.path),
        other_paths=tuple(map(path, topology.other_paths)),
        is_real=True,
    )


def why_impossible(topology: Topology, wiring: Wiring) -> str:
    for path in topology.paths:
        base_s = wiring.base_rtt_s(path)
        if path.rtt_s and path.rtt_s < base_s and not is_same_rtt(base_s, path.rtt_s):
            base = show(base_s, "time", 3)
            return f"the study asks for an RTT of {show(path.rtt_s, 'time')}, and the path's own is {base}"
        # Past that, the machines would be the bottleneck, and the study's buffer would never fill.
        if path.bottleneck and path.most_bps * _PAYLOAD_SHARE > wiring.capacity_bps:
            rate, capacity = show(path.most_bps, "rate"), show(wiring.capacity_bps, "rate", 3)
            return f"the study asks for {rate}, and the unshaped path carries {capacity}"
    if cause := _why_out_of_reach(topology) or _why_missized(topology, wiring):
        return cause
    return why_too_short(fitted(topology, wiring)) if topology.narrow_ports else ""


def _why_missized(topology: Topology, wiring: Wiring) -> str:
    """Say why the study's queue would have another size than it asks for, on hosts with another MTU.

    Without an `mtu`, packets and bytes were converted at the usual one.
    """
    frame_bytes = wiring.mtu_bytes + ETHERNET_BYTES
    if topology.mtu_bytes or not wiring.mtu_bytes or math.isclose(frame_bytes, FRAME_BYTES, rel_tol=0.05):
        return ""
    for neck in (port.bottleneck for port in topology.narrow_ports if port.bottleneck):
        if neck.queue not in _COUNTS_BYTES or neck.buffer_bytes < frame_bytes:
            return (
                f"the study's queue is sized for an MTU of 1500, and the hosts have {wiring.mtu_bytes}. "
                "Give the topology an `mtu`"
            )
    return ""


def _why_out_of_reach(topology: Topology) -> str:
    """The first host starts and ends the others' programs over the experiment's own links."""
    losses = [path.loss_fraction for path in topology.paths]
    is_stopped = False
    if topology.events:
        losses.append(topology.events[-1].loss_fraction)
        is_stopped = not topology.events[-1].bottleneck.rate_bps
    if is_stopped or max(losses, default=0) > _MAX_LOSS:
        asked = "a run that begins or ends in an outage, or with over 50% loss"
        return f"the study asks for {asked}, and real hosts are driven over that link"
    return ""


def _moved(address: str) -> str:
    return REAL_PREFIX + address.split(".", 2)[2]
