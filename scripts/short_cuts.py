"""Measure what each of the lab's speed short cuts does to the results. Prints a Markdown table."""

from __future__ import annotations

import statistics
import tempfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import click

from fabrepro.backends.base import Request
from fabrepro.backends.lab.backend import Lab
from fabrepro.core.console import print_result
from fabrepro.plan.cell import Cell, label
from fabrepro.plan.plan import Plan, make_plan
from fabrepro.study.load import from_text
from fabrepro.testbed.job import Command, Job

STUDY = """
topology: {builder: line, rate: $rate, rtt: $rtt, buffer: $buffer, offload: on}
workload: {kind: iperf3, duration: 30s, flows: [{cc: $cc}]}
sweep:
  rate: [10Mbit, 100Mbit, 500Mbit]
  rtt: [10ms, 100ms]
  buffer: [100KiB, 2bdp]
  cc: [cubic, bbr1]
"""
Change = Callable[[Job], Job]


def _each_command(change: Callable[[Command], Command]) -> Change:
    return lambda job: replace(
        job, steps=tuple(change(s) if isinstance(s, Command) else s for s in job.steps)
    )


def _plain_writes(step: Command) -> Command:
    if "-Z" not in step.argv:
        return step
    return replace(
        step, argv=tuple("128K" if word == "1048576" else word for word in step.argv if word != "-Z")
    )


WITHOUT: dict[str, Change] = {
    "timed reads": _each_command(lambda step: replace(step, drain_every_s=0.0)),
    "large writes": _each_command(_plain_writes),
    "offload": lambda job: replace(job, topology=replace(job.topology, offload=False)),
}


@dataclass(frozen=True)
class Means:
    goodput: float
    retransmits: float
    wall_s: float


def measure(
    plan: Plan, seeds: Iterable[int], change: Change = lambda job: job, preload: bool = True
) -> dict[Cell, Means]:
    """Run each cell once for each seed, with its jobs changed by `change`, and return the means by cell."""
    runs: dict[Cell, list[tuple[float, float, float]]] = {cell: [] for cell in plan.chosen}
    with (
        tempfile.TemporaryDirectory() as name,
        Lab(preload=preload).acquire(Request(plan.programs(), Path(name))) as lease,
    ):
        asked = {f"{cell.id}-{seed}": (cell, seed) for seed in seeds for cell in plan.chosen}
        jobs = [
            change(c.workload.job(k, s, c.settings, c.topology, lease.facts)) for k, (c, s) in asked.items()
        ]
        for job, outcome in lease.execute(jobs, Path(name)):
            cell = asked[job.key][0]
            judged = cell.workload.judge(cell.settings, job, outcome, Path(name, job.key))
            assert judged.status == "valid", judged.reason
            goodput, retransmits = judged.metrics["goodput_bps"], judged.metrics["retransmits"]
            assert goodput is not None and retransmits is not None
            runs[cell].append((goodput, retransmits, outcome.wall_s))
    return {cell: Means(*map(statistics.fmean, zip(*results, strict=True))) for cell, results in runs.items()}


def _row(name: str, usual: dict[Cell, Means], other: dict[Cell, Means]) -> Sequence[str]:
    row = [name]
    for metric in ("goodput", "retransmits"):
        pairs = {cell: (getattr(usual[cell], metric), getattr(other[cell], metric)) for cell in usual}
        changes = {cell: (ours - theirs) / max(theirs, 1) for cell, (ours, theirs) in pairs.items()}
        worst = max(changes, key=lambda cell: abs(changes[cell]))
        median = statistics.median(map(abs, changes.values()))
        numbers = f"{pairs[worst][0]:.4g} against {pairs[worst][1]:.4g}"
        row += [f"{median:.2%}", f"{changes[worst]:+.1%} ({label(worst.values)}: {numbers})"]
    slower = sum(means.wall_s for means in other.values()) / sum(means.wall_s for means in usual.values())
    return [*row, f"{slower:.1f}"]


@click.command(help=__doc__)
@click.option(
    "--library", is_flag=True, help="Measure only the preloaded library. Needs iperf3 3.16 or later."
)
def main(library: bool) -> None:
    """Print a row for each short cut, which compares runs with and without it."""
    plan = make_plan(from_text("short-cuts", STUDY, None, "STUDY"), Lab().offers)
    seeds = range(1, 4)
    usual = measure(plan, seeds)
    print_result(
        "| short cut | goodput: median change | largest | retransmissions: median | largest | speed-up |"
    )
    print_result("|---" * 6 + "|")

    def show_row(name: str, other: dict[Cell, Means]) -> None:
        print_result(f"| {' | '.join(_row(name, usual, other))} |")

    if library:
        show_row("the whole library", measure(plan, seeds, preload=False))
        return
    show_row("none, other seeds", measure(plan, range(4, 7)))
    for name, change in WITHOUT.items():
        show_row(name, measure(plan, seeds, change))


if __name__ == "__main__":
    main()
