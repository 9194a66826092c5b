"""Exact products of 4- and 8-bit samples on the processor's integer units.

A pad only turns its block, to (K, rows). Its real and imaginary parts then are rows of their own, so one real
product gives Ar·Br, Ar·Bi, Ai·Br and Ai·Bi. No sample is negated, which −128 would not survive.
"""

import functools
import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
from numba import types

from dcgemm.backends.batches import stacks
from dcgemm.backends.cpu.fused import FusedBackend, Transposed, result_shape
from dcgemm.backends.cpu.fused_model import FusedModel
from dcgemm.backends.cpu.int8 import panels, tile
from dcgemm.backends.cpu.int8.panels import AREA, multiply_panels, run_from, wanted
from dcgemm.backends.cpu.int8.tile import begin, end, pack_cell
from dcgemm.backends.cpu.int8.units import CELL, TILE, Unit
from dcgemm.backends.cpu.jit import Kernel, compile_variant, stamp, strided
from dcgemm.backends.protocol import Cancellation
from dcgemm.core.arrays import Allocate, Array
from dcgemm.core.region import Shape, ceil_div

_CHAIN = 1 << 16  # steps of K whose sum fits in 32 bits
_INT8 = np.dtype(np.int8)


@dataclass(frozen=True, kw_only=True)
class ExactModel(FusedModel):
    unit: Unit

    def working_shapes(self, shape: Shape, depth: int) -> list[Shape]:
        """Give the bytes of one matrix: a panel of K of A and of B, and the tiles of sums."""
        down, across = map(ceil_div, shape[-2:], self.tile)
        panel = self.unit.panels(depth)[1] * self.unit.cell_bytes
        return [(down, panel), (across, panel), (down * across, 4 * AREA)]

    def working_bytes(self, shape: Shape, depth: int) -> int:
        return sum(map(math.prod, self.working_shapes(shape, max(depth, 1))))


