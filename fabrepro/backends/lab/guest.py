"""Run one job in one guest, by writing instructions for the guest's first process (native/init.c)."""

from __future__ import annotations

import contextlib
import hashlib
import math
import os
import re
import shutil
import signal
import subprocess
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from fabrepro.backends.lab import build, confinement, host
from fabrepro.backends.lab.confinement import DEFAULT_ACCESS, WORK, Access
from fabrepro.core.errors import Failure
from fabrepro.testbed import congestion, netem, roles
from fabrepro.testbed.job import PYTHON, Command, Cost, Job, Outcome, Read, Step, Wait, output_of, sysctl_path
from fabrepro.testbed.topology import Node, Port, Topology

_GUEST = ""  # This names the network namespace that is outside every node.
_BACKLOG = "/run/native/backlog"
_TICK_US = round(roles.LAB_TICK_S * 1e6)
_IP_BATCH = ("ip", "-batch", "-")
_Instruction = tuple[object, ...]
# The guest's whole process group dies when its standard input, the lifeline, closes. A `kill -9` of
# fabrepro closes it too. Descriptor 8 keeps the helpers' path ($1) off the kernel's command line.
_SUPERVISOR = """
ulimit -c 0
exec 8<"$1" 9<&0 0</dev/null
shift
trap : TERM
(trap '' TERM; read -r _ <&9; kill -s KILL 0) >/dev/null 2>&1 &
watchdog=$!
LD_PRELOAD=/proc/self/fd/8/host.so "$@" 9<&-
[ -s .statuses ] || kill -s KILL 0
kill -s KILL "$watchdog"
wait
"""
# The command line feeds the guest's random pool, so nothing that differs between machines is on it.
# The guest goes idle between any two packets, so stopping its tick costs far more than its ticks do.
_KERNEL_ARGUMENTS = (
    "time-travel=inf-cpu time-travel-start=0 root=/dev/root rootfstype=hostfs ro con=null"
    " con0=null,fd:1 quiet nohz=off uml_dir=. umid=guest init=/proc/self/fd/8/init"
)


class Lifeline:
    """A lifeline is a pipe that guests watch. Cutting it ends them."""

    def __init__(self) -> None:
        self.read_end, self._write_end = os.pipe()
        self.is_cut = False

    def cut(self) -> None:
        """End the guests that watch this lifeline."""
        if not self.is_cut:
            self.is_cut = True
            os.close(self._write_end)

    def close(self) -> None:
        """End the guests and close the pipe."""
        self.cut()
        os.close(self.read_end)


def build_id() -> str:
    """Return an id of the lab. With the same id, kernel source and programs, a seed gives the same run."""
    inputs = build.kernel_folder().name + build.helpers_folder().name + _KERNEL_ARGUMENTS
    return hashlib.sha256(inputs.encode()).hexdigest()[:12]


def memory_bytes(cost: Cost) -> int:
    """Return the size of a guest's memory for a job of this cost."""
    return (128 << 20) + cost.memory_bytes


