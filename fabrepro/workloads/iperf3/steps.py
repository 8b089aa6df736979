"""The job for one iperf3 run."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator

from fabrepro.testbed.ack_bursts import with_ack_bursts
from fabrepro.testbed.job import Command, Cost, Facts, Job
from fabrepro.testbed.topology import Path, Topology
from fabrepro.workloads.common import frame
from fabrepro.workloads.iperf3 import control, together, transfers, windows
from fabrepro.workloads.iperf3.paths import drawn, way_of
from fabrepro.workloads.iperf3.settings import Group, Settings

_BLOCK_BYTES = 1 << 20
# A datagram carries as much as a TCP segment does.
_HEADER_BYTES = 66
_UDP_SOCKET_BYTES = 4 << 20
# Time for the control connection's messages, each of which may be lost again and again.
_GRACE_S = 900


def _widest(topology: Topology) -> Path:
    """It sizes every socket, since in the lab some limits hold for all nodes at once."""
    return max(topology.paths, key=lambda path: path.pipe_bytes)


def cost(settings: Settings, topology: Topology) -> Cost:
    path, flows = _widest(topology), max(1, settings.flow_count)
    directions = {group.flow.direction for group in settings.groups if group.flow.cc}
    frames = len(directions) * path.most_bps / 8 / topology.frame_bytes * settings.duration
    # An offloaded burst grows with its flow's rate. The figures are fitted to the lab's times.
    burst = min(max(path.most_bps / flows / 8 / topology.frame_bytes / 400, 1), 20) if topology.offload else 1
    # One flow may fill both its sockets. The others' data is not copied, but each packet of it takes room.
    others = (
        (flows - 1)
        * max(_sending_bytes(path), round(2 * (settings.window or 0)))
        // (16 if topology.offload else 2)
    )
    memory = 2 * _socket_bytes(settings, path) + others + 2 * path.pipe_bytes + (8 << 20) * flows
    # Small files take a block each, both ends log every interval, and the queue has its samples.
    logs = settings.duration / settings.interval * (600 * flows + 450 * len(settings.groups))
    disk = 4096 * (5 * len(topology.nodes) + 2 * len(settings.groups)) + logs + 120 * settings.duration
    arrivals = sum(map(settings.arrivals, settings.transfers))
    sized = sum((group.flow.size or 0) * settings.arrivals(group) for group in settings.transfers)
    datagrams = (
        sum(g.count * (g.flow.udp or 0) / 8 * settings.duration for g in settings.groups)
        / topology.frame_bytes
    )
    # Each datagram takes several system calls, and so does each flow of a fixed size.
    packets = frames / burst + 25 * datagrams + 300 * arrivals + 2 * sized / topology.frame_bytes
    memory += min(2 * round(sized), 1 << 30) + (32 << 20) * len(settings.transfers)
    beside = frame.cost_beside(settings, topology)
    disk += (
        beside.disk_bytes
        + 50 * arrivals
        + 30 * flows * settings.duration / (settings.tcp_period_s or math.inf)
    )
    return Cost(settings.duration, packets + beside.packets, memory + beside.memory_bytes, round(disk))


def job(key: str, seed: int, settings: Settings, topology: Topology, facts: Facts) -> Job:
    topology = control.with_bypass(settings, with_ack_bursts(drawn(settings, topology, seed), seed))
    path = _widest(topology)
    clients = {group.number: _client(group, settings, topology, facts, seed) for group in settings.groups}
    drain_s = 8 * path.pipe_bytes / path.rate_bps
    traffic = frame.Traffic(
        time_limit_s=settings.duration + 20 * drain_s + _GRACE_S,
        sysctls=_sysctls(settings, path, topology.is_real),
        servers=[
            *_servers(settings, topology, facts),
            *(transfers.server(g, topology) for g in settings.transfers),
        ],
        launches=list(together.launches(settings, topology, clients)),
        timed=[
            *windows.probes(settings, topology),
            *control.rescues(settings, topology),
            *(transfers.client(group, settings, topology, facts, seed) for group in settings.transfers),
        ],
        needs_counters=settings.has_udp,
    )
    return frame.job(key, seed, settings, topology, facts, traffic, cost(settings, topology))


def _servers(settings: Settings, topology: Topology, facts: Facts) -> Iterator[Command]:
    found = re.search(r"3\.(\d+)", facts.tools["iperf3"])
    version = int(found[1]) if found else 0
    # From 3.10 a server gives up after two silent minutes, but a stall is a measurement.
    patience = ("--rcv-timeout", "86400000") if version >= 10 else ()
    widest = _widest(topology)
    # A receiver that reads rarely must not become the limit where the study set a small window.
    roomy = _socket_bytes(settings, widest) >= _ample_socket_bytes(settings, widest)
    roomy &= not any(re.search("mem|rcvbuf|win", name) for _, name, _ in topology.sysctls)
    # From 3.16 each stream has a thread, whose reads cannot be timed to the intervals.
    period_s = _drain_period_s(settings, widest) if version < 16 else _least_drain_period_s(settings)
    for group in settings.groups:
        path = way_of(group, topology)
        # Not on the management address, which may be public.
        bound = ("-B", path.receiver_address) if topology.is_real else ()
        yield Command(
            group.server,
            path.receiver,
            (
                "iperf3",
                "-s",
                "-1",
                "-J",
                "-i",
                f"{settings.interval:g}",
                "-p",
                str(group.port),
                *patience,
                *bound,
            ),
            background=True,
            listens_on=group.port,
            drain_every_s=period_s if roomy and not group.flow.udp else 0.0,
            drain_at_first=(settings.duration - 1, _early_drain_period_s(settings, widest)),
        )


def _client(group: Group, settings: Settings, topology: Topology, facts: Facts, seed: int) -> Command:
    path = way_of(group, topology)
    # Each stream fills a block of its own at the start, which for many costs more than large writes save.
    block_bytes = max(_BLOCK_BYTES // settings.flow_count, _BLOCK_BYTES // 8)
    argv = ["iperf3", "-c", path.receiver_address, "-p", str(group.port), "-J"]
    length = [
        "-t",
        f"{settings.duration - group.flow.start:.0f}",
        "-P",
        str(group.count),
        "-i",
        f"{settings.interval:g}",
    ]
    if group.flow.cc:
        argv += ["-C", facts.congestion_controls[group.flow.cc], *length, "-l", str(block_bytes), "-Z"]
        argv += ["-w", f"{settings.window:.0f}"] if settings.window else []
    else:
        payload = topology.frame_bytes - _HEADER_BYTES
        argv += [
            "-u",
            "-b",
            f"{group.flow.udp:.0f}",
            *length,
            "-l",
            str(payload),
            "-w",
            str(_UDP_SOCKET_BYTES),
        ]
    argv += control.client_options(group, settings, topology, seed)
    return Command(group.client, path.sender, tuple(argv), background=True)


def _sysctls(settings: Settings, path: Path, is_real: bool) -> dict[str, str]:
    size = _ample_socket_bytes(settings, path)
    sending = size if settings.is_one_transfer else _sending_bytes(path)
    most = str(max(size, _socket_bytes(settings, path)))
    sysctls = {
        "net.core.rmem_max": most,
        "net.core.wmem_max": most,
        "net.ipv4.tcp_rmem": f"4096 {size} {most}",
        "net.ipv4.tcp_wmem": f"4096 {sending} {most if settings.window else sending}",
        # In pages. By default TCP as a whole may use a tenth of the memory.
        "net.ipv4.tcp_mem": " ".join([str(1 << 24)] * 3),
        "net.ipv4.tcp_no_metrics_save": "1",
    }
    if settings.duration >= 600:
        # TCP gives up on a flow that has been starved for 15 minutes, but a stall is a measurement.
        sysctls["net.ipv4.tcp_retries2"] = "255"
    # These hold for a whole machine, so a real one is spared them unless the run needs them.
    if is_real and not (settings.window or settings.has_udp):
        del sysctls["net.core.rmem_max"], sysctls["net.core.wmem_max"]
    if is_real and settings.flow_count * _socket_bytes(settings, path) <= 64 << 20:
        del sysctls["net.ipv4.tcp_mem"]
    return sysctls


def _least_drain_period_s(settings: Settings) -> float:
    return min(settings.duration / 1000, 0.05)


def _drain_period_s(settings: Settings, path: Path) -> float:
    """iperf3's total misses the last period. Its intervals end on a read, and so miss nothing."""
    least = _least_drain_period_s(settings)
    if settings.is_one_transfer:
        return least
    return max(least, min(settings.interval / 4, 8 * (8 << 20) / path.most_bps))


def _early_drain_period_s(settings: Settings, path: Path) -> float:
    """Only the last period counts against a total, so the others are as long as the socket has room for."""
    room = _socket_bytes(settings, path) - 4 * path.pipe_bytes
    return round(min(settings.interval / 4, room / path.most_bps), 6) if path.bottleneck else 0.0


def _ample_socket_bytes(settings: Settings, path: Path) -> int:
    """Twice the pipe, for recovery, and twice that, since Linux counts its own overhead in a buffer."""
    unread = path.most_bps / 8 * _drain_period_s(settings, path) if path.bottleneck else 0
    return min(max(round(4 * path.pipe_bytes + 8 * unread), 8 << 20), 2**31 - 1)


def _sending_bytes(path: Path) -> int:
    """Senders keep their sockets full, so many of them get no more than the path needs."""
    return min(max(4 * path.pipe_bytes, 8 << 20), 2**31 - 1)


def _socket_bytes(settings: Settings, path: Path) -> int:
    # Linux doubles what a program asks for.
    return round(2 * settings.window) if settings.window else _ample_socket_bytes(settings, path)
