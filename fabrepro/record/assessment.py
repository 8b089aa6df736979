"""Read and write assessment.json, whose summaries by a model and opinions of people change no verdict."""

from __future__ import annotations

from pydantic import BaseModel

from fabrepro.core.errors import BadInput
from fabrepro.record.store import Record
from fabrepro.study import Verdict
from fabrepro.study.load import Use

_FILE = "assessment.json"
# This folder of a record holds a log of each call to a model.
CALLS = "calls"


class Worded(BaseModel):
    """A model's summary of a verdict, as it was given. Each report checks it against the current evidence."""

    verdict: str = ""
    sentence: str = ""
    doubt: str = ""
    # This is a digest of what the model was shown.
    evidence: str


class Opinion(BaseModel):
    claim: str
    verdict: Verdict
    by: str
    because: str
    at: str
    # This identifies the computed verdict and the evidence that the person saw.
    evidence: str


class Assessment(BaseModel):
    worded: dict[str, Worded] = {}  # by claim
    opinions: list[Opinion] = []
    use: dict[str, list[Use]] = {}  # the calls to a model, by command


def read_assessment(record: Record) -> Assessment:
    """Return the record's assessment, which is empty if the record has none."""
    file = record.folder / _FILE
    try:
        return Assessment.model_validate_json(file.read_bytes()) if file.exists() else Assessment()
    except ValueError:
        raise BadInput("this file is damaged", "Restore it, or move it away.", str(file)) from None


def save_assessment(record: Record, assessment: Assessment) -> None:
    """Replace the record's assessment.json."""
    record.write(_FILE, assessment.model_dump_json(indent=1) + "\n")
