"""`fabrepro export` and `fabrepro verify`."""

from __future__ import annotations

import re
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from fabrepro.cli.terminal import columns, one_line, printable
from fabrepro.errors import BadInput

if TYPE_CHECKING:
    from fabrepro.report.findings import Findings
    from fabrepro.sharing.checks import Checks
    from fabrepro.sharing.verify import Subject
    from fabrepro.study.analysis import Functions
    from fabrepro.study.load import Source

_yes = click.option("--yes", "-y", is_flag=True, help="Run an outside study's code without asking.")
_study = click.option(
    "--study",
    type=click.Path(exists=True, path_type=Path),
    metavar="PATH",
    help="The study's folder, if its files have moved since the record was made.",
)


@click.command()
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))
@click.option(
    "--out", required=True, type=click.Path(path_type=Path), metavar="FILE.tar.gz", help="The package."
)
@click.option("--weave", is_flag=True, help="Make it a LoomAI Weave too.")
@click.option("--anonymous", is_flag=True, help="Remove user, host and project names, for blind review.")
@click.option("--hide", multiple=True, metavar="NAME", help="With --anonymous: remove this too.")
@click.option("--spare", multiple=True, metavar="NAME", help="With --anonymous: leave this word alone.")
@click.option("--author", "authors", multiple=True, metavar="NAME", help="For citation; can be repeated.")
@click.option("--license", "licence", default="", metavar="SPDX", help="For reuse, as in CC-BY-4.0.")
@_study
@click.option("--any-size", is_flag=True, help="Allow more than the 75 MB of FABRIC's Artifact Manager.")
@click.option(
    "--throwaway",
    multiple=True,
    metavar="FILE",
    help="A file of the study whose key protects nothing, and may be published; can be repeated.",
)
@click.option("--force", is_flag=True, help="Replace the file that --out names.")
@_yes
def export(folder: Path, out: Path, authors: tuple[str, ...], licence: str, yes: bool, **wishes: Any) -> None:
    """Package a record for other people.

    It gets the study, raw data, report, versions, checksums, citation metadata, a notebook and an artifact
    appendix. Nothing is uploaded.
    """
    from fabrepro.cli.consent import functions_of
    from fabrepro.record.store import Record

    if not out.name.endswith((".tar.gz", ".tgz")) or out.is_dir():
        raise BadInput("a package is a .tar.gz file", "Name one, as in --out results.tar.gz.", str(out))
    if (wishes["hide"] or wishes["spare"]) and not wishes["anonymous"]:
        raise BadInput("--hide and --spare are for an anonymous package", "Add --anonymous.")
    if not re.fullmatch(r"[A-Za-z0-9.+-]*", licence):
        raise BadInput(f"'{licence}' is not an SPDX identifier", "Write it as in CC-BY-4.0.", "--license")
    people = [one_line(name, "--author") for name in authors]
    wishes["hide"] = [one_line(name, "--hide") for name in wishes["hide"]]
    record = Record(folder)
    manifest = record.require_runs()
    functions = functions_of(manifest.plan(folder).source, yes)

    from fabrepro.sharing import export as exporting
    from fabrepro.sharing.crate import Credit

    made = exporting.export(
        record, manifest, functions, out, exporting.Wishes(credit=Credit(people, licence), **wishes)
    )
    unlicensed = ["The package has no licence, so nobody may reuse it. --license gives one."] * (not licence)
    for note in (*made.notes, *unlicensed):
        click.echo(printable(note), err=True)
    click.echo(f"Fingerprint: {made.fingerprint}")
    click.echo(printable(f"Package: {out} ({made.files:,} files, {made.size_bytes / 1e6:,.1f} MB)"))


@click.command()
@click.argument("path", type=click.Path(path_type=Path))
@click.option("--rerun", type=click.IntRange(1), metavar="N", help="Also repeat N lab runs, and compare.")
@click.option(
    "--kernel-source", "trees", multiple=True, metavar="PATH", help="With --rerun: a Linux tree for the lab."
)
@_study
@_yes
def verify(path: Path, rerun: int | None, trees: tuple[str, ...], study: Path | None, yes: bool) -> None:
    """Check a package or a record against its raw data.

    PATH is a .tar.gz or a folder, and is left as it is. Its code runs only with your consent.
    """
    from fabrepro.sharing import verify as verifying

    if (trees or study) and not rerun:
        raise BadInput("--kernel-source and --study are for reruns", "Add --rerun N.")
    with verifying.opened(path) as subject:
        checks, derived = verifying.verify(subject, partial(_functions, yes=yes))
        if rerun and not derived:
            checks.unchecked.append("The reruns.")
        elif rerun and derived:
            _rerun(subject, derived.findings, rerun, trees, study, yes, checks)
    _conclude(checks, subject)


