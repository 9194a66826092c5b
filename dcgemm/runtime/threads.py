"""Runs a job's tasks on threads of the caller's process, when it has no Dask cluster.

They are the tasks that a cluster would get. But a scheduler and a worker in this process would spend
milliseconds of the one GIL on each, which on many cores costs more than the reading and writing.
"""

import heapq
import math
import operator
import os
import queue
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from dask.base import compute
from dask.task_spec import Task
from dask.typing import Key

from dcgemm.core.arrays import Array
from dcgemm.errors import ClusterError
from dcgemm.io.source import Source
from dcgemm.runtime.cluster import Notify
from dcgemm.runtime.stage import Receipt, StageSpec, Submit, workspace_key
from dcgemm.runtime.workers.info import THIS_PROCESS, Inquiry, WorkerInfo, describe_worker
from dcgemm.runtime.workers.workspace import Terms, close_workspaces, open_workspace, readings_on

_MANY_CORES = 8
_WATCHED, _LEAST_BUSY = 0.05, 2  # seconds, and cores: with fewer at work, the tasks are waiting for storage


@dataclass(eq=False)
class _Node:
    """A task, and then its value. Its users hold it, so the value is freed when the last has run."""

    task: Task
    stream: str
    rank: int  # the lowest runs first
    inputs: dict[Key, "_Node"]
    sends_receipt: bool = False
    users: list["_Node"] | None = field(default_factory=list)  # that wait for it; None once it has run
    missing: int = 0  # inputs that have not run
    value: Any = None
    error: BaseException | None = None

    def __lt__(self, other: "_Node") -> bool:
        return self.rank < other.rank

    def run(self) -> None:
        inputs, self.inputs = self.inputs, {}
        self.error = next((node.error for node in inputs.values() if node.error), None)
        if not self.error:
            try:
                self.value = self.task({key: node.value for key, node in inputs.items()})
            except BaseException as error:  # the executor raises it in the caller's thread
                self.error = error


def _outcome(receipt: Receipt | None, error: BaseException | None) -> Receipt | None:
    if error:
        raise error
    return receipt


class _Cores:
    """Keeps all streams together to one thread a slot, for as long as storage does not keep them waiting.

    With more threads than cores, the system sets aside the one that has the GIL, and all queue behind it:
    on 16 cores that costs a tenth of the time. A few cores gain nothing, and lose more to one that waits.
    """

    def __init__(self, slots: int, on_a_gpu: bool) -> None:
        self._most = slots if slots >= _MANY_CORES and not on_a_gpu else math.inf
        self._full_since: tuple[float, float] | None = None  # by the clock, and by processor time

    def admit(self, running: int, waiting: bool) -> bool:
        """Tell whether a task that is `waiting` may start beside so many."""
        if not waiting:
            self._full_since = None
        elif running >= self._most:
            now = time.monotonic(), time.process_time()
            passed, used = map(operator.sub, now, self._full_since or now)
            if passed > _WATCHED and used < _LEAST_BUSY * passed:
                self._most = math.inf
            if passed > _WATCHED or not self._full_since:
                self._full_since = now
        return waiting and running < self._most


