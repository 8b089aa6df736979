"""Find keys and tokens, which a command may have printed or a study's file may hold."""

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

# MERGED: Look inside compressed files, which a study or a pipeline's stage may have.
MAX_BYTES = 500_000_000
MAX_DEPTH = 3
_DAMAGE = (OSError, EOFError, RuntimeError, ValueError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)


def layers(content: bytes, depth: int = MAX_DEPTH) -> Iterator[bytes]:
    """Yield the content, and then whatever it unpacks to as gzip, bzip2, xz or zip."""
    yield content
    if depth:
        with suppress(*_DAMAGE):
            for inner in _unpacked(content):
                yield from layers(inner, depth - 1)


def _unpacked(content: bytes) -> Iterator[bytes]:
    stream = io.BytesIO(content)
    if content.startswith(b"\x1f\x8b"):
        yield gzip.GzipFile(fileobj=stream).read(MAX_BYTES)
    elif content.startswith(b"BZh"):
        yield bz2.BZ2File(stream).read(MAX_BYTES)
    elif content.startswith(b"\xfd7zXZ"):
        with lzma.LZMAFile(stream) as file:
            yield file.read(MAX_BYTES)
    elif content.startswith(b"PK\x03\x04"):
        with zipfile.ZipFile(stream) as archive:
            for name in archive.namelist():
                with archive.open(name) as member:
                    yield member.read(MAX_BYTES)


# Each begins with plain text, which is quick to search for, and matches the whole secret.
_SHAPES = {
    "a private key": (
        rb"BEGIN [A-Z0-9 ]*PRIVATE KEY(?: BLOCK)?-----(?:\s|\\[nr])+[\w+/:-]{8}(?:[\w+/=:,.\s\\]|-(?!-))*"
    ),
    "a model's key": rb"sk-(?:ant|proj)-[\w-]{20,}",
    "a GitHub token": rb"gh[pousr]_[A-Za-z0-9]{36}",
    "a GitHub access token": rb"github_pat_\w{30,}",
    "an identity token": rb"eyJ[\w-]{10,}\.eyJ[\w-]{10,}\.[\w-]{10,}",
    "an AWS key": rb"AKIA(?<![A-Z]AKIA)(?=[A-Z]{0,15}[2-7])[A-Z2-7]{16}\b",
    "an address with a password": rb"://[\w.%-]+:[^\s/@\"'$<{]{6,}@\w",
}


def refuse_secrets(
    files: Iterable[tuple[str, bytes]], of_environment: bool = True, throwaway: Iterable[bytes] = ()
) -> None:
    """Refuse the first secret in these named contents, unless it is also in one of the `throwaway` ones.

    Taking a secret out would change the evidence, so that is left to its owner.
    """
    shapes = {what: re.compile(shape) for what, shape in _SHAPES.items()}
    for name, value in secret_values().items() if of_environment else ():
        shapes[f"the value of {name}"] = re.compile(re.escape(value))
    allowed = {secret for content in throwaway for _, _, secret in _secrets(content, shapes)}
    for file, content in files:
        for what, line, secret in _secrets(content, shapes):
            if secret in allowed:
                continue
            hint = "Take it out, and export again."
            if file.startswith(f"{STUDY}/"):
                option = f"--throwaway {shlex.quote(file.removeprefix(f'{STUDY}/'))}"
                hint = f"If it protects nothing and may be published, add {option}. If not, take it out."
            cause = f"this looks like {what}, and would be published"
            raise BadInput(cause, f"{hint} Nothing was written.", f"{file}:{line}")


def _secrets(content: bytes, shapes: Mapping[str, re.Pattern[bytes]]) -> Iterator[tuple[str, int, bytes]]:
    """Yield each one's kind, its line, and its text without line ends, whether plain or escaped in JSON."""
    # Without its zero bytes, UTF-16 text has the same secrets as any other.
    for layer in (each.replace(b"\0", b"") for each in layers(content)):
        for what, shape in shapes.items():
            for found in shape.finditer(layer):
                yield what, layer.count(b"\n", 0, found.start()) + 1, re.sub(rb"\s|\\+[nr]", b"", found[0])
