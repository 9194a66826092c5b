"""Where a call runs: on the cluster that it names, on the current one, on its worker's, or on threads."""

import asyncio
import itertools
import json
import os
import socket
import subprocess
import sys

import distributed
import numpy as np
import pytest

import dcgemm
from dcgemm.runtime import threads
from tests.clusters import holds_nothing, started, wait_until
from tests.oracle import assert_product, raises, random, stored

A, B = random((300, 200), seed=1), random((200, 100), seed=2)


@pytest.fixture(scope="module")
def pair():
    with started(2) as client:
        yield client


@pytest.fixture(scope="module")
def operands(tmp_path_factory):
    folder = tmp_path_factory.mktemp("operands")
    stored(folder / "a", A, chunks=(100, 100))
    stored(folder / "b", B, chunks=(100, 100))
    return folder / "a", folder / "b"


def test_a_scheduler_address_serves_as_the_client(pair, operands):
    result = dcgemm.gemm(*operands, client=pair.scheduler.address)
    assert_product(result, A, B)
    assert result.plan.to_dict()["workers"] == 2


def test_the_current_client_is_the_default(pair, operands):
    with pair.as_current():
        assert dcgemm.gemm(*operands, dry_run=True).plan.to_dict()["workers"] == 2


def test_an_asynchronous_current_client_gets_a_warning(pair, operands):
    async def program():
        async with distributed.Client(pair.scheduler.address, asynchronous=True):
            with pytest.warns(UserWarning, match="client is asynchronous, so dcgemm runs in this process"):
                return dcgemm.gemm(*operands)

    result = asyncio.run(program())
    assert_product(result, A, B)
    assert result.plan.to_dict()["workers"] == 1


def multiply_in_a_task(operands, out, tasks, pass_client):
    """Wait until this many tasks have begun, each in a worker's only thread."""
    out.parent.joinpath(f"{out.name}.begun").touch()
    wait_until(lambda: len(list(out.parent.glob("*.begun"))) >= tasks)
    result = dcgemm.gemm(*operands, out, client=distributed.get_client() if pass_client else None)
    return np.asarray(result), result.plan.to_dict()["workers"]


@pytest.mark.parametrize(
    ("tasks", "at_once", "pass_client"),
    [(1, 1, False), (1, 1, True), (2, 2, False), (5, 2, False)],
    ids=["one task", "with its client", "in every thread", "more tasks than threads"],
)
def test_a_call_in_a_task_runs_on_its_workers_cluster(pair, operands, tmp_path, tasks, at_once, pass_client):
    futures = [
        pair.submit(
            multiply_in_a_task, operands, tmp_path / f"out{number}", at_once, pass_client, workers=[at]
        )
        for number, at in zip(range(tasks), 3 * sorted(pair.nthreads()), strict=False)
    ]
    while futures:
        values, workers = futures.pop().result(timeout=120)
        assert_product(values, A, B)
        assert workers == 2
    wait_until(lambda: holds_nothing(pair))


def test_an_unreachable_scheduler_is_named(operands, tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # ours, and not listening
        address = f"tcp://127.0.0.1:{closed.getsockname()[1]}"
        with raises(ConnectionError, match=f"cannot reach the scheduler at {address}"):
            dcgemm.gemm(*operands, tmp_path / "out.zarr", client=address, timeout=1)
    assert not list(tmp_path.iterdir())


def test_waiting_for_a_worker_ends_at_the_timeout(operands, tmp_path):
    with started(0) as client:
        with raises(ConnectionError, match=r"no usable worker .* in 0\.2 s"):
            dcgemm.gemm(*operands, tmp_path / "out.zarr", client=client, timeout=0.2)
        wait_until(lambda: not client.cluster.scheduler.tasks)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("allowed", [0, 1])
def test_a_job_fails_and_does_not_hang_if_no_thread_can_start(monkeypatch, allowed):
    in_thread, calls = threads.in_thread, itertools.count()

    def limited(function):
        if next(calls) >= allowed:
            raise RuntimeError("can't start new thread")
        in_thread(function)

    monkeypatch.setattr(threads, "in_thread", limited)
    with raises(RuntimeError, "can't start new thread"):
        dcgemm.gemm(A, B, threads=2)


UNGUARDED_SCRIPT = """
import json
import dask, distributed, numpy, psutil
import dcgemm

total = dcgemm.gemm(numpy.ones(5, "complex64"), numpy.ones(5, "complex64")).array
try:
    default = repr(distributed.default_client())
except ValueError:
    default = dask.config.get("scheduler", None)
hosts = [c.laddr.ip for c in psutil.Process().net_connections() if c.status == psutil.CONN_LISTEN]
print(json.dumps({"total": float(total.real), "default": default, "hosts": hosts}))
"""


def test_a_call_without_a_client_needs_no_main_guard_and_keeps_to_itself(tmp_path):
    (script := tmp_path / "script.py").write_text(UNGUARDED_SCRIPT)
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    seen = json.loads(done.stdout)
    assert (seen["total"], seen["default"]) == (5, None)
    assert set(seen["hosts"]) <= {"127.0.0.1"}


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
def test_a_forked_process_starts_threads_of_its_own():
    script = """
import multiprocessing, dcgemm
def square(x):
    return float(dcgemm.gemm([x], [x]).array)
square(1)
with multiprocessing.get_context("fork").Pool(1) as pool:
    print(pool.map_async(square, [3]).get(60))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[9.0]\n"
