"""Work out the slice that a study needs, where on FABRIC it fits, and whether the project may have it."""

from __future__ import annotations

import difflib
import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from fabrepro.core.errors import BadInput, Failure, suggest
from fabrepro.study.model import Nic, OnFabric
from fabrepro.testbed.graph import merged
from fabrepro.testbed.job import Cost
from fabrepro.testbed.topology import Topology

# This maps FABlib's name for each resource to what messages and FABRIC's quotas call it.
RESOURCES = {
    "cores": ("cores", "core"),
    "ram": ("GB of memory", "ram"),
    "disk": ("GB of disk", "disk"),
    "nic_basic": ("shared NICs", "sharednic_connectx_6"),
    "nic_connectx_5": ("ConnectX-5 cards", "smartnic_connectx_5"),
    "nic_connectx_6": ("ConnectX-6 cards", "smartnic_connectx_6"),
}
SHARED_NIC: Nic = "NIC_Basic"
# Finished runs wait on the slice until the controller is back, so the lease outlasts the sweep.
SPARE_HOURS = 24
# FABRIC cuts a longer lease to 14 days, without a warning.
_MAX_HOURS = 14 * 24 - 1
# Such a value is checked when it is read from a record, because it goes into ssh's configuration.
Word = Annotated[str, Field(pattern=r"^\w[\w.:-]*$")]
_End = tuple[str, str]  # It holds a node and a port.
# These sites may seem to have the most room, but they are meant for classes.
_FOR_TEACHING = {"EDC", "EDUKY"}
# In the last two states, some of a site's hosts are or will be in maintenance.
_OPEN = ("Active", "PartMaint", "PreMaint")
_ASK_HINT = "The project's lead can ask for {} at https://portal.fabric-testbed.net."


@dataclass(frozen=True)
class Project:
    id: str
    name: str
    tags: frozenset[str]


@dataclass(frozen=True)
class Site:
    name: str
    state: str
    free: Mapping[str, int]
    # This gives the free resources of each of its active hosts.
    hosts: Mapping[str, Mapping[str, int]]
    # This is its latitude and longitude.
    location: tuple[float, float] | None


@dataclass(frozen=True)
class Vm:
    node: Word
    site: int
    cores: int
    ram_gb: int
    disk_gb: int
    ports: tuple[Word, ...]

    def name(self, copy: int) -> str:
        """Return the VM's name in the slice, for one copy of the topology."""
        return f"{self.node}-copy{copy + 1}" if copy else self.node

    def size(self) -> str:
        """Describe the VM's cores, memory and disk."""
        return f"{self.cores} cores, {self.ram_gb} GB of memory, {self.disk_gb} GB of disk"

    def holds(self, other: Vm) -> bool:
        """Return whether this VM is the same node at the same site as the other, and at least as large."""
        fits = other.cores <= self.cores and other.ram_gb <= self.ram_gb and other.disk_gb <= self.disk_gb
        return fits and (other.node, other.site) == (self.node, self.site)


@dataclass(frozen=True)
class Machine:
    """This is a VM that has started."""

    address: Word
    user: Word
    macs: dict[Word, Word]  # These are by port.
    # This is the physical machine that it runs on.
    host: str


@dataclass(frozen=True)
class Shape:
    """This is what a study asks of FABRIC. It is worked out without an account."""

    # These are the VMs and links of one copy of the topology.
    vms: tuple[Vm, ...]
    links: tuple[tuple[_End, ...], ...]
    image: str
    nic: Nic
    distinct_hosts: bool = False
    copies: int = 1

    @property
    def sites(self) -> int:
        """Return the number of sites that the slice spans."""
        return 1 + max(vm.site for vm in self.vms)

    def named(self) -> dict[str, Vm]:
        """Return the VMs of all copies, by their names in the slice."""
        return {vm.name(copy): vm for copy in range(self.copies) for vm in self.vms}

    def sockets(self, vm: Vm) -> dict[str, tuple[str, int]]:
        """Return each port's card and its index on that card. A dedicated card has two ports."""
        if self.nic == SHARED_NIC:
            return {port: (port, 0) for port in vm.ports}
        return {port: (f"card{index // 2}", index % 2) for index, port in enumerate(vm.ports)}

    def resources_of(self, vm: Vm) -> Counter[str]:
        """Return what a VM takes, under the names that FABlib uses in its lists of sites and hosts."""
        cards = len({card for card, _ in self.sockets(vm).values()})
        return Counter({"cores": vm.cores, "ram": vm.ram_gb, "disk": vm.disk_gb, self.nic.lower(): cards})

    def totals(self, site: int | None = None) -> Counter[str]:
        """Return the resources that all copies take, at one of the slice's sites or at all of them."""
        return sum(
            (self.resources_of(vm) for vm in self.named().values() if site in (None, vm.site)), Counter()
        )

    def holds(self, other: Shape) -> bool:
        """Return whether a slice of this shape can also serve a study that asks for the other."""
        nodes = all(any(ours.holds(vm) for ours in self.vms) for vm in other.vms)
        links = all(any(set(link) <= set(ours) for ours in self.links) for link in other.links)
        alike = (self.image, self.nic, self.distinct_hosts) == (other.image, other.nic, other.distinct_hosts)
        return nodes and links and alike

    def permissions(self) -> dict[str, str]:
        """Return the project tags that the slice needs, each with the reason."""
        rules = [
            ("VM.NoLimitCPU", "over 2 cores", any(vm.cores > 2 for vm in self.vms)),
            ("VM.NoLimitRAM", "over 10 GB of memory", any(vm.ram_gb > 10 for vm in self.vms)),
            ("VM.NoLimitDisk", "over 10 GB of disk", any(vm.disk_gb > 10 for vm in self.vms)),
            ("Slice.Multisite", "two sites", self.sites > 1),
            (f"Component.Smart{self.nic}", "dedicated NICs", self.nic != SHARED_NIC and bool(self.links)),
        ]
        return {tag: reason for tag, reason, is_needed in rules if is_needed}

    def sizes(self) -> str:
        """Describe the nodes' sizes, grouping nodes that are alike."""
        by_size: dict[str, list[str]] = {}
        for vm in self.vms:
            by_size.setdefault(vm.size(), []).append(vm.node)
        return "; ".join(f"{', '.join(nodes)}: {size}" for size, nodes in by_size.items())


