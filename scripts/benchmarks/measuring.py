"""Measure the time and memory that a fabrepro command takes."""

from __future__ import annotations

import csv
import statistics
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import click
import psutil

FABREPRO = str(Path(sys.executable).with_name("fabrepro"))


class Result(NamedTuple):
    figure: str
    target: str = ""
    is_met: bool = True


class Spent(NamedTuple):
    wall_s: float
    peak_bytes: int


def seconds_for(*arguments: str) -> float:
    """Return the median wall time of nine runs of a short command."""
    times = []
    for _ in range(9):
        began = time.monotonic()
        subprocess.run([FABREPRO, *arguments], capture_output=True, check=True)
        times.append(time.monotonic() - began)
    return statistics.median(times)


def spent_on(*arguments: str) -> Spent:
    """Run a command once, and return its wall time and peak memory."""
    began = time.monotonic()
    peak = 0
    with subprocess.Popen([FABREPRO, *arguments], stdout=subprocess.DEVNULL) as process:
        while True:
            try:
                process.wait(0.25)
                break
            except subprocess.TimeoutExpired:
                with suppress(psutil.Error):
                    peak = max(peak, _memory_of(psutil.Process(process.pid)))
    if process.returncode:
        raise click.ClickException(f"fabrepro {' '.join(arguments)} failed")
    return Spent(time.monotonic() - began, peak)


def _memory_of(root: psutil.Process) -> int:
    """Return a process tree's resident bytes, plus each guest's whole memory file, mapped or not."""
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


def rows(file: Path) -> list[dict[str, str]]:
    """Return the rows of a CSV file that fabrepro wrote, by heading."""
    with file.open(newline="", encoding="utf-8") as table:
        return list(csv.DictReader(table))
