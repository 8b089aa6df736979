"""Run a study. The commands and the Python API all come through here."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from fabrepro import backends
from fabrepro.backends.base import Backend, Lease, Request
from fabrepro.core.console import columns, say
from fabrepro.core.errors import BadInput
from fabrepro.core.text import count
from fabrepro.plan.cell import full_label
from fabrepro.plan.plan import Plan, offered, require_cells, why_not
from fabrepro.record.assessment import read_assessment
from fabrepro.record.contents import Contents, finish_import, read_contents
from fabrepro.record.evidence import Progress
from fabrepro.record.manifest import Manifest
from fabrepro.record.published import DataSet, read_published
from fabrepro.record.store import LostManifest, Record, writing
from fabrepro.run import consent, kinds, overview, resume
from fabrepro.run.options import Options
from fabrepro.study.analysis import Functions
from fabrepro.study.load import Source, load, require_approval

if TYPE_CHECKING:
    from fabrepro.claims.findings import Findings
    from fabrepro.report.build import WantedExtent

# After a pass that is shorter than this, the report has no figures. They would take much of the time.
_WORTH_FIGURES_S = 300


@dataclass(frozen=True)
class Result:
    """This is what became of a record: its findings, and how many of its runs are still not valid."""

    folder: Path
    findings: Findings
    invalid_runs: int


def reproduce(options: Options) -> Result:
    """Make the runs that a study's record lacks, judge the claims, and write the report."""
    # Plan, and ask before any of the study's code runs.
    plan, backend = plan_with_consent(options)
    kind = kinds.kind_of(plan.source)
    functions = consent.functions_of(plan.source, options.yes)
    folder = options.folder(plan, backend.name)
    plan = kind.with_inputs(plan, _earlier_manifest(folder))

    with writing(folder) as record:
        say(describe(plan, backend, options) + "\n")
        progress = _resume_without_machines(record, plan, backend, options)
        if progress:
            published = read_published(record, progress.plan, functions)
        else:
            # Acquire machines, and execute the missing runs. Each goes into the record as it ends.
            with backend.acquire(_request(plan, record, options.yes)) as lease:
                plan = _fitted(plan, backend, lease)
                progress = resume.begin(record, plan, backend.name, lease, options.arguments(backend.name))
                published = read_published(record, plan, functions)
                after_pass = partial(_judge_and_report, progress, published, functions)
                kind.execute(progress, lease, functions, after_pass)

        findings = _judge_and_report(progress, published, functions)
    return Result(folder, findings, progress.lacking())


def plan_study(options: Options) -> tuple[Plan, Backend]:
    """Read a study, choose its back end and plan it. Of the study's code, only a builder of its own runs."""
    source = consent.load_asking(options.study, options.yes)
    kind = kinds.kind_of(source)
    name = (options.backend or kind.default_backend(source)).lower()
    backend = backends.create(name, options, source.study)
    return kind.plan(source, options.selection(source.study, name), backend, options), backend


def plan_with_consent(options: Options) -> tuple[Plan, Backend]:
    """Plan a study, and make sure that it is allowed and able to run."""
    plan, backend = plan_study(options)
    require_approval(plan.source)
    for option, (cause, hint) in backends.info(backend.name).required_options.items():
        if not getattr(options, option):
            raise BadInput(cause, hint)
    consent.confirm_plan(plan, options.yes)
    backend.require_support()
    return plan, backend


def describe(plan: Plan, backend: Backend, options: Options) -> str:
    """Return the table that says what a plan would run, where, and for how long."""
    work, time = kinds.kind_of(plan.source).describe(plan, backend)
    return overview.as_text(plan, backend, options.folder(plan, backend.name), options.site, work, time)


def report_again(folder: Path, yes: bool, all_series: bool = False) -> Result:
    """Judge a record's raw runs again, and write its tables and report. Nothing is run."""
    Record(folder).require_runs()
    with writing(folder) as record:
        finish_import(record)
        manifest = record.require_runs()
        plan = kinds.stored_plan(manifest, folder)
        _note_edits(manifest, plan.source)
        functions = consent.functions_of(plan.source, yes)
        contents, published = read_contents(record, manifest, plan), read_published(record, plan, functions)
        findings = kinds.judge(manifest, plan, contents, published, functions)
        findings = write_report(record, findings, "all series" if all_series else "usual")
    # Nothing can be done about somebody else's invalid runs.
    return Result(folder, findings, 0 if manifest.imported else findings.still_invalid)


