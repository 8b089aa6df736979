"""Measure the lab's error against the published data of papers A, C and D. Prints Markdown tables.

The ranges are fitted on every second cell of paper C and on the cells of papers A and D. They belong in
fabrepro/claims/error_kinds.py. The coverage is that of the ranges which are there now.
"""

from __future__ import annotations

import csv
import math
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import click
from scipy.stats import t as student

from fabrepro.claims.error_kinds import COUNT_OFFSET, Kind, Situation, scaled
from fabrepro.claims.intervals import metric_interval
from fabrepro.claims.lab_error import lab_error
from fabrepro.core import environment
from fabrepro.core.console import print_result
from fabrepro.plan.cell import Cell
from fabrepro.plan.plan import Plan, make_plan
from fabrepro.record.published import read_published
from fabrepro.record.store import Record
from fabrepro.study import analysis
from fabrepro.study.load import load
from fabrepro.testbed import congestion
from fabrepro.workloads.base import Metric

RATES = [10e6, 20e6, 50e6, 100e6, 250e6, 500e6, 750e6, 1000e6]
RTTS = [0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2]
Runs = Mapping[str, list[float]]  # by column


@dataclass(frozen=True)
class Pair:
    """One metric of one cell, in the lab and as published."""

    cell: Cell
    name: str
    lab: Runs
    published: float

    @property
    def metric(self) -> Metric:
        """Return the cell's metric that has this pair's name."""
        return next(metric for metric in self.cell.metrics if metric.name == self.name)

    @property
    def typical(self) -> dict[str, float]:
        """Return the lab's median of each metric, by column."""
        return {column: statistics.median(values) for column, values in self.lab.items()}

    @property
    def value(self) -> float:
        """Return the lab's median of this pair's metric."""
        return statistics.median(self.lab[self.metric.column])

    @property
    def kind(self) -> Kind | None:
        """Return the kind of error that the lab states for this metric, or None if no data applies."""
        situation = Situation(self.cell, self.metric, self.typical)
        if self.name == "goodput":
            return situation.goodput_kind(self.value / situation.capacity_bps(situation.selected))
        if self.name == "retransmits":
            return situation.retransmits_kind(self.value)
        return situation.fairness_kind() if self.name == "jain" else situation.share_kind(self.value)

    @property
    def interval(self) -> tuple[float, float]:
        """Return the lab's error and the repeats' interval, combined by the root sum of squares."""
        error = lab_error(self.cell, self.metric, self.typical)
        repeats = metric_interval(self.lab[self.metric.column])
        below = math.hypot(self.value - error.low, repeats.estimate - repeats.low)
        above = math.hypot(error.high - self.value, repeats.high - repeats.estimate)
        return repeats.estimate - below, repeats.estimate + above


def is_fitted_on(cell: Cell) -> bool:
    """Return whether a cell is in the fitted half: the black squares of paper C's grid of rates and RTTs."""
    columns = cell.columns
    return (RATES.index(float(columns["rate_bps"])) + RTTS.index(float(columns["rtt_s"]))) % 2 == 0


def prediction_interval(errors: Sequence[float]) -> tuple[float, float]:
    """Return the 95% t prediction interval of one more cell's error, widened to hold 0."""
    count, mean = len(errors), statistics.fmean(errors)
    half = student.ppf(0.975, count - 1) * statistics.stdev(errors) * math.sqrt(1 + 1 / count)
    return min(0.0, mean - half), max(0.0, mean + half)


def plan_of(paper: str) -> Plan:
    """Return the plan of a bundled BBR paper, by its letter."""
    return make_plan(
        load(str(environment.bundled("studies") / f"bbr-paper-{paper}/study.yaml")), congestion.ANY
    )


