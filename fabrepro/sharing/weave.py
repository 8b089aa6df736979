"""What makes a package a LoomAI Weave."""

from __future__ import annotations

import json
from importlib import resources
from pathlib import Path

from fabrepro.report import markdown
from fabrepro.report.blocks import Heading, Paragraph
from fabrepro.report.findings import Findings
from fabrepro.report.sections.summary import title
from fabrepro.sharing import appendix, crate
from fabrepro.sharing.layout import APPENDIX, RERUN, STUDY, WEAVE_LOG

_SCRIPT = "weave.sh"
# LoomAI's own sample drops *.csv, and with them the tables.
_IGNORED = f".venv/\n{RERUN}/\n{RERUN}-*/\n.ipynb_checkpoints/\n"


def write_weave(findings: Findings, folder: Path) -> None:
    manifest, options = findings.manifest, appendix.options(findings)
    backend = manifest.backend if manifest.backend in ("lab", "local") else "fabric"
    arguments = {
        "BACKEND": ("Back end", backend, "fabric for a slice; lab or local for this machine"),
        "SITE": (
            "Site",
            manifest.site * (manifest.backend == "fabric"),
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
        "description_long": f"{crate.describe(findings)[:3500]} {runs}"[:5000],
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
        Paragraph(text) for text in (crate.describe(findings), runs, f"{APPENDIX} has each claim's cost.")
    ]
    texts = {
        "weave.json": json.dumps(described, indent=1) + "\n",
        "weave.md": markdown.render([Heading(1, title(findings)), *about]),
        _SCRIPT: (resources.files("fabrepro.sharing") / _SCRIPT).read_text("utf-8"),
        ".weaveignore": _IGNORED,
    }
    for name, text in texts.items():
        (folder / name).write_text(text, "utf-8")
