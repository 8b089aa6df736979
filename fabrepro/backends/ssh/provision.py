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
from fabrepro.backends.ssh.connection import HOME, as_root, run_with_openssh
from fabrepro.backends.ssh.inventory import Host, ansible_environment, as_ansible_reads
from fabrepro.core import environment
from fabrepro.core.errors import BadInput, Failure
from fabrepro.testbed import congestion
from fabrepro.testbed.job import by_path
from fabrepro.testbed.real_hosts import REAL_PREFIX
from fabrepro.testbed.topology import Topology

# This folder stays when a host is released.
SOFTWARE_HOME = "/var/lib/fabrepro-software"
_SURVEY_COMMANDS = {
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
_HOST_KEY = re.compile(r"(?:ssh|ecdsa)-[\w-]+ AAAA\S+")
_OFFLOADS = {
    "tso": "tcp-segmentation",
    "gso": "generic-segmentation",
    "gro": "generic-receive",
    "lro": "large-receive",
}
_KEY_MARK = "fabrepro-conductor"
MPI_KEY_MARK = "fabrepro-mpi"
# An agent that gets no request undoes whatever an earlier agent left changed.
_TIDY = f"""
if [ "$(cat {HOME}/owner 2>/dev/null)" = "$1" ]; then
    [ "$(id -u)" = 0 ] || sudo='sudo -n'
    [ ! -e {HOME}/agent.py ] || $sudo {HOME}/python {HOME}/agent.py </dev/null || exit
    [ ! -e ~/.ssh/authorized_keys ] || sed -i --follow-symlinks \\
        '/ {_KEY_MARK}$/d; / {MPI_KEY_MARK}$/d' ~/.ssh/authorized_keys
    $sudo rm -r {HOME}
fi
"""


@dataclass(frozen=True)
class Survey:
    host: Host
    kernel: str
    system: str
    links: Mapping[str, Mapping[str, Any]]
    # These are the devices that a login or a default route uses, and those beneath them.
    management: frozenset[str]
    owner: str
    port: str
    host_keys: Sequence[str]
    # This tells one machine from another, and changes at each boot.
    identity: str
    # This is true if the kernel playbook can work on the host.
    can_boot_another: bool
    machine: str

    def device_for(self, port: str, port_count: int) -> str:
        """Return the device for a port. A node with one port and one spare device need not name it."""
        host = self.host
        spare = sorted(self.links.keys() - self.management)
        listing = ", ".join(f"{name} ({self.links[name].get('address')})" for name in spare) or "none"
        hint = f"Give it fabrepro_{port}=DEVICE in the inventory. Its devices besides management: {listing}."
        wanted = host.devices.get(port) or (spare[0] if len(spare) == port_count == 1 else "")
        if not wanted:
            raise BadInput(f"it is not clear which device is {port} of {host.node}", hint, host.name)
        by_mac = [
            name for name, link in self.links.items() if link.get("address", "").lower() == wanted.lower()
        ]
        names = [wanted] if wanted in self.links else by_mac
        if len(names) != 1 or not re.fullmatch(r"\w[\w.-]*", names[0]):
            raise BadInput(f"'{wanted}' is not exactly one of its devices", hint, host.name)
        if names[0] in self.management:
            raise BadInput(f"{names[0]} is its management interface, which is never shaped", hint, host.name)
        return names[0]


@dataclass(frozen=True)
class Equipment:
    """This is what a host offers once it is provisioned."""

    tools: Mapping[str, str]
    evidence: congestion.ProbeResults
    lacking_queues: Sequence[str]
    # For each device, these give the offloads that are on, and whether somebody has set up a queue there.
    offloads: Mapping[str, Sequence[str]]
    own_queue: Mapping[str, bool]


def survey(host: Host) -> Survey:
    """Find out what a host has. This changes nothing, and needs only a shell and iproute2."""
    output = _run_each(host, _SURVEY_COMMANDS)
    try:
        links = {
            link["ifname"]: link for link in json.loads(output["links"]) if link.get("ifname", "lo") != "lo"
        }
        _, _, address, port = output["server"].split()
    except ValueError:
        raise Failure("gives no list of its devices", "It needs Linux with iproute2.", host.name) from None
    used = set(re.findall(r"\bdev (\S+)", output["routes"]))
    address = address.partition("%")[0]
    used |= {
        name for name, link in links.items() if any(a.get("local") == address for a in link["addr_info"])
    }
    # Each round adds one layer of the devices beneath, such as a VLAN's parent or a bond's members.
    for _ in links:
        used |= {links[name].get("link", name) for name in used & links.keys()}
        used |= {name for name, link in links.items() if link.get("master", "") in used}
    identity = f"{output['boot']} {address} {sorted(link.get('address', '') for link in links.values())}"
    return Survey(
        host=host,
        kernel=output["kernel"],
        system=output["system"],
        links=links,
        management=frozenset(used),
        owner=output["owner"],
        port=port,
        host_keys=_HOST_KEY.findall(output["keys"]),
        identity=identity,
        can_boot_another=bool(output["boots"]),
        machine=output["machine"],
    )


def inspect(host: Host, programs: Programs, devices: Sequence[str], queues: Mapping[str, str]) -> Equipment:
    """Read a provisioned host's versions, congestion controls and offloads, and try out its queues."""
    commands = {f"tool {name}": shlex.join([name, *flags]) + " 2>&1" for name, flags in programs.items()}
    commands["release"] = "uname -r"
    commands["probe"] = shlex.join(congestion.probe(f"{HOME}/python"))
    for queue, words in queues.items():
        # The network namespace ends with the command, so this changes nothing.
        commands[queue] = f"unshare -n tc qdisc add dev lo root {words} && echo works"
    commands |= {f"offloads {device}": f"ethtool -k {device}" for device in devices}
    commands |= {f"queue {device}": f"tc qdisc show dev {device} root" for device in devices}
    output = _run_each(host, commands)
    offloads = {
        device: [
            name for name, kind in _OFFLOADS.items() if f"{kind}-offload: on" in output[f"offloads {device}"]
        ]
        for device in devices
    }
    return Equipment(
        {name: output[f"tool {name}"].partition("\n")[0] for name in programs},
        {congestion.RELEASE: output["release"], **by_path(output["probe"])},
        [queue for queue in queues if output[queue] != "works"],
        offloads,
        # The kernel's default queues have the handle 0.
        {device: bool(re.match(r"qdisc \S+ (?!0:)", output[f"queue {device}"])) for device in devices},
    )


def provision(
    inventory: Path,
    hosts: Mapping[str, Host],
    topology: Topology,
    owner: str,
    programs: Collection[str],
    modules: Mapping[str, Collection[str]],
) -> int:
    """Set up a fitted topology, with the conductor on the first host. Return the number of changes."""
    by_host = {}
    for node in topology.nodes:
        ports = topology.ports(node.name)
        by_host[hosts[node.name].name] = {
            "addresses": [{"device": port.name, "address": f"{port.address}/24"} for port in ports],
            "routes": [{"subnet": subnet, "gateway": gateway} for subnet, gateway in node.routes],
            "modules": sorted(modules[node.name]),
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
    """Boot the hosts into a kernel, which is given in the form that playbooks/kernel.yml takes."""
    run_playbook("kernel.yml", inventory, hosts, {"fabrepro_kernel": kernel})


def give_files(inventory: Path, hosts: Collection[str], files: Mapping[str, Path]) -> None:
    """Copy the study's own files to the hosts, if it has any."""
    with tempfile.TemporaryDirectory(prefix="fabrepro-") as folder:
        copy_files(files, Path(folder))
        if any(Path(folder).iterdir()):
            run_playbook("files.yml", inventory, hosts, {"fabrepro_home": HOME, "fabrepro_files": folder})


def tidy(host: Host, owner: str) -> None:
    """Remove what a sweep needed, if the host is still this record's. Tools and addresses stay."""
    run_with_openssh(host, ["sh", "-c", _TIDY, "sh", owner])


def run_playbook(name: str, inventory: Path, hosts: Collection[str], variables: Mapping[str, Any]) -> int:
    """Run a playbook, given by its name in playbooks/ or its absolute path. Return the number of changes."""
    import ansible_runner

    faults = []
    stats: dict[str, Any] = {}

    def on_event(event: Mapping[str, Any]) -> bool:
        data = event.get("event_data", {})
        if event.get("event") == "playbook_on_stats":
            stats.update(data)
        has_failed = event.get("event") in ("runner_on_failed", "runner_on_unreachable")
        if has_failed and not data.get("ignore_errors"):
            results = [*data["res"].get("results", ()), data["res"]]
            errors = [item.get("stderr") or item.get("msg") for item in results if item.get("failed", True)]
            error = next(filter(None, errors), "")
            faults.append(f"{data['host']}: {data['task']}: {str(error).strip()[-400:]}")
        return False  # ansible-runner then does not store the event.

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
            # Relative paths in the inventory then mean the same to Ansible as to ssh.
            project_dir=str(Path.cwd()),
            quiet=True,
            event_handler=on_event,
            # Without this, ansible-runner installs its own signal handlers, and Ctrl-C is lost for good.
            cancel_callback=lambda: False,
        )
        with done.stdout as output:
            last = output.read()[-600:]
    if done.status != "successful" or not set(hosts) <= stats.get("ok", {}).keys():
        raise Failure("the hosts could not be set up:\n  " + "\n  ".join(faults or [last]))
    return int(sum(stats["changed"].values()))


def _run_each(host: Host, commands: Mapping[str, str]) -> dict[str, str]:
    """Run the commands as root in one login, and return the output of each by its name."""
    lines = [f"printf '\\0'; ({command}) 2>/dev/null" for command in commands.values()]
    script = "\n".join(["PATH=$PATH:/usr/sbin:/sbin LC_ALL=C; export PATH LC_ALL", *lines, "true"])
    # sudo drops SSH_CONNECTION, so it goes in as an argument.
    login = ["sh", "-c", 'exec "$@" "$SSH_CONNECTION"', "sh", *as_root(["sh", "-c", script, "sh"])]
    parts = run_with_openssh(host, login).split("\0")[1:]
    return {name: part.strip() for name, part in zip(commands, parts, strict=True)}
