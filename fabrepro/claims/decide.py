"""Whether the cells' intervals, taken together, meet an expectation."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from fabrepro.claims import luck
from fabrepro.claims.intervals import ALPHA, LEAST_REPEATS, Interval, Sample, sample_interval
from fabrepro.study.claim import Bound

Finding = Literal["meets", "contradicts", "open"]
Share = float | Literal["median"]


@dataclass(frozen=True)
class CellDecision:
    interval: Interval
    finding: Finding
    obstacle: str
    # Its interval was stretched across the line, which it may have cleared by luck.
    doubted: bool = False


@dataclass(frozen=True)
class Decision:
    finding: Finding
    # Of the cell on which the claim turns: the median one, or the weakest of the share that must pass.
    interval: Interval
    cells: Sequence[CellDecision]
    leans_for: bool


def required(share: float, cells: int) -> int:
    return max(1, math.ceil(share * cells - 1e-9))


def decide(samples: Sequence[Sample], bounds: Sequence[Bound], share: Share, tests: int = 1) -> Decision:
    """`tests` is the number of tests in the claim, any of which could refute it."""
    obstacles = [_obstacle(sample) for sample in samples]

    def intervals(alpha: float) -> list[list[Interval]]:
        """For each cell, one per bound: they differ only for a ratio with a zero in it."""
        found = [[sample_interval(s, bound.threshold.value, alpha) for bound in bounds] for s in samples]
        return [
            [Interval(each.estimate, -math.inf, math.inf) for each in cell] if obstacle else cell
            for cell, obstacle in zip(found, obstacles, strict=True)
        ]

    # Every cell is a chance to refute the claim by luck, so refutation uses wider intervals (Bonferroni).
    own, wide = intervals(ALPHA), intervals(ALPHA / len(samples) / tests)
    repeats = [len(sample.values) for sample in samples]
    doubted = set()
    for number, bound in enumerate(bounds):
        reaches = luck.reaches([c[number] for c in own], [c[number] for c in wide], repeats, bound)
        for index, point in reaches.items():
            # Where every cell must pass, one across the line already rules out support.
            if share == 1 and bound.met_by(own[index][number].estimate):
                continue
            doubted.add(index)
            for cell in (own[index], wide[index]):
                cell[number] = _stretched(cell[number], point)
    cells = [
        CellDecision(_joined(a), _finding(a, b, bounds), obstacles[index], index in doubted)
        for index, (a, b) in enumerate(zip(own, wide, strict=True))
    ]
    if share == "median":
        middle = _medians(own)
        finding, summary = _finding(middle, _medians(wide), bounds), _joined(middle)
        return Decision(finding, summary, cells, _meets(summary.estimate, bounds))

    enough = required(share, len(cells))
    findings = [cell.finding for cell in cells]
    finding = "open"
    if findings.count("meets") >= enough:
        finding = "meets"
    elif findings.count("contradicts") > len(cells) - enough:
        finding = "contradicts"
    estimates = [cell.interval.estimate for cell in cells if not math.isnan(cell.interval.estimate)]
    leans_for = sum(_meets(estimate, bounds) for estimate in estimates) >= required(share, len(estimates))
    return Decision(finding, _turning_cell(cells, bounds, enough), cells, leans_for)


def _obstacle(sample: Sample) -> str:
    if sample.obstacle:
        return sample.obstacle
    if not sample.is_finite:
        return "a repeat gave no finite number"
    if len(sample.values) < LEAST_REPEATS:
        return f"under {LEAST_REPEATS} repeats"
    return "0 ÷ 0 in every repeat" if sample.divisors and not any([*sample.values, *sample.divisors]) else ""


def _meets(value: float, bounds: Iterable[Bound]) -> bool:
    return not math.isnan(value) and all(bound.met_by(value) for bound in bounds)


def _finding(own: Sequence[Interval], wide: Sequence[Interval], bounds: Sequence[Bound]) -> Finding:
    if all(
        bound.met_by(each.low) and bound.met_by(each.high) for each, bound in zip(own, bounds, strict=True)
    ):
        return "meets"
    if any(
        not (bound.met_by(each.low) or bound.met_by(each.high))
        for each, bound in zip(wide, bounds, strict=True)
    ):
        return "contradicts"
    return "open"


def _stretched(interval: Interval, point: float) -> Interval:
    return Interval(interval.estimate, min(interval.low, point), max(interval.high, point))


def _joined(per_bound: Sequence[Interval]) -> Interval:
    return Interval(per_bound[0].estimate, per_bound[0].low, per_bound[-1].high)


def _median(values: Iterable[float], unknown: float) -> float:
    known = [value for value in values if not math.isnan(value)]
    middle = statistics.median(known) if known else math.nan
    return unknown if math.isnan(middle) else middle


def _medians(cells: Sequence[Sequence[Interval]]) -> list[Interval]:
    return [
        Interval(
            _median((each.estimate for each in column), math.nan),
            _median((each.low for each in column), -math.inf),
            _median((each.high for each in column), math.inf),
        )
        for column in zip(*cells, strict=True)
    ]


def _turning_cell(cells: Sequence[CellDecision], bounds: Sequence[Bound], enough: int) -> Interval:
    def strength(cell: CellDecision) -> tuple[int, float, float]:
        found, rank = cell.interval, ("contradicts", "open", "meets").index(cell.finding)
        # Cells without an interval are told apart by their estimates.
        return rank, room(found.low, found.high), room(found.estimate, found.estimate)

    def room(low: float, high: float) -> float:
        least = min(low - b.threshold.value if b.is_lower else b.threshold.value - high for b in bounds)
        return -math.inf if math.isnan(least) else least

    return sorted(cells, key=strength, reverse=True)[enough - 1].interval
