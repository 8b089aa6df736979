"""Check the `workload:` keys for iperf3, and give each group of flows its path and RTT."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from random import Random
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from fabrepro.study.fields import (
    LowerCase,
    Model,
    Name,
    Span,
    ValueConflict,
    Written,
    quantity,
    whole_seconds,
)
from fabrepro.testbed.changes import packet_by_packet, with_way_back
from fabrepro.testbed.graph import with_rtts
from fabrepro.testbed.settings import Rate, read_rtt
from fabrepro.testbed.topology import Path, Topology
from fabrepro.workloads.common import job_builder
from fabrepro.workloads.common.settings import MAX_SAMPLES, CongestionControl, SharedSettings

# One iperf3 client can have this many streams.
MAX_FLOWS = 128
# One run can have this many flows of a fixed size.
_MAX_TRANSFERS = 10_000


def _group_name(name: str) -> str:
    if name.endswith("_link"):
        raise ValueError(f"{name}_share would be read as a share of the link's rate. Choose another name.")
    return name


def _count(text: object) -> int | str:
    word = str(text).strip().lower()
    if word == "rest":
        return word
    if not re.fullmatch(r"\d{1,3}", word, re.ASCII) or int(word) > MAX_FLOWS:
        raise ValueError(f"'{word[:50]}' is not a number of flows. Give 0 to {MAX_FLOWS}, or rest.")
    return int(word)


def _rtts(text: object) -> tuple[float, float]:
    """Read one RTT, or a range of them, as a lower and an upper end."""
    ends = re.split(r"(?i) to ", text) if isinstance(text, str) else [text]
    rtts = [read_rtt(end) for end in ends[:2]]
    if rtts[0] > rtts[-1] or len(ends) > 2:
        raise ValueError(f"'{text}' is not a range. Give the lower end first, as in 30ms to 40ms.")
    return rtts[0], rtts[-1]


_AS_COUNT = Written(Annotated[int, Field(ge=0, le=MAX_FLOWS)], Literal["rest"])
_AS_RTTS = Written(read_rtt, Span(read_rtt))


class Flow(Model):
    """A group of flows. They send all that they can until the end, unless they have `udp` or a `size`."""

    # It only names metrics, so it is no part of a run's key.
    name: Annotated[Annotated[Name, AfterValidator(_group_name)] | None, Field(exclude=True)] = None
    """Gives the group metrics of its own. Entries with one name count as one group."""
    cc: CongestionControl | None = None
    """The congestion control: any that the kernel lists, with BBR named by its version."""
    udp: Rate | None = None
    """In the place of `cc`: UDP, with each flow's payload at this rate."""
    size: Annotated[float, BeforeValidator(quantity("size", 1, 1e11))] | None = None
    """Each flow sends so much and ends. It gives `fct`, the flow completion time."""
    every: Annotated[float, BeforeValidator(quantity("time", 1e-3, 3600))] | None = None
    """With `size`: the mean gap between arrivals, which are Poisson and seeded. Without it there is one."""
    count: Annotated[int | Literal["rest"], BeforeValidator(_count), _AS_COUNT] = 1
    """Parallel flows, or with `size` those of each arrival. `rest` is what is left of `total_flows`."""
    direction: Annotated[Literal["forward", "reverse"], LowerCase] = "forward"
    """`reverse` sends from the receiver to the sender, and has the way back shaped too."""
    pair: Annotated[int, Field(ge=1)] | None = None
    """Its sender and receiver on a dumbbell. Without it, the groups take the pairs in turn."""
    rtt: Annotated[tuple[float, float], BeforeValidator(_rtts), _AS_RTTS] | None = None
    """Its own RTT, or a range such as `30ms to 40ms` from which each run draws one."""
    start: Annotated[float, whole_seconds(0, 86_400)] = 0.0
    """When it joins, in whole seconds."""

    @property
    def is_reverse(self) -> bool:
        """Say whether the data goes from the topology's receiver to its sender."""
        return self.direction == "reverse"

    @property
    def label(self) -> str:
        """Return the group's name in a figure, which by default is its algorithm and direction."""
        kind = self.cc or "udp"
        return self.name or (f"{kind} reverse" if self.is_reverse else kind)

    @model_validator(mode="after")
    def _is_of_one_kind(self) -> Flow:
        if not (self.cc or self.udp):
            raise ValueError("the key 'cc' is missing. Add it, as in cc: cubic, or give udp: 10Mbit.")
        if self.udp and (self.cc or self.size):
            key = "cc" if self.cc else "size"
            raise ValueConflict("udp", f"a UDP flow has no '{key}'. Remove one or the other.")
        if self.every and not self.size:
            raise ValueConflict("every", "flows that keep arriving must also end. Give them a 'size'.")
        if self.size and not self.size.is_integer():
            raise ValueConflict("size", "a flow sends whole bytes. Round its size.")
        if self.size and self.count == "rest":
            raise ValueConflict("count", "'total_flows' counts no flows that have a size. Give a number.")
        return self


