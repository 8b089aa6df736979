"""Commands on a host. OpenSSH makes the first contact, and the `fabric` library keeps a connection open."""

from __future__ import annotations

import json
import logging
import shlex
import subprocess
import sys
import time
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from fabrepro.backends.ssh.inventory import Host
from fabrepro.core.errors import Failure
from fabrepro.testbed.job import Command, Job, Outcome, sysctl_path

# The folder on each host that holds fabrepro's programs and runs during a sweep.
HOME = "/var/lib/fabrepro"

# Whoever is not root needs sudo without a password.
_AS_ROOT = 'if [ "$(id -u)" = 0 ]; then exec "$@"; else exec sudo -n "$@"; fi'
_RECONNECT_AFTER_S = (1, 5, 15, 30, 60, 120, 240)


def as_root(argv: Sequence[str]) -> list[str]:
    return ["sh", "-c", _AS_ROOT, "sh", *argv]


def by_openssh(host: Host, argv: Sequence[str]) -> str:
    """The user's own configuration decides which host keys are trusted, and at a terminal ssh may ask."""
    options = ["-T", "-o", "ConnectTimeout=30", "-o", "ServerAliveInterval=30"]
    options += ["-o", "BatchMode=yes"] * (not (sys.stdin and sys.stdin.isatty()))
    done = subprocess.run(
        [*host.ssh(*options), shlex.join(argv)], input="", capture_output=True, text=True, errors="replace"
    )
    if done.returncode:
        said = "\n  ".join(line for line in done.stderr.strip().splitlines()[-4:] if line.strip("@"))
        hint = f"Check that this logs in, and that sudo needs no password there: {shlex.join(host.ssh())}"
        raise Failure(
            f"{'cannot be reached' if done.returncode == 255 else 'failed'}: {said}", hint, host.name
        )
    return done.stdout


