"""What every back end offers."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from fabrepro.testbed.capacity import Capacity
from fabrepro.testbed.job import Cost, Facts, Job, Kernel, Outcome
from fabrepro.testbed.topology import Topology
from fabrepro.testbed.workspace import Workspace

# The programs that a plan needs, each with the arguments that make it print its version.
Programs = Mapping[str, Sequence[str]]


@dataclass(frozen=True)
class Finding:
    """One line of `doctor`."""

    subject: str
    ok: bool
    detail: str
    way_out: str = ""


@dataclass(frozen=True)
class Estimate:
    wall_s: float
    parallel: int
    memory_bytes: int


@dataclass(frozen=True)
class Request:
    programs: Programs
    # Emptied whenever a command starts or ends.
    scratch: Path = Path()
    # The record. A back end may keep files named .held-* there while it holds machines, with no secret.
    folder: Path = Path()
    topologies: Sequence[Topology] = ()
    # Congestion controls, optional ones too.
    needs: frozenset[str] = frozenset()
    costs: Sequence[Cost] = ()
    # The study's own, for each job's working folder.
    files: Mapping[str, Path] = field(default_factory=dict)
    # The study brings commands of its own.
    runs_commands: bool = False
    # For a pipeline.
    workspace: Workspace | None = None
    # The versions that the record's runs were made with, if it has any.
    earlier_tools: Mapping[str, str] = field(default_factory=dict)
    # Shows what is about to be changed on the user's machines, and raises BadInput unless they agree.
    confirm: Callable[[str], object] = len


class Lease(Protocol):
    """Machines that are ready for jobs."""

    @property
    def facts(self) -> Facts:
        """Of the machines with their first kernel."""

    @property
    def kernels(self) -> Sequence[Kernel]:
        """In order of preference."""

    def boot(self, kernel: Kernel) -> Sequence[Facts]:
        """Later jobs run on this kernel. Returns the facts of each copy of the topology."""

    def announce(self, jobs: Iterable[Job]) -> None:
        """Every job still wanted of this kernel, in order. Machines that can work on their own may start."""

    def execute(self, jobs: Sequence[Job], into: Path) -> Generator[tuple[Job, Outcome], None, None]:
        """Yield each job once its files are in `into/<key>`. The caller has kept it when it asks for more."""

    def leftovers(self, into: Path) -> Iterator[tuple[Job, Outcome]]:
        """End the sweep, and yield likewise the finished jobs that only an earlier command wanted."""


class Backend(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def is_remote(self) -> bool: ...

    @property
    def offers(self) -> frozenset[str]:
        """The needs that it may meet. Only its lease can tell."""

    def capacity(self, topology: Topology) -> Capacity | None:
        """What it would have for this topology, where that is known before its lease."""

    def require_support(self) -> None:
        """Fail at once where this back end can never work."""

    def obstacle(self, topology: Topology) -> str:
        """Why it cannot build this, as a cause and a way out; known without touching any machine."""

    def examine(self, programs: Programs) -> list[Finding]: ...

    def estimate(self, costs: Sequence[Cost]) -> Estimate: ...

    def describe(self, request: Request) -> Sequence[tuple[str, str]]:
        """What it would ask for, as labelled lines for `plan`."""

    def acquire(self, request: Request) -> AbstractContextManager[Lease]:
        """Leaving normally gives everything back. After an error, remote machines stay held."""


class Holding(Protocol):
    """The remote machines that a record holds."""

    def unvouched(self) -> str:
        """Commands that it would take from the record and run, unless this user's fabrepro wrote them."""

    def status(self) -> str: ...

    def login(self, node: str) -> list[str]:
        """The command that opens a shell there."""

    def release(self, force: bool) -> None:
        """Without `force`, it refuses to drop finished runs that the record lacks."""
