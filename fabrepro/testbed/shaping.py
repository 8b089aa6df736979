"""The steps that set a topology's queues up and read them back."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from fabrepro.testbed import netem as ack_bursts
from fabrepro.testbed.job import Command, Read, Step
from fabrepro.testbed.queues import tc_words
from fabrepro.testbed.topology import Bottleneck, Netem, Path, Port, Topology

# MERGED: A way past a port's loss and queue, for the packets that only steer a run.
# MERGED:
# MERGED: Such a port has an HTB at its root that never limits. Filters put each packet into one of its two classes:
# MERGED: the shaped one, which holds the port's usual queues, or the bypass, which keeps only the port's delay.
SHAPED_PARENT = "parent 4:1"
BYPASS_HANDLE = "5:"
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


def set_up_bypass(port: Port, topology: Topology) -> Iterator[str]:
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
    where = f"dev {port.name} parent 4:2 handle {BYPASS_HANDLE}"
    if port.netem:
        return f"{where} netem limit {_LIMIT_PACKETS} delay {port.netem.delay_s * 1e6:.0f}us"
    return f"{where} pfifo limit {_LIMIT_PACKETS}"


def remove_filters(ports: Sequence[Port], priority: int) -> str:
    """Return the batch for tc that removes the filters with that priority."""
    return "".join(f"filter del dev {port.name} parent 4: pref {priority}\n" for port in ports)


def bypass_faults(port: Port, topology: Topology, listed: Mapping[str, Any] | None) -> Iterator[str]:
    """Check the bypass's queue as tc listed it. Data that took it would not have been shaped."""
    where = f"{port.node}:{port.name}"
    if listed is None:
        yield f"there is no bypass for control traffic on {where}"
    elif listed.get("bytes", 0) > _MAX_BYTES + _MAX_BYTES_PER_FILTER * len(topology.filters):
        yield f"{listed['bytes']} bytes went past the shaper on {where}, too many for control traffic"


# MERGED: A rate of 0, at which a link sends nothing and its queue keeps what it has.
# MERGED:
# MERGED: HTB cannot do this: after a packet at a tiny rate it sleeps for a minute, whatever its rate becomes.
# MERGED: So such a port has a TBF above its shaper as a gate, since a change resets a TBF's tokens.
OUTAGE_HANDLE = "6:"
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
    return f"handle {OUTAGE_HANDLE} tbf {bucket} limit 1"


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


def outage_faults(port: Port, listed: Mapping[str, Any] | None) -> Iterator[str]:
    """Check the gate as tc listed it."""
    where = f"{port.node}:{port.name}"
    if listed is None:
        yield f"there is nothing to stop the link on {where}"
    elif (listed.get("options", {}).get("rate") == _CLOSED_BYTES_PER_S) != is_stopped(port):
        yield f"the link on {where} is {'not' if is_stopped(port) else 'still'} stopped"


DEVICE_COUNTERS = "/proc/self/net/dev"
IP_AND_ICMP_BYTES = 28
_TC = ("tc", "-batch", "-")


def shaped_nodes(topology: Topology) -> list[str]:
    names = [node.name for node in topology.nodes]
    return [name for name in names if any(port.netem or port.bottleneck for port in topology.ports(name))]


def set_up(topology: Topology) -> list[Step]:
    steps: list[Step] = [
        Command(f"{node}-shape", node, _TC, "".join(_queues(p, topology) for p in topology.ports(node)))
        for node in shaped_nodes(topology)
    ]
    # A real device's counters do not start at 0.
    real = topology.nodes if topology.is_real else ()
    return steps + [Read(f"{node.name}-devices-before", node.name, (DEVICE_COUNTERS,)) for node in real]


def begin_noise(topology: Topology) -> list[Step]:
    """Begin the loss, the ACK bursts and the jitter. They come after ping, which is to see the plain RTT."""
    steps: list[Step] = []
    for node in shaped_nodes(topology):
        batch = "".join(
            f"qdisc change dev {port.name} {_netem(port.netem)}{_slots(port.netem)}\n"
            for port in topology.ports(node)
            if port.netem and port.netem != _without_noise(port.netem)
        )
        if batch:
            steps.append(Command(f"{node}-bursts", node, _TC, batch))
    return steps


def changes(before: Topology, after: Topology, node: str) -> str:
    """For `tc -batch`."""
    lines = []
    for old, new in zip(before.ports(node), after.ports(node), strict=True):
        if new.netem and new.netem != old.netem:
            lines.append(f"qdisc change dev {new.name} {_netem(new.netem)}\n")
            if new in ports_of(after):
                lines.append(f"qdisc change {queue(new)}\n")
        if new.bottleneck and new.bottleneck != old.bottleneck and not is_stopped(new):
            lines.append(f"class change {_rate(new.name, new.bottleneck)}\n")
        if is_stopped(new) != is_stopped(old):
            lines.append(f"qdisc change dev {new.name} {gate(new, after)}\n")
    return "".join(lines)


