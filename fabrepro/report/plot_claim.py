"""Draw the figure of a claim's test, with the measured results beside the published ones."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from matplotlib.axes import Axes
from matplotlib.axis import Axis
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
from fabrepro.report.figures import COLOURS, GREY, MARKERS, Drawing, levels, panels, plain_numbers, wrapped
from fabrepro.study.claim import Test, describe_expectation, describe_measure
from fabrepro.study.units import SUFFIX

_MARKS = {"open": " ?", "contradicts": " ✗"}
_OUTSIDE = "outside the claim"
_MIN_TILES = 6
_MAX_LABELLED = 50


@dataclass(frozen=True)
class Side:
    """A side is a test's result on one source of data: the record's runs, or the published ones."""

    origin: str
    label: str
    result: TestResult
    measurer: Measurer
    credit: str = ""

    @property
    def title(self) -> str:
        """Return the side's name in figures and tables, such as "Measured: lab, Linux 6.12"."""
        return f"{self.origin.capitalize()}: {self.label}"


@dataclass(frozen=True)
class _Point:
    group: Group
    interval: Interval
    finding: str


_BySide = Mapping[str, Sequence[_Point]]


def draw(sides: Sequence[Side], plan: Plan) -> Drawing:
    """Draw the first side's cells for every side: as heat maps if they form a grid, or else as intervals."""
    first = sides[0].result
    scope = {group.identity for group in first.groups}
    points = {side.title: [p for p in _points(side.result) if p.group.identity in scope] for side in sides}
    estimates = [point.interval.estimate for of_side in points.values() for point in of_side]
    measure = describe_measure(first.test.measure).replace("_", " ")
    title, size = figures.with_unit(measure, estimates, first.kind)

    names = figures.distinguishing_names([group.values for group in first.groups])
    is_grid = len(names) == 2 and all(name in group.values for group in first.groups for name in names)
    if is_grid and len(scope) >= _MIN_TILES:
        for side in sides:
            points[side.title] += _rest_of_grid(side, plan, first.groups, names)
        figure, caption = _heatmaps(points, first.test, names, title, size)
    else:
        figure, caption = _forest_plot(points, first.test, first.groups, title, size)

    rows = [
        {
            **group_columns(point.group),
            **{name + SUFFIX[first.kind]: value for name, value in vars(point.interval).items()},
            "finding": point.finding,
            "origin": side.origin,
        }
        for side in sides
        for point in points[side.title]
    ]
    origins = (f"{side.title}, by {side.credit}." if side.credit else f"{side.title}." for side in sides)
    return Drawing(figure, caption, rows, " ".join(origins))


def shade_expected(axes: Axes, test: Test, size: float, values: Sequence[float], log_ratio: float) -> None:
    """Fit the x axis to the values and the test's thresholds, and shade the range that the test expects.

    The axis is logarithmic if all are positive, and the largest is over `log_ratio` times the smallest.
    """
    thresholds = [bound.threshold.value / size for bound in test.expect]
    finite = [value for value in (*values, *thresholds) if math.isfinite(value)]
    least, most = min(finite), max(finite)
    if least > 0 and most > log_ratio * least:
        axes.set_xscale("log")
        left, right = axes.set_xlim(least / 1.3, most * 1.3)
        _set_log_ticks(axes.xaxis)
    else:
        margin = 0.1 * (most - least) or 1
        left, right = axes.set_xlim(least - margin, most + margin)
    plain_numbers(axes.xaxis)
    lower = next((bound.threshold.value / size for bound in test.expect if bound.is_lower), left)
    upper = next((bound.threshold.value / size for bound in test.expect if not bound.is_lower), right)
    axes.axvspan(
        lower, upper, color="#e9f2f9", label=f"expected: {describe_expectation(test.expect)}", linewidth=0
    )
    axes.vlines(thresholds, 0, 1, GREY, "dashed", linewidth=1, transform=axes.get_xaxis_transform())


def _points(result: TestResult) -> list[_Point]:
    cells = result.decision.cells if result.decision else ()
    return [_Point(g, cell.interval, cell.finding) for g, cell in zip(result.groups, cells, strict=True)]


def _rest_of_grid(side: Side, plan: Plan, scope: Sequence[Group], names: Sequence[str]) -> list[_Point]:
    """Return the grid's points that are outside the claim, so that a reader sees where its cells lie."""
    test = side.result.test
    # A study's function is called only on the cells that it was written for.
    if test.measure.function:
        return []
    points = []
    fixed = {name: value for name, value in scope[0].values.items() if name not in names}
    taken = {group.identity for group in (*scope, *side.result.groups)}
    with suppress(ValueError):
        for group in groups(test.model_copy(update={"where": None}), plan.cells, ()):
            in_grid = group.values.keys() == scope[0].values.keys() and fixed.items() <= group.values.items()
            if in_grid and group.identity not in taken and side.measurer.was_tried(group):
                sample = side.measurer.sample(test.measure, group)
                points.append(
                    _Point(group, sample_interval(sample, test.expect[0].threshold.value), _OUTSIDE)
                )
    return points


