"""A rate of 0, at which a link sends nothing and its queue keeps what it has.

HTB cannot do this: after a packet at a tiny rate it sleeps for a minute, whatever its rate becomes.
So such a port has a TBF above its shaper as a gate, since a change resets a TBF's tokens.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from fabrepro.testbed.topology import Port, Topology

HANDLE = "6:"
GATED_PARENT = "parent 6:1"
_OPEN = "rate 1000gbit burst 100000000"
# tc takes no rate below one byte a second.
_CLOSED_BYTES_PER_S = 1
_JUMBO_FRAME_BYTES = 9018


def is_stopped(port: Port) -> bool:
    return bool(port.bottleneck and not port.bottleneck.rate_bps)


def has_gate(port: Port, topology: Topology) -> bool:
    necks = (event.back if port.is_back else event.bottleneck for event in topology.events)
    return bool(port.bottleneck) and any(not neck.rate_bps for neck in necks)


def gate(port: Port, topology: Topology) -> str:
    """Return tc's words for the gate. As it closes, it lets one more frame pass."""
    # A TBF drops what its bucket cannot hold, and a real host may have any MTU.
    frame_bytes = _JUMBO_FRAME_BYTES if topology.is_real and not topology.mtu_bytes else topology.frame_bytes
    bucket = f"rate {8 * _CLOSED_BYTES_PER_S}bit burst {frame_bytes}" if is_stopped(port) else _OPEN
    # The limit is that of a queue which the shaper replaces.
    return f"handle {HANDLE} tbf {bucket} limit 1"


def peers(node: str, topology: Topology) -> list[str]:
    """Return the addresses that lie just beyond the node's gates."""
    gated = [port for port in topology.ports(node) if has_gate(port, topology)]
    return [
        far.address
        for port in gated
        for link in topology.links
        if port in link
        for far in link
        if far != port
    ]


def faults(port: Port, listed: Mapping[str, Any] | None) -> Iterator[str]:
    """Check the gate as tc listed it."""
    where = f"{port.node}:{port.name}"
    if listed is None:
        yield f"there is nothing to stop the link on {where}"
    elif (listed.get("options", {}).get("rate") == _CLOSED_BYTES_PER_S) != is_stopped(port):
        yield f"the link on {where} is {'not' if is_stopped(port) else 'still'} stopped"
