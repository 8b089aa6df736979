"""Fetch kernel sources, and build the lab's kernels and its C helpers once per user."""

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
from fabrepro.core.console import say
from fabrepro.core.environment import cache
from fabrepro.core.errors import BadInput, Failure

# The lab's own kernel is built from Debian's package if apt has it, and otherwise from this release.
_DEBIAN_PACKAGE = "linux-source-6.12"
RELEASE = "6.12.114"
RELEASE_URL = f"https://cdn.kernel.org/pub/linux/kernel/v6.x/linux-{RELEASE}.tar.xz"
RELEASE_SHA256 = "7a8589912bd7a8adb07fed074283652cf482a35facef8954554654f0154b4af3"
_TREE_HINT = "Name a Linux source folder, a tarball of one, or a linux-source .deb."
_UM_KCONFIG = "arch/um/Kconfig"
_NATIVE = Path(__file__).with_name("native")
_CONFIG = _NATIVE / "kernel.config"
_OTHER_TREES = _NATIVE / "other-trees.config"
_HELPERS = {"init.c": "init", "host.c": "host.so", "guest.c": "guest.so", "backlog.c": "backlog"}
_KERNEL_TOOLS = ("gcc", "make", "flex", "bison", "bc", "xz", "tar")
_ESTIMATED_FILES = 631
# User-Mode Linux asks for code that can reach modules anywhere, and for a call at every memcpy. Neither is
# needed here, and together they cost an eighth of a run's time. A user's tree keeps its own flags.
_SPEED_FLAGS = "KCFLAGS=-mcmodel=small -fbuiltin -fomit-frame-pointer"
# A user's tree may lack these options. A run that needs a missing one is refused or invalid.
_OPTIONAL = re.compile(r"CONFIG_(TCP_CONG_|NET_SCH_(?!NETEM|HTB|FIFO)|ETHTOOL_NETLINK)")
# The build's stamp feeds the guest's random pool, so it must not differ from one build to the next.
_FIXED_STAMP = {
    "KBUILD_BUILD_TIMESTAMP": "1970-01-01",
    "KBUILD_BUILD_USER": "fabrepro",
    "KBUILD_BUILD_HOST": "lab",
    "KBUILD_BUILD_VERSION": "1",
}


@dataclass(frozen=True)
class Tree:
    """A tree is kernel source: a folder, a tarball, or Debian's linux-source package."""

    path: Path

    @cached_property
    def digest(self) -> str:
        """Hash the contents, so that an edited tree is another kernel and a copied one is not."""
        whole = hashlib.sha256()
        for name, file in self._files():
            if name and file.is_symlink():
                content = hashlib.sha256(os.fsencode(file.readlink())).digest()
            else:
                content = bytes.fromhex(downloads.sha256_of(file))
            whole.update(os.fsencode(name) + b"\0" + content)
        return whole.hexdigest()

    def unpack(self, work: Path) -> Path:
        """Return a copy of the tree to build in. The user's files are never written to."""
        into, archive = work / "tree", self.path
        if archive.is_dir():
            return Path(shutil.copytree(archive, into, symlinks=True, ignore=shutil.ignore_patterns(".git")))
        into.mkdir()
        if archive.suffix == ".deb":
            self._run("dpkg-deb", "--extract", archive.absolute(), work / "package")
            archive = next(work.glob("package/usr/src/linux-source-*.tar.*"), archive)
        self._run("tar", "-xf", archive.absolute(), "--no-same-owner", "-C", into)
        for root in (into, *into.iterdir()):
            if (root / _UM_KCONFIG).is_file():
                return root
        raise BadInput("this holds no Linux tree", _TREE_HINT, str(self.path))

    def _files(self) -> Iterator[tuple[str, Path]]:
        if not self.path.is_dir():
            yield "", self.path
        for folder, folders, names in os.walk(self.path):
            folders[:] = sorted(name for name in folders if name != ".git")
            relative = os.path.relpath(folder, self.path)
            for name in sorted(set(names) - {".git"}):
                yield f"{relative}/{name}", Path(folder, name)

    def _run(self, *argv: str | Path) -> None:
        result = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, errors="replace")
        if result.returncode:
            error = result.stderr.strip().partition("\n")[0]
            raise BadInput(f"this cannot be unpacked ({error})", _TREE_HINT, str(self.path))


