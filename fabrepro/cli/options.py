"""The options that `plan` and `reproduce` share, and the plan that they give."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from fabrepro.errors import BadInput

if TYPE_CHECKING:
    from fabrepro.backends.seam import Backend
    from fabrepro.plan.plan import Plan
    from fabrepro.study.load import Source
    from fabrepro.testbed.capacity import Capacity

Callback = Callable[..., Any]


def _pairs(_: click.Context, option: click.Parameter, given: Sequence[str]) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for left, _sign, right in (text.partition("=") for text in given):
        if not (left.strip() and right.strip()) or left.strip() in pairs:
            raise click.BadParameter(f"write {option.metavar}, once for each name")
        pairs[left.strip()] = right.strip()
    return pairs


def pairs_option(flag: str, name: str, metavar: str, text: str) -> Callable[[Callback], Callback]:
    return click.option(flag, name, multiple=True, metavar=metavar, callback=_pairs, help=text)


yes_option = click.option(
    "--yes", "-y", is_flag=True, help="Run an outside study's code, and change hosts, without asking."
)
strict_option = click.option(
    "--strict", is_flag=True, help='Exit 3 unless the study is "substantially reproduced".'
)
_OPTIONS = (
    click.argument("study"),
    click.option(
        "--backend",
        metavar="NAME",
        help="lab, local, ssh or fabric.  [default: lab; local for LAMMPS and pipelines]",
    ),
    pairs_option(
        "--program",
        "programs",
        "NAME=PATH",
        "Your own lmp, mpiexec or snakemake, in place of the pinned one.",
    ),
    click.option(
        "--inventory", "-i", type=click.Path(path_type=Path), metavar="FILE", help="The hosts, for ssh."
    ),
    click.option(
        "--site",
        "sites",
        multiple=True,
        metavar="NAME",
        help="A FABRIC site, or A+B for a wan. Several, or A,B, give a record each and a comparison.",
    ),
    click.option(
        "--kernel-source",
        "kernel_sources",
        multiple=True,
        metavar="PATH",
        help="A Linux tree for the lab: a folder, tarball or .deb. Cells take the first that serves them.",
    ),
    click.option(
        "--snakemake-profile",
        type=click.Path(exists=True, file_okay=False, path_type=Path),
        metavar="DIR",
        help="Snakemake's settings for a pipeline, such as a cluster's executor.",
    ),
    click.option("--keep", is_flag=True, help="Keep the FABRIC slice after the sweep."),
    click.option("--profile", metavar="NAME", help="One of the study's profiles, such as quick."),
    click.option(
        "--repeats", type=click.IntRange(1, 1000), metavar="N", help="Runs per cell, or a pipeline's seeds."
    ),
    click.option(
        "--seed", type=click.IntRange(min=0), metavar="N", help="Decides every run's noise.  [default: 1]"
    ),
    click.option(
        "--jobs",
        "-j",
        type=click.IntRange(1, 4096),
        metavar="N",
        help="Lab guests at once, a pipeline's cores, or copies of the topology on FABRIC."
        "  [default: cores; 1 copy]",
    ),
    click.option(
        "--scheduler", metavar="ADDRESS", help="Spread lab runs over this Dask cluster; local starts one."
    ),
    click.option(
        "--worker-wait",
        type=click.FloatRange(0.001, 1e7),
        metavar="SECONDS",
        help="Stop when the cluster has had no worker for so long.  [default: 120]",
    ),
    click.option(
        "--like-workers", is_flag=True, help="Take the workers' kernel and tools, not this machine's."
    ),
    click.option("--where", metavar="EXPR", help="Only these cells, as in 'rtt <= 50ms and cc == cubic'."),
    click.option(
        "--out",
        type=click.Path(path_type=Path),
        metavar="DIR",
        help="The record.  [default: reports/STUDY/BACKEND]",
    ),
    click.option(
        "--hang-limit",
        type=click.FloatRange(0.001, 1e6),
        metavar="SECONDS",
        help="End a lab guest after so much real time.  [default: by the run's size]",
    ),
    click.option(
        "--allow-read",
        multiple=True,
        type=click.Path(exists=True, resolve_path=True, path_type=Path),
        metavar="PATH",
        help="Let lab guests read this file or folder too. What commands print enters the record.",
    ),
    click.option(
        "--allow-unconfined",
        is_flag=True,
        help="Run a study's commands in the lab even where nothing can keep them from your files.",
    ),
    yes_option,
)


def study_options(command: Callback) -> Callback:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


@dataclass(frozen=True)
class Options:
    study: str
    backend: str | None = None
    programs: Mapping[str, str] = field(default_factory=dict)
    inventory: Path | None = None
    sites: tuple[str, ...] = ()
    kernel_sources: tuple[str, ...] = ()
    snakemake_profile: Path | None = None
    keep: bool = False
    profile: str | None = None
    repeats: int | None = None
    seed: int | None = None
    jobs: int | None = None
    where: str | None = None
    out: Path | None = None
    hang_limit: float | None = None
    yes: bool = False
    scheduler: str | None = None
    worker_wait: float | None = None
    like_workers: bool = False
    # These two are the user's consent, so `arguments` leaves them out.
    allow_read: tuple[Path, ...] = ()
    allow_unconfined: bool = False

    def site_names(self) -> list[str]:
        given = re.sub(r"\s*\+\s*", "+", " ".join(self.sites).upper())
        names = list(dict.fromkeys(given.replace(",", " ").split()))
        for name in names:
            if not all(re.fullmatch(r"[A-Z0-9][A-Z0-9-]{0,30}", part) for part in name.split("+")):
                raise BadInput(
                    f"'{name}' is not a site's name", "Write it as FABRIC does, as in --site TACC."
                )
        return names

    def _backend(self, source: Source) -> Backend:
        from fabrepro import backends

        name, site = backend_for(source, self.backend), next(iter(self.site_names()), None)
        choice = backends.Choice(
            jobs=self.jobs,
            hang_limit=self.hang_limit,
            inventory=self.inventory,
            site=site,
            keep=self.keep,
            kernel_source=self.kernel_sources,
            program=self.programs,
            snakemake_profile=self.snakemake_profile,
            scheduler=self.scheduler,
            worker_wait=self.worker_wait,
            like_workers=self.like_workers,
            allow_read=self.allow_read,
            allow_unconfined=self.allow_unconfined,
        )
        return backends.choose(name, choice, source.study.fabric)

    def plan(self, is_rerun: bool = False) -> tuple[Plan, Backend]:
        """Plan the study. A rerun repeats stored runs, whatever metrics their study asked for."""
        from fabrepro.cli.consent import load_asking
        from fabrepro.plan.metric_checks import check_metrics

        source = load_asking(self.study, self.yes)
        backend = self._backend(source)
        if source.study.pipeline:
            return self._pipeline(source, backend), backend
        plan = self._sweep(source, backend)
        if not is_rerun:
            check_metrics(plan)
        return plan, backend

    def _pipeline(self, source: Source, backend: Backend) -> Plan:
        from fabrepro.cli.inventory import take_inventory

        if backend.name == "lab":
            raise BadInput("the lab runs no pipelines", "Use --backend local, ssh or fabric.")
        for name in self.programs.keys() - {"snakemake" * (not backend.is_remote)}:
            way_out = "On the local back end, a pipeline takes snakemake."
            raise BadInput(f"the study takes no program '{name}'", way_out, "--program")
        return take_inventory(source, self.choices(source), fetch=False)[0]

    def _sweep(self, source: Source, backend: Backend) -> Plan:
        from fabrepro.backends.software import PINNED
        from fabrepro.plan.offload import require_one_mode
        from fabrepro.study.fields import split_message
        from fabrepro.testbed.graph import merged

        if backend.name == "local" and (self.snakemake_profile or (self.jobs or 1) > 1):
            flag = "--snakemake-profile" if self.snakemake_profile else "--jobs"
            raise BadInput(f"the local back end takes no {flag} for timed runs", "Leave it out.")
        plan = self.plan_for(source, backend.offers)
        require_one_mode(source, plan.cells, plan.known_names)
        for name in self.programs.keys() - (plan.programs().keys() & PINNED):
            raise BadInput(
                f"the study takes no program '{name}'", "LAMMPS takes lmp and mpiexec.", "--program"
            )
        for cell in plan.chosen:
            if obstacle := backend.obstacle(cell.topology):
                own = source.study.experiments.get(cell.experiment)
                node = (own and own.topology) or source.study.topology
                raise source.document.error(node, *split_message(ValueError(obstacle)))
            # Only MPI's ranks can fold a cluster into one machine.
            if backend.name == "local" and cell.topology.links and not cell.computation:
                raise BadInput(f"{cell.kind} needs a network here", "Use --backend ssh or fabric.")
        if any(cell.computation for cell in plan.chosen):
            plan = cut_to(plan, backend.capacity(merged(plan.topologies())))
        return plan

    def plan_for(
        self, source: Source, available: Collection[str], why_not: Mapping[str, str] | None = None
    ) -> Plan:
        from fabrepro.plan.plan import make_plan

        return make_plan(source, available, *self.choices(source), why_not)

    def choices(self, source: Source) -> tuple[str | None, int | None, int, str | None]:
        """The profile, repeats, seed and cells to plan for."""
        from fabrepro.plan.plan import DEFAULT_SEED

        profile = self.profile or source.study.default_profile(backend_for(source, self.backend))
        return profile, self.repeats, DEFAULT_SEED if self.seed is None else self.seed, self.where

    def folder(self, plan: Plan, backend: Backend) -> Path:
        from fabrepro.plan.plan import DEFAULT_SEED

        place = self.inventory.stem if self.inventory else "-".join(self.site_names())
        trees = [Path(given).resolve().name.partition(".tar")[0] for given in self.kernel_sources]
        trees += [Path(self.programs["lmp"]).name] if "lmp" in self.programs else []
        parts = [backend.name, place, *trees, plan.profile, f"seed{plan.seed}" * (plan.seed != DEFAULT_SEED)]
        return self.out or Path("reports", plan.source.name, "-".join(filter(None, parts)))

    def arguments(self, backend: str) -> list[str]:
        """Those that lead to the same record."""
        given = {
            "inventory": self.inventory,
            "site": ",".join(self.site_names()) or None,
            "profile": self.profile,
            "seed": self.seed,
            "out": self.out,
            "snakemake-profile": self.snakemake_profile,
        }
        chosen = [f"--{name}={value}" for name, value in given.items() if value is not None]
        trees = [f"--kernel-source={given}" for given in self.kernel_sources]
        programs = [f"--program={name}={path}" for name, path in self.programs.items()]
        return [self.study, f"--backend={backend}", *chosen, *trees, *programs]


def backend_for(source: Source, named: str | None) -> str:
    is_local = source.study.pipeline or {"lammps", "single_node"} & choices_of(source)
    return named.lower() if named else "local" if is_local else "lab"


def choices_of(source: Source) -> set[str]:
    """The builders and the kinds of workload that it names."""
    parts = (source.study, *source.study.experiments.values())
    blocks = (each for part in parts for each in ((part.topology, "builder"), (part.workload, "kind")))
    return {str(block.get(key)).lower() for block, key in blocks if isinstance(block, dict)}


def cut_to(plan: Plan, capacity: Capacity | None) -> Plan:
    if not (cut := plan.on(capacity)).chosen:
        cause = f"no cell fits: they take up to {cut.too_large(plan.chosen)}"
        raise BadInput(cause, "Sweep fewer ranks, or use larger machines. Ranks never share a core.")
    return cut
