"""Turn the evidence of a group of cells into a sample of a claim's measure."""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from fabrepro.claims.intervals import Interval, Sample, propagate, sample_interval
from fabrepro.claims.lab_error import LabError, lab_error
from fabrepro.core.errors import BadInput
from fabrepro.plan.cell import Cell
from fabrepro.plan.scope import Group, is_relative
from fabrepro.record.evidence import Evidence
from fabrepro.study import analysis
from fabrepro.study.claim import Measure
from fabrepro.study.units import Quantity
from fabrepro.workloads.base import Metric, Metrics

_TOO_MANY_FAILURES = "over a fifth of the attempts failed"
_TOO_MANY_MISSING = "over a fifth of the runs are missing"
GAPS = "over a fifth of the runs give no"


@dataclass(frozen=True)
class Measurer:
    """This computes claims' measures from the evidence of one record or one published data set."""

    evidence: Evidence
    metrics: Mapping[str, Metric]
    functions: analysis.Functions
    # fabrepro made the runs, pass by pass. For the rows of a table it is unknown which were made together.
    has_passes: bool = True
    # This has the kernel of each cell, by its id. Each kernel has passes of its own.
    kernels: Mapping[str, str] = field(default_factory=dict)
    # The runs were made in the lab, so every interval includes the lab's own error.
    is_lab: bool = False
    _typical: dict[str, dict[str, float]] = field(default_factory=dict)

    def was_tried(self, group: Group) -> bool:
        """Return whether every cell of the group has at least one run, valid or not."""
        return all(cell.id in self.evidence for cell in group.members)

    def may_be_negative(self, measure: Measure) -> bool:
        """Return whether the measure can be below 0."""
        return bool(measure.function) or any(self.metrics[name].signed for name in measure.subjects)

    def bases(self, measure: Measure, group: Group) -> list[str]:
        """Return the ids of the cells that the measure's speed-ups are taken against."""
        if not (measure.function or is_relative(measure)):
            return []
        return [base for cell in group.members if (base := self.evidence[cell.id].base)]

    def lab_error(self, cell: Cell, metric: Metric) -> LabError | None:
        """Return where a testbed's mean is expected, or None if the cell has no lab runs with this metric."""
        if not self.is_lab or metric.column not in self.typical(cell):
            return None
        # The runs of an older record may have had another offload than the plan: see record/upgrade.py.
        offload = self.evidence[cell.id].offload
        if offload is not None and offload != cell.topology.offload:
            cell = replace(cell, topology=replace(cell.topology, offload=offload))
        return lab_error(cell, metric, self.typical(cell))

    def typical(self, cell: Cell) -> dict[str, float]:
        """Return the median of each metric over the cell's valid runs."""
        if cell.id not in self._typical:
            self._typical[cell.id] = _median_run(list(self.evidence[cell.id].by_repeat.values()))
        return self._typical[cell.id]

    def interval(self, cell: Cell, metric: Metric) -> Interval:
        """Return the interval of a metric in one cell, as a claim on its value would take it."""
        values = self.evidence[cell.id].values(metric.column)
        return sample_interval(Sample(values, lab_errors=self._errors([(cell, metric)])), 0.0)

    def sample(self, measure: Measure, group: Group) -> Sample:
        """Return the measure's runs in one cell of a claim, with the lab's error if they are lab runs."""
        if measure.function or measure.along:
            sample = self.repeats(measure, group)
            if sample.values and len(group.members) > 1:
                medians = [self.typical(cell) for cell in group.members]
                sample = replace(sample, of_medians=self._try_evaluate(measure, group, medians))
            if self.is_lab and sample.values:
                sample = self._with_propagated_error(sample, measure, group)
        else:
            sample = self._of_metrics(measure, group)
        if obstacle := self._machine_obstacles(measure, group):
            return replace(sample, obstacle=obstacle, is_confounded=True)
        return replace(sample, obstacle=self._obstacle(measure, group) or sample.obstacle)

    def repeats(self, measure: Measure, group: Group) -> Sample:
        """Return the value of a trend or a function in each repeat."""
        columns = [] if measure.function else [self.metrics[measure.subject].column]
        runs = [self._runs(cell, columns) for cell in group.members]
        results = [self._evaluate(measure, group, *batch) for batch in self._together(group, runs).items()]
        if measure.along:
            return Sample(results, signed=True, limit=1)
        finite = [value for value in results if math.isfinite(value)]
        # Leaving such repeats out would let the function choose which runs count.
        gap = f"{measure.function} gave no number in some repeats" if finite != results else ""
        return Sample(finite, obstacle=gap)

    def _machine_obstacles(self, measure: Measure, group: Group) -> str:
        """Return the obstacles of the first and the last cell that has one, since they may differ in kind."""
        cells = [*(cell.id for cell in group.members), *self.bases(measure, group)]
        obstacles = [self.evidence[cell].obstacles for cell in cells]
        if measure.function:
            read = list(dict.fromkeys(column for by_column in obstacles for column in by_column))
            if read and self._ignores(measure, group, read):
                return ""
        else:
            read = [self.metrics[name].column for name in measure.subjects]
        causes = [by_column[column] for by_column in obstacles for column in read if column in by_column]
        return ". Also, ".join(dict.fromkeys(causes[:1] + causes[-1:]))

    def _ignores(self, measure: Measure, group: Group, columns: Sequence[str]) -> bool:
        """Return whether a function gives the same in every repeat when its frame lacks these columns."""
        together = self._together(group, [self._runs(cell, []) for cell in group.members])
        evaluate = partial(self._evaluate, measure, group)
        try:
            return all(evaluate(*batch, hidden=columns) == evaluate(*batch) for batch in together.items())
        except BadInput:
            return False

    def _obstacle(self, measure: Measure, group: Group) -> str:
        """Return why the group's valid runs may be a biased sample, or an empty string."""
        members = [self.evidence[cell.id] for cell in group.members]
        for evidence in (*members, *(self.evidence[base] for base in self.bases(measure, group))):
            if evidence.too_many_failures:
                return _TOO_MANY_FAILURES
            # Passes are numbered from 1, so a gap is a run that was lost or taken away.
            if self.has_passes and 5 * len(evidence.by_repeat) < 4 * max(evidence.by_repeat, default=0):
                return _TOO_MANY_MISSING
        if measure.function:
            return ""
        columns = [self.metrics[name].column for name in measure.subjects]
        for cell in group.members:
            total = len(self.evidence[cell.id].by_repeat)
            if 5 * (total - len(self._runs(cell, columns))) > total:
                return f"{GAPS} {' or '.join(measure.subjects)}"
        return ""

    def _runs(self, cell: Cell, columns: Sequence[str]) -> dict[int, Metrics]:
        """Return, by repeat, the cell's valid runs that have all these columns."""
        by_repeat = sorted(self.evidence[cell.id].by_repeat.items())
        return {repeat: run for repeat, run in by_repeat if all(run.get(c) is not None for c in columns)}

    def _shuffled(self, cell: Cell, runs: Mapping[int, Metrics]) -> dict[int, Metrics]:
        order = self.evidence[cell.id].in_neutral_order(cell.id)
        return {repeat: runs[repeat] for repeat in order if repeat in runs}

    def _share_passes(self, group: Group, runs: Sequence[Mapping[int, Metrics]]) -> bool:
        """Return whether each run of one cell was made in the same pass as a run of every other."""
        kernels = {self.kernels.get(cell.id) for cell in group.members}
        same_repeats = all(by_repeat.keys() == runs[0].keys() for by_repeat in runs)
        return len(runs) == 1 or (self.has_passes and len(kernels) == 1 and same_repeats)

    def _together(self, group: Group, runs: Sequence[Mapping[int, Metrics]]) -> dict[int, list[Metrics]]:
        """Return one run of each cell for each repeat, leaving no run out.

        Without common passes, each cell's runs are shuffled and split into as many batches as the
        smallest cell has runs, and a batch counts as one run with its median values.
        """
        if self._share_passes(group, runs):
            return {repeat: [by_repeat[repeat] for by_repeat in runs] for repeat in runs[0]}
        batches = min(map(len, runs))
        cells = [list(self._shuffled(*pair).values()) for pair in zip(group.members, runs, strict=True)]
        return {start + 1: [_median_run(cell[start::batches]) for cell in cells] for start in range(batches)}

    def _of_metrics(self, measure: Measure, group: Group) -> Sample:
        """Return the sample of a value, a ratio or a difference."""
        metrics = [self.metrics[name] for name in measure.subjects]
        runs = [self._runs(cell, [metric.column for metric in metrics]) for cell in group.members]
        is_paired = self._share_passes(group, runs)
        bases = self.bases(measure, group)
        if bases and (len(runs) == 1 or not is_paired):
            runs = [self._shuffled(*pair) for pair in zip(group.members, runs, strict=True)]
        sides = [
            [value for run in by_repeat.values() if (value := run[metric.column]) is not None]
            for by_repeat in runs
            for metric in metrics
        ]
        if bases:
            # Speed-ups that were taken against the same run of the smallest cell are not independent.
            independent = min(len(self.evidence[base].by_repeat) for base in bases)
            sides = [_in_batches(side, independent) for side in sides]
        errors = self._errors([(cell, metric) for cell in group.members for metric in metrics])
        if measure.ratio:
            return _ratio(Sample(sides[0], sides[1], is_paired=is_paired, lab_errors=errors))
        if measure.difference:
            return Sample(sides[0], subtracted=sides[1], is_paired=is_paired, signed=True, lab_errors=errors)
        return Sample(sides[0], lab_errors=errors)

    def _errors(self, sides: Sequence[tuple[Cell, Metric]]) -> list[Interval]:
        """Return the lab's error of each side, or nothing unless every side has one."""
        errors = []
        for cell, metric in sides:
            if not (error := self.lab_error(cell, metric)):
                return []
            errors.append(Interval(self.typical(cell)[metric.column], error.low, error.high))
        return errors

    def _with_propagated_error(self, sample: Sample, measure: Measure, group: Group) -> Sample:
        """Add how far the lab's error in the group's metrics can move a trend or a function."""
        rows = [
            {
                metric.column: error
                for metric in (cell.metrics if measure.function else [self.metrics[measure.subject]])
                for error in self._errors([(cell, metric)])
            }
            for cell in group.members
        ]
        if spread := propagate(partial(self._try_evaluate, measure, group), rows):
            return replace(sample, lab_errors=[spread])
        return replace(sample, obstacle=f"{measure.subject} gave no number within the lab's error")

    def _try_evaluate(self, measure: Measure, group: Group, runs: Sequence[Metrics]) -> float:
        """Return a trend or a function of values that no single repeat had, or NaN if it fails."""
        try:
            return self._evaluate(measure, group, min(self.evidence[group.members[0].id].by_repeat), runs)
        except BadInput:
            # The function has worked on every real repeat, so only these values are at fault.
            return math.nan

    def _evaluate(
        self, measure: Measure, group: Group, repeat: int, runs: Sequence[Metrics], hidden: Sequence[str] = ()
    ) -> float:
        """Return a trend or a function of one run from each cell. A function's frame lacks `hidden`."""
        if measure.along:
            along = [v.value for c in group.members if isinstance(v := c.values[measure.along], Quantity)]
            column = self.metrics[measure.subject].column
            return _spearman(along, [value for run in runs if (value := run[column]) is not None])
        import pandas as pd

        rows = [
            {
                **cell.columns,
                "experiment": cell.experiment,
                "repeat": repeat,
                **{metric.column: math.nan for metric in cell.metrics},
                **{column: value for column, value in run.items() if value is not None},
            }
            for cell, run in zip(group.members, runs, strict=True)
        ]
        frame = pd.DataFrame(rows).drop(columns=list(hidden), errors="ignore")
        with analysis.errors_in_user_code():
            result = self.functions[measure.subject](frame)
            return math.nan if result is None else float(result)


