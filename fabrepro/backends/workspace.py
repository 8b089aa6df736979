"""The kit that runs a pipeline on any machine, and what it finds there."""

from __future__ import annotations

import json
import shlex
import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from fabrepro import places
from fabrepro.backends.files import copy_files
from fabrepro.errors import Failure
from fabrepro.testbed import on_node
from fabrepro.testbed.job import Facts
from fabrepro.testbed.workspace import LAUNCHER, Workspace


def write_kit(folder: Path, workspace: Workspace, python: str, settings: Mapping[str, object]) -> None:
    """`settings` has the machine's `cache` and `work` folders, and any choices about Snakemake."""
    scripts = places.bundled("playbooks") / "pipeline"
    shutil.copytree(scripts, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copyfile(Path(on_node.__file__).with_name("meter.py"), folder / "meter.py")
    (folder / "store").mkdir()
    # Now, so that an edit in mid-run changes no stage.
    copy_files(workspace.files, folder / "store")
    environments = {
        name: {"lock": each.lock, "programs": [program.model_dump() for program in each.programs]}
        for name, each in workspace.environments.items()
    }
    node = {
        "snakemake": "",
        "profile": "",
        "cores": 0,
        "environments": environments,
        "reads": workspace.reads,
    }
    (folder / "node.json").write_text(json.dumps({**node, **settings}))
    (folder / LAUNCHER).write_text(
        f'#!/bin/sh\nexec {shlex.quote(python)} -E -s -B "${{0%/*}}/drive.py" "$@"\n'
    )
    (folder / LAUNCHER).chmod(0o755)


def with_workspace(facts: Facts, prepared: str, place: str = "") -> Facts:
    """`prepared` is what the launcher's `prepare` printed."""
    # A login script may have printed first.
    found = json.loads(prepared.splitlines()[-1])
    if "unfit" in found:
        raise Failure(found["unfit"], "", place)
    details = {**facts.details, "cores": str(found["cores"])}
    return replace(facts, tools={"snakemake": f"Snakemake {found['snakemake']}"}, details=details)
