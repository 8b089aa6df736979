"""Keep track of the hosts that a record holds, from the start of a sweep until it has every run."""

from __future__ import annotations

import hashlib
import json
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, TypeAdapter

from fabrepro.backends.ssh.connection import HOME, Channel, ask_desk
from fabrepro.backends.ssh.inventory import Host
from fabrepro.backends.ssh.provision import boot, run_playbook, survey, tidy
from fabrepro.core import environment
from fabrepro.core.console import say
from fabrepro.core.errors import BadInput, Failure, suggest
from fabrepro.core.files import write_atomically
from fabrepro.study.units import rough_duration

HELD = ".held-ssh*.json"
# Such a value is checked when it is read from a record, because Ansible would evaluate a template.
_Plain = Annotated[str, Field(pattern=r"^\w[\w.+~-]*$")]


@dataclass(frozen=True)
class HeldHosts:
    file: Path
    # This is written on each host, to keep other records off it. It is no secret, and gives no access.
    owner: _Plain
    # The conductor's host comes first.
    hosts: tuple[Host, ...]
    inventory: str
    # This is true once the conductor has been installed.
    is_ready: bool = False
    # The user has agreed to change the hosts for these BBRs and set-ups.
    agreed: Sequence[str] = ()
    # This gives the kernel that each node must boot back into. It is empty while no host has left its own.
    own_releases: Mapping[str, _Plain] = field(default_factory=dict)
    # This gives the study's own module that each node must unload.
    modules: Mapping[str, _Plain] = field(default_factory=dict)

    def save(self) -> HeldHosts:
        """Write this note into the record, and remember outside it that this user made these logins."""
        text = json.dumps({name: value for name, value in asdict(self).items() if name != "file"})
        # A shared cache may be read-only. The user is then asked to approve the logins later.
        with suppress(OSError):
            _trust_file(self.owner).parent.mkdir(parents=True, exist_ok=True)
            _trust_file(self.owner).write_text(json.dumps([str(self.file.absolute().parent), self._logins()]))
        write_atomically(self.file, text)
        return self

    def untrusted_commands(self) -> str:
        """Return the logins unless this user made them. An ssh option or inventory can run anything."""
        return "" if _read_trust_file(self.owner)[1] == self._logins() else self._logins()

    def status(self) -> str:
        """Ask the conductor how far the sweep is, and return that as text."""
        with self._desk() as desk:
            if not desk:
                return "The hosts have no sweep that belongs to this record."
            state = desk("status")
        lines = [f"Runs finished on the hosts and not yet in the record: {len(self.uncollected(state))}."]
        if state["running"]:
            lines.append(
                f"Running: {state['waiting']} runs to go, in about {rough_duration(state['waiting_s'])}."
                f" The present one began {state['running_for_s']:.0f} s ago."
            )
        elif state["stopped"] or state["waiting"]:
            cause = state["stopped"] or "its process ended, as it does in a reboot"
            lines.append(f"Stopped with {state['waiting']} runs to go: {cause}.")
        elif self.agreed:
            lines.append("Nothing is left to run on this kernel. `fabrepro reproduce` boots any next one.")
        else:
            lines.append("Nothing is left to run.")
        return "\n".join(lines)

    def login(self, node: str) -> list[str]:
        """Return the command that opens a shell on a node."""
        hosts = {host.node: host for host in self.hosts}
        if node not in hosts:
            raise BadInput(f"there is no node '{node}'", suggest(node, hosts))
        return hosts[node].ssh()

    def release(self, force: bool) -> None:
        """Stop the sweep and give the hosts back. Without `force`, refuse to drop finished runs."""
        self.stop(force)
        self.restore_and_free()

    def stop(self, force: bool) -> None:
        """Stop the conductor. Without `force`, raise Failure if the record lacks any finished run."""
        with self._desk() as desk:
            if desk and force:
                desk("stop")
            elif desk:
                self._refuse_if_runs(desk("status"))
                desk("stop")
                # A run may have ended in the meantime.
                self._refuse_if_runs(desk("status"))

    def refuse_to_drop_runs(self) -> None:
        """Raise Failure if the hosts have finished runs that the record lacks."""
        with self._desk() as desk:
            self._refuse_if_runs(desk and desk("status"))

    def boot_own(self) -> HeldHosts:
        """Boot the hosts back into their own kernels, unload the study's modules, and return the new note."""
        for release in dict.fromkeys(self.own_releases.values()):
            names = [host.name for host in self.hosts if self.own_releases.get(host.node) == release]
            say(f"Booting {', '.join(names)} back into Linux {release}")
            boot(Path(self.inventory), names, {"release": release})
        for host in self.hosts:
            if host.node in self.modules and host.node not in self.own_releases:
                module = {"fabrepro_home": HOME, "fabrepro_module": {"name": self.modules[host.node]}}
                run_playbook("module.yml", Path(self.inventory), [host.name], module)
        return replace(self, own_releases={}, modules={}).save()

    def restore_and_free(self) -> None:
        """Restore the hosts' kernels, remove fabrepro's files from them, and delete this note."""
        self.boot_own()
        for host in reversed(self.hosts):
            tidy(host, self.owner)
        self.file.unlink()
        _trust_file(self.owner).unlink(missing_ok=True)

    def uncollected(self, state: dict[str, Any]) -> list[str]:
        """Return the keys of the finished runs that the record lacks, without the path's measurements."""
        runs = self.file.with_name("runs")
        return [key for key in state["done"] if not key.startswith("path-") and not (runs / key).exists()]

    def _logins(self) -> str:
        playbooks = ["ansible-playbook", "-i", self.inventory]
        return "\n".join(map(shlex.join, [*(host.ssh() for host in self.hosts), playbooks]))

    def _refuse_if_runs(self, state: dict[str, Any] | None) -> None:
        if state and (runs := self.uncollected(state)):
            hint = "The command that began the sweep collects them. `release --force` drops them."
            raise Failure(f"the hosts have {len(runs)} finished runs that the record lacks", hint)

    @contextmanager
    def _desk(self) -> Iterator[Callable[[str], Any] | None]:
        """Yield a function that calls the desk, or None if this record has no conductor on the hosts."""
        first = survey(self.hosts[0])
        with closing(Channel(first.host, first.host_keys)) as channel:
            yield partial(ask_desk, channel) if first.owner == self.owner and self.is_ready else None


