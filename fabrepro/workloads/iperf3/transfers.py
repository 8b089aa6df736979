"""Run and measure flows of a fixed size. on_node/transfer.py sends them, as iperf3 is too slow to start."""

from __future__ import annotations

import pathlib
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from fabrepro.testbed import watching
from fabrepro.testbed.job import Command, Facts, Job, Outcome, output_of
from fabrepro.testbed.on_node.transfer import arrivals
from fabrepro.testbed.topology import Topology
from fabrepro.workloads.common.path import Row, summary
from fabrepro.workloads.iperf3.settings import Group, Settings, data_path

# A flow is waited for this long after the end of the run.
_PATIENCE_S = 600
_MAX_LATE_S = 0.5
_NEVER_S = 1e9


@dataclass(frozen=True)
class Transfer:
    group: Group
    due_s: float
    began_s: float
    # If the flow did not finish, this is how long it was waited for.
    took_s: float
    has_finished: bool
    retransmits: int
    cc: str


def server(group: Group, topology: Topology) -> Command:
    """Return the command that receives a group's flows."""
    path = data_path(group, topology)
    arguments = "receive", path.receiver_address, group.port, round(group.flow.size or 0)
    return replace(
        watching.on_node(group.server, path.receiver, "transfer", *arguments),
        listens_on=group.port,
        outlasts=True,
    )


def client(group: Group, settings: Settings, topology: Topology, facts: Facts, seed: int) -> watching.StepAt:
    """Return the step that sends a group's flows at their arrival times."""
    path = data_path(group, topology)
    cc = facts.congestion_controls[group.flow.cc or ""]
    what = "send", path.receiver_address, group.port, round(group.flow.size or 0), cc, group.count
    when = *_arrival_process(group, settings, seed), _PATIENCE_S
    return lambda after_s: watching.on_node(group.client, path.sender, "transfer", *what, *when, after_s)


def read(settings: Settings, folder: pathlib.Path) -> list[Transfer]:
    """Return the flows that the senders logged, in the order in which they began."""
    line = r"^(\d+\.\d+) (\d+\.\d+) (\d+\.\d+) ([01]) (\d+) (\w+)$"
    transfers = (
        Transfer(group, float(due), float(began), float(took), finished == "1", int(count), cc)
        for group in settings.transfers
        for due, began, took, finished, count, cc in re.findall(
            line, output_of(folder, group.client), re.MULTILINE
        )
    )
    return sorted(transfers, key=lambda transfer: transfer.began_s)


def failures(settings: Settings, outcome: Outcome, folder: pathlib.Path) -> Iterator[str]:
    """Yield the error of each sender or receiver that failed."""
    for group in settings.transfers:
        client_error, server_error = (
            output_of(folder, step, "err").strip().rpartition("\n")[2]
            for step in (group.client, group.server)
        )
        if client_error or outcome.exit_statuses.get(group.client) != 0:
            yield f"{group}: {client_error or 'its sender was killed'}"
        # The server is ended by a signal, and prints nothing unless it fails.
        if server_error:
            yield f"{group}: {server_error}"


def faults(
    group: Group, settings: Settings, job: Job, transfers: Sequence[Transfer], on_sender: Mapping[str, str]
) -> Iterator[str]:
    """Yield each way in which a group's flows differ from those that the study asks for."""
    flows = [flow for flow in transfers if flow.group == group]
    asked = group.count * len(arrivals(*_arrival_process(group, settings, job.seed)))
    if len(flows) != asked:
        yield f"{group} began {len(flows)} flows, not {asked}"
    late_s = max((flow.began_s - flow.due_s for flow in flows), default=0)
    if late_s > _MAX_LATE_S:
        yield f"{group} began a flow {late_s:.1f} s late"
    for used in {flow.cc for flow in flows} - {on_sender.get(group.flow.cc or "")}:
        yield f"{group} used the congestion control {used}, not {group.flow.cc}"


def within(settings: Settings, transfers: Sequence[Transfer], from_s: float, to_s: float) -> Row:
    """Summarise the flows that were due in that time, however late they ended, so that slow ones count."""
    if not settings.transfers:
        return {}
    due = [flow for flow in transfers if from_s <= flow.due_s < to_s]
    names = dict.fromkeys(group.flow.name for group in settings.transfers if group.flow.name)
    by_prefix = {f"{name}_": [flow for flow in due if flow.group.flow.name == name] for name in names}
    row: Row = {}
    for prefix, flows in {"": due, **by_prefix}.items():
        # An unfinished flow may take any time longer than it was waited for. Figures that depend on
        # how much longer are left empty.
        at_least = summary(f"{prefix}fct", [flow.took_s for flow in flows])
        at_most = summary(f"{prefix}fct", [flow.took_s if flow.has_finished else _NEVER_S for flow in flows])
        row |= {column: value if value == at_most[column] else None for column, value in at_least.items()}
        row[f"{prefix}transfers"] = len(flows)
        row[f"{prefix}unfinished"] = sum(not flow.has_finished for flow in flows)
    return row


def rows(transfers: Sequence[Transfer], first_number: int) -> Iterator[Row]:
    """Yield each transfer's row for the table of flows."""
    for number, transfer in enumerate(transfers, first_number):
        yield {
            "flow": number,
            "cc": transfer.group.flow.cc,
            "retransmits": transfer.retransmits,
            "group": transfer.group.flow.name,
            "start_s": transfer.began_s,
            "size_bytes": round(transfer.group.flow.size or 0),
            "fct_s": transfer.took_s if transfer.has_finished else None,
        }


def _arrival_process(group: Group, settings: Settings, seed: int) -> tuple[float, int, float, float]:
    """Return the mean gap, seed, start and end of a group's arrival process."""
    return round(group.flow.every or 0.0, 6), seed + group.number, group.flow.start, settings.duration
