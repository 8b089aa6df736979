"""Where things lie in a package."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

from fabrepro.errors import BadInput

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
