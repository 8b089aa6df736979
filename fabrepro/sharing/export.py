"""Make a package from a record's raw data, and leave out the user's own files."""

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

from fabrepro.claims.findings import Findings
from fabrepro.core.downloads import sha256_of
from fabrepro.core.errors import BadInput, Failure, suggest
from fabrepro.core.files import put_in_place
from fabrepro.plan.plan import Plan
from fabrepro.record.assessment import CALLS
from fabrepro.record.contents import Contents, table_file
from fabrepro.record.ledger import read_ledger
from fabrepro.record.manifest import TABLE, Manifest
from fabrepro.record.published import stored_file
from fabrepro.record.store import AUDIT_LEDGER, MANIFEST, Record, locked, writing
from fabrepro.record.upgrade import files_of_run, unstamped_files
from fabrepro.report import blocks
from fabrepro.report.build import STAMP, read_stamp
from fabrepro.report.layout import Extent
from fabrepro.run.kinds import judge, stored_plan
from fabrepro.run.reproduce import write_report
from fabrepro.sharing import anonymous, appendix, archive, layout, metadata, older_rules
from fabrepro.sharing.derive import Derived, derive, extent_of, first_few
from fabrepro.sharing.differences import DAMAGE_ERRORS
from fabrepro.sharing.layout import RECORD, STUDY, files_in
from fabrepro.sharing.names import Names, find_names
from fabrepro.sharing.notebook import notebook, write_weave
from fabrepro.sharing.secrets import refuse_secrets
from fabrepro.study import analysis
from fabrepro.study.analysis import Functions

# FABRIC's Artifact Manager accepts no larger file.
MAX_BYTES = 75_000_000
_AUDIT_FILES = ("audit.md", "audit.json")


@dataclass(frozen=True)
class ExportOptions:
    """The options of `fabrepro export`."""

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
    """What the user is told about a finished package."""

    files: int
    size_bytes: int
    fingerprint: str
    notes: Sequence[str]


def export(
    record: Record, manifest: Manifest, functions: Functions, out: Path, options: ExportOptions
) -> Exported:
    """Package the raw data with a newly made report. `out` appears whole or not at all."""
    _refuse_existing(out, options.force)
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out.parent, prefix=".fabrepro-") as scratch:
        folder, packed = Path(scratch, "package"), Path(scratch, ".archive")
        folder.mkdir()
        strays = _copy_raw_data(record, manifest, folder / RECORD)
        studies = layout.study_folders(record.folder, manifest, options.study)
        layout.write_study(manifest, studies, folder / STUDY)
        _refuse_secrets(folder, options.throwaway)
        copy, notes = Record(folder / RECORD), list[str]()
        derived = derive(copy, manifest, stored_plan(manifest, copy.folder), functions)
        if options.anonymous:
            hide, spare, authors = options.hide, options.spare, options.credit.authors
            names = find_names(record, derived.findings, files_in(folder), studies, hide, spare, authors)
            derived, notes = _anonymise(folder, derived.findings, names)
        has_all_series = extent_of(record.folder, read_stamp(record.folder)) == "all series"
        _write_report(copy, derived.findings, "all series" if has_all_series else "usual")
        if not options.anonymous:
            notes += _report_changes(record, copy, derived)
        if strays:
            listed = ", ".join(first_few(strays, 20))
            notes.append(f"Left out, since they are neither raw data nor derived from it: {listed}.")
        checksums = _write_descriptions(folder, derived.findings, options)
        # LoomAI refuses a name with two dots in a row.
        name = re.sub(r"\.+", ".", re.sub(r"[^\w.-]", "-", derived.findings.manifest.study.name)).strip(".-")
        folder = folder.rename(folder.with_name(name or folder.name))
        archive.pack(folder, packed, int(datetime.fromisoformat(manifest.updated).timestamp()))
        size = packed.stat().st_size
        if size > MAX_BYTES and not options.any_size:
            raise _too_large(folder, size)
        _refuse_existing(out, options.force)
        put_in_place(packed, out)
    return Exported(len(checksums) + 1, size, archive.fingerprint(checksums), notes)


def raw_files(record: Record, plan: Plan) -> set[Path]:
    """Return the raw data, and what `assess` and `audit` added. record.json is not included."""
    folder, manifest = record.folder, record.manifest()
    files = {folder / "assessment.json", *folder.glob(f"{CALLS}/[0-9][0-9][0-9]*-*.json")}
    if manifest and manifest.imported:
        files.add(folder / TABLE)
    files.update(stored_file(record, plan, published) for published in plan.source.study.published)
    for run in record.stored_runs():
        files.update(files_of_run(record.runs / run.job.key, run))
    audit_files = [folder / name for name in _AUDIT_FILES if (folder / name).is_file()]
    if ledger := read_ledger(folder / AUDIT_LEDGER):
        files.update(file for file in audit_files if sha256_of(file) == ledger.get(file.name))
    elif len(audit_files) == len(_AUDIT_FILES):
        files.update(audit_files)
    return {file for file in files if file.is_file()}


def stray_files(record: Record, raw: set[Path]) -> list[str]:
    """Name the files that are neither raw nor derived. A folder that has only such files is named once."""
    stamp = read_stamp(record.folder)
    derived = stamp.files if stamp else unstamped_files(record.folder)
    known = raw | {record.folder / name for name in (*derived, MANIFEST, STAMP)}
    parents = {parent for file in known for parent in file.parents}

    def strays(folder: Path) -> Iterator[Path]:
        for path in sorted(path for path in folder.iterdir() if not path.name.startswith(".")):
            if path in parents and path.is_dir():
                yield from strays(path)
            elif path not in known and (not path.is_dir() or any(path.iterdir())):
                yield path

    return [path.relative_to(record.folder).as_posix() for path in strays(record.folder)]


