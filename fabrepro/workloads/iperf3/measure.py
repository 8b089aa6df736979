"""A run's raw files as figures: for each flow, for the run and its phases, and over time."""

from __future__ import annotations

import math
import pathlib
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from fabrepro.testbed import readback
from fabrepro.testbed.job import Job
from fabrepro.testbed.topology import Event, Topology
from fabrepro.workloads.base import Series
from fabrepro.workloads.common.path import Row, Watched, rounded, spans_of
from fabrepro.workloads.iperf3 import metrics, synchronise, transfers
from fabrepro.workloads.iperf3 import streams as windows
from fabrepro.workloads.iperf3.result import Result
from fabrepro.workloads.iperf3.settings import Group, Settings, path_of, way_of
from fabrepro.workloads.iperf3.streams import Stream, inside, streams_of

_MIN_COUNTED_S = 0.05
_OUTAGE_LOSS = 0.5


@dataclass(frozen=True)
class Logs:
    """All that a run logged over time, read once."""

    settings: Settings
    topology: Topology
    began_s: Mapping[Group, float | None]
    streams: Sequence[Stream]
    # The tcp probe's, for each stream.
    windows: Sequence[Sequence[windows.Sample]]
    transfers: Sequence[transfers.Transfer]
    path: Watched

    @classmethod
    def read(cls, settings: Settings, job: Job, folder: pathlib.Path) -> Logs:
        has_bursts = bool(settings.transfers or settings.commands)
        topology, path = job.topology, Watched.read(job.topology, folder, has_bursts)
        # Runs of the first revision also counted the round trip before a flow's first data.
        counts_from_arrival = job.revision >= 2
        began_s = {group: synchronise.began_s(group, settings, topology, folder) for group in settings.groups}
        streams = []
        for group, at_s in began_s.items():
            arrives_s = _arrival_s(group, at_s or 0, path) if counts_from_arrival else 0.0
            streams += streams_of(group, at_s or 0, arrives_s, folder)
        by_port = windows.read(settings, topology, folder)
        samples = [
            by_port.get((way_of(s.group, topology).sender, s.port), []) * bool(s.group.flow.cc)
            for s in streams
        ]
        return cls(
            settings,
            topology,
            began_s,
            streams,
            samples,
            transfers.read(settings, folder),
            path,
        )

    @property
    def counted_from_s(self) -> float:
        """A group begins somewhat after its time, and until then the others have its share."""
        settings, last_s = self.settings, max(filter(None, self.began_s.values()), default=0)
        # The interval in which it began holds bytes that the others sent alone.
        whole_s = math.ceil(last_s / settings.interval - 0.05) * settings.interval
        from_s = max(settings.measured_from_s, last_s, min(whole_s, settings.duration - settings.interval))
        return min(from_s, settings.duration - 0.1)

    def received_from_s(self, from_s: float, to_s: float) -> float:
        """Return when goodput counts from: once data can arrive from every flow that has started by then."""
        arrivals = [s.arrives_s for s in self.streams if s.group.flow.start <= from_s]
        return max([from_s, *(at_s for at_s in arrivals if at_s < to_s - _MIN_COUNTED_S)])


def _arrival_s(group: Group, began_s: float, path: Watched) -> float:
    """The server's word to begin must reach the client, and the first data must come through the queue."""
    wait_s = path.wait_s(began_s, group.flow.is_reverse) if began_s else 0.0
    return began_s + synchronise.round_trip_s(group, path.topology, began_s) + wait_s