def _functions(source: Source, yes: bool) -> Functions | None:
    """Return the study's functions, or None if they are not needed or may not run."""
    from fabrepro.cli.consent import NoConsent, functions_of
    from fabrepro.sharing.derive import draws_with_code, judges_with_code
    from fabrepro.study.analysis import is_outside_code

    # Figures alone are not worth a question.
    may_draw = draws_with_code(source.study) and (yes or not is_outside_code(source))
    if not (judges_with_code(source.study) or may_draw):
        return None
    try:
        return functions_of(source, yes)
    except NoConsent:
        return None


def _rerun(
    subject: Subject,
    findings: Findings,
    wanted: int,
    trees: tuple[str, ...],
    study: Path | None,
    yes: bool,
    checks: Checks,
) -> None:
    from fabrepro.cli.consent import NoConsent, confirm_files
    from fabrepro.cli.options import Options
    from fabrepro.cli.plan import request_of
    from fabrepro.errors import Failure
    from fabrepro.sharing.layout import STUDY
    from fabrepro.sharing.rerun import rerun
    from fabrepro.sharing.study import places_of_study, write_study

    manifest = findings.manifest
    if manifest.backend != "lab":
        checks.unchecked.append(
            f"The reruns: only lab runs can be repeated exactly, and this record's are {manifest.backend}."
            " Use `fabrepro reproduce` and `fabrepro compare`."
        )
        return
    given = study or (subject.package and subject.package / STUDY)
    with tempfile.TemporaryDirectory(prefix="fabrepro-") as name:
        folder, scratch = Path(name, STUDY), Path(name, "runs")
        scratch.mkdir()
        try:
            # Planned anew, since what the record kept of a builder's output could be any command.
            write_study(manifest, places_of_study(subject.record.folder, manifest, given), folder)
            options = Options(str(folder), "lab", kernel_sources=trees, profile=manifest.profile, yes=yes)
            plan, lab = options.plan(is_rerun=True)
            confirm_files(plan.source, yes, plan.cells)
            lab.require_support()
            with lab.acquire(replace(request_of(plan), scratch=scratch)) as lease:
                click.echo("Repeating the runs", err=True)
                rerun(findings, plan.cells, wanted, lease, scratch, checks)
        except Failure as failure:
            checks.lacks_consent |= isinstance(failure, NoConsent)
            checks.unchecked.append(f"The reruns, since {failure.cause}. {failure.way_out}")


def _conclude(checks: Checks, subject: Subject) -> None:
    kinds = {
        "ok": checks.passed,
        "DIFFERS": checks.differences,
        "RULES": checks.changed,
        "NOT CHECKED": [*checks.unchecked, *checks.not_comparable],
        "note": checks.notes,
    }
    # On one line each, so that a package's own text cannot pose as a result.
    click.echo(columns([[kind, " ".join(text.split())] for kind, texts in kinds.items() for text in texts]))
    if checks.verdicts:
        rows = [[" ".join(text.split()) for text in row] for row in checks.verdicts]
        click.echo("\n" + columns([["Claim", "Stored, not confirmed", "Under today's rules"], *rows]))
    if checks.differences:
        click.echo("\nNot verified: it differs.")
        sys.exit(1)
    if checks.unchecked:
        click.echo("\nNot verified: nothing differs, but not all was checked.")
        sys.exit(2 if checks.lacks_consent else 1)
    if checks.changed:
        click.echo(
            "\nVerified: the measurements in the CSV tables, and not the stored reports."
            " The rules changed, so today's verdicts are the ones that stand."
        )
    elif checks.not_comparable:
        click.echo("\nVerified: the numbers and verdicts. What is marked NOT CHECKED was not.")
    else:
        click.echo("\nVerified." if subject.package else "\nThe record agrees with its raw data.")
