"""From sweeps to checked cells."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress

from fabrepro import workloads
from fabrepro.errors import suggest
from fabrepro.plan import builders
from fabrepro.plan.axes import Axis, Point, typed
from fabrepro.plan.cell import Cell, digest, label, vocabulary
from fabrepro.plan.experiments import Sweep, all_axes, substitute, sweeps, swept_kinds
from fabrepro.study.claim import swept_value
from fabrepro.study.load import Source
from fabrepro.study.units import Kind, Quantity, Value
from fabrepro.study.yamlfile import Document, Keys, Text

MOST_CELLS = 20_000
MOST_RUNS = 100_000


def expand(source: Source, profile: str | None, repeats: int) -> list[Cell]:
    document = source.document
    experiments = list(sweeps(source, profile))
    _refuse_too_many(document, experiments, repeats)
    kinds = swept_kinds(source)
    points = [
        (experiment, point, _names(experiment, point, kinds))
        for experiment in experiments
        for point in _product(experiment.axes)
    ]
    known, words = vocabulary(names for _, _, names in points)
    words |= {text.lower() for axis in all_axes(source) for point in axis.points for text in point.values()}
    for condition, node in {id(node): (c, node) for e in experiments for c, node in e.exclude}.values():
        with document.at(node):
            condition.check_names(known, words)

    twins: Counter[str] = Counter()
    cells = [
        _cell(document, experiment, point, names, twins)
        for experiment, point, names in points
        if not _is_excluded(document, experiment, names, known)
    ]
    if not cells:
        raise document.error(experiments[0].exclude[0][1], "every cell is excluded", "Loosen `exclude`.")
    return cells


def _refuse_too_many(document: Document, experiments: list[Sweep], repeats: int) -> None:
    sizes = [math.prod(len(axis.points) for axis in experiment.axes.values()) for experiment in experiments]
    if (cells := sum(sizes)) > MOST_CELLS or cells * repeats > MOST_RUNS:
        axes = experiments[sizes.index(max(sizes))].axes.values()
        raise document.error(
            max(axes, key=lambda axis: len(axis.points)).name if axes else None,
            f"the sweep has {cells:,} cells and {cells * repeats:,} runs, before exclusions;"
            f" the limits are {MOST_CELLS:,} cells and {MOST_RUNS:,} runs",
            "Sweep fewer values, lower the repeats, or split the study.",
        )


def _product(axes: dict[str, Axis]) -> Iterator[Point]:
    for points in itertools.product(*(axis.points for axis in axes.values())):
        yield {name: text for point in points for name, text in point.items()}


def _names(experiment: Sweep, point: Point, kinds: Mapping[str, Kind | None]) -> dict[str, Value]:
    names: dict[str, Value] = {"loss": Quantity(0.0, "fraction")}
    for key, text in (*experiment.workload.items(), *experiment.topology.items()):
        # A value that cannot be read is reported when the cell is checked.
        if isinstance(text, Text):
            with suppress(ValueError):
                names[key] = swept_value(substitute(text, point))
    rate, rtt = names.get("rate"), names.get("rtt")
    if isinstance(rate, Quantity) and isinstance(rtt, Quantity):
        names["bdp"] = Quantity(rate.value * rtt.value / 8, "size")
    return (
        names
        | {name: typed(text, kinds[name]) for name, text in point.items()}
        | {"experiment": experiment.name}
    )


def _is_excluded(document: Document, experiment: Sweep, names: dict[str, Value], known: set[str]) -> bool:
    for condition, node in experiment.exclude:
        with document.at(node):
            if condition.holds(names, known):
                return True
    return False


def _cell(
    document: Document, experiment: Sweep, point: Point, names: dict[str, Value], twins: Counter[str]
) -> Cell:
    values = {str(name): names[name] for name in point}
    topology, workload = substitute(experiment.topology, point), substitute(experiment.workload, point)
    builder_name = _choice(document, topology, "builder", builders.names())
    kind = _choice(document, workload, "kind", list(workloads.KINDS))
    builder = builders.builder(builder_name)
    context = f" (in the cell {label(values)})" if values else ""
    shape = document.validate(builder.Settings, topology, context)
    settings = document.validate(workloads.workload(kind).Settings, workload, context)
    # Defaults are left out, so that a key added in a later release changes no stored run's identity.
    setup = {
        "topology": {"builder": builder_name, **shape.model_dump(mode="json", exclude_defaults=True)},
        "workload": {"kind": kind, **settings.model_dump(mode="json", exclude_defaults=True)},
    }
    # Cells that are set up alike must not share runs: their repeats would count twice.
    identity = digest(setup)
    twins[identity] += 1
    return Cell(
        id=digest(setup, twins[identity]),
        experiment=experiment.name,
        values=values,
        axes={name: axis.name for axis in experiment.axes.values() for name in axis.points[0]},
        names=names,
        setup=setup,
        topology=builder.build(shape),
        settings=settings,
        needs=experiment.needs | workloads.workload(kind).needs(settings),
    )


def _choice(document: Document, block: Keys, key: str, known: list[str]) -> str:
    chosen = block.pop(key, None)
    if not isinstance(chosen, str):
        raise document.error(block, f"the key '{key}' is missing", f"Add {key}: {known[0]}")
    if chosen.lower() not in known:
        raise document.error(chosen, f"unknown {key} '{chosen[:70]}'", suggest(chosen[:70], known))
    return chosen.lower()
