"""Hosts that are set up for a sweep, on their own kernel or on one that the study needs."""

from __future__ import annotations

from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from pydantic import BaseModel

from fabrepro.backends.ssh import host_setup
from fabrepro.backends.ssh.connection import Channel, Devices, Queue, ask, decode, resolved
from fabrepro.backends.ssh.provision import give_files, provision
from fabrepro.backends.ssh.reservation import HeldHosts
from fabrepro.backends.ssh.site import Site, look_at
from fabrepro.core.console import say
from fabrepro.core.downloads import sha256_of
from fabrepro.core.errors import BadInput, Failure
from fabrepro.testbed import congestion
from fabrepro.testbed.job import Facts, Job, Kernel, Outcome
from fabrepro.testbed.real_hosts import why_impossible


class Measured(BaseModel):
    """The last set-up. It stays with the conductor, whose waiting jobs were made for it."""

    kernel: str
    facts: Facts
    own_facts: Facts
    # Each by node.
    releases: dict[str, str]
    modules: dict[str, list[str]]
    devices: Devices
    # The study's files and the user's programs, as the cluster was given them.
    given: dict[str, str] = {}
    # Of the study's own set-up, while the hosts have it whole.
    fingerprint: list[str] = []


@dataclass
class Hosts:
    site: Site
    held: HeldHosts
    # The site's name in the record. Without one it is the inventory's, and the hosts' addresses are noted.
    label: str
    programs: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        first = next(iter(self.site.surveys.values()))
        self.channel = Channel(first.host, first.host_keys)
        self.measured: Measured | None = None
        self._queue: Queue | None = None

    def start(self) -> None:
        host_setup.refuse_impossible(self.site)
        state = ask(self.channel, "status") if self.held.is_ready else {}
        self.measured = Measured.model_validate(state["measured"]) if state.get("measured") else None
        if self.measured:
            self.site = replace(self.site, installed=self.site.setups.get(self.measured.kernel, ()))
        if state.get("stopped"):
            say(f"The sweep had stopped: {state['stopped']}")
        is_as_given = self.measured and self.measured.given == self._given()
        if (
            self.measured
            and (state.get("running") or (self._has_set_up() and not state.get("stopped")))
            and is_as_given
            and self._has_modules(self.measured.modules)
        ):
            say(
                "The sweep is still going on the hosts."
                if state["running"]
                else "The hosts are still set up."
            )
            self._queue = Queue(self.channel, self.measured.devices)
        elif not (self.measured and (self.held.own_releases or self.held.modules)):
            self._refuse_other_releases()
            self.site = replace(self.site, installed=())
            self._set_up(host_setup.OWN)
        # Otherwise they are on another kernel, or on the way to one, and `boot` sets them up.
        self._refuse_impossible(self.facts)

    @property
    def facts(self) -> Facts:
        assert self.measured
        return self.measured.own_facts

    @property
    def kernels(self) -> list[Kernel]:
        assert self.measured
        on_offer = host_setup.on_offer(self.site, self.facts)
        return [replace(each, is_running=each.name == self.measured.kernel) for each in on_offer]

    def boot(self, kernel: Kernel) -> list[Facts]:
        assert self.measured
        if not (self._queue and self.measured.kernel == kernel.name):
            ask(self.channel, "stop")
            self._queue = None
            if self.measured.fingerprint:
                self._keep(self.measured.model_copy(update={"fingerprint": []}))
            self.channel.close()
            installed = self.site.setups.get(kernel.name, ())
            # One BBR's kernel can follow another's. A study's own set-up starts from the hosts' own.
            if kernel.name not in congestion.BBRS or self.measured.kernel not in (
                host_setup.OWN,
                *congestion.BBRS,
            ):
                self.held = self.held.boot_own()
            if installed:
                self.site = look_at(self.site.inventory, self.site.request)
                self.held = host_setup.noted(self.held, self.site, installed)
                host_setup.install_setups(self.site, installed)
            elif kernel.name != host_setup.OWN:
                # First the note, so that whatever happens next, the record knows the way back.
                found = (
                    self.site if self.held.own_releases else look_at(self.site.inventory, self.site.request)
                )
                own = {node: found.releases[node] for node in found.topology.ends}
                self.held = replace(self.held, own_releases={**own, **self.held.own_releases}).save()
                host_setup.install_kernel(self.site, kernel.name)
            self.site = replace(look_at(self.site.inventory, self.site.request), installed=installed)
            self._set_up(kernel.name)
        host_setup.require(kernel, self.measured.facts)
        self._refuse_impossible(self.measured.facts)
        return [self.measured.facts]

    def announce(self, jobs: Iterable[Job]) -> None:
        assert self._queue
        self._queue.announce(jobs)

    def execute(self, jobs: Sequence[Job], into: Path) -> Generator[tuple[Job, Outcome], None, None]:
        assert self._queue
        return self._queue.execute(jobs, into)

    def leftovers(self, into: Path) -> Iterator[tuple[Job, Outcome]]:
        assert self.measured
        ask(self.channel, "stop")
        asked = ask(self.channel, "recall", keys=self.held.uncollected(ask(self.channel, "status")))
        return Queue(self.channel, self.measured.devices).collect(list(map(decode, asked)), into)

    def _set_up(self, kernel: str) -> None:
        site, earlier = self.site, self.measured
        if self.held.is_ready:
            ask(self.channel, "stop")
        say("Provisioning the hosts")
        modules = {node: site.modules(node) for node in site.hosts}
        provision(site.inventory, site.hosts, site.topology, self.held.owner, site.packaged, modules)
        self.held = replace(self.held, is_ready=True).save()
        equipment = site.inspect()
        site.refuse_unfit(equipment)
        ask(self.channel, "meet", nodes=site.contacts(), known_hosts=site.known_hosts())
        queue = Queue(self.channel, site.devices(equipment))

        # Runs that wait on the hosts were made for the path as it was then measured.
        wiring = earlier.facts.wiring if earlier and earlier.releases == site.releases else None
        if not wiring or not {each.sender for each in site.topology.paths} <= wiring.base_rtts_s.keys():
            wiring = host_setup.measure(queue, site.topology, site.wiring, site.mtu(), site.request.scratch)
        wiring = replace(wiring, devices=site.wiring.devices)
        details = {
            node: f"{each.system}, found on Linux {each.kernel}" for node, each in site.surveys.items()
        }
        if not self.label:
            settings = ((node, resolved(host)) for node, host in site.hosts.items())
            details["hosts"] = ", ".join(
                f"{node} at {s['hostname'][0]} port {s['port'][0]}" for node, s in settings
            )
        if site.topology.path:
            details["unshaped path"] = host_setup.describe(wiring)
            say(f"Unshaped path: {details['unshaped path']}")
        found = equipment[site.senders[0]]
        # A study may give its ends different kernels, and each run checks its own senders.
        ends = [equipment[node].evidence for node in site.topology.ends if site.installed]
        facts = Facts(
            congestion.merged(found.evidence, ends),
            found.tools,
            details,
            self.label or site.inventory.stem,
            wiring,
        )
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
        ask(self.channel, "keep", measured=measured.model_dump(mode="json"))
        self.measured = measured

    def _has_set_up(self) -> bool:
        """Then finished runs are collected without two more reboots, or a second run of a playbook."""
        found = host_setup.fingerprint(self.site)
        return bool(found and self.measured and found == self.measured.fingerprint)

    def _given(self) -> dict[str, str]:
        files = self.site.request.files.items()
        return {
            **{f"./{name}": sha256_of(path) for name, path in files},
            **self.programs,
            **({"workspace": asked.identity} if (asked := self.site.request.workspace) else {}),
        }

    def _has_modules(self, loaded: Mapping[str, Sequence[str]]) -> bool:
        """A run in flight is disturbed only where the study now needs more of the hosts."""
        return all(
            node in loaded and set(self.site.modules(node)) <= set(loaded[node]) for node in self.site.hosts
        )

    def _refuse_other_releases(self) -> None:
        for node, each in self.site.surveys.items():
            if self.measured and each.kernel != (then := self.measured.releases.get(node, each.kernel)):
                cause = f"it ran Linux {then} when the sweep began, and now runs {each.kernel}"
                raise Failure(cause, "Boot the earlier kernel, or release the hosts.", each.host.name)

    def _refuse_impossible(self, facts: Facts) -> None:
        assert facts.wiring
        for topology in self.site.request.topologies:
            if cause := why_impossible(topology, facts.wiring):
                raise BadInput(cause, "Leave such cells out with --where, or use other hosts.")
