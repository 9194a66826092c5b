"""The scheduler's side. It keeps what jobs tell it, and imports nothing that they compute with."""

import importlib.util
import json
import sys
import time
from dataclasses import dataclass
from typing import Any

from distributed import Scheduler
from tornado.web import RequestHandler

from dcgemm.dashboard.page import VERSION, render

MOST_JOBS = 32


@dataclass(frozen=True)
class _Posted:
    client: str
    when: float
    job: dict[str, Any]


class Board:
    """The latest state of each job. Those that have ended make room first."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._posted: dict[str, _Posted] = {}

    def publish(self, client: str, text: str) -> None:
        job = json.loads(text)
        self._posted[job["id"]] = _Posted(client, time.monotonic(), job)
        if len(self._posted) > MOST_JOBS:
            stalest = min(self._posted.values(), key=lambda p: (self._state(p) == "running", p.when))
            del self._posted[stalest.job["id"]]

    def jobs(self, detailed: str | None = None) -> list[dict[str, Any]]:
        """Newest first. Only one has its detail, which is most of the bytes."""
        return [
            {key: value for key, value in posted.job.items() if key != "detail" or name == detailed}
            | {"state": self._state(posted), "age": time.monotonic() - posted.when}
            for name, posted in reversed(self._posted.items())
        ]

    def _state(self, posted: _Posted) -> str:
        state: str = posted.job["state"]
        return "lost" if state == "running" and posted.client not in self._scheduler.clients else state


class _Page(RequestHandler):
    def initialize(self, within_dask: bool) -> None:
        self._within_dask = within_dask

    def get(self) -> None:
        self.write(render(within_dask=self._within_dask))


class _Figures(RequestHandler):
    def initialize(self, board: Board) -> None:
        self._board = board

    def get(self) -> None:
        self.set_header("Cache-Control", "no-store")
        self.write({"version": VERSION, "jobs": self._board.jobs(self.get_query_argument("job", None))})


def install(dask_scheduler: Scheduler) -> dict[str, Any]:
    """Each job calls this, from any version of dcgemm, so its name and `version` must stay."""
    scheduler, prefix = dask_scheduler, _prefix(dask_scheduler)
    if "dcgemm_publish" not in scheduler.handlers:
        board = Board(scheduler)
        scheduler.handlers["dcgemm_publish"] = board.publish
        routes: list[Any] = [
            (f"/{prefix}dcgemm", _Page, {"within_dask": _add_to_navigation(scheduler)}),
            (rf"/{prefix}dcgemm\.json", _Figures, {"board": board}),
        ]
        scheduler.http_application.add_handlers(".*", routes)
        if importlib.util.find_spec("prometheus_client"):
            from dcgemm.dashboard.metrics import JOBS

            JOBS.boards.add(board)
    return {"version": VERSION, "port": scheduler.services["dashboard"].port, "prefix": prefix}


def _prefix(scheduler: Scheduler) -> str:
    """What `--dashboard-prefix` said, such as "dask/". The scheduler keeps it only in its routes."""
    rules: list[Any] = scheduler.http_application.wildcard_router.rules
    paths: list[str] = [rule.matcher.regex.pattern for rule in rules]
    return next((path[1:].removesuffix("health$") for path in paths if path.endswith("/health$")), "")


def _add_to_navigation(scheduler: Scheduler) -> bool:
    """Dask has none without Bokeh, or with `--no-dashboard`."""
    dashboard = sys.modules.get("distributed.dashboard.scheduler")
    if dashboard and scheduler.http_application.applications:
        dashboard.template_variables(scheduler)["pages"].append("dcgemm")
        return True
    return False
