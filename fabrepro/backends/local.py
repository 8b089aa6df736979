"""The local back end: one run at a time, on the cores at hand."""

from __future__ import annotations

import ctypes
import os
import platform
import runpy
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from fabrepro.backends import kits
from fabrepro.backends.base import (
    Backend,
    BackendOptions,
    Diagnostic,
    Request,
    SimpleLease,
    copy_files,
)
from fabrepro.backends.lab import host
from fabrepro.core import environment
from fabrepro.core.console import say
from fabrepro.core.environment import secret_values
from fabrepro.core.errors import Failure
from fabrepro.core.text import count
from fabrepro.study.model import Study
from fabrepro.testbed import congestion
from fabrepro.testbed.cores import MPIRUN, SOFTWARE
from fabrepro.testbed.job import (
    LAUNCHER,
    PYTHON,
    Command,
    Facts,
    Job,
    Outcome,
    Read,
    Software,
    Workspace,
)
from fabrepro.testbed.topology import GPU, Capacity, Topology

# MERGED: A job's steps as processes, in a working folder that ends with the job.
_PR_SET_PDEATHSIG = 1


@dataclass(frozen=True)
class Setting:
    # Programs that come first on the PATH, and the study's files in files/.
    kit: Path
    software: Path = Path()
    # What a step writes to stderr goes to the terminal, and not to its file.
    shows_progress: bool = False


def carry_out(job: Job, folder: Path, setting: Setting) -> Outcome:
    folder.mkdir()
    began = time.monotonic()
    statuses: dict[str, int] = {}
    running: dict[Command, subprocess.Popen[bytes]] = {}
    timed_out = False

    def left_s() -> float:
        return max(0.0, began + job.time_limit_s - time.monotonic())

    with ExitStack() as stack:
        work = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fabrepro-")))
        if (setting.kit / "files").is_dir():
            shutil.copytree(setting.kit / "files", work, dirs_exist_ok=True)
        for step in job.steps:
            if isinstance(step, Read):
                _read(step, folder)
                continue
            ending = sorted(running, key=lambda each: each.outlasts)
            if isinstance(step, Command):
                process = running[step] = _start(step, folder, work, setting)
                stack.callback(_end, process)
                while (
                    step.listens_on and process.poll() is None and not _listens(step.listens_on) and left_s()
                ):
                    time.sleep(0.02)
                ending = [step] * (not step.background)
            for command in ending:
                process = running.pop(command)
                if command.outlasts:
                    process.terminate()
                if not _has_ended(process, left_s()):
                    timed_out = True
                    _end(process)
                statuses[command.name] = (
                    process.returncode if process.returncode >= 0 else 128 - process.returncode
                )
    outcome = Outcome(statuses, timed_out=timed_out, wall_s=round(time.monotonic() - began, 3))
    _mask_secrets(folder)
    return outcome


def _mask_secrets(folder: Path) -> None:
    """Overwrite any secret that a command printed. Commands have the user's environment here."""
    for name, value in secret_values().items():
        for file in folder.iterdir():
            if value in (content := file.read_bytes()):
                file.write_bytes(content.replace(value, b"*" * len(value)))
                say(f"Note: a command printed the value of {name}. The record has asterisks in its place.")


def _start(step: Command, folder: Path, work: Path, setting: Setting) -> subprocess.Popen[bytes]:
    path = os.pathsep.join([str(setting.kit), os.environ.get("PATH", os.defpath)])
    prctl = ctypes.CDLL(None).prctl
    with (
        tempfile.TemporaryFile() as given,
        (folder / f"{step.name}.out").open("wb") as out,
        (folder / f"{step.name}.err").open("wb") as err,
    ):
        given.write(step.stdin.encode())
        given.seek(0)
        return subprocess.Popen(
            [sys.executable, *step.argv[1:]] if step.argv[0] == PYTHON else step.argv,
            stdin=given,
            stdout=out,
            stderr=None if setting.shows_progress else err,
            cwd=work,
            env={**os.environ, "PATH": path, SOFTWARE: str(setting.software), "LC_ALL": "C"},
            start_new_session=True,
            # Even a fabrepro that is killed leaves no ranks behind.
            preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
        )


def _has_ended(process: subprocess.Popen[bytes], within_s: float) -> bool:
    with suppress(subprocess.TimeoutExpired):
        process.wait(within_s)
    return process.returncode is not None


