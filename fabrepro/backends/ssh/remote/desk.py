"""The desk is how the controller, the user's fabrepro, hands jobs to the conductor and collects their runs.

It is started on the first node for each request. It reads JSON on stdin, and writes a JSON reply on stdout.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import signal
import subprocess
import sys
import time
from typing import IO, TYPE_CHECKING, Any, Iterator

if TYPE_CHECKING:
    from fabrepro.backends.ssh.remote.conductor import HOME, SWEEP, waiting, write
else:
    from conductor import HOME, SWEEP, waiting, write


@contextlib.contextmanager
def _lock_if_idle() -> Iterator[IO[str] | None]:
    """Yield the conductor's lock, or None if a conductor is running and has it."""
    with (SWEEP / "lock").open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            yield None
        else:
            yield lock


def _load(name: str) -> Any:
    try:
        return json.loads((SWEEP / name).read_text())
    except FileNotFoundError:
        return None


def _start_conductor() -> None:
    """Start a conductor if none is running, jobs are waiting, and the sweep has not stopped."""
    with _lock_if_idle() as lock:
        if lock and not _load("stopped.json") and next(waiting(), None):
            argv = [sys.executable, "-B", str(HOME / "conductor.py"), str(lock.fileno())]
            quiet: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
            conductor = subprocess.Popen(argv, pass_fds=[lock.fileno()], start_new_session=True, **quiet)
            write("pid.json", conductor.pid)


def status() -> dict[str, Any]:
    """Return the state of the queue, the keys of the finished runs, and the stored set-up."""
    with _lock_if_idle() as lock:
        is_running = not lock
    left = list(waiting())
    now = _load("now.json")
    seconds = _load("seconds.json") or {}
    return {
        "running": is_running,
        "running_for_s": time.time() - now["since"] if now and is_running else 0,
        "waiting": len(left),
        "waiting_s": sum(seconds.get(key, 0) for key in left),
        "done": sorted(path.name for path in (SWEEP / "done").iterdir()),
        "stopped": _load("stopped.json"),
        "measured": _load("measured.json"),
    }


def meet(nodes: object, known_hosts: str) -> None:
    """Store how the conductor reaches each node, and the nodes' host keys."""
    write("nodes.json", nodes)
    (SWEEP / "known_hosts").write_text(known_hosts)


def keep(measured: object) -> None:
    """Store the controller's description of the set-up, so that a later command can resume the sweep."""
    write("measured.json", measured)


def hand_in(jobs: dict[str, Any], first: list[str], only: bool) -> None:
    """Store jobs, and queue the keys `first` ahead of the rest. `only` drops the rest and lifts a stop."""
    for key, job in jobs.items():
        (SWEEP / "jobs" / f"{key}.new").write_text(json.dumps(job))
        (SWEEP / "jobs" / f"{key}.new").replace(SWEEP / "jobs" / key)
    write("order.json", list(dict.fromkeys(first + ([] if only else list(waiting())))))
    seconds = {key: job["seconds"] for key, job in jobs.items()}
    write("seconds.json", {**(_load("seconds.json") or {}), **seconds})
    if only:
        (SWEEP / "stopped.json").unlink(missing_ok=True)
    _start_conductor()


def recall(keys: list[str]) -> list[Any]:
    """Return these jobs in the form in which the controller planned them."""
    return [_load(f"jobs/{key}")["asked"] for key in keys if (SWEEP / "jobs" / key).exists()]


def collect(wanted: list[str], kept: list[str]) -> dict[str, Any]:
    """Delete the runs that the record has kept, and wait up to 10 s to return some that it wants."""
    for key in kept:
        for folder in ("jobs", "done"):
            (SWEEP / folder / key).unlink(missing_ok=True)
    deadline = time.monotonic() + 10
    while True:
        stopped = _load("stopped.json")
        done = [key for key in wanted if (SWEEP / "done" / key).exists()][:50]
        if done or stopped or not wanted or time.monotonic() > deadline:
            return {"runs": {key: _load(f"done/{key}") for key in done}, "stopped": stopped}
        _start_conductor()
        time.sleep(0.2)


def stop() -> None:
    """Drop the queue, end the conductor, and wait until it has gone."""
    write("order.json", [])
    with _lock_if_idle() as lock:
        if lock:
            return
    with contextlib.suppress(ProcessLookupError):
        os.kill(_load("pid.json"), signal.SIGTERM)
    with (SWEEP / "lock").open("a") as ended:
        fcntl.flock(ended, fcntl.LOCK_EX)


def main() -> None:
    """Answer one request with the function that it names."""
    for folder in ("jobs", "done"):
        (SWEEP / folder).mkdir(parents=True, exist_ok=True)
    if _load("order.json") is None:
        write("order.json", [])
    request = json.load(sys.stdin)
    services: list[Any] = [status, meet, keep, hand_in, recall, collect, stop]
    service = {function.__name__: function for function in services}[request.pop("do")]
    print(json.dumps(service(**request)))


if __name__ == "__main__":
    main()
