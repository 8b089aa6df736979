"""The commands for finished records: `compare`, `export` and `verify`."""

from __future__ import annotations

import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from fabrepro.cli.options import short_text, yes_option
from fabrepro.core.console import columns, say, show
from fabrepro.core.errors import BadInput

if TYPE_CHECKING:
    from fabrepro.compare.comparison import Comparison
    from fabrepro.sharing.derive import Checks
    from fabrepro.sharing.verify import Subject


@click.command()
@click.argument("folders", metavar="DIR DIR...", nargs=-1, type=click.Path(path_type=Path))
@click.option(
    "--out", required=True, type=click.Path(path_type=Path), metavar="DIR", help="The comparison's folder."
)
@yes_option
def compare(folders: Sequence[Path], out: Path, yes: bool) -> None:
    """Compare records side by side.

    Each is judged again from its raw runs, and is left as it is. Cells are compared with the first record's.
    """
    from fabrepro.compare.command import write_comparison

    show_comparison(write_comparison(folders, out, yes), out)


def show_comparison(compared: Comparison, out: Path) -> None:
    """Print a comparison's warnings and its main tables."""
    from fabrepro.compare import cells, comparison
    from fabrepro.compare.build import claims_table, headline, records_table

    for warning in compared.warnings:
        say(warning)
    show((headline(compared)) + "\n")
    for table in (
        comparison.table(compared.gaps),
        records_table(compared),
        claims_table(compared),
        cells.summary_table(compared.contrasts),
    ):
        if table.rows:
            show(columns([table.header, *([str(item) for item in row] for row in table.rows)]) + "\n")
    show(f"Report: {out / 'report.html'}")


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
@click.option(
    "--author", "authors", multiple=True, metavar="NAME", help="An author, for the citation. Can be repeated."
)
@click.option(
    "--license", "licence", default="", metavar="SPDX", help="The licence for reuse, as in CC-BY-4.0."
)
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
    from fabrepro.record.store import Record
    from fabrepro.run.consent import functions_of

    if not out.name.endswith((".tar.gz", ".tgz")) or out.is_dir():
        raise BadInput("a package is a .tar.gz file", "Name one, as in --out results.tar.gz.", str(out))
    if (wishes["hide"] or wishes["spare"]) and not wishes["anonymous"]:
        raise BadInput("--hide and --spare are for an anonymous package", "Add --anonymous.")
    if not re.fullmatch(r"[A-Za-z0-9.+-]*", licence):
        raise BadInput(f"'{licence}' is not an SPDX identifier", "Write it as in CC-BY-4.0.", "--license")
    people = [short_text(name, "--author") for name in authors]
    wishes["hide"] = [short_text(name, "--hide") for name in wishes["hide"]]
    record = Record(folder)
    manifest = record.require_runs()
    functions = functions_of(manifest.source(folder), yes)

    from fabrepro.sharing import export as exporting
    from fabrepro.sharing.metadata import Credit

    made = exporting.export(
        record, manifest, functions, out, exporting.Wishes(credit=Credit(people, licence), **wishes)
    )
    for note in made.notes:
        say(note)
    if not licence:
        say("The package has no licence, so nobody may reuse it. --license gives one.")
    show(f"Fingerprint: {made.fingerprint}")
    show(f"Package: {out} ({made.files:,} files, {made.size_bytes / 1e6:,.1f} MB)")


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
        checks = verifying.check(subject, yes, rerun, trees, study)
    _show_checks(checks, subject)


def _show_checks(checks: Checks, subject: Subject) -> None:
    """Print what `verify` found, and exit with the status that this calls for."""
    kinds = {
        "ok": checks.passed,
        "DIFFERS": checks.differences,
        "RULES": checks.changed,
        "NOT CHECKED": [*checks.unchecked, *checks.not_comparable],
        "note": checks.notes,
    }
    # Each goes on one line, so that a package's own text cannot pose as a result.
    show(columns([[kind, " ".join(text.split())] for kind, texts in kinds.items() for text in texts]))
    if checks.verdicts:
        rows = [[" ".join(text.split()) for text in row] for row in checks.verdicts]
        show("\n" + columns([["Claim", "Stored, not confirmed", "Under today's rules"], *rows]))
    if checks.differences:
        show("\nNot verified: it differs.")
        sys.exit(1)
    if checks.unchecked:
        show("\nNot verified: nothing differs, but not all was checked.")
        sys.exit(2 if checks.lacks_consent else 1)
    if checks.changed:
        show(
            "\nVerified: the measurements in the CSV tables, and not the stored reports."
            " The rules changed, so today's verdicts are the ones that stand."
        )
    elif checks.not_comparable:
        show("\nVerified: the numbers and verdicts. What is marked NOT CHECKED was not.")
    else:
        show("\nVerified." if subject.package else "\nThe record agrees with its raw data.")
