"""A user's own programs: their steps, and what became of them."""

from __future__ import annotations

import pathlib
import re
import shlex
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from string import Template
from typing import Any

from pydantic import TypeAdapter

from fabrepro.core.errors import suggest
from fabrepro.study.units import SUFFIX, Quantity
from fabrepro.testbed import congestion, watching
from fabrepro.testbed.cores import Usage
from fabrepro.testbed.job import Command, Facts, Outcome, output_of
from fabrepro.testbed.topology import Topology
from fabrepro.workloads.base import Metric, Metrics
from fabrepro.workloads.common.readings import STDERR, read, unit_of
from fabrepro.workloads.common.settings import Program, SharedSettings

# The supervisor's own lines.
_ENDING = re.compile(r"(?:\nfabrepro-usage (?P<usage>.*))?\nfabrepro: (?P<ending>.*)\n\Z")
_USAGE = TypeAdapter(Usage)
_MAX_KEPT_BYTES = 20_000_000
_MAX_START_S = 60


def metrics(written: Mapping[str, Any]) -> Iterator[Metric]:
    for command, block in _blocks(written.get("commands")):
        readings = list(_blocks(block.get("metrics")))
        for number, (name, reading) in enumerate(readings):
            with suppress(ValueError):
                kind = unit_of(str(reading.get("unit") or "")).kind
                yield Metric(
                    name, kind, name.replace("_", " "), headline=number < 3, signed=True, is_users=True
                )
        if not (block.get("listens_on") or block.get("background")):
            yield Metric(f"{command}_time", "time", f"time that {command} took", headline=not readings)


def node_of(program: Program, topology: Topology) -> str:
    return program.role or topology.nodes[0].name


def limit_s(settings: SharedSettings) -> float:
    """Far past the duration, since a slow run is a measurement."""
    return max(60, 10 * settings.duration)


def why_unsupported(settings: SharedSettings, topology: Topology) -> str:
    nodes = [node.name for node in topology.nodes]
    algorithms: dict[str, str] = {}
    for name, each in settings.commands.items():
        if (node := node_of(each, topology)) not in nodes:
            return f"the command {name} has the role '{node}', which is no node. {suggest(node, nodes)}"
        if each.cc and algorithms.setdefault(node, each.cc) != each.cc:
            return (
                f"two commands on {node} differ in 'cc', and a node has one default. Give them a node each."
            )
        known = _names(each, settings, topology, 0)
        if unknown := next((used for word in each.run for used in names_in(word) if used not in known), None):
            return f"unknown name ${unknown} in {name}. {suggest(unknown, known)} $$ is a plain $."
    return ""


def names_in(argument: str) -> list[str]:
    found = (each["named"] or each["braced"] for each in Template.pattern.finditer(argument))
    return [name.lower() for name in found if name]


def sysctls(settings: SharedSettings, topology: Topology, facts: Facts) -> Iterator[tuple[str, str, str]]:
    for each in (each for each in settings.commands.values() if each.cc):
        yield node_of(each, topology), congestion.DEFAULT, facts.congestion_controls[each.cc or ""]


def servers(settings: SharedSettings, topology: Topology, seed: int) -> Iterator[Command]:
    """Yield the step that starts each server, and then one that waits until it listens."""
    for name, each in settings.commands.items():
        if each.listens_on:
            yield _start(name, settings, topology, seed)(0.0)
            node = node_of(each, topology)
            wait = watching.on_node(_wait_step(name), node, "listens", each.listens_on, _MAX_START_S)
            yield replace(wait, background=False, is_users=True)


def absent_servers(settings: SharedSettings, outcome: Outcome, folder: pathlib.Path) -> Iterator[str]:
    """Describe each server that never listened on its port."""
    for name, each in settings.commands.items():
        if not outcome.exit_statuses.get(_wait_step(name)):
            continue
        said, ending = _stderr(name, folder)
        if instead := output_of(folder, _wait_step(name)).strip():
            cause = f"the run's programs had opened only {instead}"
        elif ending == "was stopped":
            cause = f"it opened no port in {_MAX_START_S} s{_last_line(said)}"
        else:
            how = "ended with status 0" if ending.startswith("took ") else ending or "was killed"
            cause = f"it {how}{_last_line(said)}"
        what = f"the command {name} ({shlex.join(each.run)[:100]})"
        hint = "Correct 'run' or 'listens_on', or give a server without a TCP port background: true"
        yield f"{what} never listened on TCP port {each.listens_on}: {cause}. {hint}"


def others(settings: SharedSettings, topology: Topology, seed: int) -> list[watching.StepAt]:
    return [
        _start(name, settings, topology, seed)
        for name, each in settings.commands.items()
        if not each.listens_on
    ]


