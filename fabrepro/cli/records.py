"""The commands for finished records: `compare`, `export` and `verify`."""

from __future__ import annotations

import re
import signal
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from fabrepro.cli.options import short_text, yes_option
from fabrepro.core.console import columns, printable
from fabrepro.core.errors import BadInput

if TYPE_CHECKING:
    from fabrepro.compare.comparison import Comparison
    from fabrepro.run.options import Options
    from fabrepro.study.analysis import Functions
    from fabrepro.study.load import Source
if TYPE_CHECKING:
    from fabrepro.sharing.derive import Checks
    from fabrepro.sharing.verify import Subject


# MERGED: `fabrepro compare`.
@click.command()
@click.argument("folders", metavar="DIR DIR...", nargs=-1, type=click.Path(path_type=Path))
@click.option(
    "--out", required=True, type=click.Path(path_type=Path), metavar="DIR", help="The comparison's folder."
)
@yes_option
def compare(folders: Sequence[Path], out: Path, yes: bool) -> None:
    """Set records side by side.

    Each is judged anew from its raw runs, and is left as it is. Cells are compared with the first record's.
    """
    write_comparison(folders, out, yes)


def write_comparison(folders: Sequence[Path], out: Path, yes: bool) -> None:
    from fabrepro.compare import build, comparison, pairs
    from fabrepro.run.consent import functions_of
    from fabrepro.study.analysis import is_outside_code

    manifests = pairs.read_manifests(folders)
    build.check_out(out)
    agreed: set[str | None] = set()

    def functions(folder: Path, source: Source) -> Functions:
        # Consent is to a text, so twelve sites of one study ask once.
        known = yes or source.analysis in agreed
        if not known and is_outside_code(source):
            click.echo(printable(f"In the record {folder}:"), err=True)
        found = functions_of(source, known)
        agreed.add(source.analysis)
        return found

    compared = comparison.compare(pairs.judge(folders, manifests, functions))
    build.write(compared, out)
    _show_comparison(compared, out)


def _show_comparison(compared: Comparison, out: Path) -> None:
    from fabrepro.compare import cells
    from fabrepro.compare import comparison as largest
    from fabrepro.compare.build import claims_table, headline, records_table

    for warning in compared.warnings:
        click.echo(printable(warning), err=True)
    click.echo(printable(headline(compared)) + "\n")
    for table in (
        largest.table(compared.gaps),
        records_table(compared),
        claims_table(compared),
        cells.summary_table(compared.contrasts),
    ):
        if table.rows:
            click.echo(columns([table.header, *([str(item) for item in row] for row in table.rows)]) + "\n")
    click.echo(printable(f"Report: {out / 'report.html'}"))


# MERGED: One study at several sites: a record each, side by side in time, and then their comparison.
def at_each_site(options: Options, strict: bool) -> int:
    """Each site has its own process, so that one's failure stops no other. Returns the exit status."""
    from fabrepro.run.consent import functions_of
    from fabrepro.run.reproduce import plan_with_consent

    plan, backend = plan_with_consent(options)
    folder = options.folder(plan, backend.name)

    if (folder / "record.json").exists():
        raise BadInput(
            "this is one site's record", "Give several sites a new folder with --out.", str(folder)
        )
    functions_of(plan.source, options.yes)
    sweeps = {site: _start(options, backend.name, site, folder / site, strict) for site in options.site}
    with ThreadPoolExecutor(len(sweeps)) as pool:
        relays = [pool.submit(_relay, site, sweep) for site, sweep in sweeps.items()]
        try:
            statuses = [relay.result() for relay in relays]
        except KeyboardInterrupt:
            for sweep in sweeps.values():
                sweep.send_signal(signal.SIGTERM)
            raise
    for site, status in zip(sweeps, statuses, strict=True):
        if status not in (0, 3):
            click.echo(f"{site} did not finish. The same command tries it again.", err=True)
    records = [folder / site for site in sweeps if any(folder.glob(f"{site}/runs/*"))]
    if len(records) > 1:
        write_comparison(records, folder / "comparison", True)
    return next((status for status in (2, 1, 3) if status in statuses), int(any(statuses)))


def _start(options: Options, backend: str, site: str, out: Path, strict: bool) -> subprocess.Popen[str]:
    arguments = options.model_copy(update={"site": (site,), "out": out}).arguments(backend)
    given = {"--repeats": options.repeats, "--where": options.where, "--jobs": options.jobs}
    arguments += [f"{flag}={value}" for flag, value in given.items() if value]
    arguments += ["--keep"] * options.keep + ["--strict"] * strict
    return subprocess.Popen(
        # The study's code has had its consent. In its own session, each gets Ctrl-C once, from here.
        [sys.executable, "-I", "-m", "fabrepro", "reproduce", "--yes", *arguments],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        start_new_session=True,
    )


def _relay(site: str, sweep: subprocess.Popen[str]) -> int:
    for line in sweep.stdout or ():
        if line.strip():
            click.echo(f"{site}: {line.rstrip()}", err=True)
    return sweep.wait()


# MERGED: `fabrepro export` and `fabrepro verify`.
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
        checks = verifying.check(subject, yes, rerun, trees, study)
    _conclude(checks, subject)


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
