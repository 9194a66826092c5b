"""Kernels that take a block element by element. CuPy's own would flush subnormal numbers to zero."""

import functools
from typing import Any

from dcgemm.kernels.cuda import compiler
from dcgemm.kernels.cuda.library import DeviceArray
from dcgemm.spec.arrays import Allocate, DType
from dcgemm.spec.region import ceil_div

_THREADS = 256


def launch(kernel: Any, count: int, *arguments: Any) -> None:
    """With a thread for each of `count` elements, on the current stream. The count is its last argument."""
    kernel((ceil_div(count, _THREADS),), (_THREADS,), (*arguments, count))


@functools.cache
def _conjugate(dtype: DType) -> Any:
    return compiler.load("conjugate.cu", **compiler.number(dtype)).get_function("conjugate")


def conjugated(values: DeviceArray, allocate: Allocate) -> DeviceArray:
    """Of a dense block, with either of its last two axes the fastest."""
    if not values.flags.c_contiguous:
        return conjugated(values.mT, allocate).mT
    twin: DeviceArray = allocate(values.shape, values.dtype)
    launch(_conjugate(values.dtype), values.size, values.data.ptr, twin.data.ptr)
    return twin
