"""Write a record's tables: runs.csv, flows.csv and series.csv."""

from __future__ import annotations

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

# A sweep rewrites series.csv after each pass. This many rows take about 12 MB and one second.
MAX_SERIES_ROWS = 200_000
_SERIES_FILE = "series.csv"
_SERIES_COLUMNS = ("key", "series", "flow", "group", "time_s", "value", "origin")


def swept_columns(cells: Iterable[Cell]) -> list[str]:
    """Return the columns of the values that these cells sweep, in order of first use."""
    return list(dict.fromkeys(column for cell in cells for column in cell.columns))


def write_runs(record: Record, plan: Plan, runs: Sequence[Run]) -> None:
    """Write runs.csv, which has a row for each run."""
    counts = (name for cell in plan.cells for name in cell.counts)
    columns = [*swept_columns(plan.cells), *RUN_COLUMNS, *plan.run_columns(), *counts, *ORIGIN_COLUMNS]
    record.write("runs.csv", as_csv(list(dict.fromkeys(columns)), map(_row, _in_order(plan, runs))))


def write_flows(record: Record, plan: Plan, runs: Sequence[Run]) -> None:
    """Write flows.csv, which has a row for each flow of each run."""
    flows = [
        {"key": run.stored.job.key, **flow} for run in _in_order(plan, runs) for flow in run.judgement.flows
    ]
    record.write("flows.csv", as_csv(list(dict.fromkeys(chain(("key", "flow", "cc"), *flows))), flows))


def series_of_run(run: Run) -> list[Series]:
    """Return what a run logged over time. An imported run has no logs."""
    logged = run.cell.workload.series(run.cell.settings, run.stored.job, run.folder) if run.folder else ()
    return [series for series in logged if series.points]


def write_series(record: Record, runs: Sequence[Run], whole: bool) -> int:
    """Write series.csv, and return the number of runs in it. Unless `whole`, stop at MAX_SERIES_ROWS."""
    valid = [run for run in runs if run.is_valid]
    row_count = run_count = 0

    def rows() -> Iterator[Mapping[str, object]]:
        nonlocal row_count, run_count
        for run in sorted(valid, key=lambda run: (run.stored.repeat, run.stored.job.key)):
            if row_count >= MAX_SERIES_ROWS and not whole:
                return
            run_count += 1
            for series in series_of_run(run):
                row_count += len(series.points)
                labels = run.stored.job.key, series.name + SUFFIX[series.kind], series.flow, series.group
                for point in series.points:
                    yield dict(zip(_SERIES_COLUMNS, (*labels, *point, run.origin), strict=True))

    with (record.scratch / _SERIES_FILE).open("w", encoding="utf-8", newline="") as stream:
        write_rows(stream, _SERIES_COLUMNS, rows())
    if row_count:
        (record.scratch / _SERIES_FILE).replace(record.folder / _SERIES_FILE)
    else:
        (record.folder / _SERIES_FILE).unlink(missing_ok=True)
    return run_count


def _in_order(plan: Plan, runs: Sequence[Run]) -> list[Run]:
    position = {cell.id: index for index, cell in enumerate(plan.cells)}
    return sorted(runs, key=lambda run: (position[run.cell.id], run.stored.repeat, run.stored.attempt))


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
