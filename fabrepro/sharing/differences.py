"""Find where a record's tables and verdicts are not what its raw files give under the same rules."""

from __future__ import annotations

import csv
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path
from typing import Any

from fabrepro.claims.findings import Judged
from fabrepro.report.blocks import Block, Heading, Table, to_html, to_markdown
from fabrepro.report.sections import claims
from fabrepro.run.kinds import layout_of
from fabrepro.sharing import appendix
from fabrepro.sharing.derive import Derived, in_file
from fabrepro.sharing.layout import TABLES

# Reading a damaged table or JSON file raises one of these.
DAMAGE = (ValueError, KeyError, TypeError, AttributeError, csv.Error, RecursionError)
# These columns and keys hold fabrepro's own sentences.
WORDING = ("reason", "counts", "difference")

# Another build of SciPy may round otherwise.
_TOLERANCE = 1e-9
_ABSENT = "nothing"


@dataclass
class DataComparison:
    """This compares the data files in `stored` with those in `fresh`, which today's code has just made."""

    stored: Path
    fresh: Path
    derived: Derived
    # Other code may word a reason otherwise, or have other columns.
    is_same_code: bool
    # In these files it did, and those parts were not checked.
    reworded: set[str] = field(default_factory=set)

    def differences(self) -> list[str]:
        return [each for name in ("verdicts.json", *TABLES) for each in in_file(name, self._in_file(name))]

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
            except DAMAGE:
                yield "it is damaged"

    def _in_table(self, name: str) -> Iterator[str]:
        given, header = header_of(self.stored / name), header_of(self.fresh / name)
        if self.is_same_code and given != header:
            yield f"its columns differ: {', '.join(sorted(set(given) ^ set(header)))[:200] or 'in order'}"
            return
        if not set(given) <= set(header):
            yield f"the raw files give no column {', '.join(sorted(set(given) - set(header)))[:200]}"
            return
        for line, (old, new) in enumerate(
            zip_longest(rows_of(self.stored / name), rows_of(self.fresh / name)), 2
        ):
            if old is None or new is None:
                yield f"line {line} is " + ("missing" if old is None else "not from the raw files")
            elif wrong := [c for c in given if not is_same_field(old[c], new[c]) and self._counts(name, c)]:
                yield row_difference(line, wrong[0], old, new)

    def _in_verdicts(self, name: str) -> Iterator[str]:
        both = [json.loads((folder / name).read_bytes()) for folder in (self.stored, self.fresh)]
        for document in both:
            listed = document.pop("claims")
            document["claims"] = " ".join(claim["id"] for claim in listed)
            for claim in listed:
                is_known = claim["id"] not in self.derived.unjudged
                document[f"the claim {claim['id']}"] = claim if is_known else {"says": claim["says"]}
            if self.derived.unjudged:
                document["overall"] = document["counts"] = None
        yield from self._in_value(name, "", both[0], both[1])

    def _in_value(self, name: str, place: str, then: Any, now: Any) -> Iterator[str]:
        if isinstance(then, list) and isinstance(now, list):
            then, now = (dict(enumerate(each, 1)) for each in (then, now))
        if isinstance(then, Mapping) and isinstance(now, Mapping):
            for key in dict.fromkeys([*now, *then]):
                # Later code may have added a key, but no item of a list.
                if key in then or self.is_same_code or isinstance(key, int):
                    inner = f"{place}, {key}" if place else key
                    yield from self._in_value(name, inner, then.get(key, _ABSENT), now.get(key, _ABSENT))
        elif not _is_same(then, now) and self._counts(name, place.rpartition(", ")[2]):
            yield f"{place} is {contrast(then, now)}"

    def _counts(self, name: str, key: str) -> bool:
        """Say whether a difference in this column or key is an edit, and note it if it is only wording."""
        if self.is_same_code or key not in WORDING:
            return True
        self.reworded.add(name)
        return False


def header_of(file: Path) -> list[str]:
    with file.open(encoding="utf-8", newline="") as stream:
        if not (header := next(csv.reader(stream), None)):
            raise ValueError("the table has no header")
        return header


def rows_of(file: Path) -> Iterator[dict[str, str]]:
    """Yield a table's rows. One with too few or too many fields raises ValueError."""
    with file.open(encoding="utf-8", newline="") as stream:
        lines = csv.reader(stream)
        header = next(lines, [])
        yield from (dict(zip(header, fields, strict=True)) for fields in lines)


