"""Find out what a host has, and run the playbooks that give it the rest."""

from __future__ import annotations

import json
import re
import shlex
import tempfile
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fabrepro.backends.base import Programs, copy_files
from fabrepro.backends.ssh.connection import HOME, as_root, by_openssh
from fabrepro.backends.ssh.inventory import Host, ansible_environment, as_ansible_reads
from fabrepro.core import environment
from fabrepro.core.errors import BadInput, Failure
from fabrepro.testbed import congestion
from fabrepro.testbed.job import by_path
from fabrepro.testbed.real_hosts import REAL_PREFIX
from fabrepro.testbed.topology import Topology

# MERGED: What a host has. The first look changes nothing, and needs only a shell and iproute2.
# It stays when a host is released.
SOFTWARE_HOME = "/var/lib/fabrepro-software"
_FIRST_LOOK = {
    "kernel": "uname -r",
    "machine": "uname -m",
    "boot": "cat /proc/sys/kernel/random/boot_id",
    "system": '. /etc/os-release; echo "$PRETTY_NAME, $(nproc) cores"',
    "links": "ip -d -j address",
    "routes": "ip route show default; ip -6 route show default",
    "owner": f"cat {HOME}/owner",
    "boots": "[ -d /run/systemd/system ] && ! systemd-detect-virt -qc && ls -d /boot/grub*",
    "server": 'echo "$1"',
    "keys": 'set -- $1; ssh-keyscan -p "$4" "$3" || cat /etc/ssh/ssh_host_*.pub',
}
_KEY = re.compile(r"(?:ssh|ecdsa)-[\w-]+ AAAA\S+")


@dataclass(frozen=True)
class Survey:
    host: Host
    kernel: str
    system: str
    links: Mapping[str, Mapping[str, Any]]
    # The devices that a login or a default route uses, and those beneath them.
    management: frozenset[str]
    owner: str
    port: str
    host_keys: Sequence[str]
    # Tells one machine from another.
    identity: str
    # Whether the kernel playbook can work on it.
    can_boot_another: bool
    machine: str

    def device_for(self, port: str, ports: int) -> str:
        """`ports` is how many the node has."""
        host, spare = self.host, sorted(self.links.keys() - self.management)
        listing = ", ".join(f"{name} ({self.links[name].get('address')})" for name in spare) or "none"
        hint = f"Give it fabrepro_{port}=DEVICE in the inventory. Its devices besides management: {listing}."
        wanted = host.devices.get(port) or (spare[0] if len(spare) == ports == 1 else "")
        if not wanted:
            raise BadInput(f"which device is {port} of {host.node} cannot be told", hint, host.name)
        named = [n for n, link in self.links.items() if link.get("address", "").lower() == wanted.lower()]
        found = [wanted] if wanted in self.links else named
        if len(found) != 1 or not re.fullmatch(r"\w[\w.-]*", found[0]):
            raise BadInput(f"'{wanted}' is not exactly one of its devices", hint, host.name)
        if found[0] in self.management:
            raise BadInput(f"{found[0]} is its management interface, which is never shaped", hint, host.name)
        return found[0]


@dataclass(frozen=True)
class Equipment:
    """A host once it is provisioned."""

    tools: Mapping[str, str]
    evidence: congestion.Evidence
    lacking_queues: Sequence[str]
    # By device: the offloads that are on, and whether somebody has given it a queue of their own.
    offloads: Mapping[str, Sequence[str]]
    own_queue: Mapping[str, bool]


def survey(host: Host) -> Survey:
    found = _sections(host, _FIRST_LOOK)
    try:
        links = {
            link["ifname"]: link for link in json.loads(found["links"]) if link.get("ifname", "lo") != "lo"
        }
        _, _, address, port = found["server"].split()
    except ValueError:
        raise Failure("gives no list of its devices", "It needs Linux with iproute2.", host.name) from None
    used = set(re.findall(r"\bdev (\S+)", found["routes"]))
    address = address.partition("%")[0]
    used |= {n for n, link in links.items() if any(a.get("local") == address for a in link["addr_info"])}
    for _ in links:
        used |= {links[name].get("link", name) for name in used & links.keys()}
        used |= {name for name, link in links.items() if link.get("master", "") in used}
    keys = _KEY.findall(found["keys"])
    identity = f"{found['boot']} {address} {sorted(link.get('address', '') for link in links.values())}"
    about = found["kernel"], found["system"], links, frozenset(used), found["owner"]
    return Survey(host, *about, port, keys, identity, bool(found["boots"]), found["machine"])


