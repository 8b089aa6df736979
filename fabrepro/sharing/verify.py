"""Check a package or a record. Nothing is written to it."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from fabrepro.errors import BadInput
from fabrepro.record.store import MANIFEST, Record
from fabrepro.report.findings import Findings
from fabrepro.report.stamp import read_stamp
from fabrepro.sharing import archive, checksums, crate, seeds, study
from fabrepro.sharing.checks import Checks, first
from fabrepro.sharing.derive import Derived, derive
from fabrepro.sharing.derived_files import DerivedFiles
from fabrepro.sharing.layout import CHECKSUMS, CRATE, RECORD, STUDY, files_in, is_left_by_use, refuse_links
from fabrepro.study.analysis import Functions
from fabrepro.study.load import ANALYSIS, Source
from fabrepro.text import count

_MOST_FILES_NAMED = 30


@dataclass(frozen=True)
class Subject:
    record: Record
    # None for a record alone.
    package: Path | None
    # Then it can have gained no files by being used.
    is_archive: bool


@contextmanager
def opened(path: Path) -> Iterator[Subject]:
    if not (path.is_dir() or path.is_file()):
        raise BadInput("there is no such package or folder", "Name a .tar.gz, or a folder.", str(path))
    with tempfile.TemporaryDirectory(prefix="fabrepro-") as name:
        folder = archive.unpack(path, Path(name)) if path.is_file() else path
        # A package that has lost its checksums must not pass for a record.
        if any((folder / mark).exists() for mark in (CHECKSUMS, CRATE, f"{RECORD}/record.json")):
            yield Subject(Record(folder / RECORD), folder, path.is_file())
        elif (folder / "record.json").exists():
            yield Subject(Record(folder), None, path.is_file())
        else:
            way_out = f"Name one with {CHECKSUMS} or record.json at its top."
            raise BadInput("this is neither a package nor a record", way_out, str(path))


def verify(subject: Subject, ask: Callable[[Source], Functions | None]) -> tuple[Checks, Derived | None]:
    """`ask` gives None where the study's code may not run."""
    checks, record, package = Checks(), subject.record, subject.package
    refuse_links(record.folder)
    if package:
        _check_sums(package, subject.is_archive, checks)
    else:
        checks.notes.append("A record alone has no checksums of its raw files. A package has.")
    stamp = read_stamp(record.folder)
    try:
        manifest = record.require_runs()
        if (found := record.manifest_and_file()) and found[1].name != MANIFEST:
            checks.differences.append(f"{MANIFEST}: it is damaged. `fabrepro report` restores it")
        plan = manifest.plan(record.folder)
        functions = ask(plan.source)
        derived = derive(record, manifest, plan, functions, stamp)
    except BadInput as error:
        if not checks.differences:
            raise
        place = error.place.replace(f"{package}/", "")
        checks.unchecked.append(f"The tables and verdicts, since {place or RECORD}: {error.cause}.")
        return checks, None
    DerivedFiles(record.folder, package, derived, stamp, checks).check()
    _check_sources(subject, derived.findings, checks)
    if derived.unjudged:
        checks.lacks_consent = True
        checks.unchecked.append(
            f"The overall verdict, the report's summary and the claims {', '.join(derived.unjudged)},"
            f" since {ANALYSIS} was not run. Read it, and if you trust it, add --yes."
        )
    return checks, derived


def _check_sums(folder: Path, is_archive: bool, checks: Checks) -> None:
    if not any(files_in(folder / CHECKSUMS)):
        checks.differences.append(f"{CHECKSUMS}: it is missing")
        return
    listed, added = checksums.read(folder), []
    if is_archive:
        files = [path for path in folder.rglob("*") if path.is_file()]
    else:
        tops = {RECORD, STUDY, CHECKSUMS, *(name.partition("/")[0] for name in listed)}
        files = [file for top in folder.iterdir() if top.name in tops for file in files_in(top)]
        added = sorted(
            top.name for top in folder.iterdir() if not (top.name in tops or is_left_by_use(top.name))
        )
    found = checksums.of_files(folder, (file for file in files if file != folder / CHECKSUMS))
    wrong = {name: "it is missing" for name in listed if name not in found}
    wrong |= {name: f"it is not in {CHECKSUMS}" for name in (*found, *added) if name not in listed}
    wrong |= {n: "its checksum differs" for n in found if listed.get(n, found[n]) != found[n]}
    for part in crate.changed_parts(folder, found):
        if not any(name.startswith(part) for name in wrong) and CRATE not in wrong:
            wrong[part] = f"it has changed since the export, by {CRATE}, though {CHECKSUMS} agrees with it"
    named = first((f"{name}: {why}" for name, why in wrong.items()), _MOST_FILES_NAMED)
    checks.add(list(named), f"The checksums of {len(found):,} files.")
    checks.notes.append(
        f"Fingerprint: {checksums.fingerprint(found)}. Whoever alters a package can redo its checksums,"
        " so compare this with the one that its authors give."
    )


def _check_sources(subject: Subject, findings: Findings, checks: Checks) -> None:
    """Check the runs' seeds and the package's study."""
    package = subject.package
    if checks.differences and not package and (late := _unreported(subject.record, findings)):
        checks.notes.append(
            f"runs.csv lacks {count(late, 'run')}, as after a sweep that was stopped."
            " If so, `fabrepro report` brings the tables and reports up to date."
        )
    checks.differences += first(seeds.differences(findings))
    if underived := seeds.underived(findings):
        checks.notes.append(
            f"The seeds of {count(underived, 'run')} do not follow from the record's."
            " That is usual only where --anonymous took a name out of their settings."
        )
    if package:
        checks.add(list(study.differences(findings.manifest, package / STUDY)), "The study is the record's.")
    if findings.data_sets:
        checks.notes.append("The published data's rows are taken as the record has them.")


def _unreported(record: Record, findings: Findings) -> int:
    table = record.folder / "runs.csv"
    keys = set(re.findall(rb"\w+", table.read_bytes())) if table.is_file() else set()
    return sum(bool(run.folder) and run.stored.job.key.encode() not in keys for run in findings.runs)