def run(
    job: Job,
    kernel_folder: Path,
    folder: Path,
    lifeline: Lifeline,
    hang_limit_s: float,
    preload: bool = True,
    files: Path | None = None,
    access: Access = DEFAULT_ACCESS,
) -> Outcome:
    """Run a job in a new guest and leave its output in `folder`. `files` has the study's files, if any."""
    user_commands = [step.name for step in job.steps if isinstance(step, Command) and step.is_users]
    if user_commands:
        access.require_confinement()
    folder.mkdir(parents=True)
    if user_commands:
        (folder / WORK).mkdir()
        if files and files.is_dir():
            shutil.copytree(files, folder / WORK, dirs_exist_ok=True)
    (folder / "instructions").write_bytes(_encode(job, preload))
    argv = [str(kernel_folder / "linux"), f"mem={memory_bytes(job.cost) >> 20}M", *_KERNEL_ARGUMENTS.split()]
    began = time.monotonic()
    fault = ""
    # `launch` runs confined, and can no longer read the sources that name this folder.
    helpers = build.helpers_folder()

    def launch() -> subprocess.Popen[bytes]:
        return subprocess.Popen(
            ["/bin/sh", "-c", _SUPERVISOR, "fabrepro-guest", str(helpers), *argv],
            cwd=folder,
            env={"FABREPRO_SEED": str(job.seed), "HOME": "."},
            stdin=lifeline.read_end,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )

    with confinement.start(launch, access, folder, [kernel_folder, helpers]) as supervisor:
        try:
            console = supervisor.communicate(timeout=hang_limit_s)[0]
        except subprocess.TimeoutExpired:
            fault = f"the guest hung, and was ended after {hang_limit_s:.0f} s of real time"
            with contextlib.suppress(ProcessLookupError):
                os.killpg(supervisor.pid, signal.SIGKILL)
            console = supervisor.communicate()[0]
    confinement.keep_only_results(folder)
    (folder / "instructions").unlink(missing_ok=True)
    outcome = _outcome(folder, console.decode(errors="replace").replace("\r", ""), fault)
    return replace(
        outcome,
        wall_s=round(time.monotonic() - began, 3),
        preparation=_network_commands(job.topology),
        hint=confinement.hint_for(output_of(folder, name, "err") for name in user_commands),
    )


def _network_commands(topology: Topology) -> tuple[Command, ...]:
    """Return the commands that make a network namespace of each node, and a veth pair of each link."""
    lines = [f"netns add {node.name}" for node in topology.nodes]
    lines += [f"link add {_device(near)} type veth peer {_device(far)}" for near, far in topology.links]
    commands = [Command("links", _GUEST, _IP_BATCH, "\n".join(lines) + "\n")]
    for node in topology.nodes:
        script = "\n".join(_node_network(topology, node)) + "\n"
        commands.append(Command(f"{node.name}-network", node.name, _IP_BATCH, script))
    if not topology.offload:
        # Only senders make bursts, and nothing here merges packets again.
        for port in (port for source in topology.sources for port in topology.ports(source)):
            argv = ("ethtool", "-K", port.name, "tso", "off", "gso", "off")
            commands.append(Command(f"{port.node}-split", port.node, argv))
    return tuple(commands)


def _encode(job: Job, preload: bool) -> bytes:
    words = [word for item in _instructions(job, preload) for word in (len(item), *item)]
    return "".join(f"{word}\0" for word in words).encode()


def _instructions(job: Job, preload: bool) -> Iterator[_Instruction]:
    yield "env", "PATH", "/usr/bin:/bin:/usr/sbin:/sbin"
    yield "env", "TMPDIR", "/run"
    yield "env", "TC_LIB_DIR", "/run"
    for name, table in netem.tables(job.topology).items():
        yield "set", _GUEST, f"/run/{name}", table
    yield "limit", math.ceil(job.time_limit_s)
    for command in _network_commands(job.topology):
        yield from _step(command)
    # A node's default congestion control must be one that the guest as a whole allows.
    defaults = {values[congestion.DEFAULT] for values in job.sysctls.values() if congestion.DEFAULT in values}
    if defaults:
        allowed = sysctl_path("net.ipv4.tcp_allowed_congestion_control")
        yield "set", _GUEST, allowed, " ".join(sorted(defaults))
    for node in job.topology.nodes:
        forwarding = {"net.ipv4.ip_forward": "1"} if node.forwards else {}
        for name, value in (forwarding | job.sysctls.get(node.name, {})).items():
            yield "set", node.name, sysctl_path(name), value
    if preload:
        yield "env", "LD_PRELOAD", "/run/native/guest.so"
    # ping floods while the clock is in its first second. After it, a run starts anywhere within a tick.
    yield "pause", 1_000_000 + job.seed % _TICK_US
    running: list[Command] = []
    for step in job.steps:
        if isinstance(step, Wait):
            if any(command.outlasts for command in running):
                yield from (("await", command.name) for command in running if not command.outlasts)
                yield from (("stop", command.name) for command in running if command.outlasts)
            running = []
        elif isinstance(step, Command) and step.background:
            running.append(step)
            if preload and step.samples_fifo and step.argv[0] == PYTHON:
                step = replace(step, argv=(_BACKLOG, *step.argv[-4:]), stdin="")
        yield from _step(step)


