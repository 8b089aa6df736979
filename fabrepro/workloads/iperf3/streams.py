"""Each flow over time: the server's count of its bytes, and the client's of its RTT and retransmissions."""

from __future__ import annotations

import json
import math
import pathlib
import re
import statistics
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

from fabrepro.testbed import watching
from fabrepro.testbed.job import output_of
from fabrepro.testbed.topology import Topology
from fabrepro.workloads.common.path import Row
from fabrepro.workloads.common.settings import SharedSettings
from fabrepro.workloads.iperf3.json_output import split_documents
from fabrepro.workloads.iperf3.settings import Group, Settings, way_of


class Span(NamedTuple):
    """One of iperf3's intervals, on the run's clock."""

    start_s: float
    end_s: float
    size_bytes: float
    retransmits: float | None
    rtt_s: float | None
    # Of UDP. At the receiver, the lost ones are among the packets.
    packets: float = 0
    lost: float = 0
    jitter_s: float = 0

    @property
    def middle_s(self) -> float:
        return (self.start_s + self.end_s) / 2


@dataclass(frozen=True)
class Stream:
    group: Group
    received: Sequence[Span]
    sent: Sequence[Span]
    # The client's own.
    port: int
    # Its receiver's clock runs for a round trip, and any wait in the queue, before data can arrive.
    arrives_s: float = 0.0

    def goodput_bps(self, from_s: float, to_s: float) -> float | None:
        """The server's total would not do: it runs on for as long as that flow takes to end."""
        last_s = min(self.received[-1].end_s, to_s) if self.received else -math.inf
        if last_s <= from_s or to_s - last_s > 0.02 * (to_s - from_s) + 0.1:
            return None
        parts = ((s, min(s.end_s, to_s) - max(s.start_s, from_s)) for s in self.received)
        size = sum(s.size_bytes * part / (s.end_s - s.start_s) for s, part in parts if part > 0)
        return 8 * size / (last_s - from_s)

    def retransmits(self, from_s: float, to_s: float = math.inf) -> float | None:
        if self.group.flow.udp or (self.sent and self.sent[0].middle_s > to_s):
            return 0
        counts = [span.retransmits for span in inside(self.sent, from_s, to_s)]
        return sum(filter(None, counts)) if counts and None not in counts else None

    def datagrams(self, from_s: float, to_s: float) -> tuple[float, float, float]:
        """How many were sent in that time, how many of them the receiver accounted for, and how many it lost.

        The receiver sees a gap only a queue's delay later, so the two logs are matched by sequence number.
        """
        first, last = (sum(span.packets for span in inside(self.sent, -math.inf, s)) for s in (from_s, to_s))
        spans = [span for span in self.received if span.packets]
        known = min(last, sum(span.packets for span in spans)) - first
        return last - first, max(0, known), _lost_of_first(last, spans) - _lost_of_first(first, spans)

    def unplaced_losses(self, from_s: float, to_s: float) -> float:
        """Return how many datagrams of a burst of losses may have been sent on either side of these times."""
        spans = [span for span in self.received if span.packets]
        ends = (sum(span.packets for span in inside(self.sent, -math.inf, s)) for s in (from_s, to_s))
        return sum(_unplaced(count, spans) for count in ends)

    def mean_rtt_s(self, from_s: float, to_s: float = math.inf) -> float | None:
        rtts = [span.rtt_s for span in inside(self.sent, from_s, to_s) if span.rtt_s]
        return round(statistics.fmean(rtts), 6) if rtts else None


def _lost_of_first(count: float, spans: Sequence[Span]) -> float:
    """Where that number ends within an interval, each part of it is taken to be like its neighbour."""
    lost, shares = 0.0, [max(0, span.lost) / span.packets for span in spans]
    for place, span in enumerate(spans):
        if count < span.packets:
            rest = span.packets - count
            early, late = count * shares[max(0, place - 1)], rest * shares[min(place + 1, len(spans) - 1)]
            part = early / (early + late) if early + late else count / span.packets
            return lost + min(count, max(span.lost - rest, span.lost * part))
        count, lost = count - span.packets, lost + span.lost
    return lost


def _unplaced(count: float, spans: Sequence[Span]) -> float:
    """An interval that lost far more than both its neighbours does not tell where in it the losses lie."""
    shares = [max(0, span.lost) / span.packets for span in spans]
    for place, span in enumerate(spans):
        if count < span.packets:
            neighbours = [*shares[max(0, place - 1) : place], *shares[place + 1 : place + 2]]
            if shares[place] <= max(neighbours, default=0) + 0.1:
                return 0
            return min(count, span.packets - count, span.lost, span.packets - span.lost)
        count -= span.packets
    return 0


def inside(spans: Sequence[Span], from_s: float, to_s: float) -> list[Span]:
    return [span for span in spans if from_s < span.middle_s <= to_s]


