"""Turn the rows that fit a cell into judged runs."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence

from fabrepro.plan.cell import Cell, digest, label
from fabrepro.record.evidence import Run
from fabrepro.record.importing import rows
from fabrepro.record.importing.rows import Entry
from fabrepro.record.importing.settings import VERSION
from fabrepro.record.store import StoredRun
from fabrepro.table import Table
from fabrepro.testbed.job import Cost, Job, Outcome
from fabrepro.workloads.seam import Judgement


def runs_of(sheet: Table, matched: Sequence[tuple[Entry, Cell]]) -> Iterator[Run]:
    """Yield a run for each row. One whose repeat number is missing gets the next free one."""
    _refuse_mixed_origins(sheet, matched)
    highest: Counter[Cell] = Counter()
    for entry, cell in matched:
        highest[cell] = max(highest[cell], int(entry.about.get("repeat", 0)))
    attempts: Counter[tuple[Cell, int]] = Counter()
    first_lines: dict[tuple[Cell, int], int] = {}
    for entry, cell in matched:
        about, judgement = entry.about, _judged(entry, cell)
        repeat = int(about.get("repeat", -1))
        if repeat < 0:
            highest[cell] += 1
            repeat = highest[cell]
        if judgement.status == "valid":
            _refuse_second_row(sheet, entry, cell, first_lines.setdefault((cell, repeat), entry.line))
        attempts[cell, repeat] += 1
        attempt = attempts[cell, repeat]
        job = Job(digest(cell.id, "imported", repeat, attempt), 0, cell.topology, {}, (), 0, Cost(0))
        stored = StoredRun.model_construct(
            cell=cell.id,
            repeat=repeat,
            attempt=attempt,
            backend=about.get("backend", ""),
            site=about.get("site", ""),
            kernel=about.get("kernel", ""),
            versions={},
            finished="",
            job=job,
            outcome=Outcome(),
        )
        origin = "simulated" if about.get("origin") in rows.NOT_MEASURED else "imported"
        yield Run(cell, stored, judgement, origin=origin, line=entry.line)


def _refuse_second_row(sheet: Table, entry: Entry, cell: Cell, first_line: int) -> None:
    """Rows with one repeat number may be the flows or the seconds of one run, which are no repeats."""
    if first_line != entry.line:
        cause = f"this row and line {first_line} have the same repeat number, in {label(cell.values)}"
        hint = (
            "Give each run one row. If these are separate runs, number them apart,"
            " or name their column with --ignore."
        )
        raise sheet.error(entry.line, cause, hint)


def _refuse_mixed_origins(sheet: Table, matched: Sequence[tuple[Entry, Cell]]) -> None:
    firsts: dict[Cell | str, Entry] = {}
    for entry, cell in matched:
        # A speed-up sets one cell's time against another's.
        pool, whole = (cell.experiment, "experiment") if cell.computation else (cell, "cell")
        first = firsts.setdefault(pool, entry)
        for name in ("backend", "site", "kernel", VERSION):
            if entry.about.get(name) != first.about.get(name):
                cause = f"this row and line {first.line} are of one {whole}, and differ in {name}"
                hint = f"Import each {name} on its own, then use `fabrepro compare`."
                raise sheet.error(entry.line, cause, hint)


def _judged(entry: Entry, cell: Cell) -> Judgement:
    status, said = entry.about.get("status", "valid"), entry.about.get("reason", "the table says so")
    if status != "valid":
        return Judgement("failed" if status == "failed" else "invalid", said)
    if entry.about.get("origin") in rows.NOT_MEASURED:
        return Judgement("invalid", "it is not a measurement")
    given = {m.column: entry.metrics[m.column] for m in cell.metrics if m.column in entry.metrics}
    if not given:
        return Judgement("failed", "the row has no result")
    signed = {metric.column for metric in cell.metrics if metric.signed}
    if odd := [
        f"{c} is {v:g}" for c, v in given.items() if not (math.isfinite(v) and (v >= 0 or c in signed))
    ]:
        return Judgement("invalid", f"{', '.join(odd)}, which cannot be")
    metrics = cell.workload.complete(cell.settings, cell.topology, given)
    doubts = list(cell.workload.doubts(cell.settings, cell.topology, metrics))
    reason = "; ".join(doubt.reason for doubt in doubts)
    if any(doubt.is_fatal for doubt in doubts):
        return Judgement("invalid", reason)
    return Judgement("valid", reason and f"flagged: {reason}", metrics)
