"""`fabrepro reproduce` for a pipeline."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from pathlib import Path

import click

from fabrepro import backends
from fabrepro.backends.seam import Backend
from fabrepro.cli.consent import confirm_changes
from fabrepro.cli.inventory import take_inventory
from fabrepro.cli.options import Options
from fabrepro.cli.plan import overview, request_of
from fabrepro.pipeline import run_stages, unfinished, wanted
from fabrepro.plan.pipeline import PipelinePlan, plan_pipeline
from fabrepro.plan.tasks import workspace_of
from fabrepro.record.contents import Contents
from fabrepro.record.manifest import replanned
from fabrepro.record.pooling import refuse_other_study
from fabrepro.record.recovery import recover_manifest
from fabrepro.record.store import LostManifest, Record, writing
from fabrepro.report.findings import Findings
from fabrepro.study.load import Source
from fabrepro.sweep import Sweep, begin


def reproduce(options: Options, source: Source, backend: Backend, folder: Path) -> tuple[Findings, int]:
    """With the number of stages that still have no valid run."""
    profile, seeds, seed, where = options.choices(source)
    plan, data = take_inventory(source, (profile, seeds, seed, where), fetch=True)
    # To drop seeds that have run would be to pick the evidence.
    try:
        earlier = Record(folder).manifest() if (folder / "runs").is_dir() else None
    except LostManifest:
        earlier = None
    if earlier and earlier.profile == plan.profile and earlier.repeats > plan.repeats:
        click.echo(f"Note: the record has {earlier.repeats} seeds, and keeps them all.", err=True)
        plan = plan_pipeline(source, plan.stock, profile, earlier.repeats, seed, where)
    with writing(folder) as record:
        click.echo(overview(plan, backend, options) + "\n", err=True)
        recover_manifest(record, plan, backend.name, options.arguments(backend.name))
        refuse_other_study(record, plan, backend.name, options.inventory.stem if options.inventory else None)
        if not (sweep := _if_complete(record, options, plan)):
            confirm, workspace = partial(confirm_changes, yes=options.yes), workspace_of(plan, data)
            request = replace(
                request_of(plan), scratch=record.scratch, folder=folder, confirm=confirm, workspace=workspace
            )
            with backend.acquire(request) as lease:
                sweep = begin(record, plan, backend.name, lease, options.arguments(backend.name))
                run_stages(sweep, plan, data, lease)

        from fabrepro.report.build import write_report

        findings = write_report(
            record, sweep.manifest, plan, Contents.measured(plan, sweep.runs, sweep.unused), [], {}
        )
    return findings, len(unfinished(sweep, plan))


def _if_complete(record: Record, options: Options, plan: PipelinePlan) -> Sweep | None:
    """To judge an edited claim, a finished record needs no machine."""
    manifest = record.manifest()
    if not manifest or manifest.arguments != options.arguments(manifest.backend):
        return None
    sweep = Sweep(record, replanned(manifest, plan), plan)
    if wanted(sweep, plan) or options.keep or backends.holding(record.folder):
        return None
    record.save_manifest(sweep.manifest)
    return sweep
