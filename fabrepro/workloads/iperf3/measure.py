"""A run's raw files as figures: for each flow, for the run, and over time."""

from __future__ import annotations

import math
import pathlib
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from fabrepro.testbed import readback, watching
from fabrepro.testbed.job import Job
from fabrepro.testbed.topology import Topology
from fabrepro.workloads.iperf3 import metrics, together
from fabrepro.workloads.iperf3.paths import path_of
from fabrepro.workloads.iperf3.result import Result
from fabrepro.workloads.iperf3.settings import Settings
from fabrepro.workloads.iperf3.streams import Stream, streams_of
from fabrepro.workloads.seam import Series

Row = dict[str, Any]


def of_flows(settings: Settings, topology: Topology, first: Result, folder: pathlib.Path) -> list[Row]:
    """`first` is the first client's summary. A flow that was not counted throughout has no goodput."""
    from_s = counted_from_s(settings, topology, folder)
    rows: list[Row] = []
    for number, stream in enumerate(_streams(settings, topology, folder), 1):
        goodput, retransmits = stream.goodput_bps(from_s, settings.duration), stream.retransmits(from_s)
        measured_s = settings.duration - from_s
        if settings.is_one_transfer:
            measured_s, retransmits = first.receiver_duration_s or 0, first.retransmits
            goodput = 8 * (first.received_bytes or 0) / (measured_s or 1)
        path = path_of(stream.group, topology)
        began_s = together.began_s(stream.group, settings, topology, folder)
        rows.append(
            {
                "flow": number,
                "cc": stream.group.flow.cc,
                "goodput_bps": None if goodput is None else round(goodput),
                "retransmits": retransmits,
                "measured_s": round(measured_s, 6),
                "pair": topology.paths.index(path) + 1,
                "ping_rtt_s": readback.measured_rtt(topology, path, folder),
                "mean_rtt_s": stream.mean_rtt_s(from_s),
                "group": stream.group.flow.name,
                "start_s": began_s and round(began_s, 3),
            }
        )
    total = sum(row["goodput_bps"] or 0 for row in rows)
    return [
        row | {"share_fraction": round((row["goodput_bps"] or 0) / total, 6) if total else None}
        for row in rows
    ]


def of_run(settings: Settings, topology: Topology, flows: Sequence[Row], folder: pathlib.Path) -> Row:
    goodputs, counts = ([flow[column] for flow in flows] for column in ("goodput_bps", "retransmits"))
    rtts = [flow["mean_rtt_s"] for flow in flows if flow["mean_rtt_s"]]
    from_s = counted_from_s(settings, topology, folder)
    backlogs = [size for time_s, size in watching.backlogs(folder) if time_s > from_s]
    found = {
        "goodput_bps": sum(goodputs),
        "retransmits": None if None in counts else sum(counts),
        "measured_s": flows[0]["measured_s"],
        "ping_rtt_s": readback.measured_rtt(topology, topology.paths[0], folder),
        "mean_rtt_s": statistics.fmean(rtts) if rtts else None,
        "queue_delay_s": 8 * statistics.fmean(backlogs) / topology.paths[0].rate_bps if backlogs else None,
        "jain": metrics.jain(goodputs),
        **metrics.by_group(settings, ((flow["group"], flow["goodput_bps"]) for flow in flows)),
    }
    every = metrics.complete(settings, topology, found)
    return {
        column: value and round(value, 0 if column.endswith("_bps") else 7) for column, value in every.items()
    }


def series(settings: Settings, job: Job, folder: pathlib.Path) -> Iterator[Series]:
    # After the end, iperf3 prints a sliver of an interval while the flows close.
    from_s, to_s = counted_from_s(settings, job.topology, folder), settings.duration - 0.5
    for number, stream in enumerate(_streams(settings, job.topology, folder), 1):
        group = stream.group.flow.name or stream.group.flow.cc
        received = (span for span in stream.received if span.start_s < to_s)
        rates = [(round(s.middle_s, 3), round(8 * s.size_bytes / (s.end_s - s.start_s))) for s in received]
        yield Series("goodput", "rate", rates, from_s, number, group)
        rtts = [
            (round(span.end_s, 3), span.rtt_s) for span in stream.sent if span.rtt_s and span.start_s < to_s
        ]
        yield Series("rtt", "time", rtts, from_s, number, group)
    yield Series("queue", "size", watching.backlogs(folder), from_s)


def counted_from_s(settings: Settings, topology: Topology, folder: pathlib.Path) -> float:
    """A group begins somewhat after its time, and until then the others have its share."""
    last_s = max(together.began_s(group, settings, topology, folder) or 0 for group in settings.groups)
    # The interval in which it began holds bytes that the others sent alone.
    whole_s = math.ceil(last_s / settings.interval - 0.05) * settings.interval
    from_s = max(settings.measured_from_s, last_s, min(whole_s, settings.duration - settings.interval))
    return min(from_s, settings.duration - 0.1)


def _streams(settings: Settings, topology: Topology, folder: pathlib.Path) -> list[Stream]:
    return [
        stream
        for group in settings.groups
        for stream in streams_of(group, together.began_s(group, settings, topology, folder) or 0, folder)
    ]
