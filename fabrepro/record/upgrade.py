"""Read a stored table by the rules of the first release, so that its record keeps the runs that it had.

Those rules knew fewer headings and checked fewer settings. Today's rules then say which runs are in doubt.
"""

from __future__ import annotations

import base64
import hashlib
import json
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from fabrepro.core import table
from fabrepro.core.errors import BadInput
from fabrepro.core.text import count
from fabrepro.plan.cell import Cell, metrics_of
from fabrepro.plan.experiments import ORIGIN_COLUMNS, RUN_COLUMNS
from fabrepro.plan.plan import Plan
from fabrepro.record.evidence import Run
from fabrepro.record.importing import columns, matching, rows
from fabrepro.record.importing.columns import Column
from fabrepro.record.importing.headings import VERSION, Key, Settings, Vocabulary, plain
from fabrepro.record.importing.reading import Reading, read_table
from fabrepro.record.ledger import UNKNOWN_CHECKSUM
from fabrepro.record.manifest import Imported
from fabrepro.record.store import Record, StoredRun
from fabrepro.study.units import SUFFIX, Kind, Quantity, Value, parse_quantity, show
from fabrepro.testbed import roles
from fabrepro.workloads.common.job_builder import REVISION

IN_DOUBT = "its rows were imported by an earlier release, and fail this release's checks"
_SETTINGS: Vocabulary = {
    "rate": ["rate"],
    "rtt": ["time"],
    "buffer": ["size", "bdp"],
    "loss": ["fraction"],
    "duration": ["time"],
    "cc": [],
    "accelerator": [],
}


def read_again(raw: bytes, name: str, options: Imported, plan: Plan) -> Reading:
    """Return the runs of the first rules. One that today's rules would not give decides no claim."""
    first = _read(raw, name, options, plan)
    try:
        today = read_table(raw, name, options, plan)
    except BadInput as error:
        line = error.place.removeprefix(f"{name}:")
        sound, found = {}, [f"On line {line}: {error.cause}." if line.isdigit() else f"{error.cause}."]
    else:
        sound, found = {run.line: run.cell for run in today.runs if run.is_valid}, today.notes
    doubted = {run.line for run in first.runs if run.is_valid and sound.get(run.line) is not run.cell}
    if not doubted:
        return first
    note = (
        f"An earlier release imported this table. {count(len(doubted), 'row')} would not pass today's checks,"
        f" so their cells decide no claim. {' '.join(found)} Import the table again to settle it."
    )
    marked = [_in_doubt(run) if run.line in doubted else run for run in first.runs]
    return replace(first, runs=marked, notes=[note, *first.notes])


def _in_doubt(run: Run) -> Run:
    return replace(run, obstacles={metric.column: IN_DOUBT for metric in run.cell.metrics})


def _read(raw: bytes, name: str, options: Imported, plan: Plan) -> Reading:
    known = _vocabulary(plan.cells)
    sheet = table.parse(
        raw,
        name,
        lambda text: bool(plain(text) and (columns.is_mapped(text, options) or _recognised(text, known))),
    )
    used = columns.given_by_options(sheet, known, options)
    mapped = {column.name for column in used if not column.constant}
    for place in columns.open_places(sheet, used, options):
        if (column := _recognised(sheet.header[1][place], known)) and column.name not in mapped:
            used.append(replace(column, place=place))
    reader = rows.RowReader(sheet, used, plan.cells, options, literal=True)
    entries, index = reader.entries(), _Index(plan.cells)
    cells = matching.placed(sheet, entries, index, plan.source.study.optional)
    matched = [(entry, cells[entry.line]) for entry in entries if entry.line in cells]
    strays = [entry for entry in entries if entry.line not in cells]
    return Reading.of(sheet, used, list(matching.runs_of(sheet, matched)), strays, index)


class _Index(matching.Index):
    """A row's `cc` could be any of a cell's algorithms, and only a swept name's own column gave it."""

    def settings_of(self, cell: Cell) -> Settings:
        own: dict[Key, Value] = {("experiment", ""): cell.experiment}
        own |= {(name, ""): Quantity(float(count), "number") for name, count in cell.counts.items()}
        bdp = cell.names.get("bdp")
        for name, value in cell.names.items():
            if name in cell.values or name in _SETTINGS:
                own[name, SUFFIX[value.kind] if isinstance(value, Quantity) else ""] = value
                if isinstance(value, Quantity) and isinstance(bdp, Quantity) and value.kind == "bdp":
                    own[name, SUFFIX["size"]] = Quantity(round(value.value * bdp.value), "size")
                elif isinstance(value, Quantity) and isinstance(bdp, Quantity) and value.kind == "size":
                    own[name, SUFFIX["bdp"]] = Quantity(value.value / bdp.value, "bdp")
        if isinstance(loss := cell.names.get("loss"), Quantity):
            own["loss", SUFFIX["fraction"]] = loss
        return own

    @cached_property
    def _has_durations(self) -> bool:
        return any(("duration", "_s") in own for own in self.settings.values())

    def told_by(self, cell: Cell, name: str) -> Collection[str]:
        return ()

    def candidates(self, entry: rows.Entry) -> list[Cell]:
        if not self._has_durations:
            entry = replace(entry, setting={k: v for k, v in entry.setting.items() if k[0] != "duration"})
        if not (cc := entry.setting.get(("cc", ""))):
            return super().candidates(entry)
        others = {key: value for key, value in entry.setting.items() if key[0] != "cc"}
        unswept = super().candidates(replace(entry, setting=others))
        found = {*super().candidates(entry), *(c for c in unswept if "cc" not in c.values and cc in c.needs)}
        return sorted(found, key=lambda cell: cell.id)


