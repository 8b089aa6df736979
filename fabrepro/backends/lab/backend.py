"""The lab back end: a fresh guest for each job, as many at once as there are cores."""

from __future__ import annotations

import os
import queue
import shutil
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from fabrepro.backends.base import (
    Backend,
    BackendOptions,
    Diagnostic,
    Estimate,
    Programs,
    Request,
    copy_files,
)
from fabrepro.backends.lab import build, confinement, guest, host
from fabrepro.backends.lab.build import Tree
from fabrepro.backends.lab.confinement import DEFAULT_ACCESS, Access
from fabrepro.core.errors import BadInput, Failure
from fabrepro.core.text import count
from fabrepro.study.model import Study
from fabrepro.testbed import congestion, roles
from fabrepro.testbed.job import PYTHON, Command, Cost, Facts, Job, Kernel, Outcome, files_read, output_of
from fabrepro.testbed.topology import Topology

# Rough real-time costs, for `plan` and for telling a hang from a long run.
_BOOT_S = 0.45
_PER_PACKET_S = 3e-6
_PER_SIMULATED_SECOND_S = 0.004


@dataclass(frozen=True)
class Lab(Backend):
    jobs: int | None = None
    hang_limit_s: float | None = None
    preload: bool = True
    # In order of preference. None is the lab's own kernel, which otherwise comes last.
    trees: Sequence[Tree | None] = ()
    access: Access = DEFAULT_ACCESS

    name = "lab"

    @property
    def offers(self) -> frozenset[str]:
        return congestion.ANY if any(self.trees) else congestion.MAINLINE

    def require_support(self) -> None:
        host.require_support()

    def set_up(self, request: Request, is_quick: bool) -> None:
        """Install the system packages, and build the kernel unless `is_quick`."""
        host.require_support()
        host.install_programs([*request.programs, *build.tools_needed()])
        if not is_quick:
            build.ensure_built()

    def why_unsupported(self, topology: Topology) -> str:
        path = topology.path
        if any(len(link) > 2 for link in topology.links) or any(node.cores for node in topology.nodes):
            return "this topology is of real machines, unlike the lab. Use --backend local, ssh or fabric."
        if topology.installed:
            cause = "a kernel, a playbook or a module's file is for real hosts, unlike the lab"
            return f"{cause}. Use --backend ssh or fabric, or give the lab a tree with --kernel-source."
        if lacking := path and ("rate" if not path.bottleneck else "rtt" if path.rtt_s is None else ""):
            return (
                f"the key '{lacking}' is missing, and the lab has no real path. Add it, or use --backend ssh."
            )
        return roles.why_too_fine(topology, roles.LAB_TICK_S)

    def describe(self, request: Request) -> Sequence[tuple[str, str]]:
        estimate = self.estimate(request.costs)
        memory = f"at most {estimate.memory_bytes / 1e9:.1f} GB of memory"
        kernels = [str(tree.path) if tree else "the lab's own" for tree in self._sources]
        return [
            ("Back end", f"lab, {count(estimate.parallel, 'run')} at once, {memory}"),
            *[("Kernels", f"for each cell the first that has its needs: {', '.join(kernels)}")]
            * any(self.trees),
        ]

    def examine(self, request: Request) -> list[Diagnostic]:
        programs = request.programs
        if reason := host.obstacle():
            return [Diagnostic("machine", False, reason, host.ELSEWHERE)]
        findings = [Diagnostic("machine", True, f"x86-64 Linux with ptrace, {len(host.cores())} cores")]
        findings.append(confinement.examine())
        install = "Run: " + host.install_command(host.missing_programs([*programs, *build.tools_needed()]))
        for name, arguments in programs.items():
            path = host.find(name)
            detail = host.version([path, *arguments]) if path else "not installed"
            findings.append(Diagnostic(name, bool(path), detail, install))
        if lacking := host.missing_programs(build.tools_needed()):
            findings.append(Diagnostic("build tools", False, f"not installed: {', '.join(lacking)}", install))
        built = build.kernel_folder().is_dir()
        detail = f"built from {build.kernel_source()}" if built else "not built yet"
        return [*findings, Diagnostic("lab kernel", built, detail, "Run: fabrepro setup")]

    def estimate(self, costs: Sequence[Cost]) -> Estimate:
        each = max(map(guest.memory_bytes, costs), default=1)
        fitting = max(1, int(min(host.spare_memory() / each, 4096)))
        parallel = min(self.jobs or len(host.cores()), fitting)
        busy = min(parallel, len(host.cores()), max(1, len(costs)))
        return Estimate(sum(map(wall_s, costs)) / busy, parallel, parallel * each)

    def hang_limit(self, job: Job, guests_per_core: float = 1) -> float:
        return self.hang_limit_s or 60 + 40 * wall_s(job.cost) * max(1, guests_per_core)

    @contextmanager
    def acquire(self, request: Request) -> Iterator[Guests]:
        if request.runs_commands:
            self.access.require_confinement()
        found: dict[str, Facts] = {}
        folders: dict[str, Path] = {}
        usual = request.needs & congestion.MAINLINE
        for tree in self._sources:
            # The lab's own takes minutes to build, so it is left out where another serves every cell.
            if not tree and any(usual <= set(facts.congestion_controls) for facts in found.values()):
                continue
            host.require_programs([*request.programs, *build.tools_needed(tree)])
            build.ensure_built(tree)
            built = build.kernel_folder(tree)
            facts = probe(built, build.kernel_source(tree), request.programs, request.scratch / "probe")
            found[facts.kernel], folders[facts.kernel] = facts, built
        # Now, so that an edit in mid-sweep changes no run.
        copy_files(request.files, files := request.scratch / "files")
        yield Guests(found, next(iter(found)), self, folders, files if files.is_dir() else None)

    @property
    def _sources(self) -> list[Tree | None]:
        return list(dict.fromkeys([*self.trees, None]))


