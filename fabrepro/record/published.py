"""Fetch the results that a paper's authors published, and match them to a study's cells."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from fabrepro.core import downloads
from fabrepro.core.errors import Failure
from fabrepro.plan.cell import Cell, digest, metrics_of
from fabrepro.plan.plan import Plan
from fabrepro.record.evidence import CellEvidence, Evidence
from fabrepro.record.store import Record
from fabrepro.study import analysis
from fabrepro.study.model import Published


@dataclass(frozen=True)
class DataSet:
    about: Published
    evidence: Evidence
    missing: str = ""  # why the data is not available, if it is not


def read_published(record: Record, plan: Plan, functions: analysis.Functions) -> list[DataSet]:
    """Return the study's published data sets, and download those that the record has no copy of."""
    return [_data_set(record, plan, about, functions) for about in plan.source.study.published]


def stored_published(record: Record, plan: Plan) -> list[DataSet]:
    """Return the record's copies of the published data. This downloads nothing and runs no study code."""
    return [
        _data_set(record, plan, about, {})
        if stored_file(record, plan, about).is_file()
        else DataSet(about, {}, "the record has no copy of it")
        for about in plan.source.study.published
    ]


def stored_file(record: Record, plan: Plan, about: Published) -> Path:
    """Return the file in which the record keeps a data set's rows, so that reports work offline."""
    name = digest(about.sha256 or about.files, about.reader, plan.source.analysis)
    return record.folder / "published" / f"{name}.json"


def _data_set(record: Record, plan: Plan, about: Published, functions: analysis.Functions) -> DataSet:
    """Return one data set. If the record has no copy of its rows, download and store them first."""
    kept = stored_file(record, plan, about)
    if not kept.is_file():
        try:
            file = _fetch(about)
        except Failure as error:
            return DataSet(about, {}, error.cause)
        with analysis.errors_in_user_code():
            rows = [dict(row) for row in functions[about.reader](file)]
            text = json.dumps({"origin": "published", "credit": about.credit, "rows": rows}, default=float)
        record.write(f"published/{kept.name}", text)
    cells = [cell for cell in plan.full if about.experiment in (None, cell.experiment)]
    with analysis.errors_in_user_code():
        evidence = _matched(json.loads(kept.read_bytes())["rows"], cells)
    return DataSet(about, evidence, "" if evidence else "none of its rows has the swept values of a cell")


def _fetch(about: Published) -> Path | dict[str, Path]:
    fetch = partial(downloads.from_github, about.repository, about.commit)
    if about.sha256:
        return fetch(about.path, about.sha256)
    return {name: fetch(f"{about.path}/{name}", sha256) for name, sha256 in about.files.items()}


def _matched(rows: Iterable[Mapping[str, Any]], cells: list[Cell]) -> Evidence:
    """Return the rows as evidence of the cells that have their swept values."""
    metrics = [metric.column for metric in metrics_of(cells).values()]
    shapes = {tuple(cell.columns) for cell in cells}
    by_values = defaultdict(list)
    for cell in cells:
        by_values[_identity(cell.columns, cell.columns)].append(cell)
    evidence: dict[str, CellEvidence] = {}
    for row in rows:
        matches = (_cell_of(row, by_values.get(_identity(row, columns), [])) for columns in shapes)
        for cell in filter(None, matches):
            by_repeat = evidence.setdefault(cell.id, CellEvidence()).by_repeat
            repeat = int(row.get("repeat", len(by_repeat) + 1))
            if repeat in by_repeat:
                raise ValueError(f"two published rows are repeat {repeat} of the same cell")
            # NaN is not equal to itself.
            given = {c: float(row[c]) for c in metrics if row.get(c) is not None and row[c] == row[c]}
            by_repeat[repeat] = cell.workload.complete(cell.settings, cell.topology, given)
    return evidence


def _cell_of(row: Mapping[str, Any], cells: Sequence[Cell]) -> Cell | None:
    """Return the cell of the row's experiment, among the cells that have the row's swept values."""
    fitting = [c for c in cells if str(row.get("experiment", c.experiment)).lower() == c.experiment.lower()]
    if len(fitting) > 1:
        raise ValueError(
            f"a published row fits the experiments {' and '.join(cell.experiment for cell in fitting)}."
            " Add 'experiment' to the entry of 'published', or to each row that its reader gives"
        )
    return fitting[0] if fitting else None


def _identity(row: Mapping[str, Any], columns: Iterable[str]) -> frozenset[tuple[str, object]]:
    values = {column: row.get(column) for column in columns}
    return frozenset((k, f"{v:.9g}" if isinstance(v, int | float) else v) for k, v in values.items())
