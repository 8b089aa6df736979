"""Check a record that an older release made, as far as that is possible without that release's rules.

Every measurement that the rules have not changed since must match the raw files. The first release kept no
checksums of its derived files, but their layout is known, so they must also agree with each other.
"""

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
from fabrepro.sharing import differences
from fabrepro.sharing.derive import Derived, in_file
from fabrepro.sharing.differences import DAMAGE_ERRORS, WORDING, header_of, is_same_field, rows_of
from fabrepro.study.claim import RULES_VERSION
from fabrepro.workloads.common.readings import INCOMPLETE

_Row = Mapping[str, str]

# Each version of the rules has a pattern for the columns whose values it changed, for the same raw data.
# Each new RULES_VERSION needs an entry, since any other difference is reported as an edit.
CHANGED_METRICS = {
    2: (
        r"queue_delay_s$|udp_loss_fraction$|^(speedup|total_energy)$"
        r"|^(efficiency|comm|comm_and_kspace|kspace|pair|bond|neigh|modify|output|sync|other)_fraction$"
    ),
}
# These columns identify a row, together with the swept values.
_IDENTITY = {
    "runs.csv": ("key",),
    "flows.csv": ("key", "flow"),
    "series.csv": ("key", "series", "flow", "group", "time_s"),
    "cells.csv": ("experiment", "metric"),
    "results.csv": ("stage", "result", "repeat"),
    "comparison.csv": ("stage", "result", "metric", "published_by"),
}
# The rules compute these columns of cells.csv from the measurements.
_COMPUTED = ("estimate", "low", "high")

_SUPPORT = {"supported", "partially supported"}
_VERDICT = r"(supported|partially supported|not supported|undecided)"
_OVERALL = r"(substantially reproduced|not substantially reproduced|inconclusive)"
# In each file, these find the verdict under each claim's heading, and the overall one.
_SHOWN = {
    "report.md": (rf"(?m)^### Claim \d+: .*\n\n\*\*{_VERDICT}", rf"(?m)^\*\*{_OVERALL}\.\*\*"),
    "report.html": (rf'<h3 id="claim-.*\n<p.*?>{_VERDICT}<', rf'<p class="headline">.*?>{_OVERALL}<'),
    "README.md": (rf"(?mi)^### C\d+: .*\n\n\*\*{_VERDICT}", rf"(?mi)^\*\*Overall\.\*\* {_OVERALL}"),
}
_NO_CLAIMS = "it does not have the claims of verdicts.json"
_NO_OVERALL = "it does not show an overall verdict"