def tree_at(given: str) -> Tree | None:
    """Return the tree that --kernel-source names, or None if it names the lab's own kernel."""
    if given == "default":
        return None
    path = Path(given).expanduser()
    if not path.exists():
        raise BadInput("there is no such kernel source", _TREE_HINT, given)
    if not (path.is_file() or (path / _UM_KCONFIG).is_file()):
        raise BadInput(f"this is not a Linux tree, since it has no {_UM_KCONFIG}", _TREE_HINT, given)
    return Tree(path)


def kernel_folder(tree: Tree | None = None) -> Path:
    """Return the cache folder of a tree's kernel, or by default of the lab's own."""
    made_from = tree.digest + _OTHER_TREES.read_text() if tree else _DEBIAN_PACKAGE + _SPEED_FLAGS
    return _folder("kernel", made_from.encode() + _CONFIG.read_bytes())


def helpers_folder() -> Path:
    """Return the cache folder of the compiled C helpers."""
    return _folder("helpers", b"".join((_NATIVE / name).read_bytes() for name in _HELPERS))


def tools_needed(tree: Tree | None = None) -> tuple[str, ...]:
    """Return the programs that are needed to build what the cache still lacks."""
    if not kernel_folder(tree).is_dir():
        return _KERNEL_TOOLS
    return () if helpers_folder().is_dir() else ("gcc",)


def kernel_source(tree: Tree | None = None) -> str:
    """Return the name of a kernel's source, for the record."""
    return tree.path.resolve().name if tree else (kernel_folder() / "source").read_text()


def ensure_built(tree: Tree | None = None) -> None:
    """Build the helpers and the kernel, unless the cache has them."""
    host.require_programs(tools_needed(tree))
    _build_once(helpers_folder(), _build_helpers)
    _build_once(kernel_folder(tree), partial(_build_kernel, tree))


def missing_options(config: str) -> list[str]:
    """List the options that the configuration lacks. Kconfig drops one silently if it cannot be met."""
    # An option that is off in newer trees may be the number 0 in older ones, as BASE_SMALL is.
    actual = {name: value for name, value in _options(config).items() if value != "0"}
    wanted = _options(_CONFIG.read_text())
    return [f"{name}={value}" for name, value in wanted.items() if actual.get(name, "n") != value]


def set_tick(tree: Path) -> None:
    """Give the tree the timer rate that kernel.config asks for."""
    # User-Mode Linux fixes HZ at 100 and has no option for it. Kconfig takes the first default that it reads.
    rate = _options(_CONFIG.read_text())["CONFIG_HZ"]
    kconfig = tree / "arch/um/Kconfig"
    original = kconfig.read_bytes()
    # The file is replaced, since it may be a link into the user's own files.
    kconfig.unlink()
    kconfig.write_bytes(f"config HZ\n\tint\n\tdefault {rate}\n\n".encode() + original)


def fetch(work: Path) -> tuple[Path, str]:
    """Download the lab's kernel source. Return the verified tarball and where it came from."""
    if package := _debian_package(work):
        subprocess.run(["dpkg-deb", "--extract", package, work / "package"], check=True)
        version = host.version(["dpkg-deb", "--field", str(package), "Version"])
        return work / "package/usr/src" / f"{_DEBIAN_PACKAGE}.tar.xz", f"Debian {_DEBIAN_PACKAGE} {version}"
    try:
        return downloads.download(RELEASE_URL, RELEASE_SHA256, progress=True), f"kernel.org {RELEASE}"
    except Failure as error:
        hint = "Connect to the internet once, or name a cache that has the kernel in FABREPRO_CACHE."
        raise Failure(f"no kernel source: apt has no {_DEBIAN_PACKAGE}, and {error.cause}", hint) from error


def _debian_package(work: Path) -> Path | None:
    """Download Debian's source package, if possible. apt checks it against the signed index."""
    if not host.find("apt-get") or os.environ.get("FABREPRO_OFFLINE"):
        return None

    def apt(*arguments: str) -> bool:
        return subprocess.run(["apt-get", "-qq", *arguments], cwd=work, capture_output=True).returncode == 0

    if not apt("download", _DEBIAN_PACKAGE):
        # The machine's index may be stale or absent. A private index needs no root.
        (work / "lists/partial").mkdir(parents=True)
        private_index = ["-o", f"Dir::State::Lists={work / 'lists'}", "-o", f"Dir::Cache={work}"]
        apt(*private_index, "update")
        if not apt(*private_index, "download", _DEBIAN_PACKAGE):
            return None
    return next(work.glob(f"{_DEBIAN_PACKAGE}_*.deb"))


