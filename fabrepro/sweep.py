"""Run what a record lacks, kernel by kernel and pass by pass."""

from __future__ import annotations

import json
import re
import sys
import time
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any

from tqdm import tqdm

from fabrepro import __version__
from fabrepro.backends.seam import Lease
from fabrepro.errors import Failure
from fabrepro.plan.cell import Cell, full_label
from fabrepro.plan.kernels import by_kernel, offered
from fabrepro.plan.plan import Plan, run_key, run_seed
from fabrepro.record import pooling
from fabrepro.record.evidence import Run, judged, read_runs
from fabrepro.record.manifest import Manifest, make_manifest, now
from fabrepro.record.store import Record, StoredRun
from fabrepro.testbed import tick
from fabrepro.testbed.fit import fitted
from fabrepro.testbed.job import Facts, Job, Kernel, Outcome
from fabrepro.text import count, say

# Per run and per command; giving the command again allows as many more.
MOST_ATTEMPTS = 3
# So many bad runs in a row mean a broken machine, and going on would only flag every cell.
_GIVE_UP_AFTER = 12


def begin(record: Record, plan: Plan, backend: str, lease: Lease, arguments: list[str]) -> Sweep:
    """Write record.json, unless the folder holds runs that must not be pooled with the plan's."""
    earlier = record.manifest() if record.runs.is_dir() else None
    if earlier:
        pooling.refuse_other_machines(record.folder, earlier, lease.facts)
        for tool, version in lease.facts.tools.items():
            if earlier.versions.get(tool, version) != version:
                say(f"Note: earlier runs used {earlier.versions[tool]}, and this is {version}.")
    sweep = Sweep(record, make_manifest(plan, backend, lease.facts, lease.kernels, arguments, earlier), plan)
    # A stage's result does not depend on the kernel.
    if not plan.source.study.pipeline:
        pooling.refuse_other_kernels(record.folder, sweep.runs, lease.kernels)
    if earlier and sweep.lacking():
        pooling.refuse_older_method(record)
    if earlier and sweep.runs and backend == "lab":
        sweep.manifest.hosts = _lab_hosts(earlier.hosts, sweep.manifest.hosts, bool(sweep.lacking()))
    record.save_manifest(sweep.manifest)
    return sweep


def _lab_hosts(then: dict[str, str], here: dict[str, str], will_run: bool) -> dict[str, str]:
    """A lab record may go on under another build or system. It names those that made its runs."""
    if not will_run:
        return then
    both = {
        name: "; ".join(dict.fromkeys([*then.get(name, "unrecorded").split("; "), here[name]]))
        for name in ("host system", "lab build")
    }
    return here | both


