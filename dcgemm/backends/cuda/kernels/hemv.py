"""The one-pass kernel of HEMV and SYMV. Calls queue work on the current stream."""

import functools
from typing import Any

import numpy as np

from dcgemm.backends.cuda.kernels import compiler, elements
from dcgemm.backends.cuda.library import DeviceArray, cupy
from dcgemm.backends.cuda.streams import CopyStream
from dcgemm.core.arrays import BYTE, Allocate, Array, DType
from dcgemm.core.region import ceil_div, round_up

_RUN_BYTES, _LANES = 16, 32
_TILE_ROWS, _WARPS = 16, 4
_ENTRY_BYTES, _MOST_PIECES = 48, 1024
_TABLE_BYTES = _ENTRY_BYTES * _MOST_PIECES


def constants(dtype: DType) -> dict[str, int | str]:
    return {"TILE_ROWS": _TILE_ROWS, "WARPS": _WARPS, **compiler.number(dtype)}


@functools.cache
def kernels(dtype: DType) -> dict[str, Any]:
    module = compiler.load("hemv.cu", **constants(dtype))
    return {name: module.get_function(name) for name in ("add_pieces", "round_sums")}


def buffer_bytes(elements: int) -> int:
    """Size a `PieceBuffer` that holds a piece of so many elements, whatever its shape."""
    return _TABLE_BYTES + elements * _RUN_BYTES


def sum_type(dtype: DType) -> DType:
    return np.promote_types(dtype, np.float64)


class PieceBuffer:
    """A device buffer that gathers pieces of a triangle, after a table that describes them.

    One launch then serves them all, since a launch costs more than a piece does.
    """

    def __init__(self, nbytes: int, dtype: DType, allocate: Allocate) -> None:
        self._memory: DeviceArray = allocate((nbytes,), BYTE)
        self._dtype = dtype
        self.clear()

    def clear(self) -> None:
        self.pieces, self._used, self._most_tiles = 0, _TABLE_BYTES, 0

    def put(self, copier: CopyStream, top: int, left: int, values: Array) -> bool:
        """Copy a piece in, or return False if there is no room.

        It keeps its order in memory, so the host need not transpose it.
        """
        down, along = map(abs, values.strides)
        if mirrored := down < along:
            top, left, values = left, top, values.T
        rows, columns = values.shape
        pitch = round_up(columns * self._dtype.itemsize, _RUN_BYTES)
        if self.pieces == _MOST_PIECES or self._used + rows * pitch > self._memory.size:
            return False
        target = self._memory[self._used :][: rows * pitch].view(self._dtype).reshape(rows, -1)[:, :columns]
        entry = np.array([target.data.ptr, top, left, rows, columns, mirrored], np.int64)
        self._memory[self.pieces * _ENTRY_BYTES :][:_ENTRY_BYTES].set(entry.view(BYTE), copier.stream)
        copier.send(values, target, conjugate=False)
        self.pieces += 1
        self._used += rows * pitch
        tiles = ceil_div(rows, _TILE_ROWS) * ceil_div(pitch, _LANES * _RUN_BYTES)
        self._most_tiles = max(self._most_tiles, tiles)
        return True

    def add_to(self, sums: DeviceArray, x: DeviceArray, lower: bool, conjugate: bool) -> None:
        """Add the products of the pieces and their mirror images with x. Both are (vectors, length)."""
        grid = ceil_div(self._most_tiles, _WARPS) * len(x), self.pieces
        triangle = self._memory.data.ptr, np.bool_(lower), np.bool_(conjugate)
        arguments = *triangle, x.data.ptr, *x.shape, *elements.steps(x), sums.data.ptr
        kernels(self._dtype)["add_pieces"](grid, (_WARPS * _LANES,), arguments)


def new_sums(x: DeviceArray, allocate: Allocate) -> DeviceArray:
    sums: DeviceArray = allocate(x.shape, sum_type(x.dtype))
    sums.data.memset_async(0, sums.nbytes, cupy.cuda.get_current_stream())
    return sums


def round_sums(sums: DeviceArray, y: DeviceArray) -> None:
    arguments = sums.data.ptr, y.data.ptr, y.shape[1], *elements.steps(y)
    elements.launch(kernels(y.dtype)["round_sums"], y.size, *arguments)
