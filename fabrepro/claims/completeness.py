"""Whether a record has every run that its study asks for and that the machines could make."""

from __future__ import annotations

import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from fabrepro.plan.cell import Cell
from fabrepro.plan.pipeline import PipelinePlan
from fabrepro.plan.plan import Plan
from fabrepro.plan.stages import stage_cells
from fabrepro.record.evidence import Evidence
from fabrepro.record.manifest import Manifest
from fabrepro.study.units import Quantity
from fabrepro.text import count


@dataclass(frozen=True)
class Gap:
    """What an incomplete record lacks."""

    lacks: str
    # The command that gives a complete record.
    command: str


def find_gap(manifest: Manifest, plan: Plan, evidence: Evidence) -> Gap | None:
    """Return what the record lacks, or None if it is complete.

    Limits that the study declares leave a record complete: its scope, the back end's default profile and
    absent optional needs. So do cells that are too large for the machines.
    """
    study = plan.source.study
    is_default = plan.profile == study.default_profile(manifest.backend)
    repeats = study.repeats_under(plan.profile)
    if not is_default:
        repeats = max(repeats, study.repeats)
    if isinstance(plan, PipelinePlan):
        cut = 0 if is_default else len(_changed_stages(plan))
        lacks = _lacking_stages(plan, evidence, repeats)
    else:
        needed = [cell for cell in (plan.cells if is_default else plan.full) if plan.can_run(cell)]
        planned = {_place(cell): cell for cell in plan.cells}
        found = [planned[_place(cell)] for cell in needed if is_in_full(cell, planned.get(_place(cell)))]
        cut = len(needed) - len(found)
        lacks = (
            _lacking_rows(found, evidence) if manifest.imported else _lacking_runs(found, evidence, repeats)
        )
    if cut:
        noun = "stage" if isinstance(plan, PipelinePlan) else "cell"
        lacks = f"the profile '{plan.profile}' leaves out, shortens or changes {count(cut, noun)}"
    if not lacks:
        return None
    arguments = manifest.arguments
    if cut or repeats > study.repeats_under(plan.profile):
        # The study's own runs belong in a record of their own.
        arguments = [each for each in arguments if not each.startswith(("--profile=", "--out="))]
    return Gap(lacks, shlex.join(["fabrepro", "reproduce", *arguments]))


def is_in_full(needed: Cell, run: Cell | None) -> bool:
    """Return whether a profile's cell is the study's own, or differs from it only in being longer."""
    if run is None:
        return False
    (warmup, measured), (its_warmup, its_measured) = _times(needed), _times(run)
    return its_measured >= measured and its_warmup >= warmup and _untimed(needed) == _untimed(run)


def _place(cell: Cell) -> object:
    return cell.experiment, frozenset(cell.values.items())


def _untimed(cell: Cell) -> tuple[dict[str, object], str]:
    """Return what is run, apart from its length, and how it is read."""
    run = {key: value for key, value in cell.setup["workload"].items() if key not in ("warmup", "duration")}
    return run, cell.workload.terms(cell.settings)


def _times(cell: Cell) -> tuple[float, float]:
    """Return the warm-up, and the time that is measured after it."""
    found = (cell.names.get(name) for name in ("warmup", "duration"))
    warmup, duration = (each.value if isinstance(each, Quantity) else 0.0 for each in found)
    return warmup, duration - warmup


def _valid_repeats(cell: Cell, evidence: Evidence) -> Iterable[int]:
    return evidence[cell.id].by_repeat if cell.id in evidence else ()


def _lacking_rows(cells: Sequence[Cell], evidence: Evidence) -> str:
    empty = sum(not _valid_repeats(cell, evidence) for cell in cells)
    return f"the table has no valid row for {empty:,} of {count(len(cells), 'cell')}" if empty else ""


def _lacking_runs(cells: Sequence[Cell], evidence: Evidence, repeats: int) -> str:
    asked = valid = 0
    for cell in cells:
        own = list(_valid_repeats(cell, evidence))
        # A gap among further repeats counts too, or taking runs away could change a verdict unseen.
        asked += max([repeats, *own])
        valid += len(own)
    return f"it has {valid:,} of the {asked:,} runs that the study asks for" if valid < asked else ""


def _changed_stages(plan: PipelinePlan) -> list[Cell]:
    if not plan.profile or plan.source.study.profiles[plan.profile].whole:
        return []
    planned = {cell.id for cell in plan.cells if not plan.why_skipped(cell)}
    usual = stage_cells(plan.source, None, plan.repeats, plan.stock)
    return [cell for cell in usual if cell.id not in planned and not plan.why_skipped(cell)]


def _lacking_stages(plan: PipelinePlan, evidence: Evidence, seeds: int) -> str:
    stages = [cell for cell in plan.cells if not plan.why_skipped(cell)]
    if unrun := [cell.name for cell in stages if not _valid_repeats(cell, evidence)]:
        return f"it has no valid run of {count(len(unrun), 'stage')} ({', '.join(unrun)})"
    if plan.repeats < seeds and any(cell.settings.seeded for cell in stages):
        return f"it has {plan.repeats} of the {seeds} seeds that the study asks for"
    return ""
