"""A comparison's folder."""

from __future__ import annotations

import tempfile
from pathlib import Path

from fabrepro.errors import BadInput
from fabrepro.record.files import SET_ASIDE, UNKNOWN_CHECKSUM, Ledger, checksums_in, install
from fabrepro.report import html, markdown
from fabrepro.report.compare import cells, datafile, environment, plot, summary
from fabrepro.report.compare.comparison import Comparison
from fabrepro.report.compare.records import Entry, letters
from fabrepro.report.plots.gallery import open_gallery
from fabrepro.report.stamp import embedded_pictures

# The data file comes first, because it marks a folder as a comparison's.
_FILES = (datafile.NAME, "report.md", "report.html")
_FIGURES = "figures"
_LEDGER = ".written.json"


def check_out(out: Path) -> None:
    """Refuse a folder in which anything but an earlier comparison would be overwritten."""
    way_out = "Choose a new folder with --out."
    if any((folder / "record.json").is_file() for folder in (out, *out.resolve().parents)):
        raise BadInput("this is a record, or lies in one", way_out, str(out))
    if out.exists() and not (out.is_dir() and _is_free(out)):
        raise BadInput("this is neither an earlier comparison nor an empty folder", way_out, str(out))


def write(comparison: Comparison, out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    # Made aside, so that a failure leaves the earlier comparison as it was.
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=out) as name:
        scratch = Path(name)
        with open_gallery(scratch / _FIGURES, _origin(comparison)) as gallery:
            blocks = [
                *summary.first_screen(comparison),
                *summary.claim_blocks(comparison),
                *cells.blocks(comparison.contrasts, gallery),
                *environment.blocks(comparison.entries),
            ]
        page = html.render(summary.title(comparison), blocks)
        texts = datafile.text(comparison.contrasts), markdown.render(blocks), page
        for file, text in zip(_FILES, texts, strict=True):
            (scratch / file).write_text(text, encoding="utf-8", newline="\n")
        unlisted = None if (out / _LEDGER).exists() else _unlisted_files(out)
        install(scratch, out / _LEDGER, Ledger(files=checksums_in(scratch)), unlisted)
        (out / _FIGURES).mkdir(exist_ok=True)


def _unlisted_files(out: Path) -> dict[str, str]:
    """Work out which files fabrepro wrote in a comparison that has no ledger."""
    page = (out / "report.html").read_bytes() if (out / "report.html").is_file() else b""
    figures = [
        f"{_FIGURES}/{name}.{kind}" for name, _ in embedded_pictures(page) for kind in ("png", "pdf", "csv")
    ]
    return dict.fromkeys([*_FILES, *figures], UNKNOWN_CHECKSUM)


def _origin(comparison: Comparison) -> str:
    # Without the sites, which the panels name: a figure has two lines for this.
    by_origin: dict[str, list[Entry]] = {}
    for entry in (entry for entry in comparison.entries if not entry.manifest.imported):
        by_origin.setdefault(f"{entry.manifest.backend}, Linux {entry.findings.kernel}", []).append(entry)
    parts = {
        "Measured": [f"{where} ({letters(which)})" for where, which in by_origin.items()],
        "Imported": [f"{e.findings.origin} ({e.letter})" for e in comparison.entries if e.manifest.imported],
    }
    return " ".join(f"{how}: {'; '.join(found)}." for how, found in parts.items() if found)


def _is_free(out: Path) -> bool:
    found = [path for path in out.iterdir() if not path.name.startswith(".") and path.name != "lost+found"]
    if not found or (out / _LEDGER).is_file():
        return True
    if not all(map(_is_ours, found)) or out / datafile.NAME not in found:
        return False
    start = ",".join((*datafile.FIRST_COLUMNS, "")).encode()
    with (out / datafile.NAME).open("rb") as stream:
        return stream.read(len(start)) == start


def _is_ours(path: Path) -> bool:
    if path.name == SET_ASIDE:
        return True
    if path.name != _FIGURES:
        return path.name in _FILES and path.is_file()
    return (
        path.is_dir()
        and not path.is_symlink()
        and all(
            file.is_file() and file.name.startswith(plot.PREFIX) and file.suffix in (".png", ".pdf", ".csv")
            for file in path.iterdir()
        )
    )
