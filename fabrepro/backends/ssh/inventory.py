"""The hosts of an Ansible inventory, and how OpenSSH reaches each."""

from __future__ import annotations

import json
import os
import shlex
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fabrepro.errors import BadInput

# Each of Ansible's variables under its current and its older name.
_OPTIONS = {
    "-l": ("ansible_user", "ansible_ssh_user"),
    "-p": ("ansible_port", "ansible_ssh_port"),
    "-i": ("ansible_private_key_file", "ansible_ssh_private_key_file"),
}


@dataclass(frozen=True)
class Host:
    node: str
    name: str  # in the inventory
    ssh_options: tuple[str, ...]
    address: str
    # From a port of the topology to a device's name or MAC.
    devices: Mapping[str, str]

    def ssh(self, *options: str) -> list[str]:
        return ["ssh", *self.ssh_options, *options, "--", self.address]


def ansible_path() -> str:
    """Ansible's programs lie beside this Python, which need not be on PATH."""
    return os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])


def read_hosts(inventory: Path, nodes: Sequence[str]) -> dict[str, Host]:
    """By node, in the order given."""
    listed = _listed(inventory)
    hosts = {}
    for node in nodes:
        names = [name for name, own in listed.items() if str(own.get("fabrepro_node", name)).lower() == node]
        if len(names) != 1:
            cause = f"{len(names) or 'no'} host{'s are' if names else ' is'} the study's node '{node}'"
            way_out = f"Name one host each {', '.join(nodes)}, or give it fabrepro_node={node}."
            raise BadInput(cause, way_out, str(inventory))
        hosts[node] = _host(node, names[0], listed[names[0]], inventory)
    return hosts


def _listed(inventory: Path) -> dict[str, dict[str, Any]]:
    if not inventory.exists():
        raise BadInput("there is no such inventory", "Check the path.", str(inventory))
    done = subprocess.run(
        ["ansible-inventory", "--list", "--inventory", str(inventory.absolute())],
        env=os.environ | {"PATH": ansible_path(), "ANSIBLE_INVENTORY_UNPARSED_FAILED": "1"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    if done.returncode:
        said = [line for line in done.stderr.splitlines() if line.startswith("[")]
        raise BadInput("Ansible cannot read this inventory:\n  " + "\n  ".join(said[:6]), "", str(inventory))
    groups = json.loads(done.stdout)
    variables = groups.pop("_meta")["hostvars"]
    return {name: variables.get(name, {}) for group in groups.values() for name in group.get("hosts", ())}


def _host(node: str, name: str, variables: Mapping[str, Any], inventory: Path) -> Host:
    def value(*keys: str) -> str:
        text = next((str(variables[key]) for key in keys if key in variables), "")
        if "{{" in text:
            raise BadInput(f"{keys[0]} of {name} is a template", "Write its value out.", str(inventory))
        return text

    if value("ansible_connection") not in ("", "ssh", "ansible.builtin.ssh"):
        raise BadInput(f"{name} is not reached by ssh", "Remove its ansible_connection.", str(inventory))
    options = [word for flag, keys in _OPTIONS.items() if value(*keys) for word in (flag, value(*keys))]
    options += shlex.split(f"{value('ansible_ssh_common_args')} {value('ansible_ssh_extra_args')}")
    devices = {key.removeprefix("fabrepro_"): value(key) for key in variables if key.startswith("fabrepro_")}
    return Host(node, name, tuple(options), value("ansible_host", "ansible_ssh_host") or name, devices)
