"""Each thing that can hold a job up is brought about, and the job's state names it."""

import asyncio
import contextlib
import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import psutil
import pytest
import zarr
from zarr.storage import LocalStore, WrapperStore

import dcgemm
from dcgemm.dashboard.logs import JobLog
from tests.clusters import started, wait_until
from tests.dashboard.test_monitor import reported
from tests.gpus import gpu
from tests.io.servers import s3_server
from tests.mishaps import CHUNK, Hold, Patches, before_writes, held_in_background
from tests.oracle import random, stored


@pytest.fixture
def report(tmp_path):
    return tmp_path / "run.html"


@pytest.fixture
def shown(monkeypatch):
    """All the states that running jobs have published."""
    states = []
    monkeypatch.setattr("dcgemm.dashboard.monitor._INTERVAL", 0.2)
    monkeypatch.setattr(JobLog, "progress", lambda _, job: states.append(job))
    return states


def sentence(job):
    return job["limit"]["sentence"] if job["limit"] else ""


def wait_for(shown, words, out=None):
    wait_until(lambda: any(words in sentence(job) and (not out or job["out"] == str(out)) for job in shown))


def assert_agrees(job, figures):
    same = "flops", "bytes_read", "bytes_written", "blocks", "tasks", "workers", "occupancy", "seconds"
    assert {key: job[key] for key in same} == {key: getattr(figures, key) for key in same}


class SlowStore(WrapperStore):
    async def get(self, *arguments, **keywords):
        await asyncio.sleep(0.2)
        return await super().get(*arguments, **keywords)


def slow(path):
    return zarr.open_array(SlowStore(LocalStore(path, read_only=True)), mode="r")


def test_a_slow_store(tmp_path, report):
    stored(tmp_path / "a", random((64, 64)))
    dcgemm.herk(np.ones((1, 1), "complex64"))  # or compiling could take longer
    dcgemm.gemm(a := slow(tmp_path / "a"), a, report=report, threads=2)
    job = reported(report)
    assert "faster store" in sentence(job)
    assert 0 < 100 * job["flops_per_second"] < job["peak_flops_per_second"]
    assert 100 * job["bytes_read_per_second"] < job["bytes_needed_per_second"]


def test_a_heavy_codec(tmp_path, report):
    a = stored(
        tmp_path / "a", random((512, 512)), chunks=(256, 512), zarr_format=2, compressors={"id": "bz2"}
    )
    for _ in range(2):  # the first may compile
        dcgemm.gemm(a, random((512, 1)), report=report, threads=1)
    assert reported(report)["limit"]["cause"] == "storage"
    assert any(
        text.startswith("With no codec it would run")
        for text in dcgemm.gemm(a, a[:, :1], dry_run=True).plan.advice()
    )


def test_a_streamed_product_tells_its_reading_from_its_arithmetic(tmp_path, report):
    shares = []
    for name, codec in ("plain", None), ("heavy", {"id": "zlib"}):
        a = stored(
            tmp_path / name, random((2048, 2048), "f4"), chunks=(512, 2048), zarr_format=2, compressors=codec
        )
        for _ in range(2):  # the first may compile
            dcgemm.gemm(a, random((2048, 64), "f4"), report=report, threads=1, device="cpu")
        found = re.search(r"take (\d+)% of the work", sentence(reported(report)))
        shares.append(int(found[1]) if found else 0)
    assert (
        "streamed" in dcgemm.gemm(tmp_path / "plain", random((2048, 64), "f4"), dry_run=True).plan.kernel_name
    )
    assert shares[0] < shares[1] < 100


def test_the_planner_says_what_more_memory_and_other_chunks_would_give(tmp_path):
    a = zarr.create_array(
        tmp_path / "a", shape=(16384,) * 2, chunks=(16, 16384), dtype="c8", compressors=None
    )
    plans = [
        dcgemm.gemm(a, a, tmp_path / "c", memory=n << 20, threads=2, dry_run=True).plan for n in (128, 512)
    ]
    less = plans[0].to_dict()["bytes_read"] / plans[1].to_dict()["bytes_read"]
    memory, chunks = plans[0].advice()
    assert float(memory.removeprefix("With memory=512MiB it would read ").split("×")[0]) == pytest.approx(
        less, rel=0.3
    )
    assert chunks.startswith("With operands in chunks of 1024 × 1024 it would read")


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="this system cannot pin a process")
def test_a_busy_machine_and_a_first_run_that_compiles(tmp_path, report):
    script = f"""
import os; os.sched_setaffinity(0, {{min(os.sched_getaffinity(0))}})
import json, subprocess, sys, numpy, dcgemm, dcgemm.dashboard.logs as logs
logs.JobLog.progress = lambda _, job: print(json.dumps(job["limit"]))
dcgemm.gemm(x := numpy.ones((64, 64), "c8"), x, threads=1, report={str(tmp_path / "first.html")!r})
rivals = [subprocess.Popen([sys.executable, "-c", "while 1: pass"]) for _ in range(2)]
try:
    dcgemm.gemm(x := numpy.ones((1536, 1536), "c8"), x, threads=1, report={str(report)!r})
finally:
    for rival in rivals:
        rival.kill()
"""
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    limits = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True).split("\n")
    assert "the kernels are being built" in next(limit for limit in limits if limit != "null")
    assert reported(tmp_path / "first.html")["limit"]["cause"] == "compiling"
    assert "what else runs there" in sentence(reported(report))


