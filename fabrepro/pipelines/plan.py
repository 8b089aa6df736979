"""A pipeline's plan: a pure function of the study, the options and the inventory of its data."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fabrepro.core.errors import BadInput, suggest
from fabrepro.pipelines.data import Found, place_of
from fabrepro.pipelines.stages import SPENT, StageCell, stage_cells
from fabrepro.plan import checks
from fabrepro.plan.cell import Cell, metrics_of
from fabrepro.plan.plan import DEFAULT_SEED, Plan, narrowed, profile_named
from fabrepro.plan.scope import Group, groups
from fabrepro.study.claim import Claim, Test
from fabrepro.study.fields import ValueConflict
from fabrepro.study.load import Source, pipelines
from fabrepro.study.pipeline import Pipeline, Stock, pipeline_under, written_under
from fabrepro.study.yamlfile import key_in
from fabrepro.testbed.job import Cost, Software
from fabrepro.testbed.topology import Capacity

# MERGED: Whether the rest of a study fits its pipeline.
_USUAL_SEEDS = 5
_OF_THE_STUDY = {
    "title",
    "paper",
    "topology",
    "pipeline",
    "repeats",
    "fabric",
    "profiles",
    "claims",
    "deviations",
    "drafted",
}
_OF_A_PROFILE = {"pipeline", "repeats", "whole", "default_on", "says"}


def check_keys(source: Source) -> None:
    document = source.document
    profiles = (document.data.get("profiles") or {}).values()
    for block, known in ((document.data, _OF_THE_STUDY), *((each, _OF_A_PROFILE) for each in profiles)):
        if stray := next((key for key in block or () if key not in known), None):
            hint = "Remove it. A stage has its own files, params and figures."
            raise document.error(stray, f"a study with a pipeline has no '{stray}'", hint)
    checks.check_claim_ids(source)


def check_results(source: Source, profile: str | None, cells: Sequence[StageCell]) -> None:
    document, owner = source.document, {}
    data = pipeline_under(document, profile).data.values()
    known = {group.name.lower() for each in data for group in each.paper.groups}
    for cell in cells:
        for name, result in cell.settings.results.items():
            place = key_in(written_under(document, profile)["stages"][cell.name]["results"], name)
            if name in owner:
                raise document.error(place, f"two stages have the result '{name}'", "Rename one.")
            if unknown := next((group for group in result.groups if group.lower() not in known), None):
                raise document.error(place, f"no data set has the group '{unknown}'", suggest(unknown, known))
            owner[name] = cell
    for index, claim in enumerate(source.study.claims):
        for number, test in enumerate(claim.tests):
            with document.at(document.node("claims", index, "tests", number)):
                _check_test(test, owner)
            with document.at(document.node("claims", index, "tests", number, "expect")):
                checks.check_thresholds(test, metrics_of(cells))


def _check_test(test: Test, owner: dict[str, StageCell]) -> None:
    if not test.measure.value or test.where:
        raise ValueConflict(
            "where" if test.where else "measure",
            "a pipeline's claim takes one result, as in measure: {value: NAME}. Let a stage compute it.",
        )
    name = test.measure.value
    if name not in owner:
        raise ValueConflict("measure", f"unknown result '{name}'. {suggest(name, owner)}")
    if owner[name].settings.results[name].log and min(b.threshold.value for b in test.expect) <= 0:
        raise ValueConflict(
            "expect", f"on logs, '{name}' could never reach 0. Remove its 'log', or move the line."
        )


@dataclass(frozen=True)
class PipelinePlan(Plan):
    """`repeats` is the number of seeds that a seeded stage takes."""

    cells: Sequence[StageCell]
    chosen: Sequence[StageCell]
    # Where the data sets lie, once they have been looked for.
    found: Mapping[str, Found] = field(default_factory=dict)

    cell_noun = "stage"
    run_noun = "stage"

    @property
    def pipeline(self) -> Pipeline:
        return pipeline_under(self.source.document, self.profile)

    @property
    def data_needed(self) -> list[str]:
        return [name for name in self.pipeline.data if any(name in cell.needs for cell in self.chosen)]

    def stage_of(self, result: str) -> StageCell:
        return next(cell for cell in self.cells if result in cell.settings.results)

    def is_over_seeds(self, result: str) -> bool:
        """Its repeats then tell of the method's own noise alone."""
        cell = self.stage_of(result)
        over = cell.settings.results[result].over
        return over == "seeds" if over else any(each.settings.seeded for each in (cell, *cell.upstream))

    def terms_of(self, result: str) -> list[object]:
        """Besides its stage's id, all that could move a verdict on it."""
        cell = self.stage_of(result)
        own, papers = (
            cell.settings.results[result],
            (self.pipeline.data[name].paper for name in sorted(cell.needs)),
        )
        stand_ins = [bool(each.stand_in) for each in (c.settings for c in (*cell.upstream, cell))]
        sizes = [(paper.samples, [(group.name, group.samples) for group in paper.groups]) for paper in papers]
        return [own.log, own.groups, bool(own.stand_in), stand_ins, sizes, *filter(None, [own.over])]

    def why_skipped(self, cell: StageCell) -> str:
        """Empty for a stage that can run."""
        if absent := [self.pipeline.data[name].label for name in sorted(self.lacks(cell))]:
            return f"It needs {' and '.join(absent)}."
        left_out = next((each for each in (cell, *cell.upstream) if each.settings.skip), None)
        if left_out and left_out is not cell:
            return f"It needs the stage {left_out.name}, which is skipped."
        return cell.settings.skip

    def costs(self) -> list[Cost]:
        return [
            Cost(cell.settings.takes * max(1, cell.parts), memory_bytes=round(cell.settings.memory))
            for cell in self.chosen
        ]

    def programs(self) -> dict[str, Sequence[str]]:
        """Those of its environments are the workspace's business."""
        return {}

    def software(self) -> Software | None:
        """Return None, since the workspace has all that the stages need."""
        return None

    def needing_consent(self) -> tuple[list[str], Mapping[str, Path]]:
        """Return the commands of every profile's stages, and all the study's files."""
        return [
            command for pipeline in pipelines(self.source) for command in pipeline.commands()
        ], self.source.paths

    def outside_data(self) -> list[str]:
        """Return the labels of the pipeline's data sets."""
        return [data.label for data in self.pipeline.data.values()]

    def for_machines(
        self, available: Collection[str], why_not: Mapping[str, str], capacity: Capacity | None
    ) -> Plan:
        """Return this plan, since stages need data and nothing of the machines."""
        return self

    def runs_for(self, repeats: int) -> int:
        """Return 1, since a stage's one run has all its seeds."""
        return 1

    def repeats_made(self, valid_runs: Iterable[int]) -> int:
        """Return the number of seeds."""
        return self.repeats

    def seeds_for(self, cell: Cell, repeat: int, attempt: int) -> list[int]:
        """Return no seeds, since none is drawn for an attempt at a stage."""
        return []

    def run_columns(self) -> Sequence[str]:
        """Return the columns for the time and memory that a stage took."""
        return SPENT

    def basis_of(self, claim: Claim) -> tuple[list[Group], Sequence[object]]:
        """Return the stages that a claim tests, and all else that could move its verdict."""
        # More seeds are no edit, so the stages are taken with the usual number.
        cells = stage_cells(self.source, self.profile, _USUAL_SEEDS, self.stock)
        covered = [group for test in claim.tests for group in groups(test, cells, self.known_names)]
        return covered, [self.terms_of(test.measure.subject) for test in claim.tests]

    def where_for(self, claim: Claim) -> str:
        """Return a condition that keeps the stages whose results a claim tests."""
        stages = dict.fromkeys(self.stage_of(test.measure.subject).name for test in claim.tests)
        return " or ".join(f'stage == "{name}"' for name in stages)


