"""Check a record that was judged under older rules: every measurement that the rules have not touched."""

from __future__ import annotations

import html
import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fabrepro.claims.findings import Findings
from fabrepro.sharing.derive import Derived, in_file
from fabrepro.sharing.differences import DAMAGE, WORDING, header_of, is_same_field, row_difference, rows_of
from fabrepro.study.claim import RULES_VERSION
from fabrepro.workloads.common.readings import INCOMPLETE

# MERGED: Check that the derived files of the first release agree with each other.
# MERGED:
# MERGED: That release kept no checksums of them, and its rules are gone. What it wrote has a fixed layout, though.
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


Row = Mapping[str, str]


# For each version of the rules, this finds the columns of the metrics that it gives other values for the
# same raw data. Each new RULES_VERSION needs an entry, since any other difference is reported as an edit.
CHANGED_METRICS = {
    2: (
        r"queue_delay_s$|udp_loss_fraction$|^(speedup|total_energy)$"
        r"|^(efficiency|comm|comm_and_kspace|kspace|pair|bond|neigh|modify|output|sync|other)_fraction$"
    ),
}

# These columns say what a row is about, together with the swept values.
_IDENTITY = {
    "runs.csv": ("key",),
    "flows.csv": ("key", "flow"),
    "series.csv": ("key", "series", "flow", "group", "time_s"),
    "cells.csv": ("experiment", "metric"),
    "results.csv": ("stage", "result", "repeat"),
    "comparison.csv": ("stage", "result", "metric", "published_by"),
}
# The rules make these from the measurements.
_JUDGED = ("estimate", "low", "high")


@dataclass
class Measurements:
    """This compares the tables in `stored`, made under the version `rules`, with today's in `fresh`."""

    stored: Path
    fresh: Path
    findings: Findings
    rules: int
    # These have changed with the rules: the metrics by column, and the runs by key.
    metrics: set[str] = field(default_factory=set)
    statuses: dict[str, str] = field(default_factory=dict)

    def differences(self) -> list[str]:
        # runs.csv comes first, since it shows what has changed for the others.
        return [each for name in _IDENTITY for each in in_file(name, self._in_file(name))]

    def _in_file(self, name: str) -> Iterator[str]:
        if not (self.stored / name).is_file():
            if name == "runs.csv":
                yield "it is missing"
        elif (self.fresh / name).is_file():
            try:
                yield from self._in_table(name)
            except DAMAGE:
                yield "it is damaged"

    def _in_table(self, name: str) -> Iterator[str]:
        given, header = header_of(self.stored / name), header_of(self.fresh / name)
        swept = {column for cell in self.findings.plan.cells for column in cell.columns}
        if "key" in header:
            swept = set()
        identity = [column for column in header if column in (*_IDENTITY[name], *swept) and column in given]
        unjudged = (*WORDING, *_JUDGED) if name == "cells.csv" else WORDING
        columns = [column for column in given if column in header and column not in unjudged]
        today = dict(_identified(rows_of(self.fresh / name), identity))
        for line, (key, old) in enumerate(_identified(rows_of(self.stored / name), identity), 2):
            new = today.pop(key, None)
            if name == "runs.csv" and new and self._is_judged_otherwise(old, new):
                self.statuses[old["key"]] = f"was {old['status']}, and is {new['status']}: {new['reason']}"
            if self._is_excused(old):
                continue
            if new is None:
                yield f"line {line} is not from the raw files"
                continue
            unlike = [column for column in columns if not is_same_field(old[column], new[column])]
            if wrong := [column for column in unlike if not self._is_explained(column, old, new)]:
                yield row_difference(line, wrong[0], old, new)
            elif name == "runs.csv":
                self.metrics.update(unlike)
            elif name == "cells.csv" and not unlike and _is_beyond_its_runs(old, new):
                yield f"line {line} has the estimate {old['estimate']}, which lies beyond all its runs"
        if name == "runs.csv":
            yield from (f"the run {row['key']} is missing" for row in today.values())

    def _is_judged_otherwise(self, old: Row, new: Row) -> bool:
        """Newer rules read more logs, and ask more of real machines and of a command's output."""
        if old["status"] == new["status"]:
            return False
        is_stricter = not self.findings.manifest.backend_info.is_virtual or INCOMPLETE in new["reason"]
        return old["status"] != "valid" or (new["status"] == "invalid" and is_stricter)

    def _is_excused(self, row: Row) -> bool:
        """Say whether a whole row depends on something that has changed."""
        if "key" in row:
            return row["key"] in self.statuses or self._has_changed(row.get("series", ""))
        return bool(self.statuses) or row.get("metric") in self.metrics

    def _is_explained(self, column: str, old: Row, new: Row) -> bool:
        """A newer parser may also withhold a figure that cannot be right."""
        return self._has_changed(column) or (not new[column] and bool(old.get("key")))

    def _has_changed(self, column: str) -> bool:
        versions = range(self.rules + 1, RULES_VERSION + 1)
        return any(re.search(CHANGED_METRICS[version], column) for version in versions)


def _is_beyond_its_runs(old: Row, new: Row) -> bool:
    """Under any rules, a cell's estimate lies between its lowest run and its highest."""
    if not (old.get("estimate") and new["lowest_run"] and new["highest_run"]):
        return False
    estimate, lowest, highest = float(old["estimate"]), float(new["lowest_run"]), float(new["highest_run"])
    rounding = 1e-6 * max(abs(lowest), abs(highest))
    return not lowest - rounding <= estimate <= highest + rounding


def side_by_side(folder: Path, derived: Derived) -> list[list[str]]:
    """Return each claim's stored verdict and today's, and then the overall ones."""
    stored = json.loads((folder / "verdicts.json").read_bytes())
    then = {claim["id"]: str(claim["verdict"]) for claim in stored["claims"]}
    now = {each.result.claim.id: str(each.result.verdict) for each in derived.findings.claims}
    now |= dict.fromkeys(derived.unjudged, "not judged")
    overall = "not judged" if derived.unjudged else derived.findings.overall.verdict
    return [
        *([claim, then[claim], now[claim]] for claim in now),
        ["Overall", str(stored["overall"]), overall],
    ]


def _identified(rows: Iterator[Row], identity: Sequence[str]) -> Iterator[tuple[object, Row]]:
    """Yield each row with its identity. Rows that share one are numbered."""
    seen: Counter[object] = Counter()
    for row in rows:
        key = tuple(row[column] for column in identity)
        seen[key] += 1
        yield (key, seen[key]), row
