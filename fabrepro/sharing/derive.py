"""A record's tables and verdicts, made again from its raw files with no network, and away from the record."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path

from fabrepro.claims.findings import Findings
from fabrepro.plan.plan import Plan
from fabrepro.record.assessment import read_assessment
from fabrepro.record.contents import Contents, read_contents
from fabrepro.record.manifest import Manifest
from fabrepro.record.published import kept_published
from fabrepro.record.store import Record
from fabrepro.record.tables import USUAL_ROWS
from fabrepro.report.build import Stamp
from fabrepro.report.layout import Extent
from fabrepro.run.kinds import judge
from fabrepro.study.analysis import Functions
from fabrepro.study.load import functions_used
from fabrepro.study.model import Study


# MERGED: What a verification has found.
@dataclass
class Checks:
    passed: list[str] = field(default_factory=list)
    differences: list[str] = field(default_factory=list)
    # These were asked for and could not be checked, so the verification fails.
    unchecked: list[str] = field(default_factory=list)
    # These cannot be made again with this code or these libraries, which is no fault of the record.
    not_comparable: list[str] = field(default_factory=list)
    # These say what the rules have changed since the record was judged.
    changed: list[str] = field(default_factory=list)
    # Under changed rules, each row has a claim, its stored verdict and today's.
    verdicts: list[list[str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    lacks_consent: bool = False

    def add(self, found: list[str], otherwise: str) -> None:
        if found:
            self.differences += found
        else:
            self.passed.append(otherwise)


def first(found: Iterable[str], most: int = 5) -> Iterator[str]:
    """Yield the first few findings, and then the number of the others."""
    rest = iter(found)
    yield from islice(rest, most)
    if more := sum(1 for _ in rest):
        yield f"and {more:,} more"


def in_file(name: str, found: Iterable[str]) -> list[str]:
    return [f"{name}: {each}" for each in first(found)]


@dataclass(frozen=True)
class Derived:
    findings: Findings
    # The ids of the claims that take a function which was not run. Their verdicts here mean nothing.
    unjudged: Sequence[str]
    # This says whether the report takes any function that was not run.
    lacks_functions: bool

    @property
    def contents(self) -> Contents:
        return Contents(list(self.findings.runs), list(self.findings.notes))


def derive(
    record: Record, manifest: Manifest, plan: Plan, functions: Functions | None, stamp: Stamp | None = None
) -> Derived:
    """Judge the raw files anew. `functions` is None where the study's code may not run."""
    study, unjudged = plan.source.study, []
    lacks_functions = functions is None and (judges_with_code(study) or draws_with_code(study))
    if functions is None:
        functions = dict.fromkeys(functions_used(study), lambda _: math.nan)
        unjudged = [claim.id for claim in study.claims if any(test.measure.function for test in claim.tests)]
    contents, data_sets = read_contents(record, manifest, plan), kept_published(record, plan)
    # The stored report says why a download failed, which the raw files cannot tell.
    for index, why in enumerate(stamp.unavailable[: len(data_sets)] if stamp else ()):
        if why and data_sets[index].missing:
            data_sets[index] = replace(data_sets[index], missing=why)
    findings = replace(
        judge(manifest, plan, contents, data_sets, functions), assessment=read_assessment(record)
    )
    return Derived(findings, unjudged, lacks_functions)


def judges_with_code(study: Study) -> bool:
    return any(test.measure.function for claim in study.claims for test in claim.tests)


def draws_with_code(study: Study) -> bool:
    return bool(study.models) or any(figure.function for figure in study.figures)


def extent_of(folder: Path, stamp: Stamp | None) -> Extent:
    """Return the extent of the report that a record has."""
    if stamp:
        return stamp.extent
    return "all series" if _has_all_series(folder) else "usual"


def _has_all_series(folder: Path) -> bool:
    """Whether series.csv goes on with another run after its usual length, as `--all-series` has it."""
    if not (folder / "series.csv").is_file():
        return False
    with (folder / "series.csv").open("rb") as lines:
        keys = (line.partition(b",")[0] for number, line in enumerate(lines) if number >= USUAL_ROWS)
        last = next(keys, b"")
        return any(key != last for key in keys)
