"""Hand jobs to the workers, and bring their files back."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path

from fabrepro.backends.dask import parcel, worker
from fabrepro.backends.dask.cluster import LOST
from fabrepro.backends.dask.crew import REMIND_S, ROLL_CALL_S, Crew, Member
from fabrepro.backends.dask.spool import Finished
from fabrepro.backends.dask.worker import Order
from fabrepro.backends.lab.backend import Lab, Probed
from fabrepro.errors import Failure
from fabrepro.testbed.job import Job, Outcome
from fabrepro.text import say

# A run that takes its worker down would otherwise go round for ever.
_MOST_LOSSES = 10


@dataclass
class Workers(Probed):
    lab: Lab
    crew: Crew
    sweep: str
    # By release, each kernel's place in the kit.
    places: dict[str, int]

    def execute(self, jobs: Sequence[Job], into: Path) -> Generator[tuple[Job, Outcome], None, None]:
        kernel = self.places[self.booted]
        orders = [Order(job, _name(job), kernel, self.lab.hang_limit(job), self.lab.access) for job in jobs]
        batch = _Batch(self.crew, self.sweep, self.lab.jobs, {order.name: order for order in orders})
        heard = time.monotonic()
        try:
            while batch.waiting or batch.flying:
                self.crew.update()
                batch.recall()
                if not (self.crew.ready or batch.flying):
                    self.crew.await_any(is_start=False)
                batch.send()
                self.crew.cluster.pause(ROLL_CALL_S)
                for landed in batch.land(into):
                    yield landed
                    heard = time.monotonic()
                if batch.flying and time.monotonic() - heard >= REMIND_S:
                    heard, busy = time.monotonic(), {str(member) for member, _ in batch.flying.values()}
                    say(f"No run has ended for {REMIND_S} s. Waiting for {', '.join(sorted(busy)[:5])}.")
        finally:
            for answer in batch.flying:
                answer.cancel()


@dataclass
class _Batch:
    """Dask would place the runs itself, but on any worker, and it knows nothing of the spools."""

    crew: Crew
    sweep: str
    most: int | None
    # By name, the next one first.
    waiting: dict[str, Order]
    flying: dict[Future[Finished], tuple[Member, Order]] = field(default_factory=dict)
    losses: Counter[str] = field(default_factory=Counter)

    def send(self) -> None:
        ready = self.crew.ready
        for member, prepared in ready.items():
            for name in prepared.spooled & self.waiting.keys():
                self._send(member, prepared.cores, name)
        slots = {member: min(member.threads, len(prepared.cores)) for member, prepared in ready.items()}
        load = Counter(member for member, _ in self.flying.values())
        while slots and self.waiting and not (self.most and len(self.flying) >= self.most):
            member = min(slots, key=lambda each: load[each] / slots[each])
            # A run in reserve hides the way there and back. The last ones go to whoever is free.
            if load[member] >= slots[member] * (2 if len(self.waiting) > sum(slots.values()) else 1):
                return
            self._send(member, ready[member].cores, next(iter(self.waiting)))
            load[member] += 1

    def land(self, into: Path) -> Iterator[tuple[Job, Outcome]]:
        for answer in [each for each in self.flying if each.done()]:
            member, order = self.flying.pop(answer)
            try:
                finished = answer.result()
                parcel.require_inside(finished.files)
            except (Exception, *LOST) as error:
                self.crew.blame(member, error)
                self._again(order)
                continue
            parcel.unpack(finished.files, into / order.job.key)
            yield order.job, finished.outcome
            member.stored.append(order.name)

    def recall(self) -> None:
        """Take back the runs of workers that have gone or been refused."""
        for answer, (member, order) in list(self.flying.items()):
            if not member.prepared and answer.cancel():
                del self.flying[answer]
                self._again(order)

    def _again(self, order: Order) -> None:
        self.losses[order.name] += 1
        if self.losses[order.name] >= _MOST_LOSSES:
            way_out = "See the workers' logs; they may lack memory. The same command goes on from here."
            raise Failure(f"run {order.job.key} was lost with its worker {_MOST_LOSSES} times", way_out)
        self.waiting = {order.name: order, **self.waiting}

    def _send(self, member: Member, cores: Sequence[int], name: str) -> None:
        order, stored, member.stored = self.waiting.pop(name), member.stored, []
        answer = self.crew.cluster.call(member.address, worker.run, self.sweep, order, cores, stored)
        self.flying[answer] = member, order


def _name(job: Job) -> str:
    """A key is not enough, since another release may give the same run other commands."""
    return f"{job.key}-{parcel.digest({'job': repr(job).encode()})}"
