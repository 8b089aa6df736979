"""The fresh repeats that confirm a verdict which rests on a few of many cells."""

from __future__ import annotations

from fabrepro.claims.measures import Measurer
from fabrepro.claims.verdicts import SMOKE_TEST, judge_claims
from fabrepro.plan.plan import Plan


def repeats_to_confirm(plan: Plan, measurer: Measurer) -> dict[str, int]:
    """Return, by cell id, how many repeats a cell needs in all before its verdicts can stand."""
    wanted: dict[str, int] = {}
    if plan.profile == SMOKE_TEST:
        return wanted
    for claim in judge_claims(plan, measurer):
        # One confirmed refutation settles a claim, whatever its other tests say.
        if any(test.verdict == "not supported" and not test.unconfirmed for test in claim.tests):
            continue
        for test in claim.tests:
            # Support for one test changes nothing while another is undecided or refuted.
            if not test.decision or (test.decision.finding == "meets" and not claim.holds):
                continue
            for group in test.unconfirmed:
                for cell in (*(each.id for each in group.members), *measurer.bases(test.test.measure, group)):
                    wanted[cell] = max(wanted.get(cell, 0), test.decision.repeats_to_confirm)
    return wanted
