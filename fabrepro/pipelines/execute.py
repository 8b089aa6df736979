"""Run the stages that a record lacks. They go to the machine as one job, and come back as a run each."""

from __future__ import annotations

import json
import math
import shutil
import sys
import tarfile
import zlib
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from fabrepro import __version__
from fabrepro.backends.base import Lease
from fabrepro.core.errors import Failure
from fabrepro.pipelines.data import Found
from fabrepro.pipelines.plan import PipelinePlan
from fabrepro.pipelines.sample_sheet import Download
from fabrepro.pipelines.stages import StageCell
from fabrepro.plan.cell import digest
from fabrepro.plan.plan import run_key
from fabrepro.record.evidence import Progress
from fabrepro.record.manifest import now
from fabrepro.record.store import StoredRun
from fabrepro.testbed.job import LAUNCHER, Command, Cost, Environment, Job, Outcome, Workspace, output_of

# MERGED: A pipeline's plan as the tasks that Snakemake schedules, and what a machine needs for them.
Task = dict[str, Any]
Data = Mapping[str, Found]


def workspace_of(plan: PipelinePlan, data: Data) -> Workspace:
    source, stages = plan.source, [cell.settings for cell in plan.chosen]
    used = {s.environment: plan.pipeline.environment_of(s) for s in stages if s.environment}
    names = {
        *(name for s in stages for name in s.files),
        *filter(None, (e.requirements for e in used.values())),
    }
    found = [data[name] for name in plan.data_needed]
    return Workspace(
        {
            name: Environment(source.files.get(each.requirements or "", ""), each.compiles, each.programs)
            for name, each in used.items()
        },
        {source.files[name]: source.paths[name] for name in sorted(names)}
        | {each.stock.sha256: each.path for each in found if each.path},
        {file.md5: file.size_bytes for each in found for file in each.reads},
    )


def tasks_of(plan: PipelinePlan, data: Data, wanted: Collection[StageCell]) -> dict[str, Task]:
    """With those of earlier stages, which Snakemake leaves alone if the machine still has them."""
    tasks: dict[str, Task] = {}
    for cell in plan.chosen:
        if cell not in wanted and not any(cell in each.upstream for each in wanted):
            continue
        links, own = dict(_links(plan, cell, data)), dict(_downloads(plan, cell, data))
        after = [_folder(plan, each) for each in cell.reads] + [task["folder"] for task in own.values()]
        parts = {}
        for part in range(1, cell.parts + 1):
            parts[f"part_{part}_of_{cell.name}"] = _task(plan, cell, part, links, after)
        links |= {f"parts/{number}": task["folder"] for number, task in enumerate(parts.values(), 1)}
        last = _task(plan, cell, 0, links, after + [task["folder"] for task in parts.values()])
        tasks |= (
            own | parts | {f"stage_{cell.name}": last | {"is_wanted": cell in wanted, "own": [*own, *parts]}}
        )
    return tasks


def seed_of(plan: PipelinePlan, cell: StageCell, part: int = 0) -> int:
    """Not from its id, so that a changed parameter meets the same random numbers."""
    return int(digest("seed", plan.seed, cell.name, part), 16) % 2**31


def command_of(plan: PipelinePlan, cell: StageCell, part: int = 0) -> tuple[str, ...]:
    stage = cell.settings
    values = {**stage.params, "seed": seed_of(plan, cell, part), "part": part, "parts": stage.parts or 0}
    argv = stage.each if part else stage.run
    for name, value in values.items():
        text = value if isinstance(value, str) else json.dumps(value)
        argv = tuple(word.replace(f"{{{name}}}", text) for word in argv)
    return argv


def _folder(plan: PipelinePlan, cell: StageCell, part: int = 0) -> str:
    if part:
        return f"parts/{cell.name}-{digest(cell.part_id, plan.seed)}/{part}"
    return f"stages/{cell.name}-{digest(cell.id, plan.seed)}"


def _links(plan: PipelinePlan, cell: StageCell, data: Data) -> Iterator[tuple[str, str]]:
    reads = {each.name: each for each in cell.reads}
    for name, given in cell.settings.inputs.items():
        first, _, output = given.partition("/")
        if output:
            yield name, f"{_folder(plan, reads[first.lower()])}/{output}"
            continue
        found = data[first.lower()]
        yield name + "/samples.csv" * bool(found.reads), f"store/{found.stock.sha256}"
        yield from ((f"{name}/{file.name}", f"reads/{file.md5}/file") for file in found.reads)


def _downloads(plan: PipelinePlan, cell: StageCell, data: Data) -> Iterator[tuple[str, Task]]:
    for name in (given.lower() for given in cell.settings.inputs.values() if "/" not in given):
        for file in data[name].reads:
            yield f"download_{file.md5}", _download(file, plan.pipeline.data[name].geo or "")


def _download(file: Download, series: str) -> Task:
    return {
        **{key: [] for key in ("after", "watched")},
        **{key: {} for key in ("files", "links", "params", "variables")},
        "label": f"download of {file.name}",
        "folder": f"reads/{file.md5}",
        "argv": [file.url, file.md5, str(file.size_bytes), series],
        "environment": "",
        "outputs": ["file"],
        "threads": 1,
        "resources": {"downloads": 1},
        "time_limit_s": None,
        "is_wanted": False,
    }


