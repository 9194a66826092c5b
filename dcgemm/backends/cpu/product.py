"""The product kernel: a micro-kernel, emitted as LLVM vectors, inside cache-blocking loops.

    4M:  Cr += Ar·Br − Ai·Bi        Ci += Ar·Bi + Ai·Br
    3M:  Cr += Ar·Br − Ai·Bi        Ci += (Ar + Ai)·(Br + Bi) − Ar·Br − Ai·Bi

Operands are packed as `pack.py` describes. C is a plain row-major matrix, padded to whole tiles.
Plain Numba loops reach neither the full vector width nor a tile that stays in registers.
"""

import functools
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from dcgemm.backends.cpu.internals import cgutils
from dcgemm.backends.cpu.jit import Kernel, compile_variant, strided
from dcgemm.backends.cpu.tile import Tile, passes_of, planes_of
from dcgemm.core.arrays import Array, DType

Value = Any  # of LLVM IR
Sums = list[list[list[Value]]]  # [row][vector][plane]: stack slots, which LLVM turns into registers

DEPTH_PANEL = 256  # steps of K that a tile sums in registers
_UNROLL = 4
_CACHE_LINE = 64
_I8, _I32, _I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)


class _MicroKernel:
    """Emits the code for one tile. Addresses are integers; offsets and strides are in bytes."""

    def __init__(self, builder: ir.IRBuilder, tile: Tile, planes: int, real_bytes: int) -> None:
        self.builder, self.tile, self.planes, self.real_bytes = builder, tile, planes, real_bytes
        self.parts = min(planes, 2)  # of an element of C
        self.real = ir.FloatType() if real_bytes == 4 else ir.DoubleType()
        self.vector = ir.VectorType(self.real, tile.lanes)
        self.vector_bytes = tile.lanes * real_bytes

    def emit(
        self,
        depth: Value,
        panel_depth: Value,
        a: Value,
        b: Value,
        old: Value,
        new: Value,
        stride: Value,
        ahead: Value,
    ) -> None:
        builder = self.builder
        a, b, old_tile, new, ahead = (builder.inttoptr(x, _I8.as_pointer()) for x in (a, b, old, new, ahead))
        has_old = builder.icmp_unsigned("!=", old, _I64(0))
        self._prefetch_tile(new, stride)
        with builder.if_then(builder.and_(has_old, builder.icmp_unsigned("!=", old_tile, new))):
            self._prefetch_tile(old_tile, stride)

        sums = self._zeroed_sums()
        passes = passes_of(self.planes)
        for plane in range(passes):
            taken = [[slots[plane::passes] for slots in row] for row in sums]
            self._pass(taken, depth, a, b, ahead)
            a = self._advance(a, panel_depth, self.tile.rows * self.real_bytes)
            b = self._advance(b, panel_depth, self.tile.vectors * self.vector_bytes)
            ahead = self._advance(ahead, depth, _CACHE_LINE // _UNROLL)

        with builder.if_else(has_old) as (add, assign):
            with add:
                self._store_tile(sums, old_tile, new, stride)
            with assign:
                self._store_tile(sums, None, new, stride)

    def _pass(self, sums: Sums, depth: Value, a: Value, b: Value, ahead: Value) -> None:
        unrolled = self.builder.and_(depth, _I64(-_UNROLL))
        with cgutils.for_range_slice(self.builder, _I64(0), unrolled, _I64(_UNROLL)) as (k, _):
            self._prefetch(self._advance(ahead, k, _CACHE_LINE // _UNROLL), locality=2)
            self._steps(sums, a, b, k, _UNROLL)
        with cgutils.for_range_slice(self.builder, unrolled, depth, _I64(1)) as (k, _):
            self._steps(sums, a, b, k, 1)

    def _steps(self, sums: Sums, a: Value, b: Value, k: Value, count: int) -> None:
        """`count` rank-one updates, from step `k` on."""
        a_plane, b_plane = self.tile.rows * self.real_bytes, self.tile.vectors * self.vector_bytes
        at_once = len(sums[0][0])
        a, b = self._advance(a, k, at_once * a_plane), self._advance(b, k, at_once * b_plane)
        for step in range(count):
            planes = range(step * at_once, (step + 1) * at_once)
            columns = [
                [self._load(b, p * b_plane + v * self.vector_bytes, self.vector) for p in planes]
                for v in range(self.tile.vectors)
            ]
            for row, row_sums in enumerate(sums):
                x = [
                    self._broadcast(self._load(a, p * a_plane + row * self.real_bytes, self.real))
                    for p in planes
                ]
                for slots, y in zip(row_sums, columns, strict=True):
                    for total, part in zip(slots, y, strict=True):
                        self._accumulate(total, x[0], part)
                if self.planes == 2:
                    for (real, imaginary), y in zip(row_sums, columns, strict=True):
                        self._accumulate(real, self.builder.fneg(x[1]), y[1])
                        self._accumulate(imaginary, x[1], y[0])

    def _store_tile(self, sums: Sums, old: Value | None, new: Value, stride: Value) -> None:
        """new = old + sums. Each panel is summed from zero, which keeps the rounding error small."""
        builder, lanes = self.builder, self.tile.lanes
        interleave = self._mask([part * lanes + lane for lane in range(lanes) for part in range(self.parts)])
        for row, row_sums in enumerate(sums):
            for v, slots in enumerate(row_sums):
                offset, parts = v * self.parts * self.vector_bytes, [builder.load(slot) for slot in slots]
                if self.planes == 3:
                    reals, imaginaries, both = parts
                    parts = [
                        builder.fsub(reals, imaginaries),
                        builder.fsub(builder.fsub(both, reals), imaginaries),
                    ]
                value = builder.shuffle_vector(parts[0], parts[-1], interleave)
                if old is not None:
                    value = builder.fadd(
                        value, self._load(self._advance(old, stride, row), offset, value.type)
                    )
                target = self._pointer(self._advance(new, stride, row), offset, value.type)
                builder.store(value, target, align=1)

    def _prefetch_tile(self, tile: Value, stride: Value) -> None:
        for row in range(self.tile.rows):
            for offset in range(0, self.tile.vectors * self.parts * self.vector_bytes, _CACHE_LINE):
                self._prefetch(self._pointer(self._advance(tile, stride, row), offset, _I8), locality=2)

    def _accumulate(self, total: Value, x: Value, y: Value) -> None:
        name = f"llvm.fmuladd.v{self.tile.lanes}f{8 * self.real_bytes}"
        self.builder.store(self._call(name, self.vector, x, y, self.builder.load(total)), total)

    def _prefetch(self, pointer: Value, locality: int) -> None:
        for_reading, of_data = _I32(0), _I32(1)
        self._call("llvm.prefetch.p0", ir.VoidType(), pointer, for_reading, _I32(locality), of_data)

    def _call(self, name: str, returns: Any, *arguments: Value) -> Value:
        signature = ir.FunctionType(returns, [argument.type for argument in arguments])
        return self.builder.call(
            cgutils.get_or_insert_function(self.builder.module, signature, name), arguments
        )

    def _broadcast(self, scalar: Value) -> Value:
        first = self.builder.insert_element(self.vector(ir.Undefined), scalar, _I32(0))
        return self.builder.shuffle_vector(first, first, self._mask([0] * self.tile.lanes))

    def _zeroed_sums(self) -> Sums:
        slot = functools.partial(cgutils.alloca_once_value, self.builder, self.vector(None))
        return [
            [[slot() for _ in range(self.planes)] for _ in range(self.tile.vectors)]
            for _ in range(self.tile.rows)
        ]

    def _advance(self, pointer: Value, count: Value, step: int) -> Value:
        return self.builder.gep(pointer, [self.builder.mul(count, _I64(step))])

    def _pointer(self, base: Value, offset: int, to: Any) -> Value:
        return self.builder.bitcast(self.builder.gep(base, [_I64(offset)]), to.as_pointer())

    def _load(self, base: Value, offset: int, of: Any) -> Value:
        return self.builder.load(self._pointer(base, offset, of), align=1)

    @staticmethod
    def _mask(lanes: list[int]) -> Value:
        return ir.VectorType(_I32, len(lanes))(lanes)


def _type_multiply_tile(
    _: Any, rows: Any, vectors: Any, lanes: Any, planes: Any, real_bytes: Any, operands: Any
) -> Any:
    tile = Tile(rows.literal_value, vectors.literal_value, lanes.literal_value)

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: list[Value]) -> None:
        kernel = _MicroKernel(builder, tile, planes.literal_value, real_bytes.literal_value)
        kernel.emit(*cgutils.unpack_tuple(builder, arguments[-1]))

    return types.void(rows, vectors, lanes, planes, real_bytes, operands), emit


multiply_tile = intrinsic(prefer_literal=True)(_type_multiply_tile)


@functools.cache
def product_kernel(tile: Tile, dtype: DType, planes: int) -> Kernel:
    """Compile `new = old + a·b`, for the tiles that meet the band lowest ≤ column − row ≤ highest."""
    rows, vectors, lanes, columns = tile.rows, tile.vectors, tile.lanes, tile.columns
    real_bytes, tile_bytes = dtype.itemsize // planes_of(dtype), columns * dtype.itemsize

    def product(
        a: Array,
        b: Array,
        old: Array,
        new: Array,
        has_old: bool,
        depth: int,
        lowest: int,
        highest: int,
        cache_bytes: int,
        cancelled: Array,
    ) -> None:
        batches, depth_panels, a_panels, panel_depth, _ = a.shape
        b_panels, stride = b.shape[2], new.strides[1]
        a_bytes, b_bytes = a.strides[2], b.strides[2]
        # A group of B's panels stays in L2 while all of A's stream past it.
        # 3M's third plane is not counted: narrower groups cost more, in passes over A, than they save.
        groups = -(-b_panels // max(1, cache_bytes // (panel_depth * tile_bytes)))
        group = -(-b_panels // groups)
        for batch in range(batches):
            old_at = np.intp(old.ctypes.data) + batch * old.strides[0] if has_old else 0
            new_at = np.intp(new.ctypes.data) + batch * new.strides[0]
            for first in range(0, b_panels, group):
                for p in range(depth_panels):
                    if cancelled[0]:
                        return
                    steps = min(panel_depth, depth - p * panel_depth)
                    a_at = np.intp(a.ctypes.data) + batch * a.strides[0] + p * a.strides[1]
                    b_at = np.intp(b.ctypes.data) + batch * b.strides[0] + p * b.strides[1]
                    sum_at = new_at if p else old_at
                    for i in range(a_panels):
                        a_panel = a_at + i * a_bytes
                        start = max(first, (i * rows + lowest) // columns)
                        stop = min(first + group, b_panels, (i * rows + rows - 1 + highest) // columns + 1)
                        share = a_bytes // max(1, stop - start)
                        for j in range(start, stop):
                            offset = i * rows * stride + j * tile_bytes
                            before = sum_at + offset if sum_at else 0
                            # Each tile of the row prefetches its share of A's next panel.
                            ahead = a_panel + a_bytes + (j - start) * share
                            operands = (
                                steps,
                                panel_depth,
                                a_panel,
                                b_at + j * b_bytes,
                                before,
                                new_at + offset,
                                stride,
                                ahead,
                            )
                            multiply_tile(rows, vectors, lanes, planes, real_bytes, operands)

    packed = strided(np.finfo(dtype).dtype, 5)
    sums = strided(dtype, 3), strided(dtype, 3, writable=True)
    scalars = types.boolean, *[types.intp] * 4
    variant = rows, vectors, lanes, planes, real_bytes
    return compile_variant(product, variant, packed, packed, *sums, *scalars, strided(np.uint8, 1))
