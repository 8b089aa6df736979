"""What the runs were made with, and how to make them again."""

from __future__ import annotations

import shlex
from collections import Counter
from collections.abc import Iterator

from fabrepro import __version__
from fabrepro.claims.findings import Findings
from fabrepro.core.text import count
from fabrepro.plan.cell import full_label, label
from fabrepro.record.evidence import Run
from fabrepro.record.manifest import TABLE, Imported
from fabrepro.report.blocks import Block, Code, Folded, Heading, Items, Paragraph, Table, table
from fabrepro.testbed import congestion
from fabrepro.testbed.job import PYTHON, Command


# MERGED: Where the runs were not what the paper did, or not what the study asked for.
def validity_blocks(findings: Findings) -> Iterator[Block]:
    if findings.manifest.imported:
        yield from _doubtful_rows(findings)
        return
    yield Heading(2, "Deviations")
    deviations = list(_deviations(findings))
    yield Items(deviations) if deviations else Paragraph("The study declares none, and no cell was skipped.")
    yield Heading(2, "Invalid runs")
    bad = [run for run in findings.runs if not run.is_valid]
    checks = "Each run's set-up was read back and checked against the study."
    if not bad:
        yield Paragraph(f"None. {checks}")
        return
    yield Paragraph(
        f"{checks} {len(bad):,} of {count(len(findings.runs), 'attempt')} did not pass, and are no part of"
        f" the evidence. {count(findings.still_invalid, 'run')} never passed."
    )
    rows = [
        [
            full_label(run.cell) + " (flagged)" * findings.evidence[run.cell.id].too_many_failures,
            str(run.stored.repeat),
            run.judgement.status,
            run.judgement.reason,
            run.stored.job.key,
        ]
        for run in sorted(bad, key=lambda run: (run.cell.id, run.stored.repeat, run.stored.attempt))
    ]
    yield from table(["Cell", "Repeat", "Status", "Reason", "Folder in runs/"], rows, 50, "runs.csv")


def _doubtful_rows(findings: Findings) -> Iterator[Block]:
    yield Heading(2, "Doubtful rows")
    is_timed = any(cell.computation for cell in findings.plan.cells)
    what = (
        "that they add up, and any final energy"
        if is_timed
        else "that none is negative, or more than the link carries"
    )
    checks = f"Only the figures themselves could be checked: {what}."
    runs = sorted(
        (run for run in findings.runs if run.judgement.reason), key=lambda run: (run.is_valid, run.line)
    )
    yield Paragraph(checks if runs else f"None. {checks}")
    rows = [[str(r.line), full_label(r.cell), r.judgement.status, r.judgement.reason] for r in runs]
    yield from table(["Line", "Cell", "Status", "Reason"], rows, 50, "runs.csv") if rows else ()


def _deviations(findings: Findings) -> Iterator[str]:
    plan = findings.plan
    if plan.profile:
        sizes = f"{count(len(plan.cells), 'cell')}, where the whole study has {len(plan.full):,}"
        yield f"The profile '{plan.profile}' was used. It has {sizes}."
    for need, how in plan.lacking.items():
        if skipped := [
            cell for cell in plan.cells if need in cell.needs and cell.id not in findings.evidence
        ]:
            experiments = ", ".join(dict.fromkeys(cell.experiment for cell in skipped))
            where = f" of {experiments}" if plan.source.study.experiments else ""
            yield f"Skipped for lack of {need}: {count(len(skipped), 'cell')}{where}. {how}"
    if cut := sum(map(plan.is_cut, plan.cells)):
        yield f"Cut: {count(cut, 'cell')}, which take up to {plan.too_large(plan.cells)}."
    yield from plan.source.study.deviations


