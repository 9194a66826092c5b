"""The FMA peak, measured: independent fused multiply-adds on registers, at the full vector width."""

import functools
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from dcgemm.backends.cpu.target import host_target

_CHAINS = 12
_STEPS = 20_000_000  # about 40 ms


@intrinsic
def _spin(_: Any, steps: Any, factor: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        lanes, i32 = host_target().vector_bytes // 4, ir.IntType(32)
        vector = ir.VectorType(ir.FloatType(), lanes)
        fma = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(vector, [vector] * 3), f"llvm.fmuladd.v{lanes}f32"
        )
        x = vector([0.37 + 0.01 * lane for lane in range(lanes)])
        x = builder.insert_element(x, arguments[1], i32(0))  # unknown to the compiler
        sums = [
            cgutils.alloca_once_value(builder, vector([float(i + j) for j in range(lanes)]))
            for i in range(_CHAINS)
        ]
        with cgutils.for_range(builder, arguments[0]):
            for total in sums:
                builder.store(builder.call(fma, [builder.load(total), x, x]), total)
        result = functools.reduce(builder.fadd, map(builder.load, sums))
        return functools.reduce(
            builder.fadd, (builder.extract_element(result, i32(lane)) for lane in range(lanes))
        )

    return numba.float32(steps, numba.float32), emit


@numba.njit(nogil=True)
def _run(steps: int, factor: float) -> float:
    return _spin(steps, factor)


def fma_peak(cores: int, dtype: str = "complex64", shrink: int = 1) -> float:
    """Flops per second of that many cores at once: the best of twenty bursts."""
    _run(1, 0.5)
    best, steps = float("inf"), _STEPS // shrink
    with ThreadPoolExecutor(cores) as pool:
        for _ in range(20):
            start = time.perf_counter()
            list(pool.map(_run, [steps] * cores, [0.5] * cores))
            best = min(best, time.perf_counter() - start)
    lanes = host_target().vector_bytes // (4 if dtype == "complex64" else 8)
    return 2 * lanes * _CHAINS * steps * cores / best
