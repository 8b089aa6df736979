"""A job as instructions for the guest's first process (native/init.c)."""

from __future__ import annotations

import hashlib
import math
import os
from collections.abc import Iterator
from dataclasses import replace

from fabrepro.backends.lab import host
from fabrepro.testbed import ack_bursts, congestion, tick
from fabrepro.testbed.job import PYTHON, Command, Job, Read, Step, Wait, sysctl_path
from fabrepro.testbed.topology import Node, Port, Topology

# The working folder of a user's commands, in the run's own.
WORK = "work"
_GUEST = ""  # the namespace outside every node
_BACKLOG = "/run/native/backlog"
_TICK_US = round(tick.LAB_TICK_S * 1e6)
_IP_BATCH = ("ip", "-batch", "-")
Instruction = tuple[object, ...]


def preparation(topology: Topology) -> tuple[Command, ...]:
    """Nodes are network namespaces, and links are veth pairs."""
    lines = [f"netns add {node.name}" for node in topology.nodes]
    lines += [f"link add {_device(near)} type veth peer {_device(far)}" for near, far in topology.links]
    return (
        Command("links", _GUEST, _IP_BATCH, "\n".join(lines) + "\n"),
        *(
            Command(f"{node.name}-network", node.name, _IP_BATCH, "\n".join(_network(topology, node)) + "\n")
            for node in topology.nodes
        ),
        # Only senders make bursts, and nothing here merges packets again.
        *(
            Command(f"{port.node}-split", port.node, ("ethtool", "-K", port.name, "tso", "off", "gso", "off"))
            for node in (() if topology.offload else topology.sources)
            for port in topology.ports(node)
        ),
    )


def encode(job: Job, preload: bool) -> bytes:
    words = [word for item in _instructions(job, preload) for word in (len(item), *item)]
    return "".join(f"{word}\0" for word in words).encode()


def _instructions(job: Job, preload: bool) -> Iterator[Instruction]:
    yield "env", "PATH", "/usr/bin:/bin:/usr/sbin:/sbin"
    yield "env", "TMPDIR", "/run"
    yield "env", "TC_LIB_DIR", "/run"
    for name, table in ack_bursts.tables(job.topology).items():
        yield "set", _GUEST, f"/run/{name}", table
    yield "limit", math.ceil(job.time_limit_s)
    for command in preparation(job.topology):
        yield from _step(command)
    # A node's default must be one that the guest as a whole allows.
    if defaults := {own[congestion.DEFAULT] for own in job.sysctls.values() if congestion.DEFAULT in own}:
        yield (
            "set",
            _GUEST,
            sysctl_path("net.ipv4.tcp_allowed_congestion_control"),
            " ".join(sorted(defaults)),
        )
    for node in job.topology.nodes:
        forwarding = {"net.ipv4.ip_forward": "1"} if node.forwards else {}
        for name, value in (forwarding | job.sysctls.get(node.name, {})).items():
            yield "set", node.name, sysctl_path(name), value
    if preload:
        yield "env", "LD_PRELOAD", "/run/native/guest.so"
    # ping floods while the clock is in its first second. After it, a run starts anywhere within a tick.
    yield "pause", 1_000_000 + job.seed % _TICK_US
    running: list[Command] = []
    for step in job.steps:
        if isinstance(step, Wait):
            if any(each.outlasts for each in running):
                running.sort(key=lambda each: each.outlasts)
                yield from (("stop" if each.outlasts else "await", each.name) for each in running)
            running = []
        elif isinstance(step, Command) and step.background:
            running.append(step)
            if preload and step.samples_fifo and step.argv[0] == PYTHON:
                step = replace(step, argv=(_BACKLOG, *step.argv[-4:]), stdin="")
        yield from _step(step)


def _step(step: Step) -> Iterator[Instruction]:
    if isinstance(step, Command):
        name = step.argv[0]
        program = host.python() if name == PYTHON else host.find(name) or name
        yield (
            "start",
            step.name,
            step.node,
            step.stdin,
            " ".join(f"{s * 1e6:.0f}" for s in (step.drain_every_s, *step.drain_at_first)),
            *_as_the_user() * step.is_users,
            program,
            *step.argv[1:],
        )
        if step.listens_on:
            yield "listen", step.node, step.listens_on
        if not step.background:
            yield ("finish",)
    elif isinstance(step, Read):
        yield "read", step.name, step.node, *step.paths
    else:
        yield ("wait",)


def _as_the_user() -> tuple[str, ...]:
    path = os.pathsep.join([os.environ.get("PATH", os.defpath), "/usr/sbin:/sbin"])
    work = f"/run/job/{WORK}"
    unset = ("-u", "LD_PRELOAD", "-u", "TC_LIB_DIR")
    return "/usr/bin/env", "-C", work, *unset, f"PATH={path}", f"HOME={work}", "LC_ALL=C"


def _network(topology: Topology, node: Node) -> Iterator[str]:
    yield "link set lo up"
    for link in topology.links:
        for near, far in (link, link[::-1]):
            if near.node == node.name:
                yield f"address add {near.address}/24 dev {near.name}"
                yield f"link set {near.name} up" + f" mtu {topology.mtu_bytes}" * bool(topology.mtu_bytes)
                # ARP would be delayed and lost like the data.
                yield f"neighbour add {far.address} lladdr {_mac(far)} dev {near.name} nud permanent"
    for subnet, gateway in node.routes:
        yield f"route add {subnet} via {gateway}"


def _device(port: Port) -> str:
    return f"name {port.name} address {_mac(port)} netns {port.node}"


def _mac(port: Port) -> str:
    return "02:" + hashlib.sha256(port.address.encode()).digest()[:5].hex(":")