@dataclass(frozen=True)
class Group:
    """An entry of `flows` with at least one flow. It runs as one client and one server."""

    number: int
    count: int
    flow: Flow

    @property
    def port(self) -> int:
        """Return the port on which the group's server listens."""
        return 5200 + self.number

    @property
    def client(self) -> str:
        """Return the name of the job's step that runs the client."""
        return f"client{self.number}"

    @property
    def server(self) -> str:
        """Return the name of the job's step that runs the server."""
        return f"server{self.number}"

    def __str__(self) -> str:
        return f"{'flow' if self.count == 1 else 'group'} {self.number}"


class Settings(SharedSettings):
    flows: Annotated[tuple[Flow, ...], Field(min_length=1, max_length=64)]
    """The groups of flows."""
    total_flows: Annotated[int, Field(ge=1, le=MAX_FLOWS)] | None = None
    """With one group of `count: rest`."""
    warmup: Annotated[float, whole_seconds(0, 86_400)] | None = None
    """Time that only a phase counts. By default, until the last group without a size starts."""
    interval: Annotated[float, whole_seconds(1, 60)] = 1.0
    """How often iperf3 logs each flow. The other times must be multiples of it."""
    align: Annotated[Literal["flows", "clients"], LowerCase] = "flows"
    """What begins at the start time. A client connects its flows one by one, and they then begin together."""
    window: Annotated[float, BeforeValidator(quantity("size", 8192, 512 << 20))] | None = None
    """The socket buffer, as iperf3's `-w`. By default it is ample for the path."""

    @cached_property
    def counts(self) -> list[int]:
        """Return the number of flows in each entry of `flows`, with `rest` worked out."""
        rest = (self.total_flows or 0) - sum(f.count for f in self.flows if f.count != "rest" and not f.size)
        return [rest if flow.count == "rest" else flow.count for flow in self.flows]

    @cached_property
    def entries(self) -> list[Group]:
        """Return the entries of `flows` that have at least one flow."""
        numbered = enumerate(zip(self.counts, self.flows, strict=True), 1)
        return [Group(number, count, flow) for number, (count, flow) in numbered if count]

    @cached_property
    def groups(self) -> list[Group]:
        """Return the groups that iperf3 runs. They have no size, and last until the end."""
        return [group for group in self.entries if not group.flow.size]

    @property
    def transfers(self) -> list[Group]:
        """Return the groups whose flows have a fixed size."""
        return [group for group in self.entries if group.flow.size]

    @property
    def flow_count(self) -> int:
        """Return the number of flows that iperf3 runs, which leaves out those with a size."""
        return sum(group.count for group in self.groups)

    @property
    def has_udp(self) -> bool:
        """Say whether any group that runs sends UDP."""
        return any(group.flow.udp for group in self.groups)

    def arrivals(self, group: Group) -> float:
        """Return the expected number of flows in a group of a fixed size."""
        flow = group.flow
        return group.count * ((self.duration - flow.start) / flow.every) if flow.every else group.count

    @property
    def measured_from_s(self) -> float:
        """Return when the warm-up ends. By default that is when the last group without a size starts."""
        return self._last_start_s if self.warmup is None else self.warmup

    @property
    def _last_start_s(self) -> float:
        return max((group.flow.start for group in self.groups), default=0)

    @property
    def max_lateness(self) -> float:
        """Return the share of its time that a group may spend on connecting."""
        return 0.5 if self.align == "clients" else 0.2

    @property
    def is_one_transfer(self) -> bool:
        """Say whether the run is one TCP flow with no warm-up, so that iperf3's own total measures it."""
        return self.flow_count == 1 and not (self.measured_from_s or self.has_udp)

    @model_validator(mode="after")
    def _has_flows(self) -> Settings:
        rests = sum(flow.count == "rest" for flow in self.flows)
        if rests > 1 or bool(rests) != bool(self.total_flows):
            cause = "'total_flows' goes with one group of count: rest"
            raise ValueConflict("flows", f"{cause}. Give both, or neither.")
        if min(self.counts) < 0:
            cause = f"the other groups have {self.flow_count - min(self.counts)} flows, of {self.total_flows}"
            raise ValueConflict("total_flows", f"{cause}. Raise 'total_flows', or lower their counts.")
        # With no load, a probe or a command shows the idle path.
        if self.flow_count > MAX_FLOWS or not (self.entries or self.ping_period_s or self.commands):
            raise ValueConflict("flows", f"there are {self.flow_count} flows. Give 1 to {MAX_FLOWS} in all.")
        if (expected := sum(map(self.arrivals, self.transfers))) > _MAX_TRANSFERS:
            cause = f"about {expected:,.0f} flows would arrive, and the limit is {_MAX_TRANSFERS:,}"
            raise ValueConflict("flows", f"{cause}. Lengthen 'every', or shorten the run.")
        if self.tcp_period_s and not any(flow.cc and not flow.size for flow in self.flows):
            cause = "the tcp probe watches TCP flows without a size, and there is none"
            raise ValueConflict("probes", f"{cause}. Add one.")
        if self.tcp_period_s and self.flow_count * self.duration / self.tcp_period_s > MAX_SAMPLES:
            cause = f"the flows would give over {MAX_SAMPLES:,} samples"
            raise ValueConflict("probes", f"{cause}. Lengthen the period.")
        return self

    @model_validator(mode="after")
    def _leaves_time_to_measure(self) -> Settings:
        starts = [group.flow.start for group in self.entries] or [0]
        if min(starts) and not (self.ping_period_s or self.commands):
            raise ValueConflict("flows", "no flow starts at 0 s. Count the start times from the first flow.")
        if max(starts) >= self.duration:
            cause = f"a flow starts at {max(starts):g} s, and the run is over"
            raise ValueConflict("flows", f"{cause}. Lengthen the run.")
        if self.measured_from_s >= self.duration:
            raise ValueConflict("warmup", "the warm-up leaves nothing to measure. Make 'duration' longer.")
        if self.measured_from_s < self._last_start_s:
            cause = f"a flow starts at {self._last_start_s:g} s, after the warm-up, so shares would mislead"
            raise ValueConflict("warmup", f"{cause}. Lengthen the warm-up, or leave it out.")
        times = (self.duration, self.measured_from_s, *starts, *chain(*self.phases.values()))
        if self.interval > 1 and any(time_s % self.interval for time_s in times):
            hint = "Make the duration, warm-up, phases and start times multiples of that."
            raise ValueConflict("interval", f"flows are counted every {self.interval:g} s. {hint}")
        return self


