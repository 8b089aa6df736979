"""The fabric back end: one slice for a record, driven by the ssh back end."""

from __future__ import annotations

import json
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from fabrepro.backends.base import (
    Backend,
    BackendOptions,
    Diagnostic,
    Estimate,
    Holding,
    Lease,
    Request,
)
from fabrepro.backends.fabric import access, placement, reservation
from fabrepro.backends.fabric.account import Account, read_settings, require_settings
from fabrepro.backends.fabric.placement import Shape, lease_hours, shape_of
from fabrepro.backends.fabric.reservation import SliceNote
from fabrepro.backends.ssh import reservation as ssh
from fabrepro.backends.ssh.backend import Ssh, kernels_line
from fabrepro.backends.ssh.reservation import HELD
from fabrepro.core.console import say
from fabrepro.core.errors import BadInput, Failure, suggest
from fabrepro.study.model import OnFabric, Study
from fabrepro.testbed import congestion
from fabrepro.testbed.job import Cost, Facts, Job, Kernel, Outcome
from fabrepro.testbed.topology import Capacity, Topology


# MERGED: A slice's copies of the topology as one lease. Each is a set of SSH hosts with its own conductor.
@dataclass(frozen=True)
class Copies:
    leases: Sequence[Lease]
    # What only FABRIC knows about the machines.
    details: dict[str, str]

    @property
    def facts(self) -> Facts:
        first, *others = (lease.facts for lease in self.leases)
        paths = {
            f"unshaped path of copy {number}": facts.details["unshaped path"]
            for number, facts in enumerate(others, 2)
            if "unshaped path" in facts.details
        }
        return replace(first, details={**self.details, **first.details, **paths})

    @property
    def kernels(self) -> Sequence[Kernel]:
        return self.leases[0].kernels

    def boot(self, kernel: Kernel) -> list[Facts]:
        # One after another, so that the first builds the kernel for all.
        booted = [facts for lease in self.leases for facts in lease.boot(kernel)]
        if len(releases := sorted({facts.kernel for facts in booted})) > 1:
            cause = f"the copies of the topology run different kernels: {' and '.join(releases)}"
            raise Failure(cause, "Release the slice, and give the same command.")
        return booted

    def announce(self, jobs: Iterable[Job]) -> None:
        for lease, own in self._shared(list(jobs)):
            lease.announce(own)

    def execute(self, jobs: Sequence[Job], into: Path) -> Generator[tuple[Job, Outcome], None, None]:
        # The conductors work on their own, so collecting from them in turn holds none up.
        with ExitStack() as stack:
            each = [
                stack.enter_context(closing(lease.execute(own, into))) for lease, own in self._shared(jobs)
            ]
            while each:
                if finished := next(each[0], None):
                    yield finished
                each = each[1:] + each[:1] * bool(finished)

    def leftovers(self, into: Path) -> Iterator[tuple[Job, Outcome]]:
        for lease in self.leases:
            yield from lease.leftovers(into)

    def _shared(self, jobs: Sequence[Job]) -> list[tuple[Lease, list[Job]]]:
        return [(lease, [job for job in jobs if job.copy == n]) for n, lease in enumerate(self.leases)]


