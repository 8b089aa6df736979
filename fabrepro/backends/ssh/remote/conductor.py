"""The conductor runs on the first node and works through the queue of jobs, so the controller can leave.

It drives an agent on each node. It reaches the others over the experiment's own links, since a testbed's
management network often admits only its jump host. Nothing is sent on them while a test runs.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import select
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, Iterator

HOME = Path(__file__).parent
SWEEP = HOME / "sweep"
# The sweep stops after this many failed runs in a row, since more would only be hours of bad data.
_MAX_FAILURES = 10
# This is long, because a lossy link delays the agents' messages too.
_REPLY_TIMEOUT_S = 600


class _RunError(Exception):
    """The run cannot continue."""


class _Node:
    """This is the connection to one node's agent."""

    def __init__(self, name: str, argv: list[str]) -> None:
        self.name = name
        self.errors = tempfile.TemporaryFile()  # noqa: SIM115
        self.agent = subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self.errors)

    def ask(self, do: str, **arguments: Any) -> Any:
        """Send the node's agent a request and return its result. Raise _RunError if it fails or is silent."""
        assert self.agent.stdin and self.agent.stdout
        deadline = time.monotonic() + _REPLY_TIMEOUT_S + arguments.get("within_s", 0)
        output = b""
        with contextlib.suppress(BrokenPipeError):
            self.agent.stdin.write(json.dumps({"do": do, **arguments}).encode() + b"\n")
            self.agent.stdin.flush()
        while not _ends_with_reply(output):
            ready = select.select([self.agent.stdout], [], [], max(0, deadline - time.monotonic()))[0]
            more = os.read(self.agent.stdout.fileno(), 1 << 20) if ready else b""
            if not more:
                self.errors.seek(0)
                error = self.errors.read().decode(errors="replace").strip().rpartition("\n")[2]
                raise _RunError(f"no contact with {self.name}: {error or 'it does not answer'}")
            output += more
        reply = json.loads(output.splitlines()[-1])
        if "error" in reply:
            raise _RunError(f"on {self.name}, {reply['error']}")
        return reply["result"]

    def close(self) -> None:
        """End the agent's input, which makes it undo its changes and exit."""
        try:
            self.agent.communicate(timeout=20)
        except subprocess.TimeoutExpired:
            self.agent.terminate()


def write(name: str, data: object) -> None:
    """Write JSON into the sweep's folder, so that the file is either complete or unchanged."""
    new = SWEEP / f".new-{os.getpid()}"
    with new.open("w") as stream:
        json.dump(data, stream)
        stream.flush()
        os.fsync(stream.fileno())
    new.replace(SWEEP / name)


def waiting() -> Iterator[str]:
    """Yield the keys of the queued jobs that have no result yet, in order."""
    for key in json.loads((SWEEP / "order.json").read_text()):
        # Check in this order, because collecting a run deletes its job before its result.
        if not (SWEEP / "done" / key).exists() and (SWEEP / "jobs" / key).exists():
            yield key


def main() -> None:
    """Run the queue, and record why it stopped if it could not finish."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    # The lock comes from the process that started this one, so that there is no moment without it.
    fcntl.flock(int(sys.argv[1]), fcntl.LOCK_EX)
    try:
        _run_queue()
    except Exception as error:
        write("stopped.json", str(error) if isinstance(error, _RunError) else repr(error))


@contextlib.contextmanager
def _connect_agents() -> Iterator[dict[str, _Node]]:
    """Start the agents nearest first, since each node may forward to the next. Close them in reverse."""
    with contextlib.ExitStack() as closing:
        nodes = {}
        for about in json.loads((SWEEP / "nodes.json").read_text()):
            node = nodes[about["name"]] = _Node(about["name"], about["argv"])
            closing.callback(node.close)
            if (kernel := node.ask("hello")) != about["kernel"]:
                raise _RunError(f"{node.name} now runs Linux {kernel}, not {about['kernel']}")
            for path, value in about["set"].items():
                node.ask("set", path=path, value=value, lasting=True)
        yield nodes


def _run_job(job: dict[str, Any], nodes: dict[str, _Node]) -> dict[str, Any]:
    """Run a job's steps on the nodes, undo its changes, and return its outcome and files."""
    began = time.monotonic()
    statuses: dict[str, int] = {}
    background: list[dict[str, Any]] = []
    timed_out = False

    def finish(step: dict[str, Any]) -> bool:
        # Past the limit, the steps that read the set-up back still get a little time.
        min_s = 0 if step["background"] and not step["outlasts"] else 30
        within_s = max(began + job["time_limit_s"] - time.monotonic(), min_s)
        ended = nodes[step["node"]].ask("finish", name=step["name"], within_s=within_s, stop=step["outlasts"])
        was_stopped = step["outlasts"] and ended["status"] == 128 + signal.SIGTERM
        statuses[step["name"]] = 0 if was_stopped else ended["status"]
        return bool(ended["timed_out"])

    for name, argv in job["undo"]:
        nodes[name].ask("promise", argv=argv)
    for name, path, value in job["set"]:
        nodes[name].ask("offer", path=path, value=value)
    for step in job["steps"]:
        if step["do"] == "command":
            arguments = {key: step[key] for key in ("name", "argv", "stdin", "listens_on", "is_users")}
            nodes[step["node"]].ask("start", **arguments)
            if step["background"]:
                # Steps are finished from the end of the list, so those that outlast the rest go in front.
                background.insert(0 if step["outlasts"] else len(background), step)
            else:
                timed_out |= finish(step)
        elif step["do"] == "read":
            nodes[step["node"]].ask("read", name=step["name"], paths=step["paths"])
        while step["do"] == "wait" and background:
            last = background.pop()
            timed_out |= finish(last)
            if statuses[last["name"]]:
                # A client has failed, and its server would otherwise wait for it until the time limit.
                job["time_limit_s"] = min(job["time_limit_s"], time.monotonic() - began + 10)
    for node in nodes.values():
        node.ask("reset")
    files = {name: content for node in nodes.values() for name, content in node.ask("hand_over").items()}
    wall_s = round(time.monotonic() - began, 3)
    outcome = {"exit_statuses": statuses, "timed_out": timed_out, "wall_s": wall_s}
    return {"outcome": outcome, "files": files}


def _ends_with_reply(output: bytes) -> bool:
    """Return whether the last line is a whole reply. A login script may print before the agent does."""
    return output.endswith(b"}\n") and output.splitlines()[-1].startswith((b'{"result"', b'{"error"'))


def _why_failed(result: dict[str, Any]) -> str:
    outcome = result["outcome"]
    failed = [f"{name} ended with status {n}" for name, n in outcome.get("exit_statuses", {}).items() if n]
    return str(outcome.get("fault") or ", ".join(failed))


def _run_queue() -> None:
    """Run jobs until none is waiting. After a fault, connect to the agents again."""
    failures = 0
    key = next(waiting(), None)
    while key:
        with _connect_agents() as nodes:
            fault = ""
            while key and not fault:
                write("now.json", {"key": key, "since": time.time()})
                try:
                    result = _run_job(json.loads((SWEEP / "jobs" / key).read_text()), nodes)
                except _RunError as error:
                    fault = str(error)
                    result = {"outcome": {"fault": fault}, "files": {}}
                write(f"done/{key}", result)
                failures = failures + 1 if _why_failed(result) else 0
                if failures == _MAX_FAILURES:
                    raise _RunError(f"{failures} runs in a row failed; in the last, {_why_failed(result)}")
                key = next(waiting(), None)


if __name__ == "__main__":
    main()
