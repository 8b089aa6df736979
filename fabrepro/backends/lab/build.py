"""Build the lab's kernel and its C helpers, once per user."""

from __future__ import annotations

import hashlib
import os
import re
import shutil
import subprocess
import sys
from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path

from fabrepro import places
from fabrepro.backends.lab import host, packages, source
from fabrepro.backends.lab.trees import Tree
from fabrepro.errors import Failure

_NATIVE = Path(__file__).with_name("native")
_CONFIG = _NATIVE / "kernel.config"
_OTHER_TREES = _NATIVE / "other-trees.config"
_HELPERS = {"init.c": "init", "host.c": "host.so", "guest.c": "guest.so", "backlog.c": "backlog"}
_KERNEL_TOOLS = ("gcc", "make", "flex", "bison", "bc", "xz", "tar")
_ABOUT_AS_MANY_FILES = 631
# UML asks for code that can reach modules anywhere, and for a call at every memcpy. Neither is needed here,
# and together they cost an eighth of a run's time. Other trees are built as they ask to be.
_QUICKER = "KCFLAGS=-mcmodel=small -fbuiltin -fomit-frame-pointer"
# A run that needs one of these is refused or invalid without it.
_DISPENSABLE = re.compile(r"CONFIG_(TCP_CONG_|NET_SCH_(?!NETEM|HTB|FIFO)|ETHTOOL_NETLINK)")
# The build's stamp feeds the guest's random pool, so it must not differ from one build to the next.
_FIXED_STAMP = {
    "KBUILD_BUILD_TIMESTAMP": "1970-01-01",
    "KBUILD_BUILD_USER": "fabrepro",
    "KBUILD_BUILD_HOST": "lab",
    "KBUILD_BUILD_VERSION": "1",
}


def kernel_folder(tree: Tree | None = None) -> Path:
    made_from = tree.digest + _OTHER_TREES.read_text() if tree else source.DEBIAN_PACKAGE + _QUICKER
    return _folder("kernel", made_from.encode() + _CONFIG.read_bytes())


def helpers_folder() -> Path:
    return _folder("helpers", b"".join((_NATIVE / name).read_bytes() for name in _HELPERS))


def tools_needed(tree: Tree | None = None) -> tuple[str, ...]:
    if not kernel_folder(tree).is_dir():
        return _KERNEL_TOOLS
    return () if helpers_folder().is_dir() else ("gcc",)


def kernel_source(tree: Tree | None = None) -> str:
    return tree.path.resolve().name if tree else (kernel_folder() / "source").read_text()


def ensure_built(tree: Tree | None = None) -> None:
    packages.require(tools_needed(tree))
    _build_once(helpers_folder(), _build_helpers)
    _build_once(kernel_folder(tree), partial(_build_kernel, tree))


def options_lost(config: str) -> list[str]:
    """List the options that the configuration lacks. Kconfig drops one silently if it cannot be met."""
    # An option that is off in newer trees may be the number 0 in older ones, as BASE_SMALL is.
    found = {name: value for name, value in _options(config).items() if value != "0"}
    asked = _options(_CONFIG.read_text())
    return [f"{name}={value}" for name, value in asked.items() if found.get(name, "n") != value]


def set_tick(tree: Path) -> None:
    """Give the tree the timer rate that kernel.config asks for.

    User-Mode Linux fixes HZ at 100 and has no option for it. Kconfig takes the first default that it reads.
    """
    rate = _options(_CONFIG.read_text())["CONFIG_HZ"]
    kconfig = tree / "arch/um/Kconfig"
    original = kconfig.read_bytes()
    # It may be a link into the user's own files.
    kconfig.unlink()
    kconfig.write_bytes(f"config HZ\n\tint\n\tdefault {rate}\n\n".encode() + original)


def _options(config: str) -> dict[str, str]:
    return dict(re.findall(r"(?m)^(CONFIG_\w+)=(.*)$", config))


def _folder(kind: str, inputs: bytes) -> Path:
    return places.cache() / "lab" / f"{kind}-{hashlib.sha256(inputs).hexdigest()[:12]}"


