"""The lab kernel's source: Debian's package where there is one, else a kernel.org release."""

from __future__ import annotations

import os
import subprocess
from pathlib import Path

from fabrepro import downloads
from fabrepro.backends.lab import host
from fabrepro.errors import Failure

DEBIAN_PACKAGE = "linux-source-6.12"
RELEASE = "6.12.114"
RELEASE_URL = f"https://cdn.kernel.org/pub/linux/kernel/v6.x/linux-{RELEASE}.tar.xz"
RELEASE_SHA256 = "7a8589912bd7a8adb07fed074283652cf482a35facef8954554654f0154b4af3"


def fetch(work: Path) -> tuple[Path, str]:
    """A verified tarball, and where it came from."""
    if package := _debian_package(work):
        subprocess.run(["dpkg-deb", "--extract", package, work / "package"], check=True)
        found = host.version(["dpkg-deb", "--field", str(package), "Version"])
        return work / "package/usr/src" / f"{DEBIAN_PACKAGE}.tar.xz", f"Debian {DEBIAN_PACKAGE} {found}"
    try:
        return downloads.download(RELEASE_URL, RELEASE_SHA256, progress=True), f"kernel.org {RELEASE}"
    except Failure as error:
        raise Failure(
            f"no kernel source: apt has no {DEBIAN_PACKAGE}, and {error.cause}",
            "Connect to the internet once, or name a cache that has the kernel in FABREPRO_CACHE.",
        ) from error


def _debian_package(work: Path) -> Path | None:
    """apt checks the package against the archive's signed index."""
    if not host.find("apt-get") or os.environ.get("FABREPRO_OFFLINE"):
        return None

    def apt(*arguments: str) -> bool:
        return subprocess.run(["apt-get", "-qq", *arguments], cwd=work, capture_output=True).returncode == 0

    if not apt("download", DEBIAN_PACKAGE):
        # The machine's index may be stale or absent. One of our own needs no root.
        (work / "lists/partial").mkdir(parents=True)
        own_index = ["-o", f"Dir::State::Lists={work / 'lists'}", "-o", f"Dir::Cache={work}"]
        apt(*own_index, "update")
        if not apt(*own_index, "download", DEBIAN_PACKAGE):
            return None
    return next(work.glob(f"{DEBIAN_PACKAGE}_*.deb"))
