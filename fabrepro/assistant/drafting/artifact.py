"""An artifact's folder, against five good practices for reproducibility. Nothing in it is run."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from pydantic import BaseModel

from fabrepro.core.errors import BadInput
from fabrepro.core.text import decode

MAX_FILES = 20_000
_MAX_READ = 50_000
_DATA = r"\.(csv|tsv|json|h5|hdf5|parquet|npz|npy|fa|fasta|fastq|pcap|dat)(\.gz)?$"
_CODE = r"\.(py|r|sh|c|cc|cpp|ipynb|jl|nf|smk|m|go|rs)$"
_DEPOSIT = r"zenodo|figshare|dryad|osf\.io|\b(GSE|PRJ[A-Z]{2}|SRP)\d+"
_AUTOMATION = (
    r"(^|/)(makefile|snakefile|dvc\.yaml|main\.nf|(run|reproduce)[\w-]*\.(sh|py)|[^/]*\.(smk|cwl|wdl))$"
)
_LOCKS = r"(^|/)([^/]*[.-]lock(\.\w+)?|dockerfile|containerfile|[^/]*\.sif)$"
_HARDWARE = r"\b\d+[ -]?(cores?|v?cpus?|gpus?|gi?b (of )?(ram|memory))\b|\b(xeon|epyc|nvidia|connectx)\b"
_TEST_DATA = r"(^|[/_.-])(tests?|examples?|toy|demo|sample)([/_.-])"
_EXPECTED = r"(^|[/_.-])(expected|golden|reference[_-]?(out|result)\w*)([/_.-]|$)"


class Artifact(BaseModel):
    # By practice, the signs of it that were found. None is a sign that is lacking.
    practices: dict[str, list[str | None]]


def read_artifact(folder: Path) -> Artifact:
    """Look for signs of each good practice in the files' names and the README."""
    names = sorted(islice(_files(folder), MAX_FILES + 1))
    if len(names) > MAX_FILES:
        raise BadInput(f"the artifact has over {MAX_FILES:,} files", "Name a folder within it.", str(folder))

    def first(pattern: str, *more: str) -> str | None:
        return next((n for n in names if all(re.search(each, n, re.I) for each in (pattern, *more))), None)

    def text(name: str | None) -> str:
        if not name:
            return ""
        with (folder / name).open("rb") as stream:
            return decode(stream.read(_MAX_READ))

    def said(pattern: str) -> str | None:
        found = re.search(pattern, readme, re.I)
        return found and f'"{found[0]}" in the README'

    readme, listed = text(first(r"^readme(\.\w+)?$")), first(r"(^|/)requirements[\w-]*\.txt$")
    lines = [line for line in text(listed).splitlines() if line.strip()[:1].isalnum()]
    pins = listed if lines and all("==" in line for line in lines) else None
    return Artifact(
        practices={
            "All data and code are deposited": [first(_CODE), first(_DATA) or said(_DEPOSIT)],
            "The whole pipeline is automated": [first(_AUTOMATION)],
            "Every dependency is pinned": [first(_LOCKS) or pins],
            "The hardware is documented": [said(_HARDWARE)],
            "There are test data and expected outputs": [first(_TEST_DATA, _DATA), first(_EXPECTED)],
        },
    )


def _files(folder: Path) -> Iterator[str]:
    """Yield the folder's files. Links are skipped, as they could bring any of the user's files to a model."""
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        for path in (Path(parent, name) for name in files):
            if path.is_file() and not path.is_symlink():
                yield path.relative_to(folder).as_posix()
