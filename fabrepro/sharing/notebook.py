"""A notebook that explores a package's record and reruns its study."""

from __future__ import annotations

import json
from collections.abc import Iterator

from fabrepro.claims.verdicts import SMOKE_TEST
from fabrepro.report import markdown
from fabrepro.report.blocks import Block, Code, Heading, Paragraph
from fabrepro.report.findings import Findings
from fabrepro.report.sections.summary import title
from fabrepro.sharing import appendix, software
from fabrepro.sharing.layout import APPENDIX, RECORD, RERUN, STUDY

# A list of blocks is a cell of Markdown, and a string one of code.
_Cell = list[Block] | str
_NOT_RUN = "Not run: the code of this study needs your consent."
_SIDE_BY_SIDE = """\
both = record.verdicts.claims.merge(again.verdicts.claims, on="id", suffixes=("", "_again"))
both[["id", "verdict", "verdict_again", "estimate", "estimate_again"]]"""


def notebook(findings: Findings) -> str:
    cells = [
        {"id": f"cell-{number}", "metadata": {}, **_as_data(cell)}
        for number, cell in enumerate(_cells(findings), 1)
    ]
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    document = {"nbformat": 4, "nbformat_minor": 5, "metadata": {"kernelspec": kernel}, "cells": cells}
    return json.dumps(document, indent=1) + "\n"


def _as_data(cell: _Cell) -> dict[str, object]:
    if isinstance(cell, str):
        return {"cell_type": "code", "source": cell, "execution_count": None, "outputs": []}
    return {"cell_type": "markdown", "source": markdown.render(cell)}


def _cells(findings: Findings) -> Iterator[_Cell]:
    yield [
        Heading(1, title(findings)),
        Paragraph(
            "Run this in the package's folder. If fabrepro is not installed, first run this in a cell:"
        ),
        Code(f"%{software.INSTALL}"),
    ]
    yield f"import fabrepro\n\nrecord = fabrepro.open_record({RECORD!r})\nrecord.verdicts"
    yield [Heading(2, "The data"), Paragraph("Each table is a pandas DataFrame, in base units.")]
    yield "record.runs"
    yield "record.results" if findings.results else "record.cells"
    yield from _plot(findings)
    yield from _rerun(findings)


def _plot(findings: Findings) -> Iterator[_Cell]:
    valid = [run for run in findings.runs if run.is_valid]
    if findings.results:
        yield 'record.runs.plot.barh(x="stage", y="wall_s");'
    elif valid:
        cell, measured = valid[0].cell, valid[0].judgement.metrics
        metrics = sorted(cell.metrics, key=lambda metric: not metric.headline)
        columns = [metric.column for metric in metrics if measured.get(metric.column) is not None]
        names = [n for n in cell.columns if len({run.cell.columns.get(n) for run in valid}) > 1] or ["repeat"]
        axes = "".join(f", {role}={name!r}" for role, name in zip(("x", "hue"), names, strict=False))
        for column in columns[:1]:
            yield (
                "import seaborn\n\n"
                f'valid = record.runs[(record.runs.status == "valid") & '
                f"(record.runs.experiment == {cell.experiment!r})]\n"
                f"seaborn.catplot(valid, y={column!r}{axes});"
            )


def _rerun(findings: Findings) -> Iterator[_Cell]:
    manifest, options, code = findings.manifest, appendix.options(findings), appendix.code_of(findings)
    notes, out = [], RERUN
    if SMOKE_TEST in findings.plan.source.study.profiles and options.get("profile") != SMOKE_TEST:
        options, out = {"profile": SMOKE_TEST}, f"{RERUN}-{SMOKE_TEST}"
        notes.append(f"This runs the quick profile, a smoke test. {APPENDIX} has the whole study's options.")
    if manifest.backend in ("lab", "local"):
        options["backend"] = manifest.backend
    else:
        notes.append(
            'It runs on this machine. For a testbed, add backend="fabric", or backend="ssh" and an inventory.'
        )
    if code:
        notes.append(
            f"The study's code would run with your rights. Read it in {STUDY}/: {', '.join(code)}."
            " If you trust it, change the variable trusted below."
        )
    yield [Heading(2, "Run it again"), Paragraph(" ".join([*notes, "Finished runs are not repeated."]))]
    given = "".join(f", {name}={value!r}" for name, value in options.items())
    load = f"study = fabrepro.load_study({STUDY!r})\n"
    if not code:
        yield f"{load}again = fabrepro.reproduce(study, {out!r}{given})\nagain.verdicts"
        if findings.claims:
            yield _SIDE_BY_SIDE
        return
    # Only the reader can consent, and "Run All" must not do it for them.
    lines = [f"again = fabrepro.reproduce(study, {out!r}{given}, yes=trusted)", "display(again.verdicts)"]
    if findings.claims:
        merge, show = _SIDE_BY_SIDE.splitlines()
        lines += [merge, f"display({show})"]
    body = "".join(f"    {line}\n" for line in lines)
    yield f"trusted = False\n\n{load}if trusted:\n{body}else:\n    print({_NOT_RUN!r})"
