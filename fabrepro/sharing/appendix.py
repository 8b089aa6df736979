"""Write the artifact appendix, with the headings that artifact evaluation committees ask for."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Sequence

from fabrepro.claims.findings import Findings, JudgedClaim
from fabrepro.claims.reasons import show_value
from fabrepro.core.errors import BadInput
from fabrepro.core.text import count, join
from fabrepro.plan.plan import DEFAULT_SEED, select_where
from fabrepro.record.evidence import Run
from fabrepro.report.blocks import Block, Code, Heading, Items, Paragraph, Table, capital
from fabrepro.report.sections.summary import badge, title
from fabrepro.run.kinds import kind_of
from fabrepro.sharing import layout, metadata
from fabrepro.sharing.layout import RECORD, RERUN, STUDY, files_in
from fabrepro.study.claim import describe_test
from fabrepro.study.load import ANALYSIS
from fabrepro.study.units import rough_duration

_CONTENTS = {
    f"{RECORD}/report.html": "the report; read this first",
    f"{RECORD}/": "the raw results, and the tables and verdicts that were computed from them",
    f"{STUDY}/": "the study, with its claims, files and code",
    layout.NOTEBOOK: "a notebook that explores the results and reruns the study",
    f"{metadata.WHEEL}, {layout.REQUIREMENTS}": "the tool that made this package, and its library versions",
    f"{layout.CHECKSUMS}, {layout.CRATE}": "checksums and citation metadata",
}


def blocks(findings: Findings, credit: metadata.Credit) -> Iterator[Block]:
    """Yield the whole appendix."""
    yield Heading(1, f"Artifact appendix: {title(findings)}")
    if credit.authors:
        yield Paragraph(", ".join(credit.authors) + ".", "Authors.")
    yield from abstract(findings)
    yield Table(["Path", "Contents"], list(_CONTENTS.items()))
    yield Paragraph(credit.licence or "No licence is given.", "Licence.")
    yield from _requirements(findings)
    yield from _installation(findings)
    yield Heading(2, "Claims and experiments")
    if findings.assessment.opinions:
        yield Paragraph("These verdicts are computed. The report's conclusions have people's own judgements.")
    if findings.manifest.backend_info.is_virtual:
        yield Paragraph("The lab executes one run per core at a time, so more cores shorten these times.")
    profile = findings.plan.profile
    yield from _experiment(findings, f"The whole profile '{profile}'" if profile else "The whole study", "")
    for number, judged in enumerate(findings.claims, 1):
        yield from claim_opening(number, judged)
        if judged.result.tested:
            yield from _experiment(findings, "This claim alone", findings.plan.where_for(judged.result.claim))
    if not findings.manifest.imported:
        yield Heading(2, "Comparing the results")
        yield Paragraph(f"The commands above all add to the record {RERUN}, and never repeat a finished run.")
        yield Code(f"fabrepro compare {RECORD} {RERUN} --out {layout.COMPARISON}")


def abstract(findings: Findings) -> Iterator[Block]:
    """Yield the abstract with the overall verdict. `verify` checks this passage."""
    yield Heading(2, "Abstract")
    yield Paragraph(metadata.describe(findings))
    yield Paragraph(f"{capital(findings.overall.verdict)} ({findings.overall.counts}).", "Overall.")


def claim_opening(number: int, judged: JudgedClaim) -> Iterator[Block]:
    """Yield a claim's heading, verdict and tests. `verify` checks this passage."""
    result = judged.result
    yield Heading(3, f"C{number}: {result.claim.says}")
    yield Paragraph(judged.reason.text, f"{capital(str(badge(judged)))}.")
    if result.tested:
        yield Items(
            [f"Test: {describe_test(test.test)}. Result: {show_value(test)}." for test in result.tests]
        )


def rerun_options(findings: Findings) -> dict[str, str | int]:
    """Return the options of `reproduce` that give the same cells and seeds on any machines."""
    plan, options = findings.plan, dict[str, str | int]()
    if plan.profile is not None:
        options["profile"] = plan.profile
    if plan.seed != DEFAULT_SEED:
        options["seed"] = plan.seed
    if _repeats(findings) != plan.source.study.repeats_under(plan.profile):
        options["repeats"] = _repeats(findings)
    return options


def study_code(findings: Findings) -> list[str]:
    """Name the code that a rerun executes besides fabrepro."""
    source = findings.plan.source
    code = [ANALYSIS] if source.analysis else []
    has_commands, _ = findings.plan.needing_consent()
    if has_commands:
        code.append("commands in study.yaml")
    return [*code, *source.files] if len(source.files) <= 5 else [*code, count(len(source.files), "file")]


