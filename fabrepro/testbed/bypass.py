"""A way past a port's loss and queue, for the packets that only steer a run.

Such a port has an HTB at its root that never limits. Filters put each packet into one of its two classes:
the shaped one, which holds the port's usual queues, or the bypass, which keeps only the port's delay.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fabrepro.testbed.topology import Port, Topology

SHAPED_PARENT = "parent 4:1"
HANDLE = "5:"
_UNLIMITED = "htb rate 1000gbit burst 100000000 cburst 100000000 quantum 65536"
_LIMIT_PACKETS = 10_000
# iperf3's set-up and results, and the SSH messages that start its programs on real hosts.
_MAX_BYTES = 500_000
_MAX_BYTES_PER_FILTER = 10_000


def ports_of(topology: Topology) -> list[Port]:
    """Return the ports that have a bypass. These are the ones that can drop or queue a packet."""
    if not topology.filters:
        return []
    ports = (port for link in topology.links for port in link)
    return [port for port in ports if port.bottleneck or (port.netem and port.netem.loss_fraction)]


def set_up(port: Port, topology: Topology) -> Iterator[str]:
    """Yield the lines for `tc -batch` that come before the port's usual queues."""
    device = f"dev {port.name}"
    yield f"qdisc add {device} root handle 4: htb default 1"
    yield f"class add {device} parent 4: classid 4:1 {_UNLIMITED}"
    yield f"class add {device} parent 4: classid 4:2 {_UNLIMITED}"
    yield f"qdisc add {queue(port)}"
    if topology.is_real:
        # A host that gets no answer to ARP drops all that it has for that neighbour.
        yield f"filter add {device} parent 4: protocol arp pref 100 u32 match u32 0 0 flowid 4:2"
    for each in topology.filters:
        matches = " ".join(f"match {match}" for match in each.matches)
        target = "4:2" if each.bypasses else "4:1"
        yield f"filter add {device} parent 4: protocol ip pref {each.priority} u32 {matches} flowid {target}"


def queue(port: Port) -> str:
    """Return tc's words for the queue of the port's bypass."""
    where = f"dev {port.name} parent 4:2 handle {HANDLE}"
    if port.netem:
        return f"{where} netem limit {_LIMIT_PACKETS} delay {port.netem.delay_s * 1e6:.0f}us"
    return f"{where} pfifo limit {_LIMIT_PACKETS}"


def remove_filters(ports: Sequence[Port], priority: int) -> str:
    """Return the batch for tc that removes the filters with that priority."""
    return "".join(f"filter del dev {port.name} parent 4: pref {priority}\n" for port in ports)


def faults(port: Port, topology: Topology, listed: Mapping[str, Any] | None) -> Iterator[str]:
    """Check the bypass's queue as tc listed it. Data that took it would not have been shaped."""
    where = f"{port.node}:{port.name}"
    if listed is None:
        yield f"there is no bypass for control traffic on {where}"
    elif listed.get("bytes", 0) > _MAX_BYTES + _MAX_BYTES_PER_FILTER * len(topology.filters):
        yield f"{listed['bytes']} bytes went past the shaper on {where}, too many for control traffic"
