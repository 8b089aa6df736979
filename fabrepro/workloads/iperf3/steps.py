"""The job for one iperf3 run."""

from __future__ import annotations

import re
from collections.abc import Iterator

from fabrepro.testbed import congestion, shaping
from fabrepro.testbed.job import Command, Cost, Facts, Job, Read, Step, Wait, sysctl_path
from fabrepro.testbed.topology import FRAME_BYTES, Path, Topology
from fabrepro.workloads.iperf3 import together
from fabrepro.workloads.iperf3.paths import drawn, path_of
from fabrepro.workloads.iperf3.settings import Group, Settings

_BLOCK_BYTES = 1 << 20
# Time for the control connection's messages, each of which may be lost again and again.
_GRACE_S = 900


def _widest(topology: Topology) -> Path:
    """It sizes every socket, since in the lab some limits hold for all nodes at once."""
    return max(topology.paths, key=lambda path: path.pipe_bytes)


def cost(settings: Settings, topology: Topology) -> Cost:
    path, flows = _widest(topology), settings.flow_count
    frames = path.rate_bps / 8 / FRAME_BYTES * settings.duration
    # An offloaded burst grows with its flow's rate. The figures are fitted to the lab's times.
    burst = min(max(path.rate_bps / flows / 8 / FRAME_BYTES / 400, 1), 20) if topology.offload else 1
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
    return Cost(settings.duration, frames / burst, memory, round(disk))


def job(key: str, seed: int, settings: Settings, topology: Topology, facts: Facts) -> Job:
    topology = shaping.with_ack_bursts(drawn(settings, topology, seed))
    path = _widest(topology)
    sysctls = _sysctls(settings, path, topology.is_real)
    read = (*map(sysctl_path, sysctls), *congestion.FILES)
    clients = {group.number: _client(group, settings, topology, facts) for group in settings.groups}
    steps: list[Step] = [
        *shaping.set_up(topology, with_loss=settings.flow_count == 1),
        *shaping.measure_rtts(topology),
        *shaping.begin_ack_bursts(topology),
        *_servers(settings, topology, facts),
        *together.timetable(settings, topology, clients),
        Wait(),
        *shaping.read_back(topology),
        *(Read(f"{node}-settings", node, read) for node in topology.ends),
    ]
    drain_s = 8 * path.pipe_bytes / path.rate_bps
    time_limit_s = settings.duration + 20 * drain_s + _GRACE_S
    by_node = dict.fromkeys(topology.ends, sysctls)
    return Job(
        key, seed, topology, by_node, tuple(steps), time_limit_s, cost(settings, topology), facts.kernel
    )


def _servers(settings: Settings, topology: Topology, facts: Facts) -> Iterator[Command]:
    found = re.search(r"3\.(\d+)", facts.tools["iperf3"])
    version = int(found[1]) if found else 0
    # From 3.10 a server gives up after two silent minutes, but a stall is a measurement.
    patience = ("--rcv-timeout", "86400000") if version >= 10 else ()
    widest = _widest(topology)
    # A receiver that reads rarely must not become the limit where the study set a small window.
    roomy = _socket_bytes(settings, widest) >= _ample_socket_bytes(settings, widest)
    # From 3.16 each stream has a thread, whose reads cannot be timed to the intervals.
    period_s = _drain_period_s(settings, widest) if version < 16 else _least_drain_period_s(settings)
    for group in settings.groups:
        path = path_of(group, topology)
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
            drain_every_s=period_s if roomy else 0.0,
        )


def _client(group: Group, settings: Settings, topology: Topology, facts: Facts) -> Command:
    path = path_of(group, topology)
    # Each stream fills a block of its own at the start, which for many costs more than large writes save.
    block_bytes = max(_BLOCK_BYTES // settings.flow_count, _BLOCK_BYTES // 8)
    argv = ["iperf3", "-c", path.receiver_address, "-p", str(group.port), "-J"]
    argv += [
        "-C",
        facts.congestion_controls[group.flow.cc],
        "-t",
        f"{settings.duration - group.flow.start:.0f}",
    ]
    argv += ["-P", str(group.count), "-i", f"{settings.interval:g}", "-l", str(block_bytes), "-Z"]
    argv += ["-w", f"{settings.window:.0f}"] if settings.window else []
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
    if is_real and not settings.window:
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
    return max(least, min(settings.interval / 4, 8 * (8 << 20) / path.rate_bps))


def _ample_socket_bytes(settings: Settings, path: Path) -> int:
    """Twice the pipe, for recovery, and twice that, since Linux counts its own overhead in a buffer."""
    unread = path.rate_bps / 8 * _drain_period_s(settings, path) if path.bottleneck else 0
    return min(max(round(4 * path.pipe_bytes + 8 * unread), 8 << 20), 2**31 - 1)


def _sending_bytes(path: Path) -> int:
    """Senders keep their sockets full, so many of them get no more than the path needs."""
    return min(max(4 * path.pipe_bytes, 8 << 20), 2**31 - 1)


def _socket_bytes(settings: Settings, path: Path) -> int:
    # Linux doubles what a program asks for.
    return round(2 * settings.window) if settings.window else _ample_socket_bytes(settings, path)
