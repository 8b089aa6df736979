"""The commands `plan`, `reproduce` and `report`, and how their results are printed."""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from fabrepro.cli.options import strict_option, study_options, yes_option
from fabrepro.core.console import columns, print_result, say

if TYPE_CHECKING:
    from fabrepro.run.reproduce import Result


@click.command()
@study_options
@click.option("--json", "as_json", is_flag=True, help="Print JSON for programs. It lists every cell.")
def plan(as_json: bool, **given: Any) -> None:
    """Show the runs, resources and expected time.

    STUDY is a bundled name, a folder or a YAML file. Nothing is started. If the study has its own
    topology builder, that code runs, with your consent.
    """
    from fabrepro.run import overview
    from fabrepro.run.options import Options
    from fabrepro.run.reproduce import describe, plan_study

    options = Options.checked(given)
    made, backend = plan_study(options)
    print_result(
        json.dumps(overview.as_data(made, backend), indent=1) if as_json else describe(made, backend, options)
    )


@click.command()
@study_options
@strict_option
def reproduce(strict: bool, **given: Any) -> None:
    """Make the runs that the record lacks, then write the report.

    STUDY is a bundled name, a folder or a YAML file. Stop it at any time; the same command resumes it.
    """
    from fabrepro.run import reproduce as run
    from fabrepro.run.options import Options

    options = Options.checked(given)
    if len(options.site) > 1:
        from fabrepro.cli.records import show_comparison
        from fabrepro.compare.command import reproduce_at_each_site, write_comparison

        folder, records, status = reproduce_at_each_site(options, strict)
        if len(records) > 1:
            out = folder / "comparison"
            show_comparison(write_comparison(records, out, yes=True), out)
        sys.exit(status)
    conclude(run.reproduce(options), strict)


@click.command()
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))
@click.option("--all-series", is_flag=True, help="Put every valid run in series.csv, however long it gets.")
@yes_option
@strict_option
def report(folder: Path, all_series: bool, yes: bool, strict: bool) -> None:
    """Make a record's verdicts and report again.

    Every run is parsed and checked anew from its raw files. Nothing is run.
    """
    from fabrepro.run.reproduce import report_again

    conclude(report_again(folder, yes, all_series), strict)


def conclude(result: Result, strict: bool) -> None:
    """Print the notes and the verdicts, and exit with the status that they call for."""
    from fabrepro.claims.verdicts import REPRODUCED
    from fabrepro.report.sections.summary import badge
    from fabrepro.run.reproduce import notes_on, refuse_varying

    findings = result.findings
    for note in notes_on(result):
        say(note)
    if findings.claims:
        rows = [
            [judged.result.claim.id, str(badge(judged)), judged.result.claim.says]
            for judged in findings.claims
        ]
        print_result("\n" + columns([["Claim", "Verdict", "Says"], *rows]))
    print_result(f"\nOverall: {findings.overall.verdict} ({findings.overall.counts})")
    print_result(f"Report: {result.folder / 'report.html'}")
    refuse_varying(findings)
    if result.invalid_runs:
        sys.exit(1)
    if strict and findings.overall.verdict != REPRODUCED:
        sys.exit(3)
