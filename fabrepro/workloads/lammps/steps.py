"""A cell as a job: lay the input out, then run it."""

from __future__ import annotations

from collections.abc import Iterator

from fabrepro.testbed import ranks
from fabrepro.testbed.job import Command, Cost, Facts, Job
from fabrepro.testbed.topology import Topology
from fabrepro.workloads.lammps.benchmarks import BENCHMARKS, box
from fabrepro.workloads.lammps.settings import Settings

RUN = "lammps"
_STOCK_INPUT = "in.benchmark"
_LAY_OUT = (
    f'from=${ranks.SOFTWARE}/lammps/share/lammps/bench; sed "$1" "$from/$2" >{_STOCK_INPUT}; shift 2;'
    ' for file; do ln -sf "$from/$file" .; done'
)
_START_S = 1.0
# Nothing tells how long somebody's own input takes.
_OWN_INPUT_S = 60
_OWN_LIMIT_S = 3600


def cost(settings: Settings, topology: Topology) -> Cost:
    if not settings.benchmark:
        return Cost(_OWN_INPUT_S, disk_bytes=50_000)
    about, demand = BENCHMARKS[settings.benchmark], settings.demand
    seconds = _START_S + about.core_s_per_atom * settings.total_atoms / (50 * demand.gpus or demand.cores)
    # On the one node that a cluster's size is chosen by.
    share = 1 if demand.gpus else min(1, topology.nodes[0].cores / demand.cores)
    memory = round(share * (about.bytes_per_atom * settings.total_atoms + 100e6 * demand.ranks))
    return Cost(seconds, memory_bytes=memory, disk_bytes=20_000 + 200 * demand.ranks)


def job(key: str, seed: int, settings: Settings, topology: Topology, facts: Facts) -> Job:
    assert facts.capacity
    placement, expected = facts.capacity.place(settings.demand, topology), cost(settings, topology)
    # What LAMMPS prints is its log without the echo of the input.
    argv = ["lmp", "-in", settings.input or _STOCK_INPUT, "-log", "none", "-nocite", *_accelerator(settings)]
    variables = dict(settings.variables)
    # A node's first step gives it a working folder, with the study's files.
    lay_out: tuple[str, ...] = ("true",)
    if name := settings.benchmark:
        about, (x, y, z) = BENCHMARKS[name], box(name, settings.total_atoms)
        # SPC/E's input takes no variables, and those of LJ and EAM count in pairs of blocks.
        edit = f"s/^replicate.*/replicate {x} {y} {z}/" if name == "spce" else ""
        unit = 2 if name in ("lj", "eam") else 1
        variables = {} if edit else {"x": f"{x / unit:g}", "y": f"{y / unit:g}", "z": f"{z / unit:g}"}
        lay_out = ("sh", "-ec", _LAY_OUT, "sh", edit, about.script, *about.data)
    # On every node: a rank that cannot see a data file stops, and the others wait for it for ever.
    steps = [Command(f"{node}-input", node, lay_out) for node in placement]
    argv += [word for pair in variables.items() for word in ("-var", *pair)]
    steps.append(ranks.start(RUN, placement, settings.threads, argv))
    limit_s = settings.time_limit or (300 + 30 * expected.seconds if name else _OWN_LIMIT_S)
    return Job(key, seed, topology, {}, tuple(steps), limit_s, expected)


def _accelerator(settings: Settings) -> Iterator[str]:
    if settings.accelerator == "kokkos":
        yield from ("-k", "on", "g", str(settings.gpus), "t", str(settings.threads), "-sf", "kk")
        # Rhodopsin's pair style has no full neighbour lists, which are Kokkos's default on GPUs.
        yield from ("-pk", "kokkos", "neigh", "half") * (settings.benchmark == "rhodo")
    elif settings.accelerator:
        yield from ("-sf", "gpu", "-pk", "gpu", str(settings.gpus))
    elif settings.threads > 1:
        yield from ("-sf", "omp", "-pk", "omp", str(settings.threads))
