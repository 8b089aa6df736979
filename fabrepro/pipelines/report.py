"""A pipeline's report, in order, and its results for programs."""

from __future__ import annotations

import csv
import shlex
import statistics
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import cast

from fabrepro.claims.findings import Findings, Judged
from fabrepro.claims.reasons import show_value
from fabrepro.core.table import as_csv
from fabrepro.core.text import count
from fabrepro.pipelines import figures
from fabrepro.pipelines import figures as plot
from fabrepro.pipelines.data import shortfall
from fabrepro.pipelines.plan import PipelinePlan
from fabrepro.pipelines.stages import REFUSED, StageCell
from fabrepro.pipelines.verdicts import Results
from fabrepro.record.evidence import Run
from fabrepro.record.store import Record
from fabrepro.report.blocks import Block, Code, Folded, Heading, Items, Link, Paragraph, Table, capital
from fabrepro.report.figures import Gallery
from fabrepro.report.layout import Extent, Layout
from fabrepro.report.sections import assessment, provenance, summary
from fabrepro.report.sections.claims import ESTIMATE, opening
from fabrepro.report.sections.summary import anchor
from fabrepro.study.claim import words
from fabrepro.study.pipeline import Data, Result, Stock
from fabrepro.study.units import about, show
from fabrepro.testbed.job import Command


def state(results: Results, cell: StageCell) -> str:
    if not (run := results.last_run(cell)):
        return "skipped" if results.plan.why_skipped(cell) else "not run"
    return (
        "done"
        if run.is_valid
        else "refused"
        if run.judgement.reason.startswith(REFUSED)
        else run.judgement.status
    )


def evidence(findings: Findings, results: Results) -> str:
    cells, manifest = results.plan.cells, findings.manifest
    done = [cell for cell in cells if state(results, cell) == "done"]
    profile = f" under the profile '{manifest.profile}'" * bool(manifest.profile)
    skipped = [cell.name for cell in cells if state(results, cell) == "skipped"]
    text = f"{len(done)} of {len(cells)} stages were computed{profile}, {manifest.where}."
    return text + f" Skipped: {', '.join(skipped)}." * bool(skipped)


def _about_the_stages(results: Results) -> Iterator[str]:
    plan = results.plan
    if simulated := sum(cell.is_simulated for cell in plan.cells):
        some = f" of {simulated} stages" * (simulated < len(plan.cells))
        yield f"The data{some} is simulated. It checks the machinery, and supports no claim."
    if left := [cell for cell in plan.cells if state(results, cell) not in ("done", "skipped")]:
        listed = ", ".join(f"{cell.name} ({state(results, cell)})" for cell in left)
        yield f"Unfinished, so verdicts may change: {listed}."
    yield from dict.fromkeys(text for cell in plan.cells for text in _doubts(results, cell))


def _doubts(results: Results, cell: StageCell) -> Iterator[str]:
    if not (own := results.account(cell)):
        return
    if (run := results.last_run(cell)) and run.judgement.reason:
        yield f"The stage {cell.name} says that {run.judgement.reason.rstrip('.')}."
    for program in results.plan.pipeline.environment_of(cell.settings).programs:
        if program.version and (used := own.versions.get(program.name)) != program.version:
            yield f"The study pins {program.name} {program.version}, and the machine had {used}."
    yield from (f"{capital(text)}." for text in results.clashes(cell))


# MERGED: The inventory: the data that the paper used, against what there was.
_STATES = {"there": "there", "listed": "there", "to download": "not fetched", "absent": "absent"}


