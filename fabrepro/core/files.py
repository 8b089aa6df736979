"""Write files so that a kill or a power cut leaves either their old or their new content."""

from __future__ import annotations

import errno
import os
import secrets
from collections.abc import Iterable
from pathlib import Path


def write_atomically(file: Path, content: str | bytes, mode: int = 0o666) -> None:
    """Replace a file with new content. `mode` has the permissions, before the umask is applied."""
    staged = file.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        staged.touch(mode, exist_ok=False)
        staged.write_bytes(content.encode() if isinstance(content, str) else content)
        put_in_place(staged, file)
    finally:
        staged.unlink(missing_ok=True)


def put_in_place(staged: Path, target: Path) -> None:
    """Rename a file so that, after a power cut, the target has either its old or its new content."""
    sync([staged])
    staged.replace(target)
    sync([target.parent])


def sync(paths: Iterable[Path]) -> None:
    """Wait until these files and folders are on the disk."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            # Some network and FUSE file systems cannot sync a folder.
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):
                raise
        finally:
            os.close(descriptor)
