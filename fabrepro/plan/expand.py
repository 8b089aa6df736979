"""From sweeps to checked cells."""

from __future__ import annotations

import difflib
import itertools
import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

from fabrepro import workloads
from fabrepro.core.errors import BadInput, suggest
from fabrepro.core.plugins import WORKLOADS
from fabrepro.plan import builders
from fabrepro.plan.cell import Cell, CellOutline, digest, label, vocabulary
from fabrepro.plan.experiments import (
    Axis,
    Point,
    Sweep,
    all_axes,
    is_reference,
    substitute,
    sweeps,
    swept_kinds,
    typed,
)
from fabrepro.study.claim import swept_value
from fabrepro.study.fields import Model, split_message
from fabrepro.study.load import Source
from fabrepro.study.units import Kind, Quantity, Value
from fabrepro.study.where import Condition, Scopes
from fabrepro.study.yamlfile import Keys, Text, key_in, texts
from fabrepro.testbed.roles import PACKAGES
from fabrepro.testbed.topology import Topology

MAX_CELLS = 20_000
MAX_RUNS = 100_000
_IN_CELL = " (in the cell "


@dataclass(frozen=True, eq=False)
class _Outline(CellOutline):
    point: Point
    # How many of its quantities are neither the least nor the greatest that the sweep has.
    inner: int


@dataclass
class _Checked:
    """A `topology:` or `workload:` block with its values filled in."""

    key: str
    choice: str
    settings: Model

    @cached_property
    def setup(self) -> dict[str, Any]:
        # Defaults are left out, so that a key added in a later release changes no stored run's identity.
        return {self.key: self.choice, **self.settings.model_dump(mode="json", exclude_defaults=True)}

    @cached_property
    def topology(self) -> Topology:
        return builders.build(builders.builder(self.choice), self.choice, self.settings)


class _Block:
    """Checks a block once for each combination of the values that it takes."""

    def __init__(self, source: Source, written: Keys, key: str) -> None:
        self.source, self.document, self.written, self.key = source, source.document, written, key
        self.known = builders.names() if key == "builder" else WORKLOADS.names()
        self.names = sorted({text[1:].lower() for text in texts(written) if is_reference(text)})
        self.checked: dict[tuple[str, ...], _Checked] = {}

    def choice(self, point: Point) -> str:
        chosen = substitute(self.written.get(self.key), point)
        if not isinstance(chosen, str):
            if self.key not in self.written and (
                near := difflib.get_close_matches(self.key, self.written, 1, 0.7)
            ):
                raise self.document.error(near[0], f"unknown key '{near[0]}'", f"Did you mean '{self.key}'?")
            place = key_in(self.written, self.key) or self.written
            raise self.document.error(
                place, f"the key '{self.key}' is missing", f"Add {self.key}: {self.known[0]}"
            )
        if self.key == "builder" and builders.is_own(chosen):
            _require_files(self.source, [chosen])
            return str(chosen)
        if chosen.lower() not in self.known:
            raise self.document.error(
                chosen, f"unknown {self.key} '{chosen[:70]}'", suggest(chosen[:70], self.known)
            )
        return chosen.lower()

    def check(self, draft: _Outline) -> _Checked:
        given = tuple([draft.point[name] for name in self.names])
        if given not in self.checked:
            choice, block = self.choice(draft.point), substitute(self.written, draft.point)
            del block[self.key]
            if builders.is_own(choice):
                self.checked[given] = self._own(choice, block, draft)
            else:
                module = builders.builder(choice) if self.key == "builder" else workloads.workload(choice)
                self.checked[given] = _Checked(
                    self.key, choice, self._settings(module.Settings, block, draft)
                )
        return self.checked[given]

    def _settings(self, model: type[Model], block: Keys, draft: _Outline) -> Model:
        try:
            return model.model_validate(block)
        except ValueError:
            # Again, for the message: most cells never need their label.
            context = f"{_IN_CELL}{label(draft.values)})" if draft.values else ""
            return self.document.validate(model, block, context, self.written)

    def _own(self, name: str, block: Keys, draft: _Outline) -> _Checked:
        checked, built = _Checked(self.key, name, Model()), self.source.built
        if (asked := digest(name, block)) not in built:
            module = builders.own_builder(self.source, name)
            settings = self._settings(module.Settings, block, draft)
            with self.document.at(self.written):
                made = _Checked(self.key, name, settings).setup, builders.build(module, name, settings)
            built[asked] = builders.as_data().dump_python(made, mode="json")
        checked.setup, checked.topology = builders.as_data().validate_python(built[asked])
        return checked


