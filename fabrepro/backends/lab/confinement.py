"""Keep a guest away from the user's own files. docs/confinement.md says what it may reach.

Root in a guest can mount any folder of the host, so the limits are set on the guest's process here.
"""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from fabrepro.backends.lab import host, landlock, visible
from fabrepro.backends.lab.instructions import WORK
from fabrepro.backends.lab.landlock import READ, READ_AND_WRITE, Right
from fabrepro.backends.seam import Finding
from fabrepro.errors import BadInput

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


def examine() -> Finding:
    """Return the line for `doctor`. A machine without Landlock can still run studies with no commands."""
    if cause := landlock.obstacle():
        detail = f"NONE: {cause}. A study with commands of its own needs --allow-unconfined"
        return Finding("confinement", True, detail)
    return Finding("confinement", True, "Landlock keeps guests from your own files")


def start(launch: Callable[[], T], access: Access, folder: Path, programs: Iterable[Path]) -> T:
    """Call `launch` so that its guest can write only in `folder`. `programs` are the lab's own."""
    if landlock.obstacle():
        return launch()
    home, current = Path(os.path.realpath(Path.home())), Path.cwd()
    rules = [
        *visible.rules(host.search_path(), Path(host.python()), home, current),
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
