"""Stage 3, second half: the model picks what the text expects, from what the study could test."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import permutations
from string import Template

from fabrepro.assistant.calls import DATA, Attempt, BadReply, list_of, one_of, record_of, shown, text_of
from fabrepro.assistant.domain import Parameter
from fabrepro.assistant.drafting.choice import Choice
from fabrepro.assistant.drafting.intent import Expected
from fabrepro.assistant.drafting.settings import Taken
from fabrepro.assistant.drafting.text import Text
from fabrepro.assistant.mentions import measures_in
from fabrepro.assistant.phrases import Mention, amounts_in, factor_in, has_factor, phrases_in, without
from fabrepro.assistant.providers import Question
from fabrepro.study.units import parse_value

NOTHING = "it only asks to measure or compare"
_MAX_CLAIMS, _MAX_COMPARED = 8, 5
_SYSTEM = (
    f"The text describes an experiment. Pick the statement that it"
    f" makes, or asks about, from the list. {DATA}"
)
_OF_A_DOCUMENT = (
    "The text describes an experiment. Find its conclusions. For each,"
    " copy the sentence that makes it exactly, and"
    f" pick the statement from the list that says the same. Leave out those that no statement fits. {DATA}"
)
# A request with none of these expects nothing, and a weak model would make something up.
_DIRECTION = re.compile(
    r"(?i)[<>≤≥]|\b(than|beats?|outperform\w*|wins?|more|less|fewer|\w*(fast|slow|high|low|larg|long|short)er"
    r"|twice|half|times|at (least|most)|above|below|under|exceed\w*"
    r"|within|up|down|(un)?fair\w*|even(ly)?|equal\w*"
    r"|starv\w+|(ris|rais|increas|decreas|reduc|improv|declin|degrad)(e|es|ing)"
    r"|(fall|grow|drop|shrink|climb|cut)(s|ing)?)\b"
)
_NO_MEDIAN = re.compile(r"(?i)\b(percentiles?|p(?!50)\d\d+|tail|mean|average|worst|max\w*|peak|minimum)\b")
_NEGATION = re.compile(
    r"(?i)\b(not|no(?! (more|less) than \d)|never|neither|except|unless|only|hardly)\b|n't\b"
)
_EXAMPLES = [
    (
        "\n".join([shown(text), "Statements:", *options, NOTHING]),
        json.dumps({"statement": options[answer] if answer is not None else NOTHING}),
    )
    for text, options, answer in (
        (
            "Does XFS beat ext4?",
            ("ext4 has higher throughput than xfs", "xfs has higher throughput than ext4"),
            1,
        ),
        (
            "Is ZFS quicker than XFS?",
            ("zfs has higher run time than xfs", "zfs has lower run time than xfs"),
            1,
        ),
        (
            "Measure ext4 under load.",
            ("throughput rises with writers", "throughput falls with writers"),
            None,
        ),
        (
            "I expect latency to go up with writers.",
            ("latency rises with writers", "latency falls with writers"),
            0,
        ),
    )
]
Values = Mapping[str, tuple[str, ...]]


def expectations(
    text: Text, mentions: Sequence[Mention], taken: Taken, values: Values, choice: Choice, attempt: Attempt
) -> tuple[list[Expected], list[str]]:
    """Return the claims that the text makes, and questions for the reviewer about those left out."""
    settings = [mention for mention, _ in taken]
    options = dict(_options(text, [m for m in mentions if m not in settings], values, choice))
    if not (options and _DIRECTION.search(text.shown)):
        return [], []
    if text.is_request:
        listed = [*options, NOTHING]
        prompt, schema = (
            attempt.prompt(text.shown, "Statements:", *listed),
            record_of(statement=one_of(*listed)),
        )
        answer = attempt.caller.ask(
            Question("claims", _SYSTEM, prompt, schema, _EXAMPLES, 200, attempt.temperature)
        )
        picked = [] if answer["statement"] == NOTHING else [{**answer, "sentence": _expecting(text.whole)}]
    else:
        schema = record_of(
            claims=list_of(record_of(sentence=text_of(600), statement=one_of(*options)), _MAX_CLAIMS)
        )
        prompt = attempt.prompt(text.shown, "Statements:", *options)
        question = Question("claims", _OF_A_DOCUMENT, prompt, schema, (), 2000, attempt.temperature)
        picked = attempt.caller.ask(question, may_be_cut=True)["claims"]
    claims, questions = {}, []
    for each in picked:
        claim = _grounded(options[each["statement"]], each["sentence"], text, taken, values)
        if doubt := _doubt(claim, mentions, settings) or _misfit(claim, values, choice):
            questions.append(
                f'No claim was drafted from "{claim.quote}", since it has {doubt}. Add it by hand?'
            )
            continue
        claims[claim.model_dump_json(exclude={"quote"})] = claim
        if claim.form == "higher" and len(values[claim.parameter]) > 2:
            questions.append(
                f"A claim compares only {claim.high} and {claim.low}. Should it cover the others?"
            )
    return list(claims.values()), questions


def _expecting(request: str) -> str:
    """Return the request from its first sentence that states a direction to its last."""
    sentences = re.split(r"(?<=[.?!]) ", request)
    places = [index for index, sentence in enumerate(sentences) if _DIRECTION.search(sentence)]
    return " ".join(sentences[places[0] : places[-1] + 1]) if places else request


def _doubt(claim: Expected, mentions: Sequence[Mention], settings: Sequence[Mention]) -> str:
    """Return what the quote says and the statement does not. A claim that is nearly right is wrong."""
    rest = claim.quote
    for mention in (*settings, *(each for each in mentions if not (each.readings or each.amounts))):
        rest = re.sub(
            rf"(?i)(\bnot )?{re.escape(mention.quote)}"
            if mention not in settings
            else re.escape(mention.quote),
            " ",
            rest,
        )
    if _NEGATION.search(rest):
        return "a negation or an exception"
    is_sized = has_factor(rest) or any(each.kind == "fraction" for each in amounts_in(rest))
    return "a size that a draft cannot test" if is_sized and not claim.threshold else ""


def _misfit(claim: Expected, values: Values, choice: Choice) -> str:
    if claim.measure.endswith("_p50") and _NO_MEDIAN.search(
        re.sub(r"(?i)drop.?tail|tail.drop", "", claim.quote)
    ):
        return "another statistic than the median"
    # "BBR with a FIFO beats CUBIC with CoDel" is not about each queue in turn.
    parameters = choice.domain.package.parameters
    kinds = [n for n, own in values.items() if parameters[n].words and len(claim.when.get(n, own)) > 1]
    return "two comparisons in one" if claim.parameter in kinds and len(kinds) > 1 else ""


def measures_named(text: Text, values: Values, choice: Choice) -> list[str]:
    """Return the measures that the text names. "Latency" is not one where it may name what is swept."""
    parameters = choice.domain.package.parameters
    nouns = [noun for name, own in values.items() if len(own) > 1 for noun in parameters[name].nouns]
    loose = measures_in(without(text.shown, nouns), choice.domain, loosely=True)
    return list(dict.fromkeys([*measures_in(text.shown, choice.domain), *loose]))


def labelled(name: str, value: str, parameter: Parameter) -> str:
    """Return a value with its parameter's name, unless the value is a name by itself."""
    return value if parameter.words and not parameter.is_switch else f"{name} {value}"


