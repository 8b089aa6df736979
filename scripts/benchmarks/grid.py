"""Measure how fast the lab runs paper C's grid, and how well it agrees with the authors' data."""

from __future__ import annotations

import random
import statistics
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.measuring import Result, rows, seconds_for, spent_in_turns

DURATION_S = 60
ARGUMENTS = ("bbr-paper-c", "--where", "experiment == grid")
_ROOT = Path(__file__).parents[2]
# This commit is release 0.1.0.
_BASELINE = "737e81a"
_MIN_SPEED_UP = 1.5
# These lie well outside what other seeds give.
_MAX_MEDIAN = 0.005
_MIN_CLOSE = 225


class Cell(NamedTuple):
    cc: str
    rate_bps: float
    rtt_s: float
    buffer_bytes: float


def measure(record: Path, work: Path) -> Iterator[Result]:
    """Run the grid into a new record, beside release 0.1.0. Yield its speed, memory and agreement."""
    help_s, plan_s = seconds_for("--help"), seconds_for("plan", "bbr-paper-c")
    yield Result(f"{help_s:.2f} s for --help", "under 0.5", help_s < 0.5)
    yield Result(f"{plan_s:.2f} s for plan", "under 2", plan_s < 2)
    # `python -m` takes the package from the current folder.
    command = [sys.executable, "-m", "fabrepro", "reproduce", *ARGUMENTS, "--jobs=2"]
    old_record = work / "baseline-grid"
    old, new = spent_in_turns(
        [
            ([*command, f"--out={old_record}"], _baseline(work / "baseline")),
            ([*command, f"--out={record.absolute()}"], _ROOT),
        ]
    )
    speeds = []
    for name, folder, wall_s in (
        ("release 0.1.0", old_record, old.wall_s),
        ("this code", record, new.wall_s),
    ):
        runs = sum(row["status"] == "valid" for row in rows(folder / "runs.csv"))
        speeds.append(DURATION_S * runs / wall_s)
        yield Result(
            f"{name}: {speeds[-1]:.0f} times real time ({runs:,} runs and reports in {wall_s:.0f} s)"
        )
    ratio = speeds[1] / speeds[0]
    yield Result(f"{ratio:.2f} times as fast as 0.1.0", f"at least {_MIN_SPEED_UP}", ratio >= _MIN_SPEED_UP)
    yield Result(f"{new.peak_bytes / 1e9:.2f} GB of memory at the peak", "under 1", new.peak_bytes < 1e9)
    pairs = goodputs(record).values()
    median, close = agreement(pairs)
    low, high = resampled_medians(record)
    yield Result(
        f"goodput: off FABRIC's by {median:.2%} in the median ({low:.2%} to {high:.2%} with the repeats"
        f" resampled), within 5% in {close} of {len(pairs)} cells",
        f"at most {_MAX_MEDIAN:.1%}, and at least {_MIN_CLOSE}",
        median <= _MAX_MEDIAN and close >= _MIN_CLOSE,
    )


def _baseline(folder: Path) -> Path:
    """Check the baseline out of this repository's history into a folder, and build its kernel."""
    folder.mkdir()
    archive = subprocess.run(["git", "archive", _BASELINE], cwd=_ROOT, capture_output=True)
    if archive.returncode:
        raise SystemExit(f"The benchmark needs a clone whose history has the commit {_BASELINE}.")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
    subprocess.run([sys.executable, "-m", "fabrepro", "setup"], cwd=folder, check=True)
    return folder


def cell_of(row: dict[str, str]) -> Cell:
    """Return the cell of a row of runs.csv or comparison.csv."""
    return Cell(row["cc"], *(float(row[column]) for column in Cell._fields[1:]))


def goodputs(record: Path) -> dict[Cell, tuple[float, float]]:
    """Return the lab's mean goodput and the published one, by cell."""
    means = {
        cell_of(row): (float(row["measured_mean"]), float(row["published_mean"]))
        for row in rows(record / "comparison.csv")
        if row["metric"] == "goodput_bps"
    }
    if not means:
        raise SystemExit(
            "The authors' data is not available. See FABREPRO_DATA in docs/reference/commands.md."
        )
    return means


def resampled_medians(record: Path) -> tuple[float, float]:
    """Return the bootstrap 95% interval of the median difference, from resampling each cell's runs."""
    means = goodputs(record)
    draw = random.Random(1).choices
    runs = defaultdict(list)
    for row in rows(record / "runs.csv"):
        if row["status"] == "valid":
            runs[cell_of(row)].append(float(row["goodput_bps"]))
    medians = []
    for _ in range(1000):
        resampled = {cell: statistics.fmean(draw(values, k=len(values))) for cell, values in runs.items()}
        median, _ = agreement((mean, means[cell][1]) for cell, mean in resampled.items())
        medians.append(median)
    low, *_, high = statistics.quantiles(medians, n=40)
    return low, high


def agreement(pairs: Iterable[tuple[float, float]]) -> tuple[float, int]:
    """Return the median relative difference from the second of each pair, and how many are within 5%."""
    differences = [abs(ours / theirs - 1) for ours, theirs in pairs]
    return statistics.median(differences), sum(difference <= 0.05 for difference in differences)
