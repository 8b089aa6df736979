"""Download one file of reads, resuming any earlier attempt: fetch.py URL MD5 BYTES SERIES CACHE.

It leaves a link to the file, once that has the right MD5.
"""

from __future__ import annotations

import fcntl
import hashlib
import os
import sys
import time
import urllib.error
import urllib.request
from http.client import HTTPException
from pathlib import Path

# These are the pauses between attempts that bring no new data.
PAUSES_S = (1, 5, 30, 120)


class Unavailable(Exception):
    """The file could not be obtained."""


def fetch(url: str, md5: str, size: int, series: str, cache: Path) -> Path:
    """Return a file with the right MD5 from the user's mirror or the cache, and download it if need be."""
    mirror = os.environ.get("FABREPRO_DATA")
    name = url.rpartition("/")[2]
    if mirror and (mirrored := Path(mirror, "geo", series, name)).is_file():
        if _md5(mirrored) != md5:
            raise Unavailable(f"geo/{series}/{name} under FABREPRO_DATA does not have the MD5 {md5}")
        return mirrored.absolute()
    cache.mkdir(parents=True, exist_ok=True)
    file, part = cache / md5, cache / f"{md5}.part"
    with (cache / f"{md5}.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if file.is_file() and _md5(file) == md5:
            return file
        if os.environ.get("FABREPRO_OFFLINE"):
            raise Unavailable(f"{name} is not in the cache, and FABREPRO_OFFLINE is set")
        # Try twice, because the wrong bytes may be those that an earlier attempt left.
        for _ in range(2):
            _download(url, part, size)
            if _md5(part) == md5:
                return part.replace(file)
            part.unlink()
    raise Unavailable(f"{url} does not have the MD5 {md5}")


def _download(url: str, part: Path, size: int) -> None:
    """Download until the partial file is complete. Give up after several attempts that bring nothing."""
    part.touch()
    pauses = iter(PAUSES_S)
    max_size = part.stat().st_size
    while part.stat().st_size < size:
        try:
            _resume(url, part, size)
            why = f"it ends after {part.stat().st_size:,} of {size:,} bytes"
        except urllib.error.HTTPError as error:
            why = f"HTTP {error.code}"
            if error.code < 500 and error.code not in (408, 429):
                raise Unavailable(f"{url} could not be downloaded: {why}") from None
        except (OSError, HTTPException) as error:
            why = str(error) or type(error).__name__
        if part.stat().st_size > max_size:
            pauses = iter(PAUSES_S)
            max_size = part.stat().st_size
        elif (pause := next(pauses, None)) is None:
            raise Unavailable(f"{url} could not be downloaded: {why}")
        else:
            time.sleep(pause)


def _resume(url: str, part: Path, size: int) -> None:
    have = part.stat().st_size
    request = urllib.request.Request(url, headers={"Range": f"bytes={have}-"} if have else {})
    # A server that does not support ranges sends the whole file again.
    with urllib.request.urlopen(request, timeout=60) as reply:  # noqa: SIM117
        with part.open("ab" if reply.status == 206 else "wb") as out:
            while out.tell() <= size and (block := reply.read1(1 << 20)):
                out.write(block)


def _md5(file: Path) -> str:
    digest = hashlib.md5()
    with file.open("rb") as stream:
        while block := stream.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


if __name__ == "__main__":
    url, md5, size, series, cache = sys.argv[1:]
    try:
        Path("file").symlink_to(fetch(url, md5, int(size), series, Path(cache)))
    except Unavailable as error:
        sys.exit(str(error))
