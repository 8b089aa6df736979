"""assessment.json: a model's wording of the verdicts, and people's own judgements. It changes no verdict."""

from __future__ import annotations

from pydantic import BaseModel

from fabrepro.core.errors import BadInput
from fabrepro.record.store import Record
from fabrepro.study.claim import Verdict
from fabrepro.study.load import Use

_FILE = "assessment.json"
# In a record, each call to a model.
CALLS = "calls"


class Worded(BaseModel):
    """As the model gave it. Each report checks it anew, against the evidence as it then is."""

    verdict: str = ""
    sentence: str = ""
    doubt: str = ""
    # Of what the model was shown.
    evidence: str


class Opinion(BaseModel):
    claim: str
    verdict: Verdict
    by: str
    because: str
    at: str
    # The computed verdict and the evidence that they saw.
    evidence: str


class Assessment(BaseModel):
    worded: dict[str, Worded] = {}  # by claim
    opinions: list[Opinion] = []
    # By command.
    use: dict[str, list[Use]] = {}


def read_assessment(record: Record) -> Assessment:
    file = record.folder / _FILE
    try:
        return Assessment.model_validate_json(file.read_bytes()) if file.exists() else Assessment()
    except ValueError:
        raise BadInput("this is damaged", "Restore it, or move it away.", str(file)) from None


def save_assessment(record: Record, assessment: Assessment) -> None:
    record.write(_FILE, assessment.model_dump_json(indent=1) + "\n")
