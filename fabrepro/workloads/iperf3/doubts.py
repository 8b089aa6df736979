"""Of somebody else's figures, those that cannot be, or cannot be of the run that the study asks for."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

from fabrepro.study.units import show
from fabrepro.testbed.topology import Topology
from fabrepro.workloads.common.commands import broken_rule
from fabrepro.workloads.iperf3.metrics import above_the_link, complete, flows_by_name, most_goodput_bps
from fabrepro.workloads.iperf3.settings import Settings
from fabrepro.workloads.seam import Doubt, Metrics

Figures = Mapping[str, float]


def doubts(settings: Settings, topology: Topology, given: Metrics) -> Iterator[Doubt]:
    found = {column: value for column, value in given.items() if value is not None}
    for check in (_out_of_range, _of_another_run, _contradictions):
        yield from (Doubt(reason, True) for reason in check(settings, topology, found))
    yield from (Doubt(reason, True) for reason in broken_rule(settings, given))
    names, most = flows_by_name(settings), most_goodput_bps(settings, topology, settings.measured_from_s)
    each = [found.get(f"{name}_per_flow_bps", 0) for name in names]
    total = max([found.get("goodput_bps", 0), *(found.get(f"{name}_goodput_bps", 0) for name in names)])
    if (alone := max([*each, total / (settings.flow_count or 1)])) > most:
        yield Doubt(above_the_link("the goodput of a flow is", alone, topology), True)
    elif total > most:
        cause = above_the_link("the flows sum to", total, topology)
        yield Doubt(f"{cause}, so they were not measured over one common time", False)


def _out_of_range(settings: Settings, _: Topology, found: Figures) -> Iterator[str]:
    counts = flows_by_name(settings)
    for name in (name for name, count in counts.items() if not count and found[f"{name}_goodput_bps"]):
        yield f"the group {name} has no flows, and yet a goodput"
    shares = {column: found.get(column, 0) for column in ("jain", "queue_fill_fraction")}
    shares["the sum of the shares"] = sum(found.get(f"{name}_share_fraction", 0) for name in counts)
    # People round.
    yield from (
        f"{what} is {share:g}, and cannot be above 1" for what, share in shares.items() if share > 1.02
    )
    if 0 < found.get("retransmits", 0) < 1:
        yield f"retransmits is {found['retransmits']:g}, which is a share and no count"
    if found.get("jain", 1) < 0.98 / (settings.flow_count or 1):
        yield f"jain is {found['jain']:g}, and cannot be below 1/{settings.flow_count}"


def _of_another_run(settings: Settings, topology: Topology, found: Figures) -> Iterator[str]:
    """Far more lenient than with a run whose set-up can be read back."""
    asked_s = settings.duration - settings.measured_from_s
    if found.get("measured_s", asked_s) < (1 - settings.most_lateness) * asked_s - settings.interval:
        yield f"it was measured for {found['measured_s']:g} s, not {asked_s:g} s"
    rtts = [path.rtt_s for path in topology.paths if path.rtt_s]
    rtts += [flow.rtt[1] for flow in settings.flows if flow.rtt]
    if rtts:
        for column, most in (("ping_rtt_s", 1.2 * max(rtts) + 0.001), ("mean_rtt_s", math.inf)):
            if column in found and not 0.8 * min(rtts) <= found[column] <= most:
                yield f"{column} is {show(found[column], 'time')}, on a path of {show(rtts[0], 'time')}"


def _contradictions(settings: Settings, topology: Topology, found: Figures) -> Iterator[str]:
    firm = {
        column: value for column, value in found.items() if column.endswith(("_goodput_bps", "queue_delay_s"))
    }
    for column, value in complete(settings, topology, firm).items():
        slack = 0.02 * column.endswith("_fraction")
        if value is not None and not math.isclose(
            found.get(column, value), value, rel_tol=0.1, abs_tol=slack
        ):
            yield f"{column} is {found[column]:.4g}, where the row's other figures give {value:.4g}"
