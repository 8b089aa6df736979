"""`fabrepro doctor` and `fabrepro setup`."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

import click

from fabrepro.cli.terminal import columns

if TYPE_CHECKING:
    from fabrepro.backends.seam import Programs


@click.command()
@click.option("--backend", default="lab", metavar="NAME", help="lab, local, ssh or fabric.  [default: lab]")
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
@click.option("--backend", metavar="NAME", help="lab, or local for LAMMPS and MPI.  [default: lab]")
@click.option("--study", metavar="STUDY", help="Set up the back end that this study takes by default.")
def setup(no_kernel: bool, backend: str | None, study: str | None) -> None:
    """Install system packages and build the lab kernel, or install LAMMPS.

    Packages are installed as root or through sudo, on Debian and Ubuntu. Otherwise the command to run is
    printed. What is already there is left alone.
    """
    from fabrepro import backends
    from fabrepro.backends import software
    from fabrepro.backends.lab import build, host, packages
    from fabrepro.cli.options import backend_for
    from fabrepro.study.load import load

    name = backend_for(load(study), backend) if study else (backend or "lab").lower()
    if name != "lab":
        backends.choose(name, backends.Choice()).require_support()
        if name == "local":
            software.install()
        return
    host.require_support()
    packages.install([*_programs(), *build.tools_needed()])
    if not no_kernel:
        build.ensure_built()


def _programs() -> Programs:
    from fabrepro import workloads

    return workloads.workload("iperf3").PROGRAMS
