"""The kernel of HEMV and SYMV: one pass over a piece P serves both it and its mirror image.

    y_rows += P·x_columns        y_columns += Pᵀ·x_rows, or Pᴴ·x_rows

Each x and y is (vectors, length), with a contiguous last axis. P is used where it lies, unless neither of
its axes is contiguous: then it is copied, a little at a time.
The order of the sums depends on the shape and the vector width, and never on an address.
"""

import functools
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from dcgemm.backends.cpu.internals import cgutils
from dcgemm.backends.cpu.jit import Kernel, compile_variant, strided
from dcgemm.backends.cpu.target import host_target
from dcgemm.backends.cpu.tile import planes_of
from dcgemm.core.arrays import Array, DType
from dcgemm.core.region import cells, index, leading, whole

Value = Any  # of LLVM IR

_STRIP = 4  # rows at once: their sums fill half of 16 registers
_PANEL_ROWS, _PANEL_COLUMNS = 256, 1024  # summed from zero, which keeps the rounding error small
_COPIED_BYTES = 256 << 10
_I32, _I64 = ir.IntType(32), ir.IntType(64)


def add_both_ways(
    piece: Array, x_columns: Array, x_rows: Array, y_rows: Array, y_columns: Array, conjugate: bool
) -> None:
    """For a piece off the diagonal. The two y may be views of one array."""
    _add_band(piece, x_columns, x_rows, y_rows, y_columns, conjugate, -len(piece), piece.shape[1])


def add_diagonal(piece: Array, x: Array, y: Array, lower: bool, conjugate: bool) -> None:
    """y += S·x, where S is the symmetric or Hermitian matrix that one triangle of the piece stands for."""
    _add_band(piece, x, x, y, y, conjugate, *((-len(piece), -1) if lower else (1, len(piece))))
    diagonal = piece.diagonal()
    with np.errstate(all="ignore"):
        y += (diagonal.real if conjugate else diagonal).copy() * x


