"""The `workload:` keys for iperf3."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from fabrepro.errors import suggest
from fabrepro.study.fields import LowerCase, Misfit, Model, Name, quantity
from fabrepro.testbed import congestion
from fabrepro.testbed.settings import read_rtt

# As many streams as one iperf3 client has.
MOST_FLOWS = 128


def _congestion_control(name: str) -> str:
    if name == "bbr":
        raise ValueError("'bbr' means version 1 on some kernels and 3 on others. Write bbr1, bbr2 or bbr3.")
    if name not in congestion.KNOWN:
        raise ValueError(f"unknown congestion control '{name[:50]}'. {suggest(name[:50], congestion.KNOWN)}")
    return name


def _group_name(name: str) -> str:
    if name.endswith("_link"):
        raise ValueError(f"{name}_share would be read as a share of the link's rate. Choose another name.")
    return name


def _whole_seconds(seconds: float) -> float:
    if not seconds.is_integer():
        raise ValueError(f"iperf3 cannot run for {seconds:g} s. Give whole seconds.")
    return seconds


def _count(text: object) -> int | str:
    word = str(text).strip().lower()
    if word == "rest":
        return word
    if not re.fullmatch(r"\d{1,3}", word, re.ASCII) or int(word) > MOST_FLOWS:
        raise ValueError(f"'{word[:50]}' is not a number of flows. Give 0 to {MOST_FLOWS}, or rest.")
    return int(word)


def _rtts(text: object) -> tuple[float, float]:
    low, high, *more = (re.split(r"(?i) to ", text) if isinstance(text, str) else [text]) * 2
    least, most = read_rtt(low), read_rtt(high)
    if least > most or len(more) > 2:
        raise ValueError(f"'{text}' is not a range. Give the lower end first, as in 30ms to 40ms.")
    return least, most


def _seconds(least: float, most: float) -> BeforeValidator:
    read = quantity("time", least, most)
    return BeforeValidator(lambda text: _whole_seconds(read(text)))


class Flow(Model):
    # It only names metrics, so it is no part of a run's key.
    name: Annotated[Annotated[Name, AfterValidator(_group_name)] | None, Field(exclude=True)] = None
    cc: Annotated[str, LowerCase, AfterValidator(_congestion_control)]
    count: Annotated[int | Literal["rest"], BeforeValidator(_count)] = 1
    # Of a dumbbell. Without it, the groups take the pairs in turn.
    pair: Annotated[int, Field(ge=1)] | None = None
    # The least and the most, between which each run draws.
    rtt: Annotated[tuple[float, float], BeforeValidator(_rtts)] | None = None
    start: Annotated[float, _seconds(0, 86_400)] = 0.0


@dataclass(frozen=True)
class Group:
    """An entry of `flows` that has any. It is one iperf3 client and its server."""

    number: int
    count: int
    flow: Flow

    @property
    def port(self) -> int:
        return 5200 + self.number

    @property
    def client(self) -> str:
        return f"client{self.number}"

    @property
    def server(self) -> str:
        return f"server{self.number}"

    def __str__(self) -> str:
        return f"{'flow' if self.count == 1 else 'group'} {self.number}"


class Settings(Model):
    duration: Annotated[float, _seconds(1, 86_400)]
    flows: Annotated[tuple[Flow, ...], Field(min_length=1, max_length=64)]
    total_flows: Annotated[int, Field(ge=1, le=MOST_FLOWS)] | None = None
    warmup: Annotated[float, _seconds(0, 86_400)] | None = None
    interval: Annotated[float, _seconds(1, 60)] = 1.0
    # What begins at the start time. A client connects its flows one by one, and they then begin together.
    align: Annotated[Literal["flows", "clients"], LowerCase] = "flows"
    window: Annotated[float, BeforeValidator(quantity("size", 8192, 512 << 20))] | None = None

    @cached_property
    def counts(self) -> list[int]:
        rest = (self.total_flows or 0) - sum(flow.count for flow in self.flows if flow.count != "rest")
        return [rest if flow.count == "rest" else flow.count for flow in self.flows]

    @cached_property
    def groups(self) -> list[Group]:
        numbered = enumerate(zip(self.counts, self.flows, strict=True), 1)
        return [Group(number, count, flow) for number, (count, flow) in numbered if count]

    @property
    def flow_count(self) -> int:
        return sum(self.counts)

    @property
    def measured_from_s(self) -> float:
        return max(group.flow.start for group in self.groups) if self.warmup is None else self.warmup

    @property
    def most_lateness(self) -> float:
        """The share of its time that a group may lose to connecting."""
        return 0.5 if self.align == "clients" else 0.2

    @property
    def is_one_transfer(self) -> bool:
        """Then iperf3's own total is the measure."""
        return self.flow_count == 1 and not self.measured_from_s

    @model_validator(mode="after")
    def _has_flows(self) -> Settings:
        rests = sum(flow.count == "rest" for flow in self.flows)
        if rests > 1 or bool(rests) != bool(self.total_flows):
            raise Misfit("flows", "'total_flows' goes with one group of count: rest. Give both, or neither.")
        if min(self.counts) < 0:
            cause = f"the other groups have {self.flow_count - min(self.counts)} flows, of {self.total_flows}"
            raise Misfit("total_flows", f"{cause}. Raise 'total_flows', or lower their counts.")
        if not 1 <= self.flow_count <= MOST_FLOWS:
            raise Misfit("flows", f"there are {self.flow_count} flows. Give 1 to {MOST_FLOWS} in all.")
        return self

    @model_validator(mode="after")
    def _leaves_time_to_measure(self) -> Settings:
        starts = [group.flow.start for group in self.groups]
        if min(starts):
            raise Misfit("flows", "no flow starts at 0 s. Count the start times from the first flow's.")
        if max(starts) >= self.duration:
            raise Misfit("flows", f"a flow starts at {max(starts):g} s, and the run is over. Lengthen it.")
        if self.measured_from_s >= self.duration:
            raise Misfit("warmup", "the warm-up leaves nothing to measure. Make 'duration' the longer.")
        if self.measured_from_s < max(starts):
            cause = f"a flow starts at {max(starts):g} s, after the warm-up, so shares would mean nothing"
            raise Misfit("warmup", f"{cause}. Lengthen the warm-up, or leave it out.")
        if self.interval > 1 and any(
            s % self.interval for s in (self.duration, self.measured_from_s, *starts)
        ):
            cause = f"flows are counted every {self.interval:g} s"
            raise Misfit(
                "interval", f"{cause}. Make the duration, warm-up and start times multiples of that."
            )
        return self
