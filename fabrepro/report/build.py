"""Make everything that is derived from a record's raw runs."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

from fabrepro.plan.plan import Plan
from fabrepro.record.assessment import read_assessment
from fabrepro.record.contents import Contents
from fabrepro.record.files import checksums_in, install
from fabrepro.record.manifest import Manifest
from fabrepro.record.published import DataSet
from fabrepro.record.series import write_series
from fabrepro.record.store import Record
from fabrepro.record.tables import write_tables
from fabrepro.report import current, html, markdown, stamp
from fabrepro.report.blocks import Block, Heading, Paragraph
from fabrepro.report.findings import Findings, find
from fabrepro.report.pipeline import build as pipeline
from fabrepro.report.plots.gallery import Gallery, open_gallery
from fabrepro.report.results import write_results
from fabrepro.report.sections import (
    assessment,
    claims,
    comparison,
    measurements,
    models,
    provenance,
    scaling,
    series,
    summary,
    testbed,
    validity,
)
from fabrepro.study.analysis import Functions

# "If changed" asks for the usual report, unless the record already has it.
Extent = stamp.Extent | Literal["if changed"]


def write_report(
    record: Record,
    manifest: Manifest,
    plan: Plan,
    contents: Contents,
    data_sets: Sequence[DataSet],
    functions: Functions,
    extent: Extent = "usual",
    commit: Callable[[], None] | None = None,
) -> Findings:
    """Judge the runs and put the derived files in the record. Files of the user's own are kept.

    `commit` is called once all the files are ready, before any of them replaces an earlier one.
    """
    if not manifest.imported:
        # `verify` makes the report again, so the order in which the runs ended must not show in it.
        contents = replace(contents, runs=sorted(contents.runs, key=lambda run: run.stored.job.key))
    findings = find(manifest, plan, contents, data_sets, functions, read_assessment(record))
    if extent == "if changed":
        if current.is_current(record, manifest):
            return findings
        extent = "usual"
    with tempfile.TemporaryDirectory(dir=record.scratch) as name:
        staged = Path(name)
        render(findings, staged, extent)
        made = stamp.new_stamp(checksums_in(staged), extent, [data.missing for data in data_sets])
        unlisted = None if stamp.read_stamp(record.folder) else stamp.unstamped_files(record.folder)
        if commit:
            commit()
        install(staged, record.folder / stamp.STAMP, made, unlisted)
    (record.folder / "figures").mkdir(exist_ok=True)
    if extent != "brief":
        current.note(record, manifest)
    return findings


def render(findings: Findings, folder: Path, extent: stamp.Extent, draws: bool = True) -> None:
    """Write every derived file into an empty folder. Unless it `draws`, the figures have only their data."""
    in_table = render_data(findings, folder, extent)
    origin = f"{findings.provenance.capitalize()}: {findings.origin}."
    with open_gallery(folder / "figures", origin, draws) as gallery:
        if results := findings.results:
            blocks = list(pipeline.blocks(findings, results, gallery))
        else:
            blocks = list(_brief(findings)) if extent == "brief" else _blocks(findings, gallery, in_table)
    (folder / "report.md").write_bytes(markdown.render(blocks).encode())
    (folder / "report.html").write_bytes(html.render(summary.title(findings), blocks).encode())


def render_data(findings: Findings, folder: Path, extent: stamp.Extent) -> int:
    """Write the tables and verdicts.json into an empty folder. Return the number of runs in series.csv."""
    staging = Record(folder)
    staging.scratch.mkdir()
    write_tables(staging, findings.plan, findings.runs)
    over_time = [] if findings.results or extent == "brief" else findings.runs
    in_table = write_series(staging, over_time, whole=extent == "all series")
    write_results(staging, findings)
    return in_table


def _brief(findings: Findings) -> Iterator[Block]:
    yield from summary.blocks(findings)
    yield Paragraph(
        "This was written in mid-sweep. The last pass adds the figures, as does fabrepro report.",
        tone="warning",
    )
    yield from [Heading(2, "Claims")] * bool(findings.claims)
    for number, judged in enumerate(findings.claims, 1):
        yield from claims.opening(number, judged)
    yield from validity.blocks(findings)
    yield from provenance.blocks(findings)


def _blocks(findings: Findings, gallery: Gallery, in_table: int) -> list[Block]:
    # First, so that the study's own figures get the names that it gave them.
    over_time, plots = series.blocks(findings, gallery, in_table), measurements.blocks(findings, gallery)
    return [
        *summary.blocks(findings),
        *assessment.blocks(findings),
        *claims.blocks(findings, gallery),
        *comparison.blocks(findings, gallery),
        *models.blocks(findings, gallery),
        *scaling.blocks(findings, gallery),
        *plots,
        *over_time,
        *testbed.blocks(findings, gallery),
        *validity.blocks(findings),
        *assessment.model_use(findings),
        *provenance.blocks(findings),
    ]
