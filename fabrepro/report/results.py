"""Write verdicts.json, and the tables that sum the runs up."""

from __future__ import annotations

import json

from fabrepro.record.store import Record
from fabrepro.report import datafiles
from fabrepro.report.findings import Findings
from fabrepro.report.pipeline import build as pipeline
from fabrepro.verdict import RULES_VERSION


def write_results(record: Record, findings: Findings) -> None:
    for name, text in (pipeline.tables(findings.results) if findings.results else _tables(findings)).items():
        if text is not None:
            record.write(name, text)
    verdicts = {"rules": RULES_VERSION} | json.loads(datafiles.verdicts_json(findings))
    record.write("verdicts.json", json.dumps(verdicts, indent=1) + "\n")


def _tables(findings: Findings) -> dict[str, str | None]:
    compared = datafiles.comparison_csv(findings) if findings.data_sets else None
    return {"cells.csv": datafiles.cells_csv(findings), "comparison.csv": compared}
