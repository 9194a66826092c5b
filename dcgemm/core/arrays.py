"""Names for the arrays that pass between layers."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dcgemm.core.region import Region, Shape, cells, index, leading, whole

Array = NDArray[Any]
DType = np.dtype[Any]
Bytes = bytes | memoryview

Piece = tuple[Region, Array]
"""A region and its values. The array may be reused as soon as the next piece is asked for."""

Allocate = Callable[[Shape, DType], Array]
"""Like `numpy.empty`, aligned to 16 bytes. Large buffers come from one, so that they can be bounded."""

_LEAST_RUN = 256

BYTE = np.dtype(np.uint8)
COMPUTE_TYPES = tuple(map(np.dtype, ("float32", "float64", "complex64", "complex128")))


class Reused:
    """A scratch buffer that hands out one array at a time, each valid until the next.

    It saves page faults: during a job, malloc maps each large array anew.
    """

    def __init__(self) -> None:
        self._memory = np.empty(0, BYTE)

    def empty(self, shape: Shape, dtype: DType) -> Array:
        if self._memory.size < (nbytes := math.prod(shape) * dtype.itemsize):
            self._memory = np.empty(nbytes, BYTE)
        return np.ndarray(shape, dtype, self._memory.data)

    def like(self, values: Array, dtype: DType, order: list[int] | None = None) -> Array:
        """Give an array of the shape of `values`, whose axes lie in memory as theirs do, or in this order."""
        order = order or _slowest_first(values)
        return self.empty(tuple(values.shape[axis] for axis in order), dtype).transpose(
            [*map(order.index, range(len(order)))]
        )


def _slowest_first(values: Array) -> list[int]:
    return sorted(range(values.ndim), key=lambda axis: -abs(values.strides[axis]))


def strips(region: Region, values: Array, most: int) -> Iterator[Piece]:
    """Cut a piece into parts of at most `most` elements, which follow its order in memory."""
    if values.size <= most:
        yield region, values
        return
    order = _slowest_first(values)
    *outer, run = (values.shape[axis] for axis in order)
    # A few long rows would fill no panel, and be packed one by one.
    box = leading((*outer, min(run, max(_LEAST_RUN, most // math.prod(outer)))), most)
    for strip in cells(whole(values.shape), [box[position] for position in np.argsort(order)]):
        yield (
            tuple(span[at.start : at.stop] for span, at in zip(region, strip, strict=True)),
            values[index(strip)],
        )


def flops_per_term(dtype: DType) -> int:
    """Count the flops of one multiply-add in this type."""
    return 8 if dtype.kind == "c" else 2
