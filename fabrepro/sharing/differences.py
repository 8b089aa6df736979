"""Find where a record's tables, verdicts and reports differ from what today's rules give."""

from __future__ import annotations

import csv
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from fabrepro.claims.findings import JudgedClaim
from fabrepro.report.blocks import Block, Heading, Table, to_html, to_markdown
from fabrepro.report.sections import claims
from fabrepro.run.kinds import layout_of
from fabrepro.sharing import appendix
from fabrepro.sharing.derive import Derived, in_file
from fabrepro.sharing.layout import TABLES

# Reading a damaged table or JSON file raises one of these.
DAMAGE_ERRORS = (ValueError, KeyError, TypeError, AttributeError, csv.Error, RecursionError)
# These columns and keys hold fabrepro's own sentences.
WORDING = ("reason", "counts", "difference")
# Another build of SciPy may round differently.
_TOLERANCE = 1e-9
_ABSENT = "nothing"


class _Passage(NamedTuple):
    """A block that a report or the appendix must contain."""

    subject: str
    block: Block
    # If this is false, the block must come directly after the previous one.
    may_follow_other_text: bool


@dataclass
class DataComparison:
    """A comparison of the data files in `stored` with those in `fresh`, which today's code has just made."""

    stored: Path
    fresh: Path
    derived: Derived
    # Other code may word a reason differently, or have other columns.
    is_same_code: bool
    # The wording in these files differs for that reason, and was not checked.
    reworded: set[str] = field(default_factory=set)

    def differences(self) -> list[str]:
        """Describe the first few differences in verdicts.json and in each table."""
        return [line for name in ("verdicts.json", *TABLES) for line in in_file(name, self._in_file(name))]

    def _in_file(self, name: str) -> Iterator[str]:
        stored, fresh = self.stored / name, self.fresh / name
        # A table that fabrepro does not make for this study is the user's own.
        if not fresh.is_file():
            return
        if not stored.is_file():
            yield "it is missing"
        elif self.derived.unjudged or stored.read_bytes() != fresh.read_bytes():
            try:
                yield from self._in_table(name) if name in TABLES else self._in_verdicts(name)
            except DAMAGE_ERRORS:
                yield "it is damaged"

    def _in_table(self, name: str) -> Iterator[str]:
        stored, fresh = self.stored / name, self.fresh / name
        columns, expected = header_of(stored), header_of(fresh)
        if self.is_same_code and columns != expected:
            yield f"its columns differ: {', '.join(sorted(set(columns) ^ set(expected)))[:200] or 'in order'}"
            return
        if unexpected := set(columns) - set(expected):
            yield f"the raw files give no column {', '.join(sorted(unexpected))[:200]}"
            return
        for line, (old, new) in enumerate(zip_longest(rows_of(stored), rows_of(fresh)), 2):
            if old is None or new is None:
                yield f"line {line} is " + ("missing" if old is None else "not from the raw files")
                continue
            different = (column for column in columns if not is_same_field(old[column], new[column]))
            if edited := [column for column in different if self._is_edit(name, column)]:
                yield row_difference(line, edited[0], old, new)

    def _in_verdicts(self, name: str) -> Iterator[str]:
        documents = [json.loads((folder / name).read_bytes()) for folder in (self.stored, self.fresh)]
        # Give each claim a key of its own, so that messages can name it. Leave out what was not judged.
        for document in documents:
            listed = document.pop("claims")
            document["claims"] = " ".join(claim["id"] for claim in listed)
            for claim in listed:
                is_judged = claim["id"] not in self.derived.unjudged
                document[f"the claim {claim['id']}"] = claim if is_judged else {"says": claim["says"]}
            if self.derived.unjudged:
                document["overall"] = document["counts"] = None
        yield from self._in_value(name, "", documents[0], documents[1])

    def _in_value(self, name: str, path: str, old: Any, new: Any) -> Iterator[str]:
        """Compare two JSON values recursively. `path` says where they are in the file."""
        if isinstance(old, list) and isinstance(new, list):
            old, new = dict(enumerate(old, 1)), dict(enumerate(new, 1))
        if isinstance(old, Mapping) and isinstance(new, Mapping):
            for key in dict.fromkeys([*new, *old]):
                # Later code may have added a key, but not an item of a list.
                if key in old or self.is_same_code or isinstance(key, int):
                    inner = f"{path}, {key}" if path else key
                    yield from self._in_value(name, inner, old.get(key, _ABSENT), new.get(key, _ABSENT))
        elif not _is_same(old, new) and self._is_edit(name, path.rpartition(", ")[2]):
            yield f"{path} is {describe_values(old, new)}"

    def _is_edit(self, name: str, key: str) -> bool:
        """Return whether a difference in this column or key is an edit. If not, note the file as reworded."""
        if self.is_same_code or key not in WORDING:
            return True
        self.reworded.add(name)
        return False


