"""What a study asks of FABRIC. None of it needs an account."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from fabrepro.errors import BadInput
from fabrepro.testbed.job import Cost
from fabrepro.testbed.topology import Topology

IMAGE = "default_ubuntu_24"
NIC = "NIC_Basic"
DISK_GB = 10
# Finished runs wait on the slice until the controller is back, so the lease outlasts the sweep.
SPARE_HOURS = 24
# FABRIC cuts a longer lease to 14 days, and says nothing.
MOST_HOURS = 14 * 24 - 1

End = tuple[str, str]  # node and port


@dataclass(frozen=True)
class Shape:
    nodes: tuple[str, ...]
    links: tuple[tuple[End, End], ...]
    cores: int
    ram_gb: int

    def ports(self, node: str) -> list[str]:
        return [port for link in self.links for owner, port in link if owner == node]

    def holds(self, other: Shape) -> bool:
        fits = other.cores <= self.cores and other.ram_gb <= self.ram_gb
        return fits and set(other.nodes) <= set(self.nodes) and set(other.links) <= set(self.links)

    def totals(self) -> dict[str, int]:
        """By the names that FABlib gives them in its list of sites."""
        each = {"cores": self.cores, "ram": self.ram_gb, "disk": DISK_GB}
        return {**{name: n * len(self.nodes) for name, n in each.items()}, "nic_basic": 2 * len(self.links)}

    def permissions(self) -> list[str]:
        """The project tags that it needs. VM.NoLimit stands for any of them."""
        return ["VM.NoLimitCPU"] * (self.cores > 2) + ["VM.NoLimitRAM"] * (self.ram_gb > 10)

    def size(self) -> str:
        return f"{self.cores} cores, {self.ram_gb} GB of memory, {DISK_GB} GB of disk"


def shape_of(topologies: Sequence[Topology], costs: Sequence[Cost]) -> Shape:
    """One slice on which every topology can be set up."""
    nodes = dict.fromkeys(node.name for topology in topologies for node in topology.nodes)
    links = dict.fromkeys(((a.node, a.name), (b.node, b.name)) for each in topologies for a, b in each.links)
    for (node, port), uses in Counter(end for link in links for end in link).items():
        if uses > 1:
            cause = f"the experiments join {port} of {node} to different nodes, and a slice is wired once"
            raise BadInput(cause, "Give each topology a study of its own.")
    # 2 GB are left to the system. FABRIC's sizes are powers of two, and above 8 GB they have 4 cores.
    memory_gb = max((cost.memory_bytes for cost in costs), default=0) / 1e9 + 2
    ram_gb = max(8, 1 << math.ceil(math.log2(memory_gb)))
    is_fast = any(topology.path and topology.path.rate_bps > 10e9 for topology in topologies)
    return Shape(tuple(nodes), tuple(links), 4 if is_fast or ram_gb > 8 else 2, ram_gb)


def lease_hours(sweep_s: float) -> int:
    return min(math.ceil(1.25 * sweep_s / 3600) + SPARE_HOURS, MOST_HOURS)
