"""Where a slice fits: its sites and, if they must differ, its physical hosts."""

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

# By FABlib's name for each, what people and FABRIC's quotas call it.
RESOURCES = {
    "cores": ("cores", "core"),
    "ram": ("GB of memory", "ram"),
    "disk": ("GB of disk", "disk"),
    "nic_basic": ("shared NICs", "sharednic_connectx_6"),
    "nic_connectx_5": ("ConnectX-5 cards", "smartnic_connectx_5"),
    "nic_connectx_6": ("ConnectX-6 cards", "smartnic_connectx_6"),
}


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
    # The same for each of its active hosts.
    hosts: Mapping[str, Mapping[str, int]]
    # Latitude and longitude.
    location: tuple[float, float] | None


# MERGED: What a study asks of FABRIC. None of it needs an account.
SHARED_NIC: Nic = "NIC_Basic"
# Finished runs wait on the slice until the controller is back, so the lease outlasts the sweep.
SPARE_HOURS = 24
# FABRIC cuts a longer lease to 14 days, and says nothing.
MAX_HOURS = 14 * 24 - 1

# Checked when it is read from a record, since it goes into ssh's configuration.
Word = Annotated[str, Field(pattern=r"^\w[\w.:-]*$")]
End = tuple[str, str]  # node and port


@dataclass(frozen=True)
class Vm:
    node: Word
    site: int
    cores: int
    ram_gb: int
    disk_gb: int
    ports: tuple[Word, ...]

    def name(self, copy: int) -> str:
        return f"{self.node}-copy{copy + 1}" if copy else self.node

    def size(self) -> str:
        return f"{self.cores} cores, {self.ram_gb} GB of memory, {self.disk_gb} GB of disk"

    def holds(self, other: Vm) -> bool:
        fits = other.cores <= self.cores and other.ram_gb <= self.ram_gb and other.disk_gb <= self.disk_gb
        return fits and (other.node, other.site) == (self.node, self.site)


@dataclass(frozen=True)
class Machine:
    """A VM that has come up."""

    address: Word
    user: Word
    macs: dict[Word, Word]  # by port
    # The physical machine.
    host: str


@dataclass(frozen=True)
class Shape:
    # Of one copy of the topology.
    vms: tuple[Vm, ...]
    links: tuple[tuple[End, ...], ...]
    image: str
    nic: Nic
    distinct_hosts: bool = False
    copies: int = 1

    @property
    def sites(self) -> int:
        return 1 + max(vm.site for vm in self.vms)

    def named(self) -> dict[str, Vm]:
        """Every copy's, by its name in the slice."""
        return {vm.name(copy): vm for copy in range(self.copies) for vm in self.vms}

    def sockets(self, vm: Vm) -> dict[str, tuple[str, int]]:
        """Each port's card, and its place there. A dedicated card has two."""
        if self.nic == SHARED_NIC:
            return {port: (port, 0) for port in vm.ports}
        return {port: (f"card{index // 2}", index % 2) for index, port in enumerate(vm.ports)}

    def takes(self, vm: Vm) -> Counter[str]:
        """By the names that FABlib gives them in its lists of sites and hosts."""
        cards = len({card for card, _ in self.sockets(vm).values()})
        return Counter({"cores": vm.cores, "ram": vm.ram_gb, "disk": vm.disk_gb, self.nic.lower(): cards})

    def totals(self, site: int | None = None) -> Counter[str]:
        return sum((self.takes(vm) for vm in self.named().values() if site in (None, vm.site)), Counter())

    def holds(self, other: Shape) -> bool:
        nodes = all(any(ours.holds(vm) for ours in self.vms) for vm in other.vms)
        links = all(any(set(link) <= set(ours) for ours in self.links) for link in other.links)
        alike = all(
            getattr(self, name) == getattr(other, name) for name in ("image", "nic", "distinct_hosts")
        )
        return nodes and links and alike

    def permissions(self) -> dict[str, str]:
        """The project tags that it needs, and for what."""
        needed = {
            "VM.NoLimitCPU": "over 2 cores" * any(vm.cores > 2 for vm in self.vms),
            "VM.NoLimitRAM": "over 10 GB of memory" * any(vm.ram_gb > 10 for vm in self.vms),
            "VM.NoLimitDisk": "over 10 GB of disk" * any(vm.disk_gb > 10 for vm in self.vms),
            "Slice.Multisite": "two sites" * (self.sites > 1),
            f"Component.Smart{self.nic}": "dedicated NICs" * (self.nic != SHARED_NIC and bool(self.links)),
        }
        return {tag: why for tag, why in needed.items() if why}

    def sizes(self) -> str:
        by_size: dict[str, list[str]] = {}
        for vm in self.vms:
            by_size.setdefault(vm.size(), []).append(vm.node)
        return "; ".join(f"{', '.join(nodes)}: {size}" for size, nodes in by_size.items())


