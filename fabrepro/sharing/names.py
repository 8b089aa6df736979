"""The names that could tell who made a record, and text without them."""

from __future__ import annotations

import getpass
import json
import os
import pwd
import re
import socket
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from fabrepro.claims.findings import Findings
from fabrepro.core import environment
from fabrepro.record.store import Record
from fabrepro.sharing.secrets import layers

# MERGED: Find the home folders of Linux, macOS and Windows in raw bytes.
# JSON doubles a backslash and may escape a slash, and a URL encodes both.
_SEPARATOR = rb"(?:\\+/?|/|%5[Cc]|%2[Ff])"
_WORD = rb"(?:[\w.@~'\x80-\xff-]|\\+u[0-9a-fA-F]{4}|%(?!5[Cc]|2[Ff])[0-9A-Fa-f]{2})+(?<!')"
# The folder of a user of Windows or macOS may have spaces. Then another separator must end it.
_SPACED = rb"%b(?: %b){1,3}(?=%b)" % (_WORD, _WORD, _SEPARATOR)
_DRIVE = rb"(?<![A-Za-z])[A-Za-z](?::|%3[Aa])"
_HOME = re.compile(
    rb"(?:(?:%b|/mnt/[a-z]|/cygdrive/[a-z])%b(?i:Users|Documents and Settings)|%bUsers)%b(?P<spaced>%b|%b)"
    % (_DRIVE, _SEPARATOR, _SEPARATOR, _SEPARATOR, _SPACED, _WORD)
    + rb"|%b(?:home[s\d]?\d?)%b(?P<plain>%b)" % (_SEPARATOR, _SEPARATOR, _WORD)
    # Clusters have these at the top.
    + rb"|(?<![\w./:-])/(?:users?|u|scratch)/(?P<cluster>%b)" % _WORD
)
# Searching for these first is much quicker, and most files have none.
_HINT = re.compile(rb"home|[Uu]ser|USERS|ettings|ETTINGS|/u/|/scratch/")


def without_homes(content: bytes, stand_in: bytes) -> bytes:
    return _HOME.sub(stand_in, content) if _HINT.search(content) else content


def owners(content: bytes) -> list[str]:
    """Return the names of the users whose home folders the content shows."""
    found = _HOME.finditer(content) if _HINT.search(content) else ()
    names = (each["spaced"] or each["plain"] or b"" for each in found)
    return [name.decode(errors="replace").rstrip(".") for name in dict.fromkeys(names) if name]


PERSON, FOLDER = "anonymous", "/folder"
# Thousands of machines have these, and most are also words in the tools' output.
_COMMON = (
    "root admin user nobody ubuntu debian rocky centos fedora cc ec2-user jovyan runner vagrant fabric linux"
    " localhost localdomain 127.0.0.1 ::1 host hosts inventory node server client guest lab local ssh main"
    f" fabrepro python python3 study record test work data home none shared public default {PERSON}"
)
_PEOPLE = ("user", "credit")
_NO_NAMES = "the and for from with our their group team university institute"
_MIN_LETTERS = 3
# Where raw output shows names. Each begins with plain text, which is quick to search for.
_SHOWN = {
    "host": (rb'"system_info":\s*"\w+ ([\w.-]+) ', rb"\nLinux ([\w.-]+) \d+\.\d+\S* #"),
    "slice": (rb"(fabrepro-[0-9a-f]{12})\b",),
}
_EMAIL = re.compile(rb"\b[\w.+-]{1,64}@(?:[A-Za-z0-9-]+\.)+[A-Za-z]{2,}\b")
# Where a word can only be a name, it goes even if it stays elsewhere.
_PLACES = (
    (re.compile(rb'("system_info":\s*"\w+) [\w.-]+ '), rb"\1 host "),
    (re.compile(rb"\nLinux [\w.-]+ (\d+\.\d+\S* #)"), rb"\nLinux host \1"),
)


