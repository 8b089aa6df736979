"""All that fabrepro asks of Dask: who the workers are, and a call on one of them."""

from __future__ import annotations

import asyncio
import logging
import math
import pickle
import threading
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import dask.config
import distributed

from fabrepro.core.errors import Failure

T = TypeVar("T")
# What a call raises when its worker or the scheduler went away, through no fault of its own.
LOST = (distributed.KilledWorker, distributed.CancelledError, asyncio.CancelledError)
_CONNECT_S = 10
_ANSWER_S = 60
_MAX_LOCAL_PROCESSES = 4
_LOCAL_SETTINGS = {
    # Dask listens for HTTP even without a dashboard. It then has no page to serve.
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    "distributed.worker.profile.enabled": False,
}


@dataclass(frozen=True)
class Cluster:
    client: Any
    address: str
    _news: threading.Event = field(default_factory=threading.Event)

    def workers(self) -> dict[str, int]:
        """Each one's threads, by its address."""
        try:
            return dict(self.client.nthreads(callback_timeout=_ANSWER_S))
        # A client that has given up on its scheduler has None in its place.
        except (OSError, asyncio.TimeoutError, AttributeError, RuntimeError):
            hint = "Finished runs are kept. When the scheduler is back, give the same command."
            raise Failure(f"the Dask scheduler at {self.address} no longer answers", hint) from None

    def call(self, worker: str, function: Callable[..., T], *arguments: object) -> Future[T]:
        """If the worker goes, this may never end. Cancelling it spares a call that has begun."""
        # As bytes, so that the scheduler needs no fabrepro, and a worker without it gives a plain error.
        sealed = pickle.dumps(_Call(function, arguments))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            task = self.client.submit(pickle.loads, sealed, workers=[worker], pure=False)

        async def fetch() -> Any:
            gathering = asyncio.ensure_future(self.client.gather(task, asynchronous=True))
            # asyncio prints any error that nobody looked at.
            gathering.add_done_callback(lambda ended: ended.cancelled() or ended.exception())
            try:
                # Dask fetches several results in one request, which one cancelled call must not end.
                return await asyncio.shield(gathering)
            finally:
                task.release()

        answer = asyncio.run_coroutine_threadsafe(fetch(), self.client.loop.asyncio_loop)
        answer.add_done_callback(lambda _: self._news.set())
        return answer

    def pause(self, seconds: float) -> None:
        """Until a call ends, if that is sooner."""
        self._news.wait(seconds)
        self._news.clear()


@dataclass(frozen=True)
class _Call:
    """Unpickling it makes the call."""

    function: Callable[..., object]
    arguments: tuple[object, ...]

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object, ...]]:
        return self.function, self.arguments


class _Client(distributed.Client):
    def start(self, **options: Any) -> None:
        try:
            # Dask's own limit does not cover a server that accepts and then says nothing.
            super().start(callback_timeout=1.5 * _CONNECT_S, **options)  # type: ignore[no-untyped-call]
        except BaseException:
            # Left half open, it would hold up the exit and then print a traceback.
            _close(self)
            raise


@contextmanager
def at(address: str) -> Iterator[Cluster]:
    with _quiet(), _connected(address, address) as cluster:
        yield cluster


@contextmanager
def local(threads: int) -> Iterator[Cluster]:
    """Its keys are made for the occasion, since any user of this machine can reach its ports."""
    processes = min(threads, _MAX_LOCAL_PROCESSES)
    start: Callable[..., Any] = distributed.LocalCluster
    with ExitStack() as stack:
        stack.enter_context(_quiet())
        stack.enter_context(dask.config.set(_LOCAL_SETTINGS))
        try:
            own = start(
                n_workers=processes,
                threads_per_worker=math.ceil(threads / processes),
                host="127.0.0.1",
                security=True,
                dashboard_address=None,
                scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
                silence_logs=logging.CRITICAL,
                memory_limit=0,
                # Each would answer a terminal's Ctrl-C with a traceback. They end with this process.
                preload=["import os; os.setpgid(0, 0)"],
            )
        except RuntimeError as error:
            cause = f"a local Dask cluster could not be started: {error.__cause__ or error}"
            raise Failure(cause, "Leave --scheduler out, and the same runs are made without Dask.") from None
        stack.enter_context(own)
        yield stack.enter_context(_connected(own, own.scheduler_address))


def worker_folder() -> Path:
    """On a worker: its own, which Dask removes when it has gone."""
    return Path(distributed.get_worker().local_directory)


@contextmanager
def _connected(target: object, address: str) -> Iterator[Cluster]:
    connect: Callable[..., Any] = _Client
    try:
        # Everything passes through the scheduler, so that one tunnel is enough.
        client = connect(target, timeout=_CONNECT_S, set_as_default=False, direct_to_workers=False)
    # Dask's errors here are of many kinds, from its TLS settings to a server that is not Dask.
    except Exception as error:
        said = (str(error.__cause__ or "") or str(error)).strip().rpartition(">: ")[2][:300]
        hint = "Check that `dask scheduler` runs there, and any tunnel or TLS settings (docs/dask.md)."
        raise Failure(f"no Dask scheduler can be reached at {address}: {said}", hint) from None
    try:
        yield Cluster(client, address)
    finally:
        _close(client)


def _close(client: Any) -> None:
    with suppress(OSError, asyncio.TimeoutError):
        client.close(timeout=5)


@contextmanager
def _quiet() -> Iterator[None]:
    """Dask logs a traceback for each loss that fabrepro reports in a line."""
    with ExitStack() as stack:
        for logger in map(logging.getLogger, ("distributed", "distributed.client", "distributed.gc")):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        yield
