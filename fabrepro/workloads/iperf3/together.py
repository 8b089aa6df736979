"""Several flows on one clock, which reads 0 when the first servers begin to count."""

from __future__ import annotations

import pathlib
from collections import Counter
from collections.abc import Iterator, Mapping

from fabrepro.testbed import shaping, watching
from fabrepro.testbed.graph import ports_along
from fabrepro.testbed.job import Command, Read, Step, files_read
from fabrepro.testbed.topology import Topology
from fabrepro.workloads.iperf3.paths import path_of
from fabrepro.workloads.iperf3.settings import Group, Settings

_SOCKETS = ("/proc/self/net/tcp", "/proc/self/net/tcp6")
_ESTABLISHED = "01"


def timetable(settings: Settings, topology: Topology, clients: Mapping[int, Command]) -> Iterator[Step]:
    """The clients in their turns, with what watches them."""
    launches = [
        (
            g.flow.start - _lead_s(g, settings, topology),
            g.client,
            _launch(g, clients[g.number], settings, topology),
        )
        for g in settings.groups
    ]
    if settings.flow_count > 1:
        launches.append((_all_connected_s(settings, topology), "connect", _once_connected(topology)))
    launches.sort(key=lambda launch: launch[0])
    now_s = launches[0][0]
    yield from watching.sample_queue(topology, -now_s, settings.duration)
    for at_s, name, steps in launches:
        if at_s - now_s >= 0.001:
            yield Command(f"{name}-turn", topology.paths[0].sender, ("sleep", f"{at_s - now_s:.3f}"))
            now_s = at_s
        yield from steps


def began_s(group: Group, settings: Settings, topology: Topology, folder: pathlib.Path) -> float | None:
    if not _joins_others(group, settings, topology):
        return 0.0
    took_s = watching.time_to_connect(folder, f"{group.server}-connected")
    return None if took_s is None else group.flow.start - _lead_s(group, settings, topology) + took_s


def late_starts(settings: Settings, topology: Topology, folder: pathlib.Path) -> Iterator[str]:
    read = (files_read(folder, shaping.of_path("connections", path, topology)) for path in topology.paths)
    rows = (row.split() for tables in read for table in tables.values() for row in table.splitlines())
    ports = Counter(int(row[1][-4:], 16) for row in rows if row[3:4] == [_ESTABLISHED])
    for group in settings.groups:
        start_s = group.flow.start
        # Each has a control connection too.
        if not _joins_others(group, settings, topology) and ports[group.port] <= group.count:
            yield f"{group} did not start with the others"
        elif (began := began_s(group, settings, topology, folder)) is None:
            yield f"{group} was not seen to start"
        elif began - start_s > settings.most_lateness * (settings.duration - start_s):
            yield f"{group} started at {began:.1f} s, not at {start_s:g} s"


def _joins_others(group: Group, settings: Settings, topology: Topology) -> bool:
    """Then it connects through their queue, so its start cannot be foreseen and is measured."""
    return bool(group.flow.start) or _lead_s(group, settings, topology) < _set_up_s(group, topology)


def _lead_s(group: Group, settings: Settings, topology: Topology) -> float:
    """How long before its start time a group's client is run."""
    peers = [each for each in settings.groups if each.flow.start == group.flow.start]
    return min(_set_up_s(each, topology) for each in (peers if settings.align == "clients" else [group]))


def _launch(group: Group, client: Command, settings: Settings, topology: Topology) -> list[Step]:
    if not _joins_others(group, settings, topology):
        return [client]
    name, receiver = f"{group.server}-connected", path_of(group, topology).receiver
    within_s = settings.duration - group.flow.start + _set_up_s(group, topology)
    return [watching.time_connections(name, receiver, group.port, group.count + 1, within_s), client]


def _once_connected(topology: Topology) -> list[Step]:
    """Loss begins after iperf3's set-up, where one lost packet costs a flow a second."""
    names = {shaping.of_path("connections", path, topology): path.receiver for path in topology.paths}
    return [*(Read(name, node, _SOCKETS) for name, node in names.items()), *shaping.begin_loss(topology)]


def _all_connected_s(settings: Settings, topology: Topology) -> float:
    first = [group for group in settings.groups if not group.flow.start]
    wait_s = max(_rtt_s(group, topology) for group in first) + 0.05
    wait_s += settings.flow_count * 8 * 1500 / topology.paths[0].rate_bps
    # Real machines take time to start a program.
    return wait_s + (0.2 + 0.02 * settings.flow_count) * topology.is_real


def _set_up_s(group: Group, topology: Topology) -> float:
    """From the start of a client until its server's clock runs. Its streams connect one after another."""
    bursts = (port.netem.slot_s for port in ports_along(path_of(group, topology), topology) if port.netem)
    return (3 + group.count) * (_rtt_s(group, topology) + sum(bursts) / 2)


def _rtt_s(group: Group, topology: Topology) -> float:
    path = path_of(group, topology)
    return path.rtt_s or path.base_rtt_s
