"""A network as a builder describes it."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

SETUP = "set-up "
ETHERNET_BYTES = 14
FRAME_BYTES = 1500 + ETHERNET_BYTES


@dataclass(frozen=True)
class Bottleneck:
    rate_bps: int
    buffer_bytes: int
    burst_bytes: int
    # By tc's names, in base units.
    queue: str = "bfifo"
    options: tuple[tuple[str, float], ...] = ()
    marks_ecn: bool = False


@dataclass(frozen=True)
class Netem:
    delay_s: float
    loss_fraction: float
    limit_packets: int
    # Packets wait for a slot and leave together. Slots are up to this far apart, at random.
    slot_s: float = 0.0
    jitter_s: float = 0.0
    # No packet overtakes another, however the delay changes.
    keeps_order: bool = False
    # Its delay makes up the path's RTT, and follows a change of that.
    holds_rtt: bool = False
    # Rare gaps between slots are longer than `slot_s`, up to this.
    stall_s: float = 0.0


@dataclass(frozen=True)
class Port:
    """One end of a link. Packets that leave it pass the netem, then the bottleneck."""

    node: str
    name: str
    address: str  # in a /24 that it shares with the link's other ends
    netem: Netem | None = None
    bottleneck: Bottleneck | None = None
    # The bottleneck is that of the way back, from the receivers.
    is_back: bool = False


# A cable has two ends, and a switched network more.
Link = tuple[Port, ...]


@dataclass(frozen=True)
class Node:
    name: str
    routes: tuple[tuple[str, str], ...] = ()  # (subnet, gateway)
    forwards: bool = False
    # For a testbed that makes its nodes: at which of the slice's sites, and at least how large.
    site: int = 0
    cores: int = 0
    memory_bytes: int = 0
    # Where there are too few hosts, the topology does without it.
    is_spare: bool = False


@dataclass(frozen=True)
class Path:
    """The way from a sender to a receiver, as the study asked for it."""

    sender: str
    receiver: str
    receiver_address: str
    # None leaves the real path as it is.
    rtt_s: float | None
    loss_fraction: float
    bottleneck: Bottleneck | None
    # Of the unshaped path, where it was measured.
    base_rtt_s: float = 0.0
    capacity_bps: float = 0.0
    # What events, or a queue on the way back, can make of it.
    peak_rate_bps: float = 0.0
    more_rtt_s: float = 0.0

    @property
    def rate_bps(self) -> float:
        return self.bottleneck.rate_bps if self.bottleneck else self.capacity_bps

    @property
    def most_bps(self) -> float:
        return max(self.rate_bps, self.peak_rate_bps)

    @property
    def pipe_bytes(self) -> int:
        """The BDP and the buffer. A real path's own buffer is taken to be another BDP."""
        rtt_s = (self.rtt_s or self.base_rtt_s) + self.more_rtt_s
        bdp = self.most_bps * rtt_s / 8
        return round(bdp + (self.bottleneck.buffer_bytes if self.bottleneck else bdp))


@dataclass(frozen=True)
class Event:
    """The path from a moment on."""

    at_s: float
    bottleneck: Bottleneck
    back: Bottleneck
    # Against the RTT that each path began with.
    more_rtt_s: float
    loss_fraction: float


@dataclass(frozen=True)
class Setup:
    """What a study has installed on a real host, by the names of its files."""

    node: str
    kernel: tuple[str, ...] = ()
    module: str = ""
    module_file: str = ""
    playbook: str = ""
    variables: tuple[tuple[str, str], ...] = ()

    @property
    def files(self) -> list[str]:
        return [name for name in (*self.kernel, self.module_file, self.playbook) if name]


@dataclass(frozen=True)
class Filter:
    """A u32 filter that says whether a packet bypasses the loss and the queue of every port."""

    # Lower ones are tried first.
    priority: int
    matches: tuple[str, ...]
    bypasses: bool


