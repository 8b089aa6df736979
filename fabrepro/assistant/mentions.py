"""The phrases of a text that could give a parameter its value. Code finds them, so each is a true quote."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from fabrepro.assistant.domain import BLOCK, MEASURE, OFF, ON, Domain, Entry, Parameter
from fabrepro.assistant.phrases import Amounts, Mention, amounts_in, is_ruled_out, key_of, phrases_in, without

_CHANGES = re.compile(
    r"(?i)\b((drop|fall|jump|step|cut|switch|grow|shrink|climb|lower|go)(e?s|ped|ed|ping|ing)?"
    r"|(ris|rais|chang|increas|decreas|reduc|throttl|halv|doubl)(e|es|ed|ing))\b"
)
_FULL_STOP = re.compile(r"[.?!] ")
# Of a sentence, in letters.
_LONGEST = 600
# It may change again, or only for a while.
_GOES_ON = re.compile(
    r"(?i)\b(back|again|recovers?|restored|returns?|until|then|gradually|for \w+ ?(s|sec\w*))\b"
)
_VERB = r" (?:is |are )?(?:turned |switched |set to )?"
_OFF, _ON = "(?:off|disabled)", "(?:on|enabled)"
_OR = r"(?:/|,? (?:and|or|vs\.?|versus|than) (?:then |with it )?)"
# In "ECN on a slow link" it is a preposition.
_AT_AN_END = r"(?= ?(?:[,.;:?!)]|$|(?:and|or|with|at|in|for|over|than|vs|versus|but)\b))"
# The words before its name, those after it, and the values. The first that fits holds.
_FORMS = (
    (r"with (?:and|or|vs\.?|versus) without |without (?:and|or) with ", "", (OFF, ON)),
    ("", rf"{_VERB}(?:{_ON}{_OR}{_OFF}|{_OFF}{_OR}{_ON})\b", (OFF, ON)),
    ("", rf"{_VERB}{_OFF}\b|(?: ?= ?| set to )0\b", (OFF,)),
    (r"without |no |non-|disabl\w+ |(?:turn|switch)\w* off ", "", (OFF,)),
    ("", rf"{_VERB}(?:enabled\b|on{_AT_AN_END})| (?:turned|switched) on\b|(?: ?= ?| set to )1\b", (ON,)),
    # "With SACK and timestamps off" may be said of both.
    (
        r"with |using |enabl\w+ |(?:turn|switch)\w* on ",
        rf"(?!(?:,| and| or) [^.?!]{{0,40}}\b{_OFF}\b)",
        (ON,),
    ),
)
EVERY_STAGE = "all"
_BOUND = re.compile(
    r"(?i)\b(at least|at most|above|below|over|under|more than"
    r"|less than|better than|exceeds?|within|reach(es)?)"
    r" (about |roughly )?$|[<>≤≥]=? ?$"
)
# A quantity's noun is not looked for beyond these.
_BREAK = r"(?i)[,;.?!()\d]|\b(?:and|or|with|at|on|over|under|in|vs|versus|against|than)\b"


def with_changes(text: str, numbers: Sequence[Mention], parameters: Mapping[str, Parameter]) -> list[Mention]:
    """Read the quantities of a change in mid-run. A time that belongs to no change is marked unclear."""
    if not (name := next((name for name, each in parameters.items() if each.is_moment), None)):
        return list(numbers)
    moments = [each for each in numbers if _is_moment(text, each, parameters[name])]
    read = {each.start: replace(each, readings=(), is_unclear=True) for each in moments}
    if len(moments) == 1 and (moment := moments[0]).amounts:
        start, end = _sentence_of(text, moment)
        changed = [
            replace(each, readings=(reading,), is_plain=True, is_unclear=False)
            for each in numbers
            if start <= each.start < end and each is not moment
            if (reading := _change(text[start : each.start], each, parameters))
        ]
        if changed and not _GOES_ON.search(text[changed[0].start : end]):
            changed.append(replace(moment, readings=({name: moment.amounts.values},), is_plain=True))
            read = {each.start: each for each in changed}
    return [read.get(each.start, each) for each in numbers]


def _sentence_of(text: str, mention: Mention) -> tuple[int, int]:
    near = max(0, mention.start - _LONGEST), min(len(text), mention.end + _LONGEST)
    ends = [*near, *(found.end() for found in _FULL_STOP.finditer(text, *near))]
    return max(at for at in ends if at <= mention.start), min(at for at in ends if at >= mention.end)


def _is_moment(text: str, mention: Mention, parameter: Parameter) -> bool:
    if not (mention.amounts and mention.amounts.kind == "time"):
        return False
    if not all(map(parameter.takes, mention.amounts.values)):
        return False
    lead, rest = text[max(0, mention.start - 40) : mention.start], text[mention.end :]
    if re.search(r"(?i)\bafter $|\bt ?= ?$", lead) or re.match(r"(?i) (into|later|in[,.])", rest):
        return not re.search(r"(?i)\b(stop|end)\w* (\w+ ){0,2}after $", lead)
    # "At 20 s per run" and "at 1 s RTT" are no moments.
    start, end = _sentence_of(text, mention)
    is_at = re.search(r"(?i)\bat $", lead) and not re.match(r"(?i) (per|each|an?|of|rtt|round|runs?)\b", rest)
    return bool(is_at and _CHANGES.search(text[start:end]))


def _change(lead: str, mention: Mention, parameters: Mapping[str, Parameter]) -> dict[str, tuple[str, ...]]:
    """Read a change only if its parameter is named just before, since a goodput may fall too."""
    values, words = mention.amounts.values if mention.amounts else (), " ".join(lead.split()[-5:])
    is_span = len(values) == 2 and " to " in mention.quote and words.lower().endswith(" from")
    if not (_CHANGES.search(words) and (is_span or (len(values) == 1 and words.lower().endswith(" to")))):
        return {}
    subject = _CHANGES.sub("", re.split(r"(?i)\b(?:goodput|throughput|queue\w*)\b.*", words)[0])
    for name, each in parameters.items():
        first = parameters.get(each.later or "")
        if first and all(map(each.takes, values)) and any(phrases_in(subject, (*first.nouns, *each.nouns))):
            return {**({each.later or "": values[:1]} if is_span else {}), name: values[-1:]}
    return {}


def switches_in(text: str, parameters: Mapping[str, Parameter]) -> Iterator[Mention]:
    """Yield each setting that the text turns off or on. Where it does not say which, both are run."""
    for name, parameter in parameters.items():
        for match in phrases_in(text, parameter.nouns) if parameter.is_switch else ():
            yield _read(text, match, name)


def _read(text: str, match: re.Match[str], name: str) -> Mention:
    lead, rest = text[max(0, match.start() - 40) : match.start()], text[match.end() : match.end() + 80]
    for before, after, values in _FORMS:
        first = re.search(rf"(?i)\b(?:{before})(?:the |TCP )?$" if before else "$", lead)
        if first and (last := re.match(f"(?i){after}", rest)):
            quote = first[0] + match[0] + last[0]
            return Mention(match.start() - len(first[0]), quote, ({name: values},), is_plain=True)
    return Mention(match.start(), match[0], ({name: (OFF, ON)},), is_assumed=True, is_plain=True)


def measures_in(text: str, domain: Domain, loosely: bool = False) -> list[str]:
    """Return the measures that the text names. `loosely` adds those that a word only suggests."""
    measures, text = domain.package.measures, without(text, domain.package.idioms)
    named: dict[str, tuple[str, ...]] = {
        name.replace("_", " "): (name,) for name, each in measures.items() if not each.is_common
    }
    entries = _entries(domain, MEASURE)
    named |= {key_of(e.phrase): e.values for e in entries}
    loose = {key_of(e.phrase) for e in entries if not e.is_synonym}
    nouns = {key_of(noun) for each in domain.package.parameters.values() for noun in each.nouns}
    amounts, found = list(amounts_in(text)), []
    for match in phrases_in(text, named):
        key = key_of(match[0])
        # "50 ms latency" and "1% packet drops" are settings.
        is_setting = key.split()[-1] in nouns and any(_is_beside(text, match, each) for each in amounts)
        for name in (value.lower() for value in named.get(key, ())):
            if not (measures[name].study and (is_setting or (key in loose and not loosely))):
                found.append(name)
    return list(dict.fromkeys(found))


def blocks_in(text: str, domain: Domain) -> list[str]:
    """Return the blocks that the text's phrases point to."""
    named = {key_of(entry.phrase): entry.values for entry in _entries(domain, BLOCK)}
    return list(
        dict.fromkeys(v.lower() for match in phrases_in(text, named) for v in named.get(key_of(match[0]), ()))
    )


