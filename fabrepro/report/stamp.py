"""derived.json says which code and rules made a record's tables, verdicts, report and figures."""

from __future__ import annotations

import base64
import hashlib
import platform
import re
import zlib
from collections.abc import Iterator
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Literal

import fabrepro
from fabrepro.record.files import UNKNOWN_CHECKSUM, Ledger
from fabrepro.verdict import RULES_VERSION

STAMP = "derived.json"
# This release wrote no stamp. Its rules are version 1.
FIRST_RELEASE = "0.1.0"

# A brief report has no figures and no series.csv.
Extent = Literal["brief", "usual", "all series"]

_DRAWING_LIBRARIES = ("matplotlib", "numpy", "scipy", "pillow", "fonttools")
# The first release wrote these tables only for some studies, and their headers tell them from a user's.
_OPTIONAL_TABLES = {
    "flows.csv": b"key,flow,cc",
    "cells.csv": b"repeats,failures,metric,",
    "series.csv": b"key,series,flow,",
    "results.csv": b"stage,result,repeat,value,over,",
    "comparison.csv": b",measured_mean,published",
}
_EMBEDDED = re.compile(rb'base64,([\w+/=]*)">\n<figcaption>[^<]*<span class="file">figures/([^<]+)\.pdf, ')


class Stamp(Ledger):
    fabrepro: str
    rules: int
    # This digest changes with any edit to fabrepro, also between releases.
    code: str
    # The bytes of a picture depend on these.
    libraries: dict[str, str]
    extent: Extent
    # For each published data set, this says why it could not be had, or is empty.
    unavailable: list[str]


def new_stamp(files: dict[str, str], extent: Extent, unavailable: list[str]) -> Stamp:
    return Stamp(
        files=files,
        fabrepro=fabrepro.__version__,
        rules=RULES_VERSION,
        code=code_digest(),
        libraries=libraries(),
        extent=extent,
        unavailable=unavailable,
    )


def read_stamp(folder: Path) -> Stamp | None:
    """Return None if the stamp is missing or damaged."""
    try:
        return Stamp.model_validate_json((folder / STAMP).read_bytes())
    except (OSError, ValueError):
        return None


@cache
def code_digest() -> str:
    """Hash the package's code and templates. A checkout and its wheel give the same digest."""
    root, digest = Path(fabrepro.__file__).parent, hashlib.sha256()
    for name in sorted(file.relative_to(root) for file in root.rglob("*")):
        if name.suffix in (".py", ".html", ".css") and name.parts[0] != "bundled":
            digest.update(name.as_posix().encode() + b"\0" + (root / name).read_bytes())
    return digest.hexdigest()


@cache
def libraries() -> dict[str, str]:
    from matplotlib.ft2font import __freetype_version__

    versions = {name: metadata.version(name) for name in _DRAWING_LIBRARIES}
    system = {"freetype": __freetype_version__, "zlib": zlib.ZLIB_RUNTIME_VERSION}
    python = ".".join(platform.python_version_tuple()[:2])
    return versions | system | {"Python": python, "machine": platform.machine()}


def unstamped_files(folder: Path) -> dict[str, str]:
    """Work out which files fabrepro wrote in a record that has no stamp, with checksums where known."""
    if not (folder / "verdicts.json").is_file():
        return {}
    names = ["verdicts.json", "runs.csv", "report.md", "report.html"]
    for name, columns in _OPTIONAL_TABLES.items():
        if (folder / name).is_file():
            with (folder / name).open("rb") as stream:
                if columns in stream.readline():
                    names.append(name)
    pictures = dict(embedded_pictures(_content(folder / "report.html")))
    linked = re.findall(rb"\]\(figures/([^/)]+)\.png\)", _content(folder / "report.md"))
    for name in {*pictures, *(each.decode(errors="replace") for each in linked)}:
        names += [f"figures/{name}.{kind}" for kind in ("png", "pdf", "csv")]
    known = {f"figures/{name}.png": hashlib.sha256(png).hexdigest() for name, png in pictures.items()}
    return dict.fromkeys(names, UNKNOWN_CHECKSUM) | known


def embedded_pictures(page: bytes) -> Iterator[tuple[str, bytes]]:
    """Yield the name and the PNG of each figure in a report.html."""
    for encoded, name in _EMBEDDED.findall(page):
        try:
            png = base64.b64decode(encoded)
        except ValueError:
            png = b""
        yield name.decode(errors="replace"), png


def _content(file: Path) -> bytes:
    return file.read_bytes() if file.is_file() else b""
