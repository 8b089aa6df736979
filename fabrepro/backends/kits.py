"""Write the kits that start MPI programs and pipelines on any machine."""

from __future__ import annotations

import hashlib
import json
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path, PurePath

from filelock import FileLock

from fabrepro.backends.base import copy_files
from fabrepro.core import environment
from fabrepro.core.console import say
from fabrepro.core.errors import BadInput, Failure
from fabrepro.testbed import on_node
from fabrepro.testbed.cores import MPIRUN
from fabrepro.testbed.job import LAUNCHER, Facts, Software, Workspace
from fabrepro.testbed.topology import Capacity


def scripts() -> Path:
    return environment.bundled("playbooks") / "mpi"


def folder_name(software: Software) -> str:
    """Return the name of the folder that the software is installed in. It changes with the pins."""
    return f"{software.name}-{hashlib.sha256(software.lock.read_bytes()).hexdigest()[:12]}"


def has_own_build(own: Mapping[str, str]) -> bool:
    """Return whether the user's programs replace a pinned build. Only such a build can use GPUs."""
    return bool(own.keys() - {"mpiexec", "snakemake"})


def paths(software: Software, folder: PurePath, own: Mapping[str, str]) -> dict[str, str]:
    # A program works only with the MPI that it was built for.
    usual = {"mpiexec": "mpiexec"} if software.program in own else {}
    return {**{program: str(folder / path) for program, path in software.pinned.items()}, **usual, **own}


def wheels(software: Software, machine: str) -> list[Path]:
    """For Linux on that processor, each checked against its hash."""
    folder = environment.cache() / "wheels" / f"{folder_name(software)}-{machine}"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not folder.is_dir():
            _download(software, folder, machine)
    return sorted(folder.glob("*.whl"))


def local_folder(software: Software) -> Path:
    return environment.cache() / folder_name(software)


def install(software: Software) -> Path:
    """On this machine."""
    folder = local_folder(software)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not folder.is_dir():
            argv = [sys.executable, scripts() / "unpack.py", folder, *wheels(software, platform.machine())]
            if (done := subprocess.run(list(map(str, argv)), capture_output=True, text=True)).returncode:
                cause = f"{software.label} could not be unpacked: {done.stderr.strip().splitlines()[-1:]}"
                raise Failure(cause, "Check that the disk has room.", str(folder))
    return folder


def write_mpi_kit(folder: Path, python: str, about: Mapping[str, object]) -> None:
    """The launcher for one node, and what it must know of that node."""
    folder.mkdir(exist_ok=True)
    shutil.copyfile(scripts() / "mpirun.py", folder / "mpirun.py")
    (folder / "node.json").write_text(json.dumps(about))
    (folder / MPIRUN).write_text(f'#!/bin/sh\nexec {shlex.quote(python)} -I -S "${{0%/*}}/mpirun.py" "$@"\n')
    for file in folder.iterdir():
        file.chmod(0o755 if file.name == MPIRUN else 0o644)


def with_machines(
    software: Software, facts: Facts, described: Mapping[str, str], own: Mapping[str, str]
) -> Facts:
    """`described` has what `fabrepro-mpirun --describe` printed, by node."""
    nodes = {node: json.loads(text) for node, text in described.items()}
    first = next(iter(nodes.values()))
    versions = {program: said.partition("\n")[0] for program, said in first["said"].items()}
    for node, found in nodes.items():
        for program, said in found["said"].items():
            if said.startswith("cannot be run"):
                hint = "Check --program." if own else "It needs glibc 2.28 or later; or use --program."
                raise (BadInput if own else Failure)(f"{program} {said[:300]}", hint, node)
            if said.partition("\n")[0] != versions[program]:
                raise BadInput(f"its {program} is not the first node's", "Install one build on all.", node)
    if hydra := re.search(r"Version:\s*(\S+)", first["said"]["mpiexec"]):
        versions["mpiexec"] = f"Hydra {hydra[1]}"
    versions[software.program] = software.version_in(versions[software.program])
    has_gpu_code = all(re.search(line, first["said"][software.program]) for line in software.gpu_patterns)
    capacity = Capacity({node: found["cores"] for node, found in nodes.items()}, first["gpus"] * has_gpu_code)
    fixed = {
        "processor": "; ".join(dict.fromkeys(found["processor"] for found in nodes.values())),
        "number of cores": ", ".join(f"{cores} on {node}" for node, cores in capacity.cores.items()),
        "build": f"{versions[software.program]} with {versions['mpiexec']}, from "
        + (" and ".join(own.values()) or "the pinned wheels"),
    }
    return replace(facts, tools={**facts.tools, **versions}, capacity=capacity, fixed=fixed)


def _download(software: Software, folder: Path, machine: str) -> None:
    if os.environ.get("FABREPRO_OFFLINE"):
        raise Failure(f"{software.label} is not in the cache, and FABREPRO_OFFLINE is set")
    say(f"Downloading {software.label} and MPICH")
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        options = ["--quiet", "--no-deps", "--no-cache-dir", "--only-binary=:all:", "--require-hashes"]
        options += [f"--platform=manylinux_2_28_{machine}", f"--dest={scratch}/wheels"]
        argv = [sys.executable, "-m", "pip", "download", *options, "-r", str(software.lock)]
        if (done := subprocess.run(argv, capture_output=True, text=True)).returncode:
            # An index's address may hold a password.
            said = re.sub(r"//\S*@", "//", done.stderr.strip().rpartition("\n")[2])
            raise Failure(
                f"{software.label} could not be downloaded for {machine}: {said}", "It needs pip and PyPI."
            )
        Path(scratch, "wheels").rename(folder)


# MERGED: The kit that runs a pipeline on any machine, and what it finds there.
def write_pipeline_kit(
    folder: Path, workspace: Workspace, python: str, settings: Mapping[str, object]
) -> None:
    """`settings` has the machine's `cache` and `work` folders, and any choices about Snakemake."""
    scripts = environment.bundled("playbooks") / "pipeline"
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