def shape_of(
    topologies: Sequence[Topology], costs: Sequence[Cost], asked: OnFabric, copies: int = 1
) -> Shape:
    """One slice on which every topology can be set up."""
    whole = merged(topologies)
    # 2 GB are left to the system.
    memory = max(asked.memory, max((cost.memory_bytes for cost in costs), default=0) + 2e9)
    is_fast = any(path.rate_bps > 10e9 for topology in topologies for path in topology.paths)
    # FABRIC rounds up to a flavour, and not always to the nearest. These sizes are flavours.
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
    return min(math.ceil(1.25 * sweep_s / 3600) + SPARE_HOURS, MAX_HOURS)


# These may look the roomiest, but are meant for classes.
_FOR_TEACHING = {"EDC", "EDUKY"}
# The last two have some hosts in maintenance, or will have.
_OPEN = ("Active", "PartMaint", "PreMaint")


@dataclass(frozen=True)
class Placement:
    # Two are joined by +.
    site: str
    # By node. FABRIC chooses for those that are left out.
    hosts: dict[str, str]


def parts(named: str | None, shape: Shape) -> list[str]:
    """The sites that the user chose, which may be fewer than the slice has."""
    names = named.upper().split("+") if named else []
    if len(names) > shape.sites or len(set(names)) < len(names):
        hint = "Name two different ones, as A+B." if shape.sites > 1 else "A,B gives a record at each."
        raise BadInput(
            f"the topology lies at {('one site', 'two sites')[shape.sites - 1]}, not {named}", hint
        )
    return names


def is_at(site: str, named: str | None) -> bool:
    return not named or f"{site}+".upper().startswith(f"{named}+".upper())


def candidates(
    sites: Sequence[Site], named: str | None, shape: Shape, avoid: Collection[str]
) -> list[Placement]:
    """The best first: the roomiest site, and for a second one the nearest, where most RTTs can be had."""
    first, second, *_ = *parts(named, shape), None, None
    found = _choices(sites, first, shape, 0, avoid)
    if shape.sites == 1:
        return [Placement(site.name, _hosts(site, shape, 0) or {}) for site in found]
    far = _choices(sites, second, shape, 1, avoid)
    placements = [
        Placement(
            f"{near.name}+{other.name}", (_hosts(near, shape, 0) or {}) | (_hosts(other, shape, 1) or {})
        )
        for near in found
        for other in sorted(far, key=lambda each: _distance(near, each))
        if other is not near
    ]
    if not placements:
        raise Failure("no second FABRIC site has room for the slice", "Try again later.")
    return placements


