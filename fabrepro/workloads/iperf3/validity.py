"""Whether an iperf3 run was the one asked for. This judges the set-up, never the outcome."""

from __future__ import annotations

import pathlib
from collections.abc import Iterator, Mapping, Sequence

from fabrepro.study.units import show
from fabrepro.testbed import congestion, readback
from fabrepro.testbed.job import Job, Outcome, files_read, output_of
from fabrepro.workloads.common import commands, frame, timing
from fabrepro.workloads.common.path import Row
from fabrepro.workloads.iperf3 import measure, metrics, together, transfers
from fabrepro.workloads.iperf3.measure import Logs
from fabrepro.workloads.iperf3.parse import parse_output
from fabrepro.workloads.iperf3.paths import way_of
from fabrepro.workloads.iperf3.result import Result
from fabrepro.workloads.iperf3.settings import Group, Settings
from fabrepro.workloads.seam import Judgement


def judge(settings: Settings, job: Job, outcome: Outcome, folder: pathlib.Path) -> Judgement:
    if outcome.fault:
        return Judgement("failed", outcome.fault)
    results = {group: parse_output(output_of(folder, group.client).encode())[0] for group in settings.groups}
    failures = [
        *frame.failures(settings, job, outcome, folder),
        *transfers.failures(settings, outcome, folder),
    ]
    # iperf3 is judged by its document: with -J it may exit 0 on failure, and a server may miss the end.
    for group, result in results.items():
        if result.status != "valid" or (result.goodput_bps is None and group.flow.cc):
            is_starved = (
                job.topology.events and not job.topology.filters and "control socket" in result.reason
            )
            hint = " (iperf3's last messages take the link too, so let it recover before the end)" * bool(
                is_starved
            )
            failures.append(f"{group}: {result.reason or 'the receiver gave no figure'}{hint}")
    if failures:
        return frame.failed(settings, outcome, folder, failures)

    logs, faults = Logs.read(settings, job, folder), frame.faults(job, outcome, folder)
    for group in settings.entries:
        on_sender = congestion.declared(files_read(folder, f"{way_of(group, job.topology).sender}-settings"))
        if group.flow.size:
            faults += transfers.faults(group, settings, job, logs.transfers, on_sender)
        else:
            faults += [
                f"{group} {fault}" for fault in _group_faults(settings, group, results[group], on_sender)
            ]
    flows = measure.of_flows(logs, results, folder)
    own, unread = commands.measured(settings, folder)
    faults += [
        *together.late_starts(settings, job.topology, folder),
        *_flow_faults(logs, flows),
        *_host_faults(logs, folder),
        *logs.path.faults(settings, outcome.exit_statuses),
        *unread,
    ]
    if faults:
        return Judgement("invalid", "; ".join(faults))
    rows = [*flows, *transfers.rows(logs.transfers, len(flows) + 1)]
    valid = Judgement("valid", "; ".join(measure.gaps(logs)), measure.of_run(logs, flows, folder) | own, rows)
    return timing.with_obstacles(valid, settings, job, outcome, folder)


def _flow_faults(logs: Logs, flows: Sequence[Row]) -> Iterator[str]:
    if uncounted := [str(flow["flow"]) for flow in flows if flow["goodput_bps"] is None]:
        yield f"flow {', '.join(uncounted)} was not counted for the whole time"
    # From the start, since data that waited behind a loss in the warm-up is counted after it.
    total = sum(stream.goodput_bps(0, logs.settings.duration) or 0 for stream in logs.streams)
    if total > metrics.most_goodput_bps(logs.settings, logs.topology, 0):
        yield metrics.above_the_link("the goodput is", total, logs.topology)
    if period_s := logs.settings.tcp_period_s:
        for number, (stream, samples) in enumerate(zip(logs.streams, logs.windows, strict=True), 1):
            if stream.group.flow.cc and not (
                samples and samples[-1].time_s > logs.settings.duration - period_s - 1
            ):
                yield f"the window of flow {number} was not sampled for the whole time"


def _host_faults(logs: Logs, folder: pathlib.Path) -> Iterator[str]:
    """What the receivers' own counters show."""
    settings, topology = logs.settings, logs.topology
    for node in {way_of(group, topology).receiver for group in settings.groups if group.flow.udp}:
        if (lost := readback.counted(folder, node, "Udp RcvbufErrors")) != 0:
            yield (
                f"{node} itself dropped {lost} datagrams"
                if lost
                else f"the counters of {node} were not read back"
            )
    sending = {
        *(group for group in settings.groups if group.flow.cc),
        *(each.group for each in logs.transfers),
    }
    for node in {way_of(group, topology).receiver for group in sending if frame.asks_for_ecn(topology)}:
        if not any(readback.counted(folder, node, f"IpExt In{code}Pkts") for code in ("ECT0", "ECT1", "CE")):
            yield f"no packet reached {node} with ECN"


def _group_faults(
    settings: Settings, group: Group, result: Result, on_sender: Mapping[str, str]
) -> Iterator[str]:
    if rate := group.flow.udp:
        sent_bps = (result.sender_bps or 0) / group.count
        if result.protocol != "UDP" or abs(sent_bps / rate - 1) > 0.05:
            yield f"sent {result.protocol} at {show(sent_bps, 'rate', 3)}, not UDP at {show(rate, 'rate')}"
    elif result.cc is None or result.cc != on_sender.get(group.flow.cc or ""):
        used = next((name for name, own in on_sender.items() if own == result.cc), result.cc or "unknown")
        yield f"used the congestion control {used}, not {group.flow.cc}"
    if result.streams != group.count:
        yield f"had {result.streams} streams, not {group.count}"
    asked_s, sent_s, received_s = (
        settings.duration - group.flow.start,
        result.duration_s or 0,
        result.receiver_duration_s or 0,
    )
    if abs(sent_s - asked_s) > 0.01 * asked_s + 0.1:
        yield f"lasted {sent_s:.2f} s, not {asked_s:g} s"
    elif received_s < 0.98 * asked_s - 0.1 and not group.flow.udp:
        yield f"was received for {received_s:.2f} s, not {asked_s:g} s"
