"""Speed-up, efficiency, communication and the time breakdown, for problems that ran on several sizes."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from fabrepro.claims import amdahl
from fabrepro.claims.reasons import show_interval
from fabrepro.claims.samples import metric_interval
from fabrepro.plan.cell import label
from fabrepro.plan.scaling import Curve, size_of
from fabrepro.report.blocks import Block, Heading, Paragraph, Table
from fabrepro.report.findings import Findings
from fabrepro.report.plots import scaling as plot
from fabrepro.report.plots.gallery import Drawing, Gallery
from fabrepro.report.plots.scales import telling
from fabrepro.workloads.seam import EFFICIENCY, SPEEDUP, Metric

_MOST_CURVES = 24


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
        titled = dict(zip(_titles(found), found[:_MOST_CURVES], strict=False))
        yield Paragraph(_definition(found), tone="aside")
        if len(found) > _MOST_CURVES:
            yield Paragraph(
                f"These are {_MOST_CURVES} of {len(found)} curves; cells.csv has all.", tone="aside"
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


def _panels(findings: Findings, titled: Mapping[str, Curve], metrics: Sequence[Metric]) -> list[plot.Panel]:
    found = (
        plot.Panel(
            title, curve.unit, {m: own for m in metrics if (own := _repeats(findings, curve, m.column))}
        )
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
        yield picture("speedup", title, plot.curves(shown, SPEEDUP.label, origin, is_log=True))
        shown = [
            replace(p, modelled={"ideal": dict.fromkeys(p.results[EFFICIENCY], 1.0)}) for p in efficiencies
        ]
        yield picture("efficiency", "Efficiency.", plot.curves(shown, EFFICIENCY.label, origin))
    bounds = [metric for metric in metrics if metric.name in ("comm", "comm_and_kspace")]
    if shown := [_without_copies(panel) for panel in _panels(findings, titled, bounds)]:
        title = "Communication, waiting included."
        if any(len(panel.results) > 1 for panel in shown):
            title += " Kspace mixes messages with FFTs, so the true share lies between the two lines."
        yield picture("communication", title, plot.curves(shown, "share of the time", origin))
    parts = [metric for metric in metrics if metric.part]
    if any(len(panel.results) > 1 for panel in _panels(findings, titled, parts)):
        drawing = plot.breakdown(_panels(findings, titled, parts), parts, origin)
        yield picture("breakdown", "Where the time went.", drawing)


def _without_copies(panel: plot.Panel) -> plot.Panel:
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
    if not curve.is_weak and (fit := amdahl.fit(typical)):
        lines["Amdahl's law, fitted"] = {size: typical[base] / fit.time_s(size) for size in sizes}
    return lines


def _amdahl(findings: Findings, titled: Mapping[str, Curve]) -> Iterator[Block]:
    rows = []
    for title, curve in titled.items():
        typical = _typical(findings, curve)
        if not (fit := amdahl.fit(typical)):
            continue
        each = map(amdahl.fit, _whole_repeats(findings, curve))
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
            f"Amdahl's law is fitted only to a curve of {amdahl.LEAST_POINTS} points or more.", tone="aside"
        )