@dataclass
class Measurements:
    """A comparison of the tables in `stored`, made under the version `rules`, with today's in `fresh`."""

    stored: Path
    fresh: Path
    findings: Findings
    rules: int
    # The newer rules give other values in these columns, and another status for the runs with these keys.
    changed_metrics: set[str] = field(default_factory=set)
    changed_runs: dict[str, str] = field(default_factory=dict)

    def differences(self) -> list[str]:
        """Describe the differences that the change of rules does not explain, and note those that it does."""
        # runs.csv comes first, since it shows which changes to expect in the other tables.
        return [line for name in _IDENTITY for line in in_file(name, self._in_file(name))]

    def _in_file(self, name: str) -> Iterator[str]:
        if not (self.stored / name).is_file():
            if name == "runs.csv":
                yield "it is missing"
        elif (self.fresh / name).is_file():
            try:
                yield from self._in_table(name)
            except DAMAGE_ERRORS:
                yield "it is damaged"

    def _in_table(self, name: str) -> Iterator[str]:
        old_header, new_header = header_of(self.stored / name), header_of(self.fresh / name)
        identifying = set(_IDENTITY[name])
        if "key" not in new_header:
            identifying.update(column for cell in self.findings.plan.cells for column in cell.columns)
        shared = [column for column in old_header if column in new_header]
        identity = [column for column in shared if column in identifying]
        skipped = (*WORDING, *_COMPUTED) if name == "cells.csv" else WORDING
        compared = [column for column in shared if column not in skipped]
        new_rows = dict(_with_identity(rows_of(self.fresh / name), identity))
        for line, (key, old) in enumerate(_with_identity(rows_of(self.stored / name), identity), 2):
            new = new_rows.pop(key, None)
            if name == "runs.csv" and new and self._rules_changed_status(old, new):
                change = f"was {old['status']}, and is {new['status']}: {new['reason']}"
                self.changed_runs[old["key"]] = change
            if self._depends_on_a_change(old):
                continue
            if new is None:
                yield f"line {line} is not from the raw files"
                continue
            different = [column for column in compared if not is_same_field(old[column], new[column])]
            if edited := [column for column in different if not self._is_explained(column, old, new)]:
                yield differences.row_difference(line, edited[0], old, new)
            elif name == "runs.csv":
                self.changed_metrics.update(different)
            elif name == "cells.csv" and not different and _is_beyond_its_runs(old, new):
                yield f"line {line} has the estimate {old['estimate']}, which lies beyond all its runs"
        if name == "runs.csv":
            yield from (f"the run {row['key']} is missing" for row in new_rows.values())

    def _rules_changed_status(self, old: _Row, new: _Row) -> bool:
        """Return whether a run has another status for a reason that the newer rules explain."""
        if old["status"] == new["status"]:
            return False
        # Newer rules can read more logs. They are stricter with real machines and with a command's output.
        is_stricter = not self.findings.manifest.backend_info.is_virtual or INCOMPLETE in new["reason"]
        return old["status"] != "valid" or (new["status"] == "invalid" and is_stricter)

    def _depends_on_a_change(self, row: _Row) -> bool:
        """Return whether a whole row depends on a run or a metric that the rules have changed."""
        if "key" in row:
            return row["key"] in self.changed_runs or self._rules_changed_column(row.get("series", ""))
        return bool(self.changed_runs) or row.get("metric") in self.changed_metrics

    def _is_explained(self, column: str, old: _Row, new: _Row) -> bool:
        """Return whether the newer rules explain why a row has another value in this column."""
        # A newer parser may also leave out a run's value if that cannot be right.
        return self._rules_changed_column(column) or (not new[column] and bool(old.get("key")))

    def _rules_changed_column(self, column: str) -> bool:
        versions = range(self.rules + 1, RULES_VERSION + 1)
        return any(re.search(CHANGED_METRICS[version], column) for version in versions)


def side_by_side(folder: Path, derived: Derived) -> list[list[str]]:
    """Return each claim's stored verdict and today's, and then the overall ones."""
    stored = _stored_verdicts(folder)
    old = {claim["id"]: str(claim["verdict"]) for claim in stored["claims"]}
    new = {judged.result.claim.id: str(judged.result.verdict) for judged in derived.findings.claims}
    new |= dict.fromkeys(derived.unjudged, "not judged")
    overall = "not judged" if derived.unjudged else derived.findings.overall.verdict
    return [[claim, old[claim], new[claim]] for claim in new] + [["Overall", str(stored["overall"]), overall]]


def in_first_release(folder: Path, derived: Derived, has_same_measurements: bool) -> list[str]:
    """Describe where the verdicts and reports that the first release stored disagree with each other."""
    stored = _stored_verdicts(folder)
    problems = in_file("verdicts.json", _impossible_verdicts(stored, derived, has_same_measurements))
    for name in ("report.md", "report.html"):
        problems += in_file(name, in_old_report(folder / name, folder))
    return problems + in_file("report.md", _rows_missing_from_html(folder))


def in_old_report(file: Path, folder: Path) -> Iterator[str]:
    """Compare a report or appendix in the first release's layout with the record's verdicts.json."""
    stored = _stored_verdicts(folder)
    if not file.is_file() or not stored["claims"]:
        return
    text = file.read_text("utf-8", "replace")
    shown, overall = ([word.lower() for word in re.findall(pattern, text)] for pattern in _SHOWN[file.name])
    if len(shown) != len(stored["claims"]):
        yield _NO_CLAIMS
        return
    for claim, verdict in zip(stored["claims"], shown, strict=True):
        if verdict != claim["verdict"]:
            yield f"the claim {claim['id']} is '{verdict}', and '{claim['verdict']}' in verdicts.json"
    if not overall:
        yield _NO_OVERALL
    elif overall[0] != stored["overall"]:
        yield "its overall verdict is not that of verdicts.json"


