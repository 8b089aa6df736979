"""The `topology:` keys that say what is set or installed on each node."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Annotated, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from fabrepro.core.errors import BadInput, suggest
from fabrepro.study.fields import (
    AsSpelt,
    FileName,
    Model,
    Name,
    OneOrMore,
    ShortFor,
    ValueConflict,
    Written,
    matching,
    split_message,
)
from fabrepro.study.units import Quantity, parse_value, show
from fabrepro.testbed.topology import Setup, Topology

# MERGED: The kernel's timer tick, and the settings that it rounds up to whole ticks.
LAB_TICK_S = 0.001
# Lab runs that recorded no tick were made with this one.
FIRST_LAB_TICK_S = 0.01
# The name that probe.py prints it under.
_EVIDENCE = "timer tick in seconds"
# These are in microseconds. The kernel shows them as they were written, whatever it makes of them.
_SYSCTLS = ("net.ipv4.tcp_rto_min_us", "net.core.netdev_budget_usecs")
_MAX_ROUNDING = 0.1


def tick_of(evidence: Mapping[str, str]) -> float | None:
    """Return the tick that a kernel showed, if it was asked."""
    return round(float(evidence[_EVIDENCE]), 6) if _EVIDENCE in evidence else None


def why_too_fine(topology: Topology, tick_s: float) -> str:
    """Return a cause and a hint if a kernel with this tick would not keep one of the topology's times."""
    for name, asked_s in _times(topology):
        kept_s = math.ceil(round(asked_s / tick_s, 3)) * tick_s
        if kept_s > asked_s * (1 + _MAX_ROUNDING):
            asked, kept, tick = (show(each, "time") for each in (asked_s, kept_s, tick_s))
            cause = f"{name} of {asked} would act as {kept}, since the kernel's timer ticks every {tick}"
            return f"{cause}. Give a multiple of {tick}."
    return ""


def require_coarse_enough(topologies: Iterable[Topology], evidence: Mapping[str, str]) -> None:
    """Refuse a time that the running kernel would not keep. A real host's tick is known no sooner."""
    if tick_s := tick_of(evidence):
        for topology in topologies:
            if why := why_too_fine(topology, tick_s):
                raise BadInput(*split_message(ValueError(why)))


def _times(topology: Topology) -> Iterator[tuple[str, float]]:
    for _, name, value in topology.sysctls:
        if name in _SYSCTLS and value.isdecimal():
            yield name, int(value) / 1e6
    for port in topology.narrow_ports:
        if port.bottleneck and (period_s := dict(port.bottleneck.options).get("tupdate")):
            yield "tupdate", period_s


_T = TypeVar("_T")
# The word for the kernel that a host has, so that a sweep can have it beside others.
OWN_KERNEL = "own"
PACKAGES = (".deb", ".rpm")
# The kernel would take these, and a run would not follow them.
_OVERRULED = {
    "net.ipv4.tcp_congestion_control": "Give the flow or the command a 'cc'.",
    "net.ipv4.tcp_ecn": "Use the topology's key 'ecn'.",
    "net.core.default_qdisc": "It holds only for new devices. The bottleneck's is the topology's 'queue'.",
    "net.ipv4.ip_forward": "The builder decides which nodes forward.",
}


def _sysctl(name: str) -> str:
    if not re.fullmatch(r"net(\.[a-z0-9_-]{1,60}){2,5}", name):
        raise ValueError(f"'{name[:70]}' is not a network sysctl. Write it as in net.ipv4.tcp_sack.")
    if name in _OVERRULED:
        raise ValueError(f"{name} cannot be set here. {_OVERRULED[name]}")
    return name


def _setting(given: object) -> str:
    """As the kernel prints it: numbers in full, with a space between them."""
    parts = given if isinstance(given, list) else [given]
    if not all(
        isinstance(part, str) and re.fullmatch(r"[\w.,:/ \t-]{1,200}", part, re.ASCII) for part in parts
    ):
        raise ValueError(
            "this is no setting's value. Give numbers, sizes or words, as in [4096, 128KiB, 16MB]."
        )
    return " ".join(map(_in_full, " ".join(map(str, parts)).split()))


def _in_full(word: str) -> str:
    try:
        value = parse_value(word)
    except ValueError:
        return word
    if isinstance(value, Quantity) and value.kind not in ("size", "number"):
        raise ValueError(f"the kernel takes no unit such as that of '{word}'. Give its own plain number.")
    return f"{value.value:.0f}" if isinstance(value, Quantity) and value.kind == "size" else word