def _choices(
    sites: Sequence[Site], named: str | None, shape: Shape, part: int, avoid: Collection[str]
) -> list[Site]:
    allowed = [s for s in sites if s.state == "Active" and s.name.upper() not in {*avoid, *_FOR_TEACHING}]
    roomy = [site for site in allowed if not _shortage(site, shape, part)]
    roomy.sort(key=lambda site: (-site.free["cores"], site.name))
    if not named:
        if not roomy:
            example = f": {allowed[0].name}, for one, {_shortage(allowed[0], shape, part)}" if allowed else ""
            raise Failure(f"no FABRIC site has room for the slice{example}", "Try again later.")
        return roomy
    by_name = {site.name.upper(): site for site in sites}
    if not (site := by_name.get(named)):
        near = difflib.get_close_matches(named, by_name, n=1)
        hint = f"Did you mean {near[0]}?" if near else f"Use one of: {', '.join(sorted(by_name))}."
        raise BadInput(f"FABRIC has no site '{named}'", hint)
    trouble = (
        _shortage(site, shape, part) if site.state in _OPEN else f"is not open (its state is {site.state})"
    )
    if trouble:
        others = ", ".join(each.name for each in roomy[:5])
        elsewhere = f", or start a record at a site with room: {others}" * bool(others)
        raise Failure(f"{site.name} {trouble}", f"Try again later{elsewhere}.")
    return [site]


def _shortage(site: Site, shape: Shape, part: int) -> str:
    for resource, amount in shape.totals(part).items():
        if (free := max(site.free[resource], 0)) < amount:
            return f"is full: it has {free} {RESOURCES[resource][0]} free, and the slice needs {amount}"
    if _hosts(site, shape, part) is None:
        return f"lacks {sum(vm.site == part for vm in shape.vms)} distinct hosts with room for a node each"
    return ""


def _hosts(site: Site, shape: Shape, part: int) -> dict[str, str] | None:
    """Within each copy of the topology, no two nodes share a host. The largest chooses first."""
    free = {host: Counter(amounts) for host, amounts in site.hosts.items()}
    vms = sorted((vm for vm in shape.vms if vm.site == part), key=lambda vm: (-len(vm.ports), -vm.cores))
    chosen: dict[str, str] = {}
    for copy in range(shape.copies if shape.distinct_hosts else 0):
        unused = set(free)
        for vm in vms:
            if not (fitting := sorted(host for host in unused if shape.takes(vm) <= free[host])):
                return None
            host = chosen[vm.name(copy)] = max(fitting, key=lambda each: free[each]["cores"])
            unused.remove(host)
            free[host] -= shape.takes(vm)
    return chosen


def _distance(one: Site, other: Site) -> float:
    """As an angle on the globe."""
    if not (one.location and other.location):
        return math.inf
    north, east, other_north, other_east = map(math.radians, (*one.location, *other.location))
    across = math.cos(north) * math.cos(other_north) * math.cos(east - other_east)
    return math.acos(min(1.0, math.sin(north) * math.sin(other_north) + across))


# MERGED: Whether the project may have a request, asked before anything is submitted.
_ASK = "The project's lead can ask for {} at https://portal.fabric-testbed.net."


def require_permissions(project: Project, shape: Shape) -> None:
    lacking = [
        f"{tag} (for {why})"
        for tag, why in shape.permissions().items()
        if tag not in project.tags and not (tag.startswith("VM.") and "VM.NoLimit" in project.tags)
    ]
    if lacking:
        cause = f"the slice needs {' and '.join(lacking)}, which project {project.name} lacks"
        raise Failure(cause, _ASK.format("that") + " `fabrepro plan --backend fabric` shows the request.")


def require_quota(left: Mapping[str, float], shape: Shape, hours: int) -> None:
    for resource, amount in shape.totals().items():
        unit, name = RESOURCES[resource]
        if name in left and amount * hours > left[name]:
            cause = (
                f"{amount} {unit} for {hours} h take {amount * hours:,} of the project's quota "
                f"of {name} hours, and {max(left[name], 0):,.0f} are left"
            )
            raise Failure(cause, _ASK.format("more"))


def require_image(images: Collection[str], shape: Shape) -> None:
    if images and shape.image not in images:
        raise BadInput(f"FABRIC has no image '{shape.image}'", suggest(shape.image, images))
