"""Sends a job's state to the server of its page, without ever making the job wait for an answer."""

import asyncio
import concurrent.futures
import json
import logging
from functools import partial
from typing import Any, Protocol
from urllib.parse import urljoin, urlsplit

from distributed.utils import format_dashboard_link

from dcgemm.dashboard.own_server import OwnServer, own_server
from dcgemm.dashboard.page import VERSION
from dcgemm.dashboard.serving import install
from dcgemm.io.storage.retry import without_credentials
from dcgemm.runtime.dask.health import WorkerHealth
from dcgemm.runtime.dask.internals import call_scheduler, in_background

_LAST_WORD = 1.0  # seconds: the client may be closed as soon as the job returns

log = logging.getLogger("dcgemm.page")


class Publisher(Protocol):
    def offer(self, job: dict[str, Any]) -> None:
        """Show the state of a running job, unless the last is still on its way."""

    def close(self, job: dict[str, Any]) -> None:
        """Show its last state."""


class OwnPublisher:
    """Shows a job that has no cluster on this process's own page."""

    def __init__(self) -> None:
        self._server: OwnServer | None = None

    def offer(self, job: dict[str, Any]) -> None:
        if not self._server:
            self._server = own_server()
            log.info("watch it at %s", self._server.address)
        self._server.publish(json.dumps(job, allow_nan=False))

    close = offer


class SchedulerPublisher:
    """Shows a job on its scheduler's dashboard."""

    def __init__(self, health: WorkerHealth) -> None:
        self._health = health
        self._installed: bool | None = None
        self._turn = asyncio.Lock()
        self._sending: list[concurrent.futures.Future[None]] = []

    def offer(self, job: dict[str, Any]) -> None:
        if all(sending.done() for sending in self._sending):
            self._sending = []
            self._start(job)

    def close(self, job: dict[str, Any]) -> None:
        self._start(job)
        for late in concurrent.futures.wait(self._sending, _LAST_WORD).not_done:
            late.cancel()

    def _start(self, job: dict[str, Any]) -> None:
        if self._installed is not False and self._health.client.status == "running":
            send = partial(self._send, json.dumps(job, allow_nan=False))
            self._sending.append(in_background(self._health.client, send))

    async def _send(self, text: str) -> None:
        client: Any = self._health.client
        async with self._turn:
            if self._installed is None:
                self._installed = await self._install()
            if self._installed:
                await call_scheduler(client, "dcgemm_publish", client=client.id, text=text)

    async def _install(self) -> bool:
        try:
            server = await self._health.client.run_on_scheduler(install)
        except Exception as error:
            log.info("no live page, as the scheduler cannot load dcgemm's: %r", error)
            return False
        if server["version"] != VERSION:
            log.info("no live page, as the scheduler has another version of dcgemm")
            return False
        log.info("watch it at %s", self._address(server["port"], server["prefix"]))
        return True

    def _address(self, port: int, prefix: str) -> str:
        """`Client.dashboard_link` would wait for the scheduler, and knows nothing of a prefix."""
        health = self._health
        if health.in_process or not (link := getattr(health.client.cluster, "dashboard_link", None)):
            host = "127.0.0.1" if health.in_process else urlsplit(health.scheduler).netloc.rpartition(":")[0]
            link = format_dashboard_link(host, port)
        folder = urljoin(without_credentials(link), ".")
        return f"{folder.removesuffix(prefix)}{prefix}dcgemm"
