"""Check a record's reports and figures by making them again."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path

from matplotlib.image import imread

from fabrepro.report.build import render
from fabrepro.report.findings import Findings
from fabrepro.report.stamp import Extent, embedded_pictures
from fabrepro.sharing.checks import first, in_file
from fabrepro.sharing.differences import DAMAGE, contrast, header_of, is_same_field, rows_of

_PICTURE = re.compile(r"(?<=base64,)[\w+/=]*")
_HEADING = re.compile(r"#+ (.*)|<h\d[^>]*>(.*)</h\d>")


def differences(folder: Path, findings: Findings, extent: Extent, draws: bool) -> tuple[list[str], set[str]]:
    """Return what differs, and the names of all derived files. Pictures are compared only if it `draws`."""
    with tempfile.TemporaryDirectory(prefix="fabrepro-") as name:
        render(findings, fresh := Path(name), extent, draws)
        found = [
            each
            for report in ("report.md", "report.html")
            for each in in_file(report, _in_report(folder / report, fresh / report))
        ]
        figures = sorted(file.relative_to(fresh) for file in fresh.glob("figures/*"))
        wrong = (name for name in figures if not _is_same_figure(folder / name, fresh / name))
        found += first(f"{name}: it is not the figure that the raw files give" for name in wrong)
        names = {file.relative_to(fresh).as_posix() for file in fresh.rglob("*") if file.is_file()}
    names |= {str(name.with_suffix(kind)) for name in figures for kind in (".png", ".pdf") if not draws}
    return found, names


def unlike_pictures(folder: Path) -> Iterator[str]:
    """Name the figures that are not the same in report.html and in figures/."""
    page = folder / "report.html"
    for name, png in embedded_pictures(page.read_bytes() if page.is_file() else b""):
        file = folder / "figures" / f"{Path(name).name}.png"
        if file.is_file() and file.read_bytes() != png:
            yield f"figures/{file.name}: it is not the picture that report.html shows"


def _in_report(stored: Path, fresh: Path) -> Iterator[str]:
    """Name the first line that differs, since all later ones may have moved."""
    if not stored.is_file():
        yield "it is missing"
        return
    texts = (_PICTURE.sub("", file.read_text("utf-8", "replace")) for file in (stored, fresh))
    section = ""
    for line, (then, now) in enumerate(zip_longest(*(text.split("\n") for text in texts)), 1):
        if then != now:
            yield f"line {line}{section} is {contrast(then or '', now or '')}"
            return
        if heading := _HEADING.fullmatch(now):
            section = f", under '{(heading[1] or heading[2] or '')[:60]}',"


def _is_same_figure(stored: Path, fresh: Path) -> bool:
    if not stored.is_file():
        return False
    if stored.read_bytes() == fresh.read_bytes():
        return True
    try:
        if fresh.suffix == ".png":
            # The same pixels may be compressed otherwise on another processor. The header has their number.
            is_same_size = stored.read_bytes()[:26] == fresh.read_bytes()[:26]
            return is_same_size and bool((imread(stored) == imread(fresh)).all())
        if fresh.suffix == ".csv" and header_of(stored) == header_of(fresh):
            rows = zip(rows_of(stored), rows_of(fresh), strict=True)
            return all(is_same_field(old[column], new[column]) for old, new in rows for column in new)
    except (*DAMAGE, OSError, SyntaxError):
        return False
    return False