def _listens(port: int) -> bool:
    rows = (
        line.split() for table in Path("/proc/net").glob("tcp*") for line in table.read_text().splitlines()
    )
    return any(row[1].endswith(f":{port:04X}") and row[3] == "0A" for row in rows)


def _end(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _read(step: Read, folder: Path) -> None:
    found = (path for path in step.paths if Path(path).exists())
    lines = (f"{path}:{line}\n" for path in found for line in Path(path).read_text().splitlines())
    (folder / f"{step.name}.out").write_text("".join(lines))


# MERGED: This machine, made ready for a pipeline.
@contextmanager
def prepared(workspace: Workspace, work: Path, choices: Mapping[str, object]) -> Iterator[tuple[Path, Facts]]:
    """The kit's folder, once the environments are made."""
    _install_programs(workspace)
    with tempfile.TemporaryDirectory(prefix="fabrepro-") as name:
        kit, folders = Path(name), {"cache": str(environment.cache()), "work": str(work.absolute())}
        kits.write_pipeline_kit(kit, workspace, sys.executable, {**folders, **choices})
        done = subprocess.run([kit / LAUNCHER, "prepare"], stdout=subprocess.PIPE, text=True)
        if done.returncode:
            raise Failure("the pipeline's environments could not be made")
        details = {"host system": host.describe()["host system"]}
        yield (
            kit,
            kits.with_workspace(Facts({congestion.RELEASE: platform.release()}, {}, details), done.stdout),
        )


def _install_programs(workspace: Workspace) -> None:
    environments = workspace.environments.values()
    programs = {p.name: p.package or p.name for each in environments for p in each.programs}
    if any(each.compiles for each in environments):
        has_headers = Path(sysconfig.get_path("include"), "Python.h").exists()
        programs |= {"g++": "g++"} if has_headers else {"g++": "g++", "python3-config": "python3-dev"}
    host.install_programs(programs, programs)


_ELSEWHERE = "Use a Linux machine or virtual machine, or --backend ssh or fabric."


@dataclass(frozen=True)
class Local(Backend):
    # The user's own, by the name of the pinned one.
    programs: Mapping[str, str] = field(default_factory=dict)
    # For a pipeline: the cores that it may take, or the Snakemake profile that sends it to a cluster.
    jobs: int | None = None
    snakemake_profile: Path | None = None

    name = "local"

    @property
    def offers(self) -> frozenset[str]:
        return frozenset([GPU] if kits.has_own_build(self.programs) and shutil.which("nvidia-smi") else [])

    @property
    def cores(self) -> int:
        return self.jobs or (len(host.cores()) if sys.platform == "linux" else 1)

    def capacity(self, topology: Topology) -> Capacity | None:
        if sys.platform != "linux" or GPU in self.offers:
            return None
        return Capacity({topology.nodes[0].name: len(_mpirun()["cores"]())})

    def require_support(self) -> None:
        if sys.platform != "linux":
            raise Failure(f"the local back end needs Linux, and this is {platform.system()}", _ELSEWHERE)

    def why_unsupported(self, topology: Topology) -> str:
        if topology.sysctls or topology.setups:
            return "the local back end takes no 'sysctls' or 'setup'. Use --backend ssh, or remove them."
        if all(node.cores for node in topology.nodes):
            return ""
        return "this topology is a network, and the local back end has one machine. Use --backend lab."

    def set_up(self, request: Request, is_quick: bool) -> None:
        """Install the workload's software, and make the environments of a workspace."""
        self.require_support()
        if request.software:
            kits.install(request.software)
        if request.workspace:
            with prepared(request.workspace, Path(), {}):
                return

    def examine(self, request: Request) -> list[Diagnostic]:
        """Report on the cores, and on whether the software is installed."""
        if sys.platform != "linux":
            return [Diagnostic("machine", False, platform.system(), _ELSEWHERE)]
        cores = f"Linux, {len(_mpirun()['cores']())} cores, {_busy_cores():.1f} of them busy"
        found = [Diagnostic("machine", True, cores)]
        if software := request.software:
            is_there = kits.local_folder(software).is_dir()
            detail, hint = "installed" if is_there else "not installed", "Run: fabrepro setup --backend local"
            found.append(Diagnostic(f"{software.label} and MPICH", is_there, detail, hint))
        return found

    def describe(self, request: Request) -> Sequence[tuple[str, str]]:
        if request.workspace:
            where = (
                f"as its profile {self.snakemake_profile} says"
                if self.snakemake_profile
                else f"on {self.cores} cores"
            )
            return [("Back end", f"local, with Snakemake scheduling the stages {where}")]
        if not request.software:
            return [("Back end", "local, one run at a time"), *_cores_row()]
        size = self.estimate(request.costs).memory_bytes
        memory = f", about {max(size / 1e9, 0.1):.1f} GB of memory" * bool(size)
        return [("Back end", f"local, one run at a time, each rank on a core of its own{memory}")]

    def acquire(self, request: Request) -> AbstractContextManager[SimpleLease]:
        return (
            self._for_a_pipeline(request.workspace, request.folder)
            if request.workspace
            else self._for_timing(request)
        )

    @contextmanager
    def _for_a_pipeline(self, asked: Workspace, record: Path) -> Iterator[SimpleLease]:
        choices = {
            "snakemake": _located(self.programs.get("snakemake", "")),
            "profile": str(self.snakemake_profile.absolute()) if self.snakemake_profile else "",
            "cores": self.cores,
        }
        with prepared(asked, record / "work", choices) as (kit, facts):
            yield SimpleLease(facts, partial(carry_out, setting=Setting(kit, shows_progress=True)))

    @contextmanager
    def _for_timing(self, request: Request) -> Iterator[SimpleLease]:
        with _only_sweep(), tempfile.TemporaryDirectory(prefix="fabrepro-") as name:
            kit, installed = Path(name), Path()
            about = host.describe()
            facts = Facts({congestion.RELEASE: platform.release()}, {}, {"host system": about["host system"]})
            if request.software:
                installed = kits.install(request.software)
                facts = self._with_software(request.software, request, kit, installed, facts)
            else:
                processor = about["host processor"].rpartition(",")[0]
                cores = str(len(_mpirun()["cores"]()))
                facts = replace(facts, fixed={"processor": processor, "number of cores": cores})
            # Now, so that an edit in mid-sweep changes no run.
            copy_files(request.files, kit / "files")
            if (busy := _busy_cores()) >= 0.5:
                effect = (
                    "Runs that it disturbs do not count"
                    if facts.capacity
                    else "Times that it disturbs decide no claim"
                )
                print(f"Warning: other work keeps {busy:.1f} cores busy. {effect}.", file=sys.stderr)
            yield SimpleLease(facts, partial(carry_out, setting=Setting(kit, installed)))

    def _with_software(
        self, software: Software, request: Request, kit: Path, installed: Path, facts: Facts
    ) -> Facts:
        node = request.topologies[0].nodes[0].name
        own = {name: _located(program) for name, program in self.programs.items()}
        about = {"name": node, "device": "", "management": [], "asked": request.programs}
        kits.write_mpi_kit(kit, sys.executable, {**about, "programs": kits.paths(software, installed, own)})
        described = subprocess.run([kit / MPIRUN, "--describe"], stdout=subprocess.PIPE, text=True).stdout
        return kits.with_machines(software, facts, {node: described}, self.programs)


@contextmanager
def _only_sweep() -> Iterator[None]:
    lock = FileLock(environment.cache() / "timing.lock")
    try:
        lock.acquire(timeout=0)
    except Timeout:
        print("Waiting for another fabrepro, which is timing runs on this machine.", file=sys.stderr)
        lock.acquire(poll_interval=1)
    try:
        yield
    finally:
        lock.release()


def _located(program: str) -> str:
    """Jobs start in another folder."""
    return str(Path(program).absolute()) if "/" in program else program


def _mpirun() -> dict[str, Any]:
    """So that a plan counts cores as the ranks do."""
    return runpy.run_path(str(kits.scripts() / "mpirun.py"))


def _cores_row() -> Iterator[tuple[str, str]]:
    if sys.platform == "linux":
        found = (
            f"{count(len(_mpirun()['cores']()), 'core')}, and other work keeps {_busy_cores():.1f} busy now"
        )
        yield "Machine", f"{found}. The times of a command that lacks cores decide no claim."


def _busy_cores() -> float:
    mpirun = _mpirun()
    before = mpirun["busy_s"]()
    time.sleep(0.5)
    after = mpirun["busy_s"]()
    return float(sum(after[cpu] - before[cpu] for cpu in host.cores() if cpu in before) / 0.5)


def create(options: BackendOptions, study: Study) -> Local:
    """Make the local back end."""
    return Local(options.program, options.jobs, options.snakemake_profile)
