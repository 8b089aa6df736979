"""Measure the lab's speed and memory, the time that commands take to start, and LAMMPS's loop time."""

from __future__ import annotations

import csv
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import click
import psutil
from scipy.stats import t

from fabrepro.backends import software
from fabrepro.backends.lab import host
from fabrepro.workloads.lammps.log import parse_log

FABREPRO = str(Path(sys.executable).with_name("fabrepro"))


def seconds_for(*arguments: str) -> float:
    times = []
    for _ in range(9):
        began = time.monotonic()
        subprocess.run([FABREPRO, *arguments], capture_output=True, check=True)
        times.append(time.monotonic() - began)
    return statistics.median(times)


def memory_of(root: psutil.Process) -> int:
    """The processes' own pages, and all of each guest's memory file, whether it is mapped or not."""
    private = 0
    guests = {}
    for process in [root, *root.children(recursive=True)]:
        with suppress(OSError, psutil.Error):
            fields = dict(
                line.split(":", 1) for line in Path(f"/proc/{process.pid}/status").read_text().splitlines()
            )
            private += sum(1024 * int(fields.get(name, "0").split()[0]) for name in ("RssAnon", "RssFile"))
            for descriptor in Path(f"/proc/{process.pid}/fd").iterdir():
                if str(descriptor.readlink()).startswith("/memfd:"):
                    guests[descriptor.stat().st_ino] = 512 * descriptor.stat().st_blocks
    return private + sum(guests.values())


def sweep(repeats: int) -> tuple[float, float, int]:
    """Simulated seconds, wall seconds and peak bytes, of the whole command with its reports."""
    with tempfile.TemporaryDirectory() as folder:
        arguments = ["reproduce", "bbr-paper-c", "--repeats", str(repeats), "--jobs", "2", "--out", folder]
        arguments += ["--where", "experiment == grid"]
        began, peak = time.monotonic(), 0
        with subprocess.Popen([FABREPRO, *arguments], stdout=subprocess.DEVNULL) as process:
            while process.poll() is None:
                with suppress(psutil.Error):
                    peak = max(peak, memory_of(psutil.Process(process.pid)))
                time.sleep(0.1)
        wall_s = time.monotonic() - began
        if process.returncode:
            raise click.ClickException("the sweep failed")
        with Path(folder, "runs.csv").open() as table:
            return 60.0 * sum(row["status"] == "valid" for row in csv.DictReader(table)), wall_s, peak


@click.command(help=__doc__)
@click.option("--repeats", default=1, help="Passes over the grid.")
@click.option("--pairs", default=40, type=click.IntRange(2), help="Of LAMMPS runs.")
@click.option("--only", type=click.Choice(["lab", "lammps"]))
def main(repeats: int, pairs: int, only: str | None) -> None:
    os.sched_setaffinity(0, host.cores()[:2])
    results = [
        *(of_the_lab(repeats) if only != "lammps" else ()),
        *(of_lammps(pairs) if only != "lab" else ()),
    ]
    print("; ".join(host.describe().values()))
    for figure, target, is_met in results:
        print(f"{'ok    ' if is_met else 'MISSED'}  {figure}; target: {target}")
    sys.exit(not all(is_met for _, _, is_met in results))


def of_the_lab(repeats: int) -> list[tuple[str, str, bool]]:
    help_s, plan_s = seconds_for("--help"), seconds_for("plan", "bbr-paper-c")
    simulated_s, wall_s, peak = sweep(repeats)
    rate = simulated_s / wall_s
    return [
        (f"{rate:.0f} simulated s per wall s ({simulated_s:.0f} in {wall_s:.0f})", "at least 75", rate >= 75),
        (f"{peak / 1e9:.2f} GB of memory at the peak", "under 3", peak < 3e9),
        (f"{help_s:.2f} s for --help", "under 0.3", help_s < 0.3),
        (f"{plan_s:.2f} s for plan", "under 1", plan_s < 1),
    ]


def of_lammps(pairs: int) -> list[tuple[str, str, bool]]:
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
    return [(figure, "within 3%", abs(math.expm1(mean)) <= 0.03)]


def bare_s() -> float:
    folder = software.install()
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
        with Path(folder, "runs.csv").open() as table:
            return next(
                float(row["loop_time_s"]) for row in csv.DictReader(table) if row["status"] == "valid"
            )


if __name__ == "__main__":
    main()
