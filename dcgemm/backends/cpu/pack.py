"""The pad kernel: copies part of an operand into the order in which the micro-kernel reads it.

A packed block is an array of reals, (batch, panel of K, panel of rows, step along K, plane × row).
One step holds the real parts of a panel's `width` rows, then their imaginary parts.
3M adds their sums as a third plane. It takes one plane at a time, so its panels hold (plane, step, row).
The last panel is padded with copies of the last row, whose products are cropped in the end.
"""

import functools
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from dcgemm.backends.cpu import transpose
from dcgemm.backends.cpu.internals import cgutils
from dcgemm.backends.cpu.jit import Kernel, compile_variant, stamp, strided
from dcgemm.backends.cpu.tile import passes_of, planes_of
from dcgemm.backends.cpu.transpose import turned
from dcgemm.core.arrays import Array, DType

# With K strided, this many steps are read side by side: few enough streams for the prefetcher,
# and each panel still gets a run of whole cache lines.
_STEPS_AT_ONCE = 8
_SHORT_ROW = 2048  # bytes: too few for the processor to prefetch; doing it for it nearly doubles the speed
_NEITHER, _ROWS, _STEPS = range(3)  # which elements of a piece are adjacent


def _type_copy_rows(
    _: Any, count: Any, adjacent: Any, width: Any, planes: Any, real_bytes: Any, operands: Any
) -> Any:
    """Copy `count` rows of a panel, a step at a time: load their elements, and store them as planes."""
    rows, parts, size = count.literal_value, min(planes.literal_value, 2), real_bytes.literal_value
    step_bytes = width.literal_value * size * planes.literal_value // passes_of(planes.literal_value)
    i32, i64 = ir.IntType(32), ir.IntType(64)
    real = ir.FloatType() if size == 4 else ir.DoubleType()
    elements = ir.VectorType(real, rows * parts)

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: list[Any]) -> None:
        unpacked = cgutils.unpack_tuple(builder, arguments[-1])
        source, row_stride, last_row, step_stride, steps, target, plane_stride, conjugate = unpacked

        def moved(address: Any, index: Any, stride: Any) -> Any:
            return builder.add(address, builder.mul(index, stride))

        def load(address: Any, of: Any) -> Any:
            return builder.load(builder.inttoptr(address, of.as_pointer()), align=1)

        def gather(step: Any) -> Any:
            # A complex64 moves as one 64-bit word, which halves the loads.
            word, words = (real, parts) if parts * size != 8 else (ir.DoubleType(), 1)
            vector = ir.VectorType(word, rows * words)(ir.Undefined)
            for row in range(rows):
                clamped = builder.select(builder.icmp_signed("<", last_row, i64(row)), last_row, i64(row))
                for part in range(words):
                    value = load(moved(moved(step, clamped, row_stride), i64(part), i64(size)), word)
                    vector = builder.insert_element(vector, value, i32(row * words + part))
            return builder.bitcast(vector, elements)

        def prefetch_next_panel(step: Any) -> None:
            address = moved(moved(source, i64(rows), row_stride), step, i64(rows * parts * size))
            pointer = builder.inttoptr(address, ir.IntType(8).as_pointer())
            signature = ir.FunctionType(ir.VoidType(), [pointer.type, i32, i32, i32])
            prefetch = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
            builder.call(prefetch, [pointer, i32(0), i32(3), i32(1)])  # to read, into L1, as data

        def pick(values: Any, order: list[int]) -> Any:
            return builder.shuffle_vector(values, values, ir.VectorType(i32, len(order))(order))

        def store(values: Any, address: Any) -> None:
            nbytes = values.type.count * size
            if rows < width.literal_value or nbytes % 8:
                builder.store(values, builder.inttoptr(address, values.type.as_pointer()), align=1)
                return
            # Past the cache, at up to three times the speed: a block is far larger, and another task
            # reads it. Taking the GIL on return is the fence that such stores need.
            words = builder.bitcast(values, ir.VectorType(i64, nbytes // 8))
            each = [builder.extract_element(words, i32(at)) for at in range(nbytes // 8)]
            for at, word in enumerate(each if nbytes % 16 else [values]):
                pointer = builder.inttoptr(moved(address, i64(at), i64(8)), word.type.as_pointer())
                stored = builder.store(word, pointer, align=8 if nbytes % 16 else 16)
                stored.set_metadata("nontemporal", builder.module.add_metadata([i32(1)]))

        flip = builder.icmp_unsigned("!=", conjugate, i64(0))
        signs = builder.select(flip, elements([1.0, -1.0][:parts] * rows), elements([1.0] * parts * rows))
        orders = [list(range(part, rows * parts, parts)) for part in range(parts)]

        def put(values: Any, step: Any) -> None:
            values, place = builder.fmul(values, signs), moved(target, step, i64(step_bytes))
            if rows == width.literal_value and planes.literal_value == 2:
                store(pick(values, orders[0] + orders[1]), place)
            else:
                split = [pick(values, order) for order in orders]
                if planes.literal_value == 3:
                    split.append(builder.fadd(*split))
                for plane, numbers in enumerate(split):
                    store(numbers, moved(place, i64(plane), plane_stride))

        done = i64(0)
        if adjacent.literal_value == _STEPS and parts * size == 4 and rows % 4 == 0:
            # Words this small are too slow to gather one by one.
            done = builder.and_(steps, i64(-4))
            with cgutils.for_range_slice(builder, i64(0), done, i64(4)) as (step, _):
                start, lane = moved(source, step, step_stride), ir.VectorType(real, 4)
                lanes = [load(moved(start, i64(row), row_stride), lane) for row in range(rows)]
                for later, values in enumerate(turned(builder, lanes, 4)):
                    put(values, builder.add(step, i64(later)))
        with cgutils.for_range_slice(builder, done, steps, i64(1)) as (step, _):
            if adjacent.literal_value != _ROWS:
                with builder.if_then(builder.icmp_unsigned("<=", row_stride, i64(_SHORT_ROW))):
                    prefetch_next_panel(step)
            start = moved(source, step, step_stride)
            put(load(start, elements) if adjacent.literal_value == _ROWS else gather(start), step)

    return types.void(count, adjacent, width, planes, real_bytes, operands), emit


_copy_rows = intrinsic(prefer_literal=True)(_type_copy_rows)


@functools.cache
def pack_kernel(width: int, dtype: DType, planes: int) -> Kernel:
    """Compile the copy of a (batch, rows, K) piece, and `padding` more rows, into a packed block."""
    size, passes = dtype.itemsize, passes_of(planes)
    real_bytes = size // planes_of(dtype)

    def pack(
        piece: Array, packed: Array, first_row: int, first_step: int, padding: int, conjugate: int
    ) -> None:
        batches, rows, depth = piece.shape
        _, row_stride, step_stride = piece.strides
        panel_depth, step_bytes = packed.shape[3], width * real_bytes * planes // passes
        plane_stride = width * real_bytes * (panel_depth if passes > 1 else 1)
        most_steps = _STEPS_AT_ONCE if abs(row_stride) < abs(step_stride) and rows > width else depth
        for batch in range(batches):
            k = 0
            while k < depth:
                p, at = divmod(first_step + k, panel_depth)
                steps = min(most_steps, depth - k, panel_depth - at)
                source = np.intp(piece.ctypes.data) + batch * piece.strides[0] + k * step_stride
                target = np.intp(packed.ctypes.data) + batch * packed.strides[0] + p * packed.strides[1]
                row, (panel, lane) = 0, divmod(first_row, width)
                while row < rows + padding:
                    start = source + min(row, rows - 1) * row_stride
                    place = target + panel * packed.strides[2] + at * step_bytes + lane * real_bytes
                    operands = (
                        start,
                        row_stride,
                        rows - 1 - row,
                        step_stride,
                        steps,
                        place,
                        plane_stride,
                        conjugate,
                    )
                    count = 1 if lane or row + width > rows + padding else width
                    if count < width:  # the panel is shared with another piece
                        _copy_rows(1, _ROWS, width, planes, real_bytes, operands)
                    elif row_stride == size and row + width <= rows:
                        _copy_rows(width, _ROWS, width, planes, real_bytes, operands)
                    elif step_stride == size == 4 and row + width <= rows:
                        _copy_rows(width, _STEPS, width, planes, real_bytes, operands)
                    else:
                        _copy_rows(width, _NEITHER, width, planes, real_bytes, operands)
                    row, lane = row + count, lane + count
                    if lane == width:
                        panel, lane = panel + 1, 0
                k += steps

    packed = strided(np.finfo(dtype).dtype, 5, writable=True)
    return compile_variant(
        pack, (width, planes, real_bytes, stamp(transpose)), strided(dtype, 3), packed, *[types.intp] * 4
    )
