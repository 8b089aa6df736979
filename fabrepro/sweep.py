"""Run what a record lacks, pass by pass."""

from __future__ import annotations

import re
import sys
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

from fabrepro.backends.seam import Lease
from fabrepro.errors import BadInput
from fabrepro.plan.cell import Cell, label
from fabrepro.plan.plan import Plan, run_key, run_seed
from fabrepro.record.evidence import Run, judged, read_runs
from fabrepro.record.manifest import Manifest, make_manifest, now
from fabrepro.record.store import Record, StoredRun
from fabrepro.testbed.fit import fitted
from fabrepro.testbed.job import Facts, Job, Outcome

# Per run and per command; giving the command again allows as many more.
MOST_ATTEMPTS = 3
# So many bad runs in a row mean a broken machine, and going on would only flag every cell.
_GIVE_UP_AFTER = 12


def begin(record: Record, plan: Plan, backend: str, facts: Facts, arguments: list[str]) -> Manifest:
    """Write record.json, unless the folder holds runs that must not be pooled with the plan's."""
    earlier = record.manifest()
    if earlier and record.runs.is_dir():
        _refuse_pooling(record, earlier, plan, backend, facts)
        for tool, version in facts.tools.items():
            if earlier.versions.get(tool, version) != version:
                print(
                    f"Note: earlier runs used {earlier.versions[tool]}, and this is {version}.",
                    file=sys.stderr,
                )
    else:
        earlier = None
    manifest = make_manifest(plan, backend, facts, arguments, earlier)
    record.save_manifest(manifest)
    return manifest


def _refuse_pooling(record: Record, earlier: Manifest, plan: Plan, backend: str, facts: Facts) -> None:
    differences: list[tuple[str, object, object]] = [
        ("back end", earlier.backend, backend),
        ("site", earlier.site, facts.site),
        ("set of hosts", earlier.hosts.get("hosts"), facts.details.get("hosts")),
        ("seed", earlier.seed, plan.seed),
        ("kernel", earlier.kernel, facts.kernel),
    ]
    if {cell["cell"] for cell in earlier.study.resolved}.isdisjoint(cell.id for cell in plan.cells):
        differences.append(("study", earlier.study.name, plan.source.name))
    for what, old, new in differences:
        if old != new:
            cause = f"this record's {what} is {old}, not {new}"
            raise BadInput(cause, "Choose another folder with --out.", str(record.folder))


@dataclass(frozen=True)
class NoMachines:
    """The lease of a record that lacks no run."""

    facts: Facts

    def announce(self, jobs: Iterable[Job]) -> None:
        assert not list(jobs)

    def execute(self, jobs: Sequence[Job], into: Path) -> Generator[tuple[Job, Outcome], None, None]:
        assert not jobs
        yield from ()


def if_complete(record: Record, manifest: Manifest, plan: Plan) -> NoMachines | None:
    tools = {tool: version for tool, version in manifest.versions.items() if tool != "fabrepro"}
    lease = NoMachines(
        Facts(manifest.kernel, tools, manifest.congestion_controls, manifest.hosts, manifest.site)
    )
    return None if Sweep(record, manifest, plan, lease).lacking() else lease


def _diagnosis(reasons: Sequence[str]) -> str:
    kinds = [re.sub(r"\d+(\.\d+)?", "N", reason) for reason in reasons]
    commonest, count = Counter(kinds).most_common(1)[0]
    example = reasons[kinds.index(commonest)]
    return f"Stopping after {len(reasons)} bad runs in a row. {count} of them were like this: {example}"


