"""A record's tables of runs and of flows."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain

from fabrepro.core.table import as_csv, write_rows
from fabrepro.plan.cell import Cell
from fabrepro.plan.experiments import ORIGIN_COLUMNS, RUN_COLUMNS
from fabrepro.plan.plan import Plan
from fabrepro.record.evidence import Run
from fabrepro.record.store import Record
from fabrepro.study.units import SUFFIX
from fabrepro.workloads.base import Series


def swept_columns(cells: Iterable[Cell]) -> list[str]:
    return list(dict.fromkeys(column for cell in cells for column in cell.columns))


def _in_order(plan: Plan, runs: Sequence[Run]) -> list[Run]:
    place = {cell.id: index for index, cell in enumerate(plan.cells)}
    return sorted(runs, key=lambda run: (place[run.cell.id], run.stored.repeat, run.stored.attempt))


def write_runs(record: Record, plan: Plan, runs: Sequence[Run]) -> None:
    """Write runs.csv, which has a row for each run."""
    counts = (name for cell in plan.cells for name in cell.counts)
    columns = list(
        dict.fromkeys(
            [*swept_columns(plan.cells), *RUN_COLUMNS, *plan.run_columns(), *counts, *ORIGIN_COLUMNS]
        )
    )
    record.write("runs.csv", as_csv(columns, map(_row, _in_order(plan, runs))))


def write_flows(record: Record, plan: Plan, runs: Sequence[Run]) -> None:
    """Write flows.csv, which has a row for each flow of each run."""
    flows = [
        {"key": run.stored.job.key, **flow} for run in _in_order(plan, runs) for flow in run.judgement.flows
    ]
    record.write("flows.csv", as_csv(list(dict.fromkeys(chain(("key", "flow", "cc"), *flows))), flows))


def _row(run: Run) -> dict[str, object]:
    return {
        **run.cell.counts,
        **run.cell.columns,
        "repeat": run.stored.repeat,
        "status": run.judgement.status,
        "reason": run.judgement.reason,
        **run.judgement.metrics,
        "key": run.stored.job.key,
        "experiment": run.cell.experiment,
        "attempt": run.stored.attempt,
        "seed": run.stored.job.seed if run.folder else None,
        "backend": run.stored.backend,
        "site": run.stored.site,
        "kernel": run.stored.kernel,
        "origin": run.origin,
    }


# MERGED: series.csv: what the runs logged over time.
# About 12 MB and a second. A sweep rewrites the file after each pass.
USUAL_ROWS = 200_000
_NAME = "series.csv"
_COLUMNS = ("key", "series", "flow", "group", "time_s", "value", "origin")


def series_of_run(run: Run) -> list[Series]:
    found = run.cell.workload.series(run.cell.settings, run.stored.job, run.folder) if run.folder else ()
    return [each for each in found if each.points]


def write_series(record: Record, runs: Sequence[Run], whole: bool) -> int:
    """Whole runs, repeat by repeat, until there are rows enough. Returns the number of runs."""
    most, count, taken = math.inf if whole else USUAL_ROWS, 0, 0

    def rows() -> Iterator[Mapping[str, object]]:
        nonlocal count, taken
        for run in sorted(
            (run for run in runs if run.is_valid), key=lambda r: (r.stored.repeat, r.stored.job.key)
        ):
            if count >= most:
                return
            taken += 1
            for each in series_of_run(run):
                count += len(each.points)
                whose = run.stored.job.key, each.name + SUFFIX[each.kind], each.flow, each.group
                yield from (
                    dict(zip(_COLUMNS, (*whose, *point, run.origin), strict=True)) for point in each.points
                )

    with (record.scratch / _NAME).open("w", encoding="utf-8", newline="") as stream:
        write_rows(stream, _COLUMNS, rows())
    if count:
        (record.scratch / _NAME).replace(record.folder / _NAME)
    else:
        (record.folder / _NAME).unlink(missing_ok=True)
    return taken
