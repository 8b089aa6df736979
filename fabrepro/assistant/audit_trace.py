"""Trace what was computed for a claim: from which runs, and through which filters and measure."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fabrepro.claims.findings import Findings, JudgedClaim
from fabrepro.claims.verdicts import TestResult
from fabrepro.core.text import count
from fabrepro.pipelines.stages import StageCell
from fabrepro.plan.cell import Cell
from fabrepro.plan.experiments import sweeps
from fabrepro.plan.plan import Plan
from fabrepro.plan.scope import groups
from fabrepro.record.evidence import Run
from fabrepro.study.claim import describe_test
from fabrepro.study.units import Value
from fabrepro.study.where import listing

COMPOSITE, MISMATCH, MISSING, AMBIGUITY, EXTRA, BIAS = TYPES = (
    "composite violation",
    "definition mismatch",
    "missing implementation",
    "specification ambiguity",
    "extra behaviour",
    "generator-induced bias",
)


_NO_SETTINGS = ("kind", "builder", "bdp")


@dataclass(frozen=True)
class Finding:
    type: str
    # This is empty for a finding about the whole study.
    claim: str
    says: str
    by: str = "code"

    @property
    def is_violation(self) -> bool:
        """Say whether code found that what was computed is not what was asked. The rest are notes."""
        return self.by == "code" and self.type in (COMPOSITE, MISMATCH, MISSING)


@dataclass(frozen=True)
class Step:
    """One test of a claim."""

    result: TestResult
    # These are the test's cells, whether or not they were run, in the groups that its measure compares.
    groups: Sequence[Sequence[Cell]]
    runs: Sequence[Run]
    lines: Sequence[str]
    nested: Mapping[str, Sequence[str]]
    # This is set if the test is on the result of a stage, and not on swept cells.
    stage: StageCell | None

    @property
    def cells(self) -> list[Cell]:
        """Return the cells of all the test's groups."""
        return [cell for group in self.groups for cell in group]


@dataclass(frozen=True)
class Trace:
    judged: JudgedClaim
    steps: Sequence[Step]

    @property
    def cells(self) -> list[Cell]:
        """Return the cells of all the claim's tests."""
        return [cell for step in self.steps for cell in step.cells]

    @property
    def lines(self) -> list[str]:
        """Return the trace as lines of text, for a person or a model to read."""
        lines = [line for step in self.steps for line in step.lines]
        return lines or ["nothing: the study calls it untestable"]


def levels(cells: Iterable[Cell]) -> dict[str, list[Value]]:
    """Return the distinct values that each setting has in these cells."""
    settings: dict[str, dict[Value, None]] = {}
    for cell in cells:
        for name, value in cell.names.items():
            if name not in _NO_SETTINGS:
                settings.setdefault(name, {})[value] = None
    return {name: list(values) for name, values in settings.items()}


def trace_of(judged: JudgedClaim, findings: Findings) -> Trace:
    """Return the cells, runs and settings behind each of a claim's tests."""
    plan = findings.plan
    steps = []
    for result in judged.result.tests:
        used = {cell for group in result.groups for cell in group.members}
        used |= {upstream for cell in used for upstream in cell.upstream}
        bases = {run.base for run in findings.runs if run.cell in used and run.base}
        measure = result.test.measure
        takes_base = measure.function or {"speedup", "efficiency"} & set(measure.subjects)
        runs = [run for run in findings.runs if run.cell in used or (takes_base and run.cell.id in bases)]
        planned = [group.members for group in groups(result.test, plan.cells, plan.known_names)]
        cells = [cell for group in planned for cell in group]
        stage = cells[0] if cells and isinstance(cells[0], StageCell) else None
        nested = _nested_settings(cells, plan) if cells and not stage else {}
        lines = [f"test: {describe_test(result.test)}"]
        lines += _stage_lines(stage) if stage else _cell_lines(result, cells, nested, plan)
        lines += _result_lines(result, runs, findings)
        steps.append(Step(result, planned, runs, lines, nested, stage))
    return Trace(judged, steps)


def _stage_lines(stage: StageCell) -> Iterator[str]:
    yield f"stages: {' → '.join(cell.name for cell in (*stage.upstream, stage))}"
    yield f"data: {', '.join(sorted(stage.needs)) or 'none from outside'}, {stage.origin}"


def _cell_lines(
    result: TestResult, cells: Sequence[Cell], nested: Mapping[str, Sequence[str]], plan: Plan
) -> Iterator[str]:
    study = plan.source.study
    experiments = map(study.experiments.get, dict.fromkeys(cell.experiment for cell in cells))
    filters = [f"without {rule.text}" for part in (study, *experiments) if part for rule in part.exclude]
    if plan.scope:
        filters.append(f"scope {plan.scope.where.text}")
    if plan.profile:
        filters.append(f"profile {plan.profile}")
    if result.test.where:
        filters.append(f"where {result.test.where.text}")
    kept = f"{len(set(cells))} of {count(len(plan.cells), 'cell')}"
    yield f"filters: {'; '.join(filters) or 'none'}, leaving {kept}"
    settings = levels(cells)
    if not study.experiments:
        settings.pop("experiment", None)
    listed = "; ".join(f"{name} {listing(values)}" for name, values in settings.items())
    yield f"settings: {listed or 'none'}"
    if nested:
        yield "nested settings: " + "; ".join(f"{key} {', '.join(values)}" for key, values in nested.items())


def _result_lines(result: TestResult, runs: Sequence[Run], findings: Findings) -> Iterator[str]:
    valid = sum(run.is_valid for run in runs)
    origin = f"{findings.provenance} on {findings.manifest.backend}"
    if kernels := " and ".join(dict.fromkeys(run.stored.kernel for run in runs if run.stored.kernel)):
        origin += f", Linux {kernels}"
    yield f"runs: {valid:,} valid, {len(runs) - valid:,} left out, {origin}" if runs else "runs: none"
    values = sum(len(sample.values) for sample in result.samples)
    yield f"verdict: {result.verdict}, on {count(values, 'value')}"


def _nested_settings(cells: Sequence[Cell], plan: Plan) -> dict[str, list[str]]:
    """Return the cells' values for flows, events, queues and sysctls, by names such as `events.1.rate`."""
    settings: dict[str, list[str]] = {}
    for sweep in sweeps(plan.source, plan.profile, whole=True):
        members = [cell for cell in cells if cell.experiment == sweep.name]
        if not members:
            continue
        blocks = (*sweep.topology.items(), *sweep.workload.items())
        leaves = (leaf for key, node in blocks if not isinstance(node, str) for leaf in _leaves(key, node))
        for name, words in leaves:
            varied = members if any(word.startswith("$") for word in words) else members[:1]
            values = (" ".join(_filled(word, cell) for word in words) for cell in varied)
            settings.setdefault(name, []).extend(values)
    return {name: list(dict.fromkeys(values)) for name, values in settings.items()}


def _leaves(name: str, node: Any) -> Iterator[tuple[str, list[str]]]:
    if isinstance(node, dict):
        for key, child in node.items():
            yield from _leaves(f"{name}.{key}", child)
    elif isinstance(node, list) and any(isinstance(item, dict) for item in node):
        for number, item in enumerate(node, 1):
            yield from _leaves(f"{name}.{number}", item)
    elif node:
        yield name, list(map(str, node)) if isinstance(node, list) else [str(node)]


def _filled(word: str, cell: Cell) -> str:
    # In a command, `$name` may be a node and not a swept value. It is then left as it is.
    return str(cell.values.get(word[1:].lower(), word)) if word.startswith("$") else word
