"""The kernel protocol: one contract, which every back end keeps."""

import functools
import itertools
import math
import os
import pickle
import platform
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from dcgemm.backends.cpu.backend import CpuBackend
from dcgemm.backends.cpu.fused import FusedBackend
from dcgemm.backends.cpu.int8.units import PLAIN
from dcgemm.backends.cpu.target import AVX2, AVX512, NEON, SSE2, host_target
from dcgemm.backends.cpu.tile import Tile, choose_tile, planes_of, standard_tile
from dcgemm.backends.cuda.routes import Route
from dcgemm.backends.model import Side
from dcgemm.backends.protocol import Cancellation
from dcgemm.backends.reference import ReferenceBackend
from dcgemm.core.region import cells, index, shape_of, whole
from tests.backends.int8 import OfSamples, cuda_exact, cuda_residues, exact, residues
from tests.gpus import cuda
from tests.oracle import TYPES, assert_product, random

BYTE = np.dtype(np.uint8)


def cpu(dtype, target, tile=None, method="4m"):
    return CpuBackend(np.dtype(dtype), target, tile or standard_tile(target, np.dtype(dtype), method), method)


# LLVM splits vectors that are too wide for the host, so every tile runs everywhere.
BACKENDS = {
    **{f"reference-{dtype}": ReferenceBackend(np.dtype(dtype)) for dtype in TYPES},
    **{f"avx512-{dtype}": cpu(dtype, AVX512) for dtype in TYPES},
    "avx2-complex64": cpu("complex64", AVX2),
    "avx2-float64": cpu("float64", AVX2),
    "neon-complex64": cpu("complex64", NEON),
    "neon-complex128": cpu("complex128", NEON),
    "sse2-complex64": cpu("complex64", SSE2),
    "sse2-float32": cpu("float32", SSE2),
    "scalar-complex128": cpu("complex128", AVX512, Tile(1, 1, 1)),
    "thin-transposed-complex64": cpu("complex64", AVX512, Tile(1, 2, 16, transposed=True)),
    "transposed-float64": cpu("float64", AVX2, Tile(6, 2, 4, transposed=True)),
    "3m-complex64": cpu("complex64", host_target(), method="3m"),
    "3m-transposed-complex128": cpu("complex128", AVX512, Tile(6, 4, 8, transposed=True), "3m"),
}
for name in ("avx2-complex64", "transposed-float64", "3m-transposed-complex128"):
    early = BACKENDS[name]
    BACKENDS[f"late-{name}"] = FusedBackend.like(early, [early.dtype] * 2, depth=1)
BACKENDS |= {
    "residues-plain-complex64": residues("complex64", PLAIN),
    "residues-complex128": residues("complex128"),
    "residues-float32": residues("float32"),
    "int8-plain-complex64": OfSamples(exact("complex64", PLAIN)),
    "int8-complex128": OfSamples(exact("complex128")),
    "int8-float64": OfSamples(exact("float64")),
}

ON_A_GPU = {
    **{f"cuda-cublas-{dtype}": (dtype, Route.CUBLAS) for dtype in TYPES},
    "cuda-split": ("complex64", Route.SPLIT),
    "cuda-fast": ("complex64", Route.FAST),
    "cuda-split-3m": ("complex64", Route.SPLIT_3M),
    **{f"cuda-cublas-3m-{dtype}": (dtype, Route.CUBLAS_3M) for dtype in TYPES[2:]},
}
ON_INT8_TENSOR_CORES = {
    **{f"cuda-residues-{dtype}": functools.partial(cuda_residues, dtype) for dtype in TYPES},
    **{f"cuda-int8-{dtype}": lambda dtype=dtype: OfSamples(cuda_exact(dtype)) for dtype in TYPES[1::2]},
}


@pytest.fixture(params=[*BACKENDS, *ON_A_GPU, *ON_INT8_TENSOR_CORES])
def backend(request):
    if request.param in ON_INT8_TENSOR_CORES:
        return ON_INT8_TENSOR_CORES[request.param]()
    return BACKENDS.get(request.param) or cuda(*ON_A_GPU[request.param], eager=True)