def streams_of(group: Group, began_s: float, arrives_s: float, folder: pathlib.Path) -> list[Stream]:
    """Both ends list the streams in the order in which they connected."""
    server, client = (_document(output_of(folder, name)) for name in (group.server, group.client))
    ports = [int(each.get("local_port", 0)) for each in client.get("start", {}).get("connected", ())]
    received, sent = (list(document.get("intervals", ())) for document in (server, client))
    return [
        Stream(
            group,
            [_cut(span, arrives_s) for span in _spans(received, n, began_s)],
            list(_spans(sent, n, began_s)),
            sum(ports[n : n + 1]),
            arrives_s,
        )
        for n in range(group.count)
    ]


def _cut(span: Span, arrives_s: float) -> Span:
    """Shorten the interval in which data began to arrive, since all its bytes came after that."""
    return span._replace(start_s=arrives_s) if span.start_s < arrives_s < span.end_s else span


def _document(text: str) -> dict[str, Any]:
    # Nearly always the file is just that, and this is several times as fast.
    with suppress(ValueError, RecursionError):
        if isinstance(document := json.loads(text, parse_int=float), dict):
            return document
    return next((each for each in split_documents(text) if isinstance(each, dict)), {})


def _spans(intervals: list[Any], index: int, began_s: float) -> Iterator[Span]:
    for each in (
        stream for interval in intervals for stream in interval.get("streams", ())[index : index + 1]
    ):
        if each["end"] > each["start"]:
            rtt_s = each["rtt"] / 1e6 if each.get("rtt") else None
            of_udp = each.get("packets", 0), each.get("lost_packets", 0), each.get("jitter_ms", 0) / 1000
            times = began_s + each["start"], began_s + each["end"]
            yield Span(*times, each["bytes"], each.get("retransmits"), rtt_s, *of_udp)


# MERGED: Each flow's congestion window and slow-start threshold, from the tcp probe.
# The threshold of a flow that has not left its first slow start.
_UNSET = 2**31 - 1
# Neither recovering from a loss nor answering a mark.
_OPEN = 0


class Sample(NamedTuple):
    time_s: float
    state: int
    cwnd: int
    ssthresh: int | None
    # Retransmissions and marks so far.
    signals: int


def probes(settings: Settings, topology: Topology) -> Iterator[watching.StepAt]:
    def probe(node: str, ports: Sequence[int]) -> watching.StepAt:
        what = "tcp", settings.tcp_period_s, ",".join(map(str, ports))
        return lambda after_s: watching.on_node(
            f"{node}-windows", node, "watch", *what, after_s, settings.duration
        )

    return (probe(node, ports) for node, ports in _ports(settings, topology).items())


def read(
    settings: Settings, topology: Topology, folder: pathlib.Path
) -> Mapping[tuple[str, int], list[Sample]]:
    """By node and local port."""
    found: dict[tuple[str, int], list[Sample]] = {}
    for node in _ports(settings, topology):
        for time, *numbers in re.findall(
            r"^(\d+\.\d+)" + r" (\d+)" * 5 + "$", output_of(folder, f"{node}-windows"), re.MULTILINE
        ):
            port, state, cwnd, ssthresh, signals = map(int, numbers)
            sample = Sample(float(time), state, cwnd, None if ssthresh >= _UNSET else ssthresh, signals)
            found.setdefault((node, port), []).append(sample)
    return found


def sees_backoff(settings: SharedSettings, topology: Topology) -> bool:
    """Between samples that are further apart, the window has time to grow again."""
    rtts = [path.rtt_s or path.base_rtt_s or math.inf for path in topology.paths]
    return (settings.tcp_period_s or 0) <= min(rtts)


def within(
    flows: Sequence[Sequence[Sample]], from_s: float, to_s: float, prefix: str, with_backoff: bool
) -> Row:
    inside = [[each for each in samples if from_s <= each.time_s < to_s] for samples in flows]
    cuts = [cut for samples in inside for cut in _cuts(samples)]
    row: Row = {f"{prefix}backoff": statistics.median(cuts) if cuts and with_backoff else None}
    for name in ("cwnd", "ssthresh"):
        values = ([value for each in samples if (value := getattr(each, name))] for samples in inside)
        means = [statistics.fmean(own) for own in values if own]
        row[f"{prefix}{name}_packets"] = statistics.fmean(means) if means else None
    return row


def _cuts(samples: Sequence[Sample]) -> Iterator[float]:
    """The window after each recovery over the one before it. A timeout's or a slow start's is among them."""
    calm = (each for each in samples if each.state == _OPEN)
    return (after.cwnd / before.cwnd for before, after in pairwise(calm) if after.signals > before.signals)


def _ports(settings: Settings, topology: Topology) -> dict[str, list[int]]:
    ports: dict[str, list[int]] = {}
    for group in (group for group in settings.groups if settings.tcp_period_s and group.flow.cc):
        ports.setdefault(way_of(group, topology).sender, []).append(group.port)
    return ports
