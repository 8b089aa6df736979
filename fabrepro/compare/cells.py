"""The section on how the cells differ."""

from __future__ import annotations

import math
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence

from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from fabrepro.claims.findings import CLOSE
from fabrepro.compare.differences import Difference, by_luck
from fabrepro.compare.pairs import Contrast
from fabrepro.core.table import as_csv
from fabrepro.core.text import count
from fabrepro.report.blocks import Block, Folded, Heading, Paragraph, Table, capital, table
from fabrepro.report.figures import COLOURS, GREY, Drawing, Gallery, panels, plain_numbers, wrapped
from fabrepro.study.units import Kind, show

# MERGED: comparison.csv: a row for each cell, metric and pair of records.
NAME = "comparison.csv"
FIRST_COLUMNS = ("record", "reference")
_RESULTS = (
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


def text(contrasts: Sequence[Contrast]) -> str:
    found = [row for contrast in contrasts for row in rows(contrast)]
    swept = dict.fromkeys(name for row in found for name in row if name not in (*FIRST_COLUMNS, *_RESULTS))
    return as_csv([*FIRST_COLUMNS, *swept, *_RESULTS], found)


def rows(contrast: Contrast) -> Iterator[dict[str, object]]:
    for cell, each in contrast.cells:
        samples, usual, share = each.samples, each.interval, each.fraction
        numbers = {
            "repeats": len(samples.other),
            "reference_repeats": len(samples.reference),
            "estimate": samples.typical(samples.other),
            "reference_estimate": samples.typical(samples.reference),
            "difference": usual.estimate,
            "low": usual.low,
            "high": usual.high,
            "adjusted_low": each.wide.low,
            "adjusted_high": each.wide.high,
            "difference_fraction": share.estimate,
            "low_fraction": share.low,
            "high_fraction": share.high,
        }
        yield {
            "record": contrast.other.label,
            "reference": contrast.reference.label,
            # A study is free to sweep a name such as "low".
            **{"swept_" * (k in (*FIRST_COLUMNS, *_RESULTS)) + k: v for k, v in cell.columns.items()},
            "metric": contrast.metric.column,
            "finding": each.finding,
            **{name: value if math.isfinite(value) else None for name, value in numbers.items()},
            "experiment": cell.experiment,
            "origin": contrast.other.origin,
            "reference_origin": contrast.reference.origin,
        }


# MERGED: Each cell's difference in one metric, with a panel for each pair of records.
PREFIX = "difference-"
_MAX_NAMED = 16
# In %. The axis is linear up to here, and logarithmic beyond.
_LINEAR = 10
_STYLES = {
    "different": (COLOURS[1], "s"),
    "possibly different": (COLOURS[4], "D"),
    "no clear difference": (COLOURS[0], "o"),
    "identical": (COLOURS[2], "o"),
    "flagged": (GREY, "x"),
    "too few repeats": (GREY, "+"),
}


def draw(contrasts: Sequence[Contrast]) -> Drawing | None:
    shown = [(contrast, cells) for contrast in contrasts if (cells := _drawable(contrast))]
    if not shown:
        return None
    most = max(len(cells) for _, cells in shown)
    named = most <= _MAX_NAMED
    height = 1.2 + 0.28 * most if named else 3.2
    figure, all_axes = panels(len(shown), 2 if named else 3, 5.4 if named or len(shown) < 3 else 3.6, height)
    # One scale for all panels. It follows the estimates, since an interval can be endless.
    estimates = [100 * each.fraction.estimate for _, cells in shown for _, each in cells]
    reach = max(1.0, 2 * max(map(abs, estimates)))
    for axes, (contrast, cells) in zip(all_axes, shown, strict=True):
        _panel(axes, cells, named, reach)
        axes.set_title(wrapped(f"{contrast.other.label} against {contrast.reference.label}", 44))
        axes.set_xlabel(f"difference in {contrast.metric.title} (% of {contrast.reference.letter})")
    found = {each.finding for _, cells in shown for _, each in cells}
    styles = {name: style for name, style in _STYLES.items() if name in found}
    handles = [Line2D([], [], color=colour, marker=marker, ls="", ms=4) for colour, marker in styles.values()]
    figure.legend(handles, list(styles), loc="outside upper center", ncols=3)

    caption = "Markers are the difference between each cell's typical runs, and bars its 95% interval."
    caption += f" The axis is logarithmic beyond {_LINEAR}%." * (reach > 5 * _LINEAR)
    if left := sum(len(contrast.cells) for contrast in contrasts) - len(estimates):
        caption += f" Not shown: {count(left, 'cell')} with the same runs, or with a reference of 0."
    return Drawing(figure, caption, [row for contrast in contrasts for row in rows(contrast)])


def _drawable(contrast: Contrast) -> list[tuple[str, Difference]]:
    return [
        (name, each)
        for name, (_, each) in zip(contrast.names(), contrast.cells, strict=True)
        if each.finding in _STYLES and math.isfinite(each.fraction.estimate)
    ]


def _panel(axes: Axes, cells: Sequence[tuple[str, Difference]], named: bool, reach: float) -> None:
    if not named:
        cells = sorted(cells, key=lambda cell: -cell[1].fraction.estimate)
    if reach > 5 * _LINEAR:
        axes.set_xscale("symlog", linthresh=_LINEAR)
    axes.axvline(0, color=GREY, linewidth=0.8)
    for finding, (colour, marker) in reversed(_STYLES.items()):
        own = {place: each.fraction for place, (_, each) in enumerate(cells) if each.finding == finding}
        bars = {place: each for place, each in own.items() if math.isfinite(each.low)}
        lows = [max(100 * each.low, -reach) for each in bars.values()]
        highs = [min(100 * each.high, reach) for each in bars.values()]
        axes.hlines(list(bars), lows, highs, colour, lw=1 if named else 0.5, alpha=1 if named else 0.5)
        middles = [100 * each.estimate for each in own.values()]
        axes.plot(middles, list(own), marker, color=colour, markersize=4 if named else 2)
    # Nothing falls by more than 100%.
    axes.set(xlim=(-min(reach, 130), reach), ylim=(len(cells) - 0.5, -0.5))
    plain_numbers(axes.xaxis)
    if named:
        axes.set_yticks(range(len(cells)), [wrapped(name, 34) for name, _ in cells], fontsize=7.5)
    else:
        axes.set(yticks=[], ylabel=f"{len(cells):,} cells, in order of their difference")


_CALLED = ("different", "possibly different")
_UNJUDGED = ("same runs", "flagged", "too few repeats")
_METHOD = (
    "A cell is possibly different when its 95% interval leaves out 0. It is different when that also holds"
    " after allowing for the number of comparisons, and more cells stand apart than luck explains; more"
    " repeats settle it. No clear difference does not mean equal: the interval says how large one could be."
    " A gap is the size of a difference, as a share of the earlier record's value."
)


def summary_table(contrasts: Sequence[Contrast]) -> Table:
    header = ["Records", "Metric", "Cells", "Different", "Possibly", "Not judged", "Median gap"]
    return Table([*header, f"Within {CLOSE:.0%}"], [_summary_row(contrast) for contrast in contrasts])


def blocks(contrasts: Sequence[Contrast], gallery: Gallery) -> Iterator[Block]:
    yield Heading(2, "Cells")
    if not contrasts:
        yield Paragraph("No metric was measured in valid runs of the same set-up in two records.")
        return
    yield summary_table(contrasts)
    yield Paragraph(_METHOD, tone="aside")
    for metric in dict.fromkeys(contrast.metric for contrast in contrasts):
        own = [contrast for contrast in contrasts if contrast.metric == metric]
        yield Heading(3, capital(metric.title))
        if drawing := draw(own):
            yield gallery.add(f"{PREFIX}{metric.name}", drawing)
        for contrast in own:
            yield from _details(contrast, in_view=max(3, 20 // len(own)))


def _summary_row(contrast: Contrast) -> list[str]:
    gaps = [_gap(difference) for _, difference in contrast.cells if difference.finding != "same runs"]
    unjudged = Counter(each.finding for _, each in contrast.cells if each.finding in _UNJUDGED)
    median = statistics.median(gaps) if gaps else math.nan
    return [
        contrast.title,
        contrast.metric.title,
        f"{len(contrast.cells):,}",
        *(f"{contrast.count(finding):,}" for finding in _CALLED),
        ", ".join(f"{cells:,} ({why})" for why, cells in unjudged.items()) or "0",
        show(median, "fraction", 2) if math.isfinite(median) else "–",
        f"{sum(gap <= CLOSE for gap in gaps):,} of {len(gaps):,}" if gaps else "–",
    ]


def _details(contrast: Contrast, in_view: int) -> Iterator[Block]:
    kind = contrast.metric.kind
    sides = [
        f"{entry.findings.provenance.capitalize()} in {entry.label}"
        for entry in (contrast.reference, contrast.other)
    ]
    header = ["Cell", *sides, "Repeats", "Difference (95% interval)", "Finding"]
    named = zip(contrast.names(), (difference for _, difference in contrast.cells), strict=True)
    ordered = sorted(named, key=lambda each: (_rank(each[1]), -_gap(each[1])))
    rows = [_row(name, difference, kind) for name, difference in ordered]
    if called := contrast.count(*_CALLED):
        lucky = min(called, by_luck([difference.samples for _, difference in contrast.cells]))
        text = f"{called:,} of {count(len(rows), 'cell')} stand apart, the surest and largest first."
        text += f" With so few repeats, up to {lucky:,} of them could be luck." * bool(lucky)
        yield Paragraph(text, f"{contrast.title}.")
        yield from table(header, rows[:called], in_view, NAME)
    yield Folded(
        f"{contrast.title}: the numbers for {count(len(rows), 'cell')}", table(header, rows, 300, NAME)
    )


def _row(name: str, difference: Difference, kind: Kind) -> list[str]:
    samples = difference.samples
    steady = ", no variation observed" * (difference.finding in _CALLED and not samples.varies)
    return [
        name,
        *(show(samples.typical(values), kind, 4) for values in (samples.reference, samples.other)),
        f"{len(samples.reference)} and {len(samples.other)}",
        _shown(difference, kind),
        difference.finding + steady,
    ]


def _rank(difference: Difference) -> int:
    return _CALLED.index(difference.finding) if difference.finding in _CALLED else len(_CALLED)


def _gap(difference: Difference) -> float:
    share = difference.fraction.estimate
    if math.isnan(share):
        return math.inf if difference.interval.estimate else 0.0
    return abs(share)


def _shown(difference: Difference, kind: Kind) -> str:
    found = difference.interval
    if difference.samples.on_logs:
        found, kind = difference.fraction, "fraction"
    estimate, low, high = (
        "+" * (value > 0) + show(value, kind, 3) for value in (found.estimate, found.low, found.high)
    )
    text = f"{estimate} ({low} to {high})" if -math.inf < found.low < found.high else estimate
    # Beside relative changes, a difference of two percentages would be read as one.
    return text if difference.samples.on_logs else text.replace("%", " points")