def _add_band(
    piece: Array,
    x_columns: Array,
    x_rows: Array,
    y_rows: Array,
    y_columns: Array,
    conjugate: bool,
    lowest: int,
    highest: int,
) -> None:
    """Use the elements with lowest ≤ column − row ≤ highest."""
    for array, length in zip((x_rows, x_columns, y_rows, y_columns), piece.shape * 2, strict=True):
        if array.shape != (len(x_rows), length) or (length > 1 and array.strides[1] != array.itemsize):
            raise ValueError("the vectors must be contiguous, and fit the piece")
    kernel = symmetric_kernel(piece.dtype)
    if piece.strides[1] == piece.itemsize:
        kernel(piece, x_columns, x_rows, y_rows, y_columns, False, conjugate, lowest, highest)
    elif piece.strides[0] == piece.itemsize:
        kernel(piece.T, x_rows, x_columns, y_columns, y_rows, conjugate, False, -highest, -lowest)
    else:
        for part in cells(whole(piece.shape), leading(piece.shape, _COPIED_BYTES // piece.itemsize)):
            rows, columns = index(part)
            vectors = x_columns[:, columns], x_rows[:, rows], y_rows[:, rows], y_columns[:, columns]
            shift = rows.start - columns.start
            kernel(piece[rows, columns].copy(), *vectors, False, conjugate, lowest + shift, highest + shift)


class _StripKernel:
    """Emits the code for a few rows and one vector. Addresses are integers, and strides are in bytes.

    Complex numbers stay interleaved. The sums with the two parts of x are kept apart until the end.
    """

    def __init__(self, builder: ir.IRBuilder, rows: int, width: int, parts: int, real_bytes: int) -> None:
        self.builder, self.rows, self.parts, self.real_bytes = builder, rows, parts, real_bytes
        self.lanes = width * parts
        self.real = ir.FloatType() if real_bytes == 4 else ir.DoubleType()
        self.vector = ir.VectorType(self.real, self.lanes)

    def emit(
        self,
        steps: Value,
        piece: Value,
        stride: Value,
        x_rows: Value,
        y_rows: Value,
        row_stride: Value,
        conjugate_rows: Value,
        x_columns: Value,
        y_columns: Value,
        conjugate_columns: Value,
        ahead: Value,
    ) -> None:
        builder, rows, parts = self.builder, range(self.rows), range(self.parts)
        starts, x_places, y_places = (
            [builder.add(first, builder.mul(step, _I64(row))) for row in rows]
            for first, step in ((piece, stride), (x_rows, row_stride), (y_rows, row_stride))
        )
        row_signs, column_signs = self._signs(conjugate_rows), self._signs(conjugate_columns)
        # P·x = P·Re x + swapped(P·Im x), but for signs, which cost nothing here.
        factors = [
            [builder.fmul(self._pick([x], [part] * self.lanes), column_signs[-1 - part]) for part in parts]
            for x in (self._load(place, _I64(0), self.parts) for place in x_places)
        ]
        dots = [[cgutils.alloca_once_value(builder, self.vector(None)) for _ in parts] for _ in rows]

        with cgutils.for_range(builder, steps) as loop:
            x = self._load(x_columns, loop.index, self.lanes)
            xs, sums = [x, self._swapped(x)], [self.vector(-0.0)] * self.parts
            for row in rows:
                values = self._load(starts[row], loop.index, self.lanes)
                self._prefetch(builder.add(starts[row], ahead), loop.index)
                for part, dot in enumerate(dots[row]):
                    builder.store(self._multiply_add(values, xs[part], builder.load(dot)), dot)
                    sums[part] = self._multiply_add(values, factors[row][part], sums[part])
            total = sums[0] if self.parts == 1 else builder.fadd(sums[0], self._swapped(sums[1]))
            self._add_to(y_columns, loop.index, total)

        for row in rows:
            signed = [builder.fmul(builder.load(dots[row][part]), row_signs[part]) for part in parts]
            self._add_to(y_places[row], _I64(0), self._reduced(signed))

    def _signs(self, conjugate: Value) -> list[Value]:
        """Of the lanes of P, in the real and the imaginary part of a dot product."""
        plain, flipped = (
            self.vector([sign**lane for lane in range(self.lanes)])
            for sign in (1.0, -1.0 if self.parts == 2 else 1.0)
        )
        signs = self.builder.select(conjugate, plain, flipped), self.builder.select(conjugate, flipped, plain)
        return list(signs[: self.parts])

    def _reduced(self, vectors: list[Value]) -> Value:
        """The sum of each vector's lanes, side by side."""
        lanes = self.parts * self.lanes
        value = self._pick(vectors, list(range(lanes)))
        while lanes > self.parts:
            value = self.builder.fadd(*(self._pick([value], list(range(i, lanes, 2))) for i in (0, 1)))
            lanes //= 2
        return value

    def _swapped(self, value: Value) -> Value:
        return self._pick([value], [lane ^ (self.parts - 1) for lane in range(self.lanes)])

    def _pick(self, vectors: list[Value], lanes: list[int]) -> Value:
        return self.builder.shuffle_vector(vectors[0], vectors[-1], ir.VectorType(_I32, len(lanes))(lanes))

    def _multiply_add(self, x: Value, y: Value, z: Value) -> Value:
        name = f"llvm.fmuladd.v{self.lanes}f{8 * self.real_bytes}"
        signature = ir.FunctionType(self.vector, [self.vector] * 3)
        function = cgutils.get_or_insert_function(self.builder.module, signature, name)
        return self.builder.call(function, [x, y, z])

    def _pointer(self, address: Value, position: Value, lanes: int) -> Value:
        start = self.builder.inttoptr(address, self.real.as_pointer())
        pointer = self.builder.gep(start, [self.builder.mul(position, _I64(lanes))])
        return self.builder.bitcast(pointer, ir.VectorType(self.real, lanes).as_pointer())

    def _load(self, address: Value, position: Value, lanes: int) -> Value:
        return self.builder.load(self._pointer(address, position, lanes), align=1)

    def _prefetch(self, address: Value, position: Value) -> None:
        """Into L2. The hint for data that is read once would halve the speed on a Xeon."""
        pointer = self.builder.bitcast(self._pointer(address, position, self.lanes), cgutils.voidptr_t)
        signature = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[_I32] * 3])
        function = cgutils.get_or_insert_function(self.builder.module, signature, "llvm.prefetch.p0")
        self.builder.call(function, [pointer, _I32(0), _I32(2), _I32(1)])

    def _add_to(self, address: Value, position: Value, value: Value) -> None:
        pointer = self._pointer(address, position, value.type.count)
        self.builder.store(self.builder.fadd(self.builder.load(pointer, align=1), value), pointer, align=1)


