"""Sends a job's state to the scheduler, without ever making the job wait for an answer."""

import asyncio
import concurrent.futures
import json
import logging
from functools import partial
from typing import Any
from urllib.parse import urljoin, urlsplit

from distributed.utils import format_dashboard_link

from dcgemm.dashboard.page import VERSION
from dcgemm.dashboard.serving import install
from dcgemm.io.storage.retry import without_credentials
from dcgemm.runtime.dask.client import in_background
from dcgemm.runtime.dask.health import Roster

_LAST_WORD = 1.0  # seconds: the client may be closed as soon as the job returns

log = logging.getLogger("dcgemm.page")


class Publisher:
    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self._installed: bool | None = None
        self._turn = asyncio.Lock()
        self._sending: list[concurrent.futures.Future[None]] = []

    def offer(self, job: dict[str, Any]) -> None:
        """Dropped if the last is still on its way."""
        if all(sending.done() for sending in self._sending):
            self._sending = []
            self._start(job)

    def close(self, job: dict[str, Any]) -> None:
        self._start(job)
        for late in concurrent.futures.wait(self._sending, _LAST_WORD).not_done:
            late.cancel()

    def _start(self, job: dict[str, Any]) -> None:
        if self._installed is not False and self._roster.client.status == "running":
            send = partial(self._send, json.dumps(job, allow_nan=False))
            self._sending.append(in_background(self._roster.client, send))

    async def _send(self, text: str) -> None:
        client: Any = self._roster.client
        async with self._turn:
            if self._installed is None:
                self._installed = await self._install()
            if self._installed:
                await client.scheduler.dcgemm_publish(client=client.id, text=text)

    async def _install(self) -> bool:
        try:
            server = await self._roster.client.run_on_scheduler(install)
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
        roster = self._roster
        if roster.embedded or not (link := getattr(roster.client.cluster, "dashboard_link", None)):
            host = "127.0.0.1" if roster.embedded else urlsplit(roster.scheduler).netloc.rpartition(":")[0]
            link = format_dashboard_link(host, port)
        folder = urljoin(without_credentials(link), ".")
        return f"{folder.removesuffix(prefix)}{prefix}dcgemm"
