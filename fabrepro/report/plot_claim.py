"""The figure of a claim's test: what was measured, beside what was published."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator

from fabrepro.claims.intervals import Interval, sample_interval
from fabrepro.claims.measures import Measurer
from fabrepro.claims.reasons import distinguishing
from fabrepro.claims.verdicts import TestResult
from fabrepro.plan.cell import label
from fabrepro.plan.plan import Plan
from fabrepro.plan.scope import Group, groups
from fabrepro.report import figures
from fabrepro.report.datafiles import group_columns
from fabrepro.report.figures import (
    COLOURS,
    GREY,
    MARKERS,
    Drawing,
    levels,
    panels,
    plain_numbers,
    telling,
    with_unit,
    wrapped,
)
from fabrepro.study.claim import Test, describe_measure, words
from fabrepro.study.units import SUFFIX

_MARKS = {"open": " ?", "contradicts": " ✗"}
_OUTSIDE = "outside the claim"
_MIN_TILES = 6
_MAX_LABELLED = 50


@dataclass(frozen=True)
class Side:
    origin: str
    label: str
    result: TestResult
    measurer: Measurer
    credit: str = ""

    @property
    def title(self) -> str:
        return f"{self.origin.capitalize()}: {self.label}"


@dataclass(frozen=True)
class _Point:
    group: Group
    interval: Interval
    finding: str


_Points = Mapping[str, Sequence[_Point]]  # by a side's title


def draw(sides: Sequence[Side], plan: Plan) -> Drawing:
    """The first side's cells are drawn, and each side has data."""
    first = sides[0].result
    test, scope = first.test, {group.identity for group in first.groups}
    points = {side.title: [p for p in _points(side.result) if p.group.identity in scope] for side in sides}
    estimates = [point.interval.estimate for each in points.values() for point in each]
    title, size = with_unit(describe_measure(test.measure).replace("_", " "), estimates, first.kind)

    names = telling([group.values for group in first.groups])
    is_grid = len(names) == 2 and all(name in group.values for group in first.groups for name in names)
    if is_grid and len(scope) >= _MIN_TILES:
        for side in sides:
            points[side.title] += _context(side, plan, first.groups, names)
        figure, caption = _heatmaps(points, test, names, title, size)
    else:
        figure, caption = _forest(points, test, first.groups, title, size)

    suffix = SUFFIX[first.kind]
    rows = [
        {
            **group_columns(point.group),
            **{name + suffix: value for name, value in vars(point.interval).items()},
            "finding": point.finding,
            "origin": side.origin,
        }
        for side in sides
        for point in points[side.title]
    ]
    origin = " ".join(side.title + f", by {side.credit}" * bool(side.credit) + "." for side in sides)
    return Drawing(figure, caption, rows, origin)


def _points(result: TestResult) -> list[_Point]:
    cells = result.decision.cells if result.decision else ()
    return [_Point(g, cell.interval, cell.finding) for g, cell in zip(result.groups, cells, strict=True)]


def _context(side: Side, plan: Plan, scope: Sequence[Group], names: Sequence[str]) -> list[_Point]:
    """The rest of the grid, so that a reader sees where the claim's cells lie."""
    test = side.result.test
    found = []
    fixed = {name: value for name, value in scope[0].values.items() if name not in names}
    taken = {group.identity for group in (*scope, *side.result.groups)}
    # A study's function is called on no cell but those that it was written for.
    with suppress(ValueError):
        for group in (
            () if test.measure.function else groups(test.model_copy(update={"where": None}), plan.cells, ())
        ):
            is_beside = (
                group.values.keys() == scope[0].values.keys() and fixed.items() <= group.values.items()
            )
            if is_beside and group.identity not in taken and side.measurer.was_tried(group):
                sample = side.measurer.sample(test.measure, group)
                found.append(_Point(group, sample_interval(sample, test.expect[0].threshold.value), _OUTSIDE))
    return found


