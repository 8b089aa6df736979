"""Measure what this process's children ask of the cores, as testbed/cores.py reads it."""

from __future__ import annotations

import contextlib
import json
import os
import resource
import signal
import threading
import time
from pathlib import Path


class Meter:
    """Samples the threads of this process's descendants, from a thread of its own."""

    def __init__(self) -> None:
        self._cpus = os.sched_getaffinity(0)
        # This says for each process id whether the process belongs to the program.
        self._is_ours = dict.fromkeys(_entries("/proc"), False)
        # This has each thread's seconds on a core and in a run queue, by its id.
        self._threads: dict[str, tuple[float, float]] = {}
        self._runnable_s: dict[int, float] = {}
        self._stopping = threading.Event()
        self._sampler = threading.Thread(target=self._sample_until_stopped, daemon=True)

    def begin(self) -> None:
        """Note the time and the machine's counters, just before the program starts."""
        self._before, self._began = self._machine_s(), time.monotonic()

    def follow(self) -> None:
        """Start the sampler. This is apart from `begin`, since a `preexec_fn` is unsafe beside a thread."""
        self._sampler.start()

    def stop(self) -> None:
        """Take the last sample, which sees the program only if it has not been reaped yet."""
        if self._stopping.is_set() or not self._sampler.is_alive():
            return
        self._wall_s, self._after = time.monotonic() - self._began, self._machine_s()
        self._stopping.set()
        self._sampler.join()
        self._sample()

    def usage(self) -> str:
        """Return the measurements as JSON. A child's CPU time is complete once it has been reaped."""
        if not self._stopping.is_set():
            return "null"
        reaped_s = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        busy_s, stolen_s = (new - old for old, new in zip(self._before, self._after))
        cpu_s = max(reaped_s, sum(ran_s for ran_s, _ in self._threads.values()))
        topology = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
        cores = len({_text(topology.format(cpu)) or cpu for cpu in self._cpus})
        usage = {
            "cores": min([cores, *_quotas()]),
            "machine_cores": cores,
            "wall_s": round(self._wall_s, 6),
            "cpu_s": round(cpu_s, 4),
            "waited_s": round(sum(waited_s for _, waited_s in self._threads.values()), 4),
            "others_s": round(max(0, busy_s - cpu_s), 4),
            "stolen_s": round(stolen_s, 4),
            "runnable_s": {n: round(seconds, 4) for n, seconds in sorted(self._runnable_s.items())},
        }
        return json.dumps(usage)

    def _sample_until_stopped(self) -> None:
        # The main thread waits for these.
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGALRM, signal.SIGTERM})
        last, period_s = self._began, 0.01
        while not self._stopping.wait(period_s):
            spent_s, now = time.thread_time(), time.monotonic()
            runnable = self._sample()
            self._runnable_s[runnable] = self._runnable_s.get(runnable, 0) + now - last
            # Sampling takes at most a fiftieth of one core.
            last, period_s = now, max(0.01, 50 * (time.thread_time() - spent_s))

    def _sample(self) -> int:
        """Note each thread's times, and return how many are runnable."""
        present = _entries("/proc")
        self._is_ours = {pid: self._is_ours[pid] for pid in present if pid in self._is_ours}
        for pid in sorted((pid for pid in present if pid not in self._is_ours), key=int):
            if status := _status(f"/proc/{pid}"):
                parent, group = status[1:3]
                self._is_ours[pid] = str(os.getpid()) in (parent, group) or self._is_ours.get(parent, False)
        runnable = 0
        for pid in (pid for pid, is_ours in self._is_ours.items() if is_ours):
            for thread in _entries(f"/proc/{pid}/task"):
                if _status(f"/proc/{pid}/task/{thread}")[:1] == ["R"]:
                    runnable += 1
                if times := _text(f"/proc/{pid}/task/{thread}/schedstat").split():
                    self._threads[thread] = int(times[0]) / 1e9, int(times[1]) / 1e9
        return runnable

    def _machine_s(self) -> tuple[float, float]:
        """Return the busy and the stolen time of the allowed cores. Interrupts may be the program's own."""
        names = {f"cpu{cpu}" for cpu in self._cpus}
        rows = [row for row in map(str.split, _text("/proc/stat").splitlines()) if row and row[0] in names]
        tick_s = 1 / os.sysconf("SC_CLK_TCK")
        return tick_s * sum(int(n) for row in rows for n in row[1:4]), tick_s * sum(int(r[8]) for r in rows)


def _quotas() -> list[int]:
    """Return the cores' worth of time that each of this process's control groups allows."""
    limits = []
    for line in _text("/proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        parts = group.split("/")
        for above in ("/".join(parts[:depth]) for depth in range(1, len(parts) + 1)):
            if not controllers:
                limits.append(_text(f"/sys/fs/cgroup{above}/cpu.max").split())
            elif "cpu" in controllers.split(","):
                files = (f"/sys/fs/cgroup/cpu{above}/cpu.cfs_{name}_us" for name in ("quota", "period"))
                limits.append([_text(file).strip() for file in files])
    return [max(1, int(limit[0]) // int(limit[1])) for limit in limits if limit and limit[0].isdigit()]


def _status(folder: str) -> list[str]:
    """Return the fields that follow a task's name: its state, parent, process group and so on."""
    return _text(f"{folder}/stat").rpartition(")")[2].split()


def _entries(folder: str) -> list[str]:
    with contextlib.suppress(OSError):
        return [entry.name for entry in list(os.scandir(folder)) if entry.name.isdecimal()]
    return []


def _text(path: str) -> str:
    with contextlib.suppress(OSError):
        return Path(path).read_bytes().decode(errors="replace")
    return ""
