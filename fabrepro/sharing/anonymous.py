"""Take names out of a package's record and study, and mend every digest that this changes."""

from __future__ import annotations

import csv
import gzip
import io
import json
import re
import shlex
import zlib
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any

from fabrepro.claims.findings import Findings
from fabrepro.core.downloads import sha256_of
from fabrepro.core.errors import BadInput
from fabrepro.plan.plan import Plan
from fabrepro.record.assessment import read_assessment, save_assessment
from fabrepro.record.contents import read_stored_table
from fabrepro.record.manifest import TABLE, Manifest, replanned, wording
from fabrepro.record.published import kept_file
from fabrepro.record.store import Record, writing
from fabrepro.run.kinds import stored_plan
from fabrepro.sharing.layout import RECORD, STUDY, files_in, write_texts
from fabrepro.sharing.names import PERSON, Names
from fabrepro.study.load import is_bundled
from fabrepro.workloads.base import Judgement

# MERGED: Cut an imported table down to what was read, since its other columns can hold anybody's name.
_ROW = "row"


def keep_used_columns(record: Record, manifest: Manifest, plan: Plan) -> Manifest:
    """Rewrite the table without unused columns, title rows and comments. Return the manifest for that."""
    assert manifest.imported
    reading = read_stored_table(record, manifest, plan)
    sheet, places = reading.sheet, sorted(reading.used)
    header, *rows = ([fields[place] for place in places] for _, fields in (sheet.header, *sheet.rows))
    # The dropped columns may have been all that told two runs apart, and a copied row is refused.
    has_copies = len(set(map(tuple, rows))) < len(rows)
    # An empty row would be skipped, and with one column a decimal comma would pass for the delimiter.
    is_numbered = has_copies or not all(map(any, rows)) or len(header) == 1
    if is_numbered:
        header = [*header, _ROW]
        rows = [[*row, str(number)] for number, row in enumerate(rows, 1)]
    text = io.StringIO()
    writer = csv.writer(text, delimiter=sheet.delimiter, lineterminator="\n")
    writer.writerows([_as_text(field) for field in row] for row in (header, *rows))
    (record.folder / TABLE).write_bytes(text.getvalue().encode())
    # The staged file's name has a digest of the whole table.
    options = manifest.imported.model_copy(update={"ignored": [_ROW] if is_numbered else [], "staged": ""})
    return manifest.model_copy(update={"imported": options})


def _as_text(field: str) -> str:
    """Keep a spreadsheet from evaluating a field. `import` drops the apostrophe again."""
    return f"'{field}" if field.startswith(("=", "+", "-", "@", "'")) else field


_SPARE = "A name is also a word that the results depend on. Add --spare NAME for it; these were hidden: "


def anonymise(folder: Path, manifest: Manifest, plan: Plan, names: Names) -> tuple[Manifest, list[str]]:
    """The record must have nothing derived yet. Also returns where names remain."""
    record = Record(folder / RECORD)
    if manifest.imported:
        manifest = keep_used_columns(record, manifest, plan)
    (record.folder / "record.json").unlink()
    remaining, renamed = list[str](), dict[str, str]()
    for file in [*files_in(record.folder), *files_in(folder / STUDY)]:
        before, name = sha256_of(file), file.relative_to(folder)
        if left := _clean(file, names):
            cause = f"this is a binary file, from which {', '.join(left)} cannot be taken out"
            spare = shlex.join(word for each in left for word in ("--spare", each))
            hint = f"Keep that out of the file, or add {spare} if it may be shown. Nothing was written."
            raise BadInput(cause, hint, str(name))
        if name.is_relative_to(STUDY) and (left := names.within_words(file.read_bytes())):
            remaining.append(
                f"{name} still has {', '.join(left)} within a longer word, which --hide can name"
            )
        if (after := sha256_of(file)) != before:
            renamed[before] = after
        if (new_name := Path(names.text_without(name.as_posix()))) != name:
            (folder / new_name).parent.mkdir(parents=True, exist_ok=True)
            file.rename(folder / new_name)

    data = _without_fields(manifest, plan).model_dump(mode="json")
    try:
        cleaned = Manifest.model_validate(_cleaned(data, names, renamed))
        cleaned.study.files = {names.text_without(name): sha for name, sha in cleaned.study.files.items()}
        new_plan = stored_plan(cleaned, record.folder)
        renamed |= {old.id: new.id for old, new in zip(plan.cells, new_plan.cells, strict=True)}
    except (BadInput, ValueError) as error:
        cause = f"without the names, the study is no longer the same: {str(error).splitlines()[0]}"
        raise BadInput(cause, _SPARE + names.listed) from None
    cleaned = _mended(manifest, plan, cleaned, new_plan)
    # A run names its cell, and a stage the files that it read and wrote.
    for file in (*record.runs.glob("*/run.json"), *record.runs.glob("*/stage.json")):
        file.write_text(_renamed(file.read_text("utf-8"), renamed), "utf-8")
    for file in record.runs.glob("*/run.json"):
        _list_files_again(file)
    for old, new in zip(plan.source.study.published, new_plan.source.study.published, strict=True):
        if (file := kept_file(record, plan, old)).exists():
            file.rename(kept_file(record, new_plan, new))
    (record.folder / "record.json").write_text(cleaned.model_dump_json(indent=1) + "\n", "utf-8")
    write_texts(cleaned, folder / STUDY)
    if (assessment := read_assessment(record)).opinions:
        for opinion in assessment.opinions:
            opinion.by = PERSON
        with writing(record.folder):
            save_assessment(record, assessment)
    return cleaned, remaining


