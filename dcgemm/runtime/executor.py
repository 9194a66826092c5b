"""Runs a job's stages: keeps every worker's window full, and follows workers as they come and go."""

import contextlib
import queue
import time
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dask.typing import Key

from dcgemm.errors import ClusterError, ComputeError, DcgemmError, WorkerUnavailableError
from dcgemm.io.tasks import MapTasks
from dcgemm.runtime.cluster import Cluster, Outcome
from dcgemm.runtime.map import MapStage, PlannedWork
from dcgemm.runtime.reporting import events
from dcgemm.runtime.stage import Receipt, Stage
from dcgemm.runtime.threads import ThreadCluster
from dcgemm.runtime.window import Window
from dcgemm.runtime.workers.info import THIS_PROCESS, WorkerInfo, Workers

_CLOSING_SECONDS = 2.5
_MOST_ATTEMPTS = 8  # at one piece of work, which may itself be what kills its workers


@dataclass(frozen=True)
class Executor:
    """Runs stages on a cluster one after another, each within the workers' budget."""

    cluster: Cluster
    workers: Workers
    timeout: float  # the longest wait for a worker
    emit: events.Listener

    def run(self, stage: Stage[Any]) -> None:
        if not stage.finished:
            _Execution(self, stage).run()

    def map(self, tasks: MapTasks[Any, Any], planned: PlannedWork | None = None) -> None:
        """Run a map stage. Tasks that need the caller's memory run there."""
        workers, executor = self.workers.able_to_use(tasks.resident), self
        if workers is not self.workers:
            executor = replace(self, cluster=ThreadCluster(workers.infos[0].slots), workers=workers)
        executor.run(MapStage(tasks, workers.resources, planned))


