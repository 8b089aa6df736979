"""Stage 3, first half: the model says what each phrase is, and code reads its values."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence

from fabrepro.assistant.calls import DATA, Attempt, BadReply, one_of, record_of, shown
from fabrepro.assistant.domain import Parameter
from fabrepro.assistant.drafting.choice import Choice
from fabrepro.assistant.drafting.intent import DEFAULT, Stop
from fabrepro.assistant.drafting.text import Text
from fabrepro.assistant.phrases import Mention
from fabrepro.assistant.providers import Question
from fabrepro.study.model import Asked
from fabrepro.study.units import Quantity, parse_value

UNUSED = "unused"
_MAX_PHRASES = 60
_SYSTEM = (
    "The text describes an experiment. For each listed phrase, say which"
    " of the experiment's parameters it sets. Say"
    f' "{UNUSED}" only if the text rules the phrase out, or if it is a'
    f" result or belongs to other work. {DATA}"
)
_EXAMPLES = [
    (
        shown("Does ext4 beat XFS with 4 writers on a 2 GB file?")
        + "\nPhrases:\next4: filesystem?\nxfs: filesystem?\n4: writers?\n2_gb: size?",
        json.dumps({"ext4": "filesystem", "xfs": "filesystem", "4": "writers", "2_gb": "size"}),
    ),
    (
        shown("Time Btrfs, not ZFS, on a slow disk for 5 min. My last try took 3 h.")
        + (
            "\nPhrases:\nbtrfs: filesystem?\nzfs: filesystem?\nslow_disk:"
            " speed?\n5_min: duration?\n3_h: duration?"
        ),
        json.dumps(
            {"btrfs": "filesystem", "zfs": UNUSED, "slow_disk": "speed", "5_min": "duration", "3_h": UNUSED}
        ),
    ),
]
Taken = list[tuple[Mention, Mapping[str, tuple[str, ...]]]]


def take(text: Text, mentions: Sequence[Mention], choice: Choice, attempt: Attempt) -> Taken:
    """Return the phrases that are settings, each with its reading."""
    parameters = choice.domain.parameters_of(choice.block)
    # A rule may yet assume these.
    later = {name for rule in choice.domain.package.rules for name in rule.values}
    if asks := list(
        _unanswered({n: p for n, p in parameters.items() if n not in later}, _keyed(mentions).values())
    ):
        raise Stop("questions", *asks)
    # A document also speaks of other work, and of things in passing.
    plain: Taken = [(m, m.readings[0]) for m in mentions if m.is_plain and m.readings and text.is_request]
    phrases = _keyed([m for m in mentions if not (m.is_plain and (text.is_request or m.is_assumed))])
    if not phrases:
        return plain
    options = {
        key: {" and ".join(each): each for each in mention.readings} for key, mention in phrases.items()
    }
    lines = [f"{key}: {' or '.join(own)}?" for key, own in options.items()]
    offered = {name for mention in phrases.values() for each in mention.readings for name in each}
    about = [
        f"- {name}: {p.says}" for name, p in parameters.items() if p.asks or p.default or name in offered
    ]
    advice = [paragraph for skill in choice.skills for paragraph in skill.paragraphs[1:]]
    schema = record_of(**{key: one_of(*own, UNUSED) for key, own in options.items()})
    prompt = "\n".join(["Parameters:", *about, *advice, attempt.prompt(text.shown, "Phrases:", *lines)])
    question = Question(
        "settings", _SYSTEM, prompt, schema, _EXAMPLES, 200 + 30 * len(lines), attempt.temperature
    )
    answer = attempt.caller.ask(question)
    return plain + [(phrases[key], own[answer[key]]) for key, own in options.items() if answer[key] != UNUSED]


def require_asked(
    settings: Sequence[Asked], mentions: Sequence[Mention], parameters: Mapping[str, Parameter]
) -> None:
    """Raise Stop or BadReply if a parameter that the study needs has no value."""
    lacking = {n: p for n, p in parameters.items() if p.asks and n not in (each.name for each in settings)}
    if asks := list(_unanswered(lacking, mentions)):
        raise Stop("questions", *asks)
    if lacking:
        raise BadReply(f"no phrase was taken as {next(iter(lacking))}, which the study needs.")


def settings_of(taken: Taken, parameters: Mapping[str, Parameter]) -> list[Asked]:
    """Return each parameter's values, from the phrases that were taken or from its default."""
    found = []
    for name, parameter in parameters.items():
        own = [(mention, reading[name]) for mention, reading in taken if name in reading]
        # A stated quantity overrules a suggested one, and "BBR" may be short for a version that is named.
        stated = [each for each in own if not each[0].is_assumed]
        if stated:
            named = [mention.quote.lower() for mention, _ in stated]
            own = [
                e
                for e in own
                if e in stated or (parameter.words and not any(e[0].quote.lower() in n for n in named))
            ]
        if not own:
            if parameter.default and not parameter.asks:
                found.append(Asked(name=name, values=parameter.default, assumed=DEFAULT))
            continue
        spelt = (_spelt(value, parameter) for _, values in own for value in values)
        values = {parse_value(value): value for value in spelt}
        if parameter.is_single and len(values) > 1:
            raise BadReply(f"{name} takes one value, and got {', '.join(values.values())}.")
        guessed = dict.fromkeys(
            f"{f'the Skill {m.skill}' if m.skill else 'code'} reads '{m.quote}' as {', '.join(v)}"
            for m, v in own
            if m.is_assumed
        )
        order = (
            values
            if parameter.words
            else sorted(values, key=lambda v: (v.kind, v.value) if isinstance(v, Quantity) else ("", 0))
        )
        quotes = tuple(dict.fromkeys(mention.quote for mention, _ in own))
        found.append(
            Asked(
                name=name, values=tuple(values[v] for v in order), quotes=quotes, assumed="; ".join(guessed)
            )
        )
    return found


def _unanswered(parameters: Mapping[str, Parameter], phrases: Collection[Mention]) -> Iterator[str]:
    """Yield the question of each parameter that no phrase can set. One phrase cannot set both of a pair."""
    for name, parameter in parameters.items():
        own = [each for each in phrases if any({name, parameter.like} & r.keys() for r in each.readings)]
        if parameter.asks and len(own) < 1 + bool(parameter.like):
            yield parameter.asks


def _spelt(value: str, parameter: Parameter) -> str:
    amount = parse_value(value)
    return f"{amount.value:g}" if parameter.as_number and isinstance(amount, Quantity) else value


def _keyed(mentions: Sequence[Mention]) -> dict[str, Mention]:
    """Return each phrase once, under a key that any server accepts. Of very many, keep the commonest."""
    alike = {(m.quote.lower(), str(m.readings)): m for m in reversed(mentions) if m.readings}
    counts = Counter((m.quote.lower(), str(m.readings)) for m in mentions if m.readings)
    keyed: dict[str, Mention] = {}
    for mention in sorted(
        (alike[kind] for kind, _ in counts.most_common(_MAX_PHRASES)), key=lambda m: m.start
    ):
        key = (
            re.sub(r"[^a-z0-9.]+", "_", mention.quote.lower().replace("%", " percent")).strip("_")[:55]
            or "it"
        )
        keyed[f"{key}_{len(keyed)}" if key in keyed else key] = mention
    return keyed