def _repeats(findings: Findings) -> int:
    """Return the number of repeats to ask for. Some cells may have been given more."""
    plan = findings.plan
    made = plan.repeats_made(len(evidence.by_repeat) for evidence in findings.evidence.values())
    return max(made, min(plan.source.study.repeats_under(plan.profile), plan.repeats))


def _requirements(findings: Findings) -> Iterator[Block]:
    manifest = findings.manifest
    yield Heading(2, "Requirements")
    yield Paragraph(manifest.backend_info.hardware, "Hardware.")
    python = "You need Python 3.10 or later, or 3.11 for FABRIC and for pipelines."
    yield Paragraph(f"{python} The record was made with these versions:", "Software.")
    facts = {"Linux": findings.kernel, **manifest.versions, **manifest.hosts, **manifest.fixed}
    yield Table(["Component", "Version or type"], [(name, value) for name, value in facts.items() if value])
    local = [option for option in manifest.arguments if option.startswith(("--kernel-source", "--program"))]
    if local:
        advice = "Those files are not in this package, so add your own to each command."
        yield Paragraph(f"The record was made with {' '.join(local)}. {advice}", tone="warning")
    if data := findings.plan.outside_data():
        yield Paragraph(f"The study pins data that is not in this package: {'; '.join(data)}.", "Data.")
    security = "The study has no code."
    if code := study_code(findings):
        security = f"The study includes code, which runs with your permissions: {', '.join(code)}."
        security += " fabrepro shows you any code that is not its own, and asks before it runs it."
    security += " Set-up may install system packages with sudo."
    yield Paragraph(join([security, manifest.backend_info.changes]), "Security.")


def _installation(findings: Findings) -> Iterator[Block]:
    backend = findings.manifest.backend_info
    yield Heading(2, "Set-up and basic test")
    yield Paragraph(
        "Run these commands in this folder. If you have a trusted copy of fabrepro, use it instead."
    )
    wheel = f"'{metadata.WHEEL}[{backend.extra}]'" if backend.extra else metadata.WHEEL
    install = metadata.INSTALL.replace(metadata.WHEEL, wheel)
    yield Code(f"python3 -m venv .venv && . .venv/bin/activate\n{install}\nfabrepro verify .")
    yield Paragraph(
        "The last command checks the checksums, and recomputes the tables and verdicts from the raw files."
    )
    if backend.is_virtual:
        yield Paragraph("The next commands build the lab's kernel, once, and repeat three of the runs:")
        yield Code("fabrepro setup\nfabrepro verify . --rerun 3")


def _experiment(findings: Findings, lead: str, where: str) -> Iterator[Block]:
    """Yield the cost of the cells that `where` selects, and the command that runs them again."""
    manifest = findings.manifest
    if manifest.imported:
        yield Paragraph("The results were imported, so time and disk space were not measured.", f"{lead}.")
        yield Code(f"fabrepro report {RECORD}")
        return
    try:
        cells = select_where(findings.plan.cells, where)
    except BadInput:
        yield Paragraph("The record's profile has none of this claim's cells.")
        return
    needed = {*cells, *(upstream for cell in cells for upstream in cell.upstream)}
    repeats = findings.plan.runs_for(_repeats(findings))
    runs = [run for run in findings.runs if run.cell in needed and run.stored.repeat <= repeats]
    yield Paragraph(_cost(findings, runs, repeats * sum(map(findings.plan.can_run, needed))), f"{lead}.")
    templates = manifest.backend_info.rerun_options
    place = {name: template.format(site=manifest.site) for name, template in templates.items()}
    options = {"backend": manifest.backend, **place, **rerun_options(findings), "out": RERUN, "where": where}
    flags = (word for name, value in options.items() if value != "" for word in (f"--{name}", str(value)))
    yield Code(shlex.join(["fabrepro", "reproduce", STUDY, *flags]))


def _cost(findings: Findings, runs: Sequence[Run], planned: int) -> str:
    """Say how much time and disk space the runs took, out of `planned` runs in all."""
    noun = findings.plan.run_noun
    if not runs:
        return f"This record has none of its {count(planned, noun)}, so their cost was not measured."
    # A stage's time is the time of its tasks, which is one of its metrics.
    times_s = (run.stored.outcome.wall_s or run.judgement.metrics.get("wall_s") for run in runs)
    size = sum(file.stat().st_size for run in runs if run.folder for file in files_in(run.folder))
    valid = sum(run.is_valid for run in runs)
    took = rough_duration(sum(filter(None, times_s)))
    text = f"{count(valid, noun)} took {took} in total, not counting set-up,"
    text += f" and used {max(size / 1e6, 0.1):,.1f} MB of disk space."
    if valid < planned:
        text += f" The command below makes {count(planned, noun)}, so it needs more of both."
    if kind_of(findings.plan.source).needs_workspace:
        text += " The pipeline's data, environments and work folder need more space."
    return text