def _data_blocks(plan: PipelinePlan) -> Iterator[Block]:
    used = {
        name: data for name, data in plan.pipeline.data.items() if any(name in c.needs for c in plan.cells)
    }
    if not used:
        return
    yield Heading(2, "Data")
    rows = [
        [
            capital(data.label) + " (simulated)" * data.simulated,
            data.geo or data.credit or data.repository or data.url or "",
            _of_the_paper(data),
            _state(data, plan.stock[name]),
            ", ".join(
                cell.name for cell in plan.cells if name in map(str.lower, cell.settings.inputs.values())
            ),
        ]
        for name, data in used.items()
    ]
    yield Table(["Data set", "From", "The paper used", "Here", "Read by"], rows)
    ways = [plan.lacking.get(name, "") for name in used]
    ways += [
        d.paper.rest
        for name, d in used.items()
        if plan.stock[name].samples and shortfall(d, plan.stock[name])
    ]
    if any(ways):
        yield Items(list(dict.fromkeys(filter(None, ways))))
    pins = [
        [name, data.commit or "", data.path or "", plan.stock[name].sha256] for name, data in used.items()
    ]
    yield Folded("Commits and checksums", [Table(["Data set", "Commit", "Path", "SHA-256"], pins)])


def _of_the_paper(data: Data) -> str:
    groups = ", ".join(group.label or group.name for group in data.paper.groups)
    return " of ".join(filter(None, [f"{data.paper.samples} samples" * bool(data.paper.samples), groups]))


def _state(data: Data, stock: Stock) -> str:
    has = stock.samples and (shortfall(data, stock) or f"{stock.samples} samples")
    size = stock.size_bytes and show(stock.size_bytes, "size", 2)
    return "; ".join(str(part) for part in (_STATES[stock.state], size, has) if part)


# MERGED: The pipeline's figures beside the paper's and an earlier reproduction's.
UNEXPLAINED = "unexplained"


def spread(results: Results, name: str) -> str:
    cell, values = results.plan.stage_of(name), results.sample(name).values
    if not values:
        return "not computed"
    kind = cell.settings.results[name].unit
    mean, least, most = (
        show(value, kind, 3) for value in (statistics.fmean(values), min(values), max(values))
    )
    over = count(len(values), "seed" if results.plan.is_over_seeds(name) else "repeat")
    if len(values) == 1:
        return mean
    return f"{mean} (in all {over})" if least == most else f"{mean} ({least} to {most} in {over})"


def _comparison_rows(results: Results) -> list[dict[str, object]]:
    """The rows of comparison.csv. Simulated data is compared with nothing."""
    rows: list[dict[str, object]] = []
    for cell in (cell for cell in results.plan.cells if not cell.is_simulated):
        for name, result in cell.settings.results.items():
            if result.paper is not None or result.rerun:
                values = results.sample(name).values
                mean = statistics.fmean(values) if values else None
                rows.append(
                    {
                        "stage": cell.name,
                        "result": name,
                        "measured_mean": mean,
                        "published": result.paper,
                        "rerun": result.rerun,
                        "difference": _difference(result, mean),
                    }
                )
    return rows


def _difference(result: Result, mean: float | None) -> str:
    if mean is None or result.paper is None:
        return ""
    if abs(mean - result.paper) <= result.within * abs(result.paper):
        return f"within {show(result.within, 'fraction')}" if mean != result.paper else "none"
    return result.differs or UNEXPLAINED


def _published_blocks(results: Results) -> Iterator[Block]:
    if not (found := _comparison_rows(results)):
        return
    pipeline, notes, rows = results.plan.pipeline, list[str](), []
    for row in found:
        name, difference = str(row["result"]), str(row["difference"])
        result = results.plan.stage_of(name).settings.results[name]
        if difference and difference == result.differs:
            notes += [difference] * (difference not in notes)
            difference = f"note {notes.index(difference) + 1}"
        paper = "" if result.paper is None else show(result.paper, result.unit, 4)
        rows.append([result.label or name, spread(results, name), paper, result.rerun, difference])
    yield Heading(2, "Against the published figures")
    sources = f" Published: {pipeline.paper}" * bool(pipeline.paper) + f" Rerun: {pipeline.rerun}" * bool(
        pipeline.rerun
    )
    yield Paragraph(
        f"Ours is the arithmetic mean, with the range. The other figures are quoted by the study.{sources}"
    )
    header = ["Result", "Ours", "Published", "Rerun", "Difference"]
    columns = [index for index in range(len(header)) if any(row[index] for row in rows)]
    yield Table([header[i] for i in columns], [[row[i] for i in columns] for row in rows])
    if notes:
        yield Paragraph("The study's notes, which were written for its default run:")
        yield Items([f"Note {number}. {text}" for number, text in enumerate(notes, 1)])


