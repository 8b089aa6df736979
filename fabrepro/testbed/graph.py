"""Treat a topology as a graph: build it from links, route it, and merge several."""

from __future__ import annotations

import ipaddress
import math
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import pairwise

from fabrepro.core.errors import BadInput
from fabrepro.testbed.settings import Shaping
from fabrepro.testbed.topology import FRAME_BYTES, Link, Node, Path, Port, Topology

# MERGED: A topology as a graph: routes, the way that a path takes, and several topologies on one set of machines.
Way = tuple[Link, ...]


def ways_from(start: str, links: Sequence[Link]) -> dict[str, Way]:
    """The links that lead to each node, the nearest node first."""
    ways: dict[str, Way] = {start: ()}
    reached = [start]
    for node in reached:
        for link in (link for link in links if any(port.node == node for port in link)):
            for port in (port for port in link if port.node not in ways):
                ways[port.node] = (*ways[node], link)
                reached.append(port.node)
    return ways


def ports_along(path: Path, topology: Topology) -> list[Port]:
    return [port for link in ways_from(path.sender, topology.links)[path.receiver] for port in link]


def with_rtts(topology: Topology, rtts_s: Mapping[str, float]) -> Topology:
    """With other RTTs from some senders. Each path's own delays share the change."""
    if not rtts_s:
        return topology
    changed: dict[Port, Port] = {}
    for path in (path for path in topology.paths if path.sender in rtts_s):
        delays = {p: p.netem for p in ports_along(path, topology) if p.netem and p.netem.holds_rtt}
        more_s = rtts_s[path.sender] - (path.rtt_s or 0)
        packets = 4 * math.ceil(max(more_s, 0) * path.rate_bps / 8 / FRAME_BYTES)
        for port, netem in delays.items():
            delay_s = max(0.0, round(netem.delay_s + more_s / len(delays), 6))
            longer = replace(netem, delay_s=delay_s, limit_packets=netem.limit_packets + packets)
            changed[port] = replace(port, netem=longer)
    paths = (replace(path, rtt_s=rtts_s.get(path.sender, path.rtt_s)) for path in topology.paths)
    return topology.with_ports(changed).with_paths(paths)


def routed(names: Sequence[str], links: Sequence[Link]) -> tuple[Node, ...]:
    """Nodes that can each reach every other."""
    return _routed(tuple(names), _unshaped(links))


def merged(topologies: Sequence[Topology]) -> Topology:
    """The nodes and links that carry any one of them, without queues."""
    nodes: dict[str, Node] = {}
    links: dict[tuple[str, str], Link] = {}
    for own_nodes, own_links in dict.fromkeys((each.nodes, _unshaped(each.links)) for each in topologies):
        for node in own_nodes:
            nodes[node.name] = _both(nodes.get(node.name, node), node)
        for link in own_links:
            # A switched network may have more nodes in one experiment than in another.
            shared = {links[end] for port in link if (end := (port.node, port.name)) in links}
            widest = max((*shared, link), key=len)
            if any(not set(each) <= set(widest) for each in (*shared, link)):
                raise _wired_once(link[0].node)
            links |= {(port.node, port.name): widest for port in widest}
    joined = tuple(dict.fromkeys(links.values()))
    order = ways_from(next(iter(nodes)), joined)
    if apart := nodes.keys() - order.keys():
        raise _wired_once(min(apart))
    paths = {
        path.sender: Path(path.sender, path.receiver, path.receiver_address, None, 0.0, None)
        for each in topologies
        for path in each.paths
    }
    first, *others = paths.values() or (None,)
    return Topology(
        tuple(nodes[name] for name in order), joined, first, other_paths=tuple(filter(None, others))
    )


def within(topology: Topology, present: Collection[str]) -> Topology:
    """Without the spare nodes that are absent."""
    absent = {node.name for node in topology.nodes if node.is_spare and node.name not in present}
    if not absent:
        return topology
    links = (tuple(port for port in link if port.node not in absent) for link in topology.links)
    return replace(
        topology,
        nodes=tuple(node for node in topology.nodes if node.name not in absent),
        links=tuple(link for link in links if len(link) > 1),
        path=None if absent.intersection(topology.ends) else topology.path,
        sysctls=tuple(each for each in topology.sysctls if each[0] not in absent),
    )


def _both(one: Node, other: Node) -> Node:
    if one.site != other.site:
        raise _wired_once(one.name)
    return replace(
        one,
        routes=tuple(dict.fromkeys((*one.routes, *other.routes))),
        cores=max(one.cores, other.cores),
        memory_bytes=max(one.memory_bytes, other.memory_bytes),
    )


