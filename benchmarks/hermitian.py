"""The kernels of Hermitian and symmetric products, on one core and in memory, beside OpenBLAS."""

import math
from typing import Any

import numpy as np
from scipy.linalg import get_blas_funcs
from threadpoolctl import threadpool_limits

from benchmarks.harness import Bench, heading, noise, row
from dcgemm.kernels.cpu.backend import CpuBackend
from dcgemm.kernels.cpu.target import host_target
from dcgemm.kernels.protocol import Cancellation
from dcgemm.runtime.pool import Pool
from dcgemm.spec.region import Shape, cells, index, shape_of, whole

# The shape of A, (batch, N, K), and of the blocks in which we take it.
_HERKS = [
    ("complex64", (1, 2048, 2048), (1, 2048, 2048)),
    ("complex128", (1, 2048, 2048), (1, 2048, 2048)),
    ("complex64", (32, 128, 8192), (1, 128, 8192)),
    ("complex64", (16384, 24, 64), (512, 24, 64)),
    ("complex64", (1, 700, 32768), (1, 700, 2048)),
]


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
        return bench.race({"ours": ours, "blas": theirs}, check, repeats=2 * bench.repeats + 1)


def herk(bench: Bench) -> None:
    heading("batch × N × N × K", "type", "pad + product, GFLOP/s", "OpenBLAS ?herk", "ratio")
    for dtype, *shapes in _HERKS:
        (batch, n, k), block = (tuple(math.ceil(x / bench.shrink) for x in shape) for shape in shapes)
        seconds = _race_herk(bench, noise((batch, n, k), dtype), block)
        ours, blas = (4 * batch * n * (n + 1) * k / time / 1e9 for time in seconds.values())
        row(f"{batch} × {n} × {n} × {k}", dtype, ours, blas, ours / blas)
