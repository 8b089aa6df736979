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
from fabrepro.report.figures import COLOURS, GREY, Drawing, panels, with_unit
from fabrepro.report.plot_claim import shade_expected

# For each state of a stage, these are its box's fill, edge colour and line style.
_STYLES = {
    "done": ("#e9f2f9", COLOURS[0], "solid"),
    "skipped": ("white", GREY, "dashed"),
    "not run": ("white", GREY, "dotted"),
}
_FAILED_STYLE = ("#fdeee3", COLOURS[1], "solid")
_ARROW: dict[str, Any] = {"arrowstyle": "-|>", "mutation_scale": 10, "color": GREY, "zorder": 4}


def draw_stage_graph(cells: Sequence[StageCell], states: Mapping[str, str]) -> Drawing:
    """Draw a box for each stage, with an arrow from each stage that it reads. `states` is by stage name."""
    reads = {}
    for cell in cells:
        # An arrow that other arrows imply would only cross them.
        implied = {stage for earlier in cell.reads for stage in earlier.upstream}
        reads[cell] = [earlier for earlier in cell.reads if earlier not in implied]
    places = _places(reads)
    across = 1 + max(column for column, _ in places.values())
    down = 1 + max(row for _, row in places.values())
    figure, (axes,) = panels(1, 1, min(9.0, max(4.0, 1.5 * across)), 0.62 * down)
    axes.set(xlim=(-0.5, across - 0.5), ylim=(down - 0.5, -0.5))
    axes.set_axis_off()
    boxes: dict[StageCell, Any] = {}
    rows = []
    for cell in cells:
        state = states[cell.name]
        face, edge, line = _STYLES.get(state, _FAILED_STYLE)
        box = {"boxstyle": "round,pad=0.45", "facecolor": face, "edgecolor": edge, "linestyle": line}
        text = axes.text(*places[cell], f"{cell.name}\n{state}", ha="center", va="center", bbox=box)
        boxes[cell] = text.get_bbox_patch()
        rows.append({"stage": cell.name, "state": state, "reads": " ".join(read.name for read in cell.reads)})
    for cell in cells:
        for earlier in reads[cell]:
            start, end = places[earlier], places[cell]
            # A long arrow bends around the stages in between.
            bend = 0.0 if end[0] - start[0] == 1 else 0.14
            ends = {"patchA": boxes[earlier], "patchB": boxes[cell]}
            axes.add_patch(FancyArrowPatch(start, end, connectionstyle=f"arc3,rad={bend}", **ends, **_ARROW))
    caption = (
        "Each arrow points to a stage that reads another's output. Arrows that others imply are left out."
    )
    return Drawing(figure, caption, rows, "As the study declares them.")


def draw_repeats(tests: Sequence[TestResult]) -> Drawing:
    """Draw each test's repeats and interval against its threshold."""
    figure, all_axes = panels(len(tests), 2, 4.2 if len(tests) > 1 else 6.0, 0.85)
    rows = []
    for axes, result in zip(all_axes, tests, strict=True):
        _draw_test(axes, result)
        rows += [
            {"result": result.test.measure.subject, "value": value} for value in result.samples[0].values
        ]
    caption = "Circles are repeats, and the bar is the 95% interval. The claim expects the shaded range."
    return Drawing(figure, caption, rows)


def _places(reads: Mapping[StageCell, Sequence[StageCell]]) -> dict[StageCell, tuple[int, int]]:
    """Place each stage in the column after all that it reads, and in a free row near them."""
    places: dict[StageCell, tuple[int, int]] = {}
    for cell, earlier in reads.items():
        column = max((places[stage][0] + 1 for stage in earlier), default=0)
        new_row = max((row + 1 for _, row in places.values()), default=0)
        # A stage that starts a branch gets a new row, clear of the other branches' arrows.
        near = statistics.fmean(places[stage][1] for stage in earlier) if earlier else new_row
        free = (row for row in range(new_row + 1) if (column, row) not in places.values())
        places[cell] = column, min(free, key=lambda row: (abs(row - near), -row))
    return places


def _draw_test(axes: Axes, result: TestResult) -> None:
    assert result.decision
    sample, interval = result.samples[0], result.decision.interval
    title, size = with_unit(result.test.measure.subject, sample.values, result.kind)
    values = [value / size for value in sample.values]
    ends = [end / size for end in (interval.low, interval.high) if math.isfinite(end)]
    # The axis is logarithmic only for a result that is judged on logarithms.
    shade_expected(axes, result.test, size, [*values, *ends], log_ratio=math.inf if sample.signed else 0)
    axes.set(ylim=(-1, 1), yticks=[])
    axes.set_title(title, loc="left")
    axes.spines["left"].set_visible(False)
    axes.plot(values, [0.35] * len(values), "o", color=COLOURS[0], markerfacecolor="none")
    if len(ends) == 2:
        axes.plot(ends, [-0.35] * 2, "|-", color=COLOURS[0])
