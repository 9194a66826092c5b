"""Choosing a device and planning for a GPU. None is needed: the workers are told of one."""

import contextlib
import json
import sys
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import zarr

import dcgemm
from dcgemm.api.sizing import plan_sizes
from dcgemm.backends.cuda import gpu
from dcgemm.backends.cuda.gpu import H100, FoundGpu, Gpu
from dcgemm.backends.cuda.model import choose_route
from dcgemm.backends.cuda.routes import Route
from dcgemm.cli.main import main
from dcgemm.core.resources import Resources
from dcgemm.runtime.workers import info
from dcgemm.runtime.workers.info import GpuInfo, Workers, describe_worker
from tests.oracle import assert_product, raises, random

GiB = 1 << 30
COMPLEX64 = np.dtype("complex64")
A100 = Gpu(False, 108, 2, "NVIDIA A100")


@pytest.fixture
def an_h100(monkeypatch):
    monkeypatch.setattr(info, "find_gpu", lambda: FoundGpu(H100, b"1", 79 * GiB, 80 * GiB))


@pytest.fixture
def no_cupy(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)


@pytest.fixture
def plan(tmp_path):
    def plan(n, dtype=COMPLEX64, compressors="auto", **options):
        sizes = {"shape": (n, n), "chunks": (2048, 2048), "compressors": compressors}
        a = zarr.create_array(tmp_path / "a", dtype=dtype, overwrite=True, **sizes)
        options = {"threads": 16, "memory": "8GiB"} | options
        return dcgemm.gemm(a, a, tmp_path / "out", dry_run=True, **options).plan

    return plan


@pytest.mark.parametrize(
    ("shape", "depth", "route"),
    [
        ((8192, 8192), 8192, Route.SPLIT),
        ((64, 1024, 1024), 1024, Route.SPLIT),
        ((512, 512), 512, Route.CUBLAS),
        ((256, 256, 4096), 64, Route.SPLIT),
        ((8192, 8192), 32, Route.CUBLAS),
        ((700, 700), 200_000, Route.CUBLAS),
        ((6, 4_000_000), 512, Route.CUBLAS),
        ((1024, 128, 128), 8192, Route.CUBLAS),
        ((0, 8192), 8192, Route.CUBLAS),
    ],
)
def test_small_and_thin_products_go_to_cublas(shape, depth, route):
    assert choose_route(COMPLEX64, H100, shape, depth, fast=False) is route


@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize(("dtype", "gpu"), [("complex128", H100), ("float32", H100), ("complex64", A100)])
def test_other_types_and_other_gpus_go_to_cublas(dtype, gpu, fast):
    assert choose_route(np.dtype(dtype), gpu, (8192, 8192), 8192, fast) is Route.CUBLAS


@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize(
    ("dtype", "route"),
    [("complex64", Route.SPLIT_3M), ("complex128", Route.CUBLAS_3M), ("float32", Route.CUBLAS)],
)
def test_3m_has_routes_of_its_own_at_full_precision(dtype, route, fast):
    assert choose_route(np.dtype(dtype), H100, (8192, 8192), 8192, fast, "3m") is route


