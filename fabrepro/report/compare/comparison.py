"""Everything that a comparison says, before any of it is laid out."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from fabrepro.report.compare.claims import SharedClaim, shared_claims
from fabrepro.report.compare.largest import Gap, gaps
from fabrepro.report.compare.pairs import Contrast, Matches, contrasts, match_all, reference_of
from fabrepro.report.compare.records import Entry, letters
from fabrepro.report.sections import summary
from fabrepro.text import count


@dataclass(frozen=True)
class Comparison:
    entries: Sequence[Entry]
    claims: Sequence[SharedClaim]
    contrasts: Sequence[Contrast]
    warnings: Sequence[str]
    # They may do so and have no contrast, as two pipelines do.
    share_cells: bool
    gaps: Sequence[Gap]


def compare(entries: Sequence[Entry]) -> Comparison:
    claims, matches = shared_claims(entries), match_all(entries)
    warnings = [
        *_about_sameness(entries, matches),
        *_about_claims(claims),
        *_about_cells(entries, matches),
        *_about_offload(entries, matches),
        *(f"{entry.letter}: {text}" for entry in entries for text in summary.warnings(entry.findings)),
    ]
    found = contrasts(entries, matches)
    return Comparison(entries, claims, found, warnings, any(matches.values()), gaps(entries, matches, found))


def _about_sameness(entries: Sequence[Entry], matches: Matches) -> Iterator[str]:
    for index, later in enumerate(entries):
        same = {each: sum(match.same_runs for match in matches[each, later]) for each in entries[:index]}
        if twin := next((each for each in same if same[each]), None):
            why = "One is a copy of the other"
            if _share_a_lab_seed(twin, later):
                why = f"Both are lab records with the seed {later.manifest.seed}"
            yield (
                f"{twin.letter} and {later.letter} hold the same runs in {same[twin]:,} of"
                f" {count(len(matches[twin, later]), 'shared cell')}. {why}, so their agreement is no"
                " independent confirmation."
            )
        elif twin := next((e for e in same if _share_noise(e, later, matches)), None):
            yield (
                f"{twin.letter} and {later.letter} are lab records with the same seed. Their runs are not"
                " independent, though the intervals treat them so; another --seed makes them independent."
            )


def _share_noise(one: Entry, other: Entry, matches: Matches) -> bool:
    # A run's own seed comes from the record's and from its cell's id.
    return _share_a_lab_seed(one, other) and any(m.reference.id == m.other.id for m in matches[one, other])


def _share_a_lab_seed(one: Entry, other: Entry) -> bool:
    return (
        one.manifest.backend == other.manifest.backend == "lab" and one.manifest.seed == other.manifest.seed
    )


def _about_claims(claims: Sequence[SharedClaim]) -> Iterator[str]:
    for name in dict.fromkeys(each.claim.id for each in claims):
        versions = [letters(list(each.verdicts)) for each in claims if each.claim.id == name]
        if len(versions) > 1:
            yield (
                f"The claim {name} is not the same claim in {' as in '.join(versions)}: its test differs."
                " Each version is listed apart."
            )


def _about_offload(entries: Sequence[Entry], matches: Matches) -> Iterator[str]:
    """Warn where measured cells ran in different modes. A table does not say which mode its runs had."""
    modes = {
        entry: {run.cell.id: run.stored.job.topology.offload for run in entry.findings.runs if run.is_valid}
        for entry in entries
        if not entry.manifest.imported
    }
    for entry in modes:
        if (reference := reference_of(entry, matches)) and reference in modes:
            pairs = matches[reference, entry]
            if cells := sum(modes[reference][m.reference.id] != modes[entry][m.other.id] for m in pairs):
                yield (
                    f"{reference.letter} and {entry.letter} differ in segmentation offload in"
                    f" {count(cells, 'shared cell')}, which can itself change the results."
                )


def _about_cells(entries: Sequence[Entry], matches: Matches) -> Iterator[str]:
    if len({entry.manifest.profile for entry in entries}) > 1:
        profiles = "; ".join(f"{entry.letter}: {entry.manifest.profile or 'none'}" for entry in entries)
        yield f"The profiles differ ({profiles}). Only cells that were set up alike are compared."
    for entry in entries[1:]:
        if not (reference := reference_of(entry, matches)):
            earlier = letters(entries[: entries.index(entry)])
            yield f"{entry.letter} shares no cell with {earlier}: none has valid runs of the same set-up."
            continue
        shared = len(matches[reference, entry])
        alone = {
            each: sum(bool(cell.by_repeat) for cell in each.findings.evidence.values()) - shared
            for each in (reference, entry)
        }
        if left := [
            f"{count(cells, 'cell')} only in {each.letter}" for each, cells in alone.items() if cells
        ]:
            yield (
                f"{reference.letter} and {entry.letter} share {count(shared, 'cell')}."
                f" Not compared: {' and '.join(left)}."
            )
