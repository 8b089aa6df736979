"""Make a lost record.json again from the runs and the study."""

from __future__ import annotations

import os

from fabrepro.errors import BadInput
from fabrepro.plan.plan import Plan, run_key
from fabrepro.record.files import set_aside
from fabrepro.record.manifest import make_manifest, now
from fabrepro.record.store import MANIFEST, LostManifest, Record
from fabrepro.testbed import congestion
from fabrepro.testbed.job import Facts, Kernel
from fabrepro.text import count, say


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
    own = [
        run
        for run in runs
        if run.cell in cells
        and run.job.key == run_key(cells[run.cell], backend, plan.seed, run.repeat, run.attempt)
    ]
    if not own:
        cause = "this is missing or damaged, and no run here is of this study, back end and seed"
        hint = "Give the command that made the record, or choose another folder with --out."
        raise BadInput(cause, hint, str(record.folder / MANIFEST))
    by_kernel = {
        run.kernel: Facts({congestion.RELEASE: run.kernel, **run.evidence}, run.versions, {}, run.site)
        for run in own
    }
    kernels = [Kernel.found(release, facts) for release, facts in by_kernel.items()]
    manifest = make_manifest(plan, backend, next(iter(by_kernel.values())), kernels, arguments, None)
    manifest.started, manifest.recovered = min(run.finished for run in runs), now()
    if os.path.lexists(record.folder / MANIFEST):
        set_aside(record.folder, MANIFEST, "is damaged")
    record.save_manifest(manifest)
    say(f"Note: {MANIFEST} was made again from the study and {count(len(own), 'run')}.")
