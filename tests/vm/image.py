"""A small Debian disk that boots through GRUB, built once from this machine's own mirror."""

from __future__ import annotations

import hashlib
import os
import shutil
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

from filelock import FileLock

from fabrepro.core import environment

SUITE = "bookworm"
USER = "tester"
MANAGEMENT_MAC = "52:54:00:00:00:01"

_PACKAGES = (  # noqa: SIM905
    "linux-image-amd64 initramfs-tools zstd grub2-common grub-pc-bin systemd-sysv udev kmod procps"
    " openssh-server python3 python3-apt sudo iproute2 iputils-ping iperf3 ethtool"
).split()
_GRUB_MODULES = ("biosdisk", "part_msdos", "ext2")
_SECTOR = 512
_PARTITION_START = 2**20
_PARTITION_BYTES = 6 * 2**30
_KERNEL_ARGUMENTS = "console=ttyS0 quiet mitigations=off"
_FILES = {
    # Emulated guests take minutes to make an initramfs with every driver.
    "etc/initramfs-tools/conf.d/small": "MODULES=list\nCOMPRESSLEVEL=1\nRESUME=none\n",
    "usr/share/initramfs-tools/modules.d/disk": "virtio_pci\nvirtio_blk\next4\ncrc32c_generic\n",
    "etc/dpkg/dpkg.cfg.d/quick": "force-unsafe-io\n",
    "etc/apt/apt.conf.d/quick": 'Acquire::Languages "none";\n',
    "etc/fstab": "LABEL=root / ext4 defaults 0 0\n",
    "etc/hostname": "guest\n",
    "etc/hosts": "127.0.0.1 localhost guest sender router receiver\n",
    # 10.0.2.x are the fixed addresses of QEMU's user networking.
    "etc/resolv.conf": "nameserver 10.0.2.3\n",
    "etc/systemd/network/management.network": (
        f"[Match]\nMACAddress={MANAGEMENT_MAC}\n"
        "[Network]\nAddress=10.0.2.15/24\nGateway=10.0.2.2\nIPv6AcceptRA=no\n"
    ),
    # All guests share the disk, so the name comes from the machine's serial number.
    "etc/systemd/system/name.service": (
        "[Unit]\nBefore=ssh.service\n"
        "[Service]\nType=oneshot\nExecStart=hostname --file /sys/class/dmi/id/product_serial\n"
        "[Install]\nWantedBy=multi-user.target\n"
    ),
    "etc/sudoers.d/tester": f"{USER} ALL=(ALL) NOPASSWD: ALL\n",
    "etc/ssh/sshd_config.d/keys.conf": "AuthorizedKeysFile /etc/ssh/authorized_keys .ssh/authorized_keys\n",
    "etc/default/grub": (
        "GRUB_DEFAULT=0\nGRUB_TIMEOUT=0\nGRUB_DISTRIBUTOR=Debian\nGRUB_TERMINAL=console\n"
        f'GRUB_CMDLINE_LINUX="{_KERNEL_ARGUMENTS}"\n'
    ),
    # update-grub needs a real disk. It replaces this the first time that a guest runs it.
    "boot/grub/grub.cfg": f"linux /vmlinuz root=LABEL=root {_KERNEL_ARGUMENTS}\ninitrd /initrd.img\nboot\n",
}
_UNWANTED_UNITS = ("apt-daily.timer", "apt-daily-upgrade.timer", "e2scrub_reap.service", "iperf3.service")


def get() -> Path:
    """The folder that holds disk.qcow2, the user's `key`, and `host_key.pub`."""
    recipe = repr((SUITE, _PACKAGES, _FILES, _UNWANTED_UNITS))
    folder = environment.cache() / "test-vm" / hashlib.sha256(recipe.encode()).hexdigest()[:12]
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.parent / "lock"):
        if not folder.exists():
            print("Building the guests' disk, which takes a few minutes once", file=sys.stderr)
            work = Path(tempfile.mkdtemp(prefix="building-", dir=folder.parent))
            try:
                _build(work).rename(folder)
            finally:
                _as_root("rm", "-rf", "--one-file-system", work)
    return folder


def mirror() -> str:
    listed = run("apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)").split()
    mirrors = [uri for uri in listed if uri.rstrip("/").endswith("/debian")]
    if not mirrors:
        raise RuntimeError("apt has no Debian mirror here, and the guests' disk is built from one.")
    return mirrors[-1]


def run(*argv: str | Path, cwd: Path | None = None) -> str:
    done = subprocess.run(argv, cwd=cwd, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{list(map(str, argv))} failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    return done.stdout


def _as_root(*argv: str | Path) -> str:
    return run(*(["sudo"] if os.geteuid() else []), *argv)


def _build(work: Path) -> Path:
    root, seed, result = work / "root", work / "seed", work / "result"
    result.mkdir()
    run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", USER, "-f", result / "key")
    files = {**_FILES, "etc/ssh/authorized_keys": (result / "key.pub").read_text()}
    for name, text in files.items():
        (seed / name).parent.mkdir(parents=True, exist_ok=True)
        (seed / name).write_text(text)
    run("chmod", "-R", "u=rwX,go=rX", seed)

    # Before, for the packages' scripts to read; after, because debootstrap overwrites some.
    _as_root("cp", "-rT", seed, root)
    # In its own mount namespace, an interrupted debootstrap leaves nothing mounted.
    options = ["--variant=minbase", f"--include={','.join(_PACKAGES)}"]
    _as_root("unshare", "--mount", "debootstrap", *options, SUITE, root, mirror())
    _as_root("cp", "-rT", seed, root)

    for argv in (
        ["useradd", "--create-home", "--shell", "/bin/bash", USER],
        ["systemctl", "enable", "systemd-networkd.service", "name.service"],
        ["systemctl", "disable", *_UNWANTED_UNITS],
        ["apt-get", "clean"],
        ["cp", "-r", "/usr/lib/grub/i386-pc", "/boot/grub/"],
        ["grub-mkimage", "-Oi386-pc", "-o/boot/grub/core.img", "-p(hd0,msdos1)/boot/grub", *_GRUB_MODULES],
    ):
        _as_root("chroot", root, *argv)
    shutil.copy(root / "etc/ssh/ssh_host_ed25519_key.pub", result / "host_key.pub")

    raw = work / "disk.raw"
    _write_boot_sectors(raw, root / "boot/grub")
    size = f"{_PARTITION_BYTES // 1024}k"
    _as_root("mke2fs", "-qF", "-text4", "-Lroot", f"-Eoffset={_PARTITION_START}", "-d", root, raw, size)
    run("qemu-img", "convert", "-f", "raw", "-O", "qcow2", raw, result / "disk.qcow2")
    return result


def _write_boot_sectors(raw: Path, grub: Path) -> None:
    """What fdisk and grub-install would write, without the loop device that they need."""
    code = (grub / "i386-pc/boot.img").read_bytes()[:440]
    active, linux, no_geometry = 0x80, 0x83, b"\xfe\xff\xff"
    extent = (_PARTITION_START // _SECTOR, _PARTITION_BYTES // _SECTOR)
    partition = struct.pack("<B3sB3sII", active, no_geometry, linux, no_geometry, *extent)
    with raw.open("wb") as disk:
        disk.write(code.ljust(446, b"\0") + partition.ljust(64, b"\0") + b"\x55\xaa")
        disk.write((grub / "core.img").read_bytes())
        disk.truncate(_PARTITION_START + _PARTITION_BYTES)
