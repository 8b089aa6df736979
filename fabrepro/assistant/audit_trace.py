"""What was really computed for a claim: from which runs, through which filters and measure."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fabrepro.claims.findings import Findings, Judged
from fabrepro.claims.verdicts import TestResult
from fabrepro.core.text import count
from fabrepro.pipelines.stages import StageCell
from fabrepro.plan.cell import Cell
from fabrepro.plan.experiments import sweeps
from fabrepro.plan.plan import Plan
from fabrepro.plan.scope import groups
from fabrepro.record.evidence import Run
from fabrepro.study.claim import describe
from fabrepro.study.units import Value
from fabrepro.study.where import listing

# MERGED: The six types of finding.
COMPOSITE, MISMATCH, MISSING, AMBIGUITY, EXTRA, BIAS = TYPES = (
    "composite violation",
    "definition mismatch",
    "missing implementation",
    "specification ambiguity",
    "extra behaviour",
    "generator-induced bias",
)


@dataclass(frozen=True)
class Finding:
    type: str
    # Empty for one about the whole study.
    claim: str
    says: str
    by: str = "code"

    @property
    def is_violation(self) -> bool:
        """What was computed is not what was asked. The rest, and a model's findings, call for a look."""
        return self.by == "code" and self.type in (COMPOSITE, MISMATCH, MISSING)


# MERGED: The settings that lie below a study's plain keys: flows, events, a queue's parameters, sysctls.
def nested_settings(cells: Sequence[Cell], plan: Plan) -> dict[str, list[str]]:
    """By a name such as `events.1.rate`, its values in these cells."""
    found: dict[str, dict[str, None]] = {}
    for sweep in sweeps(plan.source, plan.profile, whole=True):
        own = [cell for cell in cells if cell.experiment == sweep.name]
        blocks = (*sweep.topology.items(), *sweep.workload.items())
        leaves = (leaf for key, node in blocks if not isinstance(node, str) for leaf in _leaves(key, node))
        for name, words in leaves if own else ():
            varied = own if any(word.startswith("$") for word in words) else own[:1]
            values = (" ".join(_filled(word, cell) for word in words) for cell in varied)
            found.setdefault(name, {}).update(dict.fromkeys(values))
    return {name: list(values) for name, values in found.items()}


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
    # A command may also name a node.
    return str(cell.values.get(word[1:].lower(), word)) if word.startswith("$") else word


_NO_SETTINGS = ("kind", "builder", "bdp")


@dataclass(frozen=True)
class Step:
    """One test of a claim."""

    result: TestResult
    # Those that it is about, whether or not they were run, as the groups that its measure takes.
    groups: Sequence[Sequence[Cell]]
    runs: Sequence[Run]
    lines: Sequence[str]
    nested: Mapping[str, Sequence[str]]
    # The stage whose result it tests, where it tests no swept cells.
    stage: StageCell | None

    @property
    def cells(self) -> list[Cell]:
        return [cell for group in self.groups for cell in group]


@dataclass(frozen=True)
class Trace:
    judged: Judged
    steps: Sequence[Step]

    @property
    def cells(self) -> list[Cell]:
        return [cell for step in self.steps for cell in step.cells]

    @property
    def lines(self) -> list[str]:
        return [line for step in self.steps for line in step.lines] or [
            "nothing: the study calls it untestable"
        ]


def levels(cells: Iterable[Cell]) -> dict[str, list[Value]]:
    """Each setting's values."""
    found: dict[str, dict[Value, None]] = {}
    for cell in cells:
        for name, value in cell.names.items():
            if name not in _NO_SETTINGS:
                found.setdefault(name, {})[value] = None
    return {name: list(values) for name, values in found.items()}


def trace(judged: Judged, findings: Findings) -> Trace:
    plan, steps = findings.plan, []
    for result in judged.result.tests:
        used = {cell for group in result.groups for cell in group.members}
        used |= {each for cell in used for each in cell.upstream}
        bases = {run.base for run in findings.runs if run.cell in used and run.base}
        takes_base = result.test.measure.function or {"speedup", "efficiency"} & set(
            result.test.measure.subjects
        )
        runs = [run for run in findings.runs if run.cell in used or (takes_base and run.cell.id in bases)]
        about = [group.members for group in groups(result.test, plan.cells, plan.known_names)]
        cells = [cell for group in about for cell in group]
        stage = cells[0] if cells and isinstance(cells[0], StageCell) else None
        nested = nested_settings(cells, plan) if cells and not stage else {}
        lines = list(_lines(result, about, stage, nested, runs, findings))
        steps.append(Step(result, about, runs, lines, nested, stage))
    return Trace(judged, steps)


def _lines(
    result: TestResult,
    about: Sequence[Sequence[Cell]],
    stage: StageCell | None,
    nested: Mapping[str, Sequence[str]],
    runs: Sequence[Run],
    findings: Findings,
) -> Iterator[str]:
    plan, study = findings.plan, findings.plan.source.study
    cells, valid = [cell for group in about for cell in group], sum(run.is_valid for run in runs)
    yield f"test: {describe(result.test)}"
    if stage:
        yield f"stages: {' → '.join(each.name for each in (*stage.upstream, stage))}"
        yield f"data: {', '.join(sorted(stage.needs)) or 'none from outside'}, {stage.origin}"
    else:
        own = [
            study,
            *(study.experiments.get(name) for name in dict.fromkeys(cell.experiment for cell in cells)),
        ]
        filters = [f"without {each.text}" for part in own if part for each in part.exclude]
        filters += [f"scope {plan.scope.where.text}"] if plan.scope else []
        filters += [f"profile {plan.profile}"] if plan.profile else []
        filters += [f"where {result.test.where.text}"] if result.test.where else []
        yield (
            f"filters: {'; '.join(filters) or 'none'}, leaving"
            f" {len(set(cells))} of {count(len(plan.cells), 'cell')}"
        )
        settings = {
            name: values
            for name, values in levels(cells).items()
            if name != "experiment" or study.experiments
        }
        yield "settings: " + (
            "; ".join(f"{name} {listing(values)}" for name, values in settings.items()) or "none"
        )
    if nested:
        yield "nested settings: " + "; ".join(f"{name} {', '.join(own)}" for name, own in nested.items())
    kernels = " and ".join(dict.fromkeys(run.stored.kernel for run in runs if run.stored.kernel))
    made = f", {findings.provenance} on {findings.manifest.backend}" + f", Linux {kernels}" * bool(kernels)
    yield f"runs: {valid:,} valid, {len(runs) - valid:,} left out{made}" if runs else "runs: none"
    yield (
        f"verdict: {result.verdict}, on"
        f" {count(sum(len(sample.values) for sample in result.samples), 'value')}"
    )