def of_path(step: str, path: Path, topology: Topology) -> str:
    """The name of a step that each path has."""
    return step if path == topology.path else f"{path.sender}-{step}"


def measure_rtts(topology: Topology, deadline_s: int = 300) -> list[Step]:
    # A real host's jitter takes more samples to see through, and they must not come in one burst.
    samples = ("-c", "20", "-i", "0.05") if topology.is_real else ("-c", "3", "-l", "3")
    # With a deadline, ping goes on until that many replies have come, however many are lost.
    ping = ("ping", "-n", "-q", *samples, "-w", str(deadline_s))
    return [
        Command(of_path("ping", p, topology), p.sender, (*ping, p.receiver_address)) for p in topology.paths
    ]


def offload_step(node: str, topology: Topology) -> str:
    return "offload" if node == topology.paths[0].sender else f"{node}-offload"


def read_back(topology: Topology) -> list[Step]:
    steps: list[Step] = [
        Command(offload_step(node, topology), node, ("ethtool", "-k", topology.ports(node)[0].name))
        for node in topology.sources
    ]
    for node in shaped_nodes(topology):
        steps += [Command(name, node, argv) for name, argv in queue_listings(topology, node).items()]
    return steps + [Read(f"{node.name}-devices", node.name, (DEVICE_COUNTERS,)) for node in topology.nodes]


def queue_listings(topology: Topology, node: str) -> dict[str, tuple[str, ...]]:
    """By the name of its step, each command that shows a node's queues."""
    listings: dict[str, tuple[str, ...]] = {f"{node}-queues": ("tc", "-s", "-d", "-j", "qdisc", "show")}
    for port in (port for port in topology.ports(node) if port.bottleneck):
        # As text, since tc has no JSON for HTB classes before iproute2 6.3.
        listings[f"{node}-{port.name}-rate"] = ("tc", "class", "show", "dev", port.name)
    return listings


def check_mtu(topology: Topology) -> list[Step]:
    """Each end's own, and a full packet along each path, since a switch on the way may have less."""
    if not topology.mtu_bytes:
        return []
    ping = (
        "ping",
        "-n",
        "-q",
        "-c",
        "1",
        "-w",
        "30",
        "-M",
        "do",
        "-s",
        str(topology.mtu_bytes - IP_AND_ICMP_BYTES),
    )
    return [
        *(Command(f"{node}-links", node, ("ip", "-j", "link", "show")) for node in topology.ends),
        *(
            Command(of_path("full", p, topology), p.sender, (*ping, p.receiver_address))
            for p in topology.paths
        ),
    ]


def _without_noise(netem: Netem) -> Netem:
    return replace(netem, loss_fraction=0, slot_s=0, stall_s=0, jitter_s=0)


def _netem(netem: Netem) -> str:
    delay = f" delay {netem.delay_s * 1e6:.0f}us" if netem.delay_s else ""
    jitter = f" {netem.jitter_s * 1e6:.0f}us" if netem.jitter_s else ""
    # With any rate at all, netem lets no packet leave before the one ahead of it.
    order = " rate 1000gbit" * netem.keeps_order
    loss = f" loss random {netem.loss_fraction * 100:.8f}%" if netem.loss_fraction else ""
    return f"handle 1: netem limit {netem.limit_packets}{delay}{jitter}{loss}{order}"


def _slots(netem: Netem) -> str:
    """Return the options for ACK bursts. A netem keeps its slots through later changes that name none."""
    return f" {ack_bursts.tc_words(netem)}" if netem.slot_s else ""


def _rate(device: str, neck: Bottleneck) -> str:
    bucket = f"burst {neck.burst_bytes} cburst {neck.burst_bytes}"
    return f"dev {device} parent 2: classid 2:1 htb rate {neck.rate_bps}bit {bucket} quantum 65536"


def _queues(port: Port, topology: Topology) -> str:
    """Plain bits and bytes throughout: to tc, `mbps` is megabytes a second and `kb` is KiB."""
    lines: list[str] = []
    parent = "root"
    if port in ports_of(topology):
        lines += set_up_bypass(port, topology)
        parent = SHAPED_PARENT
    if port.netem:
        lines.append(f"qdisc add dev {port.name} {parent} {_netem(_without_noise(port.netem))}")
        parent = "parent 1:1"
    if has_gate(port, topology):
        lines.append(f"qdisc add dev {port.name} {parent} {gate(port, topology)}")
        parent = GATED_PARENT
    if neck := port.bottleneck:
        lines += [
            f"qdisc add dev {port.name} {parent} handle 2: htb default 1",
            f"class add {_rate(port.name, neck)}",
            f"qdisc add dev {port.name} parent 2:1 handle 3: {tc_words(neck)}",
        ]
    return "".join(line + "\n" for line in lines)