@dataclass(frozen=True)
class ExactBackend(FusedBackend):
    """Its pads hold int8, or pairs of them."""

    unit: Unit

    @property
    def parts(self) -> int:
        return self.held[0].itemsize

    @functools.cached_property
    def model(self) -> ExactModel:
        side = TILE // self.parts
        return ExactModel(
            f"int8 on {self.unit.name}",
            (side, side),
            self.sum_type.itemsize,
            flop_rate=2 * self.unit.rate,
            pack_rate=3e9,
            scratch=super().model.scratch,
            sum_seconds=1e-9 * self.parts,
            held=(self.parts, self.parts),
            arithmetic_itemsize=self.sum_type.itemsize,
            panel_bytes=0,
            unit=self.unit,
        )

    def prepare(self) -> None:
        _kernel(self.unit, self.parts, self.sum_type.itemsize // self.parts)

    def multiply(
        self,
        a: Transposed,
        b: Transposed,
        total: Array | None,
        allocate: Allocate,
        cancellation: Cancellation,
        counts: Counter[str] | None = None,
        diagonal: int | None = None,
    ) -> Array:
        shape, depth, real = result_shape(a, b), a.values.shape[-2], np.finfo(self.sum_type).dtype
        result = allocate(shape, self.sum_type)
        room = tuple(allocate(extents, _INT8) for extents in self.model.working_shapes(shape, depth))
        left, right = (
            np.broadcast_to(x.values, shape[:-2] + x.values.shape[-2:]).view(_INT8) for x in (a, b)
        )
        old, new = (result if total is None else total).view(real), result.view(real)
        signs, highest = (
            (1 - 2 * a.conjugate, 1 - 2 * b.conjugate),
            shape[-1] if diagonal is None else diagonal,
        )
        kernel = _kernel(self.unit, self.parts, real.itemsize)
        for stack in stacks(shape[:-2]):
            arrays = left[stack], right[stack], old[stack], new[stack]
            kernel(*arrays, total is not None, signs, highest, room, cancellation.flag)
        return result


@functools.cache
def _kernel(unit: Unit, parts: int, real_bytes: int) -> Kernel:
    """Compile `new = old + a·b`, for blocks of (batch, K, real rows). The sums are given as reals."""
    number, cell_bytes, cache_bytes, side = unit.number, unit.cell_bytes, unit.cache_bytes, TILE // parts

    def exact(
        a: Array,
        b: Array,
        old: Array,
        new: Array,
        has_old: bool,
        signs: Any,
        highest: int,
        room: Any,
        cancelled: Array,
    ) -> None:
        depth, (for_a, for_b, sums), edge = a.shape[1], room, np.empty((CELL, TILE), np.int8)
        panel_depth = for_a.shape[1] // cell_bytes * CELL
        chain = _CHAIN // panel_depth * panel_depth

        def cell_at(block: Array, step: int, row: int) -> tuple[Any, int]:
            """Give a cell's address and stride. It may run on into other rows, but not past the block."""
            stride, beyond = block.strides[0], row + TILE - block.shape[1]
            if step + CELL <= depth and beyond <= (depth - step - CELL) * stride:
                return np.intp(block.ctypes.data) + step * stride + row, stride
            edge[:] = 0
            for k in range(min(CELL, depth - step)):
                for at in range(TILE - max(beyond, 0)):
                    edge[k, at] = block[step + k, row + at]
            return np.intp(edge.ctypes.data), TILE

        begin((number,), ())
        for batch in range(len(new)):
            left, right = a[batch], b[batch]
            for k in range(0, depth, panel_depth):
                if cancelled[0]:
                    break
                cells = -(-min(panel_depth, depth - k) // CELL)
                for cell in range(cells):
                    for i in range(len(for_a)):
                        source, stride = cell_at(left, k + cell * CELL, i * TILE)
                        target = np.intp(for_a.ctypes.data) + i * for_a.shape[1] + cell * cell_bytes
                        pack_cell((number, 0, 0), (source, stride, target))
                    for j in range(len(for_b)):
                        source, stride = cell_at(right, k + cell * CELL, j * TILE)
                        target = np.intp(for_b.ctypes.data) + j * for_b.shape[1] + cell * cell_bytes
                        pack_cell((number, 1, 0), (source, stride, target))
                multiply_panels(
                    number, for_a, for_b, cells, (cache_bytes, side, highest), sums, 0, k % chain, 0
                )
                if (k + panel_depth) % chain and k + panel_depth < depth:
                    continue
                tiles, line = sums.view(np.int32), np.empty(TILE, np.float64)
                for row in range(new.shape[1]):
                    before, after = (new if k >= chain else old)[batch, row], new[batch, row]
                    for j in range(wanted(row // side, len(for_b), side, highest)):
                        found = tiles[row // side * len(for_b) + j, row % side * parts * TILE :]
                        for at in range(0, TILE, parts):
                            line[at] = found[at]
                            if parts == 2:
                                line[at] -= signs[0] * signs[1] * float(found[TILE + at + 1])
                                line[at + 1] = signs[1] * float(found[at + 1]) + signs[0] * float(
                                    found[TILE + at]
                                )
                        there, here = run_from(before, j * TILE), run_from(after, j * TILE)
                        for at in range(min(TILE, len(after) - j * TILE)):
                            here[at] = line[at] + (there[at] if has_old or k >= chain else 0)
        end((number,), ())

    block, real = strided(np.int8, 3), np.dtype(f"f{real_bytes}")
    arrays = block, block, strided(real, 3), strided(real, 3, writable=True)
    others = types.boolean, types.UniTuple(types.intp, 2), types.intp, types.UniTuple(types.int8[:, ::1], 3)
    variant = number, cache_bytes, parts, real_bytes, stamp(tile, panels)
    return compile_variant(exact, variant, *arrays, *others, strided(np.uint8, 1))
