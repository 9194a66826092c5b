"""The transposing copy. On one side or the other, NumPy's takes a single word from each cache line.

Axes are grouped into columns, which are contiguous in the source, rows, which are so in the target, and the
rest. A block of rows is gathered in a small buffer, since rows a power of two apart would evict each other
from the cache. From there it is turned in registers, and stored a line at a time.
"""

import functools
import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, register_jitable

from dcgemm.backends.cpu.internals import cgutils
from dcgemm.backends.cpu.jit import Kernel, compile_variant, strided
from dcgemm.core.arrays import Array
from dcgemm.core.region import Shape, ceil_div

_LANE, _LINE = 16, 64  # bytes: every vector unit interleaves within 16
_ROW_RUN, _COLUMN_RUN = 1024, 512  # bytes of a block that are contiguous in the target, and in the source
_MOST_ROWS, _PITCH = 256, _COLUMN_RUN + _LINE  # of the buffer
_AHEAD = 4  # runs to prefetch: they are too short for the processor to do it
_LEAST_WORDS = 1 << 14  # fewer are not worth the Python here
_I32, _I64 = ir.IntType(32), ir.IntType(64)

Axis = tuple[int, int, int]  # its length, and its strides in the target and the source


def copy_into(target: Array, values: Array) -> None:
    """`target[...] = values`, for arrays that do not overlap."""
    alike = target.dtype == values.dtype and target.shape == values.shape
    if not (alike and target.size >= _LEAST_WORDS and _turned(target, values)):
        target[...] = values


