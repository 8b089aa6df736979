"""Check a package or a record. Nothing is written to it."""

from __future__ import annotations

import random
import re
import statistics
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from scipy.stats import t

from fabrepro import __version__, backends
from fabrepro.backends.base import BackendOptions, Lease
from fabrepro.claims.findings import Findings
from fabrepro.claims.intervals import MIN_REPEATS
from fabrepro.core.console import say
from fabrepro.core.errors import BadInput, Failure
from fabrepro.core.text import count
from fabrepro.plan.cell import Cell
from fabrepro.plan.plan import make_plan, run_key
from fabrepro.record.evidence import Run
from fabrepro.record.store import MANIFEST, Record
from fabrepro.report.build import read_stamp
from fabrepro.run.consent import NoConsent, confirm_plan, functions_of, load_asking
from fabrepro.run.kinds import stored_plan
from fabrepro.run.overview import request_of
from fabrepro.sharing import archive, layout, metadata
from fabrepro.sharing.derive import Checks, Derived, derive, draws_with_code, first, judges_with_code
from fabrepro.sharing.derived_files import DerivedFiles
from fabrepro.sharing.layout import (
    CHECKSUMS,
    CRATE,
    RECORD,
    STUDY,
    files_in,
    is_left_by_use,
    places_of_study,
    refuse_links,
    write_study,
)
from fabrepro.study.analysis import Functions, is_outside_code
from fabrepro.study.fields import split_message
from fabrepro.study.load import ANALYSIS, Source
from fabrepro.testbed.job import Facts, Kernel
from fabrepro.testbed.real_hosts import fitted
from fabrepro.workloads.base import Judgement


# MERGED: Whether the runs have the seeds that the sweep gave them. A copied or chosen run would pass a rerun.
def _seed_differences(findings: Findings) -> Iterator[str]:
    repeat_of: dict[tuple[str, int], int] = {}
    for run in _seeded(findings):
        stored = run.stored
        due = findings.plan.seeds_for(run.cell, stored.repeat, stored.attempt)
        if _has_its_key(findings, run) and stored.job.seed not in due:
            yield f"{run.label}: its seed does not follow from the record's"
        elif (other := repeat_of.setdefault((run.cell.id, stored.job.seed), stored.repeat)) != stored.repeat:
            yield f"{run.label}: it has the seed of repeat {other}"


def _count_underived_seeds(findings: Findings) -> int:
    """How many runs were made under another id of their cell, from which their seeds come."""
    return sum(not _has_its_key(findings, run) for run in _seeded(findings))


def _seeded(findings: Findings) -> list[Run]:
    """Return the valid runs for which fabrepro drew a seed."""
    runs = [] if findings.manifest.imported else findings.runs
    return [run for run in runs if run.is_valid and findings.plan.seeds_for(run.cell, 1, 1)]


def _has_its_key(findings: Findings, run: Run) -> bool:
    stored = run.stored
    key = run_key(run.cell, stored.backend, findings.plan.seed, stored.repeat, stored.attempt)
    return stored.job.key == key


# MERGED: Repeat some of a record's lab runs, with their seeds, and compare.
# With other software a rerun is one more repeat. So often may any honest one fall outside its range.
_FALSE_ALARMS = 0.01
_ALWAYS_CLOSE = 0.05


def rerun(
    findings: Findings, cells: Sequence[Cell], wanted: int, lease: Lease, scratch: Path, checks: Checks
) -> None:
    """The commands come from `cells`, which have had consent, and never from the record."""
    by_id = {cell.id: cell for cell in cells}
    valid = [run for run in findings.runs if run.is_valid]
    able = {run.stored.job.key: kernel for run in valid if (kernel := _kernel(run, by_id, lease.kernels))}
    chosen = _sample([run for run in valid if run.stored.job.key in able], wanted)
    if not valid:
        checks.unchecked.append("The reruns, since the record has no valid run.")
    elif len(able) < len(valid):
        note = (
            f"{count(len(valid) - len(able), 'run')} of cells that this lab cannot make; see --kernel-source."
        )
        (checks.unchecked if len(chosen) < wanted else checks.notes).append(f"No rerun of {note}")
    # Of each rerun that was merely close, the width of its ranges as a share of their middle.
    same, margins = 0, list[float]()
    for kernel in lease.kernels:
        runs = {run.stored.job.key: run for run in chosen if able[run.stored.job.key] == kernel}
        for run, facts, again in _again(runs, by_id, lease, kernel, scratch) if runs else ():
            name = run.label
            if again.status != "valid":
                checks.differences.append(f"{name}: its rerun is {again.status}: {again.reason}")
            elif not (change := _change(run, again)):
                same += 1
            elif _is_alike(findings, run, facts):
                checks.differences.append(f"{name}: {change}, with the same kernel and tools")
            elif not (ranges := _ranges(findings, run, again, len(chosen))):
                why = "it had other software, and its cell has too few repeats to compare with"
                checks.unchecked.append(f"The rerun of {name}: {why}.")
            elif outlier := _outlier(again, ranges):
                checks.differences.append(f"{name}: {outlier}")
            else:
                margins.append(max((b - a) / (abs(a + b) or 1) for a, b in ranges.values()))
    checks.passed += [f"{count(same, 'rerun')} gave the very same measurements."] * bool(same)
    if margins:
        checks.passed.append(
            f"{count(len(margins), 'rerun')}, with another kernel or other tools, fell within the spread of"
            f" the repeats, which allows up to ±{max(margins):.0%}."
        )


