"""A record's runs, whether they were measured or imported."""

from __future__ import annotations

import hashlib
import re
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from fabrepro.core.table import read_bytes
from fabrepro.core.text import count
from fabrepro.plan.cell import Cell
from fabrepro.plan.plan import Plan
from fabrepro.plan.scope import size_of
from fabrepro.record import upgrade
from fabrepro.record.evidence import Evidence, Run, evidence_of, read_runs
from fabrepro.record.importing.reading import Reading, read_table
from fabrepro.record.manifest import TABLE, Imported, Manifest
from fabrepro.record.store import Record
from fabrepro.workloads.base import EFFICIENCY, SPEEDUP


# MERGED: Speed-up and efficiency, which set a run against a run of its curve's smallest cell.
def with_speedups(runs: Sequence[Run], plan: Plan) -> list[Run]:
    """Without that cell there are none: against another, a claim's threshold would mean something else."""
    curve_of, evidence = {cell.id: curve for curve in plan.curves for cell in curve.cells}, evidence_of(runs)

    has_passes = all(run.folder for run in runs)
    base_times = {
        cell.id: _base_times(curve.base, cell, evidence, has_passes)
        for curve in plan.curves
        for cell in curve.cells
        if curve.base.id in evidence and cell.id in evidence
    }

    def one(run: Run) -> Run:
        curve, about = curve_of.get(run.cell.id), run.cell.computation
        if not (curve and about and run.is_valid):
            return run
        base_s = base_times.get(run.cell.id, {}).get(run.stored.repeat)
        if not (base_s and (own_s := run.judgement.metrics.get(about.time))):
            return run
        growth = size_of(run.cell) / size_of(curve.base)
        speedup = base_s / own_s * (growth if curve.is_weak else 1)
        found = {SPEEDUP.column: round(speedup, 6), EFFICIENCY.column: round(speedup / growth, 6)}
        judgement = replace(run.judgement, metrics={**run.judgement.metrics, **found})
        return replace(run, judgement=judgement, base=curve.base.id)

    return list(map(one, runs))


def _base_times(base: Cell, cell: Cell, evidence: Evidence, has_passes: bool) -> Mapping[int, float | None]:
    """Return, by repeat of `cell`, the time of `base` that it is set against.

    That is the time in the same pass, if the cells share their passes. Otherwise the runs of both are dealt
    in turn into batches, so that every run counts.
    """
    assert base.computation
    column, of_base, own = base.computation.time, evidence[base.id], evidence[cell.id]
    if cell is base or (has_passes and of_base.by_repeat.keys() == own.by_repeat.keys()):
        return {repeat: run.get(column) for repeat, run in of_base.by_repeat.items()}
    listed = (of_base.by_repeat[repeat].get(column) for repeat in of_base.in_neutral_order(base.id))
    if not (times := [time_s for time_s in listed if time_s]):
        return {}
    batches = min(len(times), len(own.by_repeat))
    repeats = enumerate(own.in_neutral_order(cell.id))
    return {repeat: statistics.median(times[place % batches :: batches]) for place, repeat in repeats}


# MERGED: Keep an imported table in its record, so that the table and record.json always belong together.
# MERGED:
# MERGED: The table is first written to a hidden file that the new record.json names. Saving record.json commits the
# MERGED: import. Until the hidden file has been moved to its place, readers take it from where it is.
_STAGED = re.compile(r"\.table-[0-9a-f]{12}\.csv")


def staged_name(raw: bytes) -> str:
    return f".table-{hashlib.sha256(raw).hexdigest()[:12]}.csv"


def table_file(record: Record, imported: Imported | None) -> Path:
    """Return the file that holds the table which record.json describes."""
    if imported and _STAGED.fullmatch(imported.staged):
        staged = record.folder / imported.staged
        if staged.is_file() and not staged.is_symlink():
            return staged
    return record.folder / TABLE


def commit(record: Record, manifest: Manifest, raw: bytes) -> None:
    """Make this the record's table and manifest. A failure leaves both as they were, or both new."""
    assert manifest.imported and manifest.imported.staged == staged_name(raw)
    try:
        record.write(manifest.imported.staged, raw)
        record.save_manifest(manifest)
    finally:
        settle(record)


def settle(record: Record) -> None:
    """Finish an import that was committed, and remove what any other left. The caller holds the lock."""
    staged = [file for file in record.folder.glob(".table-*") if _STAGED.fullmatch(file.name)]
    manifest = record.manifest() if staged else None
    for file in staged:
        if manifest and file == table_file(record, manifest.imported):
            (record.folder / TABLE).parent.mkdir(exist_ok=True)
            file.replace(record.folder / TABLE)
        else:
            file.unlink()


@dataclass(frozen=True)
class Contents:
    runs: list[Run]
    # About what is no part of the evidence.
    notes: list[str] = field(default_factory=list)

    @classmethod
    def measured(cls, plan: Plan, runs: list[Run], unused: int) -> Contents:
        """Return the contents of a measured record. `unused` counts the stored runs of no planned cell."""
        note = f"Left out: {count(unused, 'run')} of {plan.cell_noun}s that the study no longer has."
        # `verify` makes the report again, so the order in which the runs ended must not show in it.
        ordered = sorted(with_speedups(runs, plan), key=lambda run: run.stored.job.key)
        return cls(ordered, [note] if unused else [])

    @classmethod
    def imported(cls, plan: Plan, reading: Reading) -> Contents:
        return cls(with_speedups(reading.runs, plan), reading.notes)


def read_contents(record: Record, manifest: Manifest, plan: Plan) -> Contents:
    if not manifest.imported:
        return Contents.measured(plan, *read_runs(record, plan))
    return Contents.imported(plan, read_stored_table(record, manifest, plan))


def read_stored_table(record: Record, manifest: Manifest, plan: Plan) -> Reading:
    """Read an imported record's table by the rules under which it was imported."""
    assert manifest.imported
    file = table_file(record, manifest.imported)
    read = upgrade.read_again if manifest.imported.rules == 1 else read_table
    return read(read_bytes(file), str(file), manifest.imported, plan)
