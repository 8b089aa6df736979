"""A notebook that explores a package's record and reruns its study."""

from __future__ import annotations

import json
from collections.abc import Iterator
from importlib import resources
from pathlib import Path

from fabrepro.claims.findings import Findings
from fabrepro.claims.verdicts import SMOKE_TEST
from fabrepro.report import blocks
from fabrepro.report.blocks import Block, Code, Heading, Paragraph
from fabrepro.report.sections.summary import title
from fabrepro.run.kinds import layout_of
from fabrepro.sharing import appendix, metadata
from fabrepro.sharing.layout import APPENDIX, RECORD, RERUN, STUDY, WEAVE_LOG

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
    return {"cell_type": "markdown", "source": blocks.to_markdown(cell)}


def _cells(findings: Findings) -> Iterator[_Cell]:
    yield [
        Heading(1, title(findings)),
        Paragraph(
            "Run this in the package's folder. If fabrepro is not installed, first run this in a cell:"
        ),
        Code(f"%{metadata.INSTALL}"),
    ]
    yield f"import fabrepro\n\nrecord = fabrepro.open_record({RECORD!r})\nrecord.verdicts"
    yield [Heading(2, "The data"), Paragraph("Each table is a pandas DataFrame, in base units.")]
    yield "record.runs"
    yield from layout_of(findings).notebook_cells(findings)
    yield from _rerun(findings)


def _rerun(findings: Findings) -> Iterator[_Cell]:
    manifest, options, code = findings.manifest, appendix.options(findings), appendix.code_of(findings)
    notes, out = [], RERUN
    if SMOKE_TEST in findings.plan.source.study.profiles and options.get("profile") != SMOKE_TEST:
        options, out = {"profile": SMOKE_TEST}, f"{RERUN}-{SMOKE_TEST}"
        notes.append(f"This runs the quick profile, a smoke test. {APPENDIX} has the whole study's options.")
    if manifest.backend_info.is_on_this_machine:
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


# MERGED: What makes a package a LoomAI Weave.
_SCRIPT = "weave.sh"
# LoomAI's own sample drops *.csv, and with them the tables.
_IGNORED = f".venv/\n{RERUN}/\n{RERUN}-*/\n.ipynb_checkpoints/\n"


def write_weave(findings: Findings, folder: Path) -> None:
    manifest, options = findings.manifest, appendix.options(findings)
    backend = manifest.backend if manifest.backend_info.is_on_this_machine else "fabric"
    arguments = {
        "BACKEND": ("Back end", backend, "fabric for a slice; lab or local for this machine"),
        "SITE": (
            "Site",
            "" if manifest.backend_info.site_is_private else manifest.site,
            "On FABRIC; empty for any with room",
        ),
        "PROFILE": ("Profile", options.get("profile", ""), "One of the study's; empty for the whole study"),
        "REPEATS": ("Repeats", options.get("repeats", ""), "Runs of each cell; empty for the study's number"),
        "SEED": ("Seed", options.get("seed", ""), "Empty for 1"),
        "WHERE": ("Cells", "", "A condition on the swept values; empty for all cells"),
        "CONSENT": ("Consent", "", "Once you have read the study's code, type yes to let it run"),
    }
    code = appendix.code_of(findings)
    runs = (
        f"Running this Weave repeats the study into {RERUN}-weave/, to set beside the packaged record."
        " It gives its slice back when it ends or is stopped."
    )
    if code:
        runs += f" Read the study's code in {STUDY}/ first: {', '.join(code)}. It runs only with CONSENT=yes."
    described = {
        "name": f"fabrepro: {title(findings)}"[:255],
        "description": f"Reruns the study '{title(findings)[:180]}' and judges its claims.",
        "description_long": f"{metadata.describe(findings)[:3500]} {runs}"[:5000],
        # Without it, the notebook would make the folder a notebook.
        "category": "weave",
        "run_script": _SCRIPT,
        "log_file": WEAVE_LOG,
        "args": [
            {"name": name, "label": label, "type": "string", "required": False}
            | {"default": str(default), "description": description}
            for name, (label, default, description) in arguments.items()
        ],
    }
    about = [
        Paragraph(text) for text in (metadata.describe(findings), runs, f"{APPENDIX} has each claim's cost.")
    ]
    texts = {
        "weave.json": json.dumps(described, indent=1) + "\n",
        "weave.md": blocks.to_markdown([Heading(1, title(findings)), *about]),
        _SCRIPT: (resources.files("fabrepro.sharing") / _SCRIPT).read_text("utf-8"),
        ".weaveignore": _IGNORED,
    }
    for name, text in texts.items():
        (folder / name).write_text(text, "utf-8")
