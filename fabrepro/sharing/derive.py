"""A record's tables and verdicts, made again from its raw files with no network, and away from the record."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from fabrepro.plan.plan import Plan
from fabrepro.record.assessment import read_assessment
from fabrepro.record.contents import Contents, read_contents
from fabrepro.record.manifest import Manifest
from fabrepro.record.published import kept_published
from fabrepro.record.series import USUAL_ROWS
from fabrepro.record.store import Record
from fabrepro.report.findings import Findings, find
from fabrepro.report.stamp import Extent, Stamp
from fabrepro.study.analysis import Functions
from fabrepro.study.load import functions_used
from fabrepro.study.model import Study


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
    findings = find(manifest, plan, contents, data_sets, functions, read_assessment(record))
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