def dirty(backend):
    """An `allocate` whose buffers hold NaN: a reused one may hold anything."""

    def allocate(shape, dtype):
        nbytes = math.prod(shape) * dtype.itemsize
        space = backend.space
        memory = space.view(space.reserve(nbytes), BYTE) if space else np.empty(nbytes, BYTE)
        memory.fill(0xFF)
        return memory.view(dtype).reshape(shape)

    return allocate


def pack(backend, side, values, grid=None, conjugate=False):
    regions = list(cells(whole(values.shape), grid or values.shape))
    pieces = ((region, values[index(region)]) for region in reversed(regions))
    return backend.pack(side, values.shape, pieces, conjugate, dirty(backend))


def multiply(backend, a, b, total=None, counts=None, **triangle):
    return backend.multiply(a, b, total, dirty(backend), Cancellation(), counts, **triangle)


def unpack(backend, total, region):
    values = np.full(shape_of(region), np.nan, backend.dtype)
    for part, piece in backend.unpack(total, region):
        values[index(part)] = piece
    return values


def result_of(a, b):
    return whole((*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-2]))


def product(backend, a, b, counts=None, **packing):
    """A·Bᵀ, since both operands are given as (*batch, free axis, K)."""
    packed = pack(backend, Side.A, a, **packing), pack(backend, Side.B, b, **packing)
    return unpack(backend, multiply(backend, *packed, counts=counts), result_of(a, b))


def operands(backend, a_shape, b_shape, coarse=False):
    """Coarse values multiply and add exactly.

    Some routes need them: cuBLAS orders its sums by a block's shape, and the fast one keeps 11 bits.
    """
    values = random(a_shape, backend.dtype, seed=1), random(b_shape, backend.dtype, seed=2)
    if isinstance(backend, OfSamples):
        return [np.round(4 * x) for x in values]
    coarse |= getattr(backend, "route", None) in (Route.CUBLAS, Route.CUBLAS_3M, Route.FAST)
    return [np.round(16 * x) / 16 if coarse else x for x in values]


def test_small_integers_give_exactly_what_the_reference_does(backend):
    rows, columns = backend.model.tile
    reference = ReferenceBackend(backend.dtype)
    for m, n, k in itertools.product(
        (1, rows, 2 * rows + 1), (1, columns, 2 * columns + 1), (1, 2, 3, 9, 64)
    ):
        a, b = (np.round(4 * x) for x in operands(backend, (m, k), (n, k)))
        np.testing.assert_array_equal(product(backend, a, b), product(reference, a, b), strict=True)


@pytest.mark.parametrize(("m", "n", "k"), [(13, 35, 256), (13, 35, 257), (7, 70, 1001), (9, 600, 300)])
def test_k_and_n_may_span_several_panels(backend, m, n, k):
    a, b = operands(backend, (m, k), (n, k))
    assert_product(product(backend, a, b), a, b.T)


@pytest.mark.parametrize("grid", [(1, 300), (70, 1), (5, 7), (33, 170)])
def test_pieces_may_start_anywhere(backend, grid):
    a, b = operands(backend, (37, 300), (70, 300))
    np.testing.assert_array_equal(product(backend, a, b, grid=grid), product(backend, a, b))


def misaligned(x):
    return np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape)


STORAGE = {
    "c order": np.ascontiguousarray,
    "fortran order": np.asfortranarray,
    "reversed": lambda x: x[::-1, ::-1].copy()[::-1, ::-1],
    "every other": lambda x: x.repeat(2, 0).repeat(3, 1)[::2, ::3],
    "broadcast": lambda x: np.broadcast_to(x[0, 0], x.shape),
    "misaligned and read-only": misaligned,
    "big-endian": lambda x: x.astype(x.dtype.newbyteorder(">"), order="F"),
    "int8": lambda x: (30 * x.real).astype(np.int8),
    "float16": lambda x: x.real.astype(np.float16),
    "bool": lambda x: x.real > 0,
}


