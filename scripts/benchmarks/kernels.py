"""Measure how long the lab's runs take on each of Debian's kernels, beside its own."""

from __future__ import annotations

import json
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from debian_packages import SERIES, source_package

from benchmarks.measuring import FABREPRO, Result, rows
from fabrepro.backends.lab import build
from fabrepro.backends.lab.sources import Tree

_STUDIES = ("bbr-paper-c", "bbr-paper-d")
_MAX_RATIO = 1.5


def measure() -> Iterator[Result]:
    """Yield each kernel's time as a ratio. The lab's own is timed just before it and just after it."""
    packages = [source_package(series) for series in SERIES]
    for package in packages:
        build.ensure_built(Tree(package))
    _, before_s = _time_runs("default")
    for package in packages:
        release, tree_s = _time_runs(str(package))
        _, after_s = _time_runs("default")
        ratio = tree_s / ((before_s + after_s) / 2)
        figure = f"Linux {release} takes {ratio:.2f} times as long as the lab's own ({tree_s:.0f} s)"
        yield Result(figure, f"at most {_MAX_RATIO}", ratio <= _MAX_RATIO)
        before_s = after_s


def _time_runs(source: str) -> tuple[str, float]:
    """Run one repeat of the quick profiles. Return the kernel's release, and the sum of the runs' times."""
    with tempfile.TemporaryDirectory() as work:
        for study in _STUDIES:
            options = ["--profile=quick", "--repeats=1", "--no-bbr-kernels", f"--kernel-source={source}"]
            argv = [FABREPRO, "reproduce", study, *options, f"--out={work}/{study}"]
            subprocess.run(argv, capture_output=True, check=True)
        runs = [run for table in Path(work).glob("*/runs.csv") for run in rows(table)]
        if bad := [run["reason"] for run in runs if run["status"] != "valid"]:
            raise SystemExit(f"A run on {source} is not valid: {bad[0]}")
        stored = (json.loads(file.read_bytes()) for file in Path(work).glob("*/runs/*/run.json"))
        return runs[0]["kernel"], sum(run["outcome"]["wall_s"] for run in stored)
