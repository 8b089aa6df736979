"""A topology on an inventory's hosts: their devices, what will change, and what stands in the way."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from fabrepro.backends.base import Programs, Request
from fabrepro.backends.ssh.connection import HOME, Devices, resolved
from fabrepro.backends.ssh.inventory import Host, read_hosts
from fabrepro.backends.ssh.provision import SOFTWARE_HOME, Equipment, Survey, inspect, survey
from fabrepro.core.errors import BadInput
from fabrepro.testbed import congestion
from fabrepro.testbed.graph import merged, within
from fabrepro.testbed.job import Wiring
from fabrepro.testbed.queues import FIFOS, tc_words
from fabrepro.testbed.real_hosts import REAL_PREFIX, fitted
from fabrepro.testbed.topology import GPU, Setup, Topology


@dataclass(frozen=True)
class Site:
    inventory: Path
    request: Request
    surveys: Mapping[str, Survey]  # by node, the conductor's first
    wiring: Wiring
    # Fitted, without queues, and with the nodes and links of all the study's topologies.
    topology: Topology
    # The study's own that the hosts have now.
    installed: tuple[Setup, ...] = ()

    @property
    def hosts(self) -> dict[str, Host]:
        return {node: each.host for node, each in self.surveys.items()}

    @property
    def releases(self) -> dict[str, str]:
        return {node: each.kernel for node, each in self.surveys.items()}

    @property
    def senders(self) -> list[str]:
        return [path.sender for path in self.topology.paths] or [self.topology.nodes[0].name]

    @property
    def installable(self) -> list[str]:
        """The study's BBRs for which a kernel could be installed."""
        can = all(self.surveys[node].can_boot_another for node in self.topology.ends)
        # A study that sets all its hosts up brings its own.
        can = can and not all(each.installed for each in self.request.topologies)
        return [name for name in congestion.BBRS if can and name in self.request.needs]

    @property
    def setups(self) -> dict[str, tuple[Setup, ...]]:
        """The study's own, by the need that stands for each."""
        return {need: each.installed for each in self.request.topologies for need in each.setup_needs}

    @property
    def to_agree(self) -> list[str]:
        return [*self.installable, *self.setups]

    @property
    def packaged(self) -> Programs:
        """The programs that come from the hosts' distribution. A cluster's only measure its network."""
        if not (software := self.request.software):
            return self.request.programs
        own = {name: flags for name, flags in self.request.programs.items() if name not in software.pinned}
        return own | ({"iperf3": ("--version",), "ping": ("-V",)} if self.topology.path else {})

    def queues(self, node: str) -> dict[str, str]:
        """Those that its runs need, each with words for tc to try it with."""
        ports = [port for topology in self._topologies for port in topology.ports(node)]
        necks = [port.bottleneck for port in ports if port.bottleneck]
        own = {neck.queue: tc_words(neck) for neck in necks if neck.queue not in FIFOS}
        return {
            **{name: name for name in ["netem"] * any(port.netem for port in ports) + ["htb"] * bool(necks)},
            **own,
        }

    def modules(self, node: str) -> list[str]:
        needs = (
            self.request.needs - {GPU, "reno", *self.setups} if node in self.topology.ends else frozenset()
        )
        # The probe loads whichever other BBRs there are.
        algorithms = {"bbr" if need in congestion.BBRS else need for need in needs}
        own = {
            s.module
            for each in self._topologies
            for s in each.setups
            if s.node == node and s.module and not s.module_file
        }
        return [
            *(f"sch_{queue}" for queue in self.queues(node)),
            *(f"tcp_{name}" for name in sorted(algorithms)),
            *sorted(own),
        ]

    @property
    def _topologies(self) -> list[Topology]:
        return [each for each in self.request.topologies if each.installed == self.installed]

    def _own_changes(self) -> Iterator[str]:
        topologies = self.request.topologies
        named = sorted({name for each in topologies for _, name, _ in each.sysctls})
        if named := named + ["the devices' MTU"] * any(each.mtu_bytes for each in topologies):
            yield f"During runs only, as the study asks: {', '.join(named)}."
        setups = dict.fromkeys(
            each for own in self.setups.values() for each in own if each.node in self.hosts
        )
        for each in setups:
            name = self.hosts[each.node].name
            if each.kernel:
                yield f"{name} will be REBOOTED into {', '.join(each.kernel)}, and back at the end."
                yield "That kernel and GRUB's new settings stay."
            if each.playbook:
                yield f"{each.playbook} will be run on {name}. What it changes stays."
            if each.module_file:
                yield f"{each.module_file} will be loaded on {name}, until the end."

    def changes(self) -> str:
        lines = []
        for node in self.topology.nodes:
            ports = ", ".join(f"{port.address}/24 on {port.name}" for port in self.topology.ports(node.name))
            routes = f", routes to {', '.join(subnet for subnet, _ in node.routes)}" * bool(node.routes)
            lines.append(f"  {self.hosts[node.name].name} ({node.name}): {ports}{routes}")
        ends, bbrs = ", ".join(self.hosts[node].name for node in self.topology.ends), self.installable
        kernels = [
            f"If a run needs {' or '.join(bbrs)} and their kernel lacks it, {ends} will be REBOOTED",
            "into another, and back at the end. That kernel, its build tools and GRUB's new settings stay.",
        ]
        cluster = []
        if software := self.request.software:
            cluster = [
                "A second such line lets it log in to them, to start MPI ranks.",
                f"{software.label} and MPICH will be installed in {SOFTWARE_HOME}, and stay.",
            ]
        if self.request.workspace:
            return "\n".join(
                [
                    f"On {next(iter(self.hosts.values())).name}, the study's stages will run as root.",
                    "If missing, the programs that they name and Python's build tools will be installed.",
                    f"Environments, reads and working files go into {SOFTWARE_HOME}, and stay.",
                    f"Until the stages are collected: files in {HOME}.",
                ]
            )
        return "\n".join(
            [
                "These addresses and routes will be added, and last until a reboot:",
                *lines,
                f"If missing, {', '.join([*self.packaged, 'ssh'])} and modules will be installed.",
                "During runs only: queues, offloads and forwarding on those devices, and TCP's sysctls.",
                f"Until the sweep is collected: files in {HOME}, and a line in authorized_keys that lets",
                f"{next(iter(self.hosts))} run the experiment's commands as root on the other hosts.",
                *kernels * bool(bbrs),
                *dict.fromkeys(self._own_changes()),
                *cluster,
            ]
        )

    def inspect(self) -> dict[str, Equipment]:
        def one(node: str) -> Equipment:
            devices = list(self.wiring.devices[node].values())
            return inspect(self.hosts[node], self.packaged, devices, self.queues(node))

        with ThreadPoolExecutor() as pool:
            return dict(zip(self.surveys, pool.map(one, self.surveys), strict=True))

    def refuse_unfit(self, equipment: Mapping[str, Equipment]) -> None:
        # Unless the study itself gives them different ones.
        if len(releases := sorted({self.releases[node] for node in self.senders})) > 1 and not self.installed:
            cause = f"its senders run different kernels: {' and '.join(releases)}"
            raise BadInput(cause, "Boot the same one on each.", str(self.inventory))
        for node, each in equipment.items():
            name, kernel = self.hosts[node].name, self.surveys[node].kernel
            if each.lacking_queues:
                queue = each.lacking_queues[0]
                uses = {"netem": ("delay and loss", "rtt and loss"), "htb": ("a rate", "rate")}
                use, keys = uses.get(queue, ("the study's 'queue'", ""))
                hint = f"Use a kernel with the module sch_{queue}"
                hint += (
                    f", or leave out {keys} to measure the real path."
                    if keys
                    else ", and a tc that knows it."
                )
                raise BadInput(
                    f"its kernel, Linux {kernel}, has no {queue}, which {use} would need", hint, name
                )
            for device in (d for d, has_one in each.own_queue.items() if has_one and self.queues(node)):
                cause = f"{device} has a queue that somebody set up, and it could not be put back"
                raise BadInput(cause, f"Remove it: tc qdisc del dev {device} root", name)

    def devices(self, equipment: Mapping[str, Equipment]) -> Devices:
        return {node: each.offloads for node, each in equipment.items()}

    def mtu(self) -> int:
        path = self.topology.path
        ends = [
            port
            for node in ((path.sender, path.receiver) if path else ())
            for port in self.topology.ports(node)
        ]
        return min((self.surveys[port.node].links[port.name]["mtu"] for port in ends), default=0)

    def contacts(self) -> list[dict[str, object]]:
        """How the conductor starts each node's agent."""
        agent = [f"{HOME}/python", f"{HOME}/agent.py"]
        return [
            {
                "name": node.name,
                "kernel": self.surveys[node.name].kernel,
                "argv": self._login(node.name) if number else agent,
                # On these devices alone, so that the management network gains no router.
                "set": {
                    f"/proc/sys/net/ipv4/conf/{port.name}/forwarding": "1"
                    for port in self.topology.ports(node.name)
                    if node.forwards
                },
            }
            for number, node in enumerate(self.topology.nodes)
        ]

    def known_hosts(self) -> str:
        return "".join(f"{node} {key}\n" for node, each in self.surveys.items() for key in each.host_keys)

    def _login(self, node: str) -> list[str]:
        options = {
            "BatchMode": "yes",
            "ConnectTimeout": "30",
            "IdentityFile": f"{HOME}/key",
            "IdentitiesOnly": "yes",
            "HostKeyAlias": node,
            "StrictHostKeyChecking": "yes",
            "UserKnownHostsFile": f"{HOME}/sweep/known_hosts",
            "User": resolved(self.hosts[node])["user"][0],
            "Port": self.surveys[node].port,
        }
        flags = [f"-o{name}={value}" for name, value in options.items()]
        return ["ssh", "-T", "-F", "/dev/null", *flags, self.topology.ports(node)[0].address]


