"""A scheduler, workers, an S3 server and clients, each a process of its own that can be killed or frozen."""

import asyncio
import concurrent.futures
import contextlib
import errno
import faulthandler
import logging
import multiprocessing
import os
import random
import signal
import socket
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from multiprocessing.process import BaseProcess
from typing import Any

from distributed import Client, Scheduler, Worker
from zarr.storage import LocalStore, WrapperStore

from dcgemm.cli.main import exit_status
from dcgemm.runtime.dask.internals import in_background

WORKERS = 2
HANG = 120  # seconds; an undisturbed job takes a few
_LOOPBACK = {"host": "127.0.0.1", "dashboard": False, "dashboard_address": "127.0.0.1:0"}

# Forked from a process that has done the imports, a new one starts in milliseconds.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["benchmarks.faults.campaign", "benchmarks.faults.preload"])


class HangError(Exception):
    pass


class FlakyStore(WrapperStore[LocalStore]):
    """One request in twenty fails. A write may fail after it has taken effect."""

    async def get(self, *arguments: Any, **keywords: Any) -> Any:
        _sometimes_fail()
        return await super().get(*arguments, **keywords)

    async def set(self, *arguments: Any, **keywords: Any) -> None:
        _sometimes_fail(0.025)
        await super().set(*arguments, **keywords)
        _sometimes_fail(0.025)


def _sometimes_fail(chance: float = 0.05) -> None:
    if multiprocessing.parent_process() and random.random() < chance:
        raise OSError(errno.ECONNRESET, "a planted fault")


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def spawn(function: Callable[..., object], *arguments: Any) -> BaseProcess:
    process = _context.Process(target=_quietly, args=(function, *arguments), daemon=True)
    process.start()
    return process


def _quietly(function: Callable[..., object], *arguments: Any) -> None:
    logging.disable()
    faulthandler.register(signal.SIGUSR1)
    function(*arguments)


def send(process: BaseProcess, number: int) -> None:
    if process.pid and process.is_alive():
        os.kill(process.pid, number)


def end(*processes: BaseProcess) -> None:
    for process in processes:
        process.kill()
    for process in processes:
        process.join()


def _serve(kind: type[Scheduler] | type[Worker], keywords: dict[str, Any]) -> None:
    async def serve() -> None:
        async with kind(**keywords, **_LOOPBACK) as server:
            await server.finished()

    asyncio.run(serve())


def as_a_command(call: Callable[[], object], log: str) -> None:
    """With the command line's signal handling, messages and exit status."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    with open(log, "a", buffering=1) as sys.stderr:
        sys.exit(exit_status(call))


class Cluster:
    def __init__(self) -> None:
        self.scheduler: BaseProcess | None = None
        self.workers: dict[str, BaseProcess] = {}

    def restore(self) -> None:
        """Replace whatever has died, and wait until all are there and answer."""
        if not (self.scheduler and self.scheduler.is_alive()):
            self.close()
            port = free_port()
            self.address = f"tcp://127.0.0.1:{port}"
            self.scheduler = spawn(_serve, Scheduler, {"port": port})
        self.workers = {name: process for name, process in self.workers.items() if process.is_alive()}
        while len(self.workers) < WORKERS:
            self.add_worker()
        with self.client() as client:
            while {w["name"] for w in client.scheduler_info(-1)["workers"].values()} != self.workers.keys():
                time.sleep(0.05)
            # A run rides out a worker that has deadlocked, so nothing else would show one.
            if not concurrent.futures.wait([in_background(client, partial(client.run, int))], HANG).done:
                raise self.hang()

    def hang(self, **others: BaseProcess) -> HangError:
        """Has each process print its threads' stacks. One that is frozen prints none."""
        for name, process in (others | {"scheduler": self.scheduler} | self.workers).items():
            if not process:
                continue
            print(f"\n{name}:", file=sys.stderr, flush=True)
            send(process, signal.SIGUSR1)
            time.sleep(1)
        return HangError()

    def add_worker(self) -> None:
        name = f"worker-{time.monotonic_ns()}"
        keywords = {"scheduler_ip": self.address, "name": name, "nthreads": 1, "memory_limit": 0}
        self.workers[name] = spawn(_serve, Worker, keywords)

    def client(self) -> Client:
        return Client(self.address, set_as_default=False)

    def close(self) -> None:
        end(*self.workers.values(), *filter(None, [self.scheduler]))
        self.workers = {}


def _serve_s3(port: int) -> None:
    from moto.server import ThreadedMotoServer

    ThreadedMotoServer("127.0.0.1", port, verbose=False).start()
    time.sleep(1e9)


@contextlib.contextmanager
def s3_server() -> Iterator[dict[str, Any]]:
    """Yields its storage options. Start it before any other process, which then inherits the environment."""
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    port = free_port()
    server = spawn(_serve_s3, port)
    try:
        while server.is_alive():
            with contextlib.suppress(ConnectionRefusedError), socket.create_connection(("127.0.0.1", port)):
                break
            time.sleep(0.1)
        yield {"endpoint_url": f"http://127.0.0.1:{port}", "key": "campaign", "secret": "campaign"}
    finally:
        end(server)
