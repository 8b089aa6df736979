"""`fabrepro parse`: iperf3 output from anywhere, as tidy CSV."""

from __future__ import annotations

import io
import sys
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

import click

from fabrepro.errors import BadInput
from fabrepro.record.csvfile import write_rows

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
)


@click.command(epilog=f"A file may be up to {LIMIT_MIB} MiB.")
@click.argument("files", metavar="FILE...", nargs=-1, required=True)
def parse(files: tuple[str, ...]) -> None:
    """Print iperf3 output as CSV, one row per test.

    FILE is a client's or a server's output, in text or JSON; - is standard input. Goodput is the
    receiver's figure. A test that failed is a row with the reason and no metrics.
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
    from fabrepro.workloads.iperf3.parse import parse_output
    from fabrepro.workloads.iperf3.result import NOT_IPERF3

    for file in files:
        try:
            data = _read(file)
        except BadInput as error:
            refused.append(error)
            continue
        for number, result in enumerate(parse_output(data), start=1):
            tool = None if result.reason.startswith(NOT_IPERF3) else "iperf3"
            yield {"file": _name(file), "tool": tool, "test": number, **asdict(result)}


def _name(file: str) -> str:
    return "stdin" if file == "-" else click.format_filename(file)


def _read(file: str) -> bytes:
    name, path, limit = _name(file), Path(file), LIMIT_MIB * 2**20
    too_large = BadInput(
        f"is over the limit of {LIMIT_MIB} MiB",
        "Split it between tests, or run iperf3 with a longer -i.",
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
