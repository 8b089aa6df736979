"""What a timed program asked of a real machine's cores, and whether it got that."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from fabrepro.text import count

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
