"""The product kernel for blocks that are not packed yet. It widens and packs what fits in L2 as it goes.

Blocks are (batch, K, rows), with adjacent rows, of the arithmetic's type or of 8- or 16-bit integers.
Panels are laid out as `pack.py` describes.
"""

import functools
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from dcgemm.backends.cpu import micro_kernel
from dcgemm.backends.cpu.internals import cgutils
from dcgemm.backends.cpu.jit import Kernel, compile_variant, stamp, strided
from dcgemm.backends.cpu.micro_kernel import DEPTH_PANEL, multiply_tile
from dcgemm.backends.cpu.tile import Tile, passes_of, planes_of
from dcgemm.core.arrays import Array, DType

A_PANELS = 4  # packed at once, so that whole cache lines of the block are used
_I32, _I64 = ir.IntType(32), ir.IntType(64)


def _type_pack_panels(_: Any, width: Any, planes: Any, real_bytes: Any, operands: Any) -> Any:
    """Pack `panels` panels, a step at a time. The last may run on into other rows, but not past `end`."""
    rows, parts, size = width.literal_value, min(planes.literal_value, 2), real_bytes.literal_value
    three = planes.literal_value == 3
    reals = ir.VectorType(ir.FloatType() if size == 4 else ir.DoubleType(), rows * parts)

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: list[Any]) -> None:
        source, stride, end, itemsize, conjugate, steps, panels, target, panel_depth = cgutils.unpack_tuple(
            builder, arguments[-1]
        )
        plane_bytes = builder.mul(panel_depth, _I64(rows * size))
        flip = builder.icmp_unsigned("!=", conjugate, _I64(0))
        sign = ir.VectorType(reals.element, rows)
        sign = builder.select(flip, sign([-1.0] * rows), sign([1.0] * rows))
        spare = cgutils.alloca_once_value(builder, reals(None))

        def moved(address: Any, index: Any, stride: Any) -> Any:
            return builder.add(
                address, builder.mul(index, _I64(stride) if isinstance(stride, int) else stride)
            )

        def load(address: Any, of: Any, nbytes: int) -> Any:
            pointer, left = builder.inttoptr(address, of.as_pointer()), builder.sub(end, address)
            beyond = builder.icmp_signed("<", left, _I64(nbytes))
            with builder.if_then(beyond, likely=False):
                cgutils.raw_memcpy(builder, spare, pointer, left, 1)
            return builder.load(
                builder.select(beyond, builder.bitcast(spare, pointer.type), pointer), align=1
            )

        def pack(stored: Any, part_bytes: int) -> None:
            nbytes = rows * parts * part_bytes
            with cgutils.for_range(builder, steps) as step, cgutils.for_range(builder, panels) as panel:
                values = load(moved(moved(source, step.index, stride), panel.index, nbytes), stored, nbytes)
                orders = (list(range(part, rows * parts, parts)) for part in range(parts))
                split = [builder.shuffle_vector(values, values, ir.VectorType(_I32, rows)(o)) for o in orders]
                split = split if stored is reals else [builder.sitofp(part, sign.type) for part in split]
                split[1:] = (builder.fmul(part, sign) for part in split[1:])
                split += [builder.fadd(*split)] if three else []
                place = moved(target, panel.index, builder.mul(plane_bytes, _I64(len(split))))
                place = moved(place, step.index, rows * size * len(split) // passes_of(len(split)))
                for plane, numbers in enumerate(split):
                    address = moved(place, _I64(plane), plane_bytes if three else rows * size)
                    builder.store(numbers, builder.inttoptr(address, sign.type.as_pointer()), align=1)

        for part_bytes in (1, 2, size):
            with builder.if_then(builder.icmp_signed("==", itemsize, _I64(parts * part_bytes))):
                integers = ir.VectorType(ir.IntType(8 * part_bytes), rows * parts)
                pack(reals if part_bytes == size else integers, part_bytes)

    return types.void(width, planes, real_bytes, operands), emit


_pack_panels = intrinsic(prefer_literal=True)(_type_pack_panels)


def describe(block: Array, conjugate: bool) -> tuple[int, ...]:
    """A block as the kernel takes it. Any type will then do for one compiled variant."""
    address, (batches, depth, rows), strides = block.ctypes.data, block.shape, block.strides
    end = address + (batches - 1) * strides[0] + (depth - 1) * strides[1] + rows * block.itemsize
    return address, strides[0] * (batches > 1), strides[1], end, block.itemsize, int(conjugate)


@functools.cache
def fused_kernel(tile: Tile, dtype: DType, planes: int) -> Kernel:
    """Compile `new = a·b`, for the tiles that meet the band lowest ≤ column − row ≤ highest."""
    rows, vectors, lanes, columns = tile.rows, tile.vectors, tile.lanes, tile.columns
    real_bytes, tile_bytes = dtype.itemsize // planes_of(dtype), columns * dtype.itemsize

    def fused(a: Any, b: Any, new: Array, depth: int, lowest: int, highest: int, room: Array) -> None:
        a_panels, b_panels, stride = new.shape[1] // rows, new.shape[2] // columns, new.strides[1]
        panel_depth = min(depth, DEPTH_PANEL)
        a_bytes, b_bytes = (
            (planes * real_bytes * panel_depth * rows),
            (planes * real_bytes * panel_depth * columns),
        )
        a_room = np.intp(room.ctypes.data)
        b_room = a_room + (A_PANELS * a_bytes + 63) // 64 * 64
        groups = -(-b_panels // ((a_room + room.size - b_room) // b_bytes))
        group = -(-b_panels // groups)
        for batch in range(len(new)):
            new_at = np.intp(new.ctypes.data) + batch * new.strides[0]
            for first in range(0, b_panels, group):
                last = min(first + group, b_panels)
                for k in range(0, depth, panel_depth):
                    steps = min(panel_depth, depth - k)
                    source = b[0] + batch * b[1] + k * b[2] + first * columns * b[4]
                    of_b = source, b[2], b[3], b[4], b[5], steps, last - first, b_room, panel_depth
                    _pack_panels(columns, planes, real_bytes, of_b)
                    packed = 0  # A's panels up to this one have been
                    for i in range(a_panels):
                        start = max(first, (i * rows + lowest) // columns)
                        stop = min(last, (i * rows + rows - 1 + highest) // columns + 1)
                        if start < stop and i >= packed:
                            packed, count = i + A_PANELS, min(A_PANELS, a_panels - i)
                            source = a[0] + batch * a[1] + k * a[2] + i * rows * a[4]
                            of_a = source, a[2], a[3], a[4], a[5], steps, count, a_room, panel_depth
                            _pack_panels(rows, planes, real_bytes, of_a)
                        a_panel = a_room + (i - packed + A_PANELS) * a_bytes
                        for j in range(start, stop):
                            at, b_panel = (
                                new_at + i * rows * stride + j * tile_bytes,
                                b_room + (j - first) * b_bytes,
                            )
                            operands = (
                                steps,
                                panel_depth,
                                a_panel,
                                b_panel,
                                at if k else 0,
                                at,
                                stride,
                                a_panel,
                            )
                            multiply_tile(rows, vectors, lanes, planes, real_bytes, operands)

    variant = rows, vectors, lanes, planes, real_bytes, stamp(micro_kernel)
    block, sums = types.UniTuple(types.intp, 6), strided(dtype, 3, writable=True)
    return compile_variant(fused, variant, block, block, sums, *[types.intp] * 3, types.uint8[::1])
