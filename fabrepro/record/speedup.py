"""Speed-up and efficiency, which set a run against a run of its curve's smallest cell."""

from __future__ import annotations

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import replace

from fabrepro.plan.cell import Cell
from fabrepro.plan.plan import Plan
from fabrepro.plan.scaling import size_of
from fabrepro.record.evidence import Evidence, Run, evidence_of
from fabrepro.workloads.seam import EFFICIENCY, SPEEDUP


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