def blocks(findings: Findings, shows_commands: bool = True) -> Iterator[Block]:
    manifest, source = findings.manifest, findings.plan.source
    yield Heading(2, "Provenance")
    if manifest.imported:
        yield from _imported(findings, manifest.imported)
        return
    if manifest.recovered:
        yield Paragraph(
            f"record.json was lost, and was made again from the study and the runs at {manifest.recovered}."
            " Whether the claims were edited before then is unknown.",
            tone="warning",
        )
    finished = [run.stored.finished for run in findings.runs] or [manifest.started]
    facts = {
        "back end": manifest.backend,
        "kernel": f"Linux {findings.kernel}",
        **manifest.hosts,
        **manifest.fixed,
        **{tool: _versions(findings, tool) for tool in manifest.versions},
        "seed": str(manifest.seed),
        "record began": manifest.started,
        "last run ended": max(finished),
        "report made by": f"fabrepro {__version__}, from record format {manifest.format_version}",
    }
    yield Table(["What", "Value"], list(facts.items()))
    if rows := _kernels(findings):
        yield Table(["Kernel", "Runs", "Of cells that need", "How BBR's version was told"], rows)
    if source.files:
        yield Folded("The study's files", [Table(["File", "SHA-256"], list(source.files.items()))])
    if findings.runs and shows_commands:
        run = min(findings.runs, key=lambda run: run.stored.job.key)
        summary = f"The sysctls, queues and commands of one run ({label(run.cell.values)})"
        yield Folded(summary, [Code("\n".join(_commands(run)))])
    yield from _study(findings)

    yield Heading(2, "To repeat it")
    arguments = [argument for argument in manifest.arguments if not argument.startswith("--out=")]
    counts = {len(cell.by_repeat) for cell in findings.evidence.values() if cell.by_repeat}
    repeats = findings.plan.repeats_made(counts)
    if repeats != source.study.repeats_under(manifest.profile):
        arguments.append(f"--repeats={repeats}")
    yield Code(shlex.join(["fabrepro", "reproduce", *arguments]))
    runnable = sum(map(findings.plan.can_run, findings.plan.cells))
    if shows_commands and (len(counts) > 1 or 0 < len(findings.evidence) < runnable):
        yield Paragraph(
            "This record's cells differ in their number of runs, which cells.csv gives. That command runs"
            " every cell equally often, and then confirms any verdict that rests on a few of them."
        )
    yield Paragraph(
        "Each run's folder in runs/ has its commands, its raw output and what was read back."
        " From those files, the command fabrepro report makes this report again.",
        tone="aside",
    )


def _study(findings: Findings) -> Iterator[Block]:
    source = findings.plan.source
    yield Folded("The study", [Code(source.text)])
    if source.analysis:
        yield Folded("Its analysis.py", [Code(source.analysis)])


def _imported(findings: Findings, imported: Imported) -> Iterator[Block]:
    facts = {
        "imported from": imported.source,
        "kernel, as the table has it": findings.kernel,
        "columns mapped": "; ".join(f"{name} from {given}" for name, given in imported.columns.items()),
        "given for every row": "; ".join(f"{name} {value}" for name, value in imported.constants.items()),
        "words replaced": "; ".join(f"{old} by {new}" for old, new in imported.words.items()),
        "columns ignored": "; ".join(imported.ignored),
        "decimal mark": imported.decimal,
        "record began": findings.manifest.started,
        "report made by": f"fabrepro {__version__}, from record format {findings.manifest.format_version}",
    }
    yield Table(["What", "Value"], [fact for fact in facts.items() if fact[1]])
    yield from _study(findings)
    yield Paragraph(
        f"{TABLE} is the table, untouched. From it, fabrepro report makes this report again.", tone="aside"
    )


def _kernels(findings: Findings) -> list[list[str]]:
    """Where there are several, or a version of BBR had to be told."""
    by_kernel: dict[str, list[Run]] = {}
    for run in findings.runs:
        by_kernel.setdefault(run.stored.kernel, []).append(run)
    rows = []
    for kernel, runs in sorted(by_kernel.items()):
        needs = {need for run in runs for need in run.cell.needs}
        told = congestion.describe(runs[0].stored.evidence) if needs.intersection(congestion.BBRS) else ""
        rows.append([kernel, f"{len(runs):,}", ", ".join(sorted(needs)), told])
    return rows if len(rows) > 1 or any(row[-1] for row in rows) else []


def _versions(findings: Findings, tool: str) -> str:
    used = Counter(run.stored.versions.get(tool, "unknown") for run in findings.runs)
    if len(used) > 1:
        return "; ".join(f"{version} in {runs:,} runs" for version, runs in used.most_common())
    return next(iter(used), findings.manifest.versions[tool])


def _commands(run: Run) -> Iterator[str]:
    job = run.stored.job
    for node, sysctls in job.sysctls.items():
        yield from (f"{node}: sysctl {name} = {value}" for name, value in sysctls.items())
    for step in (*run.stored.outcome.preparation, *job.steps):
        if isinstance(step, Command):
            yield f"{step.node or 'guest'}: {shlex.join(step.argv)}"
            # A script is in the run's run.json.
            yield from (f"    {line}" for line in step.stdin.splitlines() if step.argv[0] != PYTHON)
