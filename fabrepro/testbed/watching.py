"""The steps that run watch.py on a node, and what they saw."""

from __future__ import annotations

import pathlib
import re
from functools import cache

from fabrepro.testbed.job import PYTHON, Command, output_of
from fabrepro.testbed.topology import Topology

QUEUE = "backlog"


def sample_queue(topology: Topology, after_s: float, for_s: float) -> list[Command]:
    narrow = (port for link in topology.links for port in link if port.bottleneck)
    return [_watch(QUEUE, port.node, "queue", port.name, f"{after_s:.3f}", f"{for_s:g}") for port in narrow]


def backlogs(folder: pathlib.Path) -> list[tuple[float, int]]:
    """Seconds and bytes."""
    samples = re.findall(r"^(\d+\.\d+) (\d+)$", output_of(folder, QUEUE), re.MULTILINE)
    return [(float(time), int(size)) for time, size in samples]


def time_connections(name: str, node: str, port: int, count: int, within_s: float) -> Command:
    return _watch(name, node, "port", str(port), str(count), f"{within_s:g}")


def time_to_connect(folder: pathlib.Path, name: str) -> float | None:
    found = re.fullmatch(r"\d+\.\d+\n", output_of(folder, name))
    return float(found[0]) if found else None


def _watch(name: str, node: str, *arguments: str) -> Command:
    return Command(name, node, (PYTHON, "-I", "-S", "-", *arguments), _script(), background=True)


@cache
def _script() -> str:
    return pathlib.Path(__file__).with_name("watch.py").read_text()
