"""The fabric back end: one slice for a record, driven by the ssh back end."""

from __future__ import annotations

import json
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from fabrepro.backends.fabric import access, doctor, held, slices
from fabrepro.backends.fabric.account import Account, read_settings, require_settings
from fabrepro.backends.fabric.held import Held
from fabrepro.backends.fabric.shape import IMAGE, NIC, lease_hours, shape_of
from fabrepro.backends.seam import Estimate, Finding, Holding, Lease, Programs, Request
from fabrepro.backends.ssh import backend as ssh
from fabrepro.errors import BadInput, Failure, suggest
from fabrepro.testbed.job import Cost, Facts, Job, Outcome
from fabrepro.testbed.topology import Topology

# A guess at how long a slice takes to boot, for `plan`.
_START_S = 300


@dataclass(frozen=True)
class Fabric:
    site: str | None = None
    keep: bool = False

    name = "fabric"
    congestion_controls = None

    def require_support(self) -> None:
        doctor.require_tools()
        self._ssh(Path(), "").require_support()

    def obstacle(self, topology: Topology) -> str:
        return self._ssh(Path(), "").obstacle(topology)

    def examine(self, programs: Programs) -> list[Finding]:
        lacking = [each for each in self._ssh(Path(), "").examine(programs) if not each.ok]
        return [*lacking, *doctor.findings(self.site)]

    def estimate(self, costs: Sequence[Cost]) -> Estimate:
        sweep = self._ssh(Path(), "").estimate(costs)
        return replace(sweep, wall_s=sweep.wall_s + _START_S)

    def describe(self, topologies: Sequence[Topology], costs: Sequence[Cost]) -> Sequence[tuple[str, str]]:
        shape, wall_s = shape_of(topologies, costs), self.estimate(costs).wall_s
        end = "kept afterwards" if self.keep else "given back when the sweep ends"
        return [
            ("Back end", f"fabric, one slice at {self.site or 'a site with room'}"),
            ("Nodes", f"{', '.join(shape.nodes)}: each {IMAGE} with {shape.size()}"),
            ("Networks", ", ".join(f"{a} to {b}" for (a, _), (b, _) in shape.links) + f": L2, on {NIC}"),
            ("Permissions", ", ".join(shape.permissions()) or "none beyond being in a project"),
            ("Lease", f"{lease_hours(wall_s)} h, renewed while fabrepro runs, and {end}"),
        ]

    @contextmanager
    def acquire(self, request: Request) -> Iterator[Lease]:
        folder, shape = request.folder, shape_of(request.topologies, request.costs)
        site, hours = self._site_for(folder), lease_hours(self.estimate(request.costs).wall_s)
        try:
            settings = read_settings()
            require_settings(settings)
            access.require_slice_key(settings)
            account = Account(settings)
            access.require_bastion(settings)
            note = slices.obtain(account, folder, shape, site, hours)
            with slices.kept_alive(account, folder, note):
                machines = slices.machines(account, folder, note)
                access.write(settings, folder, note.name, machines)
                access.wait_for_sshd(folder, note.shape.nodes)
                hosts = ", ".join(f"{node} on {machine.host}" for node, machine in machines.items())
                details = {"image": IMAGE, "node size": note.shape.size(), "NIC": NIC, "placement": hosts}
                with self._ssh(folder, note.site).acquire(replace(request, confirm=len)) as lease:
                    yield _OnSlice(lease, details)
            # The ssh back end goes on holding hosts that have runs which the record lacks.
            if not self.keep and not ssh.holding(folder):
                _give_back_or_warn(account, folder, note)
        finally:
            if left := held.load(folder):
                slices.say(held.reminder(folder, left))

    def _ssh(self, folder: Path, site: str) -> ssh.Ssh:
        return ssh.Ssh(access.inventory(folder), site, self.name)

    def _site_for(self, folder: Path) -> str | None:
        """A record with runs stays at its site. A mismatch is found here, before it costs a slice."""
        if not (folder / "runs").is_dir():
            return self.site
        try:
            record = json.loads((folder / "record.json").read_bytes())
            backend, site = str(record["backend"]), str(record.get("site") or "")
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            cause = "this record's record.json is missing or damaged"
            raise BadInput(cause, "Restore it, or use another folder.", str(folder)) from None
        for what, old, new in (("back end", backend, self.name), ("site", site, self.site)):
            if old and new and old.upper() != new.upper():
                cause = f"this record's {what} is {old}, not {new}"
                raise BadInput(cause, "Choose another folder with --out.", str(folder))
        return site or self.site


@dataclass(frozen=True)
class _OnSlice:
    """The ssh back end's lease, with what only FABRIC knows about the machines."""

    lease: Lease
    details: dict[str, str]

    @property
    def facts(self) -> Facts:
        return replace(self.lease.facts, details={**self.details, **self.lease.facts.details})

    def announce(self, jobs: Iterable[Job]) -> None:
        self.lease.announce(jobs)

    def execute(self, jobs: Sequence[Job], into: Path) -> Generator[tuple[Job, Outcome], None, None]:
        return self.lease.execute(jobs, into)


def _give_back_or_warn(account: Account, folder: Path, note: Held) -> None:
    """The sweep is done, and trouble with FABRIC must not cost the user its report."""
    try:
        slices.give_back(account, folder, note)
    except Failure as failure:
        slices.say(f"Warning: {failure}")


@dataclass(frozen=True)
class _HeldSlice:
    folder: Path
    note: Held

    def status(self) -> str:
        title = f"The slice {self.note.name} at {self.note.site}"
        try:
            found = slices.look_up(Account(read_settings()), self.folder, self.note)
        except Failure as failure:
            # The nodes need only the keys, and may well answer.
            state = f"{held.reminder(self.folder, self.note)}\nIts state is not known: {failure}"
        else:
            if not found:
                return f"{title} is gone. `fabrepro reproduce` makes a new one for the runs that are lacking."
            until = f", and its lease ends {held.when(found.lease_end)}" if found.lease_end else ""
            state = f"{title} is {found.state}{until}."
        try:
            hosts = ssh.holding(self.folder)
            return f"{state}\n{hosts.status()}" if hosts else state
        except Failure as failure:
            return f"{state}\n{failure}"

    def login(self, node: str) -> list[str]:
        if node not in self.note.shape.nodes:
            raise BadInput(f"the slice has no node '{node}'", suggest(node, self.note.shape.nodes))
        if not access.ssh_config(self.folder).is_file():
            raise Failure("the slice has not come up yet", "`fabrepro reproduce` waits for it.")
        return access.login(self.folder, node)

    def release(self, force: bool) -> None:
        account = Account(read_settings())
        try:
            is_alive = slices.look_up(account, self.folder, self.note)
        except slices.NotListed:
            if not force:
                raise
            held.forget(self.folder)
            return
        # Only the nodes know of runs that would be lost. With force they are not asked, as they may be dead.
        if is_alive and not force and (hosts := ssh.holding(self.folder)):
            try:
                hosts.release(force=False)
            except Failure:
                forced = f"{held.release_command(self.folder)} --force"
                slices.say(f"The slice is still held. To give it back whatever it holds, run: {forced}")
                raise
        slices.give_back(account, self.folder, self.note)


def holding(folder: Path) -> Holding | None:
    note = held.load(folder)
    return _HeldSlice(folder, note) if note else None
