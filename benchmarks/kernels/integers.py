"""The integer kernels alone, on one core, beside the BLAS on the same values as complex64."""

from functools import partial
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.harness import Bench, heading, row
from dcgemm.backends.cpu.int8.provider import CPU_INT8
from dcgemm.backends.cpu.int8.units import UNITS, host_unit
from dcgemm.backends.cpu.target import host_target
from dcgemm.backends.model import Side
from dcgemm.backends.protocol import Cancellation
from dcgemm.backends.provider import Request
from dcgemm.core.region import whole
from dcgemm.core.samples import pair_type
from dcgemm.runtime.workers.pool import Pool


def samples(bench: Bench) -> None:
    """It counts the pads, the product, and the rounding to complex64."""
    (m, n, k), pool = (max(length // bench.shrink, 64) for length in (2048, 2048, 4096)), Pool(1 << 40)
    pairs = [np.random.default_rng(n).integers(-128, 128, (n, k, 2), np.int8) for n in (m, n + 1)]
    a, b = (x[:n].view(pair_type(x.dtype))[..., 0] for x in pairs)
    left, right = (x[:n].astype(np.float32).view(np.complex64)[..., 0] for x in pairs)
    expected, out = (left[-2:].astype(complex) @ right.T).astype(left.dtype), np.empty((m, n), left.dtype)

    def ours(backend: Any) -> Any:
        pads = (
            backend.pack(side, x.shape, [(whole(x.shape), x)], False, pool.allocate)
            for side, x in zip(Side, (a, b), strict=True)
        )
        out[...] = backend.multiply(*pads, None, pool.allocate, Cancellation())
        return out

    request = Request(left.dtype, (m, n), k, (a.dtype, b.dtype), exact=True)
    contenders = {
        unit.name: partial(ours, CPU_INT8.offer(request, (unit, host_target())))
        for unit in UNITS[1 : host_unit().number + 1]
    }
    for run in contenders.values():
        np.testing.assert_array_equal(run()[-2:], expected)
    with threadpool_limits(1):
        contenders["cgemm"] = partial(np.matmul, left, right.T, out=out)
        seconds = bench.race(contenders, repeats=2 * bench.repeats - 1)
    heading(f"{m} × {n} × {k}", "GFLOP/s", "× cgemm")
    for name, taken in seconds.items():
        row(name, f"{8 * m * n * k / taken / 1e9:.0f}", seconds["cgemm"] / taken)
