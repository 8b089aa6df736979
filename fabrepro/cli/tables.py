"""The commands that read other people's results: `import` and `parse`."""

from __future__ import annotations

import io
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from fabrepro.cli.options import pairs_option, strict_option, yes_option
from fabrepro.cli.reproduce import conclude
from fabrepro.core.errors import BadInput
from fabrepro.core.table import write_rows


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
    from fabrepro.run import importing

    conclude(importing.import_table(study, table, out, how, profile, force, yes), strict)


LIMIT_MIB = 64
COLUMNS = (
    "file",
    "tool",
    "status",
    "reason",
    "goodput_bps",
    "retransmits",
    "sender_bps",
    "duration_s",
    "test",
    "version",
    "protocol",
    "streams",
    "cc",
    "direction",
    "loop_time_s",
    "ranks",
    "threads",
    "steps",
    "atoms",
    "comm_fraction",
    "kspace_fraction",
    "pair_fraction",
    "bond_fraction",
    "neigh_fraction",
    "output_fraction",
    "modify_fraction",
    "sync_fraction",
    "other_fraction",
    "procs",
    "timesteps_per_s",
    "total_energy",
    "accelerator",
)


@click.command(epilog=f"A file may be up to {LIMIT_MIB} MiB.")
@click.argument("files", metavar="FILE...", nargs=-1, required=True)
def parse(files: tuple[str, ...]) -> None:
    """Print iperf3 or iperf 2 output and LAMMPS logs as CSV.

    FILE is an iperf client's or server's output, in text, JSON or CSV, or a LAMMPS log or screen
    output; - is standard input. Each iperf test and each LAMMPS run or minimize is a row. Goodput
    is the receiver's figure. A failure is a row with the reason and no metrics.
    """
    refused: list[BadInput] = []
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a file's name may not fit the locale
    write_rows(sys.stdout, COLUMNS, _rows(files, refused))
    sys.stdout.flush()  # so that the rows come before the error
    if len(refused) == 1:
        raise refused[0]
    if refused:
        raise BadInput(f"{len(refused)} files could not be read:\n" + "\n".join(map(str, refused)))


def _rows(files: tuple[str, ...], refused: list[BadInput]) -> Iterator[dict[str, object]]:
    from fabrepro.workloads import parse_log

    for file in files:
        try:
            data = _read(file)
        except BadInput as error:
            refused.append(error)
            continue
        for number, row in enumerate(parse_log(data), start=1):
            yield {"file": _name(file), "test": number, **row}


def _name(file: str) -> str:
    return "stdin" if file == "-" else click.format_filename(file)


def _read(file: str) -> bytes:
    name, path, limit = _name(file), Path(file), LIMIT_MIB * 2**20
    too_large = BadInput(
        f"is over the limit of {LIMIT_MIB} MiB",
        "Split it between tests or runs, or print less often (iperf3's -i, LAMMPS's thermo).",
        name,
    )
    try:
        if file != "-" and path.stat().st_size > limit:
            raise too_large
        with click.open_file(file, "rb") as stream:
            data: bytes = stream.read(limit + 1)  # a pipe has no size to ask for
    except IsADirectoryError:
        raise BadInput("is a folder", f"Name the files in it: {Path(name) / '*'}", name) from None
    except OSError as error:
        hint = "Check the path and its permissions."
        raise BadInput(f"cannot be read: {error.strerror}", hint, name) from None
    if len(data) > limit:
        raise too_large
    return data
