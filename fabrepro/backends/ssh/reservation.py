"""The hosts that a record holds, from the start of a sweep until it has every run."""

from __future__ import annotations

import hashlib
import json
import shlex
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, TypeAdapter

from fabrepro.backends.ssh.connection import HOME, Channel, ask
from fabrepro.backends.ssh.inventory import Host
from fabrepro.backends.ssh.provision import boot, run_playbook, survey, tidy
from fabrepro.core import environment
from fabrepro.core.errors import BadInput, Failure, suggest
from fabrepro.study.units import about

HELD = ".held-ssh*.json"
# Checked when it is read from a record, since Ansible would evaluate a template.
_Plain = Annotated[str, Field(pattern=r"^\w[\w.+~-]*$")]


@dataclass(frozen=True)
class HeldHosts:
    file: Path
    # Written on each host, to keep other records off it. It is no secret, and opens nothing.
    owner: _Plain
    # The conductor's comes first.
    hosts: tuple[Host, ...]
    inventory: str
    # Whether the conductor has been installed.
    is_ready: bool = False
    # The BBRs and set-ups for which the user has agreed to change the hosts.
    agreed: Sequence[str] = ()
    # By node, the kernel to go back to. Empty while the hosts have not left it.
    own_releases: Mapping[str, _Plain] = field(default_factory=dict)
    # By node, a module of the study's own that is to be unloaded.
    modules: Mapping[str, _Plain] = field(default_factory=dict)

    def save(self) -> HeldHosts:
        text = json.dumps({name: value for name, value in asdict(self).items() if name != "file"})
        # A shared cache need not be writable, and then only costs a question.
        with suppress(OSError):
            _seal(self.owner).parent.mkdir(parents=True, exist_ok=True)
            _seal(self.owner).write_text(json.dumps([str(self.file.absolute().parent), self._logins()]))
        (new := self.file.with_suffix(".new")).write_text(text)
        new.replace(self.file)
        return self

    def untrusted_commands(self) -> str:
        """An ssh option can be any command, and an inventory any program."""
        return "" if _sealed(self.owner)[1] == self._logins() else self._logins()

    def status(self) -> str:
        with self._desk() as desk:
            if not desk:
                return "The hosts have no sweep of this record's."
            state = desk("status")
        lines = [f"Runs finished on the hosts and not yet in the record: {len(self.uncollected(state))}."]
        if state["running"]:
            lines.append(
                f"Running: {state['waiting']} runs to go, in about {about(state['waiting_s'])}."
                f" The present one began {state['running_for_s']:.0f} s ago."
            )
        elif state["stopped"] or state["waiting"]:
            cause = state["stopped"] or "its process ended, as it does in a reboot"
            lines.append(f"Stopped with {state['waiting']} runs to go: {cause}.")
        else:
            lines.append(
                "Nothing is left to run"
                + " on this kernel; reproduce boots any next one" * bool(self.agreed)
                + "."
            )
        return "\n".join(lines)

    def login(self, node: str) -> list[str]:
        hosts = {host.node: host for host in self.hosts}
        if node not in hosts:
            raise BadInput(f"there is no node '{node}'", suggest(node, hosts))
        return hosts[node].ssh()

    def release(self, force: bool) -> None:
        self.stop(force)
        self.let_go()

    def stop(self, force: bool) -> None:
        with self._desk() as desk:
            if desk and force:
                desk("stop")
            elif desk:
                self._refuse_if_runs(desk("status"))
                desk("stop")
                # One may have ended meanwhile.
                self._refuse_if_runs(desk("status"))

    def refuse_to_drop_runs(self) -> None:
        with self._desk() as desk:
            self._refuse_if_runs(desk and desk("status"))

    def boot_own(self) -> HeldHosts:
        for release in dict.fromkeys(self.own_releases.values()):
            names = [host.name for host in self.hosts if self.own_releases.get(host.node) == release]
            print(f"Booting {', '.join(names)} back into Linux {release}", file=sys.stderr)
            boot(Path(self.inventory), names, {"release": release})
        for host in (
            host for host in self.hosts if host.node in self.modules.keys() - self.own_releases.keys()
        ):
            module = {"fabrepro_home": HOME, "fabrepro_module": {"name": self.modules[host.node]}}
            run_playbook("module.yml", Path(self.inventory), [host.name], module)
        return replace(self, own_releases={}, modules={}).save()

    def let_go(self) -> None:
        self.boot_own()
        for host in reversed(self.hosts):
            tidy(host, self.owner)
        self.file.unlink()
        _seal(self.owner).unlink(missing_ok=True)

    def uncollected(self, state: dict[str, Any]) -> list[str]:
        runs = self.file.with_name("runs")
        return [key for key in state["done"] if not key.startswith("path-") and not (runs / key).exists()]

    def _logins(self) -> str:
        playbooks = ["ansible-playbook", "-i", self.inventory]
        return "\n".join(map(shlex.join, [*(host.ssh() for host in self.hosts), playbooks]))

    def _refuse_if_runs(self, state: dict[str, Any] | None) -> None:
        if state and (runs := self.uncollected(state)):
            hint = "The command that began the sweep collects them; release --force drops them."
            raise Failure(f"the hosts have {len(runs)} finished runs that the record lacks", hint)

    @contextmanager
    def _desk(self) -> Iterator[Callable[[str], Any] | None]:
        first = survey(self.hosts[0])
        with closing(Channel(first.host, first.host_keys)) as channel:
            yield partial(ask, channel) if first.owner == self.owner and self.is_ready else None


def note_of(folder: Path, copy: int = 0) -> Path:
    return folder / HELD.replace("*", f"-{copy + 1}" * bool(copy))


def holding(folder: Path, copy: int = 0) -> HeldHosts | None:
    if not (file := note_of(folder, copy)).is_file():
        return None
    try:
        return TypeAdapter(HeldHosts).validate_python(json.loads(file.read_bytes()) | {"file": file})
    except (ValueError, TypeError):
        hint = f"Delete it, and {HOME} on the hosts."
        raise BadInput("this note of the record's hosts is damaged", hint, str(file)) from None


def record_of(owner: str) -> str:
    """If it is this user's."""
    return _sealed(owner)[0]


def _seal(owner: str) -> Path:
    """Outside the record, so that it does not travel with one."""
    return environment.cache() / "held" / hashlib.sha256(owner.encode()).hexdigest()


def _sealed(owner: str) -> list[str]:
    """The record's folder and its logins."""
    try:
        return list(json.loads(_seal(owner).read_text()))
    except (OSError, ValueError):
        return ["", ""]
