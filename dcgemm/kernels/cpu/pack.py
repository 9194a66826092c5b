"""The pad kernel: copies part of an operand into the order in which the micro-kernel reads it.

A packed block is an array of reals, (batch, panel of K, panel of rows, step along K, plane × row).
One step holds the real parts of a panel's `width` rows, then their imaginary parts.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from dcgemm.kernels.cpu.jit import Kernel, compile_variant, strided
from dcgemm.kernels.cpu.tile import planes_of
from dcgemm.spec.arrays import Array, DType

# With K strided, this many steps are read side by side: few enough streams for the prefetcher,
# and each panel still gets a run of whole cache lines.
_STEPS_AT_ONCE = 8


def _type_copy_rows(
    _: Any, count: Any, adjacent: Any, width: Any, planes: Any, real_bytes: Any, operands: Any
) -> Any:
    """Copy `count` rows of a panel, a step at a time: load their elements, and store them as planes."""
    rows, parts, size = count.literal_value, planes.literal_value, real_bytes.literal_value
    plane_bytes = width.literal_value * size
    i32, i64 = ir.IntType(32), ir.IntType(64)
    real = ir.FloatType() if size == 4 else ir.DoubleType()
    elements = ir.VectorType(real, rows * parts)

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: list[Any]) -> None:
        source, row_stride, step_stride, steps, target, conjugate = cgutils.unpack_tuple(
            builder, arguments[-1]
        )

        def at(address: Any, index: Any, stride: Any, of: Any = None) -> Any:
            moved = builder.add(address, builder.mul(index, stride))
            return moved if of is None else builder.inttoptr(moved, of.as_pointer())

        def load(step: Any) -> Any:
            if adjacent.literal_value:
                return builder.load(at(source, step, step_stride, elements), align=1)
            # A complex64 moves as one 64-bit word, which halves the loads.
            word, words = (real, parts) if parts * size != 8 else (ir.DoubleType(), 1)
            vector = ir.VectorType(word, rows * words)(ir.Undefined)
            for row, part in itertools.product(range(rows), range(words)):
                element = at(at(source, step, step_stride), i64(row), row_stride)
                value = builder.load(at(element, i64(part), i64(size), word), align=1)
                vector = builder.insert_element(vector, value, i32(row * words + part))
            return builder.bitcast(vector, elements)

        def store(values: Any, order: Sequence[int], address: Any, streamed: bool) -> None:
            picked = builder.shuffle_vector(values, values, ir.VectorType(i32, len(order))(list(order)))
            pointer = builder.inttoptr(address, picked.type.as_pointer())
            stored = builder.store(picked, pointer, align=16 if streamed else 1)
            if streamed:
                stored.set_metadata("nontemporal", builder.module.add_metadata([i32(1)]))

        flip = builder.icmp_unsigned("!=", conjugate, i64(0))
        signs = builder.select(flip, elements([1.0, -1.0][:parts] * rows), elements([1.0] * parts * rows))
        orders = [range(part, rows * parts, parts) for part in range(parts)]
        with cgutils.for_range(builder, steps) as loop:
            values = builder.fmul(load(loop.index), signs)
            step = at(target, loop.index, i64(parts * plane_bytes))
            if rows == width.literal_value and parts * plane_bytes % 16 == 0:
                # Past the cache, at twice the speed: a block is far larger, and another task reads it.
                # Taking the GIL on return is the fence that such stores need.
                store(values, [lane for order in orders for lane in order], step, streamed=True)
            else:
                for part, order in enumerate(orders):
                    store(values, order, at(step, i64(part), i64(plane_bytes)), streamed=False)

    return types.void(count, adjacent, width, planes, real_bytes, operands), emit


_copy_rows = intrinsic(prefer_literal=True)(_type_copy_rows)


@functools.cache
def pack_kernel(width: int, dtype: DType) -> Kernel:
    """Compile the copy of a (batch, rows, K) piece to its place in a packed block."""
    planes = planes_of(dtype)
    real_bytes = dtype.itemsize // planes

    def pack(piece: Array, packed: Array, first_row: int, first_step: int, conjugate: int) -> None:
        batches, rows, depth = piece.shape
        _, row_stride, step_stride = piece.strides
        panel_depth, step_bytes = packed.shape[3], width * planes * real_bytes
        adjacent = row_stride == planes * real_bytes
        most_steps = _STEPS_AT_ONCE if abs(row_stride) < abs(step_stride) and rows > width else depth
        for batch in range(batches):
            k = 0
            while k < depth:
                p, at = divmod(first_step + k, panel_depth)
                steps = min(most_steps, depth - k, panel_depth - at)
                source = np.intp(piece.ctypes.data) + batch * piece.strides[0] + k * step_stride
                target = np.intp(packed.ctypes.data) + batch * packed.strides[0] + p * packed.strides[1]
                row = 0
                while row < rows:
                    panel, lane = divmod(first_row + row, width)
                    place = target + panel * packed.strides[2] + at * step_bytes + lane * real_bytes
                    operands = source + row * row_stride, row_stride, step_stride, steps, place, conjugate
                    left = min(width - lane, rows - row)  # less than a panel where the piece starts or ends
                    if left == width and adjacent:
                        _copy_rows(width, 1, width, planes, real_bytes, operands)
                        row += width
                    elif left == width:
                        _copy_rows(width, 0, width, planes, real_bytes, operands)
                        row += width
                    elif left >= 4 and adjacent:
                        _copy_rows(4, 1, width, planes, real_bytes, operands)
                        row += 4
                    else:
                        _copy_rows(1, 1, width, planes, real_bytes, operands)
                        row += 1
                k += steps

    packed = strided(np.finfo(dtype).dtype, 5, writable=True)
    return compile_variant(pack, (width, planes, real_bytes), strided(dtype, 3), packed, *[types.intp] * 3)
