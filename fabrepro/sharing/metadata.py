"""Write a package's citation metadata, as an RO-Crate 1.1, and a copy of the software that made it."""

from __future__ import annotations

import base64
import hashlib
import json
import platform
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any
from urllib.parse import quote

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import fabrepro
from fabrepro.claims.findings import Findings
from fabrepro.core import environment
from fabrepro.record.manifest import now
from fabrepro.report.sections.summary import title
from fabrepro.sharing.archive import Checksums, fingerprint
from fabrepro.sharing.layout import CRATE, RECORD, REQUIREMENTS, SOFTWARE, STUDY, files_in
from fabrepro.sharing.secrets import refuse_secrets

WHEEL = f"{SOFTWARE}/fabrepro-{fabrepro.__version__}-py3-none-any.whl"
INSTALL = f"pip install --constraint {REQUIREMENTS} {WHEEL}"
_DIST_INFO = f"fabrepro-{fabrepro.__version__}.dist-info"
_WHEEL_INFO = b"Wheel-Version: 1.0\nGenerator: fabrepro\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
_SPECIFICATION = "https://w3id.org/ro/crate/1.1"
_NO_LICENCE = "No licence is given. Ask the authors before you reuse this."
_MEDIA_TYPES = {
    "csv": "text/csv",
    "html": "text/html",
    "ipynb": "application/x-ipynb+json",
    "json": "application/json",
    "md": "text/markdown",
    "py": "text/x-python",
    "sh": "application/x-sh",
    "txt": "text/plain",
    "whl": "application/zip",
    "yaml": "application/yaml",
}


@dataclass(frozen=True)
class Credit:
    """A package's authors, and the SPDX identifier of its licence."""

    authors: Sequence[str] = ()
    licence: str = ""


def describe(findings: Findings) -> str:
    """Describe the package in a sentence or two, for the appendix, the crate and the Weave."""
    paper = findings.plan.source.study.paper.rstrip(".")
    text = f"The study '{title(findings)}' with its raw results, verdicts and report"
    text += f" ({findings.provenance}: {findings.origin})."
    return f"{text} It tests the claims of: {paper}." if paper else text


def crate(findings: Findings, credit: Credit, checksums: Checksums) -> str:
    """Return the text of ro-crate-metadata.json for a package whose files have these checksums."""
    manifest, paper = findings.manifest, findings.plan.source.study.paper
    parts = [_part_entity(name, sha256) for name, sha256 in _parts(checksums).items()]
    people = [
        {"@id": f"#author-{number}", "@type": "Person", "name": name}
        for number, name in enumerate(credit.authors, 1)
    ]
    tools = [
        {"@id": f"#tool-{quote(name)}", "@type": "SoftwareApplication", "name": name, "version": version}
        for name, version in {**manifest.versions, "Linux": findings.kernel}.items()
        if version
    ]
    licence_id = f"http://spdx.org/licenses/{credit.licence}" if credit.licence else "#licence"
    licence = {"@id": licence_id, "@type": "CreativeWork", "name": credit.licence or _NO_LICENCE}
    papers = [{"@id": "#paper", "@type": "ScholarlyArticle", "name": paper}] if paper else []
    action = {
        "@id": "#making",
        "@type": "CreateAction",
        "name": "fabrepro import" if manifest.imported else f"fabrepro reproduce, on {findings.origin}",
        "startTime": manifest.started,
        "endTime": max([manifest.started, *(run.stored.finished for run in findings.runs)]),
        "instrument": _links(tools),
        "object": {"@id": f"{STUDY}/study.yaml"},
        "result": [{"@id": f"{RECORD}/{name}"} for name in ("runs.csv", "verdicts.json", "report.html")],
    }
    root = {
        "@id": "./",
        "@type": "Dataset",
        "name": title(findings),
        "description": describe(findings),
        "datePublished": now()[:10],
        "license": {"@id": licence_id},
        **{key: _links(entities) for key, entities in (("author", people), ("citation", papers)) if entities},
        "mentions": _links([action]),
        "hasPart": _links(parts),
    }
    descriptor = {
        "@id": CRATE,
        "@type": "CreativeWork",
        "conformsTo": {"@id": _SPECIFICATION},
        "about": {"@id": "./"},
    }
    graph = [descriptor, root, *people, licence, *papers, action, *tools, *parts]
    return json.dumps({"@context": f"{_SPECIFICATION}/context", "@graph": graph}, indent=1) + "\n"