def _vocabulary(cells: Sequence[Cell]) -> Vocabulary:
    kinds: dict[str, list[Kind]] = {name: [] for name in (*RUN_COLUMNS, *ORIGIN_COLUMNS)}
    if any(cell.computation for cell in cells):
        kinds[VERSION] = []
    swept = {(name, getattr(value, "kind", None)) for cell in cells for name, value in cell.values.items()}
    for name, kind in sorted(swept, key=str):
        kinds[name] = ["size", "bdp"] if kind in ("size", "bdp") else [kind] if kind else []
    counts = {name for cell in cells for name in cell.counts}
    numbered: Vocabulary = {name: ["number"] for name in ("repeat", "attempt", *sorted(counts))}
    return {**_SETTINGS, **kinds, **numbered, **{name: [m.kind] for name, m in metrics_of(cells).items()}}


def _recognised(heading: str, known: Vocabulary) -> Column | None:
    """Read a bare name, a name with the suffix that runs.csv has, or one with a unit in brackets."""
    if bracketed := re.fullmatch(r"(.{1,80}?) ?[(\[](.{1,12})[)\]]", heading):
        with suppress(ValueError):
            name, unit = plain(bracketed[1]), parse_quantity(f"1 {bracketed[2]}")
            if unit.kind in known.get(name, ()):
                return Column(name, known[name], heading, unit)
        return None
    if (name := plain(heading)) in known:
        return Column(name, known[name], heading)
    for kind, suffix in SUFFIX.items():
        if suffix and kind in known.get(stem := name.removesuffix(suffix), ()):
            return Column(stem, known[stem], heading, Quantity(1, kind))
    return None


def refuse_older_method(record: Record) -> None:
    """Refuse to add runs to a record whose runs had another timer tick, or were measured in another way.

    All the runs of a record are alike in both, so one of them tells.
    """
    if not (run := next(record.stored_runs(), None)):
        return
    hint = "Choose another folder with --out. `fabrepro report` still reads this one."
    then = roles.tick_of(run.evidence) or roles.FIRST_LAB_TICK_S
    if run.backend == "lab" and then != roles.LAB_TICK_S:
        ticks = f"a timer tick of {show(then, 'time')}, and the lab now has {show(roles.LAB_TICK_S, 'time')}"
        raise BadInput(f"this record's runs were made with {ticks}", hint, str(record.folder))
    if run.job.topology.path and run.job.revision != REVISION:
        cause = "this record's runs are of an earlier release, which measured goodput in another way"
        raise BadInput(cause, hint, str(record.folder))


# This release wrote no stamp. Its rules are version 1.
FIRST_RELEASE = "0.1.0"


# The first release wrote these tables only for some studies, and their headers tell them from a user's.
_OPTIONAL_TABLES = {
    "flows.csv": b"key,flow,cc",
    "cells.csv": b"repeats,failures,metric,",
    "series.csv": b"key,series,flow,",
    "results.csv": b"stage,result,repeat,value,over,",
    "comparison.csv": b",measured_mean,published",
}


_EMBEDDED = re.compile(rb'base64,([\w+/=]*)">\n<figcaption>[^<]*<span class="file">figures/([^<]+)\.pdf, ')


def unstamped_files(folder: Path) -> dict[str, str]:
    """Work out which files fabrepro wrote in a record that has no stamp, with checksums where known."""
    if not (folder / "verdicts.json").is_file():
        return {}
    names = ["verdicts.json", "runs.csv", "report.md", "report.html"]
    for name, header in _OPTIONAL_TABLES.items():
        if (folder / name).is_file():
            with (folder / name).open("rb") as stream:
                if header in stream.readline():
                    names.append(name)
    pictures = dict(embedded_pictures(_content(folder / "report.html")))
    linked = re.findall(rb"\]\(figures/([^/)]+)\.png\)", _content(folder / "report.md"))
    for name in {*pictures, *(each.decode(errors="replace") for each in linked)}:
        names += [f"figures/{name}.{kind}" for kind in ("png", "pdf", "csv")]
    known = {f"figures/{name}.png": hashlib.sha256(png).hexdigest() for name, png in pictures.items()}
    return dict.fromkeys(names, UNKNOWN_CHECKSUM) | known


def embedded_pictures(page: bytes) -> Iterator[tuple[str, bytes]]:
    """Yield the name and the PNG of each figure in a report.html."""
    for encoded, name in _EMBEDDED.findall(page):
        try:
            png = base64.b64decode(encoded)
        except ValueError:
            png = b""
        yield name.decode(errors="replace"), png


def _content(file: Path) -> bytes:
    return file.read_bytes() if file.is_file() else b""


def files_of_run(folder: Path, run: StoredRun) -> list[Path]:
    """Return the raw files that fabrepro stored in a run's folder."""
    listed = {"run.json", *(_unlisted_files(folder, run) if run.files is None else run.files)}
    return [file for file in folder.rglob("*") if file.relative_to(folder).as_posix() in listed]


def _unlisted_files(folder: Path, run: StoredRun) -> Iterator[str]:
    """Yield the names of a run's files from the steps that wrote them. The first release kept no list."""
    for step in (
        "console",
        *(getattr(step, "name", "") for step in (*run.job.steps, *run.outcome.preparation)),
    ):
        yield from (f"{step}.out", f"{step}.err")
    with suppress(OSError, ValueError, AttributeError, LookupError, TypeError):
        for task in json.loads((folder / "stage.json").read_bytes()).values():
            yield from ("stage.json", *task["wrote"])
        yield from (f"logs/{file.name}" for file in folder.glob("logs/*") if file.suffix in (".out", ".err"))
