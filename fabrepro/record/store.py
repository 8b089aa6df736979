"""Read and write a record's folder, so that every file and run appears either whole or not at all."""

from __future__ import annotations

import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout
from pydantic import BaseModel, ValidationError

from fabrepro.core.errors import BadInput, Failure
from fabrepro.core.files import put_in_place, sync
from fabrepro.record.ledger import Ledger, checksums_in, install, set_aside
from fabrepro.record.manifest import FORMAT_VERSION, TABLE, Manifest
from fabrepro.testbed.job import Job, Outcome

MANIFEST = "record.json"
AUDIT_LEDGER = ".audit.json"
_BACKUP = ".record.json"
_LOCK = ".lock"
_SCRATCH = ".partial"
_KEY = re.compile(r"[0-9a-f]{16}")


class LostManifest(BadInput):
    """A folder has runs or an imported table, but no usable record.json and no backup of it."""


class StoredRun(BaseModel):
    """A run.json, which has a run's commands and how they ended. The raw output is in the same folder."""

    cell: str
    repeat: int
    attempt: int
    backend: str
    site: str = ""
    kernel: str
    # This is what the kernel reported when it was booted. It identifies the kernel's version of BBR.
    evidence: dict[str, str] = {}
    versions: dict[str, str]
    finished: str
    job: Job
    outcome: Outcome
    # These are its raw files and their sizes in bytes. Older records have no list: see record/upgrade.py.
    files: dict[str, int] | None = None


@dataclass(frozen=True)
class Record:
    """A record's folder. To change it, get one from `writing`."""

    folder: Path
    # Only the holder of the lock may set damaged runs aside.
    repairs: bool = False

    @property
    def scratch(self) -> Path:
        """Return the folder in which the writer prepares files and runs."""
        return self.folder / _SCRATCH

    @property
    def runs(self) -> Path:
        """Return the folder that has a subfolder for each run."""
        return self.folder / "runs"

    def manifest(self) -> Manifest | None:
        """Read record.json, or its backup if it is damaged. Return None for a folder with no record."""
        found = self.manifest_and_file()
        return found[0] if found else None

    def manifest_and_file(self) -> tuple[Manifest, Path] | None:
        """Return the manifest and the file that it was read from, or None for a folder with no record."""
        file, backup = self.folder / MANIFEST, self.folder / _BACKUP
        if manifest := _read_manifest(file):
            return manifest, file
        has_results = self.has_results()
        if (has_results or file.is_file()) and (manifest := _read_manifest(backup)):
            return manifest, backup
        if has_results:
            hint = "The runs are kept. Give the same `fabrepro reproduce` command, which makes it again."
            if (self.folder / TABLE).is_file():
                hint = f"The table is kept. Import {self.folder / TABLE} into a new folder."
            raise LostManifest("this is missing or damaged", hint, str(file))
        if file.is_file() and (file.stat().st_size or not _is_empty(self.folder, but=MANIFEST)):
            hint = "Restore it, or use another folder."
            raise BadInput("this is damaged, or not fabrepro's", hint, str(file))
        return None

    def has_results(self) -> bool:
        """Return whether the folder has runs or an imported table, whatever became of record.json."""
        if (self.folder / TABLE).is_file() and (self.folder / "verdicts.json").is_file():
            return True
        return any(_KEY.fullmatch(file.parent.name) for file in self.runs.glob("*/run.json"))

    def require_runs(self) -> Manifest:
        """Return the manifest. Raise BadInput unless this is a record with raw runs or an imported table."""
        if not (manifest := self.manifest()):
            raise BadInput("this is not a record", "Name the folder that has record.json.", str(self.folder))
        if not manifest.imported and not any(self.runs.glob("[!.]*/")):
            hint = "`fabrepro reproduce` makes them."
            raise BadInput("this record has no raw runs", hint, str(self.folder))
        return manifest

    def save_manifest(self, manifest: Manifest) -> None:
        """Write record.json and its backup."""
        text = manifest.model_dump_json(indent=1) + "\n"
        self.write(MANIFEST, text)
        self.write(_BACKUP, text)

    def stored_runs(self) -> Iterator[StoredRun]:
        """Yield the runs in the order of their keys. Anything else in runs/ is the user's, and is skipped."""
        for folder in sorted(path for path in self.runs.glob("[!.]*") if path.is_dir()):
            try:
                run = StoredRun.model_validate_json((folder / "run.json").read_bytes())
            except (ValidationError, FileNotFoundError):
                run = None
            # A copy under another name would count twice.
            if run and run.job.key != folder.name:
                hint = "Move the folder away, and `fabrepro reproduce` will make the run again."
                raise BadInput("this run is damaged or renamed", hint, str(folder))
            # A reader judges a run by whatever is left of its output.
            if run and not (self.repairs and _has_lost_output(run, folder)):
                yield run
            elif run or _KEY.fullmatch(folder.name):
                if not self.repairs:
                    hint = "`fabrepro report` sets it aside, and `fabrepro reproduce` makes it again."
                    raise BadInput("this run is damaged", hint, str(folder))
                set_aside(self.folder, f"runs/{folder.name}", "is damaged")

    def add(self, run: StoredRun) -> None:
        """Add a run whose raw files are in the scratch folder. The run is on the disk when this returns."""
        staged = self.scratch / run.job.key
        paths = sorted(staged.rglob("*"))
        sizes = {path.relative_to(staged).as_posix(): path.stat().st_size for path in paths if path.is_file()}
        # A package leaves hidden files out, so they must not count as lost there.
        sizes = {name: size for name, size in sizes.items() if not re.search(r"(^|/)(\.|__pycache__/)", name)}
        text = run.model_copy(update={"files": sizes}).model_dump_json() + "\n"
        (staged / "run.json").write_text(text, encoding="utf-8")
        # For an empty file, syncing its folder is enough.
        written = [staged / name for name, size in sizes.items() if size]
        sync([*written, staged / "run.json", *(path for path in paths if path.is_dir()), staged])
        if not self.runs.is_dir():
            self.runs.mkdir()
            sync([self.folder])
        staged.rename(self.runs / run.job.key)
        sync([self.runs])

    def write(self, name: str, content: str | bytes) -> None:
        """Replace one of the record's files atomically. The next writer clears what a kill leaves behind."""
        (self.scratch / "file").write_bytes(content.encode() if isinstance(content, str) else content)
        (self.folder / name).parent.mkdir(exist_ok=True)
        put_in_place(self.scratch / "file", self.folder / name)

    def write_tracked(self, ledger: str, texts: Mapping[str, str]) -> None:
        """Write files whose names a user may have used too. The file `ledger` lists which are fabrepro's."""
        with tempfile.TemporaryDirectory(dir=self.scratch) as folder:
            staged = Path(folder)
            for name, text in texts.items():
                (staged / name).write_bytes(text.encode())
            install(staged, self.folder / ledger, Ledger(files=checksums_in(staged)))


