"""Find keys and tokens that a command printed or a study's file holds, even inside compressed files."""

from __future__ import annotations

import bz2
import gzip
import io
import lzma
import re
import shlex
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress

from fabrepro.core.environment import secret_values
from fabrepro.core.errors import BadInput
from fabrepro.sharing.layout import STUDY

_MAX_BYTES = 500_000_000
_MAX_DEPTH = 3
_UNPACK_ERRORS = (OSError, EOFError, RuntimeError, ValueError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)
# Each pattern begins with plain text, which is quick to search for, and matches the whole secret.
_PATTERNS = {
    "a private key": (
        rb"BEGIN [A-Z0-9 ]*PRIVATE KEY(?: BLOCK)?-----(?:\s|\\[nr])+[\w+/:-]{8}(?:[\w+/=:,.\s\\]|-(?!-))*"
    ),
    "a language model's API key": rb"sk-(?:ant|proj)-[\w-]{20,}",
    "a GitHub token": rb"gh[pousr]_[A-Za-z0-9]{36}",
    "a GitHub access token": rb"github_pat_\w{30,}",
    "an identity token": rb"eyJ[\w-]{10,}\.eyJ[\w-]{10,}\.[\w-]{10,}",
    "an AWS key": rb"AKIA(?<![A-Z]AKIA)(?=[A-Z]{0,15}[2-7])[A-Z2-7]{16}\b",
    "a URL with a password": rb"://[\w.%-]+:[^\s/@\"'$<{]{6,}@\w",
}


def refuse_secrets(
    files: Iterable[tuple[str, bytes]], check_environment: bool = True, throwaway: Iterable[bytes] = ()
) -> None:
    """Refuse the first secret in these named contents, unless it is also in one of the `throwaway` ones.

    Removing a secret would change the raw data, so that is left to its owner.
    """
    patterns = {kind: re.compile(pattern) for kind, pattern in _PATTERNS.items()}
    if check_environment:
        for name, value in secret_values().items():
            patterns[f"the value of {name}"] = re.compile(re.escape(value))
    allowed = {secret for content in throwaway for _, _, secret in _secrets(content, patterns)}
    for file, content in files:
        for kind, line, secret in _secrets(content, patterns):
            if secret in allowed:
                continue
            hint = "Remove it, and export again."
            if file.startswith(f"{STUDY}/"):
                option = f"--throwaway {shlex.quote(file.removeprefix(f'{STUDY}/'))}"
                hint = f"If it protects nothing and may be published, add {option}. If not, remove it."
            cause = f"this looks like {kind}, and would be published"
            raise BadInput(cause, f"{hint} Nothing was written.", f"{file}:{line}")


def layers(content: bytes, depth: int = _MAX_DEPTH) -> Iterator[bytes]:
    """Yield the content, and then whatever it unpacks to as gzip, bzip2, xz or zip."""
    yield content
    if depth:
        with suppress(*_UNPACK_ERRORS):
            for inner in _unpacked(content):
                yield from layers(inner, depth - 1)


def _unpacked(content: bytes) -> Iterator[bytes]:
    stream = io.BytesIO(content)
    if content.startswith(b"\x1f\x8b"):
        yield gzip.GzipFile(fileobj=stream).read(_MAX_BYTES)
    elif content.startswith(b"BZh"):
        yield bz2.BZ2File(stream).read(_MAX_BYTES)
    elif content.startswith(b"\xfd7zXZ"):
        with lzma.LZMAFile(stream) as file:
            yield file.read(_MAX_BYTES)
    elif content.startswith(b"PK\x03\x04"):
        with zipfile.ZipFile(stream) as archive:
            for name in archive.namelist():
                with archive.open(name) as member:
                    yield member.read(_MAX_BYTES)


def _secrets(content: bytes, patterns: Mapping[str, re.Pattern[bytes]]) -> Iterator[tuple[str, int, bytes]]:
    """Yield each secret's kind, its line number, and its text without line ends, plain or JSON-escaped."""
    # Dropping the zero bytes lets the same patterns find a secret in UTF-16 text.
    for text in (layer.replace(b"\0", b"") for layer in layers(content)):
        for kind, pattern in patterns.items():
            for match in pattern.finditer(text):
                yield kind, text.count(b"\n", 0, match.start()) + 1, re.sub(rb"\s|\\+[nr]", b"", match[0])
