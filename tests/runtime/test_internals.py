"""The interfaces of Dask that it does not document. A failure here means that Dask has changed one."""

import json
from urllib.request import urlopen

import dask
import dask.array as da
import numpy as np
import pytest
import zarr
from distributed import Client, LocalCluster, secede
from tornado.web import RequestHandler

from dcgemm.runtime.dask import internals
from tests.clusters import LOOPBACK, wait_until


@pytest.fixture(scope="module")
def client():
    settings = LOOPBACK | {"scheduler_kwargs": {"dashboard": True, "http_prefix": "/dask"}, "protocol": "tcp"}
    with (
        # The worker is this process, which earlier tests may have grown past its limit.
        dask.config.set({"distributed.worker.memory.pause": False}),
        LocalCluster(
            n_workers=1, threads_per_worker=3, memory_limit="1GiB", processes=False, **settings
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


def called(client, function, *arguments, **keywords):
    return internals.in_background(client, lambda: function(client, *arguments, **keywords)).result(30)


def test_a_thread_knows_whether_it_runs_a_task_and_holds_a_slot(client):
    def states():
        before = internals.in_task(), internals.holds_slot()
        secede()
        return before, (internals.in_task(), internals.holds_slot())

    assert client.submit(states).result() == ((True, True), (True, False))
    assert (internals.in_task(), internals.holds_slot()) == (False, False)


@pytest.mark.parametrize("inline", [False, True])
def test_a_dask_array_shows_its_type_of_block_and_what_it_wraps(inline):
    lazy = 2 * da.from_zarr(stored := zarr.zeros(4), chunks=2, inline_array=inline)
    assert any(item is stored for item in internals.wrapped_objects(lazy))
    assert internals.block_type(da.ma.masked_equal(lazy, 1)) is np.ma.MaskedArray


def test_a_client_knows_its_schedulers_address(client):
    assert internals.scheduler_address(client) == client.cluster.scheduler_address


def test_workers_have_slots_a_limit_a_status_and_heartbeats(client):
    [worker] = client.cluster.workers.values()
    assert internals.slots_and_memory_limit(worker) == (3, 1 << 30)
    internals.add_to_heartbeats(worker, "ours", lambda _: 7)
    wait_until(lambda: called(client, internals.worker_states)[worker.address]["metrics"].get("ours") == 7)
    state = called(client, internals.worker_states)[worker.address]
    assert (state["status"], state["last_seen"] > 0) == ("running", True)


def test_one_value_is_fetched_from_the_scheduler(client):
    future = client.submit(abs, -3)
    future.result()
    assert called(client, internals.fetch_value, future.key) == 3


def test_a_scheduler_takes_handlers_routes_and_links(client):
    class Hello(RequestHandler):
        def get(self):
            self.write({"hello": True})

    scheduler = client.cluster.scheduler
    assert [internals.add_handler(scheduler, "ours", lambda x: x + 1) for _ in range(2)] == [True, False]
    assert called(client, internals.call_scheduler, "ours", x=1) == 2
    assert [internals.has_client(scheduler, name) for name in (client.id, "another")] == [True, False]

    port, prefix = internals.http_address(scheduler)
    internals.add_routes(scheduler, [(f"/{prefix}hello", Hello)])
    assert json.load(urlopen(f"http://127.0.0.1:{port}/dask/hello")) == {"hello": True}
    assert internals.add_to_navigation(scheduler, "hello")
    assert b'href="hello"' in urlopen(f"http://127.0.0.1:{port}/dask/status").read()