def inspect(host: Host, programs: Programs, devices: Sequence[str], queues: Mapping[str, str]) -> Equipment:
    asked = {f"tool {name}": shlex.join([name, *flags]) + " 2>&1" for name, flags in programs.items()}
    asked["release"] = "uname -r"
    asked["evidence"] = shlex.join(congestion.probe(f"{HOME}/python"))
    # In a network namespace that ends with the command.
    asked |= {
        queue: f"unshare -n tc qdisc add dev lo root {words} && echo works" for queue, words in queues.items()
    }
    asked |= {f"offloads {device}": f"ethtool -k {device}" for device in devices}
    asked |= {f"queue {device}": f"tc qdisc show dev {device} root" for device in devices}
    found = _sections(host, asked)
    kinds = {
        "tso": "tcp-segmentation",
        "gso": "generic-segmentation",
        "gro": "generic-receive",
        "lro": "large-receive",
    }
    features = {name: f"{kind}-offload: on" for name, kind in kinds.items()}
    return Equipment(
        {name: found[f"tool {name}"].partition("\n")[0] for name in programs},
        {congestion.RELEASE: found["release"], **by_path(found["evidence"])},
        [queue for queue in queues if found[queue] != "works"],
        {d: [name for name, line in features.items() if line in found[f"offloads {d}"]] for d in devices},
        # The kernel's default queues have the handle 0.
        {d: bool(re.match(r"qdisc \S+ (?!0:)", found[f"queue {d}"])) for d in devices},
    )


def _sections(host: Host, commands: Mapping[str, str]) -> dict[str, str]:
    lines = [f"printf '\\0'; ({command}) 2>/dev/null" for command in commands.values()]
    script = "\n".join(["PATH=$PATH:/usr/sbin:/sbin LC_ALL=C; export PATH LC_ALL", *lines, "true"])
    # sudo drops SSH_CONNECTION, so it goes in as an argument.
    login = ["sh", "-c", 'exec "$@" "$SSH_CONNECTION"', "sh", *as_root(["sh", "-c", script, "sh"])]
    parts = by_openssh(host, login).split("\0")[1:]
    return {name: part.strip() for name, part in zip(commands, parts, strict=True)}


# MERGED: Run the playbooks.
_KEY_MARK = "fabrepro-conductor"
MPI_KEY_MARK = "fabrepro-mpi"
# The agent, given no request, puts back whatever an earlier one left changed.
_TIDY = f"""
if [ "$(cat {HOME}/owner 2>/dev/null)" = "$1" ]; then
    [ "$(id -u)" = 0 ] || sudo='sudo -n'
    [ ! -e {HOME}/agent.py ] || $sudo {HOME}/python {HOME}/agent.py </dev/null || exit
    [ ! -e ~/.ssh/authorized_keys ] || sed -i --follow-symlinks \\
        '/ {_KEY_MARK}$/d; / {MPI_KEY_MARK}$/d' ~/.ssh/authorized_keys
    $sudo rm -r {HOME}
fi
"""


