"""Each claim across the records, and whether their verdicts conflict."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

from fabrepro.plan.scope import groups
from fabrepro.report.compare.pairs import set_up
from fabrepro.report.compare.records import Entry, letters
from fabrepro.report.findings import Judged
from fabrepro.study.claim import Claim

CONTRADICT = "contradict"
OPPOSITE = "opposite, on other cells"


@dataclass(frozen=True)
class SharedClaim:
    # Its id, with the records that have this version of it if there are several.
    name: str
    verdicts: Mapping[Entry, Judged]
    agreement: str

    @property
    def claim(self) -> Claim:
        return next(iter(self.verdicts.values())).result.claim


def shared_claims(entries: Sequence[Entry]) -> list[SharedClaim]:
    by_id: dict[str, dict[Hashable, dict[Entry, Judged]]] = {}
    for entry in entries:
        for judged in entry.findings.claims:
            claim = judged.result.claim
            by_id.setdefault(claim.id, {}).setdefault(_test(entry, claim), {})[entry] = judged
    return [
        SharedClaim(name + f" (as in {letters(list(found))})" * (len(versions) > 1), found, _agreement(found))
        for name, versions in by_id.items()
        for found in versions.values()
    ]


def _test(entry: Entry, claim: Claim) -> Hashable:
    """What decides the verdict. A claim that is only reworded is the same claim."""
    tests = frozenset(
        (test.where.text if test.where else "", _measure(test.measure.model_dump()), test.expect, test.share)
        for test in claim.tests
    )
    coded = any(test.measure.function for test in claim.tests)
    return tests, entry.manifest.study.analysis if coded else None


def _measure(fields: Mapping[str, object]) -> Hashable:
    return frozenset((k, frozenset(v.items()) if isinstance(v, dict) else v) for k, v in fields.items())


def _scope(entry: Entry, claim: Claim) -> Hashable:
    plan = entry.findings.plan
    found = (group for test in claim.tests for group in groups(test, plan.cells, plan.known_names))
    return frozenset(set_up(cell) for group in found for cell in group.members)


def _agreement(verdicts: Mapping[Entry, Judged]) -> str:
    if len(verdicts) == 1:
        return f"only in {letters(list(verdicts))}"
    scopes: dict[str, set[Hashable]] = {}
    for entry, judged in verdicts.items():
        scopes.setdefault(judged.result.verdict, set()).add(_scope(entry, judged.result.claim))
    if scopes.get("supported", set()) & scopes.get("not supported", set()):
        return CONTRADICT
    # What holds on some cells, or on a stand-in, may fail on others without either record being wrong.
    if "not supported" in scopes and scopes.keys() & {"supported", "partially supported"}:
        return OPPOSITE
    if scopes.keys() == {"undecided"}:
        return "undecided in all"
    if len(scopes) > 1:
        return "no contradiction"
    return "agree" if len(next(iter(scopes.values()))) == 1 else "agree, on other cells"
