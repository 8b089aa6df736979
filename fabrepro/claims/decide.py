"""Decide whether the cells' intervals together meet an expectation.

docs/concepts/statistics.md has the rules.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from fabrepro.claims import intervals
from fabrepro.claims.intervals import ALPHA, MIN_REPEATS, ONE_SIDED_ERROR, Interval, Level, Sample
from fabrepro.study.claim import Bound

Finding = Literal["meets", "contradicts", "open"]
Share = float | Literal["median"]
# A cell has an interval for each bound. They differ only for a ratio with a zero in it.
_Intervals = Sequence[Sequence[Interval]]

_TOO_FEW_REPEATS = f"under {MIN_REPEATS} repeats"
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
    # This is the probability of the larger count or more, if each cell were decided by tossing a coin.
    chance: float


@dataclass(frozen=True)
class Decision:
    finding: Finding
    # This is the interval of the deciding cell: the median one, or the weakest of those that must pass.
    interval: Interval
    cells: Sequence[CellDecision]
    leans_for: bool
    # If the finding rests, or would rest, on a few cells with too few repeats to rule out chance, these
    # are their indices and the number of repeats that each of them needs.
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
    """The inputs of `decide`, with a cache of the cells' intervals."""

    samples: Sequence[Sample]
    bounds: Sequence[Bound]
    share: Share
    tests: int
    absent: int
    _known: dict[Level, _Intervals] = field(default_factory=dict)

    def at_level(self, level: Level) -> _Intervals:
        """Return the intervals of every cell at one level of strictness."""
        if level not in self._known:
            self._known[level] = [_cell_intervals(sample, self.bounds, level) for sample in self.samples]
        return self._known[level]

    def decide(self, one_sided_error: float) -> Decision:
        """Decide the test with this error for the order statistics."""
        # Every cell is a chance to refute the claim by accident, so refutation takes wider intervals.
        narrow = self.at_level(Level(ALPHA, one_sided_error))
        wide = self.at_level(Level(ALPHA / len(self.samples) / self.tests, one_sided_error))
        usual = self.at_level(intervals.USUAL)
        cells = [
            CellDecision(_joined(usual[i]), _finding(narrow[i], wide[i], self.bounds), _obstacle(sample))
            for i, sample in enumerate(self.samples)
        ]
        genuine = [cell for cell, sample in zip(wide, self.samples, strict=True) if not sample.is_stand_in]
        absent = [[intervals.UNKNOWN] * len(self.bounds)] * self.absent
        finding: Finding = "open"
        if self._is_met(narrow):
            finding = "meets"
        elif self._is_refuted([*genuine, *absent]):
            finding = "contradicts"

        estimates = [cell.interval.estimate for cell in cells if not math.isnan(cell.interval.estimate)]
        if self.share == "median":
            summary = _joined(_medians(usual))
            leans_for = _meets(summary.estimate, self.bounds)
        else:
            summary = _turning_cell(cells, self.bounds, required(self.share, len(cells)))
            meeting = sum(_meets(estimate, self.bounds) for estimate in estimates)
            leans_for = meeting >= required(self.share, len(estimates))
        in_part = finding == "open" and self._is_refuted(wide)
        return Decision(finding, summary, cells, leans_for, contradicts_in_part=in_part)

    def needed(self, finding: Finding) -> int:
        """Return how many cells must have this finding for the claim to have it."""
        total = len(self.samples) if finding == "meets" else len(self.eligible("contradicts")) + self.absent
        if self.share == "median":
            return total // 2 + 1
        enough = required(self.share, total)
        return enough if finding == "meets" else total - enough + 1

    def eligible(self, finding: Finding) -> list[int]:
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
    eligible = question.eligible(finding)
    needed = question.needed(finding)
    at_risk = max(1, len(eligible) - needed + 1)
    # Any test can refute a claim, at either end of a range, while support needs all of them.
    ways = question.tests * len(question.bounds) if finding == "contradicts" else 1
    if at_risk * ways == 1 or all(sample.is_deterministic for sample in samples):
        return decision
    deciding = [index for index in eligible if decision.cells[index].finding == finding]
    fewest = min((samples[index].repeats for index in deciding), default=0)
    crossing_chance = max(ONE_SIDED_ERROR, 0.5**fewest)
    if ways * _at_least(len(deciding) - needed + 1, at_risk, crossing_chance) <= ALPHA / 2:
        return decision

    one_sided_error = ALPHA / 2 / at_risk / ways
    strict = question.decide(one_sided_error)
    if strict.finding != finding:
        return replace(strict, could_be_chance=True, contradicts_in_part=False)
    deciding = [index for index in eligible if strict.cells[index].finding == finding]
    wanted = intervals.repeats_for(one_sided_error)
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
    """Return whether the failing cells miss the threshold by less than the undecided cells vary.

    A few repeats that all fell on one mode of a bimodal result look like a quiet cell. Until more repeats
    tell the two apart, such a cell must also fail with the typical half-width of the cells that are open.
    """
    undecided = [cell.interval for cell in decision.cells if cell.finding == "open" and not cell.obstacle]
    widths = [cell.high - cell.low for cell in undecided if math.isfinite(cell.high - cell.low)]
    if not widths:
        return False
    reach = statistics.median_low(widths) / 2
    estimates = [decision.cells[index].interval.estimate for index in deciding]
    widened = [[Interval(value, value - reach, value + reach)] * len(question.bounds) for value in estimates]
    return sum(_fails(cell, question.bounds) for cell in widened) < min(needed, len(deciding))


