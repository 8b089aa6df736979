"""Measured cell means against published ones."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from fabrepro.plan.cell import Cell
from fabrepro.plan.plan import Plan
from fabrepro.record.evidence import Evidence
from fabrepro.record.published import DataSet
from fabrepro.workloads.seam import Metric

CLOSE = 0.05


@dataclass(frozen=True)
class Pair:
    cell: Cell
    measured: float
    published: float
    # In the region that the study sets apart as a known miss.
    apart: bool

    @property
    def difference(self) -> float:
        """As a share of the published value."""
        if not self.published:
            return float("inf") if self.measured else 0.0
        return self.measured / self.published - 1


@dataclass(frozen=True)
class Agreement:
    cells: int
    median: float
    close: int
    largest: float


def pairs(plan: Plan, evidence: Evidence, data: DataSet, metric: Metric) -> list[Pair]:
    apart = data.about.apart
    found = []
    for cell in plan.cells:
        ours, theirs = (
            side[cell.id].values(metric.column) if cell.id in side else []
            for side in (evidence, data.evidence)
        )
        if ours and theirs:
            is_apart = apart is not None and apart.where.holds(cell.names, plan.known_names)
            found.append(Pair(cell, statistics.fmean(ours), statistics.fmean(theirs), is_apart))
    return found


def agreement(found: Sequence[Pair]) -> Agreement:
    sizes = [abs(pair.difference) for pair in found]
    largest = max((pair.difference for pair in found), key=abs)
    return Agreement(len(found), statistics.median(sizes), sum(size <= CLOSE for size in sizes), largest)