@dataclass
class Sweep:
    record: Record
    manifest: Manifest
    plan: Plan
    lease: Lease

    def __post_init__(self) -> None:
        self.runs, self.unused = read_runs(self.record, self.plan)
        self._attempts: dict[tuple[str, int], list[Run]] = {}
        for run in self.runs:
            self._attempts.setdefault((run.cell.id, run.stored.repeat), []).append(run)

    def lacking(self) -> int:
        return sum(len(self._lacking(repeat)) for repeat in range(1, self.plan.repeats + 1))

    def run(self, after_pass: Callable[[], object]) -> None:
        """`after_pass` is called between passes, and not after the last."""
        total = len(self.plan.chosen) * self.plan.repeats
        repeats = [repeat for repeat in range(1, self.plan.repeats + 1) if self._lacking(repeat)]
        # Lazily, since the lab has no use for them yet.
        self.lease.announce(self._job(cell, repeat) for repeat in repeats for cell in self._lacking(repeat))
        pace = 0.2 if sys.stderr.isatty() else 20
        done = total - self.lacking()
        streak: list[str] = []
        with tqdm(
            total=total, initial=done, unit="run", mininterval=pace, maxinterval=60, smoothing=0
        ) as bar:
            for repeat in repeats:
                bar.set_description(f"Pass {repeat} of {self.plan.repeats}", refresh=False)
                with closing(self._pass(repeat)) as runs:
                    for run in runs:
                        bar.update(run.is_valid)
                        if not run.is_valid:
                            what = f"{run.judgement.status}: {label(run.cell.values)}, repeat {repeat}"
                            bar.write(f"{what}: {run.judgement.reason}", sys.stderr)
                        # Retries come together at the end of a pass, and say nothing about the machines.
                        if run.is_valid or run.stored.attempt == 1:
                            streak = [] if run.is_valid else [*streak, run.judgement.reason]
                        if len(streak) == _GIVE_UP_AFTER:
                            bar.write(_diagnosis(streak), sys.stderr)
                            return
                if repeat != repeats[-1]:
                    after_pass()

    def _pass(self, repeat: int) -> Generator[Run, None, None]:
        for _ in range(MOST_ATTEMPTS):
            cells = self._lacking(repeat)
            jobs = [self._job(cell, repeat) for cell in cells]
            by_key = {job.key: cell for job, cell in zip(jobs, cells, strict=True)}
            with closing(self.lease.execute(jobs, self.record.scratch)) as finished:
                for job, outcome in finished:
                    yield self._keep(by_key[job.key], repeat, job, outcome)

    def _lacking(self, repeat: int) -> list[Cell]:
        return [
            cell
            for cell in self.plan.order(repeat)
            if not any(run.is_valid for run in self._tried(cell, repeat))
        ]

    def _tried(self, cell: Cell, repeat: int) -> list[Run]:
        return self._attempts.setdefault((cell.id, repeat), [])

    def _next_attempt(self, cell: Cell, repeat: int) -> int:
        return 1 + max((run.stored.attempt for run in self._tried(cell, repeat)), default=0)

    def _job(self, cell: Cell, repeat: int) -> Job:
        attempt = self._next_attempt(cell, repeat)
        # A run that the back end lost gets its seed once more, so that a passing fault changes no result.
        # Any other would go the same way again, and gets a new one.
        draw = attempt - any(run.stored.outcome.fault for run in self._tried(cell, repeat))
        key = run_key(cell, self.manifest.backend, self.plan.seed, repeat, attempt)
        seed = run_seed(cell, self.plan.seed, repeat, draw)
        facts = self.lease.facts
        return cell.workload.job(key, seed, cell.settings, fitted(cell.topology, facts.wiring), facts)

    def _keep(self, cell: Cell, repeat: int, job: Job, outcome: Outcome) -> Run:
        stored = StoredRun(
            cell=cell.id,
            repeat=repeat,
            attempt=self._next_attempt(cell, repeat),
            backend=self.manifest.backend,
            site=self.manifest.site,
            kernel=self.manifest.kernel,
            versions=self.manifest.versions,
            finished=now(),
            job=job,
            outcome=outcome,
        )
        self.record.add(stored)
        run = judged(self.record, cell, stored)
        self.runs.append(run)
        self._tried(cell, repeat).append(run)
        return run
