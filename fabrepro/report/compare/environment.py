"""What differed between the records' machines, tools and studies."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from fabrepro import __version__
from fabrepro.plan.cell import digest
from fabrepro.report.blocks import Block, Heading, Paragraph, Table
from fabrepro.report.compare.records import Entry, letters

# Up to the last part of an absolute path, which a back end may have noted among its facts.
_FOLDERS = re.compile(r"(?<![^\s(='\",])/(?:[^\s/]+/)*(?=[^\s/])")


def blocks(entries: Sequence[Entry]) -> Iterator[Block]:
    facts = {entry: _facts(entry) for entry in entries}
    differing: list[list[str]] = []
    alike: list[list[str]] = []
    for name in dict.fromkeys(name for own in facts.values() for name in own):
        by_value: dict[str, list[Entry]] = {}
        for entry in entries:
            by_value.setdefault(facts[entry].get(name, ""), []).append(entry)
        for index, (value, which) in enumerate(by_value.items()):
            shown = _FOLDERS.sub("…/", value) or "none"
            if len(by_value) > 1:
                differing.append([name * (index == 0), letters(which), shown])
            elif value:
                alike.append([name, shown])
    yield Heading(2, "Environments")
    yield Paragraph("Any of these may lie behind a difference. The comparison cannot tell which.")
    yield Table(["What differs", "Records", "Value"], differing)
    yield Table(["The same in all", "Value"], alike)
    yield Paragraph(f"Compared by fabrepro {__version__}.", tone="aside")


def _facts(entry: Entry) -> dict[str, str]:
    manifest, findings = entry.manifest, entry.findings
    # From the runs, since a tool may have changed while the record was being made.
    versions = {
        tool: "; ".join(sorted({run.stored.versions.get(tool, "unknown") for run in findings.runs})) or last
        for tool, last in manifest.versions.items()
    }
    used = sorted({need for run in findings.runs for need in run.cell.needs})
    return {
        "site": manifest.site,
        "back end": manifest.backend,
        "kernel": f"Linux {findings.kernel}" if findings.kernel else "not known",
        **manifest.hosts,
        **versions,
        "congestion controls used": ", ".join(used),
        "study": manifest.study.name,
        "digest of the study's text": digest(manifest.study.text, manifest.study.analysis)[:8],
        "profile": manifest.profile or "",
        "repeats asked for": "" if manifest.imported else str(manifest.repeats),
        "seed": "" if manifest.imported else str(manifest.seed),
        "invalid or failed attempts": str(sum(not run.is_valid for run in findings.runs)),
        "record began": manifest.started,
        "last run ended": max((run.stored.finished for run in findings.runs), default=""),
        "folder": entry.folder,
    }