def hosts_of(inventory: Path, topology: Topology) -> dict[str, Host]:
    return read_hosts(
        inventory, [n.name for n in topology.nodes], [n.name for n in topology.nodes if n.is_spare]
    )


def look_at(inventory: Path, request: Request) -> Site:
    """Nothing is changed yet."""
    topology = merged(request.topologies)
    hosts = hosts_of(inventory, topology)
    topology = within(topology, hosts)
    # One by one, since ssh may ask about each host's key.
    surveys = {node: survey(host) for node, host in hosts.items()}
    if len({each.identity for each in surveys.values()}) < len(surveys):
        raise BadInput("two of its hosts are the same machine", "Each node needs its own.", str(inventory))
    devices = {}
    for node, each in surveys.items():
        ports = topology.ports(node)
        devices[node] = {port.name: each.device_for(port.name, len(ports)) for port in ports}
        _refuse_clashes(each, list(devices[node].values()))
    return Site(inventory, request, surveys, Wiring(devices), fitted(topology, Wiring(devices)))


def _refuse_clashes(found: Survey, devices: Sequence[str]) -> None:
    if len(set(devices)) < len(devices):
        raise BadInput(f"{devices[0]} is named for two ports", "Each needs its own device.", found.host.name)
    for name, link in found.links.items() if devices else ():
        if name not in devices and any(a.get("local", "").startswith(REAL_PREFIX) for a in link["addr_info"]):
            cause = f"{name} has an address in {REAL_PREFIX}0.0/16, which the experiment uses"
            raise BadInput(cause, "Remove that address, or use other hosts.", found.host.name)
