"""What the queues and the ping probe show of the path, over any span of a run."""

from __future__ import annotations

import pathlib
import re
import statistics
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

from fabrepro.testbed import watching
from fabrepro.testbed.changes import mean_rate_bps, time_to_send_s
from fabrepro.testbed.job import output_of
from fabrepro.testbed.topology import Port, Topology
from fabrepro.testbed.watching import QueueSample
from fabrepro.workloads.base import Metric, Problem, Series
from fabrepro.workloads.common.readings import percentile
from fabrepro.workloads.common.settings import SharedSettings

# MERGED: How long packets waited in a queue, from its cumulative arrivals and departures.
# The link's mean rate between two times.
MeanRate = Callable[[float, float], float]


def mean_wait_s(
    samples: Sequence[QueueSample], from_s: float, to_s: float, mean_rate: MeanRate
) -> float | None:
    """Return the mean wait of the bytes that left the queue in that time, or None if it held them all.

    A byte's wait is the horizontal distance between the two curves, which are straight between samples.
    So this holds while the rate changes, and through an outage. The rate only places the span's ends.
    """
    times = [0.0, *(each.time_s for each in samples)]
    left = [each.left_bytes or 0 for each in samples]
    departed = [left[0], *left]
    # The size of dropped packets is an estimate, which must not turn the curve back.
    entered = (size + each.backlog_bytes for size, each in zip(left, samples, strict=True))
    arrived = list(accumulate([left[0], *entered], max))
    first, last = (_departed_by(time_s, times, departed, mean_rate) for time_s in (from_s, to_s))
    # A few packets slip through as an outage begins, and they would say nothing of those that it holds.
    if first == last or not mean_rate(from_s, to_s):
        is_held = any(each.backlog_bytes for each in samples if from_s < each.time_s <= to_s)
        return None if is_held else 0.0
    total = _sum_of_times(times, departed, first, last) - _sum_of_times(times, arrived, first, last)
    return max(0.0, total / (last - first))


def _departed_by(
    time_s: float, times: Sequence[float], departed: Sequence[int], mean_rate: MeanRate
) -> float:
    """Share the bytes between two samples out by what the link could send before that time and after it."""
    late = bisect_left(times, time_s)
    if late in (0, len(times)):
        return departed[min(late, len(times) - 1)]
    early_s, late_s = times[late - 1], times[late]
    before = mean_rate(early_s, time_s) * (time_s - early_s)
    after = mean_rate(time_s, late_s) * (late_s - time_s)
    share = before / (before + after) if before else 0.0
    return departed[late - 1] + share * (departed[late] - departed[late - 1])


def _sum_of_times(times: Sequence[float], curve: Sequence[int], first: float, last: float) -> float:
    """Add up, for each byte from `first` to `last`, the time at which the curve passed it."""
    total, start = 0.0, max(0, bisect_left(curve, first) - 1)
    for (early_s, low), (late_s, high) in pairwise(zip(times[start:], curve[start:], strict=True)):
        if low >= last:
            break
        bottom, top = max(low, first), min(high, last)
        if top > bottom:
            middle_s = early_s + (late_s - early_s) * ((bottom + top) / 2 - low) / (high - low)
            total += middle_s * (top - bottom)
    return total


Row = dict[str, Any]
_PING = "probe-ping"
_STATISTICS = {
    "p50": "median",
    "p95": "95th percentile",
    "p99": "99th percentile",
    "mean": "mean",
    "max": "highest",
}
# These serve a new flow first.
_FLOW_QUEUES = ("fq", "fq_codel", "cake")
_MIN_BUSY_SAMPLES = 10
COUNTED = "packets at the queue"
OF_THE_QUEUE = (
    Metric("queue_delay", "time", "queue delay"),
    Metric("queue_fill", "fraction", "queue's share of the buffer"),
    Metric("drops", "number", COUNTED, statistic="dropped"),
    Metric("marks", "number", COUNTED, statistic="marked"),
)


def distribution(name: str, label: str, headline: str = "") -> list[Metric]:
    return [
        Metric(f"{name}_{key}", "time", label, key == headline, statistic=says)
        for key, says in _STATISTICS.items()
    ]


def summary(name: str, seconds: Sequence[float]) -> Row:
    """The columns of a `distribution`."""
    if not seconds:
        return {}
    shares = {f"{name}_p{percent}_s": percentile(seconds, percent / 100) for percent in (50, 95, 99)}
    return {**shares, f"{name}_mean_s": statistics.fmean(seconds), f"{name}_max_s": max(seconds)}


