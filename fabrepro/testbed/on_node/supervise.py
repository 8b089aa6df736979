"""`LIMIT AFTER PROGRAM …` runs a user's program, and ends its stderr with a line on how that went.

A SIGTERM ends the program and whatever it started, and is no failure. On real machines the text of meter.py
comes ahead of this one's, and its measurements are the line before the last.
"""

from __future__ import annotations

import ctypes
import os
import shutil
import signal
import subprocess
import sys
import time

TYPE_CHECKING = False  # Importing typing would slow every command's start.
if TYPE_CHECKING:
    from fabrepro.testbed.on_node.meter import Meter

_MAX_OUTPUT_BYTES = 20_000_000
_PR_SET_PDEATHSIG = 1


class _Ended(Exception):
    pass


def supervise(limit_s: float, after_s: float, meter: Meter | None, argv: list[str]) -> tuple[int, str]:
    """Run the program, and return this script's exit status and the words for how the program ended."""

    def stop(*_: object) -> None:
        raise _Ended

    def check(*_: object) -> None:
        if max(os.fstat(stream).st_size for stream in (1, 2)) > _MAX_OUTPUT_BYTES:
            raise _Ended(f"printed over {_MAX_OUTPUT_BYTES // 10**6} MB, and was ended")
        if limit_s and time.monotonic() - began > limit_s:
            raise _Ended(f"was ended at its time limit of {limit_s:g} s")

    # A host's Python may have another name.
    program = shutil.which(argv[0]) or (sys.executable if argv[0] == "python3" else "")
    if not program:
        return 127, f"found no program {argv[0]}"
    child, prctl = None, ctypes.CDLL(None).prctl
    try:
        signal.signal(signal.SIGTERM, stop)
        time.sleep(after_s)
        if meter:
            meter.begin()
        began = time.monotonic()
        child = subprocess.Popen(
            [program, *argv[1:]],
            stdin=subprocess.DEVNULL,
            preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
        )
        if meter:
            meter.follow()
        signal.signal(signal.SIGALRM, check)
        signal.setitimer(signal.ITIMER_REAL, 0.2, 0.2)
        os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
        took_s = time.monotonic() - began
        if meter:
            meter.stop()
        status = child.wait()
        check()
        if status:
            return 1, f"ended with status {status if status > 0 else 128 - status}"
        return 0, f"took {took_s:.6f} s"
    except _Ended as ended:
        return (1, str(ended)) if ended.args else (0, "was stopped")
    except OSError as error:
        return 126, f"could not start {argv[0]}: {error.strerror}"
    finally:
        for number in (signal.SIGALRM, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
        if meter:
            meter.stop()
        os.killpg(0, signal.SIGTERM)
        if child:
            _wait_or_kill(child)


def _wait_or_kill(child: subprocess.Popen[bytes]) -> None:
    try:
        child.wait(3)
    except subprocess.TimeoutExpired:
        child.kill()


if __name__ == "__main__":
    # The signal for its group must reach nothing else.
    if os.getpgid(0) != os.getpid():
        os.setpgid(0, 0)
    meter = Meter() if "Meter" in globals() else None
    status, ending = supervise(float(sys.argv[1]), float(sys.argv[2]), meter, sys.argv[3:])
    usage = f"\nfabrepro-usage {meter.usage()}" if meter else ""
    os.write(2, f"{usage}\nfabrepro: {ending}\n".encode())
    sys.exit(status)
