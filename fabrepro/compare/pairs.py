"""Two records' cells, matched by what was set up, and how they differ."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from string import ascii_uppercase
from typing import Literal

from fabrepro import backends
from fabrepro.claims.findings import Findings
from fabrepro.compare.differences import Difference, Samples, differences
from fabrepro.core.errors import BadInput
from fabrepro.plan.cell import Cell, label
from fabrepro.record.contents import read_contents
from fabrepro.record.evidence import Run
from fabrepro.record.manifest import Manifest
from fabrepro.record.store import Record
from fabrepro.run import kinds
from fabrepro.study.analysis import Functions
from fabrepro.study.load import Source
from fabrepro.workloads.base import Metric


# MERGED: The records of a comparison: read, judged and named.
@dataclass(frozen=True, eq=False)
class Entry:
    letter: str
    # What tells it from the other records.
    name: str
    # The end of its path only, since a comparison is passed on.
    folder: str
    findings: Findings

    @property
    def label(self) -> str:
        return f"{self.letter}: {self.name}"

    @property
    def manifest(self) -> Manifest:
        return self.findings.manifest

    @property
    def origin(self) -> str:
        return f"{self.findings.provenance}: {self.findings.origin}"


def letters(entries: Sequence[Entry]) -> str:
    return ", ".join(entry.letter for entry in entries)


def read_manifests(folders: Sequence[Path]) -> list[Manifest]:
    if not 2 <= len(folders) <= len(ascii_uppercase):
        cause = f"a comparison takes 2 to {len(ascii_uppercase)} records, not {len(folders)}"
        raise BadInput(cause, "Name each record's folder.")
    manifests = []
    for index, folder in enumerate(folders):
        manifest = Record(folder).require_runs()
        if any(folder.samefile(earlier) for earlier in folders[:index]):
            raise BadInput("this record is named twice", "Name each record once.", str(folder))
        manifests.append(manifest)
    return manifests


def judge(
    folders: Sequence[Path], manifests: Sequence[Manifest], functions_of: Callable[[Path, Source], Functions]
) -> list[Entry]:
    ends = _ends(folders)
    found = []
    for folder, manifest in zip(folders, manifests, strict=True):
        plan = kinds.stored_plan(manifest, folder)
        functions = functions_of(folder, plan.source)
        # No lock is needed, because a run appears whole. Published data would be fetched into the record.
        found.append(
            kinds.judge(manifest, plan, read_contents(Record(folder), manifest, plan), [], functions)
        )
    return list(map(Entry, ascii_uppercase, _names(found, ends), ends, found))


def _ends(folders: Sequence[Path]) -> list[str]:
    """As few of each path's last parts as tell it from the others."""
    paths = [folder.resolve().parts[1:] for folder in folders]

    def end(path: tuple[str, ...]) -> str:
        sizes = range(1, len(path))
        size = next((n for n in sizes if sum(other[-n:] == path[-n:] for other in paths) == 1), len(path))
        # A name that is not UTF-8 could not be written out.
        return "/".join(path[-size:]).encode(errors="replace").decode()

    return [end(path) for path in paths]


def _names(found: Sequence[Findings], ends: Sequence[str]) -> list[str]:
    traits = [
        [
            each.manifest.site,
            each.manifest.backend,
            f"Linux {each.kernel}" * bool(each.kernel),
            f"profile {each.manifest.profile}" if each.manifest.profile else "",
            f"seed {each.manifest.seed}" * (not each.manifest.imported),
        ]
        for each in found
    ]
    telling = [len(set(column)) > 1 for column in zip(*traits, strict=True)]
    telling[-1] = len({each.manifest.seed for each in found if not each.manifest.imported}) > 1
    names = [[part for part, tells in zip(row, telling, strict=True) if part and tells] for row in traits]
    return [
        ", ".join(name if name and names.count(name) == 1 else [*name, end])
        for name, end in zip(names, ends, strict=True)
    ]


@dataclass(frozen=True)
class Match:
    reference: Cell
    other: Cell
    same_runs: bool


@dataclass(frozen=True)
class Contrast:
    """One metric in the cells that two records share."""

    reference: Entry
    other: Entry
    metric: Metric
    cells: Sequence[tuple[Cell, Difference]]

    @property
    def title(self) -> str:
        return f"{self.other.letter} against {self.reference.letter}"

    def count(self, *findings: str) -> int:
        return sum(difference.finding in findings for _, difference in self.cells)

    def names(self) -> list[str]:
        several = len({cell.experiment for cell, _ in self.cells}) > 1
        return [f"{cell.experiment}: " * several + label(cell.values) for cell, _ in self.cells]


# By (earlier, later) record.
Matches = dict[tuple[Entry, Entry], list[Match]]


def set_up(cell: Cell) -> Hashable:
    """Resolved, so that neither a swept name nor a spelling such as 2bdp for 200KB matters."""
    files = tuple(sorted(cell.setup.get("files", {}).items()))
    terms = cell.analysis_fingerprint
    # The mode that `offload: auto` takes depends on a study's other cells, and on the release.
    topology = replace(cell.topology, offload=False)
    return cell.kind, topology, cell.settings.model_dump_json(), terms, files