def _packages(names: tuple[str, ...]) -> tuple[str, ...]:
    if [name.lower() for name in names] == [OWN_KERNEL]:
        return ()
    if other := next((name for name in names if not name.endswith(PACKAGES)), None):
        raise ValueError(f"'{other}' is no kernel package. Name .deb or .rpm files, or write {OWN_KERNEL}.")
    return names


_Value = Annotated[
    str, BeforeValidator(_setting), Written(Annotated[tuple[str, ...], OneOrMore], called="value")
]
_Word = Annotated[str, matching(r"[A-Za-z_]\w{0,63}", "Use letters, digits and '_'.")]


class Module(Model):
    """A kernel module."""

    name: _Word
    """As modprobe takes it."""
    file: FileName | None = None
    """One of the study's `files`, a .ko that is loaded in the place of the host's own."""
    parameters: Annotated[dict[_Word, _Value], AsSpelt] = Field(default_factory=dict)
    """Set for each run, read back, and put back."""


_Module = Annotated[
    Module, BeforeValidator(lambda m: {"name": m} if isinstance(m, str) else m), ShortFor("name")
]


class Installation(Model):
    """What a role's hosts get before their runs, in this order."""

    kernel: Annotated[tuple[FileName, ...], OneOrMore, AfterValidator(_packages)] = ()
    """The study's .deb or .rpm `files` that hold one kernel between them, or `own`."""
    playbook: FileName | None = None
    """One of the study's `files`, which Ansible runs on the role's hosts."""
    variables: Annotated[dict[_Word, str], AsSpelt] = Field(default_factory=dict)
    """Given to the playbook, as text."""
    module: _Module | None = None
    """A module's name, or a module with its parameters."""

    @model_validator(mode="after")
    def _variables_are_for_a_playbook(self) -> Installation:
        if self.variables and not self.playbook:
            raise ValueConflict(
                "variables", "there is no playbook to take them. Add 'playbook', or remove them."
            )
        if any(re.search("{[{%#]", value) for value in self.variables.values()):
            raise ValueConflict(
                "variables", "Ansible would evaluate these braces. Put templates in the playbook."
            )
        if own := next((name for name in self.variables if name.lower().startswith("ansible_")), None):
            raise ValueConflict("variables", f"{own} is one of Ansible's own. Put it in the inventory.")
        return self


class Roles(Model):
    sysctls: dict[Name, dict[Annotated[str, AfterValidator(_sysctl)], _Value]] = Field(default_factory=dict)
    """By role, `net.*` settings for each run. A role is a node, `senders`, `receivers` or `all`."""
    setup: dict[Name, Installation] = Field(default_factory=dict)
    """By role, a kernel, a playbook or a module of your own."""


def with_roles(topology: Topology, settings: Roles) -> Topology:
    if not (settings.sysctls or settings.setup):
        return topology
    values = {(node, name): value for node, name, value in topology.sysctls}
    for node, own in _by_node(settings.sysctls, topology, "sysctls"):
        values |= {(node, name): value for name, value in own.items()}
    setups: dict[str, Setup] = {}
    for node, each in _by_node(settings.setup, topology, "setup"):
        if node in setups:
            raise ValueConflict("setup", f"two roles set {node} up. Give each node one.")
        name, file = (each.module.name, each.module.file or "") if each.module else ("", "")
        variables = tuple(sorted(each.variables.items()))
        setups[node] = Setup(node, each.kernel, name, file, each.playbook or "", variables)
        for parameter, value in each.module.parameters.items() if each.module else ():
            values[node, f"/sys/module/{name}/parameters/{parameter}"] = value
    return replace(
        topology,
        sysctls=tuple((node, name, value) for (node, name), value in values.items()),
        setups=tuple(each for each in setups.values() if each != Setup(each.node)),
    )


def nodes_by_role(topology: Topology) -> dict[str, list[str]]:
    """The widest roles first."""
    names = [node.name for node in topology.nodes]
    ends = {f"{end}s": [getattr(path, end) for path in topology.paths] for end in ("sender", "receiver")}
    groups = {role: list(dict.fromkeys(nodes)) for role, nodes in ends.items() if nodes}
    return {"all": names, **groups, **{name: [name] for name in names}}


def _by_node(by_role: Mapping[str, _T], topology: Topology, key: str) -> Iterator[tuple[str, _T]]:
    roles = nodes_by_role(topology)
    if unknown := min(by_role.keys() - roles.keys(), default=None):
        raise ValueConflict(key, f"the topology has no role '{unknown}'. {suggest(unknown, roles)}")
    return ((node, by_role[role]) for role, nodes in roles.items() if role in by_role for node in nodes)
