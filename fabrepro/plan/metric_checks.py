"""Refuse a claim or a figure on a metric that the runs can never have.

This is only for studies that are about to be run. An imported table may have any metric, and a stored
record must open whatever its study asked for.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from fabrepro.plan.cell import Cell, full_label, matching
from fabrepro.plan.checks import tests_of
from fabrepro.plan.plan import Plan
from fabrepro.plan.scope import groups
from fabrepro.study.claim import Test
from fabrepro.study.model import Figure
from fabrepro.workloads.common import absent
from fabrepro.workloads.common.absent import Absence
from fabrepro.workloads.common.settings import Timed
from fabrepro.workloads.iperf3 import absent as absent_from_flows
from fabrepro.workloads.iperf3.settings import Settings
from fabrepro.workloads.seam import series_of


def check_metrics(plan: Plan) -> None:
    source, cells = plan.source, plan.full
    document, study = source.document, source.study
    known = plan.known_names
    for claim, test, path in tests_of(source):
        if problem := _claim_problem(test, [group.members for group in groups(test, cells, known)]):
            cause, hint = problem
            raise document.error(document.node(*path, "measure"), f"the claim '{claim.id}' {cause}", hint)
    drawn = [("figures", n, each.where, list(_drawn_in(each))) for n, each in enumerate(study.figures)]
    drawn += [("models", n, each.where, [each.predicts]) for n, each in enumerate(study.models)]
    for key, index, where, names in drawn:
        chosen = matching(where, cells, known)
        for name in names:
            # A figure leaves out the cells that lack its metric.
            if all(_why_absent(cell, name) for cell in chosen) and chosen:
                cause, hint = _why_absent(chosen[0], name) or ("", "")
                cause = f"this would be empty, as no run can have {name}: {cause}"
                raise document.error(document.node(key, index), cause, hint)


def _claim_problem(test: Test, compared: Sequence[Sequence[Cell]]) -> Absence | None:
    if test.measure.function:
        return None
    lacking = []
    for cells in compared:
        found = (
            (c, name, why) for c in cells for name in test.measure.subjects if (why := _why_absent(c, name))
        )
        if first := next(found, None):
            lacking.append(first)
    # A claim about some of its cells may still be decided by the others.
    if not lacking or (len(lacking) < len(compared) and test.share != 1):
        return None
    cell, name, (cause, hint) = lacking[0]
    if all(_why_absent(each, name) for cells in compared for each in cells):
        return f"measures {name}, which no run can have: {cause}", hint
    return f"measures {name}, but with {full_label(cell)} {cause}", "Leave such cells out with 'where'."


def _drawn_in(figure: Figure) -> Iterator[str]:
    if figure.kind == "heatmap":
        yield figure.hue or ""
    else:
        yield from [figure.x] if figure.kind == "cdf" else figure.y


def _why_absent(cell: Cell, name: str) -> Absence | None:
    """`name` is that of a metric or of a series."""
    named = [each for each in cell.metrics if each.name == name]
    behind_series = (each for each in cell.metrics if name in series_of({each.name: each}))
    if not (metric := named[0] if named else next(behind_series, None)):
        return "the workload does not measure it", "Choose other cells with 'where'."
    if isinstance(cell.settings, Settings):
        return absent_from_flows.why_absent(cell.settings, cell.topology, metric)
    if isinstance(cell.settings, Timed):
        return absent.why_absent(cell.settings, cell.topology, metric)
    return None
