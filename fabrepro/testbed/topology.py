"""A network as a builder describes it."""

from __future__ import annotations

from dataclasses import dataclass

FRAME_BYTES = 1514


@dataclass(frozen=True)
class Bottleneck:
    rate_bps: int
    buffer_bytes: int
    burst_bytes: int


@dataclass(frozen=True)
class Netem:
    delay_s: float
    loss_fraction: float
    limit_packets: int
    # Packets wait for a slot and leave together. Slots are up to this far apart, at random.
    slot_s: float = 0.0


@dataclass(frozen=True)
class Port:
    """One end of a link. Packets that leave it pass the netem, then the bottleneck."""

    node: str
    name: str
    address: str  # in a /24 that it shares with the link's other ends
    netem: Netem | None = None
    bottleneck: Bottleneck | None = None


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

    @property
    def rate_bps(self) -> float:
        return self.bottleneck.rate_bps if self.bottleneck else self.capacity_bps

    @property
    def pipe_bytes(self) -> int:
        """The BDP and the buffer. A real path's own buffer is taken to be another BDP."""
        bdp = self.rate_bps * (self.rtt_s or self.base_rtt_s) / 8
        return round(bdp + (self.bottleneck.buffer_bytes if self.bottleneck else bdp))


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

    @property
    def paths(self) -> tuple[Path, ...]:
        return (self.path, *self.other_paths) if self.path else ()

    @property
    def ends(self) -> list[str]:
        return list(dict.fromkeys(node for path in self.paths for node in (path.sender, path.receiver)))

    def ports(self, node: str) -> list[Port]:
        return [port for link in self.links for port in link if port.node == node]
