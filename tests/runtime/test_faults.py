"""Faults are ridden out with the same bits, or end in a message that names the cause."""

import builtins
import contextlib
import errno
import importlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import tenacity
import zarr
from distributed import Client, Status
from zarr.storage import LocalStore, WrapperStore

import dcgemm
from dcgemm.io.formats.files import InputFile
from tests.clusters import holds_nothing, started, wait_until
from tests.mishaps import (
    CHUNK,
    RECORD,
    Hold,
    Patches,
    assert_does_not_open,
    assert_partly_resumed,
    assert_same_bits,
    before_writes,
    held_in_background,
    held_process,
    messages,
    values_at,
)
from tests.oracle import assert_product, raises, random, snapshot, stored

A, B, C = random((8, 5), seed=1), random((5, 8), seed=2), random((8, 8), seed=3)


# Stores


class Failing(WrapperStore):
    """Calls `fail(operation, key)` before each request."""

    def __init__(self, path, fail):
        super().__init__(LocalStore(path))
        self.fail = fail

    async def get(self, key, prototype, byte_range=None):
        self.fail("get", key)
        return await super().get(key, prototype, byte_range)

    async def set(self, key, value):
        self.fail("set", key)
        await super().set(key, value)

    async def delete(self, key):
        self.fail("delete", key)
        await super().delete(key)

    def list_dir(self, prefix):
        self.fail("list", prefix)
        return super().list_dir(prefix)

    def list_prefix(self, prefix):
        self.fail("list", prefix)
        return super().list_prefix(prefix)


def failing(path, fail):
    array = zarr.open_array(store := Failing(path, lambda *_: None))
    store.fail = fail
    return array


class OnceEach(set):
    """Fails each distinct request the first time."""

    def __call__(self, *request):
        if request not in self:
            self.add(request)
            raise OSError(errno.EIO, "Operand/output error")


@pytest.fixture
def hurried(monkeypatch):
    """Time passes a hundred times as fast for retries."""
    monkeypatch.setattr(
        tenacity.stop_after_delay,
        "__call__",
        lambda self, state: 100 * state.seconds_since_start > self.max_delay,
    )


def test_a_store_that_fails_every_request_once_gives_the_same_bits(tmp_path, out):
    for name, values in (("a", A), ("out", C), ("calm", C)):
        stored(tmp_path / name, values, chunks=(2, 4), shards=(4, 8))
    a, c = (failing(tmp_path / name, lambda *_: None) for name in ("a", "calm"))
    assert_product(calm := dcgemm.gemm(a, B, c, c=c, beta=1), A, B, c=C, beta=1)
    a, c = failing(tmp_path / "a", reads := OnceEach()), failing(out, writes := OnceEach())
    dcgemm.gemm(a, B, c, c=c, beta=1)
    assert_same_bits(values_at(out), calm)
    assert ("get", "c/1/0") in reads
    assert {operation for operation, _ in writes} == {"get", "set", "delete", "list"}


def test_a_file_system_that_fails_every_read_and_write_once_gives_the_same_bits(tmp_path, out, monkeypatch):
    a, b = tmp_path / "a", tmp_path / "b.npy"
    stored(a, A, chunks=(4, 5))
    np.save(b, B)
    assert_product(calm := dcgemm.gemm(a, b, tmp_path / "calm", chunks=4), A, B)
    fail = OnceEach()

    def flaky_open(path, *arguments, **keywords):
        if Path(path).exists():
            fail("read", Path(path))
        return builtins.open(path, *arguments, **keywords)

    opening, filling = InputFile.open, InputFile.fill
    monkeypatch.setattr("dcgemm.io.storage.files.open", flaky_open, raising=False)
    monkeypatch.setattr(InputFile, "open", lambda file: fail("open", file.path) or opening(file))
    monkeypatch.setattr(
        InputFile, "fill", lambda file, *x: fail("read", Path(file.path)) or filling(file, *x)
    )
    with before_writes("", lambda path: fail("write", path)):
        assert_same_bits(dcgemm.gemm(a, b, out, chunks=4), calm)
    assert fail >= {
        ("read", a / "c/1/0"),
        ("read", b),
        ("write", out / "c/1/1"),
        ("write", out / "zarr.json"),
    }


@pytest.mark.parametrize(
    ("error", "tried_again"),
    [(TimeoutError("the server is away"), True), (PermissionError(errno.EACCES, "Permission denied"), False)],
    ids=["might pass", "cannot pass"],
)
def test_a_lasting_failure_to_read_names_the_operand_and_the_cause(
    tmp_path, out, hurried, error, tried_again
):
    stored(tmp_path / "b", B)
    attempts = []

    def fail(operation, key):
        if key.startswith("c/"):
            attempts.append(key)
            raise error

    with raises(OSError, f"^b: reading {tmp_path / 'b'} failed: .*{error.args[-1]}"):
        dcgemm.gemm(A, failing(tmp_path / "b", fail), out)
    assert (len(attempts) > 1) == tried_again
    assert_does_not_open(out)
    assert_product(dcgemm.gemm(A, tmp_path / "b", out), A, B)