def _across_cells(question: _Question, decision: Decision) -> Decision:
    """Judge cells with too few repeats by a sign test across them. It can only give partial support."""
    samples, bounds = question.samples, question.bounds
    if len(samples) == 1 or not any(cell.obstacle == _TOO_FEW_REPEATS for cell in decision.cells):
        return decision
    findings = [cell.finding for cell in decision.cells]
    for index, sample in enumerate(samples):
        if decision.cells[index].obstacle == _TOO_FEW_REPEATS:
            runs = [intervals.sample_interval(sample, b.threshold.value, intervals.RANGE) for b in bounds]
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
    level = intervals.RANGE if sample.is_deterministic else level
    per_bound = [intervals.sample_interval(sample, bound.threshold.value, level) for bound in bounds]
    if _obstacle(sample):
        return [Interval(interval.estimate, -math.inf, math.inf) for interval in per_bound]
    return per_bound


def _obstacle(sample: Sample) -> str:
    """Return why a cell cannot decide a claim, or an empty string if it can."""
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
        return _TOO_FEW_REPEATS
    if sample.is_typically_undefined:
        return "the typical run gives 0 ÷ 0"
    return ""


def _meets(value: float, bounds: Iterable[Bound]) -> bool:
    return not math.isnan(value) and all(bound.met_by(value) for bound in bounds)


def _passes(cell: Sequence[Interval], bounds: Sequence[Bound]) -> bool:
    """Return whether a cell's whole interval meets every bound."""
    return all(b.met_by(span.low) and b.met_by(span.high) for span, b in zip(cell, bounds, strict=True))


def _fails(cell: Sequence[Interval], bounds: Sequence[Bound]) -> bool:
    """Return whether a cell's whole interval misses some bound."""
    return any(not (b.met_by(span.low) or b.met_by(span.high)) for span, b in zip(cell, bounds, strict=True))


def _finding(narrow: Sequence[Interval], wide: Sequence[Interval], bounds: Sequence[Bound]) -> Finding:
    if _passes(narrow, bounds):
        return "meets"
    return "contradicts" if _fails(wide, bounds) else "open"


def _joined(per_bound: Sequence[Interval]) -> Interval:
    """Join the intervals of a cell's bounds, taking the low end of the first and the high end of the last."""
    return Interval(per_bound[0].estimate, per_bound[0].low, per_bound[-1].high)


def _median(values: Iterable[float], unknown: float) -> float:
    known = [value for value in values if not math.isnan(value)]
    middle = statistics.median(known) if known else math.nan
    return unknown if math.isnan(middle) else middle


def _medians(cells: _Intervals) -> list[Interval]:
    return [
        Interval(
            _median((interval.estimate for interval in column), math.nan),
            _median((interval.low for interval in column), -math.inf),
            _median((interval.high for interval in column), math.inf),
        )
        for column in zip(*cells, strict=True)
    ]


def _turning_cell(cells: Sequence[CellDecision], bounds: Sequence[Bound], enough: int) -> Interval:
    """Return the interval of the weakest among the `enough` cells that support the claim best."""

    def strength(cell: CellDecision) -> tuple[int, float, float]:
        rank = ("contradicts", "open", "meets").index(cell.finding)
        interval = cell.interval
        # Cells without an interval are told apart by their estimates.
        return rank, margin(interval.low, interval.high), margin(interval.estimate, interval.estimate)

    def margin(low: float, high: float) -> float:
        smallest = min(low - b.threshold.value if b.is_lower else b.threshold.value - high for b in bounds)
        return -math.inf if math.isnan(smallest) else smallest

    return sorted(cells, key=strength, reverse=True)[enough - 1].interval
