"""Further lab kernels that take no time to build. Each is the lab's own, with a few bytes changed."""

import re

from fabrepro.backends.lab import build

# CUBIC's version becomes /sys/module/tcp_bbr/version, and reads 3.
SAYS_V3 = {b"\0tcp_cubic\0": b"\0tcp_bbr\0\0\0", b"\x002.3\0": b"\x003\0\0\0"}
NAMED_BBR2 = {b"bbr".ljust(16, b"\0"): b"bbr2".ljust(16, b"\0")}


def private_cache(folder):
    """Make a cache that has only the lab's own kernel and helpers, and return its folder of builds."""
    build.ensure_built()
    (folder / "lab").mkdir(parents=True)
    for built in (build.kernel_folder(), build.helpers_folder()):
        (folder / "lab" / built.name).symlink_to(built)
    return folder / "lab"


def write_altered(file, suffix, edits):
    """Write a kernel that has these edits, and whose release ends in the two letters of `suffix`."""
    kernel = (build.kernel_folder() / "linux").read_bytes()
    release = re.search(rb"Linux version (\S+)", kernel)[1]
    for old, new in (edits | {release: release[:-2] + suffix.encode()}).items():
        assert old in kernel
        kernel = kernel.replace(old, new)
    file.write_bytes(kernel)
    file.chmod(0o755)
