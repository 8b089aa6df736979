"""A pipeline's stages as cells, each with an id of all that determines its result."""

from __future__ import annotations

import graphlib
import math
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import BaseModel, TypeAdapter

from fabrepro.core.downloads import sha256_of
from fabrepro.core.errors import BadInput, suggest
from fabrepro.pipelines.sample_sheet import named_rows
from fabrepro.plan import builders
from fabrepro.plan.cell import Cell, digest
from fabrepro.study.claim import Measure
from fabrepro.study.load import Source
from fabrepro.study.pipeline import Pipeline, Stage, Stock, pipeline_under, written_under
from fabrepro.study.units import SUFFIX, Value
from fabrepro.study.yamlfile import Keys, key_in
from fabrepro.testbed.cores import MAX_CONTENTION, Usage
from fabrepro.testbed.job import Job, Outcome
from fabrepro.testbed.topology import Topology
from fabrepro.workloads.base import Judgement, Metric
from fabrepro.workloads.common.timing import names_a_duration, names_a_speed

# MERGED: Judge a pipeline's stage from the files that its run keeps.
# The exit status of a stage that has too little data for its method.
_REFUSES = 3
REFUSED = "refused: "
# This is the `kind` of a stage, where other cells have their workload's.
PIPELINE = "pipeline"
# A stage's columns in runs.csv. The times are summed over its tasks.
SPENT = ("wall_s", "cpu_s", "peak_memory_bytes")


class TaskOutcome(BaseModel):
    """How one task went. stage.json has one for each of a stage's downloads and parts, and its own last."""

    status: int
    fault: str
    # The last line on stderr.
    said: str
    wall_s: float
    cpu_s: float
    peak_memory_bytes: int
    versions: dict[str, str]
    # Fingerprints, by name in its folder.
    read: dict[str, str]
    wrote: dict[str, str]
    # What it says that it left out.
    shortfall: str = ""
    # What it asked of the cores, and the threads that Snakemake gave it. A stored run may lack them.
    usage: Usage | None = None
    threads: int = 0


def task_outcomes(folder: Path) -> dict[str, TaskOutcome]:
    try:
        return TypeAdapter(dict[str, TaskOutcome]).validate_json((folder / "stage.json").read_bytes())
    except (OSError, ValueError):
        return {}


def judge_stage(stage: Stage, name: str, folder: Path) -> Judgement:
    ended = task_outcomes(folder)
    spent = {
        "wall_s": round(sum(each.wall_s for each in ended.values()), 2),
        "cpu_s": round(sum(each.cpu_s for each in ended.values()), 2),
        "peak_memory_bytes": max((each.peak_memory_bytes for each in ended.values()), default=None),
    }
    # A failure comes before a refusal, since it is tried again.
    for label, each in sorted(ended.items(), key=lambda item: item[1].status == _REFUSES):
        said, which = _tidy(each.said), f"{label}: " * (label != name)
        if each.status == _REFUSES:
            return Judgement("invalid", REFUSED + (said or "it gave no reason"), spent, is_refusal=True)
        if each.status:
            cause = each.fault or f"it ended with status {each.status}" + f": {said}" * bool(said)
            return Judgement("failed", which + cause, spent)
    if name not in ended:
        return Judgement("failed", "its stage.json is missing or damaged", spent)
    if unwritten := [file for file in stage.written if file not in ended[name].wrote]:
        return Judgement("invalid", f"it did not write {', '.join(unwritten)}", spent)
    if changed := [
        file for file, then in ended[name].wrote.items() if not _is_as_written(folder / file, then)
    ]:
        return Judgement("invalid", f"{changed[0]} has changed since the stage wrote it", spent)
    shortfall = "; ".join(dict.fromkeys(each.shortfall for each in ended.values() if each.shortfall))
    try:
        return Judgement(
            "valid",
            _tidy(shortfall),
            spent,
            by_repeat=_results(stage, folder / "results.csv"),
        )
    except BadInput as error:
        return Judgement("invalid", f"{Path(error.place).name}: {error.cause}", spent)


