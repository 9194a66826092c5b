"""The GPU's arithmetic on awkward data, beside cuBLAS and against complex128."""

from collections import Counter

import numpy as np
import pytest

from dcgemm.backends.cuda import reducer
from dcgemm.backends.cuda.kernels import compiler, elements, halves, hemv, int8
from dcgemm.backends.cuda.routes import Route
from dcgemm.backends.model import Side
from dcgemm.core.samples import nibble_type, pair_type
from tests.backends.test_contract import multiply, pack, product, result_of, unpack
from tests.gpus import cuda
from tests.oracle import TYPES, assert_product, random

M, N, K = 1793, 1700, 1000  # enough tiles to fill an H100


def powers(shape, decades, seed):
    return 10 ** np.random.default_rng(seed).uniform(-decades, decades, shape)


def uniform(x):
    return np.random.default_rng(len(x)).random((*x.shape, 2)).view(complex)[..., 0]


def with_one(x, value):
    x = x.copy()
    x[7, 11] = value
    return x


HELD = {
    "normal": lambda a, b: (a, b),
    "uniform": lambda a, b: (uniform(a), uniform(b)),
    "a large mean": lambda a, b: (a + 100, b + 100j),
    "real": lambda a, b: (a.real, b.real),
    "huge and tiny": lambda a, b: (1e30 * a, 1e-30 * b),
    "near overflow": lambda a, b: (5e37 * a, 1e-3 * b),
    "a tiny result": lambda a, b: (1e-30 * a, 1e-5 * b),
    "subnormal": lambda a, b: (1e-39 * a, 1e30 * b),
    "scaled rows and columns": lambda a, b: (a * powers((M, 1), 15, 1), b * powers((N, 1), 15, 2)),
    "rows of zeros": lambda a, b: (a * (np.arange(M) % 3 > 0)[:, None], with_one(b, 1e-20)),
    "a stray tiny element": lambda a, b: (with_one(a, 1e-20), b),
    "sparse integers": lambda a, b: (np.round(a / 4), np.round(b)),
}
NOT_HELD = {
    "scaled along K": lambda a, b: (a * powers(K, 8, 1), b / powers(K, 8, 1)),
    "a wide range in each row": lambda a, b: (a * powers(a.shape, 10, 1), b),
    "one spike": lambda a, b: (with_one(a, 1e12), b * (np.arange(K) != 11)),
    "a tiny element that is picked out": lambda a, b: (with_one(a, 1e-20), np.eye(N, K)),
}


def made(kind):
    return [x.astype(np.complex64) for x in kind(random((M, K), seed=1), random((N, K), seed=2))]


def errors(result, a, b):
    """Normwise, and in the worst row."""
    exact = a.astype(complex) @ b.astype(complex).T
    wrong, size = (np.linalg.norm(x, axis=1) for x in (result - exact, exact))
    return np.array([np.linalg.norm(wrong) / np.linalg.norm(size), max(wrong[size > 0] / size[size > 0])])


@pytest.mark.parametrize("kind", HELD)
def test_the_split_is_as_accurate_as_cublas(kind):
    backend, peer, counts = cuda("complex64", Route.SPLIT), cuda("complex64", Route.CUBLAS), Counter()
    a, b = made(HELD[kind])
    assert backend.model.suits_tensor_cores((M, N), K)
    result = product(backend, a, b, counts)
    assert not counts["fallbacks"]
    assert_product(result, a, b.T)
    assert (errors(result, a, b) <= errors(product(peer, a, b), a, b)).all()


@pytest.mark.parametrize("kind", HELD)
def test_the_split_holds_the_same_data_for_3m(kind):
    backend, counts = cuda("complex64", Route.SPLIT_3M, eager=True), Counter()
    a, b = made(HELD[kind])
    assert_product(product(backend, a, b, counts), a, b.T)
    assert not counts["fallbacks"]


@pytest.mark.parametrize(
    ("dtype", "route"),
    [("complex64", Route.SPLIT_3M), ("complex64", Route.CUBLAS_3M), ("complex128", Route.CUBLAS_3M)],
)
def test_3m_shows_in_a_tiny_imaginary_part(dtype, route):
    """Three real products lose it in their difference, and four would not."""
    a, b = (x.real + 1e-18j * x.imag for x in (random((600, 600), dtype, seed) for seed in (1, 2)))
    result, exact = product(cuda(dtype, route, eager=True), a, b), a.astype(complex) @ b.T
    assert_product(result[:9], a[:9], b.T)
    assert np.linalg.norm((result - exact).imag) > 0.5 * np.linalg.norm(exact.imag)


@pytest.mark.parametrize("route", [Route.SPLIT, Route.FAST])
@pytest.mark.parametrize("kind", NOT_HELD)
def test_what_the_split_cannot_hold_goes_to_cublas_and_is_counted(kind, route):
    backend, counts = cuda("complex64", route), Counter()
    a, b = made(NOT_HELD[kind])
    assert_product(product(backend, a, b, counts), a, b.T)
    assert_product(product(backend, b, a, counts), b, a.T)
    assert counts["fallbacks"] == 2


