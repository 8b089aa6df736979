"""`fabrepro doctor` and `fabrepro setup`."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

import click

from fabrepro.cli.terminal import columns

if TYPE_CHECKING:
    from fabrepro.backends.seam import Programs


@click.command()
@click.option("--backend", default="lab", metavar="NAME", help="lab, ssh or fabric.  [default: lab]")
def doctor(backend: str) -> None:
    """Say what is missing, and how to get it."""
    from fabrepro import backends

    findings = backends.choose(backend.lower(), backends.Choice()).examine(_programs())
    click.echo(columns([["ok" if each.ok else "MISSING", each.subject, each.detail] for each in findings]))
    ways_out = dict.fromkeys(each.way_out for each in findings if not each.ok)
    click.echo("\n" + ("\n".join(ways_out) or f"The {backend.lower()} back end is ready."))
    sys.exit(1 if ways_out else 0)


@click.command()
@click.option("--no-kernel", is_flag=True, help="Leave the kernel to the first run that needs it.")
def setup(no_kernel: bool) -> None:
    """Install system packages and build the lab kernel.

    Packages are installed as root or through sudo, on Debian and Ubuntu. Otherwise the command to run is
    printed. What is already there is left alone.
    """
    from fabrepro.backends.lab import build, host, packages

    host.require_support()
    packages.install([*_programs(), *build.tools_needed()])
    if not no_kernel:
        build.ensure_built()


def _programs() -> Programs:
    from fabrepro import workloads

    return {
        name: flags for kind in workloads.KINDS for name, flags in workloads.workload(kind).PROGRAMS.items()
    }
