"""Read and name the records of a comparison, match their cells by set-up, and test the matched cells."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from string import ascii_uppercase

from fabrepro import backends
from fabrepro.claims.findings import Findings
from fabrepro.compare.differences import Difference, Obstacle, Samples, differences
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


@dataclass(frozen=True, eq=False)
class Entry:
    """One record in a comparison."""

    letter: str
    # The name says how this record differs from the others, as in "seed 2".
    name: str
    # This is only the end of the record's path, since a comparison may be passed to other people.
    folder: str
    findings: Findings

    @property
    def label(self) -> str:
        """Return the letter with the name, as in "B: seed 2"."""
        return f"{self.letter}: {self.name}"

    @property
    def manifest(self) -> Manifest:
        """Return the contents of the record's record.json."""
        return self.findings.manifest

    @property
    def origin(self) -> str:
        """Say whether the results were measured or imported, and where they come from."""
        return f"{self.findings.provenance}: {self.findings.origin}"


@dataclass(frozen=True)
class Match:
    """Two records' cells that have the same set-up."""

    reference: Cell
    other: Cell
    same_runs: bool


@dataclass(frozen=True)
class Contrast:
    """The differences in one metric, in all the cells that two records share."""

    reference: Entry
    other: Entry
    metric: Metric
    cells: Sequence[tuple[Cell, Difference]]

    @property
    def title(self) -> str:
        """Name the two records, as in "B against A"."""
        return f"{self.other.letter} against {self.reference.letter}"

    def count(self, *findings: str) -> int:
        """Count the cells that have one of these findings."""
        return sum(difference.finding in findings for _, difference in self.cells)

    def labelled(self) -> list[tuple[str, Difference]]:
        """Return each cell's label and difference. Labels name the experiment if there are several."""
        if len({cell.experiment for cell, _ in self.cells}) > 1:
            return [(f"{cell.experiment}: {label(cell.values)}", result) for cell, result in self.cells]
        return [(label(cell.values), result) for cell, result in self.cells]


# Each key has an earlier record and a later one.
Matches = dict[tuple[Entry, Entry], list[Match]]


def read_manifests(folders: Sequence[Path]) -> list[Manifest]:
    """Read each record's manifest. Refuse too few or too many records, and one that is named twice."""
    if not 2 <= len(folders) <= len(ascii_uppercase):
        cause = f"a comparison takes 2 to {len(ascii_uppercase)} records, not {len(folders)}"
        raise BadInput(cause, "Name each record's folder.")
    manifests = []
    for index, folder in enumerate(folders):
        manifests.append(Record(folder).require_runs())
        if any(folder.samefile(earlier) for earlier in folders[:index]):
            raise BadInput("this record is named twice", "Name each record once.", str(folder))
    return manifests


def judge_records(
    folders: Sequence[Path], manifests: Sequence[Manifest], functions_of: Callable[[Path, Source], Functions]
) -> list[Entry]:
    """Judge each record from its raw runs, without writing to it, and give it a letter and a name."""
    records = []
    for folder, manifest in zip(folders, manifests, strict=True):
        plan = kinds.stored_plan(manifest, folder)
        functions = functions_of(folder, plan.source)
        # No lock is needed, because a run appears whole.
        contents = read_contents(Record(folder), manifest, plan)
        # Published data is left out, because it would be downloaded into the record.
        records.append(kinds.judge(manifest, plan, contents, [], functions))
    paths = _short_paths(folders)
    return list(map(Entry, ascii_uppercase, _record_names(records, paths), paths, records))


def match_all(entries: Sequence[Entry]) -> Matches:
    """Match the cells of every record with those of every earlier one."""
    cells = {entry: _cells_by_set_up(entry) for entry in entries}
    runs = {entry: _valid_runs_by_cell(entry) for entry in entries}
    matches: Matches = {}
    for index, later in enumerate(entries):
        for earlier in entries[:index]:
            matches[earlier, later] = [
                Match(ours, theirs, _are_same_runs(runs[earlier][ours.id], runs[later][theirs.id]))
                for set_up, candidates in cells[earlier].items()
                for ours, theirs in _pair_up(candidates, cells[later].get(set_up, []))
            ]
    return matches


def find_contrasts(entries: Sequence[Entry], matches: Matches) -> list[Contrast]:
    """Compare each record with its reference. All cells are tested together, with one error rate."""
    families = [
        (reference, other, metric, samples)
        for other in entries
        if (reference := reference_of(other, matches))
        for metric, samples in _samples_to_test(reference, other, matches[reference, other]).items()
    ]
    tested = differences([list(samples.values()) for *_, samples in families])
    return [
        Contrast(reference, other, metric, list(zip(samples, results, strict=True)))
        for (reference, other, metric, samples), results in zip(families, tested, strict=True)
    ]


def reference_of(entry: Entry, matches: Matches) -> Entry | None:
    """Return the first earlier record with which this one shares a cell."""
    return next((earlier for (earlier, later), shared in matches.items() if later is entry and shared), None)


def samples_of(
    reference: Entry, other: Entry, shared: Sequence[Match], metric: Metric
) -> dict[Cell, Samples]:
    """Return both records' values of a metric, for each shared cell in which both have some."""
    by_cell = {}
    for match in shared:
        ours = reference.findings.evidence[match.reference.id]
        theirs = other.findings.evidence[match.other.id]
        obstacle: Obstacle = ""
        if match.same_runs:
            obstacle = "same runs"
        elif ours.too_many_failures or theirs.too_many_failures:
            obstacle = "flagged"
        samples = Samples(ours.values(metric.column), theirs.values(metric.column), obstacle)
        if samples.reference and samples.other:
            by_cell[match.reference] = samples
    return by_cell