def require_same_results(before: Findings, after: Findings, names: Names) -> None:
    def results(findings: Findings) -> str:
        # An imported row's key comes from its cell's id, which may have changed.
        keys = ["" if findings.manifest.imported else run.stored.job.key for run in findings.runs]
        runs = sorted(zip(keys, (_numbers(run.judgement) for run in findings.runs), strict=True))
        claims = [(each.result.verdict, each.result.tested, bool(each.edit)) for each in findings.claims]
        return json.dumps([runs, claims])

    # Dropping a column must not lift the doubt that it cast.
    if before.manifest.imported and _doubted(before) != _doubted(after):
        cause = "a column that an earlier release left unused casts doubt on this table's rows"
        raise BadInput(cause, "`fabrepro report` names it. Import the table again, and export that record.")
    if results(before) != results(after):
        raise BadInput("without the names, the results would change", _SPARE + names.listed)


def _doubted(findings: Findings) -> int:
    return sum(bool(run.obstacles) for run in findings.runs)


def _list_files_again(file: Path) -> None:
    """Bring run.json's list of raw files up to date, since their names and sizes may have changed."""
    if (run := json.loads(file.read_bytes())).get("files") is not None:
        raw = (each for each in files_in(file.parent) if each != file)
        run["files"] = {each.relative_to(file.parent).as_posix(): each.stat().st_size for each in raw}
        file.write_text(json.dumps(run, separators=(",", ":"), ensure_ascii=False) + "\n", "utf-8")


def _numbers(judgement: Judgement) -> str:
    repeats = [list(values.values()) for values in judgement.by_repeat.values()]
    return json.dumps([judgement.status, list(judgement.metrics.values()), repeats])


def _clean(file: Path, names: Names) -> list[str]:
    """Returns the names that cannot be taken out."""
    content = raw = file.read_bytes()
    try:
        content = gzip.decompress(raw) if (is_zipped := raw.startswith(b"\x1f\x8b")) else raw
    except (OSError, EOFError, zlib.error):
        return names.found_in(raw)
    if content.startswith((b"\xff\xfe", b"\xfe\xff")):
        text = content.decode("utf-16", "replace")
        cleaned = content if (new := names.text_without(text)) == text else new.encode("utf-16")
    elif b"\0" in content or content.startswith((b"%PDF", b"BZh")):
        return names.found_in(content)
    else:
        cleaned = names.without(content)
    if cleaned != content:
        file.write_bytes(gzip.compress(cleaned, mtime=0) if is_zipped else cleaned)
    return []


def _without_fields(manifest: Manifest, plan: Plan) -> Manifest:
    """These go whatever their words are. A study's name is that of its folder, and so often a project's."""
    new = manifest.model_copy(update={"arguments": _arguments(manifest)}, deep=True)
    if not is_bundled(plan.source):
        new.study.name = STUDY
    if new.approval:
        new.approval.by = PERSON
    if new.imported:
        new.imported.file, new.imported.credit = "table.csv", PERSON * bool(new.imported.credit)
    return new


def _arguments(manifest: Manifest) -> list[str]:
    """With the package's paths in the place of the author's."""
    arguments = [STUDY]
    for flag, _, value in (argument.partition("=") for argument in manifest.arguments[1:]):
        if flag in ("--inventory", "--kernel-source", "--snakemake-profile"):
            value = PurePath(value).name
        elif flag == "--program":
            value = f"{value.partition('=')[0]}={PurePath(value.partition('=')[2]).name}"
        arguments += [f"{flag}={value}"] * (flag != "--out")
    return arguments + [f"--out={RECORD}"] * (not manifest.imported)


def _cleaned(value: Any, names: Names, renamed: Mapping[str, str]) -> Any:
    if isinstance(value, str):
        return _renamed(names.text_without(value), renamed)
    if isinstance(value, dict):
        return {key: _cleaned(each, names, renamed) for key, each in value.items()}
    return [_cleaned(each, names, renamed) for each in value] if isinstance(value, list) else value


def _renamed(text: str, digests: Mapping[str, str]) -> str:
    return re.sub(r"\b[0-9a-f]{16}(?:[0-9a-f]{48})?\b", lambda found: digests.get(found[0], found[0]), text)


def _mended(old: Manifest, old_plan: Plan, new: Manifest, plan: Plan) -> Manifest:
    """A claim that was edited stays so, and no other becomes so. Likewise the approval."""
    first = {claim: new.first_claims[claim] for claim in old.first_claims}
    for then, now in zip(old_plan.source.study.claims, plan.source.study.claims, strict=True):
        if (earlier := first.pop(then.id, None)) is not None:
            was, is_now = wording(then, old_plan), wording(now, plan)
            same = (key for key, value in old.first_claims[then.id] if value == getattr(was, key))
            first[now.id] = earlier.model_copy(update={key: getattr(is_now, key) for key in same})
    approval = new.approval and new.approval.model_copy(update={"sha256": plan.source.content})
    kept = {"first_claims": first, "approval": approval, "updated": old.updated}
    return replanned(new, plan).model_copy(update=kept)
