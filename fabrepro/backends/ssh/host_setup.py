"""Prepare hosts for a study: kernels, playbooks, the path, MPI and pipeline environments."""

from __future__ import annotations

import json
import re
import secrets
import shutil
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath

from fabrepro.backends import kits
from fabrepro.backends.base import copy_files
from fabrepro.backends.ssh.connection import CHECK_THE_WIRING, HOME, Queue, as_root, by_openssh, resolved
from fabrepro.backends.ssh.provision import MPI_KEY_MARK, SOFTWARE_HOME, boot, run_playbook, survey
from fabrepro.backends.ssh.reservation import HeldHosts
from fabrepro.backends.ssh.site import Site
from fabrepro.core.errors import BadInput, Failure
from fabrepro.study.units import show
from fabrepro.testbed import congestion, shaping
from fabrepro.testbed.cores import MPIRUN
from fabrepro.testbed.job import (
    LAUNCHER,
    Command,
    Cost,
    Facts,
    Job,
    Kernel,
    Software,
    Wait,
    Wiring,
    Workspace,
    output_of,
)
from fabrepro.testbed.readback import measured_rtt
from fabrepro.testbed.topology import GPU, Setup, Topology

# MERGED: Other kernels for the ends of a path. Routers keep their own, so the shaping is the same for every run.
OWN = "own"


def on_offer(site: Site, own_facts: Facts) -> list[Kernel]:
    """The hosts' own, then the playbook's for each needed BBR that it lacks, then the study's."""
    own = Kernel.found(OWN, own_facts)
    others = [
        Kernel(name, congestion.MAINLINE | {name}) for name in site.installable if name not in own.offers
    ]
    # What these have is known only once they run.
    rest = site.request.needs.difference(site.setups)
    others += [Kernel(name, rest | {name}, requires=frozenset([name])) for name in site.setups]
    why_not = {}
    for need in rest - own.offers - {GPU}:
        fixed = " No other can be installed on hosts that do not boot through GRUB and systemd."
        lacks = own.why_not.get(need, f"The hosts' Linux {own.release} has no {need}.")
        why_not[need] = lacks + fixed * (need in congestion.BBRS)
    return [replace(own, why_not=why_not), *others]


def install_kernel(site: Site, name: str) -> None:
    ends = [site.hosts[node].name for node in site.topology.ends]
    print(f"Booting {', '.join(ends)} into a kernel with {name}. Its first build is slow.", file=sys.stderr)
    boot(site.inventory, ends, name)


def require(kernel: Kernel, facts: Facts) -> None:
    """The playbook goes by what a kernel declares. Its behaviour has the last word."""
    if kernel.name in congestion.BBRS and kernel.name not in facts.congestion_controls:
        why = congestion.why_not(facts.evidence).get(kernel.name, "")
        raise Failure(f"Linux {facts.kernel} was installed for {kernel.name}, and lacks it. {why}".strip())


# MERGED: A study's own kernels, playbooks and modules, on the hosts of their roles.
def refuse_impossible(site: Site) -> None:
    for each in (
        each for own in site.setups.values() for each in own if each.kernel and each.node in site.hosts
    ):
        if not site.surveys[each.node].can_boot_another:
            cause = f"it does not boot through GRUB and systemd, so it cannot be given {each.kernel[0]}"
            raise BadInput(
                cause, "Use a machine or a virtual machine of your own.", site.hosts[each.node].name
            )


def noted(held: HeldHosts, site: Site, setups: Sequence[Setup]) -> HeldHosts:
    """With the way back, before anything changes. The hosts are on their own kernels."""
    there = [each for each in setups if each.node in site.hosts]
    releases = {each.node: site.releases[each.node] for each in there if each.kernel}
    return replace(
        held, own_releases=releases, modules={each.node: each.module for each in there if each.module_file}
    ).save()


def install_setups(site: Site, setups: Sequence[Setup]) -> None:
    alike: dict[tuple[Setup, tuple[str, ...]], list[str]] = {}
    for each in (each for each in setups if each.node in site.hosts):
        parameters = _constant(site, setups, each.node) if each.module_file else []
        alike.setdefault((replace(each, node=""), tuple(parameters)), []).append(each.node)
    for (each, loaded_with), nodes in alike.items():
        names, files = [site.hosts[node].name for node in nodes], site.request.files
        print(f"Setting {', '.join(names)} up with {', '.join(each.files)}", file=sys.stderr)
        if each.kernel:
            kernel = {"files": [str(files[name]) for name in each.kernel], "bbr": "any"}
            variables = {"fabrepro_kernel": kernel, "kernel_is_studys": True}
            run_playbook("kernel.yml", site.inventory, names, variables)
            _require_another_release(site, nodes, each)
        if each.playbook:
            run_playbook(str(files[each.playbook]), site.inventory, names, dict(each.variables))
        if each.module_file:
            module = {"name": each.module, "file": str(files[each.module_file]), "parameters": [*loaded_with]}
            run_playbook(
                "module.yml", site.inventory, names, {"fabrepro_home": HOME, "fabrepro_module": module}
            )


