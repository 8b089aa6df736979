"""`fabrepro parse`: iperf output and LAMMPS logs from anywhere, as tidy CSV."""

from __future__ import annotations

import io
import sys
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

import click

from fabrepro.csvfile import write_rows
from fabrepro.errors import BadInput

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
    for file in files:
        try:
            data = _read(file)
        except BadInput as error:
            refused.append(error)
            continue
        for number, row in enumerate(_results(data), start=1):
            yield {"file": _name(file), "test": number, **row}


def _results(data: bytes) -> Iterator[dict[str, object]]:
    from fabrepro.workloads.iperf3.parse import parse_output
    from fabrepro.workloads.iperf3.result import NOT_IPERF3
    from fabrepro.workloads.lammps.log import is_lammps, parse_log

    if is_lammps(data):
        for loop in parse_log(data):
            shares = {f"{section}_fraction": share for section, share in loop.shares.items()}
            yield {"tool": "lammps", **vars(loop), **shares}
        return
    for result in parse_output(data):
        row = asdict(result)
        if result.reason == NOT_IPERF3:
            row |= {"tool": None, "reason": "not iperf3 output, iperf 2 output or a LAMMPS log"}
        elif result.reason.startswith("empty:"):
            row["tool"] = None
        yield row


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
        way_out = "Check the path and its permissions."
        raise BadInput(f"cannot be read: {error.strerror}", way_out, name) from None
    if len(data) > limit:
        raise too_large
    return data
