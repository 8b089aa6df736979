"""The calls that run on a worker."""

from __future__ import annotations

import shutil
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from fabrepro.backends.dask import cores, parcel, spool
from fabrepro.backends.dask.cluster import worker_folder
from fabrepro.backends.dask.parcel import Parcel
from fabrepro.backends.lab import build, guest, host
from fabrepro.backends.lab.backend import probe
from fabrepro.backends.lab.confinement import DEFAULT_ACCESS, Access
from fabrepro.backends.seam import Programs
from fabrepro.errors import Failure
from fabrepro.testbed.job import Facts, Job

_TIME_TO_DIE_S = 2


class Unprepared(Exception):
    """A new process has taken a prepared worker's address."""


@dataclass(frozen=True)
class Kit:
    """What every worker is given."""

    # By where each was built from, in order of preference.
    kernels: Sequence[tuple[str, Parcel]]
    helpers: Parcel
    files: Parcel


@dataclass(frozen=True)
class Prepared:
    # Of each of the kit's kernels.
    facts: Sequence[Facts]
    cores: Sequence[int]
    # Runs that it finished for an earlier command.
    spooled: set[str]


@dataclass(frozen=True)
class Order:
    job: Job
    # In the spool.
    name: str
    kernel: int
    hang_limit_s: float
    access: Access = DEFAULT_ACCESS


def kit_of(kernels: Mapping[Path, str], files: Parcel) -> Kit:
    """From this machine's builds. `kernels` has each one's folder and source."""
    packed = [(source, parcel.pack(folder)) for folder, source in kernels.items()]
    return Kit(packed, parcel.pack(build.helpers_folder()), files)


def own_kit() -> Kit:
    return kit_of({build.kernel_folder(): build.kernel_source()}, {})


def prepare(sweep: str, kit: Kit, programs: Programs, guest_bytes: int) -> Prepared:
    """Unpack the kit, and boot each of its kernels."""
    given = {f"files/{name}": content for name, content in kit.files.items()}
    for number, (_, kernel) in enumerate(kit.kernels):
        given |= {f"kernel{number}/{name}": content for name, content in kernel.items()}
    parcel.unpack(given, bench := worker_folder() / sweep, executable=True)
    if is_sent := not build.helpers_folder().is_dir():
        parcel.unpack(kit.helpers, build.helpers_folder(), executable=True)
    # Every process on a machine picks the same ones, so together they stay within its memory.
    allowed = host.cores()[: max(1, int(min(host.spare_memory() / guest_bytes, 4096)))]
    try:
        with tempfile.TemporaryDirectory(dir=worker_folder()) as scratch:
            facts = [
                probe(bench / f"kernel{number}", source, programs, Path(scratch, "probe"))
                for number, (source, _) in enumerate(kit.kernels)
            ]
    except Failure as failure:
        # They may be what does not work here, and would spoil the machine's own lab.
        if is_sent:
            shutil.rmtree(build.helpers_folder(), ignore_errors=True)
        way_out = "Start the worker with a --local-directory where programs may run, or use another machine."
        raise Failure(failure.cause, way_out) from None
    return Prepared(facts, allowed, spool.begin(_spool(sweep)))


def run(sweep: str, order: Order, allowed: Sequence[int], stored: Sequence[str]) -> spool.Finished:
    """`stored` are runs that the record has by now."""
    if not (bench := worker_folder() / sweep).is_dir():
        raise Unprepared
    spool.drop(_spool(sweep), stored)
    if finished := spool.kept(_spool(sweep), order.name):
        return finished
    kernel, files = bench / f"kernel{order.kernel}", bench / "files"
    with tempfile.TemporaryDirectory(dir=worker_folder()) as scratch:
        folder = Path(scratch, "run")
        with cores.pinned(allowed), closing(guest.Lifeline()) as lifeline:
            outcome = guest.run(
                order.job,
                kernel,
                folder,
                lifeline,
                order.hang_limit_s,
                files=files if files.is_dir() else None,
                access=order.access,
            )
        finished = spool.Finished(outcome, parcel.pack(folder))
    if outcome.fault:
        # Slurm and systemd signal a worker and its guests together. That is no failed attempt.
        time.sleep(_TIME_TO_DIE_S)
    else:
        spool.keep(_spool(sweep), order.name, finished)
    return finished


def tidy(sweep: str) -> None:
    for folder in (worker_folder() / sweep, _spool(sweep)):
        shutil.rmtree(folder, ignore_errors=True)


def _spool(sweep: str) -> Path:
    return spool.folder_for(sweep, worker_folder().parent)
