"""Runs a job's phases: keeps every worker's window full, and follows workers as they come and go."""

import concurrent.futures
import contextlib
import queue
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from dask.system import CPU_COUNT
from dask.task_spec import Task
from dask.typing import Key
from distributed import Future, KilledWorker

from dcgemm.core.options import Options
from dcgemm.errors import ClusterError, ComputeError, DcgemmError
from dcgemm.runtime import events
from dcgemm.runtime.dask.client import embedded_client, in_background
from dcgemm.runtime.dask.demand import Demand
from dcgemm.runtime.dask.health import Roster
from dcgemm.runtime.dask.survey import Survey, WorkerInfo, no_worker, resources_of, wait_for_offers
from dcgemm.runtime.map import Errand, Errands, Item, Value
from dcgemm.runtime.stage import Stage
from dcgemm.runtime.window import FAILED, Outcome, Window
from dcgemm.runtime.workspace import (
    LOCAL_JOBS,
    Sealed,
    WorkerUnavailableError,
    close_workspace,
    open_workspace,
)

_CLOSING_SECONDS = 2.5
_MOST_ATTEMPTS = 8  # at one piece of work, which may itself be what kills its workers


class Executor:
    """The workers of one job. Its phases run one after another, each within `resources.memory`."""

    def __init__(
        self, roster: Roster, offers: Sequence[WorkerInfo], options: Options, monitor: events.Listener
    ) -> None:
        self.roster, self.offers, self.options, self._monitor = roster, offers, options, monitor
        self.resources = resources_of(offers, options.memory)
        self.listeners: list[events.Listener] = [monitor]

    def run(self, phase: Stage[Any]) -> None:
        if not phase.finished:
            _Execution(self, phase).run()

    def each(
        self, errand: Errand[Item, Value], items: Iterable[Item], deliver: Callable[[Item, Value], object]
    ) -> Counter[str]:
        """Run an errand on every item. Returns what its contexts counted."""
        executor = self.beside_caller() if errand.resident else self
        errands = Errands(errand, items, deliver, executor.resources, self.emit)
        executor.run(errands)
        return errands.counts

    def beside_caller(self) -> "Executor":
        """One whose workers share the caller's memory."""
        if not self.resources.remote:
            return self
        roster = Roster(embedded_client(CPU_COUNT))
        return Executor(
            roster, wait_for_offers(roster, (), self.options.timeout), self.options, self._monitor
        )

    def emit(self, event: events.Event) -> None:
        for listener in self.listeners:
            listener(event)


