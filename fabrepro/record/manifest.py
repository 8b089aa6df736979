"""record.json: what a record is of, and where it was made."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from fabrepro import __version__, backends
from fabrepro.backends.base import BackendInfo
from fabrepro.plan.cell import digest
from fabrepro.plan.plan import Plan, offered, why_not
from fabrepro.study.claim import Claim, describe
from fabrepro.study.load import Approval, Source, from_text
from fabrepro.study.pipeline import Stock
from fabrepro.testbed.job import Facts, Kernel
from fabrepro.testbed.topology import Capacity

# MERGED: How a table is to be read. The record keeps this beside the table.
TABLE = "imported/table.csv"
# Raise this with any change that can give a stored table other runs, and keep the earlier reading.
RULES = 2


class Imported(BaseModel):
    file: str
    # Whose results they are.
    credit: str = ""
    # From a name of the study to the table's heading, perhaps with ":unit".
    columns: dict[str, str] = {}
    # Values that every row has.
    constants: dict[str, str] = {}
    # From the table's words to the study's.
    words: dict[str, str] = {}
    decimal: Literal["", "point", "comma"] = ""
    # Headings that are neither read nor checked.
    ignored: list[str] = []
    # The user has confirmed that the rows which fit no cell are of other set-ups, and are not misread.
    leave_out: bool = False
    # The rules under which the table was imported. Records of the first release do not say.
    rules: int = 1
    # A hidden file that holds the table until the import has moved it to its place.
    staged: str = ""

    @property
    def source(self) -> str:
        return f"{self.file}, by {self.credit}" if self.credit else self.file


FORMAT_VERSION = 1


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

    def source(self, folder: Path) -> Source:
        """Return the record's own copy of the study."""
        study, place = self.study, f"the study in {folder / 'record.json'}"
        source = from_text(study.name, study.text, study.analysis, place, study.keeps_quotes)
        return replace(source, files=study.files, built=study.built)

    @property
    def backend_info(self) -> BackendInfo:
        """Return the facts about the back end that made the runs."""
        return backends.info(self.backend)

    @property
    def where(self) -> str:
        """Say where the runs were made, as in "on FABRIC at TACC"."""
        return self.backend_info.where.format(backend=self.backend, site=self.site)

    @property
    def available(self) -> set[str]:
        return {*self.congestion_controls, *self.offered}


def now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="seconds")


def wording(claim: Claim, plan: Plan) -> Wording:
    covered, fingerprints = plan.basis_of(claim)
    cells = [cell for group in covered for cell in group.members]
    # Taking one away would lift the verdict.
    stand_ins = {cell.experiment for cell in cells if plan.source.study.stand_in_of(cell.experiment)}
    settings = digest(sorted(cell.id for cell in cells), *sorted(stand_ins), *fingerprints)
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
        offered=sorted(offered(on_offer)),
        why_not=why_not(on_offer),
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
        backend=backends.IMPORTED.name,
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
        "inventory": dict(plan.stock),
    }
