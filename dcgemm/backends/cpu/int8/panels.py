"""The cache-blocking loops around the integer micro-kernel, which both kinds of product inline."""

from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba import types
from numba.extending import intrinsic

from dcgemm.backends.cpu.int8.tile import AHEAD, multiply_tile
from dcgemm.backends.cpu.int8.units import TILE
from dcgemm.core.arrays import Array

AREA = TILE * TILE

F = TypeVar("F")


def _inlined(function: F) -> F:
    """Inline it before types are inferred, so that its intrinsics see the caller's constants."""
    return cast(F, numba.njit(inline="always")(function))


@_inlined
def wanted(row: int, across: int, side: int, highest: int) -> int:
    """Count the tiles of a row, each `side` elements wide, that have a column − row of at most `highest`."""
    return min(across, (row * side + side - 1 + highest) // side + 1)


def _type_run_from(_: Any, values: Any, start: Any) -> Any:
    """Point into a contiguous row of a strided array, since loops over that array would not be vectorised."""

    def emit(context: Any, builder: Any, signature: Any, arguments: list[Any]) -> Any:
        return builder.gep(context.make_array(values)(context, builder, arguments[0]).data, arguments[1:])

    return types.CPointer(values.dtype)(values, types.intp), emit


run_from = intrinsic(_type_run_from)


@_inlined
def multiply_panels(
    unit: int, a: Array, b: Array, cells: int, limits: Any, sums: Array, start: int, adding: int, modulus: int
) -> None:
    """Set or add to the tiles of a result, for one panel of K.

    `a` and `b` are (panel of rows, byte), and `sums` is (tile, byte). From byte `start` on, a tile holds sums
    of 32 bits or, if there is a modulus, their residues in 8. `limits` are the bytes of B to keep in cache,
    and the last two arguments of `wanted`.
    """
    cache_bytes, side, highest = limits
    down, across, panel_bytes = len(a), len(b), a.shape[1]
    groups = -(-across // max(1, cache_bytes // panel_bytes))
    group, inverse = -(-across // groups), np.float32(1 / max(modulus, 1))
    room = np.empty(AREA + 16, np.int32)
    fresh = room[-np.intp(room.ctypes.data) % 64 // 4 :]
    for first in range(0, across, group):
        for i in range(down):
            left = np.intp(a.ctypes.data) + i * panel_bytes
            for j in range(first, min(first + group, wanted(i, across, side, highest))):
                right, tile = np.intp(b.ctypes.data) + j * panel_bytes, sums[i * across + j, start:]
                # Each tile of the row prefetches its share of A's next panel.
                ahead = left + panel_bytes + min((j - first) * cells * AHEAD, panel_bytes - cells * AHEAD)
                target = np.intp(fresh.ctypes.data) if modulus else np.intp(tile.ctypes.data)
                multiply_tile((unit,), (cells, left, right, target, 0 if modulus else adding, ahead))
                if modulus:
                    for at in range(AREA):
                        value = np.int32(fresh[at] + (tile[at] if adding else 0))
                        tile[at] = value - np.int32(np.rint(np.float32(value) * inverse)) * np.int32(modulus)
