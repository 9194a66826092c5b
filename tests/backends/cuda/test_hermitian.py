"""Hermitian and symmetric products on a real GPU."""

import itertools
from functools import partial

import numpy as np
import pytest

import dcgemm
from dcgemm.backends.cuda import hemv
from dcgemm.backends.cuda.kernels import cublas
from dcgemm.backends.cuda.routes import Route
from dcgemm.backends.model import Side
from tests.api import test_hemm, test_herk
from tests.api.test_hemm import check, one_triangle
from tests.api.test_herk import assert_herk
from tests.backends.test_contract import multiply, operands, pack, result_of, unpack
from tests.clusters import started
from tests.gpus import cuda, gpu, has_gpu, on_the_gpu  # noqa: F401
from tests.mishaps import assert_partly_resumed, assert_same_bits, cut_off
from tests.oracle import TYPES, assert_product, mirrored, random, stored
from tests.project.test_docs import tables

large = test_hemm.large
pytestmark = pytest.mark.skipif(not has_gpu(), reason="needs a GPU")  # before `large` is made

test_the_blas_sweep_of_herk = test_herk.test_the_reference_blas_sweep
test_the_blas_sweep_of_hemm = test_hemm.test_the_reference_blas_sweep
test_batches_are_read_once = test_herk.test_batches_are_read_once
test_nan_reaches_one_row_and_one_column = test_herk.test_nan_reaches_one_row_and_one_column
test_a_covariance_is_updated_in_place_once = test_herk.test_a_covariance_is_updated_in_place_once
test_a_pass_redoes_a_torn_chunk_of_its_output = test_hemm.test_a_pass_redoes_a_torn_chunk_of_its_output
test_cg_reads_a_matrix_that_fits_only_once = test_hemm.test_cg_reads_a_matrix_that_fits_only_once


@pytest.mark.parametrize("route", Route)
@pytest.mark.parametrize("diagonal", [-300, -1, 0, 1, 130])
def test_what_lies_well_above_the_diagonal_is_skipped(route, diagonal, monkeypatch):
    monkeypatch.setattr(cublas, "_LEAST_BAND", 1)
    backend = cuda("complex64", route, eager=True)
    a, b = operands(backend, (2, 500, 5), (1, 600, 5), coarse=True)
    total = multiply(backend, pack(backend, Side.A, a), pack(backend, Side.B, b), diagonal=diagonal)
    result = unpack(backend, total, result_of(a, b))
    np.testing.assert_array_equal(np.tril(result, diagonal), np.tril(a @ b.mT, diagonal))
    assert np.isnan(result[:, ~np.tri(500, 600, diagonal + 254, bool)]).all()


@pytest.mark.parametrize(
    ("dtype", "method", "op", "uplo"),
    [("complex64", "4m", "N", "full"), ("complex64", "3m", "C", "L"), ("float64", "4m", "T", "U")],
)
def test_a_large_herk_passes_its_check(dtype, method, op, uplo):
    a = random((4100, 4100), dtype)
    result = dcgemm.herk(a, op=op, uplo=uplo, method=method, verify=True)
    if dtype == "complex64" and gpu().has_kernels:
        assert result.plan.to_dict()["kernel"].startswith(f"{method.upper()} in split")
    left = {"N": a, "T": a.T, "C": a.conj().T}[op]
    assert_product(mirrored(result.array, uplo != "U")[::97], left[::97], left, op_b="C")


def test_herk_keeps_a_subnormal_imaginary_part():
    a = np.array([[1e30], [1e-40j]], "complex64")
    assert dcgemm.herk(a[::-1], uplo="L").array[1, 0] == pytest.approx(-1e-10j, rel=1e-4)


def test_a_herk_that_is_cut_off_resumes_to_the_same_bits(tmp_path):
    a = random((2, 2500, 200))
    call = partial(dcgemm.herk, stored(tmp_path / "a", a, chunks=(1, 100, 64)), chunks=(1, 256, 256))
    with cut_off(after=2):
        call(tmp_path / "out", device_memory="64MiB")
    assert_partly_resumed(resumed := call(tmp_path / "out", device_memory="64MiB", verify=True))
    assert_herk(resumed, a)
    assert_same_bits(resumed, call(tmp_path / "undisturbed", device_memory="64MiB"))


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("operation", ["hemm", "symm"])
def test_a_few_vectors_take_one_pass(tmp_path, operation, dtype):
    """Chunks with odd sides leave tiles that meet both the diagonal and a rim."""
    a = random((2, 1100, 1100), dtype)
    for number, (uplo, side) in enumerate(itertools.product("LU", "LR")):
        count, chunks = [(1, (1, 600, 600)), (3, (1, 301, 215)), (8, None), (2, (1, 1100, 1099))][number]
        triangle = one_triangle(a, uplo).astype(dtype)
        operand = stored(tmp_path / str(number), triangle, chunks=chunks) if chunks else triangle
        b = random((1100, count) if side == "L" else (count, 1100), dtype, seed=1)
        result = getattr(dcgemm, operation)(operand, b, uplo=uplo, side=side, alpha=2, verify=True)
        assert result.plan.to_dict()["kernel"].startswith("one pass on")
        assert result.report.device_seconds > 0
        check(operation, result, a, b, uplo, side, alpha=2)


@pytest.mark.parametrize("order", "CF")
def test_pieces_may_overflow_the_tray_and_have_another_type(order, monkeypatch):
    monkeypatch.setattr(hemv, "_LARGEST_PIECE", 20_000)
    a, x = np.asarray(20 * random((1200, 1200), "float32"), "int8", order), random((1200,), seed=1)
    check("hemm", dcgemm.hemm(a, x), a, x)


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_in_a_pass_nan_and_infinity_reach_only_the_elements_that_depend_on_them(poison):
    a, x = random((1030, 1030)), random((1030, 2), seed=1)
    a[1029, 3] = a[700, 699] = a[3, 900] = a.imag[5, 5] = x[77, 1] = poison
    spoilt = ~np.isfinite(dcgemm.hemm(a, x).array)
    assert list(np.flatnonzero(spoilt[:, 0])) == [3, 699, 700, 1029]
    assert spoilt[:, 1].all()


def test_a_pass_keeps_subnormal_sums():
    a, x = np.full((1024, 1024), 2.0**-145, "float32"), np.ones(1024, "float32")
    np.testing.assert_array_equal(dcgemm.symm(a, x).array, np.float32(2.0**-135))


def test_a_pass_that_is_cut_off_on_the_cores_resumes_on_the_gpu(tmp_path, large):
    path, a, x = large
    with cut_off(after=1):
        dcgemm.hemm(path, x, tmp_path / "out", threads=2, device="cpu")
    assert_partly_resumed(resumed := dcgemm.hemm(path, x, tmp_path / "out", threads=2))
    assert resumed.report.bytes_read < 0.55 * a.nbytes
    check("hemm", resumed, a, x)


def test_many_vectors_mirror_the_triangle(large):
    path, a, _ = large
    b = random((4096, 40), seed=1)
    check("symm", dcgemm.symm(path, b, missing="error", verify=True), a, b)


def test_worker_processes_share_a_pass_and_a_triangle(large):
    (path, a, x), wide = large, random((900, 200))
    with started(2) as client:
        check("hemm", dcgemm.hemm(path, x, client=client, device_memory="200MiB"), a, x)
        assert_herk(dcgemm.herk(wide, client=client), wide)


def test_the_benchmarks_run_at_a_small_size(tmp_path):
    suites = {"gpu-3m", "gpu-herk", "gpu-hemv"}
    assert tables(tmp_path, *suites, "--case=complex128") == suites
