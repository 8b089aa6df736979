"""Set hosts up for a sweep, on their own kernel or on one that the study needs, and run jobs on them."""

from __future__ import annotations

from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from fabrepro.backends.ssh import host_setup
from fabrepro.backends.ssh.connection import Channel, Devices, Queue, ask_desk, decode_job, ssh_settings
from fabrepro.backends.ssh.provision import give_files, provision
from fabrepro.backends.ssh.reservation import HeldHosts
from fabrepro.backends.ssh.site import Site, survey_site
from fabrepro.core.console import say
from fabrepro.core.downloads import sha256_of
from fabrepro.core.errors import BadInput, Failure
from fabrepro.testbed import congestion
from fabrepro.testbed.job import Facts, Job, Kernel, Outcome
from fabrepro.testbed.real_hosts import why_impossible


class Measured(BaseModel):
    """This describes the last set-up. The conductor keeps it, because its waiting jobs were made for it."""

    kernel: str
    facts: Facts
    own_facts: Facts
    # The next three are by node.
    releases: dict[str, str]
    modules: dict[str, list[str]]
    devices: Devices
    # This identifies the study's files and the user's programs that the hosts were given.
    given: dict[str, str] = {}
    # This identifies the study's own set-up. It is empty unless the hosts have all of that set-up.
    fingerprint: list[str] = []


