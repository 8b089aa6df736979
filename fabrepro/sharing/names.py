"""Find the names that could reveal who made a record, and remove them from text or raw bytes."""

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

# These replace a person's name and a folder's path.
PERSON = "anonymous"
_FOLDER = "/folder"
# Thousands of machines have these names, and most are also words in the tools' output.
_COMMON_NAMES = (
    "root admin user nobody ubuntu debian rocky centos fedora cc ec2-user jovyan runner vagrant fabric linux"
    " localhost localdomain 127.0.0.1 ::1 host hosts inventory node server client guest lab local ssh main"
    f" fabrepro python python3 study record test work data home none shared public default {PERSON}"
)
_KINDS_OF_PEOPLE = ("user", "credit")
_ORDINARY_WORDS = "the and for from with our their group team university institute"
_MIN_CHARACTERS = 3
# These find names in raw output. Each begins with plain text, which is quick to search for.
_NAMES_IN_OUTPUT = (
    ("host", re.compile(rb'"system_info":\s*"\w+ ([\w.-]+) ')),
    ("host", re.compile(rb"\nLinux ([\w.-]+) \d+\.\d+\S* #")),
    ("slice", re.compile(rb"(fabrepro-[0-9a-f]{12})\b")),
)
# In these places a word can only be a host's name, so it is replaced even if it stays elsewhere.
_HOST_FIELDS = (
    (re.compile(rb'("system_info":\s*"\w+) [\w.-]+ '), rb"\1 host "),
    (re.compile(rb"\nLinux [\w.-]+ (\d+\.\d+\S* #)"), rb"\nLinux host \1"),
)
_EMAIL = re.compile(rb"\b[\w.+-]{1,64}@(?:[A-Za-z0-9-]+\.)+[A-Za-z]{2,}\b")

# The rest find home folders. JSON doubles a backslash and may escape a slash, and a URL encodes both.
_SEPARATOR = rb"(?:\\+/?|/|%5[Cc]|%2[Ff])"
_WORD = rb"(?:[\w.@~'\x80-\xff-]|\\+u[0-9a-fA-F]{4}|%(?!5[Cc]|2[Ff])[0-9A-Fa-f]{2})+(?<!')"
# On Windows and macOS a user's folder may have spaces in its name. Then another separator must end it.
_SPACED = rb"%b(?: %b){1,3}(?=%b)" % (_WORD, _WORD, _SEPARATOR)
_DRIVE = rb"(?<![A-Za-z])[A-Za-z](?::|%3[Aa])"
_HOME = re.compile(
    rb"(?:(?:%b|/mnt/[a-z]|/cygdrive/[a-z])%b(?i:Users|Documents and Settings)|%bUsers)%b(?P<spaced>%b|%b)"
    % (_DRIVE, _SEPARATOR, _SEPARATOR, _SEPARATOR, _SPACED, _WORD)
    + rb"|%b(?:home[s\d]?\d?)%b(?P<plain>%b)" % (_SEPARATOR, _SEPARATOR, _WORD)
    # Clusters have these folders at the root of the file system.
    + rb"|(?<![\w./:-])/(?:users?|u|scratch)/(?P<cluster>%b)" % _WORD
)
# Searching for these first is much quicker, and most files have none.
_MAY_HAVE_HOME = re.compile(rb"home|[Uu]ser|USERS|ettings|ETTINGS|/u/|/scratch/")