class Expansion:
    """A study's cells under one profile, in steps, so that a mistake is found before the slow ones.

    Making it checks the corners of each sweep, where a value out of range shows.
    """

    def __init__(self, source: Source, profile: str | None, repeats: int, whole: bool) -> None:
        self.document = document = source.document
        self._source = source
        self.sweeps = {sweep.name: sweep for sweep in sweeps(source, profile, whole)}
        _refuse_too_many(source, profile, self.sweeps.values(), repeats)
        self._blocks = {
            name: (_block(source, sweep.topology, "builder"), _block(source, sweep.workload, "kind"))
            for name, sweep in self.sweeps.items()
        }
        kinds = swept_kinds(source)
        every = {
            name: list(_drafts(sweep, kinds, self._blocks[name][1])) for name, sweep in self.sweeps.items()
        }
        self.known, self.words = vocabulary(draft.names for drafts in every.values() for draft in drafts)
        # Before exclusions.
        self.scopes = {name: Scopes([draft.names for draft in every[name]], self.known) for name in every}
        swept = {
            text.lower() for axis in all_axes(source) for point in axis.points for text in point.values()
        }
        self.drafts: list[_Outline] = []
        for name, drafts in every.items():
            kept = self._not_excluded(name, drafts, self.words | swept)
            least = min((draft.inner for draft in kept), default=0)
            self._check(draft for draft in kept if draft.inner == least)
            self.drafts += kept
        if not self.drafts:
            nodes = [node for sweep in self.sweeps.values() for _, node in sweep.exclude]
            node, key = (nodes[-1], "exclude") if nodes else (document.node("scope"), "scope")
            raise document.error(node, "every cell is excluded", f"Loosen `{key}`.")

    def check_all(self) -> None:
        self._check(sorted(self.drafts, key=lambda draft: draft.inner))

    def cells(self) -> list[Cell]:
        # Cells that are set up alike must not share runs: their repeats would count twice.
        twins: Counter[str] = Counter()
        cells = []
        for draft in self.drafts:
            topology, workload = (block.check(draft) for block in self._blocks[draft.experiment])
            setup: dict[str, Mapping[str, Any]] = {"topology": topology.setup, "workload": workload.setup}
            with self.document.at(self.sweeps[draft.experiment].topology):
                built, kind = topology.topology, workloads.workload(draft.kind)
            computation = kind.computation(workload.settings)
            named = [*(computation.files if computation else ()), *(n for s in built.setups for n in s.files)]
            named += [topology.choice] * builders.is_own(topology.choice)
            reads_any = kind.runs_study_files(workload.settings) or any(s.playbook for s in built.setups)
            if files := _files(self._source, named, reads_any):
                setup["files"] = files
            identity = digest(setup)
            twins[identity] += 1
            if why_unsupported := kind.why_unsupported(workload.settings, built):
                raise self.document.error(
                    self.sweeps[draft.experiment].workload, *split_message(why_unsupported)
                )
            cells.append(
                Cell(
                    id=digest(setup, twins[identity]),
                    experiment=draft.experiment,
                    kind=draft.kind,
                    metrics=draft.metrics,
                    values=draft.values,
                    axes=draft.axes,
                    names=draft.names,
                    setup=setup,
                    topology=kind.arrange(workload.settings, built),
                    settings=workload.settings,
                    needs=self.sweeps[draft.experiment].needs
                    | kind.needs(workload.settings)
                    | built.setup_needs,
                    computation=computation,
                )
            )
        return cells

    def _check(self, drafts: Iterable[_Outline]) -> None:
        for draft in drafts:
            for block in self._blocks[draft.experiment]:
                block.check(draft)

    def _not_excluded(self, experiment: str, drafts: list[_Outline], words: set[str]) -> list[_Outline]:
        kept = list(range(len(drafts)))
        if scope := self.sweeps[experiment].scope:
            with self.document.at(self.document.node("scope", "where")):
                scope.check_names(self.known, words)
                kept = list(itertools.compress(kept, self.scopes[experiment].where(scope)))
        for condition, node in self.sweeps[experiment].exclude:
            try:
                with self.document.at(node):
                    condition.check_names(self.known, words)
                    kept = self._without(condition, self.scopes[experiment], kept)
            except BadInput:
                # A setting without its unit breaks the conditions that use it, and is the one to blame.
                try:
                    self._check(drafts[:1])
                except BadInput as setting:
                    if _IN_CELL not in setting.cause:
                        raise setting from None
                raise
        return [drafts[row] for row in kept]

    def _without(self, condition: Condition, table: Scopes, rows: list[int]) -> list[int]:
        try:
            holds = table.where(condition)
        except ValueError:
            # It need only make sense in the cells that earlier conditions leave.
            return [row for row in rows if not condition.holds(table.scopes[row], self.known)]
        return [row for row in rows if not holds[row]]


def check_excluded_values(expansions: Sequence[Expansion]) -> None:
    """A value that `exclude` or `scope` names must be swept, under one profile or another."""
    tables = [table for expansion in expansions for table in expansion.scopes.values()]
    exclude = {id(node): (c, node) for e in expansions for s in e.sweeps.values() for c, node in s.exclude}
    node = expansions[0].document.node("scope", "where")
    exclude |= {id(node): (s.scope, node) for e in expansions for s in e.sweeps.values() if s.scope}
    for condition, node in exclude.values():
        with expansions[0].document.at(node):
            condition.check_values(*tables)


