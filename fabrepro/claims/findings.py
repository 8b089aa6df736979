"""Everything that a report says, before any of it is laid out."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from fabrepro.claims.completeness import Gap, find_gap
from fabrepro.claims.measures import Measurer
from fabrepro.claims.reasons import Reason, explain
from fabrepro.claims.verdicts import ClaimResult, Overall, judge_claims, overall
from fabrepro.plan.cell import Cell, metrics_of
from fabrepro.plan.plan import Plan
from fabrepro.record.assessment import Assessment
from fabrepro.record.contents import Contents
from fabrepro.record.evidence import CellEvidence, Evidence, Run, evidence_of
from fabrepro.record.manifest import Manifest, wording
from fabrepro.record.published import DataSet
from fabrepro.study.analysis import Functions
from fabrepro.study.claim import Claim
from fabrepro.study.model import Published
from fabrepro.workloads.base import Metric

# MERGED: Measured cell means against published ones.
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


def cell_pairs(plan: Plan, evidence: Evidence, data: DataSet, metric: Metric) -> list[Pair]:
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


ADDED = "This claim was added after the record began."


@dataclass(frozen=True)
class Judged:
    result: ClaimResult
    reason: Reason
    # The same claim on the published data, and the data sets that it took.
    published: ClaimResult | None
    sources: Sequence[Published]
    # How the claim has changed since the record began, if it has.
    edit: str


@dataclass(frozen=True)
class Findings:
    manifest: Manifest
    plan: Plan
    runs: Sequence[Run]
    notes: Sequence[str]
    measured: Measurer
    published: Measurer
    data_sets: Sequence[DataSet]
    claims: Sequence[Judged]
    overall: Overall
    assessment: Assessment = field(default_factory=Assessment)
    # What the record lacks, if it is incomplete.
    gap: Gap | None = None

    @property
    def evidence(self) -> Evidence:
        return self.measured.evidence

    @property
    def metrics(self) -> Mapping[str, Metric]:
        return self.measured.metrics

    @property
    def provenance(self) -> str:
        if self.manifest.imported:
            return "imported"
        return (
            "simulated" if self.runs and all(run.origin == "simulated" for run in self.runs) else "measured"
        )

    @property
    def origin(self) -> str:
        manifest = self.manifest
        if manifest.imported:
            return manifest.imported.source
        return f"{manifest.backend}{f' at {manifest.site}' * bool(manifest.site)}, Linux {self.kernel}"

    @property
    def kernel_of(self) -> Mapping[str, str]:
        """Return the kernel of each cell, by the cell's id."""
        return self.measured.kernels

    @property
    def kernel(self) -> str:
        """All of them, in the order of the study's cells."""
        used = (self.kernel_of[cell.id] for cell in self.plan.cells if cell.id in self.kernel_of)
        return " and ".join(dict.fromkeys(filter(None, used))) or self.manifest.kernel

    @property
    def still_invalid(self) -> int:
        """Runs that were tried and never came out valid."""
        tried = {(run.cell.id, run.stored.repeat) for run in self.runs}
        return sum(repeat not in self.evidence[cell].by_repeat for cell, repeat in tried)


def judge_sweep(
    manifest: Manifest, plan: Plan, contents: Contents, data_sets: Sequence[DataSet], functions: Functions
) -> Findings:
    """Judge each claim of a sweep on the record's runs, and on the published data where there is any."""
    data_sets = [_as_it_applies(data, manifest.backend) for data in data_sets]
    measured = measurer_of(manifest, plan, contents.runs, functions)
    sources = _source_of_each_cell(plan, data_sets)
    theirs: dict[str, CellEvidence] = {cell: data.evidence[cell] for cell, data in sources.items()}
    published = Measurer(theirs, measured.metrics, functions, has_passes=False)
    claims = list(_judged(manifest, plan, measured, published, sources))
    gap = find_gap(manifest, plan, measured.evidence)
    verdict = overall_of(manifest, plan, claims, gap)
    return Findings(
        manifest,
        plan,
        contents.runs,
        contents.notes,
        measured,
        published,
        data_sets,
        claims,
        verdict,
        gap=gap,
    )


