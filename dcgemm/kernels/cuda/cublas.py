"""The cuBLAS route. `cupy.matmul` would copy views, and cannot add to a sum."""

import functools
import threading
from typing import Any

import numpy as np

from dcgemm.kernels.batches import stacks
from dcgemm.kernels.cuda.library import DeviceArray, cupy

_PREFIXES = {"f": "s", "d": "d", "F": "c", "D": "z"}
_calling = threading.Lock()


@functools.cache
def handle() -> Any:
    """One for the process. CuPy makes one for each thread, and Dask's threads come and go."""
    return cupy.cuda.cublas.create()


def multiply(a: DeviceArray, b: DeviceArray, total: DeviceArray | None, result: DeviceArray) -> None:
    """result = total + A·Bᵀ, on the current stream. Both sums are dense, and may be padded."""
    cublas, stream = cupy.cuda.cublas, cupy.cuda.get_current_stream()
    gemm = getattr(cublas, f"{_PREFIXES[result.dtype.char]}gemmStridedBatched")
    batch, (m, k), n = result.shape[:-2], a.shape[-2:], b.shape[-2]
    alpha, beta = np.array(1, result.dtype), np.array(total is not None, result.dtype)
    if total is not None:
        result.data.copy_from_device_async(total.data, total.nbytes, stream)
    # cuBLAS is column-major, so it is asked for the transpose: B·Aᵀ.
    left, right = (cupy.broadcast_to(x, batch + x.shape[-2:]) for x in (b, a.mT))
    with _calling:
        cublas.setStream(handle(), stream.ptr)
        for stack in stacks(batch):
            (op_left, *first), (op_right, *second) = _described(left[stack]), _described(right[stack])
            _, *sums = _described(result[stack].mT)
            factors = alpha.ctypes.data, *first, *second
            gemm(handle(), op_left, op_right, n, m, k, *factors, beta.ctypes.data, *sums, len(left[stack]))


def _described(stack: DeviceArray) -> tuple[int, int, int, int]:
    """The op, address, leading dimension and stride of a stack of matrices."""
    _, rows, columns = stack.shape
    between, down, across = (stride // stack.itemsize for stride in stack.strides)
    if down == 1:
        return cupy.cuda.cublas.CUBLAS_OP_N, stack.data.ptr, max(across, rows), between
    return cupy.cuda.cublas.CUBLAS_OP_T, stack.data.ptr, max(down, columns), between
