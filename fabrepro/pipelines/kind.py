"""A pipeline as a kind of study: how it is planned with the data at hand, executed and judged."""

from __future__ import annotations

import shutil
from collections.abc import Callable, Sequence
from dataclasses import astuple, replace
from typing import TYPE_CHECKING, cast

from fabrepro import backends
from fabrepro.backends.base import Backend, BackendOptions, Lease
from fabrepro.core import environment
from fabrepro.core.console import say
from fabrepro.core.errors import BadInput, Failure
from fabrepro.core.plugins import BACKENDS
from fabrepro.pipelines import data as inventory
from fabrepro.pipelines.data import Found, describe
from fabrepro.pipelines.execute import run_stages, workspace_of
from fabrepro.pipelines.plan import PipelinePlan, plan_pipeline
from fabrepro.plan.plan import Plan, Selection
from fabrepro.record.contents import Contents
from fabrepro.record.evidence import Progress
from fabrepro.record.manifest import Manifest
from fabrepro.record.published import DataSet
from fabrepro.study.analysis import Functions
from fabrepro.study.load import Source
from fabrepro.study.pipeline import Stock
from fabrepro.study.units import about
from fabrepro.testbed.job import Workspace

if TYPE_CHECKING:
    from fabrepro.claims.findings import Findings
    from fabrepro.report.layout import Layout


class PipelineKind:
    """This kind of study has stages, which read data sets and each other's files."""

    can_import = False
    needs_workspace = True

    @property
    def layout(self) -> Layout:
        """Return the layout of a pipeline's report."""
        from fabrepro.pipelines.report import PipelineLayout

        return PipelineLayout()

    def default_backend(self, source: Source) -> str:
        """Return `local`."""
        return "local"

    def check(self, source: Source) -> None:
        """Plan the stages as if all their data were there."""
        plan_pipeline(source, {})

    def plan(self, source: Source, selection: Selection, backend: Backend, options: BackendOptions) -> Plan:
        """Plan the stages with the data that is on this machine now."""
        if not backends.info(backend.name).runs_pipelines:
            able = [name for name in BACKENDS.names() if backends.info(name).runs_pipelines]
            raise BadInput(
                f"the {backend.name} back end runs no pipelines", f"Use --backend {' or '.join(able)}."
            )
        allowed = set() if backend.is_remote else {"snakemake"}
        if unknown := sorted(options.program.keys() - allowed):
            hint = "On the local back end, a pipeline takes snakemake."
            raise BadInput(f"the study takes no program '{unknown[0]}'", hint, "--program")
        return _take_inventory(source, selection, fetch=False)

    def stored_plan(self, source: Source, manifest: Manifest) -> Plan:
        """Plan the stages with the data that the record had."""
        return plan_pipeline(source, manifest.inventory, manifest.profile, manifest.repeats, manifest.seed)

    def describe(self, plan: Plan, backend: Backend) -> tuple[list[list[str]], str]:
        """Return the rows on the stages and their data, and the time that they take on one core."""
        spent = about(sum(cost.seconds for cost in plan.costs()))
        return _rows(cast(PipelinePlan, plan), not backend.is_remote), f"about {spent} of one core"

    def with_inputs(self, plan: Plan, earlier: Manifest | None) -> Plan:
        """Download the data that is missing, and keep all the seeds that the record already has."""
        seeds = plan.repeats
        # To drop seeds that have run would be to pick the evidence.
        if earlier and earlier.profile == plan.profile and earlier.repeats > seeds:
            say(f"Note: the record has {earlier.repeats} seeds, and keeps them all.")
            seeds = earlier.repeats
        return _take_inventory(plan.source, Selection(plan.profile, seeds, plan.seed, plan.where), fetch=True)

    def execute(
        self, progress: Progress, lease: Lease, functions: Functions, after_pass: Callable[[float], object]
    ) -> None:
        """Run the pending stages. There is only one pass."""
        run_stages(progress, cast(PipelinePlan, progress.plan), lease)

    def judge(
        self,
        manifest: Manifest,
        plan: Plan,
        contents: Contents,
        data_sets: Sequence[DataSet],
        functions: Functions,
    ) -> Findings:
        """Judge the claims on the stages' results."""
        from fabrepro.pipelines.verdicts import judge_pipeline

        return judge_pipeline(manifest, cast(PipelinePlan, plan), contents)


def _take_inventory(source: Source, selection: Selection, fetch: bool) -> PipelinePlan:
    """Plan with the data that there is. With `fetch`, first get all that the stages read, except reads."""
    found: dict[str, Found] = {}

    def planned() -> PipelinePlan:
        return plan_pipeline(source, {name: each.stock for name, each in found.items()}, *astuple(selection))

    plan = planned()
    for name, data in plan.pipeline.data.items():
        try:
            found[name] = inventory.look_for(data)
        except Failure:
            if name in plan.data_needed:
                raise
            found[name] = Found(Stock(state="to download"))
    # The optional ones first, since without one, others may not be needed.
    for optional in (True, False) if fetch else ():
        plan, failed = planned(), list[str]()
        for name in plan.data_needed:
            data = plan.pipeline.data[name]
            if data.optional == optional and found[name].stock.state == "to download":
                # After one failure the rest are only listed, so that no network means one wait.
                found[name] = Found(Stock(state="absent")) if failed else inventory.fetch(data)
                failed += [name] * (found[name].stock.state == "absent" and not optional)
        if failed:
            raise _missing(plan, failed, found[failed[0]].why)
    plan = replace(planned(), found=found)
    # Until the data is fetched, nothing is known about the workspace's contents.
    return replace(plan, workspace=workspace_of(plan, found) if fetch else Workspace({}, {}, {}))


def _missing(plan: PipelinePlan, names: list[str], why: str) -> Failure:
    lines = ["Put these in a folder, and give the same command with FABREPRO_DATA=FOLDER in front."]
    for data in (plan.pipeline.data[name] for name in names):
        lines += [
            data.label,
            f"  from     {inventory.address_of(data)}",
            f"  put at   FOLDER/{inventory.place_of(data)}",
        ]
        lines += [
            f"  SHA-256  {data.sha256}"
            if data.sha256
            else "  as docs/guides/data.md describes a sample sheet"
        ]
    return Failure(f"input data is missing: {why}", "\n  ".join(lines))


def _rows(plan: PipelinePlan, is_here: bool) -> list[list[str]]:
    """The stages and the data, for a plan's overview."""
    found = [
        ["Stages", f"{len(plan.chosen)} of {len(plan.cells)} (seeds: {plan.repeats}, seed: {plan.seed})"]
    ]
    for cell in plan.cells:
        why = plan.why_skipped(cell) or "--where leaves it out."
        found.append([f"  {cell.name}", cell.settings.says if cell in plan.chosen else f"SKIPPED. {why}"])
    named = {*plan.data_needed, *(name for cell in plan.cells for name in plan.lacks(cell))}
    shown = {name: data for name, data in plan.pipeline.data.items() if name in named}
    found += [["Data", "against what the paper used"]] * bool(shown)
    for name, data in shown.items():
        found.append([f"  {name}", f"{describe(data, plan.stock[name])}. {plan.lacking.get(name, '')}"])
    if size := sum(plan.stock[name].size_bytes for name, data in shown.items() if data.geo):
        there = next(
            folder for folder in (environment.cache(), *environment.cache().parents) if folder.exists()
        )
        free = f", and the cache's disk has {shutil.disk_usage(there).free / 1e9:,.1f} GB free" * is_here
        found.append(["Disk", f"the reads take {size / 1e9:,.1f} GB{free}"])
    return found
