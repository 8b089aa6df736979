"""The iperf3 workload, as the Workload protocol asks for it."""

from __future__ import annotations

from fabrepro.workloads.iperf3.doubts import doubts
from fabrepro.workloads.iperf3.measure import series
from fabrepro.workloads.iperf3.metrics import complete, metrics
from fabrepro.workloads.iperf3.paths import arrange, misfit
from fabrepro.workloads.iperf3.settings import Settings
from fabrepro.workloads.iperf3.steps import cost, job
from fabrepro.workloads.iperf3.validity import judge

__all__ = [
    "PROGRAMS",
    "Settings",
    "arrange",
    "complete",
    "computation",
    "cost",
    "doubts",
    "job",
    "judge",
    "metrics",
    "misfit",
    "needs",
    "series",
]

PROGRAMS = {
    "iperf3": ("--version",),
    "ip": ("-V",),
    "tc": ("-V",),
    "ping": ("-V",),
    "ethtool": ("--version",),
}


def needs(settings: Settings) -> frozenset[str]:
    """An empty group's too, so that a sweep over its count stays on one kernel."""
    return frozenset(flow.cc for flow in settings.flows)


def computation(settings: Settings) -> None:
    return None