# MERGED: The stage graph, and what each stage gave: its figures, tables, results and versions.
_MAX_ROWS, _MAX_ROWS_IN_VIEW, _MAX_COLUMNS = 60, 16, 12


def graph(results: Results, gallery: Gallery) -> Iterator[Block]:
    cells = results.plan.cells
    yield Heading(2, "Stages")
    yield gallery.add(
        "stages", plot.draw_stage_graph(cells, {cell.name: state(results, cell) for cell in cells})
    )
    rows: list[list[str | Link]] = []
    for cell in cells:
        run = results.last_run(cell)
        name = Link(cell.name, f"stage-{cell.name}") if run and run.is_valid else cell.name
        rows.append([name, cell.settings.says, state(results, cell), results.why_no_run(cell) or _spent(run)])
    yield Table(["Stage", "Does", "State", "Time and memory, or why not"], rows)


def outputs(results: Results, gallery: Gallery) -> Iterator[Block]:
    for cell in results.plan.cells:
        if (run := results.last_run(cell)) and run.is_valid and run.folder:
            yield Heading(2, f"Stage {cell.name}", f"stage-{cell.name}")
            yield from _outputs(results, cell, run, run.folder, gallery)


def _spent(run: Run | None) -> str:
    spent = run.judgement.metrics if run else {}
    return f"{about(spent.get('cpu_s') or 0)} of CPU, {(spent.get('peak_memory_bytes') or 0) / 1e6:,.0f} MB"


def _outputs(results: Results, cell: StageCell, run: Run, folder: Path, gallery: Gallery) -> Iterator[Block]:
    stage, label = cell.settings, "Simulated data. " * cell.is_simulated
    if stage.says:
        yield Paragraph(capital(stage.says).rstrip(".") + ".")
    for name, caption in stage.figures.items():
        if picture := gallery.take(f"{cell.name}-{name}", folder / name, label + caption):
            yield picture
    for name, caption in stage.tables.items():
        if rows := _table(folder / name):
            cut = f" These are its first rows; {name} has all." * (len(rows) > _MAX_ROWS)
            about_it, table = label + caption + cut, Table(rows[0], rows[1:_MAX_ROWS])
            if len(rows) > _MAX_ROWS_IN_VIEW:
                yield Folded(about_it, [table])
            else:
                yield from (Paragraph(about_it, tone="aside"), table)
    if stage.results:
        rows = [[name, result.label, spread(results, name)] for name, result in stage.results.items()]
        yield Folded(label + count(len(rows), "result"), [Table(["Result", "Is", "Mean (range)"], rows)])
    own = results.account(cell)
    assert own
    commands = [shlex.join(step.argv) for step in run.stored.job.steps if isinstance(step, Command)]
    facts = [
        ["logs and outputs", f"runs/{folder.name}"],
        *([name, f"from {given}"] for name, given in stage.inputs.items()),
        *([name, str(value)] for name, value in stage.params.items()),
        ["versions", ", ".join(f"{name} {version}" for name, version in own.versions.items())],
    ]
    yield Folded(
        "Commands, inputs, parameters and versions",
        [Code("\n".join(dict.fromkeys(commands))), Table(["What", "Value"], facts)],
    )


def _table(file: Path) -> list[list[str]]:
    try:
        with file.open(newline="", encoding="utf-8-sig", errors="replace") as stream:
            return [row[:_MAX_COLUMNS] for row in islice(filter(None, csv.reader(stream)), _MAX_ROWS + 1)]
    except (OSError, csv.Error):
        return []