class _Execution:
    def __init__(self, executor: Executor, phase: Stage[Any]) -> None:
        self._executor, self._phase, self._roster = executor, phase, executor.roster
        self._emit = executor.emit
        self._windows: dict[str, Window] = {}
        self._ended: queue.SimpleQueue[tuple[Window, Key, Outcome]] = queue.SimpleQueue()
        self._changed: set[Window] = set()
        self._attempts: Counter[Hashable] = Counter()
        self._survey = Survey(self._roster, gpus=phase.needs.gpu is not None)
        self._demand = Demand(self._roster.client, phase.needs.demand)
        self._last_usable = time.monotonic()

    def run(self) -> None:
        self._emit(events.StageBegan(self._phase.name))
        try:
            self._recruit(self._executor.offers)
            next_roll_call = time.monotonic() + self._roster.interval
            while not self._phase.finished:
                self._feed()
                self._collect(until=next_roll_call)
                if time.monotonic() >= next_roll_call:
                    self._roll_call()
                    next_roll_call = time.monotonic() + self._roster.interval
        finally:
            self._demand.withdraw()
            self._dismiss(list(self._windows.values()), patience=_CLOSING_SECONDS)

    def _feed(self) -> None:
        for window in list(self._changed):
            with self._dealing_with(window):
                window.advance()
                self._finish_completed(window)
        # One piece of work each in turn, so that the first worker does not take it all.
        while self._phase.has_work and (hungry := [w for w in self._windows.values() if w.wants_work]):
            for window in sorted(hungry, key=lambda w: len(w.in_hand)):
                if self._phase.has_work:
                    self._changed.add(window)
                    with self._dealing_with(window):
                        self._emit(events.WorkTaken(window.address, work := self._phase.take(window.address)))
                        window.take(work)
        for window in list(self._changed):
            with self._dealing_with(window):
                window.flush()
        self._changed = set()

    def _finish_completed(self, window: Window) -> None:
        for work in window.completed():
            self._phase.finish(work)
            self._emit(events.WorkDone(window.address, work))

    def _collect(self, until: float) -> None:
        """Wait for a task to end, and deal with all that have."""
        ended, patience = [], 0 if self._phase.finished else max(until - time.monotonic(), 0)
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
            self._roster.working()
            self._abandon(window)
        except DcgemmError:
            raise
        except Exception as error:
            self._roster.working()  # a lost scheduler would be the better explanation
            raise ComputeError(f"a task failed on worker {window.address}: {error!r}") from error

    def _account(self, window: Window, key: Key, outcome: Outcome) -> None:
        work = window.work_of(key)
        if not isinstance(outcome, Future):
            window.received = window.received + outcome.result().counts
            self._emit(events.Metered(window.address, window.received))
            self._phase.receive(work, outcome.result())
        elif outcome.status in FAILED:
            outcome.result()
        submit = window.finish(key)
        self._changed.add(window)
        self._emit(events.TaskEnded(window.address, submit.stream, submit.flops, work, submit.block))

    def _roll_call(self) -> None:
        working = self._roster.working()
        for address in self._windows.keys() - working:
            self._abandon(self._windows[address])
        for window in self._windows.values():
            if reading := self._roster.readings.get(window.builder.token):
                self._emit(events.Metered(window.address, Counter(reading)))
        self._emit(events.RollCalled())
        if self._phase.has_work:
            self._recruit(self._survey.offers(working - self._windows.keys(), patience=0.05))
        self._demand.adjust(self._phase.has_work)
        timeout = self._executor.options.timeout
        if self._windows:
            self._last_usable = time.monotonic()
        elif time.monotonic() - self._last_usable > max(timeout, 3 * self._roster.interval):
            raise no_worker(self._roster, timeout)

    def _recruit(self, offers: Sequence[WorkerInfo]) -> None:
        for offer in offers:
            if offer.suits(self._phase.needs):
                self._last_usable = time.monotonic()  # even one that another job holds is worth waiting for
                if offer.has_room(self._phase.needs):
                    self._windows[offer.address] = self._open_window(offer)
                    self._emit(events.WorkerJoined(offer.address, offer.slots))

    def _open_window(self, offer: WorkerInfo) -> Window:
        job, needs, builder = self._phase.job, self._phase.needs, self._phase.builder(offer.local)
        terms = offer.terms(builder.token, needs)
        if offer.local:
            LOCAL_JOBS[builder.token] = job
        sealed = None if offer.local else Sealed.of(job.portable())
        opening = Task(builder.workspace, open_workspace, terms, sealed)
        return Window(self._roster, offer.address, builder, needs, opening, self._ended.put)

    def _abandon(self, window: Window) -> None:
        self._finish_completed(window)
        self._dismiss([window], patience=0)
        self._emit(events.WorkerLeft(window.address, sum(progress.flops for progress in window.in_hand)))
        for progress in window.in_hand:
            self._phase.give_back(progress.work)
            self._attempts[progress.work] += 1
            if self._attempts[progress.work] == _MOST_ATTEMPTS:
                raise ClusterError(
                    f"{_MOST_ATTEMPTS} workers were lost on the same part of the product, the last being "
                    f"{window.address}. See their logs; if they ran out of memory, lower `memory`"
                )

    def _dismiss(self, windows: Sequence[Window], patience: float) -> None:
        client, tokens = self._roster.client, {window.builder.token for window in windows}
        for window in windows:
            del self._windows[window.address]
            self._changed.discard(window)
            window.close()
        if windows and client.status == "running":
            addresses = [window.address for window in windows]
            call = partial(client.run, close_workspace, tokens, workers=addresses, on_error="ignore")
            concurrent.futures.wait([in_background(client, call)], patience)
        for token in tokens:
            LOCAL_JOBS.pop(token, None)