def in_report(file: Path, derived: Derived) -> Iterator[str]:
    """Name the passages with verdicts in which report.md or report.html differs from the raw files."""
    findings, layout = derived.findings, layout_of(derived.findings)
    passages = []
    if not derived.unjudged:
        for block in layout.summary(findings):
            subject = "the table of verdicts" if isinstance(block, Table) else "the summary"
            passages += _passages(subject, [block])
    # A report that was written during a sweep has no tables for its tests.
    has_tables = file.is_file() and claims.ESTIMATE.encode() in file.read_bytes()
    for subject, number, judged in _judged_claims(derived):
        passages += _passages(subject, claims.opening(number, judged))
        if has_tables:
            passages += [_Passage(subject, table, True) for table in layout.claim_tables(findings, judged)]
    return _missing_passages(file, passages)


def in_appendix(file: Path, derived: Derived) -> Iterator[str]:
    """Name the passages with verdicts in which the artifact appendix differs from the raw files."""
    passages = []
    if not derived.unjudged:
        passages += _passages("the overall verdict", appendix.abstract(derived.findings))
    for subject, number, judged in _judged_claims(derived):
        passages += _passages(subject, appendix.claim_opening(number, judged))
    return _missing_passages(file, passages)


def header_of(file: Path) -> list[str]:
    """Return the columns of a table that fabrepro wrote. Raise ValueError if it has none."""
    with file.open(encoding="utf-8", newline="") as stream:
        if not (header := next(csv.reader(stream), None)):
            raise ValueError("the table has no header")
        return header


def rows_of(file: Path) -> Iterator[dict[str, str]]:
    """Yield a table's rows exactly as written. A row of the wrong length raises ValueError."""
    # core.table is not used here, since it tidies the fields and so could hide an edit.
    with file.open(encoding="utf-8", newline="") as stream:
        lines = csv.reader(stream)
        header = next(lines, [])
        yield from (dict(zip(header, fields, strict=True)) for fields in lines)


def row_difference(line: int, column: str, old: Mapping[str, str], new: Mapping[str, str]) -> str:
    """Describe how a stored row differs from the expected row in one column."""
    run = f" (the run {new['key']})" if "key" in new else ""
    return f"line {line}{run} has {column} {describe_values(old[column], new[column])}"


def describe_values(old: object, new: object) -> str:
    """Show a stored value and the expected one. Long values start just before their first difference."""
    characters = enumerate(zip_longest(str(old), str(new)))
    start = max(0, next((index for index, (a, b) in characters if a != b), 0) - 30)

    def excerpt(text: str) -> str:
        return ("…" if start else "") + text[start : start + 90] + ("…" if len(text) > start + 90 else "")

    return f"'{excerpt(str(old))}', and the raw files give '{excerpt(str(new))}'"


def is_same_field(old: str, new: str) -> bool:
    """Return whether two fields of a table have the same text, or the same number apart from rounding."""
    try:
        # A run's key, such as 12345e6789012345, can read as infinity.
        return old == new or (math.isfinite(float(new)) and _is_same(float(old), float(new)))
    except ValueError:
        return False


def _is_same(old: object, new: object) -> bool:
    if isinstance(old, float) and isinstance(new, float):
        return math.isclose(old, new, rel_tol=_TOLERANCE)
    return old == new


def _judged_claims(derived: Derived) -> Iterator[tuple[str, int, JudgedClaim]]:
    for number, judged in enumerate(derived.findings.claims, 1):
        if judged.result.claim.id not in derived.unjudged:
            yield f"the claim {judged.result.claim.id}", number, judged


def _passages(subject: str, blocks: Iterable[Block]) -> list[_Passage]:
    """Return the blocks as passages. Other text may come only before a section's heading."""
    return [_Passage(subject, block, isinstance(block, Heading) and block.level > 1) for block in blocks]


def _missing_passages(file: Path, passages: list[_Passage]) -> Iterator[str]:
    """Look for the passages in order, so that swapped verdicts and text added under a heading are found."""
    if not file.is_file():
        yield "it is missing"
        return
    text = file.read_text("utf-8", "replace") + "\n"
    if file.suffix == ".html":
        pieces = _as_html([passage.block for passage in passages])
        position = len("".join(text.partition("<main>\n")[:2]))
    else:
        pieces = [to_markdown([passage.block]) + "\n" for passage in passages]
        position = 0
    if re.search(r"(?m)^(?! {4}).*<!--", text):
        yield "it has a comment, which can hide part of its text"
    wrong, previous_matched = [], True
    for passage, piece in zip(passages, pieces, strict=True):
        start = text.find(piece, position)
        allows_gap = passage.may_follow_other_text or not previous_matched
        previous_matched = start == position or (start > position and allows_gap)
        if previous_matched:
            position = start + len(piece)
        else:
            wrong.append(passage.subject)
    yield from (f"{subject} does not match the raw files" for subject in dict.fromkeys(wrong))


def _as_html(blocks: list[Block]) -> list[str]:
    """Return each block's HTML, by rendering one page with a separator between the blocks."""
    separator = Heading(6, "")
    page = to_html("", [part for block in blocks for part in (separator, block)] + [separator])
    return page.split("<h6></h6>\n")[1:-1]
