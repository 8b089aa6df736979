"""`fabrepro import`."""

from __future__ import annotations

import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from fabrepro.cli.options import pairs_option, strict_option, yes_option
from fabrepro.cli.reproduce import conclude
from fabrepro.cli.terminal import printable
from fabrepro.errors import BadInput, suggest

if TYPE_CHECKING:
    from fabrepro.plan.plan import Plan
    from fabrepro.record.importing.options import Imported
    from fabrepro.record.importing.reading import Reading
    from fabrepro.record.manifest import Manifest
    from fabrepro.record.store import Record
    from fabrepro.report.findings import Findings
    from fabrepro.study.analysis import Functions
    from fabrepro.study.load import Source


@click.command("import")
@click.argument("study")
@click.argument("table", metavar="TABLE.csv", type=click.Path(path_type=Path))
@click.option("--out", required=True, type=click.Path(path_type=Path), metavar="DIR", help="The record.")
@pairs_option("--column", "columns", "NAME=HEADING[:UNIT]", "The column of a name, as in rtt=delay:ms.")
@pairs_option("--set", "constants", "NAME=VALUE", "A value that every row has, as in rate=100Mbit.")
@pairs_option("--word", "words", "THEIRS=OURS", "A word of the table in the study's terms, as in bbr=bbr1.")
@click.option("--ignore", "ignored", multiple=True, metavar="HEADING", help="A column not to read or check.")
@click.option(
    "--decimal",
    type=click.Choice(["point", "comma"], case_sensitive=False),
    help="The decimal mark, where the numbers do not show it.",
)
@click.option("--leave-out", is_flag=True, help="Confirm that rows which fit no cell are not misread.")
@click.option("--credit", default="", metavar="TEXT", help="Whose results they are, for the report.")
@click.option("--profile", metavar="NAME", help="The study's profile that the runs followed.")
@click.option("--force", is_flag=True, help="Replace another study or table that was imported into DIR.")
@yes_option
@strict_option
def import_table(
    study: str, table: Path, out: Path, profile: str | None, force: bool, yes: bool, strict: bool, **how: Any
) -> None:
    """Judge somebody's results by a study's claims.

    TABLE.csv has a row for each run. Headings such as rtt_ms and "Throughput (Mbit/s)" need no options.
    """
    from fabrepro.cli.consent import functions_of, load_asking
    from fabrepro.record.importing import stored
    from fabrepro.record.importing.options import RULES, Imported
    from fabrepro.record.manifest import imported_manifest
    from fabrepro.record.store import writing
    from fabrepro.study.load import require_approval
    from fabrepro.table import read_bytes

    source, raw = load_asking(study, yes), read_bytes(table)
    require_approval(source)
    texts = {"file": table.name, "credit": how["credit"], "decimal": how["decimal"] or ""}
    how |= {key: "".join(filter(str.isprintable, text)) for key, text in texts.items()}
    options = Imported.model_validate(how | {"rules": RULES, "staged": stored.staged_name(raw)})
    plan, reading = _read(source, raw, table, options, profile or _profile_of(table, source))
    _check_ignored(options, reading)
    functions = functions_of(source, yes)
    with writing(out) as record:
        if (earlier := record.manifest()) and not earlier.imported:
            raise BadInput("this record is of measured runs", "Choose another folder with --out.", str(out))
        stored.settle(record)
        if not force:
            _refuse_replacing(record, earlier, plan, raw)
        needs = frozenset().union(*(run.cell.needs for run in reading.runs))
        manifest = imported_manifest(plan, study, options, needs, earlier)
        findings = _write(record, manifest, raw, functions)
    # Nothing can be done about somebody else's invalid runs, so none counts as lacking.
    conclude(findings, out, strict, lacking=0)