@dataclass(frozen=True)
class Names:
    # From a name, in lower case, to what stands in for it.
    hidden: Mapping[str, str]
    # Names that are ordinary words too, and stay.
    kept: Collection[str]
    # The hidden ones, each in one spelling, and without folders.
    told: Sequence[str]

    @cached_property
    def _patterns(self) -> list[tuple[bytes, re.Pattern[bytes], bytes]]:
        # The longest first, so that a path or a full name goes as a whole.
        return [
            (os.fsencode(name), _pattern(name), os.fsencode(self.hidden[name]))
            for name in sorted(self.hidden, key=len, reverse=True)
        ]

    def without(self, content: bytes) -> bytes:
        if b"@" in content:
            content = _EMAIL.sub(f"{PERSON}@example.org".encode(), content)
        lower = content.lower()
        for name, pattern, stand_in in self._patterns:
            if name in lower or not name.isascii():
                content = pattern.sub(stand_in, content)
        for pattern, stand_in in _PLACES:
            content = pattern.sub(stand_in, content)
        return without_homes(content, FOLDER.encode())

    @property
    def listed(self) -> str:
        return ", ".join(self.told) or "no name"

    def text_without(self, text: str) -> str:
        return self.without(text.encode()).decode()

    def within_words(self, content: bytes) -> list[str]:
        """In a text that has been cleaned, such as quill in quill2025."""
        text = content.decode(errors="replace").lower().replace(PERSON, "")
        return [name for name in self.told if len(name) > 3 and name in text]

    def found_in(self, content: bytes) -> list[str]:
        """Return the names in a binary file. A short one turns up by chance, except as a home folder."""
        found = []
        for layer in layers(content):
            lower = layer.lower()
            found += [owner for owner in owners(layer) if len(owner) > 2 and owner.lower() in self.hidden]
            found += [
                os.fsdecode(name)
                for name, pattern, _ in self._patterns
                if len(name) > 4 and name in lower and pattern.search(layer)
            ]
        return list(dict.fromkeys(name.lower() for name in found))


def gather(
    record: Record,
    findings: Findings,
    files: Iterable[Path],
    studies: Iterable[Path],
    hide: Collection[str],
    spare: Iterable[str],
    authors: Collection[str],
) -> Names:
    """`files` are searched for names. `studies` are folders, and `hide` and `spare` the user's choice."""
    found = [*_of_this_machine(), *_of_the_record(record, findings), *_shown_in(files)]
    found += [*(("user", name) for name in authors), *(("name", name) for name in hide)]
    found += [("host", name.partition(".")[0]) for kind, name in found if _is_dotted_host(kind, name)]
    found += [("user", word) for kind, name in found for word in _parts(kind, name)]
    common, spared = set(_COMMON.split()), {name.lower() for name in spare}
    manifest, asked = findings.manifest, {name.lower() for name in (*hide, *authors)}
    # On a testbed, hosts are often named after the topology's nodes.
    nodes = [node.name for cell in findings.plan.cells for node in cell.topology.nodes]
    words = set(_words([manifest.study.resolved, nodes, manifest.offered, list(manifest.versions)]))
    hidden, kept, told = dict[str, str](), set(), []
    for kind, name in ((kind, name.strip()) for kind, name in found):
        if (lower := name.lower()) in hidden or (lower in common and lower not in asked) or not lower:
            continue
        if lower in spared or (lower not in asked and (lower in words or len(lower) < _MIN_LETTERS)):
            kept.add(name)
            continue
        told.append(lower)
        number = 1 + sum(each.startswith(f"{kind}-") for each in set(hidden.values()))
        hidden |= dict.fromkeys(_spellings(name), PERSON if kind in _PEOPLE else f"{kind}-{number}")
    # A folder's path may name a project, and a pipeline's logs show it.
    own = (
        Path(),
        record.folder / "..",
        Path(sys.prefix),
        environment.bundled(""),
        environment.cache(),
        *studies,
    )
    home = Path(os.path.expanduser("~"))  # noqa: PTH111
    for folder in (
        Path(spell(each)) for each in (*own, home) for spell in (os.path.abspath, os.path.realpath)
    ):
        if len(folder.parts) > 2 and str(folder).lower() not in spared:
            hidden[os.fsdecode(os.fsencode(folder).lower())] = FOLDER
    return Names(hidden, sorted(kept), told)