def _median_run(runs: Sequence[Metrics]) -> dict[str, float]:
    """Return the median of each metric, over the runs that have it."""
    by_column: dict[str, list[float]] = {}
    for run in runs:
        for column, value in run.items():
            if isinstance(value, int | float):
                by_column.setdefault(column, []).append(value)
    return {column: statistics.median(values) for column, values in by_column.items()}


def _in_batches(values: Sequence[float], batches: int) -> list[float]:
    """Split the values round-robin into at most so many batches, and return each batch's median."""
    return [statistics.median(values[start::batches]) for start in range(min(batches, len(values)))]


def _ratio(sample: Sample) -> Sample:
    """Return the sample with no divisor below 0, so that `of − threshold × to` has the right sign."""
    values, divisors = sample.sides
    lowest, highest = min(divisors, default=0), max(divisors, default=0)
    if lowest < 0 < highest:
        return Sample([], obstacle="the divisor changes sign between repeats")
    if lowest < 0:
        values, divisors = [-value for value in values], [-value for value in divisors]
        errors = [error.scaled(-1) for error in sample.lab_errors]
        sample = replace(sample, values=values, divisors=divisors, lab_errors=errors)
    if divisors and not any(divisors) and min(values, default=0) < 0:
        return Sample([], obstacle="a negative number is divided by 0")
    return sample


def _spearman(along: Sequence[float], values: Sequence[float]) -> float:
    from scipy.stats import spearmanr

    # The result is rounded, so that a perfect order gives exactly 1.
    return round(float(spearmanr(along, values).statistic), 12) if len(set(values)) > 1 else 0.0