class Channel:
    """A lasting connection, which accepts only host keys that were read through OpenSSH's checked one."""

    def __init__(self, host: Host, host_keys: Sequence[str]) -> None:
        self.host, self.host_keys = host, host_keys
        self._connection: Any = None

    def run(self, argv: Sequence[str], stdin: bytes) -> bytes:
        """`argv` must be safe to give twice: after a lost connection it is given again."""
        from paramiko import AuthenticationException, SSHException

        pauses = iter(_RECONNECT_AFTER_S if self._connection else ())
        while True:
            try:
                return self._run(argv, stdin)
            except (OSError, EOFError, SSHException) as error:
                self.close()
                if isinstance(error, AuthenticationException):
                    hint = "If its key has a passphrase, add it to ssh-agent."
                    raise Failure("refuses the login", hint, self.host.name) from None
                if (pause := next(pauses, None)) is None:
                    raise Failure(f"cannot be reached: {error}", "", self.host.name) from None
                print(f"Lost {self.host.name}; trying again in {pause} s.", file=sys.stderr)
                time.sleep(pause)

    def close(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None

    def _run(self, argv: Sequence[str], stdin: bytes) -> bytes:
        self._connection = self._connection or self._connect()
        given, out, err = self._connection.client.exec_command(shlex.join(argv), timeout=180)
        given.channel.sendall(stdin)
        given.channel.shutdown_write()
        output, said, status = out.read(), err.read(), out.channel.recv_exit_status()
        if status == -1:
            raise EOFError("the connection closed")
        if status:
            last = said.decode(errors="replace").strip().rpartition("\n")[2]
            raise Failure(f"failed with status {status}: {last}", "", self.host.name)
        return bytes(output)

    def _connect(self) -> Any:
        import fabric
        import paramiko

        logging.getLogger("paramiko").addHandler(logging.NullHandler())
        settings = resolved(self.host)
        name, port = settings["hostname"][0], int(settings["port"][0])
        keys = [str(key) for text in settings["identityfile"] if (key := Path(text).expanduser()).is_file()]
        connection = fabric.Connection(
            name,
            user=settings["user"][0],
            port=port,
            # Empty, since OpenSSH has already applied the configuration.
            config=fabric.Config(ssh_config=paramiko.SSHConfig(), lazy=True),
            gateway=_proxy(self.host, settings),
            connect_timeout=60,
            connect_kwargs={
                "key_filename": keys,
                "look_for_keys": False,
                "compress": True,
                "banner_timeout": 60,
            },
        )
        connection.client.set_missing_host_key_policy(paramiko.RejectPolicy())
        for host_key in self.host_keys:
            if entry := paramiko.hostkeys.HostKeyEntry.from_line(f"host {host_key}"):
                known_as = name if port == 22 else f"[{name}]:{port}"
                connection.client.get_host_keys().add(known_as, entry.key.get_name(), entry.key)
        try:
            connection.open()
        except BaseException:
            # Otherwise its thread goes on polling the dead proxy.
            connection.client.close()
            raise
        return connection


def resolved(host: Host) -> dict[str, list[str]]:
    """The settings that OpenSSH arrives at, from the inventory and every configuration file."""
    done = subprocess.run(host.ssh("-G"), stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode:
        raise Failure(f"ssh refuses its options: {done.stderr.strip()}", "Correct the inventory.", host.name)
    settings: dict[str, list[str]] = {}
    for key, _, value in (line.partition(" ") for line in done.stdout.splitlines()):
        settings.setdefault(key, []).append(value)
    return settings


def _proxy(host: Host, settings: dict[str, list[str]]) -> str | None:
    """Jump hosts are left to OpenSSH, which checks their keys."""
    name, port, user = (settings[key][0] for key in ("hostname", "port", "user"))
    if command := settings.get("proxycommand", [""])[0]:
        for token, value in {"%h": name, "%p": port, "%r": user, "%n": host.address, "%%": "%"}.items():
            command = command.replace(token, value)
        return shlex.join(["sh", "-c", f"exec {command}"])
    if not (jumps := settings.get("proxyjump", [""])[0]):
        return None
    earlier, _, last = jumps.rpartition(",")
    options = host.ssh_options
    files = [word for at, flag in enumerate(options) if flag == "-F" for word in options[at : at + 2]]
    files += [flag for flag in options if flag.startswith("-F") and flag != "-F"]
    return shlex.join(
        ["ssh", *files, *["-J", earlier] * bool(earlier), "-W", f"[{name}]:{port}", f"ssh://{last}"]
    )


# MERGED: A job as the conductor takes it, and its result as the record does.
# Between two runs: reading the set-up back, and making the next.
OVERHEAD_S = 4


# The offloads that were found to be on, by node and device.
Devices = Mapping[str, Mapping[str, Sequence[str]]]


def encode(job: Job, devices: Devices) -> dict[str, Any]:
    ports, mtu = (port for link in job.topology.links for port in link), job.topology.mtu_bytes
    return {
        "seconds": job.cost.seconds + OVERHEAD_S,
        "time_limit_s": job.time_limit_s,
        "asked": asdict(job),
        "undo": list(_undo(job, devices)),
        "set": [
            *((node, sysctl_path(k), value) for node, own in job.sysctls.items() for k, value in own.items()),
            *((port.node, f"/sys/class/net/{port.name}/mtu", str(mtu)) for port in ports if mtu),
        ],
        "steps": [asdict(step) for step in (*_preparation(job, devices), *job.steps)],
    }


def decode(asked: object) -> Job:
    return TypeAdapter(Job).validate_python(asked)


def store(job: Job, result: Mapping[str, Any], folder: Path, devices: Devices) -> Outcome:
    folder.mkdir()
    for name, content in result["files"].items():
        (folder / Path(name).name).write_bytes(content.encode("latin-1"))
    return Outcome(**result["outcome"], preparation=tuple(_preparation(job, devices)))


def _preparation(job: Job, devices: Devices) -> Iterator[Command]:
    for node in job.sysctls:
        # What TCP learnt in an earlier run, or while the path was measured.
        yield Command(f"{node}-forget", node, ("ip", "tcp_metrics", "flush", "all"))
    for node, argv in _switch_offloads(job, devices, "off"):
        yield Command(f"{node}-{argv[2]}-split", node, argv)


def _undo(job: Job, devices: Devices) -> Iterator[tuple[str, tuple[str, ...]]]:
    for port in (port for link in job.topology.links for port in link if port.netem or port.bottleneck):
        yield port.node, ("tc", "qdisc", "del", "dev", port.name, "root")
    yield from _switch_offloads(job, devices, "on")


def _switch_offloads(job: Job, devices: Devices, state: str) -> Iterator[tuple[str, tuple[str, ...]]]:
    """On every node: a router that merges arriving packets would drop them in bursts all the same."""
    for port in () if job.topology.offload else (port for link in job.topology.links for port in link):
        if offloads := devices.get(port.node, {}).get(port.name):
            yield (
                port.node,
                ("ethtool", "-K", port.name, *(word for each in offloads for word in (each, state))),
            )


# MERGED: Hand jobs to the conductor, and collect its runs.
_KEYS = "That host's sshd must accept the keys in ~/.ssh/authorized_keys. "
CHECK_THE_WIRING = "Check that each port's device is the one that faces its neighbour. "


def ask(channel: Channel, do: str, **arguments: object) -> Any:
    """One of the services in remote/desk.py."""
    request = json.dumps({"do": do, **arguments}).encode()
    reply = channel.run(as_root([f"{HOME}/python", "-B", f"{HOME}/desk.py"]), request)
    # A login script may have printed first.
    return json.loads(reply.splitlines()[-1])


@dataclass
class Queue:
    channel: Channel
    devices: Devices
    _handed_in: set[str] = field(default_factory=set)

    def announce(self, jobs: Iterable[Job]) -> None:
        self._hand_in(list(jobs), only=True)

    def execute(self, jobs: Sequence[Job], into: Path) -> Generator[tuple[Job, Outcome], None, None]:
        if not jobs:
            return
        self._hand_in(jobs, only=False)
        yield from self.collect(jobs, into)

    def collect(self, jobs: Sequence[Job], into: Path) -> Iterator[tuple[Job, Outcome]]:
        wanted = {job.key: job for job in jobs}
        kept: list[str] = []
        while wanted or kept:
            reply = ask(self.channel, "collect", wanted=list(wanted), kept=kept)
            kept = list(reply["runs"])
            for key, result in reply["runs"].items():
                job = wanted.pop(key)
                yield job, store(job, result, into / key, self.devices)
            if wanted and not kept and reply["stopped"]:
                hint = _KEYS * ("Permission denied (" in reply["stopped"])
                hint += CHECK_THE_WIRING * ("connect to host" in reply["stopped"])
                hint = f"{hint}Mend that, then give the same command."
                raise Failure(f"the sweep stopped: {reply['stopped']}", hint)

    def _hand_in(self, jobs: Sequence[Job], only: bool) -> None:
        new = {job.key: encode(job, self.devices) for job in jobs if job.key not in self._handed_in}
        ask(self.channel, "hand_in", jobs=new, first=[job.key for job in jobs], only=only)
        self._handed_in.update(new)
