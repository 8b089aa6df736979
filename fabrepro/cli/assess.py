"""`fabrepro assess` and `fabrepro audit`."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from fabrepro.cli.models import ModelOptions, domains_option, model_options
from fabrepro.cli.options import yes_option
from fabrepro.cli.terminal import columns, one_line, printable
from fabrepro.errors import BadInput, suggest
from fabrepro.verdict import VERDICTS

if TYPE_CHECKING:
    from fabrepro.assistant.calls import Caller
    from fabrepro.record.store import Record
    from fabrepro.report.findings import Findings

_folder = click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))


@click.command()
@_folder
@click.option("--claim", metavar="ID", help="Add your own judgement of this claim. It needs no model.")
@click.option("--verdict", type=click.Choice(VERDICTS, case_sensitive=False), help="Your verdict.")
@click.option("--by", "name", metavar="NAME", help="Your name.")
@click.option("--because", metavar="TEXT", help="Your reason.")
@model_options
@yes_option
def assess(
    folder: Path,
    claim: str | None,
    verdict: Any,
    name: str | None,
    because: str | None,
    yes: bool,
    **model: Any,
) -> None:
    """Have a model word a record's verdicts, or add your own judgement.

    Code checks each sentence against the record. Neither changes a computed verdict.
    """
    from fabrepro.assistant.assess import word
    from fabrepro.record.assessment import CALLS, Opinion, save_assessment
    from fabrepro.record.manifest import now
    from fabrepro.report.sections.assessment import conclusions
    from fabrepro.report.wording import facts_of

    if 0 < (given := sum(each is not None for each in (claim, verdict, name, because))) < 4:
        raise BadInput(
            "a judgement has a claim, a verdict, a name and a reason",
            "Give --claim, --verdict, --by and --because.",
        )
    caller = None if given else ModelOptions(**model).caller(folder / CALLS)
    with _opened(folder, yes) as (record, findings, report):
        assessment, facts = (
            findings.assessment,
            {j.result.claim.id: facts_of(j, findings) for j in findings.claims},
        )
        if not facts:
            raise BadInput(
                "this study makes no claims", "Add some, and run `fabrepro reproduce`.", str(folder)
            )
        if caller:
            with _counted(caller, "assess", record, findings):
                for key, each in facts.items():
                    assessment.worded[key] = word(each, caller)
        elif claim not in facts:
            raise BadInput(f"the study has no claim '{claim}'", suggest(claim or "", facts), "--claim")
        else:
            by, why = one_line(name, "--by"), one_line(because, "--because")
            own = Opinion(
                claim=claim, verdict=verdict, by=by, because=why, at=now(), evidence=facts[claim].id
            )
            assessment.opinions = [*(o for o in assessment.opinions if (o.claim, o.by) != (claim, by)), own]
            save_assessment(record, assessment)
        table = conclusions(report())
    for row in table.rows:
        click.echo(
            columns([[name, str(cell)] for name, cell in zip(table.header, row, strict=True) if cell]) + "\n"
        )
    click.echo(printable(f"Report: {folder / 'report.html'}"))


@click.command()
@_folder
@click.option("--critique", is_flag=True, help="Also ask a model. Its findings are marked as such.")
@click.option("--strict", is_flag=True, help="Exit 3 if code finds a violation.")
@domains_option
@model_options
@yes_option
def audit(
    folder: Path, critique: bool, strict: bool, domains: Sequence[Path], yes: bool, **model: Any
) -> None:
    """Set what was computed for each claim against what was asked."""
    from fabrepro.assistant.audit.audit import audit as carry_out
    from fabrepro.assistant.domain import load_domains
    from fabrepro.record.assessment import CALLS
    from fabrepro.record.store import AUDIT_LEDGER

    known, caller = load_domains(domains), ModelOptions(**model).caller(folder / CALLS) if critique else None
    with _opened(folder, yes) as (record, findings, report):
        if caller:
            with _counted(caller, "audit", record, findings):
                done = carry_out(findings, known, caller)
            report()
        else:
            done = carry_out(findings, known)
        record.write_own(AUDIT_LEDGER, {"audit.md": done.as_markdown(), "audit.json": done.as_json()})
    if done.findings:
        click.echo(
            columns([done.table.header, *([str(cell) for cell in row] for row in done.table.rows)]) + "\n"
        )
    click.echo(printable(f"{done.summary}. The trace is in {folder / 'audit.md'}"))
    sys.exit(3 if strict and done.violations else 0)


@contextmanager
def _opened(folder: Path, yes: bool) -> Iterator[tuple[Record, Findings, Callable[[], Findings]]]:
    """The record, judged anew, and a way to write its report again."""
    from fabrepro.cli.consent import functions_of
    from fabrepro.record.assessment import read_assessment
    from fabrepro.record.contents import read_contents
    from fabrepro.record.published import read_published
    from fabrepro.record.store import Record, writing
    from fabrepro.report.findings import find

    Record(folder).require_runs()
    with writing(folder) as record:
        manifest = record.require_runs()
        plan = manifest.plan(folder)
        functions, contents = functions_of(plan.source, yes), read_contents(record, manifest, plan)

        def report() -> Findings:
            from fabrepro.report.build import write_report

            return write_report(
                record, manifest, plan, contents, read_published(record, plan, functions), functions
            )

        yield record, find(manifest, plan, contents, [], functions, read_assessment(record)), report


@contextmanager
def _counted(caller: Caller, command: str, record: Record, findings: Findings) -> Iterator[None]:
    """Calls that were made are kept, even if a later one fails."""
    from fabrepro.record.assessment import save_assessment

    try:
        yield
    finally:
        findings.assessment.use.setdefault(command, []).extend(call.use for call in caller.calls)
        save_assessment(record, findings.assessment)
