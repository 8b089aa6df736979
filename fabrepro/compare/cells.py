"""Show how the records' cells differ: in comparison.csv, and in the report's tables and figures."""

from __future__ import annotations

import math
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence

from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from fabrepro.claims.findings import CLOSE_SHARE
from fabrepro.compare.differences import Difference, max_false_positives
from fabrepro.compare.matching import Contrast
from fabrepro.core.table import as_csv
from fabrepro.core.text import count
from fabrepro.report.blocks import Block, Folded, Heading, Paragraph, Table, capital, truncated_table
from fabrepro.report.figures import COLOURS, GREY, Drawing, Gallery, panels, plain_numbers, wrapped
from fabrepro.study.units import Kind, show

CSV_FILE = "comparison.csv"
FIGURE_PREFIX = "difference-"
FIRST_COLUMNS = ("record", "reference")
_RESULT_COLUMNS = (
    "metric",
    "finding",
    "repeats",
    "reference_repeats",
    "estimate",
    "reference_estimate",
    "difference",
    "low",
    "high",
    "adjusted_low",
    "adjusted_high",
    "difference_fraction",
    "low_fraction",
    "high_fraction",
    "experiment",
    "origin",
    "reference_origin",
)
_FIXED_COLUMNS = (*FIRST_COLUMNS, *_RESULT_COLUMNS)
_DIFFERING = ("different", "possibly different")
_UNJUDGED = ("same runs", "flagged", "too few repeats")
_METHOD = (
    "A cell is 'possibly different' if its 95% interval excludes 0. It is 'different' if that still holds"
    " after allowing for the number of comparisons, and more cells differ than chance explains. More repeats"
    " can settle a doubtful cell. 'No clear difference' does not mean equal: the interval shows how large the"
    " difference could be. A gap is the size of a difference, as a share of the earlier record's value."
)
_MAX_LABELLED_CELLS = 16
# A figure's axis is linear up to this percentage. If it is much longer, the rest is logarithmic.
_LINEAR_PERCENT = 10
_STYLES = {
    "different": (COLOURS[1], "s"),
    "possibly different": (COLOURS[4], "D"),
    "no clear difference": (COLOURS[0], "o"),
    "identical": (COLOURS[2], "o"),
    "flagged": (GREY, "x"),
    "too few repeats": (GREY, "+"),
}


def csv_text(contrasts: Sequence[Contrast]) -> str:
    """Return comparison.csv, which has a row for each cell, metric and pair of records."""
    rows = [row for contrast in contrasts for row in _csv_rows(contrast)]
    swept = dict.fromkeys(name for row in rows for name in row if name not in _FIXED_COLUMNS)
    return as_csv([*FIRST_COLUMNS, *swept, *_RESULT_COLUMNS], rows)


def summary_table(contrasts: Sequence[Contrast]) -> Table:
    """Count the cells by finding, with a row for each metric and pair of records."""
    header = ["Records", "Metric", "Cells", "Different", "Possibly", "Not judged", "Median gap"]
    return Table([*header, f"Within {CLOSE_SHARE:.0%}"], [_summary_row(contrast) for contrast in contrasts])


