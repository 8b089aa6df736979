"""A comparison's first screen, and the section on its claims."""

from __future__ import annotations

from collections.abc import Iterator

from fabrepro.claims.reasons import show_value
from fabrepro.report.blocks import Badge, Block, Folded, Heading, Link, Paragraph, Table
from fabrepro.report.compare import largest
from fabrepro.report.compare.claims import CONTRADICT, OPPOSITE, SharedClaim
from fabrepro.report.compare.comparison import Comparison
from fabrepro.report.compare.records import letters
from fabrepro.report.sections import summary
from fabrepro.study.claim import describe
from fabrepro.text import count
from fabrepro.verdict import VERDICTS

# With more records than this, a column for each is too wide, and those with one verdict are listed together.
_MOST_COLUMNS = 4


def title(comparison: Comparison) -> str:
    titles = {summary.title(entry.findings) for entry in comparison.entries}
    return (f"{titles.pop()}: " if len(titles) == 1 else "") + f"{len(comparison.entries)} records compared"


def headline(comparison: Comparison) -> str:
    """Lead with the largest differences. Verdicts can be the same where the numbers are far apart."""
    parts = largest.sentence(comparison.gaps), _on_cells(comparison), _on_claims(comparison)
    return " ".join(filter(None, parts))


def records_table(comparison: Comparison) -> Table:
    rows: list[list[str | Badge]] = [
        [
            entry.label,
            entry.origin,
            f"{sum(run.is_valid for run in entry.findings.runs):,}",
            Badge(entry.findings.overall.verdict, entry.findings.overall.counts),
        ]
        for entry in comparison.entries
    ]
    return Table(["Record", "Origin", "Valid runs", "Overall"], rows)


def claims_table(comparison: Comparison) -> Table:
    entries, claims = comparison.entries, comparison.claims
    cells: list[list[str | Badge]]
    if len(entries) <= _MOST_COLUMNS:
        header = [entry.label for entry in entries]
        cells = [
            [summary.badge(each.verdicts[e]) if e in each.verdicts else "–" for e in entries]
            for each in claims
        ]
    else:
        header = [verdict.capitalize() for verdict in VERDICTS]
        cells = [[_records_with(each, verdict) for verdict in VERDICTS] for each in claims]
    rows: list[list[str | Badge | Link]] = [
        [Link(each.name, f"claim-{number}"), *verdicts, each.agreement]
        for number, (each, verdicts) in enumerate(zip(claims, cells, strict=True), 1)
    ]
    return Table(["Claim", *header, "The records"], rows)


def first_screen(comparison: Comparison) -> Iterator[Block]:
    yield Heading(1, title(comparison))
    yield Paragraph("Each record is judged on its own raw runs. Nothing is pooled.", tone="aside")
    yield Paragraph(headline(comparison), tone="headline")
    if (gaps := largest.table(comparison.gaps)).rows:
        yield gaps
    yield records_table(comparison)
    yield from (Paragraph(warning, tone="warning") for warning in comparison.warnings)
    if comparison.claims:
        yield claims_table(comparison)
        yield Paragraph(
            "Records contradict each other when one supports a claim and another refutes it, on the same"
            " cells. An undecided verdict contradicts nothing.",
            tone="aside",
        )


def claim_blocks(comparison: Comparison) -> Iterator[Block]:
    if comparison.claims:
        yield Heading(2, "Claims")
    for number, each in enumerate(comparison.claims, 1):
        yield Heading(3, f"{each.name}: {each.claim.says}", f"claim-{number}")
        tests = "; and ".join(map(describe, each.claim.tests))
        yield Paragraph(f"The test is that {tests}.", f"{each.agreement[0].upper()}{each.agreement[1:]}.")
        rows: list[list[str | Badge]] = [
            [entry.label, summary.badge(judged), show_value(judged.result.deciding), judged.reason.text]
            for entry, judged in each.verdicts.items()
        ]
        table = Table(["Record", "Verdict", "Estimate (95% interval)", "Reason"], rows)
        alike = len(rows) > _MOST_COLUMNS and len({j.result.verdict for j in each.verdicts.values()}) == 1
        yield Folded(f"The numbers for {len(rows)} records", [table]) if alike else table


def _records_with(claim: SharedClaim, verdict: str) -> str:
    """Each with its badge's note, so that an edited claim stays marked."""
    by_note: dict[str, str] = {}
    badges = {entry: summary.badge(judged) for entry, judged in claim.verdicts.items()}
    for note in dict.fromkeys(badge.note for badge in badges.values() if badge.verdict == verdict):
        by_note[note] = letters([entry for entry, badge in badges.items() if badge == Badge(verdict, note)])
    return "; ".join(which + f" ({note})" * bool(note) for note, which in by_note.items()) or "–"


def _on_claims(comparison: Comparison) -> str:
    shared = [each for each in comparison.claims if len(each.verdicts) > 1]
    if not shared:
        return "The records share no claim."
    against, opposite = ([c.name for c in shared if c.agreement == kind] for kind in (CONTRADICT, OPPOSITE))
    decided = [sum(j.result.verdict != "undecided" for j in each.verdicts.values()) for each in shared]
    claims = count(len(shared), "shared claim")
    if against:
        text = f"The records contradict each other on {len(against)} of {claims}: {', '.join(against)}."
    else:
        alike = sum(len({j.result.verdict for j in each.verdicts.values()}) == 1 for each in shared)
        text = f"The verdicts differ on {len(shared) - alike or 'none'} of {claims}"
        if alike == len(shared) and any(gap.factor >= largest.WIDE for gap in comparison.gaps):
            text = f"The verdicts on the {claims} do not show these differences"
        text += "."
    if opposite:
        text += f" They give opposite verdicts, but on other cells, on {', '.join(opposite)}."
    if unknown := sum(number < 2 for number in decided):
        text += f" On {count(unknown, 'claim')}, fewer than two records decide."
    return text


def _on_cells(comparison: Comparison) -> str:
    if not comparison.contrasts:
        return (
            "Their shared cells have no metric to compare."
            if comparison.share_cells
            else "They share no cell."
        )
    parts = []
    for metric in dict.fromkeys(contrast.metric for contrast in comparison.contrasts):
        own = [contrast for contrast in comparison.contrasts if contrast.metric == metric]
        sure, maybe, rest = (
            sum(contrast.count(*findings) for contrast in own)
            for findings in (["different"], ["possibly different"], ["no clear difference", "identical"])
        )
        if judged := sure + maybe + rest:
            unjudged = sum(len(contrast.cells) for contrast in own) - judged
            part = f"{metric.title} in {sure + maybe:,} of {judged:,}"
            if maybe:
                part += f" ({maybe:,} only possibly)"
            if unjudged:
                part += f", with {unjudged:,} not judged"
            parts.append(part)
    if not parts:
        return "No shared cell has enough independent, valid repeats to test a difference."
    return f"Cells that differ by more than their repeats vary: {'; '.join(parts)}."
