"""Write the notebook and the LoomAI Weave with which a reader explores a package and reruns its study."""

from __future__ import annotations

import json
from collections.abc import Iterator
from importlib import resources
from pathlib import Path

from fabrepro.claims.findings import Findings
from fabrepro.claims.verdicts import SMOKE_TEST
from fabrepro.report.blocks import Block, Code, Heading, Paragraph, to_markdown
from fabrepro.report.sections.summary import title
from fabrepro.run.kinds import layout_of
from fabrepro.sharing import appendix, metadata
from fabrepro.sharing.layout import APPENDIX, RECORD, RERUN, STUDY, WEAVE_LOG

# A list of blocks is a Markdown cell, and a string is a code cell.
_Cell = list[Block] | str
_NOT_RUN = "Not run: the code of this study needs your consent."
_MERGE = 'both = record.verdicts.claims.merge(again.verdicts.claims, on="id", suffixes=("", "_again"))'
_SIDE_BY_SIDE = 'both[["id", "verdict", "verdict_again", "estimate", "estimate_again"]]'
_WEAVE_SCRIPT = "weave.sh"
# LoomAI's sample of this file ignores *.csv, which would drop the tables.
_WEAVE_IGNORE = f".venv/\n{RERUN}/\n{RERUN}-*/\n.ipynb_checkpoints/\n"


def notebook(findings: Findings) -> str:
    """Return the text of the package's Jupyter notebook."""
    cells = [_as_json(number, cell) for number, cell in enumerate(_cells(findings), 1)]
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    document = {"nbformat": 4, "nbformat_minor": 5, "metadata": {"kernelspec": kernel}, "cells": cells}
    return json.dumps(document, indent=1) + "\n"


def write_weave(findings: Findings, folder: Path) -> None:
    """Write the files that make a package a LoomAI Weave."""
    manifest, options = findings.manifest, appendix.rerun_options(findings)
    backend = manifest.backend if manifest.backend_info.is_on_this_machine else "fabric"
    site = "" if manifest.backend_info.site_is_private else manifest.site
    arguments = {
        "BACKEND": ("Back end", backend, "Use fabric for a slice, and lab or local for this machine"),
        "SITE": ("Site", site, "A FABRIC site. If empty, any site with free capacity"),
        "PROFILE": ("Profile", options.get("profile", ""), "A profile's name. If empty, the whole study"),
        "REPEATS": ("Repeats", options.get("repeats", ""), "Runs of each cell. If empty, the study's number"),
        "SEED": ("Seed", options.get("seed", ""), "The random seed. If empty, 1"),
        "WHERE": ("Cells", "", "A condition on the swept values. If empty, all cells"),
        "CONSENT": ("Consent", "", "Once you have read the study's code, type yes to let it run"),
    }
    purpose = (
        f"This Weave reruns the study into {RERUN}-weave/, and compares the result with the packaged record."
        " It releases its slice when it ends or is stopped."
    )
    if code := ", ".join(appendix.study_code(findings)):
        purpose += f" Read the study's code in {STUDY}/ first: {code}. It runs only with CONSENT=yes."
    weave = {
        "name": f"fabrepro: {title(findings)}"[:255],
        "description": f"Reruns the study '{title(findings)[:180]}' and judges its claims.",
        "description_long": f"{metadata.describe(findings)[:3500]} {purpose}"[:5000],
        # Without a category, LoomAI would see the notebook and list the whole folder as a notebook.
        "category": "weave",
        "run_script": _WEAVE_SCRIPT,
        "log_file": WEAVE_LOG,
        "args": [
            {"name": name, "label": label, "type": "string", "required": False}
            | {"default": str(default), "description": description}
            for name, (label, default, description) in arguments.items()
        ],
    }
    paragraphs = (metadata.describe(findings), purpose, f"{APPENDIX} gives the cost of each claim.")
    texts = {
        "weave.json": json.dumps(weave, indent=1) + "\n",
        "weave.md": to_markdown([Heading(1, title(findings)), *map(Paragraph, paragraphs)]),
        _WEAVE_SCRIPT: (resources.files("fabrepro.sharing") / _WEAVE_SCRIPT).read_text("utf-8"),
        ".weaveignore": _WEAVE_IGNORE,
    }
    for name, text in texts.items():
        (folder / name).write_text(text, "utf-8")


def _as_json(number: int, cell: _Cell) -> dict[str, object]:
    common: dict[str, object] = {"id": f"cell-{number}", "metadata": {}}
    if isinstance(cell, str):
        return common | {"cell_type": "code", "source": cell, "execution_count": None, "outputs": []}
    return common | {"cell_type": "markdown", "source": to_markdown(cell)}


def _cells(findings: Findings) -> Iterator[_Cell]:
    advice = "Open this notebook in the package's folder. If fabrepro is not installed, first run this line:"
    yield [Heading(1, title(findings)), Paragraph(advice), Code(f"%{metadata.INSTALL}")]
    yield f"import fabrepro\n\nrecord = fabrepro.open_record({RECORD!r})\nrecord.verdicts"
    yield [Heading(2, "The data"), Paragraph("Each table is a pandas DataFrame, in base units.")]
    yield "record.runs"
    yield from layout_of(findings).notebook_cells(findings)
    yield from _rerun_cells(findings)


def _rerun_cells(findings: Findings) -> Iterator[_Cell]:
    """Yield the cells that rerun the study and show its new verdicts beside the stored ones."""
    options, code = appendix.rerun_options(findings), appendix.study_code(findings)
    notes, out = [], RERUN
    if SMOKE_TEST in findings.plan.source.study.profiles and options.get("profile") != SMOKE_TEST:
        options = {"profile": SMOKE_TEST}
        out = f"{RERUN}-{SMOKE_TEST}"
        notes.append(f"This runs the quick profile, a smoke test. For the whole study, see {APPENDIX}.")
    if findings.manifest.backend_info.is_on_this_machine:
        options["backend"] = findings.manifest.backend
    else:
        notes.append("The study will run on this machine.")
        notes.append('For a testbed, add backend="fabric", or backend="ssh" and an inventory.')
    if code:
        notes.append(f"The study's code runs with your permissions. Read it in {STUDY}/: {', '.join(code)}.")
        notes.append("If you trust it, set trusted = True in the next cell.")
    yield [Heading(2, "Run it again"), Paragraph(" ".join([*notes, "Finished runs are not repeated."]))]
    arguments = f"study, {out!r}" + "".join(f", {name}={value!r}" for name, value in options.items())
    load = f"study = fabrepro.load_study({STUDY!r})\n"
    if not code:
        yield f"{load}again = fabrepro.reproduce({arguments})\nagain.verdicts"
        if findings.claims:
            yield f"{_MERGE}\n{_SIDE_BY_SIDE}"
        return
    # Only the reader can consent, and "Run All" must not do it for them.
    lines = [f"again = fabrepro.reproduce({arguments}, yes=trusted)", "display(again.verdicts)"]
    if findings.claims:
        lines += [_MERGE, f"display({_SIDE_BY_SIDE})"]
    body = "".join(f"    {line}\n" for line in lines)
    yield f"trusted = False\n\n{load}if trusted:\n{body}else:\n    print({_NOT_RUN!r})"
