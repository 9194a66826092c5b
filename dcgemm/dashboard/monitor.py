"""Listens to a job, and passes its state on. Nothing that goes wrong here may reach the job."""

import contextlib
import logging
import threading
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

from dcgemm.core.options import Options
from dcgemm.dashboard.logs import JobLog
from dcgemm.dashboard.publishing import OwnPublisher, Publisher, SchedulerPublisher
from dcgemm.dashboard.report_file import check_writable, write_report
from dcgemm.dashboard.state import JobState, Title
from dcgemm.errors import DcgemmError
from dcgemm.io.storage.retry import without_credentials
from dcgemm.runtime.cluster import Cluster
from dcgemm.runtime.dask.cluster import DaskCluster
from dcgemm.runtime.reporting.events import Connecting, Event, Listener, StepBegan
from dcgemm.runtime.threads import in_thread

_INTERVAL = 1.0  # seconds between updates
_BRIEF = 1.0  # seconds: without a cluster, a shorter job pays for nothing but a list of its events
_WORTH_ADVICE = 10.0  # seconds: the planner takes a few percent of a shorter job to give any

log = logging.getLogger(__name__)


@contextlib.contextmanager
def monitoring(title: Title, options: Options) -> Iterator[Listener]:
    """Listen to the job in this block, and note how it ends."""
    if options.report:
        check_writable(options.report)
    monitor = Monitor(title, options)
    try:
        yield monitor
    except KeyboardInterrupt:
        monitor.close("interrupted")
        raise
    except BaseException as error:
        monitor.close("failed", cause_of(error))
        raise
    monitor.close("planned" if options.dry_run else "finished")


def cause_of(error: BaseException) -> str:
    """Only our own messages are known to hold no secrets."""
    return without_credentials(str(error)) if isinstance(error, DcgemmError) else type(error).__name__


class Monitor:
    """A thread of its own publishes the state, so that goes on while the job waits or plans."""

    def __init__(self, title: Title, options: Options) -> None:
        self._began, self._report, self._dry_run = time.monotonic(), options.report, options.dry_run
        self._state, self._log = JobState(title, time.time()), JobLog(title)
        self._publisher: Publisher | None = None
        self._unread: deque[tuple[Event, float]] = deque()
        self._lock, self._ended = threading.Lock(), threading.Event()
        self._begun = self._on_cluster = self._shown = self._broken = False

    def __call__(self, event: Event) -> None:
        if self._broken:
            return
        with self._guarded():
            self._log.event(event)
            self._unread.append((event, self._now()))
            if isinstance(event, Connecting) and not self._publisher and not self._dry_run:
                self._connect(event.cluster)
            if isinstance(event, StepBegan):
                self._begun = True
                if self._on_cluster and not self._shown:
                    self._publish()

    def close(self, state: str, error: str | None = None) -> None:
        self._ended.set()
        with self._guarded(), self._lock:
            if self._broken:  # the figures are lost, but the end can still be told
                self._state = self._state.emptied()
                self._unread.clear()
            shown = self._shown or (self._begun and self._now() >= _BRIEF)  # a refused call is no job
            if self._begun or not error:
                self._log.end(state, self._now())
            if shown or self._report:
                job = self._update(state, error)
                if self._report:
                    write_report(self._report, job, self._state.computed)
                if shown and self._publisher:
                    self._publisher.close(job)

    def _connect(self, cluster: Cluster) -> None:
        self._on_cluster = isinstance(cluster, DaskCluster)
        self._publisher = (
            SchedulerPublisher(cluster.health) if isinstance(cluster, DaskCluster) else OwnPublisher()
        )
        in_thread(self._keep_publishing)

    def _keep_publishing(self) -> None:
        delay = _BRIEF
        with self._guarded():
            while not self._ended.wait(delay):
                delay = _INTERVAL
                if self._begun or self._on_cluster:  # there it may have to wait for workers
                    self._publish()

    def _publish(self) -> None:
        with self._lock:
            if self._publisher and not self._ended.is_set():
                self._shown = True
                self._log.progress(job := self._update("running"))
                self._publisher.offer(job)

    def _update(self, state: str, error: str | None = None) -> dict[str, Any]:
        for _ in range(len(self._unread)):
            self._state.apply(*self._unread.popleft())
        advise = self._now() > _WORTH_ADVICE or (state != "running" and bool(self._report))
        return self._state.to_dict(self._now(), state, error, advise)

    def _now(self) -> float:
        return time.monotonic() - self._began

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            self._broken = True
            log.exception("monitoring has stopped, but the job is not affected")
