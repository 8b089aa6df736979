"""Judge a record's raw runs, collect their metrics by cell, and track which runs are still missing."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from random import Random

from fabrepro.plan.cell import Cell, full_label
from fabrepro.plan.plan import Plan
from fabrepro.record.manifest import Manifest
from fabrepro.record.store import Record, StoredRun
from fabrepro.workloads.base import EFFICIENCY, SPEEDUP, Judgement, Metrics, Obstacle


@dataclass(frozen=True)
class Run:
    """A stored run, with its cell and the workload's judgement of it."""

    cell: Cell
    stored: StoredRun
    judgement: Judgement
    origin: str = "measured"
    # Its raw data is either in this folder, or on this line of an imported table.
    folder: Path | None = None
    line: int = 0
    # This is the id of the cell that its speed-up is measured against.
    base: str = ""
    # For a metric's column, this says why the metric cannot decide a claim in this run's cell.
    obstacles: Mapping[str, str] = field(default_factory=dict)

    @property
    def is_valid(self) -> bool:
        """Return whether the run counts as evidence."""
        return self.judgement.status == "valid"

    @property
    def label(self) -> str:
        """Return the words by which a message names the run."""
        return f"the run {self.stored.job.key} ({full_label(self.cell)}, repeat {self.stored.repeat})"


@dataclass
class CellEvidence:
    by_repeat: dict[int, Metrics] = field(default_factory=dict)
    failures: int = 0
    base: str = ""
    # For a metric's column, this says why the metric cannot decide a claim although the runs are valid.
    obstacles: dict[str, str] = field(default_factory=dict)
    # The runs had offload. In an older record this can differ from the plan: see record/upgrade.py.
    offload: bool | None = None

    @property
    def attempts(self) -> int:
        """Return the number of runs that were made, valid or not."""
        return len(self.by_repeat) + self.failures

    @property
    def too_many_failures(self) -> bool:
        """Return whether over a fifth of the attempts failed, so that the valid runs may be biased."""
        return 5 * self.failures > self.attempts

    def in_neutral_order(self, cell_id: str) -> list[int]:
        """Return the repeats in an order that is random, fixed, and the same however they are numbered.

        Cells that share no passes are matched in this order. A table that is sorted by its results would
        otherwise match low runs with low runs, and so hide their noise.
        """

        def results(repeat: int) -> list[tuple[str, str]]:
            # Speed-ups are computed in this order, so they must not change it.
            derived = (SPEEDUP.column, EFFICIENCY.column)
            return sorted((name, str(v)) for name, v in self.by_repeat[repeat].items() if name not in derived)

        repeats = sorted(self.by_repeat, key=results)
        Random(cell_id).shuffle(repeats)
        return repeats

    def values(self, column: str) -> list[float]:
        """Return one metric's value in each valid run that has it."""
        return [value for metrics in self.by_repeat.values() if (value := metrics.get(column)) is not None]


Evidence = Mapping[str, CellEvidence]  # by cell id


def read_runs(record: Record, plan: Plan) -> tuple[list[Run], int]:
    """Return the judged runs of the plan's cells, and the number of stored runs of other cells."""
    cells = {cell.id: cell for cell in plan.cells}
    stored = list(record.stored_runs())
    runs = [_judged(record, cells[run.cell], run) for run in stored if run.cell in cells]
    return runs, len(stored) - len(runs)


def evidence_of(runs: Iterable[Run]) -> Evidence:
    """Collect each cell's metrics, failures and obstacles from its runs."""
    evidence: dict[str, CellEvidence] = {}
    reported: dict[tuple[str, str], list[Obstacle]] = {}
    for run in sorted(runs, key=lambda run: (run.stored.repeat, run.stored.attempt)):
        cell = evidence.setdefault(run.cell.id, CellEvidence())
        if run.is_valid:
            cell.by_repeat.setdefault(run.stored.repeat, run.judgement.metrics)
            cell.base = cell.base or run.base
            cell.obstacles.update(run.obstacles)
            for column, obstacle in run.judgement.obstacles.items():
                reported.setdefault((run.cell.id, column), []).append(obstacle)
            cell.offload = run.stored.job.topology.offload
        else:
            cell.failures += 1
    for (cell_id, column), obstacles in reported.items():
        cell = evidence[cell_id]
        # A few disturbed runs only widen the interval, as any outlier does.
        is_common = 5 * len(obstacles) > len(cell.by_repeat)
        # A number that never varies was computed, not timed. But a constant 0 or 1 may be a missed deadline.
        values = set(cell.values(column))
        if is_common and (obstacles[0].is_timed or len(values) > 1 or values <= {0, 1}):
            cell.obstacles.setdefault(column, obstacles[0].cause)
    return evidence


@dataclass
class Progress:
    """This keeps track of which of a plan's runs a record has, while more are added."""

    record: Record
    manifest: Manifest
    plan: Plan

    def __post_init__(self) -> None:
        self.runs, self.unused = read_runs(self.record, self.plan)
        self._attempts: dict[tuple[str, int], list[Run]] = {}
        # This has, by cell id, the repeats of the cells that may need more than the plan gives them.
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
        """Return the number of valid runs that a cell should have."""
        return max(self.plan.runs_for(self.plan.repeats), self._more_repeats.get(cell.id, 0))

    def tried(self, cell: Cell, repeat: int) -> list[Run]:
        """Return the attempts that were made at one repeat of a cell."""
        return self._attempts.setdefault((cell.id, repeat), [])

    def next_attempt(self, cell: Cell, repeat: int) -> int:
        """Return the number of the next attempt at one repeat of a cell."""
        return 1 + max((run.stored.attempt for run in self.tried(cell, repeat)), default=0)

    def lacks(self, cell: Cell, repeat: int) -> bool:
        """Return whether one repeat of a cell has no valid run yet."""
        return not any(run.is_valid for run in self.tried(cell, repeat))

    def lacking(self, cells: Sequence[Cell] | None = None) -> int:
        """Count the valid runs that these cells still lack. By default they are the plan's chosen cells."""
        cells = self.plan.chosen if cells is None else cells
        return sum(self.lacks(cell, n + 1) for cell in cells for n in range(self.repeats_of(cell)))

    def pending(self) -> list[Cell]:
        """Return the cells that lack runs, except those whose program would only refuse its input again."""
        refused = {run.cell for run in self.runs if run.judgement.is_refusal}
        lacking = (cell for cell in self.plan.chosen if self.lacking([cell]))
        return [cell for cell in lacking if refused.isdisjoint((cell, *cell.upstream))]

    def keep(self, cell: Cell, stored: StoredRun) -> Run:
        """Add a finished run to the record, and return it judged."""
        self.record.add(stored)
        run = _judged(self.record, cell, stored)
        self.runs.append(run)
        self.tried(cell, stored.repeat).append(run)
        return run


def _judged(record: Record, cell: Cell, stored: StoredRun) -> Run:
    """Judge a stored run from its raw files."""
    folder = record.runs / stored.job.key
    judgement = cell.judge(stored.job, stored.outcome, folder)
    if judgement.status != "valid" and stored.outcome.hint:
        judgement = replace(judgement, reason=f"{judgement.reason}; {stored.outcome.hint}")
    return Run(cell, stored, judgement, cell.origin, folder)