def path_of(group: Group, topology: Topology) -> Path:
    """Return the path between the group's pair of nodes, in the forward direction."""
    return topology.paths[_pair(group, topology) - 1]


def data_path(group: Group, topology: Topology) -> Path:
    """Return the group's path in the direction that its data takes."""
    path = path_of(group, topology)
    if not group.flow.is_reverse:
        return path
    address = topology.address(path.sender)
    return replace(
        path, sender=path.receiver, receiver=path.sender, receiver_address=address, bottleneck=topology.back
    )


def why_unsupported(settings: Settings, topology: Topology) -> str:
    """Return a cause and a hint if these flows cannot run on the topology, or "" if they can."""
    pairs = len(topology.paths)
    if not pairs:
        return "iperf3 needs a sender and a receiver, and this topology has one node. Use builder: line."
    if (pair := max(flow.pair or 0 for flow in settings.flows)) > pairs:
        return f"a flow is on pair {pair}, but the topology has {pairs}. Use a dumbbell with more 'pairs'."
    first_on_pair: dict[int, Group] = {}
    for group in settings.entries:
        if group.flow.cc == "dctcp" and not job_builder.asks_for_ecn(topology):
            return "dctcp needs ECN marks. Give the topology ecn: on, and a queue that marks."
        if group.flow.is_reverse and topology.paths[0].loss_fraction and not topology.back:
            return "a reverse flow meets the loss only at a bottleneck. Give the topology a 'rate'."
        if group.flow.rtt and path_of(group, topology).rtt_s is None:
            return "a flow has an 'rtt', but the topology has none. Give it one too, which sets the BDP."
        other = first_on_pair.setdefault(_pair(group, topology), group)
        if other.flow.rtt != group.flow.rtt:
            cause = f"entries {other.number} and {group.number} of 'flows' differ in RTT, and share a sender"
            return f"{cause}. Give each a pair of its own, on a dumbbell with pairs: {len(settings.flows)}."
    return _overload(settings, topology) or job_builder.why_unsupported(settings, arrange(settings, topology))


