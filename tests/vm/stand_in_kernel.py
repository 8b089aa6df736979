"""A real, bootable kernel that offers `bbr2`, for tests where Google's trees cannot be had.

Its `bbr2` is BBRv1 under another name: a copy of Debian's tcp_bbr.c. It says nothing about how BBRv2 behaves.
The playbook's own build.sh makes it, on this machine, since an emulated guest would take hours.
"""

from __future__ import annotations

import hashlib
import sys
import tempfile
from pathlib import Path

import yaml
from filelock import FileLock
from image import run

from fabrepro.core import environment

_SOURCE = "linux-source-6.1"
_SCRIPTS = environment.bundled("playbooks") / "kernel"
# What the guests need on top of allnoconfig. build.sh adds the queues and congestion controls.
_BUILT_IN = (  # noqa: SIM905
    "64BIT ACPI PCI PCI_MSI DMIID HIGH_RES_TIMERS NO_HZ_IDLE HZ_250 CC_OPTIMIZE_FOR_SIZE"
    " UNWINDER_FRAME_POINTER KERNEL_GZIP MODULES MODULE_UNLOAD BLK_DEV_INITRD RD_ZSTD BINFMT_ELF"
    " BINFMT_SCRIPT CGROUPS SECCOMP SECCOMP_FILTER INOTIFY_USER SYSVIPC DEVTMPFS TMPFS TMPFS_POSIX_ACL"
    " TMPFS_XATTR EXT4_FS SERIAL_8250 SERIAL_8250_CONSOLE VIRTIO_MENU VIRTIO_PCI BLK_DEV VIRTIO_BLK"
    " HW_RANDOM HW_RANDOM_VIRTIO NET UNIX INET ETHTOOL_NETLINK NETDEVICES NET_CORE"
).split()
_LOADED = "virtio_net"
# The guests never load XFS, so build.sh must leave it out.
_MODULES = ("VIRTIO_NET", "XFS_FS")


def package() -> Path:
    """The kernel's .deb. Its release ends with `-fabrepro-standin`."""
    recipe = repr((_SOURCE, _BUILT_IN, _MODULES, _LOADED, (_SCRIPTS / "build.sh").read_text()))
    folder = environment.cache() / "stand-in-kernel"
    built = folder / f"{hashlib.sha256(recipe.encode()).hexdigest()[:12]}.deb"
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        if not built.exists():
            _check_tools()
            print("Building the stand-in kernel, which takes about 15 minutes once", file=sys.stderr)
            with tempfile.TemporaryDirectory(prefix="building-", dir=folder) as work:
                _build(Path(work)).rename(built)
    return built


def _check_tools() -> None:
    tools = yaml.safe_load((_SCRIPTS / "settings.yml").read_text())["kernel_families"]["Debian"]["tools"]
    listed = run("dpkg-query", "--show", "--showformat", "${Package} ${db:Status-Status}\n").splitlines()
    if missing := [tool for tool in tools if f"{tool} installed" not in listed]:
        raise RuntimeError(f"The stand-in kernel needs: sudo apt-get install {' '.join(missing)}")


def _build(work: Path) -> Path:
    tree = work / _SOURCE
    run("apt-get", "download", _SOURCE, cwd=work)
    run("dpkg-deb", "--extract", next(work.glob("*.deb")), work)
    run("tar", "-xf", work / f"usr/src/{_SOURCE}.tar.xz", cwd=work)
    _add_bbr2(tree / "net/ipv4")

    # Compression would take minutes, here and when build.sh fetches.
    settings = {"core.compression": "0", "pack.window": "0", "gc.auto": "0", "commit.gpgSign": "false"}
    run("git", "init", cwd=tree)
    for name, value in {**settings, "user.name": "test", "user.email": "test@example.org"}.items():
        run("git", "config", name, value, cwd=tree)
    run("git", "add", "--force", ".", cwd=tree)
    run("git", "commit", "--quiet", "-m", "Offer BBRv1 as bbr2", cwd=tree)
    commit = run("git", "rev-parse", "HEAD", cwd=tree).strip()

    options = [f"CONFIG_{name}=y\n" for name in _BUILT_IN] + [f"CONFIG_{name}=m\n" for name in _MODULES]
    (work / "options").write_text("".join(options))
    (work / "modules").write_text(f"{_LOADED} 0 0\n")
    run("make", f"KCONFIG_ALLCONFIG={work / 'options'}", "allnoconfig", cwd=tree)
    host = [f"BASE_CONFIG={tree / '.config'}", f"LSMOD={work / 'modules'}"]
    run("env", *host, "sh", _SCRIPTS / "build.sh", "standin", "deb", tree, commit, "TCP_CONG_BBR2", cwd=work)
    return work / "standin.deb"


def _add_bbr2(ipv4: Path) -> None:
    original = (ipv4 / "tcp_bbr.c").read_text()
    assert original.count('"bbr"') == 1
    (ipv4 / "tcp_bbr2.c").write_text(original.replace('"bbr"', '"bbr2"'))
    with (ipv4 / "Makefile").open("a") as makefile:
        makefile.write("obj-$(CONFIG_TCP_CONG_BBR2) += tcp_bbr2.o\n")
    with (ipv4 / "Kconfig").open("a") as kconfig:
        kconfig.write('\nconfig TCP_CONG_BBR2\n\ttristate "BBRv1 under the name bbr2"\n')


if __name__ == "__main__":
    print(package())