def plan_pipeline(
    source: Source,
    stock: Mapping[str, Stock],
    profile: str | None = None,
    repeats: int | None = None,
    seed: int = DEFAULT_SEED,
    where: str | None = None,
) -> PipelinePlan:
    """A data set that `stock` does not name is taken to be there."""
    study, profile = source.study, profile_named(source, profile)
    repeats = repeats or study.repeats_under(profile)
    check_keys(source)
    # Every profile is checked now, and not on the day that someone first asks for it.
    under = {name: stage_cells(source, name, repeats, stock) for name in (None, *study.profiles)}
    for name, cells in under.items():
        check_results(source, name, cells)
    cells, data = under[profile], pipeline_under(source.document, profile).data
    lacking = {name: data[name].how for name, each in stock.items() if each.state == "absent"}
    plan = PipelinePlan(source, profile, repeats, seed, cells, cells, lacking, (), stock=stock)
    wanted = set(narrowed(cells, where))
    asked = [cell for cell in cells if cell in wanted]
    if all(map(plan.why_skipped, asked)):
        how = [
            f"{lacking[name]} It goes in {place_of(data[name])} under FABREPRO_DATA.".strip()
            for name in sorted(plan.lacks(asked[0]))
        ]
        raise BadInput(
            f"no stage can run, such as {asked[0].name}", " ".join([plan.why_skipped(asked[0]), *how])
        )
    needed = {each for cell in asked if not plan.why_skipped(cell) for each in (cell, *cell.upstream)}
    chosen = [cell for cell in cells if cell in needed]
    return PipelinePlan(
        source, profile, repeats, seed, cells, cells, lacking, chosen, where=where, stock=stock
    )
