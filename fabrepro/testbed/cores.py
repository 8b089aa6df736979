"""Start ranks under MPI, and check whether a timed program got the cores that it asked for."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fabrepro.core.text import count
from fabrepro.testbed.job import Command, output_of

# MERGED: What a timed program asked of a real machine's cores, and whether it got that.
# Of a program's time. It is also the default for a rank of LAMMPS.
MAX_CONTENTION = 0.1
# The kernel counts a machine's busy time in ticks.
_TICKS_S = 0.03
# So many threads were runnable for at least this share of the time.
_SUSTAINED = 0.3


@dataclass(frozen=True)
class Usage:
    """The measurements of on_node/meter.py."""

    # Physical ones that the program may use. A container's quota lowers `cores` alone.
    cores: int
    machine_cores: int
    wall_s: float
    cpu_s: float
    # Summed over its threads: the time that they were runnable and had no core.
    waited_s: float
    # Of those cores: the CPU time of all other work, and what a hypervisor took.
    others_s: float
    stolen_s: float
    # By number of runnable threads, the time for which it had that many.
    runnable_s: Mapping[int, float]

    @property
    def load(self) -> float:
        """Return how many cores other work kept busy."""
        return max(0.0, self.others_s - _TICKS_S) / self.wall_s

    @property
    def threads(self) -> int:
        """Return how many threads it kept runnable, leaving out brief peaks."""
        so_far_s = 0.0
        for threads in sorted(self.runnable_s, reverse=True):
            so_far_s += self.runnable_s[threads]
            if so_far_s >= _SUSTAINED * self.wall_s:
                return threads
        return 0

    @property
    def computes(self) -> bool:
        """Return whether it wanted a core for most of its time, unlike a program that waits for a network."""
        return self.threads > 0 or self.cpu_s + self.waited_s >= self.wall_s / 2

    @property
    def contention(self) -> float:
        """Return the share of its time that it lost for lack of a core, to anything including itself."""
        waited = self.waited_s / max(self.wall_s, self.cpu_s + self.waited_s)
        # The kernel's count misses threads that began and ended between two samples.
        return max(waited, self._crowding(self.load, self.cores), self._stolen)

    def contention_with(self, cores: int, own_load: float) -> float:
        """Return what it lost of `cores` to other work than the run's, which kept `own_load` cores busy."""
        load = max(0.0, self.load - own_load)
        if self.threads <= cores and own_load < MAX_CONTENTION:
            return self.contention
        return max(self._crowding(load, cores, at_most=cores), self._stolen)

    def machine(self, node: str) -> str:
        """Describe the cores and the load in words."""
        quota = " by its CPU quota" if self.cores < self.machine_cores else ""
        said = f"{node} has {count(self.cores, 'core')}{quota}, and other work kept {self.load:.1f} busy"
        if self._stolen > MAX_CONTENTION:
            said += f" while a hypervisor took {self._stolen:.0%} of the time"
        return said

    def _crowding(self, load: float, cores: int, at_most: int | None = None) -> float:
        wanted_s = lacking_s = 0.0
        for runnable, seconds in self.runnable_s.items():
            threads = min(runnable, at_most or runnable)
            lacking = max(0, threads - cores, threads + load - self.machine_cores)
            wanted_s += threads * seconds
            lacking_s += min(threads, lacking) * seconds
        return lacking_s / max(self.wall_s, wanted_s)

    @property
    def _stolen(self) -> float:
        """Return its part of the stolen time, which falls on whatever is running."""
        own_s = max(0.0, self.stolen_s - _TICKS_S) * self.cpu_s / ((self.cpu_s + self.others_s) or 1)
        return own_s / max(self.wall_s, self.cpu_s + own_s)


# MERGED: A program under MPI: the step that starts it, and what its ranks say about where they ran.
# playbooks/mpi/mpirun.py, which back ends put on a job's PATH.
MPIRUN = "fabrepro-mpirun"
# An environment variable: the folder of the pinned LAMMPS and MPI.
SOFTWARE = "FABREPRO_SOFTWARE"
_MARK = "fabrepro-rank "
# The kernel counts in ticks, and the other ranks' start falls into each one's time.
_SLACK_S = 0.05


@dataclass(frozen=True)
class Rank:
    rank: int
    node: str
    cpus: list[int]
    wall_s: float
    own_s: float
    # Of its own cores, whoever used them, and of the node's cores that no rank had.
    busy_s: float
    busy_beside_s: float
    # Sent by its node, on the data network and on the management one.
    data_bytes: int
    other_bytes: int


def start_ranks(name: str, placement: Mapping[str, int], threads: int, argv: Sequence[str]) -> Command:
    where = ",".join(f"{node}:{ranks}" for node, ranks in placement.items())
    return Command(name, next(iter(placement)), (MPIRUN, where, str(threads), *argv))


def read_ranks(folder: Path, step: Command) -> list[Rank]:
    found = []
    for line in output_of(folder, step.name, "err").splitlines():
        with suppress(ValueError, TypeError):
            found += [Rank(**json.loads(line.removeprefix(_MARK)))] if line.startswith(_MARK) else []
    return found


def complaint(folder: Path, step: Command) -> str:
    lines = (line.strip(" -=") for line in output_of(folder, step.name, "err").splitlines())
    return next((line[:200] for line in lines if line and not line.startswith(_MARK)), "")


def rank_faults(step: Command, ranks: Sequence[Rank]) -> Iterator[str]:
    asked, placed = step.argv[1], Counter(rank.node for rank in sorted(ranks, key=lambda rank: rank.rank))
    if (found := ",".join(f"{node}:{count}" for node, count in placed.items())) != asked:
        yield f"the ranks ran on {found or 'no known node'}, not on {asked}"
    cpus = [(rank.node, cpu) for rank in ranks for cpu in rank.cpus]
    if len(set(cpus)) < len(cpus):
        yield "ranks shared a core"
    astray = {rank.node for rank in ranks if rank.data_bytes <= rank.other_bytes}
    if len(placed) > 1 and astray:
        yield f"{', '.join(sorted(astray))} sent more on the management network than on the data network"


def contention(ranks: Sequence[Rank]) -> float:
    """The share of a rank's cores that other work took, for the worst off. The others wait for that one."""
    shares = ((r.busy_s - r.own_s - _SLACK_S) / (r.wall_s * len(r.cpus) or 1) for r in ranks)
    return round(min(1.0, max([0.0, *shares])), 3)


def load_beside(ranks: Sequence[Rank]) -> float:
    """How many other cores were busy, on the busiest node. They share its caches and memory."""
    return round(max([0.0, *((r.busy_beside_s - _SLACK_S) / (r.wall_s or 1) for r in ranks)]), 2)
