"""Keep track of the workers that may take runs, and submit runs for Dask to place among them."""

from __future__ import annotations

import math
import platform
import time
from collections import Counter, deque
from collections.abc import Callable, Generator, Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from fabrepro.backends.base import Request
from fabrepro.backends.dask import worker as remote
from fabrepro.backends.dask.cluster import LOST, Cluster
from fabrepro.backends.dask.worker import Bundle, Files, Survey
from fabrepro.backends.lab.backend import LabLease
from fabrepro.core.console import say
from fabrepro.core.errors import Failure
from fabrepro.testbed.job import Facts, Job, Kernel, Outcome

_POLL_S = 0.5
_REMINDER_S = 60
# At the start, a worker that is busy with other tasks is waited for only this long.
_MAX_STRAGGLER_S = 15
# Without this limit, a run that crashes its workers would be submitted for ever.
_MAX_LOSSES = 10
_START_HINT = "`dask worker ADDRESS` starts one, on a Linux machine that has fabrepro."


@dataclass(eq=False)
class _Worker:
    """A worker is first surveyed and then prepared. It takes runs once it has the `facts` of each kernel."""

    address: str
    threads: int
    pending_call: Future[Any] | None
    survey: Survey | None = None
    facts: Sequence[Facts] | None = None
    is_refused: bool = False

    def __str__(self) -> str:
        return f"{self.address} on {self.survey.machine}" if self.survey else self.address


@dataclass(frozen=True)
class Reference:
    """Every worker must match the reference's survey, and is sent its bundle."""

    survey: Survey
    bundle: Bundle
    whose: str = "this machine's"
    hint: str = " With --like-workers, the workers' kernel and tools are taken instead."


def most_typical(surveys: Sequence[Survey], earlier_tools: Mapping[str, str]) -> Survey | None:
    """Pick the survey with a built lab that is most like the record's earlier runs, then like the others."""

    def likeness(survey: Survey) -> tuple[int, int]:
        same_tools = [other for other in surveys if other.tools == survey.tools]
        return len(survey.tools.items() & earlier_tools.items()), len(same_tools)

    return max((survey for survey in surveys if survey.kernel and survey.helpers), key=likeness, default=None)


def mismatch(survey: Survey, reference: Reference) -> Failure | None:
    """Return how a worker differs from the reference. Its kernel does not matter, since it is sent one."""
    if differences := [
        f"its {name} is '{survey.tools[name]}', and {reference.whose} is '{version}'"
        for name, version in reference.survey.tools.items()
        if survey.tools[name] != version
    ]:
        hint = "Install the same there, and start the worker again."
        return Failure("; ".join(differences), hint + reference.hint)
    if survey.helpers not in ("", reference.survey.helpers):
        hint = f"Delete {survey.helpers_folder} there, and start the worker again to have them sent."
        return Failure(f"its lab helpers are another build than {reference.whose}", hint + reference.hint)
    return None


