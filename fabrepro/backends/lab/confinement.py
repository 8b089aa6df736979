"""Keep a guest away from the user's own files. docs/confinement.md says what it may reach.

Root in a guest can mount any folder of the host, so the limits are set on the guest's process here.
"""

from __future__ import annotations

import os
import re
import shutil
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TypeVar

from fabrepro.backends.base import Diagnostic
from fabrepro.backends.lab import host, landlock
from fabrepro.backends.lab.landlock import READ, READ_AND_WRITE, Right, Rule
from fabrepro.core.errors import BadInput

# The working folder of a user's commands, in the run's own.
WORK = "work"

# MERGED: Which of this machine's files every guest may read: the system, and the programs on PATH.
# Each with the depth to which it is searched for files that not everybody may read, such as /etc/shadow.
_SYSTEM = {
    "/etc": 8,
    "/usr": 2,
    "/usr/local/etc": 8,
    "/opt": 2,
    **dict.fromkeys(("/bin", "/sbin", "/lib", "/lib32", "/lib64", "/nix/store", "/gnu/store", "/snap"), 0),
}
# Containers keep their projects here.
_NOT_SYSTEM = (Path("/usr/src"), Path("/usr/local/src"))
# The parts of an installation that its programs need. The rest may hold a project or credentials.
_LIBRARIES = ("lib", "lib32", "lib64", "libexec")
_ENVIRONMENT = (
    *_LIBRARIES,
    *("bin", "sbin", "share", "include", "conf", "ssl", "pyvenv.cfg", "x86_64-conda-linux-gnu"),
)
_VERSION_MANAGER = (
    *_LIBRARIES,
    *("bin", "shims", "version", "versions", "installs", "plugins", "pyenv.d", "rbenv.d"),
)
# A virtual environment, a conda environment and a Java runtime each have one of these.
_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta", "lib/jrt-fs.jar")
_SHARED_LIBRARY = re.compile(r".+\.so(\.\d+)*")
# An interpreter, a wrapper's target and a binary's library path are all written near a program's start.
_HEAD_BYTES = 1 << 17
_NAMED_PATH = re.compile(rb"(?:\$ORIGIN|\$\{ORIGIN\})?(?:/[\w.+@-]+){2,}")


def system_rules(search_path: str, python: Path, home: Path, current: Path) -> tuple[Rule, ...]:
    """Return what to grant, where `python` is the guests' own and `current` the user's working folder."""
    # A notebook or a Dask worker outlives a sweep, and programs may be installed meanwhile.
    changed = tuple(_last_change(entry) for entry in search_path.split(os.pathsep))
    return _rules(search_path, python, home, current, changed)


def _last_change(folder: str) -> int:
    try:
        return Path(folder).stat().st_mtime_ns
    except OSError:
        return 0


@cache
def _rules(
    search_path: str, python: Path, home: Path, current: Path, _changed: tuple[int, ...]
) -> tuple[Rule, ...]:
    private = [home, *_NOT_SYSTEM]
    if current.parent != Path("/") and current.is_relative_to("/opt"):
        private.append(current)
    # A service's account may have / or /usr/sbin as its home.
    system = _System([each for each in private if str(each) not in ("/", "/usr/sbin", "/usr/bin", *_SYSTEM)])
    programs = _Programs(system, home)
    for entry in search_path.split(os.pathsep):
        if Path(entry).is_absolute():
            programs.add_folder(_real(entry))
    programs.add_program(python)
    return (*system.rules(), *((path, READ) for path in sorted(programs.needed)))


class _System:
    """The system's folders, without the private places inside them."""

    def __init__(self, private: Iterable[Path]) -> None:
        self.depths = {Path(name): depth for name, depth in _SYSTEM.items() if _real(name) == Path(name)}
        closed = (found for root, depth in self.depths.items() for found in _closed_in(root, depth))
        self.private = {*private, *closed}
        self._roots = tuple(f"{root}/" for root in self.depths)
        self._private = tuple(f"{place}/" for place in self.private)

    def has(self, path: Path) -> bool:
        return f"{path}/".startswith(self._roots) and not f"{path}/".startswith(self._private)

    def rules(self) -> Iterator[Rule]:
        split = {folder for place in self.private if place.exists() for folder in place.parents}
        waiting = [root for root in self.depths if self.has(root)]
        while waiting:
            if (path := waiting.pop()) not in split:
                yield path, READ
                continue
            # Landlock has no exceptions, so the folder's other entries are granted one by one.
            entries = (Path(entry) for entry in _entries(path) if not entry.is_symlink())
            waiting += [entry for entry in entries if entry not in self.private]
        # Programs list /etc and its folders. That shows names alone.
        yield Path("/etc"), Right.READ_DIR


