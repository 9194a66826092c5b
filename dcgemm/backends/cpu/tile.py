"""The register tile, and how one is chosen for a shape."""

import functools
import itertools
from dataclasses import dataclass

from dcgemm.backends.cpu.target import Target
from dcgemm.core.arrays import DType
from dcgemm.core.region import ceil_div

_FMA_PORTS = _LOAD_PORTS = 2
_FMA_LATENCY = 4
_BYTES_PER_CYCLE = 2  # moved to or from memory


@dataclass(frozen=True)
class Tile:
    """`rows` × `columns` elements of the result, held in registers.

    One operand is broadcast along the rows; the other is loaded as `vectors` vectors of `lanes` numbers.
    """

    rows: int
    vectors: int
    lanes: int
    transposed: bool = False  # computes Cᵀ = Bᵀ·Aᵀ, so that M, not N, fills the lanes

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes

    @property
    def shape(self) -> tuple[int, int]:
        """Its extent along M and N."""
        return (self.columns, self.rows) if self.transposed else (self.rows, self.columns)

    def registers(self, planes: int) -> int:
        return planes // passes_of(planes) * self.vectors * (self.rows + 1) + 2

    def cycles(self, planes: int) -> float:
        """For one step along K: the slowest of the arithmetic, the loads and the chain of additions."""
        arithmetic = planes * planes // passes_of(planes) * self.rows * self.vectors / _FMA_PORTS
        loads = planes * (self.rows + self.vectors) / _LOAD_PORTS
        return max(arithmetic, loads, planes * _FMA_LATENCY)


def planes_of(dtype: DType, method: str = "4m") -> int:
    """Real numbers per packed element: its parts, and for 3M also their sum."""
    return {"4m": 2, "3m": 3}[method] if dtype.kind == "c" else 1


def passes_of(planes: int) -> int:
    """Over a tile. 3M takes one plane at a time: all at once would need too many loads."""
    return 3 if planes == 3 else 1


def standard_tile(target: Target, dtype: DType, method: str = "4m") -> Tile:
    """Six rows, and accumulators in three quarters of the registers."""
    planes, lanes = planes_of(dtype, method), target.vector_bytes * planes_of(dtype) // dtype.itemsize
    return Tile(6, target.registers * passes_of(planes) // (8 * planes), lanes)


@functools.lru_cache
def choose_tile(target: Target, dtype: DType, batch: int, m: int, n: int, k: int, method: str = "4m") -> Tile:
    """The standard tile, unless it would waste enough on padding to be worth compiling another."""
    planes = planes_of(dtype, method)

    def seconds(tile: Tile) -> float:
        tile_m, tile_n = tile.shape
        down, across = ceil_div(m, tile_m), ceil_div(n, tile_n)
        padded_m, padded_n = down * tile_m, across * tile_n
        moved = (padded_m + padded_n) * k + padded_m * padded_n * (3 if tile.transposed else 1)
        cycles = down * across * k * tile.cycles(planes) + moved * dtype.itemsize / _BYTES_PER_CYCLE
        return batch * cycles / target.clock

    standard = standard_tile(target, dtype, method)
    if seconds(standard) < 0.02:
        return standard
    widths = [standard.lanes >> shift for shift in range(standard.lanes.bit_length())]
    tiles = itertools.starmap(
        Tile, itertools.product((6, 8, 4, 5, 3, 2, 1), (4, 3, 2, 1), widths, (False, True))
    )
    best = min((tile for tile in tiles if tile.registers(planes) <= target.registers), key=seconds)
    return best if seconds(best) < 0.9 * seconds(standard) else standard
