"""Workloads turn a cell into a job and judge the job's raw files. They know no back end."""

from __future__ import annotations

from collections.abc import Iterator

from fabrepro.core.plugins import WORKLOADS
from fabrepro.workloads.base import Workload


def workload(kind: str) -> Workload:
    """Return the workload that a study names with `kind`."""
    chosen: Workload = WORKLOADS.get(kind)
    return chosen


def parse_log(data: bytes) -> Iterator[dict[str, object]]:
    """Yield a row for each test in a log, read by the first workload that recognises it."""
    # The parser of iperf3 comes last, because it also says why a file is no log at all.
    for kind in reversed(WORKLOADS.names()):
        if rows := workload(kind).parse_log(data):
            yield from rows
            return