# MERGED: Each claim on a pipeline: its verdict and reason, and the repeats of each result that it tests.
def _claim_blocks(findings: Findings, results: Results, gallery: Gallery) -> Iterator[Block]:
    if findings.claims:
        yield Heading(2, "Claims")
    for number, judged in enumerate(findings.claims, 1):
        yield from opening(number, judged)
        tests = judged.result.tests
        yield from _claim_tables(findings, results, judged)
        if drawn := [test for test in tests if test.decision and test.samples[0].values]:
            yield gallery.add(anchor(judged), figures.draw_repeats(drawn))


def _claim_tables(findings: Findings, results: Results, judged: Judged) -> list[Table]:
    rows = [
        [
            str(index),
            f"{test.test.measure.subject}: {findings.metrics[test.test.measure.subject].label}",
            results.plan.stage_of(test.test.measure.subject).name,
            words(test.test.expect),
            "untested" if test.untested_for else show_value(test),
            test.decision.finding if test.decision else "",
        ]
        for index, test in enumerate(judged.result.tests, 1)
    ]
    return [Table(["Test", "Result", "Stage", "Expected", ESTIMATE, "Finding"], rows)] if rows else []


def _sections(findings: Findings, results: Results, gallery: Gallery) -> Iterator[Block]:
    yield from assessment.blocks(findings)
    yield from _data_blocks(results.plan)
    yield from graph(results, gallery)
    yield from _claim_blocks(findings, results, gallery)
    yield from _published_blocks(results)
    yield from outputs(results, gallery)
    if deviations := findings.plan.source.study.deviations:
        yield from (Heading(2, "Deviations"), Items(deviations))
    yield from assessment.model_use(findings)
    yield from provenance.blocks(findings, shows_commands=False)


def _tables(results: Results) -> dict[str, str | None]:
    """By file. None is for one that the record must not have."""
    rows = [
        {"stage": cell.name, "result": name, "repeat": repeat, "value": value}
        | {"over": "seeds" if results.plan.is_over_seeds(name) else "repeats", "origin": cell.origin}
        for cell in results.plan.cells
        for name in cell.settings.results
        for repeat, value in results.values(name).items()
    ]
    compared = _comparison_rows(results)
    return {
        "results.csv": as_csv(["stage", "result", "repeat", "value", "over", "origin"], rows),
        "comparison.csv": as_csv(list(compared[0]), compared) if compared else None,
    }


class PipelineLayout(Layout):
    """This is the report of a pipeline."""

    def write_tables(self, record: Record, findings: Findings, extent: Extent) -> int:
        """Write results.csv and, if the study has published figures, comparison.csv."""
        for name, text in _tables(_results_of(findings)).items():
            if text is not None:
                record.write(name, text)
        return 0

    def sections(
        self, findings: Findings, gallery: Gallery, extent: Extent, runs_in_series: int
    ) -> list[Block]:
        """Return the whole report."""
        return [*self.summary(findings), *_sections(findings, _results_of(findings), gallery)]

    def summary(self, findings: Findings) -> Iterator[Block]:
        """Yield the first screen. Stand-ins differ from claim to claim, so only the reasons name them."""
        computed = evidence(findings, _results_of(findings))
        return summary.blocks(findings, computed, self.warnings(findings), names_the_test=True)

    def warnings(self, findings: Findings) -> list[str]:
        """Return the warnings about the stages, and those about the record."""
        return [*_about_the_stages(_results_of(findings)), *summary.about_the_record(findings)]

    def claim_tables(self, findings: Findings, judged: Judged) -> list[Table]:
        """Return one table, with a row for each of the claim's tests."""
        return _claim_tables(findings, _results_of(findings), judged)

    def notebook_cells(self, findings: Findings) -> list[str]:
        """Return code that shows the results, and plots the time that each stage took."""
        return ["record.results", 'record.runs.plot.barh(x="stage", y="wall_s");']


def _results_of(findings: Findings) -> Results:
    return Results(cast(PipelinePlan, findings.plan), findings.runs)
