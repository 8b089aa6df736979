"""Judge a record again from its raw files, offline and read-only, and hold the results of checking it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path

from fabrepro.claims.findings import Findings
from fabrepro.plan.plan import Plan
from fabrepro.record.assessment import read_assessment
from fabrepro.record.contents import read_contents
from fabrepro.record.manifest import Manifest
from fabrepro.record.published import stored_published
from fabrepro.record.store import Record
from fabrepro.record.tables import MAX_SERIES_ROWS
from fabrepro.report.build import Stamp
from fabrepro.report.layout import Extent
from fabrepro.run.kinds import judge
from fabrepro.study.analysis import Functions
from fabrepro.study.load import functions_used
from fabrepro.study.model import Study


@dataclass
class Checks:
    """The results of `verify`, as sentences for the user."""

    passed: list[str] = field(default_factory=list)
    differences: list[str] = field(default_factory=list)
    # These were asked for and could not be checked, so the verification fails.
    unchecked: list[str] = field(default_factory=list)
    # These cannot be made again with this code or these libraries, which is no fault of the record.
    not_comparable: list[str] = field(default_factory=list)
    # These say what the rules have changed since the record was judged.
    changed: list[str] = field(default_factory=list)
    # If the rules have changed, each row has a claim, its stored verdict and today's.
    verdicts: list[list[str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    lacks_consent: bool = False

    def add(self, differences: Iterable[str], if_none: str = "") -> None:
        """Record the differences that a check found. If there are none, record that it passed."""
        if lines := list(differences):
            self.differences += lines
        elif if_none:
            self.passed.append(if_none)


@dataclass(frozen=True)
class Derived:
    """The findings that today's code derives from a record's raw files."""

    findings: Findings
    # These claims use a function of the study that was not run, so their verdicts here mean nothing.
    unjudged: Sequence[str]
    # This is true if the report needs any function that was not run.
    lacks_functions: bool


def derive(
    record: Record, manifest: Manifest, plan: Plan, functions: Functions | None, stamp: Stamp | None = None
) -> Derived:
    """Judge the raw files again. `functions` is None if the study's code may not run."""
    study, unjudged = plan.source.study, []
    lacks_functions = functions is None and (judges_with_code(study) or draws_with_code(study))
    if functions is None:
        functions = dict.fromkeys(functions_used(study), lambda _: math.nan)
        unjudged = [claim.id for claim in study.claims if any(test.measure.function for test in claim.tests)]
    contents, data_sets = read_contents(record, manifest, plan), stored_published(record, plan)
    if stamp:
        # Only the stamp knows why a download failed, and the stored report shows that reason.
        for index, reason in enumerate(stamp.unavailable[: len(data_sets)]):
            if reason and data_sets[index].missing:
                data_sets[index] = replace(data_sets[index], missing=reason)
    findings = judge(manifest, plan, contents, data_sets, functions)
    return Derived(replace(findings, assessment=read_assessment(record)), unjudged, lacks_functions)


def judges_with_code(study: Study) -> bool:
    """Return whether any claim needs a function from the study's own code."""
    return any(test.measure.function for claim in study.claims for test in claim.tests)


def draws_with_code(study: Study) -> bool:
    """Return whether any model or figure needs a function from the study's own code."""
    return bool(study.models) or any(figure.function for figure in study.figures)


def extent_of(folder: Path, stamp: Stamp | None) -> Extent:
    """Return the extent with which a record's report was made."""
    if stamp:
        return stamp.extent
    if not (folder / "series.csv").is_file():
        return "usual"
    # Only with --all-series does series.csv start another run after its usual number of rows.
    with (folder / "series.csv").open("rb") as lines:
        keys = (line.partition(b",")[0] for line in islice(lines, MAX_SERIES_ROWS, None))
        last_usual = next(keys, b"")
        return "all series" if any(key != last_usual for key in keys) else "usual"


def first_few(lines: Iterable[str], limit: int = 5) -> Iterator[str]:
    """Yield the first few lines, and then the number of the others."""
    rest = iter(lines)
    yield from islice(rest, limit)
    if more := sum(1 for _ in rest):
        yield f"and {more:,} more"


def in_file(name: str, problems: Iterable[str]) -> list[str]:
    """Return the first few problems of a file, each preceded by the file's name."""
    return [f"{name}: {problem}" for problem in first_few(problems)]