@dataclass(frozen=True)
class Names:
    """The names to remove from an anonymous package."""

    # This maps every spelling of a name or a folder, in lower case, to its replacement.
    replacements: Mapping[str, str]
    # These names stay, because they are too short, the study uses them, or the user spared them.
    kept: Collection[str]
    # These are the hidden names as the user is told them: in one spelling each, and without folders.
    hidden: Sequence[str]

    @property
    def listed(self) -> str:
        """Return the hidden names as text for a message."""
        return ", ".join(self.hidden) or "no name"

    def remove_from(self, content: bytes) -> bytes:
        """Replace the names, e-mail addresses and home folders in raw bytes."""
        if b"@" in content:
            content = _EMAIL.sub(f"{PERSON}@example.org".encode(), content)
        lower = content.lower()
        for name, pattern, replacement in self._patterns:
            if name in lower or not name.isascii():
                content = pattern.sub(replacement, content)
        for pattern, replacement in _HOST_FIELDS:
            content = pattern.sub(replacement, content)
        return replace_home_folders(content, _FOLDER.encode())

    def remove_from_text(self, text: str) -> str:
        """Replace the names, e-mail addresses and home folders in a string."""
        return self.remove_from(text.encode()).decode()

    def within_words(self, content: bytes) -> list[str]:
        """Return the names that a cleaned text still has inside longer words, such as quill in quill2025."""
        text = content.decode(errors="replace").lower().replace(PERSON, "")
        return [name for name in self.hidden if len(name) > 3 and name in text]

    def found_in(self, content: bytes) -> list[str]:
        """Return the names in a binary file. Short ones occur by chance, so only their home folders count."""
        names = []
        for layer in layers(content):
            lower = layer.lower()
            owners = home_owners(layer)
            names += [owner for owner in owners if len(owner) > 2 and owner.lower() in self.replacements]
            for name, pattern, _ in self._patterns:
                if len(name) > 4 and name in lower and pattern.search(layer):
                    names.append(os.fsdecode(name))
        return list(dict.fromkeys(name.lower() for name in names))

    @cached_property
    def _patterns(self) -> list[tuple[bytes, re.Pattern[bytes], bytes]]:
        # The longest come first, so that a path or a full name is replaced as a whole.
        names = sorted(self.replacements, key=len, reverse=True)
        return [(os.fsencode(name), _pattern(name), os.fsencode(self.replacements[name])) for name in names]


def find_names(
    record: Record,
    findings: Findings,
    files: Iterable[Path],
    studies: Iterable[Path],
    hide: Collection[str],
    spare: Iterable[str],
    authors: Collection[str],
) -> Names:
    """Collect the names on this machine, in the record and in `files`. `studies` are folders to hide."""
    candidates = [*_on_this_machine(), *_in_record(record, findings), *_in_files(files)]
    candidates += [*(("user", name) for name in authors), *(("name", name) for name in hide)]
    candidates += [("host", name.partition(".")[0]) for kind, name in candidates if _has_domain(kind, name)]
    candidates += [("user", word) for kind, name in candidates for word in _personal_words(kind, name)]
    requested = {name.lower() for name in (*hide, *authors)}
    ignored = {"", *(set(_COMMON_NAMES.split()) - requested)}
    spared, manifest = {name.lower() for name in spare}, findings.manifest
    # On a testbed, hosts are often named after the topology's nodes.
    nodes = [node.name for cell in findings.plan.cells for node in cell.topology.nodes]
    study_words = set(_words([manifest.study.resolved, nodes, manifest.offered, list(manifest.versions)]))
    replacements, kept, hidden = dict[str, str](), set(), []
    for kind, name in ((kind, name.strip()) for kind, name in candidates):
        lower = name.lower()
        if lower in replacements or lower in ignored:
            continue
        is_ordinary = lower in study_words or len(lower) < _MIN_CHARACTERS
        if lower in spared or (is_ordinary and lower not in requested):
            kept.add(name)
            continue
        hidden.append(lower)
        number = 1 + sum(used.startswith(f"{kind}-") for used in set(replacements.values()))
        replacement = PERSON if kind in _KINDS_OF_PEOPLE else f"{kind}-{number}"
        replacements |= dict.fromkeys(_spellings(name), replacement)
    # A folder's path may name a project, and a pipeline's logs show such paths.
    folders = [Path(), record.folder / "..", Path(sys.prefix), environment.bundled(""), environment.cache()]
    for folder in (*folders, *studies, Path(os.path.expanduser("~"))):  # noqa: PTH111
        for path in (Path(os.path.abspath(folder)), Path(os.path.realpath(folder))):  # noqa: PTH100
            if len(path.parts) > 2 and str(path).lower() not in spared:
                replacements[_ascii_lower(str(path))] = _FOLDER
    return Names(replacements, sorted(kept), hidden)


def replace_home_folders(content: bytes, replacement: bytes) -> bytes:
    """Replace the path of each Linux, macOS or Windows home folder, including its owner's name."""
    return _HOME.sub(replacement, content) if _MAY_HAVE_HOME.search(content) else content


def home_owners(content: bytes) -> list[str]:
    """Return the names of the users whose home folders the content shows."""
    matches = _HOME.finditer(content) if _MAY_HAVE_HOME.search(content) else ()
    names = (match["spaced"] or match["plain"] or b"" for match in matches)
    return [name.decode(errors="replace").rstrip(".") for name in dict.fromkeys(names) if name]