def _step(step: Step) -> Iterator[_Instruction]:
    if isinstance(step, Command):
        name = step.argv[0]
        program = host.python() if name == PYTHON else host.find(name) or name
        drain_us = " ".join(f"{seconds * 1e6:.0f}" for seconds in (step.drain_every_s, *step.drain_at_first))
        prefix = _user_environment() if step.is_users else ()
        yield "start", step.name, step.node, step.stdin, drain_us, *prefix, program, *step.argv[1:]
        if step.listens_on:
            yield "listen", step.node, step.listens_on
        if not step.background:
            yield ("finish",)
    elif isinstance(step, Read):
        yield "read", step.name, step.node, *step.paths
    else:
        yield ("wait",)


def _user_environment() -> tuple[str, ...]:
    """Return the `env` command that runs a user's program in its working folder, with no short cuts."""
    work = f"/run/job/{WORK}"
    unset = ("-u", "LD_PRELOAD", "-u", "TC_LIB_DIR")
    return "/usr/bin/env", "-C", work, *unset, f"PATH={host.search_path()}", f"HOME={work}", "LC_ALL=C"


def _node_network(topology: Topology, node: Node) -> Iterator[str]:
    mtu = f" mtu {topology.mtu_bytes}" if topology.mtu_bytes else ""
    yield "link set lo up"
    for link in topology.links:
        for near, far in (link, link[::-1]):
            if near.node == node.name:
                yield f"address add {near.address}/24 dev {near.name}"
                yield f"link set {near.name} up{mtu}"
                # ARP would be delayed and lost like the data.
                yield f"neighbour add {far.address} lladdr {_mac(far)} dev {near.name} nud permanent"
    for subnet, gateway in node.routes:
        yield f"route add {subnet} via {gateway}"


def _device(port: Port) -> str:
    return f"name {port.name} address {_mac(port)} netns {port.node}"


def _mac(port: Port) -> str:
    return "02:" + hashlib.sha256(port.address.encode()).digest()[:5].hex(":")


def _outcome(folder: Path, console: str, fault: str) -> Outcome:
    """Read a guest's exit statuses. If it did not finish, keep its console and return a fault."""
    # A full disk on the host says nothing about the run, so the sweep stops and no attempt is counted.
    full = re.search(r"fabrepro: cannot store: (.*)|(No space left on device|Disk quota exceeded)", console)
    if full:
        hint = "Make room, then give the same command."
        raise Failure(f"a run could not be stored: {full[1] or full[2]}", hint)
    lines = []
    if (statuses := folder / ".statuses").exists():
        lines = statuses.read_text().splitlines()
        statuses.unlink()
    if lines and lines[-1] in ("done", "timed-out"):
        exits = {name: int(status) for name, status in map(str.split, lines[:-1])}
        computed = re.search(r"fabrepro-computed (\d+\.\d+)\s*\Z", console)
        computed_s = round(float(computed[1]), 2) if computed else 0.0
        return Outcome(exits, timed_out=lines[-1] == "timed-out", computed_s=computed_s)
    (folder / "console.out").write_text(console, encoding="utf-8")
    cause = re.search(r"fabrepro: (.*)|(Kernel panic.*)", console)
    detail = f": {cause[1] or cause[2]}" if cause else ""
    return Outcome(fault=fault or f"the guest stopped early{detail}")