def _kernel(run: Run, cells: dict[str, Cell], kernels: Sequence[Kernel]) -> Kernel | None:
    able = [kernel for kernel in kernels if run.cell.id in cells and run.cell.needs <= kernel.offers]
    return min(able, key=lambda kernel: kernel.release != run.stored.kernel, default=None)


def _sample(runs: list[Run], wanted: int) -> list[Run]:
    """Over as many cells as can be. It is not seeded, so that nobody knows which runs will be checked."""
    random.SystemRandom().shuffle(runs)
    taken: dict[str, int] = {}
    turns = []
    for run in runs:
        taken[run.cell.id] = taken.get(run.cell.id, 0) + 1
        turns.append((taken[run.cell.id], run))
    return [run for _, run in sorted(turns, key=lambda turn: turn[0])[:wanted]]


def _again(
    runs: dict[str, Run], cells: dict[str, Cell], lease: Lease, kernel: Kernel, scratch: Path
) -> Iterator[tuple[Run, Facts, Judgement]]:
    facts, jobs = lease.boot(kernel)[0], []
    for key, run in runs.items():
        cell = cells[run.cell.id]
        topology = fitted(cell.topology, facts.wiring)
        jobs.append(cell.workload.job(key, run.stored.job.seed, cell.settings, topology, facts))
    with closing(lease.execute(jobs, scratch)) as finished:
        for job, outcome in finished:
            cell = cells[(run := runs[job.key]).cell.id]
            yield run, facts, cell.workload.judge(cell.settings, job, outcome, scratch / job.key)


def _is_alike(findings: Findings, run: Run, facts: Facts) -> bool:
    """Then one seed gives one result."""
    hosts = findings.manifest.hosts
    return (
        (run.stored.kernel, run.stored.versions) == (facts.kernel, {"fabrepro": __version__, **facts.tools})
        and facts.details["kernel source"] in hosts.get("kernel source", "")
        and all(facts.details[name] == hosts.get(name) for name in ("host system", "lab build"))
    )


def _ranges(findings: Findings, run: Run, again: Judgement, reruns: int) -> dict[str, tuple[float, float]]:
    """For each main metric, the prediction interval of one more repeat."""
    headline = [metric for metric in run.cell.metrics if metric.headline] or run.cell.metrics
    # Goodput, usually. Counts such as retransmissions are too erratic.
    main = [metric for metric in headline if metric.kind == headline[0].kind]
    ranges = {}
    for column in (metric.column for metric in main if again.metrics.get(metric.column) is not None):
        if (n := len(values := findings.evidence[run.cell.id].values(column))) >= MIN_REPEATS:
            mean, quantile = statistics.fmean(values), t.isf(_FALSE_ALARMS / (2 * reruns * len(main)), n - 1)
            reach = max(quantile * statistics.stdev(values) * (1 + 1 / n) ** 0.5, _ALWAYS_CLOSE * abs(mean))
            ranges[column] = mean - reach, mean + reach
    return ranges


def _change(run: Run, again: Judgement) -> str:
    then = run.judgement.metrics
    names = [*(metric.column for metric in run.cell.metrics if metric.headline), *then]
    name = next((name for name in names if again.metrics.get(name) != then.get(name)), "")
    return name and f"{name} is {then.get(name)}, and its rerun gives {again.metrics.get(name)}"


def _outlier(again: Judgement, ranges: dict[str, tuple[float, float]]) -> str:
    for name, (low, high) in ranges.items():
        if not low <= (value := again.metrics[name] or 0) <= high:
            return (
                f"its rerun gives {name} {value:.6g}, and its cell's repeats predict {low:.6g} to {high:.6g}"
            )
    return ""


