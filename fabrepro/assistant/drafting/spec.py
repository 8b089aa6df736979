"""spec.md: the draft as its reviewer should read it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from fabrepro.assistant.drafting.artifact import Artifact
from fabrepro.assistant.drafting.draft import Draft
from fabrepro.assistant.drafting.text import Ambiguity, Text
from fabrepro.report.blocks import Block, Code, Heading, Items, Paragraph, Table, capital, to_markdown
from fabrepro.report.sections.assessment import use_table
from fabrepro.study.claim import describe_test
from fabrepro.study.load import Source, Use, pipelines


def spec(
    draft: Draft,
    text: Text,
    ambiguities: Sequence[Ambiguity],
    artifact: Artifact | None,
    cost: str,
    use: Sequence[Use],
) -> str:
    """Return the text of spec.md. `cost` is what `plan` prints."""
    package, intent, source = draft.choice.domain.package, draft.intent, draft.source
    skills = ", ".join(skill.name for skill in draft.choice.skills) or "none"
    read = ""
    if text.shown != text.whole:
        read = f" The model saw {len(text.shown):,} of its {len(text.whole):,} characters."
    blocks: list[Block] = [
        Heading(1, f"Specification: {intent.title}"),
        Paragraph(
            f"A model read the text, and code made study.yaml from its"
            f" reading.{read} It may have misread. This page"
            " describes the study as drafted, and does not follow your edits.",
            tone="warning",
        ),
        Paragraph(
            f"{package.blocks[intent.block].says}. Skills: {skills}.",
            f"Block {intent.block}, of {intent.domain}:",
        ),
        Heading(2, "Settings"),
        Table(
            ["Parameter", "Values", "Quoted from the text", "Assumed"],
            [
                [package.parameters[s.name].says, ", ".join(s.values), "; ".join(s.quotes), s.assumed]
                for s in intent.settings
            ],
        ),
        Heading(2, "Claims"),
        *_claims(source),
        Heading(2, "Assumptions"),
        Items(list(_assumptions(draft, source)) or ["None."]),
        Heading(2, "Open questions"),
        Items([*draft.open_questions, *map(_ambiguity, ambiguities)] or ["None."]),
        Heading(2, "Topology"),
        Paragraph(f"{_in_words(source.study.topology or {})}."),
        *_workload(source),
        Heading(2, "Environment"),
        Paragraph(package.environment),
        Heading(2, "Steps"),
        Items([*package.steps, "Judge each claim on its 95% intervals, and write the report."]),
        Heading(2, "Data dependencies"),
        Items(_data(source) or ["None. Every figure is measured."]),
        Heading(2, "Expected outputs"),
        Paragraph("A record with the raw runs, runs.csv, verdicts.json, the figures and report.html."),
        Heading(2, "Cost in time and resources"),
        Code(cost),
        Heading(2, "The artifact"),
        *_practices(artifact),
        Heading(2, "Model use"),
        use_table({"draft": use}),
    ]
    return to_markdown(blocks)


def _workload(source: Source) -> Iterator[Block]:
    if source.study.workload:
        yield Heading(2, "Workload")
        yield Paragraph(f"{_in_words(source.study.workload)}.")


def _in_words(node: object) -> str:
    if isinstance(node, dict):
        return ", ".join(
            f"{key} ({_in_words(value)})" if isinstance(value, dict | list) else f"{key} {value}"
            for key, value in node.items()
        )
    return "; ".join(map(_in_words, node)) if isinstance(node, list) else str(node)


def _claims(source: Source) -> Iterator[Block]:
    rows = [
        [
            claim.says,
            "; ".join(map(describe_test, claim.tests)) or "untestable",
            claim.basis,
            claim.cites or claim.second_hand,
        ]
        for claim in source.study.claims
    ]
    yield (
        Table(["Claim", "Test", "Threshold", "From"], rows)
        if rows
        else Paragraph("None. The study only measures.")
    )


def _assumptions(draft: Draft, source: Source) -> Iterator[str]:
    parameters = draft.choice.domain.package.parameters
    for each in (each for each in draft.intent.settings if each.assumed):
        yield f"{capital(parameters[each.name].says)} {', '.join(each.values)}: {each.assumed}."
    for claim in (claim for claim in source.study.claims if claim.basis == "assumed" and claim.because):
        yield f"The threshold of {claim.id}: {claim.because}"
    if draft.intent.claims:
        yield "Each claim must hold in all its cells."


def _ambiguity(each: Ambiguity) -> str:
    return (
        f'The model finds "{each.phrase}" ambiguous:'
        f" {'; or '.join(each.readings)}. It suggests: {each.rewrite}"
    )


def _data(source: Source) -> list[str]:
    data = [data for pipeline in pipelines(source)[:1] for data in pipeline.data.values()]
    return [
        f"{each.label}, from {each.geo or each.repository or each.url}"
        + (" (optional)" if each.optional else "")
        for each in data
    ]


def _practices(artifact: Artifact | None) -> Iterator[Block]:
    if not artifact:
        yield Paragraph("None was given. --artifact names its folder.")
        return
    rows = [
        [
            practice,
            "yes" if all(signs) else "in part" if any(signs) else "none found",
            ", ".join(filter(None, signs)),
        ]
        for practice, signs in artifact.practices.items()
    ]
    yield Paragraph(
        "Code looked at the files' names and the README. A sign is no proof that the practice is met in full."
    )
    yield Table(["Good practice", "Signs", "Such as"], rows)