def _turned(target: Array, values: Array) -> bool:
    """Copy, unless the arrays have no rows and columns that fill a tile."""
    axes = [axis for axis in zip(target.shape, target.strides, values.strides, strict=True) if axis[0] > 1]
    word = target.itemsize
    while shared := next((axis for axis in axes if axis[1:] == (word, word)), None):
        axes.remove(shared)
        word *= shared[0]
    columns = _take_run(axes, 2, word, _LANE + 1)
    rows = _take_run(axes, 1, word, _ROW_RUN)
    columns += _take_run(axes, 2, word * _count(columns), _COLUMN_RUN)
    groups = rows, columns, axes[::-1]
    down, across, matrices = map(_count, groups)
    if _LANE % word or word * down < _LINE or word * across < _LANE:
        return False
    height = ceil_div(down, ceil_div(down, min(_ROW_RUN // word, _MOST_ROWS)))
    width = ceil_div(across, ceil_div(across, _COLUMN_RUN // word))
    tables = (np.array(group, np.intp).reshape(-1, 3) for group in groups)
    transpose_kernel(word)(
        target.ctypes.data, values.ctypes.data, *tables, (down, across, matrices, height, width)
    )
    return True


def _take_run(axes: list[Axis], side: int, stride: int, enough: int) -> list[Axis]:
    """Remove the axes that go on where `stride` bytes end, until they span `enough`. Fastest first."""
    run = []
    while stride < enough and (axis := next((axis for axis in axes if axis[side] == stride), None)):
        axes.remove(axis)
        run.append(axis)
        stride *= axis[0]
    return run


def _count(axes: list[Axis]) -> int:
    return math.prod(axis[0] for axis in axes)


@register_jitable  # type: ignore[untyped-decorator]
def _offset(position: int, axes: Array, side: int) -> int:
    offset = 0
    for axis in range(len(axes)):
        along = position
        if axis < len(axes) - 1:
            position, along = divmod(position, axes[axis, 0])
        offset += along * axes[axis, side]
    return offset


def _type_copy_bytes(_: Any, target: Any, source: Any, count: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: list[Any]) -> None:
        pointers = (builder.inttoptr(address, cgutils.voidptr_t) for address in arguments[:2])
        cgutils.raw_memcpy(builder, *pointers, arguments[2], 1)

    return types.void(target, source, count), emit


def _type_prefetch(_: Any, address: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: list[Any]) -> None:
        declared = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _I32, _I32, _I32])
        prefetch = cgutils.get_or_insert_function(builder.module, declared, "llvm.prefetch.p0")
        builder.call(prefetch, [builder.inttoptr(arguments[0], cgutils.voidptr_t), *map(_I32, (0, 3, 1))])

    return types.void(address), emit


def turned(builder: ir.IRBuilder, lanes: list[Any], side: int) -> list[Any]:
    """Emit the transposition of rows, each a lane of `side` words. It gives one vector for each column."""
    words = len(lanes)

    def pick(x: Any, y: Any, order: list[int]) -> Any:
        return builder.shuffle_vector(x, y, ir.VectorType(_I32, len(order))(order))

    def joined(rows: list[Any]) -> Any:
        if len(rows) == 1:
            return rows[0]
        first, second = joined(rows[: (len(rows) + 1) // 2]), joined(rows[(len(rows) + 1) // 2 :])
        if second.type != first.type:  # LLVM shuffles only vectors of one length
            second = pick(second, second, [at % second.type.count for at in range(first.type.count)])
        return pick(first, second, list(range(len(rows) * rows[0].type.count)))

    lines = [joined(lanes[row::side]) for row in range(side)]
    # Interleaving one half of the lines with the other, log₂ times, transposes each square of lanes.
    low = [at // side * side + at % side // 2 + at % 2 * words for at in range(words)]
    for _ in range(side.bit_length() - 1):
        pairs = zip(lines[: side // 2], lines[side // 2 :], strict=True)
        lines = [pick(*pair, [at + half for at in low]) for pair in pairs for half in (0, side // 2)]
    return lines


def _type_turn_tile(_: Any, word_bytes: Any, operands: Any) -> Any:
    """A tile is a lane wide and a line high. Each column is stored at one of `places`, plus `shift`."""
    size = word_bytes.literal_value
    side, words, element = _LANE // size, _LINE // size, min(size, 8)
    lane = ir.VectorType(ir.IntType(8 * element), _LANE // element)

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: list[Any]) -> None:
        tile, places, shift = cgutils.unpack_tuple(builder, arguments[-1])

        def pointer(base: Any, offset: Any, to: Any) -> Any:
            return builder.inttoptr(builder.add(base, offset), to.as_pointer())

        lanes = [builder.load(pointer(tile, _I64(row * _PITCH), lane), align=1) for row in range(words)]
        for column, line in enumerate(turned(builder, lanes, side)):
            place = builder.load(pointer(places, _I64(8 * column), _I64))
            builder.store(line, pointer(place, shift, line.type), align=1)

    return types.void(word_bytes, operands), emit


copy_bytes, _prefetch = intrinsic(_type_copy_bytes), intrinsic(_type_prefetch)
_turn_tile = intrinsic(prefer_literal=True)(_type_turn_tile)


@functools.cache
def transpose_kernel(word: int) -> Kernel:
    """Compile the copy of words of this size. Blocks and tiles at an edge move back, and overlap the last."""
    tile_rows, tile_columns = _LINE // word, _LANE // word
    ahead = max(_AHEAD, tile_columns)

    def turn(target: int, source: int, rows: Array, columns: Array, rest: Array, counts: Shape) -> None:
        all_rows, all_columns, matrices, height, width = counts
        buffer = np.empty((height, _PITCH), np.uint8)
        starts, places = np.empty(height + _AHEAD, np.intp), np.empty(width + ahead, np.intp)
        for matrix in range(matrices):
            matrix_from, matrix_to = source + _offset(matrix, rest, 2), target + _offset(matrix, rest, 1)
            for row_block in range(0, all_rows, height):
                top = min(row_block, all_rows - height)
                for row in range(len(starts)):
                    starts[row] = matrix_from + _offset(top + row, rows, 2)
                for column_block in range(0, all_columns, width):
                    left, gathered = min(column_block, all_columns - width), np.intp(buffer.ctypes.data)
                    for row in range(height):
                        for at in range(0, width * word, _LINE):
                            _prefetch(starts[row + _AHEAD] + left * word + at)
                        copy_bytes(gathered + row * _PITCH, starts[row] + left * word, width * word)
                    for column in range(len(places)):
                        places[column] = matrix_to + _offset(left + column, columns, 1) + top * word
                    for column in range(0, width, tile_columns):
                        j = min(column, width - tile_columns)
                        for row in range(0, height, tile_rows):
                            i = min(row, height - tile_rows)
                            for line in range(tile_columns):
                                _prefetch(places[j + line + ahead] + i * word)
                            tile = gathered + i * _PITCH + j * word
                            _turn_tile(word, (tile, np.intp(places.ctypes.data) + 8 * j, i * word))

    arguments = types.intp, types.intp, *[strided(np.intp, 2)] * 3, types.UniTuple(types.intp, 5)
    return compile_variant(turn, (word,), *arguments)
