"""Whole jobs on a real GPU, through the public interface."""

import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import zarr
from distributed import Client, LocalCluster

import dcgemm
from dcgemm.backends.cuda.backend import DeviceSpace
from dcgemm.backends.cuda.gpu import find_gpu
from dcgemm.runtime.workers.pool import Pool
from tests.gpus import gpu
from tests.oracle import TYPES, assert_product, raises, random, stored

MiB = 1 << 20
BYTE = np.dtype(np.uint8)


@pytest.fixture(autouse=True)
def _needs_a_gpu():
    gpu()


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Two stored 6144² matrices, and their product in complex128."""
    gpu(with_kernels=True)
    folder, (a, b) = tmp_path_factory.mktemp("large"), (random((6144, 6144), seed=seed) for seed in (1, 2))
    for name, values in (("a", a), ("b", b)):
        stored(folder / name, values, chunks=(1024, 1024), compressors=None)
    return str(folder / "a"), str(folder / "b"), a.astype(complex) @ b.astype(complex)


def error(result, exact):
    return np.linalg.norm(np.asarray(result[...]) - exact) / np.linalg.norm(exact)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(("op_a", "op_b"), ["NN", "CT", "TC"])
def test_types_ops_and_scalars(tmp_path, dtype, op_a, op_b):
    a, b, c = (random((3, 150, 150), dtype, seed) for seed in range(3))
    given = {"alpha": 0.5, "beta": -2, "op_a": op_a, "op_b": op_b}
    operand = stored(tmp_path / "a", a, chunks=(2, 40, 70))
    result = dcgemm.gemm(operand, b[0], tmp_path / "out", c=c, chunks=(2, 64, 64), device="cuda", **given)
    assert result.report.device == "cuda"
    assert result.report.device_seconds > 0
    assert_product(result, a, b[0], c=c, **given)


@pytest.mark.parametrize(
    ("a_shape", "b_shape"), [((5,), (5,)), ((3, 0), (0, 2)), ((0, 4), (4, 2)), ((9, 300_000), (300_000,))]
)
def test_vectors_and_empty_sums(a_shape, b_shape):
    a, b = random(a_shape, seed=1), random(b_shape, seed=2)
    assert_product(dcgemm.gemm(a, b, device="cuda"), a, b)


def test_a_large_product_takes_the_tensor_cores_and_passes_its_check(large):
    a, b, exact = large
    result = dcgemm.gemm(a, b, device="cuda", verify=True)
    assert "split fp16" in result.plan.to_dict()["kernel"]
    assert not result.report.fallback_blocks
    assert error(result.array, exact) < 4e-7  # cuBLAS gives 2e-6


def test_3m_in_double_precision_passes_its_check(large):
    a, b, exact = large
    result = dcgemm.gemm(
        a, b, device="cuda", method="3m", dtype="complex128", device_memory="1GiB", verify=True
    )
    assert result.plan.to_dict()["kernel"].startswith("3M in cuBLAS")
    assert error(result.array, exact) < 1e-14


def test_the_report_counts_the_blocks_that_fell_back(large):
    a, b, exact = large
    spoilt = zarr.open_array(a, mode="r")[...]
    spoilt[5, 7] = np.nan
    result = dcgemm.gemm(spoilt, b, device="cuda")
    assert 0 < result.report.fallback_blocks < result.report.blocks
    assert "fell back to a slower kernel" in str(result.report)
    assert np.isnan(result.array[5]).all()
    assert error(np.delete(result.array, 5, 0), np.delete(exact, 5, 0)) < 3e-6


def test_verify_knows_of_fast_precision(large, tmp_path):
    a, b, exact = large
    out = tmp_path / "out"
    result = dcgemm.gemm(a, b, out, device="cuda", precision="fast", verify=True)
    assert 1e-4 < error(result.array, exact) < 4e-4
    assert dcgemm.verify(a, b, out, precision="fast").ok
    with raises(FileExistsError, match="precision"):
        dcgemm.gemm(a, b, out, device="cuda")


@pytest.mark.parametrize("precision", ["full", "fast"])
@pytest.mark.parametrize(("size", "depth"), [(600, 60_000), (2048, 16_384)])
def test_verify_raises_no_false_alarm_on_constant_data(size, depth, precision):
    """Its roundings all go one way, and a GPU adds long runs of K in sequence."""
    a, b = np.full((size, depth), 0.1 + 0.3j, np.complex64), np.full((depth, size), 0.7 - 0.9j, np.complex64)
    assert dcgemm.gemm(a, b, device="cuda", precision=precision, verify=True).report.verification["ok"]


def test_the_device_budget_is_kept(large):
    a, b, exact = large
    call = partial(dcgemm.gemm, a, b, device="cuda", device_memory="400MiB")
    call()  # the same call, since cuBLAS loads each of its kernels on first use
    time.sleep(0.5)  # until the worker has dropped its buffers
    before = least = find_gpu().free
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(call)
        while not running.done():
            least = min(least, find_gpu().free)
            time.sleep(0.05)  # the query holds the GIL
    assert 100 * MiB < before - least <= running.result().plan.to_dict()["peak_device_memory"] <= 400 * MiB
    assert error(running.result().array, exact) < 2e-6
    time.sleep(0.5)
    assert before - find_gpu().free < 8 * MiB  # a further stream may have been made


def test_jobs_may_share_the_gpu(large):
    a, b, exact = large
    with ThreadPoolExecutor(3) as pool:
        results = list(
            pool.map(lambda _: dcgemm.gemm(a, b, device="cuda", device_memory="2GiB").array, range(3))
        )
    assert error(results[0], exact) < 2e-6
    np.testing.assert_equal(results[1:], [results[0]] * 2)


def test_a_pool_reuses_device_memory_only_when_no_view_is_left():
    pool = Pool(8 * MiB, DeviceSpace())
    view = pool.allocate((4, MiB), BYTE)[1:].mT
    address = view.data.ptr - MiB
    other = pool.allocate((4, MiB), BYTE)
    assert other.data.ptr != address
    del view
    assert pool.allocate((4, MiB), BYTE).data.ptr == address


def test_a_killed_run_resumes_to_the_same_bits(large, tmp_path):
    """The output's chunks do not nest with the blocks, so what is left may be parts of blocks."""
    a, b, exact = large
    out, options = (
        tmp_path / "out",
        {"device": "cuda", "device_memory": "300MiB", "threads": 2, "chunks": "700,700"},
    )
    flags = [word for name, value in options.items() for word in (f"--{name.replace('_', '-')}", str(value))]
    command = [sys.executable, "-m", "dcgemm", "gemm", a, b, str(out), "--json", *flags]
    undisturbed = dcgemm.gemm(a, b, tmp_path / "undisturbed", **options).array
    with subprocess.Popen(command) as run:
        while run.poll() is None and len(list(out.glob("c/*/*"))) < 0.4 * undisturbed.nchunks:
            time.sleep(0.005)
        run.kill()
    assert not (out / "zarr.json").exists()
    report = json.loads(subprocess.check_output(command))
    assert 0 < report["flops_resumed"] < report["flops"]
    assert report["device"] == "cuda"
    np.testing.assert_array_equal(zarr.open_array(out, mode="r")[...], undisturbed[...])
    assert error(undisturbed, exact) < 2e-6


def test_workers_with_one_thread_and_their_own_view_of_the_gpus(large, tmp_path):
    """As dask-cuda starts them. Here two share a GPU, and a third is shown none."""
    a, b, exact = large
    loopback = {"dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, memory_limit="4GiB", **loopback) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        spec = cluster.worker_spec[0]
        cluster.worker_spec["blind"] = {
            "cls": spec["cls"],
            "options": spec["options"] | {"env": {"CUDA_VISIBLE_DEVICES": ""}},
        }
        cluster.scale(3)
        client.wait_for_workers(3)
        result = dcgemm.gemm(a, b, tmp_path / "out", client=client, device="cuda", device_memory="1GiB")
        small = random((300, 200))
        assert_product(
            dcgemm.gemm(small, small, op_b="C", client=client, device="cuda"), small, small, op_b="C"
        )
    assert result.report.workers == 2
    assert error(result.array, exact) < 2e-6
