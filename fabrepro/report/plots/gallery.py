"""The figures' style, and their files."""

from __future__ import annotations

import shutil
import textwrap
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import matplotlib.style
from fontTools import subset  # type: ignore[import-untyped]
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fabrepro.csvfile import as_csv
from fabrepro.report.blocks import Picture

# Okabe and Ito's colours. Series differ in their markers too.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
DASHES = ("-", "--", "-.", ":")
MARKERS = "os^Dv<>PX*h"
GREY = "#6b727a"

_STYLE = {
    # seaborn's "ticks", written out, since importing seaborn takes as long as drawing a small report.
    **dict.fromkeys(("text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color"), ".15"),
    "axes.axisbelow": True,
    "lines.solid_capstyle": "round",
    "patch.edgecolor": "w",
    "patch.force_edgecolor": True,
    # A study's text is never maths.
    "text.parse_math": False,
    "font.family": "DejaVu Sans",
    "font.size": 8.5,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "legend.frameon": False,
    "grid.color": "#e6e8eb",
    # Publishers refuse Type 3 fonts.
    "pdf.fonttype": 42,
}
# A PDF places each glyph itself, and cutting these tables down for it takes longer than drawing it.
# matplotlib has no setting for that. Should fontTools rename its list, figures are only slower.
getattr(subset.Options, "_drop_tables_default", []).extend(["GDEF", "GPOS", "GSUB", "MATH", "kern"])


@dataclass(frozen=True)
class Drawing:
    figure: Figure
    caption: str
    rows: Sequence[Mapping[str, object]]
    # Where its data came from, if not from the record's runs alone.
    origin: str = ""


@dataclass
class Gallery:
    folder: Path
    measured: str
    # If not, a figure gets only its CSV file, which is much quicker.
    draws: bool = True
    _names: set[str] = field(default_factory=set)

    def add(self, name: str, drawing: Drawing) -> Picture:
        name = self._free(name)
        columns = list(dict.fromkeys(column for row in drawing.rows for column in row))
        (self.folder / f"{name}.csv").write_text(as_csv(columns, drawing.rows), encoding="utf-8")
        png = self._draw(name, drawing) if self.draws else b""
        return Picture(name, drawing.caption, png, round(100 * drawing.figure.get_figwidth()))

    def _draw(self, name: str, drawing: Drawing) -> bytes:
        """Save the figure as PNG and PDF, and return the PNG."""
        figure = drawing.figure
        origin = textwrap.fill(drawing.origin or self.measured, int(19 * figure.get_figwidth()), max_lines=2)
        figure.supxlabel(origin, x=0.005, ha="left", fontsize=7, color=GREY)
        # Left to savefig, the layout would be worked out for each file, and with a rehearsal of the drawing.
        figure.set_dpi(150)
        if layout := figure.get_layout_engine():
            layout.execute(figure)
        figure.set_layout_engine(None)
        figure.savefig(self.folder / f"{name}.png", dpi=150)
        figure.savefig(self.folder / f"{name}.pdf", metadata={"CreationDate": None})
        return (self.folder / f"{name}.png").read_bytes()

    def take(self, name: str, stem: Path, caption: str) -> Picture | None:
        """One that a pipeline's stage drew."""
        files = {kind: file for kind in ("png", "pdf", "csv") if (file := Path(f"{stem}.{kind}")).is_file()}
        if "png" not in files:
            return None
        name, png = self._free(name), files["png"].read_bytes()
        for kind, file in files.items():
            shutil.copyfile(file, self.folder / f"{name}.{kind}")
        # The header has the width. It is shown as if it had this gallery's 150 dots per inch.
        return Picture(name, caption, png, min(900, int.from_bytes(png[16:20], "big") * 2 // 3))

    def _free(self, name: str) -> str:
        while name.lower() in self._names:
            name += "_"
        self._names.add(name.lower())
        return name


@contextmanager
def open_gallery(folder: Path, measured: str, draws: bool = True) -> Iterator[Gallery]:
    folder.mkdir()
    # "default" sets the user's matplotlibrc aside, which could send a study's text to TeX.
    with (
        matplotlib.style.context(["default", _STYLE]),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "Glyph .* missing|constrained_layout not applied")
        yield Gallery(folder, measured, draws)


def panels(count: int, across: int, width: float, height: float) -> tuple[Figure, list[Axes]]:
    """`width` and `height` are one panel's, in inches."""
    across = min(count, across)
    down = -(-count // across)
    figure = Figure(figsize=(across * width, down * height + 0.4), layout="constrained")
    return figure, [figure.add_subplot(down, across, place + 1) for place in range(count)]


def wrapped(text: str, width: int) -> str:
    return textwrap.fill(text, width, max_lines=3, placeholder="…")