@pytest.mark.parametrize("storage", STORAGE)
def test_pieces_may_have_any_strides_and_type_and_be_conjugated(backend, storage):
    a, b = map(STORAGE[storage], operands(backend, (37, 300), (270, 300)))
    plain_a, plain_b = (np.ascontiguousarray(x, backend.dtype) for x in (a, b))
    np.testing.assert_array_equal(product(backend, a, b), product(backend, plain_a, plain_b))
    np.testing.assert_array_equal(
        product(backend, a, b, conjugate=True), product(backend, plain_a.conj(), plain_b.conj())
    )


def test_a_piece_is_done_with_before_the_next_is_asked_for(backend):
    a, b = operands(backend, (8, 12), (5, 12))

    def through_one_buffer():
        buffer = np.empty((4, 3), backend.dtype)
        for region in cells(whole(a.shape), buffer.shape):
            buffer[...] = a[index(region)]
            yield region, buffer

    packed = backend.pack(Side.A, a.shape, through_one_buffer(), False, dirty(backend))
    total = multiply(backend, packed, pack(backend, Side.B, b))
    assert_product(unpack(backend, total, result_of(a, b)), a, b.T)


@pytest.mark.parametrize(
    ("a_batch", "b_batch"), [((3,), (3,)), ((1,), (4,)), ((2, 1), (1, 3)), ((2, 4, 3), (2, 1, 3))]
)
def test_batches_broadcast(backend, a_batch, b_batch):
    a, b = operands(backend, (*a_batch, 7, 20), (*b_batch, 9, 20))
    assert_product(product(backend, a, b, grid=(*[2] * len(a_batch), 5, 11)), a, b.mT)


def test_parts_multiply_like_the_whole(backend):
    rows, columns = backend.model.tile
    a, b = operands(backend, (3, 3 * rows + 1, 270), (3, 3 * columns + 1, 270))
    packed_a, packed_b, full = pack(backend, Side.A, a), pack(backend, Side.B, b), product(backend, a, b)
    for batch, down, across in cells(whole(full.shape), (2, 2 * rows, 2 * columns)):
        total = multiply(backend, packed_a.part((batch, down)), packed_b.part((batch, across)))
        expected = full[index((batch, down, across))]
        np.testing.assert_array_equal(unpack(backend, total, whole(expected.shape)), expected)


@pytest.mark.parametrize("grid", [(1, 2, 9, 20), (2, 3, 4, 20), (2, 2, 5, 7)])
def test_any_region_of_a_sum_can_be_unpacked(backend, grid):
    a, b = operands(backend, (2, 3, 9, 5), (2, 3, 20, 5))
    total, full = (
        multiply(backend, pack(backend, Side.A, a), pack(backend, Side.B, b)),
        product(backend, a, b),
    )
    for region in cells(whole(full.shape), grid):
        np.testing.assert_array_equal(unpack(backend, total, region), full[index(region)])


def test_a_sum_is_carried_on_without_changing_any_input(backend):
    a, b = operands(backend, (2, 13, 600), (1, 35, 600))
    before = a.copy(), b.copy()
    first, second = (
        (pack(backend, Side.A, a[..., k], conjugate=True), pack(backend, Side.B, b[..., k]))
        for k in (slice(290), slice(290, None))
    )
    inputs = (*second, multiply(backend, *first))
    pickled = pickle.dumps(inputs)
    result = unpack(backend, multiply(backend, *inputs), result_of(a, b))
    assert_product(result, a.conj(), b.mT)
    assert pickle.dumps(inputs) == pickled
    np.testing.assert_equal((a, b), before)


def test_elements_up_to_a_diagonal_are_those_of_the_whole_sum(backend):
    a, b = operands(backend, (2, 75, 260), (1, 140, 260))
    packed, region = (pack(backend, Side.A, a), pack(backend, Side.B, b)), result_of(a, b)
    full = unpack(backend, multiply(backend, *packed, multiply(backend, *packed)), region)
    for diagonal in (-1000, -74, -7, -1, 0, 1, 2, 27, 139, 1000):
        total = multiply(backend, *packed, multiply(backend, *packed, diagonal=diagonal), diagonal=diagonal)
        np.testing.assert_array_equal(
            np.tril(unpack(backend, total, region), diagonal), np.tril(full, diagonal)
        )