def note_file(folder: Path, copy: int = 0) -> Path:
    """Return the file in a record that notes the hosts of one copy of the topology."""
    return folder / HELD.replace("*", f"-{copy + 1}" if copy else "")


def holding(folder: Path, copy: int = 0) -> HeldHosts | None:
    """Return the hosts that a record holds for one copy of the topology, or None."""
    file = note_file(folder, copy)
    if not file.is_file():
        return None
    try:
        return TypeAdapter(HeldHosts).validate_python(json.loads(file.read_bytes()) | {"file": file})
    except (ValueError, TypeError):
        hint = f"Delete it, and {HOME} on the hosts."
        raise BadInput("this note of the record's hosts is damaged", hint, str(file)) from None


def record_of(owner: str) -> str:
    """Return the folder of the record with this owner mark, or "" if the record is not this user's."""
    return _read_trust_file(owner)[0]


def _trust_file(owner: str) -> Path:
    """Return a file outside the record, so that the user's trust does not travel with a copy of it."""
    return environment.cache() / "held" / hashlib.sha256(owner.encode()).hexdigest()


def _read_trust_file(owner: str) -> list[str]:
    """Return the record's folder and its logins, or two empty strings if they are not known."""
    try:
        return list(json.loads(_trust_file(owner).read_text()))
    except (OSError, ValueError):
        return ["", ""]