_MAX_FILES_NAMED = 30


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
            hint = f"Name one with {CHECKSUMS} or record.json at its top."
            raise BadInput("this is neither a package nor a record", hint, str(path))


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
        plan = stored_plan(manifest, record.folder)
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
    listed, added = archive.read(folder), []
    if is_archive:
        files = [path for path in folder.rglob("*") if path.is_file()]
    else:
        tops = {RECORD, STUDY, CHECKSUMS, *(name.partition("/")[0] for name in listed)}
        files = [file for top in folder.iterdir() if top.name in tops for file in files_in(top)]
        added = sorted(
            top.name for top in folder.iterdir() if not (top.name in tops or is_left_by_use(top.name))
        )
    found = archive.of_files(folder, (file for file in files if file != folder / CHECKSUMS))
    wrong = {name: "it is missing" for name in listed if name not in found}
    wrong |= {name: f"it is not in {CHECKSUMS}" for name in (*found, *added) if name not in listed}
    wrong |= {n: "its checksum differs" for n in found if listed.get(n, found[n]) != found[n]}
    for part in metadata.changed_parts(folder, found):
        if not any(name.startswith(part) for name in wrong) and CRATE not in wrong:
            wrong[part] = f"it has changed since the export, by {CRATE}, though {CHECKSUMS} agrees with it"
    named = first((f"{name}: {why}" for name, why in wrong.items()), _MAX_FILES_NAMED)
    checks.add(list(named), f"The checksums of {len(found):,} files.")
    checks.notes.append(
        f"Fingerprint: {archive.fingerprint(found)}. Whoever alters a package can redo its checksums,"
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
    checks.differences += first(_seed_differences(findings))
    if underived := _count_underived_seeds(findings):
        checks.notes.append(
            f"The seeds of {count(underived, 'run')} do not follow from the record's."
            " That is usual only where --anonymous took a name out of their settings."
        )
    if package:
        checks.add(list(layout.differences(findings.manifest, package / STUDY)), "The study is the record's.")
    if findings.data_sets:
        checks.notes.append("The published data's rows are taken as the record has them.")


def _unreported(record: Record, findings: Findings) -> int:
    table = record.folder / "runs.csv"
    keys = set(re.findall(rb"\w+", table.read_bytes())) if table.is_file() else set()
    return sum(bool(run.folder) and run.stored.job.key.encode() not in keys for run in findings.runs)


def check(
    subject: Subject, yes: bool, reruns: int | None, trees: tuple[str, ...] = (), study: Path | None = None
) -> Checks:
    """Check a package or a record, and repeat so many of its runs. `trees` and `study` are for those."""
    checks, derived = verify(subject, partial(_functions, yes=yes))
    if reruns and not derived:
        checks.unchecked.append("The reruns.")
    elif reruns and derived and not derived.findings.manifest.backend_info.is_virtual:
        checks.unchecked.append(
            "The reruns: only lab runs can be repeated exactly, and this record's are"
            f" {derived.findings.manifest.backend}. Use `fabrepro reproduce` and `fabrepro compare`."
        )
    elif reruns and derived:
        given = study or (subject.package and subject.package / STUDY)
        try:
            _rerun_from(given, subject.record, derived.findings, reruns, trees, yes, checks)
        except Failure as failure:
            checks.lacks_consent |= isinstance(failure, NoConsent)
            checks.unchecked.append(f"The reruns, since {failure.cause}. {failure.hint}")
    return checks


def _rerun_from(
    study: Path | None,
    record: Record,
    findings: Findings,
    reruns: int,
    trees: tuple[str, ...],
    yes: bool,
    checks: Checks,
) -> None:
    """Plan the study again and repeat runs of it. What the record kept of a builder could be any command."""
    manifest = findings.manifest
    with tempfile.TemporaryDirectory(prefix="fabrepro-") as name:
        folder, scratch = Path(name, STUDY), Path(name, "runs")
        scratch.mkdir()
        write_study(manifest, places_of_study(record.folder, manifest, study), folder)
        source = load_asking(str(folder), yes)
        backend = backends.create(manifest.backend, BackendOptions(kernel_source=trees), source.study)
        plan = make_plan(source, backend.offers, manifest.profile)
        for cell in plan.chosen:
            if problem := backend.why_unsupported(cell.topology):
                raise BadInput(*split_message(problem))
        confirm_plan(plan, yes)
        backend.require_support()
        with backend.acquire(replace(request_of(plan), scratch=scratch)) as lease:
            say("Repeating the runs")
            rerun(findings, plan.cells, reruns, lease, scratch, checks)


def _functions(source: Source, yes: bool) -> Functions | None:
    """Return the study's functions, or None if they are not needed or may not run."""

    # Figures alone are not worth a question.
    may_draw = draws_with_code(source.study) and (yes or not is_outside_code(source))
    if not (judges_with_code(source.study) or may_draw):
        return None
    try:
        return functions_of(source, yes)
    except NoConsent:
        return None
