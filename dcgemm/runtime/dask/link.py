"""Carries a stage's tasks to one Dask worker.

Tasks are pinned to that worker. If Dask recomputed a lost partial sum, it would start all of its pads at
once; pinned tasks stay put when their worker dies, and the executor gives their work out again.
"""

import concurrent.futures
import contextlib
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import Task
from dask.typing import Key
from distributed import Future, KilledWorker

from dcgemm.core.arrays import Array
from dcgemm.errors import WorkerUnavailableError
from dcgemm.runtime.cluster import Notify
from dcgemm.runtime.dask.health import WorkerHealth
from dcgemm.runtime.dask.internals import fetch_value, in_background
from dcgemm.runtime.dask.opaque import opaque
from dcgemm.runtime.dask.worker import LOCAL_SPECS, Sealed, open_on_worker
from dcgemm.runtime.stage import StageSpec, Submit, workspace_key
from dcgemm.runtime.workers.info import WorkerInfo
from dcgemm.runtime.workers.workspace import Terms

_FIRST = 1 << 50  # a priority
_FAILED = "error", "cancelled"


class DaskLink:
    def __init__(
        self, health: WorkerHealth, worker: WorkerInfo, terms: Terms, spec: StageSpec, notify: Notify
    ) -> None:
        self.address, self.token = worker.address, terms.token
        self._health, self._client, self._notify = health, health.client, notify
        self._futures: dict[Key, Future[Any]] = {}
        if worker.local:
            LOCAL_SPECS[self.token] = spec
        sealed = None if worker.local else Sealed.of(spec.portable())
        self._opening = [(Task(workspace_key(self.token), open_on_worker, terms, sealed), _FIRST)]

    def submit(self, tasks: Sequence[tuple[Submit, int]]) -> None:
        new, self._opening = [*self._opening, *((submit.task, priority) for submit, priority in tasks)], []
        graph = {task.key: task if self._health.in_process else opaque(task) for task, _ in new}
        priorities = {task.key: priority for task, priority in new}
        layer = MaterializedLayer(graph, annotations={"priority": priorities.get})
        futures = self._client.get(
            HighLevelGraph({"dcgemm": layer}, {"dcgemm": set()}),
            list(graph),
            workers=[self.address],
            sync=False,
        )
        self._futures |= {future.key: future for future in futures}
        for submit, _ in tasks:
            self._futures[submit.task.key].add_done_callback(partial(self._ended, submit.sends_receipt))

    def send(self, key: Key, block: Array) -> None:
        scatter = partial(self._client.scatter, {key: block}, workers=[self.address], timeout=1)
        with _lost_with_worker():
            self._futures[key] = self._health.from_worker(self.address, in_background(self._client, scatter))[
                key
            ]

    def release(self, keys: Iterable[Key]) -> None:
        for key in keys:
            self._futures.pop(key).release()

    def release_all(self) -> None:
        self.release(list(self._futures))

    def _ended(self, sends_receipt: bool, future: Future[Any]) -> None:
        if future.status in _FAILED:
            self._notify(future.key, partial(_result, future))
        elif not sends_receipt:
            self._notify(future.key, lambda: None)
        elif self._client.status == "running":
            receipt = in_background(self._client, partial(fetch_value, self._client, future.key))
            receipt.add_done_callback(lambda _: self._notify(future.key, partial(_result, receipt)))


def _result(future: "Future[Any] | concurrent.futures.Future[Any]") -> Any:
    with _lost_with_worker():
        return future.result()


@contextlib.contextmanager
def _lost_with_worker() -> Iterator[None]:
    try:
        yield
    except (KilledWorker, concurrent.futures.CancelledError) as error:
        raise WorkerUnavailableError("a task was lost with its worker") from error
