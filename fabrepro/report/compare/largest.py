"""Find where the records are furthest apart, whether or not the repeats suffice to call a difference."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest

from fabrepro.claims.differences import Samples
from fabrepro.plan.cell import Cell, full_label
from fabrepro.report.blocks import Table
from fabrepro.report.compare.pairs import Contrast, Matches, reference_of, samples_of
from fabrepro.report.compare.records import Entry
from fabrepro.study.units import show
from fabrepro.text import count
from fabrepro.workloads.seam import Metric

# From this factor on, two values are called far apart.
WIDE = 1.5
MAX_ROWS = 6
MAX_NAMED = 3
NOT_TESTED = "not tested"


@dataclass(frozen=True)
class Gap:
    """One metric's typical values in one cell of two records."""

    reference: Entry
    other: Entry
    metric: Metric
    cell: Cell
    samples: Samples
    finding: str

    @property
    def values(self) -> tuple[float, float]:
        return self.samples.typical(self.samples.reference), self.samples.typical(self.samples.other)

    @property
    def factor(self) -> float:
        """Return the larger magnitude over the smaller. A halving ranks with a doubling."""
        old, new = self.values
        low, high = sorted((abs(old), abs(new)))
        if self.metric.kind == "number" and not low and high >= 1:
            # Otherwise one retransmission against none would outrank everything.
            return high
        if old == new:
            return 1.0
        return high / low if low and old * new > 0 else math.inf

    @property
    def size(self) -> str:
        """Say how the later record's value compares, as in "74 times higher" or "3% lower"."""
        old, new = self.values
        way = "higher" if new > old else "lower"
        if old == new:
            return "equal"
        if old <= 0 or new <= 0:
            return f"{show(abs(new - old), self.metric.kind, 3).replace('%', ' points')} {way}"
        if self.factor >= 2:
            return f"{show(self.factor, 'number', 2)} times {way}"
        return f"{show(abs(new / old - 1), 'fraction', 2)} {way}"


def gaps(entries: Sequence[Entry], matches: Matches, contrasts: Sequence[Contrast]) -> list[Gap]:
    """Return every tested gap, the largest first, and then the wide ones in metrics that are not tested."""
    tested = [
        Gap(each.reference, each.other, each.metric, cell, difference.samples, difference.finding)
        for each in contrasts
        for cell, difference in each.cells
    ]
    others = [gap for gap in _untested(entries, matches, contrasts) if _is_notable(gap)]
    return [gap for found in (tested, others) for gap in sorted(found, key=lambda gap: -gap.factor)]


def sentence(found: Sequence[Gap]) -> str:
    """Name the largest gap of each metric that has a wide one, or else the largest of all."""
    if not found:
        return ""
    wide = [gap for gap in found if gap.factor >= WIDE]
    if not wide:
        if found[0].factor == 1:
            return "The typical values are equal in every shared cell."
        return f"The largest difference: {_described(found[0])}."
    cells = count(len({gap.cell for gap in wide}), "shared cell")
    named = "; ".join(map(_described, _first_of_each_metric(wide)[:MAX_NAMED]))
    return f"The records differ by a factor of {WIDE:g} or more in {cells}. The largest differences: {named}."


def table(found: Sequence[Gap]) -> Table:
    """List the largest gaps. The metrics take turns, so that one cannot fill the list."""
    unequal = [gap for gap in found if gap.values[0] != gap.values[1]]
    by_metric: dict[str, list[Gap]] = {}
    for gap in unequal:
        by_metric.setdefault(gap.metric.name, []).append(gap)
    chosen = {id(gap): gap for rank in zip_longest(*by_metric.values()) for gap in rank if gap}
    places = set(list(chosen)[:MAX_ROWS])
    rows = [
        [
            gap.metric.title,
            full_label(gap.cell),
            f"{gap.other.letter} is {gap.size} than {gap.reference.letter}",
            " against ".join(show(value, gap.metric.kind, 3) for value in reversed(gap.values)),
            f"{len(gap.samples.other)} and {len(gap.samples.reference)}",
            gap.finding,
        ]
        for gap in unequal
        if id(gap) in places
    ]
    return Table(["Largest differences", "Cell", "Size", "Typical values", "Runs", "Finding"], rows)


def _described(gap: Gap) -> str:
    old, new = (show(value, gap.metric.kind, 3) for value in gap.values)
    where = f" at {full_label(gap.cell)}" if gap.cell.values else ""
    return (
        f"{gap.other.letter} has {gap.size} {gap.metric.title} than {gap.reference.letter}{where}"
        f" ({new} against {old})"
    )


def _first_of_each_metric(found: Sequence[Gap]) -> list[Gap]:
    firsts: dict[str, Gap] = {}
    for gap in found:
        firsts.setdefault(gap.metric.name, gap)
    return list(firsts.values())


def _untested(entries: Sequence[Entry], matches: Matches, contrasts: Sequence[Contrast]) -> Iterator[Gap]:
    tested = {(each.other, each.metric.name) for each in contrasts}
    for other in entries:
        if reference := reference_of(other, matches):
            for metric in reference.findings.metrics.values():
                if (other, metric.name) not in tested:
                    found = samples_of(reference, other, matches[reference, other], metric)
                    yield from (Gap(reference, other, metric, *each, NOT_TESTED) for each in found.items())


def _is_notable(gap: Gap) -> bool:
    """Leave out what differs manyfold between any two runs: small shares and waits, and erratic counts."""
    old, new = gap.values
    first, second = gap.samples.reference, gap.samples.other
    if min(first) <= max(second) and min(second) <= max(first):
        return False
    least = {"fraction": 0.05, "time": 0.001}.get(gap.metric.kind, 0)
    return gap.factor >= WIDE and abs(new - old) >= least
