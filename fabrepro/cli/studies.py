"""`fabrepro list` and `fabrepro new`."""

from __future__ import annotations

import shlex
from pathlib import Path

import click

from fabrepro import places
from fabrepro.cli.terminal import columns, printable
from fabrepro.errors import BadInput


@click.command("list")
def list_studies() -> None:
    """List the bundled studies."""
    from fabrepro.study.load import bundled_studies, load

    studies = {name: load(str(places.bundled("studies") / name)).study for name in bundled_studies()}
    rows = [[name, str(len(s.claims)), ", ".join(s.profiles), s.title] for name, s in studies.items()]
    click.echo(columns([["Study", "Claims", "Profiles", "Title"], *rows]))


@click.command()
@click.argument("folder", metavar="NAME", type=click.Path(path_type=Path))
def new(folder: Path) -> None:
    """Write a small working study to edit."""
    file = folder if folder.suffix.lower() in (".yaml", ".yml") else folder / "study.yaml"
    if file.exists() or file.parent.is_file():
        raise BadInput("this already exists", "Choose another name.", str(file if file.exists() else folder))
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(Path(__file__).with_name("new-study.yaml").read_bytes())
    click.echo(printable(f"Wrote {file}. Edit it, then: fabrepro reproduce {shlex.quote(str(folder))}"))
