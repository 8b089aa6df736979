"""Whole runs over time: a column for each, with a row for each series."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from fabrepro.record.evidence import Run
from fabrepro.report.plots.gallery import COLOURS, Drawing, panels, wrapped
from fabrepro.report.plots.scales import plain_numbers, with_unit
from fabrepro.study.units import SUFFIX
from fabrepro.workloads.seam import Series

_WARM_UP = "#eceef1"


@dataclass(frozen=True)
class Shown:
    title: str
    run: Run
    series: Sequence[Series]


def draw(shown: Sequence[Shown]) -> Drawing:
    kinds = {each.name: each.kind for column in shown for each in column.series}
    groups = list(dict.fromkeys(each.group for column in shown for each in column.series if each.group))
    width = {1: 8.0, 2: 5.0}.get(len(shown), 11 / len(shown))
    figure, all_axes = panels(len(kinds) * len(shown), len(shown), width, 1.75)
    places = iter(all_axes)
    for row, (name, kind) in enumerate(kinds.items()):
        for column, axes in zip(shown, places, strict=False):
            own = [each for each in column.series if each.name == name]
            label = name.upper() if name == "rtt" else name
            title, size = with_unit(
                label, [max((v for each in own for _, v in each.points), default=0)], kind
            )
            _panel(axes, own, size, groups)
            axes.set_xlim(0, max(each.points[-1][0] for each in column.series))
            axes.set(ylabel=title, xlabel="time (s)" * (row == len(kinds) - 1))
            axes.set_title(wrapped(column.title, int(13 * width)) * (row == 0))
    handles = [Line2D([], [], color=_colour(group, groups), label=group) for group in groups]
    warm_up = [Patch(color=_WARM_UP, label="not measured")] * any(c.series[0].counts_from_s for c in shown)
    figure.legend(handles=[*handles, *warm_up], loc="outside upper center", ncols=6)
    rows = [
        {
            "key": column.run.stored.job.key,
            "flow": each.flow,
            "group": each.group,
            "time_s": time_s,
            each.name + SUFFIX[each.kind]: value,
            "origin": column.run.origin,
        }
        for column in shown
        for each in column.series
        for time_s, value in each.points
    ]
    return Drawing(figure, "The first valid run of each cell, with a line for each flow.", rows)


def _panel(axes: Axes, series: Sequence[Series], size: float, groups: Sequence[str]) -> None:
    for each in series:
        times, values = zip(*each.points, strict=True)
        thin = len(series) > 4 or len(times) > 500
        axes.plot(
            times,
            [value / size for value in values],
            color=_colour(each.group, groups),
            lw=0.6 if thin else 1.1,
        )
    if series and series[0].counts_from_s:
        axes.axvspan(0, series[0].counts_from_s, color=_WARM_UP, linewidth=0, zorder=0)
    axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
    plain_numbers(axes.yaxis)
    axes.grid(axis="y")


def _colour(group: str, groups: Sequence[str]) -> str:
    return COLOURS[groups.index(group) % len(COLOURS)] if group else "#444a52"