def timing_obstacle(
    stage: Stage, result: str, values: Sequence[float], made_by: Iterable[tuple[Stage, Path]]
) -> str:
    """Return why a result cannot decide a claim, if it is a timing and its stages lacked cores.

    `made_by` has the stage and those before it, each with its run's folder.
    """
    tasks = [(each, label, task) for each, folder in made_by for label, task in task_outcomes(folder).items()]
    unit, words = stage.results[result].unit, f"{result} {stage.results[result].label}"
    if unit == "time":
        # A longer time, such as a culture's doubling time, cannot have been measured here.
        was_timed = max(values, default=0) <= sum(task.wall_s for *_, task in tasks)
    else:
        was_timed = unit == "rate" or names_a_duration(words)
    if not (was_timed or names_a_speed(words)):
        return ""
    return next(filter(None, (_shortage(*task) for task in tasks)), "")


def _shortage(stage: Stage, label: str, task: TaskOutcome) -> str:
    if not (usage := task.usage) or not usage.computes:
        return ""
    machine = usage.machine("its machine")
    if stage.threads > (had := min(task.threads, usage.cores)):
        return f"{label} asks for {stage.threads} threads and got {had}: {machine}"
    if usage.contention > MAX_CONTENTION:
        return f"{label} waited for a core for {usage.contention:.0%} of its time: {machine}"
    if usage.threads >= usage.cores > stage.threads:
        return f"{label} filled every core, and may be quicker on more: {machine}"
    return ""


def _is_as_written(file: Path, fingerprint: str) -> bool:
    """Or not kept."""
    return not file.is_file() or sha256_of(file) == fingerprint


def _tidy(text: str) -> str:
    return "".join(filter(str.isprintable, " ".join(text.split())[-400:]))


def _results(stage: Stage, file: Path) -> dict[int, dict[str, float | None]]:
    found: dict[int, dict[str, float | None]] = {}
    for line, row in named_rows(file, ["result", "repeat", "value"]) if stage.results else ():
        name, place = row["result"].lower(), f"{file}:{line}"
        if not (result := stage.results.get(name)):
            continue
        if not re.fullmatch(r"[0-9]{1,18}", row["repeat"]):
            raise BadInput(f"the repeat '{row['repeat'][:50]}' is not a whole number", "", place)
        values, column = found.setdefault(int(row["repeat"]), {}), name + SUFFIX[result.unit]
        # It would count as two repeats, or hide one.
        if column in values:
            raise BadInput(f"{name} has repeat {row['repeat']} twice", "", place)
        try:
            value = math.nan if row["value"].upper() in ("", "NA") else float(row["value"])
        except ValueError:
            raise BadInput(f"'{row['value'][:50]}' is not a number", "", place) from None
        if result.unit == "fraction" and 1 < abs(value) < math.inf:
            raise BadInput(f"{name} is {value:g}, and a fraction is at most 1 (write 0.6 for 60%)", "", place)
        values[column] = value if math.isfinite(value) else None
    return found


_BUILDER = "single_node"


@dataclass(frozen=True, eq=False)
class StageCell(Cell):
    """Its `needs` are the data sets that it or an earlier stage reads."""

    settings: Stage
    name: str
    # The stages that it reads, and with them all that it depends on, in order.
    reads: tuple[StageCell, ...]
    upstream: tuple[StageCell, ...] = field(kw_only=True)
    parts: int
    # The same for any number of seeds, so that more of them rerun none.
    part_id: str
    is_simulated: bool

    depends_on_kernel = False

    @property
    def origin(self) -> str:
        """Return "simulated" if any data that the stage depends on is."""
        return "simulated" if self.is_simulated else "measured"

    @property
    def analysis_fingerprint(self) -> str:
        """Return "", since the stage itself computes its results."""
        return ""

    @property
    def user_commands(self) -> Sequence[str]:
        """Return the stage's commands."""
        return [shlex.join(argv) for argv in (self.settings.each, self.settings.run) if argv]

    @property
    def cores_asked(self) -> int:
        """Return 0, since Snakemake fits a stage's threads to the machine."""
        return 0

    def can_give(self, measure: Measure) -> bool:
        """Return whether the measure names one of this stage's results."""
        return measure.value in self.settings.results

    def judge(self, job: Job, outcome: Outcome, folder: Path) -> Judgement:
        """Check the files that the stage's run keeps, and read its results."""
        return judge_stage(self.settings, self.name, folder)


