"""Check that the derived files of the first release agree with each other.

That release kept no checksums of them, and its rules are gone. What it wrote has a fixed layout, though.
"""

from __future__ import annotations

import html
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from fabrepro.report.findings import Findings
from fabrepro.sharing.checks import in_file
from fabrepro.sharing.derive import Derived

_SUPPORT = ("supported", "partially supported")
_VERDICT = r"(supported|partially supported|not supported|undecided)"
_OVERALL = r"(substantially reproduced|not substantially reproduced|inconclusive)"
# In each file, these find the verdict under each claim's heading, and the overall one.
_SHOWN = {
    "report.md": (rf"(?m)^### Claim \d+: .*\n\n\*\*{_VERDICT}", rf"(?m)^\*\*{_OVERALL}\.\*\*"),
    "report.html": (rf'<h3 id="claim-.*\n<p.*?>{_VERDICT}<', rf'<p class="headline">.*?>{_OVERALL}<'),
    "README.md": (rf"(?mi)^### C\d+: .*\n\n\*\*{_VERDICT}", rf"(?mi)^\*\*Overall\.\*\* {_OVERALL}"),
}


def differences(folder: Path, derived: Derived, has_same_measurements: bool) -> list[str]:
    stored = json.loads((folder / "verdicts.json").read_bytes())
    found = in_file("verdicts.json", _in_verdicts(stored, derived, has_same_measurements))
    for name in ("report.md", "report.html"):
        found += in_file(name, unlike_verdicts(folder / name, folder))
    return found + in_file("report.md", _unlike_rows(folder))


def unlike_verdicts(file: Path, folder: Path, has_known_layout: bool = True) -> Iterator[str]:
    """Compare the verdicts that a report or the appendix shows with the record's verdicts.json."""
    stored = json.loads((folder / "verdicts.json").read_bytes())
    if not file.is_file() or not stored["claims"]:
        return
    text = file.read_text("utf-8", "replace")
    shown, overall = ([each.lower() for each in re.findall(pattern, text)] for pattern in _SHOWN[file.name])
    if len(shown) != len(stored["claims"]):
        if has_known_layout:
            yield "it does not have the claims of verdicts.json"
        return
    for claim, verdict in zip(stored["claims"], shown, strict=True):
        if verdict != claim["verdict"]:
            yield f"the claim {claim['id']} is '{verdict}', and '{claim['verdict']}' in verdicts.json"
    if (overall or has_known_layout) and overall[:1] != [stored["overall"]]:
        yield "its overall verdict is not that of verdicts.json"


def _in_verdicts(stored: Mapping[str, Any], derived: Derived, has_same_measurements: bool) -> Iterator[str]:
    today = [each.result for each in derived.findings.claims]
    if [(c["id"], c["says"]) for c in stored["claims"]] != [(r.claim.id, r.claim.says) for r in today]:
        yield "its claims are not the study's"
        return
    is_comparable = has_same_measurements and _has_even_repeats(derived.findings)
    for claim, result in zip(stored["claims"], today, strict=True):
        verdict, name = claim["verdict"], f"the claim {claim['id']} is '{claim['verdict']}'"
        found = {cell["finding"] for cell in claim["cells"]}
        is_opposite = "not supported" in (verdict, result.verdict) and {verdict, result.verdict} & set(
            _SUPPORT
        )
        lean = "against" if verdict == "not supported" else "for"
        if verdict != "undecided" and (claim.get("lean", lean) != lean or found <= {"open"}):
            yield f"{name}, which does not follow from its own cells"
        # Those rules decided only where every repeat agreed, so no later ones can decide the opposite.
        elif is_opposite and is_comparable and claim["id"] not in derived.unjudged:
            yield f"{name}, and the same measurements are '{result.verdict}' under any rules"
    verdicts = [claim["verdict"] for claim in stored["claims"] if claim["tested"]]
    held = sum(verdict in _SUPPORT for verdict in verdicts)
    allowed = {"inconclusive"}
    if verdicts and 4 * held >= 3 * len(verdicts):
        allowed.add("substantially reproduced")
    if 4 * (held + verdicts.count("undecided")) < 3 * len(verdicts):
        allowed.add("not substantially reproduced")
    if stored["overall"] not in allowed:
        yield f"overall is '{stored['overall']}', which does not follow from its claims"


def _has_even_repeats(findings: Findings) -> bool:
    """The first rules dropped the runs that had no partner in the other cells."""
    return len({frozenset(cell.by_repeat) for cell in findings.evidence.values()}) == 1


def _unlike_rows(folder: Path) -> Iterator[str]:
    """Every row of a table in report.md is also in report.html."""
    if not ((folder / "report.md").is_file() and (folder / "report.html").is_file()):
        return
    page = (folder / "report.html").read_text("utf-8", "replace")
    rows = {_letters(re.sub(r"<[^>]*>", "", row)) for row in re.findall(r"(?s)<tr>.*?</tr>", page)}
    for number, line in enumerate((folder / "report.md").read_text("utf-8", "replace").split("\n"), 1):
        if line.startswith("| ") and _letters(line) and _letters(line) not in rows:
            yield f"line {number} is a row that report.html does not have"


def _letters(text: str) -> str:
    return re.sub(r"[^\w.]", "", html.unescape(text))
