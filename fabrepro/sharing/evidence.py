"""Tell the files of a record that go into a package from the user's own."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

from fabrepro.downloads import sha256_of
from fabrepro.plan.plan import Plan
from fabrepro.record.assessment import CALLS
from fabrepro.record.files import read_ledger
from fabrepro.record.importing.options import TABLE
from fabrepro.record.published import kept_file
from fabrepro.record.store import AUDIT_LEDGER, MANIFEST, Record, StoredRun
from fabrepro.report.stamp import STAMP, read_stamp, unstamped_files
from fabrepro.workloads.pipeline import accounts

_AUDIT = ("audit.md", "audit.json")


def evidence_files(record: Record, plan: Plan) -> set[Path]:
    """Return the raw data, and what `assess` and `audit` added. record.json is not among them."""
    folder = record.folder
    files = {folder / "assessment.json", *folder.glob(f"{CALLS}/[0-9][0-9][0-9]*-*.json")}
    if (manifest := record.manifest()) and manifest.imported:
        files.add(folder / TABLE)
    files.update(kept_file(record, plan, about) for about in plan.source.study.published)
    for run in record.stored_runs():
        files.update(_files_of_run(record.runs / run.job.key, run))
    if audit := read_ledger(folder / AUDIT_LEDGER):
        present = (folder / name for name in _AUDIT if (folder / name).is_file())
        files.update(file for file in present if sha256_of(file) == audit.get(file.name))
    elif all((folder / name).is_file() for name in _AUDIT):
        files.update(folder / name for name in _AUDIT)
    return {file for file in files if file.is_file()}


def stray_files(record: Record, evidence: set[Path]) -> list[str]:
    """Name what is neither evidence nor derived from it. A folder with nothing else in it is named whole."""
    stamp = read_stamp(record.folder)
    derived = stamp.files if stamp else unstamped_files(record.folder)
    known = evidence | {record.folder / name for name in (*derived, MANIFEST, STAMP)}
    parents = {parent for file in known for parent in file.parents}

    def strays(folder: Path) -> Iterator[Path]:
        for path in sorted(path for path in folder.iterdir() if not path.name.startswith(".")):
            if path in parents and path.is_dir():
                yield from strays(path)
            elif path not in known and (not path.is_dir() or any(path.iterdir())):
                yield path

    return [path.relative_to(record.folder).as_posix() for path in strays(record.folder)]


def _files_of_run(folder: Path, run: StoredRun) -> list[Path]:
    if run.files is not None:
        listed = {"run.json", *run.files}
    else:
        # The first release listed none, so they are told by the steps and stages that wrote them.
        steps = [
            "console",
            *(getattr(step, "name", "") for step in (*run.job.steps, *run.outcome.preparation)),
        ]
        listed = {"run.json", *(f"{step}.{stream}" for step in steps for stream in ("out", "err"))}
        if tasks := accounts(folder):
            listed.update(["stage.json"], *(task.wrote for task in tasks.values()))
            logs = (file.relative_to(folder).as_posix() for file in folder.glob("logs/*"))
            listed.update(name for name in logs if re.search(r"\.(out|err)$", name))
    return [file for file in folder.rglob("*") if file.relative_to(folder).as_posix() in listed]
