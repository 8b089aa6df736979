"""`fabrepro assess` and `fabrepro audit`."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from fabrepro.cli.options import Callback, short_text, yes_option
from fabrepro.core.console import columns, print_result
from fabrepro.core.errors import BadInput
from fabrepro.study import VERDICTS

if TYPE_CHECKING:
    from fabrepro.assistant.calls import Caller


def _prices(_: click.Context, __: click.Parameter, given: str | None) -> tuple[float, float] | None:
    if not given:
        return None
    with suppress(ValueError):
        first, second = map(float, given.split(","))
        if 0 <= first < math.inf and 0 <= second < math.inf:
            return first, second
    raise click.BadParameter("write two prices, as in 3,15")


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
        help="The time to wait for each reply.  [default: 600]",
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
    """Add the options that choose a model to a command."""
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


@dataclass(frozen=True)
class ModelOptions:
    model: str | None
    prices: tuple[float, float] | None
    timeout: float

    def caller(self, folder: Path) -> Caller:
        """Return a caller of the chosen model, which keeps its calls in `folder`."""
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
    """Let a model word a record's verdicts, or add your own judgement.

    Code checks each sentence against the record. Neither changes a computed verdict.
    """
    from fabrepro.assistant.assess import add_opinion, word_verdicts
    from fabrepro.record.assessment import CALLS
    from fabrepro.report.sections.assessment import conclusions
    from fabrepro.run.reproduce import opened

    given = [value for value in (claim, verdict, name, because) if value is not None]
    if 0 < len(given) < 4:
        raise BadInput(
            "a judgement has a claim, a verdict, a name and a reason",
            "Give --claim, --verdict, --by and --because.",
        )
    caller = None if given else ModelOptions(**model).caller(folder / CALLS)
    with opened(folder, yes) as (record, findings, report):
        if caller:
            word_verdicts(record, findings, caller)
        else:
            by, why = short_text(name, "--by"), short_text(because, "--because")
            add_opinion(record, findings, str(claim), verdict, by, why)
        table = conclusions(report())
    for row in table.rows:
        print_result(
            columns([[name, str(cell)] for name, cell in zip(table.header, row, strict=True) if cell]) + "\n"
        )
    print_result(f"Report: {folder / 'report.html'}")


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
    """Compare what was computed for each claim with what was asked."""
    from fabrepro.assistant.assess import counting_calls
    from fabrepro.assistant.audit import audit as carry_out
    from fabrepro.assistant.domain import load_domains
    from fabrepro.record.assessment import CALLS
    from fabrepro.record.store import AUDIT_LEDGER
    from fabrepro.run.reproduce import opened

    known = load_domains(domains)
    caller = ModelOptions(**model).caller(folder / CALLS) if critique else None
    with opened(folder, yes) as (record, findings, report):
        if caller:
            with counting_calls(caller, "audit", record, findings):
                done = carry_out(findings, known, caller)
            report()
        else:
            done = carry_out(findings, known)
        record.write_tracked(AUDIT_LEDGER, {"audit.md": done.as_markdown(), "audit.json": done.as_json()})
    if done.findings:
        print_result(
            columns([done.table.header, *([str(cell) for cell in row] for row in done.table.rows)]) + "\n"
        )
    print_result(f"{done.summary}. The trace is in {folder / 'audit.md'}")
    sys.exit(3 if strict and done.violations else 0)