@dataclass(frozen=True)
class Placement:
    # Two sites are written as A+B.
    site: str
    # This gives each node's physical host. FABRIC chooses for nodes that are left out.
    hosts: dict[str, str]


def shape_of(
    topologies: Sequence[Topology], costs: Sequence[Cost], asked: OnFabric, copies: int = 1
) -> Shape:
    """Return the shape of one slice on which every topology can be set up."""
    whole = merged(topologies)
    # 2 GB are left to the system.
    memory = max(asked.memory, max((cost.memory_bytes for cost in costs), default=0) + 2e9)
    is_fast = any(path.rate_bps > 10e9 for topology in topologies for path in topology.paths)
    # FABRIC rounds a size up to a flavour, not always the nearest one, so only sizes of flavours are used.
    disk_gb = next(size for size in (10, 100, 500) if asked.disk <= size << 30)
    vms = []
    for node in whole.nodes:
        ram_gb = max(8, 1 << math.ceil(math.log2(max(memory, node.memory_bytes) / 2**30)))
        cores = max(asked.cores, node.cores, 4 if is_fast or ram_gb > 8 else 2)
        ports = tuple(port.name for port in whole.ports(node.name))
        vms.append(Vm(node.name, node.site, cores + cores % 2, ram_gb, disk_gb, ports))
    links = tuple(tuple((port.node, port.name) for port in link) for link in whole.links)
    return Shape(tuple(vms), links, asked.image, asked.nic, asked.distinct_hosts, copies)


def lease_hours(sweep_s: float) -> int:
    """Return the hours to lease for a sweep of this length, with a margin."""
    return min(math.ceil(1.25 * sweep_s / 3600) + SPARE_HOURS, _MAX_HOURS)


def named_sites(named: str | None, shape: Shape) -> list[str]:
    """Return the sites that the user chose, which may be fewer than the slice has."""
    names = named.upper().split("+") if named else []
    if len(names) > shape.sites or len(set(names)) < len(names):
        hint = (
            "Name two different ones, as A+B."
            if shape.sites > 1
            else "Write A,B for a separate record at each site."
        )
        extent = "two sites" if shape.sites > 1 else "one site"
        raise BadInput(f"the topology lies at {extent}, not {named}", hint)
    return names


def is_at(site: str, named: str | None) -> bool:
    """Return whether a site, or a pair A+B, agrees with what the user named. Naming only A is enough."""
    return not named or f"{site}+".upper().startswith(f"{named}+".upper())


def candidates(
    sites: Sequence[Site], named: str | None, shape: Shape, avoid: Collection[str]
) -> list[Placement]:
    """Return where the slice fits, with the most room first. A near second site allows the most RTTs."""
    first_name, second_name, *_ = *named_sites(named, shape), None, None
    first_choices = _choices(sites, first_name, shape, 0, avoid)
    if shape.sites == 1:
        return [Placement(site.name, _hosts(site, shape, 0) or {}) for site in first_choices]
    second_choices = _choices(sites, second_name, shape, 1, avoid)
    placements = []
    for first in first_choices:
        for second in sorted(second_choices, key=lambda site: _distance(first, site)):
            if second is not first:
                hosts = (_hosts(first, shape, 0) or {}) | (_hosts(second, shape, 1) or {})
                placements.append(Placement(f"{first.name}+{second.name}", hosts))
    if not placements:
        raise Failure("no second FABRIC site has room for the slice", "Try again later.")
    return placements