class _Execution:
    def __init__(self, executor: Executor, stage: Stage[Any]) -> None:
        self._executor, self._stage = executor, stage
        self._cluster, self._emit = executor.cluster, executor.emit
        self._windows: dict[str, Window] = {}
        self._ended: queue.SimpleQueue[tuple[str, str, Key, Outcome]] = queue.SimpleQueue()
        self._changed: set[Window] = set()
        self._attempts: Counter[Hashable] = Counter()
        self._last_usable = time.monotonic()

    def run(self) -> None:
        stage, workers = self._stage, self._executor.workers
        self._emit(events.StageBegan(stage.name, stage.planned))
        try:
            self._recruit((workers.with_gpus() if stage.needs.space else workers).infos)
            next_poll = time.monotonic() + self._cluster.interval
            while not stage.finished:
                self._feed()
                self._collect(until=next_poll)
                if time.monotonic() >= next_poll:
                    self._poll()
                    next_poll = time.monotonic() + self._cluster.interval
        finally:
            self._cluster.ask_for_workers(0)
            self._dismiss(list(self._windows.values()), patience=_CLOSING_SECONDS)
            self._emit(events.StageEnded())

    def _feed(self) -> None:
        stage = self._stage
        for window in list(self._changed):
            with self._dealing_with(window):
                window.advance()
                self._finish_completed(window)
        # One piece of work each in turn, so that the first worker does not take it all.
        while stage.has_work and (hungry := [w for w in self._windows.values() if w.wants_work]):
            for window in sorted(hungry, key=lambda w: len(w.in_hand)):
                if stage.has_work:
                    self._changed.add(window)
                    with self._dealing_with(window):
                        work = stage.take(window.address)
                        self._emit(events.WorkTaken(window.address, work, stage.share_of(work)))
                        window.take(work)
        for window in list(self._changed):
            with self._dealing_with(window):
                window.flush()
        self._changed = set()

    def _finish_completed(self, window: Window) -> None:
        for work in window.completed():
            if counts := self._stage.finish(work):
                self._emit(events.Counted(counts))
            self._emit(events.WorkDone(window.address, work))

    def _collect(self, until: float) -> None:
        """Wait for a task to end, and deal with all that have."""
        ended, patience = [], 0 if self._stage.finished else max(until - time.monotonic(), 0)
        with contextlib.suppress(queue.Empty):
            ended.append(self._ended.get(timeout=patience))
            while True:
                ended.append(self._ended.get_nowait())
        for address, token, key, outcome in ended:
            if (window := self._windows.get(address)) and window.builder.token == token:
                with self._dealing_with(window):
                    self._account(window, key, outcome())

    @contextlib.contextmanager
    def _dealing_with(self, window: Window) -> Iterator[None]:
        """Ride out the loss of the window's worker. Any other failure ends the run."""
        try:
            yield
        except WorkerUnavailableError:
            self._cluster.working()
            self._abandon(window)
        except DcgemmError:
            raise
        except Exception as error:
            self._cluster.working()  # a lost scheduler would be the better explanation
            where = "" if window.address == THIS_PROCESS else f" on worker {window.address}"
            raise ComputeError(f"a task failed{where}: {error!r}") from error

    def _account(self, window: Window, key: Key, receipt: Receipt | None) -> None:
        work = window.work_of(key)
        if receipt:
            window.received = window.received + receipt.counts
            self._emit(events.Metered(window.address, window.received))
            self._emit(events.Counted(self._stage.receive(work, receipt)))
        submit = window.finish(key)
        self._changed.add(window)
        self._emit(
            events.TaskEnded(window.address, submit.stream, submit.amount, work, submit.block, submit.stores)
        )
        self._finish_completed(window)

    def _poll(self) -> None:
        cluster, stage, timeout = self._cluster, self._stage, self._executor.timeout
        working = cluster.working()
        for address in self._windows.keys() - working:
            self._abandon(self._windows[address])
        for window in self._windows.values():
            if reading := cluster.reading(window.builder.token):
                window.heard = Counter(reading)
                self._emit(events.Metered(window.address, window.heard))
        self._emit(events.Polled())
        if stage.has_work:
            self._recruit(
                cluster.describe(working - self._windows.keys(), "gpu" if stage.needs.space else None)
            )
        cluster.ask_for_workers(stage.needs.demand * stage.has_work)
        if self._windows:
            self._last_usable = time.monotonic()
            return
        waited = time.monotonic() - self._last_usable
        self._emit(events.Waiting("memory" if working and waited < 3 * cluster.interval else "workers"))
        if waited > max(timeout, 3 * cluster.interval):
            raise cluster.no_worker(timeout)

    def _recruit(self, workers: Sequence[WorkerInfo]) -> None:
        for worker in workers:
            if worker.suits(self._stage.needs):
                self._last_usable = time.monotonic()  # even one that another job holds is worth waiting for
                if worker.has_room(self._stage.needs):
                    self._windows[worker.address] = self._open_window(worker)
                    self._emit(events.WorkerJoined(worker.address, worker.slots))

    def _open_window(self, worker: WorkerInfo) -> Window:
        needs, builder, ended = self._stage.needs, self._stage.builder(worker.local), self._ended
        address, token = worker.address, builder.token

        def notify(key: Key, outcome: Outcome) -> None:
            ended.put((address, token, key, outcome))

        link = self._cluster.connect(worker, worker.terms(token, needs), self._stage.spec, notify)
        return Window(address, builder, needs, link)

    def _abandon(self, window: Window) -> None:
        self._finish_completed(window)
        self._dismiss([window], patience=0)
        self._emit(events.WorkerLeft(window.address, sum(piece.amount for piece in window.in_hand)))
        for piece in window.in_hand:
            self._stage.give_back(piece.work)
            self._attempts[piece.work] += 1
            if self._attempts[piece.work] == _MOST_ATTEMPTS:
                raise ClusterError(
                    f"{_MOST_ATTEMPTS} workers were lost on the same part of the work, the last being "
                    f"{window.address}. See their logs; if they ran out of memory, lower `memory`"
                )

    def _dismiss(self, windows: Sequence[Window], patience: float) -> None:
        for window in windows:
            del self._windows[window.address]
            self._changed.discard(window)
            unreceipted = window.heard - window.received  # work that was done, though it is lost
            del unreceipted["absent_chunks"]  # which count when it is done again
            if unreceipted:
                self._emit(events.Counted(self._stage.counted(unreceipted)))
        self._cluster.disconnect([window.link for window in windows], patience)
