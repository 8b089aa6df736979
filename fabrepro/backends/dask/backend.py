"""The lab on a Dask cluster. Its records are the lab's own, and say nothing of the cluster."""

from __future__ import annotations

import importlib.util
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from fabrepro.backends.base import (
    Backend,
    Diagnostic,
    Estimate,
    Request,
    copy_files,
)
from fabrepro.backends.lab import guest
from fabrepro.backends.lab.backend import Lab, wall_s
from fabrepro.core.console import say
from fabrepro.core.errors import BadInput, Failure
from fabrepro.testbed.job import Cost
from fabrepro.testbed.topology import Topology

if TYPE_CHECKING:
    from fabrepro.backends.dask.worker import Kit, Parcel, Survey
    from fabrepro.backends.dask.worker_pool import Workers

LOCAL = "local"
WORKER_WAIT_S = 120.0
_ADDRESS = re.compile(r"((tcp|tls)://)?([\w.-]+|\[[\da-fA-F:]+\]):(?P<port>\d{1,5})", re.ASCII)
_EXTRA = "In the checkout, `make reproduce` with --scheduler installs it; elsewhere, pip install '.[dask]'"


@dataclass(frozen=True)
class LabOnDask(Backend):
    lab: Lab
    address: str
    worker_wait_s: float = WORKER_WAIT_S
    # Even where this machine has a lab of its own.
    like_workers: bool = False

    name = "lab"
    is_remote = True

    def __post_init__(self) -> None:
        found = _ADDRESS.fullmatch(self.address)
        # It is not repeated, since what was given instead may hold a password.
        if self.address != LOCAL and not (found and 0 < int(found["port"]) < 65_536):
            hint = "Write tcp://HOST:PORT or tls://HOST:PORT, as `dask scheduler` prints it, or local."
            raise BadInput("this is not a Dask scheduler's address", hint, "--scheduler")
        if self.like_workers and any(self.lab.trees):
            raise BadInput("--kernel-source builds here, unlike --like-workers", "Leave one of them out.")

    @property
    def offers(self) -> frozenset[str]:
        return self.lab.offers

    def require_support(self) -> None:
        for finding in self.examine(Request({})):
            if not finding.ok:
                raise Failure(f"--scheduler needs {finding.subject}, which is {finding.detail}", _EXTRA)
        if self._builds_here:
            self.lab.require_support()

    def why_unsupported(self, topology: Topology) -> str:
        return self.lab.why_unsupported(topology)

    def examine(self, request: Request) -> list[Diagnostic]:
        libraries = ["distributed", *["cryptography"] * (self.address == LOCAL)]
        found = {name: bool(importlib.util.find_spec(name)) for name in libraries}
        return [Diagnostic(name, ok, "not " * (not ok) + "installed", _EXTRA) for name, ok in found.items()]

    def estimate(self, costs: Sequence[Cost]) -> Estimate:
        if self.address == LOCAL:
            return self.lab.estimate(costs)
        # Only its lease can tell how large the cluster is.
        parallel = self.lab.jobs or 1
        busy = min(parallel, max(1, len(costs)))
        return Estimate(sum(map(wall_s, costs)) / busy, parallel, parallel * _guest_bytes(costs))

    def describe(self, request: Request) -> Sequence[tuple[str, str]]:
        here, *kernels = self.lab.describe(request)
        if self.address == LOCAL:
            return [here, *kernels, ("Cluster", "Dask, started on this machine")]
        each = f"at most {_guest_bytes(request.costs) / 1e9:.1f} GB of memory a run"
        assumed = f"the time below is for {self.estimate(request.costs).parallel} at once"
        return [("Back end", f"lab, {each}"), *kernels, ("Cluster", f"Dask at {self.address}; {assumed}")]

    @contextmanager
    def acquire(self, request: Request) -> Iterator[Workers]:
        from fabrepro.backends.dask import cluster
        from fabrepro.backends.dask.worker import pack
        from fabrepro.backends.dask.worker_pool import Crew, Workers

        # Now, so that an edit in mid-sweep changes no run.
        copy_files(request.files, request.scratch / "files")
        files = pack(request.scratch / "files")
        own = self._own_lab(request, files)
        threads = self.lab.estimate(request.costs).parallel
        with cluster.local(threads) if self.address == LOCAL else cluster.at(self.address) as connected:
            crew = Crew(connected, request, _guest_bytes(request.costs), self.worker_wait_s)
            terms = crew.follow(*own) if own else crew.follow_the_typical(files)
            crew.await_any(is_start=True)
            facts = next(iter(crew.ready.values())).facts
            crew.settle()
            say(f"Workers ready: {len(crew.ready)}, all with {terms.whose} kernel and tools.")
            found = {each.kernel: each for each in facts}
            places = {each.kernel: place for place, each in enumerate(facts)}
            yield Workers(found, next(iter(found)), self.lab, crew, terms.sweep, places)
            crew.dismiss(terms)

    @property
    def _builds_here(self) -> bool:
        return self.address == LOCAL or any(self.lab.trees)

    def _own_lab(self, request: Request, files: Parcel) -> tuple[Survey, Kit] | None:
        """This machine's, if it has one for the workers to be like."""
        from fabrepro.backends.dask import worker
        from fabrepro.backends.dask.worker import CODE, take

        if self._builds_here:
            with self.lab.acquire(replace(request, files={})) as guests:
                sources = {guests.folders[k]: f.details["kernel source"] for k, f in guests.found.items()}
            return take(CODE, request.programs), worker.kit_of(sources, files)
        with suppress(Failure):
            if not self.like_workers and (here := take(CODE, request.programs)).is_set_up:
                return here, replace(worker.own_kit(), files=files)
        return None


def _guest_bytes(costs: Sequence[Cost]) -> int:
    return max(map(guest.memory_bytes, costs), default=1)
