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

    STUDY is a bundled name, a folder or a YAML file. Nothing is started, and none of the study's code runs.
    """
    options = Options(**given)
    made, backend = options.plan()
    if as_json:
        click.echo(json.dumps(_as_data(made, backend), indent=1))
    else:
        click.echo(overview(made, backend, options))


def request_of(plan: Plan) -> Request:
    from fabrepro.backends.seam import Request

    needs = frozenset().union(*(cell.needs for cell in plan.cells))
    return Request(
        plan.programs(),
        topologies=plan.topologies(),
        needs=needs,
        costs=plan.costs(),
        files=plan.source.paths,
    )


def overview(plan: Plan, backend: Backend, options: Options) -> str:
    from fabrepro.study.analysis import is_outside_code
    from fabrepro.study.units import about

    request, source, sites = request_of(plan), plan.source, options.site_names()
    costs, folder = request.costs, options.folder(plan, backend)
    estimate = backend.estimate(costs)
    says = source.study.profiles[plan.profile].says if plan.profile else ""
    swept: dict[str, dict[str, None]] = {}
    for cell in plan.chosen:
        for name, value in cell.values.items():
            swept.setdefault(name, {})[str(value)] = None
    rows = [
        ["Study", f"{source.name}: {source.study.title}".rstrip(": ")],
        *[["Profile", f"{plan.profile}: {says}".rstrip(": ")]] * bool(plan.profile),
        *([["Scope", plan.scope.says]] if plan.scope else []),
        ["Runs", f"{len(costs):,} (cells: {len(plan.chosen):,}, repeats: {plan.repeats}, seed: {plan.seed})"],
        *([f"  {name}", _some(list(values))] for name, values in swept.items()),
        *skipped_rows(plan),
        ["Claims", str(len(source.study.claims))],
        *[["Code", "analysis.py, which runs only with your consent"]] * is_outside_code(source),
        *[["Files", f"{', '.join(source.files)}, which run only with your consent"]] * bool(source.files),
        *map(list, backend.describe(request)),
        *[["Sites", f"the same at each of {', '.join(sites)}, side by side"]] * (len(sites) > 1),
        [
            "Time",
            f"about {about(estimate.wall_s)}, for {about(sum(cost.seconds for cost in costs))} of tests",
        ],
        ["Record", f"{folder}, {_room(folder, max(1, len(sites)) * sum(cost.disk_bytes for cost in costs))}"],
    ]
    return columns(rows)


def skipped_rows(plan: Plan) -> list[list[str]]:
    skipped = _skipped(plan).items()
    rows = [["Skipped", f"{cells:,} cells that need {need}. {plan.lacking[need]}"] for need, cells in skipped]
    if cut := sum(map(plan.is_cut, plan.cells)):
        rows.append(["Cut", f"{cut:,} cells. They take up to {plan.too_large(plan.cells)}."])
    elif not plan.capacity and any(cell.computation for cell in plan.chosen):
        rows.append(["Cut", "any cells that need more cores or GPUs than the machines turn out to have"])
    return rows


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
        "cut": sum(map(plan.is_cut, plan.cells)),
        "request": dict(backend.describe(request_of(plan))),
        "claims": [claim.id for claim in plan.source.study.claims],
        "cells": [{"experiment": cell.experiment, **cell.columns} for cell in plan.chosen],
    }
