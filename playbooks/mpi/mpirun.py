"""Start a program under MPI with a core of its own for each thread, and watch what else those cores do.

    fabrepro-mpirun NODE:RANKS,... THREADS PROGRAM ARGUMENT...
    fabrepro-mpirun --describe | --cores

It runs on the nodes, with whatever Python they have. node.json beside it says which node this is, where its
programs are and how the others are reached. Every node must have the working folder.
Each rank ends with one line on stderr: the word fabrepro-rank, then JSON.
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

_MARK = "fabrepro-rank "
_HERE = Path(__file__).absolute().parent
_PR_SET_PDEATHSIG = 1
# These variables would make the launcher take its hosts, or a rank its number, from a batch system.
_BATCH = ("SLURM_", "PBS_", "LSB_", "PE_HOSTFILE", "PMI_", "PMIX_", "OMPI_COMM_WORLD_")


def cores() -> list[list[int]]:
    """Return the cores that this process may use. Each is a list of its CPUs, with an allowed one first."""
    by_siblings: dict[str, list[int]] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        listed = _text(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list").strip()
        siblings = listed or str(cpu)
        cpus = [cpu]
        for part in siblings.split(","):
            ends = part.split("-")
            cpus += range(int(ends[0]), int(ends[-1]) + 1)
        by_siblings.setdefault(siblings, cpus)
    return [list(dict.fromkeys(core)) for core in by_siblings.values()][: _quota()]


def busy_s() -> dict[int, float]:
    """Return each CPU's busy seconds.

    Time that a hypervisor took counts. Interrupts do not, since those of the network are the ranks' own work.
    """
    rows = (line.split() for line in _text("/proc/stat").splitlines() if re.match(r"cpu\d", line))
    columns = (1, 2, 3, 8)  # These are user, nice, system and steal.
    return {int(row[0][3:]): sum(int(row[n]) for n in columns) / os.sysconf("SC_CLK_TCK") for row in rows}


def main(first: str, *rest: str) -> int:
    """Choose what to do from the first argument, and return the exit status."""
    node = json.loads((_HERE / "node.json").read_text())
    if first == "--describe":
        print(json.dumps(_describe(node)))
        return 0
    if first == "--cores":
        print(len(cores()))
        return 0
    if first == "--rank":
        return _run_rank(node, rest[0], rest[1], int(rest[2]), list(rest[3:]))
    return _launch(node, first, rest[0], list(rest[1:]))


def _quota() -> int | None:
    """Return how many cores' worth of time a container allows, which may be fewer than it sees, or None."""
    cgroup = Path("/sys/fs/cgroup" + _text("/proc/self/cgroup").rpartition("0::")[2].strip())
    limits = [_text(folder / "cpu.max").split() for folder in (cgroup, *cgroup.parents)]
    limits.append([_text(f"/sys/fs/cgroup/cpu/cpu.cfs_{name}_us").strip() for name in ("quota", "period")])
    return min(
        (max(1, int(limit[0]) // int(limit[1])) for limit in limits if limit and limit[0].isdigit()),
        default=None,
    )


def _describe(node: dict[str, Any]) -> dict[str, Any]:
    """Return the node's cores, GPUs and processor, and what each program prints as its version."""
    processor = re.search(r"model name\s*:\s*(.+)", _text("/proc/cpuinfo"))
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = len(re.findall(r"(?m)^GPU \d", _output(["nvidia-smi", "-L"])))
    return {
        "cores": len(cores()),
        "gpus": gpus if visible is None else min(gpus, len(list(filter(None, visible.split(","))))),
        "processor": processor[1] if processor else os.uname().machine,
        "said": {name: _output([node["programs"][name], *flags]) for name, flags in node["asked"].items()},
    }


def _launch(node: dict[str, Any], placement: str, threads: str, command: list[str]) -> int:
    """Start the ranks with MPICH's or Open MPI's mpiexec, and return its exit status."""
    shares = {name: int(count) for name, count in (part.split(":") for part in placement.split(","))}
    mpiexec = node["programs"]["mpiexec"]
    argv = [mpiexec, "-n", str(sum(shares.values()))]
    environment = {name: value for name, value in os.environ.items() if not name.startswith(_BATCH)}
    is_hydra = "HYDRA" in _output([mpiexec, "--version"])
    if not is_hydra:
        # The ranks bind themselves to cores, so Open MPI must not.
        argv += ["--bind-to", "none", "--oversubscribe"]
    environment.update(OMPI_ALLOW_RUN_AS_ROOT="1", OMPI_ALLOW_RUN_AS_ROOT_CONFIRM="1")
    if len(shares) > 1:
        addresses = {row.split()[-1]: row.split(":")[0] for row in _text(_HERE / "hostfile").splitlines()}
        hosts = ",".join(f"{addresses[name]}:{count}" for name, count in shares.items())
        own_address = addresses[node["name"]]
        subnet = own_address.rpartition(".")[0] + ".0/24"
        if is_hydra:
            argv += ["-hosts", hosts, "-launcher", "ssh", "-launcher-exec", str(_HERE / "remote-shell")]
            argv += ["-localhost", own_address]
        else:
            argv += ["--host", hosts]
            environment.update(
                OMPI_MCA_plm_rsh_agent=str(_HERE / "remote-shell"),
                OMPI_MCA_plm_rsh_no_tree_spawn="1",
                OMPI_MCA_oob_tcp_if_include=subnet,
                OMPI_MCA_btl_tcp_if_include=subnet,
            )
    argv += [str(_HERE / "fabrepro-mpirun"), "--rank", str(Path.cwd()), placement, threads, *command]
    _settle()
    return _run(argv, environment)


def _run_rank(node: dict[str, Any], folder: str, placement: str, threads: int, command: list[str]) -> int:
    """Run one rank on its own cores, report what else used them, and return its exit status."""
    number = int(next(filter(None, map(os.environ.get, ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK")))))
    shares = [part.split(":") for part in placement.split(",")]
    # This list has the node of each rank, and `place` counts the earlier ranks on this rank's node.
    names = [name for name, count in shares for _ in range(int(count))]
    place = names[:number].count(names[number])
    all_cores = cores()
    own_cores = all_cores[place * threads :][:threads]
    if len(own_cores) < threads:
        sys.exit(f"{node['name']} has {len(all_cores)} cores, and more ranks than that")
    os.sched_setaffinity(0, [core[0] for core in own_cores])
    environment = {**os.environ, "OMP_NUM_THREADS": str(threads)}
    if len(set(names)) > 1:
        environment.update(FI_PROVIDER="tcp", FI_TCP_IFACE=node["device"], UCX_NET_DEVICES=node["device"])
        # MPICH's default, UCX, would share memory between two nodes that are containers on one machine.
        environment.update(MPIR_CVAR_CH4_NETMOD="ofi")
    argv = [node["programs"].get(command[0], command[0]), *command[1:]]

    began = time.monotonic()
    busy_before = busy_s()
    sent_before = _sent_bytes()
    status = _run(argv, environment, folder)
    busy = {cpu: seconds - busy_before.get(cpu, 0) for cpu, seconds in busy_s().items()}
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    sent = {device: size - sent_before.get(device, 0) for device, size in _sent_bytes().items()}
    unused = all_cores[names.count(names[number]) * threads :]
    about = {
        "rank": number,
        "node": node["name"],
        "cpus": [core[0] for core in own_cores],
        "wall_s": round(time.monotonic() - began, 3),
        "own_s": round(used.ru_utime + used.ru_stime, 3),
        "busy_s": round(sum(busy.get(cpu, 0) for core in own_cores for cpu in core), 3),
        "busy_beside_s": round(sum(busy.get(cpu, 0) for core in unused for cpu in core), 3),
        "data_bytes": sent.get(node["device"], 0),
        "other_bytes": max((size for name, size in sent.items() if name in node["management"]), default=0),
    }
    # A single write keeps the line whole among the other ranks' output.
    os.write(2, f"\n{_MARK}{json.dumps(about)}\n".encode())
    return status


def _settle() -> None:
    """Wait briefly for the cores to go idle, because the last run is being collected as this one starts."""
    allowed = os.sched_getaffinity(0)
    for _ in range(4):
        before = busy_s()
        time.sleep(0.4)
        if sum(seconds - before.get(cpu, 0) for cpu, seconds in busy_s().items() if cpu in allowed) < 0.04:
            return


def _run(argv: list[str], environment: dict[str, str], folder: str = "/") -> int:
    def end_with_parent() -> None:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)

    # Descriptors stay open, because MPICH hands each rank an open socket.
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
    output = (done.stdout + done.stderr).decode(errors="replace").strip()[:8000]
    return f"cannot be run: {output}" if done.returncode else output


def _text(path: str | Path) -> str:
    try:
        return Path(path).read_text()
    except OSError:
        return ""


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
