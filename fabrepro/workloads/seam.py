"""What every workload offers."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol

from fabrepro.study.fields import Model
from fabrepro.study.units import SUFFIX, Kind
from fabrepro.testbed.capacity import Demand
from fabrepro.testbed.job import Cost, Facts, Job, Outcome
from fabrepro.testbed.topology import Topology

Status = Literal["valid", "invalid", "failed"]
Metrics = Mapping[str, float | None]  # by column


@dataclass(frozen=True)
class Metric:
    name: str
    kind: Kind
    label: str
    # Plotted by default; the others describe the run more than they are its result.
    headline: bool = False
    # Of the flows with this name, and not of the whole run.
    group: str = ""
    # Its name among the parts that a run's time is broken into.
    part: str = ""
    signed: bool = False
    # Such as "median", where it sums many samples up.
    statistic: str = ""
    # Of this part of the run's time.
    phase: str = ""
    # It is read from the output of one of the study's own commands.
    is_users: bool = False

    @property
    def title(self) -> str:
        whose, when = f" of {self.group}" * bool(self.group), f", {self.phase}" * bool(self.phase)
        return f"{self.statistic} {self.label}{whose}{when}".strip()

    @property
    def variant(self) -> str:
        """What tells it from others with its label."""
        return ", ".join(filter(None, (self.statistic, self.group, self.phase))) or "all"

    @property
    def column(self) -> str:
        return self.name + SUFFIX[self.kind]


# These come from two runs, so the record fills them in.
SPEEDUP = Metric("speedup", "number", "speed-up", headline=True)
EFFICIENCY = Metric("efficiency", "fraction", "efficiency", headline=True)


@dataclass(frozen=True)
class Computation:
    """A run that is timed on cores or GPUs of its own."""

    demand: Demand
    # Its ranks, atoms and the like. runs.csv has them, and an imported row must agree with them.
    counts: Mapping[str, int]
    # Those of the study's that it names.
    files: Sequence[str]
    # The same for runs that differ only in their number of ranks or GPUs.
    problem: str
    # The problem grows with that number.
    is_weak: bool
    # The column that speed-up is taken from.
    time: str


# What a run can have over time, in the order of a figure's rows.
SERIES: dict[str, Kind] = {
    "goodput": "rate",
    "rtt": "time",
    "cwnd": "packets",
    "ssthresh": "packets",
    "latency": "time",
    "fct": "time",
    "queue": "size",
    "drops": "number",
    "marks": "number",
}
# Each point of these is an observation of its own, so a CDF can pool them.
_SAMPLES = ("latency", "fct")
# The metric that a study has only if its runs have that series.
_WITH = {
    "rtt": "mean_rtt",
    "ssthresh": "cwnd",
    "latency": "latency_p50",
    "fct": "fct_p50",
    "queue": "queue_delay",
}


def series_of(metrics: Mapping[str, Metric]) -> list[str]:
    return [name for name in SERIES if _WITH.get(name, name) in metrics]


def samples_of(metrics: Mapping[str, Metric]) -> dict[str, Metric]:
    named = (name for name in _SAMPLES if name in series_of(metrics) and name not in metrics)
    return {name: Metric(name, SERIES[name], metrics[_WITH[name]].label) for name in named}


@dataclass(frozen=True)
class Series:
    name: str
    points: Sequence[tuple[float, float]]  # each a time and a value
    # Before this, the run was warming up.
    counts_from_s: float
    flow: int | None = None
    group: str = ""

    @property
    def kind(self) -> Kind:
        return SERIES[self.name]


@dataclass(frozen=True)
class Doubt:
    reason: str
    # Otherwise the run is only flagged.
    is_fatal: bool


@dataclass(frozen=True)
class Obstacle:
    """Why a metric of a valid run may say more about the machine than about the study."""

    cause: str
    # Otherwise it may be a count that no machine changes, which shows in its being the same in every run.
    is_timed: bool


@dataclass(frozen=True)
class Judgement:
    status: Status
    reason: str = ""
    metrics: Metrics = field(default_factory=dict)
    flows: Sequence[Mapping[str, object]] = ()
    # A stage's results. Its one run has all its replicates or seeds.
    by_repeat: Mapping[int, Metrics] = field(default_factory=dict)
    # By column.
    obstacles: Mapping[str, Obstacle] = field(default_factory=dict)
    # The failure points to a mistake in the study, so another attempt would go the same way.
    is_mistake: bool = False


class Workload(Protocol):
    """`settings` is always an instance of the workload's own `Settings`."""

    @property
    def Settings(self) -> type[Model]: ...

    @property
    def PROGRAMS(self) -> Mapping[str, Sequence[str]]: ...

    def metrics(self, written: Mapping[str, Any]) -> Sequence[Metric]:
        """Of a `workload:` block that has not been checked yet."""

    def needs(self, settings: Any) -> frozenset[str]: ...

    def misfit(self, settings: Any, topology: Topology) -> str:
        """Why it cannot run on this topology, as a cause and a way out."""

    def arrange(self, settings: Any, topology: Topology) -> Topology:
        """The builder's topology, with what the workload sets in it."""

    def terms(self, settings: Any) -> str:
        """What decides its metrics and is no part of a run's key. To change it is to edit a claim."""

    def runs_commands(self, settings: Any) -> bool:
        """Of the study's own, which then may read any of its files."""

    def computation(self, settings: Any) -> Computation | None: ...

    def cost(self, settings: Any, topology: Topology) -> Cost: ...

    def job(self, key: str, seed: int, settings: Any, topology: Topology, facts: Facts) -> Job: ...

    def judge(self, settings: Any, job: Job, outcome: Outcome, folder: Path) -> Judgement: ...

    def series(self, settings: Any, job: Job, folder: Path) -> Iterable[Series]:
        """Of a valid run."""

    def complete(self, settings: Any, topology: Topology, given: Metrics) -> Metrics:
        """With the metrics that follow from those given."""

    def doubts(self, settings: Any, topology: Topology, given: Metrics) -> Iterable[Doubt]:
        """About the completed metrics of a run that was made elsewhere."""