def _on_this_machine() -> Iterator[tuple[str, str]]:
    """Yield the kind and the text of this host's name, its user's names and the FABRIC account's names."""
    yield "host", socket.gethostname()
    with suppress(KeyError, OSError):
        yield "user", getpass.getuser()
        yield "user", pwd.getpwuid(os.getuid()).pw_gecos.partition(",")[0]
    settings = "\n".join(f"{key}={value}" for key, value in os.environ.items() if key.startswith("FABRIC_"))
    with suppress(OSError, RuntimeError):
        settings += "\n" + Path("~/work/fabric_config/fabric_rc").expanduser().read_text(errors="replace")
    pattern = r"FABRIC_(PROJECT_ID|PROJECT_NAME|BASTION_USERNAME)=[\"']?([^\"'\n]*)"
    for key, value in re.findall(pattern, settings):
        yield "project" if "PROJECT" in key else "user", value


def _in_record(record: Record, findings: Findings) -> Iterator[tuple[str, str]]:
    """Yield the kind and the text of each name in the manifest, assessment and reservation."""
    manifest = findings.manifest
    yield from (("user", opinion.by) for opinion in findings.assessment.opinions)
    if manifest.approval:
        yield "user", manifest.approval.by
    if manifest.imported:
        yield "credit", manifest.imported.credit
    # A FABRIC site is public, and part of the result. Any other site is the name of the user's inventory.
    if manifest.site and manifest.backend_info.site_is_private:
        yield "site", manifest.site
    yield from (("host", name) for name in re.findall(r" at (\S+) port", manifest.hosts.get("hosts", "")))
    yield from (("host", name) for name in re.findall(r" on ([^\s,]+)", manifest.hosts.get("placement", "")))
    for flag, _, value in (argument.partition("=") for argument in manifest.arguments[1:]):
        folder = Path(value.partition("=")[2] if flag == "--program" else value).parent
        if flag in ("--program", "--kernel-source") and len(folder.parts) > 1:
            yield "folder", str(folder)
    with suppress(OSError):
        reservation = (record.folder / ".held-fabric.json").read_text(errors="replace")
        yield from (("project", name) for name in re.findall(r'"project": "([^"]+)"', reservation))


def _in_files(files: Iterable[Path]) -> list[tuple[str, str]]:
    """Return the kind and the text of the user, host and slice names that the files show."""
    names: dict[tuple[str, str], None] = {}
    for content in (layer for file in files for layer in layers(file.read_bytes())):
        names |= dict.fromkeys(("user", name) for name in home_owners(content))
        for kind, pattern in _NAMES_IN_OUTPUT:
            names |= dict.fromkeys((kind, name.decode()) for name in pattern.findall(content))
    return list(names)


def _has_domain(kind: str, name: str) -> bool:
    return kind == "host" and "." in name and not name[0].isdigit()


def _personal_words(kind: str, name: str) -> list[str]:
    """Return the single words that could identify a person. In a credit, only capitalised words count."""
    if kind not in _KINDS_OF_PEOPLE:
        return []
    words = (word.strip(".,;:()") for word in name.split())
    names = (word for word in words if word[:1].isupper() or (kind == "user" and word[:1].isalpha()))
    return [word for word in names if word.lower() not in _ORDINARY_WORDS.split()]


def _words(value: object) -> Iterator[str]:
    """Yield all keys and string values of a study's settings, such as reno, in lower case."""
    if isinstance(value, str):
        yield value.lower()
    elif isinstance(value, list | dict):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _words(item)


def _spellings(name: str) -> list[str]:
    """Return a name in each case and with JSON's escapes, since a search in bytes ignores only ASCII case."""
    cases = [name.lower(), name, name.upper(), name.title()]
    return [_ascii_lower(spelling) for spelling in (*cases, *(json.dumps(case)[1:-1] for case in cases))]


def _ascii_lower(text: str) -> str:
    return os.fsdecode(os.fsencode(text).lower())


def _pattern(name: str) -> re.Pattern[bytes]:
    """Match a whole word, also after an escape in JSON, but not a JSON key or part of a longer number."""
    before, after = rb"(?:(?<![A-Za-z0-9])|(?<=\\[nrt]))", rb'(?![A-Za-z0-9]|"\s*:)'
    if re.fullmatch(r"[\d.]+", name):
        before, after = rb"(?<![\d.])", rb"(?!\.?\d)"
    return re.compile(before + re.escape(os.fsencode(name)) + after, re.IGNORECASE)
