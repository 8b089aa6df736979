"""Track which files fabrepro wrote into a folder, so that no file of the user's is ever overwritten."""

from __future__ import annotations

import os
import shutil
from collections.abc import Mapping
from itertools import count
from pathlib import Path

from pydantic import BaseModel

from fabrepro.core.console import say
from fabrepro.core.downloads import sha256_of
from fabrepro.core.files import put_in_place

SET_ASIDE = "set-aside"
_NEVER_DERIVED = ("record.json", "assessment.json", "runs", "imported", "published", SET_ASIDE)
# This stands for the checksum of a file that fabrepro wrote before it kept checksums: see record/upgrade.py.
# Nothing shows whether the user has edited such a file, so it is set aside and never deleted.
UNKNOWN_CHECKSUM = ""


class Ledger(BaseModel):
    """A ledger lists the files that fabrepro wrote into a folder, with the SHA-256 of each."""

    files: dict[str, str] = {}


def set_aside(folder: Path, name: str, why: str) -> None:
    """Move a file or folder to `set-aside/`, and tell the user."""
    say(f"Note: {folder / name} {why}, so it was moved to {_move_aside(folder, name)}.")


def read_ledger(file: Path) -> dict[str, str]:
    """Return a ledger's checksums, or none if it is missing or damaged."""
    try:
        return Ledger.model_validate_json(file.read_bytes()).files
    except (OSError, ValueError):
        return {}


def checksums_in(folder: Path) -> dict[str, str]:
    """Return the SHA-256 of every file below a folder that is not hidden, by its relative path."""
    names = sorted(file.relative_to(folder) for file in folder.rglob("*") if file.is_file())
    return {name.as_posix(): sha256_of(folder / name) for name in names if not name.parts[0].startswith(".")}


def install(staged: Path, file: Path, ledger: Ledger, unlisted: Mapping[str, str] | None = None) -> None:
    """Move the ledger's files from `staged` to the folder of `file`, and store the ledger in `file`.

    Only a file that is still as the previous ledger lists it is replaced or removed. Any other file stays,
    or is set aside if its name is needed. `unlisted` stands in for a previous ledger that is missing.
    """
    folder = file.parent
    pending = file.with_name(f".{file.name.lstrip('.')}.pending")
    # A pending ledger lists what a command had begun to install when it was killed.
    ledgers = [read_ledger(file) or unlisted or {}, read_ledger(pending), ledger.files]
    of_first_release = []
    for name in sorted({name for files in ledgers for name in files if _is_inside(name)}):
        path = folder / name
        if path.parent.is_file():
            set_aside(folder, path.parent.name, "is in the place of one of fabrepro's folders")
        if not os.path.lexists(path):
            continue
        checksums = {files[name] for files in ledgers if name in files}
        if _is_one_of(path, checksums):
            if name not in ledger.files:
                path.unlink()
        elif UNKNOWN_CHECKSUM in checksums:
            of_first_release.append(_move_aside(folder, name))
        elif name in ledger.files:
            set_aside(folder, name, "is not as fabrepro wrote it")
    if of_first_release:
        say(f"Note: the earlier release's reports and tables were moved to {folder / SET_ASIDE}.")
    (staged / pending.name).write_text(ledger.model_dump_json(indent=1) + "\n", "utf-8")
    put_in_place(staged / pending.name, pending)
    for name in ledger.files:
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.move(staged / name, folder / name)
    pending.replace(file)


def _move_aside(folder: Path, name: str) -> Path:
    """Move a file or folder to a free name in `set-aside/`, and return its new path."""
    wanted = folder / SET_ASIDE / name
    numbered = (wanted.with_name(f"{wanted.stem}-{number}{wanted.suffix}") for number in count(2))
    target = wanted
    while os.path.lexists(target):
        target = next(numbered)
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.move(folder / name, target)
    return target


def _is_inside(name: str) -> bool:
    """Return whether the name can be that of a derived file. An untrusted ledger may name nothing else."""
    if name in _NEVER_DERIVED or Path(name).name.startswith("."):
        return False
    return "/" not in name.removeprefix("figures/")


def _is_one_of(path: Path, checksums: set[str]) -> bool:
    if path.is_symlink() or not path.is_file():
        return False
    # An empty file, as a power cut leaves, holds nothing to keep.
    return not path.stat().st_size or sha256_of(path) in checksums
