"""Decide whether a record may be resumed, and prepare it for more runs.

Runs from different back ends, sites, machines, kernels or modes of offload must never meet in one cell.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from fabrepro import backends
from fabrepro.backends.base import Lease
from fabrepro.core.console import say
from fabrepro.core.errors import BadInput
from fabrepro.core.text import count
from fabrepro.plan.cell import full_label, label
from fabrepro.plan.plan import Plan, kernel_for, run_key
from fabrepro.record.evidence import Progress, Run
from fabrepro.record.ledger import set_aside
from fabrepro.record.manifest import Manifest, make_manifest, now, replanned
from fabrepro.record.store import MANIFEST, LostManifest, Record
from fabrepro.record.upgrade import refuse_older_method
from fabrepro.testbed import congestion
from fabrepro.testbed.job import Facts, Kernel
from fabrepro.testbed.topology import GPU

_NEW_FOLDER = "Choose another folder with --out."
_STILL_READ = f"{_NEW_FOLDER} `fabrepro report` still reads this one."


def refuse_other_study(record: Record, plan: Plan, backend: str, site: str | None) -> None:
    """Refuse a record of another study, back end, site or seed, before that costs a slice or a build."""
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


def refuse_other_machines(folder: Path, earlier: Manifest, facts: Facts) -> None:
    """Refuse machines that differ from those which made the record's runs."""
    _refuse(folder, "site", earlier.site, facts.site)
    for what, value in earlier.fixed.items():
        _refuse(folder, what, value, facts.fixed.get(what, value))
    then, now = (set(details.get("hosts", "").split(", ")) for details in (earlier.hosts, facts.details))
    # One experiment may take more of the hosts than another.
    # A record.json that was made again from the runs names none.
    if earlier.hosts and not (then <= now or now <= then):
        _refuse(folder, "set of hosts", earlier.hosts.get("hosts"), facts.details.get("hosts"))


def refuse_other_kernels(folder: Path, runs: Iterable[Run], kernels: Sequence[Kernel]) -> None:
    """Refuse to run a cell on another kernel than its earlier runs had, where the release is known yet."""
    for run in runs:
        kernel, then = kernel_for(run.cell, kernels), run.stored.kernel
        if run.cell.depends_on_kernel and kernel and kernel.release not in ("", then):
            cause = f"this record's kernel is {then}, not {kernel.release}, for {label(run.cell.values)}"
            keep = " To keep cells on the lab's own kernel, put --kernel-source default first."
            takes_trees = "kernel_source" in backends.info(run.stored.backend).options
            raise BadInput(cause, _NEW_FOLDER + keep if takes_trees else _NEW_FOLDER, str(folder))


def _refuse_other_offload(record: Record, plan: Plan) -> None:
    """Refuse a changed offload mode. An edit elsewhere in the study can change it, and no id shows that."""
    cells = {cell.id: cell for cell in plan.cells if cell.topology.path}
    if not cells:
        return
    for run in record.stored_runs():
        cell = cells.get(run.cell)
        if cell and run.job.topology.offload != cell.topology.offload:
            change = "off, and now it is on"
            if not cell.topology.offload:
                change = f"on, and now it is off, since {cell.offload_reason}"
            cause = f"this record ran {full_label(cell)} with offload {change}"
            raise BadInput(cause, _STILL_READ, str(record.folder))


def _refuse(folder: Path, what: str, then: object, now: object) -> None:
    if then != now:
        raise BadInput(f"this record's {what} is {then}, not {now}", _NEW_FOLDER, str(folder))


def recover_manifest(record: Record, plan: Plan, backend: str, arguments: list[str]) -> None:
    """Write record.json if it and its backup are lost, and the runs show that they belong to this plan."""
    try:
        record.manifest()
    except LostManifest:
        if not record.runs.is_dir():
            raise
    else:
        return
    runs, cells = list(record.stored_runs()), {cell.id: cell for cell in plan.cells}
    # A run's key is a hash of its cell, back end and seed.
    matching = [
        run
        for run in runs
        if run.cell in cells
        and run.job.key == run_key(cells[run.cell], backend, plan.seed, run.repeat, run.attempt)
    ]
    if not matching:
        cause = "this is missing or damaged, and no run here is of this study, back end and seed"
        hint = "Give the command that made the record, or choose another folder with --out."
        raise BadInput(cause, hint, str(record.folder / MANIFEST))
    by_kernel = {
        run.kernel: Facts({congestion.RELEASE: run.kernel, **run.evidence}, run.versions, {}, run.site)
        for run in matching
    }
    kernels = [Kernel.found(release, facts) for release, facts in by_kernel.items()]
    manifest = make_manifest(plan, backend, next(iter(by_kernel.values())), kernels, arguments, None)
    manifest.started, manifest.recovered = min(run.finished for run in runs), now()
    if os.path.lexists(record.folder / MANIFEST):
        set_aside(record.folder, MANIFEST, "is damaged")
    record.save_manifest(manifest)
    say(f"Note: {MANIFEST} was made again from the study and {count(len(matching), 'run')}.")


def begin(record: Record, plan: Plan, backend: str, lease: Lease, arguments: list[str]) -> Progress:
    """Write record.json, unless the folder holds runs that must not be pooled with the plan's."""
    earlier = record.manifest() if record.runs.is_dir() else None
    if earlier:
        refuse_other_machines(record.folder, earlier, lease.facts)
        for tool, version in lease.facts.tools.items():
            if earlier.versions.get(tool, version) != version:
                say(f"Note: earlier runs used {earlier.versions[tool]}, and this is {version}.")
    manifest = make_manifest(plan, backend, lease.facts, lease.kernels, arguments, earlier)
    progress = Progress(record, manifest, plan)
    refuse_other_kernels(record.folder, progress.runs, lease.kernels)
    if reused := sum(run.is_valid and bool(run.cell.user_commands) for run in progress.runs):
        say(
            f"Note: the record keeps its {count(reused, 'finished run')}. If you changed a program that"
            " is not one of the study's files, use a new folder with --out."
        )
    if earlier and progress.lacking():
        refuse_older_method(record)
    if earlier and progress.runs and manifest.backend_info.is_virtual:
        manifest.hosts = _all_builds(earlier.hosts, manifest.hosts) if progress.lacking() else earlier.hosts
    record.save_manifest(manifest)
    return progress


def if_finished(record: Record, plan: Plan, arguments: list[str]) -> Progress | None:
    """Bring record.json up to date and return the progress, if no run is pending. Otherwise return None.

    A finished record then needs no machines to judge an edited claim. Its hosts may be long gone.
    """
    manifest = record.manifest()
    if not manifest or manifest.arguments != arguments or backends.holding(record.folder):
        return None
    try:
        plan = plan.for_machines(manifest.available, manifest.why_not, manifest.capacity)
    except BadInput:
        return None
    # The machines may have what they were never asked for.
    if {need for cell in plan.cells for need in plan.lacks(cell)} - {*manifest.why_not, *plan.stock, GPU}:
        return None
    progress = Progress(record, replanned(manifest, plan), plan)
    if progress.pending():
        return None
    progress.plan = plan.without(manifest.failed)
    record.save_manifest(progress.manifest)
    return progress


def _all_builds(earlier: dict[str, str], here: dict[str, str]) -> dict[str, str]:
    """Return this machine's details, with every system and lab build that has made runs for the record."""
    merged = dict(here)
    for name in here.keys() & {"host system", "lab build"}:
        merged[name] = "; ".join(dict.fromkeys([*earlier.get(name, "unrecorded").split("; "), here[name]]))
    return merged
