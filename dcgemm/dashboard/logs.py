"""A job's course, for `logging`. docs/monitoring.md lists what each level has."""

import logging
from typing import Any

from dask.utils import format_time

from dcgemm.dashboard.state import Title
from dcgemm.runtime.reporting import events

_INTERVAL = 60  # seconds between lines on the progress

log = logging.getLogger("dcgemm.job")


class JobLog:
    def __init__(self, title: Title) -> None:
        # Quoted, so that a path can neither forge a line nor drive a terminal.
        self._name = f"{title.operation} to {title.out!r}" if title.out else title.operation
        self._stage, self._due = "", _INTERVAL

    def event(self, event: events.Event) -> None:
        match event:
            case events.StepBegan(step, _, plan) if plan:
                self._stage = ""
                log.info("%s: planned%s\n%r", self._name, step and f" {step!r}", plan)
            case events.Resumed(share) if share:
                log.info("%s: %.0f%% was done already", self._name, 100 * share)
            case events.StageBegan(name) if name != self._stage:
                self._stage = name
                log.info("%s: starting to %s", self._name, name)
            case events.WorkerJoined(worker, slots):
                log.debug("%s: worker %s takes part, with %d slots", self._name, worker, slots)
            case events.WorkerLeft(worker):
                log.warning("%s: worker %s has dropped out; its work will be given again", self._name, worker)

    def progress(self, job: dict[str, Any]) -> None:
        if job["seconds"] >= self._due and job["seconds_left"] is not None and job["limit"]:
            self._due = job["seconds"] + _INTERVAL
            figures = 100 * job["progress"], format_time(job["seconds_left"]), job["limit"]["sentence"]
            log.info("%s: %.0f%% done, %s left. %s", self._name, *figures)

    def end(self, state: str, seconds: float) -> None:
        log.info("%s: %s after %s", self._name, state, format_time(seconds))