def test_a_task_counts_before_it_ends(shown, out):
    def spin(x):
        while not any(job["stream_seconds"].get("map", 0) > 0.3 for job in shown):
            assert time.thread_time() < limit
        return x

    limit = time.process_time() + 30
    with dcgemm.job(out, threads=1) as job:
        job.map(spin, np.ones(3), "same", shape=(3,), dtype=float)
    assert not any(job["tasks"] for job in shown[:2])


def test_a_check_has_its_own_progress(job, shown, out):
    dcgemm.gemm(slow(job.a), job.b, out, verify=True, memory="12MiB", threads=1)
    progress = [state["check_progress"] for state in shown if state["phase"] == "verify"]
    assert progress == sorted(progress)
    assert any(0 < share < 0.9 for share in progress)


def test_no_workers(job, shown, out):
    with started(0) as client, ThreadPoolExecutor(1) as pool:
        running = pool.submit(job.gemm, out, client=client)
        try:
            wait_for(shown, "Limited by the workers: none is there")
        finally:
            client.cluster.scale(1)
        job.check(running.result())


def test_tiny_tasks(tmp_path, report):
    with started(1) as client:
        a = stored(tmp_path / "a", random((256, 8)), chunks=(8, 8), compressors=None)
        dcgemm.gemm(a, a[:8], client=client)  # which loads the kernels
        small = mock.patch(
            "dcgemm.algorithms.product.plan.search.Search.best", lambda search: search.smallest()
        )
        with small:
            dcgemm.gemm(
                a, stored(tmp_path / "b", a[:8]), tmp_path / "c", chunks=8, client=client, report=report
            )
    assert "Limited by the scheduler" in sentence(reported(report))


@pytest.mark.parametrize(
    ("memory", "words"), [("8MiB", "it shares the workers"), ("700MiB", "has the workers' memory")]
)
def test_a_second_job(job, shown, tmp_path, memory, words):
    large = zarr.create_array(tmp_path / "large", shape=(64, 2**19), chunks=(64, 2**18), dtype="c8")
    with started(1, "1.5GiB") as client, ThreadPoolExecutor(1) as pool:

        def call(name):
            if memory == "8MiB":
                return job.gemm(tmp_path / name, client=client)
            return dcgemm.herk(large, tmp_path / name, client=client, memory=memory)

        with held_in_background(Hold(tmp_path / "hold", CHUNK), lambda: call("first"), client):
            second = pool.submit(call, "second")
            wait_for(shown, words, tmp_path / "second")
        second.result()


def test_frozen_workers_and_then_a_lost_one(shown, tmp_path, out, report):
    job, hold = Patches(tmp_path, rows=2048), Hold(tmp_path / "hold", CHUNK, after=6)
    with started(2) as client:
        with held_in_background(
            hold, lambda: job.gemm(out, client=client, report=report), client, 2
        ) as running:
            workers = [psutil.Process(pid) for pid in hold.processes()]
            wait_for(shown, "Limited by storage")
            with contextlib.ExitStack() as frozen:
                for worker in workers:
                    worker.suspend()
                    frozen.callback(worker.resume)
                wait_for(shown, "none has been heard from")
            workers[0].kill()
        job.check(result := running.result())
    assert reported(report)["work_retries"]
    assert_agrees(reported(report), result.report)


def test_a_slow_worker_is_named(tmp_path, out, report):
    def slow_down():
        os.replace = before_writes(CHUNK, lambda _: time.sleep(0.3)).new

    job = Patches(tmp_path, rows=2048)
    with started(2) as client:
        job.gemm(tmp_path / "first", client=client)  # which loads the kernels
        client.run(slow_down, workers=[slowest := min(client.nthreads())])
        job.gemm(out, client=client, report=report)
    assert f"({slowest}) works at" in reported(report)["advice"][0]


def test_the_figures_of_a_job_on_s3(job, report):
    with s3_server("moto") as s3:
        result = s3.gemm(job.a, job.b, out := f"{s3.new_bucket()}/out", report=report)
    assert_agrees(shown := reported(report), result.report)
    assert (shown["out"], shown["bytes_written"]) == (out, result.array.nbytes)


def test_the_figures_of_a_job_on_a_gpu(out, report):
    gpu()
    for _ in range(2):  # the first compiles
        result = dcgemm.gemm(a := random((4096, 4096)), a, out, device="cuda", overwrite=True, report=report)
    assert_agrees(job := reported(report), result.report)
    assert (
        job["flops_per_second"]
        < result.report.flops / result.report.device_seconds
        < 1.5 * job["peak_flops_per_second"]
    )
    assert job["detail"]["workers"][0]["occupancy"] == pytest.approx(job["occupancy"], abs=0.05)