def create(options: BackendOptions, study: Study) -> Backend:
    """Make the lab, on a Dask cluster if the options name one."""
    access = Access(options.allow_read, options.allow_unconfined)
    trees = tuple(map(build.tree_at, options.kernel_source))
    lab = Lab(options.jobs, options.hang_limit, trees=trees, access=access)
    if options.scheduler is not None:
        from fabrepro.backends.dask.backend import WORKER_WAIT_S, LabOnDask

        return LabOnDask(lab, options.scheduler, options.worker_wait or WORKER_WAIT_S, options.like_workers)
    if options.worker_wait or options.like_workers:
        flag = "--like-workers" if options.like_workers else "--worker-wait"
        raise BadInput(f"{flag} is for a Dask cluster", "Leave it out, or name one with --scheduler.")
    return lab


@dataclass
class Probed:
    """The part of a lease that does not depend on where its guests run."""

    # By release, what a boot of each kernel showed.
    found: Mapping[str, Facts]
    booted: str

    @property
    def facts(self) -> Facts:
        first = next(iter(self.found.values()))
        sources = "; ".join(facts.details["kernel source"] for facts in self.found.values())
        return replace(first, details={**first.details, "kernel source": sources})

    @property
    def kernels(self) -> list[Kernel]:
        return [Kernel.found(release, facts) for release, facts in self.found.items()]

    def boot(self, kernel: Kernel) -> list[Facts]:
        self.booted = kernel.name
        return [self.found[kernel.name]]

    def announce(self, jobs: Iterable[Job]) -> None:
        """Guests end with fabrepro, so none starts early."""

    def leftovers(self, into: Path) -> Iterator[tuple[Job, Outcome]]:
        return iter(())


@dataclass
class Guests(Probed):
    lab: Lab
    # Of the kernels, by release.
    folders: Mapping[str, Path]
    files: Path | None

    def execute(self, jobs: Sequence[Job], into: Path) -> Generator[tuple[Job, Outcome], None, None]:
        parallel = self.lab.estimate([job.cost for job in jobs]).parallel
        cores, built = host.cores(), self.folders[self.booted]
        free: queue.SimpleQueue[int] = queue.SimpleQueue()
        for slot in range(parallel):
            # The offset keeps two sweeps with few jobs each from sharing the first core.
            free.put(cores[(os.getpid() + slot) % len(cores)])

        def run(job: Job) -> tuple[Job, Outcome]:
            core = free.get()
            try:
                # The guest inherits this thread's core, and runs twice as fast on just one.
                os.sched_setaffinity(0, {core})
                limit = self.lab.hang_limit(job, parallel / len(cores))
                return job, guest.run(
                    job, built, into / job.key, lifeline, limit, self.lab.preload, self.files, self.lab.access
                )
            finally:
                free.put(core)

        with closing(guest.Lifeline()) as lifeline:
            pool = ThreadPoolExecutor(parallel)
            try:
                for finished in as_completed([pool.submit(run, job) for job in jobs]):
                    yield finished.result()
            finally:
                pool.shutdown(wait=False, cancel_futures=True)
                lifeline.cut()
                pool.shutdown()


def wall_s(cost: Cost) -> float:
    return _BOOT_S + _PER_PACKET_S * cost.packets + _PER_SIMULATED_SECOND_S * cost.seconds


def probe(built: Path, source: str, programs: Programs, folder: Path) -> Facts:
    """Boot once, to learn what the kernel has and to fail early where it cannot run."""
    steps = (
        Command("loopback", "", ("ip", "link", "set", "lo", "up")),
        Command("kernel", "", congestion.probe(PYTHON)),
    )
    job = Job("probe", 0, Topology(()), {}, steps, 60, Cost(0))
    with closing(guest.Lifeline()) as lifeline:
        outcome = guest.run(job, built, folder, lifeline, 120, preload=False)
    evidence, said = (
        files_read(folder, "kernel"),
        output_of(folder, "console") + output_of(folder, "kernel", "err"),
    )
    shutil.rmtree(folder)
    if outcome.fault or congestion.RELEASE not in evidence:
        cause = f"the lab kernel from {source} does not work here: {outcome.fault}\n{said[-800:]}"
        raise Failure(cause, host.ELSEWHERE)
    details = {"kernel source": source, "lab build": guest.build_id(), **host.describe()}
    return Facts(evidence, host.tools(programs), details)
