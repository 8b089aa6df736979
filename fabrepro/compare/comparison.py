"""Work out what a comparison says: the claims' agreement, the largest differences, and the warnings."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest

from fabrepro.claims.findings import JudgedClaim
from fabrepro.compare import matching
from fabrepro.compare.differences import Samples
from fabrepro.compare.matching import Contrast, Entry, Matches, letters, reference_of
from fabrepro.core.text import count
from fabrepro.plan.cell import Cell, full_label
from fabrepro.plan.scope import groups
from fabrepro.report.blocks import Table
from fabrepro.run.kinds import layout_of
from fabrepro.study.claim import Claim
from fabrepro.study.units import show
from fabrepro.workloads.base import Metric

CONTRADICT = "contradict"
OPPOSITE = "opposite, on other cells"
# A gap is called wide if one value is at least this many times the other.
WIDE_FACTOR = 1.5
_MAX_GAPS_IN_TABLE = 6
_MAX_GAPS_IN_HEADLINE = 3


@dataclass(frozen=True)
class SharedClaim:
    """One version of a claim, with its verdict in each record that has it."""

    # This is the claim's id. If it has several versions, the name also says which records have this one.
    name: str
    verdicts: Mapping[Entry, JudgedClaim]
    agreement: str

    @property
    def claim(self) -> Claim:
        """Return the claim as the first of the records words it."""
        return next(iter(self.verdicts.values())).result.claim

    @property
    def is_unanimous(self) -> bool:
        """Return whether all the records give the same verdict."""
        return len({judged.result.verdict for judged in self.verdicts.values()}) == 1

    @property
    def decisions(self) -> int:
        """Count the records whose verdict is anything but undecided."""
        return sum(judged.result.verdict != "undecided" for judged in self.verdicts.values())


@dataclass(frozen=True)
class Gap:
    """The distance between two records in one metric and cell, even if there are too few repeats to test."""

    reference: Entry
    other: Entry
    metric: Metric
    cell: Cell
    samples: Samples
    finding: str

    @property
    def values(self) -> tuple[float, float]:
        """Return the typical values of the reference and of the other record."""
        return self.samples.typical(self.samples.reference), self.samples.typical(self.samples.other)

    @property
    def factor(self) -> float:
        """Return the larger magnitude divided by the smaller, so that a halving ranks with a doubling."""
        old, new = self.values
        low, high = sorted((abs(old), abs(new)))
        if self.metric.kind == "number" and not low and high >= 1:
            # Otherwise one retransmission against none would outrank everything.
            return high
        if old == new:
            return 1.0
        return high / low if low and old * new > 0 else math.inf

    @property
    def size(self) -> str:
        """Say how the later record's value compares, as in "74 times higher" or "3% lower"."""
        old, new = self.values
        direction = "higher" if new > old else "lower"
        if old == new:
            return "equal"
        if old <= 0 or new <= 0:
            return f"{show(abs(new - old), self.metric.kind, 3).replace('%', ' points')} {direction}"
        if self.factor >= 2:
            return f"{show(self.factor, 'number', 2)} times {direction}"
        return f"{show(abs(new / old - 1), 'fraction', 2)} {direction}"


@dataclass(frozen=True)
class Comparison:
    """The results of comparing some records, before they are laid out as a report."""

    entries: Sequence[Entry]
    claims: Sequence[SharedClaim]
    contrasts: Sequence[Contrast]
    warnings: Sequence[str]
    # Records can share cells and still have no contrast, as two pipelines do.
    share_cells: bool
    gaps: Sequence[Gap]


def compare(entries: Sequence[Entry]) -> Comparison:
    """Compare the claims and the cells of records that have been judged."""
    claims, matches = list(_shared_claims(entries)), matching.match_all(entries)
    warnings = [
        *_independence_warnings(entries, matches),
        *_claim_warnings(claims),
        *_cell_warnings(entries, matches),
        *_offload_warnings(entries, matches),
    ]
    for entry in entries:
        warnings += [f"{entry.letter}: {text}" for text in layout_of(entry.findings).warnings(entry.findings)]
    contrasts = matching.find_contrasts(entries, matches)
    gaps = _find_gaps(entries, matches, contrasts)
    return Comparison(entries, claims, contrasts, warnings, any(matches.values()), gaps)


def describe_gaps(gaps: Sequence[Gap]) -> str:
    """Name the largest gap of each metric that has a wide one, or else the largest of all."""
    if not gaps:
        return ""
    wide = [gap for gap in gaps if gap.factor >= WIDE_FACTOR]
    if not wide:
        if gaps[0].factor == 1:
            return "The typical values are equal in every shared cell."
        return f"The largest difference: {_describe_gap(gaps[0])}."
    cells = count(len({gap.cell for gap in wide}), "shared cell")
    largest = "; ".join(_describe_gap(group[0]) for group in _by_metric(wide)[:_MAX_GAPS_IN_HEADLINE])
    opening = f"The records differ by a factor of {WIDE_FACTOR:g} or more in {cells}."
    return f"{opening} The largest differences: {largest}."