@dataclass
class Sweep:
    record: Record
    manifest: Manifest
    plan: Plan

    def __post_init__(self) -> None:
        self.runs, self.unused = read_runs(self.record, self.plan)
        self._cells = {cell.id: cell for cell in self.plan.cells}
        self._attempts: dict[tuple[str, int], list[Run]] = {}
        # By cell id, the repeats that a cell needs where that may be more than the plan's.
        self._more_repeats: dict[str, int] = {}
        for run in self.runs:
            self.tried(run.cell, run.stored.repeat).append(run)
            if run.is_valid:
                self.ask_for({run.cell.id: run.stored.repeat})

    def ask_for(self, repeats: Mapping[str, int]) -> None:
        """Raise the number of repeats of these cells, by their ids."""
        for cell, number in repeats.items():
            self._more_repeats[cell] = max(number, self._more_repeats.get(cell, 0))

    def repeats_of(self, cell: Cell) -> int:
        return max(self.plan.repeats, self._more_repeats.get(cell.id, 0))

    def tried(self, cell: Cell, repeat: int) -> list[Run]:
        return self._attempts.setdefault((cell.id, repeat), [])

    def next_attempt(self, cell: Cell, repeat: int) -> int:
        return 1 + max((run.stored.attempt for run in self.tried(cell, repeat)), default=0)

    def lacks(self, cell: Cell, repeat: int) -> bool:
        return not any(run.is_valid for run in self.tried(cell, repeat))

    def lacking(self, cells: Sequence[Cell] | None = None) -> int:
        cells = self.plan.chosen if cells is None else cells
        return sum(self.lacks(cell, n + 1) for cell in cells for n in range(self.repeats_of(cell)))

    def run(
        self, lease: Lease, after_pass: Callable[[float], object], to_confirm: Callable[[], Mapping[str, int]]
    ) -> None:
        """Make the missing runs, and then the fresh repeats that their verdicts call for.

        `after_pass` is called between passes, with the seconds that the last one took. `to_confirm`
        returns, by cell id, the repeats that a cell needs before a verdict can rest on it.
        """
        cells = self.plan.chosen
        while self._run_cells(lease, cells, after_pass):
            wanted = to_confirm()
            cells = [cell for cell in self.plan.chosen if wanted.get(cell.id, 0) > self.repeats_of(cell)]
            if not cells:
                break
            self.ask_for(wanted)
            say(
                f"A verdict rests on few of its cells. Confirming {count(len(cells), 'cell')} with"
                f" {count(self.lacking(cells), 'more run')}."
            )
        for job, outcome in lease.leftovers(self.record.scratch):
            self._keep_leftover(self.stored(job, outcome))

    def _run_cells(self, lease: Lease, wanted: Sequence[Cell], after_pass: Callable[[float], object]) -> bool:
        """Make the missing runs of these cells. Return False if too many bad runs stopped that."""
        began = time.monotonic()

        def between() -> None:
            nonlocal began
            after_pass(time.monotonic() - began)
            began = time.monotonic()

        kernels = lease.kernels
        planned = by_kernel(replace(self.plan, chosen=wanted), kernels)
        stages = [(kernel, cells) for kernel, cells in planned if self.lacking(cells)]
        for number, (kernel, cells) in enumerate(stages):
            if number:
                between()
            if not (copies := self._boot(lease, kernel, cells)):
                continue
            if len(kernels) > 1:
                say(f"On Linux {copies[0].kernel}:")
            known = [replace(k, release=copies[0].kernel) if k is kernel else k for k in kernels]
            pooling.refuse_other_kernels(self.record.folder, self.runs, known)
            pooling.refuse_older_method(self.record)
            tick.require_coarse_enough((cell.topology for cell in cells), copies[0].evidence)
            if not _Stage(self, lease, copies, replace(self.plan, chosen=cells)).run(between):
                return False
        return True

    def stored(self, job: Job, outcome: Outcome) -> StoredRun:
        where: dict[str, Any] = {"backend": self.manifest.backend, "site": self.manifest.site}
        return StoredRun(**json.loads(job.ticket), **where, finished=now(), job=job, outcome=outcome)

    def keep(self, cell: Cell, stored: StoredRun) -> Run:
        self.record.add(stored)
        run = judged(self.record, cell, stored)
        self.runs.append(run)
        self.tried(cell, stored.repeat).append(run)
        return run

    def _keep_leftover(self, stored: StoredRun) -> None:
        if not (cell := self._cells.get(stored.cell)):
            self.record.add(stored)
            self.unused += 1
        # An edit may have moved its cell to another kernel, and then it must not join the cell's runs.
        elif all(run.stored.kernel == stored.kernel for run in self.runs if run.cell is cell):
            self.keep(cell, stored)

    def _boot(self, lease: Lease, kernel: Kernel, cells: Sequence[Cell]) -> Sequence[Facts]:
        """Nothing where the kernel cannot be had, and only optional needs are lost with it."""
        try:
            copies = lease.boot(kernel)
            # Nobody can tell what a kernel of the study's own has until it runs.
            found = Kernel.found(kernel.name, copies[0]).offers | kernel.requires
            if absent := sorted({need for cell in cells for need in cell.needs} - found) * bool(
                kernel.requires
            ):
                raise Failure(
                    f"after the study's set-up, Linux {copies[0].kernel} has no {' or '.join(absent)}"
                )
            return copies
        except Failure as failure:
            only_there = kernel.offers - offered(each for each in lease.kernels if each.name != kernel.name)
            spared = only_there.intersection(self.plan.source.study.optional)
            if len(cells) == len(self.plan.chosen) or any(cell.needs.isdisjoint(spared) for cell in cells):
                raise
            say(f"Warning: the cells that need {' or '.join(sorted(spared))} are skipped, since {failure}")
            why = f"Its kernel could not be installed: {' '.join(failure.cause.split())}"
            self.manifest.failed.update(dict.fromkeys(spared, why))
            self.record.save_manifest(self.manifest)
            self.plan = self.plan.without(self.manifest.failed)
            return ()


