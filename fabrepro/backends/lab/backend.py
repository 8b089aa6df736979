"""The lab back end: a fresh guest for each job, as many at once as there are cores."""

from __future__ import annotations

import os
import queue
import shutil
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from fabrepro.backends.lab import build, guest, host, packages
from fabrepro.backends.seam import Estimate, Finding, Programs, Request
from fabrepro.errors import Failure
from fabrepro.testbed import congestion
from fabrepro.testbed.job import Cost, Facts, Job, Outcome, Read, files_read, output_of
from fabrepro.testbed.topology import Topology

_RELEASE = "/proc/sys/kernel/osrelease"
# Rough real-time costs, for `plan` and for telling a hang from a long run.
_BOOT_S = 0.45
_PER_PACKET_S = 3.5e-6
_PER_SIMULATED_SECOND_S = 0.006


@dataclass(frozen=True)
class Lab:
    jobs: int | None = None
    hang_limit_s: float | None = None
    preload: bool = True

    name = "lab"
    congestion_controls = congestion.MAINLINE

    def require_support(self) -> None:
        host.require_support()

    def obstacle(self, topology: Topology) -> str:
        path = topology.path
        if lacking := path and ("rate" if not path.bottleneck else "rtt" if path.rtt_s is None else ""):
            return (
                f"the key '{lacking}' is missing, and the lab has no real path. Add it, or use --backend ssh."
            )
        return ""

    def describe(self, topologies: Sequence[Topology], costs: Sequence[Cost]) -> Sequence[tuple[str, str]]:
        estimate = self.estimate(costs)
        memory = f"at most {estimate.memory_bytes / 1e9:.1f} GB of memory"
        return [("Back end", f"lab, {estimate.parallel} runs at once, {memory}")]

    def examine(self, programs: Programs) -> list[Finding]:
        if reason := host.obstacle():
            return [Finding("machine", False, reason, host.ELSEWHERE)]
        findings = [Finding("machine", True, f"x86-64 Linux with ptrace, {len(host.cores())} cores")]
        install = "Run: " + packages.install_command(packages.missing([*programs, *build.tools_needed()]))
        for name, arguments in programs.items():
            path = host.find(name)
            detail = host.version([path, *arguments]) if path else "not installed"
            findings.append(Finding(name, bool(path), detail, install))
        if lacking := packages.missing(build.tools_needed()):
            findings.append(Finding("build tools", False, f"not installed: {', '.join(lacking)}", install))
        built = build.kernel_folder().is_dir()
        detail = f"built from {build.kernel_source()}" if built else "not built yet"
        return [*findings, Finding("lab kernel", built, detail, "Run: fabrepro setup")]

    def estimate(self, costs: Sequence[Cost]) -> Estimate:
        each = max(map(guest.memory_bytes, costs), default=1)
        fitting = max(1, int(min(host.spare_memory() / each, 4096)))
        parallel = min(self.jobs or len(host.cores()), fitting)
        busy = min(parallel, len(host.cores()), max(1, len(costs)))
        return Estimate(sum(map(_wall_s, costs)) / busy, parallel, parallel * each)

    @contextmanager
    def acquire(self, request: Request) -> Iterator[Guests]:
        packages.require([*request.programs, *build.tools_needed()])
        build.ensure_built()
        yield Guests(self, _probe(request.programs, request.scratch / "probe"))


@dataclass(frozen=True)
class Guests:
    lab: Lab
    facts: Facts

    def announce(self, jobs: Iterable[Job]) -> None:
        """Guests end with fabrepro, so none starts early."""

    def execute(self, jobs: Sequence[Job], into: Path) -> Generator[tuple[Job, Outcome], None, None]:
        parallel = self.lab.estimate([job.cost for job in jobs]).parallel
        cores = host.cores()
        free: queue.SimpleQueue[int] = queue.SimpleQueue()
        for slot in range(parallel):
            # The offset keeps two sweeps with few jobs each from sharing the first core.
            free.put(cores[(os.getpid() + slot) % len(cores)])

        def run(job: Job) -> tuple[Job, Outcome]:
            core = free.get()
            try:
                # The guest inherits this thread's core, and runs twice as fast on just one.
                os.sched_setaffinity(0, {core})
                limit = self.lab.hang_limit_s or 60 + 40 * _wall_s(job.cost) * max(1, parallel / len(cores))
                return job, guest.run(job, into / job.key, lifeline, limit, self.lab.preload)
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


def _wall_s(cost: Cost) -> float:
    return _BOOT_S + _PER_PACKET_S * cost.packets + _PER_SIMULATED_SECOND_S * cost.seconds


def _probe(programs: Programs, folder: Path) -> Facts:
    """Boot once, to learn what the kernel has and to fail early where it cannot run."""
    step = Read("kernel", "", (_RELEASE, *congestion.EVIDENCE))
    with closing(guest.Lifeline()) as lifeline:
        outcome = guest.run(Job("probe", 0, Topology(()), {}, (step,), 60, Cost(0)), folder, lifeline, 120)
    found, console = files_read(folder, step.name), output_of(folder, "console")
    shutil.rmtree(folder)
    if outcome.fault:
        raise Failure(f"the lab kernel does not boot here: {outcome.fault}\n{console[-800:]}", host.ELSEWHERE)
    tools = {name: host.version([host.find(name) or name, *flags]) for name, flags in programs.items()}
    details = {"kernel source": build.kernel_source(), **host.describe()}
    return Facts(found[_RELEASE], tools, congestion.kernel_names(found), details)