def _entries(domain: Domain, what: str) -> list[Entry]:
    return [entry for skill in domain.skills for entry in skill.vocabulary if entry.parameter == what]


def _is_beside(text: str, match: re.Match[str], amounts: Amounts) -> bool:
    between = text[min(match.end(), amounts.end) : max(match.start(), amounts.start)]
    return bool(re.fullmatch(r"(?i):? (of |is |= )?(about |around |roughly )?", between))


def mentions_in(text: str, domain: Domain, parameters: Mapping[str, Parameter]) -> list[Mention]:
    """Return the mentions in order. One that is ruled out, or fits no parameter, has no readings."""
    plain = without(text, domain.package.idioms)
    found = [*_of_words(plain, domain, parameters), *switches_in(plain, parameters)]
    rest = list(text)
    for mention in found:
        # "BBR version 2" holds no quantity, but "10 gigabit" does.
        if any(letter.isdigit() for letter in mention.quote):
            rest[mention.start : mention.end] = "a" * len(mention.quote)
    numbers = [_of_amounts("".join(rest), text, each, parameters) for each in amounts_in("".join(rest))]
    found = [m for m in found if not any(n.start < m.end and m.start < n.end for n in numbers)]
    found = [replace(m, readings=()) if is_ruled_out(text, m.start) else m for m in found]
    numbers = with_changes(text, numbers, parameters)
    return _paired(sorted(found + numbers, key=lambda mention: mention.start), parameters)