@dataclass
class WorkerPool:
    """A pool checks and prepares each worker that joins the cluster."""

    cluster: Cluster
    request: Request
    guest_bytes: int
    worker_wait_s: float
    # This names the sweep's folder on each worker. A resumed sweep gets the same name.
    sweep: str = ""
    _polled_at: float = -math.inf
    _reference: Reference | None = None
    _workers: dict[str, _Worker] = field(default_factory=dict)

    @property
    def ready(self) -> dict[str, _Worker]:
        """Return the workers that may take runs, by address."""
        return {address: worker for address, worker in self._workers.items() if worker.facts}

    def start(self, reference: Reference | None, study_files: Files) -> Sequence[Facts]:
        """Prepare the workers and return the facts of each kernel. By default a worker is the reference."""
        while not reference:
            reference = self._reference_from_workers()
        bundle = replace(reference.bundle, files={**reference.bundle.files, **study_files})
        record = repr((platform.node(), self.request.folder.resolve())).encode()
        self.sweep = remote.digest({**bundle.files, "record": record})
        self._reference = replace(reference, bundle=bundle)
        self.wait_for_any(lambda: self.ready, is_start=True)
        facts = next(worker.facts for worker in self._workers.values() if worker.facts)
        self._wait_for_stragglers()
        say(f"Workers ready: {len(self.ready)}, all with {reference.whose} kernel and tools.")
        return facts

    def clean_up(self) -> None:
        """Delete the sweep's files on the workers."""
        wait([self.cluster.call([address], remote.clean_up, self.sweep) for address in self.ready], timeout=5)

    def update(self) -> None:
        """Update the list of workers if that is due, and move each new worker to its next step."""
        if time.monotonic() - self._polled_at >= _POLL_S:
            self.poll()
        for worker in list(self._workers.values()):
            if worker.pending_call and worker.pending_call.done():
                if not worker.survey:
                    worker.survey = self._take_result(worker)
                elif self._reference:
                    worker.facts = self._take_result(worker)
            if not self._reference or not worker.survey or worker.pending_call or worker.facts:
                continue
            if failure := mismatch(worker.survey, self._reference):
                self.remove(worker, failure)
            else:
                address, programs = worker.address, dict(self.request.programs)
                arguments = self.sweep, self._reference.bundle, programs, self.guest_bytes
                worker.pending_call = self.cluster.call([address], remote.prepare, *arguments)

    def poll(self) -> None:
        """Ask the scheduler which workers it has. Forget those that left, and survey the new ones."""
        threads = self.cluster.threads()
        self._polled_at = time.monotonic()
        for address in self._workers.keys() - threads:
            worker = self._workers.pop(address)
            if worker.pending_call:
                worker.pending_call.cancel()
            if worker.facts:
                say(f"Worker {worker} has gone. Its runs go to another.")
            worker.survey = worker.facts = None
        for address in sorted(threads.keys() - self._workers):
            call = self.cluster.call(
                [address], remote.survey, remote.CODE_DIGESTS, dict(self.request.programs)
            )
            self._workers[address] = _Worker(address, threads[address], call)

    def remove(self, worker: _Worker, error: BaseException) -> None:
        """Stop using a worker after an error. One that was only lost or restarted is checked again."""
        if self._workers.get(worker.address) is not worker or worker.is_refused:
            return
        name = str(worker)
        worker.survey = worker.facts = None
        if isinstance(error, (*LOST, remote.NotPrepared)):
            del self._workers[worker.address]
            self._polled_at = -math.inf
            return
        self.cluster.threads()  # This raises Failure if the scheduler is the real cause.
        if isinstance(error, OSError):
            error = Failure(str(error), "Check its --local-directory and cache, and start the worker again.")
        elif not isinstance(error, Failure):
            error = Failure(
                f"it cannot run fabrepro ({type(error).__name__}: {error})", remote.SAME_CODE_HINT
            )
        worker.is_refused = True
        say(f"Warning: worker {name} is refused: {error}")

    def wait_for_any(self, usable_workers: Callable[[], object], is_start: bool) -> None:
        """Wait for a usable worker. In mid-sweep, wait even if all are refused: a good one may restart."""
        since = time.monotonic()
        has_warned = False

        def is_lacking() -> bool:
            nonlocal since, has_warned
            if usable_workers():
                return False
            lacked = "usable worker" if self._workers else "worker"
            cause = f"the cluster at {self.cluster.address} has no {lacked}"
            if not all(worker.is_refused for worker in self._workers.values()):
                since = time.monotonic()  # The time that a worker takes to be checked does not count.
            elif self._workers and is_start:
                raise Failure(cause, "Fix one as the warning above says, then give the same command.")
            elif time.monotonic() - since >= self.worker_wait_s:
                hint = f"{_START_HINT} The same command then resumes; --worker-wait waits longer."
                raise Failure(f"{cause}, after {self.worker_wait_s:g} s", hint)
            elif not has_warned:
                has_warned = True
                say(f"Waiting up to {self.worker_wait_s:g} s, since {cause}. {_START_HINT}")
            return True

        self._wait_while(is_lacking, "a worker that is free to take runs")

    def _reference_from_workers(self) -> Reference | None:
        """Make the most typical worker the reference. Return None if its bundle could not be fetched."""
        self.wait_for_any(lambda: any(worker.survey for worker in self._workers.values()), is_start=True)
        self._wait_for_stragglers()
        surveys = {worker: worker.survey for worker in self._workers.values() if worker.survey}
        if not (typical := most_typical(list(surveys.values()), self.request.earlier_tools)):
            raise Failure("no worker has the lab's kernel", "Run `fabrepro setup` on one of them.")
        chosen = next(worker for worker, survey in surveys.items() if survey is typical)
        chosen.pending_call = call = self.cluster.call([chosen.address], remote.make_bundle)
        self._wait_while(lambda: not call.done(), f"the kernel from worker {chosen}")
        bundle = self._take_result(chosen)
        return Reference(typical, bundle, f"worker {chosen.address}'s", hint="") if bundle else None

    def _take_result(self, worker: _Worker) -> Any:
        """Return the result of a worker's pending call. If it failed, remove the worker and return None."""
        call, worker.pending_call = worker.pending_call, None
        try:
            return call and call.result()
        except (Exception, *LOST) as error:
            self.remove(worker, error)
            return None

    def _wait_for_stragglers(self) -> None:
        """Give the other workers time to answer too, since they may outnumber the first."""
        until = time.monotonic() + _MAX_STRAGGLER_S

        def has_straggler() -> bool:
            return time.monotonic() < until and any(worker.pending_call for worker in self._workers.values())

        self._wait_while(has_straggler, "workers")

    def _wait_while(self, condition: Callable[[], bool], awaited: str) -> None:
        began = reminded_at = time.monotonic()
        self.update()
        while condition():
            if time.monotonic() - reminded_at >= _REMINDER_S:
                reminded_at = time.monotonic()
                say(f"Still waiting for {awaited}, after {reminded_at - began:.0f} s.")
            self.cluster.pause(_POLL_S)
            self.update()


