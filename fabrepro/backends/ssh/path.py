"""Measure the unshaped path, before any run."""

from __future__ import annotations

import json
import secrets
import shutil
from dataclasses import replace
from pathlib import Path

from fabrepro.backends.ssh.lease import Hosts
from fabrepro.errors import Failure
from fabrepro.study.units import show
from fabrepro.testbed.job import Command, Cost, Job, Wait, Wiring, output_of
from fabrepro.testbed.readback import measured_rtt
from fabrepro.testbed.topology import Topology

_IP_AND_ICMP_BYTES = 28
_ROOMY = f"4096 {1 << 20} {128 << 20}"


def measure(lease: Hosts, topology: Topology, wiring: Wiring, mtu: int, scratch: Path) -> Wiring:
    """`topology` is fitted, and `mtu` is the smaller of the two ends'."""
    path = topology.path
    if path is None:
        return wiring
    address, size = path.receiver_address, str(mtu - _IP_AND_ICMP_BYTES)
    # Several streams, and not their first seconds, so that slow start does not pass for the path's limit.
    client = ("iperf3", "-c", address, "-J", "-P", "4", "-O", "1", "-t", "3", "--connect-timeout", "10000")
    steps = (
        Command("ping", path.sender, ("ping", "-n", "-q", "-c", "20", "-i", "0.05", "-w", "20", address)),
        Command(
            "full", path.sender, ("ping", "-n", "-q", "-c", "1", "-w", "5", "-M", "do", "-s", size, address)
        ),
        Command(
            "server", path.receiver, ("iperf3", "-s", "-1", "-B", address), background=True, listens_on=5201
        ),
        Command("client", path.sender, client, background=True),
        Wait(),
    )
    sysctls = {
        node: {"net.ipv4.tcp_rmem": _ROOMY, "net.ipv4.tcp_wmem": _ROOMY}
        for node in (path.sender, path.receiver)
    }
    job = Job(f"path-{secrets.token_hex(4)}", 0, Topology(topology.nodes), sysctls, steps, 70, Cost(6))
    lease.announce([job])
    [(_, outcome)] = lease.execute([job], scratch)
    folder = scratch / job.key
    rtt, said = measured_rtt(folder), output_of(folder, "client")
    busy = output_of(folder, "server", "err").strip()
    shutil.rmtree(folder)

    if outcome.fault or rtt is None:
        raise Failure(f"{path.sender} cannot reach {path.receiver}: {outcome.fault or 'ping has no answer'}")
    if outcome.exit_statuses["full"]:
        way_out = "Give every device on the path the same MTU, or lower it on the sender and receiver."
        raise Failure(f"the path does not carry packets of {mtu} bytes, which its ends would send", way_out)
    if "unable to start listener" in busy:
        raise Failure(f"port 5201 is taken on {path.receiver}", "Stop the iperf3 service there.")
    try:
        capacity = float(json.loads(said[said.find("{") :])["end"]["sum_received"]["bits_per_second"])
    except (ValueError, KeyError):
        way_out = f"A firewall on {path.receiver} must admit TCP ports 5201 to 5264 on the experiment's link."
        raise Failure(f"iperf3 gets nothing from {path.sender} to {path.receiver}", way_out) from None
    return replace(wiring, base_rtt_s=rtt, capacity_bps=capacity, mtu_bytes=mtu)


def describe(wiring: Wiring) -> str:
    rtt, rate = show(wiring.base_rtt_s, "time", 3), show(wiring.capacity_bps, "rate", 3)
    return f"RTT {rtt}, goodput {rate}, MTU {wiring.mtu_bytes} bytes"