def blocks(contrasts: Sequence[Contrast], gallery: Gallery) -> Iterator[Block]:
    """Yield the report's section on cells: a summary, and then a figure and tables for each metric."""
    yield Heading(2, "Cells")
    if not contrasts:
        yield Paragraph("No two records measured the same metric in valid runs of the same set-up.")
        return
    yield summary_table(contrasts)
    yield Paragraph(_METHOD, tone="aside")
    for metric in dict.fromkeys(contrast.metric for contrast in contrasts):
        of_metric = [contrast for contrast in contrasts if contrast.metric == metric]
        yield Heading(3, capital(metric.title))
        if drawing := _draw(of_metric):
            yield gallery.add(f"{FIGURE_PREFIX}{metric.name}", drawing)
        for contrast in of_metric:
            yield from _details(contrast, max_rows=max(3, 20 // len(of_metric)))


def _csv_rows(contrast: Contrast) -> Iterator[dict[str, object]]:
    for cell, difference in contrast.cells:
        samples, interval, fraction = difference.samples, difference.interval, difference.fraction
        numbers = {
            "repeats": len(samples.other),
            "reference_repeats": len(samples.reference),
            "estimate": samples.typical(samples.other),
            "reference_estimate": samples.typical(samples.reference),
            "difference": interval.estimate,
            "low": interval.low,
            "high": interval.high,
            "adjusted_low": difference.adjusted.low,
            "adjusted_high": difference.adjusted.high,
            "difference_fraction": fraction.estimate,
            "low_fraction": fraction.low,
            "high_fraction": fraction.high,
        }
        # A study may sweep a name that is also a fixed column, such as "low".
        swept = {
            f"swept_{name}" if name in _FIXED_COLUMNS else name: value for name, value in cell.columns.items()
        }
        yield {
            "record": contrast.other.label,
            "reference": contrast.reference.label,
            **swept,
            "metric": contrast.metric.column,
            "finding": difference.finding,
            **{name: value if math.isfinite(value) else None for name, value in numbers.items()},
            "experiment": cell.experiment,
            "origin": contrast.other.origin,
            "reference_origin": contrast.reference.origin,
        }


def _summary_row(contrast: Contrast) -> list[str]:
    gaps = [_gap(difference) for _, difference in contrast.cells if difference.finding != "same runs"]
    findings = Counter(difference.finding for _, difference in contrast.cells)
    unjudged = [f"{cells:,} ({finding})" for finding, cells in findings.items() if finding in _UNJUDGED]
    median = statistics.median(gaps) if gaps else math.nan
    return [
        contrast.title,
        contrast.metric.title,
        f"{len(contrast.cells):,}",
        *(f"{contrast.count(finding):,}" for finding in _DIFFERING),
        ", ".join(unjudged) or "0",
        show(median, "fraction", 2) if math.isfinite(median) else "–",
        f"{sum(gap <= CLOSE_SHARE for gap in gaps):,} of {len(gaps):,}" if gaps else "–",
    ]


def _details(contrast: Contrast, max_rows: int) -> Iterator[Block]:
    """Yield a short table of the cells that differ, and a folded table of all cells."""
    entries = contrast.reference, contrast.other
    sides = [f"{entry.findings.provenance.capitalize()} in {entry.label}" for entry in entries]
    header = ["Cell", *sides, "Repeats", "Difference (95% interval)", "Finding"]
    ordered = sorted(contrast.labelled(), key=lambda cell: (_rank(cell[1]), -_gap(cell[1])))
    rows = [_detail_row(label, difference, contrast.metric.kind) for label, difference in ordered]
    cells = count(len(rows), "cell")
    if differing := contrast.count(*_DIFFERING):
        text = f"{differing:,} of {cells} may differ. The clearest and largest differences come first."
        if by_chance := max_false_positives([difference.samples for _, difference in contrast.cells]):
            text += f" With so few repeats, up to {min(differing, by_chance):,} could be false positives."
        yield Paragraph(text, f"{contrast.title}.")
        yield from truncated_table(header, rows[:differing], max_rows, CSV_FILE)
    yield Folded(f"{contrast.title}: the numbers for {cells}", truncated_table(header, rows, 300, CSV_FILE))


def _detail_row(label: str, difference: Difference, kind: Kind) -> list[str]:
    samples, finding = difference.samples, str(difference.finding)
    if finding in _DIFFERING and not samples.varies:
        finding += ", no variation observed"
    values = (show(samples.typical(side), kind, 4) for side in (samples.reference, samples.other))
    repeats = f"{len(samples.reference)} and {len(samples.other)}"
    return [label, *values, repeats, _show_difference(difference, kind), finding]


def _rank(difference: Difference) -> int:
    """Return a sort key that puts different cells first, and possibly different ones next."""
    return _DIFFERING.index(difference.finding) if difference.finding in _DIFFERING else len(_DIFFERING)


def _gap(difference: Difference) -> float:
    """Return the size of a difference as a fraction of the reference. Any change from 0 is infinite."""
    fraction = difference.fraction.estimate
    if math.isnan(fraction):
        return math.inf if difference.interval.estimate else 0.0
    return abs(fraction)


def _show_difference(difference: Difference, kind: Kind) -> str:
    interval = difference.interval
    if difference.samples.on_logs:
        interval, kind = difference.fraction, "fraction"
    values = interval.estimate, interval.low, interval.high
    estimate, low, high = (("+" if value > 0 else "") + show(value, kind, 3) for value in values)
    text = f"{estimate} ({low} to {high})" if -math.inf < interval.low < interval.high else estimate
    # A difference of two percentages is given in points, so that it is not read as a relative change.
    return text if difference.samples.on_logs else text.replace("%", " points")


def _draw(contrasts: Sequence[Contrast]) -> Drawing | None:
    """Draw each cell's difference in one metric, with a panel for each pair of records."""
    shown = [(contrast, cells) for contrast in contrasts if (cells := _drawable(contrast))]
    if not shown:
        return None
    max_cells = max(len(cells) for _, cells in shown)
    has_labels = max_cells <= _MAX_LABELLED_CELLS
    if has_labels:
        figure, all_axes = panels(len(shown), 2, 5.4, 1.2 + 0.28 * max_cells)
    else:
        figure, all_axes = panels(len(shown), 3, 5.4 if len(shown) < 3 else 3.6, 3.2)
    # All panels have one scale. It follows the estimates, since an interval can be infinite.
    estimates = [100 * difference.fraction.estimate for _, cells in shown for _, difference in cells]
    limit = max(1.0, 2 * max(map(abs, estimates)))
    is_logarithmic = limit > 5 * _LINEAR_PERCENT
    for axes, (contrast, cells) in zip(all_axes, shown, strict=True):
        if is_logarithmic:
            axes.set_xscale("symlog", linthresh=_LINEAR_PERCENT)
        _draw_panel(axes, cells, has_labels, limit)
        axes.set_title(wrapped(f"{contrast.other.label} against {contrast.reference.label}", 44))
        axes.set_xlabel(f"difference in {contrast.metric.title} (% of {contrast.reference.letter})")
    findings = {difference.finding for _, cells in shown for _, difference in cells}
    styles = {finding: style for finding, style in _STYLES.items() if finding in findings}
    handles = [Line2D([], [], color=colour, marker=marker, ls="", ms=4) for colour, marker in styles.values()]
    figure.legend(handles, list(styles), loc="outside upper center", ncols=3)

    caption = "A marker is the difference between a cell's typical values, and its bar is the 95% interval."
    if is_logarithmic:
        caption += f" The axis is logarithmic beyond {_LINEAR_PERCENT}%."
    if omitted := sum(len(contrast.cells) for contrast in contrasts) - len(estimates):
        caption += f" Not shown: {count(omitted, 'cell')} with the same runs, or with a reference of 0."
    return Drawing(figure, caption, [row for contrast in contrasts for row in _csv_rows(contrast)])


def _drawable(contrast: Contrast) -> list[tuple[str, Difference]]:
    return [
        (label, difference)
        for label, difference in contrast.labelled()
        if difference.finding in _STYLES and math.isfinite(difference.fraction.estimate)
    ]


def _draw_panel(axes: Axes, cells: Sequence[tuple[str, Difference]], has_labels: bool, limit: float) -> None:
    """Draw one row for each cell, with an axis that reaches `limit` percent."""
    if not has_labels:
        cells = sorted(cells, key=lambda cell: -cell[1].fraction.estimate)
    weight = 1 if has_labels else 0.5
    axes.axvline(0, color=GREY, linewidth=0.8)
    for finding, (colour, marker) in reversed(_STYLES.items()):
        points = {row: result.fraction for row, (_, result) in enumerate(cells) if result.finding == finding}
        bars = {row: interval for row, interval in points.items() if math.isfinite(interval.low)}
        lows = [max(100 * interval.low, -limit) for interval in bars.values()]
        highs = [min(100 * interval.high, limit) for interval in bars.values()]
        axes.hlines(list(bars), lows, highs, colour, lw=weight, alpha=weight)
        estimates = [100 * interval.estimate for interval in points.values()]
        axes.plot(estimates, list(points), marker, color=colour, markersize=4 * weight)
    # A value cannot fall by more than 100%, so the axis need not reach much further left.
    axes.set(xlim=(-min(limit, 130), limit), ylim=(len(cells) - 0.5, -0.5))
    plain_numbers(axes.xaxis)
    if has_labels:
        axes.set_yticks(range(len(cells)), [wrapped(label, 34) for label, _ in cells], fontsize=7.5)
    else:
        axes.set(yticks=[], ylabel=f"{len(cells):,} cells, in order of their difference")
