"""Keep an imported table in its record, so that the table and record.json always belong together.

The table is first written to a hidden file that the new record.json names. Saving record.json commits the
import. Until the hidden file has been moved to its place, readers take it from where it is.
"""

from __future__ import annotations

import hashlib
import re
from pathlib import Path

from fabrepro.record.importing.options import TABLE, Imported
from fabrepro.record.manifest import Manifest
from fabrepro.record.store import Record

_STAGED = re.compile(r"\.table-[0-9a-f]{12}\.csv")


def staged_name(raw: bytes) -> str:
    return f".table-{hashlib.sha256(raw).hexdigest()[:12]}.csv"


def table_file(record: Record, imported: Imported | None) -> Path:
    """Return the file that holds the table which record.json describes."""
    if imported and _STAGED.fullmatch(imported.staged):
        staged = record.folder / imported.staged
        if staged.is_file() and not staged.is_symlink():
            return staged
    return record.folder / TABLE


def commit(record: Record, manifest: Manifest, raw: bytes) -> None:
    """Make this the record's table and manifest. A failure leaves both as they were, or both new."""
    assert manifest.imported and manifest.imported.staged == staged_name(raw)
    try:
        record.write(manifest.imported.staged, raw)
        record.save_manifest(manifest)
    finally:
        settle(record)


def settle(record: Record) -> None:
    """Finish an import that was committed, and remove what any other left. The caller holds the lock."""
    staged = [file for file in record.folder.glob(".table-*") if _STAGED.fullmatch(file.name)]
    manifest = record.manifest() if staged else None
    for file in staged:
        if manifest and file == table_file(record, manifest.imported):
            (record.folder / TABLE).parent.mkdir(exist_ok=True)
            file.replace(record.folder / TABLE)
        else:
            file.unlink()
