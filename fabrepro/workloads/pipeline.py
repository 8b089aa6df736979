"""Judge a pipeline's stage from the files that its run keeps."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from pydantic import BaseModel, TypeAdapter

from fabrepro.data.sheet import named_rows
from fabrepro.downloads import sha256_of
from fabrepro.errors import BadInput
from fabrepro.study.pipeline import Stage
from fabrepro.study.units import SUFFIX
from fabrepro.testbed.usage import MAX_CONTENTION, Usage
from fabrepro.workloads.common.timing_names import names_a_duration, names_a_speed
from fabrepro.workloads.seam import Judgement

# The exit status of a stage that has too little data for its method.
_REFUSES = 3
REFUSED = "refused: "
# A stage's columns in runs.csv. The times are summed over its tasks.
SPENT = ("wall_s", "cpu_s", "peak_memory_bytes")


class Account(BaseModel):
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


def accounts(folder: Path) -> dict[str, Account]:
    try:
        return TypeAdapter(dict[str, Account]).validate_json((folder / "stage.json").read_bytes())
    except (OSError, ValueError):
        return {}


def judge(stage: Stage, name: str, folder: Path) -> Judgement:
    ended = accounts(folder)
    spent = {
        "wall_s": round(sum(each.wall_s for each in ended.values()), 2),
        "cpu_s": round(sum(each.cpu_s for each in ended.values()), 2),
        "peak_memory_bytes": max((each.peak_memory_bytes for each in ended.values()), default=None),
    }
    # A failure comes before a refusal, since it is tried again.
    for label, each in sorted(ended.items(), key=lambda item: item[1].status == _REFUSES):
        said, which = _tidy(each.said), f"{label}: " * (label != name)
        if each.status == _REFUSES:
            return Judgement("invalid", REFUSED + (said or "it gave no reason"), spent)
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
    tasks = [(each, label, task) for each, folder in made_by for label, task in accounts(folder).items()]
    unit, words = stage.results[result].unit, f"{result} {stage.results[result].label}"
    if unit == "time":
        # A longer time, such as a culture's doubling time, cannot have been measured here.
        was_timed = max(values, default=0) <= sum(task.wall_s for *_, task in tasks)
    else:
        was_timed = unit == "rate" or names_a_duration(words)
    if not (was_timed or names_a_speed(words)):
        return ""
    return next(filter(None, (_shortage(*task) for task in tasks)), "")


def _shortage(stage: Stage, label: str, task: Account) -> str:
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
