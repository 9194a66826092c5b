"""Kernels on a sparse matrix's entries, which come as three arrays: rows, columns and values."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from dcgemm.backends.cpu.internals import cgutils
from dcgemm.core.arrays import Array
from dcgemm.core.region import ceil_div

_AHEAD = 32  # entries between asking for a cache line and using it
_ROWS_AHEAD, _LINE, _MOST_LINES = 8, 64, 17
_MOST_DIGIT = 11  # bits: the lines that a scatter has open then stay in L2


def _kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compiled for the types that it meets, since a matrix may hold any."""
    kernel = numba.njit(nogil=True, error_model="numpy", fastmath={"contract"})(function)
    with contextlib.suppress(RuntimeError):  # no writable folder: compile in every process
        kernel.enable_caching()
    compiled: Callable[..., Any] = kernel
    return compiled


@intrinsic  # type: ignore[untyped-decorator]
def _prefetch(_: Any, array: Any, element: Any) -> Any:
    """Of a contiguous array. An element that lies outside it does no harm."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        data = context.make_array(array)(context, builder, arguments[0]).data
        address, word = builder.bitcast(builder.gep(data, arguments[1:]), cgutils.voidptr_t), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [address.type, word, word, word])
        prefetch = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(prefetch, [address, word(0), word(3), word(1)])

    return numba.void(array, numba.int64), emit


@_kernel
def expand(ends: Array, first_row: int, first_entry: int, rows: Array) -> None:
    """Fill `rows` with the row of each entry from `first_entry` on, given where the rows end."""
    at = 0
    for row in range(len(ends)):
        if at == len(rows):
            break
        stop = max(at, min(ends[row] - first_entry, len(rows)))
        rows[at:stop] = first_row + row
        at = stop


@_kernel
def count(keys: Array, counts: Array) -> None:
    """The keys must index `counts`."""
    last = len(keys) - 1
    for entry in range(len(keys)):
        _prefetch(counts, keys[min(entry + _AHEAD, last)])
        counts[np.uint64(keys[entry])] += 1


@_kernel
def place(keys: Array, cursors: Array, places: Array) -> None:
    """Give each entry the next place of its key. The keys must index `cursors`."""
    last = len(keys) - 1
    for entry in range(len(keys)):
        _prefetch(cursors, keys[min(entry + _AHEAD, last)])
        key = np.uint64(keys[entry])
        places[entry] = cursors[key]
        cursors[key] += 1


@_kernel
def _scatter(places: Array, source: Array, target: Array) -> None:
    last = len(places) - 1
    for entry in range(len(places)):
        _prefetch(target, places[min(entry + _AHEAD, last)])
        at = np.uint64(places[entry])
        if at < len(target):
            target[at] = source[entry]


def scatter(places: Array, source: Array, target: Array) -> None:
    """target[places] = source, bit for bit, for contiguous arrays of one type. Places outside are skipped."""
    word = np.dtype("c16" if source.itemsize == 16 else f"u{source.itemsize}")
    _scatter(places, source.view(word), target.view(word))


def sort_by_column(arrays: Sequence[Array], spare: Sequence[Array], places: Array) -> Sequence[Array]:
    """A stable radix sort by the first array: a count, a scan and a scatter for each digit.

    The result is in `arrays` or in the `spare` ones. `places` is room for an int64 for each entry.
    """
    least = int(arrays[0].min())
    bits = max((int(arrays[0].max()) - least).bit_length(), 1)
    width = ceil_div(bits, ceil_div(bits, _MOST_DIGIT))
    for shift in range(0, bits, width):
        np.subtract(arrays[0], least, out=places)
        places >>= shift
        places &= (1 << width) - 1
        count(places, counts := np.zeros(1 << width, np.int64))
        place(places, np.cumsum(counts) - counts, places)
        for source, target in zip(arrays, spare, strict=True):
            scatter(places, source, target)
        arrays, spare = spare, arrays
    return arrays


@_kernel
def _add_rows(rows: Array, columns: Array, values: Array, x: Array, y: Array, corner: Array) -> None:
    width, last, line = x.shape[1], len(values) - 1, _LINE // x.itemsize
    lines = min(width // line + 1, _MOST_LINES)  # a row seldom starts with a line
    top, left = corner[0], corner[1]
    for entry in range(len(values)):
        later = min(entry + _ROWS_AHEAD, last)
        to, of = rows[later] - top, columns[later] - left
        if np.uint64(to) < len(y) and np.uint64(of) < len(x):
            if rows[later] != rows[entry]:
                for number in range(lines):
                    _prefetch(y, to * width + number * line)
            if columns[later] != columns[entry]:
                for number in range(lines):
                    _prefetch(x, of * width + number * line)
        row, column = np.uint64(rows[entry] - top), np.uint64(columns[entry] - left)
        if row < len(y) and column < len(x):
            value = values[entry]
            for j in range(width):
                y[row, j] += value * x[column, j]


def add_product(
    rows: Array, columns: Array, values: Array, x: Array, y: Array, corner: tuple[int, int]
) -> None:
    """y += S·x, for the block of S at `corner` that has y's rows, and a column for each of x's.

    Entries outside it are passed over. x and y are contiguous. Real values may meet complex ones.
    """
    if values.dtype != x.dtype:
        x, y = x.view(values.dtype), y.view(values.dtype)
    _add_rows(rows, columns, values, x, y, np.array(corner))
