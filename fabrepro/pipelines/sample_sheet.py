"""A series' sample sheet: a row for each sequencing run, which a person may have completed."""

from __future__ import annotations

import csv
import gzip
import io
import os
import re
import urllib.request
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path

from fabrepro.core import table
from fabrepro.core.errors import BadInput, Failure
from fabrepro.study.pipeline import Data

# MERGED: The sequencing runs of a GEO series. GEO describes its samples, and ENA has SRA's reads as FASTQ.
GEO = "https://ftp.ncbi.nlm.nih.gov/geo/series"
ENA = "https://www.ebi.ac.uk/ena/portal/api/filereport"
_FIELDS = "run_accession,experiment_accession,library_strategy,fastq_ftp,fastq_md5,fastq_bytes"


def runs_of(series: str) -> list[dict[str, str]]:
    """A row for each run, with a column for each of its sample's characteristics."""
    shelf = f"GSE{series[3:-3]}nnn"
    soft = _get(f"{GEO}/{shelf}/{series}/soft/{series}_family.soft.gz")
    by_experiment: dict[str, list[dict[str, str]]] = {}
    for project in dict.fromkeys(re.findall(r"(?m)^!Series_relation = BioProject: \S*?(PRJ\w+)", soft)):
        report = _get(f"{ENA}?accession={project}&result=read_run&fields={_FIELDS}&format=tsv")
        for run in csv.DictReader(io.StringIO(report), delimiter="\t"):
            by_experiment.setdefault(run.get("experiment_accession", ""), []).append(run)
    rows = [
        {**about, **_files(run)}
        for about, experiments in _samples(soft)
        for experiment in experiments
        for run in by_experiment.get(experiment, ())
        if run.get("fastq_ftp")
    ]
    if not rows:
        raise Failure(f"ENA lists no FASTQ files for the samples of {series}")
    return rows


def _samples(soft: str) -> Iterator[tuple[dict[str, str], list[str]]]:
    for block in soft.split("\n^SAMPLE = ")[1:]:
        traits = re.findall(r"(?m)^!Sample_characteristics_ch1 = ([^:\n]+): *(.*)", block)
        about = {re.sub(r"\W+", "_", name.strip().lower()): value.strip() for name, value in traits}
        title = "".join(re.findall(r"(?m)^!Sample_title = (.*)", block)).strip()
        experiments = re.findall(r"(?m)^!Sample_relation = SRA: \S*?([SED]RX\d+)", block)
        yield {"sample": "", "title": "", **about} | {"sample": block.split()[0], "title": title}, experiments


def _files(run: dict[str, str]) -> dict[str, str]:
    files = list(zip(*(run[f"fastq_{key}"].split(";") for key in ("ftp", "md5", "bytes")), strict=False))
    # Beside a pair, a third file has the reads that lost their mate.
    pair = [file for file in files if re.search(r"_[12]\.fastq\.gz$", file[0])]
    places, md5s, sizes = zip(*(sorted(pair) if len(pair) == 2 else files), strict=True)
    # ENA leaves the scheme out, and serves the same paths as it does its reports.
    scheme = ENA.partition(":")[0]
    return {
        "run": run["run_accession"],
        "strategy": run["library_strategy"],
        "urls": ";".join(f"{scheme}://{place}" for place in places),
        "md5s": ";".join(md5s),
        "bytes": ";".join(sizes),
    }


def _get(url: str) -> str:
    if os.environ.get("FABREPRO_OFFLINE"):
        raise Failure(f"{url.partition('?')[0]} cannot be read, since FABREPRO_OFFLINE is set")
    try:
        with urllib.request.urlopen(url, timeout=30) as reply:
            raw: bytes = reply.read()
        return (gzip.decompress(raw) if url.endswith(".gz") else raw).decode(errors="replace")
    except (OSError, EOFError, HTTPException, zlib.error) as error:
        why = getattr(error, "code", None) or type(error).__name__
        raise Failure(f"{url.partition('?')[0]} could not be read ({why})") from None


