"""List the settings of a cell that a table can give: swept, fixed in the study, or left at their defaults."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from fabrepro.plan.axes import ORIGIN_COLUMNS, RUN_COLUMNS
from fabrepro.plan.cell import Cell, metrics_of
from fabrepro.study.units import SUFFIX, Kind, Quantity, Value
from fabrepro.testbed.queues import FIFOS
from fabrepro.testbed.topology import ETHERNET_BYTES
from fabrepro.workloads.iperf3.settings import Settings as Iperf3

# A setting's name, and the suffix of its kind. A buffer has a value in bytes, in BDP and in packets.
Key = tuple[str, str]
Settings = Mapping[Key, Value]
# The kinds of quantity that each name can hold. No kind means a word.
Vocabulary = Mapping[str, Sequence[Kind]]

# The release of a timed program, in which one experiment's rows must agree.
VERSION = "version"
ONE_WAY_DELAY = "one_way_delay"
SIZES: Sequence[Kind] = ("size", "bdp", "packets")
# A table may give these to any study. A cell that has no such setting then fits no row.
_USUAL: Vocabulary = {
    **dict.fromkeys(("rate", "reverse_rate"), ("rate",)),
    **dict.fromkeys(("rtt", ONE_WAY_DELAY, "duration", "jitter", "warmup"), ("time",)),
    **dict.fromkeys(("streams", "ranks", "threads", "procs", "steps", "atoms", "gpus"), ("number",)),
    **dict.fromkeys(("cc", "queue", "ecn", "protocol", "direction", "reverse", "tool", "accelerator"), ()),
    "buffer": SIZES,
    "loss": ("fraction",),
    "mtu": ("size",),
}
# Keys of a study whose names mean something else in a table.
_NOT_SETTINGS = ("builder", "kind", "bdp", "interval", "valid", "probes")
_SWITCH = {
    **dict.fromkeys(("true", "yes", "1", "enabled"), "on"),
    **dict.fromkeys(("false", "no", "0", "disabled", "none"), "off"),
}
_SPELLINGS = {
    "ecn": _SWITCH,
    "offload": _SWITCH,
    "reverse": _SWITCH,
    "queue": dict.fromkeys((*FIFOS, "droptail", "drop_tail", "taildrop", "tail_drop", "none"), "fifo"),
    "direction": {"fwd": "forward", "rev": "reverse", "both": "bidir", "bidirectional": "bidir"},
    "tool": dict.fromkeys(("iperf2", "iperf3", "iperf_2", "iperf_3"), "iperf"),
    "accelerator": {"cpu": "none"},
}


def vocabulary(cells: Sequence[Cell]) -> Vocabulary:
    """Return every name that a column can have. A study's own names come before the usual ones."""
    fixed: dict[str, Sequence[Kind]] = {}
    for cell in {cell.experiment: cell for cell in cells}.values():
        fixed |= {name: _kinds(value) for name, value in _named_values(cell).items()}
    about: dict[str, Sequence[Kind]] = dict.fromkeys((*RUN_COLUMNS, *ORIGIN_COLUMNS), ())
    if any(cell.computation for cell in cells):
        about[VERSION] = ()
    swept = {name: _kinds(value) for cell in cells for name, value in cell.values.items()}
    counts = {name for cell in cells for name in cell.counts}
    numbered: Vocabulary = dict.fromkeys(("repeat", "attempt", *sorted(counts)), ("number",))
    metrics = {name: (metric.kind,) for name, metric in metrics_of(cells).items()}
    return {**fixed, **_USUAL, **about, **swept, **numbered, **metrics}


