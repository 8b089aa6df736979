"""Show each claim: its verdict and reason, its figure, its numbers and the cells that disagree with it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from fabrepro.claims.decide import CellDecision
from fabrepro.claims.findings import Findings, JudgedClaim
from fabrepro.claims.intervals import RANGE, Sample, sample_interval
from fabrepro.claims.reasons import deciding_cell, distinguishing, show_interval
from fabrepro.claims.verdicts import TestResult
from fabrepro.core.text import count, join
from fabrepro.plan.cell import label
from fabrepro.report import plot_claim
from fabrepro.report.blocks import Badge, Block, Code, Folded, Heading, Paragraph, Table, truncated_table
from fabrepro.report.figures import Gallery
from fabrepro.report.plot_claim import Side
from fabrepro.report.sections.summary import anchor
from fabrepro.study.claim import Test, describe_test
from fabrepro.study.units import show

# `fabrepro verify` finds the tables of a stored report by this heading.
ESTIMATE = "Estimate (95% interval)"
_MAX_ROWS_IN_VIEW = 20
_BASIS = {
    "quoted": "It is quoted from the paper.",
    "derived": "It is derived from the paper's data.",
    "assumed": "It is assumed by the study's author.",
}


def blocks(findings: Findings, gallery: Gallery) -> Iterator[Block]:
    """Yield the section on the claims, with a figure and tables for each of their tests."""
    if findings.claims:
        yield Heading(2, "Claims")
    for number, judged in enumerate(findings.claims, 1):
        yield from opening(number, judged)
        for index in range(len(judged.result.tests)):
            yield from _test_blocks(findings, judged, index, gallery)


def opening(number: int, judged: JudgedClaim) -> Iterator[Block]:
    """Yield a claim's heading, its verdict with the reason, and where its threshold comes from."""
    claim = judged.result.claim
    yield Heading(3, f"Claim {number}: {claim.says}", anchor(judged))
    yield Paragraph(judged.reason.text, Badge(judged.result.verdict))
    if judged.reason.command:
        yield from (Paragraph("To add repeats to those cells, run:"), Code(judged.reason.command))
    if judged.edit:
        yield Paragraph(judged.edit, tone="warning")
    if claim.second_hand:
        source = f"This claim is taken from {claim.second_hand}, and not from the paper's text."
        yield Paragraph(source, "Second-hand.")
    if claim.tests:
        citation = f"See {claim.cites}." if claim.cites else ""
        yield Paragraph(join([_BASIS[claim.basis], claim.because, citation]), "Threshold.")


def tables(findings: Findings, judged: JudgedClaim) -> list[Table]:
    """Return the table of verdicts for each of the claim's tests that has data."""
    by_test = (_sides(findings, judged, index) for index in range(len(judged.result.tests)))
    return [_verdict_table(sides) for sides in by_test if sides]


def _sides(findings: Findings, judged: JudgedClaim, index: int) -> list[Side]:
    """Return a test's results on the record's runs and on the published data, where there are any."""
    sides = [Side(findings.provenance, findings.origin, judged.result.tests[index], findings.measured)]
    if judged.published:
        names = " and ".join(source.label for source in judged.sources)
        credit = "; ".join(dict.fromkeys(source.credit for source in judged.sources))
        sides.append(Side("published", names, judged.published.tests[index], findings.published, credit))
    return [side for side in sides if side.result.decision]


def _verdict_table(sides: Sequence[Side]) -> Table:
    header = ["Data", "Verdict", ESTIMATE, "The estimate is for"]
    header += ["Cells that meet it", "Open (undecided)", "Cells against it"]
    return Table(header, [[side.title, side.result.verdict, *_numbers(side.result)] for side in sides])


def _test_blocks(findings: Findings, judged: JudgedClaim, index: int, gallery: Gallery) -> Iterator[Block]:
    """Yield one test of a claim in words and, if it has data, its figure and tables."""
    ours = judged.result.tests[index]
    theirs = judged.published.tests[index] if judged.published else None
    number = str(index + 1) if len(judged.result.tests) > 1 else ""
    yield Paragraph(f"{describe_test(ours.test)}.", f"{join(['Test', number])}.")
    if not (sides := _sides(findings, judged, index)):
        return
    picture = gallery.add(join([anchor(judged), number], "-"), plot_claim.draw(sides, findings.plan))
    yield from (picture, _verdict_table(sides))
    if ours.decision:
        yield from _test_warnings(findings, ours)
        yield from _cell_tables(ours, theirs, findings.provenance, f"figures/{picture.name}.csv")