def statement_of(template: str, values: Values) -> str:
    """Fill a block's statement with the parameters' values."""
    return Template(template).safe_substitute({name: " or ".join(own) for name, own in values.items()})


def _options(
    text: Text, unused: Sequence[Mention], values: Values, choice: Choice
) -> Iterator[tuple[str, Expected]]:
    package = choice.domain.package
    block = package.blocks[choice.block]
    for name, each in block.expectations.items():
        yield statement_of(each.says, values), Expected(form="named", measure=name)
    named = [name for name in measures_named(text, values, choice) if name in block.measures]
    for name in named or [name for name in block.measures if not package.measures[name].study]:
        measure = package.measures[name]
        says = measure.says.removeprefix("the ")
        for parameter, own in ((parameter, own) for parameter, own in values.items() if len(own) > 1):
            is_words = bool(package.parameters[parameter].words)
            if not is_words and len(own) > 2:
                for form in ("rises", "falls"):
                    yield (
                        f"{says} {form} with {parameter}",
                        Expected(form=form, measure=name, parameter=parameter),
                    )
            for high, low in permutations(own[:_MAX_COMPARED], 2) if is_words or len(own) == 2 else ():
                expected = Expected(form="higher", measure=name, parameter=parameter, high=high, low=low)
                first, second = (labelled(parameter, v, package.parameters[parameter]) for v in (high, low))
                yield f"{first} has higher {says} than {second}", expected
                yield f"{second} has lower {says} than {first}", expected
        for amounts in (m.amounts for m in unused if m.amounts and len(m.amounts.values) == 1):
            for bound in ("at least", "at most") if amounts.kind == measure.unit else ():
                yield (
                    f"{says} is {bound} {amounts.values[0]}",
                    Expected(form=bound, measure=name, threshold=amounts.values[0]),
                )


def _grounded(expected: Expected, sentence: str, text: Text, taken: Taken, values: Values) -> Expected:
    """Return the claim with its quote, and with the threshold and scope that code finds in the quote."""
    if not (quote := sentence if text.is_request else text.quoted(sentence)):
        raise BadReply("a claim's sentence is not in the text. Copy it exactly.")
    if not _DIRECTION.search(quote):
        raise BadReply("a claim's sentence states no direction.")
    in_quote = [
        (n, v)
        for mention, reading in taken
        for n, v in reading.items()
        if any(phrases_in(quote, [mention.quote]))
    ]
    numbers = [value for amounts in amounts_in(quote) for value in amounts.values]
    named = {parse_value(value) for value in (*numbers, *(value for _, own in in_quote for value in own))}
    needed = [expected.threshold] if text.is_request else [expected.threshold, expected.high, expected.low]
    if any(value and parse_value(value) not in named for value in needed):
        raise BadReply("a claim's sentence does not name what its statement compares.")
    when = {name: [value for value in own if parse_value(value) in named] for name, own in values.items()}
    when = {n: own for n, own in when.items() if n != expected.parameter and 0 < len(own) < len(values[n])}
    factor = factor_in(quote) if expected.form == "higher" else None
    threshold = f"{factor[1]:.4g}" if factor else expected.threshold
    return expected.model_copy(update={"quote": quote, "threshold": threshold, "when": when})