def row_difference(line: int, column: str, old: Mapping[str, str], new: Mapping[str, str]) -> str:
    run = f" (the run {new['key']})" if "key" in new else ""
    return f"line {line}{run} has {column} {contrast(old[column], new[column])}"


def contrast(then: object, now: object) -> str:
    texts = str(then), str(now)
    # Long ones are shown from just before where they part.
    start = max(0, next((at for at, (a, b) in enumerate(zip_longest(*texts)) if a != b), 0) - 30)
    old, new = (
        "…" * (start > 0) + text[start : start + 90] + "…" * (len(text) > start + 90) for text in texts
    )
    return f"'{old}', and the raw files give '{new}'"


def is_same_field(then: str, now: str) -> bool:
    try:
        # A key such as 12345e6789012345 reads as infinity.
        return then == now or (math.isfinite(float(now)) and _is_same(float(then), float(now)))
    except ValueError:
        return False


def _is_same(then: object, now: object) -> bool:
    if isinstance(then, float) and isinstance(now, float):
        return math.isclose(then, now, rel_tol=_TOLERANCE)
    return then == now


# MERGED: Where the reports and the appendix do not say what the raw files give.
# The blocks that a file must hold, each with what it is about, and whether others may come before it.
Wanted = Iterable[tuple[str, Block, bool]]


def in_report(file: Path, derived: Derived) -> Iterator[str]:
    findings = derived.findings
    wanted = [
        ("the table of verdicts" if isinstance(block, Table) else "the summary", block, _begins(block))
        for block in ([] if derived.unjudged else layout_of(findings).summary(findings))
    ]
    # A report from mid-sweep has no table for any test.
    has_tables = file.is_file() and claims.ESTIMATE.encode() in file.read_bytes()
    for about, number, judged in _judged(derived):
        wanted += [(about, block, _begins(block)) for block in claims.opening(number, judged)]
        wanted += [
            (about, table, True) for table in layout_of(findings).claim_tables(findings, judged) if has_tables
        ]
    return _in_text(file, wanted)


def in_appendix(file: Path, derived: Derived) -> Iterator[str]:
    abstract = [] if derived.unjudged else appendix.abstract(derived.findings)
    wanted = [("the overall verdict", block, _begins(block)) for block in abstract]
    for about, number, judged in _judged(derived):
        wanted += [(about, block, _begins(block)) for block in appendix.opening(number, judged)]
    return _in_text(file, wanted)


def _judged(derived: Derived) -> Iterator[tuple[str, int, Judged]]:
    for number, judged in enumerate(derived.findings.claims, 1):
        if (claim := judged.result.claim.id) not in derived.unjudged:
            yield f"the claim {claim}", number, judged


def _begins(block: Block) -> bool:
    return isinstance(block, Heading) and block.level > 1


def _in_text(file: Path, wanted: Wanted) -> Iterator[str]:
    """In order, so that two claims cannot swap their verdicts, and with nothing put in under a heading."""
    if not file.is_file():
        yield "it is missing"
        return
    text, wanted = file.read_text("utf-8", "replace") + "\n", list(wanted)
    blocks = [block for _, block, _ in wanted]
    if file.suffix == ".html":
        pieces, at = _as_html(blocks), len("".join(text.partition("<main>\n")[:2]))
    else:
        pieces, at = [to_markdown([each]) + "\n" for each in blocks], 0
    if re.search(r"(?m)^(?! {4}).*<!--", text):
        yield "it has a comment, which can hide what it says"
    wrong, is_in_step = {}, True
    for (about, _, is_apart), piece in zip(wanted, pieces, strict=True):
        is_next = is_in_step and not is_apart
        found = text.find(piece, at)
        if is_in_step := found == at or (found > at and not is_next):
            at = found + len(piece)
        else:
            wrong[about] = f"{about} is not as the raw files give it"
    yield from wrong.values()


def _as_html(blocks: list[Block]) -> list[str]:
    mark = Heading(6, "")
    page = to_html("", [each for block in blocks for each in (mark, block)] + [mark])
    return page.split("<h6></h6>\n")[1:-1]