class _Programs:
    """Collects the programs outside the system's folders, and what they need to run."""

    def __init__(self, system: _System, home: Path) -> None:
        self.needed: set[Path] = set()
        self._system, self._home = system, home
        self._seen: set[Path] = set()

    def add_folder(self, folder: Path) -> None:
        """Add the programs of a folder on PATH, but none of its other files."""
        is_covered = self._system.has(folder) or self._add_installation(folder)
        # WSL puts Windows' large, slow folders on PATH.
        for entry in (each for each in _entries(folder) if not each.name.lower().endswith((".exe", ".dll"))):
            if entry.is_symlink() or not is_covered:
                self.add_program(_real(entry.path))

    def add_program(self, file: Path) -> None:
        if file in self._seen or self._system.has(file):
            return
        self._seen.add(file)
        if not (head := _head_of_program(file)):
            return
        self.needed.add(file)
        if self._add_installation(file.parent):
            return
        if file.parent.name in ("bin", "sbin") and self._is_prefix(file.parent.parent):
            self._add_parts(file.parent.parent, [f"share/{file.name}"])
        for named in set(_NAMED_PATH.findall(head)):
            text = os.fsdecode(named)
            if text.startswith("$"):
                text = f"{file.parent}/{text.partition('/')[2]}"
            if not self._system.has(Path(os.path.normpath(text))):
                self._add_libraries(_real(text))
                # A virtual environment's Python is a link, and the environment is where the link lies.
                if _head_of_program(Path(text)):
                    self._add_installation(_real(Path(text).parent))
                    self.add_program(_real(text))

    def _add_installation(self, folder: Path) -> bool:
        """Add what lies beside a folder of programs. Return whether the whole folder was added."""
        prefix = folder.parent
        self._add_libraries(folder)
        if self._system.has(folder) or folder.name not in ("bin", "sbin", "shims"):
            return False
        if not self._is_prefix(prefix):
            self._add_libraries(prefix / "lib")
            return False
        if folder.name == "shims":
            self._add_parts(prefix, _VERSION_MANAGER)
            return True
        if prefix != self._home / ".local" and any(os.path.exists(prefix / m) for m in _ENVIRONMENT_MARKS):  # noqa: PTH110
            self._add_parts(prefix, _ENVIRONMENT)
            self._add_base_python(prefix / "pyvenv.cfg")
            return True
        self._add_parts(prefix, _LIBRARIES)
        return False

    def _add_base_python(self, settings: Path) -> None:
        if settings not in self._seen:
            self._seen.add(settings)
            with suppress(OSError):
                if base := re.search(rb"(?m)^home *= *(/.*?)\s*$", settings.read_bytes()):
                    self.add_folder(_real(os.fsdecode(base[1])))

    def _is_prefix(self, folder: Path) -> bool:
        """A home is no installation, even if it has a bin and a lib."""
        return not self._home.is_relative_to(folder)

    def _add_parts(self, prefix: Path, parts: Iterable[str]) -> None:
        for part in (_real(prefix / name) for name in parts):
            if self._is_prefix(part) and os.access(part, os.R_OK):
                self.needed.add(part)

    def _add_libraries(self, folder: Path) -> None:
        if folder not in self._seen and not self._system.has(folder):
            entries = _entries(folder)
            if entries:
                self._seen.add(folder)
            libraries = (_real(entry.path) for entry in entries if _SHARED_LIBRARY.fullmatch(entry.name))
            self.needed.update(file for file in libraries if os.path.isfile(file))  # noqa: PTH113


