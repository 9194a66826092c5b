"""The sizes of the back end that packs late: of its pads, and of the parts in which it takes a block."""

import math
from dataclasses import dataclass

from dcgemm.backends.model import KernelModel, Side
from dcgemm.core.region import Shape, ceil_div, leading, round_up

LONGEST_CHAIN = 1 << 14  # terms that are summed in single precision
_PART_BYTES = 1 << 20  # still in cache when it is reduced, and enough to repay its Python
_PART_FLOPS = 1 << 32  # so that a cancellation is prompt


@dataclass(frozen=True, kw_only=True)
class FusedModel(KernelModel):
    held: tuple[int, int]  # bytes per element in the pads of A and B
    arithmetic_itemsize: int
    panel_bytes: int

    @property
    def packed_itemsize(self) -> int:
        return max(self.held)

    def packed_bytes(self, side: Side, shape: Shape) -> int:
        return math.prod(shape) * self.held[side]

    def twin_bytes(self, shape: Shape) -> int:
        return 0

    def sum_bytes(self, shape: Shape) -> int:
        return math.prod(shape) * self.itemsize

    def working_bytes(self, shape: Shape, depth: int) -> int:
        """The panels, and a part: as the kernel leaves it, as a sum, and twice more to reduce it."""
        return self.panel_bytes + 4 * super().sum_bytes(self.part_of(shape, depth))

    def part_of(self, shape: Shape, depth: int) -> Shape:
        """Squarish, and then of as many matrices as fit."""
        *batch, rows, columns = shape
        area = min(_PART_BYTES // self.arithmetic_itemsize, _PART_FLOPS // min(depth, LONGEST_CHAIN))

        def evenly(length: int, most: int, tile: int) -> int:
            return min(length, round_up(ceil_div(length, ceil_div(length, most)), tile))

        m = evenly(rows, max(math.isqrt(area), area // round_up(columns, self.tile[1])), self.tile[0])
        n = evenly(columns, max(1, area // round_up(m, self.tile[0])), self.tile[1])
        return (*leading(tuple(batch), max(1, area // math.prod(map(round_up, (m, n), self.tile)))), m, n)
