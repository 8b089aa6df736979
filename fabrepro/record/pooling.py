"""Runs from different back ends, sites, machines, kernels or modes of offload never meet in one cell."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path

from fabrepro.errors import BadInput
from fabrepro.plan.cell import full_label, label
from fabrepro.plan.kernels import kernel_for
from fabrepro.plan.plan import Plan
from fabrepro.record.evidence import Run
from fabrepro.record.manifest import Manifest
from fabrepro.record.store import Record
from fabrepro.study.units import show
from fabrepro.testbed import tick
from fabrepro.testbed.job import Facts, Kernel
from fabrepro.workloads.common.frame import REVISION

_NEW_FOLDER = "Choose another folder with --out."
_STILL_READ = f"{_NEW_FOLDER} `fabrepro report` still reads this one."


def refuse_other_study(record: Record, plan: Plan, backend: str, site: str | None) -> None:
    """What can be seen before it costs a slice or a kernel build."""
    if (earlier := record.manifest()) and earlier.imported:
        raise BadInput("this record is of an imported table", _NEW_FOLDER, str(record.folder))
    if not earlier or not record.runs.is_dir():
        return
    _refuse(record.folder, "back end", earlier.backend, backend)
    _refuse(record.folder, "site", earlier.site, site or earlier.site)
    _refuse(record.folder, "seed", earlier.seed, plan.seed)
    if {cell["cell"] for cell in earlier.study.resolved}.isdisjoint(cell.id for cell in plan.cells):
        _refuse(record.folder, "study", earlier.study.name, plan.source.name)
    for key, then in earlier.fabric.items():
        _refuse(record.folder, f"'{key}' on FABRIC", then, getattr(plan.source.study.fabric, key, then))
    _refuse_other_offload(record, plan)


def refuse_older_method(record: Record) -> None:
    """Refuse to add runs to a record whose runs had another timer tick, or were measured in another way.

    All the runs of a record are alike in both, so one of them tells.
    """
    if not (run := next(record.stored_runs(), None)):
        return
    then = tick.tick_of(run.evidence) or tick.FIRST_LAB_TICK_S
    if run.backend == "lab" and then != tick.LAB_TICK_S:
        ticks = f"a timer tick of {show(then, 'time')}, and the lab now has {show(tick.LAB_TICK_S, 'time')}"
        raise BadInput(f"this record's runs were made with {ticks}", _STILL_READ, str(record.folder))
    if run.job.topology.path and run.job.revision != REVISION:
        cause = "this record's runs are of an earlier release, which measured goodput in another way"
        raise BadInput(cause, _STILL_READ, str(record.folder))


def refuse_other_machines(folder: Path, earlier: Manifest, facts: Facts) -> None:
    _refuse(folder, "site", earlier.site, facts.site)
    for what, value in earlier.fixed.items():
        _refuse(folder, what, value, facts.fixed.get(what, value))
    then, now = (set(details.get("hosts", "").split(", ")) for details in (earlier.hosts, facts.details))
    # One experiment may take more of the hosts than another.
    # A record.json that was made again from the runs names none.
    if earlier.hosts and not (then <= now or now <= then):
        _refuse(folder, "set of hosts", earlier.hosts.get("hosts"), facts.details.get("hosts"))


def refuse_other_kernels(folder: Path, runs: Iterable[Run], kernels: Sequence[Kernel]) -> None:
    """Of the kernels, those whose release is known by now."""
    for run in runs:
        kernel, then = kernel_for(run.cell, kernels), run.stored.kernel
        if kernel and kernel.release not in ("", then):
            cause = f"this record's kernel is {then}, not {kernel.release}, for {label(run.cell.values)}"
            keep = " To keep cells on the lab's own kernel, put --kernel-source default first."
            raise BadInput(cause, _NEW_FOLDER + keep * (run.stored.backend == "lab"), str(folder))


def _refuse_other_offload(record: Record, plan: Plan) -> None:
    """A cell's id leaves out the mode that `auto` chose, which an edit elsewhere in the study can change."""
    cells = {cell.id: cell for cell in plan.cells if cell.topology.path}
    for run in record.stored_runs() if cells else ():
        if (cell := cells.get(run.cell)) and run.job.topology.offload != cell.topology.offload:
            then, now = (
                ("off", "on") if cell.topology.offload else ("on", f"off, since {cell.offload_reason}")
            )
            cause = f"this record ran {full_label(cell)} with offload {then}, and now it is {now}"
            raise BadInput(cause, _STILL_READ, str(record.folder))


def _refuse(folder: Path, what: str, then: object, now: object) -> None:
    if then != now:
        raise BadInput(f"this record's {what} is {then}, not {now}", _NEW_FOLDER, str(folder))
