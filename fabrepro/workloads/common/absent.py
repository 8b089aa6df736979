"""Which metrics of the path a run can never have."""

from __future__ import annotations

from fabrepro.testbed.topology import Topology
from fabrepro.workloads.common.path import COUNTED, OF_THE_QUEUE
from fabrepro.workloads.common.settings import Timed
from fabrepro.workloads.seam import Metric

# A cause, and a hint.
Absence = tuple[str, str]


def plain_name(metric: Metric) -> str:
    """Return the metric's name without its phase and its group."""
    name = metric.name
    for prefix in filter(None, (metric.phase, metric.group)):
        name = name.removeprefix(f"{prefix}_")
    return name


def is_of_a_command(settings: Timed, metric: Metric) -> bool:
    return metric.name in settings.readings or metric.name in (f"{name}_time" for name in settings.commands)


def why_absent(settings: Timed, topology: Topology, metric: Metric) -> Absence | None:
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


def _why_no_ping(settings: Timed, metric: Metric) -> Absence | None:
    if not (period_s := settings.ping_period_s):
        return "there is no ping probe", "Add probes: ping to the workload."
    from_s, to_s = settings.phases.get(metric.phase, (0, settings.duration))
    # Each ping leaves in the middle of its period.
    if from_s + (period_s / 2 - from_s) % period_s >= to_s:
        return "no ping is sent in that time", "Shorten the probe's period."
    return None