def provision(
    inventory: Path,
    hosts: Mapping[str, Host],
    topology: Topology,
    owner: str,
    programs: Collection[str],
    modules: Mapping[str, Collection[str]],
) -> int:
    """`topology` is fitted, and the first host is the conductor's. Returns the number of changes made."""
    by_host = {
        hosts[node.name].name: {
            "addresses": [
                {"device": port.name, "address": f"{port.address}/24"} for port in topology.ports(node.name)
            ],
            "routes": [{"subnet": subnet, "gateway": gateway} for subnet, gateway in node.routes],
            "modules": sorted(modules[node.name]),
        }
        for node in topology.nodes
    }
    variables = {
        "fabrepro_hosts": by_host,
        "fabrepro_programs": sorted({*programs, "ssh"}),
        "fabrepro_owner": owner,
        "fabrepro_conductor": next(iter(hosts.values())).name,
        "fabrepro_home": HOME,
        "fabrepro_key_mark": _KEY_MARK,
        "fabrepro_sources": f"{REAL_PREFIX}0.0/16",
        "fabrepro_programs_from": str(Path(__file__).with_name("remote")),
    }
    return run_playbook("hosts.yml", inventory, list(by_host), variables)


def boot(inventory: Path, hosts: Collection[str], kernel: str | Mapping[str, object]) -> None:
    """`kernel` is as playbooks/kernel.yml takes it."""
    run_playbook("kernel.yml", inventory, hosts, {"fabrepro_kernel": kernel})


def give_files(inventory: Path, hosts: Collection[str], files: Mapping[str, Path]) -> None:
    with tempfile.TemporaryDirectory(prefix="fabrepro-") as folder:
        copy_files(files, Path(folder))
        if any(Path(folder).iterdir()):
            run_playbook("files.yml", inventory, hosts, {"fabrepro_home": HOME, "fabrepro_files": folder})


def tidy(host: Host, owner: str) -> None:
    """Remove what a sweep needed, if the host is still this record's. Tools and addresses stay."""
    by_openssh(host, ["sh", "-c", _TIDY, "sh", owner])


def run_playbook(name: str, inventory: Path, hosts: Collection[str], variables: Mapping[str, Any]) -> int:
    """`name` is one of playbooks/, or a whole path."""
    import ansible_runner

    faults = []
    stats: dict[str, Any] = {}

    def note(event: Mapping[str, Any]) -> bool:
        data = event.get("event_data", {})
        if event.get("event") == "playbook_on_stats":
            stats.update(data)
        if event.get("event") in ("runner_on_failed", "runner_on_unreachable") and not data.get(
            "ignore_errors"
        ):
            results = [
                each for each in (*data["res"].get("results", ()), data["res"]) if each.get("failed", True)
            ]
            said = next(filter(None, (each.get("stderr") or each.get("msg") for each in results)), "")
            faults.append(f"{data['host']}: {data['task']}: {str(said).strip()[-400:]}")
        return False

    # ansible-runner writes the whole environment into this folder, so it is never the record.
    with tempfile.TemporaryDirectory(prefix="fabrepro-") as private:
        done = ansible_runner.run(
            private_data_dir=private,
            playbook=str(environment.bundled("playbooks") / name),
            inventory=str(as_ansible_reads(inventory, Path(private))),
            limit=",".join(hosts),
            extravars=dict(variables),
            envvars={
                **ansible_environment(),
                "ANSIBLE_HOST_PATTERN_MISMATCH": "error",
                "ANSIBLE_HOST_KEY_CHECKING": "True",
                "ANSIBLE_PIPELINING": "True",
                "ANSIBLE_TIMEOUT": "60",
                "FABREPRO_CACHE": str(environment.cache()),
                "ANSIBLE_SSH_ARGS": "-o ControlMaster=auto -o ControlPersist=10s -o ServerAliveInterval=30",
                "ANSIBLE_SSH_CONTROL_PATH_DIR": private,
            },
            # Paths in the inventory mean what they mean to ssh.
            project_dir=str(Path.cwd()),
            quiet=True,
            event_handler=note,
            # Without one, it installs signal handlers of its own, and Ctrl-C is lost for good.
            cancel_callback=lambda: False,
        )
        with done.stdout as output:
            last = output.read()[-600:]
    if done.status != "successful" or not set(hosts) <= stats.get("ok", {}).keys():
        raise Failure("the hosts could not be set up:\n  " + "\n  ".join(faults or [last]))
    return int(sum(stats["changed"].values()))
