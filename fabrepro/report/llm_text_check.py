"""What a model may say about a verdict. A sentence passes only if code can account for all of it."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from itertools import product

from fabrepro.claims.findings import Findings, Judged
from fabrepro.claims.reasons import show_value
from fabrepro.plan.cell import digest
from fabrepro.record.assessment import Worded
from fabrepro.study.claim import describe_measure, words

VERDICTS = ("partially supported", "not supported", "supported", "undecided")
DOUBTS = {
    "few repeats": "there may be too few repeats",
    "close to the line": "the result may be too near its threshold",
    "wrong measure": "the measure may not be what the claim is about",
    "narrow conditions": "the conditions may be narrower than the claim",
}
_NUMBER = r"(?<![^\W_])(?<!\.)[-−]?\d+(?:,\d{3})*(?:\.\d+)?(?:e[-+]?\d+)?"
# They neither widen a claim, nor turn it, nor count anything.
_PLAIN = frozenset(
    re.findall(
        r"\w+",
        "a an the is are was were has had it its this that of in on at to by for with as and since because so"
        " which from evidence result measure measured value estimate interval ratio difference based data",
    )
)
_EXPECTING = ("expected", "expectation", "threshold")


@dataclass(frozen=True)
class VerdictFacts:
    """All that the model is shown of a claim."""

    says: str
    verdict: str
    measure: str
    measured: str
    expected: str
    reason: str
    where: str

    @property
    def id(self) -> str:
        return digest(astuple(self))

    @property
    def plain(self) -> str:
        if not self.measured:
            return f"The claim is {self.verdict}. {self.reason}"
        return (
            f"The claim is {self.verdict} {self.where}: {self.measure} is"
            f" {self.measured}, and {self.expected} was expected."
        )


def facts_of(judged: Judged, findings: Findings) -> VerdictFacts:
    result, manifest = judged.result, findings.manifest
    test = result.deciding if result.deciding and result.deciding.decision else None
    return VerdictFacts(
        says=result.claim.says,
        verdict=result.verdict,
        measure=describe_measure(test.test.measure) if test else "",
        measured=show_value(test) if test else "",
        expected=words(test.test.expect) if test else "",
        reason=judged.reason.text,
        where=f"at {manifest.site}" if manifest.site else manifest.where,
    )


def fault_in(worded: Worded, facts: VerdictFacts) -> str:
    """Why the sentence may not be shown. It never repeats the sentence."""
    if worded.evidence != facts.id:
        return "the evidence has changed since"
    if not worded.sentence:
        return "the model gave no usable reply"
    sentence = worded.sentence.lower()
    if worded.verdict != facts.verdict or set(re.findall("|".join(VERDICTS), sentence)) != {facts.verdict}:
        return "it does not give the computed verdict"
    if re.search(
        r"[^\w\s.,:()%'\"<>≤≥=÷×−/+-]", re.sub(re.escape(facts.says), "", worded.sentence, flags=re.I)
    ):
        return "it has signs that no sentence needs"
    opening, _, rest = sentence.partition(facts.verdict)
    # Part of a claim is a wider one, and a claim that stands apart from its verdict is an assertion.
    subjects = (["it"], ["the", "claim"], ["this", "claim"], ["the", "claim", "that", *_tokens(facts.says)])
    if not any(_tokens(opening) == [*subject, "is"] for subject in subjects):
        return "it does not state the claim as it is"
    return _fault_in_the_evidence([word for word in _tokens(rest) if word not in _PLAIN], facts)


def _fault_in_the_evidence(said: Sequence[str], facts: VerdictFacts) -> str:
    """After the verdict may come where, the measure, its value and the threshold: each whole, in order."""
    where, measure, measured, expected = map(
        _tokens, (facts.where, facts.measure, facts.measured, facts.expected)
    )
    known = [*where, *measure, *measured, *expected]
    if any(_is_number(word) and not any(_is_same(word, each) for each in known) for word in said):
        return "it has a number that the record does not"
    # With its unit; then with its interval too; then with the cell that it describes.
    values = [_tokens(facts.measured.partition(mark)[0]) for mark in (" (", ")")] + [measured, []]
    lines = [[], *([*expected, word] for word in _EXPECTING), *([word, *expected] for word in _EXPECTING)]
    for parts in product((where, []), (measure, []), values, lines):
        allowed = [word for part in parts for word in part if word not in _PLAIN]
        if len(said) == len(allowed) and all(map(_is_same, said, allowed)):
            return ""
    return "it goes beyond the claim's scope or its evidence"


def _tokens(text: str) -> list[str]:
    plain = (
        text.lower()
        .replace(">=", "≥")
        .replace("<=", "≤")
        .replace("greater than", ">")
        .replace("less than", "<")
    )
    return re.findall(rf"{_NUMBER}|[^\W_]+|[<>≤≥%]", plain)


def _is_number(token: str) -> bool:
    return bool(re.fullmatch(_NUMBER, token))


def _is_same(said: str, true: str) -> bool:
    """A number may be rounded, to two digits or more."""
    if said == true or not (_is_number(said) and _is_number(true)):
        return said == true
    number, exact = (float(each.replace(",", "").replace("−", "-")) for each in (said, true))
    return number == exact or any(number == float(f"{exact:.{digits}g}") for digits in (2, 3))
