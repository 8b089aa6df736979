"""The ssh back end: provision the hosts, leave the sweep with them, and collect it."""

from __future__ import annotations

import importlib.util
import secrets
import shlex
import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from fabrepro.backends import kits
from fabrepro.backends.base import Backend, BackendOptions, Diagnostic, Estimate, Request
from fabrepro.backends.ssh.connection import HOME, OVERHEAD_S, ask
from fabrepro.backends.ssh.lease import Hosts
from fabrepro.backends.ssh.reservation import HeldHosts, holding, note_of, record_of
from fabrepro.backends.ssh.site import Site, hosts_of, look_at
from fabrepro.core.errors import BadInput, Failure
from fabrepro.study.model import Study
from fabrepro.testbed import congestion
from fabrepro.testbed.graph import merged
from fabrepro.testbed.job import Cost
from fabrepro.testbed.topology import GPU

_EXTRA = "In the checkout, `make reproduce BACKEND=ssh` installs it; elsewhere, pip install '.[ssh]'"
_SET_UP_S = 90


@dataclass(frozen=True)
class Ssh(Backend):
    inventory: Path
    # The rest is for the hosts of a FABRIC slice: its site, which copy of the topology they are, and whether
    # they outlive the sweep and are worth booting back.
    site: str = ""
    copy: int = 0
    outlives: bool = True
    # The user's own, by the name of the pinned one.
    programs: Mapping[str, str] = field(default_factory=dict)

    name = "ssh"
    is_remote = True

    @property
    def offers(self) -> frozenset[str]:
        return congestion.ANY.union([GPU] if kits.has_own_build(self.programs) else [])

    def require_support(self) -> None:
        for finding in self.examine(Request({})):
            if not finding.ok:
                raise Failure(f"{finding.subject} is {finding.detail}", finding.hint)

    def examine(self, request: Request) -> list[Diagnostic]:
        found = {
            name: bool(importlib.util.find_spec(name)) for name in ("ansible", "ansible_runner", "fabric")
        }
        hints = dict.fromkeys(found, _EXTRA) | {"ssh": "Install OpenSSH's client."}
        found["ssh"] = bool(shutil.which("ssh"))
        return [
            Diagnostic(name, ok, "installed" if ok else "not installed", hints[name])
            for name, ok in found.items()
        ]

    def estimate(self, costs: Sequence[Cost]) -> Estimate:
        return Estimate(_SET_UP_S + sum(cost.seconds + OVERHEAD_S for cost in costs), 1, 0)

    def describe(self, request: Request) -> Sequence[tuple[str, str]]:
        nodes = [node.name for node in merged(request.topologies).nodes]
        where = f"on a host each for {', '.join(nodes)}"
        if self.inventory != Path() and importlib.util.find_spec("ansible"):
            hosts = hosts_of(self.inventory, merged(request.topologies)).values()
            where = "on " + ", ".join(f"{host.node} ({host.address})" for host in hosts)
        how = "with Snakemake scheduling the stages" if request.workspace else "one run at a time"
        return [("Back end", f"ssh, {how}, {where}"), *kernels_line(request)]

    @contextmanager
    def acquire(self, request: Request) -> Iterator[Hosts]:
        site = look_at(self.inventory, request)
        hosts = Hosts(site, _hold(site, self.copy), self.site, self.programs)
        with closing(hosts.channel):
            was_ready = hosts.held.is_ready
            try:
                hosts.start()
            except BaseException:
                # Hosts that an earlier command set up may have its runs.
                if not was_ready:
                    with suppress(Failure):
                        hosts.held.release(force=True)
                raise
            try:
                yield hosts
            except BaseException as error:
                if not self.site and not (isinstance(error, BadInput) and _let_go_if_idle(hosts)):
                    _say_held(request, "The hosts are still held, and go on with any runs that they have.")
                raise
            ask(hosts.channel, "stop")
            runs = hosts.held.uncollected(ask(hosts.channel, "status"))
        if runs:
            _say_held(request, f"The hosts still have {len(runs)} finished runs that were not collected.")
            return
        try:
            (hosts.held if self.outlives else replace(hosts.held, own_releases={}, modules={})).let_go()
        except Failure as failure:
            # The sweep is done, and this must not cost the user its report.
            _say_held(request, f"Warning: the hosts could not be put back: {failure}")


def _let_go_if_idle(hosts: Hosts) -> bool:
    with suppress(Failure):
        state = ask(hosts.channel, "status")
        if not (state["running"] or state["waiting"] or hosts.held.uncollected(state)):
            hosts.held.let_go()
            return True
    return False


def kernels_line(request: Request) -> list[tuple[str, str]]:
    others = " and ".join(sorted(request.needs.intersection(congestion.BBRS) - congestion.MAINLINE))
    text = f"the hosts' own, and where it lacks {others}, one that is built and booted for those cells"
    return [("Kernels", text)] * bool(others)


def _hold(site: Site, copy: int) -> HeldHosts:
    folder = site.request.folder
    earlier = holding(folder, copy)
    owner = earlier.owner if earlier else secrets.token_hex(8)
    for each in site.surveys.values():
        if each.owner not in ("", owner):
            record = shlex.quote(record_of(each.owner)) if record_of(each.owner) else "DIR"
            hint = (
                f"Finish that sweep, or run: fabrepro release {record}. If it is lost, remove {HOME} there."
            )
            raise Failure("another record holds this host", hint, each.host.name)
    first, hosts = next(iter(site.surveys.values())), tuple(site.hosts.values())
    if earlier and not {host.address for host in earlier.hosts} <= {host.address for host in hosts}:
        if first.owner != owner:
            raise BadInput("this record still holds other hosts", "Release them first.", str(folder))
        # Such as those of an experiment that --where now leaves out. They are released with the rest.
        hosts += tuple(
            host for host in earlier.hosts if host.node not in site.hosts and not earlier.untrusted_commands()
        )
    agreed = set(earlier.agreed if earlier else ())
    if any(each.owner != owner for each in site.surveys.values()) or not agreed >= set(site.to_agree):
        site.request.confirm(site.changes())
    held = HeldHosts(
        note_of(folder, copy), owner, hosts, str(site.inventory.absolute()), agreed=site.to_agree
    )
    if earlier and first.owner:
        held = replace(
            held, is_ready=earlier.is_ready, own_releases=earlier.own_releases, modules=earlier.modules
        )
    return held.save()


def _say_held(request: Request, what: str) -> None:
    quoted = shlex.quote(str(request.folder))
    how = (
        f"The same command goes on from there. See also: fabrepro status {quoted}; fabrepro release {quoted}"
    )
    print(f"{what}\n{how}", file=sys.stderr)


def create(options: BackendOptions, study: Study) -> Ssh:
    """Make the ssh back end for the inventory that the options name."""
    return Ssh(options.inventory or Path(), programs=options.program)
