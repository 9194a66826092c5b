"""Finds the cluster to run on, or starts the embedded one."""

import asyncio
import atexit
import concurrent.futures
import contextlib
import functools
import logging
import os
import re
import threading
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

import dask
import distributed.utils
from dask.system import CPU_COUNT
from distributed import Client, LocalCluster, Worker, rejoin, secede
from distributed.comm import inproc
from distributed.deploy.cluster import Cluster
from distributed.threadpoolexecutor import thread_state

from dcgemm.core.options import Options
from dcgemm.errors import InputTypeError, InputValueError
from dcgemm.runtime.dask.connection import address_in, client_of

_OUR_KEY = re.compile(r"(workspace|pad|product|combine|recheck|copy|verify)-\d")
# Housekeeping that a single worker has no use for, and that takes 3% of a core and 10 MiB.
_EMBEDDED_SETTINGS = {
    "distributed.admin.low-level-log-length": 10,
    "distributed.admin.tick.interval": "2s",
    "distributed.admin.tick.cycle": "10s",
    "distributed.admin.system-monitor.interval": "10s",
    "distributed.scheduler.active-memory-manager.start": False,
    "distributed.scheduler.work-stealing": False,
    "distributed.worker.memory.monitor-interval": "10s",
    "distributed.worker.profile.enabled": False,
}
_starting = threading.Lock()


class _BareWorker(Worker):
    """Given an address for it, `LocalCluster` insists on a dashboard, and Bokeh takes a second to load."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        keywords["dashboard"] = False
        super().__init__(*arguments, **keywords)


@contextlib.contextmanager
def connect(options: Options) -> Iterator[Client]:
    with _client(options) as client, contextlib.ExitStack() as stack:
        if getattr(thread_state, "proceed", False):  # in a task, whose slot the job may need
            secede()
            stack.callback(rejoin)
        yield client


@contextlib.contextmanager
def _client(options: Options) -> Iterator[Client]:
    given = options.client
    if options.scheduler_file is not None:
        if given is not None or options.threads:
            raise InputValueError("scheduler_file cannot be given with a client, a scheduler or threads")
        given = address_in(options.scheduler_file, options.timeout)
    if given is None:
        current = None if options.threads else _current_client()
        yield current or embedded_client(options.threads or CPU_COUNT)
        return
    if options.threads:
        raise InputValueError(
            "threads sizes the embedded cluster, so it cannot be given with a client or scheduler"
        )
    if isinstance(given, Client):
        if given.asynchronous or given.status != "running":
            raise InputValueError("client is closed or asynchronous; pass a running, synchronous Client")
        yield given
        return
    if not isinstance(given, str | Cluster):
        raise InputTypeError(
            f"client must be a distributed.Client or a scheduler's address, not {type(given).__name__}"
        )
    with client_of(given, options.timeout) as client:
        yield client


def in_background(client: Client, call: Callable[[], Awaitable[Any]]) -> "concurrent.futures.Future[Any]":
    """Make a call on the client's event loop. One that involves a worker may hang if that worker dies."""

    async def wait() -> Any:
        return await call()

    loop: Any = client.loop
    return asyncio.run_coroutine_threadsafe(wait(), loop.asyncio_loop)


def _current_client() -> Client | None:
    try:
        client: Client = Client.current()
    except ValueError:
        return None
    return client if client.status == "running" and not client.asynchronous else None


def embedded_client(threads: int) -> Client:
    with _starting:
        return _embedded_client(threads)


def _forget_parents_threads() -> None:
    global _starting
    _starting = threading.Lock()
    _embedded_client.cache_clear()
    # Dask's one thread for loading graphs did not survive the fork, and it never starts another.
    distributed.utils._offload_executor = concurrent.futures.ThreadPoolExecutor(1, "Dask-Offload")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parents_threads)


@functools.cache
def _embedded_client(threads: int) -> Client:
    """A scheduler and one worker in this process, so that scripts need no main guard.

    They talk through queues. A TCP port, even on loopback, would let any user of the machine run code as us.
    """
    # Dask labels in-process addresses with this host's public one, and warns if it has none.
    inproc.global_manager._ip = inproc.global_manager._ip or "127.0.0.1"
    logging.getLogger("distributed.worker").addFilter(_is_not_our_failure)
    with dask.config.set(_EMBEDDED_SETTINGS):
        cluster = LocalCluster(
            n_workers=1,
            threads_per_worker=threads,
            processes=False,
            worker_class=_BareWorker,
            protocol="inproc://",
            dashboard_address="127.0.0.1:0",
            worker_dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard": False},
            memory_limit=0,  # it would count the caller's own arrays; the plan keeps the budget
            silence_logs=logging.ERROR,
        )
        client = Client(cluster, set_as_default=False)
    atexit.register(_close, client, cluster, os.getpid())
    return client


def _close(client: Client, cluster: LocalCluster, process: int) -> None:
    if process == os.getpid():
        client.close()
        cluster.close()


def _is_not_our_failure(record: logging.LogRecord) -> bool:
    """The caller gets our tasks' errors as exceptions, and needs no second copy with a traceback."""
    key = record.args[0] if isinstance(record.args, tuple) and record.args else None
    return not (
        str(record.msg).startswith("Compute Failed")
        and isinstance(key, tuple)
        and _OUR_KEY.match(str(key[0]))
    )
