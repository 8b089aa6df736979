"""The artifact appendix, with the headings that artifact evaluation committees ask for."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Sequence

from fabrepro.claims.findings import Findings, Judged
from fabrepro.claims.reasons import show_value
from fabrepro.core.errors import BadInput
from fabrepro.core.text import count
from fabrepro.plan.cell import Cell
from fabrepro.plan.plan import DEFAULT_SEED, narrowed
from fabrepro.record.evidence import Run
from fabrepro.report.blocks import Block, Code, Heading, Items, Paragraph, Table, capital
from fabrepro.report.sections.summary import badge, title
from fabrepro.run.kinds import kind_of
from fabrepro.sharing import metadata
from fabrepro.sharing.layout import (
    CHECKSUMS,
    COMPARISON,
    CRATE,
    NOTEBOOK,
    RECORD,
    REQUIREMENTS,
    RERUN,
    STUDY,
    files_in,
)
from fabrepro.study.claim import describe
from fabrepro.study.load import ANALYSIS
from fabrepro.study.units import about

_CONTENTS = {
    f"{RECORD}/report.html": "the report, to read first",
    f"{RECORD}/": "the raw results, and the tables and verdicts that were made from them",
    f"{STUDY}/": "the study, with its claims, files and code",
    NOTEBOOK: "a notebook that explores the results and reruns the study",
    f"{metadata.WHEEL}, {REQUIREMENTS}": "the tool that made this, and the versions of its libraries",
    f"{CHECKSUMS}, {CRATE}": "checksums, and citation metadata",
}


def blocks(findings: Findings, credit: metadata.Credit) -> Iterator[Block]:
    yield Heading(1, f"Artifact appendix: {title(findings)}")
    yield from [Paragraph(", ".join(credit.authors) + ".", "Authors.")] * bool(credit.authors)
    yield from abstract(findings)
    yield Table(["Path", "Holds"], list(_CONTENTS.items()))
    yield Paragraph(credit.licence or "None is given.", "Licence.")
    yield from _requirements(findings)
    yield from _set_up(findings)
    yield Heading(2, "Claims and experiments")
    if findings.assessment.opinions:
        yield Paragraph(
            "The verdicts here are computed. People's own judgements are in the report's conclusions."
        )
    if findings.manifest.backend_info.is_virtual:
        yield Paragraph("The lab makes one run on each core at a time, so more cores shorten these times.")
    profile = findings.plan.profile
    yield from _experiment(findings, f"All of the profile '{profile}'" if profile else "The whole study", "")
    for number, judged in enumerate(findings.claims, 1):
        yield from opening(number, judged)
        if judged.result.tested:
            yield from _experiment(findings, "This claim alone", findings.plan.where_for(judged.result.claim))
    if not findings.manifest.imported:
        yield Heading(2, "Comparing the results")
        yield Paragraph(f"All those commands add to one record, {RERUN}, and none repeats a finished run.")
        yield Code(f"fabrepro compare {RECORD} {RERUN} --out {COMPARISON}")


def abstract(findings: Findings) -> Iterator[Block]:
    yield Heading(2, "Abstract")
    yield Paragraph(metadata.describe(findings))
    yield Paragraph(f"{capital(findings.overall.verdict)} ({findings.overall.counts}).", "Overall.")


def opening(number: int, judged: Judged) -> Iterator[Block]:
    result = judged.result
    yield Heading(3, f"C{number}: {result.claim.says}")
    yield Paragraph(judged.reason.text, f"{capital(str(badge(judged)))}.")
    if result.tested:
        yield Items([f"Test: {describe(t.test)}. Result: {show_value(t)}." for t in result.tests])


def options(findings: Findings) -> dict[str, str | int]:
    """Those of `reproduce` that make the same cells with the same seeds, on any machines."""
    plan = findings.plan
    usual = plan.source.study.repeats_under(plan.profile)
    given: dict[str, str | int | None] = {
        "profile": plan.profile,
        "seed": plan.seed if plan.seed != DEFAULT_SEED else None,
        "repeats": _repeats(findings) if _repeats(findings) != usual else None,
    }
    return {name: value for name, value in given.items() if value is not None}


def code_of(findings: Findings) -> list[str]:
    """What a rerun executes besides fabrepro."""
    source = findings.plan.source
    has_commands, _ = findings.plan.needing_consent()
    files = list(source.files) if len(source.files) <= 5 else [count(len(source.files), "file")]
    return [*[ANALYSIS] * bool(source.analysis), *["commands in study.yaml"] * bool(has_commands), *files]


def _repeats(findings: Findings) -> int:
    """Return the number of repeats to ask for. Some cells may have been given more."""
    plan = findings.plan
    made = plan.repeats_made(len(cell.by_repeat) for cell in findings.evidence.values())
    return max(made, min(plan.source.study.repeats_under(plan.profile), plan.repeats))


def _requirements(findings: Findings) -> Iterator[Block]:
    manifest = findings.manifest
    yield Heading(2, "Requirements")
    yield Paragraph(manifest.backend_info.hardware, "Hardware.")
    yield Paragraph("Python 3.10 or later; 3.11 for FABRIC and for pipelines. This record had:", "Software.")
    facts = {"Linux": findings.kernel, **manifest.versions, **manifest.hosts, **manifest.fixed}
    yield Table(["What", "Version or kind"], [fact for fact in facts.items() if fact[1]])
    if own := [each for each in manifest.arguments if each.startswith(("--kernel-source", "--program"))]:
        yield Paragraph(
            f"It was made with {' '.join(own)}. Those are not in this package: add your own to each command.",
            tone="warning",
        )
    if data := findings.plan.outside_data():
        yield Paragraph(f"The study pins these, and this package lacks them: {'; '.join(data)}.", "Data.")
    code = code_of(findings)
    yield Paragraph(
        (f"The study brings code, which runs with your rights: {', '.join(code)}." * bool(code))
        + (
            " fabrepro shows code that it does not ship, and asks first."
            if code
            else "The study has no code."
        )
        + " Set-up may install system packages with sudo."
        + f" {manifest.backend_info.changes}".rstrip(),
        "Security.",
    )


def _set_up(findings: Findings) -> Iterator[Block]:
    backend = findings.manifest.backend_info
    yield Heading(2, "Set-up and basic test")
    yield Paragraph("In this folder. If you have fabrepro from a source that you trust, use that instead.")
    extra = f"'{metadata.WHEEL}[{backend.extra}]'" if backend.extra else metadata.WHEEL
    lines = ["python3 -m venv .venv && . .venv/bin/activate", metadata.INSTALL.replace(metadata.WHEEL, extra)]
    yield Code("\n".join([*lines, "fabrepro verify ."]))
    yield Paragraph("That checks the checksums, and derives the tables and verdicts from the raw files.")
    if backend.is_virtual:
        yield Paragraph("These build the lab's kernel, once, and repeat three of the runs:")
        yield Code("fabrepro setup\nfabrepro verify . --rerun 3")


def _experiment(findings: Findings, what: str, where: str) -> Iterator[Block]:
    manifest = findings.manifest
    if manifest.imported:
        yield Paragraph("It is judged from the table, so no time or disk was measured.", f"{what}.")
        yield Code(f"fabrepro report {RECORD}")
        return
    try:
        cells: Sequence[Cell] = narrowed(findings.plan.cells, where)
    except BadInput:
        yield Paragraph("The record's profile has none of its cells.")
        return
    wanted = {*cells, *(each for cell in cells for each in cell.upstream)}
    repeats = findings.plan.runs_for(_repeats(findings))
    runs = [run for run in findings.runs if run.cell in wanted and run.stored.repeat <= repeats]
    yield Paragraph(_cost(findings, runs, repeats * sum(map(findings.plan.can_run, wanted))), f"{what}.")
    place = {
        name: text.format(site=manifest.site) for name, text in manifest.backend_info.rerun_options.items()
    }
    given = {"backend": manifest.backend, **place, **options(findings), "out": RERUN, "where": where}
    flags = (word for name, value in given.items() if value != "" for word in (f"--{name}", str(value)))
    yield Code(shlex.join(["fabrepro", "reproduce", STUDY, *flags]))


def _cost(findings: Findings, runs: Sequence[Run], planned: int) -> str:
    noun = findings.plan.run_noun
    if not runs:
        return f"This record has none of its {count(planned, noun)}, so no time or disk was measured."
    # A stage's time is that of its tasks.
    spent = (run.stored.outcome.wall_s or run.judgement.metrics.get("wall_s") for run in runs)
    size = sum(file.stat().st_size for run in runs if run.folder for file in files_in(run.folder))
    made = sum(run.is_valid for run in runs)
    return (
        f"{count(made, noun)} took {about(sum(filter(None, spent)))} one after another, set-up aside,"
        f" and {max(size / 1e6, 0.1):,.1f} MB of disk."
        + f" The command makes {planned:,}, so it takes more." * (made < planned)
        + " Its data, environments and work folder take more." * kind_of(findings.plan.source).needs_workspace
    )
