"""Speed-up and efficiency, which set a run against the same repeat of its curve's smallest cell."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from fabrepro.plan.plan import Plan
from fabrepro.plan.scaling import size_of
from fabrepro.record.evidence import Run, evidence_of
from fabrepro.workloads.seam import EFFICIENCY, SPEEDUP


def with_speedups(runs: Sequence[Run], plan: Plan) -> list[Run]:
    """Without that cell there are none: against another, a claim's threshold would mean something else."""
    curve_of, evidence = {cell.id: curve for curve in plan.curves for cell in curve.cells}, evidence_of(runs)

    def one(run: Run) -> Run:
        curve, about = curve_of.get(run.cell.id), run.cell.computation
        if not (curve and about and run.is_valid and curve.base.id in evidence):
            return run
        base_s = evidence[curve.base.id].by_repeat.get(run.stored.repeat, {}).get(about.time)
        if not (base_s and (own_s := run.judgement.metrics.get(about.time))):
            return run
        growth = size_of(run.cell) / size_of(curve.base)
        speedup = base_s / own_s * (growth if curve.is_weak else 1)
        found = {SPEEDUP.column: round(speedup, 6), EFFICIENCY.column: round(speedup / growth, 6)}
        judgement = replace(run.judgement, metrics={**run.judgement.metrics, **found})
        return replace(run, judgement=judgement, base=curve.base.id)

    return list(map(one, runs))