@dataclass(frozen=True)
class Topology:
    nodes: tuple[Node, ...]
    links: tuple[Link, ...] = ()
    path: Path | None = None
    offload: bool = True
    # Fitted to real machines, which have other traffic and other work.
    is_real: bool = False
    # Those of further senders, which share the first one's bottleneck.
    other_paths: tuple[Path, ...] = ()
    # The study turned it on, so no workload turns it off.
    keeps_offload: bool = False
    # What the way back gets once it is shaped.
    back: Bottleneck | None = None
    # 0 leaves the devices' own.
    mtu_bytes: int = 0
    events: tuple[Event, ...] = ()
    # Each a node, a sysctl or the path of a module's parameter, and its value.
    sysctls: tuple[tuple[str, str, str], ...] = ()
    setups: tuple[Setup, ...] = ()
    # Without any, the ports have no bypass.
    filters: tuple[Filter, ...] = ()

    @property
    def frame_bytes(self) -> int:
        return self.mtu_bytes + ETHERNET_BYTES if self.mtu_bytes else FRAME_BYTES

    @property
    def installed(self) -> tuple[Setup, ...]:
        """The set-ups that take the study's files, and so outlast a run."""
        return tuple(each for each in self.setups if each.files)

    @property
    def setup_needs(self) -> frozenset[str]:
        """A name for those, as one of a cell's needs."""
        if not self.installed:
            return frozenset()
        return frozenset([SETUP + hashlib.sha256(repr(self.installed).encode()).hexdigest()[:8]])

    @property
    def sources(self) -> list[str]:
        """The ends that data may leave."""
        return (
            self.ends if any(port.is_back for port in self.narrow_ports) else [p.sender for p in self.paths]
        )

    @property
    def narrow_ports(self) -> list[Port]:
        return [port for link in self.links for port in link if port.bottleneck]

    @property
    def paths(self) -> tuple[Path, ...]:
        return (self.path, *self.other_paths) if self.path else ()

    @property
    def ends(self) -> list[str]:
        return list(dict.fromkeys(node for path in self.paths for node in (path.sender, path.receiver)))

    def ports(self, node: str) -> list[Port]:
        return [port for link in self.links for port in link if port.node == node]

    def address(self, node: str) -> str:
        return next((port.address for port in self.ports(node)), "127.0.0.1")

    def with_ports(self, changed: Mapping[Port, Port]) -> Topology:
        return replace(self, links=tuple(tuple(changed.get(p, p) for p in link) for link in self.links))

    def with_paths(self, paths: Iterable[Path]) -> Topology:
        first, *others = paths
        return replace(self, path=first, other_paths=tuple(others))


# MERGED: The cores and GPUs that machines have, and those that a run takes.
# The need of a run on GPUs.
GPU = "gpu"
HOW_TO_GET_GPUS = "Use a machine with NVIDIA GPUs, and name a build for them with --program lmp=PATH."


@dataclass(frozen=True)
class Demand:
    ranks: int
    threads: int = 1
    # On the first node, which then has all the ranks.
    gpus: int = 0

    @property
    def cores(self) -> int:
        return self.ranks * self.threads


@dataclass(frozen=True)
class Capacity:
    cores: Mapping[str, int]  # by node
    gpus: int = 0

    def of(self, topology: Topology) -> dict[str, int]:
        """The cores of those of its nodes that are there."""
        return {node.name: self.cores[node.name] for node in topology.nodes if node.name in self.cores}

    def place(self, demand: Demand, topology: Topology) -> dict[str, int]:
        """Ranks by node, each filled before the next. Those that do not fit are left out."""
        placed: dict[str, int] = {}
        for node, cores in list(self.of(topology).items())[: 1 if demand.gpus else None]:
            if ranks := min(cores // demand.threads, demand.ranks - sum(placed.values())):
                placed[node] = ranks
        return placed

    def holds(self, demand: Demand, topology: Topology) -> bool:
        return demand.gpus <= self.gpus and sum(self.place(demand, topology).values()) == demand.ranks

    def __str__(self) -> str:
        cores = sum(self.cores.values())
        gpus = f" and {self.gpus} GPU{'s' * (self.gpus > 1)}" * bool(self.gpus)
        return f"{cores} core{'s' * (cores > 1)}{gpus}" + f" on {len(self.cores)} nodes" * (
            len(self.cores) > 1
        )
