"""Pack a package as a .tar.gz, unpack one that may be hostile, and read and write its SHA256SUMS."""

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

Checksums = Mapping[str, str]  # The keys are paths in the package.

# Raw runs compress about sixfold, and a decompression bomb up to a thousandfold.
_MAX_GROWTH = 200
_ALWAYS_ALLOWED_BYTES = 100_000_000
# Every entry takes at least this much disk space, even an empty one.
_BLOCK_BYTES = 4096
_MAX_READ_BYTES = 1 << 20
_MAX_DEPTH = 30


def pack(folder: Path, out: Path, time_s: int) -> None:
    """Write the archive with no owner and one time for all files, so that it does not show who made it."""
    files = [*files_in(folder), *folder.glob(".*")]
    subfolders = (parent for file in files for parent in file.parents if folder in parent.parents)
    with (
        out.open("wb") as raw,
        gzip.GzipFile("", "wb", 6, raw, mtime=0) as zipped,
        tarfile.open(fileobj=zipped, mode="w") as archive,
    ):
        for path in sorted({folder, *subfolders, *files}):
            entry = tarfile.TarInfo(path.relative_to(folder.parent).as_posix())
            entry.mtime = time_s
            entry.mode = 0o755 if path.is_dir() or path.suffix == ".sh" else 0o644
            if path.is_dir():
                entry.type = tarfile.DIRTYPE
                archive.addfile(entry)
                continue
            entry.size = path.stat().st_size
            with path.open("rb") as stream:
                archive.addfile(entry, stream)


def unpack(file: Path, into: Path) -> Path:
    """Unpack plain files and folders, and nothing else, into an empty folder. Return the top folder."""
    limit, used_bytes = _SizeLimit(file, into), 0
    try:
        with _LimitedGzipFile(limit) as zipped, tarfile.open(fileobj=zipped, mode="r:") as archive:
            while entry := archive.next():
                # Otherwise tarfile would keep every entry in memory.
                archive.members.clear()  # type: ignore[attr-defined]
                path = into.joinpath(*_safe_parts(entry, file))
                new_paths = [part for part in (path, *path.parents) if not part.exists()]
                used_bytes += entry.size + _BLOCK_BYTES * max(1, len(new_paths))
                limit.check(used_bytes)
                (path if entry.isdir() else path.parent).mkdir(parents=True, exist_ok=True)
                if entry.isfile():
                    with path.open("xb") as stream:
                        shutil.copyfileobj(cast(IO[bytes], archive.extractfile(entry)), stream)
            # Read to the end, where gzip checks its own checksum.
            while zipped.read(_MAX_READ_BYTES):
                continue
    except (FileExistsError, NotADirectoryError) as error:
        raise _hostile(file, f"has {Path(error.filename).relative_to(into)} twice") from None
    except (tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError, ValueError, RecursionError) as error:
        cause = f"this is damaged, or not a .tar.gz ({error})"
        raise BadInput(cause, "Fetch it again, or name the folder that it unpacks to.", str(file)) from None
    top_level = list(into.iterdir())
    return top_level[0] if len(top_level) == 1 and top_level[0].is_dir() else into


def checksums_of(folder: Path, files: Iterable[Path]) -> dict[str, str]:
    """Return the SHA-256 of each file, by its path relative to the folder."""
    return {file.relative_to(folder).as_posix(): sha256_of(file) for file in files}


def fingerprint(checksums: Checksums) -> str:
    """Return one SHA-256 for all the files, which is that of their lines in SHA256SUMS."""
    return hashlib.sha256(_checksum_lines(checksums)).hexdigest()


def write_checksums(folder: Path, checksums: Checksums) -> None:
    """Write SHA256SUMS in the format that `sha256sum --check` reads."""
    (folder / CHECKSUMS).write_bytes(_checksum_lines(checksums))


def read_checksums(folder: Path) -> dict[str, str]:
    """Return the checksums that a package's SHA256SUMS lists, by path."""
    checksums = {}
    for number, line in enumerate((folder / CHECKSUMS).read_bytes().splitlines(), 1):
        if not (match := re.fullmatch(r"([0-9a-f]{64}) [ *](?:\./)?(.+)", line.decode(errors="replace"))):
            raise BadInput("this line is not a checksum", "Fetch the package again.", f"{CHECKSUMS}:{number}")
        checksums[match[2]] = match[1]
    return checksums


def _checksum_lines(checksums: Checksums) -> bytes:
    lines = (f"{checksums[path]}  {path}\n" for path in sorted(checksums))
    return "".join(lines).encode(errors="surrogateescape")


def _safe_parts(entry: tarfile.TarInfo, file: Path) -> tuple[str, ...]:
    """Return the parts of an entry's path. Refuse an entry that is not safe to unpack."""
    path, shown = PurePosixPath(entry.name), entry.name[:200]
    if path.is_absolute() or ".." in path.parts:
        raise _hostile(file, f"would write outside its folder, to {shown}")
    if not (entry.isfile() or entry.isdir()) or entry.issparse() or entry.size < 0:
        raise _hostile(file, f"has a link, a device or a sparse file, {shown}")
    if len(path.parts) > _MAX_DEPTH or len(entry.name) > 1000 or not entry.name.isprintable():
        raise _hostile(file, f"has a name that is too long or unprintable, {shown}")
    return path.parts


def _hostile(file: Path, problem: str) -> BadInput:
    hint = "`fabrepro export` never makes such an archive. Do not unpack it. Ask its sender for another."
    return BadInput(f"this archive {problem}", hint, str(file))


class _SizeLimit:
    """The size to which an archive may unpack, given its own size and the free disk space."""

    def __init__(self, file: Path, into: Path) -> None:
        self.file = file
        self.max_bytes = _ALWAYS_ALLOWED_BYTES + _MAX_GROWTH * file.stat().st_size
        self.free_bytes = shutil.disk_usage(into).free

    def check(self, size: int) -> None:
        """Raise BadInput if this number of unpacked bytes is too large."""
        if size > self.max_bytes:
            cause = f"this archive unpacks to over {self.max_bytes / 1e6:,.0f} MB, too much for its size"
            raise BadInput(cause, "If you trust it, unpack it yourself and name the folder.", str(self.file))
        if size > 0.9 * self.free_bytes:
            cause = f"this archive does not fit in the temporary folder's {self.free_bytes / 1e6:,.0f} MB"
            raise BadInput(cause, "Set TMPDIR to a folder with more free space.", str(self.file))


class _LimitedGzipFile(gzip.GzipFile):
    """A gzip reader that refuses huge reads. tarfile reads a header whole, however long it claims to be."""

    def __init__(self, limit: _SizeLimit) -> None:
        super().__init__(limit.file, "rb")
        self._limit = limit

    def read(self, size: int | None = -1) -> bytes:
        """Read up to a megabyte, unless the archive has already passed its size limit."""
        if size is None or not 0 <= size <= _MAX_READ_BYTES:
            raise _hostile(self._limit.file, "has a header of over a megabyte")
        self._limit.check(self.tell())
        return super().read(size)