def require_permissions(project: Project, shape: Shape) -> None:
    """Raise Failure if the project lacks a permission that the slice needs."""
    lacking = [
        f"{tag} (for {why})"
        for tag, why in shape.permissions().items()
        if tag not in project.tags and not (tag.startswith("VM.") and "VM.NoLimit" in project.tags)
    ]
    if lacking:
        cause = f"the slice needs {' and '.join(lacking)}, which project {project.name} lacks"
        raise Failure(
            cause, _ASK_HINT.format("that") + " `fabrepro plan --backend fabric` shows the request."
        )


def require_quota(left: Mapping[str, float], shape: Shape, hours: int) -> None:
    """Raise Failure if the lease would take more than is left of the project's quota."""
    for resource, amount in shape.totals().items():
        unit, name = RESOURCES[resource]
        if name in left and amount * hours > left[name]:
            cause = (
                f"{amount} {unit} for {hours} h take {amount * hours:,} of the project's quota "
                f"of {name} hours, and {max(left[name], 0):,.0f} are left"
            )
            raise Failure(cause, _ASK_HINT.format("more"))


def require_image(images: Collection[str], shape: Shape) -> None:
    """Raise BadInput if FABRIC lists its images, and the slice's is not among them."""
    if images and shape.image not in images:
        raise BadInput(f"FABRIC has no image '{shape.image}'", suggest(shape.image, images))


def _choices(
    sites: Sequence[Site], named: str | None, shape: Shape, part: int, avoid: Collection[str]
) -> list[Site]:
    """Return the sites for the slice's first or second part: the named one, or else all that have room."""
    avoided = {*avoid, *_FOR_TEACHING}
    allowed = [site for site in sites if site.state == "Active" and site.name.upper() not in avoided]
    with_room = [site for site in allowed if not _shortage(site, shape, part)]
    with_room.sort(key=lambda site: (-site.free["cores"], site.name))
    if not named:
        if not with_room:
            example = f": {allowed[0].name}, for one, {_shortage(allowed[0], shape, part)}" if allowed else ""
            raise Failure(f"no FABRIC site has room for the slice{example}", "Try again later.")
        return with_room
    by_name = {site.name.upper(): site for site in sites}
    if named not in by_name:
        near = difflib.get_close_matches(named, by_name, n=1)
        hint = f"Did you mean {near[0]}?" if near else f"Use one of: {', '.join(sorted(by_name))}."
        raise BadInput(f"FABRIC has no site '{named}'", hint)
    site = by_name[named]
    why = _shortage(site, shape, part) if site.state in _OPEN else f"is not open (its state is {site.state})"
    if why:
        others = ", ".join(other.name for other in with_room[:5])
        elsewhere = f", or start a record at a site with room: {others}" if others else ""
        raise Failure(f"{site.name} {why}", f"Try again later{elsewhere}.")
    return [site]


def _shortage(site: Site, shape: Shape, part: int) -> str:
    """Say what a site lacks for this part of the slice, or return ""."""
    for resource, amount in shape.totals(part).items():
        if (free := max(site.free[resource], 0)) < amount:
            return f"is full: it has {free} {RESOURCES[resource][0]} free, and the slice needs {amount}"
    if _hosts(site, shape, part) is None:
        return f"lacks {sum(vm.site == part for vm in shape.vms)} distinct hosts with room for a node each"
    return ""


def _hosts(site: Site, shape: Shape, part: int) -> dict[str, str] | None:
    """Choose a different host for each node of a copy, largest node first. Return None if too few fit."""
    if not shape.distinct_hosts:
        return {}
    free = {host: Counter(amounts) for host, amounts in site.hosts.items()}
    vms = sorted((vm for vm in shape.vms if vm.site == part), key=lambda vm: (-len(vm.ports), -vm.cores))
    chosen: dict[str, str] = {}
    for copy in range(shape.copies):
        unused = set(free)
        for vm in vms:
            fitting = sorted(host for host in unused if shape.resources_of(vm) <= free[host])
            if not fitting:
                return None
            host = chosen[vm.name(copy)] = max(fitting, key=lambda name: free[name]["cores"])
            unused.remove(host)
            free[host] -= shape.resources_of(vm)
    return chosen


def _distance(one: Site, other: Site) -> float:
    """Return the distance between two sites as an angle on the globe, or infinity if it is not known."""
    if not (one.location and other.location):
        return math.inf
    north, east, other_north, other_east = map(math.radians, (*one.location, *other.location))
    across = math.cos(north) * math.cos(other_north) * math.cos(east - other_east)
    return math.acos(min(1.0, math.sin(north) * math.sin(other_north) + across))