class ThreadLink:
    """Products take the slots. Each other stream has as many threads as the plan allows it."""

    def __init__(self, slots: int, terms: Terms, spec: StageSpec, notify: Notify) -> None:
        self.token, self._notify = terms.token, notify
        self._free = defaultdict(lambda: slots, terms.needs.contexts)  # threads, by stream
        self._cores = _Cores(slots, on_a_gpu=bool(terms.needs.space))
        self._ready: dict[str, list[_Node]] = defaultdict(list)
        self._nodes: dict[Key, _Node] = {}
        self._changed, self._running, self._closed = threading.Condition(), 0, False
        with self._changed:
            self._add(Task(workspace_key(self.token), partial(open_workspace, spec, terms)), "workspace", 0)
            self._dispatch()

    def submit(self, tasks: Sequence[tuple[Submit, int]]) -> None:
        with self._changed:
            for submit, priority in tasks:
                self._add(submit.task, submit.stream, -priority, submit.sends_receipt)
            self._dispatch()

    def send(self, key: Key, block: Array) -> None:
        raise AssertionError("threads read the caller's arrays in place")

    def release(self, keys: Iterable[Key]) -> None:
        for key in keys:
            del self._nodes[key]

    def close(self, patience: float) -> None:
        with self._changed:
            self._closed = True
            self._ready.clear()
        close_workspaces(THIS_PROCESS, {self.token})
        with self._changed:
            self._changed.wait_for(lambda: not self._running, patience)
        self._nodes.clear()

    def _add(self, task: Task, stream: str, rank: int, sends_receipt: bool = False) -> None:
        node = _Node(task, stream, rank, {key: self._nodes[key] for key in task.dependencies}, sends_receipt)
        self._nodes[task.key] = node
        for needed in node.inputs.values():
            if needed.users is not None:
                needed.users.append(node)
                node.missing += 1
        if not node.missing:
            self._start(node)

    def _start(self, node: _Node) -> None:
        heapq.heappush(self._ready[node.stream], node)

    def _next(self) -> _Node | None:
        """Take the most urgent task that may start."""
        heads = (ready[0] for stream, ready in self._ready.items() if ready and self._free[stream])
        node = min(heads, default=None)
        if not self._cores.admit(self._running, waiting=bool(node)) or not node:
            return None
        heapq.heappop(self._ready[node.stream])
        self._free[node.stream] -= 1
        self._running += 1
        return node

    def _dispatch(self) -> None:
        while node := self._next():
            try:
                in_thread(partial(self._work, [node]))
            except RuntimeError as error:  # the system allows no more threads
                self._running -= 1
                self._notify(node.task.key, partial(_outcome, None, error))
                return

    def _work(self, held: list[_Node]) -> None:
        """Run tasks until none may start. A list holds each, so that no frame keeps its value alive."""
        while held:
            held = self._run(held.pop())

    def _run(self, node: _Node) -> list[_Node]:
        node.run()
        with self._changed:
            self._free[node.stream] += 1
            self._running -= 1
            users, node.users = node.users or [], None
            for user in users:
                user.missing -= 1
                if not user.missing and not self._closed:
                    self._start(user)
            following = self._next()
            self._dispatch()
            self._changed.notify_all()
        if node.stream != "workspace":
            self._notify(
                node.task.key, partial(_outcome, node.value if node.sends_receipt else None, node.error)
            )
        return [following] if following else []


# Daemons, unlike the standard pool's, so that a store that hangs cannot keep the process from exiting.
_idle: list["queue.SimpleQueue[Callable[[], None]]"] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)


def in_thread(function: Callable[[], None]) -> None:
    """Call a function in an idle thread, or in a new one if there is none."""
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = queue.SimpleQueue()
        threading.Thread(target=_serve, args=(inbox,), name="dcgemm-worker", daemon=True).start()
    inbox.put(function)


def _serve(inbox: "queue.SimpleQueue[Callable[[], None]]") -> None:
    while True:
        inbox.get()()
        _idle.append(inbox)


@dataclass(frozen=True)
class ThreadCluster:
    """One worker with so many slots, which is always there."""

    slots: int
    interval = 0.5

    @property
    def options(self) -> dict[str, Any]:
        return {"threads": self.slots}

    def wait_for_workers(
        self, sources: Sequence[Source], timeout: float, about: Inquiry = None
    ) -> list[WorkerInfo]:
        return [describe_worker(self.slots, about)]

    def no_worker(self, timeout: float) -> ClusterError:
        return ClusterError(f"this process has not had the GPU memory that the plan needs for {timeout:g} s")

    def working(self) -> set[str]:
        return {THIS_PROCESS}

    def describe(self, addresses: Set[str], about: Inquiry) -> list[WorkerInfo]:
        return [describe_worker(self.slots, about) for _ in addresses]

    def reading(self, token: str) -> Mapping[str, int] | None:
        return readings_on(THIS_PROCESS).get(token)

    def ask_for_workers(self, tasks: int) -> None:
        """No more can come."""

    def connect(self, worker: WorkerInfo, terms: Terms, spec: StageSpec, notify: Notify) -> ThreadLink:
        return ThreadLink(self.slots, terms, spec, notify)

    def disconnect(self, links: Sequence[ThreadLink], patience: float) -> None:
        for link in links:
            link.close(patience)

    def compute(self, collections: Sequence[Any]) -> None:
        compute(*collections, scheduler="threads", num_workers=self.slots)

    def hold(self, address: str, make: Callable[[str], object]) -> object:
        return make(THIS_PROCESS)
