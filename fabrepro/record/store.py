"""A record's folder. One writer at a time, and every file and run appears whole or not at all."""

from __future__ import annotations

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout
from pydantic import BaseModel, ValidationError

from fabrepro.errors import BadInput, Failure
from fabrepro.record.manifest import FORMAT_VERSION, Manifest
from fabrepro.testbed.job import Job, Outcome

_MANIFEST = "record.json"
_LOCK = ".lock"
_SCRATCH = ".partial"


class StoredRun(BaseModel):
    """run.json: the commands that were given, and how they ended. The raw output lies beside it."""

    cell: str
    repeat: int
    attempt: int
    backend: str
    site: str = ""
    kernel: str
    # What the kernel showed when it was booted, from which its version of BBR was told.
    evidence: dict[str, str] = {}
    versions: dict[str, str]
    finished: str
    job: Job
    outcome: Outcome


@dataclass(frozen=True)
class Record:
    folder: Path

    @property
    def scratch(self) -> Path:
        return self.folder / _SCRATCH

    @property
    def runs(self) -> Path:
        return self.folder / "runs"

    def manifest(self) -> Manifest | None:
        file = self.folder / _MANIFEST
        if not file.is_file():
            return None
        try:
            data = json.loads(file.read_bytes())
            if data["format_version"] > FORMAT_VERSION:
                cause = (
                    f"the record has format {data['format_version']}, and this release reads {FORMAT_VERSION}"
                )
                raise BadInput(cause, "Upgrade fabrepro.", str(file))
            return Manifest.model_validate(data)
        except (ValueError, KeyError, TypeError):
            raise BadInput(
                "this is damaged, or not fabrepro's", "Restore it, or use another folder.", str(file)
            ) from None

    def require_runs(self) -> Manifest:
        if not (manifest := self.manifest()):
            raise BadInput("this is not a record", "Name the folder that has record.json.", str(self.folder))
        if not manifest.imported and not any(self.runs.glob("[!.]*/")):
            raise BadInput(
                "this record has no raw runs", "`fabrepro reproduce` makes them.", str(self.folder)
            )
        return manifest

    def save_manifest(self, manifest: Manifest) -> None:
        self.write(_MANIFEST, manifest.model_dump_json(indent=1) + "\n")

    def stored_runs(self) -> Iterator[StoredRun]:
        for folder in sorted(path for path in self.runs.glob("[!.]*") if path.is_dir()):
            try:
                run = StoredRun.model_validate_json((folder / "run.json").read_bytes())
            except (ValidationError, FileNotFoundError):
                run = None
            # A copy under another name would count twice.
            if run is None or run.job.key != folder.name:
                way_out = "Move the folder away, and `fabrepro reproduce` will make the run again."
                raise BadInput("this run is damaged or renamed", way_out, str(folder))
            yield run

    def add(self, run: StoredRun) -> None:
        """Take in a run whose raw files are in the scratch folder."""
        staged = self.scratch / run.job.key
        (staged / "run.json").write_text(run.model_dump_json() + "\n", encoding="utf-8")
        self.runs.mkdir(exist_ok=True)
        staged.rename(self.runs / run.job.key)

    def write(self, name: str, content: str | bytes) -> None:
        (self.scratch / "file").write_bytes(content.encode() if isinstance(content, str) else content)
        (self.folder / name).parent.mkdir(exist_ok=True)
        (self.scratch / "file").replace(self.folder / name)

    def replace_folder(self, name: str) -> None:
        """Put the scratch folder's `name` in the place of the record's."""
        if (self.folder / name).exists():
            (self.folder / name).rename(self.scratch / "old")
        (self.scratch / name).rename(self.folder / name)
        shutil.rmtree(self.scratch / "old", ignore_errors=True)


@contextmanager
def writing(folder: Path) -> Iterator[Record]:
    _refuse_foreign(folder)
    folder.mkdir(parents=True, exist_ok=True)
    record = Record(folder)
    lock = FileLock(folder / _LOCK)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        way_out = "Wait for it to end, or choose another folder with --out."
        raise Failure("another fabrepro is writing to this record", way_out, str(folder)) from None
    try:
        # What a killed writer left.
        shutil.rmtree(record.scratch, ignore_errors=True)
        record.scratch.mkdir(exist_ok=True)
        yield record
    finally:
        shutil.rmtree(record.scratch, ignore_errors=True)
        lock.release()


def _refuse_foreign(folder: Path) -> None:
    if folder.exists() and not (folder / _MANIFEST).is_file():
        harmless = (path.name.startswith(".") or path.name == "lost+found" for path in folder.iterdir())
        if not folder.is_dir() or not all(harmless):
            raise BadInput(
                "this is neither a record nor an empty folder", "Choose a new one with --out.", str(folder)
            )
