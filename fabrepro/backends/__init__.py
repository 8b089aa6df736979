"""Back ends acquire nodes, execute jobs and return files. They know no workload."""

from __future__ import annotations

from fabrepro.backends.seam import Backend
from fabrepro.errors import BadInput, suggest

PLANNED = ("local", "ssh", "fabric")


def choose(name: str, jobs: int | None = None, hang_limit_s: float | None = None) -> Backend:
    if name == "lab":
        from fabrepro.backends.lab.backend import Lab

        return Lab(jobs, hang_limit_s)
    if name in PLANNED:
        raise BadInput(f"the {name} back end is not in this release", "Use --backend lab.")
    raise BadInput(f"unknown back end '{name}'", suggest(name, ["lab"]))