def _heatmaps(points: _BySide, test: Test, names: list[str], title: str, size: float) -> tuple[Figure, str]:
    """Draw a heat map for each side, over the two swept names. Return the figure and its caption."""
    y, x = names
    all_points = [point for of_side in points.values() for point in of_side]
    xs, ys = (levels(point.group.values[name] for point in all_points) for name in (x, y))
    inside = [point.interval.estimate / size for point in all_points if point.finding != _OUTSIDE]
    colours = ScalarMappable(_scale_around_threshold(test, inside, size), "PuOr")
    figure, all_axes = panels(len(points), 2, 5.4 if len(points) > 1 else 6.0, min(1.2 + 0.27 * len(ys), 5))
    for axes, (side, of_side) in zip(all_axes, points.items(), strict=True):
        tiles = []
        for point in of_side:
            values, mark = point.group.values, _MARKS.get(point.finding, "")
            estimate = point.interval.estimate / size
            tiles.append(figures.Tile(values[x], values[y], estimate, mark, faded=point.finding == _OUTSIDE))
        figures.draw_heatmap(axes, figures.Grid(x, xs, y, ys), tiles, colours)
        axes.set_title(wrapped(side, 60))
    bar_label = wrapped(title, min(40, 6 + 5 * len(ys)))
    bar = figure.colorbar(colours, ax=all_axes, label=bar_label, aspect=25, pad=0.015).ax
    if isinstance(colours.norm, LogNorm):
        _set_log_ticks(bar.yaxis)
    plain_numbers(bar.yaxis)
    for bound in test.expect:
        bar.axhline(bound.threshold.value / size, color="black", linewidth=1.2)
    expected = describe_expectation(test.expect)
    caption = f"The {title} in each cell. The claim expects {expected}, as the colour bar marks."
    caption += " A ✗ means that the cell contradicts this, and a ? that the cell is undecided."
    if len(inside) < len(all_points):
        caption += " Cells with grey numbers are outside the claim."
    return figure, caption


def _scale_around_threshold(test: Test, values: Sequence[float], size: float) -> Normalize:
    """Return a colour scale whose middle is the threshold. For a ratio, it is logarithmic."""
    thresholds = [bound.threshold.value / size for bound in test.expect]
    finite = [value for value in (*values, *thresholds) if math.isfinite(value)]
    if test.measure.ratio and min(thresholds) > 0:
        middle = math.sqrt(thresholds[0] * thresholds[-1])
        reach = max(1.1, *(max(value / middle, middle / value) for value in finite if value > 0))
        return LogNorm(middle / reach, middle * reach)
    middle = (thresholds[0] + thresholds[-1]) / 2
    reach = max(abs(value - middle) for value in finite) or 1
    return Normalize(middle - reach, middle + reach)


def _forest_plot(
    points: _BySide, test: Test, scope: Sequence[Group], title: str, size: float
) -> tuple[Figure, str]:
    """Draw a row for each cell, with each side's estimate and interval. Return the figure and its caption."""
    figure, (axes,) = panels(1, 1, 8.0, 1.1 + 0.26 * min(len(scope), _MAX_LABELLED))
    values = [end / size for of_side in points.values() for p in of_side for end in vars(p.interval).values()]
    shade_expected(axes, test, size, values, log_ratio=8)
    axes.set_xlabel(f"{title}, log scale" if axes.get_xscale() == "log" else title)
    axes.set_ylim(len(scope) - 0.4, -0.6)
    left, right = axes.get_xlim()
    rows = {group.identity: row for row, group in enumerate(scope)}
    for number, (side, of_side) in enumerate(points.items()):
        heights = [rows[point.group.identity] + 0.3 * (number - (len(points) - 1) / 2) for point in of_side]
        estimates, lows, highs = (
            [min(max(getattr(point.interval, end) / size, left), right) for point in of_side]
            for end in ("estimate", "low", "high")
        )
        widths = [1.3 if p.interval.low > -math.inf or p.interval.high < math.inf else 0 for p in of_side]
        axes.hlines(heights, lows, highs, COLOURS[number], linewidth=widths)
        axes.plot(estimates, heights, MARKERS[number], color=COLOURS[number], ms=4.5, label=wrapped(side, 50))
    named = scope if len(scope) <= _MAX_LABELLED else ()
    axes.set_yticks(range(len(named)), [wrapped(label(distinguishing(group, scope)), 44) for group in named])
    figure.legend(loc="outside upper center", ncols=3)
    caption = "Each marker is a cell's estimate, and its bar is the 95% interval, if there is one."
    return figure, f"{caption} If a bar reaches the edge, the interval has no limit on that side."


def _set_log_ticks(axis: Axis) -> None:
    """Choose ticks for a logarithmic axis that suit the range that it shows."""
    least, most = axis.get_view_interval()
    steps = (1, 2, 5) if most < 2000 * least else (1,)
    axis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5]) if most < 8 * least else LogLocator(subs=steps))
