"""Real Dask clusters on loopback."""

import contextlib
import functools
import multiprocessing.forkserver
import os
import time
from pathlib import Path
from unittest import mock

import dask
from distributed import Client, LocalCluster

from dcgemm.runtime.workers.workspace import reserved_bytes

# Without Dask's dashboards, for which each process would load Bokeh. Workers serve HTTP on `host`.
LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "scheduler_kwargs": {"dashboard": False}}

_ROOT, _ENVIRONMENT = Path(__file__).parents[1], dict(os.environ)


@functools.cache
def _fork_server():
    """Its children need not load the libraries. It starts as a worker would, whichever test is first."""
    nannys = {name: str(x) for name, x in dask.config.get("distributed.nanny.pre-spawn-environ").items()}
    with mock.patch.dict(os.environ, nannys | _ENVIRONMENT, clear=True), contextlib.chdir(_ROOT):
        multiprocessing.set_forkserver_preload(["benchmarks.faults.preload", "tests.mishaps"])
        multiprocessing.forkserver.ensure_running()
    return "forkserver"


@contextlib.contextmanager
def started(workers, memory_limit="2GiB", fresh=False):
    """A client of stock single-thread workers. Only `fresh` ones have yet to import dcgemm and Numba."""
    with (
        dask.config.set({"distributed.worker.multiprocessing-method": "spawn" if fresh else _fork_server()}),
        mock.patch.dict(os.environ),  # Dask sets thread and allocator variables in this process too
        LocalCluster(
            n_workers=workers,
            threads_per_worker=1,
            memory_limit=memory_limit,
            env=dict(os.environ),
            **LOOPBACK,
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)


def holds_nothing(client):
    held = client.run(lambda dask_worker: len(dask_worker.data) + reserved_bytes(dask_worker.id))
    return not client.cluster.scheduler.tasks and not any(held.values())