def gaps_table(gaps: Sequence[Gap]) -> Table:
    """List the largest gaps. The metrics take turns, so that one cannot fill the list."""
    unequal = [gap for gap in gaps if gap.values[0] != gap.values[1]]
    in_turns = [gap for turn in zip_longest(*_by_metric(unequal)) for gap in turn if gap]
    chosen = {id(gap) for gap in in_turns[:_MAX_GAPS_IN_TABLE]}
    rows = [
        [
            gap.metric.title,
            full_label(gap.cell),
            f"{gap.other.letter} is {gap.size} than {gap.reference.letter}",
            " against ".join(show(value, gap.metric.kind, 3) for value in reversed(gap.values)),
            f"{len(gap.samples.other)} and {len(gap.samples.reference)}",
            gap.finding,
        ]
        for gap in unequal
        if id(gap) in chosen
    ]
    return Table(["Largest differences", "Cell", "Size", "Typical values", "Runs", "Finding"], rows)


def _shared_claims(entries: Sequence[Entry]) -> Iterator[SharedClaim]:
    """Group the records' claims by their id, and then by their version."""
    by_id: dict[str, dict[Hashable, dict[Entry, JudgedClaim]]] = {}
    for entry in entries:
        for judged in entry.findings.claims:
            claim = judged.result.claim
            by_id.setdefault(claim.id, {}).setdefault(_version_of(entry, claim), {})[entry] = judged
    for claim_id, versions in by_id.items():
        for verdicts in versions.values():
            name = f"{claim_id} (as in {letters(list(verdicts))})" if len(versions) > 1 else claim_id
            yield SharedClaim(name, verdicts, _agreement(verdicts))


def _version_of(entry: Entry, claim: Claim) -> Hashable:
    """Return what decides a claim's verdict. A claim that is only reworded is the same version."""
    tests = frozenset(
        (test.where.text if test.where else "", _hashable(test.measure.model_dump()), test.expect, test.share)
        for test in claim.tests
    )
    uses_code = any(test.measure.function for test in claim.tests)
    return tests, entry.manifest.study.analysis if uses_code else None


def _hashable(fields: Mapping[str, object]) -> Hashable:
    return frozenset(
        (name, frozenset(value.items()) if isinstance(value, dict) else value)
        for name, value in fields.items()
    )


def _tested_set_ups(entry: Entry, claim: Claim) -> Hashable:
    plan = entry.findings.plan
    tested = (group for test in claim.tests for group in groups(test, plan.cells, plan.known_names))
    return frozenset(matching.set_up_of(cell) for group in tested for cell in group.members)


def _agreement(verdicts: Mapping[Entry, JudgedClaim]) -> str:
    """Say in a few words whether the verdicts conflict, given the cells on which each was reached."""
    if len(verdicts) == 1:
        return f"only in {letters(list(verdicts))}"
    scopes: dict[str, set[Hashable]] = {}
    for entry, judged in verdicts.items():
        scopes.setdefault(judged.result.verdict, set()).add(_tested_set_ups(entry, judged.result.claim))
    if scopes.get("supported", set()) & scopes.get("not supported", set()):
        return CONTRADICT
    # What holds on some cells, or on a stand-in, may fail on others without either record being wrong.
    if "not supported" in scopes and scopes.keys() & {"supported", "partially supported"}:
        return OPPOSITE
    if scopes.keys() == {"undecided"}:
        return "undecided in all"
    if len(scopes) > 1:
        return "no contradiction"
    [distinct_scopes] = scopes.values()
    return "agree" if len(distinct_scopes) == 1 else "agree, on other cells"


def _find_gaps(entries: Sequence[Entry], matches: Matches, contrasts: Sequence[Contrast]) -> list[Gap]:
    """Return every tested gap, the largest first, and then the wide ones in metrics that are not tested."""
    tested = [
        Gap(contrast.reference, contrast.other, contrast.metric, cell, difference.samples, difference.finding)
        for contrast in contrasts
        for cell, difference in contrast.cells
    ]
    untested = [gap for gap in _untested_gaps(entries, matches, contrasts) if _is_notable(gap)]
    return [gap for gaps in (tested, untested) for gap in sorted(gaps, key=lambda gap: -gap.factor)]


def _untested_gaps(
    entries: Sequence[Entry], matches: Matches, contrasts: Sequence[Contrast]
) -> Iterator[Gap]:
    tested = {(contrast.other, contrast.metric.name) for contrast in contrasts}
    for other in entries:
        if reference := reference_of(other, matches):
            for metric in reference.findings.metrics.values():
                if (other, metric.name) not in tested:
                    by_cell = matching.samples_of(reference, other, matches[reference, other], metric)
                    for cell, samples in by_cell.items():
                        yield Gap(reference, other, metric, cell, samples, "not tested")