def fingerprint(site: Site) -> list[str]:
    """It changes with a reboot, and with the parameters that a module is to be loaded with."""
    if not site.installed:
        return []
    loaded = (_constant(site, site.installed, each.node) for each in site.installed if each.module_file)
    return [*(each.identity for each in site.surveys.values()), *map(" ".join, loaded)]


def _require_another_release(site: Site, nodes: Sequence[str], setup: Setup) -> None:
    """Otherwise nothing was booted, and nothing could tell the two kernels' runs apart."""
    for node in nodes:
        if survey(site.hosts[node]).kernel == site.releases[node]:
            cause = (
                f"{setup.kernel[0]} holds Linux {site.releases[node]}, which is also the host's own release"
            )
            raise Failure(cause, "Build it with a LOCALVERSION, or write kernel: own.", site.hosts[node].name)


def _constant(site: Site, setups: Sequence[Setup], node: str) -> list[str]:
    """Those that all its cells share. They are given as it is loaded, since some can be set only then."""
    cells = (each for each in site.request.topologies if each.installed == tuple(setups))
    shared = set.intersection(
        *({(n, v) for own, n, v in each.sysctls if own == node and n[0] == "/"} for each in cells)
    )
    return sorted(f"{path.rpartition('/')[2]}={value}" for path, value in shared)


# MERGED: Measure the unshaped path, before any run.
_ROOMY = f"4096 {1 << 20} {128 << 20}"


def measure(queue: Queue, topology: Topology, wiring: Wiring, mtu: int, scratch: Path) -> Wiring:
    """`topology` is fitted, and `mtu` is the smaller of the two ends'."""
    path = topology.path
    if path is None:
        return wiring
    print("Measuring the unshaped path", file=sys.stderr)
    address, size = path.receiver_address, str(mtu - shaping.IP_AND_ICMP_BYTES)
    # Several streams, and not their first seconds, so that slow start does not pass for the path's limit.
    client = ("iperf3", "-c", address, "-J", "-P", "4", "-O", "1", "-t", "3", "--connect-timeout", "10000")
    steps = (
        *shaping.measure_rtts(topology, deadline_s=20),
        Command(
            "full", path.sender, ("ping", "-n", "-q", "-c", "1", "-w", "5", "-M", "do", "-s", size, address)
        ),
        Command(
            "server", path.receiver, ("iperf3", "-s", "-1", "-B", address), background=True, listens_on=5201
        ),
        Command("client", path.sender, client, background=True),
        Wait(),
    )
    sysctls = {
        node: {"net.ipv4.tcp_rmem": _ROOMY, "net.ipv4.tcp_wmem": _ROOMY}
        for node in (path.sender, path.receiver)
    }
    limit_s = 50 + 20 * len(topology.paths)
    job = Job(f"path-{secrets.token_hex(4)}", 0, Topology(topology.nodes), sysctls, steps, limit_s, Cost(6))
    queue.announce([job])
    [(_, outcome)] = queue.execute([job], scratch)
    folder = scratch / job.key
    rtts = {each: measured_rtt(topology, each, folder) for each in topology.paths}
    said = output_of(folder, "client")
    busy = output_of(folder, "server", "err").strip()
    shutil.rmtree(folder)

    for each in (each for each, rtt in rtts.items() if outcome.fault or rtt is None):
        cause = f"{each.sender} cannot reach {each.receiver}: {outcome.fault or 'ping has no answer'}"
        raise Failure(cause, CHECK_THE_WIRING)
    if outcome.exit_statuses["full"]:
        hint = "Give every device on the path the same MTU, or lower it on the sender and receiver."
        raise Failure(f"the path does not carry packets of {mtu} bytes, which its ends would send", hint)
    if "unable to start listener" in busy:
        raise Failure(f"port 5201 is taken on {path.receiver}", "Stop the iperf3 service there.")
    try:
        capacity = float(json.loads(said[said.find("{") :])["end"]["sum_received"]["bits_per_second"])
    except (ValueError, KeyError):
        hint = f"A firewall on {path.receiver} must admit TCP ports 5201 to 5264 on the experiment's link."
        raise Failure(f"iperf3 gets nothing from {path.sender} to {path.receiver}", hint) from None
    by_sender = {each.sender: rtt or 0.0 for each, rtt in rtts.items()}
    return replace(wiring, base_rtts_s=by_sender, capacity_bps=capacity, mtu_bytes=mtu)


def describe(wiring: Wiring) -> str:
    rtt = " to ".join(dict.fromkeys(show(end(wiring.base_rtts_s.values()), "time", 3) for end in (min, max)))
    rate = show(wiring.capacity_bps, "rate", 3)
    return f"RTT {rtt}, goodput {rate}, MTU {wiring.mtu_bytes} bytes"