def settings_of(cell: Cell) -> Settings:
    """Return each of the cell's settings, in every kind of unit that it can be given in."""
    found: dict[Key, Value] = {}
    bdp = cell.names.get("bdp")
    for name, value in _named_values(cell).items():
        if isinstance(value, str):
            found[name, ""] = usual_spelling(name, value)
            continue
        if value.kind == "number" and name in _USUAL and name not in cell.values:
            # A study may write a bare 0, or a bare MTU.
            if not _USUAL[name]:
                found[name, ""] = usual_spelling(name, f"{value.value:g}")
                continue
            value = Quantity(value.value, _USUAL[name][0])
        if value.kind in SIZES:
            per_unit = {"size": 1.0, "packets": cell.topology.frame_bytes}
            if isinstance(bdp, Quantity) and bdp.value:
                per_unit["bdp"] = bdp.value
            size = value.value * per_unit.get(value.kind, 0)
            for kind in (kind for kind in SIZES if kind in per_unit):
                amount = size / per_unit[kind]
                found[name, SUFFIX[kind]] = Quantity(round(amount) if kind == "size" else amount, kind)
        found[name, SUFFIX[value.kind]] = value
    return found


def usual_spelling(name: str, word: str) -> str:
    """Return one spelling for all that mean the same, such as `bbr1` for `TCP BBRv1`."""
    if name == "cc":
        word = re.sub(r"bbr[ _-]?v?(\d)", r"bbr\1", re.sub(r"\btcp[ _-]", "", word))
        return _mix(re.split(r" ?(?:[+,/&;]| vs\.? | and ) ?", word))
    if name in _SPELLINGS:
        word = re.sub("[ -]", "_", word)
        return _SPELLINGS[name].get(word, word)
    return word


def _kinds(value: Value) -> Sequence[Kind]:
    if isinstance(value, str):
        return ()
    return (
        (value.kind, *(kind for kind in SIZES if kind != value.kind))
        if value.kind in SIZES
        else (value.kind,)
    )


def _named_values(cell: Cell) -> dict[str, Value]:
    """Return the defaults, overridden by what the study writes, and that by what it sweeps."""
    values: dict[str, Value] = {"tool": cell.kind}
    if path := cell.topology.path:
        values |= {"ecn": "off", "jitter": Quantity(0.0, "time")}
        values["mtu"] = Quantity(cell.topology.frame_bytes - ETHERNET_BYTES, "size")
        if path.bottleneck:
            values["queue"] = path.bottleneck.queue
            values["reverse_rate"] = Quantity((cell.topology.back or path.bottleneck).rate_bps, "rate")
    programs = getattr(cell.settings, "commands", {}).values()
    if algorithms := [program.cc for program in programs if program.cc]:
        values["cc"] = _mix(algorithms)
    if isinstance(cell.settings, Iperf3):
        values |= _of_the_flows(cell.settings)
    if cell.computation:
        demand = cell.computation.demand
        values |= {"accelerator": "none", "gpus": _count(demand.gpus)}
        values["procs"] = _count(demand.ranks * demand.threads)
    values |= {name: value for name, value in cell.names.items() if name not in _NOT_SETTINGS}
    if path:
        # The lab chooses it, unless the study does.
        values["offload"] = "on" if cell.topology.offload else "off"
    return values | dict(cell.values) | {name: _count(count) for name, count in cell.counts.items()}


def _of_the_flows(settings: Iperf3) -> dict[str, Value]:
    flows = [group.flow for group in settings.entries]
    directions = {flow.direction for flow in flows}
    values: dict[str, Value] = {
        "streams": _count(sum(settings.counts)),
        "protocol": _mix("udp" if flow.udp else "tcp" for flow in flows),
        "direction": "bidir" if len(directions) > 1 else _mix(directions),
        "reverse": "on" if "reverse" in directions else "off",
        "warmup": Quantity(settings.measured_from_s, "time"),
    }
    if algorithms := [flow.cc for flow in flows if flow.cc]:
        values["cc"] = _mix(algorithms)
    if len(sizes := {flow.size for flow in flows}) == 1 and (size := sizes.pop()):
        values["size"] = Quantity(size, "size")
    by_group: Counter[str] = Counter()
    for flow, count in zip(settings.flows, settings.counts, strict=True):
        by_group.update(dict.fromkeys(filter(None, (flow.name, flow.cc)), count))
    return values | {f"{group}_flows": _count(count) for group, count in by_group.items()}


def _mix(words: Iterable[str]) -> str:
    return "+".join(sorted(set(words)))


def _count(number: int) -> Quantity:
    return Quantity(float(number), "number")
