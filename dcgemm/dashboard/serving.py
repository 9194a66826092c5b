"""Serves the page, on a scheduler or in the caller. It imports nothing that jobs compute with."""

import importlib.util
import json
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any

from distributed import Scheduler
from tornado.locks import Condition
from tornado.web import RedirectHandler, RequestHandler

from dcgemm.dashboard.page import VERSION, render
from dcgemm.runtime.dask.internals import add_handler, add_routes, add_to_navigation, has_client, http_address

MOST_JOBS = 32
_HELD = 1.5  # seconds that a request may wait for news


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
        self.serial, self._changed = 0, Condition()
        self._viewers: dict[
            str, tuple[int, float]
        ] = {}  # the serial that each has shown, and when it said so

    def publish(self, client: str, text: str) -> None:
        job = json.loads(text)
        self._posted[job["id"]] = _Posted(client, time.monotonic(), job)
        if len(self._posted) > MOST_JOBS:
            stalest = min(self._posted.values(), key=lambda p: (self._state(p) == "running", p.when))
            del self._posted[stalest.job["id"]]
        self.serial += 1
        self._changed.notify_all()

    async def wait_for_news(self, viewer: str, shown: int) -> None:
        """Hold a page's request until there is something new, so that it hears of a job's end at once."""
        self._viewers = self._watching() | {viewer: (shown, time.monotonic())}
        if shown == self.serial:
            await self._changed.wait(timedelta(seconds=_HELD))

    def is_seen(self) -> bool:
        """Tell whether every open page shows the latest state."""
        return all(shown == self.serial for shown, _ in self._watching().values())

    def _watching(self) -> dict[str, tuple[int, float]]:
        return {name: last for name, last in self._viewers.items() if time.monotonic() - last[1] < 2 * _HELD}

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
    def initialize(self, page: Callable[[], str]) -> None:
        self._page = page

    def get(self) -> None:
        self.write(self._page())


class _Figures(RequestHandler):
    def initialize(self, board: Board) -> None:
        self._board = board

    async def get(self) -> None:
        board, shown = self._board, self.get_query_argument("after", "")
        if re.fullmatch("[0-9]{1,18}", shown):
            await board.wait_for_news(self.get_query_argument("viewer", "")[:32], int(shown))
        self.set_header("Cache-Control", "no-store")
        jobs = board.jobs(self.get_query_argument("job", None))
        self.write({"version": VERSION, "jobs": jobs, "serial": board.serial})


def routes_of(board: Board, prefix: str, **setting: bool) -> list[Any]:
    """Give the routes of a board's page, and add its jobs to the process's metrics."""
    if importlib.util.find_spec("prometheus_client"):
        from dcgemm.dashboard.metrics import JOBS

        JOBS.boards.add(board)
    return [
        (f"/{prefix}dcgemm", _Page, {"page": partial(render, None, **setting)}),
        (f"/{prefix}dcgemm/", RedirectHandler, {"url": "../dcgemm"}),
        (rf"/{prefix}dcgemm\.json", _Figures, {"board": board}),
    ]


def install(dask_scheduler: Scheduler) -> dict[str, Any]:
    """Add the page to a scheduler. Jobs of any version call this, so its name and `version` must stay."""
    scheduler, (port, prefix) = dask_scheduler, http_address(dask_scheduler)
    board = Board(partial(has_client, scheduler))
    if add_handler(scheduler, "dcgemm_publish", board.publish):
        add_routes(scheduler, routes_of(board, prefix, within_dask=add_to_navigation(scheduler, "dcgemm")))
    return {"version": VERSION, "port": port, "prefix": prefix}


def dask_setup(scheduler: Scheduler) -> None:
    """Serve the page from the scheduler's start, under `--preload dcgemm.dashboard.serving`."""
    install(scheduler)