def in_later_report(file: Path, folder: Path) -> Iterator[str]:
    """Compare a later release's report with verdicts.json, as far as its verdicts can be found.

    Its layout may be unknown, so a verdict that is not found is no sign of an edit.
    """
    return (problem for problem in in_old_report(file, folder) if problem not in (_NO_CLAIMS, _NO_OVERALL))


def _stored_verdicts(folder: Path) -> Any:
    return json.loads((folder / "verdicts.json").read_bytes())


def _impossible_verdicts(stored: Any, derived: Derived, has_same_measurements: bool) -> Iterator[str]:
    """Name the stored verdicts that the first release's rules cannot have given."""
    results = [judged.result for judged in derived.findings.claims]
    expected = [(result.claim.id, result.claim.says) for result in results]
    if [(claim["id"], claim["says"]) for claim in stored["claims"]] != expected:
        yield "its claims are not the study's"
        return
    # The first rules dropped a run unless the other cells had the same repeat.
    repeats = {frozenset(evidence.by_repeat) for evidence in derived.findings.evidence.values()}
    is_comparable = has_same_measurements and len(repeats) == 1
    for claim, result in zip(stored["claims"], results, strict=True):
        verdict = claim["verdict"]
        statement = f"the claim {claim['id']} is '{verdict}'"
        are_all_open = {cell["finding"] for cell in claim["cells"]} <= {"open"}
        is_opposite = "not supported" in (verdict, result.verdict) and {verdict, result.verdict} & _SUPPORT
        lean = "against" if verdict == "not supported" else "for"
        if verdict != "undecided" and (claim.get("lean", lean) != lean or are_all_open):
            yield f"{statement}, which does not follow from its own cells"
        # The first rules decided only where every repeat agreed, so no later rules can decide the opposite.
        elif is_opposite and is_comparable and claim["id"] not in derived.unjudged:
            yield f"{statement}, and the same measurements are '{result.verdict}' under any rules"
    # A study was substantially reproduced if at least three quarters of its tested claims had support.
    verdicts = [claim["verdict"] for claim in stored["claims"] if claim["tested"]]
    supported = sum(verdict in _SUPPORT for verdict in verdicts)
    allowed = {"inconclusive"}
    if verdicts and 4 * supported >= 3 * len(verdicts):
        allowed.add("substantially reproduced")
    if 4 * (supported + verdicts.count("undecided")) < 3 * len(verdicts):
        allowed.add("not substantially reproduced")
    if stored["overall"] not in allowed:
        yield f"overall is '{stored['overall']}', which does not follow from its claims"


def _rows_missing_from_html(folder: Path) -> Iterator[str]:
    if not ((folder / "report.md").is_file() and (folder / "report.html").is_file()):
        return
    page = (folder / "report.html").read_text("utf-8", "replace")
    rows = {_bare_text(re.sub(r"<[^>]*>", "", row)) for row in re.findall(r"(?s)<tr>.*?</tr>", page)}
    for number, line in enumerate((folder / "report.md").read_text("utf-8", "replace").split("\n"), 1):
        if line.startswith("| ") and _bare_text(line) and _bare_text(line) not in rows:
            yield f"line {number} is a row that report.html does not have"


def _bare_text(text: str) -> str:
    """Return only the letters, digits and dots, which are the same in Markdown and in HTML."""
    return re.sub(r"[^\w.]", "", html.unescape(text))


def _is_beyond_its_runs(old: _Row, new: _Row) -> bool:
    """Return whether a cell's estimate lies outside the range of its runs, which no rules allow."""
    if not (old.get("estimate") and new["lowest_run"] and new["highest_run"]):
        return False
    estimate, lowest, highest = float(old["estimate"]), float(new["lowest_run"]), float(new["highest_run"])
    rounding = 1e-6 * max(abs(lowest), abs(highest))
    return not lowest - rounding <= estimate <= highest + rounding


def _with_identity(rows: Iterator[_Row], columns: Sequence[str]) -> Iterator[tuple[object, _Row]]:
    """Yield each row with its values in these columns. Rows that have the same values are numbered."""
    seen: Counter[object] = Counter()
    for row in rows:
        key = tuple(row[column] for column in columns)
        seen[key] += 1
        yield (key, seen[key]), row
