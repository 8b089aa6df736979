"""Files from the internet, checked against a SHA-256 and cached."""

from __future__ import annotations

import hashlib
import os
from pathlib import Path

from fabrepro.core import environment
from fabrepro.core.errors import Failure

GITHUB_RAW = "https://raw.githubusercontent.com"


def download(url: str, sha256: str, progress: bool = False) -> Path:
    """Return the path of a file in the cache, and download it first if it is not there."""
    target = environment.cache() / "downloads" / sha256
    if _is_cached(sha256):
        return target
    if os.environ.get("FABREPRO_OFFLINE"):
        raise Failure(f"{url} is not in the cache, and FABREPRO_OFFLINE is set")

    import pooch

    pooch.get_logger().setLevel("ERROR")
    downloader = pooch.HTTPDownloader(progressbar=progress, timeout=15)
    try:
        pooch.retrieve(url, f"sha256:{sha256}", target.name, target.parent, downloader=downloader)
    except ValueError as error:
        raise Failure(f"{url} does not have the SHA-256 {sha256}") from error
    except OSError as error:
        raise Failure(f"{url} could not be downloaded ({type(error).__name__})") from error
    return target


def at_hand(place: str, sha256: str) -> Path | None:
    """Return a copy that needs no download: at `place` in the folder FABREPRO_DATA, or in the cache."""
    mirror = os.environ.get("FABREPRO_DATA")
    if mirror and (local := Path(mirror, place)).is_file():
        if sha256_of(local) != sha256:
            raise Failure(f"{place} under FABREPRO_DATA does not have the SHA-256 {sha256}")
        return local
    return environment.cache() / "downloads" / sha256 if _is_cached(sha256) else None


def from_github(repository: str, commit: str, path: str, sha256: str) -> Path:
    """Return the path of one file of a repository on GitHub, at a pinned commit."""
    if local := at_hand(f"{repository}/{path}", sha256):
        return local
    try:
        return download(f"{GITHUB_RAW}/{repository}/{commit}/{path}", sha256)
    except Failure as error:
        tried = f"has no {repository}/{path}" if os.environ.get("FABREPRO_DATA") else "may name a local copy"
        raise Failure(f"{error.cause}; FABREPRO_DATA {tried}") from error


def _is_cached(sha256: str) -> bool:
    file = environment.cache() / "downloads" / sha256
    return file.is_file() and sha256_of(file) == sha256


def sha256_of(path: Path) -> str:
    """Return the SHA-256 of a file's content, in hexadecimal."""
    digest = hashlib.sha256()
    with path.open("rb") as stream:
        while block := stream.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()