def _heatmaps(
    points: _Points, test: Test, names: Sequence[str], title: str, size: float
) -> tuple[Figure, str]:
    y, x = names
    everything = [point for each in points.values() for point in each]
    xs, ys = (levels(point.group.values[name] for point in everything) for name in (x, y))
    inside = [point.interval.estimate / size for point in everything if point.finding != _OUTSIDE]
    colours = ScalarMappable(_around_threshold(test, inside, size), "PuOr")
    figure, all_axes = panels(len(points), 2, 5.4 if len(points) > 1 else 6.0, min(1.2 + 0.27 * len(ys), 5))
    for axes, (side, own) in zip(all_axes, points.items(), strict=True):
        tiles = [
            figures.Tile(
                point.group.values[x],
                point.group.values[y],
                point.interval.estimate / size,
                _MARKS.get(point.finding, ""),
                point.finding == _OUTSIDE,
            )
            for point in own
        ]
        figures.draw(axes, figures.Grid(x, xs, y, ys), tiles, colours)
        axes.set_title(wrapped(side, 60))
    bar = figure.colorbar(
        colours, ax=all_axes, label=wrapped(title, min(40, 6 + 5 * len(ys))), aspect=25, pad=0.015
    ).ax
    if isinstance(colours.norm, LogNorm):
        log_ticks(bar, "y")
    plain_numbers(bar.yaxis)
    for bound in test.expect:
        bar.axhline(bound.threshold.value / size, color="black", linewidth=1.2)
    caption = (
        f"The {title} in each cell; expected {words(test.expect)}, which the colour bar marks."
        " ✗: the interval contradicts that. ?: it leaves it open."
    )
    return figure, caption + " Numbers in grey are outside the claim." * (len(inside) < len(everything))


def _around_threshold(test: Test, values: Sequence[float], size: float) -> Normalize:
    thresholds = [bound.threshold.value / size for bound in test.expect]
    finite = [value for value in (*values, *thresholds) if math.isfinite(value)]
    if test.measure.ratio and min(thresholds) > 0:
        middle = math.sqrt(thresholds[0] * thresholds[-1])
        reach = max(1.1, *(max(value / middle, middle / value) for value in finite if value > 0))
        return LogNorm(middle / reach, middle * reach)
    middle = (thresholds[0] + thresholds[-1]) / 2
    reach = max(abs(value - middle) for value in finite) or 1
    return Normalize(middle - reach, middle + reach)


def _forest(
    points: _Points, test: Test, scope: Sequence[Group], title: str, size: float
) -> tuple[Figure, str]:
    figure, (axes,) = panels(1, 1, 8.0, 1.1 + 0.26 * min(len(scope), _MAX_LABELLED))
    thresholds = [bound.threshold.value / size for bound in test.expect]
    ends = [end / size for each in points.values() for point in each for end in vars(point.interval).values()]
    seen = [value for value in (*ends, *thresholds) if math.isfinite(value)]
    least, most = min(seen), max(seen)
    if least > 0 and most > 8 * least:
        axes.set_xscale("log")
        left, right, title = least / 1.3, most * 1.3, title + ", log scale"
    else:
        margin = 0.1 * (most - least) or 1
        left, right = least - margin, most + margin
    axes.set(xlim=(left, right), ylim=(len(scope) - 0.4, -0.6), xlabel=title)
    if axes.get_xscale() == "log":
        log_ticks(axes, "x")
    plain_numbers(axes.xaxis)

    lower = next((t for t, bound in zip(thresholds, test.expect, strict=True) if bound.is_lower), left)
    upper = next((t for t, bound in zip(thresholds, test.expect, strict=True) if not bound.is_lower), right)
    axes.axvspan(lower, upper, color="#e9f2f9", label=f"expected: {words(test.expect)}", linewidth=0)
    axes.vlines(thresholds, -1, len(scope), GREY, "dashed", linewidth=1)
    rows = {group.identity: row for row, group in enumerate(scope)}
    for number, (side, own) in enumerate(points.items()):
        heights = [rows[point.group.identity] + 0.3 * (number - (len(points) - 1) / 2) for point in own]
        estimates, lows, highs = (
            [min(max(getattr(point.interval, end) / size, left), right) for point in own]
            for end in ("estimate", "low", "high")
        )
        widths = [1.3 * (point.interval.low > -math.inf or point.interval.high < math.inf) for point in own]
        axes.hlines(heights, lows, highs, COLOURS[number], linewidth=widths)
        axes.plot(estimates, heights, MARKERS[number], color=COLOURS[number], ms=4.5, label=wrapped(side, 50))
    named = scope if len(scope) <= _MAX_LABELLED else ()
    axes.set_yticks(range(len(named)), [wrapped(label(distinguishing(group, scope)), 44) for group in named])
    figure.legend(loc="outside upper center", ncols=3)
    return (
        figure,
        "Each cell's typical run, and any 95% interval. A bar that reaches the edge has no end there.",
    )


def log_ticks(axes: Axes, which: str) -> None:
    axis = axes.xaxis if which == "x" else axes.yaxis
    least, most = axis.get_view_interval()
    subs = (1, 2, 5) if most < 2000 * least else (1,)
    axis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5]) if most < 8 * least else LogLocator(subs=subs))
