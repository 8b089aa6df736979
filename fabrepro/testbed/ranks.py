"""A program under MPI: the step that starts it, and what its ranks say about where they ran."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fabrepro.testbed.job import Command, output_of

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


def start(name: str, placement: Mapping[str, int], threads: int, argv: Sequence[str]) -> Command:
    where = ",".join(f"{node}:{ranks}" for node, ranks in placement.items())
    return Command(name, next(iter(placement)), (MPIRUN, where, str(threads), *argv))


def read(folder: Path, step: Command) -> list[Rank]:
    found = []
    for line in output_of(folder, step.name, "err").splitlines():
        with suppress(ValueError, TypeError):
            found += [Rank(**json.loads(line.removeprefix(_MARK)))] if line.startswith(_MARK) else []
    return found


def complaint(folder: Path, step: Command) -> str:
    lines = (line.strip(" -=") for line in output_of(folder, step.name, "err").splitlines())
    return next((line[:200] for line in lines if line and not line.startswith(_MARK)), "")


def faults(step: Command, ranks: Sequence[Rank]) -> Iterator[str]:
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