@contextmanager
def opened(folder: Path, yes: bool) -> Iterator[tuple[Record, Findings, Callable[[], Findings]]]:
    """Lock a record and judge it again. Yield it with its findings, and a function that writes its report."""
    Record(folder).require_runs()
    with writing(folder) as record:
        manifest = record.require_runs()
        plan = kinds.stored_plan(manifest, folder)
        functions, contents = consent.functions_of(plan.source, yes), read_contents(record, manifest, plan)

        def report() -> Findings:
            published = read_published(record, plan, functions)
            return write_report(record, kinds.judge(manifest, plan, contents, published, functions))

        findings = kinds.judge(manifest, plan, contents, [], functions)
        yield record, replace(findings, assessment=read_assessment(record)), report


def write_report(
    record: Record,
    findings: Findings,
    extent: WantedExtent = "usual",
    commit: Callable[[], None] | None = None,
) -> Findings:
    """Add the record's assessment to the findings, write their report, and return them."""
    from fabrepro.report import build

    findings = replace(findings, assessment=read_assessment(record))
    build.write_report(record, findings, kinds.layout_of(findings), extent, commit)
    return findings


def notes_on(result: Result) -> list[str]:
    """Return what the user should read beside the verdicts."""
    findings = result.findings
    notes = [
        f"No comparison with {data.about.label}: {data.missing}."
        for data in findings.data_sets
        if data.missing
    ]
    notes += kinds.layout_of(findings).warnings(findings)
    if findings.plan.scope:
        notes.append(f"The verdicts are about a part of the paper's matrix. {findings.plan.scope.says}")
    if result.invalid_runs:
        verb = "is" if result.invalid_runs == 1 else "are"
        notes.append(
            f"{count(result.invalid_runs, findings.plan.run_noun)} {verb} still not valid. The report gives"
            " the reasons, and `fabrepro reproduce` tries again where that can help."
        )
    return notes


def refuse_varying(findings: Findings) -> None:
    """Raise an error at the line of a claim that is declared deterministic, if its repeats differ."""
    document = findings.plan.source.document
    for index, judged in enumerate(findings.claims):
        for number, test in enumerate(judged.result.tests):
            if test.varying:
                raise document.error(
                    document.node("claims", index, "tests", number, "deterministic"),
                    f"the claim '{judged.result.claim.id}' is declared deterministic, but its repeats differ"
                    f" ({full_label(test.varying[0].members[0])})",
                    "Remove 'deterministic', and expect a bound or a range. The runs are kept.",
                )


def _earlier_manifest(folder: Path) -> Manifest | None:
    with suppress(LostManifest):
        return Record(folder).manifest() if (folder / "runs").is_dir() else None
    return None


def _resume_without_machines(
    record: Record, plan: Plan, backend: Backend, options: Options
) -> Progress | None:
    """Refuse a record of something else. Return its progress if it is finished and machines can be spared."""
    arguments = options.arguments(backend.name)
    resume.recover_manifest(record, plan, backend.name, arguments)
    site = options.inventory.stem if options.inventory else None
    resume.refuse_other_study(record, plan, backend.name, site)
    is_slow_to_acquire = backend.is_remote or plan.workspace
    if is_slow_to_acquire and not options.keep:
        return resume.if_finished(record, plan, arguments)
    return None


def _request(plan: Plan, record: Record, yes: bool) -> Request:
    earlier = record.manifest()
    return replace(
        overview.request_of(plan),
        scratch=record.scratch,
        folder=record.folder,
        earlier_tools=earlier.versions if earlier else {},
        confirm=partial(consent.confirm_changes, yes=yes),
    )


def _fitted(plan: Plan, backend: Backend, lease: Lease) -> Plan:
    """Return the plan for what the machines turned out to have, and say which cells that skips."""
    found, capacity = offered(lease.kernels), lease.facts.capacity
    needs = frozenset().union(*(cell.needs for cell in plan.cells)) - plan.stock.keys()
    if found & needs == backend.offers & needs and capacity == plan.capacity:
        return plan
    plan = require_cells(plan.for_machines(found, why_not(lease.kernels), capacity))
    for row in overview.skipped_rows(plan):
        say(columns([row]))
    return plan


def _judge_and_report(
    progress: Progress, published: Sequence[DataSet], functions: Functions, pass_s: float = math.inf
) -> Findings:
    """Judge the runs so far, and write the report. `pass_s` is the time that the last pass took."""
    contents = Contents.measured(progress.plan, progress.runs, progress.unused)
    findings = kinds.judge(progress.manifest, progress.plan, contents, published, functions)
    return write_report(progress.record, findings, "brief" if pass_s < _WORTH_FIGURES_S else "if changed")


def _note_edits(manifest: Manifest, stored: Source) -> None:
    study, command = manifest.arguments[0], "import" if manifest.imported else "reproduce"
    with suppress(BadInput):
        present = load(study)
        if (present.text, present.analysis) != (stored.text, stored.analysis):
            say(
                f"Note: {study} has changed. This report uses the record's copy; {command} takes the new one."
            )
