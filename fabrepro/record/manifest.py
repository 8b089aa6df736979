"""record.json: what a record is of, and where it was made."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from fabrepro import __version__
from fabrepro.data.inventory import Stock
from fabrepro.plan import kernels
from fabrepro.plan.cell import digest
from fabrepro.plan.pipeline import PipelinePlan, plan_pipeline
from fabrepro.plan.plan import Plan, make_plan
from fabrepro.plan.scope import groups
from fabrepro.plan.stages import stage_cells
from fabrepro.record.importing.options import Imported
from fabrepro.study.approval import Approval
from fabrepro.study.claim import Claim, describe
from fabrepro.study.load import from_text
from fabrepro.testbed.capacity import Capacity
from fabrepro.testbed.job import Facts, Kernel

FORMAT_VERSION = 1
_USUAL_SEEDS = 5


class StoredStudy(BaseModel):
    name: str
    text: str
    analysis: str | None
    files: dict[str, str] = {}
    # What its own builders gave.
    built: dict[str, Any] = {}
    # Older records' stages got a quoted number as a number, and their cell ids rest on that.
    keeps_quotes: bool = False
    # For readers without fabrepro: each cell's id, swept values and settings, in base units.
    resolved: list[dict[str, Any]]


class Wording(BaseModel):
    says: str
    tests: list[str]
    # Of analysis.py, for a claim that it measures.
    code: str = ""
    # How many cells of the whole study it covers, and a digest of their settings.
    cells: int = 0
    settings: str = ""


class Manifest(BaseModel):
    format_version: int = FORMAT_VERSION
    study: StoredStudy
    profile: str | None
    seed: int
    repeats: int
    backend: str
    site: str = ""
    # The machines' first kernel, and its names. Each run has its own kernel.
    kernel: str
    congestion_controls: dict[str, str]
    # What any of the back end's kernels offered, and what they said about the rest.
    offered: list[str] = []
    why_not: dict[str, str] = {}
    # Needs whose kernel could not be installed, and why. The next sweep tries again.
    failed: dict[str, str] = {}
    versions: dict[str, str]
    hosts: dict[str, str]
    # For timed runs: the cores that were found, and what else their times depend on.
    capacity: Capacity | None = None
    fixed: dict[str, str] = {}
    # The study's key of that name, for a record that was made there.
    fabric: dict[str, Any] = {}
    started: str
    updated: str
    # The arguments of `fabrepro reproduce` that continue this record.
    arguments: list[str]
    # The claims as they stood before the first run.
    first_claims: dict[str, Wording]
    # Then the runs are the rows of a table.
    imported: Imported | None = None
    # For a pipeline, what there was of each data set.
    inventory: dict[str, Stock] = {}
    approval: Approval | None = None
    # This is when a lost record.json was made again. Edits to the claims before then are unknown.
    recovered: str = ""

    def plan(self, folder: Path) -> Plan:
        """From the record's own copy of the study."""
        place = f"the study in {folder / 'record.json'}"
        source = from_text(
            self.study.name, self.study.text, self.study.analysis, place, self.study.keeps_quotes
        )
        source = replace(source, files=self.study.files, built=self.study.built)
        if source.study.pipeline:
            return plan_pipeline(source, self.inventory, self.profile, self.repeats, self.seed)
        plan = make_plan(source, self.available, self.profile, self.repeats, self.seed, None, self.why_not)
        return plan.on(self.capacity).without(
            dict.fromkeys(plan.lacking, "The table has no rows for it.") if self.imported else self.failed
        )

    @property
    def available(self) -> set[str]:
        return {*self.congestion_controls, *self.offered}


def now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="seconds")


def wording(claim: Claim, plan: Plan) -> Wording:
    if isinstance(plan, PipelinePlan):
        # More seeds are no edit, so it is worded as for the usual number.
        plan = replace(plan, full=stage_cells(plan.source, plan.profile, _USUAL_SEEDS, plan.stock))
    covered = [group for test in claim.tests for group in groups(test, plan.full, plan.known_names)]
    cells = [cell for group in covered for cell in group.members]
    # Taking one away would lift the verdict.
    stand_ins = {cell.experiment for cell in cells if plan.source.study.stand_in_of(cell.experiment)}
    terms = (
        [plan.terms_of(test.measure.subject) for test in claim.tests]
        if isinstance(plan, PipelinePlan)
        else sorted({cell.workload.terms(cell.settings) for cell in cells} - {""})
    )
    settings = digest(sorted(cell.id for cell in cells), *sorted(stand_ins), *terms)
    code = digest(plan.source.analysis) if any(test.measure.function for test in claim.tests) else ""
    tests = [describe(test) for test in claim.tests]
    return Wording(says=claim.says, tests=tests, code=code, cells=len(covered), settings=settings)


def make_manifest(
    plan: Plan,
    backend: str,
    facts: Facts,
    on_offer: Sequence[Kernel],
    arguments: list[str],
    earlier: Manifest | None,
) -> Manifest:
    return Manifest(
        **_of_the_plan(plan),
        backend=backend,
        site=facts.site,
        kernel=facts.kernel,
        versions={"fabrepro": __version__, **facts.tools},
        congestion_controls=dict(facts.congestion_controls),
        offered=sorted(kernels.offered(on_offer)),
        why_not=kernels.why_not(on_offer),
        hosts=dict(facts.details),
        capacity=facts.capacity,
        fixed=dict(facts.fixed),
        fabric=plan.source.study.fabric.model_dump() if backend == "fabric" else {},
        started=earlier.started if earlier else now(),
        arguments=arguments,
        first_claims=_first_claims(plan, earlier),
        recovered=earlier.recovered if earlier else "",
    )


def imported_manifest(
    plan: Plan, study: str, imported: Imported, needs: Collection[str], earlier: Manifest | None
) -> Manifest:
    """`needs` are those of the table's rows."""
    absent = plan.source.study.optional.keys() - set(needs)
    # Another study, or another part of it, begins a new record.
    if earlier and (earlier.study.name, earlier.profile) != (plan.source.name, plan.profile):
        earlier = None
    return Manifest(
        **_of_the_plan(plan),
        backend="imported",
        kernel="",
        versions={"fabrepro": __version__},
        congestion_controls={},
        offered=sorted({need for cell in (*plan.cells, *plan.full) for need in cell.needs} - absent),
        hosts={},
        started=earlier.started if earlier else now(),
        arguments=[study],
        first_claims=_first_claims(plan, earlier),
        imported=imported,
    )


def _first_claims(plan: Plan, earlier: Manifest | None) -> dict[str, Wording]:
    return earlier.first_claims if earlier else {c.id: wording(c, plan) for c in plan.source.study.claims}


def replanned(earlier: Manifest, plan: Plan) -> Manifest:
    """For an edited study that needs no new run."""
    return earlier.model_copy(update=_of_the_plan(plan))


def _of_the_plan(plan: Plan) -> dict[str, Any]:
    source = plan.source
    resolved = [
        {"cell": c.id, "experiment": c.experiment, "values": c.columns, **c.setup} for c in plan.cells
    ]
    study = StoredStudy(
        name=source.name,
        text=source.text,
        analysis=source.analysis,
        files=dict(source.files),
        built=source.built,
        keeps_quotes=source.keeps_quotes,
        resolved=resolved,
    )
    return {
        "study": study,
        "profile": plan.profile,
        "seed": plan.seed,
        "repeats": plan.repeats,
        "updated": now(),
        "approval": source.approval,
        "inventory": dict(plan.stock) if isinstance(plan, PipelinePlan) else {},
    }