@pytest.mark.usefixtures("an_h100", "no_cupy")
class TestWithAnH100:
    def test_a_vector_takes_one_pass_within_both_budgets(self, tmp_path):
        a = zarr.create_array(tmp_path / "a", shape=(16384, 16384), chunks=(1024, 1024), dtype=COMPLEX64)
        options = {"device": "cuda", "threads": 16, "memory": "1GiB", "device_memory": "200MiB"}
        figures = dcgemm.hemm(a, np.ones(16384, COMPLEX64), dry_run=True, **options).plan.to_dict()
        assert (figures["device"], figures["kernel"]) == ("cuda", f"one pass on {H100.name}")
        assert figures["bytes_read"] < 0.55 * a.nbytes
        assert 100 << 20 < figures["peak_device_memory"] <= 200 << 20
        assert figures["peak_memory"] <= GiB

    def test_a_plan_names_its_device_and_both_budgets(self, plan):
        made = plan(32768, device="cuda")
        figures = made.to_dict()
        assert (figures["device"], figures["slots"], figures["device_memory"]) == ("cuda", 1, 60 * GiB)
        assert figures["kernel"] == "4M in split fp16 on NVIDIA H100 80GB HBM3"
        assert figures["bytes_read"] == figures["bytes_read_bound"]
        assert figures["peak_memory"] <= 8 * GiB < figures["peak_device_memory"] <= 60 * GiB
        assert "on the GPU" in repr(made)

    def test_auto_takes_residues_only_where_they_clearly_win(self, plan):
        def kernel(compressors, **options):
            made = plan(32768, "complex128", compressors, device="cuda", **options)
            return made.to_dict()["kernel"].split(" on ")[0]

        assert (kernel(None), kernel(None, method="4m")) == ("residues", "cuBLAS")
        # Decompressing sets the pace, so a faster product gains little.
        assert (kernel("auto"), kernel("auto", method="residues")) == ("cuBLAS", "residues")

    def test_fast_precision_is_opt_in(self, plan):
        assert plan(32768, device="cuda", precision="fast").to_dict()["kernel"].startswith("4M in fp16")

    @pytest.mark.parametrize("budget", [1, 8, 1000])
    def test_the_device_budget_bounds_the_plan_but_cannot_exceed_the_gpu(self, plan, budget):
        figures = plan(100_000, device="cuda", device_memory=budget * GiB).to_dict()
        assert min(budget, 79) * GiB / 2 < figures["peak_device_memory"] <= min(budget, 79) * GiB

    def test_a_long_job_keeps_the_gpu_busy(self, plan):
        assert plan(200_000, device="cuda", memory="32GiB").to_dict()["occupancy"] > 0.5

    def test_a_refusal_names_a_device_budget_that_works(self, plan):
        with raises(ValueError, match="device memory budget of 1.00 MiB") as refusal:
            plan(8192, device="cuda", device_memory="1MiB")
        least = str(refusal.value).split('device_memory="')[1].split('"')[0]
        assert plan(8192, device="cuda", device_memory=least).device == "cuda"

    def test_auto_takes_the_gpu_only_where_it_pays(self, plan):
        assert plan(32768).device == "cuda"
        assert plan(256).device == "cpu"
        assert plan(32768, device="cpu").device == "cpu"
        assert plan(32768, device_memory="1MiB").device == "cpu"


def test_a_short_job_never_wakes_the_gpu(monkeypatch):
    monkeypatch.setattr(info, "find_gpu", lambda: pytest.fail("the GPU was looked for"))
    a = random((50, 50))
    assert dcgemm.gemm(a, a).report.device == "cpu"


@pytest.mark.usefixtures("no_cupy")
class TestWithoutAGpu:
    def test_cuda_is_refused_before_anything_is_written(self, tmp_path):
        with raises(ValueError, match=r"no worker has a usable GPU.*CuPy.*dcgemm\[cuda\]"):
            dcgemm.gemm(np.ones((2, 2)), np.ones((2, 2)), tmp_path / "out", device="cuda")
        assert not (tmp_path / "out").exists()

    def test_the_command_exits_with_status_2(self, tmp_path, capsys):
        np.save(a := tmp_path / "a.npy", np.ones((2, 2)))
        assert main(["gemm", str(a), str(a), str(tmp_path / "out"), "--device", "cuda"]) == 2
        assert "no worker has a usable GPU" in capsys.readouterr().err

    def test_auto_takes_the_cores(self, plan):
        assert plan(32768).device == "cpu"

    def test_fast_precision_allows_a_coarser_result_but_does_not_demand_one(self):
        a = random((40, 40))
        assert_product(dcgemm.gemm(a, a, precision="fast"), a, a)


