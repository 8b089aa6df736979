"""Real Debian guests under QEMU's software emulation, reached over SSH like any testbed's hosts.

Run this file to boot the line by hand: it prints the inventory's path and waits to be terminated.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import image
import yaml

from fabrepro.core import environment

_BOOT_SECONDS = 600
_NOWHERE = "nowhere"
_WITHIN = """
import json, sys
with line_of_hosts(Path(sys.argv[1])) as line:
    line.on("jump", "ip link add out up master lan type veth peer within netns 1")
    subprocess.run("ip address add 192.0.2.2/24 dev within && ip link set within up", shell=True, check=True)
    names = "key", "known_hosts", "ssh_config", "hosts.ini"
    print(json.dumps({name: (line.folder / name).read_text() for name in names}), flush=True)
    sys.stdin.read()
"""


def alone() -> AbstractContextManager[Path]:
    """Boot one host, `guest`, whose spare device leads nowhere, and yield the inventory's path."""
    return _boot({"guest": (_NOWHERE,)})


def steady() -> AbstractContextManager[Path]:
    """As `alone`, with a clock on which each instruction takes 1 ns, however long its emulation does.

    Idle time is still real, so on a busy machine its timers come late.
    """
    return _boot({"guest": (_NOWHERE,)}, ("-icount", "shift=0"))


def line() -> AbstractContextManager[Path]:
    """Boot `sender`, `router` and `receiver`, and yield the inventory's path."""
    return _boot({"sender": ("near",), "router": ("near", "far"), "receiver": ("far",)})


@contextmanager
def line_within(inventory: Path) -> Iterator[Path]:
    """The line of tests/hosts.py inside a lone guest, so that one emulated processor serves all three."""
    folder = Path(tempfile.mkdtemp(prefix="line-", dir=inventory.parent))
    login = ["ssh", "-F", str(inventory.with_name("ssh_config"))]
    program = Path(__file__).parents[1].joinpath("hosts.py").read_text() + _WITHIN
    argv = [*login, "guest", shlex.join(["sudo", "python3", "-c", program, str(folder)])]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as hosts:
        assert hosts.stdout
        for name, text in json.loads(hosts.stdout.readline()).items():
            (folder / name).touch(0o600)
            (folder / name).write_text(text)
        # The guest is the jump host, and one login to it serves all.
        shared = ["-oControlMaster=auto", f"-oControlPath={folder}/jump", "-oControlPersist=60"]
        way_in = f"ProxyCommand {shlex.join([*login, *shared])} -W %h:%p guest"
        (folder / "ssh_config").write_text(
            (folder / "ssh_config").read_text().replace("ProxyJump jump", way_in)
        )
        yield folder / "hosts.ini"


def ssh(inventory: Path, host: str, *argv: str) -> str:
    """Run a command on a guest as its ordinary user, and return what it prints."""
    return image.run("ssh", "-F", inventory.with_name("ssh_config"), host, shlex.join(argv))


def console(inventory: Path, host: str) -> str:
    """All that the guest has written to its serial console, across reboots."""
    return inventory.with_name(f"{host}.console").read_text(errors="replace")


@dataclass(frozen=True)
class Play:
    output: str
    succeeded: bool
    changes: int


def ansible(inventory: Path, program: str, *arguments: str | Path) -> subprocess.CompletedProcess[str]:
    """Run one of Ansible's programs, with a cache and a home that go when the guests do."""
    own = inventory.parent
    return subprocess.run(
        [Path(sys.executable).with_name(program), "-i", inventory, *arguments],
        env={**os.environ, "FABREPRO_CACHE": str(own / "cache"), "ANSIBLE_HOME": str(own / "ansible")},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def play(inventory: Path, *playbooks: str, **variables: object) -> Play:
    """Run bundled playbooks on the host of `alone`."""
    paths = [environment.bundled("playbooks") / name for name in playbooks]
    done = ansible(inventory, "ansible-playbook", *paths, "-e", json.dumps(variables))
    print(done.stdout)
    changes = re.findall(r"^guest +: ok=\d+ +changed=(\d+) +unreachable=0", done.stdout, re.MULTILINE)
    assert changes, done.stdout
    # Each playbook's count includes those before it.
    return Play(done.stdout, done.returncode == 0, int(changes[-1]))


@contextmanager
def _boot(links_of: Mapping[str, tuple[str, ...]], options: Sequence[str] = ()) -> Iterator[Path]:
    base = image.get()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fabrepro-vm-")))
        ports = dict(zip(links_of, _free_ports(len(links_of)), strict=True))
        macs = {
            host: [f"52:54:00:00:{number:02x}:{index:02x}" for index in range(len(links))]
            for number, (host, links) in enumerate(links_of.items(), 1)
        }
        inventory = _write_inventory(folder, base, ports, macs)
        processes = {}
        for host, links in links_of.items():
            processes[host] = _start(
                folder, base, host, ports[host], dict(zip(links, macs[host], strict=True)), options
            )
            stack.callback(_end, processes[host])
            # A link's first guest listens, and must do so before the second one starts.
            for link in set(links) - {_NOWHERE}:
                _wait((folder / link).exists, processes[host], inventory, host)
        for host, process in processes.items():
            _wait(lambda host=host: _answers(inventory, host), process, inventory, host)
        yield inventory


def _free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in held]


