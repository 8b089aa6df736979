"""Check a record that was judged under older rules: every measurement that the rules have not touched."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fabrepro.report.findings import Findings
from fabrepro.sharing.checks import in_file
from fabrepro.sharing.derive import Derived
from fabrepro.sharing.differences import DAMAGE, WORDING, header_of, is_same_field, row_difference, rows_of
from fabrepro.verdict import RULES_VERSION
from fabrepro.workloads.common.readings import INCOMPLETE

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
        is_stricter = self.findings.manifest.backend != "lab" or INCOMPLETE in new["reason"]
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
