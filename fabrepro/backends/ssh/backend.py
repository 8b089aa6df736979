"""The ssh back end: provision the hosts, leave the sweep with them, and collect it."""

from __future__ import annotations

import importlib.util
import secrets
import shlex
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from fabrepro.backends.seam import Estimate, Finding, Programs, Request
from fabrepro.backends.ssh import path
from fabrepro.backends.ssh.connection import Channel, resolved
from fabrepro.backends.ssh.holding import Held, holding
from fabrepro.backends.ssh.jobs import OVERHEAD_S, Device
from fabrepro.backends.ssh.lease import Hosts, ask
from fabrepro.backends.ssh.provision import provision
from fabrepro.backends.ssh.site import Site, look_at
from fabrepro.backends.ssh.survey import HOME
from fabrepro.errors import BadInput, Failure
from fabrepro.testbed.fit import why_impossible
from fabrepro.testbed.job import Cost, Facts, Wiring
from fabrepro.testbed.topology import Topology

__all__ = ["Ssh", "holding"]

_EXTRA = "In the checkout, `make reproduce BACKEND=ssh` installs it; elsewhere, pip install '.[ssh]'"
_SET_UP_S = 90


@dataclass(frozen=True)
class Ssh:
    inventory: Path
    site: str = ""
    name: str = "ssh"

    congestion_controls = None

    def require_support(self) -> None:
        for finding in self.examine({}):
            if not finding.ok:
                raise Failure(f"{finding.subject} is {finding.detail}", finding.way_out)

    def obstacle(self, topology: Topology) -> str:
        return ""

    def examine(self, programs: Programs) -> list[Finding]:
        found = {
            name: bool(importlib.util.find_spec(name)) for name in ("ansible", "ansible_runner", "fabric")
        }
        ways_out = dict.fromkeys(found, _EXTRA) | {"ssh": "Install OpenSSH's client."}
        found["ssh"] = bool(shutil.which("ssh"))
        return [
            Finding(name, ok, "installed" if ok else "not installed", ways_out[name])
            for name, ok in found.items()
        ]

    def estimate(self, costs: Sequence[Cost]) -> Estimate:
        return Estimate(_SET_UP_S + sum(cost.seconds + OVERHEAD_S for cost in costs), 1, 0)

    def describe(self, topologies: Sequence[Topology], costs: Sequence[Cost]) -> Sequence[tuple[str, str]]:
        nodes = ", ".join(node.name for node in topologies[0].nodes)
        return [("Back end", f"ssh, one run at a time, on the inventory's hosts {nodes}")]

    @contextmanager
    def acquire(self, request: Request) -> Iterator[Hosts]:
        site = look_at(self.inventory, request)
        first = next(iter(site.surveys.values()))
        held = _hold(site)
        with closing(Channel(first.host, first.host_keys)) as channel:
            state = ask(channel, "status") if held.is_ready else {}
            try:
                lease = self._resume(site, channel, state) if state.get("running") else None
                lease = lease or self._set_up(site, channel, held, state)
                _refuse_impossible(request, lease.facts)
            except BaseException:
                if not state.get("measured"):
                    with suppress(Failure):
                        (holding(request.folder) or held).release(force=True)
                raise
            try:
                yield lease
            except BaseException:
                _say_held(request.folder, "The hosts are still held, and go on with any runs that they have.")
                raise
            ask(channel, "stop")
            if runs := held.uncollected(ask(channel, "status")):
                _say_held(
                    request.folder, f"The hosts still have {len(runs)} finished runs that were not collected."
                )
            else:
                held.let_go()

    def _set_up(self, site: Site, channel: Channel, held: Held, state: dict[str, Any]) -> Hosts:
        request = site.request
        if state.get("stopped"):
            print(f"The sweep had stopped: {state['stopped']}", file=sys.stderr)
        if state.get("measured"):
            _refuse_other_kernels(site, state["measured"])
        print("Provisioning the hosts", file=sys.stderr)
        modules = {node: site.modules(node) for node in site.hosts}
        provision(self.inventory, site.hosts, site.topology, held.owner, request.programs, modules)
        replace(held, is_ready=True).save()
        equipment = site.inspect()
        site.refuse_unfit(equipment)
        ask(channel, "meet", nodes=site.contacts(), known_hosts=site.known_hosts())

        sender = site.topology.path.sender if site.topology.path else next(iter(site.hosts))
        details = {node: f"{each.system}, Linux {each.kernel}" for node, each in site.surveys.items()}
        if self.name == "ssh":
            settings = (resolved(host) for host in site.hosts.values())
            details["hosts"] = ", ".join(f"{s['hostname'][0]} port {s['port'][0]}" for s in settings)
        found, kernel = equipment[sender], site.surveys[sender].kernel
        facts = Facts(
            kernel, found.tools, found.congestion_controls, details, self.site or self.inventory.stem
        )
        lease = Hosts(channel, site.devices(equipment), facts)
        # Runs that wait on the hosts were made for the path as it was then measured.
        if state.get("measured"):
            wiring = Wiring(**state["measured"]["facts"]["wiring"])
        else:
            print("Measuring the unshaped path", file=sys.stderr)
            wiring = path.measure(lease, site.topology, site.wiring, site.mtu(), request.scratch)
        lease.facts = replace(
            facts, wiring=wiring, details={**details, "unshaped path": path.describe(wiring)}
        )
        print(f"Unshaped path: {path.describe(wiring)}", file=sys.stderr)
        measured = {
            "facts": asdict(lease.facts),
            "devices": [(*place, asdict(device)) for place, device in lease.devices.items()],
            "kernels": {node: each.kernel for node, each in site.surveys.items()},
            "modules": modules,
        }
        ask(channel, "keep", measured=measured)
        return lease

    def _resume(self, site: Site, channel: Channel, state: dict[str, Any]) -> Hosts | None:
        """A run is in flight, and must not be disturbed; unless the study now needs more of the hosts."""
        measured = state["measured"]
        if not measured or any(set(site.modules(n)) - set(measured["modules"][n]) for n in site.hosts):
            ask(channel, "stop")
            return None
        print("The sweep is still going on the hosts.", file=sys.stderr)
        facts = Facts(**measured["facts"] | {"wiring": Wiring(**measured["facts"]["wiring"])})
        return Hosts(
            channel, {(node, name): Device(**device) for node, name, device in measured["devices"]}, facts
        )