def lab_runs(plan: Plan, record: Path) -> dict[Cell, Runs]:
    """Read a record's runs.csv, which the example reports have too."""
    by_values = defaultdict(list)
    swept = sorted({column for cell in plan.cells for column in cell.columns})
    for row in _rows(record / "runs.csv"):
        if row["status"] == "valid":
            key = (row["experiment"], *(_plain(row.get(column)) for column in swept))
            by_values[key].append(row)
    runs: dict[Cell, Runs] = {}
    for cell in plan.cells:
        if rows := by_values.get((cell.experiment, *(_plain(cell.columns.get(column)) for column in swept))):
            columns = (metric.column for metric in cell.metrics)
            runs[cell] = {
                c: [float(row[c]) for row in rows] for c in columns if all(row.get(c) for row in rows)
            }
    return runs


def published_means(plan: Plan, names: Sequence[str]) -> list[dict[tuple[Cell, str], float]]:
    """Return the means of each data set that the study names."""
    with tempfile.TemporaryDirectory() as folder:
        record = Record(Path(folder))
        record.scratch.mkdir()
        data_sets = read_published(record, plan, analysis.run(plan.source))
    if missing := next((data.missing for data in data_sets if data.missing), None):
        raise click.ClickException(missing)
    return [
        {
            (cell, metric.name): statistics.fmean(values)
            for cell in plan.cells
            for metric in cell.metrics
            if metric.name in names and cell.id in data.evidence
            if (values := data.evidence[cell.id].values(metric.column))
        }
        for data in data_sets
    ]


def paper_c(record: Path) -> tuple[list[Pair], list[Pair]]:
    """Return the pairs with the data of Linux 5.15, and those with CUBIC's of Linux 5.13."""
    plan = plan_of("c")
    runs = {
        tuple(c.columns.items()): (c, values)
        for c, values in lab_runs(plan, record).items()
        if c.experiment == "grid"
    }
    first, second = (
        [
            Pair(runs[key][0], name, runs[key][1], mean)
            for (cell, name), mean in means.items()
            if (key := tuple(cell.columns.items())) in runs
        ]
        for means in published_means(plan, ("goodput", "retransmits"))
    )
    return first, second


def paper_a(record: Path) -> Iterator[Pair]:
    """Yield the pairs of BBR's share in paper A, for the cells in which both algorithms have flows."""
    plan = plan_of("a")
    runs = lab_runs(plan, record)
    [means] = published_means(plan, ("bbr_share",))
    for (cell, name), mean in means.items():
        if cell in runs and 0 < float(cell.columns["k"]) < 50:
            yield Pair(cell, name, runs[cell], mean)


def paper_d(record: Path, tables: Path) -> Iterator[Pair]:
    """Yield the pairs of BBR's share and of Jain's index in paper D."""
    shares: dict[tuple[str | float, ...], float] = {}
    for row in _rows(tables / "single_loss_flow_trial1.csv"):
        setting = (float(row["capacity_mbps"]) * 1e6, float(row["buffer_bdp"]), float(row["n_bbr"]))
        bbr, other = float(row["bbr_total_mbps"]), float(row["loss_flow_mbps"])
        shares[(row["bbr_version"], row["loss_cc"], *setting)] = bbr / (bbr + other)
    indices: dict[tuple[str | float, ...], list[float]] = defaultdict(list)
    for row in _rows(tables / "multi_flow_jfi.csv"):
        indices[row["pair"], float(row["buffer_bdp"])].append(float(row["jfi"]))
    for cell, runs in lab_runs(plan_of("d"), record).items():
        at = cell.columns
        if cell.experiment == "multi":
            yield Pair(cell, "jain", runs, statistics.fmean(indices[at["pair"], at["buffer_bdp"]]))
        else:
            yield Pair(
                cell, "bbr_share", runs, shares[at["version"], at["rival"], at["rate_bps"], at["x"], at["n"]]
            )


