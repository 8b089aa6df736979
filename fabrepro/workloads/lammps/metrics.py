"""What a LAMMPS run yields, and the metrics that follow from others."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from fabrepro.testbed.topology import Topology
from fabrepro.workloads.lammps.log import Loop
from fabrepro.workloads.lammps.settings import Settings
from fabrepro.workloads.seam import EFFICIENCY, SPEEDUP, Metric, Metrics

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
