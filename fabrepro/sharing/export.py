"""Make a package of a record."""

from __future__ import annotations

import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path

from fabrepro.core.downloads import sha256_of
from fabrepro.core.errors import BadInput, Failure, suggest
from fabrepro.core.files import put_in_place
from fabrepro.plan.plan import Plan
from fabrepro.record.assessment import CALLS
from fabrepro.record.contents import table_file
from fabrepro.record.ledger import read_ledger
from fabrepro.record.manifest import TABLE, Manifest
from fabrepro.record.published import kept_file
from fabrepro.record.store import AUDIT_LEDGER, MANIFEST, Record, locked, writing
from fabrepro.record.upgrade import files_of_run, unstamped_files
from fabrepro.report import blocks
from fabrepro.report.build import STAMP, read_stamp
from fabrepro.report.layout import Extent
from fabrepro.run.kinds import judge, stored_plan
from fabrepro.run.reproduce import write_report
from fabrepro.sharing import anonymous, appendix, archive, layout, metadata, names, older_rules
from fabrepro.sharing.derive import Derived, derive, extent_of, first
from fabrepro.sharing.differences import DAMAGE
from fabrepro.sharing.layout import RECORD, STUDY, files_in, places_of_study, write_study
from fabrepro.sharing.metadata import write_software
from fabrepro.sharing.notebook import notebook, write_weave
from fabrepro.sharing.secrets import refuse_secrets
from fabrepro.study import analysis
from fabrepro.study.analysis import Functions

# MERGED: Tell the files of a record that go into a package from the user's own.
_AUDIT = ("audit.md", "audit.json")


def evidence_files(record: Record, plan: Plan) -> set[Path]:
    """Return the raw data, and what `assess` and `audit` added. record.json is not among them."""
    folder = record.folder
    files = {folder / "assessment.json", *folder.glob(f"{CALLS}/[0-9][0-9][0-9]*-*.json")}
    if (manifest := record.manifest()) and manifest.imported:
        files.add(folder / TABLE)
    files.update(kept_file(record, plan, about) for about in plan.source.study.published)
    for run in record.stored_runs():
        files.update(files_of_run(record.runs / run.job.key, run))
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


# What FABRIC's Artifact Manager takes.
MAX_BYTES = 75_000_000


@dataclass(frozen=True)
class Wishes:
    weave: bool = False
    anonymous: bool = False
    hide: Sequence[str] = ()
    spare: Sequence[str] = ()
    credit: metadata.Credit = field(default_factory=metadata.Credit)
    study: Path | None = None
    any_size: bool = False
    # The keys in these files of the study protect nothing, and may be published.
    throwaway: Sequence[str] = ()
    force: bool = False


@dataclass(frozen=True)
class Exported:
    files: int
    size_bytes: int
    fingerprint: str
    notes: Sequence[str]


def export(record: Record, manifest: Manifest, functions: Functions, out: Path, wishes: Wishes) -> Exported:
    """Package the raw data with a report that is made afresh. `out` appears whole or not at all."""
    refuse_existing(out, wishes.force)
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out.parent, prefix=".fabrepro-") as name:
        (folder := Path(name, "package")).mkdir()
        strays = _copy_evidence(record, manifest, folder / RECORD)
        studies = places_of_study(record.folder, manifest, wishes.study)
        write_study(manifest, studies, folder / STUDY)
        _refuse_secrets(folder, wishes.throwaway)
        copy, notes = Record(folder / RECORD), list[str]()
        derived = derive(copy, manifest, stored_plan(manifest, copy.folder), functions)
        if wishes.anonymous:
            found = names.gather(
                record,
                derived.findings,
                files_in(folder),
                studies,
                wishes.hide,
                wishes.spare,
                wishes.credit.authors,
            )
            derived, notes = _anonymise(folder, derived, found)
        is_whole = extent_of(record.folder, read_stamp(record.folder)) == "all series"
        _report(copy, derived, "all series" if is_whole else "usual")
        if not wishes.anonymous:
            notes += _changes(record, copy, derived)
        if strays:
            notes.append(f"Left out, as no part of the evidence: {', '.join(first(strays, 20))}.")
        sums = _describe(folder, derived, wishes)
        # LoomAI refuses a name with two dots in a row.
        top = re.sub(r"\.+", ".", re.sub(r"[^\w.-]", "-", derived.findings.manifest.study.name)).strip(".-")
        folder = folder.rename(folder.with_name(top or folder.name))
        packed = Path(name, ".archive")
        archive.pack(folder, packed, int(datetime.fromisoformat(manifest.updated).timestamp()))
        if (size := packed.stat().st_size) > MAX_BYTES and not wishes.any_size:
            raise _too_large(folder, size)
        refuse_existing(out, wishes.force)
        put_in_place(packed, out)
    return Exported(len(sums) + 1, size, archive.fingerprint(sums), notes)


def refuse_existing(out: Path, force: bool) -> None:
    if os.path.lexists(out) and not force:
        raise BadInput("this already exists", "Choose another name, or add --force to replace it.", str(out))


