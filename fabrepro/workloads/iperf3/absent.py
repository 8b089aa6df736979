"""Which metrics of its flows a run can never have."""

from __future__ import annotations

from collections.abc import Sequence

from fabrepro.testbed.changes import mean_rate_bps
from fabrepro.testbed.topology import Topology
from fabrepro.workloads.common import absent
from fabrepro.workloads.common.absent import Absence
from fabrepro.workloads.iperf3.settings import Group, Settings
from fabrepro.workloads.iperf3.windows import sees_backoff
from fabrepro.workloads.seam import Metric

_OF_WINDOWS = ("cwnd", "ssthresh", "backoff")
_Span = tuple[float, float]


def why_absent(settings: Settings, topology: Topology, metric: Metric) -> Absence | None:
    """Return why no run with these settings can have the metric, or None if one can."""
    if absent.is_of_a_command(settings, metric):
        return None
    name = absent.plain_name(metric)
    span = settings.phases.get(metric.phase, (settings.measured_from_s, settings.duration))
    own = [group for group in settings.entries if metric.group in ("", group.flow.name)]
    flows = f"flow named {metric.group}" if metric.group else "flow"
    if name.startswith("fct_") or name in ("transfers", "unfinished"):
        return _why_no_transfers(name, [group for group in own if group.flow.size], flows, span)
    if name.startswith("udp_"):
        udp = [group for group in own if group.flow.udp]
        return _why_none(udp, f"UDP {flows}", "Add a flow with 'udp'.", span)
    if name in ("retransmits", "mean_rtt", *_OF_WINDOWS):
        tcp = [group for group in own if group.flow.cc and not group.flow.size]
        if name == "retransmits" and tcp:
            return None
        hint = "UDP has udp_loss and udp_jitter, and flows with a size have fct_mean and the like."
        return _why_none(tcp, f"TCP {flows} without a size", hint, span) or _why_no_window(
            name, settings, topology
        )
    if name == "per_flow" and not any(not group.flow.size for group in own):
        return f"there is no {flows} without a size", f"{metric.group}_goodput is 0 for an empty group."
    if name == "link_share":
        return _why_no_link(settings, topology, metric.group, span)
    if name in ("goodput", "share", "measured", "jain"):
        return _why_no_goodput(name, settings, metric, span)
    return absent.why_absent(settings, topology, metric)


def _why_none(groups: Sequence[Group], kind: str, hint: str, span: _Span) -> Absence | None:
    if not groups:
        return f"there is no {kind}", hint
    if all(group.flow.start >= span[1] for group in groups):
        return f"no {kind} has started by {span[1]:g} s", "Move the phase, or the flow's start."
    return None


def _why_no_transfers(name: str, groups: Sequence[Group], flows: str, span: _Span) -> Absence | None:
    if not groups:
        return f"there is no {flows} with a size", "Give a flow a 'size'."
    from_s, to_s = span
    due = (g for g in groups if g.flow.start < to_s and (g.flow.every or g.flow.start >= from_s))
    if name.startswith("fct_") and not any(due):
        cause = f"no {flows} with a size begins from {from_s:g} s to {to_s:g} s, the time that is measured"
        return cause, "Move its 'start', the warm-up or the phase."
    return None


def _why_no_window(name: str, settings: Settings, topology: Topology) -> Absence | None:
    if name in _OF_WINDOWS and not settings.tcp_period_s:
        return "there is no tcp probe", "Add probes: tcp to the workload."
    if name == "backoff" and not sees_backoff(settings, topology):
        return "it needs a sample in each RTT", "Shorten the period, as in probes: {tcp: 10ms}."
    return None


def _why_no_link(settings: Settings, topology: Topology, group: str, span: _Span) -> Absence | None:
    if not topology.narrow_ports:
        return "the link has no rate to take a share of", "Give the topology a 'rate'."
    is_back = all(flow.is_reverse for flow in settings.flows if flow.name == group)
    if not mean_rate_bps(topology, is_back, *span):
        return "the link's rate is 0 for all that time", "Measure the goodput."
    return None


def _why_no_goodput(name: str, settings: Settings, metric: Metric, span: _Span) -> Absence | None:
    # An empty group's goodput is 0.
    if not settings.groups and not (name == "goodput" and metric.group):
        if settings.transfers:
            return "every flow has a size", "Measure fct_mean or the like, or add a flow without a size."
        return "there are no flows", "Add one."
    started = sum(group.count for group in settings.groups if group.flow.start <= span[0])
    if name == "jain" and started < 2:
        return "fewer than two flows without a size run for all that time", "Add a flow."
    return None
