"""Whether the cells' intervals, taken together, meet an expectation. docs/statistics.md has the rules."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from fabrepro.claims.intervals import (
    ALPHA,
    MIN_REPEATS,
    ONE_SIDED_ERROR,
    RANGE,
    UNKNOWN,
    USUAL,
    Interval,
    Level,
    Sample,
    repeats_for,
    sample_interval,
)
from fabrepro.study.claim import Bound

Finding = Literal["meets", "contradicts", "open"]
Share = float | Literal["median"]
# A cell has an interval for each bound. They differ only for a ratio with a zero in it.
_Intervals = Sequence[Sequence[Interval]]

TOO_FEW_REPEATS = f"under {MIN_REPEATS} repeats"
NOT_DETERMINISTIC = "the result is declared deterministic, but its repeats differ"


@dataclass(frozen=True)
class CellDecision:
    interval: Interval
    finding: Finding
    obstacle: str


@dataclass(frozen=True)
class SignTest:
    """A count over the cells of a claim that have too few repeats to be decided one by one."""

    meeting: int
    failing: int
    # The chance that the larger count would be reached if each cell were a coin's toss.
    chance: float


@dataclass(frozen=True)
class Decision:
    finding: Finding
    # This is of the cell on which the claim turns: the median one, or the weakest of those that must pass.
    interval: Interval
    cells: Sequence[CellDecision]
    leans_for: bool
    # The indices of the few cells that the finding rests on, or would rest on, if they have too few
    # repeats to rule out chance; and how many repeats each of them needs.
    unconfirmed: Sequence[int] = ()
    repeats_to_confirm: int = 0
    # The cells at hand contradict the claim, but they are stand-ins, or those that are absent could save it.
    contradicts_in_part: bool = False
    # The intervals would decide the claim, but so few cells among so many could do that by chance.
    could_be_chance: bool = False
    sign_test: SignTest | None = None


def required(share: float, cells: int) -> int:
    """Return how many of the cells make up the share, rounded up."""
    return max(1, math.ceil(share * cells - 1e-9))


def decide(
    samples: Sequence[Sample], bounds: Sequence[Bound], share: Share, tests: int = 1, absent: int = 0
) -> Decision:
    """Decide one test of a claim.

    `tests` is the number of tests in the claim, any of which could refute it. `absent` is the number of
    cells that the claim needs and that have no sample, or only a stand-in.
    """
    question = _Question(samples, bounds, share, tests, absent)
    decision = question.decide(ONE_SIDED_ERROR)
    if decision.finding == "open":
        return _across_cells(question, decision)
    return _allowing_for_chance(question, decision)


@dataclass(frozen=True)
class _Question:
    samples: Sequence[Sample]
    bounds: Sequence[Bound]
    share: Share
    tests: int
    absent: int
    _known: dict[Level, _Intervals] = field(default_factory=dict)

    def intervals(self, level: Level) -> _Intervals:
        if level not in self._known:
            self._known[level] = [_cell_intervals(sample, self.bounds, level) for sample in self.samples]
        return self._known[level]

    def decide(self, one_sided_error: float) -> Decision:
        # Every cell is a chance to refute the claim by accident, so refutation takes wider intervals.
        own = self.intervals(Level(ALPHA, one_sided_error))
        wide = self.intervals(Level(ALPHA / len(self.samples) / self.tests, one_sided_error))
        cells = [
            CellDecision(_joined(usual), _finding(its_own, its_wide, self.bounds), _obstacle(sample))
            for sample, usual, its_own, its_wide in zip(
                self.samples, self.intervals(USUAL), own, wide, strict=True
            )
        ]
        genuine = [cell for cell, sample in zip(wide, self.samples, strict=True) if not sample.is_stand_in]
        finding: Finding = "open"
        if self._is_met(own):
            finding = "meets"
        elif self._is_refuted([*genuine, *[[UNKNOWN] * len(self.bounds)] * self.absent]):
            finding = "contradicts"

        estimates = [cell.interval.estimate for cell in cells if not math.isnan(cell.interval.estimate)]
        if self.share == "median":
            summary = _joined(_medians(self.intervals(USUAL)))
            leans_for = _meets(summary.estimate, self.bounds)
        else:
            summary = _turning_cell(cells, self.bounds, required(self.share, len(cells)))
            meeting = sum(_meets(estimate, self.bounds) for estimate in estimates)
            leans_for = meeting >= required(self.share, len(estimates))
        in_part = finding == "open" and self._is_refuted(wide)
        return Decision(finding, summary, cells, leans_for, contradicts_in_part=in_part)

    def needed(self, finding: Finding) -> int:
        """Return how many cells must have this finding for the claim to have it."""
        total = len(self.samples) if finding == "meets" else len(self.able("contradicts")) + self.absent
        if self.share == "median":
            return total // 2 + 1
        enough = required(self.share, total)
        return enough if finding == "meets" else total - enough + 1

    def able(self, finding: Finding) -> list[int]:
        """Return the indices of the cells that may count towards this finding."""
        return [i for i, sample in enumerate(self.samples) if finding == "meets" or not sample.is_stand_in]

    def _is_met(self, cells: _Intervals) -> bool:
        if self.share == "median":
            return _passes(_medians(cells), self.bounds)
        return sum(_passes(cell, self.bounds) for cell in cells) >= required(self.share, len(cells))

    def _is_refuted(self, cells: _Intervals) -> bool:
        if not cells:
            return False
        if self.share == "median":
            return _fails(_medians(cells), self.bounds)
        failing = sum(_fails(cell, self.bounds) for cell in cells)
        return failing > len(cells) - required(self.share, len(cells))


def _allowing_for_chance(question: _Question, decision: Decision) -> Decision:
    """Hold a finding to a stricter level if it rests on few of its cells.

    This is a partial conjunction test. If the finding is wrong, at least `at_risk` cells are truly on the
    other side, and each may have crossed by chance. The finding stands if too many crossed for that
    (Wilkinson's binomial test), or else if its cells pass sign tests with Bonferroni's correction. Each
    way takes half of ALPHA.
    """
    finding, samples = decision.finding, question.samples
    able, needed = question.able(finding), question.needed(finding)
    at_risk = max(1, len(able) - needed + 1)
    # Any test can refute a claim, at either end of a range, while support needs all of them.
    ways = question.tests * len(question.bounds) if finding == "contradicts" else 1
    if at_risk * ways == 1 or all(sample.is_deterministic for sample in samples):
        return decision
    deciding = [index for index in able if decision.cells[index].finding == finding]
    fewest = min((samples[index].repeats for index in deciding), default=0)
    each_crosses = max(ONE_SIDED_ERROR, 0.5**fewest)
    if ways * _at_least(len(deciding) - needed + 1, at_risk, each_crosses) <= ALPHA / 2:
        return decision

    one_sided_error = ALPHA / 2 / at_risk / ways
    strict = question.decide(one_sided_error)
    if strict.finding != finding:
        return replace(strict, could_be_chance=True, contradicts_in_part=False)
    deciding = [index for index in able if strict.cells[index].finding == finding]
    wanted = repeats_for(one_sided_error)
    unconfirmed = [index for index in deciding if samples[index].repeats < wanted]
    if len(deciding) - len(unconfirmed) >= needed or not unconfirmed:
        return decision
    decision = replace(decision, unconfirmed=unconfirmed, repeats_to_confirm=wanted)
    if finding == "contradicts" and _is_within_the_noise(question, decision, deciding, needed):
        return replace(decision, finding="open", could_be_chance=True)
    return decision


def _is_within_the_noise(
    question: _Question, decision: Decision, deciding: Sequence[int], needed: int
) -> bool:
    """Return whether the failing cells miss the line by less than the cells that lie across it vary.

    A few repeats that all fell on one hump of two look like a quiet cell. Until more repeats tell the two
    apart, such a cell must also fail with the typical half-width of the cells that are open.
    """
    across = [cell.interval for cell in decision.cells if cell.finding == "open" and not cell.obstacle]
    if not (widths := [each.high - each.low for each in across if math.isfinite(each.high - each.low)]):
        return False
    reach = statistics.median_low(widths) / 2
    estimates = [decision.cells[index].interval.estimate for index in deciding]
    borrowed = [[Interval(each, each - reach, each + reach)] * len(question.bounds) for each in estimates]
    return sum(_fails(cell, question.bounds) for cell in borrowed) < min(needed, len(deciding))


def _across_cells(question: _Question, decision: Decision) -> Decision:
    """Judge cells with too few repeats by a sign test across them. It can only give partial support."""
    samples, bounds = question.samples, question.bounds
    if len(samples) == 1 or not any(cell.obstacle == TOO_FEW_REPEATS for cell in decision.cells):
        return decision
    findings = [cell.finding for cell in decision.cells]
    for index, sample in enumerate(samples):
        if decision.cells[index].obstacle == TOO_FEW_REPEATS:
            runs = [sample_interval(sample, bound.threshold.value, RANGE) for bound in bounds]
            findings[index] = _finding(runs, runs, bounds)
    meeting, failing = findings.count("meets"), findings.count("contradicts")
    sign_test = SignTest(meeting, failing, _at_least(max(meeting, failing), len(samples), 0.5))
    is_met = meeting >= question.needed("meets") and meeting > failing and sign_test.chance <= ALPHA / 2
    return replace(decision, finding="meets" if is_met else "open", sign_test=sign_test)


def _at_least(count: int, trials: int, chance: float) -> float:
    """Return the binomial probability of `count` or more successes."""
    from scipy.special import bdtrc

    return float(bdtrc(count - 1, trials, chance)) if count > 0 else 1.0


def _cell_intervals(sample: Sample, bounds: Sequence[Bound], level: Level) -> list[Interval]:
    level = RANGE if sample.is_deterministic else level
    found = [sample_interval(sample, bound.threshold.value, level) for bound in bounds]
    if _obstacle(sample):
        return [Interval(each.estimate, -math.inf, math.inf) for each in found]
    return found


def _obstacle(sample: Sample) -> str:
    # No state of the machine excuses this, so it comes first.
    if sample.is_deterministic and sample.repeats and sample.is_finite and not sample.is_constant:
        return NOT_DETERMINISTIC
    if sample.obstacle:
        return sample.obstacle
    if not sample.is_finite:
        return "a repeat gave no finite number"
    if not sample.repeats:
        return "no valid run"
    if sample.repeats < MIN_REPEATS and not sample.is_deterministic:
        return TOO_FEW_REPEATS
    if sample.is_typically_undefined:
        return "the typical run gives 0 ÷ 0"
    return ""


def _meets(value: float, bounds: Iterable[Bound]) -> bool:
    return not math.isnan(value) and all(bound.met_by(value) for bound in bounds)


def _passes(cell: Sequence[Interval], bounds: Sequence[Bound]) -> bool:
    return all(b.met_by(each.low) and b.met_by(each.high) for each, b in zip(cell, bounds, strict=True))


def _fails(cell: Sequence[Interval], bounds: Sequence[Bound]) -> bool:
    return any(not (b.met_by(each.low) or b.met_by(each.high)) for each, b in zip(cell, bounds, strict=True))


def _finding(own: Sequence[Interval], wide: Sequence[Interval], bounds: Sequence[Bound]) -> Finding:
    if _passes(own, bounds):
        return "meets"
    return "contradicts" if _fails(wide, bounds) else "open"


def _joined(per_bound: Sequence[Interval]) -> Interval:
    return Interval(per_bound[0].estimate, per_bound[0].low, per_bound[-1].high)


def _median(values: Iterable[float], unknown: float) -> float:
    known = [value for value in values if not math.isnan(value)]
    middle = statistics.median(known) if known else math.nan
    return unknown if math.isnan(middle) else middle


def _medians(cells: _Intervals) -> list[Interval]:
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