def changed_parts(folder: Path, checksums: Checksums) -> list[str]:
    """Name the files and run folders that differ from the crate, even if SHA256SUMS was rewritten."""
    try:
        graph = json.loads((folder / CRATE).read_bytes())["@graph"]
        listed = {entity["name"]: entity["identifier"] for entity in graph if "identifier" in entity}
        actual = {name: f"sha256:{sha256}" for name, sha256 in _parts(checksums).items()}
        return sorted(name for name in {*listed, *actual} if listed.get(name) != actual.get(name))
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return [CRATE]


def write_software(folder: Path) -> None:
    """Write a wheel of this fabrepro, which is on no package index, and the versions of its libraries."""
    (folder / SOFTWARE).mkdir()
    contents = dict(_wheel_files())
    # Somebody may have put a key into a checkout's playbooks/.
    refuse_secrets(contents.items(), check_environment=False)
    listed = [f"{name},sha256={_wheel_digest(data)},{len(data)}\n" for name, data in contents.items()]
    contents[f"{_DIST_INFO}/RECORD"] = "".join([*listed, f"{_DIST_INFO}/RECORD,,\n"]).encode()
    with zipfile.ZipFile(folder / WHEEL, "w") as wheel:
        for name, data in contents.items():
            entry = zipfile.ZipInfo(name)
            entry.external_attr = (0o100755 if data.startswith(b"#!") else 0o100644) << 16
            wheel.writestr(entry, data, zipfile.ZIP_DEFLATED)
    comment = f"# fabrepro's libraries when this was exported, on Python {platform.python_version()}.\n"
    pins = "".join(f"{name}=={version}\n" for name, version in sorted(_library_versions().items()))
    (folder / REQUIREMENTS).write_text(comment + pins)


def _parts(checksums: Checksums) -> dict[str, str]:
    """Return the checksums that the crate lists. To keep it small, a run's folder has one for all files."""
    parts, runs = {}, dict[str, dict[str, str]]()
    for name, sha256 in sorted(checksums.items()):
        if name.startswith(f"{RECORD}/runs/") and name.count("/") >= 3:
            _, _, key, file = name.split("/", 3)
            runs.setdefault(f"{RECORD}/runs/{key}/", {})[file] = sha256
        elif name != CRATE:
            parts[name] = sha256
    return parts | {name: fingerprint(files) for name, files in runs.items()}


def _part_entity(name: str, sha256: str) -> dict[str, str]:
    kind = "Dataset" if name.endswith("/") else "File"
    entity = {"@id": quote(name), "@type": kind, "name": name, "identifier": f"sha256:{sha256}"}
    if media_type := _MEDIA_TYPES.get(name.rpartition(".")[2]):
        entity["encodingFormat"] = media_type
    return entity


def _links(entities: Sequence[dict[str, Any]]) -> list[dict[str, str]]:
    return [{"@id": entity["@id"]} for entity in entities]


def _wheel_files() -> Iterator[tuple[str, bytes]]:
    """Yield the installed files, since building a wheel would need the network or a checkout."""
    root = Path(fabrepro.__file__).resolve().parent
    paths = (path for path in sorted(root.iterdir()) if not path.name.startswith("."))
    sources = {f"fabrepro/{path.name}": path for path in paths if path.name not in ("bundled", "__pycache__")}
    # Studies are left out. The package has its own, and a checkout may hold unpublished ones.
    sources |= {f"fabrepro/bundled/{name}": environment.bundled(name) for name in ("topologies", "playbooks")}
    for name, path in sources.items():
        for file in files_in(path):
            yield Path(name, file.relative_to(path)).as_posix(), file.read_bytes()
    installed = metadata.distribution("fabrepro")
    for name in ("METADATA", "entry_points.txt", "licenses/LICENSE"):
        yield f"{_DIST_INFO}/{name}", (installed.read_text(name) or "").encode()
    yield f"{_DIST_INFO}/WHEEL", _WHEEL_INFO


def _wheel_digest(content: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(content).digest()).decode().rstrip("=")


def _library_versions() -> dict[str, str]:
    """Return the version of each installed library that fabrepro or its extras need, directly or not."""
    extras = metadata.metadata("fabrepro").get_all("Provides-Extra") or []
    pending = [("fabrepro", extra) for extra in ("", *extras)]
    seen, versions = set(), {}
    while pending:
        name, extra = pending.pop()
        if (name, extra) in seen:
            continue
        seen.add((name, extra))
        try:
            installed = metadata.distribution(name)
        except metadata.PackageNotFoundError:
            continue
        versions[name] = installed.version
        for need in map(Requirement, installed.requires or ()):
            if not need.marker or need.marker.evaluate({"extra": extra}):
                pending += [(canonicalize_name(need.name), its_extra) for its_extra in ("", *need.extras)]
    del versions["fabrepro"]
    return versions