def _wired_once(node: str) -> BadInput:
    cause = f"the study's topologies join '{node}' in different ways, and real machines are wired once"
    return BadInput(cause, "Run one topology at a time with --where, each into its own --out.")


def _unshaped(links: Sequence[Link]) -> tuple[Link, ...]:
    return tuple(tuple(Port(port.node, port.name, port.address) for port in link) for link in links)


# A sweep's thousands of topologies differ only in their queues.
@lru_cache(maxsize=64)
def _routed(names: tuple[str, ...], links: tuple[Link, ...]) -> tuple[Node, ...]:
    nodes = []
    for name in names:
        own = [link for link in links if any(port.node == name for port in link)]
        ways = ways_from(name, links)
        routes = tuple((_subnet(link), _gateway(link, ways)) for link in links if link not in own)
        nodes.append(Node(name, routes, forwards=len(own) > 1))
    return tuple(nodes)


def _subnet(link: Link) -> str:
    return str(ipaddress.ip_interface(f"{link[0].address}/24").network)


def _gateway(target: Link, ways: Mapping[str, Way]) -> str:
    first, second, *_ = (*min((ways[port.node] for port in target), key=len), target)
    return next(port.address for port in first if any(port.node == each.node for each in second))


# MERGED: A topology from a list of links.
Ends = tuple[str, str]
_MAX_LINKS = 100


def network(
    settings: Shaping, links: Sequence[Ends], narrow: Sequence[Ends], pairs: Sequence[Ends]
) -> Topology:
    """A tree of nodes.

    Each of `narrow` is a link, from the senders' side, that gets the settings' bottleneck and loss.
    Each of `pairs` is a sender and a receiver, with the settings' RTT between them.
    """
    cables = list(_cables(links))
    names = list(dict.fromkeys(name for ends in (*pairs[:1], *links) for name in ends))
    if not pairs or not narrow or len(links) > _MAX_LINKS:
        raise ValueError(f"give at least one pair and one narrow link, and at most {_MAX_LINKS} links")
    if len(links) != len(names) - 1 or len(ways_from(names[0], cables)) != len(names):
        raise ValueError("the links must join all nodes, in exactly one way")
    ends = [name for pair in pairs for name in pair]
    degrees = Counter(name for link in links for name in link)
    if end := next((name for name in ends if degrees[name] != 1 or ends.count(name) > 1), None):
        raise ValueError(f"'{end}' must have one link, and be the sender or the receiver of one pair")

    def port(near: str, far: str) -> Port:
        found = [
            own for link in cables for own in link if own.node == near and any(p.node == far for p in link)
        ]
        if near == far or not found:
            raise ValueError(f"there is no link from '{near}' to '{far}'")
        return found[0]

    changed: dict[Port, Port] = {}
    for near, far in narrow:
        if near in ends or (far in ends and degrees[near] > 2):
            raise ValueError(
                f"the narrow link from '{near}' must start at a router, and end at one if links join there"
            )
        changed[port(near, far)] = replace(
            port(near, far), netem=settings.netem(loss=settings.loss), bottleneck=settings.bottleneck
        )
    plain = Topology(
        routed(list(ways_from(names[0], cables)), cables), tuple(cables), offload=settings.has_offload
    )
    paths = [Path(s, r, plain.address(r), settings.rtt, settings.loss, settings.bottleneck) for s, r in pairs]
    for path in paths:
        order = list(dict.fromkeys(each.node for each in _in_order(path, plain)))
        steps = set(pairwise(order))
        if steps.isdisjoint(map(tuple, narrow)) or any((far, near) in steps for near, far in narrow):
            raise ValueError(
                f"the way from '{path.sender}' must take a narrow link, and none against its direction"
            )
        # The whole RTT is applied to acknowledgements, on their last link.
        last = port(order[1], path.sender)
        changed[last] = replace(last, netem=settings.netem(settings.rtt))
    return plain.with_ports(changed).with_paths(paths)


def _cables(links: Sequence[Ends]) -> Iterator[Link]:
    used: Counter[str] = Counter()
    for number, ends in enumerate(links, 1):
        for name in ends:
            if not re.fullmatch("[a-z][a-z0-9_]{0,30}", name) or name in (
                "all",
                "senders",
                "receivers",
                "seed",
                "duration",
            ):
                raise ValueError(f"'{name}' cannot name a node. Use another word in lower case")
        near, far = ends
        yield tuple(
            Port(name, f"data{used[name]}", f"10.10.{number}.{n}") for n, name in enumerate((near, far), 1)
        )
        used.update(ends)


def _in_order(path: Path, topology: Topology) -> list[Port]:
    distances = ways_from(path.sender, topology.links)
    return sorted(ports_along(path, topology), key=lambda port: len(distances[port.node]))
