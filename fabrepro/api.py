"""What `import fabrepro` offers to notebooks.

docs/reference/python.md describes it, and later releases keep it.
"""

from __future__ import annotations

import html
import json
import os
import warnings
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fabrepro.core.console import columns, printable, say
from fabrepro.core.errors import BadInput, Failure

if TYPE_CHECKING:
    from pandas import DataFrame

__all__ = ["Failure", "Record", "Study", "Verdicts", "load_study", "open_record", "reproduce"]

_CLAIM_COLUMNS = ["id", "says", "verdict", "tested", "estimate", "low", "high", "reason"]
# These columns are read as text, or a key such as 12345e6789012345 would become a number.
_TEXT = dict.fromkeys(("key", "reason", "experiment", "site", "kernel", "group", "stage", "result"), str)
_COLOURS = {"supported": "#009e73", "partially supported": "#e69f00", "not supported": "#d55e00"}


@dataclass(frozen=True)
class Study:
    name: str
    title: str
    path: Path
    # This has what each claim says, by its id.
    claims: dict[str, str]


@dataclass(frozen=True, repr=False)
class Verdicts:
    overall: str
    counts: str
    _claims: list[dict[str, Any]]

    @property
    def claims(self) -> DataFrame:
        """Return a table with a row for each claim."""
        import pandas as pd

        ends = (dict(zip(("low", "high"), claim["interval"] or (), strict=False)) for claim in self._claims)
        rows = [claim | interval for claim, interval in zip(self._claims, ends, strict=True)]
        numbers = dict.fromkeys(("estimate", "low", "high"), float)
        return pd.DataFrame(rows, columns=_CLAIM_COLUMNS).astype(numbers)

    def __repr__(self) -> str:
        rows = [[claim["id"], _verdict(claim), claim["says"]] for claim in self._claims]
        return printable(f"{columns(rows)}\nOverall: {self.overall} ({self.counts})".lstrip())

    def _repr_html_(self) -> str:
        rows = [_row("th", ["Claim", "Verdict", "Says", "Reason"], "transparent")] if self._claims else []
        for claim in self._claims:
            texts = [claim["id"], _verdict(claim), claim["says"], claim["reason"]]
            rows.append(_row("td", texts, _COLOURS.get(claim["verdict"], "#999999")))
        head = f"<p><strong>{html.escape(self.overall)}</strong> ({html.escape(self.counts)})</p>"
        # The classes keep Jupyter from reading the text between two dollar signs as maths.
        return f'<div class="tex2jax_ignore mathjax_ignore">{head}<table>{"".join(rows)}</table></div>'


@dataclass(frozen=True)
class Record:
    """A record has the tables that `reproduce` or `report` last wrote. A table that it lacks is empty."""

    folder: Path
    verdicts: Verdicts = field(repr=False)

    @cached_property
    def runs(self) -> DataFrame:
        """Return runs.csv, with a row for each run."""
        return self._table("runs.csv")

    @cached_property
    def flows(self) -> DataFrame:
        """Return flows.csv, with a row for each flow of each run."""
        return self._table("flows.csv")

    @cached_property
    def series(self) -> DataFrame:
        """Return series.csv, with what the runs logged over time."""
        return self._table("series.csv")

    @cached_property
    def cells(self) -> DataFrame:
        """Return cells.csv, with a row for each metric of each cell."""
        return self._table("cells.csv")

    @cached_property
    def results(self) -> DataFrame:
        """Return results.csv, with a row for each value of a pipeline's results."""
        return self._table("results.csv")

    def _table(self, name: str) -> DataFrame:
        import pandas as pd

        if not (file := self.folder / name).is_file():
            return pd.DataFrame()
        try:
            # Only an empty field is missing: a swept value may well be "none" or "NA".
            return pd.read_csv(file, dtype=_TEXT, low_memory=False, keep_default_na=False, na_values=[""])
        except ValueError:
            raise BadInput("this table is damaged", "`fabrepro report` makes it again.", str(file)) from None

    def _repr_html_(self) -> str:
        return self.verdicts._repr_html_()


def load_study(study: str | os.PathLike[str]) -> Study:
    """Read a bundled study, a folder or a YAML file. None of its code runs."""
    # Importing the planner gives an error about a misplaced key its hint.
    import fabrepro.plan.expand  # noqa: F401
    from fabrepro.study.load import load

    source = load(os.fspath(study))
    claims = {claim.id: claim.says for claim in source.study.claims}
    return Study(source.name, source.study.title, Path(source.document.file_name).absolute(), claims)


def reproduce(study: Study | str | os.PathLike[str], out: str | os.PathLike[str], **options: Any) -> Record:
    """Run what the record `out` lacks, and open it. `options` are those of `fabrepro reproduce`.

    An outside study's code runs only with yes=True.
    """
    from fabrepro.run import reproduce as run
    from fabrepro.run.options import Options

    checked = Options.from_keywords(
        os.fspath(study.path if isinstance(study, Study) else study), Path(out), options
    )
    if len(checked.site) > 1:
        raise BadInput("a record is of one site", "Call this once for each, with its own folder.")
    result = run.reproduce(checked)
    for note in run.notes_on(result):
        say(note)
    run.refuse_varying(result.findings)
    if result.invalid_runs:
        warnings.warn("Some runs are still not valid. The column 'reason' of runs says why.", stacklevel=2)
    return open_record(out)


def open_record(folder: str | os.PathLike[str]) -> Record:
    """Open a record's folder or an unpacked package. Nothing is run or verified."""
    path = Path(folder).absolute()
    path = path / "record" if (path / "record/record.json").is_file() else path
    if not path.is_dir():
        cause = "this is a file" if path.exists() else "there is no such folder"
        raise BadInput(cause, "Name a record's folder. A package must be unpacked first.", os.fspath(folder))
    try:
        given = json.loads((path / "verdicts.json").read_bytes())
        verdicts = Verdicts(str(given["overall"]), str(given["counts"]), list(given["claims"]))
    except FileNotFoundError:
        hint = "Name a record's folder, or an unpacked package. `fabrepro report` writes the file."
        raise BadInput("there is no verdicts.json here", hint, os.fspath(folder)) from None
    except (ValueError, KeyError, TypeError):
        hint = "`fabrepro report` makes it again."
        raise BadInput("this is damaged", hint, str(path / "verdicts.json")) from None
    return Record(path, verdicts)


def _verdict(claim: dict[str, Any]) -> str:
    marks = {"second_hand": "second-hand", "edited": "edited after the record began"}
    notes = [] if claim["tested"] else ["untested"]
    notes += [mark for key, mark in marks.items() if claim.get(key)]
    return f"{claim['verdict']} ({', '.join(notes)})" if notes else str(claim["verdict"])


def _row(tag: str, texts: list[str], colour: str) -> str:
    cells = "".join(f'<{tag} style="text-align: left">{html.escape(str(text))}</{tag}>' for text in texts)
    return f'<tr style="border-left: 4px solid {colour}">{cells}</tr>'
