"""Make a virtual environment for each set of pinned requirements, once, to be shared by every record."""

from __future__ import annotations

import fcntl
import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

# Snakemake needs at least this version.
_MIN_PYTHON = (3, 11)


class Unfit(Exception):
    """The machine cannot run the pipeline."""


def ensure(name: str, lock: Path | None, root: Path) -> tuple[str, dict[str, str]]:
    """Make an environment unless it exists. Return its Python and the version of everything in it."""
    python, version = _find_python()
    pins = hashlib.sha256(lock.read_bytes()).hexdigest()[:16] if lock else "bare"
    folder = root / f"{pins}-python{version}"
    root.mkdir(parents=True, exist_ok=True)
    venv_python = str(folder / "bin/python")
    versions_file = folder / "versions.json"
    with (root / f"{folder.name}.lock").open("a") as guard:
        fcntl.flock(guard, fcntl.LOCK_EX)
        if not (versions_file.exists() and Path(venv_python).exists()):
            if lock and os.environ.get("FABREPRO_OFFLINE"):
                raise Unfit(f"the environment '{name}' is not installed, and FABREPRO_OFFLINE is set")
            options = ["--clear"] if lock else ["--clear", "--without-pip"]
            _call(name, [python, "-m", "venv", *options, str(folder)])
            versions = {"python": _call(name, [venv_python, "-V"]).split()[1]}
            if lock:
                versions.update(_install(name, venv_python, lock))
            versions_file.with_suffix(".new").write_text(json.dumps(versions))
            versions_file.with_suffix(".new").replace(versions_file)
    return venv_python, json.loads(versions_file.read_text())


def version_of(program: dict[str, Any]) -> str:
    """Return the version that a program prints, or "unknown". Raise Unfit if it is not installed."""
    if not shutil.which(program["name"]):
        raise Unfit(
            f"{program['name']} is not installed. Its package is {program['package'] or program['name']}."
        )
    done = subprocess.run(
        [program["name"], *program["asks"]], stdin=subprocess.DEVNULL, capture_output=True, timeout=120
    )
    version = re.search(rb"\d+(\.\d+)+", done.stdout + done.stderr)
    return version[0].decode() if version else "unknown"


def _find_python() -> tuple[str, str]:
    """Return the path and version of a Python that is new enough for Snakemake."""
    if sys.version_info >= _MIN_PYTHON:
        return os.path.realpath(sys.executable), "{}.{}".format(*sys.version_info)
    for version in ("3.11", "3.12", "3.13", "3.14"):
        if path := shutil.which(f"python{version}"):
            return path, version
    raise Unfit("a pipeline needs Python 3.11 or later. Install it; Debian 12 and Ubuntu 24.04 have it.")


def _install(name: str, python: str, lock: Path) -> dict[str, str]:
    print(f"Installing the environment '{name}'", file=sys.stderr, flush=True)
    pip = [python, "-I", "-m", "pip", "--disable-pip-version-check"]
    # Only pinned packages are installed, so `pip check` reports any that the lock file leaves out.
    _call(name, [*pip, "install", "--quiet", "--no-deps", "--no-compile", "--requirement", str(lock)])
    _call(name, [*pip, "check"])
    packages = json.loads(_call(name, [*pip, "list", "--format=json"]))
    return {package["name"]: package["version"] for package in packages}


def _call(name: str, argv: list[str]) -> str:
    done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if done.returncode:
        lines = (done.stdout + done.stderr).strip().splitlines()
        # An index's address may hold a password.
        output = re.sub(r"//\S*@", "//", "\n  ".join(lines[-8:]))
        raise Unfit(f"the environment '{name}' could not be made:\n  {output}")
    return done.stdout
