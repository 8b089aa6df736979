"""The plan: a pure function of the study, the options and what the back end has."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from fabrepro.errors import BadInput, suggest
from fabrepro.plan import cell_checks, checks, offload
from fabrepro.plan.cell import Cell, digest, vocabulary
from fabrepro.plan.expand import Expansion, check_excluded_values
from fabrepro.plan.scaling import Curve, curves_of
from fabrepro.study import analysis
from fabrepro.study.fields import split_message
from fabrepro.study.load import Source
from fabrepro.study.model import Scope
from fabrepro.study.where import parse_condition
from fabrepro.testbed import congestion
from fabrepro.testbed.capacity import GPU, HOW_TO_GET_GPUS, Capacity
from fabrepro.testbed.job import Cost
from fabrepro.testbed.topology import SETUP, Topology

DEFAULT_SEED = 1


@dataclass(frozen=True)
class Plan:
    source: Source
    profile: str | None
    repeats: int
    seed: int
    # Under the profile, and without it: what the claims need.
    cells: Sequence[Cell]
    full: Sequence[Cell]
    # From each optional need that is absent to the way to get it.
    lacking: dict[str, str]
    # The cells to run now: those that `--where` keeps and whose needs are met.
    chosen: Sequence[Cell]
    # Of the machines, where it is known.
    capacity: Capacity | None = None

    @property
    def scope(self) -> Scope | None:
        """The part of the paper's matrix that the claims are about, if not the whole."""
        study = self.source.study
        return None if self.profile and study.profiles[self.profile].whole else study.scope

    @cached_property
    def known_names(self) -> set[str]:
        return vocabulary(cell.names for cell in self.full)[0]

    @cached_property
    def curves(self) -> list[Curve]:
        return curves_of([*self.cells, *self.full])

    def lacks(self, cell: Cell) -> frozenset[str]:
        return cell.needs.intersection(self.lacking)

    def is_cut(self, cell: Cell) -> bool:
        """It has its needs, and the machines are too small for it."""
        if not (self.capacity and cell.computation) or self.lacks(cell):
            return False
        # Fewer nodes may stand in for a cluster, but not where its size is what the study varies.
        is_short = self._varies_nodes and len(self.capacity.of(cell.topology)) < len(cell.topology.nodes)
        return is_short or not self.capacity.holds(cell.computation.demand, cell.topology)

    @cached_property
    def _varies_nodes(self) -> bool:
        return len({len(cell.topology.nodes) for cell in self.cells if cell.computation}) > 1

    def can_run(self, cell: Cell) -> bool:
        return not (self.lacks(cell) or self.is_cut(cell))

    def too_large(self, cells: Iterable[Cell]) -> str:
        """What those of the cells that are cut would take."""
        cut = [
            (c.computation.demand, len(c.topology.nodes)) for c in cells if c.computation and self.is_cut(c)
        ]
        if not cut:
            return ""
        cores, gpus = max(each.cores for each, _ in cut), max(each.gpus for each, _ in cut)
        nodes = f" on {max(count for _, count in cut)} nodes" * self._varies_nodes
        on_gpus = f" and {gpus} GPUs in one node" * bool(gpus)
        return f"{cores} core{'s' * (cores > 1)}{nodes}{on_gpus}, and the machines have {self.capacity}"

    def on(self, capacity: Capacity | None) -> Plan:
        """Without the cells that need more."""
        plan = replace(self, capacity=capacity)
        return replace(plan, chosen=[cell for cell in self.chosen if not plan.is_cut(cell)])

    def without(self, needs: Mapping[str, str]) -> Plan:
        """With optional needs that turned out to be absent, and why."""
        chosen = [cell for cell in self.chosen if cell.needs.isdisjoint(needs)]
        return replace(self, lacking={**self.lacking, **needs}, chosen=chosen)

    def costs(self) -> list[Cost]:
        return [cell.workload.cost(cell.settings, cell.topology) for cell in self.chosen] * self.repeats

    def topologies(self) -> list[Topology]:
        return list(dict.fromkeys(cell.topology for cell in self.chosen))

    def programs(self) -> dict[str, Sequence[str]]:
        return {name: flags for cell in self.chosen for name, flags in cell.workload.PROGRAMS.items()}

    def order(self, repeat: int) -> list[Cell]:
        """A pass, shuffled so that a drift over time does not line up with a swept value."""
        return sorted(self.chosen, key=lambda cell: digest("order", self.seed, repeat, cell.id))


