"""Run each job in a fresh guest, with as many guests at once as there are cores."""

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

# These rough costs in real time are for `plan` and for telling a hang from a long run.
_BOOT_S = 0.45
_PER_PACKET_S = 3e-6
_PER_SIMULATED_SECOND_S = 0.004


@dataclass(frozen=True)
class Lab(Backend):
    jobs: int | None = None
    hang_limit_s: float | None = None
    # This turns on the short cuts of native/guest.c and native/backlog.c.
    preload: bool = True
    # The preferred tree is first. None stands for the lab's own kernel, which otherwise comes last.
    trees: Sequence[Tree | None] = ()
    access: Access = DEFAULT_ACCESS

    name = "lab"

    @property
    def offers(self) -> frozenset[str]:
        """Return the congestion controls on offer. A user's kernel tree may have any."""
        return congestion.ANY if any(self.trees) else congestion.MAINLINE

    def require_support(self) -> None:
        """Require x86-64 Linux with ptrace."""
        host.require_support()

    def set_up(self, request: Request, is_quick: bool) -> None:
        """Install the system packages, and build the kernel unless `is_quick`."""
        host.require_support()
        host.install_programs([*request.programs, *build.tools_needed()])
        if not is_quick:
            build.ensure_built()

    def why_unsupported(self, topology: Topology) -> str:
        """Return why the lab cannot build this topology, or ""."""
        path = topology.path
        if any(len(link) > 2 for link in topology.links) or any(node.cores for node in topology.nodes):
            return "this topology is of real machines, unlike the lab. Use --backend local, ssh or fabric."
        if topology.installed:
            cause = "a kernel, a playbook or a module's file is for real hosts, unlike the lab"
            return f"{cause}. Use --backend ssh or fabric, or give the lab a tree with --kernel-source."
        if path and (not path.bottleneck or path.rtt_s is None):
            key = "rtt" if path.bottleneck else "rate"
            return f"the key '{key}' is missing, and the lab has no real path. Add it, or use --backend ssh."
        return roles.why_too_fine(topology, roles.LAB_TICK_S)

    def describe(self, request: Request) -> Sequence[tuple[str, str]]:
        """Return the lines of `fabrepro plan` about parallel runs, memory and kernels."""
        estimate = self.estimate(request.costs)
        memory = f"at most {estimate.memory_bytes / 1e9:.1f} GB of memory"
        lines = [("Back end", f"lab, {count(estimate.parallel, 'run')} at once, {memory}")]
        if any(self.trees):
            kernels = ", ".join(str(tree.path) if tree else "the lab's own" for tree in self._all_trees)
            lines.append(("Kernels", f"for each cell the first that has its needs: {kernels}"))
        return lines

    def examine(self, request: Request) -> list[Diagnostic]:
        """Check the machine, the confinement, the programs and the kernel."""
        programs = request.programs
        if reason := host.why_unsupported():
            return [Diagnostic("machine", False, reason, host.ELSEWHERE_HINT)]
        checks = [Diagnostic("machine", True, f"x86-64 Linux with ptrace, {len(host.cores())} cores")]
        checks.append(confinement.examine())
        hint = "Run: " + host.install_command(host.missing_programs([*programs, *build.tools_needed()]))
        for name, arguments in programs.items():
            path = host.find(name)
            detail = host.version([path, *arguments]) if path else "not installed"
            checks.append(Diagnostic(name, bool(path), detail, hint))
        if missing := host.missing_programs(build.tools_needed()):
            checks.append(Diagnostic("build tools", False, f"not installed: {', '.join(missing)}", hint))
        is_built = build.kernel_folder().is_dir()
        detail = f"built from {build.kernel_source()}" if is_built else "not built yet"
        return [*checks, Diagnostic("lab kernel", is_built, detail, "Run: fabrepro setup")]

    def estimate(self, costs: Sequence[Cost]) -> Estimate:
        """Estimate the runs, with as many at once as --jobs, the cores and the memory allow."""
        guest_bytes = max_guest_bytes(costs)
        parallel = min(self.jobs or len(host.cores()), host.max_guests(guest_bytes))
        busy = min(parallel, len(host.cores()), max(1, len(costs)))
        return Estimate(sum(map(wall_s, costs)) / busy, parallel, parallel * guest_bytes)

    def hang_limit(self, job: Job, guests_per_core: float = 1) -> float:
        """Return the seconds of real time after which a guest is taken to hang."""
        return self.hang_limit_s or 60 + 40 * wall_s(job.cost) * max(1, guests_per_core)

    @contextmanager
    def acquire(self, request: Request) -> Iterator[Guests]:
        """Build the kernels that the request needs, and boot each of them once."""
        if request.runs_commands:
            self.access.require_confinement()
        probed: dict[str, Facts] = {}
        folders: dict[str, Path] = {}
        mainline = request.needs & congestion.MAINLINE
        for tree in self._all_trees:
            # The lab's own kernel takes minutes to build, so it is left out if another serves every cell.
            if not tree and any(mainline <= set(facts.congestion_controls) for facts in probed.values()):
                continue
            host.require_programs([*request.programs, *build.tools_needed(tree)])
            build.ensure_built(tree)
            folder = build.kernel_folder(tree)
            facts = probe(folder, build.kernel_source(tree), request.programs, request.scratch / "probe")
            probed[facts.kernel], folders[facts.kernel] = facts, folder
        # Copy the files now, so that an edit in mid-sweep changes no run.
        copy_files(request.files, request.scratch / "files")
        yield Guests(self, probed, next(iter(probed)), folders, request.scratch / "files")

    @property
    def _all_trees(self) -> list[Tree | None]:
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
class LabLease:
    """This is the part of a lab lease that does not depend on where its guests run."""

    lab: Lab
    facts_by_release: Mapping[str, Facts]
    booted: str

    @property
    def facts(self) -> Facts:
        """Return the first kernel's facts, with the sources of all kernels."""
        first = next(iter(self.facts_by_release.values()))
        sources = "; ".join(facts.details["kernel source"] for facts in self.facts_by_release.values())
        return replace(first, details={**first.details, "kernel source": sources})

    @property
    def kernels(self) -> list[Kernel]:
        """Return the kernels in order of preference."""
        return [Kernel.found(release, facts) for release, facts in self.facts_by_release.items()]

    def boot(self, kernel: Kernel) -> list[Facts]:
        """Use this kernel for later guests."""
        self.booted = kernel.name
        return [self.facts_by_release[kernel.name]]

    def announce(self, jobs: Iterable[Job]) -> None:
        """Start nothing early, since guests end with fabrepro."""

    def leftovers(self, into: Path) -> Iterator[tuple[Job, Outcome]]:
        """Yield nothing, since no run outlives the command."""
        return iter(())