def print_ranges(pairs: Sequence[Pair]) -> None:
    """Print the fitted range of each kind of cell, beside the range that is in the code."""
    errors: dict[Kind, list[float]] = defaultdict(list)
    for pair in pairs:
        if (kind := pair.kind) and kind.is_measured:
            errors[kind].append(scaled(pair.published, kind.scale) - scaled(pair.value, kind.scale))
    print_result("| kind | scale | cells | low | high | in error_kinds.py |\n" + "|---" * 6 + "|")
    for kind, values in errors.items():
        low, high = prediction_interval(values)
        fitted = f"{len(values)} | {low:.4f} | {high:.4f}"
        print_result(f"| {kind.name} | {kind.scale} | {fitted} | {kind.low}, {kind.high} |")


def print_coverage(sets: Mapping[str, Sequence[Pair]]) -> None:
    """Print, for each set of pairs, how often the published mean lies inside the lab's interval."""
    print_result(
        "\n| cells | metric | published mean inside the interval | median half-width |\n" + "|---" * 4 + "|"
    )
    for title, pairs in sets.items():
        for name in dict.fromkeys(pair.name for pair in pairs):
            intervals = [(pair, *pair.interval) for pair in pairs if pair.name == name]
            inside = sum(low <= pair.published <= high for pair, low, high in intervals)
            width = statistics.median(
                (high - low) / 2 / pair.value for pair, low, high in intervals if pair.value
            )
            coverage = f"{inside} of {len(intervals)} ({inside / len(intervals):.0%})"
            print_result(f"| {title} | {name} | {coverage} | {width:.1%} |")


def print_agreement(pairs: Sequence[Pair]) -> None:
    """Print how closely the lab's means agree with paper C's."""
    means = [(pair.name, statistics.fmean(pair.lab[pair.metric.column]), pair.published) for pair in pairs]
    goodputs = [abs(lab / published - 1) for name, lab, published in means if name == "goodput"]
    counts = [
        (lab + COUNT_OFFSET) / (theirs + COUNT_OFFSET) for name, lab, theirs in means if name != "goodput"
    ]
    print_result(f"\nPaper C, Linux 5.15, {len(goodputs)} cells:")
    print_result(f"- goodput within 5%: {sum(value <= 0.05 for value in goodputs)}")
    print_result(f"- median difference in goodput: {statistics.median(goodputs):.2%}")
    print_result(f"- retransmissions within a factor of 2: {sum(0.5 <= value <= 2 for value in counts)}")


def _rows(file: Path) -> list[dict[str, str]]:
    return list(csv.DictReader(file.read_text(encoding="utf-8").splitlines()))


def _plain(value: str | float | None) -> str:
    try:
        return f"{float(value):.9g}" if value is not None else ""
    except ValueError:
        return str(value)


_FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)


@click.command(help=__doc__)
@click.option(
    "--a", "a", type=_FOLDER, default="reports/bbr-paper-a/example", help="A lab record of paper A."
)
@click.option(
    "--c", "c", type=_FOLDER, default="reports/bbr-paper-c/example", help="A lab record of paper C."
)
@click.option(
    "--d", "d", type=_FOLDER, default="reports/bbr-paper-d/example", help="A lab record of paper D."
)
@click.option(
    "--d-tables",
    type=_FOLDER,
    help="Paper D's published values, as docs/validation/lab-error.md describes them.",
)
def main(a: Path, c: Path, d: Path, d_tables: Path | None) -> None:
    """Print the ranges, their coverage, and the agreement with paper C."""
    on_5_15, on_5_13 = paper_c(c)
    fitted = {
        "C, the half fitted on": [pair for pair in on_5_15 if is_fitted_on(pair.cell)],
        "A, fitted on": list(paper_a(a)),
        "D, fitted on": list(paper_d(d, d_tables)) if d_tables else [],
    }
    print_ranges([pair for pairs in fitted.values() for pair in pairs])
    others = {
        "C, the other half": [pair for pair in on_5_15 if not is_fitted_on(pair.cell)],
        "C, CUBIC on Linux 5.13": on_5_13,
        "C, all of BBR's": [pair for pair in on_5_15 if pair.cell.columns["cc"] == "bbr1"],
    }
    print_coverage(fitted | others)
    print_agreement(on_5_15)


if __name__ == "__main__":
    main()
