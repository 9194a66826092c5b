"""Serves the page and the metrics of jobs that have no cluster, from a thread of the caller's process."""

import asyncio
import atexit
import concurrent.futures
import functools
import importlib.util
import os
import threading

from tornado.httpserver import HTTPServer
from tornado.netutil import bind_sockets
from tornado.web import Application, RequestHandler

from dcgemm.dashboard.serving import Board, routes_of

_LAST_WORD = 2.0  # seconds
_starting = threading.Lock()


class OwnServer:
    """It listens on loopback, on any free port."""

    def __init__(self) -> None:
        sockets, self._process = bind_sockets(0, "127.0.0.1"), os.getpid()
        self.address = f"http://127.0.0.1:{sockets[0].getsockname()[1]}/dcgemm"
        self._board, self._loop = Board(lambda _: True), asyncio.new_event_loop()
        routes = routes_of(self._board, "", own=True)
        routes += [("/metrics", _Metrics)] if importlib.util.find_spec("prometheus_client") else []
        application = Application(routes, log_function=lambda _: None)
        self._loop.call_soon(lambda: HTTPServer(application).add_sockets(sockets))
        threading.Thread(target=self._loop.run_forever, name="dcgemm-page", daemon=True).start()
        atexit.register(self._outlast_viewers)

    def publish(self, text: str) -> None:
        self._loop.call_soon_threadsafe(self._board.publish, "", text)

    def _outlast_viewers(self) -> None:
        """Keep the process a moment longer, if a page has yet to fetch the end of the last job."""

        async def seen() -> None:
            while not self._board.is_seen():
                await asyncio.sleep(0.02)

        if os.getpid() == self._process:
            concurrent.futures.wait([asyncio.run_coroutine_threadsafe(seen(), self._loop)], _LAST_WORD)


class _Metrics(RequestHandler):
    def get(self) -> None:
        import prometheus_client  # it is optional

        self.set_header("Content-Type", prometheus_client.CONTENT_TYPE_LATEST)
        self.write(prometheus_client.generate_latest())


def own_server() -> OwnServer:
    with _starting:
        return _server_of(os.getpid())


@functools.cache
def _server_of(process: int) -> OwnServer:
    """A forked process has none of its parent's threads, and so starts a server of its own."""
    return OwnServer()
