"""Whether a LAMMPS run was the one asked for. A fast wrong run must never count."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

from fabrepro.testbed import ranks
from fabrepro.testbed.job import Command, Job, Outcome, output_of
from fabrepro.testbed.topology import Topology
from fabrepro.workloads.lammps import metrics
from fabrepro.workloads.lammps.benchmarks import BENCHMARKS
from fabrepro.workloads.lammps.log import is_lammps, parse_log
from fabrepro.workloads.lammps.settings import Settings
from fabrepro.workloads.lammps.steps import RUN
from fabrepro.workloads.seam import Doubt, Judgement, Metrics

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
        reasons.append(f"it ended with status {status} ({ranks.complaint(folder, step) or 'and no message'})")
    if reasons:
        return Judgement("failed", "; ".join(dict.fromkeys(reasons)))

    # Earlier loops are the input's own warm-up.
    loop, watched = loops[-1], ranks.read(folder, step)
    found = {**vars(loop), "threads": loop.threads or 1}
    faults = [
        f"it had {found[n]} {n}, not {asked}" for n, asked in counts(settings).items() if found[n] != asked
    ]
    faults += [*_energy_faults(settings, loop.total_energy), *_gpu_faults(settings, said)]
    faults += ranks.faults(step, watched)
    if (contention := ranks.contention(watched)) > settings.most_contention:
        faults.append(f"the machine was busy: other work took {contention:.0%} of a rank's core")
    if faults:
        return Judgement("invalid", "; ".join(faults))
    given = {**metrics.of_loop(loop), "contention_fraction": contention}
    return Judgement(
        "valid",
        _flag(contention, ranks.load_beside(watched)),
        metrics.complete(settings, job.topology, given),
    )


def doubts(settings: Settings, topology: Topology, given: Metrics) -> Iterator[Doubt]:
    if given.get("loop_time_s") == 0:
        yield Doubt("the loop took no time", True)
    shares = (given.get(metric.column) or 0 for metric in metrics.metrics({}) if metric.part)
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
