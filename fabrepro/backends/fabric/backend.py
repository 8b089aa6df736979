"""Run a record's sweep on one FABRIC slice, and serve `status`, `ssh` and `release` while it is held."""

from __future__ import annotations

import json
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from fabrepro.backends.base import Backend, BackendOptions, Diagnostic, Estimate, Holding, Lease, Request
from fabrepro.backends.fabric import access, placement, reservation
from fabrepro.backends.fabric.account import Account, read_settings, require_settings
from fabrepro.backends.fabric.placement import Shape, lease_hours, shape_of
from fabrepro.backends.fabric.reservation import SliceNote
from fabrepro.backends.ssh import host_setup
from fabrepro.backends.ssh.backend import Ssh, kernels_line
from fabrepro.backends.ssh.reservation import HELD, HeldHosts
from fabrepro.backends.ssh.reservation import holding as held_hosts
from fabrepro.core.console import say
from fabrepro.core.errors import BadInput, Failure, suggest
from fabrepro.core.text import count
from fabrepro.study.model import OnFabric, Study
from fabrepro.testbed import congestion
from fabrepro.testbed.job import Cost, Facts, Job, Kernel, Outcome
from fabrepro.testbed.topology import Capacity, Topology

# This is a guess at how long a slice takes to boot, for `plan`.
_START_S = 300
_SSH = Ssh(Path())


@dataclass(frozen=True)
class _Copies:
    """This lease joins a slice's copies of the topology. Each has its own SSH hosts and conductor."""

    leases: Sequence[Lease]
    # These are the facts about the machines that only FABRIC knows.
    details: dict[str, str]

    @property
    def facts(self) -> Facts:
        """Return the first copy's facts, with FABRIC's details and the other copies' unshaped paths."""
        first, *others = (lease.facts for lease in self.leases)
        paths = {
            f"unshaped path of copy {number}": facts.details["unshaped path"]
            for number, facts in enumerate(others, 2)
            if "unshaped path" in facts.details
        }
        return replace(first, details={**self.details, **first.details, **paths})

    @property
    def kernels(self) -> Sequence[Kernel]:
        """Return the first copy's kernels, since all copies are alike."""
        return self.leases[0].kernels

    def boot(self, kernel: Kernel) -> list[Facts]:
        """Boot every copy into the kernel, and raise Failure if their releases then differ."""
        # The copies boot one after another, so that the first builds the kernel for all.
        booted = [facts for lease in self.leases for facts in lease.boot(kernel)]
        releases = sorted({facts.kernel for facts in booted})
        if len(releases) > 1:
            cause = f"the copies of the topology run different kernels: {' and '.join(releases)}"
            raise Failure(cause, "Release the slice, and give the same command.")
        return booted

    def announce(self, jobs: Iterable[Job]) -> None:
        """Give each copy the jobs that were planned for it."""
        for lease, share in self._jobs_by_copy(list(jobs)):
            lease.announce(share)

    def execute(self, jobs: Sequence[Job], into: Path) -> Generator[tuple[Job, Outcome], None, None]:
        """Yield finished jobs from the copies in turn. That delays none, since each conductor works alone."""
        with ExitStack() as stack:
            shares = self._jobs_by_copy(jobs)
            streams = [stack.enter_context(closing(lease.execute(share, into))) for lease, share in shares]
            while streams:
                stream = streams.pop(0)
                if finished := next(stream, None):
                    yield finished
                    streams.append(stream)

    def leftovers(self, into: Path) -> Iterator[tuple[Job, Outcome]]:
        """Stop each copy, and yield its finished jobs that the record still lacks."""
        for lease in self.leases:
            yield from lease.leftovers(into)

    def _jobs_by_copy(self, jobs: Sequence[Job]) -> list[tuple[Lease, list[Job]]]:
        return [(lease, [job for job in jobs if job.copy == n]) for n, lease in enumerate(self.leases)]


@dataclass(frozen=True)
class _HeldSlice:
    folder: Path
    note: SliceNote

    def untrusted_commands(self) -> str:
        """Return "", because the logins are made from the user's own settings and not from the record."""
        return ""

    def status(self) -> str:
        """Return the state of the slice and its lease, and how far each copy's sweep is."""
        title = f"The slice {self.note.name} at {self.note.site}"
        try:
            slice_ = reservation.look_up(Account(read_settings()), self.folder, self.note)
        except Failure as failure:
            # The nodes need only the keys, and may well answer.
            state = f"{reservation.reminder(self.folder, self.note)}\nIts state is not known: {failure}"
        else:
            if not slice_:
                return f"{title} is gone. `fabrepro reproduce` makes a new one for the runs that are lacking."
            until = (
                f", and its lease ends {reservation.local_time(slice_.lease_end)}" if slice_.lease_end else ""
            )
            state = f"{title} is {slice_.state}{until}."
        lines = [state]
        for copy, hosts in self._copies().items():
            if self.note.shape.copies > 1:
                lines.append(f"Copy {copy + 1} of the topology:")
            try:
                lines.append(hosts.status())
            except Failure as failure:
                lines.append(str(failure))
        return "\n".join(lines)

    def login(self, node: str) -> list[str]:
        """Return the command that opens a shell on one of the slice's nodes."""
        if node not in self.note.shape.named():
            raise BadInput(f"the slice has no node '{node}'", suggest(node, self.note.shape.named()))
        if not self.note.machines:
            raise Failure("the slice has not come up yet", "`fabrepro reproduce` waits for it.")
        access.write(read_settings(), self.folder, self.note)
        return access.login(self.folder, node)

    def release(self, force: bool) -> None:
        """Delete the slice. Without `force`, refuse to drop finished runs that the record lacks."""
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
                say(f"The slice is still held. To give it back even if runs are lost, run: {forced}")
                raise
        reservation.give_back(account, self.folder, self.note)

    def _copies(self) -> dict[int, HeldHosts]:
        """Return the held hosts of each copy, with logins that are made anew from the user's settings."""
        copies = {}
        for copy in range(self.note.shape.copies):
            held = held_hosts(self.folder, copy)
            if held and self.note.machines:
                copies[copy] = replace(held, hosts=access.hosts(self.folder, self.note, copy))
        if copies:
            access.write(read_settings(), self.folder, self.note)
        return copies