def arrange(settings: Settings, topology: Topology) -> Topology:
    """Return the topology with the shaping that the flows need, and each group at its lowest RTT."""
    # Empty groups count too, so that a sweep over their number of flows keeps the same path.
    if settings.commands or any(flow.is_reverse for flow in settings.flows):
        topology = with_way_back(topology)
    if settings.commands or settings.probes or any(flow.udp or flow.size for flow in settings.flows):
        topology = packet_by_packet(topology)
    return with_rtts(topology, {sender: low for sender, (low, _) in _ranges(settings, topology).items()})


def drawn(settings: Settings, topology: Topology, seed: int) -> Topology:
    """Return the topology of one run, with an RTT drawn from each group's range."""
    draw = Random(seed).uniform
    ranges = _ranges(settings, topology).items()
    return with_rtts(topology, {sender: round(draw(*rtt), 6) for sender, rtt in ranges if rtt[0] < rtt[1]})


def _overload(settings: Settings, topology: Topology) -> str:
    """Return a cause and a hint if the flows of a fixed size would end too long after the run."""
    for group in settings.transfers:
        peers = (peer for peer in settings.transfers if peer.flow.direction == group.flow.direction)
        offered_bits = sum(8 * (peer.flow.size or 0) * settings.arrivals(peer) for peer in peers)
        path = data_path(group, topology)
        takes_s = offered_bits / path.max_rate_bps if path.bottleneck else 0
        if takes_s > settings.duration + 300:
            return f"the flows with a size would take {takes_s:,.0f} s. Send less, or lengthen the run."
    return ""


def _ranges(settings: Settings, topology: Topology) -> dict[str, tuple[float, float]]:
    """Return the range of RTTs of each group that has its own, by its sender."""
    return {path_of(group, topology).sender: group.flow.rtt for group in settings.entries if group.flow.rtt}


def _pair(group: Group, topology: Topology) -> int:
    """Return the number of the group's pair of nodes. Groups that name none take the pairs in turn."""
    return group.flow.pair or (group.number - 1) % len(topology.paths) + 1
