"""The conclusions in words, people's own judgements, and what models were used for."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from fabrepro.claims.findings import Findings, Judged
from fabrepro.record.assessment import Opinion, Worded
from fabrepro.report.blocks import Badge, Block, Heading, Paragraph, Table
from fabrepro.report.llm_text_check import DOUBTS, VERDICTS, VerdictFacts, facts_of, fault_in
from fabrepro.report.sections.summary import badge
from fabrepro.study.load import Use


def conclusions(findings: Findings) -> Table:
    rows = [_row(judged, findings) for judged in findings.claims]
    header = [
        "Claim",
        "Computed verdict",
        "In words",
        "Worded by",
        "For a person to check",
        "People's judgements",
    ]
    kept = [index for index in range(len(header)) if any(row[index] for row in rows)]
    return Table([header[index] for index in kept], [[row[index] for index in kept] for row in rows])


def blocks(findings: Findings) -> Iterator[Block]:
    if findings.claims and (findings.assessment.worded or findings.assessment.opinions):
        yield Heading(2, "Conclusions")
        yield conclusions(findings)
        yield Paragraph(
            "Code computed each verdict. No wording, flag or judgement changes one.", tone="aside"
        )


def model_use(findings: Findings) -> Iterator[Block]:
    approval = findings.manifest.approval
    use = {"draft": approval.use if approval else [], **findings.assessment.use}
    if approval or any(use.values()):
        yield Heading(2, "Model use and approval" if any(use.values()) else "Approval")
    if approval:
        yield Paragraph(
            f"{approval.by} approved the study at {approval.at}. Its"
            f" content had the SHA-256 {approval.sha256}."
        )
    if any(use.values()):
        yield use_table(use)


def use_table(use: Mapping[str, Sequence[Use]]) -> Table:
    rows = []
    for command, calls in use.items():
        for model in dict.fromkeys(call.model for call in calls):
            own = [call for call in calls if call.model == model]
            tokens = [
                _total([getattr(call, kind) for call in own], "{:,.0f}")
                for kind in ("input_tokens", "output_tokens")
            ]
            seconds, cost = (
                sum(call.seconds for call in own),
                _total([call.cost_usd for call in own], "${:.4f}"),
            )
            rows.append([command, model, str(len(own)), *tokens, f"{seconds:,.1f} s", cost])
    return Table(["Command", "Model", "Calls", "Tokens in", "Tokens out", "Time", "Cost"], rows)


def _total(values: Sequence[float | None], form: str) -> str:
    return "unknown" if None in values else form.format(sum(filter(None, values)))


def _row(judged: Judged, findings: Findings) -> list[str | Badge]:
    name, facts = judged.result.claim.id, facts_of(judged, findings)
    worded = findings.assessment.worded.get(name)
    fault = fault_in(worded, facts) if worded else ""
    by = (
        ""
        if not worded
        else f"code; the model's wording was set aside, since {fault}"
        if fault
        else "the model"
    )
    sentence = " ".join(worded.sentence.split()) if worded and not fault else facts.plain
    opinions = " ".join(_opinion(each, facts) for each in findings.assessment.opinions if each.claim == name)
    return [facts.says, badge(judged), sentence, by, _flag(worded, facts) if worded else "", opinions]


def _flag(worded: Worded, facts: VerdictFacts) -> str:
    """In fixed words, since a model's own could carry anything."""
    if worded.evidence != facts.id:
        return ""
    flags = ["The model disagrees with the verdict."] * (
        worded.verdict in VERDICTS and worded.verdict != facts.verdict
    )
    return " ".join(
        flags + ([f"The model thinks that {DOUBTS[worded.doubt]}."] if worded.doubt in DOUBTS else [])
    )


def _opinion(opinion: Opinion, facts: VerdictFacts) -> str:
    stale = " (The evidence has changed since.)" * (opinion.evidence != facts.id)
    return f"{opinion.by}, {opinion.at[:10]}: {opinion.verdict}. {opinion.because.rstrip('.')}.{stale}"