def _write_inventory(
    folder: Path, base: Path, ports: Mapping[str, int], macs: Mapping[str, list[str]]
) -> Path:
    (folder / "key").touch(0o600)
    (folder / "key").write_bytes((base / "key").read_bytes())
    host_key = " ".join((base / "host_key.pub").read_text().split()[:2])
    (folder / "known_hosts").write_text(
        "".join(f"[127.0.0.1]:{port} {host_key}\n" for port in ports.values())
    )
    (folder / "ssh_config").write_text(
        "".join(
            f"Host {host}\n  HostName 127.0.0.1\n  Port {port}\n  User {image.USER}\n"
            f'  IdentityFile "{folder}/key"\n  IdentitiesOnly yes\n  BatchMode yes\n  ConnectTimeout 30\n'
            f'  UserKnownHostsFile "{folder}/known_hosts"\n  StrictHostKeyChecking yes\n'
            # QEMU keeps a forwarded connection open when the guest behind it reboots.
            "  ServerAliveInterval 10\n  ServerAliveCountMax 6\n"
            for host, port in ports.items()
        )
    )
    hosts = {host: {f"fabrepro_data{i}": mac for i, mac in enumerate(own)} for host, own in macs.items()}
    variables = {
        "ansible_ssh_common_args": shlex.join(["-F", str(folder / "ssh_config")]),
        # Ansible names a shared connection after the host, and other guests may have the same names.
        "ansible_control_path_dir": str(folder),
        "ansible_python_interpreter": "/usr/bin/python3",
        # Emulated guests are slow to answer, and slow to start each process.
        "ansible_ssh_timeout": 60,
        "ansible_pipelining": True,
    }
    inventory = folder / "inventory.yml"
    inventory.write_text(yaml.safe_dump({"all": {"hosts": hosts, "vars": variables}}, sort_keys=False))
    return inventory


def _start(
    folder: Path, base: Path, host: str, port: int, links: Mapping[str, str], options: Sequence[str]
) -> subprocess.Popen:
    overlay = folder / f"{host}.qcow2"
    image.run("qemu-img", "create", "-f", "qcow2", "-F", "qcow2", "-b", base / "disk.qcow2", overlay)
    # The death signal ends the guest even if this process is killed outright.
    argv = ["setpriv", "--pdeathsig", "KILL", "qemu-system-x86_64", "-accel", "tcg", "-m", "1024"]
    argv += [*options, "-nodefaults", "-display", "none", "-serial", f"file:{host}.console"]
    argv += ["-smbios", f"type=1,serial={host}", "-device", "virtio-rng-pci"]
    argv += ["-drive", f"file={overlay.name},if=virtio,cache=unsafe"]
    argv += ["-netdev", f"user,id=management,hostfwd=tcp:127.0.0.1:{port}-:22"]
    argv += ["-device", f"virtio-net-pci,netdev=management,mac={image.MANAGEMENT_MAC},romfile="]
    for link, mac in links.items():
        listens = "off" if (folder / link).exists() else "on"
        stream = f"stream,server={listens},addr.type=unix,addr.path={link}"
        # An empty hub gives a carrier, which a socket without a peer does not.
        argv += ["-netdev", f"{'hubport,hubid=0' if link == _NOWHERE else stream},id={link}"]
        argv += ["-device", f"virtio-net-pci,netdev={link},mac={mac},romfile="]
    (folder / f"{host}.console").touch()
    with (folder / f"{host}.log").open("w") as log:
        return subprocess.Popen(argv, cwd=folder, stdin=subprocess.DEVNULL, stdout=log, stderr=log)


def _answers(inventory: Path, host: str) -> bool:
    try:
        return ssh(inventory, host, "hostname").strip() == host
    except RuntimeError:
        return False


def _wait(ready: Callable[[], bool], process: subprocess.Popen, inventory: Path, host: str) -> None:
    deadline = time.monotonic() + _BOOT_SECONDS
    while not ready():
        if process.poll() is not None or time.monotonic() > deadline:
            log = inventory.with_name(f"{host}.log").read_text()
            raise RuntimeError(f"{host} did not come up.\n{log}{console(inventory, host)[-2000:]}")
        time.sleep(0.5)


def _end(process: subprocess.Popen) -> None:
    # Its disk is thrown away, so there is nothing to shut down for.
    process.kill()
    process.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--alone", action="store_true", help="boot one guest instead of the line")
    parser.add_argument("--steady", action="store_true", help="boot one whose clock counts instructions")
    asked = parser.parse_args()
    boot = steady if asked.steady else alone if asked.alone else line
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: sys.exit(0))
    with boot() as inventory:
        print(inventory, flush=True)
        while True:
            signal.pause()


if __name__ == "__main__":
    main()