@dataclass
class DaskLease(LabLease):
    """Dask places each run on one of the workers that were ready for it, and moves it if that one dies."""

    pool: WorkerPool
    # These are the facts of the bundle's kernels, in order.
    probed: Sequence[Facts]
    # By its name, each kernel has its number in the bundle, or the error that kept it out.
    numbers: Mapping[str, int | Failure]
    booted: int = 0

    def boot(self, kernel: Kernel) -> list[Facts]:
        """Use this kernel for later guests."""
        if isinstance(number := self.numbers[kernel.name], Failure):
            raise number
        self.booted = number
        return [self.probed[number]]

    def execute(self, jobs: Sequence[Job], into: Path) -> Generator[tuple[Job, Outcome], None, None]:
        """Submit the jobs a few at a time, so that late workers get some, and yield each as it ends."""
        waiting = deque(jobs)
        # Each call has its job, and the workers that Dask may give it to.
        submitted: dict[Future[Any], tuple[Job, Mapping[str, _Worker]]] = {}
        losses: Counter[str] = Counter()
        silent_since = time.monotonic()
        try:
            while waiting or submitted:
                self.pool.update()
                if not (self.pool.ready or submitted):
                    self.pool.wait_for_any(lambda: self.pool.ready, is_start=False)
                ready = self.pool.ready
                # Queue one extra run per thread to hide network latency.
                limit = min(2 * sum(worker.threads for worker in ready.values()), self.lab.jobs or math.inf)
                while waiting and len(submitted) < limit:
                    job = waiting.popleft()
                    submitted[self._submit(job, list(ready))] = job, ready
                self.pool.cluster.pause(_POLL_S)
                for call, (job, workers) in list(submitted.items()):
                    if not any(worker.facts for worker in workers.values()):
                        call.cancel()  # Dask would wait for ever for one of them to come back.
                    if not call.done():
                        continue
                    del submitted[call]
                    if outcome := self._receive(call, workers, into / job.key):
                        yield job, outcome
                        silent_since = time.monotonic()
                        continue
                    waiting.appendleft(job)
                    losses[job.key] += 1
                    if losses[job.key] >= _MAX_LOSSES:
                        hint = "See the workers' logs; they may lack memory. The same command resumes."
                        raise Failure(f"run {job.key} was lost with its workers {_MAX_LOSSES} times", hint)
                if submitted and time.monotonic() - silent_since >= _REMINDER_S:
                    silent_since = time.monotonic()
                    busy = [str(ready[address]) for address in self.pool.cluster.busy() if address in ready]
                    say(f"No run has ended for {_REMINDER_S} s. Waiting for {', '.join(busy[:5]) or 'Dask'}.")
            # Dask may have moved a dead worker's run before the last poll, and the user should hear of it.
            self.pool.poll()
        finally:
            for call in submitted:
                call.cancel()

    def _submit(self, job: Job, addresses: Sequence[str]) -> Future[Any]:
        arguments = self.pool.sweep, job, self.booted, self.lab.hang_limit(job), self.lab.access
        return self.pool.cluster.call(addresses, remote.run_job, *arguments)

    def _receive(self, call: Future[Any], workers: Mapping[str, _Worker], folder: Path) -> Outcome | None:
        """Write a run's files to `folder` and return its outcome, or None if it must be submitted again."""
        try:
            address, result = call.result()
        except LOST:
            self.pool.poll()
            return None
        except Exception:
            # The call could not even start, and Dask does not say where. So all are checked again.
            for worker in workers.values():
                self.pool.remove(worker, remote.NotPrepared())
            return None
        if isinstance(result, Exception):
            self.pool.remove(workers[address], result)
            return None
        outcome: Outcome = result[0]
        try:
            remote.unpack(result[1], folder)
        except Failure as failure:
            self.pool.remove(workers[address], failure)
            return None
        return outcome