def _type_add_strip(_: Any, rows: Any, width: Any, parts: Any, real_bytes: Any, operands: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: list[Value]) -> None:
        kernel = _StripKernel(builder, *(x.literal_value for x in (rows, width, parts, real_bytes)))
        kernel.emit(*cgutils.unpack_tuple(builder, arguments[-1]))

    return types.void(rows, width, parts, real_bytes, operands), emit


_add_strip = intrinsic(prefer_literal=True)(_type_add_strip)


@functools.cache
def symmetric_kernel(dtype: DType) -> Kernel:
    """Compile both products over a band of a piece whose rows are contiguous."""
    size, parts = dtype.itemsize, planes_of(dtype)
    real_bytes = size // parts
    width = max(32, host_target().vector_bytes) // size  # narrow vectors go in pairs, to fill the pipeline

    def add_band(
        piece: Array,
        x_columns: Array,
        x_rows: Array,
        y_rows: Array,
        y_columns: Array,
        conjugate_rows: bool,
        conjugate_columns: bool,
        lowest: int,
        highest: int,
    ) -> None:
        rows, columns = piece.shape
        vectors = len(x_rows)
        sums = np.empty((vectors, min(columns, _PANEL_COLUMNS)), y_columns.dtype)

        def at(array: Array, row: int, column: int) -> np.intp:
            return np.intp(array.ctypes.data) + row * array.strides[0] + column * size

        def operands(v: int, row: int, gap: int, column: int, steps: int) -> tuple[Any, ...]:
            of_rows = at(x_rows, v, row), at(y_rows, v, row), gap * size, conjugate_rows
            of_columns = at(x_columns, v, column), at(sums, v, column % _PANEL_COLUMNS), conjugate_columns
            ahead = _STRIP * piece.strides[0] * (gap == 1)  # short runs outpace the hardware's prefetcher
            return steps, at(piece, row, column), gap * piece.strides[0], *of_rows, *of_columns, ahead

        for top in range(0, rows, _PANEL_ROWS):
            strips, odd_rows = divmod(min(rows - top, _PANEL_ROWS), _STRIP)
            for left in range(0, columns, _PANEL_COLUMNS):
                right = min(columns, left + _PANEL_COLUMNS)
                sums.fill(0)
                # A strip takes a row from each quarter of the panel: long runs of memory read a third faster.
                # But at the edge of the band, neighbouring rows have more in common.
                inside = left - min(rows, top + _PANEL_ROWS) >= lowest and right - top <= highest + 1
                gap, spacing = (strips, 1) if inside else (1, _STRIP)
                for n in range(strips + odd_rows):
                    row, count = (
                        (top + n * spacing, _STRIP) if n < strips else (top + (_STRIP - 1) * strips + n, 1)
                    )
                    # First the whole vectors that all its rows have in the band, then each row's rest.
                    start = max(left, row + (count - 1) * gap + lowest)
                    common = max(0, min(right, row + highest + 1) - start) // width if n < strips else 0
                    for v in range(vectors if common else 0):
                        _add_strip(_STRIP, width, parts, real_bytes, operands(v, row, gap, start, common))
                    for r in range(count if common * width < right - left else 0):
                        i = row + r * gap
                        first, last = max(left, i + lowest), min(right, i + highest + 1)
                        for j, stop in ((first, min(start, last)), (start + common * width, last)):
                            steps, singles = divmod(max(0, stop - j), width)
                            for v in range(vectors if steps else 0):
                                _add_strip(1, width, parts, real_bytes, operands(v, i, 0, j, steps))
                            for v in range(vectors if singles else 0):
                                _add_strip(
                                    1, 1, parts, real_bytes, operands(v, i, 0, stop - singles, singles)
                                )
                for v in range(vectors):
                    for j in range(right - left):
                        y_columns[v, np.uintp(left + j)] += sums[v, j]  # unsigned, so that it vectorises

    arrays = *[strided(dtype, 2)] * 3, *[strided(dtype, 2, writable=True)] * 2
    scalars = *[types.boolean] * 2, *[types.intp] * 2
    return compile_variant(add_band, (width, parts, real_bytes), *arrays, *scalars)