def _build_once(folder: Path, build: Callable[[Path, Path], None]) -> None:
    if folder.is_dir():
        return
    from filelock import FileLock

    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.parent / "lock"):
        if folder.is_dir():
            return
        work = folder.parent / "work"
        shutil.rmtree(work, ignore_errors=True)
        (work / "built").mkdir(parents=True)
        try:
            build(work, work / "built")
            (work / "built").rename(folder)
        finally:
            shutil.rmtree(work, ignore_errors=True)


def _build_helpers(work: Path, built: Path) -> None:
    for name, product in _HELPERS.items():
        shared = ["-shared", "-fPIC"] if product.endswith(".so") else ["-Wl,-z,now"]
        # Fortified headers define the very functions that the helpers replace.
        flags = ["-std=gnu11", "-O2", "-U_FORTIFY_SOURCE", *shared]
        _run(["gcc", *flags, "-o", str(built / product), str(_NATIVE / name), "-ldl"], work)


def _build_kernel(given: Tree | None, work: Path, built: Path) -> None:
    from tqdm import tqdm

    if any(character in str(work) for character in " :"):
        raise Failure(f"Linux cannot be built under {work}", "Set FABREPRO_CACHE to a path without spaces.")
    print("Building a lab kernel. This takes about five minutes, once.", file=sys.stderr)
    archive, origin = (given.path, kernel_source(given)) if given else source.fetch(work)
    print(f"Unpacking {origin}", file=sys.stderr)
    tree = Tree(archive).unpack(work)
    set_tick(tree)
    make = ["make", "ARCH=um", f"-j{len(host.cores())}"]
    if given:
        # Two trees may have one version, and the release must tell their runs apart.
        make.append(f"LOCALVERSION=-{given.digest[:8]}")
        _run([*make, "mrproper"], tree)
    else:
        make.append(_QUICKER)
    _run([*make, "tinyconfig"], tree)
    with (tree / ".config").open("a") as config:
        config.write(_CONFIG.read_text())
        if given:
            # Whatever congestion controls the tree has of its own.
            own = re.findall(
                r"(?m)^config (TCP_CONG_\w+)", (tree / "net/ipv4/Kconfig").read_text(errors="replace")
            )
            config.write(_OTHER_TREES.read_text() + "".join(f"CONFIG_{name}=y\n" for name in own))
    _run([*make, "olddefconfig"], tree)
    lost = options_lost((tree / ".config").read_text())
    if lost := [option for option in lost if not (given and _DISPENSABLE.match(option))]:
        raise Failure(f"{origin} cannot be built with {', '.join(lost)}")
    pace = 0.1 if sys.stderr.isatty() else 30
    with tqdm(
        total=_ABOUT_AS_MANY_FILES, desc="Compiling", unit="file", mininterval=pace, maxinterval=60
    ) as bar:
        most = _ABOUT_AS_MANY_FILES
        _run([*make, "linux"], tree, lambda line: bar.update(line.startswith("  CC") and bar.n < most))
        bar.update(most - bar.n)
    shutil.copy(tree / "linux", built / "linux")
    shutil.copy(tree / ".config", built / "config")
    (built / "source").write_text(origin)


def _run(argv: list[str], folder: Path, on_line: Callable[[str], object] = len) -> None:
    # A calling make's variables and job server are not the kernel's.
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(("MAKE", "MFLAGS"))
    }
    last: deque[str] = deque(maxlen=15)
    with subprocess.Popen(
        argv,
        cwd=folder,
        env=environment | _FIXED_STAMP,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    ) as process:
        for line in process.stdout or ():
            # In a parallel build, other files go on compiling long after an error.
            if not re.match(r"  [A-Z]{2,} ", line):
                last.append(line)
            on_line(line)
    if process.returncode:
        raise Failure(
            f"{argv[0]} failed while building the lab:\n{''.join(last).rstrip()}",
            "The build needs 2 GB of disk. `fabrepro doctor` lists what is missing.",
        )