def overall_of(manifest: Manifest, plan: Plan, claims: Sequence[Judged], gap: Gap | None) -> Overall:
    """Return the overall verdict, with the remarks that must stand beside its counts."""
    tested = [claim.result.verdict for claim in claims if claim.result.tested]
    verdict = overall(tested, len(claims) - len(tested), plan.profile, gap)
    remarks = [verdict.counts]
    removed = manifest.first_claims.keys() - {claim.result.claim.id for claim in claims}
    changes = {"edited or added": sum(bool(claim.edit) for claim in claims), "removed": len(removed)}
    if changed := " and ".join(f"{number} {what}" for what, number in changes.items() if number):
        remarks.append(f"{changed} after the record began")
    if plan.scope and claims:
        remarks.append("on a declared part of the paper's matrix")
    if manifest.imported:
        remarks.append("a check of the claims on imported data, not a reproduction")
    return replace(verdict, counts="; ".join(remarks))


def measurer_of(manifest: Manifest, plan: Plan, runs: Sequence[Run], functions: Functions) -> Measurer:
    """Return the evidence of a record's runs, with what the claims must know about how they were made."""
    return Measurer(
        evidence_of(runs),
        metrics_of([*plan.cells, *plan.full]),
        functions,
        has_passes=not manifest.imported,
        kernels={run.cell.id: run.stored.kernel for run in runs},
        is_lab=manifest.backend_info.is_virtual,
    )


def _judged(
    manifest: Manifest, plan: Plan, measured: Measurer, published: Measurer, sources: Mapping[str, DataSet]
) -> Iterator[Judged]:
    whole = replace(plan, profile=None, cells=plan.full, lacking={})
    for result, reference in zip(judge_claims(plan, measured), judge_claims(whole, published), strict=True):
        cells = (cell for test in reference.tests for group in test.groups for cell in group.members)
        used = list({id(data): data.about for data in (sources[cell.id] for cell in cells)}.values())
        reason = explain(result, plan, None if manifest.imported else manifest.arguments)
        yield Judged(
            result, reason, reference if used else None, used, describe_edit(result.claim, manifest, plan)
        )


def _as_it_applies(data: DataSet, backend: str) -> DataSet:
    """One back end's known miss excuses no other."""
    if data.about.apart and data.about.apart.backend not in (None, backend):
        return replace(data, about=data.about.model_copy(update={"apart": None}))
    return data


def _source_of_each_cell(plan: Plan, data_sets: Sequence[DataSet]) -> dict[str, DataSet]:
    """An experiment takes the first data set that has any of its cells, so that sets are never mixed."""
    first: dict[str, DataSet] = {}
    for data in data_sets:
        for cell in plan.full:
            if cell.id in data.evidence:
                first.setdefault(cell.experiment, data)
    return {
        cell.id: first[cell.experiment]
        for cell in plan.full
        if cell.experiment in first and cell.id in first[cell.experiment].evidence
    }


def describe_edit(claim: Claim, manifest: Manifest, plan: Plan) -> str:
    then, now = manifest.first_claims.get(claim.id), wording(claim, plan)
    if then is None:
        return ADDED
    counts = f": it covered {then.cells}, and now covers {now.cells}" * (then.cells != now.cells)
    changes = [
        f"It said: {then.says}" * (then.says != now.says),
        f"It tested that {' and that '.join(then.tests)}." * (then.tests != now.tests),
        "analysis.py, which measures it, has changed." * (then.code != now.code),
        f"Its {plan.cell_noun}s, or their data or settings, have changed{counts}."
        * (then.settings not in ("", now.settings)),
    ]
    return " ".join(filter(None, ["This claim was edited after the record began.", *changes])) * any(changes)
