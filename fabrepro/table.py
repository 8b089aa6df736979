"""A CSV file as spreadsheets save it."""

from __future__ import annotations

import codecs
import csv
import io
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from fabrepro.errors import BadInput

MOST_BYTES = 50_000_000
MOST_ROWS = 100_000
_MOST_TITLE_ROWS = 50
Row = tuple[int, list[str]]  # its line, and its fields


@dataclass(frozen=True)
class Table:
    name: str
    delimiter: str
    header: Row
    rows: list[Row]
    # The titles above the header, and the comments.
    remarks: list[Row]

    def error(self, line: int, cause: str, way_out: str) -> BadInput:
        return BadInput(cause, way_out, f"{self.name}:{line}")


def read_bytes(file: Path) -> bytes:
    try:
        with file.open("rb") as stream:
            raw = stream.read(MOST_BYTES + 1)
    except OSError as error:
        raise BadInput(f"cannot be read: {error.strerror}", "Check the path.", str(file)) from None
    if len(raw) > MOST_BYTES:
        raise BadInput(f"the file is over the limit of {MOST_BYTES:,} bytes", "Drop columns.", str(file))
    return raw


def parse(raw: bytes, name: str, is_known: Callable[[str], bool]) -> Table:
    """The header is the row, and the delimiter the one, that gives the most headings that are known."""
    # Names and numbers are ASCII, so another code page can only spoil a remark.
    is_wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = raw.decode("utf-16" if is_wide else "utf-8-sig", "replace")
    if "\0" in text:
        raise BadInput("this is not a text file", "Save the sheet as CSV.", name)
    first = [
        (delimiter, row)
        for delimiter in ",;\t|"
        for row in islice(_rows(text[:200_000], delimiter, name, strict=False), _MOST_TITLE_ROWS)
    ]
    if not first:
        raise BadInput("the file is empty", "Give it a header, and a row for each run.", f"{name}:1")
    delimiter, header = max(first, key=lambda found: (sum(map(is_known, found[1][1])), len(found[1][1])))
    table = Table(name, delimiter, header, [], [])
    width = max(place for place, heading in enumerate(header[1], 1) if heading)
    for line, fields in _rows(text, delimiter, name, strict=True):
        # Files that were joined repeat their header. A field such as #N/A is no comment.
        if line == header[0] or fields == header[1]:
            continue
        if line < header[0] or re.match(r"#( |$)", fields[0]):
            table.remarks.append((line, fields))
            continue
        if len(fields) < width or any(fields[len(header[1]) :]):
            way_out = "Correct the row. With commas between fields, a decimal comma needs quotes."
            raise table.error(line, f"this row has {len(fields)} fields, and the header {width}", way_out)
        table.rows.append((line, fields))
        if len(table.rows) > MOST_ROWS:
            raise table.error(line, f"the table is over the limit of {MOST_ROWS:,} rows", "Split it.")
    if not table.rows:
        raise table.error(header[0], "the table has no rows under its header", "Add a row for each run.")
    return table


def _rows(text: str, delimiter: str, name: str, strict: bool) -> Iterator[Row]:
    reader = csv.reader(
        io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True, strict=strict
    )
    line = 1
    try:
        for fields in reader:
            # An apostrophe keeps a spreadsheet from evaluating a field, and is no part of it.
            if any(tidy := [" ".join(field.split()).removeprefix("'") for field in fields]):
                yield line, tidy
            line = reader.line_num + 1
    except csv.Error as error:
        if strict:
            raise BadInput(f"this is not CSV: {error}", "Check the row's quotes.", f"{name}:{line}") from None
