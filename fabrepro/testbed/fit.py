"""A builder's topology as it lies on real machines."""

from __future__ import annotations

from dataclasses import replace

from fabrepro.study.units import show
from fabrepro.testbed.job import Wiring
from fabrepro.testbed.readback import is_same_rtt
from fabrepro.testbed.topology import Port, Topology

# Builders use 10.10.0.0/16, and so do CloudLab and many a group's own network. RFC 2544 keeps this for tests.
REAL_PREFIX = "198.18."
# Of a frame at an MTU of 1,500.
_PAYLOAD_SHARE = 1448 / 1514


def fitted(topology: Topology, wiring: Wiring | None) -> Topology:
    """With the machines' device names, and with only the delay that the real path lacks."""
    if wiring is None:
        return topology
    path = topology.path
    delay_s = sum(port.netem.delay_s for link in topology.links for port in link if port.netem)
    kept = max(0.0, 1 - wiring.base_rtt_s / delay_s) if delay_s else 0.0

    def port(asked: Port) -> Port:
        netem = asked.netem and replace(asked.netem, delay_s=round(asked.netem.delay_s * kept, 6))
        name = wiring.devices[asked.node][asked.name]
        return replace(asked, name=name, address=_moved(asked.address), netem=netem)

    return replace(
        topology,
        nodes=tuple(
            replace(node, routes=tuple((_moved(subnet), _moved(gateway)) for subnet, gateway in node.routes))
            for node in topology.nodes
        ),
        links=tuple((port(near), port(far)) for near, far in topology.links),
        path=path
        and replace(
            path,
            receiver_address=_moved(path.receiver_address),
            base_rtt_s=wiring.base_rtt_s,
            capacity_bps=wiring.capacity_bps,
        ),
        is_real=True,
    )


def why_impossible(topology: Topology, wiring: Wiring) -> str:
    path = topology.path
    if (
        path
        and path.rtt_s
        and path.rtt_s < wiring.base_rtt_s
        and not is_same_rtt(wiring.base_rtt_s, path.rtt_s)
    ):
        base = show(wiring.base_rtt_s, "time", 3)
        return f"the study asks for an RTT of {show(path.rtt_s, 'time')}, and the path's own is {base}"
    # Past that, the machines would be the bottleneck, and the study's buffer would never fill.
    if path and path.bottleneck and path.bottleneck.rate_bps * _PAYLOAD_SHARE > wiring.capacity_bps:
        capacity = show(wiring.capacity_bps, "rate", 3)
        return f"the study asks for {show(path.rate_bps, 'rate')}, and the unshaped path carries {capacity}"
    return ""


def _moved(address: str) -> str:
    return REAL_PREFIX + address.split(".", 2)[2]
