"""Look inside compressed files, which a study or a pipeline's stage may have."""

from __future__ import annotations

import bz2
import gzip
import io
import lzma
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import suppress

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
