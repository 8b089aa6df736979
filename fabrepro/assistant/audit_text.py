"""Compare a claim's words with its trace. Only the Skills' vocabulary is understood, so much is missed."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import product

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
from fabrepro.study.claim import describe_expectation
from fabrepro.study.units import Quantity, Value, parse_value
from fabrepro.study.where import listing

_UP = r"\b(beats?|outperforms?|more|higher|larger|greater|exceeds?|twice|times as)\b"
_DOWN = r"\b(less|fewer|lower|smaller|shorter|half)\b"
_NEGATION = r"\b(no|not|never|nothing|neither|at most|los[et]s?(?= less| more)|drops?|suffers?)\b|n't\b"
# To cut something more is to have less of it.
_LESSENS = r"\b(cuts?|reduces?|lowers|halves)\b"
# With one of these words, the threshold is derived from the quantity in the claim and need not equal it.
_DERIVED = r"\b(halves?|half|doubles?|twice|third|quarter|(fif|ten)ths?|times)\b"
# These are said of latency and of completion times too.
_OF_ANY_MEASURE = ("beat", "beats", "outperform", "outperforms", "faster", "slower", "speed")
_AS_A_SIDE = r"(^|\b(and|or|than|against|beats?|outperforms?) )$"
_UNIVERSAL = r"\b(always|never|regardless|whatever|in (every|all) (case|cell|setting|condition)s?)\b"
_VAGUE = (
    r"\b((?<!as )much|far|(?<!as )many|significantly|substantially|clearly|roughly"
    r"|about|similar|comparable|fair|fairly|well)\b"
)


def check_words(trace: Trace, all_cells: Sequence[Cell], domain: Domain | None) -> Iterator[Finding]:
    """Return the differences between what a claim says and what its tests compute."""
    claim = trace.judged.result.claim
    says = claim.says.lower()
    mentions = mentions_in(claim.says, domain, domain.package.parameters) if domain else []
    problems = [*_measures(trace, domain), *_absent(says, mentions, all_cells, domain)] if domain else []
    universal, vague = re.search(_UNIVERSAL, says), re.search(_VAGUE, says)
    for step in trace.steps:
        if universal and step.result.test.share != 1:
            text = f"It says '{universal[0]}', and its test need not hold in every cell."
            problems.append((MISMATCH, text))
        # With several tests, it is not known which words go with which test.
        if len(trace.steps) == 1:
            problems += [*_threshold(says, step), *_direction(says, mentions, step)]
    if domain and trace.steps:
        problems += _unsaid_filters(trace, all_cells, mentions, domain)
    if vague and claim.tests and claim.basis == "assumed" and not claim.because:
        text = (
            f"'{vague[0]}' is taken as {describe_expectation(claim.tests[0].expect)}, and no reason is given."
        )
        problems.append((AMBIGUITY, text))
    return (Finding(kind, claim.id, text) for kind, text in dict.fromkeys(problems))


def _measures(trace: Trace, domain: Domain) -> Iterator[tuple[str, str]]:
    """Yield a finding if the claim names a measure that none of its tests computes."""
    measures = [step.result.test.measure for step in trace.steps]
    tested = {name for measure in measures for name in measure.subjects}
    # A function, or a metric that the domain does not know, may be any of them.
    if not tested or not tested <= domain.package.measures.keys():
        return
    known = domain.package.measures
    says = trace.judged.result.claim.says
    families = {known[name].family for name in tested} - {None}
    named = measures_in(without(says, _OF_ANY_MEASURE) if families else says, domain)
    if untested := [name for name in named if name not in tested and known[name].family not in families]:
        claimed = " and ".join(known[name].says for name in untested)
        computed = " and ".join(known[name].says for name in sorted(tested))
        if len(untested) == len(named):
            yield MISMATCH, f"It speaks of {claimed}, and what was computed is {computed}."
        else:
            yield COMPOSITE, f"It speaks of {claimed} too, and its verdict rests on {computed} alone."


def _absent(
    says: str, mentions: Sequence[Mention], all_cells: Sequence[Cell], domain: Domain
) -> Iterator[tuple[str, str]]:
    """Yield a finding for each side of a comparison, such as an algorithm, that no cell has."""
    present = {value for values in levels(all_cells).values() for value in values}
    present |= {need for cell in all_cells for need in cell.needs}
    # A study has a FIFO without naming one, and names a queue or a direction below its plain keys.
    present |= {value for parameter in domain.package.parameters.values() for value in parameter.baseline}
    present |= {word for cell in all_cells for word in _words_in(cell.setup)}
    for mention in mentions:
        values = _values_in(mention)
        # A name that the claim only mentions in passing is not a side.
        is_side = values and not mention.amounts and re.search(_AS_A_SIDE, says[: mention.start])
        is_name = not mention.is_assumed and all(isinstance(parse_value(value), str) for value in values)
        if is_side and is_name and present.isdisjoint(values):
            yield MISSING, f"It speaks of {mention.quote}, which no cell of the study has."


def _values_in(mention: Mention) -> list[str]:
    return [value for reading in mention.readings[:1] for values in reading.values() for value in values]


def _words_in(node: object) -> Iterator[str]:
    if isinstance(node, str):
        yield node
    elif isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from _words_in(child)


def _threshold(says: str, step: Step) -> Iterator[tuple[str, str]]:
    """Yield a finding if the claim states a factor or a quantity that is not its test's threshold."""
    test = step.result.test
    thresholds = [bound.threshold for bound in test.expect]
    if test.measure.ratio and (factor := factor_in(says)):
        quote, ratio = factor
        pairs = product(thresholds, (ratio, 1 / ratio))
        if not any(math.isclose(threshold.value, stated, rel_tol=1e-3) for threshold, stated in pairs):
            yield (
                MISMATCH,
                f"It says '{quote}', and the ratio is held to {describe_expectation(test.expect)}.",
            )
    elif test.measure.value and not re.search(_DERIVED, says):
        settings = {value for values in levels(step.cells).values() for value in values}
        nested = "; ".join(value for values in step.nested.values() for value in values)
        settings |= {parse_value(value) for amounts in amounts_in(nested) for value in amounts.values}
        alike = (amounts for amounts in amounts_in(says) if amounts.kind == thresholds[0].kind != "number")
        quantities = (parse_value(value) for amounts in alike for value in amounts.values)
        claimed = [value for value in quantities if value not in settings]
        if claimed and set(claimed).isdisjoint(thresholds):
            expected = describe_expectation(test.expect)
            yield MISMATCH, f"It says {listing(claimed)}, and the measure is held to {expected}."


