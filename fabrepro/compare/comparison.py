"""Everything that a comparison says, before any of it is laid out."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest

from fabrepro.claims.findings import Judged
from fabrepro.compare.differences import Samples
from fabrepro.compare.pairs import (
    Contrast,
    Entry,
    Matches,
    contrasts,
    letters,
    match_all,
    reference_of,
    samples_of,
    set_up,
)
from fabrepro.core.text import count
from fabrepro.plan.cell import Cell, full_label
from fabrepro.plan.scope import groups
from fabrepro.report.blocks import Table
from fabrepro.run.kinds import layout_of
from fabrepro.study.claim import Claim
from fabrepro.study.units import show
from fabrepro.workloads.base import Metric

# MERGED: Each claim across the records, and whether their verdicts conflict.
CONTRADICT = "contradict"
OPPOSITE = "opposite, on other cells"


@dataclass(frozen=True)
class SharedClaim:
    # Its id, with the records that have this version of it if there are several.
    name: str
    verdicts: Mapping[Entry, Judged]
    agreement: str

    @property
    def claim(self) -> Claim:
        return next(iter(self.verdicts.values())).result.claim


def shared_claims(entries: Sequence[Entry]) -> list[SharedClaim]:
    by_id: dict[str, dict[Hashable, dict[Entry, Judged]]] = {}
    for entry in entries:
        for judged in entry.findings.claims:
            claim = judged.result.claim
            by_id.setdefault(claim.id, {}).setdefault(_test(entry, claim), {})[entry] = judged
    return [
        SharedClaim(name + f" (as in {letters(list(found))})" * (len(versions) > 1), found, _agreement(found))
        for name, versions in by_id.items()
        for found in versions.values()
    ]


def _test(entry: Entry, claim: Claim) -> Hashable:
    """What decides the verdict. A claim that is only reworded is the same claim."""
    tests = frozenset(
        (test.where.text if test.where else "", _measure(test.measure.model_dump()), test.expect, test.share)
        for test in claim.tests
    )
    coded = any(test.measure.function for test in claim.tests)
    return tests, entry.manifest.study.analysis if coded else None


def _measure(fields: Mapping[str, object]) -> Hashable:
    return frozenset((k, frozenset(v.items()) if isinstance(v, dict) else v) for k, v in fields.items())


def _scope(entry: Entry, claim: Claim) -> Hashable:
    plan = entry.findings.plan
    found = (group for test in claim.tests for group in groups(test, plan.cells, plan.known_names))
    return frozenset(set_up(cell) for group in found for cell in group.members)


def _agreement(verdicts: Mapping[Entry, Judged]) -> str:
    if len(verdicts) == 1:
        return f"only in {letters(list(verdicts))}"
    scopes: dict[str, set[Hashable]] = {}
    for entry, judged in verdicts.items():
        scopes.setdefault(judged.result.verdict, set()).add(_scope(entry, judged.result.claim))
    if scopes.get("supported", set()) & scopes.get("not supported", set()):
        return CONTRADICT
    # What holds on some cells, or on a stand-in, may fail on others without either record being wrong.
    if "not supported" in scopes and scopes.keys() & {"supported", "partially supported"}:
        return OPPOSITE
    if scopes.keys() == {"undecided"}:
        return "undecided in all"
    if len(scopes) > 1:
        return "no contradiction"
    return "agree" if len(next(iter(scopes.values()))) == 1 else "agree, on other cells"


# MERGED: Find where the records are furthest apart, whether or not the repeats suffice to call a difference.
# From this factor on, two values are called far apart.
WIDE = 1.5
MAX_ROWS = 6
MAX_NAMED = 3
NOT_TESTED = "not tested"


@dataclass(frozen=True)
class Gap:
    """One metric's typical values in one cell of two records."""

    reference: Entry
    other: Entry
    metric: Metric
    cell: Cell
    samples: Samples
    finding: str

    @property
    def values(self) -> tuple[float, float]:
        return self.samples.typical(self.samples.reference), self.samples.typical(self.samples.other)

    @property
    def factor(self) -> float:
        """Return the larger magnitude over the smaller. A halving ranks with a doubling."""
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
        way = "higher" if new > old else "lower"
        if old == new:
            return "equal"
        if old <= 0 or new <= 0:
            return f"{show(abs(new - old), self.metric.kind, 3).replace('%', ' points')} {way}"
        if self.factor >= 2:
            return f"{show(self.factor, 'number', 2)} times {way}"
        return f"{show(abs(new / old - 1), 'fraction', 2)} {way}"


