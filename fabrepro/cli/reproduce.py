"""`fabrepro reproduce` and `fabrepro report`."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from fabrepro.cli.options import Options, cut_to, strict_option, study_options, yes_option
from fabrepro.cli.plan import overview, request_of, skipped_rows
from fabrepro.cli.terminal import columns, printable
from fabrepro.errors import BadInput

if TYPE_CHECKING:
    from fabrepro.backends.seam import Backend
    from fabrepro.plan.plan import Plan
    from fabrepro.record.manifest import Manifest
    from fabrepro.record.published import DataSet
    from fabrepro.record.store import Record
    from fabrepro.report.build import Extent
    from fabrepro.report.findings import Findings
    from fabrepro.study.analysis import Functions
    from fabrepro.study.load import Source
    from fabrepro.sweep import Sweep

# After a shorter pass, drawing them would take much of the sweep's time.
_WORTH_FIGURES_S = 300


@click.command()
@study_options
@strict_option
def reproduce(strict: bool, **given: Any) -> None:
    """Run what the record lacks, then report.

    STUDY is a bundled name, a folder or a YAML file. Stop it at any time; the same command goes on.
    """
    from fabrepro.cli.consent import confirm_files
    from fabrepro.study.load import require_approval

    options = Options(**given)
    plan, backend = options.plan()
    require_approval(plan.source)
    if backend.name == "ssh" and not options.inventory:
        raise BadInput("the ssh back end needs hosts", "Name an Ansible inventory with --inventory FILE.")
    confirm_files(plan.source, options.yes, plan.cells)
    backend.require_support()
    if len(options.site_names()) > 1:
        from fabrepro.cli.sites import at_each_site

        sys.exit(at_each_site(options, plan, options.folder(plan, backend), strict))
    folder = options.folder(plan, backend)
    if plan.source.study.pipeline:
        from fabrepro.cli import pipeline

        findings, lacking = pipeline.reproduce(options, plan.source, backend, folder)
    else:
        findings, lacking = _sweep(options, plan, backend, folder)
    conclude(findings, folder, strict, lacking)


def _sweep(options: Options, plan: Plan, backend: Backend, folder: Path) -> tuple[Findings, int]:
    """With the number of runs that are still not valid."""
    from fabrepro.cli.consent import confirm_changes, functions_of
    from fabrepro.plan.kernels import offered, why_not
    from fabrepro.record.pooling import refuse_other_study
    from fabrepro.record.published import read_published
    from fabrepro.record.recovery import recover_manifest
    from fabrepro.record.store import writing
    from fabrepro.sweep import begin

    functions = functions_of(plan.source, options.yes)
    with writing(folder) as record:
        click.echo(overview(plan, backend, options) + "\n", err=True)
        recover_manifest(record, plan, backend.name, options.arguments(backend.name))
        refuse_other_study(record, plan, backend.name, options.inventory.stem if options.inventory else None)

        def write(sweep: Sweep, data_sets: Sequence[DataSet], pass_s: float = math.inf) -> Findings:
            from fabrepro.record.contents import Contents
            from fabrepro.report.build import write_report

            contents = Contents.measured(sweep.plan, sweep.runs, sweep.unused)
            extent: Extent = "brief" if pass_s < _WORTH_FIGURES_S else "if changed"
            return write_report(record, sweep.manifest, sweep.plan, contents, data_sets, functions, extent)

        if sweep := _if_complete(record, options, plan) if backend.is_remote else None:
            data_sets = read_published(record, sweep.plan, functions)
        else:
            confirm = partial(confirm_changes, yes=options.yes)
            request = replace(request_of(plan), scratch=record.scratch, folder=folder, confirm=confirm)
            if earlier := record.manifest():
                request = replace(request, earlier_tools=earlier.versions)
            with backend.acquire(request) as lease:
                found = offered(lease.kernels)
                capacity = lease.facts.capacity
                if found & request.needs != backend.offers & request.needs or capacity != plan.capacity:
                    plan = cut_to(options.plan_for(plan.source, found, why_not(lease.kernels)), capacity)
                    for row in skipped_rows(plan):
                        click.echo(columns([row]), err=True)
                sweep = begin(record, plan, backend.name, lease, options.arguments(backend.name))
                data_sets = read_published(record, plan, functions)
                sweep.run(lease, partial(write, sweep, data_sets), partial(_to_confirm, sweep, functions))
        return write(sweep, data_sets), sweep.lacking()


def _to_confirm(sweep: Sweep, functions: Functions) -> dict[str, int]:
    from fabrepro.claims.confirming import repeats_to_confirm
    from fabrepro.record.contents import Contents
    from fabrepro.report.findings import measurer_of

    runs = Contents.measured(sweep.plan, sweep.runs, sweep.unused).runs
    return repeats_to_confirm(sweep.plan, measurer_of(sweep.manifest, sweep.plan, runs, functions))


@click.command()
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))
@click.option("--all-series", is_flag=True, help="Put every valid run in series.csv, however long it gets.")
@yes_option
@strict_option
def report(folder: Path, all_series: bool, yes: bool, strict: bool) -> None:
    """Make a record's verdicts and report again.

    Every run is parsed and checked anew from its raw files. Nothing is run.
    """
    from fabrepro.cli.consent import functions_of
    from fabrepro.record.importing.stored import settle
    from fabrepro.record.store import Record, writing

    Record(folder).require_runs()
    with writing(folder) as record:
        settle(record)
        manifest = record.require_runs()
        plan = manifest.plan(folder)
        _note_edits(manifest, plan.source)
        report_again(record, manifest, plan, functions_of(plan.source, yes), strict, all_series)


def report_again(
    record: Record,
    manifest: Manifest,
    plan: Plan,
    functions: Functions,
    strict: bool,
    all_series: bool = False,
) -> None:
    from fabrepro.record.contents import read_contents
    from fabrepro.record.published import read_published
    from fabrepro.report.build import write_report

    contents, data_sets = read_contents(record, manifest, plan), read_published(record, plan, functions)
    findings = write_report(
        record, manifest, plan, contents, data_sets, functions, "all series" if all_series else "usual"
    )
    # Nothing can be done about somebody else's invalid runs.
    conclude(findings, record.folder, strict, 0 if manifest.imported else findings.still_invalid)


def _if_complete(record: Record, options: Options, plan: Plan) -> Sweep | None:
    """To judge an edited claim, a finished record needs no new slice, nor hosts that may be long gone."""
    from fabrepro import backends
    from fabrepro.record.manifest import replanned
    from fabrepro.sweep import Sweep
    from fabrepro.testbed.capacity import GPU

    manifest = record.manifest()
    if not manifest or manifest.arguments != options.arguments(manifest.backend):
        return None
    if options.keep or backends.holding(record.folder):
        return None
    try:
        plan = options.plan_for(plan.source, manifest.available, manifest.why_not).on(manifest.capacity)
    except BadInput:
        return None
    # The machines may have what they were never asked for.
    if {need for cell in plan.cells for need in plan.lacks(cell)} - {*manifest.why_not, GPU}:
        return None
    if (sweep := Sweep(record, replanned(manifest, plan), plan)).lacking():
        return None
    sweep.plan = plan.without(manifest.failed)
    record.save_manifest(sweep.manifest)
    return sweep


def _note_edits(manifest: Manifest, stored: Source) -> None:
    from fabrepro.study.load import load

    study, command = manifest.arguments[0], "import" if manifest.imported else "reproduce"
    with suppress(BadInput):
        present = load(study)
        if (present.text, present.analysis) != (stored.text, stored.analysis):
            note = (
                f"Note: {study} has changed. This report uses the record's copy; {command} takes the new one."
            )
            click.echo(printable(note), err=True)


def conclude(findings: Findings, folder: Path, strict: bool, lacking: int) -> None:
    """Print the warnings and the verdicts, and exit with the status that they call for."""
    from fabrepro.claims.verdicts import REPRODUCED
    from fabrepro.report.sections.summary import badge, warnings

    notes = [f"No comparison with {d.about.label}: {d.missing}." for d in findings.data_sets if d.missing]
    notes += warnings(findings)
    if findings.plan.scope:
        notes.append(f"The verdicts are about a part of the paper's matrix. {findings.plan.scope.says}")
    if lacking and not findings.results:
        notes.append(
            f"{lacking:,} run{' is' if lacking == 1 else 's are'} still not valid."
            " The report gives the reasons; reproduce tries again."
        )
    for note in notes:
        click.echo(printable(note), err=True)
    if findings.claims:
        rows = [[each.result.claim.id, str(badge(each)), each.result.claim.says] for each in findings.claims]
        click.echo("\n" + columns([["Claim", "Verdict", "Says"], *rows]))
    click.echo(f"\nOverall: {findings.overall.verdict} ({findings.overall.counts})")
    click.echo(printable(f"Report: {folder / 'report.html'}"))
    _refuse_varying(findings)
    if lacking:
        sys.exit(1)
    if strict and findings.overall.verdict != REPRODUCED:
        sys.exit(3)


def _refuse_varying(findings: Findings) -> None:
    """Raise an error at the line of a claim that is declared deterministic, if its repeats differ."""
    from fabrepro.plan.cell import full_label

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
