"""The calls that run on a worker."""

from __future__ import annotations

import errno
import hashlib
import itertools
import os
import pickle
import platform
import shutil
import socket
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import fabrepro
from fabrepro.backends.base import Programs
from fabrepro.backends.dask.cluster import worker_folder
from fabrepro.backends.lab import build, guest, host
from fabrepro.backends.lab.backend import probe
from fabrepro.backends.lab.confinement import DEFAULT_ACCESS, Access
from fabrepro.core.errors import Failure
from fabrepro.testbed.job import Facts, Job, Outcome

# MERGED: A folder's files as they travel between machines that share no disk.
# Contents by relative path. It has no way to express a link.
Parcel = Mapping[str, bytes]


def pack(folder: Path) -> Parcel:
    files = sorted(Path(inside, name) for inside, _, names in os.walk(folder) for name in names)
    plain = (file for file in files if file.is_file() and not file.is_symlink())
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in plain}


def digest(parcel: Parcel) -> str:
    listing = [(name, hashlib.sha256(content).hexdigest()) for name, content in sorted(parcel.items())]
    return hashlib.sha256(repr(listing).encode()).hexdigest()[:16]


def require_inside(parcel: Parcel) -> None:
    for name in parcel:
        if "\0" in name or {"", ".", ".."} & set(name.split("/")):
            cause = f"it sent a file named {name[:200]!r}, which would lie outside its folder"
            raise Failure(cause, "fabrepro never does that. Use only clusters that you trust.")


def unpack(parcel: Parcel, folder: Path, executable: bool = False) -> None:
    """The folder appears whole or not at all. One that is there already stays as it is."""
    require_inside(parcel)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        (staged := Path(scratch, "parcel")).mkdir()
        for name, content in parcel.items():
            (staged / name).parent.mkdir(parents=True, exist_ok=True)
            (staged / name).write_bytes(content)
            if executable:
                (staged / name).chmod(0o755)
        try:
            staged.rename(folder)
        except OSError:
            if not folder.is_dir():
                raise


# MERGED: A core for each guest, among all the worker processes of a machine.
@contextmanager
def pinned(cores: Sequence[int]) -> Iterator[None]:
    """Wait for one of them, and hold this thread to it. A guest inherits that."""
    before = os.sched_getaffinity(0)
    # An abstract socket's name is a lock that needs no file, and that a killed worker gives up.
    with socket.socket(socket.AF_UNIX) as lock:
        for core in itertools.cycle(cores):
            try:
                lock.bind(f"\0fabrepro-core-{core}")
                break
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
            if core == cores[-1]:
                time.sleep(0.02)
        os.sched_setaffinity(0, {core})
        try:
            yield
        finally:
            os.sched_setaffinity(0, before)


# MERGED: On a worker, finished runs that the client has not stored yet. They outlast both.
_KEPT_S = 7 * 86_400


@dataclass(frozen=True)
class Finished:
    outcome: Outcome
    files: Parcel


def folder_for(sweep: str, scratch: Path) -> Path:
    """`scratch` may be in /tmp, where another user could have left runs to be found."""
    own = scratch / f"fabrepro-{os.getuid()}"
    own.mkdir(mode=0o700, exist_ok=True)
    if (found := own.lstat()).st_uid != os.getuid() or found.st_mode & 0o022:
        raise Failure(f"others can write to {own}", "Start the worker with a --local-directory of its own.")
    return own / sweep


def begin(folder: Path) -> set[str]:
    """The runs that it has. Those of sweeps that nobody came back for are dropped."""
    for other in folder.parent.iterdir():
        with suppress(FileNotFoundError):
            if time.time() - other.stat().st_mtime > _KEPT_S:
                shutil.rmtree(other, ignore_errors=True)
    return {file.name for file in folder.glob("*")}


