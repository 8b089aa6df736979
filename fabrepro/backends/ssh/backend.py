"""Provision the hosts of an inventory, leave the sweep with them, and collect its runs."""

from __future__ import annotations

import importlib.util
import secrets
import shlex
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from fabrepro.backends import kits
from fabrepro.backends.base import Backend, BackendOptions, Diagnostic, Estimate, Request
from fabrepro.backends.ssh import host_setup
from fabrepro.backends.ssh.connection import HOME, OVERHEAD_S, ask_desk
from fabrepro.backends.ssh.lease import Hosts
from fabrepro.backends.ssh.reservation import HeldHosts, holding, note_file, record_of
from fabrepro.backends.ssh.site import Site, hosts_of, survey_site
from fabrepro.core.console import say
from fabrepro.core.errors import BadInput, Failure
from fabrepro.study.model import Study
from fabrepro.testbed import congestion
from fabrepro.testbed.graph import merged
from fabrepro.testbed.job import Cost
from fabrepro.testbed.topology import GPU, Topology

_INSTALL_HINT = "In a checkout, `make reproduce BACKEND=ssh` installs it. Elsewhere, pip install '.[ssh]'"
_SET_UP_S = 90


@dataclass(frozen=True)
class Ssh(Backend):
    inventory: Path
    # The next three are for the hosts of a FABRIC slice. They give its site, which copy of the topology the
    # hosts are, and whether the hosts outlive the sweep and so are worth booting back into their own kernel.
    site: str = ""
    copy: int = 0
    outlives: bool = True
    # These are the user's own programs, by the name of the pinned program that each replaces.
    programs: Mapping[str, str] = field(default_factory=dict)

    name = "ssh"
    is_remote = True

    @property
    def offers(self) -> frozenset[str]:
        """Return every congestion control, and GPUs if the user brings a build that can use them."""
        return congestion.ANY.union([GPU] if kits.has_user_build(self.programs) else [])

    def why_unsupported(self, topology: Topology) -> str:
        """Return why hosts cannot be given this topology's set-ups, or ""."""
        return host_setup.why_unsupported(topology)

    def require_support(self) -> None:
        """Raise Failure if a library or program that this back end needs is not installed."""
        for finding in self.examine(Request({})):
            if not finding.ok:
                raise Failure(f"{finding.subject} is {finding.detail}", finding.hint)

    def examine(self, request: Request) -> list[Diagnostic]:
        """Report whether the Python libraries and OpenSSH's client are installed."""
        libraries = ("ansible", "ansible_runner", "fabric")
        tools = [(name, bool(importlib.util.find_spec(name)), _INSTALL_HINT) for name in libraries]
        tools.append(("ssh", bool(shutil.which("ssh")), "Install OpenSSH's client."))
        return [
            Diagnostic(name, ok, "installed" if ok else "not installed", hint) for name, ok, hint in tools
        ]

    def estimate(self, costs: Sequence[Cost]) -> Estimate:
        """Estimate the time to set the hosts up and then make the runs one after another."""
        return Estimate(_SET_UP_S + sum(cost.seconds + OVERHEAD_S for cost in costs), 1, 0)

    def describe(self, request: Request) -> Sequence[tuple[str, str]]:
        """Return the lines of `fabrepro plan`, with the hosts' addresses if there is an inventory."""
        nodes = [node.name for node in merged(request.topologies).nodes]
        where = f"on a host each for {', '.join(nodes)}"
        if self.inventory != Path() and importlib.util.find_spec("ansible"):
            hosts = hosts_of(self.inventory, merged(request.topologies)).values()
            where = "on " + ", ".join(f"{host.node} ({host.address})" for host in hosts)
        how = "with Snakemake scheduling the stages" if request.workspace else "one run at a time"
        return [("Back end", f"ssh, {how}, {where}"), *kernels_line(request)]

    @contextmanager
    def acquire(self, request: Request) -> Iterator[Hosts]:
        """Hold the hosts and set them up. They stay held while they have runs that the record lacks."""
        site = survey_site(self.inventory, request)
        hosts = Hosts(site, _hold(site, self.copy), self.site, self.programs)
        with closing(hosts.channel):
            was_ready = hosts.held.is_ready
            try:
                hosts.start()
            except BaseException:
                # Hosts that an earlier command set up stay held, because they may have its runs.
                if not was_ready:
                    with suppress(Failure):
                        hosts.held.release(force=True)
                raise
            try:
                yield hosts
            except BaseException as error:
                # The fabric back end says for itself what it still holds.
                if self.site:
                    raise
                was_released = isinstance(error, BadInput) and _release_if_idle(hosts)
                if not was_released:
                    _say_held(request, "The hosts are still held, and continue with any runs that they have.")
                raise
            ask_desk(hosts.channel, "stop")
            runs = hosts.held.uncollected(ask_desk(hosts.channel, "status"))
        if runs:
            _say_held(request, f"The hosts still have {len(runs)} finished runs that were not collected.")
            return
        held = hosts.held if self.outlives else replace(hosts.held, own_releases={}, modules={})
        try:
            held.restore_and_free()
        except Failure as failure:
            # The sweep is done, and this must not cost the user its report.
            _say_held(request, f"Warning: the hosts could not be put back: {failure}")


