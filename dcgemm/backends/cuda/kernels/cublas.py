"""The cuBLAS route. `cupy.matmul` would copy views, and cannot add to a sum."""

import functools
import math
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from dcgemm.backends.batches import stacks
from dcgemm.backends.cuda.kernels.elements import steps
from dcgemm.backends.cuda.library import DeviceArray, cupy
from dcgemm.core.region import ceil_div, cut, round_up

_PREFIXES = {"f": "s", "d": "d", "F": "c", "D": "z"}
_calling = threading.Lock()

# A triangle is covered with general products: cuBLAS's own HERK takes neither batches nor two operands.
_MOST_BANDS = 16
_BAND_ROWS = 64  # a multiple of which fills cuBLAS's tiles
_LEAST_BAND = 1 << 30  # terms, so that each call fills the GPU


@functools.cache
def handle() -> Any:
    """Give the process's one cuBLAS handle. CuPy makes one for each thread, and threads come and go."""
    return cupy.cuda.cublas.create()


def multiply(
    a: DeviceArray, b: DeviceArray, total: DeviceArray | None, result: DeviceArray, diagonal: int | None
) -> None:
    """Queue result = total + A·Bᵀ on the current stream. Both sums are dense, and may be padded."""
    stream, batch = cupy.cuda.get_current_stream(), result.shape[:-2]
    gemm = getattr(cupy.cuda.cublas, f"{_PREFIXES[result.dtype.char]}gemmStridedBatched")
    alpha, beta = np.array(1, result.dtype), np.array(total is not None, result.dtype)
    if total is not None:
        result.data.copy_from_device_async(total.data, total.nbytes, stream)
    a, b = (cupy.broadcast_to(x, batch + x.shape[-2:]) for x in (a, b))
    with _calling:
        cupy.cuda.cublas.setStream(handle(), stream.ptr)
        for rows, columns in _bands(a, b, diagonal):
            # cuBLAS is column-major, so it is asked for the transpose: B·Aᵀ.
            matrices = b[..., columns, :], a[..., rows, :].mT, result[..., rows, columns].mT
            for stack in stacks(batch):
                left, right, sums = (x[stack] for x in matrices)
                (op_left, *first), (op_right, *second), (_, *third) = map(
                    _matrix_arguments, (left, right, sums)
                )
                sizes, factors = (*sums.shape[1:], a.shape[-1]), (alpha.ctypes.data, *first, *second)
                gemm(handle(), op_left, op_right, *sizes, *factors, beta.ctypes.data, *third, len(sums))


def _bands(a: DeviceArray, b: DeviceArray, diagonal: int | None) -> Iterator[tuple[slice, slice]]:
    """Cover the wanted part of the result with bands of rows, each with the columns that it needs."""
    m, n = a.shape[-2], b.shape[-2]
    bands = 1 if diagonal is None else max(1, min(_MOST_BANDS, math.prod(a.shape) * n // _LEAST_BAND))
    for rows in cut(range(m), round_up(ceil_div(m, bands), _BAND_ROWS)):
        if (width := n if diagonal is None else min(n, rows.stop + diagonal)) > 0:
            yield slice(rows.start, rows.stop), slice(width)


def _matrix_arguments(stack: DeviceArray) -> tuple[int, int, int, int]:
    """Give the op, address, leading dimension and stride by which cuBLAS takes a stack of matrices."""
    _, rows, columns = stack.shape
    between, down, across = steps(stack)
    if down == 1:
        return cupy.cuda.cublas.CUBLAS_OP_N, stack.data.ptr, max(across, rows), between
    return cupy.cuda.cublas.CUBLAS_OP_T, stack.data.ptr, max(down, columns), between
