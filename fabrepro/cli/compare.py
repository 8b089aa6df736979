"""`fabrepro compare`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from fabrepro.cli.options import yes_option
from fabrepro.cli.terminal import columns, printable

if TYPE_CHECKING:
    from fabrepro.report.compare.comparison import Comparison
    from fabrepro.study.analysis import Functions
    from fabrepro.study.load import Source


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
    from fabrepro.cli.consent import functions_of
    from fabrepro.report.compare import build, comparison, records
    from fabrepro.study.analysis import is_outside_code

    manifests = records.read_manifests(folders)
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

    compared = comparison.compare(records.judge(folders, manifests, functions))
    build.write(compared, out)
    _conclude(compared, out)


def _conclude(compared: Comparison, out: Path) -> None:
    from fabrepro.report.compare import cells, largest, summary

    for warning in compared.warnings:
        click.echo(printable(warning), err=True)
    click.echo(printable(summary.headline(compared)) + "\n")
    for table in (
        largest.table(compared.gaps),
        summary.records_table(compared),
        summary.claims_table(compared),
        cells.summary_table(compared.contrasts),
    ):
        if table.rows:
            click.echo(columns([table.header, *([str(item) for item in row] for row in table.rows)]) + "\n")
    click.echo(printable(f"Report: {out / 'report.html'}"))
