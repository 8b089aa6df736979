"""A claim's words against its trace. Prose is read by the Skills' vocabulary, so these checks miss much."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator, Sequence

from fabrepro.assistant.audit_trace import (
    AMBIGUITY,
    COMPOSITE,
    EXTRA,
    MISMATCH,
    MISSING,
    Finding,
    Step,
    Trace,
    levels,
)
from fabrepro.assistant.domain import Domain
from fabrepro.assistant.mentions import measures_in, mentions_in
from fabrepro.assistant.phrases import Mention, amounts_in, factor_in, phrases_in, without
from fabrepro.plan.cell import Cell
from fabrepro.study.claim import words
from fabrepro.study.units import Quantity, Value, parse_value
from fabrepro.study.where import listing

_UP = r"\b(beats?|outperforms?|more|higher|larger|greater|exceeds?|twice|times as)\b"
_DOWN = r"\b(less|fewer|lower|smaller|shorter|half)\b"
_NEGATION = r"\b(no|not|never|nothing|neither|at most|los[et]s?(?= less| more)|drops?|suffers?)\b|n't\b"
# To cut something more is to have less of it.
_LESSENS = r"\b(cuts?|reduces?|lowers|halves)\b"
# The threshold is then worked out from the quantity that is said.
_DERIVED = r"\b(halves?|half|doubles?|twice|third|quarter|(fif|ten)ths?|times)\b"
# These are said of latency and of completion times too.
_OF_ANY_MEASURE = ("beat", "beats", "outperform", "outperforms", "faster", "slower", "speed")
_AS_A_SIDE = r"(^|\b(and|or|than|against|beats?|outperforms?) )$"
_UNIVERSAL = r"\b(always|never|regardless|whatever|in (every|all) (case|cell|setting|condition)s?)\b"
_VAGUE = (
    r"\b((?<!as )much|far|(?<!as )many|significantly|substantially|clearly|roughly"
    r"|about|similar|comparable|fair|fairly|well)\b"
)


def check_words(trace: Trace, every: Sequence[Cell], domain: Domain | None) -> Iterator[Finding]:
    claim = trace.judged.result.claim
    says = claim.says.lower()
    mentions = mentions_in(claim.says, domain, domain.package.parameters) if domain else []
    found = list(_measures(trace, domain)) if domain else []
    found += _absent(says, mentions, every, domain) if domain else ()
    for step in trace.steps:
        if (universal := re.search(_UNIVERSAL, says)) and step.result.test.share != 1:
            found.append((MISMATCH, f"It says '{universal[0]}', and its test need not hold in every cell."))
        # With several tests there is no telling which words go with which.
        if len(trace.steps) == 1:
            found += [*_threshold(says, step), *_direction(says, mentions, step)]
    if domain and trace.steps:
        found += _unsaid_filters(trace, every, mentions, domain)
    if (vague := re.search(_VAGUE, says)) and claim.tests and claim.basis == "assumed" and not claim.because:
        found.append(
            (AMBIGUITY, f"'{vague[0]}' is taken as {words(claim.tests[0].expect)}, and no reason is given.")
        )
    return (Finding(kind, claim.id, text) for kind, text in dict.fromkeys(found))


def _measures(trace: Trace, domain: Domain) -> Iterator[tuple[str, str]]:
    measures = [step.result.test.measure for step in trace.steps]
    tested = {name for measure in measures for name in measure.subjects}
    # A function, or a metric that the domain does not know, may be any of them.
    if not tested or not tested <= domain.package.measures.keys():
        return
    known, says = domain.package.measures, trace.judged.result.claim.says
    families = {known[name].family for name in tested} - {None}
    named = measures_in(without(says, _OF_ANY_MEASURE) if families else says, domain)
    if untested := [name for name in named if name not in tested and known[name].family not in families]:
        said, done = (
            " and ".join(domain.package.measures[name].says for name in names)
            for names in (untested, sorted(tested))
        )
        if len(untested) == len(named):
            yield MISMATCH, f"It speaks of {said}, and what was computed is {done}."
        else:
            yield COMPOSITE, f"It speaks of {said} too, and its verdict rests on {done} alone."


def _absent(
    says: str, mentions: Sequence[Mention], every: Sequence[Cell], domain: Domain
) -> Iterator[tuple[str, str]]:
    there = {value for values in levels(every).values() for value in values} | {
        n for cell in every for n in cell.needs
    }
    parameters = domain.package.parameters
    # A study has a FIFO without naming one, and names a queue or a direction below its plain keys.
    there |= {value for each in parameters.values() for value in each.baseline}
    there |= {word for cell in every for word in _words_in(cell.setup)}
    for mention in mentions:
        values = [value for reading in mention.readings[:1] for own in reading.values() for value in own]
        # As a side of the claim, and not in passing.
        is_side = values and not mention.amounts and re.search(_AS_A_SIDE, says[: mention.start])
        is_name = not mention.is_assumed and all(isinstance(parse_value(value), str) for value in values)
        if is_side and is_name and there.isdisjoint(values):
            yield MISSING, f"It speaks of {mention.quote}, which no cell of the study has."


def _words_in(node: object) -> Iterator[str]:
    if isinstance(node, str):
        yield node
    elif isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from _words_in(child)


def _threshold(says: str, step: Step) -> Iterator[tuple[str, str]]:
    test = step.result.test
    lines = [bound.threshold for bound in test.expect]
    if test.measure.ratio and (factor := factor_in(says)):
        if not any(
            math.isclose(line.value, each, rel_tol=1e-3)
            for line in lines
            for each in (factor[1], 1 / factor[1])
        ):
            yield MISMATCH, f"It says '{factor[0]}', and the ratio is held to {words(test.expect)}."
    elif test.measure.value and not re.search(_DERIVED, says):
        settings = {value for values in levels(step.cells).values() for value in values}
        written = "; ".join(value for values in step.nested.values() for value in values)
        settings |= {parse_value(value) for each in amounts_in(written) for value in each.values}
        said = [
            parse_value(value)
            for each in amounts_in(says)
            if each.kind == lines[0].kind != "number"
            for value in each.values
        ]
        if (said := [value for value in said if value not in settings]) and not set(said) & set(lines):
            yield MISMATCH, f"It says {listing(said)}, and the measure is held to {words(test.expect)}."


def _direction(says: str, mentions: Sequence[Mention], step: Step) -> Iterator[tuple[str, str]]:
    test = step.result.test
    of, to = (_place(side.values(), mentions) for side in (test.measure.of, test.measure.to))
    if of is None or to is None or of == to or len(test.expect) > 1 or re.search(_NEGATION, says):
        return
    between = says[min(of, to) : max(of, to)]
    if re.search(_LESSENS, between):
        return
    if test.measure.subject == "goodput":
        between = between.replace("faster", "more").replace("slower", "less")
    is_up, is_down = (bool(re.search(way, between)) for way in (_UP, _DOWN))
    (bound,), even = test.expect, 1 if test.measure.ratio else 0
    # "At least half as much" holds a lower side to a floor.
    is_clear = bound.threshold.value >= even if bound.is_lower else bound.threshold.value <= even
    if is_up != is_down and is_clear and bound.is_lower != (is_up == (of < to)):
        yield MISMATCH, "Its words put one side ahead, and its test the other."


def _place(values: Iterable[Value], mentions: Sequence[Mention]) -> int | None:
    wanted = set(values)
    named = (
        m.start
        for m in mentions
        for each in m.readings[:1]
        for own in each.values()
        if wanted & set(map(parse_value, own))
    )
    return next(named, None)


def _unsaid_filters(
    trace: Trace, every: Sequence[Cell], mentions: Sequence[Mention], domain: Domain
) -> Iterator[tuple[str, str]]:
    claim, experiments = trace.judged.result.claim, {cell.experiment for cell in trace.cells}
    kept, swept = levels(trace.cells), levels(cell for cell in every if cell.experiment in experiments)
    said = {name for mention in mentions for reading in mention.readings for name in reading}
    for name, parameter in domain.package.parameters.items():
        is_said = name in said or any(phrases_in(claim.says, [name, *parameter.nouns]))
        is_amount = all(isinstance(value, Quantity) for value in kept.get(name, ()))
        # A profile's own duration is no filter, and the trace names the profile.
        is_swept = name != "duration" or any(name in cell.values for cell in every)
        if name in kept and len(kept[name]) < len(swept[name]) and is_amount and is_swept and not is_said:
            yield (
                EXTRA,
                f"It is tested only where {name} is {listing(kept[name])}, of"
                f" {listing(swept[name])}, and does not say so.",
            )
