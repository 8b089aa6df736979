"""The first screen: the overall verdict, where the evidence came from, and the claims."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from fabrepro.claims.findings import ADDED, CLOSE, Findings, Judged, agreement, cell_pairs
from fabrepro.claims.reasons import show_value
from fabrepro.claims.verdicts import REPRODUCED, SMOKE_TEST, ClaimResult
from fabrepro.core.text import count
from fabrepro.report.blocks import Badge, Block, Heading, Link, Paragraph, Table, capital
from fabrepro.study.claim import words
from fabrepro.study.units import show


def title(findings: Findings) -> str:
    return findings.plan.source.study.title or findings.plan.source.name


def anchor(judged: Judged) -> str:
    return f"claim-{judged.result.claim.id}"


def _lean(result: ClaimResult) -> str:
    return f"leans {result.lean}" if result.verdict == "undecided" and result.lean else ""


def badge(judged: Judged) -> Badge:
    change = "added" if judged.edit == ADDED else "edited"
    notes = [
        "untested" * (not judged.result.tested),
        _lean(judged.result),
        "second-hand" * bool(judged.result.claim.second_hand),
        f"{change} after the record began" * bool(judged.edit),
    ]
    return Badge(judged.result.verdict, ", ".join(filter(None, notes)))


def blocks(
    findings: Findings,
    evidence: str,
    warnings: Iterable[str],
    stand_ins: Sequence[str] = (),
    names_the_test: bool = False,
) -> Iterator[Block]:
    """Yield the first screen. With `names_the_test`, the table says which of a claim's tests it shows."""
    yield Heading(1, title(findings))
    if paper := findings.plan.source.study.paper:
        yield Paragraph(paper, tone="aside")
    counts = findings.overall.counts
    lead = Badge(findings.overall.verdict) if findings.claims else ""
    yield Paragraph(f"{capital(counts)}.", lead, "headline")
    yield Paragraph(evidence, "Evidence.")
    plan = findings.plan
    if plan.scope:
        whole = [
            f" The profile '{name}' has the whole."
            for name, each in plan.source.study.profiles.items()
            if each.whole
        ]
        yield Paragraph(
            f"The verdicts are about a part of the paper's matrix. {plan.scope.says}{''.join(whole[:1])}",
            "Scope.",
        )
    if stand_ins:
        yield Paragraph(" ".join(f"{capital(text)}." for text in stand_ins), "The evidence is a stand-in.")
    if says := plan.profile and plan.source.study.profiles[plan.profile].says:
        yield Paragraph(capital(says).rstrip(".") + ".", f"The profile '{plan.profile}'.")
    for warning in warnings:
        yield Paragraph(warning, tone="warning")
    if findings.claims:
        compared = any(judged.published for judged in findings.claims)
        header = [
            "",
            "Claim",
            "Verdict",
            "Expected",
            f"{findings.provenance.capitalize()} (95% interval)",
            "Published data",
        ]
        rows = [_row(number, judged, names_the_test) for number, judged in enumerate(findings.claims, 1)]
        yield Table(header[: 5 + compared], [row[: 5 + compared] for row in rows])
    yield from _agreement(findings)


def about_the_record(findings: Findings) -> Iterator[str]:
    imported = findings.manifest.imported
    if findings.gap and findings.plan.profile != SMOKE_TEST and (findings.claims or not imported):
        rule = f" Only a complete record can be {REPRODUCED}." if findings.claims else ""
        way = "Import a table with every cell, or run" if imported else "To complete it"
        yield f"The record is incomplete: {findings.gap.lacks}.{rule} {way}: {findings.gap.command}"
    yield from findings.notes
    present = {claim.id for claim in findings.plan.source.study.claims}
    if removed := [claim for claim in findings.manifest.first_claims if claim not in present]:
        yield f"Claims removed after the record began: {', '.join(removed)}."