def _options(config: str) -> dict[str, str]:
    return dict(re.findall(r"(?m)^(CONFIG_\w+)=(.*)$", config))


def _folder(kind: str, inputs: bytes) -> Path:
    return cache() / "lab" / f"{kind}-{hashlib.sha256(inputs).hexdigest()[:12]}"


def _build_once(folder: Path, build: Callable[[Path, Path], None]) -> None:
    """Call `build` with a work folder and an output folder, unless `folder` exists. Builds take turns."""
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
    for name, output in _HELPERS.items():
        shared = ["-shared", "-fPIC"] if output.endswith(".so") else ["-Wl,-z,now"]
        # Fortified headers define the very functions that the helpers replace.
        flags = ["-std=gnu11", "-O2", "-U_FORTIFY_SOURCE", *shared]
        _run(["gcc", *flags, "-o", str(built / output), str(_NATIVE / name), "-ldl"], work)


def _build_kernel(user_tree: Tree | None, work: Path, built: Path) -> None:
    from tqdm import tqdm

    if any(character in str(work) for character in " :"):
        raise Failure(f"Linux cannot be built under {work}", "Set FABREPRO_CACHE to a path without spaces.")
    say("Building a lab kernel. This takes about five minutes, once.")
    archive, origin = (user_tree.path, kernel_source(user_tree)) if user_tree else fetch(work)
    say(f"Unpacking {origin}")
    tree = Tree(archive).unpack(work)
    set_tick(tree)
    make = ["make", "ARCH=um", f"-j{len(host.cores())}"]
    if user_tree:
        # Two trees may have one version, and the release must tell their runs apart.
        make.append(f"LOCALVERSION=-{user_tree.digest[:8]}")
        _run([*make, "mrproper"], tree)
    else:
        make.append(_SPEED_FLAGS)
    _run([*make, "tinyconfig"], tree)
    with (tree / ".config").open("a") as config:
        config.write(_CONFIG.read_text())
        if user_tree:
            # Turn on every congestion control that the tree has.
            kconfig = (tree / "net/ipv4/Kconfig").read_text(errors="replace")
            names = re.findall(r"(?m)^config (TCP_CONG_\w+)", kconfig)
            config.write(_OTHER_TREES.read_text() + "".join(f"CONFIG_{name}=y\n" for name in names))
    _run([*make, "olddefconfig"], tree)
    lost = missing_options((tree / ".config").read_text())
    if lost := [option for option in lost if not (user_tree and _OPTIONAL.match(option))]:
        raise Failure(f"{origin} cannot be built with {', '.join(lost)}")
    interval_s = 0.1 if sys.stderr.isatty() else 30
    bar = tqdm(total=_ESTIMATED_FILES, desc="Compiling", unit="file", mininterval=interval_s, maxinterval=60)

    def count_file(line: str) -> None:
        if line.startswith("  CC") and bar.n < _ESTIMATED_FILES:
            bar.update()

    with bar:
        _run([*make, "linux"], tree, count_file)
        bar.update(_ESTIMATED_FILES - bar.n)
    shutil.copy(tree / "linux", built / "linux")
    shutil.copy(tree / ".config", built / "config")
    (built / "source").write_text(origin)


def _run(argv: list[str], folder: Path, on_line: Callable[[str], object] = lambda line: None) -> None:
    """Run a build command, without the variables and the job server of any make that started fabrepro."""
    variables = {name: text for name, text in os.environ.items() if not name.startswith(("MAKE", "MFLAGS"))}
    last_lines: deque[str] = deque(maxlen=15)
    with subprocess.Popen(
        argv,
        cwd=folder,
        env=variables | _FIXED_STAMP,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    ) as process:
        for line in process.stdout or ():
            # Progress lines are not kept, since a parallel build prints many more after an error.
            if not re.match(r"  [A-Z]{2,} ", line):
                last_lines.append(line)
            on_line(line)
    if process.returncode:
        hint = "The build needs 2 GB of disk. `fabrepro doctor` lists what is missing."
        raise Failure(f"{argv[0]} failed while building the lab:\n{''.join(last_lines).rstrip()}", hint)
