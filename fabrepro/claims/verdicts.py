"""From evidence to a verdict on each claim, and on the study."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from fabrepro.claims.completeness import Gap, is_in_full
from fabrepro.claims.decide import NOT_DETERMINISTIC, Decision, decide
from fabrepro.claims.intervals import Sample
from fabrepro.claims.measures import Measurer
from fabrepro.plan.cell import Cell
from fabrepro.plan.checks import measure_kind
from fabrepro.plan.plan import Plan
from fabrepro.plan.scope import Group, groups, informative
from fabrepro.study.claim import Claim, Test, Verdict
from fabrepro.study.units import Kind

REPRODUCED = "substantially reproduced"
SMOKE_TEST = "quick"
PART_OF_A_TREND = "only part of the trend was run"


@dataclass(frozen=True)
class TestResult:
    test: Test
    kind: Kind
    groups: Sequence[Group]
    samples: Sequence[Sample]
    decision: Decision | None  # None without any data
    # How the evidence falls short of what the claim needs.
    shortfalls: Sequence[str]
    # The absent optional needs, if every one of the claim's cells has one.
    untested_for: frozenset[str]
    # What stood in for the paper's own set-up, which running more cells would not change.
    stand_ins: Sequence[str] = ()
    # What the cells that the machines were too small for would take.
    too_large: str = ""

    @property
    def verdict(self) -> Verdict:
        if not self.decision or self.decision.finding == "open":
            return "undecided"
        if self.decision.finding == "contradicts":
            return "not supported"
        if self.shortfalls or self.stand_ins or self.decision.sign_test:
            return "partially supported"
        return "supported"

    @property
    def unconfirmed(self) -> list[Group]:
        """Return the cells that the verdict rests on, if they need more repeats to rule out chance."""
        return [self.groups[index] for index in self.decision.unconfirmed] if self.decision else []

    @property
    def varying(self) -> list[Group]:
        """Return the cells whose repeats differ although the test is declared deterministic."""
        cells = self.decision.cells if self.decision else ()
        return [self.groups[index] for index, cell in enumerate(cells) if cell.obstacle == NOT_DETERMINISTIC]


@dataclass(frozen=True)
class ClaimResult:
    claim: Claim
    tests: Sequence[TestResult]

    @property
    def tested(self) -> bool:
        return not all(test.untested_for for test in self.tests)

    @property
    def verdict(self) -> Verdict:
        verdicts = {test.verdict for test in self.tests if test.decision}
        if "not supported" in verdicts:
            return "not supported"
        if "undecided" in verdicts or not verdicts:
            return "undecided"
        return (
            "supported" if all(test.verdict == "supported" for test in self.tests) else "partially supported"
        )

    @property
    def holds(self) -> bool:
        return self.verdict in ("supported", "partially supported")

    @property
    def lean(self) -> Literal["for", "against"] | None:
        """Of the estimates alone."""
        if any(sample.is_spoilt for test in self.tests for sample in test.samples):
            return None
        known = [
            t.decision
            for t in self.tests
            if t.decision and any(not math.isnan(c.interval.estimate) for c in t.decision.cells)
        ]
        return ("for" if all(decision.leans_for for decision in known) else "against") if known else None

    @property
    def deciding(self) -> TestResult | None:
        """The test that gave the claim its verdict. An untestable claim has none."""
        return min(self.tests, key=lambda t: (t.decision is None, t.verdict != self.verdict), default=None)


@dataclass(frozen=True)
class Overall:
    verdict: str
    counts: str


def judge_claims(plan: Plan, measurer: Measurer) -> list[ClaimResult]:
    return [
        ClaimResult(claim, [_judge_test(plan, measurer, test, len(claim.tests)) for test in claim.tests])
        for claim in plan.source.study.claims
    ]


def overall(verdicts: Sequence[Verdict], untested: int, profile: str | None, gap: Gap | None) -> Overall:
    """Sum up the verdicts of the tested claims. `gap` is what the record lacks, if it is incomplete."""
    partial, undecided = verdicts.count("partially supported"), verdicts.count("undecided")
    held = verdicts.count("supported") + partial
    parts = [f"{held} of {len(verdicts)} tested claim{'s' * (len(verdicts) != 1)} supported"]
    if partial:
        parts[0] += f", {partial} of them only partially"
    others = {"not supported": verdicts.count("not supported"), "undecided": undecided, "untested": untested}
    parts += [f"{count} {what}" for what, count in others.items() if count]

    verdict = "inconclusive"
    if not verdicts and not untested:
        parts = ["the study makes no claims"]
    elif profile == SMOKE_TEST:
        parts.append("the quick profile is a smoke test")
    elif untested >= len(verdicts):
        parts.append("that is half the claims or more")
    elif 4 * held >= 3 * len(verdicts):
        if not gap:
            verdict = REPRODUCED
        if not gap and 4 * (held - partial) < 3 * len(verdicts):
            parts.append("this rests on partial verdicts")
    elif 4 * (held + undecided) < 3 * len(verdicts):
        verdict = "not substantially reproduced"
    if gap and verdicts and profile != SMOKE_TEST:
        parts.append("the record is incomplete")
    return Overall(verdict, "; ".join(parts))


def _judge_test(plan: Plan, measurer: Measurer, test: Test, tests: int) -> TestResult:
    needed, planned = (
        informative(test.measure, groups(test, cells, plan.known_names), plan.curves)
        for cells in (plan.full, plan.cells)
    )
    tried = [group for group in planned if measurer.was_tried(group)]
    samples = [measurer.sample(test.measure, group) for group in tried]

    lacks = [frozenset().union(*map(plan.lacks, group.members)) for group in needed]
    absent: frozenset[str] = frozenset().union(*lacks)
    have = {group.identity: group for group in tried}
    found = [(group, have[group.identity]) for group in needed if group.identity in have]
    shortfalls = []
    profile = plan.source.study.profiles[plan.profile] if plan.profile else None
    if profile and profile.says and have and not found:
        shortfalls.append(f"the profile '{plan.profile}' is a stand-in ({profile.says.rstrip('.')})")
    elif len(found) < len(needed):
        why = f" ({', '.join(sorted(absent))} is absent)" if absent else ""
        shortfalls.append(f"only {len(found)} of the {len(needed)} cells that it needs were run{why}")
    in_full = {group.identity for group, run in found if _is_in_full(group, run)}
    if len(in_full) < len(found):
        shortfalls.append(f"the profile '{plan.profile}' shortens, thins or changes its runs")

    if test.measure.trend and not tried:
        # Part of a trend shows a lean, and decides nothing.
        parts = (Group(g.values, tuple(c for c in g.members if c.id in measurer.evidence)) for g in planned)
        tried = [part for part in parts if len(part.members) > 1]
        samples = [replace(measurer.sample(test.measure, g), obstacle=PART_OF_A_TREND) for g in tried]
        shortfalls = []
    # On logarithms no interval reaches 0, so a few repeats of one sign would settle the claim.
    signed = measurer.may_be_negative(test.measure) and any(b.threshold.value <= 0 for b in test.expect)
    stand_ins = [[text for cell in group.members for text in _stand_ins(plan, cell)] for group in tried]
    samples = [
        replace(
            sample,
            signed=sample.signed or signed,
            is_deterministic=test.deterministic,
            is_stand_in=bool(texts or (shortfalls and group.identity not in in_full)),
        )
        for group, sample, texts in zip(tried, samples, stand_ins, strict=True)
    ]
    if _reads_counts(test, measurer):
        samples = [each.without_lab_error() if each.is_constant else each for each in samples]
    able_to_refute = sum(not sample.is_stand_in for sample in samples)
    without_data = max(len(needed), len(samples) if not shortfalls else 0) - able_to_refute
    decision = decide(samples, test.expect, test.share, tests, without_data) if samples else None
    return TestResult(
        test,
        measure_kind(test, measurer.metrics),
        tried,
        samples,
        decision,
        shortfalls,
        untested_for=absent if all(lacks) and not tried else frozenset(),
        stand_ins=list(dict.fromkeys(text for texts in stand_ins for text in texts)),
        too_large=plan.too_large(cell for group in needed for cell in group.members),
    )


def _reads_counts(test: Test, measurer: Measurer) -> bool:
    """Return whether the test reads only numbers that a user's command prints, other than times and rates.

    If such a number is the same in every run, the machine does not decide it, and the lab adds no error.
    """
    if test.measure.function:
        return False
    metrics = [measurer.metrics[name] for name in test.measure.subjects]
    return all(metric.is_users and metric.kind not in ("time", "rate") for metric in metrics)


def _stand_ins(plan: Plan, cell: Cell) -> Iterator[str]:
    if says := plan.source.study.stand_in_of(cell.experiment):
        yield says.rstrip(".")
    asked = len(cell.topology.nodes)
    is_spread = cell.computation and not cell.computation.demand.gpus
    if plan.capacity and is_spread and (found := len(plan.capacity.of(cell.topology))) < asked:
        yield f"{found} machine{'s' * (found > 1)} stood in for {asked}"


def _is_in_full(needed: Group, run: Group) -> bool:
    """Return whether a profile kept the group's cells. It may lengthen runs and add points."""
    ran = {frozenset(cell.values.items()): cell for cell in run.members}
    return all(is_in_full(cell, ran.get(frozenset(cell.values.items()))) for cell in needed.members)


# MERGED: The fresh repeats that confirm a verdict which rests on a few of many cells.
def repeats_to_confirm(plan: Plan, measurer: Measurer) -> dict[str, int]:
    """Return, by cell id, how many repeats a cell needs in all before its verdicts can stand."""
    wanted: dict[str, int] = {}
    if plan.profile == SMOKE_TEST:
        return wanted
    for claim in judge_claims(plan, measurer):
        # One confirmed refutation settles a claim, whatever its other tests say.
        if any(test.verdict == "not supported" and not test.unconfirmed for test in claim.tests):
            continue
        for test in claim.tests:
            # Support for one test changes nothing while another is undecided or refuted.
            if not test.decision or (test.decision.finding == "meets" and not claim.holds):
                continue
            for group in test.unconfirmed:
                for cell in (*(each.id for each in group.members), *measurer.bases(test.test.measure, group)):
                    wanted[cell] = max(wanted.get(cell, 0), test.decision.repeats_to_confirm)
    return wanted