def gaps(entries: Sequence[Entry], matches: Matches, contrasts: Sequence[Contrast]) -> list[Gap]:
    """Return every tested gap, the largest first, and then the wide ones in metrics that are not tested."""
    tested = [
        Gap(each.reference, each.other, each.metric, cell, difference.samples, difference.finding)
        for each in contrasts
        for cell, difference in each.cells
    ]
    others = [gap for gap in _untested(entries, matches, contrasts) if _is_notable(gap)]
    return [gap for found in (tested, others) for gap in sorted(found, key=lambda gap: -gap.factor)]


def sentence(found: Sequence[Gap]) -> str:
    """Name the largest gap of each metric that has a wide one, or else the largest of all."""
    if not found:
        return ""
    wide = [gap for gap in found if gap.factor >= WIDE]
    if not wide:
        if found[0].factor == 1:
            return "The typical values are equal in every shared cell."
        return f"The largest difference: {_described(found[0])}."
    cells = count(len({gap.cell for gap in wide}), "shared cell")
    named = "; ".join(map(_described, _first_of_each_metric(wide)[:MAX_NAMED]))
    return f"The records differ by a factor of {WIDE:g} or more in {cells}. The largest differences: {named}."


def table(found: Sequence[Gap]) -> Table:
    """List the largest gaps. The metrics take turns, so that one cannot fill the list."""
    unequal = [gap for gap in found if gap.values[0] != gap.values[1]]
    by_metric: dict[str, list[Gap]] = {}
    for gap in unequal:
        by_metric.setdefault(gap.metric.name, []).append(gap)
    chosen = {id(gap): gap for rank in zip_longest(*by_metric.values()) for gap in rank if gap}
    places = set(list(chosen)[:MAX_ROWS])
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
        if id(gap) in places
    ]
    return Table(["Largest differences", "Cell", "Size", "Typical values", "Runs", "Finding"], rows)


def _described(gap: Gap) -> str:
    old, new = (show(value, gap.metric.kind, 3) for value in gap.values)
    where = f" at {full_label(gap.cell)}" if gap.cell.values else ""
    return (
        f"{gap.other.letter} has {gap.size} {gap.metric.title} than {gap.reference.letter}{where}"
        f" ({new} against {old})"
    )


def _first_of_each_metric(found: Sequence[Gap]) -> list[Gap]:
    firsts: dict[str, Gap] = {}
    for gap in found:
        firsts.setdefault(gap.metric.name, gap)
    return list(firsts.values())


def _untested(entries: Sequence[Entry], matches: Matches, contrasts: Sequence[Contrast]) -> Iterator[Gap]:
    tested = {(each.other, each.metric.name) for each in contrasts}
    for other in entries:
        if reference := reference_of(other, matches):
            for metric in reference.findings.metrics.values():
                if (other, metric.name) not in tested:
                    found = samples_of(reference, other, matches[reference, other], metric)
                    yield from (Gap(reference, other, metric, *each, NOT_TESTED) for each in found.items())


def _is_notable(gap: Gap) -> bool:
    """Leave out what differs manyfold between any two runs: small shares and waits, and erratic counts."""
    old, new = gap.values
    first, second = gap.samples.reference, gap.samples.other
    if min(first) <= max(second) and min(second) <= max(first):
        return False
    least = {"fraction": 0.05, "time": 0.001}.get(gap.metric.kind, 0)
    return gap.factor >= WIDE and abs(new - old) >= least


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
        *(
            f"{entry.letter}: {text}"
            for entry in entries
            for text in layout_of(entry.findings).warnings(entry.findings)
        ),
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
    first, second = one.manifest, other.manifest
    return first.backend_info.is_virtual and (first.backend, first.seed) == (second.backend, second.seed)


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
