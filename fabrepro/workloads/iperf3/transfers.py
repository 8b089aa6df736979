"""Flows of a fixed size. iperf3's set-up outlasts many of them, so on_node/transfer.py sends them."""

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
from fabrepro.workloads.iperf3.settings import Group, Settings, way_of

# How long after the run's end a flow is waited for.
PATIENCE_S = 600
_MAX_LATE_S = 0.5
_NEVER_S = 1e9


@dataclass(frozen=True)
class Transfer:
    group: Group
    due_s: float
    began_s: float
    # Of one that did not finish, how long it was waited for.
    took_s: float
    has_finished: bool
    retransmits: int
    cc: str


def server(group: Group, topology: Topology) -> Command:
    way = way_of(group, topology)
    arguments = "receive", way.receiver_address, group.port, round(group.flow.size or 0)
    return replace(
        watching.on_node(group.server, way.receiver, "transfer", *arguments),
        listens_on=group.port,
        outlasts=True,
    )


def client(group: Group, settings: Settings, topology: Topology, facts: Facts, seed: int) -> watching.StepAt:
    way, cc = way_of(group, topology), facts.congestion_controls[group.flow.cc or ""]
    what = "send", way.receiver_address, group.port, round(group.flow.size or 0), cc, group.count
    when = *_process(group, settings, seed), PATIENCE_S
    return lambda after_s: watching.on_node(group.client, way.sender, "transfer", *what, *when, after_s)


def read(settings: Settings, folder: pathlib.Path) -> list[Transfer]:
    line = r"^(\d+\.\d+) (\d+\.\d+) (\d+\.\d+) ([01]) (\d+) (\w+)$"
    found = (
        Transfer(group, float(due), float(began), float(took), finished == "1", int(count), cc)
        for group in settings.transfers
        for due, began, took, finished, count, cc in re.findall(
            line, output_of(folder, group.client), re.MULTILINE
        )
    )
    return sorted(found, key=lambda each: each.began_s)


def failures(settings: Settings, outcome: Outcome, folder: pathlib.Path) -> Iterator[str]:
    for group in settings.transfers:
        # The server is ended by a signal, and says nothing unless it fails.
        for step, has_failed in (
            (group.client, outcome.exit_statuses.get(group.client) != 0),
            (group.server, False),
        ):
            if (said := output_of(folder, step, "err").strip().rpartition("\n")[2]) or has_failed:
                yield f"{group}: {said or 'its sender was killed'}"


def faults(
    group: Group, settings: Settings, job: Job, found: Sequence[Transfer], on_sender: Mapping[str, str]
) -> Iterator[str]:
    own = [each for each in found if each.group == group]
    if len(own) != (asked := group.count * len(arrivals(*_process(group, settings, job.seed)))):
        yield f"{group} began {len(own)} flows, not {asked}"
    if (late_s := max((each.began_s - each.due_s for each in own), default=0)) > _MAX_LATE_S:
        yield f"{group} began a flow {late_s:.1f} s late"
    for used in {each.cc for each in own} - {on_sender.get(group.flow.cc or "")}:
        yield f"{group} used the congestion control {used}, not {group.flow.cc}"


def within(settings: Settings, found: Sequence[Transfer], from_s: float, to_s: float) -> Row:
    """Of those that were due then, however late they ended: leaving out the slow would flatter the rest."""
    inside = [each for each in found if from_s <= each.due_s < to_s]
    names = dict.fromkeys(group.flow.name for group in settings.transfers if group.flow.name)
    by_prefix = {f"{name}_": [each for each in inside if each.group.flow.name == name] for name in names}
    row: Row = {}
    for prefix, own in ({"": inside, **by_prefix} if settings.transfers else {}).items():
        # An unfinished flow may take any time longer than it was waited for. Figures that depend on
        # how much longer are left empty.
        at_least = summary(f"{prefix}fct", [each.took_s for each in own])
        at_most = summary(f"{prefix}fct", [each.took_s if each.has_finished else _NEVER_S for each in own])
        row |= {column: value if value == at_most[column] else None for column, value in at_least.items()}
        row |= {
            f"{prefix}transfers": len(own),
            f"{prefix}unfinished": sum(not each.has_finished for each in own),
        }
    return row


def rows(found: Sequence[Transfer], first_number: int) -> Iterator[Row]:
    for number, each in enumerate(found, first_number):
        yield {
            "flow": number,
            "cc": each.group.flow.cc,
            "retransmits": each.retransmits,
            "group": each.group.flow.name,
            "start_s": each.began_s,
            "size_bytes": round(each.group.flow.size or 0),
            "fct_s": each.took_s if each.has_finished else None,
        }


def _process(group: Group, settings: Settings, seed: int) -> tuple[float, int, float, float]:
    return round(group.flow.every or 0.0, 6), seed + group.number, group.flow.start, settings.duration
