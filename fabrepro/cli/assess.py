"""`fabrepro assess` and `fabrepro audit`."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from fabrepro.cli.options import Callback, short_text, yes_option
from fabrepro.core.console import columns, printable
from fabrepro.core.errors import BadInput, suggest
from fabrepro.study.claim import VERDICTS

if TYPE_CHECKING:
    from fabrepro.assistant.calls import Caller
if TYPE_CHECKING:
    from fabrepro.assistant.calls import Caller
    from fabrepro.claims.findings import Findings
    from fabrepro.record.store import Record


# MERGED: The options of the commands that ask a model.
def _prices(_: click.Context, __: click.Parameter, given: str | None) -> tuple[float, float] | None:
    try:
        first, second = map(float, given.split(",")) if given else (None, None)
    except ValueError:
        first, second = math.nan, math.nan
    if first is None or second is None:
        return None
    if not (0 <= first < math.inf and 0 <= second < math.inf):
        raise click.BadParameter("write two prices, as in 3,15")
    return first, second


_OPTIONS = (
    click.option(
        "--model",
        envvar="FABREPRO_MODEL",
        metavar="NAME",
        help="claude-…, or [NAME@]URL of an OpenAI-style server.",
    ),
    click.option(
        "--prices",
        envvar="FABREPRO_MODEL_PRICES",
        metavar="IN,OUT",
        callback=_prices,
        help="Dollars for a million tokens, so that the cost can be given.",
    ),
    click.option(
        "--timeout",
        type=click.FloatRange(0.01, 86400),
        default=600,
        metavar="SECONDS",
        help="For each reply.  [default: 600]",
    ),
)
domains_option = click.option(
    "--domain",
    "domains",
    multiple=True,
    envvar="FABREPRO_DOMAINS",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    metavar="DIR",
    help="A domain package of your own; can be repeated.",
)


def model_options(command: Callback) -> Callback:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


@dataclass(frozen=True)
class ModelOptions:
    model: str | None
    prices: tuple[float, float] | None
    timeout: float

    def caller(self, folder: Path) -> Caller:
        from fabrepro.assistant.calls import Caller
        from fabrepro.assistant.providers import provider

        return Caller(provider(self.model, self.timeout), folder, self.prices)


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
    from fabrepro.report.llm_text_check import facts_of
    from fabrepro.report.sections.assessment import conclusions
    from fabrepro.run.reproduce import opened

    if 0 < (given := sum(each is not None for each in (claim, verdict, name, because))) < 4:
        raise BadInput(
            "a judgement has a claim, a verdict, a name and a reason",
            "Give --claim, --verdict, --by and --because.",
        )
    caller = None if given else ModelOptions(**model).caller(folder / CALLS)
    with opened(folder, yes) as (record, findings, report):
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
            by, why = short_text(name, "--by"), short_text(because, "--because")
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
    from fabrepro.assistant.audit import audit as carry_out
    from fabrepro.assistant.domain import load_domains
    from fabrepro.record.assessment import CALLS
    from fabrepro.record.store import AUDIT_LEDGER
    from fabrepro.run.reproduce import opened

    known, caller = load_domains(domains), ModelOptions(**model).caller(folder / CALLS) if critique else None
    with opened(folder, yes) as (record, findings, report):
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
def _counted(caller: Caller, command: str, record: Record, findings: Findings) -> Iterator[None]:
    """Calls that were made are kept, even if a later one fails."""
    from fabrepro.record.assessment import save_assessment

    try:
        yield
    finally:
        findings.assessment.use.setdefault(command, []).extend(call.use for call in caller.calls)
        save_assessment(record, findings.assessment)