def stage_cells(
    source: Source, profile: str | None, seeds: int, stock: Mapping[str, Stock]
) -> list[StageCell]:
    """Each comes after those that it reads, and otherwise as the study lists them."""
    pipeline, topology = pipeline_under(source.document, profile), _topology(source)
    reads = {name: _checked_reads(source, profile, pipeline, name) for name in pipeline.stages}
    try:
        graphlib.TopologicalSorter(reads).prepare()
    except graphlib.CycleError as error:
        circle = error.args[1]
        place = written_under(source.document, profile)["stages"][circle[0]]["inputs"]
        cause = f"these stages read each other in a circle: {' → '.join(circle)}"
        raise source.document.error(place, cause, "Remove one of those inputs.") from None
    cells: dict[str, StageCell] = {}

    def add(name: str) -> StageCell:
        if name not in cells:
            read = tuple(map(add, reads[name]))
            stage = pipeline.stages[name]
            data = [given.lower() for given in stage.inputs.values() if "/" not in given]
            recipe = _recipe(source, pipeline, stage, cells, stock)
            is_simulated = any(each.is_simulated for each in read) or stage.simulated
            is_simulated |= any(pipeline.data[each].simulated for each in data)
            part_id, parts = digest(name, recipe, is_simulated), seeds if stage.seeded else stage.parts or 0
            earlier = {each for direct in read for each in (*direct.upstream, direct)}
            values: dict[str, Value] = {"stage": name}
            cells[name] = StageCell(
                experiment="main",
                kind=PIPELINE,
                metrics=tuple(
                    Metric(n, r.unit, r.label or n, signed=not r.log) for n, r in stage.results.items()
                ),
                values=values,
                axes={"stage": "stage"},
                names=values,
                id=digest(part_id, parts),
                setup={"workload": {"kind": PIPELINE, **recipe}},
                topology=topology,
                settings=stage,
                needs=frozenset(data).union(*(each.needs for each in read)),
                computation=None,
                name=name,
                reads=read,
                upstream=tuple(each for each in cells.values() if each in earlier),
                parts=parts,
                part_id=part_id,
                is_simulated=is_simulated,
            )
        return cells[name]

    for name in pipeline.stages:
        add(name)
    return list(cells.values())


def _recipe(
    source: Source,
    pipeline: Pipeline,
    stage: Stage,
    cells: Mapping[str, StageCell],
    stock: Mapping[str, Stock],
) -> dict[str, object]:
    """Not its wording or its resources, which change no result."""

    def identity(given: str) -> str:
        name, _, output = given.partition("/")
        if output:
            return f"{cells[name.lower()].id}/{output}"
        found = stock.get(name.lower())
        return pipeline.data[name.lower()].sha256 or (found.sha256 if found else "")

    environment = pipeline.environment_of(stage)
    return {
        **stage.model_dump(mode="json", include={"run", "each", "parts", "params"}, exclude_defaults=True),
        "files": {name: source.files[name] for name in stage.files},
        "inputs": {name: identity(given) for name, given in stage.inputs.items()},
        "requirements": source.files[environment.requirements] if environment.requirements else "",
        "programs": {program.name: program.version for program in environment.programs},
    }


def _checked_reads(source: Source, profile: str | None, pipeline: Pipeline, name: str) -> list[str]:
    """The stages that it reads, once all that it names is known to exist."""
    stage, written = pipeline.stages[name], written_under(source.document, profile)["stages"][name]
    error = source.document.error
    if stage.environment and stage.environment not in pipeline.environments:
        cause = f"unknown environment '{stage.environment}'"
        raise error(written["environment"], cause, suggest(stage.environment, pipeline.environments))
    offered = [*pipeline.data, *(f"{n}/{file}" for n, s in pipeline.stages.items() for file in s.outputs)]
    reads = []
    for key, given in stage.inputs.items():
        first, slash, output = given.partition("/")
        if first.lower() + slash + output not in offered:
            cause = f"'{given[:70]}' is neither a data set nor one of a stage's outputs"
            raise error(key_in(written["inputs"], key.lower()), cause, suggest(given[:70], offered))
        reads += [first.lower()] * bool(slash)
    return list(dict.fromkeys(reads))


def _topology(source: Source) -> Topology:
    document, block = source.document, source.study.topology or Keys()
    if not isinstance(block, Keys) or str(block.get("builder", _BUILDER)).lower() != _BUILDER:
        raise document.error(block, "a pipeline runs on one node", f"Write topology: {{builder: {_BUILDER}}}")
    builder = builders.builder(_BUILDER)
    settings = document.validate(builder.Settings, {k: v for k, v in block.items() if k != "builder"})
    return builder.build(settings)  # type: ignore[no-any-return]
