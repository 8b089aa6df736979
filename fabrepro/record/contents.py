"""A record's runs, whether they were measured or imported."""

from __future__ import annotations

from dataclasses import dataclass, field

from fabrepro.plan.plan import Plan
from fabrepro.record.evidence import Run, read_runs
from fabrepro.record.importing import first_rules
from fabrepro.record.importing.reading import Reading, read_table
from fabrepro.record.importing.stored import table_file
from fabrepro.record.manifest import Manifest
from fabrepro.record.speedup import with_speedups
from fabrepro.record.store import Record
from fabrepro.table import read_bytes


@dataclass(frozen=True)
class Contents:
    runs: list[Run]
    # About what is no part of the evidence.
    notes: list[str] = field(default_factory=list)

    @classmethod
    def measured(cls, plan: Plan, runs: list[Run], unused: int) -> Contents:
        what = (
            "stages as they were before an edit, or with fewer seeds"
            if plan.source.study.pipeline
            else "cells that the study no longer has"
        )
        note = f"Left out: {unused:,} run{'s' * (unused != 1)} of {what}."
        return cls(with_speedups(runs, plan), [note] * bool(unused))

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
    read = first_rules.read_again if manifest.imported.rules == 1 else read_table
    return read(read_bytes(file), str(file), manifest.imported, plan)