def _block(source: Source, written: Keys, key: str) -> _Block:
    """Experiments and profiles that share a block share the work of checking it."""
    block: _Block = source.document.memo.setdefault((key, id(written)), _Block(source, written, key))
    return block


def _files(source: Source, named: Collection[str], reads_any: bool) -> dict[str, str]:
    """The checksums of those that decide a cell's runs."""
    _require_files(source, named)
    others = [name for name in source.files if reads_any and not name.endswith(PACKAGES)]
    return {name: source.files[name] for name in (*others, *named)}


def _require_files(source: Source, names: Iterable[str]) -> None:
    for name in sorted(set(names) - source.files.keys()):
        cause, hint = f"'{name}' is not one of the study's files", f"Add, at the top: files: [{name}]"
        raise source.document.error(source.document.mention(name), cause, hint)


def _refuse_too_many(source: Source, profile: str | None, experiments: Iterable[Sweep], repeats: int) -> None:
    study, document = source.study, source.document
    sizes = [(math.prod(len(axis.points) for axis in each.axes.values()), each) for each in experiments]
    cells = sum(size for size, _ in sizes)
    if cells <= MAX_CELLS and cells * repeats <= MAX_RUNS:
        return
    axes = max(sizes, key=lambda sized: sized[0])[1].axes.values()
    longest = max(axes, key=lambda axis: len(axis.points), default=None)
    size = f"{cells:,} cells and {cells * repeats:,} runs" if cells < 10**15 else "over 10^15 cells"
    error = document.error(
        longest and longest.name,
        f"the sweep has {size}, before exclusions; the limits are {MAX_CELLS:,} cells and {MAX_RUNS:,} runs",
        "Sweep fewer values, lower the repeats, or split the study.",
    )
    if cells <= MAX_CELLS:
        own = study.profiles[profile].repeats if profile else None
        if repeats != (own or study.repeats):
            error.place = "--repeats"
        elif "repeats" in document.data or own:
            path = ("profiles", str(profile), "repeats") if own else ("repeats",)
            error.place = document.error(document.node(*path), "").place
    raise error


def _drafts(sweep: Sweep, kinds: Mapping[str, Kind | None], workload: _Block) -> Iterator[_Outline]:
    fixed: dict[str, Value] = {"loss": Quantity(0.0, "fraction")}
    takers: dict[str, list[str]] = {}
    for key, text in (sweep.workload | sweep.topology).items():
        if isinstance(text, Text) and text.startswith("$"):
            takers.setdefault(text[1:].lower(), []).append(key)
        elif isinstance(text, Text):
            # A value that cannot be read is reported when the cell is checked.
            with suppress(ValueError):
                fixed[key] = swept_value(text)
    axes = {name: axis.name for axis in sweep.axes.values() for name in axis.points[0]}
    kind = None if str(sweep.workload.get("kind")).startswith("$") else workload.choice({})
    bdps: dict[float, Quantity] = {}
    metrics = cache(lambda kind: tuple(workloads.workload(kind).metrics(sweep.workload)))
    for steps in itertools.product(*(_steps(axis, kinds, takers) for axis in sweep.axes.values())):
        point: Point = {}
        values: dict[str, Value] = {}
        names, inner = fixed.copy(), 0
        for its_point, its_values, its_settings, is_inner in steps:
            point |= its_point
            values |= its_values
            names |= its_settings
            inner += is_inner
        rate, rtt = names.get("rate"), names.get("rtt")
        if isinstance(rate, Quantity) and isinstance(rtt, Quantity):
            bdp = rate.value * rtt.value / 8
            names["bdp"] = bdps.get(bdp) or bdps.setdefault(bdp, Quantity(bdp, "size"))
        names |= values
        names["experiment"] = sweep.name
        its_kind = kind or workload.choice(point)
        yield _Outline(sweep.name, its_kind, metrics(its_kind), values, axes, names, point, inner)


def _steps(
    axis: Axis, kinds: Mapping[str, Kind | None], takers: Mapping[str, list[str]]
) -> list[tuple[Point, dict[str, Value], dict[str, Value], bool]]:
    """Each point with its values, the settings that take them, and whether it lies between other points."""
    values = [{str(name): typed(text, kinds[name]) for name, text in point.items()} for point in axis.points]
    amounts: dict[tuple[str, Kind], list[float]] = {}
    for name, value in (item for each in values for item in each.items()):
        if isinstance(value, Quantity):
            amounts.setdefault((name, value.kind), []).append(value.value)
    ends = {key: (min(found), max(found)) for key, found in amounts.items()}
    return [
        (
            point,
            each,
            {key: swept_value(text) for name, text in point.items() for key in takers.get(name, ())},
            all(isinstance(v, Quantity) and v.value not in ends[name, v.kind] for name, v in each.items()),
        )
        for point, each in zip(axis.points, values, strict=True)
    ]