def test_workers_share_their_machines_cores_and_any_gpu_that_they_have_in_common():
    def worker(host, uuid):
        return replace(describe_worker(1), gpu=GpuInfo(H100, uuid, 80 * GiB, 78 * GiB, 0, host, 32))

    apart = Workers([worker("x", b"1"), worker("x", b"2"), worker("y", b"3")], None, None).gpu_resources
    assert (apart.slots, apart.device_memory) == ((16, 16, 16), 60 * GiB)
    together = [worker("x", b"1"), worker("x", b"1")]
    assert Workers(together, None, None).gpu_resources.device_memory == 30 * GiB
    assert Workers(together, None, 70 * GiB).gpu_resources.device_memory == 39 * GiB


def test_a_fast_result_is_not_taken_for_a_full_one(tmp_path):
    a = random((4, 4))
    dcgemm.gemm(a, a, tmp_path / "out", precision="fast")
    with raises(FileExistsError, match="precision"):
        dcgemm.gemm(a, a, tmp_path / "out")


def test_verify_allows_fp16_factors_only_if_told_of_them():
    a, b = random((300, 64), seed=1), random((64, 300), seed=2)
    coarse_a, coarse_b = (
        x.view("float32").astype("float16").astype("float32").view("complex64") for x in (a, b)
    )
    result = coarse_a @ coarse_b
    assert not dcgemm.verify(a, b, result).ok
    assert dcgemm.verify(a, b, result, precision="fast").ok
    result[7, 9] += 0.2 * (abs(a) @ abs(b))[7, 9]
    assert not dcgemm.verify(a, b, result, precision="fast").ok


def test_verify_allows_one_long_chain_of_sums_only_for_a_gpu():
    a, b = np.full((4, 200_000), 0.1, np.float32), np.ones((200_000, 4), np.float32)
    result = np.full((4, 4), np.cumsum(a[0])[-1])
    assert not dcgemm.verify(a, b, result).ok
    assert dcgemm.verify(a, b, result, device="cuda").ok


def test_the_plan_command_sizes_a_cluster_of_gpus(capsys):
    sizes = "--shape 100000 100000 100000 --workers 4 --threads 16 --memory 16GiB --device-memory 40GiB"
    assert main(["plan", *sizes.split(), "--json"]) == 0
    figures = json.loads(capsys.readouterr().out)
    assert (figures["device"], figures["slots"]) == ("cuda", 4)
    assert 0 < figures["peak_device_memory"] <= 40 * GiB


@pytest.mark.parametrize(("major", "minor", "usable"), [(6, 1, False), (7, 0, False), (7, 5, True)])
def test_a_gpu_that_cuda_has_dropped_is_not_usable(monkeypatch, major, minor, usable):
    cupy = mock.MagicMock()
    cupy.cuda.nvrtc.getSupportedArchs.return_value = 75, 80, 90
    cupy.cuda.Device(0).mem_info = GiB, GiB
    facts = {"major": major, "minor": minor, "name": b"Tesla", "multiProcessorCount": 80, "uuid": b""}
    cupy.cuda.runtime.getDeviceProperties.return_value = facts
    monkeypatch.setattr(gpu, "cupy", cupy)
    with contextlib.nullcontext() if usable else pytest.raises(gpu.NoGpuError, match=r"needs 7\.5 or more"):
        assert gpu.find_gpu().kind.name == "Tesla"


@pytest.mark.parametrize(("shape", "depth"), [((2**36, 1), 1), ((1, 1), 2**36), ((2**36, 1, 1), 1)])
def test_no_block_is_past_the_32_bit_sizes_of_cublas(shape, depth):
    tiling = plan_sizes(
        shape, depth, np.dtype("float32"), 2**14, Resources((4,), 2**44, False, 2**44), None
    ).tiling
    assert max(*tiling.pad, *tiling.block, tiling.depth) < 2**31
