"""What this machine offers the lab: the right kind of host, programs, cores and memory."""

from __future__ import annotations

import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path

from fabrepro.backends.base import Programs
from fabrepro.core.errors import Failure

ELSEWHERE = (
    "Send the runs to an x86-64 Linux machine or virtual machine with --scheduler (docs/dask.md), run"
    " fabrepro there, or use another back end: --backend ssh (your own hosts) or --backend fabric."
)
_SYSTEM_PYTHON = "/usr/bin/python3"
# Prints nothing and exits 0 where a process may be traced by its parent.
_TRY_PTRACE = "import ctypes, os; os._exit(ctypes.CDLL(None).ptrace(0, 0, 0, 0) != 0)"


def obstacle() -> str:
    """Why the lab cannot work here, whatever is installed."""
    if platform.system() != "Linux" or platform.machine() != "x86_64":
        return f"the lab needs Linux on x86-64, and this is {platform.system()} on {platform.machine()}"
    if subprocess.run([sys.executable, "-I", "-S", "-c", _TRY_PTRACE], capture_output=True).returncode:
        return "the lab needs ptrace, which is forbidden here (in a container, add --cap-add=SYS_PTRACE)"
    return ""


def require_support() -> None:
    if reason := obstacle():
        raise Failure(reason, ELSEWHERE)


def search_path() -> str:
    # Debian leaves sbin, where tc is, off an ordinary user's PATH.
    return os.pathsep.join([os.environ.get("PATH", os.defpath), "/usr/sbin", "/sbin"])


def find(program: str) -> str | None:
    found = shutil.which(program, path=search_path())
    return str(Path(found).absolute()) if found else None


def version(argv: list[str]) -> str:
    done = subprocess.run(argv, capture_output=True, text=True, errors="replace", timeout=30)
    return (done.stdout or done.stderr).partition("\n")[0].strip()


def versions(programs: Programs) -> dict[str, str]:
    return {name: version([find(name) or name, *flags]) for name, flags in programs.items()}


@cache
def python() -> str:
    """For guests. Each build gives other noise, and others are likeliest to have the distribution's."""
    found = Path(_SYSTEM_PYTHON).exists() and re.match(r"Python 3\.(\d+)", version([_SYSTEM_PYTHON, "-V"]))
    return os.path.realpath(_SYSTEM_PYTHON if found and int(found[1]) >= 10 else sys.executable)


def tools(programs: Programs) -> dict[str, str]:
    """The versions of all that guests run."""
    return {**versions(programs), "Python in guests": version([python(), "-VV"])}


def cores() -> list[int]:
    if not hasattr(os, "sched_getaffinity"):
        return list(range(os.cpu_count() or 1))
    return sorted(os.sched_getaffinity(0))


def spare_memory() -> float:
    """Bytes that guests may take, within a container's limit if there is one."""
    amounts = [float("inf")]
    if found := re.search(r"MemAvailable:\s+(\d+)", _text("/proc/meminfo")):
        amounts.append(int(found[1]) * 1024)
    if (limit := _text("/sys/fs/cgroup/memory.max").strip()).isdigit():
        amounts.append(int(limit))
    return 0.8 * min(amounts)


def describe() -> dict[str, str]:
    """For the record. It names no host or user."""
    cpu = re.search(r"model name\s*:\s*(.+)", _text("/proc/cpuinfo"))
    system = re.search(r'^PRETTY_NAME="?([^"\n]+)', _text("/etc/os-release"), re.MULTILINE)
    return {
        "host system": system[1] if system else platform.system(),
        "host processor": f"{cpu[1] if cpu else platform.machine()}, {len(cores())} cores",
    }


def _text(path: str) -> str:
    try:
        return Path(path).read_text()
    except OSError:
        return ""


# MERGED: The system packages behind the programs that the lab runs or is built with.
# Where a program's package has another name: (Debian and Ubuntu, Fedora and RHEL).
_PACKAGES = {
    "ip": ("iproute2", "iproute"),
    "tc": ("iproute2", "iproute-tc"),
    "ping": ("iputils-ping", "iputils"),
    "xz": ("xz-utils", "xz"),
    "ssh": ("openssh-client", "openssh-clients"),
    "sshd": ("openssh-server", "openssh-server"),
    "qemu-system-x86_64": ("qemu-system-x86", "qemu-system-x86"),
    "qemu-img": ("qemu-utils", "qemu-img"),
    "gcc": ("build-essential", "gcc"),
}
# The packages of a study's own programs.
Named = Mapping[str, str] | None


def missing_programs(programs: Iterable[str]) -> list[str]:
    return [program for program in programs if not find(program)]


def install_command(programs: Iterable[str], named: Named = None) -> str:
    if find("dnf") and not find("apt-get"):
        return shlex.join(["sudo", "dnf", "install", "-y", *_names(programs, 1, named)])
    return shlex.join(["sudo", "apt-get", "install", "-y", *_names(programs, 0, named)])


def require_programs(programs: Iterable[str], named: Named = None) -> None:
    if lacking := missing_programs(programs):
        raise Failure(f"not installed: {', '.join(lacking)}", f"Run: {install_command(lacking, named)}")


def install_programs(programs: Iterable[str], named: Named = None) -> None:
    """Install what is missing, if that may be done; otherwise fail with the command to run."""
    lacking = missing_programs(programs)
    install_named(_names(lacking, 0, named))
    require_programs(lacking, named)


def install_named(names: Sequence[str]) -> None:
    """Debian's packages, where apt is at hand and may be used."""
    if names and find("apt-get") and (as_root := _as_root()) is not None:
        print(f"Installing {', '.join(names)}", file=sys.stderr)
        # Without a prompt, iperf3's package also starts no server.
        apt = [*as_root, "env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq"]
        subprocess.run([*apt, "update"], stdout=subprocess.DEVNULL)
        subprocess.run([*apt, "install", "-y", "--no-install-recommends", *names], stdout=subprocess.DEVNULL)


def _names(programs: Iterable[str], family: int, named: Named) -> list[str]:
    known = {name: packages[family] for name, packages in _PACKAGES.items()} | dict(named or {})
    return sorted({known.get(name, name) for name in programs})


def _as_root() -> list[str] | None:
    if os.geteuid() == 0:
        return []
    if find("sudo"):
        ask = ["sudo", "-v"] if sys.stdin.isatty() else ["sudo", "-n", "true"]
        if subprocess.run(ask).returncode == 0:
            return ["sudo"]
    return None