def _direction(says: str, mentions: Sequence[Mention], step: Step) -> Iterator[tuple[str, str]]:
    """Yield a finding if the claim's words and its test favour opposite sides of a comparison."""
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
    (bound,) = test.expect
    even = 1 if test.measure.ratio else 0
    # "At least half as much" sets a floor for the lower side, so it shows no clear winner.
    is_clear = bound.threshold.value >= even if bound.is_lower else bound.threshold.value <= even
    words_favour_of = is_up if of < to else is_down
    if is_up != is_down and is_clear and bound.is_lower != words_favour_of:
        yield MISMATCH, "Its words put one side ahead, and its test the other."


def _place(values: Iterable[Value], mentions: Sequence[Mention]) -> int | None:
    """Return where the claim first names one of these values, or None if it does not."""
    wanted = set(values)
    starts = (mention.start for mention in mentions if wanted & set(map(parse_value, _values_in(mention))))
    return next(starts, None)


def _unsaid_filters(
    trace: Trace, all_cells: Sequence[Cell], mentions: Sequence[Mention], domain: Domain
) -> Iterator[tuple[str, str]]:
    """Yield a finding for each swept quantity that the tests restrict, and the claim does not mention."""
    claim = trace.judged.result.claim
    experiments = {cell.experiment for cell in trace.cells}
    kept, swept = levels(trace.cells), levels(cell for cell in all_cells if cell.experiment in experiments)
    mentioned = {name for mention in mentions for reading in mention.readings for name in reading}
    for name, parameter in domain.package.parameters.items():
        is_said = name in mentioned or any(phrases_in(claim.says, [name, *parameter.nouns]))
        is_amount = all(isinstance(value, Quantity) for value in kept.get(name, ()))
        # A profile's own duration is no filter, and the trace names the profile.
        is_swept = name != "duration" or any(name in cell.values for cell in all_cells)
        if name in kept and len(kept[name]) < len(swept[name]) and is_amount and is_swept and not is_said:
            tested = f"{name} is {listing(kept[name])}, of {listing(swept[name])}"
            yield EXTRA, f"It is tested only where {tested}, and does not say so."