def has_probe(written: Mapping[str, Any], name: str) -> bool:
    """A swept probe may be any."""
    probes = written.get("probes") or ()
    return any(
        str(each).lower() == name or "$" in str(each)
        for each in ([probes] if isinstance(probes, str) else probes)
    )


def of_the_ping(written: Mapping[str, Any]) -> list[Metric]:
    lost = Metric("ping_loss", "fraction", "share of pings lost")
    return [*distribution("latency", "latency", "p95"), lost] * has_probe(written, "ping")


def in_phases(written: Mapping[str, Any], metrics: Sequence[Metric]) -> Iterator[Metric]:
    phases = written.get("phases")
    for phase in phases if isinstance(phases, dict) else ():
        yield from (
            replace(each, name=f"{phase}_{each.name}", phase=phase, headline=False) for each in metrics
        )


def spans_of(settings: SharedSettings, from_s: float) -> dict[str, tuple[float, float]]:
    """Return the measured time and each phase, by the words that name it in a sentence."""
    phases = {f" in the phase {name}": span for name, span in settings.phases.items()}
    return {"": (from_s, settings.duration), **phases}


def rounded(found: Mapping[str, float | None]) -> Row:
    return {
        column: value and round(value, 0 if column.endswith("_bps") else 7) for column, value in found.items()
    }


def ping(settings: SharedSettings, topology: Topology) -> list[watching.StepAt]:
    if not (period_s := settings.ping_period_s):
        return []
    path = topology.paths[0]
    rates = [path.rate_bps, *(event.bottleneck.rate_bps for event in topology.events)]
    slowest_bps = min(rate for rate in rates if rate)
    # A reply that is still in a queue when the run ends is not lost.
    patience_s = 1 + 2 * 8 * path.pipe_bytes / slowest_bps
    arguments = path.receiver_address, period_s, patience_s
    return [
        lambda after_s: watching.on_node(_PING, path.sender, "echo", *arguments, after_s, settings.duration)
    ]


