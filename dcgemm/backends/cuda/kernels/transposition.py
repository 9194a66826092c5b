"""CSR transposition on the GPU. Indices are of one type, and a call takes fewer than 2^31 entries."""

import functools
from collections.abc import Callable, Iterable, Sequence
from itertools import starmap
from typing import Any

import numpy as np

from dcgemm.backends.cuda.kernels import compiler
from dcgemm.backends.cuda.library import DeviceArray, cupy
from dcgemm.core.arrays import Array, DType
from dcgemm.core.region import ceil_div

_THREADS, _BLOCKS, _MOST_BITS = 256, 3, 8  # of a block; blocks on a processor; of a digit
_MOST_TILE, _SHARED_BYTES = 4096, 32 << 10

Upload = tuple[int, DType, Iterable[Array]]
"""An array's length and type, and its consecutive blocks."""


@functools.cache
def _module(**constants: int) -> Any:
    return compiler.load("transposition.cu", THREADS=_THREADS, BLOCKS=_BLOCKS, **constants)


class _Sorter:
    """A radix sort of entries whose columns are at most `last`. It queues work on the current stream."""

    def __init__(self, columns: DeviceArray, values: DeviceArray, last: int) -> None:
        bits = max(last.bit_length(), 1)
        self._shifts = range(0, bits, ceil_div(bits, ceil_div(bits, _MOST_BITS)))
        tile = min(_MOST_TILE, _SHARED_BYTES // values.itemsize)
        self.entries, self._tiles = np.uint32(len(columns)), ceil_div(len(columns), tile)
        self._module = _module(
            TILE=tile, BITS=self._shifts.step, INDEX_BYTES=columns.itemsize, VALUE_BYTES=values.itemsize
        )

    def launch(self, kernel: str, *arguments: Any, blocks: int = 0) -> None:
        self._module.get_function(kernel)((blocks or self._tiles,), (_THREADS,), arguments)

    def sort(self, *arrays: DeviceArray) -> Sequence[DeviceArray]:
        """Sort the columns, rows and values stably by column, into new arrays."""
        table = cupy.zeros(1 + (self._tiles << self._shifts.step), np.uint32)
        for shift in map(np.int32, self._shifts):
            self.launch("count", arrays[0], self.entries, shift, table[1:])
            starts, targets = cupy.cumsum(table, dtype=np.uint32), tuple(map(cupy.empty_like, arrays))
            self.launch("scatter", *arrays, self.entries, shift, starts, *targets)
            arrays = targets
        return arrays


def transposed(
    indptr: DeviceArray, indices: DeviceArray, data: DeviceArray, width: int
) -> Sequence[DeviceArray]:
    """Give the indptr, indices and data of the transpose of a CSR matrix with at least one entry."""
    sorter, rows = _Sorter(indices, data, width - 1), cupy.empty_like(indices)
    sorter.launch("expand", indptr, np.uint64(len(indptr) - 1), sorter.entries, rows)
    columns, rows, values = sorter.sort(indices, rows, data)
    pointers, blocks = cupy.empty(width + 1, indices.dtype), ceil_div(width + 1, _THREADS)
    sorter.launch("compress", columns, sorter.entries, np.uint64(width), pointers, blocks=blocks)
    return pointers, rows, values


def on_device(
    function: Callable[..., Sequence[DeviceArray]], sources: Sequence[Upload], targets: Sequence[Array]
) -> None:
    """Upload the sources, apply `function`, and download its results into the targets.

    It uses a pool of its own, so that the device's memory is free again afterwards.
    """
    with cupy.cuda.using_allocator(cupy.cuda.MemoryPool().malloc):
        for result, target in zip(function(*starmap(_uploaded, sources)), targets, strict=True):
            result.get(out=target)


def _uploaded(length: int, dtype: DType, blocks: Iterable[Array]) -> DeviceArray:
    array, at = cupy.empty(length, dtype), 0
    for block in blocks:
        array[at : at + len(block)].set(block.astype(dtype, copy=False))
        at += len(block)
    return array


def sort_on_gpu(arrays: Sequence[Array]) -> Sequence[Array]:
    """Sort the host's columns, rows and values stably by column, in place."""

    def sort(columns: DeviceArray, rows: DeviceArray, values: DeviceArray) -> Sequence[DeviceArray]:
        return _Sorter(columns, values, int(arrays[0].max())).sort(columns, rows, values)

    on_device(sort, [(len(array), array.dtype, [array]) for array in arrays], arrays)
    return arrays
