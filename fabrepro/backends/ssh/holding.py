"""The hosts that a record holds, from the start of a sweep until it has every run."""

from __future__ import annotations

import json
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from fabrepro.backends.ssh.connection import Channel
from fabrepro.backends.ssh.inventory import Host
from fabrepro.backends.ssh.lease import ask
from fabrepro.backends.ssh.provision import tidy
from fabrepro.backends.ssh.survey import survey
from fabrepro.errors import BadInput, Failure, suggest
from fabrepro.study.units import about

HELD = ".held-ssh.json"


@dataclass(frozen=True)
class Held:
    folder: Path
    # Written on each host, to keep other records off it. It is no secret, and opens nothing.
    owner: str
    # The conductor's comes first.
    hosts: tuple[Host, ...]
    # Whether the conductor has been installed.
    is_ready: bool = False

    def save(self) -> None:
        data = {"owner": self.owner, "hosts": list(map(asdict, self.hosts)), "is_ready": self.is_ready}
        (new := self.folder / f"{HELD}.new").write_text(json.dumps(data))
        new.replace(self.folder / HELD)

    def status(self) -> str:
        state = self._ask("status")
        if state is None:
            return "The hosts have no sweep of this record's."
        lines = [f"{len(self.uncollected(state))} runs are finished on the hosts and not yet in the record."]
        if state["running"]:
            lines.append(
                f"Running: {state['waiting']} runs to go, in about {about(state['waiting_s'])}."
                f" The present one began {state['running_for_s']:.0f} s ago."
            )
        elif state["stopped"] or state["waiting"]:
            cause = state["stopped"] or "its process ended, as it does in a reboot"
            lines.append(f"Stopped with {state['waiting']} runs to go: {cause}.")
        else:
            lines.append("Nothing is left to run.")
        return "\n".join(lines)

    def login(self, node: str) -> list[str]:
        hosts = {host.node: host for host in self.hosts}
        if node not in hosts:
            raise BadInput(f"there is no node '{node}'", suggest(node, hosts))
        return hosts[node].ssh()

    def release(self, force: bool) -> None:
        def refuse_to_drop_runs() -> None:
            if not force and (state := self._ask("status")) and (runs := self.uncollected(state)):
                way_out = "The command that began the sweep collects them; release --force drops them."
                raise Failure(f"the hosts have {len(runs)} finished runs that the record lacks", way_out)

        refuse_to_drop_runs()
        self._ask("stop")
        refuse_to_drop_runs()
        self.let_go()

    def let_go(self) -> None:
        for host in reversed(self.hosts):
            tidy(host, self.owner)
        (self.folder / HELD).unlink()

    def uncollected(self, state: dict[str, Any]) -> list[str]:
        runs = self.folder / "runs"
        return [key for key in state["done"] if not key.startswith("path-") and not (runs / key).exists()]

    def _ask(self, do: str) -> Any:
        first = survey(self.hosts[0])
        if first.owner != self.owner or not self.is_ready:
            return None
        with closing(Channel(first.host, first.host_keys)) as channel:
            return ask(channel, do)


def holding(folder: Path) -> Held | None:
    if not (folder / HELD).is_file():
        return None
    data = json.loads((folder / HELD).read_text())
    return Held(folder, data["owner"], tuple(Host(**host) for host in data["hosts"]), data["is_ready"])