def match_all(entries: Sequence[Entry]) -> Matches:
    cells = {entry: _by_set_up(entry) for entry in entries}
    runs = {entry: _valid_runs(entry) for entry in entries}
    matches: Matches = {}
    for index, later in enumerate(entries):
        for earlier in entries[:index]:
            matches[earlier, later] = [
                Match(ours, theirs, _same_runs(runs[earlier][ours.id], runs[later][theirs.id]))
                for key, twins in cells[earlier].items()
                for ours, theirs in _paired(twins, cells[later].get(key, []))
            ]
    return matches


def reference_of(entry: Entry, matches: Matches) -> Entry | None:
    """The first record with which it shares a cell."""
    return next((earlier for (earlier, later), found in matches.items() if later is entry and found), None)


def contrasts(entries: Sequence[Entry], matches: Matches) -> list[Contrast]:
    families = [
        (reference, other, metric, found)
        for other in entries
        if (reference := reference_of(other, matches))
        for metric, found in _tested(reference, other, matches[reference, other]).items()
    ]
    judged = differences([list(found.values()) for *_, found in families])
    return [
        Contrast(reference, other, metric, list(zip(found, results, strict=True)))
        for (reference, other, metric, found), results in zip(families, judged, strict=True)
    ]


def _tested(reference: Entry, other: Entry, matches: Sequence[Match]) -> dict[Metric, dict[Cell, Samples]]:
    """Choose the shared metrics that are headlines or that a claim names. If there is none, take them all."""
    claims = (judged.result.claim for entry in (reference, other) for judged in entry.findings.claims)
    named = {name for claim in claims for test in claim.tests for name in test.measure.subjects}
    shared = {
        metric: found
        for metric in reference.findings.metrics.values()
        if (found := samples_of(reference, other, matches, metric))
    }
    chosen = {metric: found for metric, found in shared.items() if metric.headline or metric.name in named}
    return chosen or shared


def _by_set_up(entry: Entry) -> dict[Hashable, list[Cell]]:
    cells: dict[Hashable, list[Cell]] = {}
    for cell in entry.findings.plan.cells:
        if (evidence := entry.findings.evidence.get(cell.id)) and evidence.by_repeat:
            cells.setdefault(set_up(cell), []).append(cell)
    return cells


def _paired(ours: Sequence[Cell], theirs: Sequence[Cell]) -> list[tuple[Cell, Cell]]:
    """A study may run one set-up in several cells. Each is used once, with its namesake if it has one."""
    left = {(cell.experiment, frozenset(cell.values.items())): cell for cell in theirs}
    found = [(cell, left.pop((cell.experiment, frozenset(cell.values.items())), None)) for cell in ours]
    rest = iter(left.values())
    return [(cell, other) for cell, namesake in found if (other := namesake or next(rest, None))]


def _valid_runs(entry: Entry) -> dict[str, list[Run]]:
    runs: dict[str, list[Run]] = {}
    for run in entry.findings.runs:
        if run.is_valid:
            runs.setdefault(run.cell.id, []).append(run)
    return runs


def _same_runs(ours: Sequence[Run], theirs: Sequence[Run]) -> bool:
    if ours[0].folder and theirs[0].folder:
        # Even one shared run makes the samples dependent.
        return not set(map(_identity, ours)).isdisjoint(map(_identity, theirs))
    # A table has only its figures to show that it is a copy. Rounded ones may meet by chance, so all must.
    by_repeat = {run.stored.repeat: run.judgement.metrics for run in ours}
    figures = [
        (value, other)
        for run in theirs
        for column, value in run.judgement.metrics.items()
        if None not in (value, other := by_repeat.get(run.stored.repeat, {}).get(column))
    ]
    return bool(figures) and all(value == other for value, other in figures)


def _identity(run: Run) -> Hashable:
    stored = run.stored
    # The lab repeats a run exactly from its seed. Elsewhere, only a copy is the same run.
    when = "" if backends.info(stored.backend).is_virtual else stored.finished
    return stored.kernel, stored.job.seed, when, frozenset(run.judgement.metrics.items())


def samples_of(
    reference: Entry, other: Entry, matches: Sequence[Match], metric: Metric
) -> dict[Cell, Samples]:
    found = {}
    for match in matches:
        ours, theirs = (
            reference.findings.evidence[match.reference.id],
            other.findings.evidence[match.other.id],
        )
        obstacle: Literal["", "same runs", "flagged"] = ""
        if match.same_runs:
            obstacle = "same runs"
        elif ours.too_many_failures or theirs.too_many_failures:
            obstacle = "flagged"
        samples = Samples(ours.values(metric.column), theirs.values(metric.column), obstacle)
        if samples.reference and samples.other:
            found[match.reference] = samples
    return found