def kernels_line(request: Request) -> list[tuple[str, str]]:
    """Return the line of `fabrepro plan` about kernels, if the study needs a BBR that Linux lacks."""
    others = " and ".join(sorted(request.needs.intersection(congestion.BBRS) - congestion.MAINLINE))
    text = f"the hosts' own, and where it lacks {others}, one that is built and booted for those cells"
    return [("Kernels", text)] if others else []


def create(options: BackendOptions, study: Study) -> Ssh:
    """Make the ssh back end for the inventory that the options name."""
    return Ssh(options.inventory or Path(), programs=options.program)


def _release_if_idle(hosts: Hosts) -> bool:
    """Release the hosts unless they have running, waiting or uncollected runs. Return whether it did."""
    with suppress(Failure):
        state = ask_desk(hosts.channel, "status")
        if not (state["running"] or state["waiting"] or hosts.held.uncollected(state)):
            hosts.held.restore_and_free()
            return True
    return False


def _hold(site: Site, copy: int) -> HeldHosts:
    """Note in the record that it holds these hosts, once the user has agreed to any new changes."""
    folder = site.request.folder
    earlier = holding(folder, copy)
    owner = earlier.owner if earlier else secrets.token_hex(8)
    for survey in site.surveys.values():
        if survey.owner not in ("", owner):
            record = shlex.quote(record_of(survey.owner) or "DIR")
            hint = (
                f"Finish that sweep, or run: fabrepro release {record}. If it is lost, remove {HOME} there."
            )
            raise Failure("another record holds this host", hint, survey.host.name)
    first = next(iter(site.surveys.values()))
    hosts = tuple(site.hosts.values())
    if earlier and not {host.address for host in earlier.hosts} <= {host.address for host in hosts}:
        if first.owner != owner:
            raise BadInput("this record still holds other hosts", "Release them first.", str(folder))
        # Hosts that are no longer needed, as after a new --where, are released with the rest.
        if not earlier.untrusted_commands():
            hosts += tuple(host for host in earlier.hosts if host.node not in site.hosts)
    agreed = set(earlier.agreed if earlier else ())
    if any(survey.owner != owner for survey in site.surveys.values()) or set(site.needing_consent) - agreed:
        site.request.confirm(site.changes())
    inventory = str(site.inventory.absolute())
    held = HeldHosts(note_file(folder, copy), owner, hosts, inventory, agreed=site.needing_consent)
    if earlier and first.owner:
        held = replace(
            held, is_ready=earlier.is_ready, own_releases=earlier.own_releases, modules=earlier.modules
        )
    return held.save()


def _say_held(request: Request, message: str) -> None:
    record = shlex.quote(str(request.folder))
    say(message)
    say(f"The same command resumes the sweep. See also: fabrepro status {record}; fabrepro release {record}")
