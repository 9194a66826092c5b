"""The kernels of Hermitian and symmetric products, on one core and in memory, beside OpenBLAS."""

import math
from functools import partial
from typing import Any

import numpy as np
from scipy.linalg import get_blas_funcs
from threadpoolctl import threadpool_limits

from benchmarks.harness import Bench, heading, noise, row
from benchmarks.openblas import routine
from dcgemm.backends.cpu.backend import CpuBackend
from dcgemm.backends.cpu.hemv_kernel import add_both_ways, add_diagonal, symmetric_kernel
from dcgemm.backends.cpu.target import host_target
from dcgemm.backends.protocol import Cancellation
from dcgemm.core.region import Shape, cells, index, shape_of, whole
from dcgemm.runtime.workers.pool import Pool, mapped

# The shape of A, (batch, N, K), and of the blocks in which we take it.
_HERKS = [
    ("complex64", (1, 2048, 2048), (1, 2048, 2048)),
    ("complex128", (1, 2048, 2048), (1, 2048, 2048)),
    ("complex64", (32, 128, 8192), (1, 128, 8192)),
    ("complex64", (16384, 24, 64), (512, 24, 64)),
    ("complex64", (1, 700, 32768), (1, 700, 2048)),
]
_HEMVS = [("symv", dtype) for dtype in ("float32", "float64", "complex64", "complex128")]
_HEMVS += [("hemv", dtype) for dtype in ("complex64", "complex128")]


def _race_herk(bench: Bench, a: Any, block: Shape) -> dict[str, float]:
    batch, n, k = a.shape
    backend, pool = CpuBackend.for_shape(a.dtype, host_target(), batch, n, n, k), Pool(1 << 40)
    blas, out = get_blas_funcs("herk", [a]), np.zeros((batch, n, n), a.dtype)

    def ours() -> Any:
        total = None
        for region in cells(whole(a.shape), block):
            shape, total = shape_of(region), total if region[-1].start else None
            packed = backend.pack_both(shape, [(whole(shape), a[index(region)])], False, pool.allocate)
            total = backend.multiply(*packed, total, pool.allocate, Cancellation(), diagonal=0)
        [(_, values)] = backend.unpack(total, whole((shape[0], n, n)))
        return values[-1]

    def theirs() -> Any:
        for matrix, result in zip(a.mT, out.mT, strict=True):  # as Fortran sees them, so nothing is copied
            blas(1, matrix, 0, result, 2, 0, True)
        return out[-1]

    expected = np.tril(a[-1] @ a[-1].conj().T)

    def check(result: Any) -> None:
        assert abs(np.tril(result) - expected).max() < 1e-5 * abs(expected).max()

    ours()  # compiles, and fills the pool
    with threadpool_limits(1):
        return bench.race({"ours": ours, "blas": theirs}, check, repeats=2 * bench.repeats - 1)


def herk(bench: Bench) -> None:
    heading("batch × N × N × K", "type", "pad + product, GFLOP/s", "OpenBLAS ?herk", "ratio")
    for dtype, *shapes in _HERKS:
        (batch, n, k), block = (tuple(math.ceil(x / bench.shrink) for x in shape) for shape in shapes)
        seconds = _race_herk(bench, noise((batch, n, k), dtype), block)
        ours, blas = (4 * batch * n * (n + 1) * k / time / 1e9 for time in seconds.values())
        row(f"{batch} × {n} × {n} × {k}", dtype, ours, blas, ours / blas)


def _race_hemv(bench: Bench, name: str, a: Any, side: int) -> dict[str, float]:
    """OpenBLAS takes the whole matrix, by either triangle; we take the lower one's chunks."""
    n, conjugate = len(a), name == "hemv"
    chunks = map(index, cells(whole(a.shape), (side, side)))
    pieces = [(i, j, mapped((side, side), a.dtype)) for i, j in chunks if i.start >= j.start]
    for rows, columns, piece in pieces:
        piece[...] = a[rows, columns]
    x, blas = noise((8, n), a.dtype, 1).copy(), routine(name, a.dtype)

    def ours(x: Any) -> Any:
        y = np.zeros_like(x)
        for rows, columns, piece in pieces:
            if rows == columns:
                add_diagonal(piece, x[:, rows], y[:, rows], True, conjugate)
            else:
                add_both_ways(piece, x[:, columns], x[:, rows], y[:, rows], y[:, columns], conjugate)
        return y[0]

    def theirs(uplo: bytes) -> Any:
        y, (zero, one) = np.zeros_like(x[0]), np.arange(2, dtype=a.dtype)
        blas(uplo, n, one, a, n, x[0], 1, zero, y, 1)
        return y

    expected = a @ x[0]

    def check(result: Any) -> None:
        assert abs(result - expected).max() < 1e-4 * abs(expected).max()

    contenders = {"ours": partial(ours, x[:1]), "eight": partial(ours, x)}
    contenders |= {uplo: partial(theirs, uplo.encode()) for uplo in "LU" if blas}
    symmetric_kernel(a.dtype)
    with threadpool_limits(1):
        return bench.race(contenders, check, repeats=2 * bench.repeats - 1)


def _mirrored_noise(n: int, side: int, dtype: str, conjugate: bool) -> Any:
    """In Fortran's order. One chunk is repeated, since noise takes far longer to draw than to multiply."""
    chunk = noise((side, side), dtype).copy()
    chunk += chunk.conj().T if conjugate else chunk.T
    return np.tile(chunk, (n // side, n // side)).T


def hemv(bench: Bench) -> None:
    side = math.ceil(1024 / bench.shrink)
    n = 16 * side
    heading(f"n = {n}", "type", "ours, GB/s of one triangle", "OpenBLAS", "ratio", "time of 8 vectors ÷ 1")
    for name, dtype in _HEMVS:
        seconds = _race_hemv(bench, name, _mirrored_noise(n, side, dtype, name == "hemv"), side)
        ours, eight = seconds.pop("ours"), seconds.pop("eight")
        blas, gigabytes = (
            min(seconds.values(), default=math.nan),
            n * (n + 1) / 2e9 * np.dtype(dtype).itemsize,
        )
        row(name, dtype, gigabytes / ours, gigabytes / blas, blas / ours, eight / ours)
