"""`AFTER FOR DEVICE…` watches whether a real node keeps up, and prints one JSON document.

`queues` has for each device the time, the bytes that wait for its shaper, and the bytes sent so far.
`cores` has for each half second or more the time, and the largest share of it that one core gave to a
hypervisor, that one spent on interrupts, that a thread of iperf3 was runnable, and that one had to wait.
"""

from __future__ import annotations

import contextlib
import json
import os
import random
import socket
import struct
import sys
import time
from pathlib import Path

_GET_QDISC, _DUMP, _DONE, _STATS, _SENT, _QUEUE = 38, 0x301, 3, 7, 1, 3
_BOTTLENECK = 3 << 16
_CORES_EVERY_S = 0.5
_MAX_SAMPLES = 1000
# With these, iperf3 spins between packets however idle the machine is.
_PACED = {"-u", "--udp", "-b", "--bitrate"}


def _attributes(data: bytes) -> dict[int, bytes]:
    attributes = {}
    while len(data) >= 4:
        size, kind = struct.unpack_from("HH", data)
        attributes[kind & 0x3FFF] = data[4:size]
        data = data[max(4, (size + 3) & ~3) :]
    return attributes


def _queues(link: socket.socket) -> dict[int, tuple[int, int]]:
    """Return the waiting and the sent bytes of each bottleneck, by its device's index."""
    link.send(struct.pack("IHHII", 36, _GET_QDISC, _DUMP, 0, 0) + bytes(20))
    counts: dict[int, tuple[int, int]] = {}
    while True:
        data = link.recv(65536)
        while data:
            size, kind = struct.unpack_from("IH", data)
            if kind <= _DONE:
                return counts
            device, handle = struct.unpack_from("iI", data, 20)
            if handle == _BOTTLENECK:
                stats = _attributes(_attributes(data[36:size])[_STATS])
                waiting_bytes = struct.unpack_from("II", stats[_QUEUE])[1]
                counts[device] = waiting_bytes, struct.unpack_from("Q", stats[_SENT])[0]
            data = data[size:]


def _spent_s() -> list[dict[str, float]]:
    """Return the stolen and interrupt time by core, and iperf3's runnable and waiting time by thread."""
    rows = [row.split() for row in Path("/proc/stat").read_text().splitlines()[1:] if row.startswith("cpu")]
    tick_s = 1 / os.sysconf("SC_CLK_TCK")
    runnable, waited = {}, {}
    network = Path("/proc/self/ns/net").stat().st_ino
    for process in (entry for entry in Path("/proc").iterdir() if entry.name.isdecimal()):
        with contextlib.suppress(OSError):
            is_iperf3 = (process / "comm").read_bytes() == b"iperf3\n"
            if not is_iperf3 or (process / "ns/net").stat().st_ino != network:
                continue
            words = (process / "cmdline").read_text(errors="replace").split("\0")
            if _PACED.isdisjoint(word.partition("=")[0] for word in words):
                for thread in (process / "task").iterdir():
                    ran_s, waited_s = (int(ns) / 1e9 for ns in (thread / "schedstat").read_text().split()[:2])
                    runnable[thread.name], waited[thread.name] = ran_s + waited_s, waited_s
    stolen = {row[0]: int(row[8]) * tick_s for row in rows}
    return [stolen, {row[0]: (int(row[6]) + int(row[7])) * tick_s for row in rows}, runnable, waited]


def _watch(after_s: float, for_s: float, devices: list[str]) -> dict[str, object]:
    """Sample the queues and the cores for `for_s` seconds, and return the samples."""
    link = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW)
    zero = time.monotonic() + after_s
    queues: dict[str, list[object]] = {device: [] for device in devices}
    indices = {device: socket.if_nametoindex(device) for device in devices}
    period_s = max(0.005, for_s / _MAX_SAMPLES) if devices else _CORES_EVERY_S / 4
    cores = []
    time.sleep(max(0, zero - time.monotonic()))
    since_s, before = time.monotonic() - zero, _spent_s()
    while (now_s := time.monotonic() - zero) < for_s:
        counts = _queues(link) if devices else {}
        now_s = time.monotonic() - zero
        for device, index in indices.items():
            queues[device].append([round(now_s, 4), *counts[index]])
        if now_s - since_s >= _CORES_EVERY_S:
            after = _spent_s()
            row = [round(now_s, 2)]
            for old, new in zip(before, after):
                rise_s = max((new[key] - old[key] for key in new.keys() & old.keys()), default=0)
                row.append(round(rise_s / (now_s - since_s), 2))
            cores.append(row)
            since_s, before = now_s, after
        # The wait is random, so that the samples cannot keep in step with a flow's bursts.
        time.sleep(period_s * random.uniform(0.2, 1.8))
    return {"queues": queues, "cores": cores}


if __name__ == "__main__":
    print(json.dumps(_watch(float(sys.argv[1]), float(sys.argv[2]), sys.argv[3:]), separators=(",", ":")))
