"""Runs over time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from fabrepro.claims.findings import Findings
from fabrepro.plan.cell import Cell, label, matching
from fabrepro.record.evidence import Run
from fabrepro.record.tables import series_of_run
from fabrepro.report.blocks import Block, Heading, Paragraph
from fabrepro.report.figures import (
    COLOURS,
    DASHES,
    GREY,
    Drawing,
    Gallery,
    log_scale,
    panels,
    plain_numbers,
    with_unit,
    wrapped,
)
from fabrepro.study.model import Figure
from fabrepro.study.units import SUFFIX
from fabrepro.workloads.base import SERIES, Series

# MERGED: Whole runs over time: a column for each, or for those that are compared, with a row for each series.
_WARM_UP = "#eceef1"
_LABELS = {"rtt": "RTT", "fct": "completion time", "drops": "drops so far", "marks": "marks so far"}
# Drawn in another's row.
_BESIDE = {"ssthresh": "cwnd"}
_EVENT: dict[str, Any] = {"color": GREY, "linestyle": ":", "lw": 1}


@dataclass(frozen=True)
class Shown:
    run: Run
    series: Sequence[Series]
    # What tells it from the other runs in its column.
    hue: str = ""

    def line(self, series: Series) -> str:
        """The name that decides its colour."""
        several = len({each.group for each in self.series if each.name == series.name}) > 1
        return ", ".join(filter(None, (self.hue, series.group * (several or not self.hue))))


def draw(columns: Sequence[tuple[str, Sequence[Shown]]], order: Sequence[str]) -> Drawing:
    """Each column has its title. `order` has the names of the series."""
    every = [(shown, each) for _, column in columns for shown in column for each in shown.series]
    names = [name for name in order if any(each.name == name for _, each in every)]
    row_of = {name: _BESIDE[name] if _BESIDE.get(name) in names else name for name in names}
    rows, lines = (
        list(dict.fromkeys(row_of.values())),
        list(dict.fromkeys(filter(None, (s.line(e) for s, e in every)))),
    )
    has_hue = any(shown.hue for shown, _ in every) and len(rows) == len(names)
    width = {1: 8.0, 2: 5.0}.get(len(columns), 11 / len(columns))
    figure, all_axes = panels(len(rows) * len(columns), len(columns), width, 1.75 if len(rows) > 1 else 2.8)
    for number, row in enumerate(rows):
        in_row = all_axes[number * len(columns) :][: len(columns)]
        tops = []
        for (title, column), axes in zip(columns, in_row, strict=True):
            own = [(shown, each) for shown in column for each in shown.series if row_of[each.name] == row]
            tops.append(max((value for _, each in own for _, value in each.points), default=0))
            label, size = with_unit(_LABELS.get(row, row), tops[-1:], SERIES[row])
            _panel(axes, [(each, _style(shown.line(each), lines, has_hue)) for shown, each in own], row, size)
            axes.set_xlim(0, max(each.points[-1][0] for shown in column for each in shown.series))
            for event in column[0].run.stored.job.topology.events:
                axes.axvline(event.at_s, **_EVENT)
            axes.set(ylabel=label, xlabel="time (s)" * (number == len(rows) - 1))
            axes.set_title(wrapped(title, int(13 * width)) * (number == 0))
        # One scale makes the columns comparable, unless it would flatten one.
        if max(tops) <= 3 * min(tops) and len({(a.get_ylabel(), a.get_yscale()) for a in in_row}) == 1:
            limits = [axes.get_ylim() for axes in in_row]
            for axes in in_row:
                axes.set_ylim(min(low for low, _ in limits), max(high for _, high in limits))
    handles: list[Any] = [Line2D([], [], **_style(line, lines, has_hue), label=line) for line in lines]
    handles += [
        Line2D([], [], color=GREY, linestyle="--", label=name) for name in names if row_of[name] != name
    ]
    handles += [Line2D([], [], **_EVENT, label="event")] * any(
        s.run.stored.job.topology.events for s, _ in every
    )
    handles += [Patch(color=_WARM_UP, label="warm-up")] * any(each.counts_from_s for _, each in every)
    if handles:
        figure.legend(handles=handles, loc="outside upper center", ncols=6)
    data = [
        {
            "key": shown.run.stored.job.key,
            **shown.run.cell.columns,
            "flow": each.flow,
            "group": each.group,
            "time_s": time_s,
            each.name + SUFFIX[each.kind]: value,
            "origin": shown.run.origin,
        }
        for shown, each in every
        for time_s, value in each.points
    ]
    per_flow = ", with a line for each flow" * any(each.flow for _, each in every)
    dots = " A dot is a flow, at its arrival." * ("fct" in names)
    return Drawing(figure, f"The first valid run of each cell{per_flow}.{dots}", data)


def _panel(axes: Axes, series: Sequence[tuple[Series, dict[str, Any]]], row: str, size: float) -> None:
    for each, line in series:
        times, values = zip(*each.points, strict=True)
        style: dict[str, Any] = {"lw": 0.6 if len(series) > 4 or len(times) > 2000 else 1.1}
        if each.name == "fct":
            style = {"linestyle": "", "marker": ".", "markersize": 3, "alpha": 0.7}
        elif each.name != row:
            style |= {"linestyle": "--", "alpha": 0.7}
        axes.plot(times, [value / size for value in values], **(line | style))
    if series and (from_s := series[0][0].counts_from_s):
        axes.axvspan(0, from_s, color=_WARM_UP, linewidth=0, zorder=0)
    values_of_all = [value for each, _ in series for _, value in each.points]
    if row == "fct" and values_of_all and max(values_of_all) > 20 * min(values_of_all) > 0:
        log_scale(axes, "y", values_of_all)
    else:
        axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
    plain_numbers(axes.yaxis)
    axes.grid(axis="y")


def _style(line: str, lines: Sequence[str], has_hue: bool) -> dict[str, Any]:
    """Runs that are compared may coincide, so their dashes differ too."""
    if not line:
        return {"color": "#444a52"}
    number = lines.index(line)
    return {"color": COLOURS[number % len(COLOURS)], "linestyle": DASHES[number * has_hue % len(DASHES)]}


_T = TypeVar("_T")
_MAX_COLUMNS = 3


def blocks(findings: Findings, gallery: Gallery, in_table: int) -> list[Block]:
    """`in_table` is the number of runs that series.csv has."""
    found = [] if findings.manifest.imported else list(_figures(findings, gallery))
    valid = sum(run.is_valid for run in findings.runs)
    some = (
        f"{in_table:,} of the {valid:,} valid runs. The command fabrepro report --all-series writes them all"
    )
    table = Paragraph(
        f"series.csv has the samples of {some if in_table < valid else 'every valid run'}.", tone="aside"
    )
    return [Heading(2, "Over time"), *found, table] if found else []


def _figures(findings: Findings, gallery: Gallery) -> Iterator[Block]:
    plan = findings.plan
    asked = [(n, figure) for n, figure in enumerate(plan.source.study.figures, 1) if figure.kind == "series"]
    for number, figure in asked or [(0, Figure(kind="series", name="series"))]:
        name, title = figure.name or f"figure-{number}", figure.title.rstrip(".")
        alike: dict[tuple[str, str], list[Cell]] = {}
        for cell in matching(figure.where, plan.cells, plan.known_names):
            if cell.id in findings.evidence and findings.evidence[cell.id].by_repeat:
                alike.setdefault(_column(cell, figure.hue), []).append(cell)
        spread = (
            (heading, [_first_run(findings, cell, figure) for cell in cells])
            for (_, heading), cells in _spread(list(alike.items()))
        )
        columns = [
            (heading, with_points)
            for heading, runs in spread
            if (with_points := [r for r in runs if r.series])
        ]
        if columns:
            drawing = draw(columns, figure.y or list(SERIES))
            shown, ran = sum(len(runs) for _, runs in columns), sum(map(len, alike.values()))
            more = f" These are {shown} of {ran:,} cells; a series with 'where' shows others."
            caption = f"{title}. " * bool(title) + drawing.caption + more * (shown < ran)
            yield gallery.add(name, replace(drawing, caption=caption))
        elif asked:
            yield Paragraph(f"The figure '{title or name}' has no valid runs to show.", tone="aside")


def _column(cell: Cell, hue: str | None) -> tuple[str, str]:
    """Its experiment and its heading. The other names of a bundle vary with the hue."""
    others = {
        name: value for name, value in cell.values.items() if cell.axes[name] != cell.axes.get(hue or "")
    }
    return cell.experiment * (hue != "experiment"), label(others) if others or not hue else ""


def _spread(items: Sequence[_T]) -> Sequence[_T]:
    if len(items) <= _MAX_COLUMNS:
        return items
    return [items[place * (len(items) - 1) // (_MAX_COLUMNS - 1)] for place in range(_MAX_COLUMNS)]


def _first_run(findings: Findings, cell: Cell, figure: Figure) -> Shown:
    valid = (run for run in findings.runs if run.cell.id == cell.id and run.is_valid)
    run = min(valid, key=lambda run: run.stored.repeat)
    series = [each for each in series_of_run(run) if each.name in (figure.y or SERIES)]
    value = {"experiment": cell.experiment, **cell.values}.get(figure.hue or "")
    return Shown(run, series, "" if value is None else f"{figure.hue} {value}")
