"""Find a study and read it."""

from __future__ import annotations

import hashlib
import json
import re
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from fabrepro.core.downloads import sha256_of
from fabrepro.core.environment import bundled
from fabrepro.core.errors import BadInput, suggest
from fabrepro.study import yamlfile
from fabrepro.study.model import Study
from fabrepro.study.pipeline import Pipeline, pipeline_under
from fabrepro.study.yamlfile import Document

# MERGED: Who accepted which content of a study. A drafted one runs only with that.
# Beside a drafted study, with each of the model's calls.
DRAFT = "draft"


class Use(BaseModel):
    """One call to a model. What its server does not tell, or its user has not priced, is None."""

    stage: str
    model: str
    input_tokens: int | None
    output_tokens: int | None
    seconds: float
    cost_usd: float | None = None


class Approval(BaseModel):
    by: str
    at: str
    sha256: str
    # What drafting it took.
    use: list[Use] = []


def approval_file(study: Path) -> Path:
    return study.with_suffix(".approval.json")


def read_approval(study: Path) -> Approval | None:
    try:
        return Approval.model_validate_json(approval_file(study).read_bytes())
    except (FileNotFoundError, ValueError):
        return None


ANALYSIS = "analysis.py"
MAX_FILE_BYTES = 200_000_000


@dataclass(frozen=True)
class Source:
    name: str
    text: str
    document: Document
    study: Study
    # The text of analysis.py, if the study uses it.
    analysis: str | None
    # The SHA-256 of each of its `files`.
    files: Mapping[str, str] = field(default_factory=dict)
    approval: Approval | None = None
    # What its own builders gave. A record keeps that, so that reading one runs none of their code.
    built: dict[str, Any] = field(default_factory=dict)
    # Given a builder's name and text, it raises BadInput unless the user lets that run.
    consent: Callable[[str, str], object] | None = None
    # This is false only for the study of an older record; see from_text.
    keeps_quotes: bool = True

    @property
    def content(self) -> str:
        """The SHA-256 of all that decides what it runs."""
        return hashlib.sha256(
            json.dumps([self.text, self.analysis, sorted(self.files.items())]).encode()
        ).hexdigest()

    @property
    def paths(self) -> dict[str, Path]:
        """Of its files, for a study that was read from its folder."""
        return {name: Path(self.document.file_name).absolute().parent / name for name in self.files}


def bundled_studies() -> list[str]:
    return sorted(path.parent.name for path in bundled("studies").glob("*/study.yaml"))


def load(wanted: str) -> Source:
    """`wanted` is a folder, a YAML file or a bundled name."""
    path = Path(wanted)
    if wanted in bundled_studies() and not (path.is_file() or _study_in(path).is_file()):
        path = bundled("studies") / wanted
    file = _study_in(path) if path.is_dir() else path
    if not file.is_file():
        hint = f"{suggest(wanted, bundled_studies())} A folder with a study.yaml, or a YAML file, also works."
        if path.is_dir():
            raise BadInput(
                f"there is no study.yaml in '{wanted}'",
                "Name the file, or make one with `fabrepro new NAME`.",
            )
        raise BadInput(f"there is no study '{wanted}'", hint)
    stem = file.absolute().parent.name if file.stem.lower() == "study" else file.stem
    name = re.sub(r"[^\w.-]+", "-", stem).strip(".-") or "study"
    beside = file.with_name(ANALYSIS)
    source = from_text(name, _read(file), None, str(file))
    source = replace(source, files={name: _digest(source, file.parent, name) for name in _files(source)})
    for pipeline in pipelines(source):
        for environment in pipeline.environments.values():
            if environment.requirements:
                _require_pins(file.parent / environment.requirements)
    if functions_used(source.study) and beside.is_file():
        source = replace(source, analysis=_read(beside))
    approval = read_approval(file)
    return replace(source, approval=approval) if approval and approval.sha256 == source.content else source


