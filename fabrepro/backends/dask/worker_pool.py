"""Hand jobs to the workers, and bring their files back."""

from __future__ import annotations

import math
import platform
import time
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field, replace
from operator import attrgetter
from pathlib import Path
from typing import Any

from fabrepro.backends.base import Request
from fabrepro.backends.dask import worker
from fabrepro.backends.dask.cluster import LOST, Cluster
from fabrepro.backends.dask.worker import Finished, Kit, Order, Parcel, Prepared, Survey
from fabrepro.backends.lab.backend import Lab, Probed
from fabrepro.core.console import say
from fabrepro.core.errors import Failure
from fabrepro.testbed.job import Job, Outcome

# MERGED: Which of a cluster's workers take runs. Each is checked and prepared when it joins.
ROLL_CALL_S = 0.5
REMIND_S = 60
# At the start, a worker that is busy with other things is waited for only so long.
_STRAGGLER_S = 15
_HOW_TO_START = "`dask worker ADDRESS` starts one, on a Linux machine that has fabrepro."


@dataclass(eq=False)
class Member:
    address: str
    threads: int
    # Its answer in the present step: the survey, and then the preparation.
    asked: Future[Any] | None
    survey: Survey | None = None
    prepared: Prepared | None = None
    refusal: Failure | None = None
    # Runs that the record has by now, and that its spool can drop.
    stored: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        return self.address + (f" on {self.survey.machine}" if self.survey else "")


@dataclass(frozen=True)
class Terms:
    """What all workers must have in common."""

    model: Survey
    kit: Kit
    whose: str
    # Names the sweep's folders on a worker, and is the same when it is resumed.
    sweep: str
    hint: str = ""


