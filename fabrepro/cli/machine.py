"""The commands for machines: `doctor`, `setup`, `status`, `ssh` and `release`."""

from __future__ import annotations

import os
import sys
from pathlib import Path

import click

from fabrepro.cli.options import yes_option
from fabrepro.core.console import columns, print_result
from fabrepro.core.errors import BadInput


@click.command()
@click.option("--backend", default="lab", metavar="NAME", help="lab, local, ssh or fabric.  [default: lab]")
def doctor(backend: str) -> None:
    """Say what is missing, and how to get it."""
    from fabrepro.run.machine import examine

    lines = examine(backend.lower())
    print_result(columns([["ok" if line.ok else "MISSING", line.subject, line.detail] for line in lines]))
    hints = dict.fromkeys(line.hint for line in lines if not line.ok)
    print_result("\n" + ("\n".join(hints) or f"The {backend.lower()} back end is ready."))
    sys.exit(1 if hints else 0)


@click.command()
@click.option("--no-kernel", is_flag=True, help="Leave the kernel, or a pipeline's set-up, to the first run.")
@click.option("--backend", metavar="NAME", help="lab, or local for LAMMPS and MPI.  [default: lab]")
@click.option("--study", metavar="STUDY", help="Set up the back end that this study takes by default.")
@click.option("--profile", metavar="NAME", help="For a pipeline: set up the stages of this profile.")
@yes_option
def setup(no_kernel: bool, backend: str | None, study: str | None, profile: str | None, yes: bool) -> None:
    """Install system packages and build the lab kernel, or install LAMMPS or a pipeline's environments.

    Packages are installed as root or through sudo, on Debian and Ubuntu. Otherwise the command to run is
    printed. What is already there is left alone.
    """
    from fabrepro.run.machine import set_up

    set_up(backend, study, profile, no_kernel, yes)


_folder = click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))
_yes = click.option(
    "--yes", "-y", is_flag=True, help="Use the logins in a record made elsewhere without asking."
)
_NOTHING_HELD = "This record holds no machines."


@click.command()
@_folder
@_yes
def status(folder: Path, yes: bool) -> None:
    """Say how a record's sweep is going."""
    from fabrepro.record.store import Record
    from fabrepro.run.machine import held_by

    held = held_by(folder, yes)
    print_result(f"Runs in the record: {sum(1 for _ in Record(folder).runs.glob('*/run.json'))}.")
    print_result((held.status()) if held else _NOTHING_HELD)


@click.command()
@_folder
@_yes
@click.argument("node")
@click.argument("command", nargs=-1)
def ssh(folder: Path, yes: bool, node: str, command: tuple[str, ...]) -> None:
    """Log in to a node that a record holds.

    Work done there during a run disturbs the run.
    """
    from fabrepro.run.machine import held_by

    if not (held := held_by(folder, yes)):
        raise BadInput(
            "this record holds no machines", "On FABRIC, reproduce --keep holds them.", str(folder)
        )
    argv = [*held.login(node.lower()), *command]
    os.execvp(argv[0], argv)


@click.command()
@_folder
@_yes
@click.option("--force", is_flag=True, help="Release them even if finished runs have not been collected.")
def release(folder: Path, yes: bool, force: bool) -> None:
    """End a record's sweep and give its machines back."""
    from fabrepro.record.store import writing
    from fabrepro.run.machine import held_by

    if held := held_by(folder, yes):
        with writing(folder):
            held.release(force)
    print_result("Released." if held else _NOTHING_HELD)