def about_the_runs(findings: Findings) -> Iterator[str]:
    plan = findings.plan
    if findings.manifest.imported:
        if invalid := sum(not run.is_valid for run in findings.runs):
            yield f"Not valid, and no part of the evidence: {count(invalid, 'row')}."
        if doubted := sum(run.is_valid and bool(run.judgement.reason) for run in findings.runs):
            yield f"Flagged, and kept: {count(doubted, 'row')} with doubtful figures."
    if cut := sum(map(plan.is_cut, plan.cells)):
        yield f"Cut: {count(cut, 'cell')}. They take up to {plan.too_large(plan.cells)}."
    noted = [run for run in findings.runs if run.is_valid and run.judgement.reason and run.folder]
    gaps = Counter(
        gap for run in noted if not run.cell.computation for gap in run.judgement.reason.split("; ")
    )
    yield from (f"In {count(runs, 'valid run')} {gap}." for gap, runs in gaps.most_common(3))
    if busy := sum(bool(run.cell.computation) for run in noted):
        yield f"The machine was busy during {count(busy, 'valid run')}, whose times may be too long."
    if flagged := sum(cell.too_many_failures for cell in findings.evidence.values()):
        yield f"In {count(flagged, 'cell')}, over a fifth of the attempts failed. Such cells decide no claim."


def evidence_of_sweep(findings: Findings) -> str:
    valid, manifest = sum(run.is_valid for run in findings.runs), findings.manifest
    bad = len(findings.runs) - valid
    profile = f" under the profile '{manifest.profile}'" if manifest.profile else ""
    if manifest.imported:
        return (
            f"{count(valid, 'valid row')} in {len(findings.evidence):,} of"
            f" {count(len(findings.plan.cells), 'cell')}{profile}, imported from {findings.origin}."
            " fabrepro made none of these runs, and could not check their set-up."
        )
    path = f"Unshaped path: {manifest.hosts['unshaped path']}." if "unshaped path" in manifest.hosts else ""
    if manifest.capacity:
        path += f" The machines had {manifest.capacity} ({manifest.fixed['processor']})."
    return (
        f"{count(valid, 'valid run')} in {count(len(findings.evidence), 'cell')}{profile}"
        f" ({bad or 'none'} invalid or failed), measured on Linux {findings.kernel}"
        f" {manifest.where}{manifest.backend_info.conditions}. {path.strip()}"
    ).strip()


def _agreement(findings: Findings) -> Iterator[Block]:
    headline = [metric for metric in findings.metrics.values() if metric.headline]
    for data in findings.data_sets:
        sentences = []
        for metric in (metric for metric in headline if metric.kind == headline[0].kind):
            if found := cell_pairs(findings.plan, findings.evidence, data, metric):
                each, apart = agreement(found), sum(pair.apart for pair in found)
                sentences.append(
                    f"Mean {metric.title} differs by {show(each.median, 'fraction', 2)} in the median cell,"
                    f" and {each.close:,} of {each.cells:,} cells are within {CLOSE:.0%}."
                    + f" A known miss, shown apart below, affects {apart} of the {each.cells}."
                    * bool(apart)
                )
        if sentences:
            yield Paragraph(" ".join(sentences), f"Against the published data ({data.about.label}).")


def _row(number: int, judged: Judged, names_the_test: bool) -> list[str | Badge | Link]:
    result, test = judged.result, judged.result.deciding
    return [
        str(number),
        Link(result.claim.says, anchor(judged)),
        badge(judged),
        words(test.test.expect) if test and (test.decision or len(result.tests) == 1) else "",
        _measured(result, names_the_test),
        str(Badge(judged.published.verdict, _lean(judged.published))) if judged.published else "",
    ]


def _measured(result: ClaimResult, names_the_test: bool) -> str:
    if not (test := result.deciding):
        return "cannot be computed"
    if not test.decision and test.untested_for:
        return f"needs {', '.join(sorted(test.untested_for))}"
    if names_the_test and len(result.tests) > 1 and test.decision:
        return f"{show_value(test)}, in test {result.tests.index(test) + 1} of {len(result.tests)}"
    return show_value(test)
