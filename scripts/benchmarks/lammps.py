"""LAMMPS's loop time under fabrepro, against bare mpirun."""

from __future__ import annotations

import math
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from scipy.stats import t

from benchmarks.measuring import FABREPRO, Result, rows
from fabrepro.backends import kits
from fabrepro.workloads.lammps.log import parse_log
from fabrepro.workloads.lammps.workload import LAMMPS


def measure(pairs: int) -> list[Result]:
    ratios = []
    for pair in range(pairs):
        # Each goes first in half the pairs.
        times = {way: way() for way in (bare_s, under_fabrepro_s)[:: (-1) ** pair]}
        ratios.append(times[under_fabrepro_s] / times[bare_s])
        print(f"{times[bare_s]:.3f} s bare, {times[under_fabrepro_s]:.3f} s under fabrepro", file=sys.stderr)
    logs = [math.log(ratio) for ratio in ratios]
    mean, half = statistics.fmean(logs), t.ppf(0.975, pairs - 1) * statistics.stdev(logs) / math.sqrt(pairs)
    middle, low, high = (f"{math.expm1(each):+.1%}" for each in (mean, mean - half, mean + half))
    figure = f"{middle} in LAMMPS's loop time against bare mpirun (95%: {low} to {high}; {pairs} pairs)"
    return [Result(figure, "within 3%", abs(math.expm1(mean)) <= 0.03)]


def bare_s() -> float:
    assert LAMMPS.software
    folder = kits.install(LAMMPS.software)
    argv = [
        str(folder / "mpi/bin/mpirun"),
        "-n",
        "2",
        str(folder / "lammps/lmp"),
        "-in",
        "in.lj",
        "-log",
        "none",
    ]
    argv += [word for axis in "xyz" for word in ("-var", axis, "2")]
    done = subprocess.run(argv, cwd=folder / "lammps/share/lammps/bench", capture_output=True, check=True)
    [loop] = parse_log(done.stdout)
    assert loop.loop_time_s and (loop.ranks, loop.atoms) == (2, 256_000)
    return loop.loop_time_s


def under_fabrepro_s() -> float:
    with tempfile.TemporaryDirectory() as folder:
        arguments = ["reproduce", "lammps-scaling", "--repeats", "1", "--out", folder]
        arguments += ["--where", "experiment == strong and benchmark == lj and ranks == 2"]
        subprocess.run([FABREPRO, *arguments], capture_output=True, check=True)
        return next(float(r["loop_time_s"]) for r in rows(Path(folder, "runs.csv")) if r["status"] == "valid")
