"""The local back end: one run at a time, on the cores at hand."""

from __future__ import annotations

import platform
import runpy
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from fabrepro import places
from fabrepro.backends import software
from fabrepro.backends.files import copy_files
from fabrepro.backends.lab import host
from fabrepro.backends.local import processes, workspace
from fabrepro.backends.seam import Estimate, Finding, Programs, Request
from fabrepro.errors import Failure
from fabrepro.testbed import congestion
from fabrepro.testbed.capacity import GPU, Capacity
from fabrepro.testbed.job import Cost, Facts, Job, Kernel, Outcome
from fabrepro.testbed.ranks import MPIRUN
from fabrepro.testbed.topology import Topology
from fabrepro.testbed.workspace import Workspace
from fabrepro.text import count

_ELSEWHERE = "Use a Linux machine or virtual machine, or --backend ssh or fabric."


@dataclass(frozen=True)
class Local:
    # The user's own, by the name of the pinned one.
    programs: Mapping[str, str] = field(default_factory=dict)
    # For a pipeline: the cores that it may take, or the Snakemake profile that sends it to a cluster.
    jobs: int | None = None
    snakemake_profile: Path | None = None

    name = "local"
    is_remote = False

    @property
    def offers(self) -> frozenset[str]:
        return frozenset([GPU] if "lmp" in self.programs and shutil.which("nvidia-smi") else [])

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

    def obstacle(self, topology: Topology) -> str:
        if topology.sysctls or topology.setups:
            return "the local back end takes no 'sysctls' or 'setup'. Use --backend ssh, or remove them."
        if all(node.cores for node in topology.nodes):
            return ""
        return "this topology is a network, and the local back end has one machine. Use --backend lab."

    def examine(self, programs: Programs) -> list[Finding]:
        if sys.platform != "linux":
            return [Finding("machine", False, platform.system(), _ELSEWHERE)]
        is_there, busy = software.local_folder().is_dir(), _busy_cores()
        return [
            Finding("machine", True, f"Linux, {len(_mpirun()['cores']())} cores, {busy:.1f} of them busy"),
            Finding(
                "LAMMPS and MPICH",
                is_there,
                "installed" if is_there else "not installed",
                "Run: fabrepro setup --backend local",
            ),
        ]

    def estimate(self, costs: Sequence[Cost]) -> Estimate:
        memory = max((cost.memory_bytes for cost in costs), default=0)
        return Estimate(sum(cost.seconds for cost in costs), 1, memory)

    def describe(self, request: Request) -> Sequence[tuple[str, str]]:
        if request.workspace:
            where = (
                f"as its profile {self.snakemake_profile} says"
                if self.snakemake_profile
                else f"on {self.cores} cores"
            )
            return [("Back end", f"local, with Snakemake scheduling the stages {where}")]
        if not software.is_wanted(request.programs):
            return [("Back end", "local, one run at a time"), *_cores_row()]
        size = self.estimate(request.costs).memory_bytes
        memory = f", about {max(size / 1e9, 0.1):.1f} GB of memory" * bool(size)
        return [("Back end", f"local, one run at a time, each rank on a core of its own{memory}")]

    def acquire(self, request: Request) -> AbstractContextManager[Machine]:
        return (
            self._for_a_pipeline(request.workspace, request.folder)
            if request.workspace
            else self._for_timing(request)
        )

    @contextmanager
    def _for_a_pipeline(self, asked: Workspace, record: Path) -> Iterator[Machine]:
        choices = {
            "snakemake": _located(self.programs.get("snakemake", "")),
            "profile": str(self.snakemake_profile.absolute()) if self.snakemake_profile else "",
            "cores": self.cores,
        }
        with workspace.prepared(asked, record / "work", choices) as (kit, facts):
            yield Machine(facts, processes.Setting(kit, shows_progress=True))

    @contextmanager
    def _for_timing(self, request: Request) -> Iterator[Machine]:
        with _only_sweep(), tempfile.TemporaryDirectory(prefix="fabrepro-") as name:
            kit, installed = Path(name), Path()
            about = host.describe()
            facts = Facts({congestion.RELEASE: platform.release()}, {}, {"host system": about["host system"]})
            if software.is_wanted(request.programs):
                installed = software.install()
                facts = self._with_lammps(request, kit, installed, facts)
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
            yield Machine(facts, processes.Setting(kit, installed))

    def _with_lammps(self, request: Request, kit: Path, installed: Path, facts: Facts) -> Facts:
        node = request.topologies[0].nodes[0].name
        own = {name: _located(program) for name, program in self.programs.items()}
        about = {"name": node, "device": "", "management": [], "asked": request.programs}
        software.write_kit(kit, sys.executable, {**about, "programs": software.paths(installed, own)})
        described = subprocess.run([kit / MPIRUN, "--describe"], stdout=subprocess.PIPE, text=True).stdout
        return software.with_machines(facts, {node: described}, self.programs)


@dataclass(frozen=True)
class Machine:
    facts: Facts
    setting: processes.Setting

    @property
    def kernels(self) -> list[Kernel]:
        return [Kernel.found("own", self.facts)]

    def boot(self, kernel: Kernel) -> list[Facts]:
        return [self.facts]

    def announce(self, jobs: Iterable[Job]) -> None:
        """A run that started early would share its cores with the report."""

    def execute(self, jobs: Sequence[Job], into: Path) -> Generator[tuple[Job, Outcome], None, None]:
        for job in jobs:
            yield job, processes.carry_out(job, into / job.key, self.setting)

    def leftovers(self, into: Path) -> Iterator[tuple[Job, Outcome]]:
        return iter(())


@contextmanager
def _only_sweep() -> Iterator[None]:
    lock = FileLock(places.cache() / "timing.lock")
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
    return runpy.run_path(str(software.scripts() / "mpirun.py"))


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