def _write(record: Record, manifest: Manifest, raw: bytes, functions: Functions) -> Findings:
    """Make the whole report before anything in the record changes, so that a failure leaves it as it was."""
    from fabrepro.record.contents import Contents
    from fabrepro.record.importing import stored
    from fabrepro.record.importing.reading import read_table
    from fabrepro.record.published import read_published
    from fabrepro.record.store import Record
    from fabrepro.report.build import write_report

    assert manifest.imported
    plan = manifest.plan(record.folder)
    contents = Contents.imported(plan, read_table(raw, manifest.imported.file, manifest.imported, plan))
    # The copies of published data wait here too.
    draft, kept = Record(record.scratch / "draft"), record.folder / "published"
    draft.scratch.mkdir(parents=True)
    if kept.is_dir():
        shutil.copytree(kept, draft.folder / kept.name)
    data_sets = read_published(draft, plan, functions)

    def commit() -> None:
        stored.commit(record, manifest, raw)
        for file in draft.folder.glob(f"{kept.name}/*.json"):
            kept.mkdir(exist_ok=True)
            file.replace(kept / file.name)

    return write_report(record, manifest, plan, contents, data_sets, functions, commit=commit)


def _check_ignored(options: Imported, reading: Reading) -> None:
    from fabrepro.record.importing.headings import plain

    line, headings = reading.sheet.header
    for heading in options.ignored:
        if plain(heading) not in map(plain, headings):
            hint = suggest(heading, filter(None, headings[:40]))
            raise reading.sheet.error(line, f"the table has no column '{heading}' to ignore", hint)


def _refuse_replacing(record: Record, earlier: Manifest | None, plan: Plan, raw: bytes) -> None:
    """Let the same table be imported again, with other options or an edited study, and nothing else."""
    from fabrepro.record.importing.options import TABLE
    from fabrepro.study.load import from_text

    hint = "Choose another folder with --out, or replace it with --force."
    if earlier:
        old = from_text(earlier.study.name, earlier.study.text, None, str(record.folder / "record.json"))
        if (old.name, old.study.title) != (plan.source.name, plan.source.study.title):
            cause = f"this record is of another study, '{old.study.title or old.name}'"
            raise BadInput(cause, hint, str(record.folder))
    if (file := record.folder / TABLE).is_file() and file.read_bytes() != raw:
        whose = f", {earlier.imported.source}" if earlier and earlier.imported else ""
        raise BadInput(f"this record holds another table{whose}", hint, str(record.folder))
    if earlier and earlier.profile != plan.profile:
        raise BadInput("this record is of another profile of the study", hint, str(record.folder))


def _profile_of(table: Path, source: Source) -> str | None:
    """A record's own table does not show that its runs were shortened, or a smoke test."""
    from fabrepro.record.store import Record

    with suppress(BadInput):
        manifest = Record(table.parent).manifest() if table.name == "runs.csv" else None
        if manifest and manifest.profile in source.study.profiles:
            said = f"The table is of a record with the profile '{manifest.profile}', so that is used."
            click.echo(printable(said), err=True)
            return manifest.profile
    return None


def _read(
    source: Source, raw: bytes, table: Path, options: Imported, profile: str | None
) -> tuple[Plan, Reading]:
    from fabrepro.plan.checks import EVERYTHING
    from fabrepro.plan.plan import make_plan
    from fabrepro.record.importing.reading import read_table

    def under(name: str | None) -> tuple[Plan, Reading]:
        plan = make_plan(source, EVERYTHING, name)
        return plan, read_table(raw, str(table), options, plan)

    whole = next((name for name, each in source.study.profiles.items() if each.whole), None)
    if profile:
        return under(profile)
    if not whole:
        return _under_its_profile(source, under)
    plan, reading = under(whole)
    # A table that stays within the study's scope is judged as the study's own runs would be.
    with suppress(BadInput):
        if (scoped := under(None))[1].left_out == reading.left_out:
            return scoped
    click.echo(
        printable(f"The table goes beyond the study's scope, so the profile '{whole}' is used."), err=True
    )
    return plan, reading


def _under_its_profile(
    source: Source, under: Callable[[str | None], tuple[Plan, Reading]]
) -> tuple[Plan, Reading]:
    """A table with no row of the study itself may be wholly of one of its profiles."""
    from fabrepro.claims.verdicts import SMOKE_TEST

    try:
        return under(None)
    except BadInput:
        for name in (name for name in source.study.profiles if name != SMOKE_TEST):
            with suppress(BadInput):
                if not (found := under(name))[1].left_out:
                    click.echo(printable(f"The table fits the profile '{name}', so that is used."), err=True)
                    return found
        raise
