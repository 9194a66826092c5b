"""Products on real worker processes, which may differ, come and go."""

import _thread
import asyncio
import contextlib
import gc
import itertools
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import zarr
from dask.utils import key_split
from distributed import Status, WorkerPlugin, get_task_stream
from distributed.comm import tcp
from zarr.storage import LocalStore, WrapperStore

import dcgemm
from dcgemm.runtime.dask.cluster import DaskCluster
from tests.clusters import holds_nothing, started, wait_until
from tests.oracle import assert_product, raises, random, stored

TIGHT = "36MiB"  # little more than the result of `matrices`, which therefore takes many patches


@pytest.fixture(scope="module")
def pair():
    """Two workers that differ in threads and memory."""
    with started(1) as client:
        spec = client.cluster.new_spec
        options = spec["options"] | {"nthreads": 2, "memory_limit": "1GiB"}
        client.cluster.new_spec = spec | {"options": options}
        client.cluster.scale(2)
        client.wait_for_workers(2)
        yield client


@pytest.fixture(scope="module")
def single():
    with started(1, "700MiB") as client:
        yield client


@pytest.fixture(scope="module")
def matrices(tmp_path_factory):
    folder, a, b = (
        tmp_path_factory.mktemp("matrices"),
        random((2048, 512), seed=1),
        random((512, 2048), seed=2),
    )
    for name, values in (("a.zarr", a), ("b.zarr", b)):
        stored(folder / name, values, chunks=(256, 256), compressors=None)

    def check(result):
        assert_product(np.asarray(result)[::7, ::5], a[::7], b[:, ::5])

    return SimpleNamespace(a=folder / "a.zarr", b=folder / "b.zarr", check=check)


class Gate(WrapperStore):
    """Lets each process read `free` chunks, and holds the rest until it is opened. Files are its signals."""

    def __init__(self, path, signals, free):
        super().__init__(LocalStore(path, read_only=True))
        self.signals, self.free = signals, free
        signals.mkdir()

    async def get(self, key, prototype, byte_range=None):
        if not key.startswith("c/"):
            self._signal("looked")
        elif self._signal("read") > self.free:
            self._signal("held")
            while not (self.signals / "open").exists():
                await asyncio.sleep(0.02)
        return await super().get(key, prototype, byte_range)

    def open_up(self):
        (self.signals / "open").touch()

    def processes(self, signal):
        return {int(path.suffix[1:]) for path in self.signals.glob(f"{signal}.*")}

    def _signal(self, name):
        with (self.signals / f"{name}.{os.getpid()}").open("ab") as file:
            file.write(b".")
            return file.tell()


@contextlib.contextmanager
def running(gate, *arguments, **options):
    """A product in the background, whose A is behind the gate. Leaving opens it, and waits for the end."""
    with ThreadPoolExecutor(1) as pool:
        try:
            yield pool.submit(dcgemm.gemm, zarr.open_array(gate, mode="r"), *arguments, **options)
        finally:
            gate.open_up()


def workers_of(stream, records):
    return {record["worker"] for record in records if key_split(record["key"]) == stream}


def test_several_workers_compile_into_a_cold_cache(matrices, tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "cache"))
    with started(2, fresh=True) as client:
        first = dcgemm.gemm(matrices.a, matrices.b, client=client, memory=TIGHT)
        assert list((tmp_path / "cache").rglob("*.nbc"))
        client.restart()  # the new processes load what the old ones raced to write
        second = dcgemm.gemm(matrices.a, matrices.b, client=client, memory=TIGHT)
    matrices.check(first)
    assert first.report.workers == 2
    np.testing.assert_array_equal(second.array, first.array)


@pytest.mark.parametrize("out", [None, "out.zarr"])
def test_arrays_in_memory_travel_to_the_workers(pair, tmp_path, out):
    a, b, c = random((2, 700, 900), seed=1), random((800, 700), seed=2), random((2, 900, 800), seed=3)
    keywords = {"c": c, "alpha": 0.7 - 0.9j, "beta": 1.3 - 1.1j, "op_a": "C", "op_b": "T"}
    result = dcgemm.gemm(a, b, out and tmp_path / out, client=pair, memory=TIGHT, **keywords)
    assert_product(result, a, b, **keywords)


@pytest.mark.parametrize("out", [None, "out.zarr"])
def test_workers_share_k_when_there_is_one_patch(pair, tmp_path, out):
    a, c = random((64, 100_000)), random((64, 64))
    operand = stored(tmp_path / "a.zarr", a, chunks=(64, 4096), compressors=None)
    keywords = {"c": c, "beta": 1000j, "op_b": "C"}
    with get_task_stream(pair) as stream:
        result = dcgemm.gemm(operand, operand, out and tmp_path / out, client=pair, memory=TIGHT, **keywords)
    assert_product(result, a, a, **keywords)
    assert result.plan.to_dict()["patches"] == 1
    assert workers_of("product", stream.data) == pair.nthreads().keys()


