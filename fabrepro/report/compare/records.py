"""The records of a comparison: read, judged and named."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from string import ascii_uppercase

from fabrepro.errors import BadInput
from fabrepro.record.contents import read_contents
from fabrepro.record.manifest import Manifest
from fabrepro.record.store import Record
from fabrepro.report.findings import Findings, find
from fabrepro.study.analysis import Functions
from fabrepro.study.load import Source


@dataclass(frozen=True, eq=False)
class Entry:
    letter: str
    # What tells it from the other records.
    name: str
    # The end of its path only, since a comparison is passed on.
    folder: str
    findings: Findings

    @property
    def label(self) -> str:
        return f"{self.letter}: {self.name}"

    @property
    def manifest(self) -> Manifest:
        return self.findings.manifest

    @property
    def origin(self) -> str:
        return f"{self.findings.provenance}: {self.findings.origin}"


def letters(entries: Sequence[Entry]) -> str:
    return ", ".join(entry.letter for entry in entries)


def read_manifests(folders: Sequence[Path]) -> list[Manifest]:
    if not 2 <= len(folders) <= len(ascii_uppercase):
        cause = f"a comparison takes 2 to {len(ascii_uppercase)} records, not {len(folders)}"
        raise BadInput(cause, "Name each record's folder.")
    manifests = []
    for index, folder in enumerate(folders):
        manifest = Record(folder).require_runs()
        if any(folder.samefile(earlier) for earlier in folders[:index]):
            raise BadInput("this record is named twice", "Name each record once.", str(folder))
        manifests.append(manifest)
    return manifests


def judge(
    folders: Sequence[Path], manifests: Sequence[Manifest], functions_of: Callable[[Path, Source], Functions]
) -> list[Entry]:
    ends = _ends(folders)
    found = []
    for folder, manifest in zip(folders, manifests, strict=True):
        plan = manifest.plan(folder)
        functions = functions_of(folder, plan.source)
        # No lock is needed, because a run appears whole. Published data would be fetched into the record.
        found.append(find(manifest, plan, read_contents(Record(folder), manifest, plan), [], functions))
    return list(map(Entry, ascii_uppercase, _names(found, ends), ends, found))


def _ends(folders: Sequence[Path]) -> list[str]:
    """As few of each path's last parts as tell it from the others."""
    paths = [folder.resolve().parts[1:] for folder in folders]

    def end(path: tuple[str, ...]) -> str:
        sizes = range(1, len(path))
        size = next((n for n in sizes if sum(other[-n:] == path[-n:] for other in paths) == 1), len(path))
        # A name that is not UTF-8 could not be written out.
        return "/".join(path[-size:]).encode(errors="replace").decode()

    return [end(path) for path in paths]


def _names(found: Sequence[Findings], ends: Sequence[str]) -> list[str]:
    traits = [
        [
            each.manifest.site,
            each.manifest.backend,
            f"Linux {each.kernel}" * bool(each.kernel),
            f"profile {each.manifest.profile}" if each.manifest.profile else "",
            f"seed {each.manifest.seed}" * (not each.manifest.imported),
        ]
        for each in found
    ]
    telling = [len(set(column)) > 1 for column in zip(*traits, strict=True)]
    telling[-1] = len({each.manifest.seed for each in found if not each.manifest.imported}) > 1
    names = [[part for part, tells in zip(row, telling, strict=True) if part and tells] for row in traits]
    return [
        ", ".join(name if name and names.count(name) == 1 else [*name, end])
        for name, end in zip(names, ends, strict=True)
    ]