def test_a_bad_row_sends_only_its_own_blocks_to_cublas():
    backend = cuda("complex64", Route.SPLIT, eager=True)
    a, b = random((2, 300, 64), seed=1), random((1, 50, 64), seed=2)
    a[1, 200, 5] = np.nan
    packed_a, packed_b = pack(backend, Side.A, a), pack(backend, Side.B, b)
    fell_back = [
        multiply(backend, packed_a.part((range(matrix, matrix + 1), rows)), packed_b).fell_back
        for matrix in range(2)
        for rows in (range(128), range(128, 256), range(256, 300))
    ]
    assert fell_back == [False] * 4 + [True, False]


def test_a_sum_may_change_route_along_k():
    backend, counts, total = cuda("complex64", Route.SPLIT, eager=True), Counter(), None
    a, b = random((200, 300), seed=1), random((150, 300), seed=2)
    a[:, 100:200] *= powers(100, 8, 1).astype(np.float32) / 1e8
    for k in (slice(100), slice(100, 200), slice(200, None)):
        total = multiply(
            backend, pack(backend, Side.A, a[:, k]), pack(backend, Side.B, b[:, k]), total, counts
        )
    assert counts["fallbacks"] == 1
    assert_product(unpack(backend, total, result_of(a, b)), a, b.T)


def test_results_overflow_and_underflow_as_float32_does():
    backend = cuda("complex64", Route.SPLIT, eager=True)
    scales = np.array([2.0**-140, 2.0**-70, 1, 2.0**100], np.float32)
    a = np.repeat(scales[:, None], 4, axis=1).astype(np.complex64)
    with np.errstate(over="ignore"):
        expected = (4 * np.outer(scales.astype(float), scales)).astype(np.complex64)
    np.testing.assert_array_equal(product(backend, a, a), expected)


@pytest.mark.parametrize("kind", ["normal", "uniform", "a large mean", "scaled rows and columns"])
def test_fast_precision_keeps_its_stated_bound(kind):
    backend = cuda("complex64", Route.FAST)
    a, b = made(HELD[kind])
    result, wide_a, wide_b = product(backend, a, b), a.astype(complex), b.astype(complex)
    assert (abs(result - wide_a @ wide_b.T) <= 2**-10 * (abs(wide_a) @ abs(wide_b).T)).all()
    assert 1e-6 < errors(result, a, b)[0] < 4e-4


def test_blocks_larger_than_the_staging_buffer_arrive_whole():
    backend = cuda("float32", Route.CUBLAS)
    a, b = np.round(random((3, 900_001, 3), "float32")), np.round(random((1, 5, 3), "float32", seed=1))
    np.testing.assert_array_equal(product(backend, a, b), a @ b.mT)
    np.testing.assert_array_equal(product(backend, b, a.mT.copy().mT), b @ a.mT)


@pytest.mark.parametrize("route", [route for route in Route if route.on_tensor_cores])
@pytest.mark.parametrize("file", ["split.cu", "product.cu"])
def test_hoppers_sources_compile(file, route):
    pytest.importorskip("cupy", reason="needs CuPy, but no GPU")
    assert compiler.cubin(file, "90", **halves.constants(route)).startswith(b"\x7fELF")


@pytest.mark.parametrize("task", ["SAMPLES", "MAGNITUDES", "RESIDUES"])
@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_the_int8_sources_compile(dtype, task):
    pytest.importorskip("cupy", reason="needs CuPy, but no GPU")
    constants = int8.constants(np.dtype(dtype), task) | elements.sample_constants(np.dtype("int8"))
    for file in ("int8_product.cu", "turn.cu" if task == "SAMPLES" else "residues.cu"):
        assert compiler.cubin(file, "90", RANK=3, **constants).startswith(b"\x7fELF")


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("file", ["hemv.cu", "conjugate.cu", "reduce.cu"])
def test_the_other_sources_compile_for_the_oldest_gpu(file, dtype):
    pytest.importorskip("cupy", reason="needs CuPy, but no GPU")
    constants = hemv.constants(np.dtype(dtype)) | reducer.constants(np.dtype(dtype), np.dtype(dtype))
    assert compiler.cubin(file, "75", **constants).startswith(b"\x7fELF")


@pytest.mark.parametrize("sample", [nibble_type("ir", 8), pair_type(np.dtype("float16"))], ids=str)
@pytest.mark.parametrize("file", ["expand.cu", "planes.cu"])
def test_the_complex_sources_compile_for_the_oldest_gpu(file, sample):
    pytest.importorskip("cupy", reason="needs CuPy, but no GPU")
    constants = elements.sample_constants(sample) | compiler.number(np.dtype("complex64"))
    assert compiler.cubin(file, "75", RANK=3, **constants).startswith(b"\x7fELF")
