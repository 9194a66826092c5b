"""The kernel of a thin product, which takes its large factor where it lies, and sums in double precision.

Each element of that factor meets only a few columns, so to pack it would take as long as the arithmetic.
"""

import functools

import numpy as np
from llvmlite import ir
from numba import types

from dcgemm.backends.cpu import micro_kernel, transpose
from dcgemm.backends.cpu.jit import Kernel, compile_variant, stamp, strided
from dcgemm.backends.cpu.micro_kernel import MicroKernel, Value, tile_intrinsic
from dcgemm.backends.cpu.tile import Tile, planes_of
from dcgemm.backends.cpu.transpose import copy_bytes
from dcgemm.core.arrays import Array, DType

# Adjacent rows are first copied in runs, since steps a power of two apart would evict each other.
_RUN, _STEPS = 768, 256  # bytes, which are whole tiles of any type; and the runs in one copy
_PITCH = _RUN + 64
STAGING_BYTES = _PITCH * _STEPS
_I8, _I64 = ir.IntType(8), ir.IntType(64)


class _InPlace(MicroKernel):
    """Reads A by its strides, and adds the tile's first `rows` rows to a sum in double precision."""

    def emit(self, *operands: Value) -> None:
        depth, a, row_stride, step_stride, rows, b, total, stride = operands
        builder = self.builder
        a, b, total = (builder.inttoptr(x, _I8.as_pointer()) for x in (a, b, total))
        present = [builder.icmp_signed(">", rows, _I64(row)) for row in range(self.tile.rows)]
        self._step_stride = step_stride
        # A row that is not there repeats the first, and is not stored.
        self._rows = [
            builder.select(there, builder.mul(row_stride, _I64(row)), _I64(0))
            for row, there in enumerate(present)
        ]
        self._pass(sums := self._zeroed_sums(), depth, a, b, b)
        wide = ir.VectorType(ir.DoubleType(), self.tile.lanes * self.parts)
        for row, there in enumerate(present):
            with builder.if_then(there, likely=True):
                for v, slots in enumerate(sums[row]):
                    value = self._finished(slots)
                    place = self._pointer(self._advance(total, stride, row), v * wide.count * 8, wide)
                    value = value if value.type == wide else builder.fpext(value, wide)
                    builder.store(builder.fadd(builder.load(place, align=1), value), place, align=1)

    def _look_ahead(self, ahead: Value, k: Value) -> None:
        """The processor follows A's rows by itself, and is only slowed by hints."""

    def _element(self, a: Value, k: Value, step: int, row: int, planes: int) -> list[Value]:
        builder = self.builder
        a = builder.gep(a, [builder.mul(builder.add(k, _I64(step)), self._step_stride)])
        a = builder.gep(a, [self._rows[row]])
        return [self._load(a, plane * self.real_bytes, self.real) for plane in range(planes)]


_add_tile = tile_intrinsic(_InPlace)


@functools.cache
def thin_kernel(tile: Tile, dtype: DType) -> Kernel:
    """Compile `total += piece·b`, for a (batch, rows, K) piece that begins at `first_step` of a packed b."""
    rows, vectors, lanes, planes, size = tile.rows, tile.vectors, tile.lanes, planes_of(dtype), dtype.itemsize
    real_bytes, step_bytes, sum_bytes = size // planes, tile.columns * size, tile.columns * planes * 8
    run, most_steps, pitch = _RUN // size, _STEPS, _PITCH

    def thin(piece: Array, b: Array, total: Array, first_step: int, cache_bytes: int, staging: Array) -> None:
        batches, all_rows, depth = piece.shape
        b_panels, panel_depth, stride = b.shape[2], b.shape[3], total.strides[1]
        row_stride, room = piece.strides[1], np.intp(staging.ctypes.data)
        staged = row_stride == size and abs(piece.strides[2]) > pitch
        # In place, as much of B stays in L2 as leaves room for the rows that stream past it.
        cached = max(1, cache_bytes // (2 * b_panels * step_bytes * panel_depth)) * panel_depth
        height, width = (run, most_steps) if staged else (all_rows, cached)
        for batch in range(batches):
            piece_at = np.intp(piece.ctypes.data) + batch * piece.strides[0]
            b_at = np.intp(b.ctypes.data) + batch * b.strides[0]
            total_at = np.intp(total.ctypes.data) + batch * total.strides[0]
            for top in range(0, all_rows, height):
                for left in range(0, depth, width):
                    count, length = min(height, all_rows - top), min(width, depth - left)
                    step_stride = piece.strides[2]
                    a = piece_at + top * row_stride + left * step_stride
                    if staged:
                        for step in range(length):
                            copy_bytes(room + step * pitch, a + step * step_stride, count * size)
                        a, step_stride = room, pitch
                    for row in range(0, count, rows):
                        k = 0
                        while k < length:
                            p, at = divmod(first_step + left + k, panel_depth)
                            steps = min(length - k, panel_depth - at)
                            of_a = a + row * row_stride + k * step_stride, row_stride, step_stride
                            for j in range(b_panels):
                                panel = b_at + p * b.strides[1] + j * b.strides[2] + at * step_bytes
                                sums = total_at + (top + row) * stride + j * sum_bytes
                                operands = steps, *of_a, count - row, panel, sums, stride
                                _add_tile(rows, vectors, lanes, planes, real_bytes, operands)
                            k += steps

    arrays = (
        strided(dtype, 3),
        strided(np.finfo(dtype).dtype, 5),
        strided(np.result_type(dtype, float), 3, writable=True),
    )
    variant = rows, vectors, lanes, planes, real_bytes, stamp(micro_kernel, transpose)
    return compile_variant(thin, variant, *arrays, types.intp, types.intp, types.uint8[::1])