def _refuse_existing(out: Path, force: bool) -> None:
    if os.path.lexists(out) and not force:
        raise BadInput("this already exists", "Choose another name, or add --force to replace it.", str(out))


def _copy_raw_data(record: Record, manifest: Manifest, into: Path) -> list[str]:
    """Copy the raw data, and return the names of the user's own files, which stay behind."""
    # A read-only record cannot be locked, but then nobody is writing to it.
    with locked(record.folder) if os.access(record.folder, os.W_OK) else nullcontext():
        layout.refuse_links(record.folder)
        current = record.manifest_and_file()
        if not current or current[0] != manifest:
            raise Failure("the record has just changed", "Run the command again.", str(record.folder))
        into.mkdir()
        shutil.copyfile(current[1], into / MANIFEST)
        files = raw_files(record, stored_plan(manifest, record.folder))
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
    """Refuse a package that has a secret, unless it comes from one of the `throwaway` files."""
    study_files = {file.relative_to(folder / STUDY).as_posix(): file for file in files_in(folder / STUDY)}
    allowed = []
    for path in throwaway:
        # The user may give the file's name in the study, or its path on this machine.
        matching = [name for name in study_files if f"/{path}".endswith(f"/{name}")]
        if not matching:
            raise BadInput(f"the study has no file '{path}'", suggest(path, study_files), "--throwaway")
        allowed.append(study_files[max(matching, key=len)].read_bytes())
    # The study comes first. If a command printed a key from it, the error names the file for --throwaway.
    files = [*study_files.values(), *files_in(folder / RECORD)]
    refuse_secrets(((str(file.relative_to(folder)), file.read_bytes()) for file in files), throwaway=allowed)


def _write_report(record: Record, findings: Findings, extent: Extent) -> None:
    contents, functions = Contents(list(findings.runs), list(findings.notes)), findings.measured.functions
    with writing(record.folder):
        judged = judge(findings.manifest, findings.plan, contents, findings.data_sets, functions)
        write_report(record, judged, extent)


def _report_changes(record: Record, copy: Record, derived: Derived) -> Iterator[str]:
    """Say how the package's report differs from the record's."""
    stamp = read_stamp(copy.folder)
    packaged = stamp.files if stamp else {}
    stored = (record.folder / name for name in packaged if (record.folder / name).is_file())
    if archive.checksums_of(record.folder, stored) != packaged:
        yield "The record's report is not what its raw data gives today, so the package has a new one."
    with suppress(*DAMAGE_ERRORS, FileNotFoundError):
        for claim, old, new in older_rules.side_by_side(record.folder, derived):
            if old != new:
                yield f"{claim}: the record says '{old}', and the package says '{new}'."


def _anonymise(folder: Path, before: Findings, names: Names) -> tuple[Derived, list[str]]:
    """Remove the names from the package, and judge it again. Return the result, and notes for the user."""
    record = Record(folder / RECORD)
    manifest, warnings = anonymous.anonymise(folder, before.manifest, before.plan, names)
    plan = stored_plan(manifest, record.folder)
    # The user has consented to this code. Only the names in it have changed.
    after = derive(record, manifest, plan, analysis.run(plan.source))
    anonymous.require_same_results(before, after.findings, names)
    notes = [f"Hidden: {', '.join([*names.hidden, 'the paths of folders'])} and e-mail addresses."]
    if names.kept:
        reason = "These are short, spared or used by the study"
        notes.append(f"{reason}, so they are hidden only where they must be names: {', '.join(names.kept)}.")
    if manifest.imported:
        notes.append("Removed: the imported table's unused columns.")
    notes += [f"Warning: {warning}" for warning in warnings]
    notes.append(
        "Not removed: other names in the study's prose, code and cited repositories; text in pictures that"
        " a stage drew; times, hardware, kernel releases, FABRIC sites and experiment addresses."
        f" Read {STUDY}/ before you send the package, and add --hide NAME for any name that is left."
    )
    return after, notes


def _write_descriptions(folder: Path, findings: Findings, options: ExportOptions) -> archive.Checksums:
    """Add the software, appendix, notebook, Weave, metadata and SHA256SUMS. Return the checksums."""
    credit = replace(options.credit, authors=()) if options.anonymous else options.credit
    metadata.write_software(folder)
    (folder / layout.APPENDIX).write_text(blocks.to_markdown(appendix.blocks(findings, credit)), "utf-8")
    (folder / layout.NOTEBOOK).write_text(notebook(findings), "utf-8")
    if options.weave:
        write_weave(findings, folder)
    checksums = archive.checksums_of(folder, [*files_in(folder), *folder.glob(".*")])
    (folder / layout.CRATE).write_text(metadata.crate(findings, credit, checksums), "utf-8")
    checksums |= archive.checksums_of(folder, [folder / layout.CRATE])
    archive.write_checksums(folder, checksums)
    return checksums


def _too_large(folder: Path, size: int) -> Failure:
    parts = [*(folder / RECORD).iterdir(), *(folder / STUDY).iterdir()]
    sizes = {part: sum(file.stat().st_size for file in files_in(part)) for part in parts}
    largest = sorted(sizes, key=lambda part: -sizes[part])[:3]
    listed = ", ".join(f"{part.relative_to(folder)} ({sizes[part] / 1e6:,.1f} MB)" for part in largest)
    limit = f"FABRIC's Artifact Manager takes {MAX_BYTES / 1e6:g} MB at most"
    hint = f"Before compression, its largest parts are {listed}. To publish it elsewhere, add --any-size."
    return Failure(f"the package would be {size / 1e6:,.1f} MB, and {limit}", hint)
