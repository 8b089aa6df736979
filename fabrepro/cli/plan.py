"""`fabrepro plan`: what a study would run."""

from __future__ import annotations

import json
import os
import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from fabrepro.cli.options import Options, study_options
from fabrepro.cli.terminal import columns

if TYPE_CHECKING:
    from fabrepro.backends.seam import Backend, Request
    from fabrepro.plan.plan import Plan


@click.command()
@study_options
@click.option("--json", "as_json", is_flag=True, help="For programs, with every cell.")
def plan(as_json: bool, **given: Any) -> None:
    """Show the runs, resources and expected time.

    STUDY is a bundled name, a folder or a YAML file. Nothing is started. Of the study's code only a
    builder of its own runs, and that with your consent.
    """
    options = Options(**given)
    made, backend = options.plan()
    if as_json:
        click.echo(json.dumps(_as_data(made, backend), indent=1))
    else:
        click.echo(overview(made, backend, options))


def request_of(plan: Plan) -> Request:
    from fabrepro.backends.seam import Request
    from fabrepro.testbed.workspace import Workspace

    needs = frozenset().union(*(cell.needs for cell in plan.cells))
    return Request(
        plan.programs(),
        topologies=plan.topologies(),
        needs=needs,
        costs=plan.costs(),
        files=plan.source.paths,
        runs_commands=bool(plan.source.study.pipeline)
        or any(cell.workload.runs_commands(cell.settings) for cell in plan.chosen),
        # Its contents wait for the data.
        workspace=Workspace({}, {}, {}) if plan.source.study.pipeline else None,
    )


def overview(plan: Plan, backend: Backend, options: Options) -> str:
    from fabrepro.plan.pipeline import PipelinePlan
    from fabrepro.study.analysis import is_outside_code
    from fabrepro.study.load import is_bundled
    from fabrepro.study.units import about

    request, source, sites = request_of(plan), plan.source, options.site_names()
    folder, spent = options.folder(plan, backend), about(sum(cost.seconds for cost in request.costs))
    if isinstance(plan, PipelinePlan):
        from fabrepro.cli import inventory

        work, time, record = (
            inventory.rows(plan, not backend.is_remote),
            f"about {spent} of one core",
            str(folder),
        )
    else:
        size = max(1, len(sites)) * sum(cost.disk_bytes for cost in request.costs)
        work, record = _cell_rows(plan, len(request.costs)), f"{folder}, {_room(folder, size)}"
        time = f"about {about(backend.estimate(request.costs).wall_s)}, for {spent} of tests"
    says = source.study.profiles[plan.profile].says if plan.profile else ""
    files = f"{', '.join(source.files)}, which run only with your consent"
    rows = [
        ["Study", f"{source.name}: {source.study.title}".rstrip(": ")],
        *[["Profile", f"{plan.profile}: {says}".rstrip(": ")]] * bool(plan.profile),
        *([["Scope", plan.scope.says]] if plan.scope else []),
        *work,
        ["Claims", str(len(source.study.claims))],
        *[["Code", "analysis.py, which runs only with your consent"]] * is_outside_code(source),
        *[["Files", files]] * bool(source.files and not is_bundled(source)),
        *map(list, backend.describe(request)),
        *_cores_rows(plan, backend),
        *[["Sites", f"the same at each of {', '.join(sites)}, side by side"]] * (len(sites) > 1),
        ["Time", time],
        ["Record", record],
    ]
    return columns(rows)


def _cell_rows(plan: Plan, runs: int) -> list[list[str]]:
    swept: dict[str, dict[str, None]] = {}
    for cell in plan.chosen:
        for name, value in cell.values.items():
            swept.setdefault(name, {})[str(value)] = None
    modes = _offload(plan)
    return [
        ["Runs", f"{runs:,} (cells: {len(plan.chosen):,}, repeats: {plan.repeats}, seed: {plan.seed})"],
        *([f"  {name}", _some(list(values))] for name, values in swept.items()),
        *([["Offload", modes]] if modes else []),
        *skipped_rows(plan),
    ]


def _offload(plan: Plan) -> str:
    from fabrepro.plan.offload import describe

    return describe({cell: cell.topology.offload for cell in plan.chosen})


def skipped_rows(plan: Plan) -> list[list[str]]:
    skipped = _skipped(plan).items()
    rows = [["Skipped", f"{cells:,} cells that need {need}. {plan.lacking[need]}"] for need, cells in skipped]
    if cut := sum(map(plan.is_cut, plan.cells)):
        rows.append(["Cut", f"{cut:,} cells. They take up to {plan.too_large(plan.cells)}."])
    elif not plan.capacity and any(cell.computation for cell in plan.chosen):
        rows.append(["Cut", "any cells that need more cores or GPUs than the machines turn out to have"])
    return rows


def _cores_rows(plan: Plan, backend: Backend) -> list[list[str]]:
    """Return the row on cells whose commands name more cores than the back end is known to have."""
    from fabrepro.text import count
    from fabrepro.workloads.common.settings import Timed
    from fabrepro.workloads.common.timing import cores_asked

    wanted = [
        max((asked[1] for asked in map(cores_asked, cell.settings.commands.values()) if asked), default=0)
        for cell in plan.chosen
        if isinstance(cell.settings, Timed)
    ]
    if not any(wanted) or not (capacity := backend.capacity(plan.chosen[0].topology)):
        return []
    if not (cells := sum(cores > max(capacity.cores.values()) for cores in wanted)):
        return []
    short = f"{count(cells, 'cell')}, with up to {max(wanted)} threads on {capacity}"
    return [["Too large", f"{short}. If they compute, their times decide no claim."]]


def _room(folder: Path, size: int) -> str:
    free = shutil.disk_usage(next(filter(os.path.exists, (folder, *folder.absolute().parents)))).free
    too_little = f", and the disk has ONLY {free / 1e6:,.0f} MB free" * (free < size)
    return f"about {max(size / 1e6, 1):,.0f} MB{too_little}"


def _some(values: list[str]) -> str:
    return ", ".join(values if len(values) <= 10 else [*values[:8], "…", values[-1]])


def _skipped(plan: Plan) -> dict[str, int]:
    counts = {need: sum(need in cell.needs for cell in plan.cells) for need in plan.lacking}
    return {need: cells for need, cells in counts.items() if cells}


def _as_data(plan: Plan, backend: Backend) -> dict[str, object]:
    from fabrepro.plan.pipeline import PipelinePlan

    costs = plan.costs()
    estimate = backend.estimate(costs)
    return {
        "study": plan.source.name,
        "backend": backend.name,
        "profile": plan.profile,
        "scope": plan.scope.says if plan.scope else None,
        "seed": plan.seed,
        "repeats": plan.repeats,
        "runs": len(costs),
        "test_time_s": sum(cost.seconds for cost in costs),
        "expected_wall_s": round(estimate.wall_s),
        "jobs": estimate.parallel,
        "memory_bytes": estimate.memory_bytes,
        "skipped": [
            {"need": need, "cells": cells, "how": plan.lacking[need]}
            for need, cells in _skipped(plan).items()
        ],
        "offload": _offload(plan) or None,
        "cut": sum(map(plan.is_cut, plan.cells)),
        "request": dict(backend.describe(request_of(plan))),
        "claims": [claim.id for claim in plan.source.study.claims],
        "cells": [{"experiment": cell.experiment, **cell.columns} for cell in plan.chosen],
        "data": {name: stock.model_dump() for name, stock in plan.stock.items()}
        if isinstance(plan, PipelinePlan)
        else {},
    }