_OWN = ("sample", "urls", "md5s", "bytes")
_SHAPES = {"urls": r"https?://[^\s@]+/\w[\w.+-]*", "md5s": "[0-9a-fA-F]{32}", "bytes": r"\d{1,15}"}


@dataclass(frozen=True)
class Download:
    url: str
    md5: str
    size_bytes: int

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]


@dataclass(frozen=True)
class Sheet:
    # As a stage gets them: the sample, its files' names and the study's columns.
    rows: list[dict[str, str]]
    downloads: list[Download]


def read_sheet(file: Path, data: Data) -> Sheet:
    """Only the rows that the study takes."""
    asked = list(dict.fromkeys([*data.columns, *filter(None, [data.paper.by])]))
    rows, downloads = [], {}
    for line, row in named_rows(file, [*_OWN, *asked, *data.only]):
        place = f"{file}:{line}"
        if any(row[key] and row[key].lower() not in map(str.lower, kept) for key, kept in data.only.items()):
            continue
        if empty := [name for name in row if not row[name]]:
            hint = "Fill it in from the sample's title, or delete the rows that are not wanted."
            raise BadInput(f"this sample has no {' or '.join(empty)}", hint, place)
        if not re.fullmatch(r"\w[\w.-]{0,99}", row["sample"], re.ASCII):
            raise BadInput(f"'{row['sample'][:50]}' cannot name a sample", "Use letters and digits.", place)
        files = _downloads(row, place)
        for each in files:
            if each.name in downloads or each.name == "samples.csv":
                raise BadInput(f"the file {each.name} is listed twice", "Keep one of the rows.", place)
            downloads[each.name] = each
        row |= {name: _as_allowed(row, name, words, place) for name, words in data.columns.items() if words}
        names = ";".join(each.name for each in files)
        rows.append({"sample": row["sample"], "files": names, **{name: row[name] for name in asked}})
    if not rows:
        raise BadInput("the study takes none of these samples", "Check the study's 'only'.", str(file))
    # The order of the rows is no reason to run anything again.
    return Sheet(
        sorted(rows, key=lambda row: (row["sample"], row["files"])), [downloads[n] for n in sorted(downloads)]
    )


def named_rows(
    file: Path, columns: list[str], distinct: bool = False
) -> Iterator[tuple[int, dict[str, str]]]:
    """Those columns of each row, with its line."""
    found = table.parse(table.read_bytes(file), str(file), lambda heading: heading.lower() in columns)
    header = [heading.lower() for heading in found.header[1]]
    for name in columns:
        if header.count(name) != 1:
            cause = f"the column '{name}' is {'repeated' if name in header else 'missing'}"
            raise found.error(found.header[0], cause, "Give it once, in the header.")
    for line, fields in {tuple(row[1]): row for row in found.rows}.values() if distinct else found.rows:
        yield line, {name: fields[header.index(name)] for name in columns}


def _as_allowed(row: dict[str, str], name: str, words: Sequence[str], place: str) -> str:
    for word in words:
        if word.lower() == row[name].lower():
            return word
    raise BadInput(f"the study knows no {name} '{row[name][:50]}'", f"Use one of: {', '.join(words)}.", place)


def _downloads(row: dict[str, str], place: str) -> list[Download]:
    listed = {name: [part.strip() for part in row[name].split(";")] for name in _SHAPES}
    for name, parts in listed.items():
        if len(parts) != len(listed["urls"]) or not all(
            re.fullmatch(_SHAPES[name], p, re.ASCII) for p in parts
        ):
            hint = "Give each file's address, MD5 and size in bytes, with ';' between those of a pair."
            raise BadInput(f"the {name} of this row cannot be read", hint, place)
    return [Download(url, md5.lower(), int(size)) for url, md5, size in zip(*listed.values(), strict=True)]