def _copy_evidence(record: Record, manifest: Manifest, into: Path) -> list[str]:
    """Copy the raw data, and return the names of the user's own files, which stay behind."""
    # Nobody is writing to one that cannot be locked.
    with locked(record.folder) if os.access(record.folder, os.W_OK) else nullcontext():
        layout.refuse_links(record.folder)
        if not (found := record.manifest_and_file()) or found[0] != manifest:
            raise Failure("the record has just changed", "Give the command again.", str(record.folder))
        into.mkdir()
        shutil.copyfile(found[1], into / MANIFEST)
        files = evidence_files(record, stored_plan(manifest, record.folder))
        for file in sorted(files):
            name = file.relative_to(record.folder)
            if not str(name).isprintable() or "\\" in str(name):
                raise BadInput("this name cannot go in a list of checksums", "Rename it.", ascii(str(file)))
            (into / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, into / name)
        if manifest.imported and (table := table_file(record, manifest.imported)) not in files:
            # An import was killed before it had moved its table into place.
            (into / TABLE).parent.mkdir(exist_ok=True)
            shutil.copyfile(table, into / TABLE)
        return stray_files(record, files)


def _refuse_secrets(folder: Path, throwaway: Sequence[str]) -> None:
    own = {file.relative_to(folder / STUDY).as_posix(): file for file in files_in(folder / STUDY)}
    allowed = []
    for given in throwaway:
        # It may be named as in the study, or by its path on this machine.
        fitting = [name for name in own if f"/{given}".endswith(f"/{name}")]
        if not fitting:
            raise BadInput(f"the study has no file '{given}'", suggest(given, own), "--throwaway")
        allowed.append(own[max(fitting, key=len)].read_bytes())
    # The study comes first, so that a key which a command printed is refused where it can be named.
    files = [*own.values(), *files_in(folder / RECORD)]
    refuse_secrets(((str(file.relative_to(folder)), file.read_bytes()) for file in files), throwaway=allowed)


def _report(record: Record, derived: Derived, extent: Extent) -> None:
    found = derived.findings
    with writing(record.folder):
        findings = judge(
            found.manifest, found.plan, derived.contents, found.data_sets, found.measured.functions
        )
        write_report(record, findings, extent)


def _changes(record: Record, copy: Record, derived: Derived) -> list[str]:
    """Say how the package's report differs from the record's."""
    stamp, notes = read_stamp(copy.folder), []
    made = stamp.files if stamp else {}
    stored = (record.folder / name for name in made if (record.folder / name).is_file())
    if archive.of_files(record.folder, stored) != made:
        notes.append(
            "The record's report is not what its raw data gives today, so the package has a new one."
        )
    with suppress(*DAMAGE, FileNotFoundError):
        for claim, then, now in older_rules.side_by_side(record.folder, derived):
            if then != now:
                notes.append(f"{claim}: the record says '{then}', and the package '{now}'.")
    return notes


def _anonymise(folder: Path, before: Derived, found: names.Names) -> tuple[Derived, list[str]]:
    record = Record(folder / RECORD)
    manifest, remaining = anonymous.anonymise(folder, before.findings.manifest, before.findings.plan, found)
    plan = stored_plan(manifest, record.folder)
    # It is the code that has had consent, less the names.
    after = derive(record, manifest, plan, analysis.run(plan.source))
    anonymous.require_same_results(before.findings, after.findings, found)
    notes = [
        f"Hidden: {', '.join([*found.told, 'the paths of folders'])} and e-mail addresses.",
        *[f"Hidden only where they must be names, being short or the study's words: {', '.join(found.kept)}."]
        * bool(found.kept),
        *(["Removed: the imported table's unused columns."] if manifest.imported else []),
        *(f"Warning: {each}." for each in remaining),
        "Not removed: other names in the study's prose, code and cited repositories; text in pictures that"
        " a stage drew; times, hardware, kernel releases, FABRIC sites and experiment addresses."
        f" Read {STUDY}/ before you send it, and add --hide NAME for what is left.",
    ]
    return after, notes


def _describe(folder: Path, derived: Derived, wishes: Wishes) -> archive.Sums:
    """Add all that is about the record."""
    findings = derived.findings
    credit = replace(wishes.credit, authors=()) if wishes.anonymous else wishes.credit
    write_software(folder)
    (folder / layout.APPENDIX).write_text(blocks.to_markdown(appendix.blocks(findings, credit)), "utf-8")
    (folder / layout.NOTEBOOK).write_text(notebook(findings), "utf-8")
    if wishes.weave:
        write_weave(findings, folder)
    sums = archive.of_files(folder, [*files_in(folder), *folder.glob(".*")])
    (folder / layout.CRATE).write_text(metadata.crate(findings, credit, sums), "utf-8")
    sums |= archive.of_files(folder, [folder / layout.CRATE])
    archive.write(folder, sums)
    return sums


def _too_large(folder: Path, size: int) -> Failure:
    parts = [*(folder / RECORD).iterdir(), *(folder / STUDY).iterdir()]
    sizes = {part: sum(file.stat().st_size for file in files_in(part)) for part in parts}
    largest = sorted(sizes, key=lambda part: -sizes[part])[:3]
    listed = ", ".join(f"{part.relative_to(folder)} ({sizes[part] / 1e6:,.1f} MB)" for part in largest)
    return Failure(
        f"the package would be {size / 1e6:,.1f} MB,"
        f" and FABRIC's Artifact Manager takes {MAX_BYTES / 1e6:g} MB",
        f"Before compression its largest parts are {listed}. For another repository, add --any-size.",
    )
