"""Kernels that take a block element by element. CuPy's own would flush subnormal numbers to zero."""

import functools
from typing import Any

import numpy as np

from dcgemm.backends.cuda.kernels import compiler
from dcgemm.backends.cuda.library import DeviceArray
from dcgemm.core.arrays import Allocate, Array, DType
from dcgemm.core.region import ceil_div
from dcgemm.core.samples import nibble_coding

_THREADS = 256


def launch(kernel: Any, count: int, *arguments: Any) -> None:
    """Launch `count` threads of a kernel on the current stream. The count is its last argument."""
    kernel((ceil_div(count, _THREADS),), (_THREADS,), (*arguments, count))


def struct(*fields: int) -> Array:
    """Pack 64-bit integers and addresses as one kernel argument."""
    return np.array(fields, np.int64).view([("fields", np.int64, (len(fields),))])


def box(values: DeviceArray) -> Array:
    """Pack an array's shape and strides as number.cuh's `Box`."""
    return struct(*values.shape, *values.strides)


def steps(values: DeviceArray) -> tuple[int, ...]:
    """Give an array's strides in elements."""
    return tuple(stride // values.itemsize for stride in values.strides)


@functools.cache
def _conjugate(dtype: DType) -> Any:
    return compiler.load("conjugate.cu", **compiler.number(dtype)).get_function("conjugate")


def conjugated(values: DeviceArray, allocate: Allocate) -> DeviceArray:
    """Make the conjugate of a dense block, either of whose last two axes may be the fastest."""
    if not values.flags.c_contiguous:
        return conjugated(values.mT, allocate).mT
    twin: DeviceArray = allocate(values.shape, values.dtype)
    launch(_conjugate(values.dtype), values.size, values.data.ptr, twin.data.ptr)
    return twin


def sample_constants(sample: DType) -> dict[str, int | str]:
    if coding := nibble_coding(sample):
        return {"NIBBLES": True, "REAL_IS_HIGH": coding[0], "OFFSET": coding[1]}
    return {"NIBBLES": False, "FIELD": (sample[0] if sample.names else sample).name}


@functools.cache
def _expand(sample: DType, dtype: DType, rank: int) -> Any:
    constants = sample_constants(sample) | compiler.number(dtype)
    return compiler.load("expand.cu", RANK=rank, **constants).get_function("expand")


def expand(samples: Array, target: DeviceArray, conjugate: bool) -> None:
    """Widen dense samples in pinned host memory into a device array of any strides."""
    kernel = _expand(samples.dtype, target.dtype, target.ndim)
    launch(kernel, target.size, samples.ctypes.data, target.data.ptr, box(target), np.bool_(conjugate))
