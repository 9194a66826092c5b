"""The kernels alone, on one core and on operands in memory, beside NumPy's BLAS."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.cases import SHAPES, Case, cube
from benchmarks.harness import Bench, heading, noise, row
from benchmarks.peak import fma_peak
from dcgemm.backends.cpu.backend import CpuBackend
from dcgemm.backends.cpu.target import host_target
from dcgemm.backends.model import Side
from dcgemm.backends.protocol import Cancellation
from dcgemm.core.region import whole
from dcgemm.runtime.workers.pool import Pool


class Stages:
    """Pad, product and combine for one block, as their tasks call them."""

    def __init__(self, a: Any, b: Any, method: str = "4m") -> None:
        *batch, m, k = a.shape
        self.a, self.b, self.pool = a, b, Pool(1 << 40)
        self.backend = CpuBackend.for_shape(
            a.dtype, host_target(), math.prod(batch), m, b.shape[-1], k, method
        )
        self.out = np.empty((*batch, m, b.shape[-1]), a.dtype)
        self.packed = self.pad()
        self.all()  # compiles, and fills the pool

    def pad(self) -> list[Any]:
        return [
            self.backend.pack(side, x.shape, [(whole(x.shape), x)], False, self.pool.allocate)
            for side, x in zip(Side, (self.a, self.b.mT), strict=True)
        ]

    def product(self, packed: list[Any] | None = None) -> Any:
        a, b = packed or self.packed
        total = self.backend.multiply(a, b, None, self.pool.allocate, Cancellation())
        [(_, values)] = self.backend.unpack(total, whole((*self.a.shape[:-1], self.b.shape[-1])))
        return values

    def all(self) -> Any:
        self.out[...] = self.product(self.pad())
        return self.out


def _race(bench: Bench, case: Case, dtype: str) -> dict[str, float]:
    a, b = noise(case.a, dtype, 0), noise(case.b, dtype, 1)
    stages, expected = Stages(a, b), a @ b
    out = expected.copy()
    contenders: dict[str, Callable[[], Any]] = {
        "all": stages.all,
        "product": stages.product,
        "numpy": lambda: np.matmul(a, b, out=out),
    }

    def check(result: Any) -> None:
        assert abs(result - expected).max() < 1e-5 * abs(expected).max()

    with threadpool_limits(1):
        seconds = bench.race(contenders, check, repeats=2 * bench.repeats + 1)
    return {name: case.flops / time / 1e9 for name, time in seconds.items()}


def block(bench: Bench) -> None:
    heading("2048³", "pad + product + combine, GFLOP/s", "OpenBLAS", "ratio", "FMA peak", "share of it")
    for dtype in ("complex64", "complex128"):
        before = fma_peak(1, dtype, bench.shrink)
        rates = _race(bench, cube(2048, 2048, 2048).shrunk(bench.shrink), dtype)
        peak = max(before, fma_peak(1, dtype, bench.shrink)) / 1e9
        row(
            dtype,
            rates["all"],
            rates["numpy"],
            rates["all"] / rates["numpy"],
            peak,
            f"{rates['all'] / peak:.1%}",
        )


def shapes(bench: Bench) -> None:
    heading("case", "numpy.matmul, GFLOP/s", "product", "ratio", "pad + product + combine", "ratio")
    for case in bench.cases(SHAPES):
        rates = _race(bench, case, case.dtype)
        peer = rates["numpy"]
        row(case.name, peer, rates["product"], rates["product"] / peer, rates["all"], rates["all"] / peer)
