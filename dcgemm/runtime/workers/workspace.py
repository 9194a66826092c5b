"""What a stage holds on one worker: its description, its share of the memory, and its counters.

A workspace is the result of a task, so it goes away with the stage's other keys even if the caller dies.
"""

import contextlib
import queue
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Container, Hashable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from dcgemm.backends.protocol import Cancellation
from dcgemm.core.arrays import Allocate
from dcgemm.errors import WorkerUnavailableError
from dcgemm.io.context import IOContext
from dcgemm.runtime.stage import Needs, StageSpec
from dcgemm.runtime.workers import malloc
from dcgemm.runtime.workers.meter import Meter
from dcgemm.runtime.workers.pool import Pool

S = TypeVar("S", bound=StageSpec)


_open: "weakref.WeakSet[Workspace[Any]]" = weakref.WeakSet()
_open_lock = threading.Lock()


@dataclass(frozen=True)
class Terms:
    """What a stage asks of a worker."""

    token: str
    worker_id: str
    capacity: int  # bytes that all jobs together may take there
    needs: Needs
    device_capacity: int = 0  # likewise on its GPU


class Workspace(Generic[S]):
    def __init__(self, spec: S, terms: Terms, leave_slot: Callable[[], None]) -> None:
        self.spec, self.terms, self._leave_slot = spec, terms, leave_slot
        self.pool = Pool(terms.needs.memory.buffers, terms.needs.space)
        self.cancellation = Cancellation()
        self.set_aside: dict[Hashable, Any] = {}  # values on their way between tasks that Dask must not link
        self._contexts = {
            stream: _contexts(count, self.pool.for_chunks) for stream, count in terms.needs.contexts.items()
        }
        reads_for_itself = "product" in self._contexts and not terms.needs.space
        self.meter = Meter(None if reads_for_itself else "product")
        self._running = 0
        self._changed = threading.Condition()
        malloc.job_began()
        self._relax_malloc = weakref.finalize(self, malloc.job_ended)

    def __reduce__(self) -> tuple[Any, ...]:
        # Dask copies a retiring worker's keys to another, and may spill any key.
        return Workspace, (self.spec.portable(), self.terms, self._leave_slot)

    @contextlib.contextmanager
    def working(self, stream: str, counts: Counter[str] | None = None) -> Iterator[None]:
        """Time the block, and keep the workspace open until it ends."""
        with self._changed:
            self.cancellation.check()
            self._running += 1
        try:
            with self.meter.timing(stream, Counter() if counts is None else counts):
                yield
        finally:
            with self._changed:
                self._running -= 1
                self._changed.notify_all()

    @contextlib.contextmanager
    def moving(self, stream: str) -> Iterator[IOContext]:
        """Work on storage, outside the worker's slots, so that no slot waits for a store."""
        self._leave_slot()
        with self.streaming(stream) as context:
            yield context

    @contextlib.contextmanager
    def streaming(self, stream: str) -> Iterator[IOContext]:
        """Work with one of the stream's sets of buffers, without leaving the slot."""
        context = self._contexts[stream].get()
        context.check_cancelled = self.cancellation.check
        try:
            with self.working(stream, context.counts):
                yield context
        finally:
            context.counts.clear()
            self._contexts[stream].put(context)

    @contextlib.contextmanager
    def multiplying(self) -> Iterator[Counter[str]]:
        """Compute in a slot. A product that only waits for a GPU leaves it, so one thread can feed a GPU."""
        if "product" in self._contexts:
            with self.moving("product") as context:
                yield context.counts
        else:
            with self.working("product", counts := Counter[str]()):
                yield counts

    def take_counts(self) -> Counter[str]:
        """Give what has been counted since the last call."""
        return self.meter.take()

    def close(self) -> None:
        """Stop the running tasks, so that none writes after the caller has returned."""
        self.cancellation.set()
        self.pool.close()
        with self._changed:
            self._changed.wait_for(lambda: not self._running, timeout=2)
        self._relax_malloc()


def _contexts(count: int, allocate: Allocate) -> "queue.LifoQueue[IOContext]":
    contexts: queue.LifoQueue[IOContext] = queue.LifoQueue()
    for _ in range(count):
        contexts.put(IOContext(allocate))
    return contexts


def reserved_bytes(worker_id: str) -> int:
    """Add up the memory that running stages have reserved on a worker."""
    return sum(w.terms.needs.memory.total for w in workspaces_on(worker_id) if not w.cancellation.is_set())


def device_bytes(worker_id: str) -> tuple[int, int]:
    """Add up what running stages have reserved of a worker's GPU, and what they have taken so far."""
    running = [w for w in workspaces_on(worker_id) if w.terms.needs.space and not w.cancellation.is_set()]
    return sum(w.terms.needs.memory.device for w in running), sum(w.pool.held for w in running)


def workspaces_on(worker_id: str) -> list[Workspace[Any]]:
    with _open_lock:
        return [workspace for workspace in _open if workspace.terms.worker_id == worker_id]


def readings_on(worker_id: str) -> dict[str, dict[str, int]]:
    """Read the meter of each stage on a worker, by its token."""
    workspaces = workspaces_on(worker_id)
    busy = {workspace for workspace in workspaces if workspace.meter.busy}
    return {w.terms.token: w.meter.read(shared=bool(busy - {w})) for w in workspaces}


_reserving = threading.Lock()


def open_workspace(spec: S, terms: Terms, leave_slot: Callable[[], None] = lambda: None) -> Workspace[S]:
    """Reserve a stage's memory on a worker. This is the stage's first task there."""
    with _reserving:
        if not has_room(reserved_bytes(terms.worker_id), terms.needs.memory.total, terms.capacity):
            raise WorkerUnavailableError("another job has this worker's memory")
        wanted = terms.needs.memory.device
        if wanted and not has_room(device_bytes(terms.worker_id)[0], wanted, terms.device_capacity):
            raise WorkerUnavailableError("another job has the memory of this worker's GPU")
        workspace = Workspace(spec, terms, leave_slot)
        with _open_lock:
            _open.add(workspace)
    workspace.meter.load(spec.prepare)
    return workspace


def close_workspaces(worker_id: str, tokens: Container[str]) -> None:
    for workspace in workspaces_on(worker_id):
        if workspace.terms.token in tokens:
            workspace.close()


def has_room(reserved: int, wanted: int, capacity: int) -> bool:
    return not reserved or reserved + wanted <= capacity
