"""Build a head node and its workers on one switched network, which is not shaped."""

from __future__ import annotations

from typing import Annotated

from pydantic import Field

from fabrepro.study.fields import Cores, Memory
from fabrepro.testbed.roles import Roles
from fabrepro.testbed.topology import Node, Path, Port, Topology


class Settings(Roles):
    workers: Annotated[int, Field(ge=1, le=64)] = 2
    """Sets the number of nodes besides the head."""
    cores: Cores = 2
    """Sets the cores of each node on FABRIC. SSH hosts are used as they are."""
    memory: Memory = 8e9
    """Sets the memory of each node on FABRIC."""
    head_cores: Cores | None = None
    """Sets the cores of the head. The default is `cores`."""
    head_memory: Memory | None = None
    """Sets the memory of the head. The default is `memory`."""


def build(settings: Settings) -> Topology:
    """Return the cluster, with the head as its first node."""
    cores, memory = settings.cores, round(settings.memory)
    nodes = (
        Node("head", cores=settings.head_cores or cores, memory_bytes=round(settings.head_memory or memory)),
        *(
            Node(f"worker{n + 1}", cores=cores, memory_bytes=memory, is_spare=True)
            for n in range(settings.workers)
        ),
    )
    network = tuple(Port(node.name, "data0", f"10.10.1.{n}") for n, node in enumerate(nodes, 1))
    # The network is measured along the path from the head to the first worker.
    return Topology(nodes, (network,), Path("head", "worker1", network[1].address, None, 0.0, None))
