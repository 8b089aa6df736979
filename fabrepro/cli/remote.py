"""`fabrepro status`, `ssh` and `release`: the machines that a record holds."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

import click

from fabrepro.cli.terminal import printable
from fabrepro.errors import BadInput

if TYPE_CHECKING:
    from fabrepro.backends.seam import Holding

_folder = click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))
_NOTHING_HELD = "This record holds no machines."


@click.command()
@_folder
def status(folder: Path) -> None:
    """Say how a record's sweep is going."""
    from fabrepro.record.store import Record

    held = _held(folder)
    click.echo(f"{sum(1 for _ in Record(folder).runs.glob('*/run.json'))} runs are in the record.")
    click.echo(printable(held.status()) if held else _NOTHING_HELD)


@click.command()
@_folder
@click.argument("node")
@click.argument("command", nargs=-1)
def ssh(folder: Path, node: str, command: tuple[str, ...]) -> None:
    """Log in to a node that a record holds.

    Work done there during a run disturbs the run.
    """
    if not (held := _held(folder)):
        raise BadInput(
            "this record holds no machines", "On FABRIC, reproduce --keep holds them.", str(folder)
        )
    argv = [*held.login(node.lower()), *command]
    os.execvp(argv[0], argv)


@click.command()
@_folder
@click.option("--force", is_flag=True, help="Even if finished runs have not been collected.")
def release(folder: Path, force: bool) -> None:
    """End a record's sweep and give its machines back."""
    from fabrepro.record.store import writing

    if held := _held(folder):
        with writing(folder):
            held.release(force)
    click.echo("Released." if held else _NOTHING_HELD)


def _held(folder: Path) -> Holding | None:
    from fabrepro import backends

    held = backends.holding(folder)
    if not held and not (folder / "record.json").is_file():
        inner = sorted(
            {str(file.parent) for name in ("record.json", ".held-*") for file in folder.glob(f"*/{name}")}
        )
        way_out = f"Name one of: {', '.join(inner)}." if inner else "Name the folder that has record.json."
        raise BadInput("this is not a record", way_out, str(folder))
    return held
