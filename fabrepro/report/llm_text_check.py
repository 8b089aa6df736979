"""Check a language model's sentence about a verdict, which passes only if code can explain every word."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from itertools import product

from fabrepro.claims.findings import Findings, JudgedClaim
from fabrepro.claims.reasons import show_value
from fabrepro.plan.cell import digest
from fabrepro.record.assessment import Worded
from fabrepro.study.claim import describe_expectation, describe_measure

VERDICTS = ("partially supported", "not supported", "supported", "undecided")
DOUBTS = {
    "few repeats": "there may be too few repeats",
    "close to the line": "the result may be too near its threshold",
    "wrong measure": "the measure may not be what the claim is about",
    "narrow conditions": "the conditions may be narrower than the claim",
}
_NUMBER = r"(?<![^\W_])(?<!\.)[-−]?\d+(?:,\d{3})*(?:\.\d+)?(?:e[-+]?\d+)?"
# These words are ignored, since they cannot widen a claim, reverse it or state a quantity.
_NEUTRAL_WORDS = """
a an the is are was were has had it its this that of in on at to by for with as and since because so
which from evidence result measure measured value estimate interval ratio difference based data
""".split()  # noqa: SIM905
_THRESHOLD_WORDS = ("expected", "expectation", "threshold")


@dataclass(frozen=True)
class VerdictFacts:
    """This is all that the model is shown about a claim."""

    says: str
    verdict: str
    measure: str
    measured: str
    expected: str
    reason: str
    where: str

    @property
    def id(self) -> str:
        """Return a digest of the facts, which ties a stored sentence or opinion to them."""
        return digest(astuple(self))

    @property
    def plain(self) -> str:
        """Return the verdict in a sentence that code has written, for use in place of the model's."""
        if not self.measured:
            return f"The claim is {self.verdict}. {self.reason}"
        result = f"{self.measure} is {self.measured}, and {self.expected} was expected"
        return f"The claim is {self.verdict} {self.where}: {result}."


def facts_of(judged: JudgedClaim, findings: Findings) -> VerdictFacts:
    """Return the facts about a claim's verdict, with the numbers of the test that decided it."""
    result, manifest = judged.result, findings.manifest
    test = result.deciding if result.deciding and result.deciding.decision else None
    return VerdictFacts(
        says=result.claim.says,
        verdict=result.verdict,
        measure=describe_measure(test.test.measure) if test else "",
        measured=show_value(test) if test else "",
        expected=describe_expectation(test.test.expect) if test else "",
        reason=judged.reason.text,
        where=f"at {manifest.site}" if manifest.site else manifest.where,
    )


def why_rejected(worded: Worded, facts: VerdictFacts) -> str:
    """Return why the model's sentence may not be shown, without quoting it, or "" if it may."""
    if worded.evidence != facts.id:
        return "the evidence has changed since"
    if not worded.sentence:
        return "the model gave no usable reply"
    sentence = worded.sentence.lower()
    if worded.verdict != facts.verdict or set(re.findall("|".join(VERDICTS), sentence)) != {facts.verdict}:
        return "it does not give the computed verdict"
    outside_the_claim = re.sub(re.escape(facts.says), "", worded.sentence, flags=re.I)
    if re.search(r"[^\w\s.,:()%'\"<>≤≥=÷×−/+-]", outside_the_claim):
        return "it has characters that no plain sentence needs"
    opening, _, rest = sentence.partition(facts.verdict)
    # A claim that is quoted in part says more than was tested. One without its verdict reads as a fact.
    subjects = (["it"], ["the", "claim"], ["this", "claim"], ["the", "claim", "that", *_tokens(facts.says)])
    if not any(_tokens(opening) == [*subject, "is"] for subject in subjects):
        return "it does not state the claim as it is"
    return _fault_in_details([word for word in _tokens(rest) if word not in _NEUTRAL_WORDS], facts)


def _fault_in_details(written: Sequence[str], facts: VerdictFacts) -> str:
    """Check the words after the verdict. They may give the place, measure, value and threshold, in order."""
    details = (facts.where, facts.measure, facts.measured, facts.expected)
    where, measure, measured, expected = map(_tokens, details)
    known = [*where, *measure, *measured, *expected]
    if any(_is_number(word) and not any(_is_same(word, fact) for fact in known) for word in written):
        return "it has a number that the record does not"
    # The value may stand with its unit alone, with its interval too, or also with the cell that it describes.
    values = [_tokens(facts.measured.partition(mark)[0]) for mark in (" (", ")")] + [measured, []]
    thresholds = [[*expected, word] for word in _THRESHOLD_WORDS]
    thresholds += [[word, *expected] for word in _THRESHOLD_WORDS]
    # Each detail is either given whole or left out.
    for parts in product((where, []), (measure, []), values, [[], *thresholds]):
        allowed = [word for part in parts for word in part if word not in _NEUTRAL_WORDS]
        if len(written) == len(allowed) and all(map(_is_same, written, allowed)):
            return ""
    return "it goes beyond the claim's scope or its evidence"


def _tokens(text: str) -> list[str]:
    """Split text into lower-case words, numbers and signs, with one spelling for each comparison."""
    plain = text.lower().replace(">=", "≥").replace("<=", "≤")
    plain = plain.replace("greater than", ">").replace("less than", "<")
    return re.findall(rf"{_NUMBER}|[^\W_]+|[<>≤≥%]", plain)


def _is_number(token: str) -> bool:
    return bool(re.fullmatch(_NUMBER, token))


def _is_same(written: str, fact: str) -> bool:
    """Return whether two tokens agree. A number may be rounded to two or three significant digits."""
    if written == fact or not (_is_number(written) and _is_number(fact)):
        return written == fact
    number, exact = (float(token.replace(",", "").replace("−", "-")) for token in (written, fact))
    return number == exact or any(number == float(f"{exact:.{digits}g}") for digits in (2, 3))