def _test_warnings(findings: Findings, result: TestResult) -> Iterator[Block]:
    """Warn if a test mixes kernels, or covers cells that are known to differ from the published data."""
    kernels_by_group = [{findings.kernel_of[cell.id] for cell in group.members} for group in result.groups]
    kernels = sorted(set().union(*kernels_by_group))
    if len(kernels) > 1:
        text = f"This test uses runs from Linux {' and '.join(kernels)}."
        if any(len(compared) > 1 for compared in kernels_by_group):
            text += " Where it compares runs on two kernels, the kernel may lie behind a difference."
        yield Paragraph(text, "Several kernels.", "warning")
    known = findings.plan.known_names
    for apart in filter(None, (data.about.apart for data in findings.data_sets)):
        affected = sum(
            any(apart.where.holds(cell.names, known) for cell in group.members) for group in result.groups
        )
        if affected:
            yield Paragraph(apart.says, f"In {affected} of these {len(result.groups)} cells:", "warning")


def _numbers(result: TestResult) -> list[str]:
    """Return a test's estimate, the cell that it is for, and the number of cells with each finding."""
    assert result.decision
    findings = [cell.finding for cell in result.decision.cells]
    tally = [str(findings.count(finding)) for finding in ("meets", "open", "contradicts")]
    if sign_test := result.decision.sign_test:
        open_cells = len(findings) - sign_test.meeting - sign_test.failing
        tally = [f"{sign_test.meeting} (by their runs alone)", str(open_cells), str(sign_test.failing)]
    return [show_interval(result.decision.interval, result.kind), deciding_cell(result), *tally]


def _finding(cell: CellDecision, test: Test) -> str:
    """Describe what one cell shows about a test, with the reason if it decides nothing."""
    ends = cell.interval.low, cell.interval.high
    if cell.finding == "open" and any(not any(map(bound.met_by, ends)) for bound in test.expect):
        return "open: this interval misses the threshold, but the wider one that is needed to refute does not"
    return f"{cell.finding}: {cell.obstacle}" if cell.obstacle else cell.finding


def _range_of_runs(sample: Sample, result: TestResult) -> str:
    """Return the measure's range over the repeats, without the lab's error."""
    if not sample.is_paired:
        return "the runs are not paired"
    spread = sample_interval(sample.without_lab_error(), result.test.expect[0].threshold.value, RANGE)
    if sample.repeats < 2 or math.isnan(spread.estimate):
        return ""
    return f"{show(spread.low, result.kind, 4)} to {show(spread.high, result.kind, 4)}"


def _cell_tables(ours: TestResult, theirs: TestResult | None, origin: str, file: str) -> Iterator[Block]:
    """Yield a table of the cells that do not meet a test, and a folded one of all its cells."""
    assert ours.decision
    header = ["Cell", "Finding", "Repeats", f"{origin.capitalize()} (95% interval)", "Range of the runs"]
    published = {}
    if theirs and theirs.decision:
        for group, cell in zip(theirs.groups, theirs.decision.cells, strict=True):
            published[group.identity] = show_interval(cell.interval, theirs.kind)
    if published:
        header.append("Published")
    rows = []
    for group, sample, cell in zip(ours.groups, ours.samples, ours.decision.cells, strict=True):
        repeats = " and ".join(dict.fromkeys(str(len(side)) for side in sample.sides))
        row = [label(distinguishing(group, ours.groups)), _finding(cell, ours.test), repeats]
        row += [show_interval(cell.interval, ours.kind), _range_of_runs(sample, ours)]
        rows.append([*row, published.get(group.identity, "")] if published else row)
    # Cells that are judged together by a sign test are all open, and that is no disagreement.
    disagreeing = [] if ours.decision.sign_test else [row for row in rows if row[1] != "meets"]
    if disagreeing:
        text = f"The test is not clearly met in {len(disagreeing)} of {count(len(rows), 'cell')}."
        if ours.decision.finding == "meets":
            text += " The claim allows for this many."
        yield Paragraph(text, "Cells that disagree.")
        yield from truncated_table(
            header, sorted(disagreeing, key=lambda row: row[1]), _MAX_ROWS_IN_VIEW, file
        )
    if len(rows) > min(len(disagreeing), _MAX_ROWS_IN_VIEW):
        yield Folded(f"The numbers for {count(len(rows), 'cell')}", truncated_table(header, rows, 500, file))
