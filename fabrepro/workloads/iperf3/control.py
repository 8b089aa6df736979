"""Keep iperf3's own messages out of the bottleneck's queue and loss, where those could defeat them.

iperf3 sends the greeting of a UDP stream only once, and its server gives up 40 s after a test should have
ended. So the control connection and those greetings bypass the bottleneck. Two things still pass through it:

- The handshake of a TCP flow that joins others, since it gives the flow its first RTT.
- The message that ends a test, so that the receiver counts the data that is queued ahead of it. If it has
  not arrived after a while, TCP's next attempt takes the bypass.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from fabrepro.testbed import bypass, watching
from fabrepro.testbed.job import Command
from fabrepro.testbed.topology import Filter, Topology
from fabrepro.workloads.iperf3 import together
from fabrepro.workloads.iperf3.paths import way_of
from fabrepro.workloads.iperf3.settings import MOST_FLOWS, Group, Settings

# The filters' priorities. The first filter that matches decides.
_HANDSHAKE, _DATA, _END, _CONTROL = 1, 2, 3, 4
_TCP, _UDP = "ip protocol 6 0xff", "ip protocol 17 0xff"
_SYN = "u8 2 2 at 33"
_SSH_PORT = 22
# Data connections come from these ports. They lie below the ones that Linux gives to a control connection.
_FIRST_DATA_PORT, _DATA_PORTS = 0x6000, 0x1000
# The IP and TCP headers, with timestamps and without.
_HEADER_BYTES = (52, 40)
_COOKIE_BYTES, _END_BYTES, _GREETING_PACKET_BYTES = 37, 1, 32
# TCP doubles its wait each time, so its next attempt comes within the server's 40 s.
_END_PATIENCE_S = 15
# Up to these, a lone flow's messages get through by themselves.
_MAX_LOSS = 0.05
_MAX_DRAIN_S = 4


def with_bypass(settings: Settings, topology: Topology) -> Topology:
    """Add the filters, if the run needs them. The data flows meet the same path either way."""
    if not _needs_bypass(settings, topology):
        return topology
    filters = [each for group in settings.groups for each in _filters(group, settings, topology)]
    for end in ("sport", "dport"):
        data = f"ip {end} {_FIRST_DATA_PORT} {0x10000 - _DATA_PORTS:#x}"
        filters.append(Filter(_DATA, (data, _TCP), bypasses=False))
        # The first host starts the others' programs over these links. A user's command may use SSH for data.
        if topology.is_real and not settings.commands:
            filters.append(Filter(_CONTROL, (f"ip {end} {_SSH_PORT} 0xffff", _TCP), bypasses=True))
    return replace(topology, filters=tuple(filters))


def client_options(group: Group, settings: Settings, topology: Topology, seed: int) -> list[str]:
    """Return the options by which the filters tell a group's data from its control connection."""
    if not topology.filters or group.flow.udp:
        return []
    # On a real host, sockets of the last run may still hold their ports.
    block = seed % (_DATA_PORTS // MOST_FLOWS) * MOST_FLOWS
    earlier = sum(each.count for each in settings.groups if each.number < group.number)
    return ["--cport", str(_FIRST_DATA_PORT + block + earlier)]


def rescues(settings: Settings, topology: Topology) -> Iterator[watching.Timed]:
    """Yield the programs that let a test's last message take the bypass, once it is overdue."""
    ports = bypass.ports_of(topology)

    def rescue(node: str) -> watching.Timed:
        batch = bypass.remove_filters([port for port in ports if port.node == node], _END)
        at_s = settings.duration + _END_PATIENCE_S

        def start(after_s: float) -> Command:
            command = watching.on_node(f"{node}-rescue", node, "events", "{}", "[]", after_s, at_s, batch)
            return replace(command, outlasts=True)

        return start

    return (rescue(node) for node in dict.fromkeys(port.node for port in ports))


def _needs_bypass(settings: Settings, topology: Topology) -> bool:
    loss = max(path.loss_fraction for path in topology.paths)
    necks = [port.bottleneck for port in topology.narrow_ports if port.bottleneck]
    if not settings.groups or not (necks or loss):
        return False
    if topology.events or settings.has_udp or settings.commands or settings.transfers:
        return True
    if any(group.flow.start for group in settings.groups):
        return True
    # Among several flows, one lost packet would already spoil the common start.
    if loss > _MAX_LOSS or (loss and settings.flow_count > 1):
        return True
    return sum(8 * neck.buffer_bytes / neck.rate_bps for neck in necks) > _MAX_DRAIN_S


def _filters(group: Group, settings: Settings, topology: Topology) -> Iterator[Filter]:
    address = way_of(group, topology).receiver_address
    to_server = f"ip dport {group.port} 0xffff", f"ip dst {address}/32"
    from_server = f"ip sport {group.port} 0xffff", f"ip src {address}/32"
    # No data is queued yet when the first flows connect, so the bypass only spares them the loss.
    is_first = group.flow.cc and not together.joins_others(group, settings, topology)
    for way in (to_server, from_server):
        yield Filter(_CONTROL, (*way, _TCP), bypasses=True)
        if group.flow.udp:
            yield Filter(_CONTROL, (*way, _UDP, _length(_GREETING_PACKET_BYTES)), bypasses=True)
        if is_first:
            yield Filter(_HANDSHAKE, (_SYN, *way, _TCP), bypasses=True)
    for header in _HEADER_BYTES:
        yield Filter(_END, (*to_server, _TCP, _length(header + _END_BYTES)), bypasses=False)
        if is_first:
            yield Filter(_HANDSHAKE, (_length(header + _COOKIE_BYTES), *to_server, _TCP), bypasses=True)


def _length(packet_bytes: int) -> str:
    return f"u16 {packet_bytes} 0xffff at 2"
