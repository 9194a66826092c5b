"""What a job holds on one worker: its description, its share of the memory, and its counters.

A workspace is the result of a Dask task, so it goes away with the job's other keys even if the caller dies.
"""

import asyncio
import contextlib
import pickle
import queue
import threading
import weakref
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from distributed import Worker, get_worker, secede

from dcgemm.backends.protocol import Cancellation
from dcgemm.errors import DcgemmError, RunError
from dcgemm.io.context import IOContext
from dcgemm.runtime import malloc
from dcgemm.runtime.dask import profiler
from dcgemm.runtime.meter import Meter
from dcgemm.runtime.pool import Pool, mapped
from dcgemm.runtime.stage import Briefing, Needs

T = TypeVar("T")
J = TypeVar("J", bound=Briefing)

LOCAL_JOBS: dict[str, Briefing] = {}
"""By token, for workers in the caller's process, which share its arrays instead of copying them."""

_open: "weakref.WeakSet[Workspace[Any]]" = weakref.WeakSet()
_open_lock = threading.Lock()


class WorkerUnavailableError(RunError):
    """This worker cannot take part for now. Its work goes to another, or to it later."""


@dataclass(frozen=True)
class Terms:
    """What a job asks of a worker."""

    token: str
    worker_id: str
    capacity: int  # bytes that all jobs together may take there
    needs: Needs
    device_capacity: int = 0  # likewise on its GPU


@dataclass(frozen=True, repr=False)
class Sealed(Generic[T]):
    """A value on its way to a worker. It may hold credentials, and Dask logs a failed call's arguments."""

    pickled: bytes

    @classmethod
    def of(cls, value: T) -> "Sealed[T]":
        return cls(pickle.dumps(value))

    def open(self) -> T:
        value: T = pickle.loads(self.pickled)
        return value


class Workspace(Generic[J]):
    def __init__(self, job: J, terms: Terms) -> None:
        self.job, self.terms = job, terms
        self.pool = Pool(terms.needs.memory.buffers, terms.needs.space)
        self.cancellation = Cancellation()
        self._contexts = {stream: _contexts(count) for stream, count in terms.needs.contexts.items()}
        reads_for_itself = "product" in self._contexts and not terms.needs.gpu
        self.meter = Meter(None if reads_for_itself else "product")
        self._running = 0
        self._changed = threading.Condition()
        malloc.job_began()
        self._relax_malloc = weakref.finalize(self, malloc.job_ended)

    def __reduce__(self) -> tuple[Any, ...]:
        # Dask copies a retiring worker's keys to another, and may spill any key.
        return Workspace, (self.job.portable(), self.terms)

    @contextlib.contextmanager
    def working(self, stream: str) -> Iterator[None]:
        """Time the block, and keep the workspace open until it ends."""
        with self._changed:
            self.stop_if_closed()
            self._running += 1
        try:
            with self.meter.timing(stream):
                yield
        finally:
            with self._changed:
                self._running -= 1
                self._changed.notify_all()

    @contextlib.contextmanager
    def moving(self, stream: str) -> Iterator[IOContext]:
        """Work on storage, outside the worker's thread pool: a slot never waits for a store."""
        secede()
        context = self._contexts[stream].get()
        try:
            with self.working(stream):
                yield context
        finally:
            self.meter.add(context.counts)
            context.counts.clear()
            self._contexts[stream].put(context)

    @contextlib.contextmanager
    def multiplying(self) -> Iterator[Counter[str] | None]:
        """In a slot. But a product that only waits for a GPU leaves it, so that one thread can feed a GPU."""
        if "product" in self._contexts:
            with self.moving("product") as context:
                yield context.counts
        else:
            with self.working("product"):
                yield None

    def stop_if_closed(self) -> None:
        if self.cancellation.is_set():
            raise WorkerUnavailableError("the job has left this worker")

    def take_counts(self) -> Counter[str]:
        """Since they were last taken."""
        return self.meter.take()

    def close(self) -> None:
        """Stop the running tasks, so that none writes after the caller has returned."""
        self.cancellation.set()
        self.pool.close()
        with self._changed:
            self._changed.wait_for(lambda: not self._running, timeout=2)
        self._relax_malloc()


def _contexts(count: int) -> "queue.LifoQueue[IOContext]":
    contexts: queue.LifoQueue[IOContext] = queue.LifoQueue()
    for _ in range(count):
        contexts.put(IOContext(mapped))
    return contexts


def reserved_bytes(worker_id: str) -> int:
    """By the jobs that are running on a worker."""
    return sum(w.terms.needs.memory.total for w in _open_on(worker_id) if not w.cancellation.is_set())


def device_bytes(worker_id: str) -> tuple[int, int]:
    """What they have reserved of its GPU, and what they have taken so far."""
    running = [w for w in _open_on(worker_id) if w.terms.needs.gpu and not w.cancellation.is_set()]
    return sum(w.terms.needs.memory.device for w in running), sum(w.pool.held for w in running)


def _readings(worker: Worker) -> dict[str, dict[str, int]]:
    return {workspace.terms.token: workspace.meter.read() for workspace in _open_on(worker.id)}


def _open_on(worker_id: str) -> list[Workspace[Any]]:
    with _open_lock:
        return [workspace for workspace in _open if workspace.terms.worker_id == worker_id]


_reserving = threading.Lock()


def open_workspace(terms: Terms, sealed: Sealed[Briefing] | None) -> Workspace[Briefing]:
    """The first task of a job on each worker."""
    profiler.make_safe()
    worker = get_worker()
    if worker.id != terms.worker_id:  # restarted on the same port; Dask would redo all its tasks at once
        raise WorkerUnavailableError("the worker was replaced")
    job = LOCAL_JOBS[terms.token] if sealed is None else sealed.open()
    if sealed:
        with seen_from(worker.address):
            job.check()
    with _reserving:
        if not has_room(reserved_bytes(worker.id), terms.needs.memory.total, terms.capacity):
            raise WorkerUnavailableError("another job has this worker's memory")
        wanted = terms.needs.memory.device
        if wanted and not has_room(device_bytes(worker.id)[0], wanted, terms.device_capacity):
            raise WorkerUnavailableError("another job has the memory of this worker's GPU")
        workspace = Workspace(job, terms)
        with _open_lock:
            _open.add(workspace)
    worker.metrics = worker.metrics | {"dcgemm": _readings}  # not in place: a heartbeat may be reading it
    job.prepare()
    return workspace


def has_room(reserved: int, wanted: int, capacity: int) -> bool:
    return not reserved or reserved + wanted <= capacity


@contextlib.contextmanager
def seen_from(address: str) -> Iterator[None]:
    try:
        yield
    except DcgemmError as error:
        raise type(error)(
            f"{error}, as worker {address} sees it. Use storage that all workers share"
        ) from None


async def close_workspace(tokens: set[str], dask_worker: Worker) -> None:
    for workspace in _open_on(dask_worker.id):
        if workspace.terms.token in tokens:
            await asyncio.to_thread(workspace.close)
