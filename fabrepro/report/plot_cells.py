"""A metric over the cells of a sweep: line plots, heat maps and CDFs."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure as Canvas
from matplotlib.lines import Line2D

from fabrepro.claims.intervals import metric_interval
from fabrepro.plan.cell import Cell, label
from fabrepro.report import figures
from fabrepro.report.figures import (
    COLOURS,
    DASHES,
    MARKERS,
    Drawing,
    lay_out_x,
    levels,
    log_scale,
    panels,
    plain_numbers,
    telling,
    with_unit,
    wrapped,
)
from fabrepro.study.model import Figure
from fabrepro.study.units import Quantity, Value
from fabrepro.workloads.base import Metric

_MAX_PANELS = 24


# The hue of a figure with a line for each metric. No swept name is like it.
LINE = "_line"


@dataclass(frozen=True)
class Point:
    values: Mapping[str, Value]
    # As its figure's CSV has them.
    columns: Mapping[str, object]
    repeats: Sequence[float]
    modelled: float = math.nan
    # `repeats` then has every ping or flow of its runs.
    are_samples: bool = False

    @classmethod
    def of(cls, cell: Cell, repeats: Sequence[float]) -> Point:
        experiment = {"experiment": cell.experiment}
        return cls({**cell.values, **experiment}, {**cell.columns, **experiment}, repeats)


def metrics_in(figure: Figure) -> Sequence[str]:
    return {"line": figure.y, "heatmap": [str(figure.hue)], "cdf": [figure.x]}[figure.kind]


def swept_in(figure: Figure) -> list[str]:
    names = (figure.x, *figure.y, figure.hue, figure.facet)
    return [name for name in names if name and name not in metrics_in(figure)]


def default_figure(points: Sequence[Point], metrics: Sequence[Metric]) -> Figure:
    """Along the quantity with the most values, with a line for each metric or else each word."""
    values, y = [point.values for point in points], tuple(metric.name for metric in metrics)
    found = {name: levels(each[name] for each in values) for name in telling(values)}
    if not found:
        return Figure(x=next(iter(values[0])), y=y)
    x = max(reversed(found), key=lambda name: (isinstance(found[name][0], Quantity), len(found[name])))
    few = [name for name in telling(values, [x]) if len({each[name] for each in values}) <= len(COLOURS)]
    hue = min(few, key=lambda name: isinstance(values[0][name], Quantity), default=None)
    return Figure(x=x, y=y, hue=hue if len(y) == 1 else None)


def draw(figure: Figure, points: Sequence[Point], metric: Metric, origin: str) -> Drawing:
    facets = [figure.facet] if figure.facet else []
    # Only a CDF pools cells. Elsewhere, whatever else varies gets panels of its own.
    if figure.kind != "cdf":
        facets += reversed(telling([point.values for point in points], swept_in(figure)))
    order = {name: levels(point.values.get(name, "") for point in points) for name in facets}
    by_panel: dict[str, list[Point]] = {}
    for point in sorted(points, key=lambda p: [order[name].index(p.values.get(name, "")) for name in facets]):
        title = label({name: point.values[name] for name in facets if name in point.values}) if facets else ""
        by_panel.setdefault(title, []).append(point)
    shown = dict(list(by_panel.items())[:_MAX_PANELS])

    canvas, caption = {"line": _lines, "heatmap": _heatmaps, "cdf": _cdfs}[figure.kind](figure, shown, metric)
    for axes, title in zip(canvas.axes, shown, strict=False):
        axes.set_title(wrapped(title, 38))
    if len(shown) < len(by_panel):
        caption += f" These are {len(shown)} of {len(by_panel)} panels; a figure with 'where' shows others."
    rows = [{**p.columns, metric.column: value, "origin": origin} for p in points for value in p.repeats]
    rows += [
        {**p.columns, metric.column: p.modelled, "origin": "modelled"}
        for p in points
        if not math.isnan(p.modelled)
    ]
    return Drawing(canvas, caption, rows)


def _lines(figure: Figure, shown: Mapping[str, list[Point]], metric: Metric) -> tuple[Canvas, str]:
    canvas, all_axes = _panels(len(shown))
    points = [point for panel in shown.values() for point in panel]
    xs, hues = levels(point.values[figure.x] for point in points), _hues(figure, points)
    tops = [
        max(v for p in panel for v in (*p.repeats, p.modelled) if not math.isnan(v))
        for panel in shown.values()
    ]
    has_model = any(not math.isnan(point.modelled) for point in points)
    shared = max(tops) <= 3 * min(tops)
    for axes, panel, top in zip(all_axes, shown.values(), tops, strict=True):
        top = max(tops) if shared else top
        title, size = with_unit(metric.title, [top], metric.kind)
        places = lay_out_x(axes, figure.x, xs)
        for number, hue in enumerate(hues):
            series = [point for point in panel if point.values.get(figure.hue or "", "") == hue]
            # Words have no order for a line to follow, so their series stand side by side.
            aside = 0.5 * (number - (len(hues) - 1) / 2) / len(hues) if isinstance(xs[0], str) else None
            placed = {places[point.values[figure.x]] + (aside or 0): point for point in series}
            repeats = {x: [value / size for value in placed[x].repeats] for x in sorted(placed)}
            _series(axes, repeats, number, aside is None and not has_model)
            if has_model:
                style: dict[str, Any] = _line(number, False) | {
                    "marker": "x",
                    "markersize": 3,
                    "linewidth": 0.9 * (aside is None),
                }
                axes.plot(list(repeats), [placed[x].modelled / size for x in repeats], **style)
        least = min(0, *(value / size for point in panel for value in point.repeats))
        axes.set(
            ylabel=wrapped(title, 32), ylim=(1.1 * least - 0.02 * (top / size or 1), 1.1 * top / size or 1)
        )
        plain_numbers(axes.yaxis)
        axes.grid(axis="y")
    _legend(canvas, figure, hues, True)
    caption = "Markers are medians, small dots the repeats, and bars the 95% interval of the repeats alone."
    return canvas, caption + (" Each panel has its own scale." * (not shared))


def _series(axes: Axes, repeats: Mapping[float, Sequence[float]], number: int, joined: bool) -> None:
    colour, found = (
        COLOURS[number % len(COLOURS)],
        {x: metric_interval(values) for x, values in repeats.items()},
    )
    dots = [(x, value) for x, values in repeats.items() for value in values]
    axes.plot([x for x, _ in dots], [value for _, value in dots], ".", color=colour, alpha=0.35, markersize=3)
    bars = {x: each for x, each in found.items() if len(repeats[x]) > 1}
    axes.vlines(list(bars), [b.low for b in bars.values()], [b.high for b in bars.values()], colour, lw=1)
    style = _line(number, True)
    style["linewidth"] = 1.2 * joined
    axes.plot(list(found), [each.estimate for each in found.values()], **style)


def _heatmaps(figure: Figure, shown: Mapping[str, list[Point]], metric: Metric) -> tuple[Canvas, str]:
    canvas, all_axes = panels(len(shown), 2, 5.3, 3.4)
    points = [point for panel in shown.values() for point in panel]
    x, y = figure.x, figure.y[0]
    grid = figures.Grid(x, levels(p.values[x] for p in points), y, levels(p.values[y] for p in points))
    typical = {id(point): metric_interval(point.repeats).estimate for point in points}
    title, size = with_unit(metric.title, typical.values(), metric.kind)
    colours = ScalarMappable(Normalize(0, max(typical.values()) / size or 1), "cividis")
    for axes, panel in zip(all_axes, shown.values(), strict=True):
        tiles = [figures.Tile(p.values[x], p.values[y], typical[id(p)] / size) for p in panel]
        figures.draw(axes, grid, tiles, colours)
    plain_numbers(canvas.colorbar(colours, ax=all_axes, label=title, aspect=30).ax.yaxis)
    return canvas, "Each tile is a cell's typical run."


def _cdfs(figure: Figure, shown: Mapping[str, list[Point]], metric: Metric) -> tuple[Canvas, str]:
    import seaborn

    canvas, all_axes = _panels(len(shown))
    points = [point for panel in shown.values() for point in panel]
    hues, every = _hues(figure, points), [value for point in points for value in point.repeats]
    title, size = with_unit(metric.title, every, metric.kind)
    what, is_wide = "samples" if points[0].are_samples else "runs", max(every) >= 20 * min(every) > 0
    for axes, panel in zip(all_axes, shown.values(), strict=True):
        for number, hue in enumerate(hues):
            series = [point for point in panel if point.values.get(figure.hue or "", "") == hue]
            if values := [value / size for point in series for value in point.repeats]:
                seaborn.ecdfplot(x=values, ax=axes, **_line(number, False))
        axes.set(xlabel=title + ", log scale" * is_wide, ylabel=f"share of {what}", ylim=(0, 1.02))
        if is_wide:
            log_scale(axes, "x", every)
        # The same in each panel, and with room for a curve that rises at the very end.
        low, high = min(every) / size, max(every) / size
        margin = 0.03 * (high - low or abs(high) or 1)
        axes.set_xlim((low / 1.1, high * 1.1) if is_wide else (low - margin, high + margin))
        plain_numbers(axes.xaxis)
        axes.grid()
    _legend(canvas, figure, hues, False)
    after = ", after the warm-up" * points[0].are_samples
    return canvas, f"Each curve pools the valid runs of its cells{after}."


def _panels(count: int) -> tuple[Canvas, list[Axes]]:
    return panels(count, 4, *{1: (6.0, 3.3), 2: (4.8, 3.0), 3: (3.6, 2.7)}.get(count, (2.75, 2.0)))


def _hues(figure: Figure, points: Sequence[Point]) -> list[Value]:
    return levels(point.values.get(figure.hue or "", "") for point in points)


def _line(number: int, marked: bool) -> dict[str, Any]:
    colour = {"color": COLOURS[number % len(COLOURS)], "linestyle": DASHES[number % len(DASHES)]}
    return {**colour, "marker": MARKERS[number % len(MARKERS)] if marked else "", "markersize": 4}


def _legend(canvas: Canvas, figure: Figure, hues: Sequence[Value], marked: bool) -> None:
    if figure.hue:
        handles = [Line2D([], [], **_line(number, marked)) for number in range(len(hues))]
        texts = [str(hue) if figure.hue == LINE else f"{figure.hue} {hue}" for hue in hues]
        canvas.legend(
            handles,
            texts,
            loc="outside upper center",
            ncols=min(len(hues), 4 if sum(map(len, texts)) > 40 else 7),
        )
