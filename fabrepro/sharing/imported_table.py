"""Cut an imported table down to what was read, since its other columns can hold anybody's name."""

from __future__ import annotations

import csv
import io

from fabrepro.plan.plan import Plan
from fabrepro.record.contents import read_stored_table
from fabrepro.record.importing.options import TABLE
from fabrepro.record.manifest import Manifest
from fabrepro.record.store import Record

_ROW = "row"


def keep_used_columns(record: Record, manifest: Manifest, plan: Plan) -> Manifest:
    """Rewrite the table without unused columns, title rows and comments. Return the manifest for that."""
    assert manifest.imported
    reading = read_stored_table(record, manifest, plan)
    sheet, places = reading.sheet, sorted(reading.used)
    header, *rows = ([fields[place] for place in places] for _, fields in (sheet.header, *sheet.rows))
    # The dropped columns may have been all that told two runs apart, and a copied row is refused.
    has_copies = len(set(map(tuple, rows))) < len(rows)
    # An empty row would be skipped, and with one column a decimal comma would pass for the delimiter.
    is_numbered = has_copies or not all(map(any, rows)) or len(header) == 1
    if is_numbered:
        header = [*header, _ROW]
        rows = [[*row, str(number)] for number, row in enumerate(rows, 1)]
    text = io.StringIO()
    writer = csv.writer(text, delimiter=sheet.delimiter, lineterminator="\n")
    writer.writerows([_as_text(field) for field in row] for row in (header, *rows))
    (record.folder / TABLE).write_bytes(text.getvalue().encode())
    # The staged file's name has a digest of the whole table.
    options = manifest.imported.model_copy(update={"ignored": [_ROW] if is_numbered else [], "staged": ""})
    return manifest.model_copy(update={"imported": options})


def _as_text(field: str) -> str:
    """Keep a spreadsheet from evaluating a field. `import` drops the apostrophe again."""
    return f"'{field}" if field.startswith(("=", "+", "-", "@", "'")) else field