@dataclass
class _Stage:
    """The part of a sweep that is on one kernel."""

    sweep: Sweep
    lease: Lease
    copies: Sequence[Facts]
    plan: Plan
    # The reasons of the bad runs since the last good one, by copy of the topology.
    streaks: dict[int, list[str]] = field(default_factory=dict)
    # The ids of the cells that a mistake in the study keeps from running.
    given_up: set[str] = field(default_factory=set)

    def run(self, after_pass: Callable[[], object]) -> bool:
        """Whether it is worth going on."""
        asked = [self.sweep.repeats_of(cell) for cell in self.plan.chosen]
        total, passes = sum(asked), max(asked)
        repeats = [repeat for repeat in range(1, passes + 1) if self._lacking(repeat)]
        # Lazily, since the lab has no use for them yet.
        self.lease.announce(job for repeat in repeats for _, job in self._jobs(repeat))
        pace = 0.2 if sys.stderr.isatty() else 20
        done = total - self.sweep.lacking(self.plan.chosen)
        with tqdm(
            total=total, initial=done, unit="run", mininterval=pace, maxinterval=60, smoothing=0
        ) as bar:
            for repeat in repeats:
                bar.set_description(f"Pass {repeat} of {passes}", refresh=False)
                with closing(self._pass(repeat)) as runs:
                    for run in runs:
                        bar.update(run.is_valid)
                        if not run.is_valid:
                            what = f"{run.judgement.status}: {full_label(run.cell)}, repeat {repeat}"
                            bar.write(f"{what}: {run.judgement.reason}", sys.stderr)
                        if run.judgement.is_mistake and not self._has_run(run.cell):
                            self.given_up.add(run.cell.id)
                        if diagnosis := self._diagnosis(run):
                            bar.write(diagnosis, sys.stderr)
                            return False
                if repeat != repeats[-1]:
                    after_pass()
        return True

    def _has_run(self, cell: Cell) -> bool:
        return any(run.is_valid for run in self.sweep.runs if run.cell.id == cell.id)

    def _diagnosis(self, run: Run) -> str:
        reasons = self.streaks.setdefault(run.stored.job.copy, [])
        if run.is_valid:
            reasons.clear()
        # Retries come together at the end of a pass, and say nothing about the machines.
        elif run.stored.attempt == 1:
            reasons.append(run.judgement.reason)
        if len(reasons) < _GIVE_UP_AFTER:
            return ""
        kinds = [re.sub(r"\d+(\.\d+)?", "N", reason) for reason in reasons]
        commonest, alike = Counter(kinds).most_common(1)[0]
        example = reasons[kinds.index(commonest)]
        where = f" on copy {run.stored.job.copy + 1}" * (len(self.copies) > 1)
        stop = f"Stopping after {len(reasons)} bad runs in a row{where}."
        return f"{stop} {alike} of them were like this: {example}"

    def _pass(self, repeat: int) -> Generator[Run, None, None]:
        for _ in range(MOST_ATTEMPTS):
            jobs = list(self._jobs(repeat))
            by_key = {job.key: cell for cell, job in jobs}
            with closing(self.lease.execute([job for _, job in jobs], self.sweep.record.scratch)) as finished:
                for job, outcome in finished:
                    yield self.sweep.keep(by_key[job.key], self.sweep.stored(job, outcome))

    def _lacking(self, repeat: int) -> list[tuple[int, Cell]]:
        """Each with its place in the whole sweep, which stays the same when a sweep is resumed."""
        places = enumerate(self.plan.order(repeat), (repeat - 1) * len(self.plan.chosen))
        asked = ((place, cell) for place, cell in places if repeat <= self.sweep.repeats_of(cell))
        return [
            (place, cell)
            for place, cell in asked
            if self.sweep.lacks(cell, repeat) and cell.id not in self.given_up
        ]

    def _jobs(self, repeat: int) -> Iterator[tuple[Cell, Job]]:
        for place, cell in self._lacking(repeat):
            attempt = self.sweep.next_attempt(cell, repeat)
            # A run that the back end lost gets its seed once more, so that a passing fault changes no result.
            # Any other would go the same way again, and gets a new one.
            draw = attempt - any(run.stored.outcome.fault for run in self.sweep.tried(cell, repeat))
            key = run_key(cell, self.sweep.manifest.backend, self.plan.seed, repeat, attempt)
            seed = run_seed(cell, self.plan.seed, repeat, draw)
            facts = self.copies[copy := (place + attempt - 1) % len(self.copies)]
            job = cell.workload.job(key, seed, cell.settings, fitted(cell.topology, facts.wiring), facts)
            ticket = {
                "cell": cell.id,
                "repeat": repeat,
                "attempt": attempt,
                "kernel": facts.kernel,
                "evidence": facts.evidence,
                "versions": {"fabrepro": __version__, **facts.tools},
            }
            yield cell, replace(job, copy=copy, ticket=json.dumps(ticket))
