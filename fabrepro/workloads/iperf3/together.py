"""Several flows as one measurement: they start together, and are counted over the same seconds."""

from __future__ import annotations

import pathlib
from collections import Counter
from collections.abc import Iterator

from fabrepro.testbed import shaping
from fabrepro.testbed.job import Command, Read, Step, files_read, output_of
from fabrepro.testbed.topology import Path, Topology
from fabrepro.workloads.iperf3.json_documents import split_documents

FIRST_PORT = 5201
_SOCKETS = ("/proc/self/net/tcp", "/proc/self/net/tcp6")
_ESTABLISHED = "01"


def once_connected(topology: Topology, path: Path, flows: int) -> list[Step]:
    """Loss begins after iperf3's five round trips of set-up, where one lost packet costs a flow a second."""
    wait_s = 5 * (path.rtt_s or path.base_rtt_s) + 0.05 + flows * 8 * 1500 / path.rate_bps
    # Real machines take time to start a program.
    wait_s += (0.2 + 0.02 * flows) * topology.is_real
    return [
        Command("connect", path.sender, ("sleep", f"{wait_s:.3f}")),
        Read("connections", path.receiver, _SOCKETS),
        *shaping.begin_loss(topology),
    ]


def late_starts(flows: int, folder: pathlib.Path) -> Iterator[str]:
    rows = (row.split() for table in files_read(folder, "connections").values() for row in table.splitlines())
    ports = Counter(int(row[1][-4:], 16) for row in rows if row[3:4] == [_ESTABLISHED])
    # Each has a control connection and one for data.
    if late := [str(index + 1) for index in range(flows) if ports[FIRST_PORT + index] < 2]:
        yield f"flow {', '.join(late)} did not start with the others"


def goodput_during(duration_s: float, number: int, folder: pathlib.Path) -> float | None:
    """From the server's count for each second. Its total runs on for as long as that flow takes to end."""
    for document in split_documents(output_of(folder, f"server{number}")):
        if isinstance(document, dict):
            sums = [each["sum"] for each in document.get("intervals", ()) if "sum" in each]
            during = [each for each in sums if each["start"] < duration_s - 0.5]
            if during and abs(during[-1]["end"] - duration_s) < 0.02 * duration_s + 0.1:
                return float(8 * sum(each["bytes"] for each in during) / during[-1]["end"])
    return None