@dataclass
class Crew:
    cluster: Cluster
    request: Request
    guest_bytes: int
    patience_s: float
    members: dict[str, Member] = field(default_factory=dict)
    terms: Terms | None = None
    _called: float = -math.inf

    @property
    def ready(self) -> dict[Member, Prepared]:
        return {each: each.prepared for each in self.members.values() if each.prepared}

    def follow(self, here: Survey, kit: Kit) -> Terms:
        """Workers must be like this machine."""
        hint = " With --like-workers, the workers' kernel and tools are taken instead."
        self.terms = Terms(here, kit, "this machine's", self._sweep(here, kit), hint)
        return self.terms

    def follow_the_typical(self, files: Parcel) -> Terms:
        """Workers must be like the most typical of those that are there now."""
        while not self.terms:
            self.await_any(is_start=True, serves=attrgetter("survey"))
            self.settle()
            found = {each: each.survey for each in self.members.values() if each.survey}
            if not (model := worker.most_typical(list(found.values()), self.request.earlier_tools)):
                raise Failure("no worker has the lab's kernel", "Run `fabrepro setup` on one of them.")
            member = next(each for each in found if found[each] is model)
            if kit := self._fetch_kit(member):
                kit = replace(kit, files=files)
                self.terms = Terms(model, kit, f"worker {member.address}'s", self._sweep(model, kit))
        return self.terms

    def await_any(self, is_start: bool, serves: Callable[[Member], object] = attrgetter("prepared")) -> None:
        """In mid-sweep, refused workers are no reason to stop at once: a good one may be restarting."""
        since, said = time.monotonic(), False

        def lacking() -> bool:
            nonlocal since, said
            if any(map(serves, members := self.members.values())):
                return False
            has_none = f"the cluster at {self.cluster.address} has no {'usable ' * bool(members)}worker"
            if not all(each.refusal for each in members):
                since = time.monotonic()
            elif members and is_start:
                raise Failure(has_none, "Mend one as it says above, then give the same command.")
            elif time.monotonic() - since >= self.patience_s:
                hint = f"{_HOW_TO_START} The same command then goes on; --worker-wait waits longer."
                raise Failure(f"{has_none}, after {self.patience_s:g} s", hint)
            elif not said:
                said = True
                say(f"Waiting up to {self.patience_s:g} s, since {has_none}. {_HOW_TO_START}")
            return True

        self._wait_while(lacking, "a worker that is free to take runs")

    def settle(self) -> None:
        """Let the others answer too, since they may hold finished runs or outnumber the first."""
        until = time.monotonic() + _STRAGGLER_S
        self._wait_while(
            lambda: time.monotonic() < until and any(each.asked for each in self.members.values()), "workers"
        )

    def update(self) -> None:
        """Notice who has come and gone, and take each newcomer a step further."""
        if time.monotonic() - self._called >= ROLL_CALL_S:
            self._call_the_roll()
        for member in list(self.members.values()):
            if member.asked and member.asked.done() and not member.survey:
                member.survey = self._answer(member)
            elif member.asked and member.asked.done() and self.terms:
                member.prepared = self._answer(member)
            if self.terms and member.survey and not (member.asked or member.prepared):
                self._prepare(member, member.survey, self.terms)

    def blame(self, member: Member, error: BaseException) -> None:
        """After a call failed, it takes no more runs. One that was merely lost may join again."""
        if self.members.get(member.address) is not member or member.refusal:
            return
        member.survey, member.prepared, name = None, None, str(member)
        if isinstance(error, (*LOST, worker.Unprepared)):
            del self.members[member.address]
            self._called = -math.inf
            return
        # It may be the scheduler that failed.
        self.cluster.workers()
        member.refusal = _as_failure(error)
        say(f"Warning: worker {name} is refused: {member.refusal}")

    def dismiss(self, terms: Terms) -> None:
        wait([self.cluster.call(each.address, worker.tidy, terms.sweep) for each in self.ready], timeout=5)

    def _call_the_roll(self) -> None:
        present = self.cluster.workers()
        self._called = time.monotonic()
        for member in [self.members.pop(address) for address in self.members.keys() - present]:
            if member.asked:
                member.asked.cancel()
            if member.prepared:
                say(f"Worker {member} has gone. Its runs go to another.")
            member.survey = member.prepared = None
        for address in sorted(present.keys() - self.members):
            asked = self.cluster.call(address, worker.take, worker.CODE, dict(self.request.programs))
            self.members[address] = Member(address, present[address], asked)

    def _fetch_kit(self, member: Member) -> Kit | None:
        member.asked = asked = self.cluster.call(member.address, worker.own_kit)
        self._wait_while(lambda: not asked.done(), f"the kernel from worker {member}")
        kit: Kit | None = self._answer(member)
        return kit

    def _prepare(self, member: Member, found: Survey, terms: Terms) -> None:
        try:
            worker.require_alike(found, terms.model, terms.whose, terms.hint)
        except Failure as failure:
            self.blame(member, failure)
        else:
            arguments = terms.sweep, terms.kit, dict(self.request.programs), self.guest_bytes
            member.asked = self.cluster.call(member.address, worker.prepare, *arguments)

    def _answer(self, member: Member) -> Any:
        """None if the call failed."""
        asked, member.asked = member.asked, None
        try:
            return asked and asked.result()
        except (Exception, *LOST) as error:
            self.blame(member, error)
            return None

    def _wait_while(self, holds: Callable[[], bool], what: str) -> None:
        began = said = time.monotonic()
        self.update()
        while holds():
            if time.monotonic() - said >= REMIND_S:
                said = time.monotonic()
                say(f"Still waiting for {what}, after {said - began:.0f} s.")
            self.cluster.pause(ROLL_CALL_S)
            self.update()

    def _sweep(self, model: Survey, kit: Kit) -> str:
        record = platform.node(), str(self.request.folder.resolve())
        given = [worker.digest(each) for each in (*(each for _, each in kit.kernels), kit.helpers, kit.files)]
        about: Mapping[str, object] = {"record": record, "given": given, **model.tools, **worker.CODE}
        return worker.digest({name: repr(value).encode() for name, value in about.items()})


def _as_failure(error: BaseException) -> Failure:
    if isinstance(error, Failure):
        return error
    if isinstance(error, OSError):
        return Failure(str(error), "Check its --local-directory and its cache, and start the worker again.")
    return Failure(f"it cannot run fabrepro ({type(error).__name__}: {error})", worker.SAME_CODE)


# A run that takes its worker down would otherwise go round for ever.
_MAX_LOSSES = 10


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
                worker.require_inside(finished.files)
            except (Exception, *LOST) as error:
                self.crew.blame(member, error)
                self._again(order)
                continue
            worker.unpack(finished.files, into / order.job.key)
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
        if self.losses[order.name] >= _MAX_LOSSES:
            hint = "See the workers' logs; they may lack memory. The same command goes on from here."
            raise Failure(f"run {order.job.key} was lost with its worker {_MAX_LOSSES} times", hint)
        self.waiting = {order.name: order, **self.waiting}

    def _send(self, member: Member, cores: Sequence[int], name: str) -> None:
        order, stored, member.stored = self.waiting.pop(name), member.stored, []
        answer = self.crew.cluster.call(member.address, worker.run, self.sweep, order, cores, stored)
        self.flying[answer] = member, order


def _name(job: Job) -> str:
    """A key is not enough, since another release may give the same run other commands."""
    return f"{job.key}-{worker.digest({'job': repr(job).encode()})}"
