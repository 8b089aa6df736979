"""Compare the lab with Debian's ns-3, which has its own BBR and CUBIC, on a sample of the grid."""

from __future__ import annotations

import json
import statistics
import subprocess
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks import grid
from benchmarks.measuring import Result, rows
from fabrepro.backends.lab import host
from fabrepro.core.console import say

_MODULES = ("core", "network", "internet", "applications", "point-to-point", "traffic-control")
_LIMIT_S = 300
# ns-3 takes time for every packet, so the faster half of the grid would take it hours. Each of the
# slower rates gets two RTTs, and each of the grid's eight RTTs is used once.
_PATHS = {10e6: (0.005, 0.2), 20e6: (0.01, 0.15), 50e6: (0.025, 0.1), 100e6: (0.075, 0.05)}
SAMPLE = [
    grid.Cell(cc, rate, rtt, buffer)
    for rate, rtts in _PATHS.items()
    for rtt, buffer in zip(rtts, (10_240_000, 102_400), strict=True)
    for cc in ("cubic", "bbr1")
]


def measure(record: Path, work: Path) -> Iterator[Result]:
    """Yield the speed and the agreement of both on the sample. `record` has the lab's runs of the grid."""
    program = _build(work)
    means = grid.goodputs(record)
    lab_s = _lab_seconds(record)
    with ThreadPoolExecutor(len(host.cores())) as pool:
        runs = dict(zip(SAMPLE, pool.map(partial(_run, program), SAMPLE), strict=True))
    ended = {cell: run for cell, run in runs.items() if run}
    for cell, (goodput, wall_s) in ended.items():
        lab, fabric, peer = (f"{bps / 1e6:.2f} Mbit/s" for bps in (*means[cell], goodput))
        both = f"lab {lab} in {lab_s[cell]:.1f} s, ns-3 {peer} in {wall_s:.1f} s"
        say(f"{cell}: FABRIC {fabric}, {both}")
    version = host.version(["dpkg-query", "--show", "--showformat=${Version}", "libns3-dev"])
    sides = {"the lab": {cell: (means[cell][0], lab_s[cell]) for cell in ended}, f"ns-3 {version}": ended}
    for name, results in sides.items():
        speed = grid.DURATION_S * len(results) / sum(wall_s for _, wall_s in results.values())
        median, close = grid.agreement((goodput, means[cell][1]) for cell, (goodput, _) in results.items())
        yield Result(
            f"{name} on {len(results)} cells: {speed:.1f} times real time on one core;"
            f" off FABRIC by {median:.2%} in the median, and within 5% in {close}"
        )
    if left := [cell for cell in SAMPLE if cell not in ended]:
        yield Result(f"left out, since ns-3 failed or took over {_LIMIT_S} s: {', '.join(map(str, left))}")


def _build(work: Path) -> Path:
    # The package has no program of its own, so look for one of its headers.
    if not Path("/usr/include/ns3/tcp-bbr.h").exists():
        host.install_packages(["libns3-dev", "g++"])
    source, libraries = Path(__file__).with_name("line.cc"), [f"-lns3-{module}" for module in _MODULES]
    subprocess.run(["g++", "-std=c++17", "-O2", "-o", work / "line", source, *libraries], check=True)
    return work / "line"


def _run(program: Path, cell: grid.Cell) -> tuple[float, float] | None:
    """Return ns-3's goodput and wall time, or None if it fails. Nothing is random, so one run is enough."""
    began = time.monotonic()
    try:
        argv = [str(argument) for argument in (program, *cell, grid.DURATION_S)]
        done = subprocess.run(argv, capture_output=True, check=True, timeout=_LIMIT_S)
    except subprocess.SubprocessError:
        return None
    return float(done.stdout), time.monotonic() - began


def _lab_seconds(record: Path) -> dict[grid.Cell, float]:
    """Return each cell's mean wall time for a run in the lab, including its boot and set-up."""
    times = defaultdict(list)
    for row in rows(record / "runs.csv"):
        stored = json.loads((record / "runs" / row["key"] / "run.json").read_bytes())
        times[grid.cell_of(row)].append(stored["outcome"]["wall_s"])
    return {cell: statistics.fmean(seconds) for cell, seconds in times.items()}