@dataclass
class Guests(LabLease):
    """This lease runs guests here. It has each kernel's folder by release, and the study's files."""

    folders: Mapping[str, Path]
    files: Path

    def execute(self, jobs: Sequence[Job], into: Path) -> Generator[tuple[Job, Outcome], None, None]:
        """Run the jobs in parallel, each pinned to a core, and yield each as it ends."""
        parallel = self.lab.estimate([job.cost for job in jobs]).parallel
        preload, access = self.lab.preload, self.lab.access
        cores = host.cores()
        kernel = self.folders[self.booted]
        free_cores: queue.SimpleQueue[int] = queue.SimpleQueue()
        for slot in range(parallel):
            # The offset keeps two sweeps with few jobs each from sharing the first core.
            free_cores.put(cores[(os.getpid() + slot) % len(cores)])

        def run(job: Job) -> tuple[Job, Outcome]:
            core = free_cores.get()
            try:
                # The guest inherits this thread's core, and runs twice as fast on just one.
                os.sched_setaffinity(0, {core})
                limit_s = self.lab.hang_limit(job, parallel / len(cores))
                return job, guest.run(
                    job, kernel, into / job.key, lifeline, limit_s, preload, self.files, access
                )
            finally:
                free_cores.put(core)

        with closing(guest.Lifeline()) as lifeline:
            pool = ThreadPoolExecutor(parallel)
            try:
                for finished in as_completed([pool.submit(run, job) for job in jobs]):
                    yield finished.result()
            finally:
                pool.shutdown(wait=False, cancel_futures=True)
                lifeline.cut()
                pool.shutdown()


def max_guest_bytes(costs: Sequence[Cost]) -> int:
    """Return the memory that the largest of these runs needs."""
    return max(map(guest.memory_bytes, costs), default=1)


def wall_s(cost: Cost) -> float:
    """Estimate the seconds of real time that a run takes."""
    return _BOOT_S + _PER_PACKET_S * cost.packets + _PER_SIMULATED_SECOND_S * cost.seconds


def probe(kernel: Path, source: str, programs: Programs, folder: Path) -> Facts:
    """Boot a kernel once, to learn what it has and to fail early if it cannot run here."""
    steps = (
        Command("loopback", "", ("ip", "link", "set", "lo", "up")),
        Command("kernel", "", congestion.probe(PYTHON)),
    )
    job = Job("probe", 0, Topology(()), {}, steps, 60, Cost(0))
    with closing(guest.Lifeline()) as lifeline:
        outcome = guest.run(job, kernel, folder, lifeline, 120, preload=False)
    kernel_files = files_read(folder, "kernel")
    output = output_of(folder, "console") + output_of(folder, "kernel", "err")
    shutil.rmtree(folder)
    if outcome.fault or congestion.RELEASE not in kernel_files:
        cause = f"the lab kernel from {source} does not work here: {outcome.fault}\n{output[-800:]}"
        raise Failure(cause, host.ELSEWHERE_HINT)
    details = {"kernel source": source, "lab build": guest.build_id(), **host.describe()}
    return Facts(kernel_files, host.tool_versions(programs), details)
