"""A package as a .tar.gz. One that is read may be hostile."""

from __future__ import annotations

import gzip
import hashlib
import re
import shutil
import tarfile
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePosixPath
from typing import IO, cast

from fabrepro.core.downloads import sha256_of
from fabrepro.core.errors import BadInput
from fabrepro.sharing.layout import CHECKSUMS, files_in

# MERGED: SHA256SUMS, as `sha256sum --check` reads it.
Sums = Mapping[str, str]  # by path in the package


def of_files(folder: Path, files: Iterable[Path]) -> dict[str, str]:
    return {file.relative_to(folder).as_posix(): sha256_of(file) for file in files}


def fingerprint(sums: Sums) -> str:
    """Of them all: the SHA-256 of their lines."""
    return hashlib.sha256(_lines(sums)).hexdigest()


def write(folder: Path, sums: Sums) -> None:
    (folder / CHECKSUMS).write_bytes(_lines(sums))


def read(folder: Path) -> dict[str, str]:
    sums = {}
    for number, line in enumerate((folder / CHECKSUMS).read_bytes().splitlines(), 1):
        if not (found := re.fullmatch(r"([0-9a-f]{64}) [ *](?:\./)?(.+)", line.decode(errors="replace"))):
            raise BadInput("this line is no checksum", "Fetch the package again.", f"{CHECKSUMS}:{number}")
        sums[found[2]] = found[1]
    return sums


def _lines(sums: Sums) -> bytes:
    return "".join(f"{sums[name]}  {name}\n" for name in sorted(sums)).encode(errors="surrogateescape")


# Raw runs shrink about sixfold, and a bomb up to a thousandfold.
_MAX_GROWTH = 200
_ALWAYS_ALLOWED_BYTES = 100_000_000
# What an entry takes on a disk, even an empty one.
_BLOCK_BYTES = 4096
_MAX_AT_ONCE_BYTES = 1 << 20
_MAX_DEPTH = 30


def pack(folder: Path, out: Path, time_s: int) -> None:
    """With no owner and one time, so that the archive says nothing of who made it."""
    with (
        out.open("wb") as raw,
        gzip.GzipFile("", "wb", 6, raw, mtime=0) as zipped,
        tarfile.open(fileobj=zipped, mode="w") as archive,
    ):
        files = sorted([*files_in(folder), *folder.glob(".*")])
        for path in sorted({folder, *files, *(p for f in files for p in f.parents if folder in p.parents)}):
            entry = tarfile.TarInfo(path.relative_to(folder.parent).as_posix())
            entry.mtime, entry.mode = time_s, 0o755 if path.is_dir() or path.suffix == ".sh" else 0o644
            if path.is_dir():
                entry.type = tarfile.DIRTYPE
                archive.addfile(entry)
                continue
            entry.size = path.stat().st_size
            with path.open("rb") as stream:
                archive.addfile(entry, stream)


def unpack(file: Path, into: Path) -> Path:
    """Plain files and folders alone, all below the empty folder `into`. Returns the one top folder."""
    room = _Room(file, into)
    try:
        with _Guarded(file, room) as zipped, tarfile.open(fileobj=zipped, mode="r:") as archive:
            while entry := archive.next():
                # Or it would keep every entry in memory.
                archive.members.clear()  # type: ignore[attr-defined]
                path = into.joinpath(*_parts(entry, file))
                new = [each for each in (path, *path.parents) if not each.exists()]
                room.take(entry.size + _BLOCK_BYTES * max(1, len(new)))
                (path if entry.isdir() else path.parent).mkdir(parents=True, exist_ok=True)
                if entry.isfile():
                    with path.open("xb") as stream:
                        shutil.copyfileobj(cast(IO[bytes], archive.extractfile(entry)), stream)
            # gzip's own checksum is at the end.
            while zipped.read(_MAX_AT_ONCE_BYTES):
                continue
    except (FileExistsError, NotADirectoryError) as error:
        raise _hostile(file, f"has {Path(error.filename).relative_to(into)} twice") from None
    except (tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError, ValueError, RecursionError) as error:
        cause = f"this is damaged, or not a .tar.gz ({error})"
        raise BadInput(cause, "Fetch it again, or name the folder that it unpacks to.", str(file)) from None
    tops = list(into.iterdir())
    return tops[0] if len(tops) == 1 and tops[0].is_dir() else into


def _parts(entry: tarfile.TarInfo, file: Path) -> tuple[str, ...]:
    path, shown = PurePosixPath(entry.name), entry.name[:200]
    if path.is_absolute() or ".." in path.parts:
        raise _hostile(file, f"would write outside its folder, to {shown}")
    if not (entry.isfile() or entry.isdir()) or entry.issparse() or entry.size < 0:
        raise _hostile(file, f"has a link, a device or a sparse file, {shown}")
    if len(path.parts) > _MAX_DEPTH or len(entry.name) > 1000 or not entry.name.isprintable():
        raise _hostile(file, f"has a name that is too long or unprintable, {shown}")
    return path.parts


def _hostile(file: Path, what: str) -> BadInput:
    hint = "fabrepro export makes no such archive. Do not unpack it, and ask its sender for another."
    return BadInput(f"this archive {what}", hint, str(file))


class _Room:
    """How much an archive may grow to."""

    def __init__(self, file: Path, into: Path) -> None:
        self.file, self.taken = file, 0
        self.most = _ALWAYS_ALLOWED_BYTES + _MAX_GROWTH * file.stat().st_size
        self.free = shutil.disk_usage(into).free

    def take(self, size: int) -> None:
        self.taken += size
        self.require(self.taken)

    def require(self, size: int) -> None:
        if size > self.most:
            cause = f"this archive unpacks to over {self.most / 1e6:,.0f} MB, too much for its size"
            raise BadInput(cause, "If you trust it, unpack it yourself and name the folder.", str(self.file))
        if size > 0.9 * self.free:
            cause = f"this archive does not fit in the {self.free / 1e6:,.0f} MB of the temporary folder"
            raise BadInput(cause, "Name a larger one in TMPDIR.", str(self.file))


class _Guarded(gzip.GzipFile):
    """tarfile reads a header whole, however long the header says that it is."""

    def __init__(self, file: Path, room: _Room) -> None:
        super().__init__(file, "rb")
        self._room = room

    def read(self, size: int | None = -1) -> bytes:
        if size is None or not 0 <= size <= _MAX_AT_ONCE_BYTES:
            raise _hostile(self._room.file, "has a header of over a megabyte")
        self._room.require(self.tell())
        return super().read(size)
