"""Draw a pipeline's stage graph, and the repeats that a claim tests."""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.patches import FancyArrowPatch

from fabrepro.claims.verdicts import TestResult
from fabrepro.pipelines.stages import StageCell
from fabrepro.report.figures import COLOURS, GREY, Drawing, panels, plain_numbers, with_unit
from fabrepro.report.plot_claim import log_ticks

# MERGED: A pipeline's stage graph.
_STYLES = {
    "done": ("#e9f2f9", COLOURS[0], "solid"),
    "skipped": ("white", GREY, "dashed"),
    "not run": ("white", GREY, "dotted"),
}
_TROUBLE = ("#fdeee3", COLOURS[1], "solid")


def draw_stage_graph(cells: Sequence[StageCell], states: Mapping[str, str]) -> Drawing:
    # An arrow that others imply would only cross them.
    reads = {c: [r for r in c.reads if not any(r in other.upstream for other in c.reads)] for c in cells}
    places = _places(reads)
    across, down = (1 + max(place[axis] for place in places.values()) for axis in (0, 1))
    figure, (axes,) = panels(1, 1, min(9.0, max(4.0, 1.5 * across)), 0.62 * down)
    axes.set(xlim=(-0.5, across - 0.5), ylim=(down - 0.5, -0.5))
    axes.set_axis_off()
    boxes = {}
    for cell in cells:
        face, edge, line = _STYLES.get(states[cell.name], _TROUBLE)
        box = {"boxstyle": "round,pad=0.45", "facecolor": face, "edgecolor": edge, "linestyle": line}
        text = axes.text(
            *places[cell], f"{cell.name}\n{states[cell.name]}", ha="center", va="center", bbox=box
        )
        boxes[cell] = text.get_bbox_patch()
    for cell, earlier in [(each, other) for each in cells for other in reads[each]]:
        start, end = places[earlier], places[cell]
        # Around the stages in between.
        bend = 0.0 if end[0] - start[0] == 1 else 0.14
        ends: dict[str, Any] = {
            "patchA": boxes[earlier],
            "patchB": boxes[cell],
            "connectionstyle": f"arc3,rad={bend}",
        }
        axes.add_patch(
            FancyArrowPatch(start, end, arrowstyle="-|>", mutation_scale=10, color=GREY, zorder=4, **ends)
        )
    rows = [
        {"stage": c.name, "state": states[c.name], "reads": " ".join(r.name for r in c.reads)} for c in cells
    ]
    return Drawing(
        figure,
        "The stages, and which reads which. Arrows that others imply are left out.",
        rows,
        "As the study declares them.",
    )


def _places(reads: Mapping[StageCell, Sequence[StageCell]]) -> dict[StageCell, tuple[int, int]]:
    """A column after all that it reads, and a free row near them."""
    places: dict[StageCell, tuple[int, int]] = {}
    for cell, earlier in reads.items():
        column = max((places[each][0] + 1 for each in earlier), default=0)
        lowest = max((row + 1 for _, row in places.values()), default=0)
        near = statistics.fmean(places[each][1] for each in earlier) if earlier else lowest
        # A stage that starts a branch of its own keeps clear of the other branches' arrows.
        free = (row for row in range(lowest + 1) if (column, row) not in places.values())
        places[cell] = column, min(free, key=lambda row: (abs(row - near), -row))
    return places


# MERGED: The figure of a claim on a pipeline: each test's repeats and interval, against its line.
def draw_repeats(tests: Sequence[TestResult]) -> Drawing:
    figure, all_axes = panels(len(tests), 2, 4.2 if len(tests) > 1 else 6.0, 0.85)
    for axes, test in zip(all_axes, tests, strict=True):
        _draw(axes, test)
    rows = [
        {"result": t.test.measure.subject, "value": value} for t in tests for value in t.samples[0].values
    ]
    return Drawing(
        figure, "Each repeat (circles), and the 95% interval (bar). The shaded side is expected.", rows
    )


def _draw(axes: Axes, test: TestResult) -> None:
    assert test.decision
    sample, found, bounds = test.samples[0], test.decision.interval, test.test.expect
    title, size = with_unit(test.test.measure.subject, sample.values, test.kind)
    values, lines = (
        [value / size for value in sample.values],
        [bound.threshold.value / size for bound in bounds],
    )
    ends = [end / size for end in (found.low, found.high) if math.isfinite(end)]
    least, most = min(*values, *lines, *ends), max(*values, *lines, *ends)
    if not sample.signed and least > 0:
        axes.set_xscale("log")
        left, right = least / 1.3, most * 1.3
    else:
        margin = 0.1 * (most - least) or 1
        left, right = least - margin, most + margin
    axes.set(xlim=(left, right), ylim=(-1, 1), yticks=[])
    axes.set_title(title, loc="left")
    axes.spines["left"].set_visible(False)
    if axes.get_xscale() == "log":
        log_ticks(axes, "x")
    plain_numbers(axes.xaxis)
    lower = next((line for line, bound in zip(lines, bounds, strict=True) if bound.is_lower), left)
    upper = next((line for line, bound in zip(lines, bounds, strict=True) if not bound.is_lower), right)
    axes.axvspan(lower, upper, color="#e9f2f9", linewidth=0)
    axes.vlines(lines, -1, 1, GREY, "dashed", linewidth=1)
    axes.plot(values, [0.35] * len(values), "o", color=COLOURS[0], markerfacecolor="none")
    if len(ends) == 2:
        axes.plot(ends, [-0.35] * 2, "|-", color=COLOURS[0])