def _hold(site: Site) -> Held:
    folder = site.request.folder
    earlier = holding(folder)
    owner = earlier.owner if earlier else secrets.token_hex(8)
    for each in site.surveys.values():
        if each.owner not in ("", owner):
            way_out = (
                f"Finish that sweep, or `fabrepro release` its record. If that is lost, remove {HOME} there."
            )
            raise Failure("another record holds this host", way_out, each.host.name)
    first = next(iter(site.surveys.values()))
    is_elsewhere = earlier and [h.address for h in earlier.hosts] != [h.address for h in site.hosts.values()]
    if is_elsewhere and first.owner != owner:
        raise BadInput("this record still holds other hosts", "Release them first.", str(folder))
    if any(each.owner != owner for each in site.surveys.values()):
        site.request.confirm(site.changes())
    held = Held(folder, owner, tuple(site.hosts.values()), bool(earlier and earlier.is_ready and first.owner))
    held.save()
    return held


def _refuse_other_kernels(site: Site, measured: dict[str, Any]) -> None:
    for node, each in site.surveys.items():
        if each.kernel != (then := measured["kernels"][node]):
            cause = f"it ran Linux {then} when the sweep began, and now runs {each.kernel}"
            raise Failure(cause, "Boot the earlier kernel, or release the hosts.", each.host.name)


def _refuse_impossible(request: Request, facts: Facts) -> None:
    assert facts.wiring
    for topology in request.topologies:
        if cause := why_impossible(topology, facts.wiring):
            raise BadInput(cause, "Leave such cells out with --where, or use other hosts.")


def _say_held(folder: Path, what: str) -> None:
    quoted = shlex.quote(str(folder))
    how = f"The same command collects them. See also: fabrepro status {quoted}; fabrepro release {quoted}"
    print(f"{what}\n{how}", file=sys.stderr)
