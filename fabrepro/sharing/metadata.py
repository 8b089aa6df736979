"""Write a package's metadata: its RO-Crate, and the software that made it."""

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
from fabrepro.sharing import archive
from fabrepro.sharing.archive import Sums
from fabrepro.sharing.layout import CRATE, RECORD, REQUIREMENTS, SOFTWARE, STUDY, files_in
from fabrepro.sharing.secrets import refuse_secrets

# MERGED: The fabrepro that made a package, and its libraries' versions. fabrepro is on no package index.
WHEEL = f"{SOFTWARE}/fabrepro-{fabrepro.__version__}-py3-none-any.whl"
INSTALL = f"pip install --constraint {REQUIREMENTS} {WHEEL}"
_INFO = f"fabrepro-{fabrepro.__version__}.dist-info"


def write_software(folder: Path) -> None:
    (folder / SOFTWARE).mkdir()
    contents = dict(_contents())
    # A checkout's playbooks/ may have gained a key.
    refuse_secrets(contents.items(), of_environment=False)
    listed = [f"{name},sha256={_digest(content)},{len(content)}\n" for name, content in contents.items()]
    contents[f"{_INFO}/RECORD"] = "".join([*listed, f"{_INFO}/RECORD,,\n"]).encode()
    with zipfile.ZipFile(folder / WHEEL, "w") as wheel:
        for name, content in contents.items():
            entry = zipfile.ZipInfo(name)
            entry.external_attr = (0o100755 if content.startswith(b"#!") else 0o100644) << 16
            wheel.writestr(entry, content, zipfile.ZIP_DEFLATED)
    head = f"# fabrepro's libraries when this was exported, on Python {platform.python_version()}.\n"
    (folder / REQUIREMENTS).write_text(head + "".join(f"{n}=={v}\n" for n, v in sorted(_libraries().items())))


def _contents() -> Iterator[tuple[str, bytes]]:
    """From the installed files, since a build would need the network or a checkout."""
    own = Path(fabrepro.__file__).resolve().parent
    folders = {f"fabrepro/{path.name}": path for path in sorted(own.iterdir()) if path.name[0] != "."}
    folders = {name: path for name, path in folders.items() if path.name not in ("bundled", "__pycache__")}
    # No studies: the package has its own, and a checkout may hold unpublished ones.
    folders |= {f"fabrepro/bundled/{name}": environment.bundled(name) for name in ("topologies", "playbooks")}
    for name, path in folders.items():
        yield from ((Path(name, f.relative_to(path)).as_posix(), f.read_bytes()) for f in files_in(path))
    installed = metadata.distribution("fabrepro")
    for name in ("METADATA", "entry_points.txt", "licenses/LICENSE"):
        yield f"{_INFO}/{name}", (installed.read_text(name) or "").encode()
    yield (
        f"{_INFO}/WHEEL",
        b"Wheel-Version: 1.0\nGenerator: fabrepro\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    )


def _digest(content: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(content).digest()).decode().rstrip("=")


def _libraries() -> dict[str, str]:
    """All that are installed of what fabrepro and its extras need."""
    extras = metadata.metadata("fabrepro").get_all("Provides-Extra") or []
    wanted, seen, versions = [("fabrepro", extra) for extra in ("", *extras)], set(), {}
    while wanted:
        if (each := wanted.pop()) in seen:
            continue
        seen.add(each)
        try:
            installed = metadata.distribution(each[0])
        except metadata.PackageNotFoundError:
            continue
        versions[each[0]] = installed.version
        for need in map(Requirement, installed.requires or ()):
            if not need.marker or need.marker.evaluate({"extra": each[1]}):
                wanted += [(canonicalize_name(need.name), extra) for extra in ("", *need.extras)]
    del versions["fabrepro"]
    return versions


# MERGED: Citation metadata, as an RO-Crate 1.1.
_SPECIFICATION = "https://w3id.org/ro/crate/1.1"
_NO_LICENCE = "No licence is given. Ask the authors before you reuse this."
_FORMATS = {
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
    authors: Sequence[str] = ()
    # An SPDX identifier.
    licence: str = ""


def describe(findings: Findings) -> str:
    paper = findings.plan.source.study.paper.rstrip(".")
    return (
        f"The study '{title(findings)}' with its raw results, verdicts and report"
        f" ({findings.provenance}: {findings.origin})." + f" It tests the claims of: {paper}." * bool(paper)
    )


def crate(findings: Findings, credit: Credit, sums: Sums) -> str:
    manifest, paper = findings.manifest, findings.plan.source.study.paper
    parts = [_part(name, sha256) for name, sha256 in _parts(sums).items()]
    people = [
        {"@id": f"#author-{number}", "@type": "Person", "name": name}
        for number, name in enumerate(credit.authors, 1)
    ]
    tools = [
        {"@id": f"#tool-{quote(name)}", "@type": "SoftwareApplication", "name": name, "version": version}
        for name, version in {**manifest.versions, "Linux": findings.kernel}.items()
        if version
    ]
    licence = {
        "@id": f"http://spdx.org/licenses/{credit.licence}" if credit.licence else "#licence",
        "@type": "CreativeWork",
        "name": credit.licence or _NO_LICENCE,
    }
    papers = [{"@id": "#paper", "@type": "ScholarlyArticle", "name": paper}] * bool(paper)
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
        "license": {"@id": licence["@id"]},
        **{key: _links(each) for key, each in (("author", people), ("citation", papers)) if each},
        "mentions": _links([action]),
        "hasPart": _links(parts),
    }
    itself = {
        "@id": CRATE,
        "@type": "CreativeWork",
        "conformsTo": {"@id": _SPECIFICATION},
        "about": {"@id": "./"},
    }
    graph = [itself, root, *people, licence, *papers, action, *tools, *parts]
    return json.dumps({"@context": f"{_SPECIFICATION}/context", "@graph": graph}, indent=1) + "\n"


def changed_parts(folder: Path, sums: Sums) -> Iterator[str]:
    """The files and folders that are not as the crate lists them, were SHA256SUMS made anew."""
    try:
        graph = json.loads((folder / CRATE).read_bytes())["@graph"]
        listed = {each["name"]: each["identifier"] for each in graph if "identifier" in each}
        found = {name: f"sha256:{sha256}" for name, sha256 in _parts(sums).items()}
        yield from sorted(name for name in {*listed, *found} if listed.get(name) != found.get(name))
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        yield CRATE


def _parts(sums: Sums) -> dict[str, str]:
    """A run's folder is one part, with the fingerprint of its files, to keep the crate small."""
    parts, runs = {}, dict[str, dict[str, str]]()
    for name, sha256 in sorted(sums.items()):
        if name.startswith(f"{RECORD}/runs/") and len(steps := name.split("/", 3)) == 4:
            runs.setdefault("/".join(steps[:3]) + "/", {})[steps[3]] = sha256
        elif name != CRATE:
            parts[name] = sha256
    return parts | {name: archive.fingerprint(files) for name, files in runs.items()}


def _part(name: str, sha256: str) -> dict[str, str]:
    kind = _FORMATS.get(name.rpartition(".")[2])
    part = {"@id": quote(name), "@type": "Dataset" if name.endswith("/") else "File", "name": name}
    return part | {"identifier": f"sha256:{sha256}"} | ({"encodingFormat": kind} if kind else {})


def _links(entities: Sequence[dict[str, Any]]) -> list[dict[str, str]]:
    return [{"@id": each["@id"]} for each in entities]