@dataclass
class Hosts:
    """This is the ssh back end's Lease."""

    site: Site
    held: HeldHosts
    # This names the site in the record. If it is empty, the inventory's name and addresses are recorded.
    label: str
    programs: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        first = next(iter(self.site.surveys.values()))
        self.channel = Channel(first.host, first.host_keys)
        self.measured: Measured | None = None
        self._queue: Queue | None = None

    def start(self) -> None:
        """Resume the sweep that the hosts have, or else set them up on their own kernel."""
        host_setup.refuse_unbootable(self.site)
        state = ask_desk(self.channel, "status") if self.held.is_ready else {}
        if state.get("measured"):
            self.measured = Measured.model_validate(state["measured"])
            self.site = replace(self.site, installed=self.site.setups.get(self.measured.kernel, ()))
        if state.get("stopped"):
            say(f"The sweep had stopped: {state['stopped']}")
        if self.measured and self._can_resume(self.measured, state):
            if state["running"]:
                say("The sweep is still going on the hosts.")
            else:
                say("The hosts are still set up.")
            self._queue = Queue(self.channel, self.measured.devices)
        elif not (self.measured and (self.held.own_releases or self.held.modules)):
            self._refuse_other_releases()
            self.site = replace(self.site, installed=())
            self._set_up(host_setup.OWN)
        # Otherwise the hosts are on another kernel, or on the way to one, and `boot` sets them up.
        self._refuse_impossible(self.facts)

    @property
    def facts(self) -> Facts:
        """Return what was found on the hosts while they ran their own kernel."""
        assert self.measured
        return self.measured.own_facts

    @property
    def kernels(self) -> list[Kernel]:
        """Return the kernels that jobs can run on, with the running one marked."""
        assert self.measured
        kernels = host_setup.kernels_on_offer(self.site, self.facts)
        return [replace(kernel, is_running=kernel.name == self.measured.kernel) for kernel in kernels]

    def boot(self, kernel: Kernel) -> list[Facts]:
        """Boot the hosts into a kernel and set them up, unless that is done already. Return its facts."""
        assert self.measured
        if not (self._queue and self.measured.kernel == kernel.name):
            ask_desk(self.channel, "stop")
            self._queue = None
            if self.measured.fingerprint:
                self._keep(self.measured.model_copy(update={"fingerprint": []}))
            self.channel.close()
            installed = self.site.setups.get(kernel.name, ())
            # One BBR's kernel can follow another's. Every other change starts from the hosts' own kernel.
            has_study_setup = self.measured.kernel not in (host_setup.OWN, *congestion.BBRS)
            if kernel.name not in congestion.BBRS or has_study_setup:
                self.held = self.held.boot_own()
            if installed:
                self.site = self._survey()
                self.held = host_setup.note_way_back(self.held, self.site, installed)
                host_setup.install_setups(self.site, installed)
            elif kernel.name != host_setup.OWN:
                # The note is saved first, so that the record knows the way back whatever happens next.
                site = self.site if self.held.own_releases else self._survey()
                own = {node: site.releases[node] for node in site.topology.ends}
                self.held = replace(self.held, own_releases={**own, **self.held.own_releases}).save()
                host_setup.install_kernel(self.site, kernel.name)
            self.site = replace(self._survey(), installed=installed)
            self._set_up(kernel.name)
        self._refuse_impossible(self.measured.facts)
        return [self.measured.facts]

    def announce(self, jobs: Iterable[Job]) -> None:
        """Give the conductor all the jobs that are still wanted, so that it can work unattended."""
        assert self._queue
        self._queue.announce(jobs)

    def execute(self, jobs: Sequence[Job], into: Path) -> Generator[tuple[Job, Outcome], None, None]:
        """Run these jobs next, and yield each once its files are in `into`."""
        assert self._queue
        return self._queue.execute(jobs, into)

    def leftovers(self, into: Path) -> Iterator[tuple[Job, Outcome]]:
        """Stop the conductor, and yield the finished jobs that the record still lacks."""
        assert self.measured
        ask_desk(self.channel, "stop")
        asked = ask_desk(self.channel, "recall", keys=self.held.uncollected(ask_desk(self.channel, "status")))
        return Queue(self.channel, self.measured.devices).collect(list(map(decode_job, asked)), into)

    def _set_up(self, kernel: str) -> None:
        """Provision and measure the hosts on the running kernel, and store the result with the conductor."""
        site = self.site
        earlier = self.measured
        if self.held.is_ready:
            ask_desk(self.channel, "stop")
        say("Provisioning the hosts")
        modules = {node: site.modules(node) for node in site.hosts}
        provision(site.inventory, site.hosts, site.topology, self.held.owner, site.packaged, modules)
        self.held = replace(self.held, is_ready=True).save()
        equipment = site.inspect()
        site.refuse_unfit(equipment)
        ask_desk(self.channel, "meet", nodes=site.contacts(), known_hosts=site.known_hosts())
        queue = Queue(self.channel, {node: equipment[node].offloads for node in equipment})

        # Runs that wait on the hosts were made for the path as it was then measured.
        wiring = earlier.facts.wiring if earlier and earlier.releases == site.releases else None
        if not wiring or not {path.sender for path in site.topology.paths} <= wiring.base_rtts_s.keys():
            wiring = host_setup.measure_path(
                queue, site.topology, site.wiring, site.mtu(), site.request.scratch
            )
        wiring = replace(wiring, devices=site.wiring.devices)
        details = {
            node: f"{survey.system}, found on Linux {survey.kernel}" for node, survey in site.surveys.items()
        }
        if not self.label:
            logins = {node: ssh_settings(host) for node, host in site.hosts.items()}
            places = [f"{node} at {ssh['hostname'][0]} port {ssh['port'][0]}" for node, ssh in logins.items()]
            details["hosts"] = ", ".join(places)
        if site.topology.path:
            details["unshaped path"] = host_setup.describe_path(wiring)
            say(f"Unshaped path: {details['unshaped path']}")
        sender = equipment[site.senders[0]]
        # A study may give its ends different kernels, and each run checks its own senders.
        ends = [equipment[node].evidence for node in site.topology.ends] if site.installed else []
        label = self.label or site.inventory.stem
        facts = Facts(congestion.merged(sender.evidence, ends), sender.tools, details, label, wiring)
        if software := site.request.software:
            say("Setting up the MPI cluster")
            host_setup.set_up_mpi(site, software, self.programs)
            facts = host_setup.with_machines(site, software, facts, self.programs)
        elif not site.request.workspace:
            give_files(site.inventory, [host.name for host in site.hosts.values()], site.request.files)
        if site.request.workspace:
            say("Making the pipeline's environments")
            facts = host_setup.set_up_pipeline(site, site.request.workspace, facts)
        measured = Measured(
            given=self._given(),
            fingerprint=host_setup.fingerprint(site),
            kernel=kernel,
            facts=facts,
            own_facts=earlier.own_facts if earlier and kernel != host_setup.OWN else facts,
            releases=site.releases,
            modules=modules,
            devices=queue.devices,
        )
        self._keep(measured)
        self._queue = queue

    def _keep(self, measured: Measured) -> None:
        ask_desk(self.channel, "keep", measured=measured.model_dump(mode="json"))
        self.measured = measured

    def _survey(self) -> Site:
        return survey_site(self.site.inventory, self.site.request)

    def _can_resume(self, measured: Measured, state: Mapping[str, Any]) -> bool:
        """Return whether the hosts can continue as they are, so that a run in progress is not disturbed."""
        if measured.given != self._given():
            return False
        for node in self.site.hosts:
            loaded = measured.modules.get(node)
            if loaded is None or not set(self.site.modules(node)) <= set(loaded):
                return False
        # If the study's own set-up is intact, finished runs are collected without more reboots or playbooks.
        fingerprint = host_setup.fingerprint(self.site)
        is_intact = bool(fingerprint) and fingerprint == measured.fingerprint
        return bool(state.get("running")) or (is_intact and not state.get("stopped"))

    def _given(self) -> dict[str, str]:
        """Return what identifies the files, programs and workspace that the hosts are to have."""
        given = {f"./{name}": sha256_of(path) for name, path in self.site.request.files.items()}
        given.update(self.programs)
        if workspace := self.site.request.workspace:
            given["workspace"] = workspace.identity
        return given

    def _refuse_other_releases(self) -> None:
        earlier = self.measured.releases if self.measured else {}
        for node, release in self.site.releases.items():
            if node in earlier and release != earlier[node]:
                cause = f"it ran Linux {earlier[node]} when the sweep began, and now runs {release}"
                hint = "Boot the earlier kernel, or release the hosts."
                raise Failure(cause, hint, self.site.hosts[node].name)

    def _refuse_impossible(self, facts: Facts) -> None:
        assert facts.wiring
        for topology in self.site.request.topologies:
            if cause := why_impossible(topology, facts.wiring):
                raise BadInput(cause, "Leave such cells out with --where, or use other hosts.")
