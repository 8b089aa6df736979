"""Verdicts on a pipeline's results, and why its data can decide a claim or cannot."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from fabrepro.claims.completeness import gap_of, has_default_profile, repeats_asked
from fabrepro.claims.decide import decide
from fabrepro.claims.findings import Findings, Judged, describe_edit, measurer_of, overall_of
from fabrepro.claims.intervals import Sample
from fabrepro.claims.measures import Measurer
from fabrepro.claims.reasons import Reason, about_few_repeats, explain, show_interval
from fabrepro.claims.verdicts import ClaimResult, TestResult
from fabrepro.core.text import count
from fabrepro.pipelines.data import missing, shortfall
from fabrepro.pipelines.plan import PipelinePlan
from fabrepro.pipelines.stages import StageCell, TaskOutcome, stage_cells, task_outcomes, timing_obstacle
from fabrepro.plan.cell import Cell
from fabrepro.plan.scope import Group
from fabrepro.record.contents import Contents
from fabrepro.record.evidence import Evidence, Run
from fabrepro.record.manifest import Manifest
from fabrepro.study.claim import Claim, Test, words
from fabrepro.study.units import SUFFIX

_SIMULATED = "real data"


@dataclass(frozen=True)
class Results:
    plan: PipelinePlan
    runs: Sequence[Run]

    def last_run(self, cell: StageCell) -> Run | None:
        """The valid one, if there is one."""
        own = (run for run in self.runs if run.cell is cell)
        return max(own, key=lambda run: (run.is_valid, run.stored.attempt), default=None)

    def values(self, name: str) -> dict[int, float | None]:
        """By repeat."""
        cell = self.plan.stage_of(name)
        run, column = self.last_run(cell), name + SUFFIX[cell.settings.results[name].unit]
        found = run.judgement.by_repeat.items() if run else ()
        return {repeat: values[column] for repeat, values in sorted(found) if column in values}

    def sample(self, name: str) -> Sample:
        values, is_log = self.values(name), self.plan.stage_of(name).settings.results[name].log
        known = [value for value in values.values() if value is not None]
        # Leaving such repeats out would let the stage pick its evidence.
        gap = "some repeats gave no number" * (len(known) < len(values))
        if self.plan.is_over_seeds(name) and 1 < len(values) != self.plan.repeats:
            gap = f"it has {len(values)} values for {self.plan.repeats} seeds"
        cell = self.plan.stage_of(name)
        clash = next((text for each in (*cell.upstream, cell) for text in self.clashes(each)), "")
        runs = ((each, self.last_run(each)) for each in (cell, *cell.upstream))
        made_by = [(each.settings, run.folder) for each, run in runs if run and run.folder]
        timing = timing_obstacle(cell.settings, name, known, made_by)
        return Sample(known, signed=not is_log, obstacle=clash or gap or timing, is_spoilt=bool(timing))

    def account(self, cell: StageCell) -> TaskOutcome | None:
        """Of its valid run."""
        run = self.last_run(cell)
        return task_outcomes(run.folder).get(cell.name) if run and run.is_valid and run.folder else None

    def clashes(self, cell: StageCell) -> Iterator[str]:
        """An earlier stage that was computed again may have come out differently."""
        own, reads = self.account(cell), {each.name: self.account(each) for each in cell.reads}
        for name, given in cell.settings.inputs.items():
            stage, _, output = given.partition("/")
            if (
                own
                and output
                and (earlier := reads[stage.lower()])
                and earlier.wrote.get(output) != own.read.get(name)
            ):
                yield f"the stage {cell.name} read another {given} than the record has, so use a new record"

    def why_no_run(self, cell: StageCell) -> str:
        """Empty for a stage with a valid run."""
        if (own := self.last_run(cell)) and own.is_valid:
            return ""
        for each in (*cell.upstream, cell):
            if (run := self.last_run(each)) and not run.is_valid:
                return f"The stage {each.name} gave nothing: {run.judgement.reason.rstrip('.')}."
        return self.plan.why_skipped(cell) or f"The stage {cell.name} has not been run."


def judge_claim(claim: Claim, results: Results) -> tuple[ClaimResult, Reason]:
    if claim.untestable:
        return ClaimResult(claim, ()), explain(ClaimResult(claim, ()), results.plan, None)
    tests = [_judge_test(test, results, len(claim.tests)) for test in claim.tests]
    names = [test.measure.subject for test in claim.tests]
    texts = [_explain(test, results) for test in tests]
    if len(set(texts)) > 1:
        texts = [f"Test {number}: {text}" for number, text in enumerate(texts, 1)]
    if stand_ins := dict.fromkeys(text for test in tests for text in test.stand_ins):
        texts.append(
            "The evidence can support the claim only partially, and cannot refute it: "
            f"{'; '.join(stand_ins)}."
        )
    texts += (way for name in names for way in _ways(results.plan, name))
    return ClaimResult(claim, tests), Reason(" ".join(dict.fromkeys(filter(None, texts))))


def _judge_test(test: Test, results: Results, tests: int) -> TestResult:
    plan, name = results.plan, test.measure.subject
    cell, sample = plan.stage_of(name), results.sample(name)
    kind = cell.settings.results[name].unit
    if (absent := _absent(plan, name)) or not results.values(name):
        return TestResult(test, kind, (), (), None, (), frozenset(absent))
    stand_ins = list(dict.fromkeys(text.rstrip(".") for text in _stand_ins(results, name) if text))
    sample = replace(sample, is_deterministic=test.deterministic, is_stand_in=bool(stand_ins))
    decision = decide([sample], test.expect, 1.0, tests, absent=1 if stand_ins else 0)
    return TestResult(
        test, kind, [Group(cell.values, (cell,))], [sample], decision, (), frozenset(), stand_ins
    )


def _absent(plan: PipelinePlan, name: str) -> list[str]:
    """What the result cannot be had without."""
    cell = plan.stage_of(name)
    if cell.is_simulated:
        return [_SIMULATED]
    groups, absent = cell.settings.results[name].groups, []
    for need in sorted(cell.needs):
        data, stock = plan.pipeline.data[need], plan.stock[need]
        if need in plan.lacking:
            absent.append(data.label)
        elif groups and stock.samples and (lacking := missing(data, stock, groups)):
            absent.append(f"{' and '.join(lacking)} in {data.label}")
    return absent or [f"the stage {each.name}" for each in (*cell.upstream, cell) if each.settings.skip][:1]


def _shortfalls(plan: PipelinePlan, name: str) -> Iterator[tuple[str, str]]:
    """Each with the way to the rest."""
    cell = plan.stage_of(name)
    for need in sorted(cell.needs.difference(plan.lacking)):
        data, stock = plan.pipeline.data[need], plan.stock[need]
        if stock.samples and (short := shortfall(data, stock, cell.settings.results[name].groups)):
            yield f"{data.label} has {short}", data.paper.rest


def _stand_ins(results: Results, name: str) -> Iterator[str]:
    plan = results.plan
    cell, study = plan.stage_of(name), plan.source.study
    for each in (*cell.upstream, cell):
        if (run := results.last_run(each)) and run.is_valid and run.judgement.reason:
            yield f"the stage {each.name} says that {run.judgement.reason}"
    yield from (text for text, _ in _shortfalls(plan, name))
    yield from (each.settings.stand_in for each in (*cell.upstream, cell))
    yield cell.settings.results[name].stand_in
    if plan.profile and not study.profiles[plan.profile].whole:
        usual = {each.id for each in stage_cells(plan.source, None, plan.repeats, plan.stock)}
        yield f"the profile '{plan.profile}' changes how it is computed" * (cell.id not in usual)


def _ways(plan: PipelinePlan, name: str) -> list[str]:
    if (cell := plan.stage_of(name)).is_simulated:
        return []
    ways = [plan.lacking[need] for need in sorted(plan.lacks(cell))] or [
        e.settings.skip for e in (*cell.upstream, cell)
    ]
    return [*ways, *(way for _, way in _shortfalls(plan, name))]


def _explain(result: TestResult, results: Results) -> str:
    name = result.test.measure.subject
    cell = results.plan.stage_of(name)
    if _SIMULATED in result.untested_for:
        return "Untested: the data is simulated. It checks the machinery, and says nothing about the claim."
    if result.untested_for:
        return f"Untested: it needs {' and '.join(sorted(result.untested_for))}."
    if not (decision := result.decision):
        return results.why_no_run(cell) or f"The stage {cell.name} gave no value of {name}."
    (sample,), expected = result.samples, words(result.test.expect)
    relation = {"meets": "meets", "contradicts": "contradicts", "open": "does not settle"}[
        decision.cells[0].finding
    ]
    noun = "seed" if results.plan.is_over_seeds(name) else "repeat"
    over = f"{len(sample.values)} {noun}{'s' * (len(sample.values) != 1)}"
    text = (
        f"Over {over}, {name} is {show_interval(decision.interval, result.kind)}, which {relation} {expected}"
    )
    if decision.cells[0].finding != "open":
        if sample.is_deterministic:
            return f"{text}. The result is declared deterministic, so one run decides."
        constant = ["No variation observed between repeats."] if sample.is_constant else []
        return " ".join([f"{text}.", *constant, *about_few_repeats(sample.repeats)])
    if not (math.isnan(decision.interval.estimate) or sample.is_spoilt):
        text += f" and leans {'for' if decision.leans_for else 'against'} it"
    if obstacle := decision.cells[0].obstacle:
        if sample.repeats == 1 and not sample.obstacle:
            obstacle += ". If every run gives the same result, add deterministic: true to the claim"
        return f"{text}: {obstacle}."
    return f"{text}; {'more seeds' if noun == 'seed' else 'only more data'} might."


def judge_pipeline(manifest: Manifest, plan: PipelinePlan, contents: Contents) -> Findings:
    """Judge each claim of a pipeline on the results of its stages."""
    results = Results(plan, contents.runs)
    claims = [
        Judged(*judge_claim(claim, results), None, (), describe_edit(claim, manifest, plan))
        for claim in plan.source.study.claims
    ]
    measured = measurer_of(manifest, plan, contents.runs, {})
    published = Measurer({}, measured.metrics, {}, has_passes=False)
    changed = 0 if has_default_profile(manifest, plan) else len(_changed_stages(plan))
    gap = gap_of(
        manifest, plan, changed, _lacking_stages(plan, measured.evidence, repeats_asked(manifest, plan))
    )
    verdict = overall_of(manifest, plan, claims, gap)
    return Findings(
        manifest, plan, contents.runs, contents.notes, measured, published, (), claims, verdict, gap=gap
    )


def _changed_stages(plan: PipelinePlan) -> list[Cell]:
    if not plan.profile or plan.source.study.profiles[plan.profile].whole:
        return []
    planned = {cell.id for cell in plan.cells if not plan.why_skipped(cell)}
    usual = stage_cells(plan.source, None, plan.repeats, plan.stock)
    return [cell for cell in usual if cell.id not in planned and not plan.why_skipped(cell)]


def _lacking_stages(plan: PipelinePlan, evidence: Evidence, seeds: int) -> str:
    stages = [cell for cell in plan.cells if not plan.why_skipped(cell)]
    if unrun := [cell.name for cell in stages if not (cell.id in evidence and evidence[cell.id].by_repeat)]:
        return f"it has no valid run of {count(len(unrun), 'stage')} ({', '.join(unrun)})"
    if plan.repeats < seeds and any(cell.settings.seeded for cell in stages):
        return f"it has {plan.repeats} of the {seeds} seeds that the study asks for"
    return ""