def require_approval(source: Source) -> None:
    """Of a draft that was read from its folder. Deleting its key `drafted` is an edit like any other."""
    file = Path(source.document.file_name)
    is_draft = source.study.drafted or (
        file.name == "study.yaml" and (file.parent / DRAFT / "intent.json").exists()
    )
    if is_draft and not source.approval:
        earlier = read_approval(file)
        cause = (
            f"this draft was edited after {earlier.by} approved it"
            if earlier
            else "this draft is not approved"
        )
        hint = f"Read it and its spec.md, then run: fabrepro approve {shlex.quote(str(file))} --by NAME"
        raise BadInput(cause, hint, str(file))


def from_text(
    name: str, text: str, analysis: str | None, file_name: str, keeps_quotes: bool = True
) -> Source:
    """Read a study. Without `keeps_quotes`, a stage's quoted parameters are numbers, as in older records."""
    document = yamlfile.parse(text, file_name)
    if not keeps_quotes:
        for each in yamlfile.texts(document.data):
            each.is_quoted = False
    study = document.validate(Study, document.data)
    return Source(name, text, document, study, analysis, keeps_quotes=keeps_quotes)


def functions_used(study: Study) -> dict[str, tuple[str | int, ...]]:
    """The functions that analysis.py must have, each with the place in the study that names it."""
    used: dict[str, tuple[str | int, ...]] = {}
    for index, claim in enumerate(study.claims):
        for number, test in enumerate(claim.tests):
            if test.measure.function:
                used[test.measure.function] = ("claims", index, "tests", number, "measure", "function")
    used |= {
        f.function: ("figures", index, "function") for index, f in enumerate(study.figures) if f.function
    }
    used |= {model.function: ("models", index, "function") for index, model in enumerate(study.models)}
    return used | {data.reader: ("published", index, "reader") for index, data in enumerate(study.published)}


def is_bundled(source: Source) -> bool:
    """Only the very text and files that the package ships are trusted. A study's name proves nothing."""
    folders = (bundled("studies") / name for name in bundled_studies())
    alike = (load(str(folder)) for folder in folders if _read(folder / "study.yaml") == source.text)
    return any(shipped.files == source.files for shipped in alike)


def pipelines(source: Source) -> list[Pipeline]:
    """The study's own, and each profile's."""
    names = (None, *source.study.profiles) if source.study.pipeline else ()
    return [pipeline_under(source.document, name) for name in names]


def _files(source: Source) -> list[str]:
    return list(
        dict.fromkeys([*source.study.files, *(n for each in pipelines(source) for n in each.files())])
    )


def _require_pins(file: Path) -> None:
    for number, line in enumerate(file.read_bytes().decode("utf-8-sig", "replace").splitlines(), 1):
        if not re.match(r"\s*(#|--hash=|$|[\w.\[\],-]+\s*==\s*[\w.!+]+(?![\w.*!+]))", line):
            hint = "Write name==version, for every package that is needed, as `pip freeze` does."
            raise BadInput("this line pins no package", hint, f"{file}:{number}")


def _study_in(folder: Path) -> Path:
    found = (file for file in folder.glob("[sS]*") if file.name.lower() in ("study.yaml", "study.yml"))
    return min(found, key=lambda file: (file.name != "study.yaml", file.name), default=folder / "study.yaml")


def _read(file: Path) -> str:
    try:
        with file.open("rb") as stream:
            return yamlfile.decode(stream.read(yamlfile.MAX_BYTES + 1), str(file))
    except OSError as error:
        raise BadInput(f"cannot be read: {error.strerror}", "Check its permissions.", str(file)) from None


def _digest(source: Source, folder: Path, name: str) -> str:
    path = folder / name
    # A link could take any of the user's files into a run, and to other machines.
    if not path.is_file() or not path.resolve().is_relative_to(folder.resolve()):
        cause, hint = f"there is no file '{name}' in the study's folder", "Copy it there."
    elif path.stat().st_size > MAX_FILE_BYTES:
        cause, hint = f"'{name}' is over the limit of {MAX_FILE_BYTES:,} bytes", "Compress it."
    elif source.study.files.get(name) in (None, found := sha256_of(path)):
        return found
    else:
        cause, hint = f"'{name}' has the SHA-256 {found}, and not the study's", "Fetch it again."
    place = yamlfile.key_in(source.document.data.get("files"), name.lower()) or source.document.mention(name)
    raise source.document.error(place, cause, hint)
