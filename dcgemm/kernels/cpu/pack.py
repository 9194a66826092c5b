"""The pad kernel: copies part of an operand into the order in which the micro-kernel reads it.

A packed block is an array of reals, (batch, panel of K, panel of rows, step along K, plane × row).
One step holds the real parts of a panel's `width` rows, then their imaginary parts.
"""

import functools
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


def _type_split_step(_: Any, width: Any, planes: Any, real_bytes: Any, adjacent: Any, operands: Any) -> Any:
    """Copy one step of one panel: load `width` elements, split them into planes, and store those."""
    rows, parts, size = width.literal_value, planes.literal_value, real_bytes.literal_value
    i32, i64 = ir.IntType(32), ir.IntType(64)
    real = ir.FloatType() if size == 4 else ir.DoubleType()
    step = ir.VectorType(real, rows * parts)

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: list[Any]) -> None:
        source, stride, target, conjugate = cgutils.unpack_tuple(builder, arguments[-1])

        def load(address: Any, of: Any) -> Any:
            return builder.load(builder.inttoptr(address, of.as_pointer()), align=1)

        def gather() -> Any:
            # A complex64 moves as one 64-bit word, which halves the loads.
            word, words = (real, parts) if parts * size != 8 else (ir.DoubleType(), 1)
            vector = ir.VectorType(word, rows * words)(ir.Undefined)
            for row in range(rows):
                element = builder.add(source, builder.mul(stride, i64(row)))
                for part in range(words):
                    value = load(builder.add(element, i64(part * size)), word)
                    vector = builder.insert_element(vector, value, i32(row * words + part))
            return builder.bitcast(vector, step)

        values = load(source, step) if adjacent.literal_value else gather()
        order = [row * parts + part for part in range(parts) for row in range(rows)]
        values = builder.shuffle_vector(values, values, ir.VectorType(i32, len(order))(order))
        if parts == 2:
            flip = builder.icmp_unsigned("!=", conjugate, i64(0))
            signs = builder.select(flip, step([1.0] * rows + [-1.0] * rows), step([1.0] * 2 * rows))
            values = builder.fmul(values, signs)
        builder.store(values, builder.inttoptr(target, step.as_pointer()), align=1)

    return types.void(width, planes, real_bytes, adjacent, operands), emit


_split_step = intrinsic(prefer_literal=True)(_type_split_step)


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
        sign = -1 if conjugate else 1
        for batch in range(batches):
            k = 0
            while k < depth:
                p, at = divmod(first_step + k, panel_depth)
                steps = min(most_steps, depth - k, panel_depth - at)
                row, (panel, lane) = 0, divmod(first_row, width)
                while row < rows:
                    count = min(width - lane, rows - row)
                    source = np.intp(piece.ctypes.data) + batch * piece.strides[0] + row * row_stride
                    source += k * step_stride
                    target = np.intp(packed.ctypes.data) + batch * packed.strides[0] + p * packed.strides[1]
                    target += panel * packed.strides[2] + at * step_bytes
                    if count < width:  # the piece starts or ends inside this panel
                        for s in range(steps):
                            for r in range(count):
                                value = piece[batch, row + r, k + s]
                                packed[batch, p, panel, at + s, lane + r] = value.real
                                if planes == 2:
                                    packed[batch, p, panel, at + s, width + lane + r] = sign * value.imag
                    elif adjacent:
                        for s in range(steps):
                            operands = (
                                source + s * step_stride,
                                row_stride,
                                target + s * step_bytes,
                                conjugate,
                            )
                            _split_step(width, planes, real_bytes, 1, operands)
                    else:
                        for s in range(steps):
                            operands = (
                                source + s * step_stride,
                                row_stride,
                                target + s * step_bytes,
                                conjugate,
                            )
                            _split_step(width, planes, real_bytes, 0, operands)
                    row, panel, lane = row + count, panel + 1, 0
                k += steps

    packed = strided(np.finfo(dtype).dtype, 5, writable=True)
    return compile_variant(pack, (width, planes, real_bytes), strided(dtype, 3), packed, *[types.intp] * 3)