def test_a_lasting_failure_to_write_names_the_cause_and_can_be_resumed(job, out, hurried):
    def fail(path):
        raise OSError(errno.ESTALE, "Stale file handle")

    with before_writes(CHUNK, fail, after=8), raises(OSError, f"^out: writing {out} .*Stale file handle"):
        job.gemm(out)
    job.check(result := job.gemm(out))
    assert_partly_resumed(result)


@pytest.fixture
def small_disk(tmp_path):
    """A real file system, and a function that sets its size."""

    def mount(options):
        return subprocess.run(["mount", "-t", "tmpfs", "-o", options, "tmpfs", disk], capture_output=True)

    (disk := tmp_path / "disk").mkdir()
    if not shutil.which("mount") or mount("size=8m").returncode:
        pytest.skip("this user cannot mount a file system")
    yield disk, lambda size: mount(f"remount,size={size}").check_returncode()
    subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_full_disk_is_named_and_the_run_resumes_when_there_is_room(job, small_disk):
    disk, resize = small_disk
    resize("1500k")
    for _ in range(2):
        with raises(OSError, "^out: .*No space left on device"):
            job.gemm(disk / "out")
        assert_does_not_open(disk / "out")
    resize("3m")
    job.check(result := job.gemm(disk / "out"))
    assert_partly_resumed(result)


def test_a_disk_that_fills_during_an_update_leaves_the_old_values(job, small_disk):
    disk, resize = small_disk
    stored(out := disk / "out", c := random((512, 512)), chunks=(128, 128), compressors=None)
    resize("3m")
    with raises(OSError, "^out: .*No space left on device"):
        job.gemm(out, c=out, beta=1)
    assert_same_bits(values_at(out), c)
    resize("5m")
    job.check(job.gemm(out, c=out, beta=1), c=c, beta=1)


# Workers


@pytest.fixture(scope="module")
def pair():
    with started(2) as client:
        yield client


@pytest.fixture(scope="module")
def tall(tmp_path_factory):
    """More patches than two workers take at once."""
    return Patches(tmp_path_factory.mktemp("tall"), rows=1536)


@pytest.fixture(scope="module")
def calm(tall, pair, tmp_path_factory):
    result = tall.gemm(tmp_path_factory.mktemp("calm") / "out", client=pair)
    tall.check(result)
    return result


@contextlib.contextmanager
def paused(client, address, process):
    def set_status(status, dask_worker):
        dask_worker.memory_manager.memory_pause_fraction = False  # or its monitor would resume it
        dask_worker.status = status

    client.run(set_status, Status.paused, workers=[address])
    try:
        yield
    finally:
        client.run(set_status, Status.running, workers=[address])


@contextlib.contextmanager
def frozen(client, address, process):
    process.suspend()
    try:
        wait_until(lambda: process.status() == psutil.STATUS_STOPPED)
        yield
    finally:
        process.resume()


@pytest.mark.parametrize("stalled", [paused, frozen])
def test_a_worker_that_stalls_for_good_with_work_in_hand_is_done_without(
    tall, pair, calm, tmp_path, out, monkeypatch, stalled
):
    monkeypatch.setattr("dcgemm.runtime.dask.health._WORKER_PATIENCE", 0.5)
    hold, (address, process) = Hold(tmp_path / "hold", CHUNK), min(pair.run(os.getpid).items())
    with (
        held_in_background(hold, lambda: tall.gemm(out, client=pair), pair, workers=2) as running,
        stalled(pair, address, psutil.Process(process)),
    ):
        hold.open_up()
        assert_same_bits(running.result(timeout=120), calm)
        finished = snapshot(out)
    wait_until(lambda: holds_nothing(pair))
    assert snapshot(out) == finished
    assert tall.gemm(out, client=pair).report.tasks == 0  # nor were the same bytes written again


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda stop: stop.name)
def test_a_client_that_is_stopped_leaves_nothing_on_the_cluster_and_can_resume(
    tall, pair, calm, tmp_path, out, stop
):
    hold = Hold(tmp_path / "hold", RECORD, after=1)
    pair.run(hold.install)
    with held_process(hold, tall.command(out, "--scheduler", pair.scheduler.address)) as process:
        assert not holds_nothing(pair)
        process.send_signal(stop)
        errors = process.communicate(timeout=60)[1]  # though its workers' writes are still stuck
    if stop != signal.SIGKILL:
        assert (process.returncode, messages(errors)) == (128 + stop, ["dcgemm: interrupted"])
        assert not (out / ".dcgemm/lease").exists()  # so another host need not wait
    wait_until(lambda: holds_nothing(pair))
    assert_does_not_open(out)
    assert_same_bits(result := tall.gemm(out, client=pair), calm)
    assert_partly_resumed(result)


