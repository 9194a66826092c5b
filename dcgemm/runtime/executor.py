"""Runs a planned job: keeps every worker's window full, and follows workers as they come and go."""

import concurrent.futures
import contextlib
import pickle
import queue
import secrets
import time
from collections.abc import Iterator, Sequence
from functools import partial

from dask.task_spec import Task
from dask.typing import Key
from distributed import Client, Future, KilledWorker

from dcgemm.errors import ClusterError, ComputeError, DcgemmError
from dcgemm.plan.planner import Plan
from dcgemm.runtime.backlog import Backlog, Fold, Work
from dcgemm.runtime.cluster import in_background
from dcgemm.runtime.demand import Demand
from dcgemm.runtime.events import Counted, Event, Listener, TaskEnded, WorkerJoined, WorkerLeft
from dcgemm.runtime.graph import GraphBuilder
from dcgemm.runtime.job import Job
from dcgemm.runtime.survey import Offer, no_worker, survey
from dcgemm.runtime.tasks import Receipt, fold_partials, write_units
from dcgemm.runtime.window import Outcome, Window
from dcgemm.runtime.workspace import (
    LOCAL_JOBS,
    Terms,
    WorkerUnavailableError,
    close_workspace,
    has_room,
    open_workspace,
)
from dcgemm.store.source import Porter

_SURVEY_SECONDS = 0.5
_CLOSING_SECONDS = 4
_MOST_ATTEMPTS = 8  # at one share, which may itself be what kills its workers


