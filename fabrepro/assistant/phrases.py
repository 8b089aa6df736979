"""Find phrases, quantities and factors in prose."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from decimal import Decimal

from fabrepro.study.units import Kind, parse_quantity

_RULED_OUT = re.compile(
    r"(?i)(\b(not|except|skip|exclude|(?<!with and )(?<!with or )without|leave out|other than"
    r"|instead of)|n't)( run| use| test)?( the| an?)? $"
)


_SPELT = ["one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve"]
NUMBER_WORDS = {word: n for n, word in enumerate(_SPELT, 1)} | {
    "sixteen": 16,
    "twenty": 20,
    "thirty": 30,
    "fifty": 50,
}
_SCALES = {"k": 10**3, "thousand": 10**3, "million": 10**6}
_PER_SECOND = r"(?:bps|b/s|bits?(?:/s(?:ec)?| per second)?)"
# In the order in which they are tried. Only the letter case tells bits from bytes.
_UNITS = {
    "kbit": rf"(?!.B[p/])(?i:k{_PER_SECOND}|kilobits?(?: per second)?)",
    "Mbit": rf"(?!.B[p/])(?i:m{_PER_SECOND}|megabits?(?: per second)?)",
    "Gbit": rf"(?!.B[p/])(?i:g{_PER_SECOND}|gigabits?(?: per second)?|gig)",
    "us": r"(?i:[uµμ]s|microseconds?)",
    "ms": r"(?i:ms(?:ecs?)?|milliseconds?)",
    "s": r"(?i:s|secs?|seconds?)",
    "min": r"(?i:mins?|minutes?)",
    "h": r"(?i:h|hours?)",
    "%": r"%|(?i:per ?cent)",
    "bdp": r"(?i:(?:[x×] ?|times (?:the )?)?(?:bdps?|bandwidth.delay products?))",
    "KiB": "KiB",
    "MiB": "MiB",
    "KB": r"(?:[kK]B|(?i:kilobytes?))(?!/)",
    "MB": r"(?:MB|(?i:megabytes?))(?!/)",
    "B": r"(?:B|(?i:bytes?))(?!/| per s)",
    "p": r"(?:p|(?i:packets?|pkts?))(?!/| per s)",
}
_NUMBER = rf"\d{{1,3}}(?:,\d{{3}})+(?![\d,]\d)|\d*\.\d+|\d+|(?i:{'|'.join(NUMBER_WORDS)})"
_ITEM = re.compile(
    rf"(?<![\w.])(?P<number>{_NUMBER})(?:[ -]?(?P<unit>{'|'.join(_UNITS.values())})"
    rf"| ?(?P<scale>(?i:{'|'.join(_SCALES)}))|)(?![^\W_]|\.\d)"
)
_JOINT = re.compile(r"(?i),? ?(?:(?:and|or|to|vs\.?|versus|then|than (?:at|on|with)) |[-–/] ?)?")
# "3 times" is a factor only where a comparison follows.
_COMPARING = r"(?= (?:as|more|less|that|of|\w+er|\w+'s|the(?! (?:bdp|bandwidth)))\b)"
_FACTOR = re.compile(
    rf"(?i)\b(?:(twice|double|half|triple){_COMPARING}"
    rf"|({_NUMBER}) ?(?:[x×](?! ?bdp)(?![^\W_])|times{_COMPARING}|-?fold\b)"
    rf"|({_NUMBER}) ?(?:%|per ?cent) (more|higher|faster|better|longer|less|lower|fewer|slower|shorter)\b)"
)
_CEILING = r"(?i)\b(less than|at most|under|up to|no more than|within) $"
_FLOOR = r"(?i)\b(at least|more than|over|above) $"
_ANY_UNIT = rf"(?:{'|'.join(_UNITS.values())})(?![^\W_])"
# Forms that people mean in several ways, or that would be read in part.
_DOUBTFUL = re.compile(
    "|".join(
        (
            rf"(?<![\d,.])(?:\d+,\d{{1,2}}|\d+(?:,\d{{3}})+|\d+/\d+|\d+(?: \d{{3}})+) ?{_ANY_UNIT}",
            r"(?<![\w.])\d+(?:\.\d+)?(?:[eE][-+]?\d+| ?(?:±|\+/?-) ?[\d.]+"
            r"| ?[kKMGT]B(?:/s|ps)| ?[GT]i?B buffer)",
            rf"(?i:\b(?:half an?|a quarter of an?) (?!minute)\w+|\b(?:{'|'.join(NUMBER_WORDS)})[ -]"
            rf"(?:{'|'.join(_SPELT[:9])}|hundred|and a half)\b|\b\d+"
            r" ?(?:min|h)\w* \d+ ?(?:s|min)\w*|\bone-way\b)",
        )
    )
)


@dataclass(frozen=True)
class Amounts:
    """One quantity, or a list of one kind."""

    start: int
    end: int
    values: tuple[str, ...]
    kind: Kind


@dataclass(frozen=True)
class Mention:
    start: int
    quote: str
    # Each way to read it: from parameters to their values.
    readings: tuple[Mapping[str, tuple[str, ...]], ...] = ()
    # The Skill that gives its values, if any, and whether they are only suggested.
    skill: str = ""
    is_assumed: bool = False
    amounts: Amounts | None = field(default=None, compare=False)
    # Its form leaves a model nothing to choose; or leaves it so open that a person must say.
    is_plain: bool = False
    is_unclear: bool = False

    @property
    def end(self) -> int:
        """Return the offset just after the quote."""
        return self.start + len(self.quote)


def phrases_in(text: str, phrases: Iterable[str]) -> Iterator[re.Match[str]]:
    """Find the phrases as whole words in any letter case. Where they overlap, the longest wins."""
    forms = (
        re.escape(p).replace(r"\ ", "[ -]").replace(r"\-", "[ -]")
        for p in sorted(phrases, key=len, reverse=True)
    )
    return re.finditer(rf"(?i)(?<![^\W_])(?:{'|'.join(forms) or '(?!)'})(?![^\W_]|\+)", text)


def is_ruled_out(text: str, start: int) -> bool:
    """Say whether words such as "not" or "except" come just before this offset."""
    return bool(_RULED_OUT.search(text[max(0, start - 30) : start]))


def key_of(phrase: str) -> str:
    """Return a phrase in lower case and without hyphens, for looking it up."""
    return phrase.lower().replace("-", " ")


def without(text: str, phrases: Iterable[str]) -> str:
    """Replace each phrase with `#` characters, so that offsets into the text stay valid."""
    for match in list(phrases_in(text, phrases)):
        text = text[: match.start()] + "#" * len(match[0]) + text[match.end() :]
    return text


def amounts_in(text: str) -> Iterator[Amounts]:
    """Yield the quantities in a text. In a list, a number takes the unit of the next that has one."""
    run: list[re.Match[str]] = []
    for pattern in (_FACTOR, _DOUBTFUL):
        text = pattern.sub(lambda found: "#" * len(found[0]), text)
    for item in _ITEM.finditer(text):
        if run and not _JOINT.fullmatch(text[run[-1].end() : item.start()]):
            yield from _of_a_list(run)
            run = []
        run.append(item)
    yield from _of_a_list(run)


def doubtful_in(text: str) -> list[str]:
    """Return the quantities that are written in a way that could be misread."""
    return list(dict.fromkeys(found[0] for found in _DOUBTFUL.finditer(text)))


def has_factor(text: str) -> bool:
    """Say whether the text has a factor, such as "twice" or "20% more"."""
    return bool(_FACTOR.search(text))


def factor_in(text: str) -> tuple[str, float] | None:
    """Return a factor's words, and the smallest ratio of its larger side. "At least half" has none."""
    if len(every := list(_FACTOR.finditer(text))) != 1:
        return None
    (found,) = every
    number = (
        {"half": 0.5, "triple": 3.0}.get(found[1].lower(), 2.0)
        if found[1]
        else float(_number(found[2] or found[3]))
    )
    if found[3]:
        is_less = found[4].lower() in ("less", "lower", "fewer", "shorter")
        number = 1 - number / 100 if is_less else 1 + number / 100
    is_turned = re.search(_FLOOR if number < 1 and not found[3] else _CEILING, text[: found.start()])
    return (found[0], max(number, 1 / number)) if number > 0 and not is_turned else None


def _of_a_list(items: list[re.Match[str]]) -> Iterator[Amounts]:
    found: list[Amounts] = []
    unit = ""
    for item in reversed(items):
        unit = next((n for n, form in _UNITS.items() if re.fullmatch(form, item["unit"] or "?")), unit)
        number = _number(item["number"]) * _SCALES.get((item["scale"] or "").lower(), 1)
        if len(value := f"{number.normalize():f}{unit}") > 30:
            continue
        kind = parse_quantity(value).kind
        later = found.pop() if found and found[-1].kind == kind else Amounts(0, item.end(), (), kind)
        found.append(Amounts(item.start(), later.end, (value, *later.values), kind))
    yield from reversed(found)


def _number(text: str) -> Decimal:
    return Decimal(NUMBER_WORDS.get(text.lower()) or text.replace(",", ""))
