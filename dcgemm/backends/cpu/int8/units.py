"""The instructions with which a processor multiplies 8-bit integers."""

import ctypes
import functools
import sys
from dataclasses import dataclass

from dcgemm.backends.cpu.internals import code_target
from dcgemm.backends.cpu.target import assembly_of
from dcgemm.core.region import ceil_div, round_up

TILE = 32  # real rows and columns of the result, whichever unit computes them
CELL = 64  # steps of K that are packed together

_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18


@dataclass(frozen=True, order=True)
class Unit:
    """A processor that has one unit has all those before it."""

    number: int
    name: str
    lanes: int  # of 32 bits, in a vector
    rate: float  # real multiply-adds per second and slot, typical: the planner's estimate
    depth_panel: int  # steps of K that a tile sums in registers
    cache_bytes: int  # of packed B to keep in L2
    itemsize: int = 1  # of a packed number
    unsigned: bool = False  # A must be, so it is packed plus 128
    by_rows: bool = False  # a cell of A holds each row's steps together

    @property
    def cell_bytes(self) -> int:
        return TILE * CELL * self.itemsize

    def panels(self, depth: int) -> tuple[int, int]:
        """Give the number of equal panels that hold `depth` steps of K, and the cells in each."""
        cells = round_up(ceil_div(depth, ceil_div(depth, self.depth_panel)), CELL) // CELL
        return ceil_div(depth, cells * CELL), cells


UNITS = PLAIN, AVX2, AVX_VNNI, AVX512_VNNI, AMX = (
    Unit(0, "a plain loop", 4, 4e9, 512, 256 << 10, by_rows=True),  # with the layout of AMX
    Unit(1, "AVX2", 8, 70e9, 256, 256 << 10, itemsize=2),
    Unit(2, "AVX-VNNI", 8, 150e9, 512, 512 << 10, unsigned=True),
    Unit(3, "AVX-512 VNNI", 16, 250e9, 512, 512 << 10, unsigned=True),
    Unit(4, "AMX", 16, 750e9, 2048, 768 << 10, by_rows=True),
)


@functools.cache
def host_unit() -> Unit:
    """Find the best unit that Numba compiles for, and that the system lets this process use."""
    if "ymm" not in assembly_of("mul <16 x i16>"):
        return PLAIN
    features = code_target()[2].split(",")
    if "+amx-int8" in features and "+avx512vnni" in features and _may_use_tiles():
        return AMX
    return AVX512_VNNI if "+avx512vnni" in features else AVX_VNNI if "+avxvnni" in features else AVX2


def _may_use_tiles() -> bool:
    """Ask Linux, which otherwise kills a process at its first tile instruction."""
    return sys.platform == "linux" and not ctypes.CDLL(None).syscall(
        _ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA
    )
