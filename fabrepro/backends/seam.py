"""What every back end offers."""

from __future__ import annotations

from collections.abc import Generator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from fabrepro.testbed.job import Cost, Facts, Job, Outcome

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


class Lease(Protocol):
    """Machines that are ready for jobs."""

    @property
    def facts(self) -> Facts: ...

    def execute(self, jobs: Sequence[Job], into: Path) -> Generator[tuple[Job, Outcome], None, None]:
        """Yield each job once its files are in `into/<key>`. Closing the generator ends those in flight."""


class Backend(Protocol):
    name: str
    # Known before anything starts, so that a plan which needs more is refused at once.
    congestion_controls: frozenset[str]

    def require_support(self) -> None:
        """Fail at once where this back end can never work."""

    def examine(self, programs: Programs) -> list[Finding]: ...

    def estimate(self, costs: Sequence[Cost]) -> Estimate: ...

    def acquire(self, programs: Programs, scratch: Path) -> AbstractContextManager[Lease]: ...