def _of_words(text: str, domain: Domain, parameters: Mapping[str, Parameter]) -> Iterator[Mention]:
    entries: dict[str, list[Entry]] = {}
    for name, parameter in parameters.items():
        is_spoken = not (parameter.like or parameter.is_switch)
        for word in set(parameter.words) - {EVERY_STAGE, *parameter.common} if is_spoken else ():
            entries[key_of(word)] = [Entry(word, name, (word,), True, "", "")]
    for entry in (entry for skill in domain.skills for entry in skill.vocabulary):
        if entry.parameter in parameters:
            others = [e for e in entries.get(key_of(entry.phrase), []) if e.parameter != entry.parameter]
            entries[key_of(entry.phrase)] = [*others, entry]
    for match in phrases_in(text, entries):
        if own := entries.get(key_of(match[0])):
            reading = {
                e.parameter: tuple(v.lower() if parameters[e.parameter].words else v for v in e.values)
                for e in own
            }
            yield Mention(
                match.start(), match[0], (reading,), own[0].skill, not all(e.is_synonym for e in own)
            )


def _of_amounts(masked: str, text: str, amounts: Amounts, parameters: Mapping[str, Parameter]) -> Mention:
    fitting = {
        name: p
        for name, p in parameters.items()
        if not (p.like or p.later or p.is_moment) and all(map(p.takes, amounts.values))
    }
    usual = {name: p for name, p in fitting.items() if not p.needs_noun}
    lead = masked[max(0, amounts.start - 40) : amounts.start]
    after = " ".join(re.split(_BREAK, masked[amounts.end : amounts.end + 40])[0].split()[:3])
    before = " ".join(re.split(_BREAK, re.sub(r"(?i) at $", " ", lead))[-1].split()[-3:])
    near = " ".join(after.removeprefix("of ").split()[:2])
    following = _named_by(near, fitting) or _named_by(after, usual)
    leading = [] if _BOUND.search(lead) else _named_by(before, fitting)
    mention = Mention(amounts.start, text[amounts.start : amounts.end], amounts=amounts)
    if following and following != leading and {*following, *leading} - usual.keys():
        # "An RTT of 40 ms and 5 ms of jitter" looks like a list.
        apart = len(re.findall(r"\d ?(?!(?:and|or|to|vs)\b)[^\W\d]", mention.quote)) > 1
        if apart and leading and len(amounts.values) == 2:
            reading = {leading[0]: amounts.values[:1], following[0]: amounts.values[1:]}
            return replace(mention, readings=(reading,), is_plain=True)
        if apart or (leading and following[0] not in usual):
            return replace(mention, is_unclear=True)
    # A plain number could be anything, and so could packets.
    is_bare = amounts.kind in ("number", "packets") or _BOUND.search(lead)
    names = following or leading or ([] if is_bare else list(usual))
    readings = tuple({name: amounts.values} for name in names)
    return replace(mention, readings=readings, is_plain=len(names) == 1 and names[0] not in usual)


def _named_by(words: str, fitting: Mapping[str, Parameter]) -> list[str]:
    noun = next(phrases_in(words, [noun for each in fitting.values() for noun in each.nouns]), None)
    return [n for n, each in fitting.items() if noun and key_of(noun[0]) in map(key_of, each.nouns)]


def _paired(mentions: Sequence[Mention], parameters: Mapping[str, Parameter]) -> list[Mention]:
    """Give the first of two names to the first of a pair. A count goes with the name after it."""
    seconds = {p.like: name for name, p in parameters.items() if p.like in parameters}
    words = [m for m in mentions if not m.amounts and m.readings and seconds.keys() & m.readings[0].keys()]
    distinct = list(dict.fromkeys(tuple(m.readings[0].values()) for m in words))
    found = []
    for mention in mentions:
        swapped = tuple({seconds.get(n, n): v for n, v in each.items()} for each in mention.readings)
        name = next(
            (m for m in words if m is mention or (mention.amounts and 0 <= m.start - mention.end <= 1)), None
        )
        if swapped != mention.readings and name and len(distinct) == 2:
            is_second = tuple(name.readings[0].values()) == distinct[1]
            mention = replace(mention, readings=swapped) if is_second else mention
        elif swapped != mention.readings:
            mention = replace(mention, readings=(*mention.readings, *swapped))
        found.append(mention)
    return found