def test_a_damaged_chunk_on_a_cluster_is_named_and_leaves_nothing_there(pair, tmp_path, out):
    damaged = Patches(tmp_path)
    (damaged.a / "c/7/0").write_bytes(b"cut")
    with raises(ValueError, f"^a: chunk c/7/0 of {damaged.a} is damaged"):
        damaged.gemm(out, client=pair)
    assert_does_not_open(out)
    wait_until(lambda: holds_nothing(pair))


class Private(WrapperStore):
    """Other processes find another folder under its name, as on a node's own disk."""

    def __init__(self, path, theirs):
        super().__init__(LocalStore(path))
        self.theirs = theirs

    def __reduce__(self):
        return WrapperStore, (LocalStore(self.theirs),)


def test_an_output_that_workers_cannot_see_is_an_error(job, pair, tmp_path, out):
    stored(out, random((512, 512)), chunks=(128, 128), compressors=None)
    shutil.copytree(out, theirs := tmp_path / "theirs")
    before = snapshot(theirs)
    with raises(OSError, "^out: .*as worker .* sees it"):
        job.gemm(zarr.open_array(Private(out, theirs)), client=pair)
    assert snapshot(theirs) == before


def test_an_update_resumes_on_other_workers(job, pair, tmp_path, out):
    stored(out, c := random((512, 512)), chunks=(128, 128), compressors=None)

    def refuse(path):
        raise PermissionError("cut off")

    with before_writes(RECORD, refuse, after=2), raises(OSError, "cut off"):
        job.gemm(out, c=out, beta=1)
    job.check(result := job.gemm(out, c=out, beta=1, client=pair, memory="32MiB"), c=c, beta=1)
    assert_partly_resumed(result)


def test_a_worker_without_this_version_of_dcgemm_is_named(job, out):
    with started(1, fresh=True) as client:
        [address] = client.nthreads()
        client.run(lambda: sys.modules.update(dcgemm=None))
        with raises(ConnectionError, f"worker {address} cannot run dcgemm .*No module named.*Install"):
            job.gemm(out, client=client)
        client.run(lambda: sys.modules.pop("dcgemm"))
        client.run(lambda: setattr(importlib.import_module("dcgemm.version"), "__version__", "0.0.1"))
        with raises(ConnectionError, f"worker {address} cannot run dcgemm .*it has version 0.0.1"):
            job.gemm(out, client=client)
    assert not out.exists()


# Schedulers


@contextlib.contextmanager
def dask_process(role, *arguments):
    loopback = "--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"
    command = [sys.executable, "-m", f"distributed.cli.dask_{role}", *loopback, *arguments]
    with subprocess.Popen(command, cwd=Path(__file__).parents[2]) as process:
        try:
            yield process
        finally:
            process.kill()


def test_a_scheduler_that_freezes_or_dies_is_named_and_the_run_resumes(job, tmp_path, out, monkeypatch):
    file, hold = tmp_path / "scheduler.json", Hold(tmp_path / "hold", RECORD, after=2)
    with (
        dask_process("scheduler", "--port", "0", "--scheduler-file", file) as scheduler,
        dask_process("worker", "--no-nanny", "--nthreads", "1", "--scheduler-file", file),
        Client(scheduler_file=file, set_as_default=False) as client,
    ):
        address = json.loads(file.read_text())["address"]
        client.wait_for_workers(1)
        with (
            held_in_background(hold, lambda: job.gemm(out, client=client), client) as running,
            monkeypatch.context() as impatient,
        ):
            impatient.setattr("dcgemm.runtime.dask.health._SCHEDULER_PATIENCE", 1)
            with (
                frozen(client, address, psutil.Process(scheduler.pid)),
                raises(ConnectionError, f"lost the scheduler at {address}: it has not answered"),
            ):
                running.result(timeout=60)

        hold = Hold(tmp_path / "hold again", RECORD, after=1)
        with held_in_background(hold, lambda: job.gemm(out, client=address), client) as running:
            client.close()
            scheduler.kill()
            with raises(ConnectionError, f"lost the scheduler at {address}"):
                running.result(timeout=60)
    assert_does_not_open(out)
    job.check(result := job.gemm(out))
    assert_partly_resumed(result)


def test_a_scheduler_that_accepts_a_connection_and_says_nothing_is_named():
    with socket.create_server(("127.0.0.1", 0)) as silent, raises(ConnectionError, "cannot reach the sched"):
        dcgemm.gemm([[1]], [[1]], client=f"tcp://127.0.0.1:{silent.getsockname()[1]}", timeout=1)