# MERGED: `status`, `ssh` and `release` for a record that holds a slice.
@dataclass(frozen=True)
class _HeldSlice:
    folder: Path
    note: SliceNote

    def untrusted_commands(self) -> str:
        """The logins are made from the user's own settings."""
        return ""

    def status(self) -> str:
        title = f"The slice {self.note.name} at {self.note.site}"
        try:
            found = reservation.look_up(Account(read_settings()), self.folder, self.note)
        except Failure as failure:
            # The nodes need only the keys, and may well answer.
            state = f"{reservation.reminder(self.folder, self.note)}\nIts state is not known: {failure}"
        else:
            if not found:
                return f"{title} is gone. `fabrepro reproduce` makes a new one for the runs that are lacking."
            until = f", and its lease ends {reservation.when(found.lease_end)}" if found.lease_end else ""
            state = f"{title} is {found.state}{until}."
        lines = [state]
        for copy, hosts in self._copies().items():
            lines += [f"Copy {copy + 1} of the topology:"] * (self.note.shape.copies > 1)
            try:
                lines.append(hosts.status())
            except Failure as failure:
                lines.append(str(failure))
        return "\n".join(lines)

    def login(self, node: str) -> list[str]:
        if node not in self.note.shape.named():
            raise BadInput(f"the slice has no node '{node}'", suggest(node, self.note.shape.named()))
        if not self.note.machines:
            raise Failure("the slice has not come up yet", "`fabrepro reproduce` waits for it.")
        access.write(read_settings(), self.folder, self.note)
        return access.login(self.folder, node)

    def release(self, force: bool) -> None:
        account = Account(read_settings())
        try:
            is_alive = reservation.look_up(account, self.folder, self.note)
        except reservation.NotListed:
            if not force:
                raise
            reservation.forget(self.folder)
            return
        # Only the nodes know of runs that would be lost. With force they are not asked, as they may be dead.
        if is_alive and not force:
            try:
                copies = self._copies().values()
                # No copy is stopped while another has runs to lose.
                for hosts in copies:
                    hosts.refuse_to_drop_runs()
                for hosts in copies:
                    hosts.stop(force=False)
            except Failure:
                forced = f"{reservation.release_command(self.folder)} --force"
                say(f"The slice is still held. To give it back whatever it holds, run: {forced}")
                raise
        reservation.give_back(account, self.folder, self.note)

    def _copies(self) -> dict[int, ssh.HeldHosts]:
        found = {n: hosts for n in range(self.note.shape.copies) if (hosts := ssh.holding(self.folder, n))}
        if not (found and self.note.machines):
            return {}
        access.write(read_settings(), self.folder, self.note)
        return {n: replace(each, hosts=access.hosts(self.folder, self.note, n)) for n, each in found.items()}


def holding(folder: Path) -> Holding | None:
    note = reservation.load_note(folder)
    return _HeldSlice(folder, note) if note else None


# A guess at how long a slice takes to boot, for `plan`.
_START_S = 300
_SSH = Ssh(Path())