@contextmanager
def writing(folder: Path) -> Iterator[Record]:
    """Lock a record, new or old, and repair what a killed writer or a power cut left."""
    _refuse_foreign(folder)
    folder.mkdir(parents=True, exist_ok=True)
    record = Record(folder, repairs=True)
    with locked(folder):
        try:
            shutil.rmtree(record.scratch, ignore_errors=True)
            record.scratch.mkdir(exist_ok=True)
            _mirror_manifest(record)
            yield record
        finally:
            shutil.rmtree(record.scratch, ignore_errors=True)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold the record's lock, so that there is one writer at a time. Raise Failure if it is taken."""
    lock = FileLock(folder / _LOCK)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        hint = "Wait for it to end, or choose another folder with --out."
        raise Failure("another fabrepro is writing to this record", hint, str(folder)) from None
    try:
        yield
    finally:
        lock.release()


def _read_manifest(file: Path) -> Manifest | None:
    """Return the manifest in a file, or None if the file is missing or damaged."""
    if not file.is_file():
        return None
    try:
        data = json.loads(file.read_bytes())
        if data["format_version"] > FORMAT_VERSION:
            cause = f"the record has format {data['format_version']}, and this release reads {FORMAT_VERSION}"
            raise BadInput(cause, "Upgrade fabrepro.", str(file))
        return Manifest.model_validate(data)
    except (ValueError, KeyError, TypeError):
        return None


def _mirror_manifest(record: Record) -> None:
    """Restore a damaged record.json from its backup, or else bring the backup up to date."""
    try:
        found = record.manifest_and_file()
    except LostManifest:
        return
    if not found:
        return
    _, file = found
    content = file.read_bytes()
    backup = record.folder / _BACKUP
    if file == backup:
        if os.path.lexists(record.folder / MANIFEST):
            set_aside(record.folder, MANIFEST, "is damaged and has a backup")
        record.write(MANIFEST, content)
    elif not backup.is_file() or backup.read_bytes() != content:
        record.write(_BACKUP, content)


def _has_lost_output(run: StoredRun, folder: Path) -> bool:
    """Return whether a file that had content is now empty or gone. That is damage, not a failed attempt."""
    try:
        return any(size and not (folder / name).stat().st_size for name, size in (run.files or {}).items())
    except (FileNotFoundError, NotADirectoryError):
        return True


def _is_empty(folder: Path, but: str = "") -> bool:
    return all(path.name.startswith(".") or path.name in ("lost+found", but) for path in folder.iterdir())


def _refuse_foreign(folder: Path) -> None:
    """Refuse a folder that is not a record and has files, because they may be the user's."""
    try:
        is_record = Record(folder).manifest() is not None
    except LostManifest:
        is_record = True
    if is_record or not folder.exists():
        return
    # A writer that was killed leaves its lock too, so a scratch folder without one is somebody else's.
    has_foreign_scratch = (folder / _SCRATCH).exists() and not (folder / _LOCK).exists()
    if has_foreign_scratch or not (folder.is_dir() and _is_empty(folder, but=MANIFEST)):
        hint = "Choose a new one with --out."
        raise BadInput("this is neither a record nor an empty folder", hint, str(folder))
