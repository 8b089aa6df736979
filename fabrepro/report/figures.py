"""What all figures share: their style, axes, heat maps and files."""

from __future__ import annotations

import math
import shutil
import textwrap
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import matplotlib.style
import numpy as np
from fontTools import subset  # type: ignore[import-untyped]
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.cm import ScalarMappable
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from fabrepro.core.table import as_csv
from fabrepro.report.blocks import Picture
from fabrepro.study.units import Kind, Quantity, Value, display_unit

# MERGED: The figures' style, and their files.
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


# MERGED: Swept values and measurements as positions and labels on an axis.
_DIGIT_INCHES = 0.075


def levels(values: Iterable[Value]) -> list[Value]:
    """Quantities of one kind in order, and anything else as the study lists it."""
    found = list(dict.fromkeys(values))
    return [*sorted(_of_one_kind(found))] or found


def telling(points: Sequence[Mapping[str, Value]], given: Sequence[str] = ()) -> list[str]:
    """The further names that it takes to tell the points apart. Of a bundle's names, one may do."""
    names = list(given)

    def distinct(names: Sequence[str]) -> int:
        return len({tuple(point.get(name) for name in names) for point in points})

    for name in dict.fromkeys(name for point in points for name in point):
        if distinct([*names, name]) > distinct(names):
            names.append(name)
    return names[len(given) :]


def with_unit(label: str, values: Iterable[float], kind: Kind) -> tuple[str, float]:
    """The label with a unit that suits all the values, and that unit's size."""
    sizes = sorted(abs(value) for value in values if value and math.isfinite(value)) or [1.0]
    unit, size = display_unit(sizes[(len(sizes) - 1) // 2], kind)
    return f"{label} ({unit})" if unit else label, size


def ticks(name: str, values: Sequence[Value]) -> tuple[str, list[str]]:
    """An axis's label, and a short text for each swept value."""
    name = name.upper() if name == "rtt" else name
    if quantities := _of_one_kind(values):
        label, size = with_unit(name, (each.value for each in quantities), quantities[0].kind)
        return label, [f"{each.value / size:.6g}" for each in quantities]
    return name, [str(value) for value in values]


def lay_out_x(axes: Axes, name: str, values: Sequence[Value]) -> dict[Value, float]:
    """Set the x axis up for these swept values, and return their positions."""
    label, texts = ticks(name, values)
    places = [float(place) for place in range(len(values))]
    if (quantities := _of_one_kind(values)) and len(values) > 1:
        size = with_unit(name, (each.value for each in quantities), quantities[0].kind)[1]
        places = [each.value / size for each in quantities]
        least = min(place for place in places if place > 0)
        if places[-1] >= 20 * least:
            if places[0]:
                axes.set_xscale("log")
            else:
                axes.set_xscale("symlog", linthresh=least, linscale=0.6)
            label += ", log scale"
    else:
        axes.set_xlim(-0.5, len(values) - 0.5)
    if quantities:
        axes.set_xticks(places, list(_spaced(axes, places, texts)))
    else:
        crowded = sum(map(len, texts)) > 30
        axes.set_xticks(places, texts, rotation=45 * crowded, ha="right" if crowded else "center")
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_xlabel(label)
    return dict(zip(values, places, strict=True))


def _spaced(axes: Axes, places: Sequence[float], texts: Sequence[str]) -> Iterator[str]:
    """Leave out the texts that would run into the one before."""
    along = axes.xaxis.get_transform().transform(places).ravel()
    inches = 0.9 * axes.get_window_extent().width / axes.figure.dpi
    free_from = -math.inf
    for place, text in zip(along, texts, strict=True):
        middle, half = inches * place / (along[-1] - along[0] or 1), _DIGIT_INCHES * (len(text) + 0.5) / 2
        if fits := middle - half >= free_from:
            free_from = middle + half
        yield text if fits else ""


def log_scale(axes: Axes, name: Literal["x", "y"], values: Sequence[float]) -> None:
    (axes.set_xscale if name == "x" else axes.set_yscale)("log")
    steps = (1, 2, 5) if max(values) < 500 * min(values) else (1,)
    (axes.xaxis if name == "x" else axes.yaxis).set_major_locator(LogLocator(subs=steps))


def plain_numbers(axis: Axis) -> None:
    axis.set_major_formatter(FuncFormatter(lambda value, _: short(value, 6)))
    axis.set_minor_locator(NullLocator())


def short(value: float, digits: int = 3) -> str:
    if not math.isfinite(value):
        return "–" if math.isnan(value) else "∞"
    for size, prefix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if abs(value) >= max(size, 1e4):
            return f"{value / size:.{max(digits, 3)}g}{prefix}".replace("1e+03", "1000")
    return f"{value:.0f}" if abs(value) >= 10**digits - 0.5 else f"{value:.{digits}g}"


def _of_one_kind(values: Sequence[Value]) -> list[Quantity]:
    quantities = [value for value in values if isinstance(value, Quantity)]
    return quantities if len(quantities) == len(values) and len({q.kind for q in quantities}) == 1 else []


# MERGED: One panel of a heat map.
# Past this many tiles a side, numbers no longer fit into them.
_MAX_NUMBERED = 12


@dataclass(frozen=True)
class Tile:
    x: Value
    y: Value
    value: float
    mark: str = ""
    # Shown for context only, without colour.
    faded: bool = False


@dataclass(frozen=True)
class Grid:
    x: str
    xs: Sequence[Value]
    y: str
    ys: Sequence[Value]


def draw(axes: Axes, grid: Grid, tiles: Sequence[Tile], colours: ScalarMappable) -> None:
    pixels = np.ones((len(grid.ys), len(grid.xs), 4))
    numbered = max(len(grid.xs), len(grid.ys)) <= _MAX_NUMBERED
    least, most = colours.get_clim()
    for tile in tiles:
        column, row = grid.xs.index(tile.x), grid.ys.index(tile.y)
        coloured = not tile.faded and not math.isnan(tile.value)
        pixels[row, column] = colours.to_rgba(np.clip(tile.value, least, most)) if coloured else 1.0
        ink = "#858c94" if tile.faded else "black" if _luminance(*pixels[row, column, :3]) > 0.25 else "white"
        if text := short(tile.value) * numbered + tile.mark:
            axes.text(column, row, text, ha="center", va="center", fontsize=7.5, color=ink, in_layout=False)
    edges = [np.arange(len(values) + 1) - 0.5 for values in (grid.xs, grid.ys)]
    axes.pcolormesh(edges[0], edges[1], pixels, edgecolors="#e6e8eb", linewidth=0.4 * numbered)
    for axis, name, values in ((axes.xaxis, grid.x, grid.xs), (axes.yaxis, grid.y, grid.ys)):
        label, texts = ticks(name, values)
        step = -(-len(values) // _MAX_NUMBERED)
        axis.set_ticks(range(0, len(values), step), texts[::step])
        axis.set_label_text(label)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)


def _luminance(*rgb: float) -> float:
    """WCAG's relative luminance."""
    red, green, blue = (c / 12.92 if c <= 0.03928 else math.pow((c + 0.055) / 1.055, 2.4) for c in rgb)
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue
