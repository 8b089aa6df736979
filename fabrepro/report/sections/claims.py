"""Each claim: its verdict and reason, its figure, its numbers and the cells that disagree."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from fabrepro.claims.decide import CellDecision
from fabrepro.claims.findings import Findings, Judged
from fabrepro.claims.intervals import RANGE, Sample, sample_interval
from fabrepro.claims.reasons import distinguishing, show_interval, turning_cell
from fabrepro.claims.verdicts import TestResult
from fabrepro.core.text import count
from fabrepro.plan.cell import label
from fabrepro.report import plot_claim as plot
from fabrepro.report.blocks import Badge, Block, Code, Folded, Heading, Paragraph, Table, table
from fabrepro.report.figures import Gallery
from fabrepro.report.sections.summary import anchor
from fabrepro.study.claim import Claim, Test, describe
from fabrepro.study.units import show

ESTIMATE = "Estimate (95% interval)"
_BASIS = {
    "quoted": "Quoted from the paper.",
    "derived": "Derived from the paper's data.",
    "assumed": "Assumed by the study's author.",
}


def blocks(findings: Findings, gallery: Gallery) -> Iterator[Block]:
    if findings.claims:
        yield Heading(2, "Claims")
    for number, judged in enumerate(findings.claims, 1):
        yield from opening(number, judged)
        for index in range(len(judged.result.tests)):
            yield from _test(findings, judged, index, gallery)


def opening(number: int, judged: Judged) -> Iterator[Block]:
    claim = judged.result.claim
    yield Heading(3, f"Claim {number}: {claim.says}", anchor(judged))
    yield Paragraph(judged.reason.text, Badge(judged.result.verdict))
    if judged.reason.command:
        yield from (Paragraph("To add repeats there:"), Code(judged.reason.command))
    if judged.edit:
        yield Paragraph(judged.edit, tone="warning")
    if claim.second_hand:
        yield Paragraph(
            f"It is taken from {claim.second_hand}, and not from the paper's text.", "Second-hand."
        )
    if claim.tests:
        yield Paragraph(_basis(claim), "Threshold.")


def _basis(claim: Claim) -> str:
    return " ".join(filter(None, [_BASIS[claim.basis], claim.because, claim.cites and f"See {claim.cites}."]))


def tables(findings: Findings, judged: Judged) -> list[Table]:
    """Those with a verdict on each of its tests."""
    every = (_sides(findings, judged, index) for index in range(len(judged.result.tests)))
    return [_table(sides) for sides in every if sides]


def _sides(findings: Findings, judged: Judged, index: int) -> list[plot.Side]:
    sides = [plot.Side(findings.provenance, findings.origin, judged.result.tests[index], findings.measured)]
    if judged.published:
        names = " and ".join(source.label for source in judged.sources)
        credit = "; ".join(dict.fromkeys(source.credit for source in judged.sources))
        sides.append(plot.Side("published", names, judged.published.tests[index], findings.published, credit))
    return [side for side in sides if side.result.decision]


def _table(sides: Sequence[plot.Side]) -> Table:
    header = ["Evidence", "Verdict", ESTIMATE, "Of", "Cells that meet it", "Open", "Against"]
    return Table(header, [[side.title, side.result.verdict, *_numbers(side.result)] for side in sides])


def _test(findings: Findings, judged: Judged, index: int, gallery: Gallery) -> Iterator[Block]:
    ours, sides = judged.result.tests[index], _sides(findings, judged, index)
    theirs = judged.published.tests[index] if judged.published else None
    number = f" {index + 1}" if len(judged.result.tests) > 1 else ""
    yield Paragraph(describe(ours.test) + ".", f"Test{number}.")
    if not sides:
        return
    picture = gallery.add(anchor(judged) + number.replace(" ", "-"), plot.draw(sides, findings.plan))
    yield from (picture, _table(sides))
    if ours.decision:
        yield from _across_kernels(findings, ours)
        yield from _known_misses(findings, ours)
        yield from _cells(ours, theirs, findings.provenance, f"figures/{picture.name}.csv")


def _across_kernels(findings: Findings, result: TestResult) -> Iterator[Block]:
    of_groups = [{findings.kernel_of[cell.id] for cell in group.members} for group in result.groups]
    if len(kernels := sorted(set().union(*of_groups))) > 1:
        compared = " Where it compares two, the kernel may lie behind a difference." * any(
            len(each) > 1 for each in of_groups
        )
        text = f"This test rests on runs from Linux {' and '.join(kernels)}.{compared}"
        yield Paragraph(text, "Several kernels.", "warning")


def _known_misses(findings: Findings, result: TestResult) -> Iterator[Block]:
    known = findings.plan.known_names
    for apart in filter(None, (data.about.apart for data in findings.data_sets)):
        touched = sum(
            any(apart.where.holds(c.names, known) for c in group.members) for group in result.groups
        )
        if touched:
            yield Paragraph(apart.says, f"In {touched} of these {len(result.groups)} cells:", "warning")


def _numbers(result: TestResult) -> list[str]:
    assert result.decision
    findings = [cell.finding for cell in result.decision.cells]
    tally = [str(findings.count(finding)) for finding in ("meets", "open", "contradicts")]
    if across := result.decision.sign_test:
        open_cells = len(findings) - across.meeting - across.failing
        tally = [f"{across.meeting} (by their runs alone)", str(open_cells), str(across.failing)]
    return [show_interval(result.decision.interval, result.kind), turning_cell(result), *tally]


def _finding(cell: CellDecision, test: Test) -> str:
    ends = cell.interval.low, cell.interval.high
    if cell.finding == "open" and any(not any(map(bound.met_by, ends)) for bound in test.expect):
        return "open: short, but not by the wider interval that refuting takes"
    return cell.finding + f": {cell.obstacle}" * bool(cell.obstacle)


def _spread(sample: Sample, result: TestResult) -> str:
    """Return the measure's range over the repeats, without the lab's error."""
    if not sample.is_paired:
        return "the sides are not paired"
    found = sample_interval(sample.without_lab_error(), result.test.expect[0].threshold.value, RANGE)
    if sample.repeats < 2 or math.isnan(found.estimate):
        return ""
    return f"{show(found.low, result.kind, 4)} to {show(found.high, result.kind, 4)}"


def _cells(ours: TestResult, theirs: TestResult | None, origin: str, file: str) -> Iterator[Block]:
    assert ours.decision
    published = {}
    if theirs and theirs.decision:
        for group, cell in zip(theirs.groups, theirs.decision.cells, strict=True):
            published[group.identity] = show_interval(cell.interval, theirs.kind)
    header = [
        "Cell",
        "Finding",
        "Repeats",
        f"{origin.capitalize()} (95% interval)",
        "Spread of the runs",
        *["Published"] * bool(published),
    ]
    rows: list[Sequence[str]] = [
        [
            label(distinguishing(group, ours.groups)),
            _finding(cell, ours.test),
            " and ".join(dict.fromkeys(str(len(side)) for side in sample.sides)),
            show_interval(cell.interval, ours.kind),
            _spread(sample, ours),
            published.get(group.identity, ""),
        ][: len(header)]
        for group, sample, cell in zip(ours.groups, ours.samples, ours.decision.cells, strict=True)
    ]
    # Cells that are judged together by a sign test are all open, and that is no disagreement.
    disagreeing = [] if ours.decision.sign_test else [row for row in rows if row[1] != "meets"]
    if disagreeing := sorted(disagreeing, key=lambda row: row[1]):
        allowed = " The claim allows for them." if ours.decision.finding == "meets" else ""
        yield Paragraph(
            f"{len(disagreeing)} of {len(rows)} do not clearly meet it.{allowed}", "Cells that disagree."
        )
        yield from table(header, disagreeing, 20, file)
    if len(rows) > min(len(disagreeing), 20):
        yield Folded(f"The numbers for {count(len(rows), 'cell')}", table(header, rows, 500, file))
