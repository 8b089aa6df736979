"""The steps that set a topology's queues up and read them back."""

from __future__ import annotations

from dataclasses import replace

from fabrepro.testbed import ack_bursts, bypass, outages
from fabrepro.testbed.job import Command, Read, Step
from fabrepro.testbed.queues import tc_words
from fabrepro.testbed.topology import Bottleneck, Netem, Path, Port, Topology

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
            if new in bypass.ports_of(after):
                lines.append(f"qdisc change {bypass.queue(new)}\n")
        if new.bottleneck and new.bottleneck != old.bottleneck and not outages.is_stopped(new):
            lines.append(f"class change {_rate(new.name, new.bottleneck)}\n")
        if outages.is_stopped(new) != outages.is_stopped(old):
            lines.append(f"qdisc change dev {new.name} {outages.gate(new, after)}\n")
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
    if port in bypass.ports_of(topology):
        lines += bypass.set_up(port, topology)
        parent = bypass.SHAPED_PARENT
    if port.netem:
        lines.append(f"qdisc add dev {port.name} {parent} {_netem(_without_noise(port.netem))}")
        parent = "parent 1:1"
    if outages.has_gate(port, topology):
        lines.append(f"qdisc add dev {port.name} {parent} {outages.gate(port, topology)}")
        parent = outages.GATED_PARENT
    if neck := port.bottleneck:
        lines += [
            f"qdisc add dev {port.name} {parent} handle 2: htb default 1",
            f"class add {_rate(port.name, neck)}",
            f"qdisc add dev {port.name} parent 2:1 handle 3: {tc_words(neck)}",
        ]
    return "".join(line + "\n" for line in lines)
