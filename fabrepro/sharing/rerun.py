"""Repeat some of a record's lab runs, with their seeds, and compare."""

from __future__ import annotations

import random
import statistics
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path

from scipy.stats import t

from fabrepro import __version__
from fabrepro.backends.seam import Lease
from fabrepro.claims.intervals import LEAST_REPEATS
from fabrepro.plan.cell import Cell
from fabrepro.record.evidence import Run
from fabrepro.report.findings import Findings
from fabrepro.sharing.checks import Checks
from fabrepro.testbed.fit import fitted
from fabrepro.testbed.job import Facts, Kernel
from fabrepro.text import count
from fabrepro.workloads.seam import Judgement

# With other software a rerun is one more repeat. So often may any honest one fall outside its range.
_FALSE_ALARMS = 0.01
_ALWAYS_CLOSE = 0.05


def rerun(
    findings: Findings, cells: Sequence[Cell], wanted: int, lease: Lease, scratch: Path, checks: Checks
) -> None:
    """The commands come from `cells`, which have had consent, and never from the record."""
    by_id = {cell.id: cell for cell in cells}
    valid = [run for run in findings.runs if run.is_valid]
    able = {run.stored.job.key: kernel for run in valid if (kernel := _kernel(run, by_id, lease.kernels))}
    chosen = _sample([run for run in valid if run.stored.job.key in able], wanted)
    if not valid:
        checks.unchecked.append("The reruns, since the record has no valid run.")
    elif len(able) < len(valid):
        note = (
            f"{count(len(valid) - len(able), 'run')} of cells that this lab cannot make; see --kernel-source."
        )
        (checks.unchecked if len(chosen) < wanted else checks.notes).append(f"No rerun of {note}")
    # Of each rerun that was merely close, the width of its ranges as a share of their middle.
    same, margins = 0, list[float]()
    for kernel in lease.kernels:
        runs = {run.stored.job.key: run for run in chosen if able[run.stored.job.key] == kernel}
        for run, facts, again in _again(runs, by_id, lease, kernel, scratch) if runs else ():
            name = run.label
            if again.status != "valid":
                checks.differences.append(f"{name}: its rerun is {again.status}: {again.reason}")
            elif not (change := _change(run, again)):
                same += 1
            elif _is_alike(findings, run, facts):
                checks.differences.append(f"{name}: {change}, with the same kernel and tools")
            elif not (ranges := _ranges(findings, run, again, len(chosen))):
                why = "it had other software, and its cell has too few repeats to compare with"
                checks.unchecked.append(f"The rerun of {name}: {why}.")
            elif outlier := _outlier(again, ranges):
                checks.differences.append(f"{name}: {outlier}")
            else:
                margins.append(max((b - a) / (abs(a + b) or 1) for a, b in ranges.values()))
    checks.passed += [f"{count(same, 'rerun')} gave the very same measurements."] * bool(same)
    if margins:
        checks.passed.append(
            f"{count(len(margins), 'rerun')}, with another kernel or other tools, fell within the spread of"
            f" the repeats, which allows up to ±{max(margins):.0%}."
        )


def _kernel(run: Run, cells: dict[str, Cell], kernels: Sequence[Kernel]) -> Kernel | None:
    able = [kernel for kernel in kernels if run.cell.id in cells and run.cell.needs <= kernel.offers]
    return min(able, key=lambda kernel: kernel.release != run.stored.kernel, default=None)


def _sample(runs: list[Run], wanted: int) -> list[Run]:
    """Over as many cells as can be. It is not seeded, so that nobody knows which runs will be checked."""
    random.SystemRandom().shuffle(runs)
    taken: dict[str, int] = {}
    turns = []
    for run in runs:
        taken[run.cell.id] = taken.get(run.cell.id, 0) + 1
        turns.append((taken[run.cell.id], run))
    return [run for _, run in sorted(turns, key=lambda turn: turn[0])[:wanted]]


def _again(
    runs: dict[str, Run], cells: dict[str, Cell], lease: Lease, kernel: Kernel, scratch: Path
) -> Iterator[tuple[Run, Facts, Judgement]]:
    facts, jobs = lease.boot(kernel)[0], []
    for key, run in runs.items():
        cell = cells[run.cell.id]
        topology = fitted(cell.topology, facts.wiring)
        jobs.append(cell.workload.job(key, run.stored.job.seed, cell.settings, topology, facts))
    with closing(lease.execute(jobs, scratch)) as finished:
        for job, outcome in finished:
            cell = cells[(run := runs[job.key]).cell.id]
            yield run, facts, cell.workload.judge(cell.settings, job, outcome, scratch / job.key)


def _is_alike(findings: Findings, run: Run, facts: Facts) -> bool:
    """Then one seed gives one result."""
    hosts = findings.manifest.hosts
    return (
        (run.stored.kernel, run.stored.versions) == (facts.kernel, {"fabrepro": __version__, **facts.tools})
        and facts.details["kernel source"] in hosts.get("kernel source", "")
        and all(facts.details[name] == hosts.get(name) for name in ("host system", "lab build"))
    )


def _ranges(findings: Findings, run: Run, again: Judgement, reruns: int) -> dict[str, tuple[float, float]]:
    """For each main metric, the prediction interval of one more repeat."""
    headline = [metric for metric in run.cell.metrics if metric.headline] or run.cell.metrics
    # Goodput, usually. Counts such as retransmissions are too erratic.
    main = [metric for metric in headline if metric.kind == headline[0].kind]
    ranges = {}
    for column in (metric.column for metric in main if again.metrics.get(metric.column) is not None):
        if (n := len(values := findings.evidence[run.cell.id].values(column))) >= LEAST_REPEATS:
            mean, quantile = statistics.fmean(values), t.isf(_FALSE_ALARMS / (2 * reruns * len(main)), n - 1)
            reach = max(quantile * statistics.stdev(values) * (1 + 1 / n) ** 0.5, _ALWAYS_CLOSE * abs(mean))
            ranges[column] = mean - reach, mean + reach
    return ranges


def _change(run: Run, again: Judgement) -> str:
    then = run.judgement.metrics
    names = [*(metric.column for metric in run.cell.metrics if metric.headline), *then]
    name = next((name for name in names if again.metrics.get(name) != then.get(name)), "")
    return name and f"{name} is {then.get(name)}, and its rerun gives {again.metrics.get(name)}"


def _outlier(again: Judgement, ranges: dict[str, tuple[float, float]]) -> str:
    for name, (low, high) in ranges.items():
        if not low <= (value := again.metrics[name] or 0) <= high:
            return (
                f"its rerun gives {name} {value:.6g}, and its cell's repeats predict {low:.6g} to {high:.6g}"
            )
    return ""