def set_up_of(cell: Cell) -> Hashable:
    """Return a cell's resolved set-up, in which swept names and spellings (2bdp or 200KB) do not matter."""
    files = tuple(sorted(cell.setup.get("files", {}).items()))
    # The mode that `offload: auto` takes depends on a study's other cells, and on the release.
    topology = replace(cell.topology, offload=False)
    return cell.kind, topology, cell.settings.model_dump_json(), cell.analysis_fingerprint, files


def letters(entries: Sequence[Entry]) -> str:
    """Name the records by their letters, as in "A, C"."""
    return ", ".join(entry.letter for entry in entries)


def _short_paths(folders: Sequence[Path]) -> list[str]:
    """Return the shortest end of each path that distinguishes it from the others."""
    paths = [folder.resolve().parts[1:] for folder in folders]

    def shorten(path: tuple[str, ...]) -> str:
        unique = (n for n in range(1, len(path)) if sum(other[-n:] == path[-n:] for other in paths) == 1)
        # A name that is not UTF-8 could not be written to the report.
        return "/".join(path[-next(unique, len(path)) :]).encode(errors="replace").decode()

    return [shorten(path) for path in paths]


def _record_names(records: Sequence[Findings], paths: Sequence[str]) -> list[str]:
    """Name each record by the traits that vary between them. Add its path if those are not unique."""
    traits = [
        [
            record.manifest.site,
            record.manifest.backend,
            f"Linux {record.kernel}" if record.kernel else "",
            f"profile {record.manifest.profile}" if record.manifest.profile else "",
            "" if record.manifest.imported else f"seed {record.manifest.seed}",
        ]
        for record in records
    ]
    varies = [len(set(column)) > 1 for column in zip(*traits, strict=True)]
    # An imported record has no seed, which does not count as another seed.
    varies[-1] = len({record.manifest.seed for record in records if not record.manifest.imported}) > 1
    names = [[trait for trait, shown in zip(row, varies, strict=True) if trait and shown] for row in traits]
    return [
        ", ".join(name if name and names.count(name) == 1 else [*name, path])
        for name, path in zip(names, paths, strict=True)
    ]


def _samples_to_test(
    reference: Entry, other: Entry, shared: list[Match]
) -> dict[Metric, dict[Cell, Samples]]:
    """Choose the shared metrics that are headlines or that a claim names. If there is none, take them all."""
    claims = (judged.result.claim for entry in (reference, other) for judged in entry.findings.claims)
    named = {name for claim in claims for test in claim.tests for name in test.measure.subjects}
    measured = {
        metric: samples
        for metric in reference.findings.metrics.values()
        if (samples := samples_of(reference, other, shared, metric))
    }
    chosen = {metric: measured[metric] for metric in measured if metric.headline or metric.name in named}
    return chosen or measured


def _cells_by_set_up(entry: Entry) -> dict[Hashable, list[Cell]]:
    cells: dict[Hashable, list[Cell]] = {}
    for cell in entry.findings.plan.cells:
        if (evidence := entry.findings.evidence.get(cell.id)) and evidence.by_repeat:
            cells.setdefault(set_up_of(cell), []).append(cell)
    return cells


def _pair_up(ours: Sequence[Cell], theirs: Sequence[Cell]) -> list[tuple[Cell, Cell]]:
    """Match cells that all have one set-up. Each is used once, with the cell of the same name if possible."""
    unused = {(cell.experiment, frozenset(cell.values.items())): cell for cell in theirs}
    by_name = [(cell, unused.pop((cell.experiment, frozenset(cell.values.items())), None)) for cell in ours]
    rest = iter(unused.values())
    filled = [(cell, same_name or next(rest, None)) for cell, same_name in by_name]
    return [(cell, other) for cell, other in filled if other]


def _valid_runs_by_cell(entry: Entry) -> dict[str, list[Run]]:
    runs: dict[str, list[Run]] = {}
    for run in entry.findings.runs:
        if run.is_valid:
            runs.setdefault(run.cell.id, []).append(run)
    return runs


def _are_same_runs(ours: Sequence[Run], theirs: Sequence[Run]) -> bool:
    """Return whether two cells' runs are copies of each other, and so not independent."""
    if ours[0].folder and theirs[0].folder:
        # Even one shared run makes the samples dependent.
        return not set(map(_identity, ours)).isdisjoint(map(_identity, theirs))
    # Only its values show that an imported table is a copy. Rounded ones can match by chance, so all must.
    our_metrics = {run.stored.repeat: run.judgement.metrics for run in ours}
    values = (
        (value, our_metrics.get(run.stored.repeat, {}).get(column))
        for run in theirs
        for column, value in run.judgement.metrics.items()
    )
    are_equal = [value == other for value, other in values if value is not None and other is not None]
    return bool(are_equal) and all(are_equal)


def _identity(run: Run) -> Hashable:
    stored = run.stored
    # The lab repeats a run exactly from its seed. Elsewhere, only a copy is the same run.
    time = "" if backends.info(stored.backend).is_virtual else stored.finished
    return stored.kernel, stored.job.seed, time, frozenset(run.judgement.metrics.items())
