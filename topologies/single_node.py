"""Build one machine with no network."""

from __future__ import annotations

from fabrepro.study.fields import Cores, Memory
from fabrepro.testbed.roles import Roles
from fabrepro.testbed.topology import Node, Topology


class Settings(Roles):
    cores: Cores = 2
    """Sets the cores of the node on FABRIC. Other machines are used as they are."""
    memory: Memory = 8e9
    """Sets the memory of the node on FABRIC."""


def build(settings: Settings) -> Topology:
    """Return a topology with one node and no links."""
    return Topology((Node("node", cores=settings.cores, memory_bytes=round(settings.memory)),))