@pytest.mark.parametrize("name", ["avx2-complex64", "transposed-float64"])
@pytest.mark.parametrize("diagonal", [-9, 0, 3, 20])
def test_tiles_above_the_diagonal_are_skipped(name, diagonal):
    backend = BACKENDS[name]
    a, b = operands(backend, (48, 5), (48, 5))
    total = multiply(backend, pack(backend, Side.A, a), pack(backend, Side.B, b), diagonal=diagonal)
    untouched, needed = np.isnan(unpack(backend, total, result_of(a, b))), np.tri(48, k=diagonal)
    for tile in map(index, cells(result_of(a, b), backend.model.tile)):
        assert untouched[tile].all() != needed[tile].any()


@pytest.mark.parametrize("conjugate", [False, True])
@pytest.mark.parametrize("storage", ["c order", "fortran order", "big-endian"])
def test_one_pass_over_the_pieces_packs_both_sides(backend, storage, conjugate):
    a = STORAGE[storage](operands(backend, (3, 70, 300), (1,))[0])
    pieces = ((region, a[index(region)]) for region in cells(whole(a.shape), (2, 50, 170)))
    total = multiply(backend, *backend.pack_both(a.shape, pieces, conjugate, dirty(backend)))
    left = a.conj() if conjugate else a
    np.testing.assert_array_equal(
        unpack(backend, total, result_of(a, a)), product(backend, left, left.conj())
    )


def test_a_back_end_and_its_buffers_survive_pickling(backend):
    a, b = operands(backend, (13, 20), (35, 20))
    packed = pack(backend, Side.A, a), pack(backend, Side.B, b)
    copy, *inputs = pickle.loads(pickle.dumps((backend, *packed, multiply(backend, *packed))))
    assert copy == backend
    assert_product(unpack(copy, multiply(copy, *inputs), result_of(a, b)), a, b.T, alpha=2)


@pytest.mark.parametrize(("batch", "m", "n", "k"), [((), 1, 1, 1), ((), 12, 64, 256), ((2, 3), 7, 33, 515)])
def test_sizes_are_those_that_the_planner_is_told(backend, batch, m, n, k):
    a, b = operands(backend, (*batch, m, k), (*batch, n, k))
    packed_a, packed_b = pack(backend, Side.A, a), pack(backend, Side.B, b)
    assert packed_a.nbytes == backend.model.packed_bytes(Side.A, a.shape)
    assert packed_b.nbytes == backend.model.packed_bytes(Side.B, b.shape)
    assert multiply(backend, packed_a, packed_b).nbytes == backend.model.sum_bytes((*batch, m, n))


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_nan_and_infinity_reach_only_the_elements_that_depend_on_them(backend, poison):
    if isinstance(backend, OfSamples):
        pytest.skip("samples are finite")
    a, b = operands(backend, (2, 13, 259), (2, 35, 259), coarse=True)
    clean, dependent = product(backend, a, b), np.zeros((2, 13, 35), bool)
    a[0, 12, 258] = b[1, 3, 0] = poison
    b[0, 5, 258] = 0  # zero times infinity counts too
    dependent[0, 12, :] = dependent[1, :, 3] = True
    with np.errstate(invalid="ignore"):
        result = product(backend, a, b)
    np.testing.assert_array_equal(~np.isfinite(result), dependent)
    assert np.isnan(result[0, 12, 5])
    np.testing.assert_array_equal(result[1][~dependent[1]], clean[1][~dependent[1]])


def test_a_cancelled_product_leaves_its_inputs_usable(backend):
    a, b = operands(backend, (13, 300), (35, 300))
    packed = pack(backend, Side.A, a), pack(backend, Side.B, b)
    total, cancellation = multiply(backend, *packed), Cancellation()
    cancellation.set()
    backend.multiply(*packed, total, dirty(backend), cancellation)
    assert_product(unpack(backend, multiply(backend, *packed, total), result_of(a, b)), a, b.T, alpha=2)


