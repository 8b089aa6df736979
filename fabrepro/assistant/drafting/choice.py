"""Stage 2: the building block and the Skills, or why there is none."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from fabrepro.assistant.calls import DATA, Attempt, list_of, one_of, record_of, shown
from fabrepro.assistant.domain import BY_HAND, CANNOT, TOO_VAGUE, Domain, Skill
from fabrepro.assistant.drafting.intent import Stop
from fabrepro.assistant.drafting.text import Text
from fabrepro.assistant.mentions import blocks_in, mentions_in
from fabrepro.assistant.phrases import is_ruled_out, key_of, phrases_in
from fabrepro.assistant.providers import Question


@dataclass(frozen=True)
class Choice:
    domain: Domain
    block: str
    skills: Sequence[Skill]


def limits_in(text: str, domains: Sequence[Domain]) -> list[str]:
    """Return what the text names that, according to a Skill, no block can express."""
    return _named(text, domains, [skill.limits for domain in domains for skill in domain.skills])


def by_hand_in(text: str, domains: Sequence[Domain]) -> list[str]:
    """Return what the text names that only a person may write into a study."""
    return _named(text, domains, [skill.by_hand for domain in domains for skill in domain.skills])


def _named(text: str, domains: Sequence[Domain], tables: Sequence[Mapping[str, str]]) -> list[str]:
    limits = {key_of(phrase): why for table in tables for phrase, why in table.items()}
    if not (matches := list(phrases_in(text, limits))):
        return []
    # net.ipv4.tcp_sack is a setting, though other sysctls are not.
    read = [m for d in domains for m in mentions_in(text, d, d.package.parameters) if m.is_plain]
    found = {
        key_of(match[0]): match[0]
        for match in matches
        if not (is_ruled_out(text, match.start()) or any(m.start <= match.start() < m.end for m in read))
    }
    return [f"{phrase}: {limits[key]}" for key, phrase in found.items() if key in limits]


def choose(text: Text, domains: Sequence[Domain], attempt: Attempt, ruled_out: Collection[str]) -> Choice:
    """Ask the model for a block and its Skills. Raise Stop if no block can run the text's experiment."""
    named = _domains_of(text.shown, domains)
    among = named or domains
    if text.is_request and (limits := limits_in(text.whole, among)):
        raise Stop(CANNOT, *limits)
    if text.is_request and (by_hand := by_hand_in(text.whole, among)):
        raise Stop(BY_HAND, *by_hand)
    blocks = {
        block: domain
        for domain in among
        for block in _blocks_for(text.shown, domain, text.is_request)
        if block not in ruled_out
    }
    # The others are kept out of the prompt too, since a small model chooses worse among many.
    unseen = {
        name for d in among for name, b in d.package.blocks.items() if b.only_for and name not in blocks
    }
    hints = _hint(text.shown, among, {*ruled_out, *unseen}, text.is_request)
    # Of a text that names what to run, code later asks what is still open.
    options = [*hints, *blocks, CANNOT] if named else [*hints, *blocks, TOO_VAGUE, CANNOT]
    skills = [skill.name for domain in among for skill in domain.skills]
    schema = record_of(block=one_of(*options), **({"skills": list_of(one_of(*skills), 3)} if skills else {}))
    examples = [
        (
            "\n".join([shown(request), *_said(_hint(request, among, (), True))]),
            json.dumps({"block": block, "skills": [skill.name]}),
        )
        for domain in among
        for skill in domain.skills
        for request, block, _ in skill.examples
        if block not in unseen
    ]
    prompt = attempt.prompt(text.shown, *_said(hints))
    answer = attempt.caller.ask(
        Question("choice", _system(among, unseen), prompt, schema, examples, 200, attempt.temperature)
    )
    offers = [f"{domain.name}: {domain.package.says}" for domain in domains]
    if answer["block"] == CANNOT:
        by_hand = [domain.package.by_hand for domain in among if domain.package.by_hand]
        raise Stop(CANNOT, "The model finds no building block for it. A draft can be of:", *offers, *by_hand)
    if answer["block"] == TOO_VAGUE:
        asks = [
            p.asks for domain in named for p in domain.package.parameters.values() if p.asks and not p.like
        ]
        raise Stop(
            "questions",
            "What should be run, under which conditions, and what should be measured?",
            *(asks or offers),
        )
    domain = blocks[answer["block"]]
    # Code knows which vocabulary the text uses. The model adds what only the sense calls for.
    used = {
        *answer.get("skills", ()),
        *(m.skill for m in mentions_in(text.shown, domain, domain.package.parameters)),
    }
    return Choice(domain, answer["block"], [skill for skill in domain.skills if skill.name in used])


def _blocks_for(text: str, domain: Domain, is_request: bool) -> list[str]:
    blocks, found = domain.package.blocks, _parameters_in(text, domain)
    called = [name for name, block in blocks.items() if found.intersection(block.only_for)]
    if is_request and len(called) > 1:
        raise Stop(BY_HAND, f"It needs the blocks {' and '.join(called)} at once. {domain.package.by_hand}")
    usual = [name for name, block in blocks.items() if not block.only_for]
    return called if is_request and called else usual + called


def _hint(text: str, domains: Sequence[Domain], ruled_out: Collection[str], is_request: bool) -> list[str]:
    """Return the block that the Skills' words point to, or else the first of a domain that is named."""
    named, found = _domains_of(text, domains), []
    for domain in named:
        blocks = _blocks_for(text, domain, is_request)
        found += [block for block in (*blocks_in(text, domain), *blocks) if block in blocks]
    return [block for block in found if block not in ruled_out][:1] if named else [TOO_VAGUE]


def _said(hints: Sequence[str]) -> list[str]:
    return [f"Its words suggest: {hint}" for hint in hints]


def _domains_of(text: str, domains: Sequence[Domain]) -> list[Domain]:
    found = [(domain, _parameters_in(text, domain)) for domain in domains]
    return [
        domain
        for domain, names in found
        if any(
            domain.package.parameters[name].asks and domain.package.parameters[name].words for name in names
        )
    ] or [
        domain
        for domain, names in found
        if names.intersection(domain.package.told_by) or any(phrases_in(text, domain.package.topics))
    ]


def _parameters_in(text: str, domain: Domain) -> set[str]:
    mentions = mentions_in(text, domain, domain.package.parameters)
    return {name for mention in mentions for each in mention.readings for name in each}


def _system(domains: Sequence[Domain], unseen: Collection[str]) -> str:
    blocks = [
        f"- {name}: {block.says}"
        for domain in domains
        for name, block in domain.package.blocks.items()
        if name not in unseen
    ]
    blocks += [
        f"- {TOO_VAGUE}: it does not say what to run",
        f"- {CANNOT}: it needs something that no block has",
    ]
    skills = [f"- {skill.name}: {skill.summary}" for domain in domains for skill in domain.skills]
    lines = ["Choose the block that can run the experiment in the text.", *blocks]
    if skills:
        lines += ["Also choose the Skills that would help.", *skills]
    return "\n".join([*lines, DATA])
