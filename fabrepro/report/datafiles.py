"""Make the results that programs read: verdicts.json, cells.csv and comparison.csv."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterator

from fabrepro.claims.findings import Findings, JudgedClaim, cell_pairs
from fabrepro.claims.intervals import UNKNOWN, Interval
from fabrepro.claims.verdicts import TestResult
from fabrepro.core.table import as_csv
from fabrepro.plan.scope import Group
from fabrepro.record.tables import swept_columns
from fabrepro.study.units import SUFFIX


def verdicts_document(findings: Findings) -> dict[str, object]:
    """Return the content of verdicts.json, except for the version of the rules."""
    return {
        "overall": findings.overall.verdict,
        "counts": findings.overall.counts,
        "complete": findings.gap is None,
        "lacks": findings.gap.lacks if findings.gap else None,
        "to_complete": findings.gap.command if findings.gap else None,
        "origin": findings.provenance,
        "backend": findings.manifest.backend,
        "kernel": findings.kernel,
        "profile": findings.plan.profile,
        "scope": findings.plan.scope.says if findings.plan.scope else None,
        "claims": [_claim(claim) for claim in findings.claims],
        "judgements": [opinion.model_dump(exclude={"evidence"}) for opinion in findings.assessment.opinions],
    }


def group_columns(group: Group) -> dict[str, float | str]:
    """Return a group's swept values under the names of their columns in runs.csv."""
    return dict(
        (name, value) if isinstance(value, str) else (name + SUFFIX[value.kind], value.value)
        for name, value in group.values.items()
    )


def cells_csv(findings: Findings) -> str:
    """Return the text of cells.csv, which has a row for each metric of each cell that was run."""
    results = ["repeats", "failures", "metric", "mean", "estimate", "low", "high", "experiment", "origin"]
    results += ["lowest_run", "highest_run", "lab_error"]
    return as_csv([*swept_columns(findings.plan.cells), *results], _cell_rows(findings))


def comparison_csv(findings: Findings) -> str:
    """Return the text of comparison.csv, which has each measured mean beside the published one."""
    results = ["metric", "measured_mean", "published_mean", "difference_fraction", "apart", "published_by"]
    rows = [
        {
            **pair.cell.columns,
            "metric": metric.column,
            "measured_mean": pair.measured,
            "published_mean": pair.published,
            "difference_fraction": _finite(pair.difference),
            "apart": int(pair.apart),
            "published_by": f"{data.about.credit}: {data.about.label}",
        }
        for data in findings.data_sets
        for metric in findings.metrics.values()
        for pair in cell_pairs(findings.plan, findings.evidence, data, metric)
    ]
    return as_csv([*swept_columns(findings.plan.cells), *results], rows)


def _claim(judged: JudgedClaim) -> dict[str, object]:
    """Return one claim's entry in verdicts.json."""
    result = judged.result
    decision = result.deciding.decision if result.deciding else None
    return {
        "id": result.claim.id,
        "says": result.claim.says,
        "verdict": result.verdict,
        "tested": result.tested,
        "reason": str(judged.reason),
        **_interval(decision.interval if decision else UNKNOWN),
        "lean": result.lean,
        "unconfirmed": [group_columns(group) for test in result.tests for group in test.unconfirmed],
        "basis": result.claim.basis,
        "second_hand": result.claim.second_hand or None,
        "edited": bool(judged.edit),
        "published_verdict": judged.published.verdict if judged.published else None,
        "cells": [cell for number, test in enumerate(result.tests, 1) for cell in _test_cells(number, test)],
    }


def _test_cells(number: int, test: TestResult) -> Iterator[dict[str, object]]:
    """Yield the entries of verdicts.json for the cells of one test."""
    decided = test.decision.cells if test.decision else ()
    for group, sample, cell in zip(test.groups, test.samples, decided, strict=True):
        yield {
            "test": number,
            "values": group_columns(group),
            "repeats": sample.repeats,
            "finding": cell.finding,
            **_interval(cell.interval),
        }


def _interval(interval: Interval) -> dict[str, object]:
    ends = [_finite(interval.low), _finite(interval.high)]
    return {"estimate": _finite(interval.estimate), "interval": None if ends == [None, None] else ends}


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


def _cell_rows(findings: Findings) -> Iterator[dict[str, object]]:
    for cell in findings.plan.cells:
        if not (evidence := findings.evidence.get(cell.id)):
            continue
        for metric in cell.metrics:
            values = evidence.values(metric.column)
            # A cell with no valid run keeps its rows, which show its failures.
            if evidence.by_repeat and not values:
                continue
            interval = findings.measured.interval(cell, metric)
            error = findings.measured.lab_error(cell, metric)
            yield {
                **cell.columns,
                "repeats": len(values),
                "failures": evidence.failures,
                "metric": metric.column,
                "mean": statistics.fmean(values) if values else None,
                "estimate": interval.estimate,
                "low": _finite(interval.low),
                "high": _finite(interval.high),
                "experiment": cell.experiment,
                "origin": findings.provenance,
                "lowest_run": min(values, default=None),
                "highest_run": max(values, default=None),
                "lab_error": error.kind if error else None,
            }