class Executor:
    def __init__(
        self, client: Client, plan: Plan, job: Job, listeners: Sequence[Listener], timeout: float
    ) -> None:
        self.client, self.plan, self.job, self.listeners, self.timeout = client, plan, job, listeners, timeout
        self._backlog = Backlog((turn.share for turn in plan.turns()), plan.problem.depth)
        self._windows: dict[str, Window] = {}
        self._ended: queue.SimpleQueue[tuple[Window, Key, Outcome]] = queue.SimpleQueue()
        self._changed: set[Window] = set()
        self._attempts: dict[Work, int] = {}
        self._demand = Demand(client, plan)
        self._last_usable = time.monotonic()

    def run(self, offers: Sequence[Offer]) -> None:
        try:
            self._recruit(offers)
            next_survey = time.monotonic() + _SURVEY_SECONDS
            while not self._backlog.finished:
                self._feed()
                self._collect(until=next_survey)
                if time.monotonic() >= next_survey:
                    self._survey()
                    next_survey = time.monotonic() + _SURVEY_SECONDS
        finally:
            self._demand.withdraw()
            self._dismiss(list(self._windows.values()))

    def _feed(self) -> None:
        for window in list(self._changed):
            with self._dealing_with(window):
                window.advance()
                for work in window.completed():
                    self._finish(work)
        # One piece of work each in turn, so that the first worker does not take it all.
        while self._backlog.has_work and (hungry := [w for w in self._windows.values() if w.wants_work]):
            for window in sorted(hungry, key=lambda w: len(w.in_hand)):
                if not self._backlog.has_work:
                    break
                work = self._backlog.take()
                if isinstance(work, Fold) and self.plan.out.resident:
                    self._fold_here(work)
                else:
                    self._changed.add(window)
                    with self._dealing_with(window):
                        window.take(work)
        for window in self._changed:
            window.flush()
        self._changed = set()

    def _collect(self, until: float) -> None:
        """Wait for a task to end, and deal with all that have."""
        ended, patience = [], 0 if self._backlog.finished else max(until - time.monotonic(), 0)
        with contextlib.suppress(queue.Empty):
            ended.append(self._ended.get(timeout=patience))
            while True:
                ended.append(self._ended.get_nowait())
        for window, key, outcome in ended:
            if self._windows.get(window.address) is window:
                with self._dealing_with(window):
                    self._account(window, key, outcome)

    @contextlib.contextmanager
    def _dealing_with(self, window: Window) -> Iterator[None]:
        """The loss of the worker is ridden out. Any other failure ends the run."""
        try:
            yield
        except (WorkerUnavailableError, KilledWorker, concurrent.futures.CancelledError):
            self._abandon(window, reachable=window.address in self._present())
        except DcgemmError:
            raise
        except Exception as error:
            raise ComputeError(f"a task failed on worker {window.address}: {error!r}") from error

    def _account(self, window: Window, key: Key, outcome: Outcome) -> None:
        if isinstance(outcome, Future):
            if outcome.status in ("error", "cancelled"):
                outcome.result()
        else:
            self._receive(outcome.result())
        submit = window.finish(key)
        self._changed.add(window)
        self._emit(TaskEnded(window.address, submit.stream, submit.flops))

    def _receive(self, receipt: Receipt) -> None:
        porter = Porter(counts=receipt.counts)
        for unit, depth, values in receipt.parcels:
            with self.job.sink.writing(unit, depth, porter) as target:
                target[...] = values
        self._emit(Counted(porter.counts))

    def _fold_here(self, fold: Fold) -> None:
        """Partial sums in the caller's memory are not sent out again."""
        porter = Porter()
        for region in self.plan.combine_regions(fold.patch):
            fold_partials(self.job.sink, region, fold.partials, fold.into, porter)
        self._emit(Counted(porter.counts))
        self._finish(fold)

    def _finish(self, work: Work) -> None:
        if isinstance(work, Fold):
            regions = self.plan.combine_regions(work.patch)
            units = [unit for region in regions for unit in write_units(self.plan.out, region)]
            for depth in work.partials:
                self.job.sink.discard(units, depth)
        self._backlog.finish(work)

    def _present(self) -> set[str]:
        try:
            if self.client.status != "running":
                raise OSError("the connection is closed")
            return set(self.client.nthreads())
        except OSError as error:
            raise ClusterError(f"lost the scheduler: {error}") from error

    def _survey(self) -> None:
        present = self._present()
        for address in self._windows.keys() - present:
            self._abandon(self._windows[address], reachable=False)
        if self._backlog.has_work and (others := list(present - self._windows.keys())):
            self._recruit(survey(self.client, others))
        self._demand.adjust(self._backlog.has_work)
        if self._windows:
            self._last_usable = time.monotonic()
        elif time.monotonic() - self._last_usable > max(self.timeout, 2 * _SURVEY_SECONDS):
            raise no_worker(self.client, self.timeout)

    def _recruit(self, offers: Sequence[Offer]) -> None:
        needed = self.plan.memory.total
        for offer in offers:
            if offer.running and (not offer.memory_limit or needed <= offer.capacity):
                self._last_usable = time.monotonic()  # even one that another job holds is worth waiting for
                if has_room(offer.reserved, needed, offer.capacity):
                    self._windows[offer.address] = self._open_window(offer)
                    self._emit(WorkerJoined(offer.address, offer.slots))

    def _open_window(self, offer: Offer) -> Window:
        # Fresh each time, since Dask returns the old result for a key that it knows.
        # The leading digit keeps the token out of the stream's name.
        token = f"0{secrets.token_hex(8)}"
        memory, porters = self.plan.memory, (self.plan.tiling.readers, self.plan.tiling.writers)
        terms = Terms(token, offer.worker_id, offer.capacity, memory.total, memory.buffers, *porters)
        if offer.local:
            LOCAL_JOBS[token] = self.job
        pickled = None if offer.local else pickle.dumps(self.job.portable())
        builder = GraphBuilder(self.plan, self.job, token, offer.local)
        opening = Task(builder.workspace, open_workspace, terms, pickled)
        return Window(self.client, offer.address, builder, opening, self._ended.put)

    def _abandon(self, window: Window, reachable: bool) -> None:
        for work in window.completed():
            self._finish(work)
        self._dismiss([window], reachable)
        self._emit(WorkerLeft(window.address, sum(progress.flops for progress in window.in_hand)))
        for progress in window.in_hand:
            self._backlog.give_back(progress.work)
            self._attempts[progress.work] = attempts = self._attempts.get(progress.work, 0) + 1
            if attempts == _MOST_ATTEMPTS:
                raise ClusterError(
                    f"{attempts} workers were lost on the same part of the product, the last being "
                    f"{window.address}. See their logs; if they ran out of memory, lower `memory`"
                )

    def _dismiss(self, windows: Sequence[Window], reachable: bool = True) -> None:
        if not windows:
            return
        tokens = {window.builder.token for window in windows}
        for window in windows:
            del self._windows[window.address]
            self._changed.discard(window)
            window.close()
        if reachable and self.client.status == "running":
            addresses = [window.address for window in windows]
            call = partial(self.client.run, close_workspace, tokens, workers=addresses, on_error="ignore")
            concurrent.futures.wait([in_background(self.client, call)], timeout=_CLOSING_SECONDS)
        for token in tokens:
            LOCAL_JOBS.pop(token, None)

    def _emit(self, event: Event) -> None:
        for listener in self.listeners:
            listener(event)
