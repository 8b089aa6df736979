"""Build a sender, a router and a receiver in a line, with an optional fourth node that adds the delay."""

from __future__ import annotations

from typing import Annotated

from pydantic import Field

from fabrepro.testbed.graph import routed
from fabrepro.testbed.settings import Shaping
from fabrepro.testbed.topology import Link, Path, Port, Topology


class Settings(Shaping):
    nodes: Annotated[int, Field(ge=3, le=4)] = 3
    """Sets the number of nodes. With 4, an emulator before the router adds half of the delay each way."""


def build(settings: Settings) -> Topology:
    """Return the line. The bottleneck is the router's port towards the receiver."""
    sender = Port("sender", "data0", "10.10.1.2")
    links: list[Link]
    if settings.nodes == 3:
        links = [(sender, Port("router", "data0", "10.10.1.1", settings.netem(settings.rtt)))]
    else:
        half = settings.netem(settings.rtt and settings.rtt / 2)
        links = [
            (sender, Port("emulator", "data0", "10.10.1.1", half)),
            (Port("emulator", "data1", "10.10.3.2", half), Port("router", "data0", "10.10.3.1")),
        ]
    bottleneck = settings.bottleneck
    shaped = Port("router", "data1", "10.10.2.1", settings.netem(loss=settings.loss), bottleneck)
    links.append((shaped, Port("receiver", "data0", "10.10.2.2")))
    return Topology(
        routed([*(link[0].node for link in links), "receiver"], links),
        tuple(links),
        Path("sender", "receiver", "10.10.2.2", settings.rtt, settings.loss, bottleneck),
        settings.has_offload,
    )
