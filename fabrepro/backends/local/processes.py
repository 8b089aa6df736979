"""A job's steps as processes, in a working folder that ends with the job."""

from __future__ import annotations

import ctypes
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from fabrepro.secret_variables import secret_values
from fabrepro.testbed.job import PYTHON, Command, Job, Outcome, Read
from fabrepro.testbed.ranks import SOFTWARE
from fabrepro.text import say

_PR_SET_PDEATHSIG = 1


@dataclass(frozen=True)
class Setting:
    # Programs that come first on the PATH, and the study's files in files/.
    kit: Path
    software: Path = Path()
    # What a step writes to stderr goes to the terminal, and not to its file.
    shows_progress: bool = False


def carry_out(job: Job, folder: Path, setting: Setting) -> Outcome:
    folder.mkdir()
    began = time.monotonic()
    statuses: dict[str, int] = {}
    running: dict[Command, subprocess.Popen[bytes]] = {}
    timed_out = False

    def left_s() -> float:
        return max(0.0, began + job.time_limit_s - time.monotonic())

    with ExitStack() as stack:
        work = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fabrepro-")))
        if (setting.kit / "files").is_dir():
            shutil.copytree(setting.kit / "files", work, dirs_exist_ok=True)
        for step in job.steps:
            if isinstance(step, Read):
                _read(step, folder)
                continue
            ending = sorted(running, key=lambda each: each.outlasts)
            if isinstance(step, Command):
                process = running[step] = _start(step, folder, work, setting)
                stack.callback(_end, process)
                while (
                    step.listens_on and process.poll() is None and not _listens(step.listens_on) and left_s()
                ):
                    time.sleep(0.02)
                ending = [step] * (not step.background)
            for command in ending:
                process = running.pop(command)
                if command.outlasts:
                    process.terminate()
                if not _has_ended(process, left_s()):
                    timed_out = True
                    _end(process)
                statuses[command.name] = (
                    process.returncode if process.returncode >= 0 else 128 - process.returncode
                )
    outcome = Outcome(statuses, timed_out=timed_out, wall_s=round(time.monotonic() - began, 3))
    _mask_secrets(folder)
    return outcome


def _mask_secrets(folder: Path) -> None:
    """Overwrite any secret that a command printed. Commands have the user's environment here."""
    for name, value in secret_values().items():
        for file in folder.iterdir():
            if value in (content := file.read_bytes()):
                file.write_bytes(content.replace(value, b"*" * len(value)))
                say(f"Note: a command printed the value of {name}. The record has asterisks in its place.")


def _start(step: Command, folder: Path, work: Path, setting: Setting) -> subprocess.Popen[bytes]:
    path = os.pathsep.join([str(setting.kit), os.environ.get("PATH", os.defpath)])
    prctl = ctypes.CDLL(None).prctl
    with (
        tempfile.TemporaryFile() as given,
        (folder / f"{step.name}.out").open("wb") as out,
        (folder / f"{step.name}.err").open("wb") as err,
    ):
        given.write(step.stdin.encode())
        given.seek(0)
        return subprocess.Popen(
            [sys.executable, *step.argv[1:]] if step.argv[0] == PYTHON else step.argv,
            stdin=given,
            stdout=out,
            stderr=None if setting.shows_progress else err,
            cwd=work,
            env={**os.environ, "PATH": path, SOFTWARE: str(setting.software), "LC_ALL": "C"},
            start_new_session=True,
            # Even a fabrepro that is killed leaves no ranks behind.
            preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
        )


def _has_ended(process: subprocess.Popen[bytes], within_s: float) -> bool:
    with suppress(subprocess.TimeoutExpired):
        process.wait(within_s)
    return process.returncode is not None


def _listens(port: int) -> bool:
    rows = (
        line.split() for table in Path("/proc/net").glob("tcp*") for line in table.read_text().splitlines()
    )
    return any(row[1].endswith(f":{port:04X}") and row[3] == "0A" for row in rows)


def _end(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _read(step: Read, folder: Path) -> None:
    found = (path for path in step.paths if Path(path).exists())
    lines = (f"{path}:{line}\n" for path in found for line in Path(path).read_text().splitlines())
    (folder / f"{step.name}.out").write_text("".join(lines))
