"""Start a program under MPI with a core of its own for each thread, and watch what else those cores do.

    fabrepro-mpirun NODE:RANKS,... THREADS PROGRAM ARGUMENT...
    fabrepro-mpirun --describe | --cores

It runs on the nodes, with whatever Python they have. node.json beside it says which node this is, where its
programs are and how the others are reached. Every node must have the working folder.
Each rank ends with one line on stderr: MARK, then JSON.
"""

from __future__ import annotations

import ctypes
import json
import os
import re
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

MARK = "fabrepro-rank "
HERE = Path(__file__).absolute().parent
_PR_SET_PDEATHSIG = 1
# Each of these would have the launcher take its hosts from a batch system, or a rank its number.
_BATCH = ("SLURM_", "PBS_", "LSB_", "PE_HOSTFILE", "PMI_", "PMIX_", "OMPI_COMM_WORLD_")


def cores() -> list[list[int]]:
    """Those that this process may use, each as its hardware threads, with an allowed one first."""
    found: dict[str, list[int]] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        siblings = _text(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list").strip()
        ranges = ([int(end) for end in part.split("-")] for part in (siblings or str(cpu)).split(","))
        found.setdefault(siblings or str(cpu), [cpu, *(n for r in ranges for n in range(r[0], r[-1] + 1))])
    return [list(dict.fromkeys(core)) for core in found.values()][: _quota()]


def _quota() -> int | None:
    """A container may see many cores and have the time of few."""
    own = Path("/sys/fs/cgroup" + _text("/proc/self/cgroup").rpartition("0::")[2].strip())
    limits = [_text(folder / "cpu.max").split() for folder in (own, *own.parents)]
    limits.append([_text(f"/sys/fs/cgroup/cpu/cpu.cfs_{name}_us").strip() for name in ("quota", "period")])
    return min(
        (max(1, int(each[0]) // int(each[1])) for each in limits if each and each[0].isdigit()), default=None
    )


def busy_s() -> dict[int, float]:
    """By CPU. Time that a hypervisor took counts, and interrupts do not: the network's are the ranks' own."""
    rows = (line.split() for line in _text("/proc/stat").splitlines() if re.match(r"cpu\d", line))
    return {
        int(row[0][3:]): sum(int(row[n]) for n in (1, 2, 3, 8)) / os.sysconf("SC_CLK_TCK") for row in rows
    }


def describe(node: dict[str, Any]) -> dict[str, Any]:
    processor = re.search(r"model name\s*:\s*(.+)", _text("/proc/cpuinfo"))
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = len(re.findall(r"(?m)^GPU \d", _output(["nvidia-smi", "-L"])))
    return {
        "cores": len(cores()),
        "gpus": gpus if visible is None else min(gpus, len(list(filter(None, visible.split(","))))),
        "processor": processor[1] if processor else os.uname().machine,
        "said": {name: _output([node["programs"][name], *flags]) for name, flags in node["asked"].items()},
    }


def launch(node: dict[str, Any], placement: str, threads: str, command: list[str]) -> int:
    shares = {name: int(count) for name, count in (part.split(":") for part in placement.split(","))}
    mpiexec = node["programs"]["mpiexec"]
    argv = [mpiexec, "-n", str(sum(shares.values()))]
    environment = {name: value for name, value in os.environ.items() if not name.startswith(_BATCH)}
    is_hydra = "HYDRA" in _output([mpiexec, "--version"])
    # The ranks bind themselves.
    argv += [] if is_hydra else ["--bind-to", "none", "--oversubscribe"]
    environment.update(OMPI_ALLOW_RUN_AS_ROOT="1", OMPI_ALLOW_RUN_AS_ROOT_CONFIRM="1")
    if len(shares) > 1:
        addresses = {row.split()[-1]: row.split(":")[0] for row in _text(HERE / "hostfile").splitlines()}
        hosts, own = ",".join(f"{addresses[name]}:{n}" for name, n in shares.items()), addresses[node["name"]]
        subnet = own.rpartition(".")[0] + ".0/24"
        if is_hydra:
            argv += ["-hosts", hosts, "-launcher", "ssh", "-launcher-exec", str(HERE / "remote-shell")]
            argv += ["-localhost", own]
        else:
            argv += ["--host", hosts]
            environment.update(
                OMPI_MCA_plm_rsh_agent=str(HERE / "remote-shell"),
                OMPI_MCA_plm_rsh_no_tree_spawn="1",
                OMPI_MCA_oob_tcp_if_include=subnet,
                OMPI_MCA_btl_tcp_if_include=subnet,
            )
    argv += [str(HERE / "fabrepro-mpirun"), "--rank", str(Path.cwd()), placement, threads, *command]
    _settle()
    return _run(argv, environment)


def rank(node: dict[str, Any], folder: str, placement: str, threads: int, command: list[str]) -> int:
    number = int(next(filter(None, map(os.environ.get, ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK")))))
    names = [
        name for name, count in (part.split(":") for part in placement.split(",")) for _ in range(int(count))
    ]
    place, every = names[:number].count(names[number]), cores()
    own = every[place * threads :][:threads]
    if len(own) < threads:
        sys.exit(f"{node['name']} has {len(every)} cores, and more ranks than that")
    os.sched_setaffinity(0, [core[0] for core in own])
    environment = {**os.environ, "OMP_NUM_THREADS": str(threads)}
    if len(set(names)) > 1:
        environment.update(FI_PROVIDER="tcp", FI_TCP_IFACE=node["device"], UCX_NET_DEVICES=node["device"])
        # MPICH's default, UCX, would share memory between two nodes that are containers on one machine.
        environment.update(MPIR_CVAR_CH4_NETMOD="ofi")
    argv = [node["programs"].get(command[0], command[0]), *command[1:]]

    began, before, sent = time.monotonic(), busy_s(), _sent_bytes()
    status = _run(argv, environment, folder)
    busy = {cpu: seconds - before.get(cpu, 0) for cpu, seconds in busy_s().items()}
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    sent = {device: size - sent.get(device, 0) for device, size in _sent_bytes().items()}
    unused = every[names.count(names[number]) * threads :]
    about = {
        "rank": number,
        "node": node["name"],
        "cpus": [core[0] for core in own],
        "wall_s": round(time.monotonic() - began, 3),
        "own_s": round(used.ru_utime + used.ru_stime, 3),
        "busy_s": round(sum(busy.get(cpu, 0) for core in own for cpu in core), 3),
        "busy_beside_s": round(sum(busy.get(cpu, 0) for core in unused for cpu in core), 3),
        "data_bytes": sent.get(node["device"], 0),
        "other_bytes": max((size for name, size in sent.items() if name in node["management"]), default=0),
    }
    # One write, so that it stays whole among the other ranks'.
    os.write(2, f"\n{MARK}{json.dumps(about)}\n".encode())
    return status


def _settle() -> None:
    """The last run is being collected as this one starts."""
    allowed = os.sched_getaffinity(0)
    for _ in range(4):
        before = busy_s()
        time.sleep(0.4)
        if sum(seconds - before.get(cpu, 0) for cpu, seconds in busy_s().items() if cpu in allowed) < 0.04:
            return


def _run(argv: list[str], environment: dict[str, str], folder: str = "/") -> int:
    def end_with_parent() -> None:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)

    # MPICH hands a rank an open socket.
    status = subprocess.call(argv, env=environment, cwd=folder, close_fds=False, preexec_fn=end_with_parent)
    return status if status >= 0 else 128 - status


def _sent_bytes() -> dict[str, int]:
    rows = (line.replace(":", " ").split() for line in _text("/proc/self/net/dev").splitlines()[2:])
    return {row[0]: int(row[9]) for row in rows}


def _output(argv: list[str]) -> str:
    try:
        done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, timeout=120, cwd="/")
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"cannot be run: {error}"
    said = (done.stdout + done.stderr).decode(errors="replace").strip()[:8000]
    return f"cannot be run: {said}" if done.returncode else said


def _text(path: str | Path) -> str:
    try:
        return Path(path).read_text()
    except OSError:
        return ""


def main(first: str, *rest: str) -> int:
    node = json.loads((HERE / "node.json").read_text())
    if first == "--describe":
        print(json.dumps(describe(node)))
        return 0
    if first == "--cores":
        print(len(cores()))
        return 0
    if first == "--rank":
        return rank(node, rest[0], rest[1], int(rest[2]), list(rest[3:]))
    return launch(node, first, rest[0], list(rest[1:]))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
