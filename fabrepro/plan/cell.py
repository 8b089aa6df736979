"""A cell: one point of a sweep, with everything that determines its runs."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from fabrepro import workloads
from fabrepro.study.fields import Model
from fabrepro.study.units import SUFFIX, Quantity, Value
from fabrepro.study.where import Condition
from fabrepro.testbed.topology import Topology
from fabrepro.workloads.seam import Metric, Workload


@dataclass(frozen=True, eq=False)
class Cell:
    id: str
    experiment: str
    values: Mapping[str, Value]
    # From each swept name to its axis, which is another name for the members of a bundle.
    axes: Mapping[str, str]
    # What `where` can refer to: the values, the fixed settings, `bdp` and `experiment`.
    names: Mapping[str, Value]
    setup: Mapping[str, Mapping[str, Any]]
    topology: Topology
    settings: Model
    needs: frozenset[str]

    @property
    def workload(self) -> Workload:
        return workloads.workload(self.setup["workload"]["kind"])

    @property
    def columns(self) -> dict[str, float | str]:
        """The swept values as runs.csv has them."""
        columns: dict[str, float | str] = {}
        for name, value in self.values.items():
            if isinstance(value, str):
                columns[name] = value
                continue
            if value.kind == "bdp" and isinstance(bdp := self.names.get("bdp"), Quantity):
                columns[name + SUFFIX["size"]] = float(round(value.value * bdp.value))
            columns[name + SUFFIX[value.kind]] = value.value
        return columns


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def label(values: Mapping[str, Value]) -> str:
    return ", ".join(f"{name} {value}" for name, value in values.items()) or "the only cell"


def vocabulary(scopes: Iterable[Mapping[str, Value]]) -> tuple[set[str], set[str]]:
    """The names and the words that a condition may use."""
    names: set[str] = set()
    words: set[str] = set()
    for scope in scopes:
        names.update(scope)
        words.update(value for value in scope.values() if isinstance(value, str))
    return names, words


def matching(condition: Condition | None, cells: Iterable[Cell], known: Collection[str]) -> list[Cell]:
    return [cell for cell in cells if condition is None or condition.holds(cell.names, known)]


def metrics_of(cells: Iterable[Cell]) -> dict[str, Metric]:
    kinds = dict.fromkeys(cell.setup["workload"]["kind"] for cell in cells)
    return {metric.name: metric for kind in kinds for metric in workloads.workload(kind).METRICS}
