"""Speed-up, efficiency, communication and the time breakdown, for problems that ran on several sizes."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from fabrepro.claims.findings import Findings
from fabrepro.claims.intervals import metric_interval
from fabrepro.claims.reasons import show_interval
from fabrepro.plan.cell import label
from fabrepro.plan.scope import Curve, size_of
from fabrepro.report.blocks import Block, Heading, Paragraph, Table
from fabrepro.report.figures import (
    COLOURS,
    GREY,
    MARKERS,
    Drawing,
    Gallery,
    lay_out_x,
    panels,
    plain_numbers,
    telling,
    wrapped,
)
from fabrepro.study.units import Quantity
from fabrepro.workloads.base import EFFICIENCY, SPEEDUP, Metric

# MERGED: Amdahl's law fitted to a strong-scaling curve: time = serial + parallel ÷ ranks.
# Two more than the law has unknowns, so that a bad fit can show.
MIN_POINTS = 4


@dataclass(frozen=True)
class Fit:
    serial_s: float
    parallel_s: float

    @property
    def serial_fraction(self) -> float:
        return self.serial_s / (self.serial_s + self.parallel_s)

    def time_s(self, ranks: float) -> float:
        return self.serial_s + self.parallel_s / ranks


def fit_amdahl(times_s: Mapping[int, float]) -> Fit | None:
    """By least squares of the relative errors, or the longest runs alone would decide it."""
    from scipy.optimize import nnls

    if len(times_s) < MIN_POINTS:
        return None
    rows = [[1 / time_s, 1 / ranks / time_s] for ranks, time_s in times_s.items()]
    return Fit(*map(float, nnls(rows, [1.0] * len(rows))[0]))


# MERGED: Curves over ranks beside the ideal line, and where a run's time went.
Repeats = Mapping[int, Sequence[float]]  # by ranks
_PART_COLOURS = (
    COLOURS[1],
    COLOURS[4],
    COLOURS[0],
    COLOURS[5],
    COLOURS[2],
    COLOURS[3],
    "#f0e442",
    "#000000",
    "#b0b5bb",
)


@dataclass(frozen=True)
class Panel:
    title: str
    unit: str
    results: Mapping[Metric, Repeats]
    # Lines that are not data, by name.
    modelled: Mapping[str, Mapping[int, float]] = field(default_factory=dict)


def curves(shown: Sequence[Panel], label: str, origin: str, is_log: bool = False) -> Drawing:
    figure, all_axes = _draw_panels(len(shown))
    rows: list[dict[str, object]] = []
    for axes, panel in zip(all_axes, shown, strict=True):
        sizes = sorted({size for repeats in panel.results.values() for size in repeats})
        lay_out_x(axes, panel.unit, [Quantity(float(size), "number") for size in sizes])
        first = next(iter(panel.results))
        scale = 100 if first.kind == "fraction" else 1
        for number, (name, line) in enumerate(panel.modelled.items()):
            ys = [scale * value for value in line.values()]
            axes.plot(list(line), ys, ("--", ":")[number], color=(GREY, "black")[number], lw=1.1, label=name)
            rows += [_row(panel, size, first, value, f"modelled: {name}") for size, value in line.items()]
        for number, (metric, repeats) in enumerate(panel.results.items()):
            found = {size: metric_interval(values) for size, values in repeats.items()}
            bars = {size: each for size, each in found.items() if len(repeats[size]) > 1}
            ends = [scale * each.low for each in bars.values()], [scale * each.high for each in bars.values()]
            axes.vlines(list(bars), *ends, COLOURS[number], lw=1)
            estimates = [scale * each.estimate for each in found.values()]
            axes.plot(
                list(found),
                estimates,
                color=COLOURS[number],
                marker=MARKERS[number],
                ms=4,
                lw=1.2,
                label=metric.label,
            )
            rows += [_row(panel, size, metric, v, origin) for size, values in repeats.items() for v in values]
        if is_log and axes.get_xscale() == "log":
            axes.set_yscale("log")
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        else:
            axes.set_ylim(0, 1.08 * axes.get_ylim()[1])
        axes.set(title=wrapped(panel.title, 38), ylabel=label + " (%)" * (scale > 1))
        plain_numbers(axes.yaxis)
        axes.grid(axis="y")
    # One scale, since the panels are there to be compared.
    top = max(axes.get_ylim()[1] for axes in all_axes)
    for axes in all_axes:
        axes.set_ylim(top=top)
    _legend(figure, all_axes)
    return Drawing(figure, "Markers are each cell's typical run, and bars any 95% interval.", rows)


def breakdown(shown: Sequence[Panel], parts: Sequence[Metric], origin: str) -> Drawing:
    figure, all_axes = _draw_panels(len(shown))
    rows: list[dict[str, object]] = []
    for axes, panel in zip(all_axes, shown, strict=True):
        sizes = sorted({size for repeats in panel.results.values() for size in repeats})
        below = [0.0] * len(sizes)
        for metric, repeats in panel.results.items():
            means = [100 * statistics.fmean(repeats.get(size, [0])) for size in sizes]
            colour = _PART_COLOURS[parts.index(metric) % len(_PART_COLOURS)]
            axes.bar(range(len(sizes)), means, 0.75, below, color=colour, label=metric.part, linewidth=0)
            below = [a + b for a, b in zip(below, means, strict=True)]
            rows += [_row(panel, size, metric, v, origin) for size, values in repeats.items() for v in values]
        axes.set_xticks(
            range(len(sizes)), list(map(str, sizes)), rotation=90 * (len(sizes) * len(shown) > 16)
        )
        axes.set(
            title=wrapped(panel.title, 38), xlabel=panel.unit, ylabel="share of the time (%)", ylim=(0, 100)
        )
    _legend(figure, all_axes)
    return Drawing(figure, "Each part is the mean over ranks and repeats.", rows)


def _draw_panels(count: int) -> tuple[Figure, list[Axes]]:
    return panels(count, 4, *{1: (6.5, 3.3), 2: (4.8, 3.0), 3: (3.6, 2.7)}.get(count, (2.75, 2.4)))


def _row(panel: Panel, size: int, metric: Metric, value: float, origin: str) -> dict[str, object]:
    return {"curve": panel.title, panel.unit: size, "metric": metric.column, "value": value, "origin": origin}


def _legend(figure: Figure, all_axes: Sequence[Axes]) -> None:
    named = {
        text: handle
        for axes in all_axes
        for handle, text in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    figure.legend(named.values(), named, loc="outside upper center", ncols=len(named), columnspacing=1.2)


_MAX_CURVES = 24


def blocks(findings: Findings, gallery: Gallery) -> Iterator[Block]:
    by_experiment: dict[str, list[Curve]] = {}
    for curve in findings.plan.curves:
        if any(cell.id in findings.evidence and findings.evidence[cell.id].by_repeat for cell in curve.cells):
            by_experiment.setdefault(curve.base.experiment, []).append(curve)
    if by_experiment:
        yield Heading(2, "Scaling")
    for experiment, found in by_experiment.items():
        if findings.plan.source.study.experiments:
            yield Heading(3, f"The experiment {experiment}")
        titled = dict(zip(_titles(found), found[:_MAX_CURVES], strict=False))
        yield Paragraph(_definition(found), tone="aside")
        if len(found) > _MAX_CURVES:
            yield Paragraph(
                f"These are {_MAX_CURVES} of {len(found)} curves; cells.csv has all.", tone="aside"
            )
        yield from _figures(findings, gallery, experiment, titled)
        yield from _amdahl(findings, {title: curve for title, curve in titled.items() if not curve.is_weak})


def _titles(found: Sequence[Curve]) -> list[str]:
    shared = [{n: v for n, v in c.base.values.items() if c.cells[-1].values.get(n) == v} for c in found]
    names = telling(shared)
    return [label({n: own[n] for n in names or own if n in own}) if own else "" for own in shared]


def _definition(found: Sequence[Curve]) -> str:
    bases = " or ".join(
        dict.fromkeys(f"{size_of(c.base)} {c.unit[: -1 if size_of(c.base) == 1 else None]}" for c in found)
    )
    weak = " The problem grows with the ranks, so the work is counted too." * any(c.is_weak for c in found)
    return f"Speed-up is against the same repeat on {bases}.{weak} Efficiency is speed-up over the ideal one."


def _repeats(findings: Findings, curve: Curve, column: str) -> dict[int, list[float]]:
    tried = (cell for cell in curve.cells if cell.id in findings.evidence)
    return {size_of(cell): values for cell in tried if (values := findings.evidence[cell.id].values(column))}


def _panels(findings: Findings, titled: Mapping[str, Curve], metrics: Sequence[Metric]) -> list[Panel]:
    found = (
        Panel(title, curve.unit, {m: own for m in metrics if (own := _repeats(findings, curve, m.column))})
        for title, curve in titled.items()
    )
    return [panel for panel in found if panel.results]


def _figures(
    findings: Findings, gallery: Gallery, experiment: str, titled: Mapping[str, Curve]
) -> Iterator[Block]:
    def picture(name: str, title: str, drawing: Drawing) -> Block:
        return gallery.add(f"{experiment}-{name}", replace(drawing, caption=f"{title} {drawing.caption}"))

    origin, metrics = findings.provenance, next(iter(titled.values())).base.metrics
    speedups, efficiencies = _panels(findings, titled, [SPEEDUP]), _panels(findings, titled, [EFFICIENCY])
    if len(speedups) < len(titled):
        yield Paragraph("A curve whose smallest cell has no valid run has no speed-up.", tone="warning")
    if speedups:
        shown = [
            replace(p, modelled=_lines(findings, titled[p.title], list(p.results[SPEEDUP]))) for p in speedups
        ]
        title = f"Speed-up. Lines without markers are modelled, not {origin}."
        yield picture("speedup", title, curves(shown, SPEEDUP.label, origin, is_log=True))
        shown = [
            replace(p, modelled={"ideal": dict.fromkeys(p.results[EFFICIENCY], 1.0)}) for p in efficiencies
        ]
        yield picture("efficiency", "Efficiency.", curves(shown, EFFICIENCY.label, origin))
    bounds = [metric for metric in metrics if metric.name in ("comm", "comm_and_kspace")]
    if shown := [_without_copies(panel) for panel in _panels(findings, titled, bounds)]:
        title = "Communication, waiting included."
        if any(len(panel.results) > 1 for panel in shown):
            title += " Kspace mixes messages with FFTs, so the true share lies between the two lines."
        yield picture("communication", title, curves(shown, "share of the time", origin))
    parts = [metric for metric in metrics if metric.part]
    if any(len(panel.results) > 1 for panel in _panels(findings, titled, parts)):
        drawing = breakdown(_panels(findings, titled, parts), parts, origin)
        yield picture("breakdown", "Where the time went.", drawing)


def _without_copies(panel: Panel) -> Panel:
    """Without Kspace the two bounds are one."""
    (first, repeats), *others = panel.results.items()
    return replace(panel, results={first: repeats, **{m: own for m, own in others if own != repeats}})


def _times(findings: Findings, curve: Curve) -> dict[int, list[float]]:
    assert curve.base.computation
    return _repeats(findings, curve, curve.base.computation.time)


def _whole_repeats(findings: Findings, curve: Curve) -> Iterator[dict[int, float]]:
    """The times by size, of each repeat that has every size."""
    assert curve.base.computation
    by_repeat: dict[int, dict[int, float]] = {}
    for cell in (cell for cell in curve.cells if cell.id in findings.evidence):
        for repeat, metrics in findings.evidence[cell.id].by_repeat.items():
            if time_s := metrics.get(curve.base.computation.time):
                by_repeat.setdefault(repeat, {})[size_of(cell)] = time_s
    return (times for times in by_repeat.values() if times.keys() == _times(findings, curve).keys())


def _typical(findings: Findings, curve: Curve) -> dict[int, float]:
    return {size: metric_interval(values).estimate for size, values in _times(findings, curve).items()}


def _lines(findings: Findings, curve: Curve, sizes: Sequence[int]) -> dict[str, dict[int, float]]:
    base, typical = size_of(curve.base), _typical(findings, curve)
    lines = {"ideal": {size: size / base for size in sizes}}
    if not curve.is_weak and (fit := fit_amdahl(typical)):
        lines["Amdahl's law, fitted"] = {size: typical[base] / fit.time_s(size) for size in sizes}
    return lines


def _amdahl(findings: Findings, titled: Mapping[str, Curve]) -> Iterator[Block]:
    rows = []
    for title, curve in titled.items():
        typical = _typical(findings, curve)
        if not (fit := fit_amdahl(typical)):
            continue
        each = map(fit_amdahl, _whole_repeats(findings, curve))
        serial = show_interval(metric_interval([own.serial_fraction for own in each if own]), "fraction")
        misses = [abs(fit.time_s(size) / time_s - 1) for size, time_s in typical.items()]
        rows.append(
            [title, str(len(typical)), serial, f"{statistics.median(misses):.0%}", f"{max(misses):.0%}"]
        )
    if rows:
        header = [
            "Amdahl's law, fitted",
            "Points",
            "Serial fraction (95% interval)",
            "Median miss",
            "Largest miss",
        ]
        yield Table(header, rows)
        note = "The law takes communication for serial work. A miss is that of the fitted time."
        yield Paragraph(note, tone="aside")
    if len(rows) < len(titled):
        yield Paragraph(
            f"Amdahl's law is fitted only to a curve of {MIN_POINTS} points or more.", tone="aside"
        )