def test_unequal_workers_each_run_all_three_streams(pair, matrices, tmp_path):
    with get_task_stream(pair) as stream:
        result = dcgemm.gemm(matrices.a, matrices.b, tmp_path / "out.zarr", client=pair, memory=TIGHT)
    matrices.check(result)
    assert result.plan.to_dict()["slots"] == 3
    for name in ("pad", "product", "combine"):
        assert workers_of(name, stream.data) == pair.nthreads().keys()


def test_the_default_budget_fits_the_smallest_worker(pair, matrices):
    assert (
        dcgemm.gemm(matrices.a, matrices.b, client=pair, dry_run=True).plan.to_dict()["memory"] < 0.6 * 2**30
    )


def test_relative_paths_are_the_callers(pair, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert str(tmp_path) not in pair.run(os.getcwd).values()
    a, b = random((30, 20), seed=1), random((20, 10), seed=2)
    np.save("b.npy", b)
    dcgemm.gemm(stored("a.zarr", a), "b.npy", "out.zarr", client=pair)
    assert_product(zarr.open_array(tmp_path / "out.zarr", mode="r"), a, b)


class Private(WrapperStore):
    """Empty to all processes but the one that made it, as a node's own disk is."""

    def __init__(self, path):
        super().__init__(LocalStore(path, read_only=True))
        self.owner = os.getpid()

    async def get(self, key, prototype, byte_range=None):
        return await super().get(key, prototype, byte_range) if os.getpid() == self.owner else None


def test_a_store_that_workers_cannot_see_is_an_error(pair, matrices, tmp_path):
    b = zarr.open_array(Private(matrices.b), mode="r")
    with raises(FileNotFoundError, match=r"^b: .*as worker .* sees it"):
        dcgemm.gemm(matrices.a, b, tmp_path / "out.zarr", client=pair)
    assert not list(tmp_path.iterdir())


def test_a_store_that_vanishes_is_an_error_and_leaves_nothing_on_the_cluster(pair, matrices, tmp_path):
    stored(tmp_path / "a.zarr", random((2048, 512)), chunks=(256, 256), compressors=None)
    gate = Gate(tmp_path / "a.zarr", tmp_path / "gate", free=2)
    with running(gate, matrices.b, tmp_path / "out.zarr", client=pair, memory=TIGHT) as job:
        wait_until(lambda: gate.processes("held"))
        (tmp_path / "a.zarr").rename(tmp_path / "moved.zarr")
    with raises(FileNotFoundError, match=r"^a: "):
        job.result()
    assert not (tmp_path / "out.zarr" / "zarr.json").exists()
    wait_until(lambda: holds_nothing(pair))


def test_a_finished_job_leaves_nothing_on_the_cluster(pair, matrices):
    result = dcgemm.gemm(matrices.a, zarr.open_array(matrices.b)[...], client=pair, memory=TIGHT)
    wait_until(lambda: holds_nothing(pair))
    matrices.check(result)


def test_stored_blocks_never_pass_through_the_client_or_the_scheduler(pair, tmp_path, monkeypatch):
    a = stored(tmp_path / "a.zarr", random((1024, 1024)), chunks=(256, 256))
    gate, received, from_frames = Gate(tmp_path / "a.zarr", tmp_path / "gate", np.inf), [], tcp.from_frames

    def counting(frames, **options):  # the client and the scheduler are both in this process
        received.extend(memoryview(frame).nbytes for frame in frames)
        return from_frames(frames, **options)

    monkeypatch.setattr(tcp, "from_frames", counting)
    watched = zarr.open_array(gate, mode="r")
    dcgemm.gemm(watched, watched, tmp_path / "out.zarr", client=pair)
    assert os.getpid() not in gate.processes("read")
    assert sum(received) < a.nbytes / 8
    dcgemm.gemm(a, a, client=pair)  # a result in memory does pass, and is seen to
    assert sum(received) > a.nbytes


def join(client, gate):
    client.cluster.scale(3)
    wait_until(lambda: len(gate.processes("held")) == 3)


def kill(client, gate):
    address, process = min(client.run(os.getpid).items())
    psutil.Process(process).kill()
    wait_until(lambda: address not in client.nthreads())


def retire(client, gate):
    assert client.retire_workers([min(client.nthreads())])


@pytest.mark.parametrize("change", [join, kill, retire])
def test_a_change_of_workers_mid_run_gives_the_same_bits(matrices, tmp_path, change):
    gate = Gate(matrices.a, tmp_path / "gate", free=3)
    with started(2) as client:
        options = {"client": client, "memory": TIGHT}
        with running(
            Gate(matrices.a, tmp_path / "open", np.inf), matrices.b, tmp_path / "calm", **options
        ) as calm:
            matrices.check(calm.result())
        with running(gate, matrices.b, tmp_path / "changed", **options) as changed:
            wait_until(lambda: len(gate.processes("held")) == 2)
            change(client, gate)
    assert changed.result().plan == calm.result().plan
    np.testing.assert_array_equal(changed.result().array[...], calm.result().array[...])


def test_an_adaptive_cluster_grows_from_no_workers(matrices, tmp_path):
    with started(0) as client:
        client.cluster.adapt(minimum=0, maximum=2, interval="100ms", target_duration="100ms", wait_count=100)
        gate = Gate(matrices.a, tmp_path / "gate", free=0)
        with running(gate, matrices.b, tmp_path / "out.zarr", client=client, memory=TIGHT) as job:
            wait_until(lambda: len(gate.processes("held")) == 2)
    matrices.check(job.result())
    assert job.result().report.workers == 2


def test_a_job_waits_for_the_memory_that_another_holds(single, tmp_path):
    a, b = random((2048, 2560), seed=1), random((2560, 64), seed=2)
    stored(tmp_path / "a.zarr", a, chunks=a.shape, compressors=None)  # so large that both jobs cannot read it
    first, second = Gate(tmp_path / "a.zarr", tmp_path / "1", 0), Gate(tmp_path / "a.zarr", tmp_path / "2", 0)
    with running(first, b, client=single) as one:
        wait_until(lambda: first.processes("held"))
        with running(second, b, client=single) as two:
            try:
                wait_until(lambda: second.processes("looked") - {os.getpid()})
                time.sleep(1.5)  # its chance to start too soon
                [worker] = DaskCluster(single).wait_for_workers((), 10)
                assert worker.capacity / 2 < worker.reserved <= worker.capacity
                assert not second.processes("read")
            finally:
                first.open_up()
    assert_product(one.result(), a, b)
    assert_product(two.result(), a, b)


# These two live in the worker's process.
PRODUCTS = []
OVERLAPPED = threading.Event()


class ProductLog(WorkerPlugin):
    def transition(self, key, start, finish, **details):
        if key_split(key) == "product" and finish in ("executing", "memory"):
            PRODUCTS.append(key)


class Lingering(WrapperStore):
    """A read waits for a product to start and end meanwhile. It gives up, since they may all need it."""

    async def get(self, key, prototype, byte_range=None):
        earlier = len(PRODUCTS)
        for _ in range(50):
            if len(since := PRODUCTS[earlier:]) > len(set(since)):
                OVERLAPPED.set()
            if OVERLAPPED.is_set() or not key.startswith("c/"):
                break
            await asyncio.sleep(0.01)
        return await super().get(key, prototype, byte_range)


def overlapped():
    return OVERLAPPED.is_set()


def test_a_single_thread_multiplies_while_it_reads(single, matrices, tmp_path):
    single.register_plugin(ProductLog())
    a, b = (
        zarr.open_array(Lingering(LocalStore(x, read_only=True)), mode="r") for x in (matrices.a, matrices.b)
    )
    matrices.check(dcgemm.gemm(a, b, tmp_path / "out.zarr", client=single, memory=TIGHT))
    assert list(single.run(overlapped).values()) == [True]


def test_a_worker_may_leave_while_blocks_are_sent_to_it(monkeypatch):
    a, b = random((900, 900), seed=1), random((900, 900), seed=2)
    with started(2) as client:
        scatter, calls = client.scatter, itertools.count()

        async def scatter_after_a_retirement(data, workers, **options):
            if next(calls) == 5:
                await client.retire_workers(workers)
            return await scatter(data, workers=workers, **options)

        monkeypatch.setattr(client, "scatter", scatter_after_a_retirement)
        assert_product(dcgemm.gemm(a, b, client=client, memory="16MiB"), a, b)
        assert len(client.nthreads()) == 1


def test_a_paused_worker_does_not_count_as_one(single):
    def set_status(status, dask_worker):
        dask_worker.memory_manager.memory_pause_fraction = False  # or its monitor would resume it
        dask_worker.status = status

    single.run(set_status, Status.paused)
    try:
        with raises(ConnectionError, "no usable worker"):
            dcgemm.gemm([1], [1], client=single, timeout=1)
    finally:
        single.run(set_status, Status.running)


def test_a_worker_may_start_a_thread_while_dask_profiles_it(single):
    """Tasks start threads all the time. Here the collector does so, to meet the one bad moment."""

    def sample():
        threshold, frames = gc.get_threshold(), lambda: sys._current_frames()  # a frame yet to be allocated
        gc.callbacks.append(lambda *_: _thread.start_new_thread(int, ()))
        gc.set_threshold(1)
        try:
            return all(threading.get_ident() in frames() for _ in range(10)) and gc.isenabled()
        finally:
            gc.set_threshold(*threshold)
            gc.callbacks.pop()

    dcgemm.gemm([1], [1], client=single)
    assert single.submit(sample).result(timeout=20)
