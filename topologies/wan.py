"""Build a dumbbell whose halves are at two sites, so that its middle link is a wide-area path."""

from __future__ import annotations

from dataclasses import replace

from fabrepro.testbed.topology import Topology

from . import dumbbell


class Settings(dumbbell.Settings):
    pairs: dumbbell.Pairs = 1
    """Sets the number of senders at the first site. Each has its own receiver at the second site."""


def build(settings: Settings) -> Topology:
    """Return a dumbbell with the right router and the receivers at the second site."""
    topology = dumbbell.build(settings)
    far = {"right", *(path.receiver for path in topology.paths)}
    nodes = tuple(replace(node, site=1 if node.name in far else 0) for node in topology.nodes)
    return replace(topology, nodes=nodes)
