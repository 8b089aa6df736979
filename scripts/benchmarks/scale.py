"""Time planning, resuming and reporting at 1,280 runs, and at ten times as many.

The larger record is synthetic. Its study has each cell with ten windows that are all too large to matter, and
each of their runs is a copy of the measured one. Only its times are of any use.
"""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from benchmarks import grid
from benchmarks.measuring import Result, Spent, rows, spent_on
from fabrepro.plan.plan import make_plan, run_key
from fabrepro.record.manifest import replanned
from fabrepro.record.store import Record, writing
from fabrepro.run.kinds import stored_plan
from fabrepro.study.load import load

_WINDOWS = [f"{size}MiB" for size in range(100, 110)]
# This repeats the published rows for each window, so that the larger report has as much to compare.
_FOR_EACH_WINDOW = """
_read_logs = read_logs


def read_logs(path):
    return [{**row, "window_bytes": size << 20} for row in _read_logs(path) for size in range(100, 110)]
"""


def measure(record: Path, work: Path) -> Iterator[Result]:
    """Yield each command's time at both sizes. `record` has the lab's runs of the grid."""
    study = _larger_study(record, work / "bbr-paper-c")
    _copy_runs(Record(record), study, work / "larger")
    usual, larger = _commands("bbr-paper-c", record), _commands(str(study), work / "larger")
    few, many = (len(rows(folder / "runs.csv")) for folder in (record, work / "larger"))
    assert many == len(_WINDOWS) * few, "something was run"
    resume_s = usual["resume"].wall_s
    yield Result(f"{resume_s:.1f} s to resume the complete record", "under 15", resume_s < 15)
    for name, (wall_s, peak) in larger.items():
        ratio = wall_s / usual[name].wall_s
        figure = (
            f"{name}: {usual[name].wall_s:.1f} s at {few:,} runs, {wall_s:.1f} s at {many:,} synthetic ones"
        )
        yield Result(
            f"{figure} ({ratio:.1f} times) in {peak / 1e9:.2f} GB",
            "12 times and 1 GB at most",
            ratio <= 12 and peak < 1e9,
        )


def _commands(study: str, record: Path) -> dict[str, Spent]:
    repeats = Record(record).require_runs().repeats
    arguments = (study, *grid.ARGUMENTS[1:], f"--repeats={repeats}")
    return {
        "plan": spent_on("plan", *arguments),
        "report": spent_on("report", str(record), "--yes"),
        "resume": spent_on("reproduce", *arguments, "--out", str(record), "--yes"),
    }


def _larger_study(record: Path, folder: Path) -> Path:
    stored = Record(record).require_runs().study
    text = stored.text.replace("window: 100MiB", "window: $window")
    # The other experiments that take the study's workload need the name too.
    text = text.replace(
        "\n  grid:\n    sweep:\n", f"\n  grid:\n    sweep:\n      window: [{', '.join(_WINDOWS)}]\n"
    )
    text = text.replace("sweep: {rate: *rates,", f"sweep: {{window: [{', '.join(_WINDOWS)}], rate: *rates,")
    text = text.replace("      loss: [0%,", "      window: [100MiB]\n      loss: [0%,")
    folder.mkdir()
    (folder / "study.yaml").write_text(text, encoding="utf-8")
    (folder / "analysis.py").write_text(f"{stored.analysis}{_FOR_EACH_WINDOW}", encoding="utf-8")
    return folder


def _copy_runs(measured: Record, study: Path, folder: Path) -> None:
    manifest = measured.require_runs()
    plan = make_plan(load(str(study)), manifest.available, None, manifest.repeats, where=grid.ARGUMENTS[2])
    originals = {cell.id: cell for cell in stored_plan(manifest, measured.folder).cells}
    copies: dict[grid.Cell, list[int]] = {}
    for place, cell in enumerate(plan.chosen):
        copies.setdefault(_key(cell.columns), []).append(place)
    with writing(folder) as record:
        same = (word for word in manifest.arguments[1:] if not word.startswith("--out="))
        arguments = [str(study), *same, f"--out={folder}"]
        record.save_manifest(replanned(manifest, plan).model_copy(update={"arguments": arguments}))
        for run in measured.stored_runs():
            for cell in (plan.chosen[place] for place in copies[_key(originals[run.cell].columns)]):
                key = run_key(cell, run.backend, plan.seed, run.repeat, run.attempt)
                raw, skipped = measured.runs / run.job.key, shutil.ignore_patterns("run.json")
                shutil.copytree(raw, record.scratch / key, ignore=skipped, copy_function=os.link)
                record.add(run.model_copy(update={"cell": cell.id, "job": replace(run.job, key=key)}))


def _key(columns: dict[str, float | str]) -> grid.Cell:
    return grid.cell_of({name: str(value) for name, value in columns.items()})
