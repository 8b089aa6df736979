"""Speed-up and efficiency, which set a run against a run of its curve's smallest cell."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from dataclasses import replace

from fabrepro.plan.plan import Plan
from fabrepro.plan.scaling import size_of
from fabrepro.record.evidence import CellEvidence, Run, evidence_of
from fabrepro.workloads.seam import EFFICIENCY, SPEEDUP


def with_speedups(runs: Sequence[Run], plan: Plan) -> list[Run]:
    """Without that cell there are none: against another, a claim's threshold would mean something else."""
    curve_of, evidence = {cell.id: curve for curve in plan.curves for cell in curve.cells}, evidence_of(runs)

    def one(run: Run) -> Run:
        curve, about = curve_of.get(run.cell.id), run.cell.computation
        if not (curve and about and run.is_valid and curve.base.id in evidence):
            return run
        base_s = _base_time(evidence[curve.base.id], evidence[run.cell.id], run.stored.repeat, about.time)
        if not (base_s and (own_s := run.judgement.metrics.get(about.time))):
            return run
        growth = size_of(run.cell) / size_of(curve.base)
        speedup = base_s / own_s * (growth if curve.is_weak else 1)
        found = {SPEEDUP.column: round(speedup, 6), EFFICIENCY.column: round(speedup / growth, 6)}
        judgement = replace(run.judgement, metrics={**run.judgement.metrics, **found})
        return replace(run, judgement=judgement, base=curve.base.id)

    return list(map(one, runs))


def _base_time(base: CellEvidence, own: CellEvidence, repeat: int, column: str) -> float | None:
    """Return the time that one repeat is set against, which is that of the same pass if possible.

    If the cells have different repeats, their runs are dealt in turn into batches, so that every run counts.
    """
    if base.by_repeat.keys() == own.by_repeat.keys():
        return base.by_repeat[repeat].get(column)
    if not (times := base.values(column)):
        return None
    batches = min(len(times), len(own.by_repeat))
    return statistics.median(times[list(own.by_repeat).index(repeat) % batches :: batches])
