"""Serves the page, on a scheduler or in the caller. It imports nothing that jobs compute with."""

import importlib.util
import json
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from distributed import Scheduler
from tornado.web import RequestHandler

from dcgemm.dashboard.page import VERSION, render
from dcgemm.runtime.dask.internals import add_handler, add_routes, add_to_navigation, has_client, http_address

MOST_JOBS = 32


@dataclass(frozen=True)
class _Posted:
    client: str
    when: float
    job: dict[str, Any]


class Board:
    """The latest state of each job. Those that have ended make room first."""

    def __init__(self, is_connected: Callable[[str], bool]) -> None:
        self._is_connected = is_connected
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
        return "lost" if state == "running" and not self._is_connected(posted.client) else state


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


def routes_of(board: Board, prefix: str, within_dask: bool) -> list[Any]:
    """Give the routes of a board's page, and add its jobs to the process's metrics."""
    if importlib.util.find_spec("prometheus_client"):
        from dcgemm.dashboard.metrics import JOBS

        JOBS.boards.add(board)
    return [
        (f"/{prefix}dcgemm", _Page, {"within_dask": within_dask}),
        (rf"/{prefix}dcgemm\.json", _Figures, {"board": board}),
    ]


def install(dask_scheduler: Scheduler) -> dict[str, Any]:
    """Add the page to a scheduler. Jobs of any version call this, so its name and `version` must stay."""
    scheduler, (port, prefix) = dask_scheduler, http_address(dask_scheduler)
    board = Board(partial(has_client, scheduler))
    if add_handler(scheduler, "dcgemm_publish", board.publish):
        add_routes(scheduler, routes_of(board, prefix, add_to_navigation(scheduler, "dcgemm")))
    return {"version": VERSION, "port": port, "prefix": prefix}
