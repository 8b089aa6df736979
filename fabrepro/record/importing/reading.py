"""Read a whole table as runs of a study, with notes on whatever was assumed or left out."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from fabrepro import table
from fabrepro.errors import suggest
from fabrepro.plan.cell import Cell, metrics_of
from fabrepro.plan.plan import Plan
from fabrepro.record.evidence import Run
from fabrepro.record.importing import (
    columns,
    matching,
    questions,
    rows,
    runs,
    settings,
    stated,
    units,
    unused,
)
from fabrepro.record.importing.columns import Column
from fabrepro.record.importing.options import Imported
from fabrepro.record.importing.rows import Entry
from fabrepro.table import Table
from fabrepro.text import count

MAX_REASONS = 3
# iperf's text output has three significant digits.
ROUNDED_DIGITS = 4


@dataclass(frozen=True)
class Reading:
    runs: list[Run]
    # What the person who imports it should check.
    notes: list[str]
    left_out: int
    sheet: Table
    # The places of the columns that were read. The others play no part in the runs.
    used: frozenset[int]

    @classmethod
    def of(
        cls,
        sheet: Table,
        used: Sequence[Column],
        found: list[Run],
        strays: list[Entry],
        index: matching.Index,
    ) -> Reading:
        notes, places = [], frozenset(column.place for column in used if not column.constant)
        if strays:
            share = f"{len(strays):,} of {len(sheet.rows):,} rows"
            notes.append(f"Left out: {share} fit no cell of the study. {' '.join(_reasons(strays, index))}")
        if idle := [text[:40] for place, text in enumerate(sheet.header[1]) if text and place not in places]:
            notes.append(f"Columns not used: {', '.join(idle[:20])}.")
        if len(found) > len({run.cell for run in found}) and all(c.name != "repeat" for c in used):
            notes.append("There is no column 'repeat', so the rows of one cell count as its repeats.")
        return cls(found, notes, len(strays), sheet, places)


def read_table(raw: bytes, name: str, options: Imported, plan: Plan) -> Reading:
    """Return the table's runs, or raise BadInput if any could be filed under another set-up."""
    known, metrics = settings.vocabulary(plan.cells), metrics_of(plan.cells)
    sheet = table.parse(raw, name, lambda heading: columns.is_wanted(heading, known, options))
    used = columns.columns_of(sheet, known, metrics, options)
    unread = columns.open_places(sheet, used, options)
    has_metric = any(column.name in metrics for column in used)
    if used:
        unused.refuse_settings(sheet, unread, known, plan.cells)
    if not has_metric:
        example = "goodput=HEADING:Mbit" if "goodput" in metrics else "loop_time=HEADING:s"
        hint = f"Name one, as in --column {example}. {suggest('', metrics)}"
        raise sheet.error(sheet.header[0], "no column is one of the study's metrics", hint)

    reader, index = rows.RowReader(sheet, used, plan.cells, options), matching.Index(plan.cells)
    try:
        entries = reader.entries()
    except rows.MissingUnit as missing:
        raise units.ask_for_unit(sheet, missing, used, reader, index) from None
    cells = matching.placed(sheet, entries, index, plan.source.study.optional)
    matched = [(entry, cells[entry.line]) for entry in entries if entry.line in cells]
    strays = [entry for entry in entries if entry.line not in cells]
    asked: list[questions.Question] = []
    if strays:
        asked += questions.about_columns(sheet, used, reader, index)
        asked += questions.about_gaps([entry for entry, _ in matched], strays, index)
    if not cells:
        cause = f"no row is a run of this study. In this one, {index.why_none(strays[0])}"
        raise sheet.error(strays[0].line, cause, _hint_for_no_fit(asked))
    if not options.leave_out and (question := next((each for each in asked if each.stops), None)):
        cause = f"{count(len(strays), 'row')} would be left out, and {question.doubt}"
        hint = f"{question.hint} If the table is read correctly, add --leave-out."
        raise sheet.error(strays[0].line, cause, hint)

    unused.refuse_nameless(sheet)
    unused.refuse_summaries(sheet, unread, cells)
    unused.refuse_failures(sheet, unread, [entry.line for entry, _ in matched if _is_valid(entry)])
    unused.refuse_factors(sheet, unread, cells)
    if all(column.name != "repeat" for column in used):
        unused.refuse_parts_of_runs(sheet, unread, cells)
    stated.refuse_other_paths(sheet, unread, cells)
    if all(column.name != "origin" for column in used):
        stated.refuse_simulations(sheet, unread)
    reading = Reading.of(sheet, used, list(runs.runs_of(sheet, matched)), strays, index)
    pairs = zip(matched, reading.runs, strict=True)
    _refuse_copies(sheet, {entry.line: entry for (entry, _), run in pairs if run.is_valid})
    doubts = [f"Check the reading: {each.doubt}. {each.hint}" for each in asked]
    notes = [*columns.readings(used), *reading.notes, *doubts, *_about_origins(matched)]
    return replace(reading, notes=notes)


def _is_valid(entry: Entry) -> bool:
    return entry.about.get("status", "valid") == "valid"


def _hint_for_no_fit(asked: Sequence[questions.Question]) -> str:
    general = (
        "If these runs are of another set-up, write a study that has it. Otherwise say what a column is with"
        " --column NAME=HEADING:UNIT, give all rows a value with --set NAME=VALUE, or use --ignore HEADING."
    )
    return "\n  ".join([*(f"Note that {each.doubt}. {each.hint}" for each in asked), general])


def _reasons(strays: Sequence[Entry], index: matching.Index) -> Iterator[str]:
    """Explain the first few set-ups among the rows that fit no cell."""
    firsts: dict[frozenset[object], Entry] = {}
    for entry in strays:
        foreign = [item for item in entry.setting.items() if not index.has(*item)]
        firsts.setdefault(frozenset(foreign), entry)
    for entry in list(firsts.values())[:MAX_REASONS]:
        yield f"On line {entry.line}, {index.why_none(entry)}."


def _refuse_copies(sheet: Table, valid: Mapping[int, Entry]) -> None:
    """Refuse a row that is there twice. A run that was pasted three times would decide a claim."""
    first: dict[str, int] = {}
    names = [place for place, heading in enumerate(sheet.header[1]) if heading.lower() == "file"]
    for line, fields in sheet.rows:
        if line not in valid:
            continue
        # A copy of a log has another name. Rounded figures of two logs may well be equal, but long ones not.
        is_precise = any(float(f"{v:.{ROUNDED_DIGITS}g}") != v for v in valid[line].metrics.values())
        told = (field for place, field in enumerate(fields) if not (is_precise and place in names))
        if (earlier := first.setdefault("\t".join(told).rstrip(), line)) != line:
            cause = f"this row is the same as line {earlier}, and could be a repeat or a copy"
            raise sheet.error(line, cause, "Remove copies, or number the runs apart in a column 'repeat'.")


def _about_origins(matched: Sequence[tuple[Entry, Cell]]) -> Iterator[str]:
    """Note cells that come from different machines."""
    for name in ("backend", "site", "kernel"):
        if len(values := Counter(entry.about[name] for entry, _ in matched if name in entry.about)) > 1:
            yield f"The cells differ in {name}: {', '.join(value[:40] for value in list(values)[:5])}."
