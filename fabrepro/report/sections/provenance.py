"""What the runs were made with, and how to make them again."""

from __future__ import annotations

import shlex
from collections import Counter
from collections.abc import Iterator

from fabrepro import __version__
from fabrepro.plan.cell import label
from fabrepro.record.evidence import Run
from fabrepro.record.importing.options import TABLE, Imported
from fabrepro.report.blocks import Block, Code, Folded, Heading, Paragraph, Table
from fabrepro.report.findings import Findings
from fabrepro.testbed import congestion
from fabrepro.testbed.job import PYTHON, Command


def blocks(findings: Findings) -> Iterator[Block]:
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
    if findings.runs and not findings.results:
        run = min(findings.runs, key=lambda run: run.stored.job.key)
        summary = f"The sysctls, queues and commands of one run ({label(run.cell.values)})"
        yield Folded(summary, [Code("\n".join(_commands(run)))])
    yield from _study(findings)

    yield Heading(2, "To repeat it")
    arguments = [argument for argument in manifest.arguments if not argument.startswith("--out=")]
    repeats = sorted({len(cell.by_repeat) for cell in findings.evidence.values() if cell.by_repeat})
    # A stage is one run, with all its seeds.
    repeats = [manifest.repeats] if findings.results else repeats
    if repeats and repeats[0] != source.study.repeats_under(manifest.profile):
        arguments.append(f"--repeats={repeats[0]}")
    yield Code(shlex.join(["fabrepro", "reproduce", *arguments]))
    runnable = sum(map(findings.plan.can_run, findings.plan.cells))
    if not findings.results and (len(repeats) > 1 or 0 < len(findings.evidence) < runnable):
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
