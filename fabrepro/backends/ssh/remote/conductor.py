"""Work through the queue of jobs on the first node, with no controller present.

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
# Bad runs in a row after which more would only be hours of bad data.
_MAX_BAD = 10
# A lossy link delays the agents' messages too.
_PATIENCE_S = 600


class Trouble(Exception):
    """The run cannot go on."""


class Node:
    def __init__(self, name: str, argv: list[str]) -> None:
        self.name = name
        self.errors = tempfile.TemporaryFile()  # noqa: SIM115
        self.agent = subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self.errors)

    def ask(self, do: str, **arguments: Any) -> Any:
        assert self.agent.stdin and self.agent.stdout
        deadline, line = time.monotonic() + _PATIENCE_S + arguments.get("within_s", 0), b""
        with contextlib.suppress(BrokenPipeError):
            self.agent.stdin.write(json.dumps({"do": do, **arguments}).encode() + b"\n")
            self.agent.stdin.flush()
        # A login script may print before the agent does.
        while not (line.endswith(b"}\n") and line.splitlines()[-1].startswith((b'{"result"', b'{"error"'))):
            ready = select.select([self.agent.stdout], [], [], max(0, deadline - time.monotonic()))[0]
            if not ready or not (more := os.read(self.agent.stdout.fileno(), 1 << 20)):
                self.errors.seek(0)
                said = self.errors.read().decode(errors="replace").strip().rpartition("\n")[2]
                raise Trouble(f"no contact with {self.name}: {said or 'it does not answer'}")
            line += more
        reply = json.loads(line.splitlines()[-1])
        if "error" in reply:
            raise Trouble(f"on {self.name}, {reply['error']}")
        return reply["result"]

    def close(self) -> None:
        try:
            self.agent.communicate(timeout=20)
        except subprocess.TimeoutExpired:
            self.agent.terminate()


@contextlib.contextmanager
def connected() -> Iterator[dict[str, Node]]:
    """Nearest first, since each may have to forward to the next; and closed in the other order."""
    with contextlib.ExitStack() as closing:
        nodes = {}
        for about in json.loads((SWEEP / "nodes.json").read_text()):
            node = nodes[about["name"]] = Node(about["name"], about["argv"])
            closing.callback(node.close)
            if (kernel := node.ask("hello")) != about["kernel"]:
                raise Trouble(f"{node.name} now runs Linux {kernel}, not {about['kernel']}")
            for path, value in about["set"].items():
                node.ask("set", path=path, value=value, lasting=True)
        yield nodes


def carry_out(job: dict[str, Any], nodes: dict[str, Node]) -> dict[str, Any]:
    began = time.monotonic()
    statuses: dict[str, int] = {}
    background: list[dict[str, Any]] = []
    timed_out = False

    def finish(step: dict[str, Any]) -> bool:
        # Past the limit, the steps that read the set-up back still get a little time.
        least_s = 0 if step["background"] and not step["outlasts"] else 30
        within_s = max(began + job["time_limit_s"] - time.monotonic(), least_s)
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
            nodes[step["node"]].ask(
                "start", **{k: step[k] for k in ("name", "argv", "stdin", "listens_on", "is_users")}
            )
            if step["background"]:
                background.insert(0 if step["outlasts"] else len(background), step)
            else:
                timed_out |= finish(step)
        elif step["do"] == "read":
            nodes[step["node"]].ask("read", name=step["name"], paths=step["paths"])
        while step["do"] == "wait" and background:
            last = background.pop()
            timed_out |= finish(last)
            if statuses[last["name"]]:
                # Its server would wait for it until the limit.
                job["time_limit_s"] = min(job["time_limit_s"], time.monotonic() - began + 10)
    for node in nodes.values():
        node.ask("reset")
    files = {name: content for node in nodes.values() for name, content in node.ask("hand_over").items()}
    outcome = {
        "exit_statuses": statuses,
        "timed_out": timed_out,
        "wall_s": round(time.monotonic() - began, 3),
    }
    return {"outcome": outcome, "files": files}


def write(name: str, data: object) -> None:
    """Whole or not at all."""
    new = SWEEP / f".new-{os.getpid()}"
    with new.open("w") as stream:
        json.dump(data, stream)
        stream.flush()
        os.fsync(stream.fileno())
    new.replace(SWEEP / name)


def waiting() -> Iterator[str]:
    for key in json.loads((SWEEP / "order.json").read_text()):
        # In this order, since a collected run loses its job first.
        if not (SWEEP / "done" / key).exists() and (SWEEP / "jobs" / key).exists():
            yield key


def _symptom(result: dict[str, Any]) -> str:
    outcome = result["outcome"]
    failed = [f"{name} ended with status {n}" for name, n in outcome.get("exit_statuses", {}).items() if n]
    return str(outcome.get("fault") or ", ".join(failed))


def work() -> None:
    bad, key = 0, next(waiting(), None)
    while key:
        with connected() as nodes:
            fault = ""
            while key and not fault:
                write("now.json", {"key": key, "since": time.time()})
                try:
                    result = carry_out(json.loads((SWEEP / "jobs" / key).read_text()), nodes)
                except Trouble as trouble:
                    fault = str(trouble)
                    result = {"outcome": {"fault": fault}, "files": {}}
                write(f"done/{key}", result)
                bad = bad + 1 if _symptom(result) else 0
                if bad == _MAX_BAD:
                    raise Trouble(f"{bad} runs in a row failed; in the last, {_symptom(result)}")
                key = next(waiting(), None)


def main() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    # The lock comes from the process that started this one, so that there is no moment without it.
    fcntl.flock(int(sys.argv[1]), fcntl.LOCK_EX)
    try:
        work()
    except Exception as error:
        write("stopped.json", str(error) if isinstance(error, Trouble) else repr(error))


if __name__ == "__main__":
    main()