def keep_files(settings: SharedSettings, topology: Topology) -> Iterator[Command]:
    for name, each in settings.commands.items():
        for number, file in enumerate(each.kept, 1):
            argv = ("head", "-c", str(_MAX_KEPT_BYTES + 1), file)
            yield Command(f"{_step(name)}-file{number}", node_of(each, topology), argv, is_users=True)


def failures(settings: SharedSettings, outcome: Outcome, folder: pathlib.Path) -> Iterator[str]:
    for name, each in settings.commands.items():
        said, ending = _stderr(name, folder)
        if outcome.exit_statuses.get(_step(name)) != 0 or not ending:
            yield f"{name} {ending or 'was killed'}{_last_line(said)}"
        elif ending == "was stopped" and not each.is_stopped:
            yield f"{name} was stopped from outside"


def measured(settings: SharedSettings, folder: pathlib.Path) -> tuple[dict[str, float], list[str]]:
    """By column, and why the run is invalid."""
    values, faults = {}, []
    for name, each in settings.commands.items():
        said, ending = _stderr(name, folder)
        if not each.is_stopped:
            values[f"{name}_time_s"] = float(ending.split()[1])
        texts = {None: output_of(folder, _step(name)), STDERR: said}
        texts |= {file: output_of(folder, f"{_step(name)}-file{n}") for n, file in enumerate(each.kept, 1)}
        for metric, reading in each.metrics.items():
            try:
                if len((text := texts[reading.file]).encode()) > _MAX_KEPT_BYTES:
                    raise ValueError(f"is over {_MAX_KEPT_BYTES // 10**6} MB")
                values[metric + SUFFIX[unit_of(reading.unit).kind]] = read(reading, metric, text)
            except ValueError as error:
                faults.append(f"{reading.file or 'the output'} of {name} {error}")
    return values, [*faults, *broken_rule(settings, values)]


def usages(settings: SharedSettings, folder: pathlib.Path) -> dict[str, Usage]:
    """Return what each command asked of the cores. The lab's runs, and stored ones, may have nothing."""
    found = {}
    for name in settings.commands:
        if (ending := _ending(output_of(folder, _step(name), "err"))) and ending["usage"]:
            with suppress(ValueError):
                found[name] = _USAGE.validate_json(ending["usage"])
    return found


def is_in_the_lab(topology: Topology) -> bool:
    return bool(topology.links) and not topology.is_real


def broken_rule(settings: SharedSettings, found: Metrics) -> Iterator[str]:
    """Where all that `valid` names was found."""
    if not (rule := settings.valid):
        return
    values = {}
    for name in rule.names:
        kind = unit_of(settings.readings[name].unit).kind
        if (value := found.get(name + SUFFIX[kind])) is None:
            return
        values[name] = Quantity(value, kind)
    with suppress(ValueError):
        if rule.holds(values):
            return
    listed = ", ".join(f"{name} {value}" for name, value in values.items())
    yield f"'{rule.text}' does not hold, with {listed}"


def _start(name: str, settings: SharedSettings, topology: Topology, seed: int) -> watching.StepAt:
    program = settings.commands[name]
    known = _names(program, settings, topology, seed)
    argv = [
        Template.pattern.sub(lambda m: known.get((m["named"] or m["braced"] or "").lower(), "$"), word)
        for word in program.run
    ]

    def start(after_s: float) -> Command:
        limit, node = 0.0 if program.is_stopped else limit_s(settings), node_of(program, topology)
        command = watching.on_node(_step(name), node, "supervise", limit, after_s + program.start, *argv)
        if not is_in_the_lab(topology):
            command = watching.with_meter(command)
        return replace(command, outlasts=program.is_stopped, is_users=True)

    return start


def _names(program: Program, settings: SharedSettings, topology: Topology, seed: int) -> dict[str, str]:
    addresses = {node.name: topology.address(node.name) for node in topology.nodes}
    # Many programs take no seed of over 31 bits.
    return {**addresses, "seed": str(seed % 2**31), "duration": f"{settings.duration:.0f}", **program.values}


def _step(name: str) -> str:
    return f"command-{name}"


def _wait_step(name: str) -> str:
    return f"listens-{name}"


def _last_line(said: str) -> str:
    """Return the end of a program's stderr in brackets, to follow a message."""
    last = "".join(c if c.isprintable() else " " for c in said.strip().rpartition("\n")[2][:200])
    return f" ({last})" if last else ""


def _stderr(name: str, folder: pathlib.Path) -> tuple[str, str]:
    """The program's own, and how it ended."""
    text = output_of(folder, _step(name), "err")
    found = _ending(text)
    return (text[: found.start()], found["ending"]) if found else (text, "")


def _ending(text: str) -> re.Match[str] | None:
    return _ENDING.search(text, max(0, len(text) - 50_000))


def _blocks(written: object) -> Iterator[tuple[str, dict[str, Any]]]:
    items = written.items() if isinstance(written, dict) else ()
    return ((name, block) for name, block in items if isinstance(block, dict))