def of_flows(logs: Logs, results: Mapping[Group, Result], folder: pathlib.Path) -> list[Row]:
    """Those of iperf3. One that was not counted throughout has no goodput."""
    settings, topology, from_s = logs.settings, logs.topology, logs.counted_from_s
    received_from_s = logs.received_from_s(from_s, settings.duration)
    rows: list[Row] = []
    for number, stream in enumerate(logs.streams, 1):
        goodput = stream.goodput_bps(received_from_s, settings.duration)
        retransmits, measured_s = stream.retransmits(from_s), settings.duration - received_from_s
        # After an event, the time past the end would have another rate than the run's mean.
        if settings.is_one_transfer and not topology.events:
            total = results[stream.group]
            measured_s, retransmits = total.receiver_duration_s or 0, total.retransmits
            measured_s = max(0, measured_s - stream.arrives_s)
            goodput = 8 * (total.received_bytes or 0) / (measured_s or 1)
        path, began_s = path_of(stream.group, topology), logs.began_s[stream.group]
        rows.append(
            {
                "flow": number,
                "cc": stream.group.flow.cc or "udp",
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
    whole = sum(row["goodput_bps"] or 0 for row in rows)
    return [
        row | {"share_fraction": round((row["goodput_bps"] or 0) / whole, 6) if whole else None}
        for row in rows
    ]


def of_run(logs: Logs, flows: Sequence[Row], folder: pathlib.Path) -> Row:
    settings, topology = logs.settings, logs.topology
    found = _within(logs, flows, logs.counted_from_s, settings.duration)
    found["measured_s"] = flows[0]["measured_s"] if flows else None
    found["ping_rtt_s"] = readback.measured_rtt(topology, topology.paths[0], folder)
    for phase, span in settings.phases.items():
        received = logs.received_from_s(*span), span[1]
        parts = [
            {
                "goodput_bps": stream.goodput_bps(*received) or 0,
                "retransmits": stream.retransmits(*span),
                "mean_rtt_s": stream.mean_rtt_s(*span),
                "group": stream.group.flow.name,
            }
            for stream in logs.streams
        ]
        found |= {f"{phase}_{column}": value for column, value in _within(logs, parts, *span).items()}
    return rounded(found)


def series(settings: Settings, job: Job, folder: pathlib.Path) -> Iterator[Series]:
    logs = Logs.read(settings, job, folder)
    # After the end, iperf3 prints a sliver of an interval while the flows close.
    from_s, to_s = logs.counted_from_s, settings.duration - 0.5
    for number, (stream, samples) in enumerate(zip(logs.streams, logs.windows, strict=True), 1):
        whose = from_s, number, stream.group.flow.label
        received = (span for span in stream.received if span.start_s < to_s)
        rates = [(round(s.middle_s, 3), round(8 * s.size_bytes / (s.end_s - s.start_s))) for s in received]
        yield Series("goodput", rates, *whose)
        yield Series(
            "rtt", [(round(s.end_s, 3), s.rtt_s) for s in stream.sent if s.rtt_s and s.start_s < to_s], *whose
        )
        yield Series("cwnd", [(each.time_s, each.cwnd) for each in samples], *whose)
        yield Series("ssthresh", [(each.time_s, each.ssthresh) for each in samples if each.ssthresh], *whose)
    for label in dict.fromkeys(group.flow.label for group in settings.transfers):
        times = [(each.due_s, each.took_s) for each in logs.transfers if each.group.flow.label == label]
        yield Series("fct", times, from_s, group=label)
    yield from logs.path.series(from_s)


def _within(logs: Logs, flows: Sequence[Row], from_s: float, to_s: float) -> Row:
    """`flows` has each stream's figures for that span."""
    settings = logs.settings
    found = logs.path.within(from_s, to_s) | transfers.within(settings, logs.transfers, from_s, to_s)
    if _outlast_their_load(logs, from_s, to_s):
        found |= {column: None for column in found if "fct_" in column}
    if flows:
        goodputs, counts = ([flow[column] for flow in flows] for column in ("goodput_bps", "retransmits"))
        rtts = [flow["mean_rtt_s"] for flow in flows if flow["mean_rtt_s"]]
        there = [rate for rate, s in zip(goodputs, logs.streams, strict=True) if s.group.flow.start <= from_s]
        found |= {
            "goodput_bps": sum(goodputs),
            "retransmits": None if None in counts else sum(counts),
            "mean_rtt_s": statistics.fmean(rtts) if rtts else None,
            "jain": metrics.jain(there),
            **metrics.by_group(settings, ((flow["group"], flow["goodput_bps"]) for flow in flows)),
        }
    for name in {None, *(group.flow.name for group in settings.groups)}:
        own = [n for n, stream in enumerate(logs.streams) if name in (None, stream.group.flow.name)]
        prefix = f"{name}_" if name else ""
        found |= _of_udp([logs.streams[n] for n in own], from_s, to_s, prefix, logs.topology.events)
        if samples := [logs.windows[n] for n in own if logs.windows[n]]:
            found |= windows.within(
                samples, from_s, to_s, prefix, windows.sees_backoff(settings, logs.topology)
            )
    found = metrics.complete(settings, logs.topology, found, (from_s, to_s))
    if _is_caught_up(logs, from_s, to_s):
        of_goodput = ("jain", "goodput_bps", "per_flow_bps", "share_fraction")
        found |= {column: None for column in found if column.endswith(of_goodput)}
    return found


def gaps(logs: Logs) -> Iterator[str]:
    """Why some figures of a valid run are empty."""
    spans = spans_of(logs.settings, logs.counted_from_s)
    yield from logs.path.gaps(spans)
    for when, span in spans.items():
        if _is_caught_up(logs, *span):
            yield (
                f"there is no goodput{when}, since more arrived than the link carried: data had waited behind"
                " an earlier loss. Measure for longer, or begin later"
            )
        if any(not each.has_finished for each in logs.transfers if span[0] <= each.due_s < span[1]):
            yield f"some flows with a size never finished{when}, so the longest completion times are unknown"
        if _outlast_their_load(logs, *span):
            yield (
                f"there is no completion time{when}, since flows with a size spent most of their time after"
                " the others had stopped. Lengthen the run"
            )


def _is_caught_up(logs: Logs, from_s: float, to_s: float) -> bool:
    goodput_bps = sum(stream.goodput_bps(from_s, to_s) or 0 for stream in logs.streams)
    return from_s > 0 and goodput_bps > metrics.most_carried_bps(logs.settings, logs.topology, from_s, to_s)


def _outlast_their_load(logs: Logs, from_s: float, to_s: float) -> bool:
    due = [each for each in logs.transfers if from_s <= each.due_s < to_s]
    alone = sum(each.due_s + each.took_s / 2 > logs.settings.duration for each in due)
    return bool(logs.streams) and 10 * alone > len(due)


def _of_udp(
    streams: Sequence[Stream], from_s: float, to_s: float, prefix: str, events: Sequence[Event]
) -> Row:
    streams = [each for each in streams if each.group.flow.udp]
    if not streams:
        return {}
    spans = [span for each in streams for span in inside(each.received, from_s, to_s) if span.packets]
    counts = [each.datagrams(from_s, to_s) for each in streams]
    sent, known, lost = (sum(each[place] for each in counts) for place in range(3))
    # A receiver notices a loss only when a later datagram arrives. Those that it never heard of may as
    # well have been queued as dropped, unless the run ended in an outage.
    if events and events[-1].loss_fraction >= _OUTAGE_LOSS and events[-1].bottleneck.rate_bps:
        known, lost = sent, lost + sent - known
    is_held = bool(events) and not events[-1].bottleneck.rate_bps and known < sent
    unknown = sent - known + sum(each.unplaced_losses(from_s, to_s) for each in streams)
    return {
        f"{prefix}udp_loss_fraction": max(0, lost / known) if unknown < 0.1 * sent and not is_held else None,
        f"{prefix}udp_jitter_s": statistics.fmean(span.jitter_s for span in spans) if spans else None,
    }