def keep(folder: Path, name: str, finished: Finished) -> None:
    folder.mkdir(exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
        pickle.dump(finished, file)
    Path(file.name).replace(folder / name)


def kept(folder: Path, name: str) -> Finished | None:
    try:
        finished: Finished = pickle.loads((folder / name).read_bytes())
    # Files are not synced, so a power cut can leave one cut short.
    except (FileNotFoundError, EOFError, pickle.UnpicklingError):
        return None
    return finished


def drop(folder: Path, names: Iterable[str]) -> None:
    for name in names:
        (folder / name).unlink(missing_ok=True)


# MERGED: What a machine would run guests with, and whether that is what the others have.
SAME_CODE = "Install the same fabrepro there as here, and start the worker again."
# The rest of the package plans, judges and reports, which only the client does.
_RUN_BY_WORKERS = ("__init__.py", "backends/dask/*.py", "backends/lab/**/*.*", "testbed/**/*.py")


def _code() -> dict[str, str]:
    package = Path(fabrepro.__file__).parent
    found = (file for pattern in _RUN_BY_WORKERS for file in package.glob(pattern))
    sources = (file for file in found if file.suffix in (".py", ".c", ".h", ".config"))
    return {file.relative_to(package).as_posix(): digest({"": file.read_bytes()}) for file in sources}


# Taken on import: a worker goes on with the code that it loaded, whatever becomes of the files.
CODE = _code()


@dataclass(frozen=True)
class Survey:
    machine: str
    # Their versions, with the C library's, since that too can change a run.
    tools: Mapping[str, str]
    # Digests of the builds in its cache. Empty where there is none.
    kernel: str
    helpers: str
    helpers_folder: str

    @property
    def is_set_up(self) -> bool:
        return bool(self.kernel and self.helpers)


def take(code: Mapping[str, str], programs: Programs) -> Survey:
    """Of the machine that this runs on. `code` is the client's."""
    if other := sorted(name for name in {*code, *CODE} if code.get(name) != CODE.get(name)):
        files = ", ".join(other[:3]) + f" and {len(other) - 3} more" * (len(other) > 3)
        raise Failure(f"its fabrepro {fabrepro.__version__} differs from this one in {files}", SAME_CODE)
    if reason := host.obstacle():
        raise Failure(reason, "Start workers on x86-64 Linux machines that allow ptrace.")
    host.require_programs(programs)
    tools = {**host.tools(programs), "C library": os.confstr("CS_GNU_LIBC_VERSION") or ""}
    kernel, helpers = (_built(folder) for folder in (build.kernel_folder(), build.helpers_folder()))
    return Survey(platform.node(), tools, kernel, helpers, str(build.helpers_folder()))


def require_alike(found: Survey, model: Survey, whose: str, hint: str) -> None:
    """Its own kernel does not matter, since it is sent the model's."""
    other = [
        f"its {name} is '{found.tools[name]}', and {whose} is '{version}'"
        for name, version in model.tools.items()
        if found.tools[name] != version
    ]
    if other:
        raise Failure("; ".join(other), f"Install the same there, and start the worker again.{hint}")
    if found.helpers not in ("", model.helpers):
        hint = f"Delete {found.helpers_folder} there, and start the worker again to have them sent.{hint}"
        raise Failure(f"its lab helpers are another build than {whose}", hint)


def most_typical(surveys: Sequence[Survey], earlier: Mapping[str, str]) -> Survey | None:
    """Of those that are set up: the one most like a record's earlier runs, and then like the others."""

    def likeness(one: Survey) -> tuple[int, int]:
        return len(one.tools.items() & earlier.items()), sum(each.tools == one.tools for each in surveys)

    return max((each for each in surveys if each.is_set_up), key=likeness, default=None)


def _built(folder: Path) -> str:
    return digest(pack(folder)) if folder.is_dir() else ""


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
    packed = [(source, pack(folder)) for folder, source in kernels.items()]
    return Kit(packed, pack(build.helpers_folder()), files)


def own_kit() -> Kit:
    return kit_of({build.kernel_folder(): build.kernel_source()}, {})


def prepare(sweep: str, kit: Kit, programs: Programs, guest_bytes: int) -> Prepared:
    """Unpack the kit, and boot each of its kernels."""
    given = {f"files/{name}": content for name, content in kit.files.items()}
    for number, (_, kernel) in enumerate(kit.kernels):
        given |= {f"kernel{number}/{name}": content for name, content in kernel.items()}
    unpack(given, bench := worker_folder() / sweep, executable=True)
    if is_sent := not build.helpers_folder().is_dir():
        unpack(kit.helpers, build.helpers_folder(), executable=True)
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
        hint = "Start the worker with a --local-directory where programs may run, or use another machine."
        raise Failure(failure.cause, hint) from None
    return Prepared(facts, allowed, begin(_spool(sweep)))


def run(sweep: str, order: Order, allowed: Sequence[int], stored: Sequence[str]) -> Finished:
    """`stored` are runs that the record has by now."""
    if not (bench := worker_folder() / sweep).is_dir():
        raise Unprepared
    drop(_spool(sweep), stored)
    if finished := kept(_spool(sweep), order.name):
        return finished
    kernel, files = bench / f"kernel{order.kernel}", bench / "files"
    with tempfile.TemporaryDirectory(dir=worker_folder()) as scratch:
        folder = Path(scratch, "run")
        with pinned(allowed), closing(guest.Lifeline()) as lifeline:
            outcome = guest.run(
                order.job,
                kernel,
                folder,
                lifeline,
                order.hang_limit_s,
                files=files if files.is_dir() else None,
                access=order.access,
            )
        finished = Finished(outcome, pack(folder))
    if outcome.fault:
        # Slurm and systemd signal a worker and its guests together. That is no failed attempt.
        time.sleep(_TIME_TO_DIE_S)
    else:
        keep(_spool(sweep), order.name, finished)
    return finished


def tidy(sweep: str) -> None:
    for folder in (worker_folder() / sweep, _spool(sweep)):
        shutil.rmtree(folder, ignore_errors=True)


def _spool(sweep: str) -> Path:
    return folder_for(sweep, worker_folder().parent)
