"""The LAMMPS workload, as the Workload protocol asks for it."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any

from fabrepro.core import environment
from fabrepro.testbed import cores
from fabrepro.testbed.job import Command, Cost, Facts, Job, Outcome, Software, output_of
from fabrepro.testbed.topology import GPU, Topology
from fabrepro.workloads.base import (
    EFFICIENCY,
    SPEEDUP,
    Computation,
    Doubt,
    Judgement,
    Metric,
    Metrics,
    Workload,
)
from fabrepro.workloads.lammps.log import Loop, is_lammps, parse_log
from fabrepro.workloads.lammps.settings import BENCHMARKS, Settings, box

# MERGED: What a LAMMPS run yields, and the metrics that follow from others.
# As LAMMPS's timing table has them, communication first.
_PARTS = ("comm", "kspace", "pair", "bond", "neigh", "modify", "output", "sync", "other")
_METRICS = (
    Metric("loop_time", "time", "loop time", headline=True),
    SPEEDUP,
    EFFICIENCY,
    Metric("comm", "fraction", "Comm share", headline=True, part="Comm"),
    Metric("comm_and_kspace", "fraction", "Comm + Kspace share", headline=True),
    *(Metric(name, "fraction", f"{name.title()} share", part=name.title()) for name in _PARTS[1:]),
    Metric("atom_steps_per_s", "number", "atom-steps per second"),
    Metric("total_energy", "number", "final energy", signed=True),
    Metric("contention", "fraction", "other work on the ranks' cores"),
)


def metrics(written: Mapping[str, Any]) -> tuple[Metric, ...]:
    return _METRICS


def of_loop(loop: Loop) -> dict[str, float | None]:
    shares = {f"{name}_fraction": loop.shares.get(name) for name in _PARTS}
    return {"loop_time_s": loop.loop_time_s, "total_energy": loop.total_energy, **shares}


def complete(settings: Settings, topology: Topology, given: Metrics) -> dict[str, float | None]:
    found = {column: value for column, value in given.items() if value is not None}
    if found.get("loop_time_s"):
        found["atom_steps_per_s"] = round(settings.total_atoms * settings.total_steps / found["loop_time_s"])
    # A whole table without Kspace shows that there is none.
    is_whole = settings.benchmark in ("lj", "eam") or "pair_fraction" in found
    if "comm_fraction" in found and (is_whole or "kspace_fraction" in found):
        found["comm_and_kspace_fraction"] = round(found["comm_fraction"] + found.get("kspace_fraction", 0), 6)
    return {**given, **found}


# MERGED: A cell as a job: lay the input out, then run it.
RUN = "lammps"
_STOCK_INPUT = "in.benchmark"
_LAY_OUT = (
    f'from=${cores.SOFTWARE}/lammps/share/lammps/bench; sed "$1" "$from/$2" >{_STOCK_INPUT}; shift 2;'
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
    steps.append(cores.start_ranks(RUN, placement, settings.threads, argv))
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


# MERGED: Whether a LAMMPS run was the one asked for. A fast wrong run must never count.
# Busy cores beside the ranks', from which a run is flagged.
_LOAD_BESIDE = 0.5
# GPUs compute in mixed precision.
_ON_GPUS = 1e-3


def counts(settings: Settings) -> dict[str, int]:
    return {
        "ranks": settings.demand.ranks,
        "threads": settings.threads,
        "steps": settings.total_steps,
        "atoms": settings.total_atoms,
    }


def judge(settings: Settings, job: Job, outcome: Outcome, folder: Path) -> Judgement:
    step, said = job.steps[-1], output_of(folder, RUN)
    assert isinstance(step, Command)
    if outcome.fault or outcome.timed_out:
        return Judgement(
            "failed", outcome.fault or f"it was ended at its time limit of {job.time_limit_s:.0f} s"
        )
    for name in (name for name, status in outcome.exit_statuses.items() if status and name != RUN):
        return Judgement("failed", f"{name} failed: {output_of(folder, name, 'err').strip()[:200]}")
    if len(re.findall(r"(?m)^LAMMPS \(\d", said)) == settings.demand.ranks > 1:
        return Judgement("failed", "each rank ran alone, so mpiexec is not the one that LAMMPS was built for")
    loops = parse_log(said.encode()) if is_lammps(said.encode()) else []
    reasons = [loop.reason for loop in loops if loop.status != "valid"]
    status = outcome.exit_statuses.get(RUN)
    if not loops or (status != 0 and not any("ERROR" in reason for reason in reasons)):
        reasons.append(f"it ended with status {status} ({cores.complaint(folder, step) or 'and no message'})")
    if reasons:
        return Judgement("failed", "; ".join(dict.fromkeys(reasons)))

    # Earlier loops are the input's own warm-up.
    loop, watched = loops[-1], cores.read_ranks(folder, step)
    found = {**vars(loop), "threads": loop.threads or 1}
    faults = [
        f"it had {found[n]} {n}, not {asked}" for n, asked in counts(settings).items() if found[n] != asked
    ]
    faults += [*_energy_faults(settings, loop.total_energy), *_gpu_faults(settings, said)]
    faults += cores.rank_faults(step, watched)
    if (contention := cores.contention(watched)) > settings.most_contention:
        faults.append(f"the machine was busy: other work took {contention:.0%} of a rank's core")
    if faults:
        return Judgement("invalid", "; ".join(faults))
    given = {**of_loop(loop), "contention_fraction": contention}
    return Judgement(
        "valid",
        _flag(contention, cores.load_beside(watched)),
        complete(settings, job.topology, given),
    )


def doubts(settings: Settings, topology: Topology, given: Metrics) -> Iterator[Doubt]:
    if given.get("loop_time_s") == 0:
        yield Doubt("the loop took no time", True)
    shares = (given.get(metric.column) or 0 for metric in metrics({}) if metric.part)
    if (total := sum(shares)) > 1.02:
        yield Doubt(f"the shares of the loop time add up to {total:.0%}", True)
    if (energy := given.get("total_energy")) is not None:
        yield from (Doubt(fault, True) for fault in _energy_faults(settings, energy))


def _flag(contention: float, beside: float) -> str:
    if contention > Settings.model_fields["most_contention"].default:
        return f"flagged: other work took {contention:.0%} of a rank's core"
    return f"flagged: other work kept {beside:.1f} more cores busy" if beside >= _LOAD_BESIDE else ""


def _energy_faults(settings: Settings, energy: float | None) -> Iterator[str]:
    known, within = settings.energy or 0.0, settings.energy_within
    if settings.benchmark:
        about, atoms = BENCHMARKS[settings.benchmark], settings.total_atoms
        known, within = about.energy(atoms), max(about.tolerance(atoms), _ON_GPUS * bool(settings.gpus))
    if energy is None:
        yield "it printed no TotEng at its last step, so its answer is unknown"
    elif not abs(energy - known) <= within * abs(known):
        margin = f"{100 * within:g}%" + " (energy_within)" * (not settings.benchmark)
        yield f"its final energy is {energy:.9g}, not within {margin} of {known:.9g}"


def _gpu_faults(settings: Settings, said: str) -> Iterator[str]:
    if settings.accelerator == "kokkos":
        found = re.search(r"will use up to (\d+) GPU", said)
        used = int(found[1]) if found and "kokkos_device" in said else 0
    else:
        used = len(set(re.findall(r"(?m)^Device (\d+): ", said))) * ("Using acceleration for" in said)
    if used != (settings.gpus or 0):
        yield f"it used {used} GPUs, not {settings.gpus or 0}"


_NOT_THE_PROBLEM = {"ranks", "gpus", "most_contention", "time_limit"}


def why_unsupported(settings: Settings, topology: Topology) -> str:
    if topology.sysctls:
        return "LAMMPS's runs set no sysctls or module parameters. Set them in a playbook, under 'setup'."
    if all(node.cores for node in topology.nodes):
        return ""
    return "LAMMPS needs machines, and this topology is a network. Use builder: single_node or mpi_cluster."


def computation(settings: Settings) -> Computation:
    left_out = set(_NOT_THE_PROBLEM)
    # An input of one's own grows through its variables.
    if settings.atoms_per_rank:
        left_out |= {"variables", "energy", "energy_within"}
    return Computation(
        demand=settings.demand,
        counts=counts(settings),
        files=(settings.input,) if settings.input else (),
        problem=settings.model_dump_json(exclude=left_out),
        is_weak=bool(settings.atoms_per_rank),
        time="loop_time_s",
    )


class _Lammps(Workload):
    Settings = Settings
    programs = MappingProxyType({"lmp": ("-h",), "mpiexec": ("--version",)})
    software = Software(
        name="lammps",
        label="LAMMPS",
        program="lmp",
        path="lammps/lmp",
        lock=environment.bundled("playbooks") / "mpi/wheels.lock",
        check_input=environment.bundled("playbooks") / "mpi/check.lammps",
        version_in=lambda line: "LAMMPS " + line.partition(" - ")[2],
        gpu_patterns=(r"(?m)^KOKKOS package API:.*CUDA", r"(?m)^GPU package API:"),
    )
    default_backend = "local"
    metrics = staticmethod(metrics)
    cost = staticmethod(cost)
    job = staticmethod(job)
    judge = staticmethod(judge)
    why_unsupported = staticmethod(why_unsupported)
    computation = staticmethod(computation)
    complete = staticmethod(complete)
    doubts = staticmethod(doubts)

    def user_commands(self, settings: Any) -> list[str]:
        """Return no commands. An input of the study's own is one of its files, which need consent too."""
        return []

    def needs(self, settings: Any) -> frozenset[str]:
        """Return `gpu` for a run that uses any."""
        return frozenset([GPU] if settings.gpus else [])

    def parse_log(self, data: bytes) -> list[dict[str, object]]:
        """Return a row for each `run` or `minimize` of a LAMMPS log."""
        rows: list[dict[str, object]] = []
        for loop in parse_log(data) if is_lammps(data) else ():
            shares = {f"{section}_fraction": share for section, share in loop.shares.items()}
            rows.append({"tool": "lammps", **vars(loop), **shares})
        return rows


LAMMPS = _Lammps()
