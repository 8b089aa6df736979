"""Read the hosts of an Ansible inventory, and how OpenSSH reaches each of them."""

from __future__ import annotations

import json
import locale
import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fabrepro.backends.ssh.inventory_lines import first_mistake, place_of
from fabrepro.core.errors import BadInput
from fabrepro.core.text import decode

# Each option of ssh comes from one of Ansible's variables, which has a current and an older name.
_OPTIONS = {
    "-l": ("ansible_user", "ansible_ssh_user"),
    "-p": ("ansible_port", "ansible_ssh_port"),
    "-i": ("ansible_private_key_file", "ansible_ssh_private_key_file"),
}
_MAX_PORT = 65535


@dataclass(frozen=True)
class Host:
    node: str
    name: str  # This is its name in the inventory.
    ssh_options: tuple[str, ...]
    address: str
    # This maps each port of the topology to a device's name or MAC address.
    devices: Mapping[str, str]

    def ssh(self, *options: str) -> list[str]:
        """Return the command that logs in to this host, with any further options."""
        return ["ssh", *self.ssh_options, *options, "--", self.address]


def ansible_environment() -> dict[str, str]:
    """Return the variables that Ansible needs: a PATH with this Python's folder, and a UTF-8 locale."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])
    return {"PATH": path} | ({} if locale.nl_langinfo(locale.CODESET) == "UTF-8" else {"LC_ALL": "C.UTF-8"})


def as_ansible_reads(inventory: Path, scratch: Path) -> Path:
    """Return the inventory, or a UTF-8 copy in `scratch` if Ansible would misread the original.

    Ansible takes a byte-order mark for part of the first word, and knows only lower-case file endings.
    """
    raw = inventory.read_bytes() if inventory.is_file() else b""
    text = decode(raw)
    if not raw or (text == raw.decode(errors="replace") and inventory.suffix == inventory.suffix.lower()):
        return inventory.absolute()
    for folder in ("group_vars", "host_vars"):
        (scratch / folder).symlink_to(inventory.absolute().with_name(folder))
    copy = scratch / f"hosts{inventory.suffix.lower()}"
    copy.write_text(text, encoding="utf-8")
    return copy


def read_hosts(inventory: Path, nodes: Sequence[str], spare: Collection[str] = ()) -> dict[str, Host]:
    """Return the host of each node, in the order given. A spare node is left out if it has no host."""
    listed, groups = _list_with_ansible(inventory)
    unnamed = [name for name in groups.get("workers", []) if _node_of(name, listed[name]) not in nodes]
    hosts = {}
    for node in nodes:
        names = [name for name, variables in listed.items() if _node_of(name, variables) == node]
        names = names or groups.get(node, [])
        if not names and node in spare:
            if not unnamed:
                continue
            names = [unnamed.pop(0)]
        if not names and (mistake := first_mistake(inventory)):
            raise mistake
        if len(names) != 1:
            subject = f"{len(names)} hosts are" if names else "no host is"
            hint = (
                f"The inventory needs one host for each of {', '.join(nodes)}, by its name or by a variable"
                f" such as fabrepro_node={node}. It has: {', '.join(sorted(listed)[:20]) or 'none'}."
            )
            raise BadInput(f"{subject} the study's node '{node}'", hint, str(inventory))
        hosts[node] = _host(node, names[0], listed[names[0]], inventory)
    return hosts


def _node_of(name: str, variables: Mapping[str, Any]) -> str:
    return str(variables.get("fabrepro_node", name)).lower()


def _list_with_ansible(inventory: Path) -> tuple[dict[str, dict[str, Any]], dict[str, list[str]]]:
    """Return each host's variables and each group's hosts."""
    if not inventory.exists():
        raise BadInput("there is no such inventory", "Check the path.", str(inventory))
    if not os.access(inventory, os.R_OK):
        raise BadInput("this inventory cannot be read", "Check its permissions.", str(inventory))
    with tempfile.TemporaryDirectory(prefix="fabrepro-") as scratch:
        done = subprocess.run(
            ["ansible-inventory", "--list", "--inventory", as_ansible_reads(inventory, Path(scratch))],
            env=os.environ | ansible_environment() | {"ANSIBLE_INVENTORY_UNPARSED_FAILED": "1"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
        )
    if done.returncode:
        raise _refusal(inventory, done.stderr)
    groups = json.loads(done.stdout)
    variables = groups.pop("_meta")["hostvars"]
    for name, host_variables in variables.items():
        for key, value in host_variables.items():
            if key != key.lower() and key.lower().startswith(("ansible_", "fabrepro_")):
                place = place_of(inventory, key, name, value)
                raise BadInput(f"Ansible would ignore '{key}'", f"Write {key.lower()}.", place)
    members = {name.lower(): group.get("hosts", []) for name, group in groups.items()}
    return {name: variables.get(name, {}) for names in members.values() for name in names}, members


def _refusal(inventory: Path, stderr: str) -> BadInput:
    """Say where and why Ansible failed. It tries each format in turn, and reports on them all."""
    cause = "Ansible cannot read this inventory"
    if mistake := first_mistake(inventory):
        return BadInput(f"{cause}: {mistake.cause}", mistake.hint, mistake.place)
    errors = [line for line in stderr.splitlines() if line.startswith("[") and "'auto' plugin" not in line]
    origin = re.search(r"(?m)^Origin: (/.*?:\d+)(?::\d+)?$", stderr)  # It may be in group_vars.
    return BadInput(f"{cause}:\n  " + "\n  ".join(errors[:6]), "", origin[1] if origin else str(inventory))


def _host(node: str, name: str, variables: Mapping[str, Any], inventory: Path) -> Host:
    def refusal(key: str, cause: str, hint: str) -> BadInput:
        return BadInput(f"{key} of {name} {cause}", hint, place_of(inventory, key, name, variables[key]))

    def value(*keys: str) -> str:
        key = next((key for key in keys if variables.get(key) is not None), None)
        if key is None:
            return ""
        if mistake := _value_mistake(key, variables[key]):
            raise refusal(key, *mistake)
        return str(variables[key])

    if value("ansible_connection") not in ("", "ssh", "ansible.builtin.ssh"):
        raise refusal("ansible_connection", "says that it is not reached by ssh", "Remove it.")
    options = [word for flag, keys in _OPTIONS.items() if value(*keys) for word in (flag, value(*keys))]
    for key in ("ansible_ssh_common_args", "ansible_ssh_extra_args"):
        try:
            options += shlex.split(value(key))
        except ValueError as error:
            cause = f"cannot be split into words: {str(error).lower()}"
            raise refusal(key, cause, "Close each quote, and end the value with no backslash.") from None
    devices = {
        key.removeprefix("fabrepro_"): _as_mac(given) if isinstance(given, int) else value(key)
        for key, given in variables.items()
        if key.startswith("fabrepro_data")
    }
    return Host(node, name, tuple(options), value("ansible_host", "ansible_ssh_host") or name, devices)


def _value_mistake(key: str, given: object) -> tuple[str, str] | None:
    """Return the cause and a hint if ssh cannot take this value of a variable."""
    text = str(given)
    if isinstance(given, list | dict):
        return "is not plain text", "Write it as one string, with no list, template, !unsafe or !vault."
    if "{{" in text:
        return "is a template", "Write its value out."
    if "\0" in text:
        return "holds a NUL character", "Remove it."
    is_port = re.fullmatch(r"[0-9]{1,5}", text) and 0 < int(text) <= _MAX_PORT
    if key in _OPTIONS["-p"] and text and not is_port:
        return f"is '{text}', which is no port number", f"Write a number from 1 to {_MAX_PORT}."
    if key in ("ansible_host", "ansible_ssh_host") and re.search(r"[\s,'\"]|://|^[^:]+:\d+$", text):
        hint = "Give only the name or address. A port goes in ansible_port."
        return f"is '{text}', which is no host name or address", hint
    if key in _OPTIONS["-l"] and re.search(r"\s[#;]|\"", text):
        return f"is '{text}', which is no user name", "Close its quotes, and put a comment on its own line."
    return None


def _as_mac(number: int) -> str:
    """Restore an unquoted MAC address such as 52:54:00:12:34:56, which YAML reads as a number in base 60."""
    parts = [number // 60**5, *(number // 60**power % 60 for power in (4, 3, 2, 1, 0))]
    return ":".join(f"{part:02}" for part in parts)
