"""Back ends acquire nodes, execute jobs and return files. They know no workload."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from fabrepro.backends.seam import Backend, Holding
from fabrepro.errors import BadInput, suggest
from fabrepro.study.model import OnFabric

# Each back end, and the options that mean something to it.
_TAKES = {
    "lab": (
        "jobs",
        "hang_limit",
        "kernel_source",
        "scheduler",
        "worker_wait",
        "like_workers",
        "allow_read",
        "allow_unconfined",
    ),
    "local": ("program", "jobs", "snakemake_profile"),
    "ssh": ("inventory", "program"),
    "fabric": ("site", "keep", "jobs", "program"),
}


@dataclass(frozen=True)
class Choice:
    jobs: int | None = None
    hang_limit: float | None = None
    inventory: Path | None = None
    site: str | None = None
    keep: bool = False
    kernel_source: tuple[str, ...] = ()
    program: Mapping[str, str] = field(default_factory=dict)
    snakemake_profile: Path | None = None
    scheduler: str | None = None
    worker_wait: float | None = None
    like_workers: bool = False
    allow_read: tuple[Path, ...] = ()
    allow_unconfined: bool = False


def choose(name: str, choice: Choice, on_fabric: OnFabric | None = None) -> Backend:
    if name not in _TAKES:
        raise BadInput(f"unknown back end '{name}'", suggest(name, _TAKES))
    for option, value in vars(choice).items():
        if value and option not in _TAKES[name] and (option, value) != ("jobs", 1):
            owner = " or ".join(each for each, options in _TAKES.items() if option in options)
            flag = "--" + option.replace("_", "-")
            raise BadInput(f"the {name} back end takes no {flag}", f"Leave it out, or use --backend {owner}.")
    if name == "lab":
        return _lab(choice)
    if name == "local":
        from fabrepro.backends.local.backend import Local

        return Local(choice.program, choice.jobs, choice.snakemake_profile)
    if name == "ssh":
        from fabrepro.backends.ssh.backend import Ssh

        return Ssh(choice.inventory or Path(), programs=choice.program)
    from fabrepro.backends.fabric.backend import Fabric

    return Fabric(choice.site, choice.keep, choice.jobs or 1, on_fabric or OnFabric(), choice.program)


def _lab(choice: Choice) -> Backend:
    from fabrepro.backends.lab.backend import Lab
    from fabrepro.backends.lab.confinement import Access
    from fabrepro.backends.lab.trees import tree_at

    access = Access(choice.allow_read, choice.allow_unconfined)
    lab = Lab(choice.jobs, choice.hang_limit, trees=tuple(map(tree_at, choice.kernel_source)), access=access)
    if choice.scheduler is not None:
        from fabrepro.backends.dask.backend import WORKER_WAIT_S, LabOnDask

        return LabOnDask(lab, choice.scheduler, choice.worker_wait or WORKER_WAIT_S, choice.like_workers)
    if choice.worker_wait or choice.like_workers:
        flag = "--like-workers" if choice.like_workers else "--worker-wait"
        raise BadInput(f"{flag} is for a Dask cluster", "Leave it out, or name one with --scheduler.")
    return lab


def holding(folder: Path) -> Holding | None:
    """The remote machines that a record holds. A slice comes first, since its hosts go with it."""
    from fabrepro.backends.fabric import holding as fabric
    from fabrepro.backends.ssh import holding as ssh

    return fabric.holding(folder) or ssh.holding(folder)