def _parts(kind: str, name: str) -> list[str]:
    """The words by which a person could be told. In a credit, which is prose, those in capitals."""
    words = [word.strip(".,;:()") for word in name.split() if kind in _PEOPLE]
    names = (word for word in words if word[:1].isupper() or (kind == "user" and word[:1].isalpha()))
    return [word for word in names if word.lower() not in _NO_NAMES.split()]


def _spellings(name: str) -> list[str]:
    """In lower case, as far as bytes.lower() goes, which leaves other alphabets alone. JSON escapes those."""
    cases = [name.lower(), name, name.upper(), name.title()]
    return [
        os.fsdecode(os.fsencode(each).lower()) for each in (*cases, *(json.dumps(c)[1:-1] for c in cases))
    ]


def _pattern(name: str) -> re.Pattern[bytes]:
    """A whole word, also after an escape in JSON, but not a key there, nor part of a longer number."""
    before, after = rb"(?:(?<![A-Za-z0-9])|(?<=\\[nrt]))", rb'(?![A-Za-z0-9]|"\s*:)'
    if re.fullmatch(r"[\d.]+", name):
        before, after = rb"(?<![\d.])", rb"(?!\.?\d)"
    return re.compile(before + re.escape(os.fsencode(name)) + after, re.IGNORECASE)


def _is_dotted_host(kind: str, name: str) -> bool:
    return kind == "host" and "." in name and not name[0].isdigit()


def _of_this_machine() -> Iterator[tuple[str, str]]:
    yield "host", socket.gethostname()
    with suppress(KeyError, OSError):
        yield "user", getpass.getuser()
        yield "user", pwd.getpwuid(os.getuid()).pw_gecos.partition(",")[0]
    settings = "\n".join(
        f"{name}={value}" for name, value in os.environ.items() if name.startswith("FABRIC_")
    )
    with suppress(OSError, RuntimeError):
        settings += "\n" + Path("~/work/fabric_config/fabric_rc").expanduser().read_text(errors="replace")
    for name, value in re.findall(
        r"FABRIC_(PROJECT_ID|PROJECT_NAME|BASTION_USERNAME)=[\"']?([^\"'\n]*)", settings
    ):
        yield "project" if "PROJECT" in name else "user", value


def _of_the_record(record: Record, findings: Findings) -> Iterator[tuple[str, str]]:
    manifest = findings.manifest
    yield from (("user", opinion.by) for opinion in findings.assessment.opinions)
    yield from [("user", manifest.approval.by)] if manifest.approval else ()
    yield from [("credit", manifest.imported.credit)] if manifest.imported else ()
    # On FABRIC it is a public site, and part of the result. Otherwise it is the inventory's name.
    if manifest.site and manifest.backend_info.site_is_private:
        yield "site", manifest.site
    yield from (("host", name) for name in re.findall(r" at (\S+) port", manifest.hosts.get("hosts", "")))
    yield from (("host", name) for name in re.findall(r" on ([^\s,]+)", manifest.hosts.get("placement", "")))
    for flag, _, value in (argument.partition("=") for argument in manifest.arguments[1:]):
        path = value.partition("=")[2] if flag == "--program" else value
        if flag in ("--program", "--kernel-source") and "/" in path:
            yield "folder", str(Path(path).parent) * (len(Path(path).parent.parts) > 1)
    with suppress(OSError):
        note = (record.folder / ".held-fabric.json").read_text(errors="replace")
        yield from (("project", name) for name in re.findall(r'"project": "([^"]+)"', note))


def _shown_in(files: Iterable[Path]) -> list[tuple[str, str]]:
    shapes = [(kind, re.compile(shape)) for kind, each in _SHOWN.items() for shape in each]
    found: dict[tuple[str, str], None] = {}
    for content in (layer for file in files for layer in layers(file.read_bytes())):
        found |= {("user", name): None for name in owners(content)}
        found |= {(kind, name.decode()): None for kind, shape in shapes for name in shape.findall(content)}
    return list(found)


def _words(value: object) -> Iterator[str]:
    """The keys and values of a study's settings, such as reno."""
    if isinstance(value, str):
        yield value.lower()
    elif isinstance(value, list | dict):
        for each in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _words(each)