@dataclass(frozen=True)
class Watched:
    topology: Topology
    queues: Mapping[Port, Sequence[QueueSample]]
    # When each left, and its RTT.
    pings: Sequence[tuple[float, float | None]]
    # The traffic may come in bursts that begin and end between two samples.
    has_bursts: bool

    @classmethod
    def read(cls, topology: Topology, folder: pathlib.Path, has_bursts: bool) -> Watched:
        queues = {
            port: watching.queue_samples(folder, name)
            for name, port in watching.sampled_queues(topology).items()
        }
        rows = re.findall(r"^(\d+\.\d+) (?:(\d+\.\d+)|-)$", output_of(folder, _PING), re.MULTILINE)
        pings = [(float(time), float(rtt) if rtt else None) for time, rtt in rows]
        return cls(topology, queues, pings, has_bursts)

    def faults(self, settings: SharedSettings, steps: Mapping[str, int]) -> Iterator[str]:
        for name, port in watching.sampled_queues(self.topology).items():
            if name in steps and len(self.queues[port]) < 10 * settings.duration:
                yield "the queue was not sampled for the whole time"
        if (period_s := settings.ping_period_s) and len(self.pings) < round(settings.duration / period_s):
            yield "the ping probe did not run for the whole time"

    def within(self, from_s: float, to_s: float) -> Row:
        sent = [rtt for time_s, rtt in self.pings if from_s <= time_s < to_s]
        rtts = [rtt for rtt in sent if rtt is not None]
        lost = {"ping_loss_fraction": 1 - len(rtts) / len(sent)} if sent else {}
        return {**self._of_queues(from_s, to_s), **summary("latency", rtts), **lost}

    def gaps(self, spans: Mapping[str, tuple[float, float]]) -> Iterator[str]:
        """Say why a span has no queue delay. The keys are the words that name each span."""
        for when, span in spans.items():
            if self._misses_bursts(*span):
                yield f"there is no queue delay{when}, since too few samples saw the traffic's short bursts"
            elif self._of_queues(*span).get("queue_delay_s", 0) is None:
                yield f"there is no queue delay{when}, since no packet left the queue"

    def wait_s(self, at_s: float, is_back: bool) -> float:
        """Return how long the first packet of a new flow waits, if it reaches that way's queue then."""
        wait_s = 0.0
        for port, samples in self.queues.items():
            assert port.bottleneck
            if samples and port.is_back == is_back and port.bottleneck.queue not in _FLOW_QUEUES:
                nearest = min(samples, key=lambda each: abs(each.time_s - at_s))
                wait_s += time_to_send_s(self.topology, is_back, at_s, nearest.backlog_bytes)
        return wait_s

    def series(self, from_s: float) -> Iterator[Series]:
        yield Series("latency", [(time_s, rtt) for time_s, rtt in self.pings if rtt is not None], from_s)
        for port, samples in self.queues.items():
            group = "" if len(self.queues) == 1 else "way back" if port.is_back else f"at {port.node}"
            yield Series(
                "queue", [(each.time_s, each.backlog_bytes) for each in samples], from_s, group=group
            )
            for name in self._counters:
                counts = [(each.time_s, getattr(each, name)) for each in samples]
                yield Series(name, counts * bool(counts and counts[-1][1]), from_s, group=group)

    @property
    def _counters(self) -> tuple[str, ...]:
        """With offload, the queue counts a whole burst as one drop."""
        return () if self.topology.offload else ("drops", "marks")

    def _of_queues(self, from_s: float, to_s: float) -> Row:
        delays, fills = [], []
        for port, samples in self.queues.items():
            assert port.bottleneck
            if not (inside := [each for each in samples if from_s < each.time_s <= to_s]):
                return {}
            delays.append(self._delay_s(port, from_s, to_s))
            fills.append(
                statistics.fmean(each.backlog_bytes for each in inside) / port.bottleneck.buffer_bytes
            )
        if not delays:
            return {}
        counts = {name: self._rise(name, from_s, to_s) for name in self._counters}
        is_unknown = None in delays or self._misses_bursts(from_s, to_s)
        delay_s = None if is_unknown else sum(filter(None, delays))
        return {"queue_delay_s": delay_s, "queue_fill_fraction": max(fills), **counts}

    def _misses_bursts(self, from_s: float, to_s: float) -> bool:
        """Return whether so few samples saw any backlog that most of the waiting may lie between them."""
        if not self.has_bursts:
            return False
        busy: dict[float, bool] = {}
        for each in (each for samples in self.queues.values() for each in samples):
            if from_s < each.time_s <= to_s:
                busy[each.time_s] = busy.get(each.time_s, False) or bool(each.backlog_bytes)
        return sum(busy.values()) < min(_MIN_BUSY_SAMPLES, len(busy) / 2)

    def _delay_s(self, port: Port, from_s: float, to_s: float) -> float | None:
        samples = self.queues[port]
        if samples[0].left_bytes is not None:
            return mean_wait_s(samples, from_s, to_s, partial(mean_rate_bps, self.topology, port.is_back))
        # Earlier releases stored only the backlog. It gives the wait of a packet that joins it.
        inside = (each for each in samples if from_s < each.time_s <= to_s)
        return statistics.fmean(
            time_to_send_s(self.topology, port.is_back, each.time_s, each.backlog_bytes) for each in inside
        )

    def _rise(self, counter: str, from_s: float, to_s: float) -> int | None:
        def so_far(time_s: float) -> list[int | None]:
            before = ([each for each in samples if each.time_s <= time_s] for samples in self.queues.values())
            return [getattr(samples[-1], counter) for samples in before if samples]

        first, last = so_far(from_s), so_far(to_s)
        return None if None in last else sum(filter(None, last)) - sum(filter(None, first))


def plain_name(metric: Metric) -> str:
    """Return the metric's name without its phase and its group."""
    name = metric.name
    for prefix in filter(None, (metric.phase, metric.group)):
        name = name.removeprefix(f"{prefix}_")
    return name


def is_of_a_command(settings: SharedSettings, metric: Metric) -> bool:
    return metric.name in settings.readings or metric.name in (f"{name}_time" for name in settings.commands)


def why_absent(settings: SharedSettings, topology: Topology, metric: Metric) -> Problem | None:
    """Return why no run with these settings can have the metric, or None if one can."""
    name = plain_name(metric)
    if is_of_a_command(settings, metric):
        return None
    if name == "ping_rtt" and not topology.path:
        return "there is no path", "Use builder: line."
    if name in (each.name for each in OF_THE_QUEUE) and not topology.narrow_ports:
        return "there is no bottleneck whose queue could be watched", "Give the topology a 'rate'."
    if metric.label == COUNTED and topology.offload:
        return "with offload the queue takes a burst for one packet", "Give the topology offload: off."
    if name.startswith("latency_") or name == "ping_loss":
        return _why_no_ping(settings, metric)
    return None


def _why_no_ping(settings: SharedSettings, metric: Metric) -> Problem | None:
    if not (period_s := settings.ping_period_s):
        return "there is no ping probe", "Add probes: ping to the workload."
    from_s, to_s = settings.phases.get(metric.phase, (0, settings.duration))
    # Each ping leaves in the middle of its period.
    if from_s + (period_s / 2 - from_s) % period_s >= to_s:
        return "no ping is sent in that time", "Shorten the probe's period."
    return None
