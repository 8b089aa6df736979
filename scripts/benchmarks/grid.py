"""Measure how fast the lab runs paper C's grid, and how well it agrees with the authors' data."""

from __future__ import annotations

import random
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.measuring import Result, rows, seconds_for, spent_on

DURATION_S = 60
ARGUMENTS = ("bbr-paper-c", "--where", "experiment == grid")
# The agreement must be as good as in the first release's example report.
_MAX_MEDIAN = 0.0024
_MIN_CLOSE = 225


class Cell(NamedTuple):
    cc: str
    rate_bps: float
    rtt_s: float
    buffer_bytes: float


def measure(record: Path) -> Iterator[Result]:
    """Run the grid into a new record, and yield the figures for speed, memory and agreement."""
    help_s, plan_s = seconds_for("--help"), seconds_for("plan", "bbr-paper-c")
    yield Result(f"{help_s:.2f} s for --help", "under 0.3", help_s < 0.3)
    yield Result(f"{plan_s:.2f} s for plan", "under 1", plan_s < 1)
    wall_s, peak = spent_on("reproduce", *ARGUMENTS, "--jobs", "2", "--out", str(record))
    runs = sum(row["status"] == "valid" for row in rows(record / "runs.csv"))
    speed = DURATION_S * runs / wall_s
    figure = f"{speed:.0f} simulated s per wall s ({runs:,} runs and their reports in {wall_s:.0f} s)"
    yield Result(figure, "at least 130", speed >= 130)
    yield Result(f"{peak / 1e9:.2f} GB of memory at the peak", "under 3", peak < 3e9)
    pairs = goodputs(record).values()
    median, close = agreement(pairs)
    low, high = resampled_medians(record)
    yield Result(
        f"goodput: off FABRIC's by {median:.2%} in the median ({low:.2%} to {high:.2%} with the repeats"
        f" resampled), within 5% in {close} of {len(pairs)} cells",
        f"{_MAX_MEDIAN:.2%} and {_MIN_CLOSE}, as in the example report",
        round(median, 4) <= _MAX_MEDIAN and close >= _MIN_CLOSE,
    )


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