def test_threads_may_share_packed_blocks(backend):
    a, b = operands(backend, (60, 300), (70, 300))
    packed = pack(backend, Side.A, a), pack(backend, Side.B, b)
    with ThreadPoolExecutor(4) as pool:
        totals = list(pool.map(lambda _: multiply(backend, *packed), range(8)))
    results = [unpack(backend, total, result_of(a, b)) for total in totals]
    np.testing.assert_equal(results, [product(backend, a, b)] * 8)


def test_a_product_releases_the_gil_and_can_be_cancelled_halfway():
    """Were the GIL held, this thread would not see the first element before the last was written."""
    backend, cancellation = BACKENDS["avx512-complex64"], Cancellation()
    ones = np.broadcast_to(np.complex64(1), (3072, 2048))
    packed, result = [pack(backend, side, ones) for side in Side], dirty(backend)((3072, 3072), backend.dtype)
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(backend.multiply, *packed, None, lambda *_: result, cancellation)
        while np.isnan(result[0, 0]) and not running.done():
            pass
        cancellation.set()
        running.result()
    assert not np.isnan(result[0, 0])
    assert np.isnan(result[-1, -1])


@pytest.mark.parametrize("target", [AVX512, AVX2, NEON, SSE2], ids=lambda target: target.name)
def test_chosen_tiles_fit_the_registers(target):
    sizes = (1, 5, 24, 4096)
    for dtype, m, n, method in itertools.product(map(np.dtype, TYPES), sizes, sizes, ("4m", "3m")):
        tile = choose_tile(target, dtype, 1000, m, n, 4096, method)
        assert tile.registers(planes_of(dtype, method)) <= target.registers
        assert tile.lanes * dtype.itemsize <= target.vector_bytes * planes_of(dtype)


@pytest.mark.parametrize("dtype", [*map(np.dtype, TYPES)], ids=str)
def test_only_complex_types_have_a_3m(dtype):
    four, three = (CpuBackend.for_shape(dtype, AVX2, 1, 2048, 2048, 2048, method) for method in ("4m", "3m"))
    if dtype.kind == "c":
        assert three.model.name == "3M on AVX2"
        assert three.model.flop_rate > four.model.flop_rate
    else:
        assert three == four


def test_3m_keeps_a_small_real_part_accurate_and_real_data_real():
    backend = BACKENDS["3m-complex64"]
    a, b = operands(backend, (13, 600), (35, 600))
    assert not product(backend, a.real, b.real).imag.any()
    a.imag *= 1e-6
    b.real *= 1e-6
    assert_product(product(backend, a, b).real, np.hstack([a.real, -a.imag]), np.hstack([b.real, b.imag]).T)


FRESH_PROCESS = """
from tests.backends.test_contract import assert_product, cpu, host_target, operands, product

backend = cpu("complex64", host_target())
a, b = operands(backend, (37, 300), (70, 300))
assert_product(product(backend, a, b), a, b.T)
print(backend.target.name)
"""


def target_of_a_fresh_process(script=FRESH_PROCESS, **environment):
    command, root = [sys.executable, "-c", script], Path(__file__).parents[2]
    return subprocess.check_output(command, cwd=root, env=os.environ | environment, text=True).strip()


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="needs an x86 processor")
@pytest.mark.parametrize(("name", "target"), [("haswell", AVX2), ("generic", SSE2)])
def test_the_vector_width_follows_numbas_target(name, target):
    if host_target() < target:
        pytest.skip(f"this processor lacks {target.name}")
    assert target_of_a_fresh_process(NUMBA_CPU_NAME=name, NUMBA_CPU_FEATURES="") == target.name


NOTHING_IS_WRITABLE = """
import tempfile

def refuse(*args, **kwargs):
    raise PermissionError("read-only file system")

tempfile.TemporaryFile = refuse  # how Numba tries each folder; permissions would not stop root
"""


def test_kernels_work_with_nowhere_to_cache_them(tmp_path):
    script = NOTHING_IS_WRITABLE + FRESH_PROCESS
    assert target_of_a_fresh_process(script, NUMBA_CACHE_DIR=str(tmp_path)) == host_target().name
    assert not list(tmp_path.rglob("*.nb?"))
