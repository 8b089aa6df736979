"""Download packages of other Debian suites from this machine's mirror. apt checks them."""

from __future__ import annotations

import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from fabrepro.core import environment
from fabrepro.core.files import write_atomically

_KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")
NEWEST = "newest"
# These series of Linux are tried in the lab. Each has the suites in which to look for it.
SERIES = {"5.10": ["bullseye"], "6.1": ["bookworm"], "6.12": ["trixie"], NEWEST: ["sid", "experimental"]}


@contextmanager
def apt_for(*suites: str) -> Iterator[tuple[Callable[..., str], Path]]:
    """Yield a function that runs an apt program on these suites alone, and the folder in which it runs."""
    query = ["apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)"]
    mirrors = subprocess.run(query, capture_output=True, text=True, check=True).stdout.split()
    mirror = [uri for uri in mirrors if uri.rstrip("/").endswith("/debian")].pop()
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        (work / "lists/partial").mkdir(parents=True)
        lines = (f"deb [signed-by={_KEYRING}] {mirror} {suite} main\n" for suite in suites)
        (work / "sources.list").write_text("".join(lines))
        options = {
            "Dir::Etc::SourceList": work / "sources.list",
            "Dir::Etc::SourceParts": "/dev/null",
            "Dir::State::Lists": work / "lists",
            "Dir::State::Status": "/dev/null",
            "Dir::Cache": work,
        }

        def apt(program: str, *arguments: str) -> str:
            argv = [program, "-qq", *(f"-o{option}={value}" for option, value in options.items()), *arguments]
            return subprocess.run(argv, cwd=work, capture_output=True, text=True, check=True).stdout

        apt("apt-get", "update")
        yield apt, work


def source_package(series: str) -> Path:
    """Return Debian's source package for a series of Linux. It is downloaded once, into the cache."""
    file = environment.cache() / "test-trees" / f"linux-source-{series}.deb"
    if not file.exists():
        with apt_for(*SERIES[series]) as (apt, work):
            offered = re.findall(r"linux-source-(\d+)\.(\d+)", apt("apt-cache", "pkgnames", "linux-source-"))
            newest = max(offered, key=lambda numbers: [*map(int, numbers)])
            apt("apt-get", "download", f"linux-source-{'.'.join(newest) if series == NEWEST else series}")
            write_atomically(file, next(work.glob("*.deb")).read_bytes())
    return file
