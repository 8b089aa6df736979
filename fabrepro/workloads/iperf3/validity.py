"""Whether an iperf3 run was the one asked for. This judges the set-up, never the outcome."""

from __future__ import annotations

import pathlib
from collections.abc import Iterator, Mapping

from fabrepro.testbed import congestion, readback, watching
from fabrepro.testbed.job import Command, Job, Outcome, files_read, output_of
from fabrepro.workloads.iperf3 import measure, metrics, together
from fabrepro.workloads.iperf3.parse import parse_output
from fabrepro.workloads.iperf3.paths import path_of
from fabrepro.workloads.iperf3.result import Result
from fabrepro.workloads.iperf3.settings import Group, Settings
from fabrepro.workloads.seam import Judgement


def judge(settings: Settings, job: Job, outcome: Outcome, folder: pathlib.Path) -> Judgement:
    if outcome.fault:
        return Judgement("failed", outcome.fault)
    results = {group: parse_output(output_of(folder, group.client).encode())[0] for group in settings.groups}
    if failures := list(_failures(job, outcome, results, folder)):
        return Judgement("failed", "; ".join(failures))

    topology = job.topology
    faults = list(readback.network_faults(job, folder))
    for group, result in results.items():
        on_sender = congestion.declared(files_read(folder, f"{path_of(group, topology).sender}-settings"))
        faults += [f"{group} {fault}" for fault in _group_faults(settings, group, result, on_sender)]
    if settings.flow_count > 1:
        faults += together.late_starts(settings, topology, folder)
    flows = measure.of_flows(settings, topology, results[settings.groups[0]], folder)
    if uncounted := [str(flow["flow"]) for flow in flows if flow["goodput_bps"] is None]:
        faults.append(f"flow {', '.join(uncounted)} was not counted for the whole time")
    most = metrics.most_goodput_bps(settings, topology, measure.counted_from_s(settings, topology, folder))
    if (total := sum(flow["goodput_bps"] or 0 for flow in flows)) > most:
        faults.append(metrics.above_the_link("the goodput is", total, topology))
    if watching.QUEUE in outcome.exit_statuses and len(watching.backlogs(folder)) < 10 * settings.duration:
        faults.append("the queue was not sampled for the whole time")
    if faults:
        return Judgement("invalid", "; ".join(faults))
    return Judgement("valid", "", measure.of_run(settings, topology, flows, folder), flows)


def _failures(
    job: Job, outcome: Outcome, results: Mapping[Group, Result], folder: pathlib.Path
) -> Iterator[str]:
    if outcome.timed_out:
        yield f"the run was ended at its time limit of {job.time_limit_s:.0f} s"
    for group, result in results.items():
        if result.status != "valid" or result.goodput_bps is None:
            yield f"{group}: {result.reason or 'the receiver gave no figure'}"
    # iperf3 is judged by its document: with -J it may exit 0 on failure, and a server may miss the end.
    commands = [step for step in (*outcome.preparation, *job.steps) if isinstance(step, Command)]
    for command in commands:
        if not command.background and (status := outcome.exit_statuses.get(command.name)) != 0:
            said = output_of(folder, command.name, "err").partition("\n")[0]
            yield f"{command.name} ended with status {status}" + (f" ({said})" if said else "")


def _group_faults(
    settings: Settings, group: Group, result: Result, on_sender: Mapping[str, str]
) -> Iterator[str]:
    if result.cc is None or result.cc != on_sender.get(group.flow.cc):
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
    elif received_s < 0.98 * asked_s - 0.1:
        yield f"was received for {received_s:.2f} s, not {asked_s:g} s"
