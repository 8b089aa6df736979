"""Cut a record in reports/NAME/example down to what the repository keeps: `trim_example.py FOLDER…`."""

from __future__ import annotations

import re
import shutil
import sys
from pathlib import Path

# The tests read record.json and results.csv, and measure_lab_error.py reads runs.csv.
_KEPT = ("report.md", "verdicts.json", "record.json", "runs.csv", "results.csv", "figures/claim-*.png")
_OTHER_FIGURE = re.compile(r"!\[[^\]]*\]\(figures/(?!claim-)([^)]+)\.png\)")


def trim(folder: Path) -> None:
    """Delete the files that are not kept, and say in the report where a figure is left out."""
    if folder.name != "example" or not (folder / "record.json").is_file():
        sys.exit(f"{folder} is not an example record.")
    kept = {file for pattern in _KEPT for file in folder.glob(pattern)} | {folder / "figures"}
    for path in {*folder.iterdir(), *folder.glob("figures/*")} - kept:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
    report = folder / "report.md"
    text = report.read_text(encoding="utf-8")
    report.write_text(
        _OTHER_FIGURE.sub(r"*This example leaves out the figure `\1`.*", text), encoding="utf-8"
    )


if __name__ == "__main__":
    for name in sys.argv[1:]:
        trim(Path(name))
