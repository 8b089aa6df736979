"""Workloads turn a cell into a job and judge its raw files. They know no back end."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fabrepro.workloads.seam import Workload

KINDS = ("iperf3",)


def workload(kind: str) -> Workload:
    from fabrepro.workloads.iperf3 import workload as iperf3

    known: dict[str, Workload] = {"iperf3": iperf3}
    return known[kind]
