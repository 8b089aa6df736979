"""Mistakes that show only once the cells' settings are known."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Sequence

from fabrepro.plan.cell import Cell, matching
from fabrepro.plan.checks import NEEDS, tests_of
from fabrepro.plan.scaling import curves_of, informative, is_relative
from fabrepro.plan.scope import groups
from fabrepro.study.load import Source
from fabrepro.testbed import congestion
from fabrepro.workloads.common.path import COUNTED
from fabrepro.workloads.common.settings import Timed
from fabrepro.workloads.iperf3.windows import sees_backoff


def check_cells(source: Source, cells: Sequence[Cell], known: Collection[str]) -> None:
    document, curves = source.document, curves_of(cells)
    for claim, test, path in tests_of(source):
        node = document.node(*path, "measure")
        if is_relative(test.measure) and not informative(test.measure, groups(test, cells, known), curves):
            cause = f"the claim '{claim.id}' has no cell with more ranks or GPUs than another of its problem"
            way_out = "Sweep ranks or gpus, with fixed atoms or atoms_per_rank. Otherwise compare loop_time."
            raise document.error(node, cause, way_out)
        for cell in matching(test.where, cells, known):
            if problem := _unfit(cell, test.measure.subjects):
                raise document.error(node, *problem)
    for index, figure in enumerate(source.study.figures):
        chosen = matching(figure.where, cells, known)
        if figure.kind == "series" and all(cell.computation or not cell.topology.path for cell in chosen):
            cause = "these runs have no figures over time"
            raise document.error(document.node("figures", index, "kind"), cause, "Use kind: line.")


def _unfit(cell: Cell, subjects: Collection[str]) -> tuple[str, str] | None:
    """Why a claim cannot measure these in the cell, and the way out."""
    if not isinstance(settings := cell.settings, Timed):
        return None
    for metric in (metric for metric in cell.metrics if metric.name in subjects):
        if settings.valid and metric.name in settings.valid.names:
            cause = f"'valid' tests {metric.name} too, so only runs with a welcome result would count"
            return cause, "Let 'valid' test the set-up, such as a status or a size."
        if metric.name.endswith("backoff") and not sees_backoff(settings, cell.topology):
            return (
                f"{metric.name} needs a sample in each RTT",
                "Shorten the period, as in probes: {tcp: 10ms}.",
            )
        if metric.label == COUNTED and cell.topology.offload:
            cause = f"{metric.name} is not counted with offload, where the queue takes a burst for one packet"
            return cause, "Remove `offload: on`."
    return None


def check_algorithms(source: Source, cells: Sequence[Cell]) -> None:
    """Only its kernel can vouch for another name, but a slip of the pen should not cost a slice."""
    study = source.study
    declared = {
        *study.needs,
        *study.optional,
        *(n for each in study.experiments.values() for n in each.needs),
    }
    for name in sorted({need for cell in cells for need in cell.needs} - NEEDS - declared):
        if near := difflib.get_close_matches(name, congestion.KNOWN, 1, 0.7):
            way_out = f"Did you mean '{near[0]}'? If your kernel lists it so, add needs: [{name}]"
            raise source.document.error(
                source.document.mention(name), f"unknown congestion control '{name}'", way_out
            )


def check_playbooks(source: Source, cells: Sequence[Cell]) -> None:
    each = {frozenset((s.node, s.playbook) for s in cell.topology.setups if s.playbook) for cell in cells}
    if len(each) > 1:
        _, name = min(frozenset().union(*each) - frozenset.intersection(*each))
        cause = f"only some cells have {name}, and what a playbook did cannot be undone for the others"
        raise source.document.error(
            source.document.mention(name), cause, "Give all cells one playbook, and sweep its 'variables'."
        )
