"""The cuBLAS routes. `cupy.matmul` would copy views, and cannot add to a sum."""

import ctypes
import functools
import math
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from dcgemm.errors import ComputeError
from dcgemm.kernels.batches import stacks
from dcgemm.kernels.cuda.library import DeviceArray, cupy
from dcgemm.spec.region import ceil_div, cut, round_up

_PREFIXES = {"f": "s", "d": "d", "F": "c", "D": "z"}
_calling = threading.Lock()

# A triangle is a staircase of general products: cuBLAS's own HERK takes neither batches nor two operands.
_MOST_STAIRS = 16
_STAIR_ROWS = 64  # a multiple of which fills cuBLAS's tiles
_LEAST_STAIR = 1 << 30  # terms, so that each call fills the GPU


@functools.cache
def handle() -> Any:
    """One for the process. CuPy makes one for each thread, and Dask's threads come and go."""
    return cupy.cuda.cublas.create()


def call(name: str, *arguments: int) -> None:
    """A routine that CuPy links to but does not wrap. The arguments are integers or addresses."""
    if status := _library()[f"cublas{name}"](*map(ctypes.c_void_p, (handle(), *arguments))):
        raise ComputeError(f"cuBLAS's {name} failed with status {status}")


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(cupy.cuda.cublas.__file__)


def multiply(
    a: DeviceArray,
    b: DeviceArray,
    total: DeviceArray | None,
    result: DeviceArray,
    three: bool,
    diagonal: int | None,
) -> None:
    """result = total + A·Bᵀ, on the current stream. Both sums are dense, and may be padded."""
    stream, batch = cupy.cuda.get_current_stream(), result.shape[:-2]
    alpha, beta = np.array(1, result.dtype), np.array(total is not None, result.dtype)
    if total is not None:
        result.data.copy_from_device_async(total.data, total.nbytes, stream)
    a, b = (cupy.broadcast_to(x, batch + x.shape[-2:]) for x in (a, b))
    with _calling:
        cupy.cuda.cublas.setStream(handle(), stream.ptr)
        for rows, columns in _stairs(a, b, diagonal):
            # cuBLAS is column-major, so it is asked for the transpose: B·Aᵀ.
            matrices = b[..., columns, :], a[..., rows, :].mT, result[..., rows, columns].mT
            for stack in stacks(batch):
                _gemm(three, alpha.ctypes.data, beta.ctypes.data, *(x[stack] for x in matrices))


def _stairs(a: DeviceArray, b: DeviceArray, diagonal: int | None) -> Iterator[tuple[slice, slice]]:
    """Bands of rows, and the columns that each needs."""
    m, n = a.shape[-2], b.shape[-2]
    stairs = 1 if diagonal is None else max(1, min(_MOST_STAIRS, math.prod(a.shape) * n // _LEAST_STAIR))
    for rows in cut(range(m), round_up(ceil_div(m, stairs), _STAIR_ROWS)):
        if (width := n if diagonal is None else min(n, rows.stop + diagonal)) > 0:
            yield slice(rows.start, rows.stop), slice(width)


def _gemm(three: bool, alpha: int, beta: int, *stacked: DeviceArray) -> None:
    """The stacks are two factors and their sum. The scalars are addresses."""
    (count, m, k), n, prefix = stacked[0].shape, stacked[1].shape[-1], _PREFIXES[stacked[0].dtype.char]
    (op_left, *left), (op_right, *right), (_, *sums) = map(_described, stacked)
    sizes = op_left, op_right, m, n, k
    if not three:
        gemm = getattr(cupy.cuda.cublas, f"{prefix}gemmStridedBatched")
        gemm(handle(), *sizes, alpha, *left, *right, beta, *sums, count)
        return
    for i in range(count):  # complex128 has no batched form
        left_i, right_i, sum_i = (
            (address + i * stride * stacked[0].itemsize, leading)
            for address, leading, stride in (left, right, sums)
        )
        call(f"{prefix.upper()}gemm3m", *sizes, alpha, *left_i, *right_i, beta, *sum_i)


def _described(stack: DeviceArray) -> tuple[int, int, int, int]:
    """The op, address, leading dimension and stride of a stack of matrices."""
    _, rows, columns = stack.shape
    between, down, across = (stride // stack.itemsize for stride in stack.strides)
    if down == 1:
        return cupy.cuda.cublas.CUBLAS_OP_N, stack.data.ptr, max(across, rows), between
    return cupy.cuda.cublas.CUBLAS_OP_T, stack.data.ptr, max(down, columns), between
