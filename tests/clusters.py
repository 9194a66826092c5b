"""Real Dask clusters on loopback."""

import contextlib
import os
import time
from unittest import mock

from distributed import Client, LocalCluster

from dcgemm.runtime.workspace import reserved_bytes

# Without Dask's dashboards, for which each process would load Bokeh. Workers serve HTTP on `host`.
LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "scheduler_kwargs": {"dashboard": False}}


@contextlib.contextmanager
def started(workers, memory_limit="2GiB"):
    """A client of stock single-thread workers."""
    with (
        mock.patch.dict(os.environ),  # Dask sets thread and allocator variables in this process too
        LocalCluster(
            n_workers=workers, threads_per_worker=1, memory_limit=memory_limit, **LOOPBACK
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