def _task(plan: PipelinePlan, cell: StageCell, part: int, links: Mapping[str, str], after: list[str]) -> Task:
    stage = cell.settings
    variables = {
        "SEED": seed_of(plan, cell, part),
        "ORIGIN": cell.origin,
        "PART": part,
        "PARTS": stage.parts or 0,
    }
    resources = {"mem_mb": stage.memory / 1e6, "runtime": (stage.time_limit or 0) / 60}
    return {
        "label": cell.name + f", {'seed' if stage.seeded else 'part'} {part}" * bool(part),
        "folder": _folder(plan, cell, part),
        "after": after,
        "argv": command_of(plan, cell, part),
        "environment": stage.environment or "",
        "files": {name: plan.source.files[name] for name in stage.files},
        "links": dict(links),
        "watched": [name for name in stage.inputs if name in links],
        "params": stage.params,
        "variables": {f"FABREPRO_{name}": str(value) for name, value in variables.items()},
        "outputs": [] if part else stage.written,
        "kept": [] if part else stage.kept,
        "threads": stage.threads,
        "resources": {name: math.ceil(value) for name, value in resources.items() if value},
        "time_limit_s": stage.time_limit,
        "is_wanted": False,
    }


_STEP = "pipeline"
# A stage may have a limit of its own.
_TIME_LIMIT_S = 60 * 86400


def run_stages(progress: Progress, plan: PipelinePlan, lease: Lease) -> None:
    """Run the pending stages as one job, and add a run to the record for each that ends."""
    pending, data = progress.pending(), plan.found
    runs = {cell: _run_of(progress, plan, cell, lease) for cell in plan.chosen if cell in pending}
    scratch, topology = progress.record.scratch, plan.chosen[0].topology
    if runs:
        step = Command(
            _STEP, topology.nodes[0].name, (LAUNCHER, "run"), json.dumps(tasks_of(plan, data, runs))
        )
        # The same after a kill, so that a job that went on without this process is found again.
        key = digest([run.job.key for run in runs.values()], step.stdin)
        cost = Cost(sum(run.job.cost.seconds for run in runs.values()))
        job = Job(key, plan.seed, topology, {}, (step,), _TIME_LIMIT_S, cost)
        lease.boot(lease.kernels[0])
        lease.announce([job])
        print(f"Running {', '.join(cell.name for cell in runs)}", file=sys.stderr)
        for _, outcome in lease.execute([job], scratch):
            for cell in _unpacked(scratch / key, runs):
                run = progress.keep(cell, runs[cell].model_copy(update={"finished": now()}))
                if not run.is_valid:
                    print(f"  {cell.name}, {run.judgement.status}: {run.judgement.reason}", file=sys.stderr)
            said = outcome.fault or output_of(scratch / key, _STEP, "err").strip()
            has_failed = outcome.fault or any(outcome.exit_statuses.values())
        if has_failed:
            raise Failure(
                "the pipeline stopped" + f": {said[-1500:]}" * bool(said), "The same command goes on."
            )
    # The machine has the results of an earlier command's job, for any stage that still wants them.
    for _ in lease.leftovers(scratch):
        continue


def _run_of(progress: Progress, plan: PipelinePlan, cell: StageCell, lease: Lease) -> StoredRun:
    attempt, manifest = progress.next_attempt(cell, 1), progress.manifest
    node = cell.topology.nodes[0].name
    steps = [Command(f"part-{n}", node, command_of(plan, cell, n)) for n in range(1, cell.parts + 1)]
    job = Job(
        key=run_key(cell, manifest.backend, plan.seed, 1, attempt),
        seed=seed_of(plan, cell),
        topology=cell.topology,
        sysctls={},
        steps=(*steps, Command("stage", node, command_of(plan, cell))),
        time_limit_s=cell.settings.time_limit or _TIME_LIMIT_S,
        cost=Cost(cell.settings.takes * max(1, cell.parts)),
    )
    return StoredRun(
        cell=cell.id,
        repeat=1,
        attempt=attempt,
        backend=manifest.backend,
        site=manifest.site,
        kernel=lease.facts.kernel,
        versions={"fabrepro": __version__, **lease.facts.tools},
        finished="",
        job=job,
        outcome=Outcome(),
    )


def _unpacked(folder: Path, runs: dict[StageCell, StoredRun]) -> Iterator[StageCell]:
    """The stages that ended, once their files lie in the scratch folder. A cut archive gives none."""
    targets = {cell.name: folder.with_name(run.job.key) for cell, run in runs.items()}
    try:
        with tarfile.open(folder / f"{_STEP}.out", "r:gz") as archive:
            for member in archive:
                stage, *inside = PurePosixPath(member.name).parts
                content = archive.extractfile(member) if member.isfile() else None
                if content and stage in targets and inside and ".." not in inside:
                    (file := targets[stage].joinpath(*inside)).parent.mkdir(parents=True, exist_ok=True)
                    with file.open("wb") as stream:
                        shutil.copyfileobj(content, stream)
    except (FileNotFoundError, EOFError, tarfile.TarError, zlib.error):
        return
    yield from (cell for cell in runs if targets[cell.name].is_dir())
