"""The cores and GPUs that machines have, and those that a run takes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from fabrepro.testbed.topology import Topology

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
