"""Listens to a job, and passes its state on. Nothing that goes wrong here may reach the job."""

import contextlib
import logging
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dcgemm.core.options import Options
from dcgemm.dashboard.logs import JobLog
from dcgemm.dashboard.page import render
from dcgemm.dashboard.publishing import OwnPublisher, Publisher, SchedulerPublisher
from dcgemm.dashboard.state import JobState, Title
from dcgemm.errors import DcgemmError, InputValueError
from dcgemm.io.storage.retry import without_credentials
from dcgemm.runtime.cluster import Cluster
from dcgemm.runtime.dask.cluster import DaskCluster
from dcgemm.runtime.reporting.events import Connected, Event, Listener, StepBegan

_INTERVAL = 1.0  # seconds between updates
_BRIEF = 0.5  # seconds: without a cluster, a shorter job pays for nothing but a list of its events

log = logging.getLogger(__name__)


@contextlib.contextmanager
def monitoring(title: Title, options: Options) -> Iterator[Listener]:
    """Listen to the job in this block, and note how it ends."""
    _check_report(options)
    monitor = Monitor(title, options)
    try:
        yield monitor
    except KeyboardInterrupt:
        monitor.close("interrupted")
        raise
    except BaseException as error:
        # Only our own messages are known to hold no secrets.
        cause = without_credentials(str(error)) if isinstance(error, DcgemmError) else type(error).__name__
        monitor.close("failed", cause)
        raise
    monitor.close("planned" if options.dry_run else "finished")


def _check_report(options: Options) -> None:
    """Refuse a report that cannot be written before the job, which may take hours."""
    if options.report:
        path = Path(options.report)
        if path.is_dir() or not os.access(path if path.exists() else f"{path.parent}{os.sep}", os.W_OK):
            raise InputValueError(f"report ({path}) cannot be written. Name a file in a folder that exists")


class Monitor:
    def __init__(self, title: Title, options: Options) -> None:
        self._began, self._report, self._dry_run = time.monotonic(), options.report, options.dry_run
        self._state, self._log = JobState(title, time.time()), JobLog(title)
        self._publisher: Publisher | None = None
        self._unread: list[tuple[Event, float]] = []
        self._due = _BRIEF
        self._begun = self._shown = self._broken = False

    def __call__(self, event: Event) -> None:
        if not self._broken:
            with self._guarded():
                self._log.event(event)
                self._unread.append((event, now := time.monotonic() - self._began))
                if isinstance(event, Connected) and not self._publisher and not self._dry_run:
                    self._connect(event.cluster)
                self._begun |= isinstance(event, StepBegan)  # a call that is refused is no job
                if self._begun and now >= self._due:
                    self._due, self._shown = now + _INTERVAL, True
                    self._log.progress(job := self._update("running"))
                    if self._publisher:
                        self._publisher.offer(job)

    def close(self, state: str, error: str | None = None) -> None:
        if self._broken or not (self._begun or state in ("finished", "planned")):
            return
        with self._guarded():
            self._log.end(state, time.monotonic() - self._began)
            if self._shown or self._report:
                job = self._update(state, error)
                if self._report:
                    _write_report(self._report, job)
                if self._shown and self._publisher:
                    self._publisher.close(job)

    def _connect(self, cluster: Cluster) -> None:
        if isinstance(cluster, DaskCluster):
            self._publisher, self._due = SchedulerPublisher(cluster.health), 0
        else:
            self._publisher = OwnPublisher()

    def _update(self, state: str, error: str | None = None) -> dict[str, Any]:
        for event, when in self._unread:
            self._state.apply(event, when)
        self._unread = []
        return self._state.to_dict(time.monotonic() - self._began, state, error)

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            self._broken = True
            log.exception("monitoring has stopped, but the job is not affected")


def _write_report(path: str, job: dict[str, Any]) -> None:
    try:
        Path(path).write_text(render(job), "utf-8")
    except OSError as error:
        log.warning("the report was not written: %s", error)
