"""Build the lab's kernel and its C helpers, once per user."""

from __future__ import annotations

import hashlib
import os
import re
import shutil
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

from fabrepro.backends.lab import host
from fabrepro.core import downloads
from fabrepro.core.environment import cache
from fabrepro.core.errors import BadInput, Failure

# MERGED: The lab kernel's source: Debian's package where there is one, else a kernel.org release.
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


# MERGED: Kernel trees that a user gives the lab: a folder, a tarball, or Debian's linux-source package.
# Among the trees, this word stands for the lab's own kernel.
DEFAULT = "default"
_FORMS = "Name a Linux source folder, a tarball of one, or a linux-source .deb."
_MARK = "arch/um/Kconfig"


@dataclass(frozen=True)
class Tree:
    path: Path

    @cached_property
    def digest(self) -> str:
        """Of the contents, so that an edited tree is another kernel and a copied one is not."""
        whole = hashlib.sha256()
        for name, file in self._files():
            own = hashlib.sha256(os.fsencode(file.readlink()) if name and file.is_symlink() else b"")
            if not (name and file.is_symlink()):
                with file.open("rb") as stream:
                    while block := stream.read(1 << 20):
                        own.update(block)
            whole.update(os.fsencode(name) + b"\0" + own.digest())
        return whole.hexdigest()

    def unpack(self, work: Path) -> Path:
        """A copy to build in. The user's own is never written to."""
        into, archive = work / "tree", self.path
        if archive.is_dir():
            return Path(shutil.copytree(archive, into, symlinks=True, ignore=shutil.ignore_patterns(".git")))
        into.mkdir()
        if archive.suffix == ".deb":
            self._run("dpkg-deb", "--extract", archive.absolute(), work / "package")
            archive = next(work.glob("package/usr/src/linux-source-*.tar.*"), archive)
        self._run("tar", "-xf", archive.absolute(), "--no-same-owner", "-C", into)
        for root in (into, *into.iterdir()):
            if (root / _MARK).is_file():
                return root
        raise BadInput("this holds no Linux tree", _FORMS, str(self.path))

    def _files(self) -> Iterator[tuple[str, Path]]:
        if not self.path.is_dir():
            yield "", self.path
        for folder, folders, names in os.walk(self.path):
            folders[:] = sorted(name for name in folders if name != ".git")
            inside = os.path.relpath(folder, self.path)
            yield from ((f"{inside}/{name}", Path(folder, name)) for name in sorted(names) if name != ".git")

    def _run(self, *argv: str | Path) -> None:
        done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, errors="replace")
        if done.returncode:
            said = done.stderr.strip().partition("\n")[0]
            raise BadInput(f"this cannot be unpacked ({said})", _FORMS, str(self.path))


def tree_at(given: str) -> Tree | None:
    """None for the lab's own kernel."""
    if given == DEFAULT:
        return None
    path = Path(given).expanduser()
    if not path.exists():
        raise BadInput("there is no such kernel source", _FORMS, given)
    if not (path.is_file() or (path / _MARK).is_file()):
        raise BadInput(f"this is not a Linux tree, since it has no {_MARK}", _FORMS, given)
    return Tree(path)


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
    made_from = tree.digest + _OTHER_TREES.read_text() if tree else DEBIAN_PACKAGE + _QUICKER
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
    host.require_programs(tools_needed(tree))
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
    return cache() / "lab" / f"{kind}-{hashlib.sha256(inputs).hexdigest()[:12]}"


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
    archive, origin = (given.path, kernel_source(given)) if given else fetch(work)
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
