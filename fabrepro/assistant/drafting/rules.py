"""What some settings call for: a domain's rules, and runs without a thing whose effect is asked."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from fabrepro.assistant.domain import BY_HAND, TERM, Parameter, Rule
from fabrepro.assistant.drafting.choice import Choice
from fabrepro.assistant.drafting.intent import DEFAULT, Stop
from fabrepro.assistant.drafting.settings import Taken
from fabrepro.assistant.drafting.text import Text
from fabrepro.assistant.mentions import blocks_in, measures_in
from fabrepro.assistant.phrases import Mention, is_ruled_out, phrases_in, without
from fabrepro.study.model import Asked
from fabrepro.study.units import Quantity, parse_value

_ASKING = r"\b(?:do|does|will|would|can|whether|if|that)\b"
_CLAUSE = rf"((?:(?![,;:?!]|\. |{_ASKING}).)+?)"
_VERB = r"\b(?:help|hurt|harm|matter|affect|reduce|cut|improve|increase|decrease|raise|worsen|degrade|fix)"
# In "does the goodput of 4 flows increase with the buffer" the flows are no cause.
_ACTS = r"\b(?!(?<=ease) (?:with|as|when)\b)"
# The group is what has the effect.
_CAUSES = (
    rf"{_ASKING}{_CLAUSE}{_VERB}{_ACTS}",
    rf"{_CLAUSE}{_VERB}e?s{_ACTS}(?! with| as| when)",
    rf"\b(?:effects?|impact|benefits?|cost|gain) (?:of|from) {_CLAUSE}(?:\b(?:on|with|for)\b|[,;?!]|$)",
    r"\bwith (?:and|or) without ((?:an? )?\S+)",
    rf"\bwith {_CLAUSE}\b(?:than|and|or|vs\.?|versus) without\b(?= ?(?:it\b|them\b|[,.;?!]|$))",
)


@dataclass
class Ruled:
    settings: list[Asked]
    # For the reviewer.
    notes: list[str] = field(default_factory=list)
    allows_claims: bool = True


def apply_rules(text: Text, mentions: Sequence[Mention], settings: Sequence[Asked], choice: Choice) -> Ruled:
    """Apply the rules in order, so that each sees what earlier ones assumed. They never stop a document."""
    domain, parameters = choice.domain, choice.domain.parameters_of(choice.block)
    found, ruled = {each.name: each for each in settings}, Ruled([])
    named = {*measures_in(text.shown, domain), *blocks_in(text.shown, domain)}
    words = without(text.shown, domain.package.idioms)
    # What a study must have is not assumed where the text spoke of it, if only to rule it out.
    spoken = {name for mention in mentions for each in mention.readings for name in each}
    has_ruled_out = any(not (mention.readings or mention.amounts) for mention in mentions)
    stops: dict[str, list[str]] = {"by hand": [], "ask": []}
    for rule in domain.package.rules:
        if not (_applies(rule, found, named) and _is_said(rule, words, text.is_request)):
            continue
        for name, values in rule.values.items():
            is_open = name in parameters and not _is_given(found.get(name))
            if is_open and not (parameters[name].asks and (name in spoken or has_ruled_out)):
                found[name] = Asked(name=name, values=values, assumed=rule.says)
        if rule.does != "assume":
            (stops if text.is_request else {}).get(rule.does, ruled.notes).append(rule.says)
        ruled.allows_claims &= rule.does != "no claim"
    if any(stops.values()):
        kind, lines = (BY_HAND, stops["by hand"]) if stops["by hand"] else ("questions", stops["ask"])
        raise Stop(kind, *dict.fromkeys(lines))
    ruled.settings = [found[name] for name in parameters if name in found]
    return ruled


def _applies(rule: Rule, settings: Mapping[str, Asked], named: Collection[str]) -> bool:
    when, also, unless = (
        any(_holds(term, settings, named) for term in terms) for terms in (rule.when, rule.also, rule.unless)
    )
    return (when or not rule.when) and (also or not rule.also) and not unless


def _is_said(rule: Rule, text: str, is_request: bool) -> bool:
    matches = list(phrases_in(text, rule.phrases))
    for pattern in rule.patterns if is_request else ():
        matches += re.finditer(pattern, text, re.IGNORECASE)
    return not (rule.phrases or rule.patterns) or any(
        not (is_ruled_out(text, match.start()) or re.search(r"(?i)\bno $", text[: match.start()][-4:]))
        for match in matches
    )


def _holds(text: str, settings: Mapping[str, Asked], named: Collection[str]) -> bool:
    term = TERM.fullmatch(text)
    assert term
    if not ((setting := settings.get(term["name"])) and _is_given(setting)):
        return term["name"] in named and not term["several"]
    values, wanted = list(map(parse_value, setting.values)), parse_value(term["value"] or "")
    if term["sign"] == "<=" and isinstance(wanted, Quantity):
        return all(isinstance(value, Quantity) and value.value <= wanted.value for value in values)
    return len(values) > bool(term["several"]) and (wanted in values or not term["sign"])


def _is_given(setting: Asked | None) -> bool:
    return bool(setting and setting.assumed != DEFAULT)


def with_baselines(
    request: str, settings: Sequence[Asked], taken: Taken, parameters: Mapping[str, Parameter]
) -> Iterator[Asked]:
    """Yield the settings, with a baseline value added to each one whose effect the request asks for."""
    spans = [found.span(1) for form in _CAUSES for found in re.finditer(form, request, re.IGNORECASE)]
    causes = {
        name
        for mention, reading in taken
        for name in reading
        if any(start < mention.end and mention.start < end for start, end in spans)
    }
    # Of a pair, each is the other's comparison.
    causes -= {each.like for each in parameters.values()}
    for each in settings:
        parameter, given = parameters[each.name], list(map(parse_value, each.values))
        # Several quantities show a trend by themselves, but "does PIE or CAKE help" needs a FIFO.
        is_alone = each.name in causes and (len(given) == 1 or bool(parameter.words))
        more = [value for value in parameter.baseline if parse_value(value) not in given]
        if is_alone and more:
            why = [each.assumed, f"{', '.join(more)} is added, to show the effect"]
            yield each.model_copy(
                update={"values": (*more, *each.values), "assumed": "; ".join(filter(None, why))}
            )
        else:
            yield each