@dataclass(frozen=True)
class Fabric(Backend):
    site: str | None = None
    keep: bool = False
    copies: int = 1
    asked: OnFabric = field(default_factory=OnFabric)
    programs: Mapping[str, str] = field(default_factory=dict)

    name = "fabric"
    is_remote = True
    # It asks for no GPUs.
    offers = congestion.ANY

    def capacity(self, topology: Topology) -> Capacity:
        return Capacity({vm.node: vm.cores for vm in shape_of([topology], (), self.asked).vms})

    def require_support(self) -> None:
        access.require_tools()
        _SSH.require_support()

    def examine(self, request: Request) -> list[Diagnostic]:
        return [*(each for each in _SSH.examine(request) if not each.ok), *access.findings(self.site)]

    def estimate(self, costs: Sequence[Cost]) -> Estimate:
        # The copies are set up one after another, and run side by side.
        copies, set_up_s = self._copies(costs), _SSH.estimate(()).wall_s
        return Estimate(
            _START_S + copies * set_up_s + (_SSH.estimate(costs).wall_s - set_up_s) / copies, copies, 0
        )

    def describe(self, request: Request) -> Sequence[tuple[str, str]]:
        shape, wall_s = self._shape(request), self.estimate(request.costs).wall_s
        named, totals = placement.parts(self.site, shape), shape.totals()
        sites = [*named, *["a site with room", "the nearest other with room"][len(named) : shape.sites]]
        networks = [
            " to ".join(node for node, _ in link) if len(link) == 2 else "one for all" for link in shape.links
        ]
        copies = f", in {shape.copies} copies of the topology" * (shape.copies > 1)
        size = f"{totals['cores']} cores and {totals['ram']} GB of memory"
        end = "kept afterwards" if self.keep else "given back when the sweep ends"
        return [
            ("Back end", f"fabric, one slice at {' and '.join(sites)}"),
            ("Slice", f"{len(shape.named())} node{'s' * (len(shape.named()) > 1)}, {size}{copies}"),
            ("Nodes", shape.sizes()),
            ("Image", shape.image + ", each node on another physical host" * shape.distinct_hosts),
            *[("Networks", f"{', '.join(networks)}: L2, on {shape.nic}")] * bool(networks),
            *kernels_line(request),
            ("Permissions", ", ".join(shape.permissions()) or "none beyond being in a project"),
            ("Lease", f"{lease_hours(wall_s)} h, renewed while fabrepro runs, and {end}"),
        ]

    @contextmanager
    def acquire(self, request: Request) -> Iterator[Copies]:
        folder, shape = request.folder, self._shape(request)
        site, hours = self._site_for(folder), lease_hours(self.estimate(request.costs).wall_s)
        try:
            settings = read_settings()
            require_settings(settings)
            access.require_slice_key(settings)
            account = Account(settings)
            access.require_bastion(settings)
            note = reservation.with_machines(
                account, folder, reservation.obtain(account, folder, shape, site, hours)
            )
            with reservation.kept_alive(account, folder, note), ExitStack() as stack:
                access.write(settings, folder, note)
                access.wait_for_sshd(folder, note.machines)
                each = (
                    Ssh(access.inventory(folder, n), note.site, n, self.keep, self.programs)
                    for n in range(note.shape.copies)
                )
                # The machines are the record's own, so there is nothing to ask.
                leases = [
                    stack.enter_context(hosts.acquire(replace(request, confirm=lambda changes: None)))
                    for hosts in each
                ]
                yield Copies(leases, _details(note))
            # The ssh back end goes on holding hosts that have runs which the record lacks.
            if not self.keep and not any(folder.glob(HELD)):
                _give_back_or_warn(account, folder, note)
        finally:
            if left := reservation.load_note(folder):
                say(reservation.reminder(folder, left))

    def _copies(self, costs: Sequence[Cost]) -> int:
        return max(1, min(self.copies, len(costs)))

    def _shape(self, request: Request) -> Shape:
        return shape_of(request.topologies, request.costs, self.asked, self._copies(request.costs))

    def _site_for(self, folder: Path) -> str | None:
        """A record with runs stays at its site. A mismatch is found here, before it costs a slice."""
        if not (folder / "runs").is_dir():
            return self.site
        try:
            site = str(json.loads((folder / "record.json").read_bytes())["site"])
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            cause = "this record's record.json is missing or damaged"
            raise BadInput(cause, "Restore it, or use another folder.", str(folder)) from None
        if not placement.is_at(site, self.site):
            cause = f"this record's site is {site}, not {self.site}"
            raise BadInput(cause, "Choose another folder with --out.", str(folder))
        return site


def _details(note: SliceNote) -> dict[str, str]:
    shape = note.shape
    return {
        "image": shape.image,
        "node size": shape.sizes(),
        "NIC": shape.nic,
        "copies of the topology": str(shape.copies),
        "placement": ", ".join(f"{name} on {machine.host}" for name, machine in note.machines.items()),
    }


def _give_back_or_warn(account: Account, folder: Path, note: SliceNote) -> None:
    """The sweep is done, and trouble with FABRIC must not cost the user its report."""
    try:
        reservation.give_back(account, folder, note)
    except Failure as failure:
        say(f"Warning: {failure}")


def create(options: BackendOptions, study: Study) -> Fabric:
    """Make the fabric back end for the first site that the options name."""
    site = options.site[0] if options.site else None
    return Fabric(site, options.keep, options.jobs or 1, study.fabric, options.program)
