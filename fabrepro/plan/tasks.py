"""A pipeline's plan as the tasks that Snakemake schedules, and what a machine needs for them."""

from __future__ import annotations

import json
import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from fabrepro.data.inventory import Found
from fabrepro.data.sheet import Download
from fabrepro.plan.cell import digest
from fabrepro.plan.pipeline import PipelinePlan
from fabrepro.plan.stages import StageCell
from fabrepro.testbed.workspace import Environment, Workspace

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