# MERGED: Hosts as an MPI cluster, whose first node starts the ranks.
_KIT = f"{HOME}/mpi"


def set_up_mpi(site: Site, software: Software, own: Mapping[str, str]) -> int:
    """`own` has the user's programs. Returns the number of changes made."""
    if len(machines := sorted({each.machine for each in site.surveys.values()})) > 1:
        raise BadInput(f"its hosts are {' and '.join(machines)}", "Use one kind.", str(site.inventory))
    installed = PurePosixPath(SOFTWARE_HOME, kits.folder_name(software))
    nodes = {site.hosts[node].name: {"name": node, "address": _address(site, node)} for node in site.hosts}
    with tempfile.TemporaryDirectory(prefix="fabrepro-") as folder:
        for node in site.hosts:
            ports = site.topology.ports(node)
            about = {
                "name": node,
                "device": ports[0].name if ports else "",
                "management": sorted(site.surveys[node].management),
                "software": str(installed),
                "programs": kits.paths(software, installed, own),
                "asked": site.request.programs,
            }
            kits.write_mpi_kit(Path(folder, node), f"{HOME}/python", about)
            copy_files(site.request.files, Path(folder, node, "files"))
        _for_the_head(site, software, Path(folder, next(iter(site.hosts))))
        variables = {
            "fabrepro_home": HOME,
            "fabrepro_head": next(iter(nodes)),
            "fabrepro_nodes": nodes,
            "fabrepro_kits": folder,
            "fabrepro_software": str(installed),
            "fabrepro_wheels": list(map(str, kits.wheels(software, machines[0]))),
            "fabrepro_key_mark": MPI_KEY_MARK,
        }
        return run_playbook("mpi.yml", site.inventory, list(nodes), variables)


def with_machines(site: Site, software: Software, facts: Facts, own: Mapping[str, str]) -> Facts:
    argv = as_root([f"{_KIT}/{MPIRUN}", "--describe"])
    # A login script may have printed first.
    described = {node: by_openssh(host, argv).splitlines()[-1] for node, host in site.hosts.items()}
    return kits.with_machines(software, facts, described, own)


def _address(site: Site, node: str) -> str:
    return next((port.address for port in site.topology.ports(node)), "127.0.0.1")


def _for_the_head(site: Site, software: Software, kit: Path) -> None:
    lines = []
    for node, host in site.hosts.items():
        lines += [f"Host {_address(site, node)}", f"HostKeyAlias {node}", f"Port {site.surveys[node].port}"]
        lines.append(f"User {resolved(host)['user'][0]}")
    lines += [
        "Host *",
        "BatchMode yes",
        "ConnectTimeout 30",
        "StrictHostKeyChecking yes",
        "IdentitiesOnly yes",
    ]
    lines += [f"IdentityFile {_KIT}/key", f"UserKnownHostsFile {_KIT}/known_hosts", ""]
    (kit / "ssh_config").write_text("\n".join(lines))
    (kit / "known_hosts").write_text(site.known_hosts())
    (kit / "remote-shell").write_text(f'#!/bin/sh\nexec ssh -F {_KIT}/ssh_config "$@"\n')
    shutil.copyfile(software.check_input, kit / software.check_input.name)
    for file in (kit / "ssh_config", kit / "known_hosts"):
        file.chmod(0o644)
    (kit / "remote-shell").chmod(0o755)


# MERGED: A host, made ready for a pipeline.
def set_up_pipeline(site: Site, workspace: Workspace, facts: Facts) -> Facts:
    (host,) = site.hosts.values()
    folders = {"cache": SOFTWARE_HOME, "work": f"{SOFTWARE_HOME}/work/{_token(site.request.folder)}"}
    environments = workspace.environments.values()
    with tempfile.TemporaryDirectory(prefix="fabrepro-") as scratch:
        kits.write_pipeline_kit(kit := Path(scratch, "kit"), workspace, f"{HOME}/python", folders)
        variables = {
            "fabrepro_home": HOME,
            "fabrepro_kit": shutil.make_archive(str(kit), "gztar", kit),
            "fabrepro_packages": {
                p.name: p.package or p.name for each in environments for p in each.programs
            },
            "fabrepro_compiles": any(each.compiles for each in environments),
        }
        run_playbook("pipeline.yml", site.inventory, [host.name], variables)
    prepared = by_openssh(host, as_root([f"{HOME}/pipeline/{LAUNCHER}", "prepare"]))
    return kits.with_workspace(facts, prepared, host.name)


def _token(record: Path) -> str:
    """It names the record's folder on the host. A new record has a new one, and computes everything anew."""
    file = record / ".work-on-host"
    if not (file.is_file() and re.fullmatch("[0-9a-f]{16}", file.read_text(errors="replace"))):
        file.write_text(secrets.token_hex(8))
    return file.read_text()
