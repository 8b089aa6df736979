"""How a data set falls short of what the paper had."""

from __future__ import annotations

import hashlib
import io
import json
import os
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from fabrepro.core import downloads, environment
from fabrepro.core.errors import BadInput, Failure
from fabrepro.core.table import write_rows
from fabrepro.pipelines import sample_sheet
from fabrepro.pipelines.sample_sheet import Download, named_rows, read_sheet
from fabrepro.study.pipeline import Data, Group, Stock
from fabrepro.study.units import show


@dataclass(frozen=True)
class Found:
    stock: Stock
    # The file, or the sheet as the stages get it.
    path: Path | None = None
    reads: tuple[Download, ...] = ()
    # Why it could not be got.
    why: str = ""


def look_for(data: Data) -> Found:
    """On this machine alone."""
    if data.geo:
        # A sheet that another profile drafted must not start downloads that nobody asked for.
        sheets = _sheets(data.geo)[: -1 if data.optional else None]
        if sheet := next((file for file in sheets if file.is_file()), None):
            return _series(sheet, data)
        return Found(Stock(state="absent" if data.optional else "to download"))
    assert data.sha256
    if file := downloads.at_hand(place_of(data), data.sha256):
        return _file(file, data)
    return Found(Stock(state="to download", sha256=data.sha256))


def fetch(data: Data) -> Found:
    """The file, or a series' list of samples. Its reads are left to the machine that needs them."""
    try:
        if data.geo:
            _draft_sheet(data.geo, data)
        else:
            assert data.sha256
            downloads.download(address_of(data), data.sha256)
    except Failure as failure:
        return Found(Stock(state="absent"), why=failure.cause)
    return look_for(data)


def address_of(data: Data) -> str:
    if data.geo:
        return f"https://www.ncbi.nlm.nih.gov/geo/query/acc.cgi?acc={data.geo}"
    return data.url or f"{downloads.GITHUB_RAW}/{data.repository}/{data.commit}/{data.path}"


def place_of(data: Data) -> str:
    """Under the folder that FABREPRO_DATA names."""
    if data.geo:
        return f"geo/{data.geo}/samples.csv"
    return data.url.rpartition("/")[2] if data.url else f"{data.repository}/{data.path}"


def _sheets(series: str) -> list[Path]:
    folders = filter(None, [os.environ.get("FABREPRO_DATA"), str(environment.cache())])
    return [Path(folder, "geo", series, "samples.csv") for folder in folders]


def _draft_sheet(series: str, data: Data) -> None:
    rows = sample_sheet.runs_of(series)
    asked = [*data.columns, *data.only, *filter(None, [data.paper.by])]
    columns = list(dict.fromkeys(["sample", "title", *asked, *(name for row in rows for name in row)]))
    _keep(_sheets(series)[-1], _csv(columns, rows))


def _file(file: Path, data: Data) -> Found:
    assert data.sha256
    stock = Stock(state="there", sha256=data.sha256, size_bytes=file.stat().st_size)
    if data.paper.samples or data.paper.by:
        # A copy of a row is no further sample.
        rows = [row for _, row in named_rows(file, [data.paper.by] if data.paper.by else [], distinct=True)]
        stock.samples, stock.groups = len(rows), _groups(rows, data)
    return Found(stock, file)


def _series(file: Path, data: Data) -> Found:
    sheet = read_sheet(file, data)
    samples: dict[str, Mapping[str, str]] = {}
    for row in sheet.rows:
        if {**samples.setdefault(row["sample"], row), "files": ""} != {**row, "files": ""}:
            cause = f"the rows of the sample {row['sample']} describe it differently"
            raise BadInput(cause, "Rows with one name are lanes of one sample.", str(file))
    text = _csv(list(sheet.rows[0]), sheet.rows)
    sha256 = hashlib.sha256(json.dumps([text, [each.md5 for each in sheet.downloads]]).encode()).hexdigest()
    size = sum(each.size_bytes for each in sheet.downloads)
    groups = _groups(samples.values(), data)
    stock = Stock(state="listed", sha256=sha256, size_bytes=size, samples=len(samples), groups=groups)
    return Found(stock, _keep(environment.cache() / "sheets" / sha256, text), tuple(sheet.downloads))


def _groups(rows: Iterable[Mapping[str, str]], data: Data) -> dict[str, int]:
    return dict(Counter(row[data.paper.by].lower() for row in rows)) if data.paper.by else {}


def _csv(columns: list[str], rows: Iterable[Mapping[str, str]]) -> str:
    text = io.StringIO()
    write_rows(text, columns, rows)
    return text.getvalue()


def _keep(file: Path, text: str) -> Path:
    file.parent.mkdir(parents=True, exist_ok=True)
    new = file.with_name(f"{file.name}.{os.getpid()}")
    new.write_text(text, encoding="utf-8")
    return new.replace(file)


def missing(data: Data, stock: Stock, named: Collection[str] = ()) -> list[str]:
    """The groups that have no sample: of those that are named, or of all."""
    return [g.label or g.name for g in _groups_asked(data, named) if not stock.groups.get(g.name.lower())]


def shortfall(data: Data, stock: Stock, named: Collection[str] = ()) -> str:
    """For a result that rests on the named groups, or on all. Empty where nothing is lacking."""
    groups, paper = _groups_asked(data, named), data.paper
    parts = [f"no {name}" for name in missing(data, stock, named)]
    parts += [
        f"{count} of the {group.samples} samples of {group.label or group.name}"
        for group in groups
        if 0 < (count := stock.groups.get(group.name.lower(), 0)) < (group.samples or 0)
    ]
    # Unless each group's size is known, the missing samples may be theirs.
    is_vouched_for = named and groups and all(group.samples for group in groups)
    if not is_vouched_for and (stock.samples or 0) < (paper.samples or 0):
        parts.insert(0, f"{stock.samples} of the paper's {paper.samples} samples")
    return ", and ".join(parts)


def _groups_asked(data: Data, named: Collection[str]) -> list[Group]:
    return [group for group in data.paper.groups if not named or group.name.lower() in map(str.lower, named)]


def describe(data: Data, stock: Stock) -> str:
    """In one line."""
    source = data.geo or data.repository or data.url
    size = show(stock.size_bytes, "size", 2)
    state = {
        "there": f"there, {size}, SHA-256 checked",
        "listed": f"listed, {size} of reads, each checked against its MD5 before use",
        "to download": "to be downloaded",
        "absent": "ABSENT",
    }[stock.state]
    has = stock.samples and (shortfall(data, stock) or f"{stock.samples} samples")
    return f"{data.label} ({source}): {state}" + f"; it has {has}" * bool(has)
