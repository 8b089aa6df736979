"""A measure's value in each repeat of one group of cells."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fabrepro.claims.intervals import Sample
from fabrepro.plan.scaling import is_relative
from fabrepro.plan.scope import Group
from fabrepro.record.evidence import Evidence
from fabrepro.study import analysis
from fabrepro.study.claim import Measure
from fabrepro.study.units import Quantity
from fabrepro.workloads.seam import Metric

FLAGGED = "over a fifth of the attempts failed"
GAPS = "over a fifth of the runs give no"


@dataclass(frozen=True)
class Measurer:
    evidence: Evidence
    metrics: Mapping[str, Metric]
    functions: analysis.Functions

    def was_tried(self, group: Group) -> bool:
        return all(cell.id in self.evidence for cell in group.members)

    def may_be_negative(self, measure: Measure) -> bool:
        return bool(measure.function) or any(self.metrics[name].signed for name in measure.subjects)

    def sample(self, measure: Measure, group: Group) -> Sample:
        members = [self.evidence[cell.id] for cell in group.members]
        takes_base = measure.function or is_relative(measure)
        bases = [self.evidence[member.base] for member in members if member.base and takes_base]
        obstacle = FLAGGED if any(each.is_flagged for each in (*members, *bases)) else ""
        read = self.metrics.values() if measure.function else [self.metrics[n] for n in measure.subjects]
        limits = (each.obstacles.get(metric.column) for each in (*members, *bases) for metric in read)
        obstacle = obstacle or next(filter(None, limits), "")
        repeats = sorted(set.intersection(*(set(member.by_repeat) for member in members)))
        if measure.function:
            results = [self._call(measure.function, group, repeat) for repeat in repeats]
            finite = [value for value in results if math.isfinite(value)]
            # Leaving such repeats out would let the function pick its evidence.
            gap = f"{measure.function} gave no number in some repeats" if finite != results else ""
            return Sample(finite, obstacle=obstacle or gap)

        columns = [self.metrics[name].column for name in measure.subjects]
        found = (
            [m.by_repeat[repeat].get(column) for m in members for column in columns] for repeat in repeats
        )
        rows = [[value for value in row if value is not None] for row in found if None not in row]
        # As with failures, so many gaps may have left the lucky runs.
        if 5 * (len(repeats) - len(rows)) > len(repeats):
            obstacle = obstacle or f"{GAPS} {' or '.join(measure.subjects)}"
        if measure.ratio:
            return _ratio([of for of, _ in rows], [to for _, to in rows], obstacle)
        if measure.difference:
            return Sample([of - to for of, to in rows], signed=True, obstacle=obstacle)
        if measure.along:
            along = [
                v.value for cell in group.members if isinstance(v := cell.values[measure.along], Quantity)
            ]
            return Sample([_spearman(along, row) for row in rows], signed=True, obstacle=obstacle, limit=1)
        return Sample([value for (value,) in rows], obstacle=obstacle)

    def _call(self, function: str, group: Group, repeat: int) -> float:
        import pandas as pd

        rows = [
            {
                **cell.columns,
                "experiment": cell.experiment,
                "repeat": repeat,
                **{metric.column: math.nan for metric in cell.metrics},
                **{k: v for k, v in self.evidence[cell.id].by_repeat[repeat].items() if v is not None},
            }
            for cell in group.members
        ]
        with analysis.blamed():
            result = self.functions[function](pd.DataFrame(rows))
            return math.nan if result is None else float(result)


def _ratio(values: Sequence[float], divisors: Sequence[float], obstacle: str) -> Sample:
    """With no divisor below 0, so that `of − threshold × to` has the sign of `ratio − threshold`."""
    least, most = min(divisors, default=0), max(divisors, default=0)
    if least < 0 < most:
        return Sample([], obstacle=obstacle or "the divisor changes sign between repeats")
    if least < 0:
        values, divisors = [-each for each in values], [-each for each in divisors]
    if not any(divisors) and min(values, default=0) < 0:
        return Sample([], obstacle=obstacle or "a negative number is divided by 0")
    return Sample(values, divisors, obstacle=obstacle)


def _spearman(along: Sequence[float], values: Sequence[float]) -> float:
    from scipy.stats import spearmanr

    # Rounded, so that a perfect order is exactly 1.
    return round(float(spearmanr(along, values).statistic), 12) if len(set(values)) > 1 else 0.0
