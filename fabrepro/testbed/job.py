"""One run as a back end sees it: complete, so that it never has to ask the planner."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from fabrepro.study.pipeline import Program
from fabrepro.testbed import congestion
from fabrepro.testbed.topology import GPU, Capacity, Topology
from fabrepro.testbed.topology import Path as NetworkPath

# MERGED: What a machine must have before a pipeline can start on it.
# A back end puts it on the PATH. playbooks/pipeline/drive.py says what it takes and gives.
LAUNCHER = "fabrepro-pipeline"


@dataclass(frozen=True)
class Environment:
    # The SHA-256 of its requirements, if it has any.
    lock: str = ""
    compiles: bool = False
    programs: tuple[Program, ...] = ()


@dataclass(frozen=True)
class Software:
    """An MPI program that a back end installs, together with MPICH, from pinned wheels."""

    # The start of its folder's name in the cache, and its name for people.
    name: str
    label: str
    # The program's name on a job's PATH, and where it lies once the wheels are unpacked.
    program: str
    path: str
    # The requirements file that pins the wheels by their hashes.
    lock: Path
    # A small input, which shows that a cluster works.
    check_input: Path
    # This takes the first line that the program prints about itself, and returns its version.
    version_in: Callable[[str], str]
    # A build can use GPUs if what it prints about itself matches all these patterns.
    gpu_patterns: tuple[str, ...]

    @property
    def pinned(self) -> dict[str, str]:
        """Return each program that `--program` can replace, with its path among the unpacked wheels."""
        return {self.program: self.path, "mpiexec": "mpi/bin/mpiexec"}


@dataclass(frozen=True)
class Workspace:
    environments: Mapping[str, Environment]
    # The study's code and data, by SHA-256.
    files: Mapping[str, Path]
    # The size of each file of reads, by MD5.
    reads: Mapping[str, int]

    @property
    def identity(self) -> str:
        return hashlib.sha256(repr((self.environments, sorted(self.files), self.reads)).encode()).hexdigest()


# A back end puts the node's own Python in its place.
PYTHON = "python3"


@dataclass(frozen=True)
class Command:
    """Run a program on a node. Its output becomes the files `<name>.out` and `<name>.err`."""

    name: str
    node: str
    argv: tuple[str, ...]
    stdin: str = ""
    background: bool = False
    # The next step starts once the program listens on this TCP port.
    listens_on: int = 0
    # The program throws away the stream that it receives, and it is enough to wake it this often.
    # A back end may use this to save work.
    drain_every_s: float = 0.0
    # For the first so many seconds of that stream, this longer period is enough.
    drain_at_first: tuple[float, float] = (0.0, 0.0)
    # It only samples a FIFO. A back end may run a quicker program that prints the same.
    samples_fifo: bool = False
    # It gets a SIGTERM once the other background commands have ended.
    outlasts: bool = False
    # It runs as the user's own program would: in a folder with the study's files, and with no short cut.
    is_users: bool = False
    do: Literal["command"] = "command"


@dataclass(frozen=True)
class Wait:
    """Wait for the background commands to end."""

    do: Literal["wait"] = "wait"


@dataclass(frozen=True)
class Read:
    """Copy kernel files into `<name>.out`, each line as `path:line`. Absent files are left out."""

    name: str
    node: str
    paths: tuple[str, ...]
    do: Literal["read"] = "read"


Step = Command | Wait | Read


@dataclass(frozen=True)
class Cost:
    """What a job takes on real machines."""

    seconds: float
    packets: float = 0.0
    memory_bytes: int = 0
    # In the record.
    disk_bytes: int = 0


@dataclass(frozen=True)
class Job:
    key: str
    seed: int
    topology: Topology
    sysctls: dict[str, dict[str, str]]  # by node
    steps: tuple[Step, ...]
    time_limit_s: float
    cost: Cost
    # The release that the senders must turn out to run.
    kernel: str = ""
    # Which of a lease's copies of the topology it is made for.
    copy: int = 0
    # Of its workload's way to turn logs into figures. A stored run keeps the figures that it had.
    revision: int = 1
    # Which run it is. A back end only hands this back, perhaps to a command whose study has changed.
    ticket: Annotated[str, Field(exclude=True)] = ""


@dataclass(frozen=True)
class Outcome:
    """How a job ended. Whether it was the run asked for is the workload's question."""

    exit_statuses: dict[str, int] = field(default_factory=dict)
    # Why the back end could not see the job through.
    fault: str = ""
    timed_out: bool = False
    wall_s: float = 0.0
    # The back end's own commands, such as those that made the links.
    preparation: tuple[Command, ...] = ()
    # What the back end would suggest, should the run turn out not to be valid.
    hint: str = ""
    # In the lab: the real time for which the guest's programs computed, which its own clock leaves out.
    computed_s: float = 0.0


@dataclass(frozen=True)
class Wiring:
    """How real machines are joined."""

    devices: Mapping[str, Mapping[str, str]]  # by node and port
    base_rtts_s: Mapping[str, float] = field(default_factory=dict)  # by sender
    capacity_bps: float = 0.0
    mtu_bytes: int = 0

    def base_rtt_s(self, path: NetworkPath) -> float:
        return self.base_rtts_s.get(path.sender, 0.0)


@dataclass(frozen=True)
class Facts:
    """What was found on the machines. It is recorded, and never part of a run's key."""

    evidence: congestion.Evidence
    tools: Mapping[str, str]
    details: Mapping[str, str]
    site: str = ""
    wiring: Wiring | None = None
    capacity: Capacity | None = None
    # What a timed run's result depends on, and so must not change within a record.
    fixed: Mapping[str, str] = field(default_factory=dict)

    @property
    def kernel(self) -> str:
        return self.evidence[congestion.RELEASE]

    @property
    def congestion_controls(self) -> dict[str, str]:
        """From a study's name for one to the kernel's."""
        return congestion.confirmed(self.evidence)


@dataclass(frozen=True)
class Kernel:
    """One that a back end can run jobs on."""

    name: str
    offers: frozenset[str]
    # Empty until it has been installed.
    release: str = ""
    # By congestion control, why it is not on offer.
    why_not: Mapping[str, str] = field(default_factory=dict)
    is_running: bool = False
    # It is only for cells with these needs.
    requires: frozenset[str] = frozenset()

    @classmethod
    def found(cls, name: str, facts: Facts) -> Kernel:
        offers = frozenset(
            [*facts.congestion_controls, *[GPU] * bool(facts.capacity and facts.capacity.gpus)]
        )
        return cls(name, offers, facts.kernel, congestion.why_not(facts.evidence))


def output_of(folder: Path, step: str, stream: str = "out") -> str:
    try:
        with open(f"{folder}/{step}.{stream}", encoding="utf-8", errors="replace") as file:  # noqa: PTH123
            return file.read()  # pathlib would double the time, for a dozen files in each run
    except FileNotFoundError:
        return ""


def files_read(folder: Path, step: str) -> dict[str, str]:
    """The result of a Read step, by path."""
    return by_path(output_of(folder, step))


def by_path(text: str) -> dict[str, str]:
    lines: dict[str, list[str]] = {}
    for line in text.splitlines():
        path, _, content = line.partition(":")
        lines.setdefault(path, []).append(" ".join(content.split()))
    return {path: "\n".join(content) for path, content in lines.items()}


def sysctl_path(name: str) -> str:
    """A module's parameter is named by its path."""
    return name if name.startswith("/") else "/proc/sys/" + name.replace(".", "/")
