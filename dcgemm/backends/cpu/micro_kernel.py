"""The micro-kernel: the code for one tile of a product, emitted as LLVM vectors.

    4M:  Cr += Ar·Br − Ai·Bi        Ci += Ar·Bi + Ai·Br
    3M:  Cr += Ar·Br − Ai·Bi        Ci += (Ar + Ai)·(Br + Bi) − Ar·Br − Ai·Bi

Operands are packed as `pack.py` describes. C is a plain row-major matrix, padded to whole tiles.
Plain Numba loops reach neither the full vector width nor a tile that stays in registers.
"""

import functools
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from dcgemm.backends.cpu.internals import cgutils
from dcgemm.backends.cpu.tile import Tile, passes_of

Value = Any  # of LLVM IR
Sums = list[list[list[Value]]]  # [row][vector][plane]: stack slots, which LLVM turns into registers

DEPTH_PANEL = 256  # steps of K that a tile sums in registers
_UNROLL = 4
_CACHE_LINE = 64
_I8, _I32, _I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)


class MicroKernel:
    """Emits the code for one tile. Addresses are integers; offsets and strides are in bytes."""

    def __init__(self, builder: ir.IRBuilder, tile: Tile, planes: int, real_bytes: int) -> None:
        self.builder, self.tile, self.planes, self.real_bytes = builder, tile, planes, real_bytes
        self.parts = min(planes, 2)  # of an element of C
        self.real = ir.FloatType() if real_bytes == 4 else ir.DoubleType()
        self.vector = ir.VectorType(self.real, tile.lanes)
        self.vector_bytes = tile.lanes * real_bytes

    def emit(self, *operands: Value) -> None:
        depth, panel_depth, a, b, old, new, stride, ahead = operands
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
            self._look_ahead(ahead, k)
            self._steps(sums, a, b, k, _UNROLL)
        with cgutils.for_range_slice(self.builder, unrolled, depth, _I64(1)) as (k, _):
            self._steps(sums, a, b, k, 1)

    def _look_ahead(self, ahead: Value, k: Value) -> None:
        self._prefetch(self._advance(ahead, k, _CACHE_LINE // _UNROLL), locality=2)

    def _steps(self, sums: Sums, a: Value, b: Value, k: Value, count: int) -> None:
        """`count` rank-one updates, from step `k` on."""
        b_plane, at_once = self.tile.vectors * self.vector_bytes, len(sums[0][0])
        b = self._advance(b, k, at_once * b_plane)
        for step in range(count):
            planes = range(step * at_once, (step + 1) * at_once)
            columns = [
                [self._load(b, p * b_plane + v * self.vector_bytes, self.vector) for p in planes]
                for v in range(self.tile.vectors)
            ]
            for row, row_sums in enumerate(sums):
                x = [self._broadcast(part) for part in self._element(a, k, step, row, at_once)]
                for slots, y in zip(row_sums, columns, strict=True):
                    for total, part in zip(slots, y, strict=True):
                        self._accumulate(total, x[0], part)
                if self.planes == 2:
                    for (real, imaginary), y in zip(row_sums, columns, strict=True):
                        self._accumulate(real, self.builder.fneg(x[1]), y[1])
                        self._accumulate(imaginary, x[1], y[0])

    def _element(self, a: Value, k: Value, step: int, row: int, planes: int) -> list[Value]:
        """Load the planes of A's element in a row, `step` steps after `k`."""
        plane_bytes = self.tile.rows * self.real_bytes
        a, first = (
            self._advance(a, k, planes * plane_bytes),
            step * planes * plane_bytes + row * self.real_bytes,
        )
        return [self._load(a, first + plane * plane_bytes, self.real) for plane in range(planes)]

    def _store_tile(self, sums: Sums, old: Value | None, new: Value, stride: Value) -> None:
        """new = old + sums. Each panel is summed from zero, which keeps the rounding error small."""
        builder = self.builder
        for row, row_sums in enumerate(sums):
            for v, slots in enumerate(row_sums):
                offset, value = v * self.parts * self.vector_bytes, self._finished(slots)
                if old is not None:
                    value = builder.fadd(
                        value, self._load(self._advance(old, stride, row), offset, value.type)
                    )
                target = self._pointer(self._advance(new, stride, row), offset, value.type)
                builder.store(value, target, align=1)

    def _finished(self, slots: list[Value]) -> Value:
        """Give a vector of sums as the result holds them, with each one's parts side by side."""
        builder, lanes = self.builder, self.tile.lanes
        parts = [builder.load(slot) for slot in slots]
        if self.planes == 3:
            reals, imaginaries, both = parts
            parts = [builder.fsub(reals, imaginaries), builder.fsub(builder.fsub(both, reals), imaginaries)]
        interleave = self._mask([part * lanes + lane for lane in range(lanes) for part in range(self.parts)])
        return builder.shuffle_vector(parts[0], parts[-1], interleave)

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


def tile_intrinsic(kind: type[MicroKernel]) -> Any:
    """Make what a kernel calls for one tile: with its sizes as literals, and the operands of `kind.emit`."""

    def typed(
        _: Any, rows: Any, vectors: Any, lanes: Any, planes: Any, real_bytes: Any, operands: Any
    ) -> Any:
        tile = Tile(rows.literal_value, vectors.literal_value, lanes.literal_value)

        def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: list[Value]) -> None:
            kernel = kind(builder, tile, planes.literal_value, real_bytes.literal_value)
            kernel.emit(*cgutils.unpack_tuple(builder, arguments[-1]))

        return types.void(rows, vectors, lanes, planes, real_bytes, operands), emit

    return intrinsic(prefer_literal=True)(typed)


multiply_tile = tile_intrinsic(MicroKernel)