def make_plan(
    source: Source,
    available: Collection[str],
    profile: str | None = None,
    repeats: int | None = None,
    seed: int = DEFAULT_SEED,
    where: str | None = None,
    why_not: Mapping[str, str] | None = None,
) -> Plan:
    """`why_not` has what the back end says about needs that are not available."""
    study, profile = source.study, profile_named(source, profile)
    if study.pipeline:
        raise BadInput("this study is a pipeline, and has no sweep", "Run it with `fabrepro reproduce`.")
    for name in (name for name, each in study.profiles.items() if each.pipeline):
        place = source.document.node("profiles", name, "pipeline")
        raise source.document.error(place, "the study has no pipeline for this to change", "Remove it.")
    repeats = repeats or study.repeats_under(profile)
    full, cells = _checked_cells(source, profile, repeats)

    lacking = {}
    for need in sorted({need for cell in (*cells, *full) for need in cell.needs}.difference(available)):
        # A back end that cannot install a set-up refuses its topology.
        if need.startswith(SETUP) or (congestion.OTHERS in available and need not in checks.NEEDS):
            continue
        how = {**congestion.HOW_TO_GET, GPU: HOW_TO_GET_GPUS}.get(need, "Use a kernel that has it.")
        why, whose = (why_not or {}).get(need, ""), "'s kernel" * (need != GPU)
        if need not in study.optional and any(need in cell.needs for cell in cells):
            raise source.document.error(
                source.document.mention(need),
                f"the study needs {need}, which this back end{whose} lacks",
                f"{why} {how} To skip its cells, add optional: [{need}]".strip(),
            )
        lacking[need] = f"{why} {study.optional.get(need) or how}".strip()
    chosen = [cell for cell in narrowed(cells, where) if cell.needs.isdisjoint(lacking)]
    if not chosen:
        raise source.document.error(
            source.document.node("optional"),
            f"every cell needs {' or '.join(lacking)}, which is absent",
            " ".join(lacking.values()),
        )
    return Plan(source, profile, repeats, seed, cells, full, lacking, chosen)


def profile_named(source: Source, name: str | None) -> str | None:
    if name and name.lower() not in source.study.profiles:
        raise BadInput(f"the study has no profile '{name.lower()}'", suggest(name, source.study.profiles))
    return name.lower() if name else None


def run_key(cell: Cell, backend: str, seed: int, repeat: int, attempt: int) -> str:
    return digest(cell.id, backend, seed, repeat, attempt)


def run_seed(cell: Cell, seed: int, repeat: int, draw: int) -> int:
    # Short enough for a spreadsheet to keep every digit.
    return int(digest("seed", cell.id, seed, repeat, draw)[:12], 16)


def _checked_cells(source: Source, profile: str | None, repeats: int) -> tuple[list[Cell], list[Cell]]:
    """The cells without the profile, and under it. The quick checks come first."""
    study = source.study
    analysis.check(source)
    full = Expansion(source, None, 1 if profile else repeats, bool(profile and study.profiles[profile].whole))
    # Every profile is checked now, and not on the day that someone first asks for it.
    by_profile = {
        name: Expansion(source, name, repeats if name == profile else study.repeats_under(name), each.whole)
        for name, each in study.profiles.items()
    }
    check_excluded_values([full, *by_profile.values()])
    checks.check_study(source, full.drafts)
    full.check_all()
    for expansion in by_profile.values():
        expansion.check_all()
        checks.check_profile(source, expansion.drafts, full.known)
    cells = full.cells()
    chosen = by_profile[profile].cells() if profile else cells
    settled = offload.with_one_mode(source, list(dict.fromkeys([*cells, *chosen])), full.known)
    cells, chosen = [settled[cell] for cell in cells], [settled[cell] for cell in chosen]
    cell_checks.check_cells(source, cells, full.known)
    cell_checks.check_algorithms(source, [*cells, *chosen])
    cell_checks.check_playbooks(source, chosen)
    return cells, chosen


def narrowed(cells: Sequence[Cell], where: str | None) -> Sequence[Cell]:
    if not where:
        return cells
    try:
        return checks.select(parse_condition(where), cells, *vocabulary(cell.names for cell in cells))
    except ValueError as error:
        raise BadInput(*split_message(error), "--where") from None