@dataclass(frozen=True)
class Fabric(Backend):
    site: str | None = None
    keep: bool = False
    copies: int = 1
    asked: OnFabric = field(default_factory=OnFabric)
    programs: Mapping[str, str] = field(default_factory=dict)

    name = "fabric"
    is_remote = True
    # This back end asks FABRIC for no GPUs.
    offers = congestion.ANY

    def capacity(self, topology: Topology) -> Capacity:
        """Return the cores that the slice's nodes would have for a topology."""
        return Capacity({vm.node: vm.cores for vm in shape_of([topology], (), self.asked).vms})

    def why_unsupported(self, topology: Topology) -> str:
        """Return why hosts cannot be given this topology's set-ups, or ""."""
        return host_setup.why_unsupported(topology)

    def require_support(self) -> None:
        """Raise Failure unless FABlib and all that the ssh back end needs are installed."""
        access.require_tools()
        _SSH.require_support()

    def examine(self, request: Request) -> list[Diagnostic]:
        """Return whatever the ssh back end lacks, and then the checks of the FABRIC account."""
        return [*(line for line in _SSH.examine(request) if not line.ok), *access.findings(self.site)]

    def estimate(self, costs: Sequence[Cost]) -> Estimate:
        """Estimate the time, given that the copies are set up one after another and run side by side."""
        copies = self._copies(costs)
        set_up_s = _SSH.estimate(()).wall_s
        runs_s = _SSH.estimate(costs).wall_s - set_up_s
        return Estimate(_START_S + copies * set_up_s + runs_s / copies, copies, 0)

    def describe(self, request: Request) -> Sequence[tuple[str, str]]:
        """Return the lines of `fabrepro plan` about the slice. This needs no account."""
        shape = self._shape(request)
        sites = placement.named_sites(self.site, shape)
        sites += ["a site with room", "the nearest other with room"][len(sites) : shape.sites]
        networks = [
            " to ".join(node for node, _ in link) if len(link) == 2 else "one for all" for link in shape.links
        ]
        copies = f", in {shape.copies} copies of the topology" if shape.copies > 1 else ""
        size = f"{shape.totals()['cores']} cores and {shape.totals()['ram']} GB of memory"
        hours = lease_hours(self.estimate(request.costs).wall_s)
        end = "kept afterwards" if self.keep else "given back when the sweep ends"
        return [
            ("Back end", f"fabric, one slice at {' and '.join(sites)}"),
            ("Slice", f"{count(len(shape.named()), 'node')}, {size}{copies}"),
            ("Nodes", shape.sizes()),
            ("Image", shape.image + (", each node on another physical host" if shape.distinct_hosts else "")),
            *([("Networks", f"{', '.join(networks)}: L2, on {shape.nic}")] if networks else []),
            *kernels_line(request),
            ("Permissions", ", ".join(shape.permissions()) or "none beyond being in a project"),
            ("Lease", f"{hours} h, renewed while fabrepro runs, and {end}"),
        ]

    @contextmanager
    def acquire(self, request: Request) -> Iterator[_Copies]:
        """Make or resume the record's slice. Give it back after a complete sweep, unless it is to be kept."""
        folder = request.folder
        shape = self._shape(request)
        site = self._site_for(folder)
        hours = lease_hours(self.estimate(request.costs).wall_s)
        try:
            settings = read_settings()
            require_settings(settings)
            access.require_slice_key(settings)
            account = Account(settings)
            access.require_bastion(settings)
            note = reservation.obtain(account, folder, shape, site, hours)
            note = reservation.with_machines(account, folder, note)
            with reservation.kept_alive(account, folder, note), ExitStack() as stack:
                access.write(settings, folder, note)
                access.wait_for_sshd(folder, note.machines)
                # The machines are the record's own, so changing them needs no consent.
                agreed = replace(request, confirm=lambda changes: None)
                leases = []
                for copy in range(note.shape.copies):
                    ssh = Ssh(access.inventory(folder, copy), note.site, copy, self.keep, self.programs)
                    leases.append(stack.enter_context(ssh.acquire(agreed)))
                yield _Copies(leases, _details(note))
            # The ssh back end keeps its note while the hosts have runs that the record lacks.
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
        """Return the site to use. A record with runs stays at its site, and any other is refused early."""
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


def holding(folder: Path) -> Holding | None:
    """Return the slice that a record holds, or None."""
    note = reservation.load_note(folder)
    return _HeldSlice(folder, note) if note else None


def create(options: BackendOptions, study: Study) -> Fabric:
    """Make the fabric back end for the first site that the options name."""
    site = options.site[0] if options.site else None
    return Fabric(site, options.keep, options.jobs or 1, study.fabric, options.program)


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
    """Give the slice back. A failure is only a warning, so that the finished sweep still gets its report."""
    try:
        reservation.give_back(account, folder, note)
    except Failure as failure:
        say(f"Warning: {failure}")
