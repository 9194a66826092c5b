"""A core's arithmetic peak: independent fused multiply-adds on registers, at the full vector width."""

import functools
import timeit
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from dcgemm.backends.cpu.internals import cgutils
from dcgemm.backends.cpu.jit import Kernel, compile_variant, strided
from dcgemm.backends.cpu.target import host_target
from dcgemm.core.arrays import Array, DType

_CHAINS = 12  # enough to hide the latency of two ports
_STEPS = 200_000  # about half a millisecond
_KERNEL_SHARE = 0.87  # of the peak, that the product kernel reaches


@functools.cache
def core_peak(dtype: DType) -> float:
    """Measure the flops per second of this core, once in a process."""
    return burst(_STEPS, dtype) / min(timeit.repeat(lambda: burst(_STEPS, dtype), number=1, repeat=3))


@functools.cache
def relative_speed(slots: int) -> float:
    """Measure so many threads against the kernels' nominal rate, once in a process.

    They run together, since they may share cores and a power limit.
    """
    target, single, steps = host_target(), np.dtype(np.float32), 16 * _STEPS
    burst(1, single)
    with ThreadPoolExecutor(slots) as pool:
        together = timeit.repeat(
            lambda: [*pool.map(burst, [steps] * slots, [single] * slots)], number=1, repeat=4
        )
    # The nominal rate is two multiply-adds a cycle.
    return _KERNEL_SHARE * _CHAINS * steps / min(together) / (2 * target.clock)


def burst(steps: int, dtype: DType) -> int:
    """Run so many steps, and give the flops that they would be in this type."""
    vector_bytes = host_target().vector_bytes
    _kernel(vector_bytes // 4)(steps, np.full(1, 0.5, np.float32))
    return 2 * _CHAINS * steps * vector_bytes // np.finfo(dtype).dtype.itemsize


def _type_spin(_: Any, lanes: Any, steps: Any, factor: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: list[Any]) -> Any:
        count, i32 = lanes.literal_value, ir.IntType(32)
        vector = ir.VectorType(ir.FloatType(), count)
        name, kind = f"llvm.fmuladd.v{count}f32", ir.FunctionType(vector, [vector] * 3)
        fma = cgutils.get_or_insert_function(builder.module, kind, name)
        x = vector([0.37 + 0.01 * lane for lane in range(count)])
        x = builder.insert_element(x, arguments[2], i32(0))  # unknown to the compiler
        starts = (vector([float(chain + lane) for lane in range(count)]) for chain in range(_CHAINS))
        sums = [cgutils.alloca_once_value(builder, start) for start in starts]
        with cgutils.for_range(builder, arguments[1]):
            for total in sums:
                builder.store(builder.call(fma, [builder.load(total), x, x]), total)
        result = functools.reduce(builder.fadd, map(builder.load, sums))
        return functools.reduce(builder.fadd, (builder.extract_element(result, i32(i)) for i in range(count)))

    return types.float32(lanes, steps, factor), emit


_spin = intrinsic(prefer_literal=True)(_type_spin)


@functools.cache
def _kernel(lanes: int) -> Kernel:
    def spin(steps: int, value: Array) -> None:
        value[0] = _spin(lanes, steps, value[0])

    return compile_variant(spin, (lanes,), types.intp, strided(np.float32, 1, writable=True))