def _is_notable(gap: Gap) -> bool:
    """Return whether a gap is more than noise. Small fractions, short times and counts vary manyfold."""
    old, new = gap.values
    first, second = gap.samples.reference, gap.samples.other
    overlaps = min(first) <= max(second) and min(second) <= max(first)
    min_difference = {"fraction": 0.05, "time": 0.001}.get(gap.metric.kind, 0)
    return not overlaps and gap.factor >= WIDE_FACTOR and abs(new - old) >= min_difference


def _describe_gap(gap: Gap) -> str:
    old, new = (show(value, gap.metric.kind, 3) for value in gap.values)
    text = f"{gap.other.letter} has {gap.size} {gap.metric.title} than {gap.reference.letter}"
    if gap.cell.values:
        text += f" at {full_label(gap.cell)}"
    return f"{text} ({new} against {old})"


def _by_metric(gaps: Sequence[Gap]) -> list[list[Gap]]:
    by_name: dict[str, list[Gap]] = {}
    for gap in gaps:
        by_name.setdefault(gap.metric.name, []).append(gap)
    return list(by_name.values())


def _independence_warnings(entries: Sequence[Entry], matches: Matches) -> Iterator[str]:
    """Warn about records that have the same runs, or the same random noise, as an earlier record."""
    for index, later in enumerate(entries):
        same = {entry: sum(match.same_runs for match in matches[entry, later]) for entry in entries[:index]}
        if earlier := next((entry for entry, cells in same.items() if cells), None):
            reason = "One is a copy of the other"
            if _share_a_lab_seed(earlier, later):
                reason = f"Both are lab records with the seed {later.manifest.seed}"
            yield (
                f"{earlier.letter} and {later.letter} hold the same runs in {same[earlier]:,} of"
                f" {count(len(matches[earlier, later]), 'shared cell')}. {reason}, so their agreement is not"
                " an independent confirmation."
            )
        elif earlier := next((entry for entry in same if _share_noise(entry, later, matches)), None):
            yield (
                f"{earlier.letter} and {later.letter} are lab records with the same seed. The intervals"
                " assume independent runs, but these are not. Make one of them again with another --seed."
            )


def _share_noise(earlier: Entry, later: Entry, matches: Matches) -> bool:
    # A run's own seed comes from the record's seed and from its cell's id.
    share_an_id = any(match.reference.id == match.other.id for match in matches[earlier, later])
    return share_an_id and _share_a_lab_seed(earlier, later)


def _share_a_lab_seed(earlier: Entry, later: Entry) -> bool:
    first, second = earlier.manifest, later.manifest
    return first.backend_info.is_virtual and (first.backend, first.seed) == (second.backend, second.seed)


def _claim_warnings(claims: Sequence[SharedClaim]) -> Iterator[str]:
    for claim_id in dict.fromkeys(shared.claim.id for shared in claims):
        versions = [letters(list(shared.verdicts)) for shared in claims if shared.claim.id == claim_id]
        if len(versions) > 1:
            yield (
                f"The claim {claim_id} is not the same claim in {' as in '.join(versions)}: its test differs."
                " Each version is listed separately."
            )


def _cell_warnings(entries: Sequence[Entry], matches: Matches) -> Iterator[str]:
    """Warn about cells that only one record has, and so are not compared."""
    if len({entry.manifest.profile for entry in entries}) > 1:
        profiles = "; ".join(f"{entry.letter}: {entry.manifest.profile or 'none'}" for entry in entries)
        yield f"The profiles differ ({profiles}). Only cells with the same set-up are compared."
    for index, entry in enumerate(entries[1:], 1):
        reference = reference_of(entry, matches)
        if not reference:
            earlier = letters(entries[:index])
            yield f"{entry.letter} shares no cell with {earlier}: they have no valid runs of the same set-up."
            continue
        shared, unmatched = len(matches[reference, entry]), []
        for side in (reference, entry):
            measured = sum(1 for evidence in side.findings.evidence.values() if evidence.by_repeat)
            if measured != shared:
                unmatched.append(f"{count(measured - shared, 'cell')} only in {side.letter}")
        if unmatched:
            overlap = f"{reference.letter} and {entry.letter} share {count(shared, 'cell')}."
            yield f"{overlap} Not compared: {' and '.join(unmatched)}."


def _offload_warnings(entries: Sequence[Entry], matches: Matches) -> Iterator[str]:
    """Warn if measured cells ran in different offload modes. An imported table does not give its mode."""
    modes = {
        entry: {run.cell.id: run.stored.job.topology.offload for run in entry.findings.runs if run.is_valid}
        for entry in entries
        if not entry.manifest.imported
    }
    for entry in modes:
        reference = reference_of(entry, matches)
        if reference and reference in modes:
            ours, theirs, shared = modes[reference], modes[entry], matches[reference, entry]
            if cells := sum(ours[match.reference.id] != theirs[match.other.id] for match in shared):
                yield (
                    f"{reference.letter} and {entry.letter} differ in segmentation offload in"
                    f" {count(cells, 'shared cell')}, which can itself change the results."
                )
