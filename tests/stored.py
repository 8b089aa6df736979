"""Records and a package that fabrepro 0.1.0 made. The archive is never made again.

`sweep` was run with --where, `queue` has UDP beside TCP, and `import` has synthetic rows that are numbered
through. To keep the archive small, only `import` and its `package` still have their figures and report.html.
`pipe-study` is the study of `pipeline`.
"""

import shutil
import tempfile
from functools import cache
from pathlib import Path

from support import ROOT


@cache
def _unpacked():
    folder = tempfile.TemporaryDirectory(prefix="fabrepro-test-")
    shutil.unpack_archive(ROOT / "tests/fixtures/records/release-0.1.0.tar.xz", folder.name)
    return folder


def stored(name, into):
    """Copy one of them into a folder, and return the copy."""
    return shutil.copytree(Path(_unpacked().name, name), into / name)


def edit(file, old, new, times=1):
    text = file.read_text()
    assert old in text
    file.write_text(text.replace(old, new, times))