def _head_of_program(file: Path) -> bytes:
    """Return its first bytes, or none if it is no program. Some file systems mark every file executable."""
    with suppress(OSError):
        if file.is_file() and os.access(file, os.X_OK):
            with file.open("rb") as stream:
                if (head := stream.read(_HEAD_BYTES)).startswith((b"#!", b"\x7fELF")):
                    return head
    return b""


def _closed_in(folder: Path, depth: int) -> Iterator[Path]:
    """Yield what only its owner or group may read. Root's guests could otherwise open it."""
    if depth == 0:
        return
    for entry in _entries(folder):
        with suppress(OSError):
            mode = entry.stat(follow_symlinks=False).st_mode
            if not mode & stat.S_IROTH:
                yield Path(entry)
            elif stat.S_ISDIR(mode) and entry.name not in ("bin", "sbin"):
                yield from _closed_in(Path(entry), depth - 1)


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        return list(os.scandir(folder))
    except OSError:
        return []


def _real(path: str | Path) -> Path:
    return Path(os.path.realpath(path))


T = TypeVar("T")

_HINT = (
    "a lab guest reads only the system, the programs on PATH and the study's files, so if a command needs"
    " more, list it under 'files' or add --allow-read PATH"
)
_LACKS_A_FILE = re.compile(
    r"permission denied|no such file|not found|found no program|can(not|'t) (open|locate)|no module named",
    re.IGNORECASE,
)
# The host reads the results, so none may be a link to another file.
_FOR_RESULTS = READ_AND_WRITE & ~(Right.MAKE_SYM | Right.MAKE_FIFO | Right.MAKE_SOCK | Right.REFER)


@dataclass(frozen=True)
class Access:
    """What the user allows guests. It comes from options alone, and is never stored."""

    readable: tuple[Path, ...] = ()
    # A study's commands may run on a machine that cannot confine them.
    unconfined: bool = False

    def require_confinement(self) -> None:
        """Refuse a study's own commands where nothing would keep them from the user's files."""
        if not self.unconfined and (cause := landlock.obstacle()):
            raise BadInput(
                f"the study's commands could read and change all your files, since {cause}",
                "Use a machine with Landlock, or if you trust the commands, add --allow-unconfined.",
            )


DEFAULT_ACCESS = Access()


def examine() -> Diagnostic:
    """Return the line for `doctor`. A machine without Landlock can still run studies with no commands."""
    if cause := landlock.obstacle():
        detail = f"NONE: {cause}. A study with commands of its own needs --allow-unconfined"
        return Diagnostic("confinement", True, detail)
    return Diagnostic("confinement", True, "Landlock keeps guests from your own files")


def start(launch: Callable[[], T], access: Access, folder: Path, programs: Iterable[Path]) -> T:
    """Call `launch` so that its guest can write only in `folder`. `programs` are the lab's own."""
    if landlock.obstacle():
        return launch()
    home, current = Path(os.path.realpath(Path.home())), Path.cwd()
    rules = [
        *system_rules(host.search_path(), Path(host.python()), home, current),
        *((path, READ) for path in (*programs, *access.readable)),
        (Path("/proc/cpuinfo"), READ),
        (Path(os.devnull), READ_AND_WRITE),
        (folder, _FOR_RESULTS),
        (folder / WORK, READ_AND_WRITE),
    ]
    return landlock.start_confined(launch, rules)


def keep_only_results(folder: Path) -> None:
    """Remove all but plain files from a run's folder, and undo any change to their permissions."""
    for entry in list(os.scandir(folder)):
        if entry.is_dir(follow_symlinks=False):
            _remove_tree(Path(entry))
        elif not entry.is_file(follow_symlinks=False):
            Path(entry).unlink()
        elif (mode := entry.stat().st_mode) & 0o7111 or not mode & 0o400:
            Path(entry).chmod(0o644)


def hint_for(errors: Iterable[str]) -> str:
    """Return the hint for commands whose standard error suggests that they lacked a file."""
    return _HINT if any(_LACKS_A_FILE.search(text[-5000:]) for text in errors) else ""


def _remove_tree(top: Path) -> None:
    top.chmod(0o700)
    for inside, names, _ in os.walk(top):
        for folder in (Path(inside, name) for name in names):
            if not folder.is_symlink():
                folder.chmod(0o700)
    shutil.rmtree(top)
