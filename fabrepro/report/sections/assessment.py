"""Show the conclusions in words, people's own judgements, and what language models were used for."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from fabrepro.claims.findings import Findings, JudgedClaim
from fabrepro.core.text import one_line
from fabrepro.record.assessment import Opinion, Worded
from fabrepro.report.blocks import Badge, Block, Heading, Paragraph, Table, aside, without_empty_columns
from fabrepro.report.llm_text_check import DOUBTS, VERDICTS, VerdictFacts, facts_of, why_rejected
from fabrepro.report.sections.summary import badge
from fabrepro.study.load import Use


def blocks(findings: Findings) -> Iterator[Block]:
    """Yield the conclusions, if a model has worded any or a person has judged any."""
    if findings.claims and (findings.assessment.worded or findings.assessment.opinions):
        yield Heading(2, "Conclusions")
        yield conclusions(findings)
        yield aside(
            "Code computed each verdict. Nothing that a model or a person writes here can change one."
        )


def conclusions(findings: Findings) -> Table:
    """Return a table of each claim's verdict, in words, with any doubts and people's judgements."""
    header = ["Claim", "Computed verdict", "In words", "Worded by", "For a person to check"]
    rows = [_conclusion(judged, findings) for judged in findings.claims]
    return without_empty_columns([*header, "People's judgements"], rows)


def model_use(findings: Findings) -> Iterator[Block]:
    """Yield who approved a drafted study, and the calls to language models, if there were any."""
    approval = findings.manifest.approval
    use = {"draft": approval.use if approval else [], **findings.assessment.use}
    if approval or any(use.values()):
        yield Heading(2, "Model use and approval" if any(use.values()) else "Approval")
    if approval:
        checksum = f"Its content had the SHA-256 {approval.sha256}."
        yield Paragraph(f"{approval.by} approved the study at {approval.at}. {checksum}")
    if any(use.values()):
        yield use_table(use)


def use_table(use: Mapping[str, Sequence[Use]]) -> Table:
    """Return a table of the calls, tokens, time and cost, with a row for each command and model."""
    rows = []
    for command, all_calls in use.items():
        for model in dict.fromkeys(call.model for call in all_calls):
            calls = [call for call in all_calls if call.model == model]
            tokens_in = _total([call.input_tokens for call in calls], "{:,.0f}")
            tokens_out = _total([call.output_tokens for call in calls], "{:,.0f}")
            time = f"{sum(call.seconds for call in calls):,.1f} s"
            cost = _total([call.cost_usd for call in calls], "${:.4f}")
            rows.append([command, model, str(len(calls)), tokens_in, tokens_out, time, cost])
    return Table(["Command", "Model", "Calls", "Tokens in", "Tokens out", "Time", "Cost"], rows)


def _total(values: Sequence[float | None], form: str) -> str:
    return "unknown" if None in values else form.format(sum(filter(None, values)))


def _conclusion(judged: JudgedClaim, findings: Findings) -> list[str | Badge]:
    """Return a claim's row, with the model's sentence if it passes the check, and otherwise one from code."""
    claim_id = judged.result.claim.id
    facts = facts_of(judged, findings)
    worded = findings.assessment.worded.get(claim_id)
    if not worded:
        sentence, author = facts.plain, ""
    elif fault := why_rejected(worded, facts):
        sentence, author = facts.plain, f"code; the model's wording was set aside, because {fault}"
    else:
        sentence, author = one_line(worded.sentence), "the model"
    flags = " ".join(_flags(worded, facts)) if worded and worded.evidence == facts.id else ""
    opinions = [_opinion(given, facts) for given in findings.assessment.opinions if given.claim == claim_id]
    return [facts.says, badge(judged), sentence, author, flags, " ".join(opinions)]


def _flags(worded: Worded, facts: VerdictFacts) -> Iterator[str]:
    """Yield the model's doubts in fixed words, since its own words could say anything."""
    if worded.verdict in VERDICTS and worded.verdict != facts.verdict:
        yield "The model disagrees with the verdict."
    if worded.doubt in DOUBTS:
        yield f"The model thinks that {DOUBTS[worded.doubt]}."


def _opinion(opinion: Opinion, facts: VerdictFacts) -> str:
    text = f"{opinion.by}, {opinion.at[:10]}: {opinion.verdict}. {opinion.because.rstrip('.')}."
    return text if opinion.evidence == facts.id else f"{text} (The evidence has changed since.)"
