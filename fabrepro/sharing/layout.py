"""Where things lie in a package."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

from fabrepro.core import environment
from fabrepro.core.downloads import sha256_of
from fabrepro.core.errors import BadInput
from fabrepro.record.manifest import Manifest
from fabrepro.study.load import ANALYSIS, MAX_FILE_BYTES, approval_file

RECORD, STUDY, SOFTWARE = "record", "study", "software"
APPENDIX = "README.md"
CHECKSUMS = "SHA256SUMS"
CRATE = "ro-crate-metadata.json"
NOTEBOOK = "explore.ipynb"
REQUIREMENTS = "requirements.txt"
# Where the package's own commands put their record.
RERUN = "rerun"
COMPARISON = "comparison"
WEAVE_LOG = "weave.log"

_EVIDENCE = (
    "record.json",
    "runs",
    "imported",
    "published",
    "assessment.json",
    "calls",
    "audit.md",
    "audit.json",
)
TABLES = ("runs.csv", "flows.csv", "series.csv", "cells.csv", "results.csv", "comparison.csv")
DERIVED = (*TABLES, "verdicts.json", "report.html", "report.md", "figures", "derived.json")


def is_left_by_use(name: str) -> bool:
    """At the top of an unpacked package."""
    return name in (RERUN, COMPARISON, WEAVE_LOG, "reports") or name.startswith((".", f"{RERUN}-"))


def files_in(path: Path, refuses_links: bool = True) -> Iterator[Path]:
    """Yield the files in order, less hidden ones. A link could stand for any file, so none is followed."""
    if path.is_symlink() or (path.exists() and not (path.is_dir() or path.is_file())):
        if refuses_links:
            hint = "Put a plain file or folder in its place."
            raise BadInput("this is a link or a device", hint, str(path))
    elif path.is_file():
        yield path
    elif path.is_dir():
        for name in sorted(os.listdir(path)):  # noqa: PTH208
            if not name.startswith(".") and name != "__pycache__":
                yield from files_in(path / name, refuses_links)


def refuse_links(record: Path) -> None:
    """Refuse a link among the files that fabrepro reads in a record. The user's own figures may be links."""
    names = (*_EVIDENCE, *(name for name in DERIVED if name != "figures"))
    for name in names:
        list(files_in(record / name))


# MERGED: A record's study as a folder again. The record has its text, but only the checksums of its files.
_FILE, _README = "study.yaml", "README.md"


def places_of_study(record: Path, manifest: Manifest, given: Path | None) -> list[Path]:
    """It was named from some folder, which is likely this one or one above the record."""
    named = [
        start / name for start in (Path(), *record.absolute().parents) for name in manifest.arguments[:1]
    ]
    others = [record.absolute().with_name(STUDY), *sorted(environment.bundled("studies").glob("*"))]
    found = (path for path in ([given] if given else [*named, *others]) if path.exists())
    return list(dict.fromkeys(path if path.is_dir() else path.parent for path in found))


def write_study(manifest: Manifest, folders: Sequence[Path], into: Path) -> None:
    """Of the files in `folders`, it takes only the very ones that the runs had."""
    into.mkdir()
    for name, sha256 in manifest.study.files.items():
        found = (folder / name for folder in folders if _is(folder, name, sha256))
        if not (file := next(found, None)):
            cause = f"the study's file '{name}' was not found as the record had it (SHA-256 {sha256[:12]}…)"
            raise BadInput(cause, "Name the study's folder with --study. If you edited it, reproduce again.")
        (into / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, into / name)
    write_texts(manifest, into)
    for folder in folders:
        is_its_own = (folder / _FILE).is_file() and _text(folder / _FILE) == manifest.study.text
        if is_its_own and _is_plain(folder, _README) and not (into / _README).exists():
            shutil.copyfile(folder / _README, into / _README)


def write_texts(manifest: Manifest, into: Path) -> None:
    for name, text in _texts(manifest).items():
        (into / name).write_bytes(text.encode())
    if manifest.approval:
        approval_file(into / _FILE).write_text(manifest.approval.model_dump_json(indent=1) + "\n", "utf-8")


def differences(manifest: Manifest, folder: Path) -> Iterator[str]:
    """A reviewer reads and reruns the folder, while the verdicts come from the record's copy."""
    wrong = [
        name
        for name, text in _texts(manifest).items()
        if not _is_plain(folder, name) or (folder / name).read_bytes() != text.encode()
    ]
    wrong += [name for name, sha256 in manifest.study.files.items() if not _is(folder, name, sha256)]
    return (f"{STUDY}/{name}: it is not the one that the record was made with" for name in wrong)


def _texts(manifest: Manifest) -> dict[str, str]:
    study = manifest.study
    has_own = study.analysis is not None and ANALYSIS not in study.files
    return {_FILE: study.text, **({ANALYSIS: study.analysis or ""} if has_own else {})}


def _text(file: Path) -> str:
    return file.read_text("utf-8-sig", "replace")


def _is(folder: Path, name: str, sha256: str) -> bool:
    return _is_plain(folder, name) and sha256_of(folder / name) == sha256


def _is_plain(folder: Path, name: str) -> bool:
    """A record may come from anybody, and name any path."""
    file, path = folder / name, PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts or not name.isprintable() or not file.is_file():
        return False
    return file.resolve().is_relative_to(folder.resolve()) and file.stat().st_size <= MAX_FILE_BYTES
