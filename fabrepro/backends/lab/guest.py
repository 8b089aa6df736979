"""Run one job in one guest."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import shutil
import signal
import subprocess
import time
from dataclasses import replace
from pathlib import Path

from fabrepro.backends.lab import build, confinement, instructions
from fabrepro.backends.lab.confinement import DEFAULT_ACCESS, Access
from fabrepro.errors import Failure
from fabrepro.testbed.job import Command, Cost, Job, Outcome, output_of

# The guest's whole process group dies when its standard input, the lifeline, closes; a `kill -9` of
# fabrepro closes it too. Descriptor 8 keeps the helpers' path ($1) off the kernel's command line.
_KEEPER = """
ulimit -c 0
exec 8<"$1" 9<&0 0</dev/null
shift
trap : TERM
(trap '' TERM; read -r _ <&9; kill -s KILL 0) >/dev/null 2>&1 &
watchdog=$!
LD_PRELOAD=/proc/self/fd/8/host.so "$@" 9<&-
[ -s .statuses ] || kill -s KILL 0
kill -s KILL "$watchdog"
wait
"""
# The command line feeds the guest's random pool, so nothing that differs between machines is on it.
# The guest goes idle between any two packets, so stopping its tick costs far more than its ticks do.
_ARGUMENTS = (
    "time-travel=inf-cpu time-travel-start=0 root=/dev/root rootfstype=hostfs ro con=null"
    " con0=null,fd:1 quiet nohz=off uml_dir=. umid=guest init=/proc/self/fd/8/init"
)


class Lifeline:
    """A pipe that guests watch. Cutting it ends them."""

    def __init__(self) -> None:
        self.watched, self._held = os.pipe()
        self.is_cut = False

    def cut(self) -> None:
        if not self.is_cut:
            self.is_cut = True
            os.close(self._held)

    def close(self) -> None:
        self.cut()
        os.close(self.watched)


def build_id() -> str:
    """With the same one, kernel source and programs, a seed gives the same run."""
    made_of = build.kernel_folder().name + build.helpers_folder().name + _ARGUMENTS
    return hashlib.sha256(made_of.encode()).hexdigest()[:12]


def memory_bytes(cost: Cost) -> int:
    return (128 << 20) + cost.memory_bytes


def run(
    job: Job,
    built: Path,
    folder: Path,
    lifeline: Lifeline,
    hang_limit_s: float,
    preload: bool = True,
    files: Path | None = None,
    access: Access = DEFAULT_ACCESS,
) -> Outcome:
    """`built` is the kernel's folder, and `files` has the study's."""
    commands = [step.name for step in job.steps if isinstance(step, Command) and step.is_users]
    if commands:
        access.require_confinement()
    folder.mkdir(parents=True)
    if commands:
        (folder / instructions.WORK).mkdir()
        if files:
            shutil.copytree(files, folder / instructions.WORK, dirs_exist_ok=True)
    (folder / "instructions").write_bytes(instructions.encode(job, preload))
    kernel = [
        str(built / "linux"),
        f"mem={memory_bytes(job.cost) >> 20}M",
        *_ARGUMENTS.split(),
    ]
    began = time.monotonic()
    fault = ""
    # `launch` runs confined, and can no longer read the sources that name this folder.
    helpers = build.helpers_folder()

    def launch() -> subprocess.Popen[bytes]:
        return subprocess.Popen(
            ["/bin/sh", "-c", _KEEPER, "fabrepro-guest", str(helpers), *kernel],
            cwd=folder,
            env={"FABREPRO_SEED": str(job.seed), "HOME": "."},
            stdin=lifeline.watched,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )

    with confinement.start(launch, access, folder, [built, helpers]) as keeper:
        try:
            console = keeper.communicate(timeout=hang_limit_s)[0]
        except subprocess.TimeoutExpired:
            fault = f"the guest hung, and was ended after {hang_limit_s:.0f} s of real time"
            _end(keeper.pid)
            console = keeper.communicate()[0]
    confinement.keep_only_results(folder)
    (folder / "instructions").unlink(missing_ok=True)
    outcome = _outcome(folder, console.decode(errors="replace").replace("\r", ""), fault)
    return replace(
        outcome,
        wall_s=round(time.monotonic() - began, 3),
        preparation=instructions.preparation(job.topology),
        hint=confinement.hint_for(output_of(folder, name, "err") for name in commands),
    )


def _end(group: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(group, signal.SIGKILL)


def _outcome(folder: Path, console: str, fault: str) -> Outcome:
    # The host's disk is no part of the run: stop, and count nothing.
    if full := re.search(
        r"fabrepro: cannot store: (.*)|(No space left on device|Disk quota exceeded)", console
    ):
        raise Failure(
            f"a run could not be stored: {full[1] or full[2]}", "Make room, then give the same command."
        )
    lines = []
    if (statuses := folder / ".statuses").exists():
        lines = statuses.read_text().splitlines()
        statuses.unlink()
    if lines and lines[-1] in ("done", "timed-out"):
        exits = {name: int(status) for name, status in map(str.split, lines[:-1])}
        computed = re.search(r"fabrepro-computed (\d+\.\d+)\s*\Z", console)
        computed_s = round(float(computed[1]), 2) if computed else 0.0
        return Outcome(exits, timed_out=lines[-1] == "timed-out", computed_s=computed_s)
    (folder / "console.out").write_text(console, encoding="utf-8")
    cause = re.search(r"fabrepro: (.*)|(Kernel panic.*)", console)
    return Outcome(fault=fault or "the guest stopped early" + (f": {cause[1] or cause[2]}" if cause else ""))
