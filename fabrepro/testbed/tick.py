"""The kernel's timer tick, and the settings that it rounds up to whole ticks."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping

from fabrepro.errors import BadInput
from fabrepro.study.fields import split_message
from fabrepro.study.units import show
from fabrepro.testbed.topology import Topology

LAB_TICK_S = 0.001
# Lab runs that recorded no tick were made with this one.
FIRST_LAB_TICK_S = 0.01
# The name that probe.py prints it under.
_EVIDENCE = "timer tick in seconds"
# These are in microseconds. The kernel shows them as they were written, whatever it makes of them.
_SYSCTLS = ("net.ipv4.tcp_rto_min_us", "net.core.netdev_budget_usecs")
_MAX_ROUNDING = 0.1


def tick_of(evidence: Mapping[str, str]) -> float | None:
    """Return the tick that a kernel showed, if it was asked."""
    return round(float(evidence[_EVIDENCE]), 6) if _EVIDENCE in evidence else None


def why_too_fine(topology: Topology, tick_s: float) -> str:
    """Return a cause and a hint if a kernel with this tick would not keep one of the topology's times."""
    for name, asked_s in _times(topology):
        kept_s = math.ceil(round(asked_s / tick_s, 3)) * tick_s
        if kept_s > asked_s * (1 + _MAX_ROUNDING):
            asked, kept, tick = (show(each, "time") for each in (asked_s, kept_s, tick_s))
            cause = f"{name} of {asked} would act as {kept}, since the kernel's timer ticks every {tick}"
            return f"{cause}. Give a multiple of {tick}."
    return ""


def require_coarse_enough(topologies: Iterable[Topology], evidence: Mapping[str, str]) -> None:
    """Refuse a time that the running kernel would not keep. A real host's tick is known no sooner."""
    if tick_s := tick_of(evidence):
        for topology in topologies:
            if why := why_too_fine(topology, tick_s):
                raise BadInput(*split_message(ValueError(why)))


def _times(topology: Topology) -> Iterator[tuple[str, float]]:
    for _, name, value in topology.sysctls:
        if name in _SYSCTLS and value.isdecimal():
            yield name, int(value) / 1e6
    for port in topology.narrow_ports:
        if port.bottleneck and (period_s := dict(port.bottleneck.options).get("tupdate")):
            yield "tupdate", period_s
