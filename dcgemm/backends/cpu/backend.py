"""The kernel protocol on the CPU: lays out the buffers, and calls the compiled kernels on them."""

import functools
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from dcgemm.backends.batches import stacks
from dcgemm.backends.cpu.micro_kernel import DEPTH_PANEL
from dcgemm.backends.cpu.pack import pack_kernel
from dcgemm.backends.cpu.product import product_kernel
from dcgemm.backends.cpu.target import Target
from dcgemm.backends.cpu.tile import Tile, choose_tile, planes_of
from dcgemm.backends.model import KernelModel, Side
from dcgemm.backends.protocol import Cancellation
from dcgemm.core.arrays import Allocate, Array, DType, Piece, Reused, flops_per_term, strips
from dcgemm.core.region import Region, Shape, ceil_div, index, shape_of, whole
from dcgemm.core.samples import expand

_CONVERTED_BYTES = 256 << 10  # other types are converted in strips that stay in L2


@dataclass(frozen=True)
class Panels:
    """A packed block."""

    data: Array  # (*batch, panel of K, panel of rows, step, plane × row)
    width: int  # rows per panel
    rows: int
    depth: int

    @property
    def nbytes(self) -> int:
        return self.data.nbytes

    def part(self, region: Region) -> "Panels":
        rows = region[-1]
        panels = slice(rows.start // self.width, ceil_div(rows.stop, self.width))
        return Panels(self.data[index(region[:-1])][..., panels, :, :], self.width, len(rows), self.depth)


@dataclass(frozen=True)
class PaddedSum:
    data: Array  # (*batch, rows, columns), in whole tiles

    @property
    def nbytes(self) -> int:
        return self.data.nbytes


class ThreePlaneModel(KernelModel):
    """3M packs three reals for each complex number, and sums two."""

    @property
    def packed_itemsize(self) -> int:
        return self.itemsize * 3 // 2


@dataclass(frozen=True)
class CpuBackend:
    dtype: DType
    target: Target
    tile: Tile
    method: str = "4m"

    space = None

    @classmethod
    def for_shape(
        cls, dtype: DType, target: Target, batch: int, m: int, n: int, k: int, method: str = "4m"
    ) -> "CpuBackend":
        method = "3m" if method == "3m" and dtype.kind == "c" else "4m"
        return cls(dtype, target, choose_tile(target, dtype, batch, m, n, k, method), method)

    @property
    def planes(self) -> int:
        return planes_of(self.dtype, self.method)

    @functools.cached_property
    def model(self) -> KernelModel:
        tile = self.tile
        flops_per_cycle = flops_per_term(self.dtype) * tile.rows * tile.columns / tile.cycles(self.planes)
        return (ThreePlaneModel if self.planes == 3 else KernelModel)(
            f"{self.method.upper()} on {self.target.name}",
            tile.shape,
            self.dtype.itemsize,
            flop_rate=flops_per_cycle * self.target.clock,
            pack_rate=8e9,
            depth_panel=DEPTH_PANEL,
            scratch=_CONVERTED_BYTES,
        )

    def prepare(self) -> None:
        product_kernel(self.tile, self.dtype, self.planes)
        for width in self.tile.shape:
            pack_kernel(width, self.dtype, self.planes)

    def pack(
        self, side: Side, shape: Shape, pieces: Iterable[Piece], conjugate: bool, allocate: Allocate
    ) -> Panels:
        [packed] = self._pack({side: conjugate}, shape, pieces, allocate)
        return packed

    def pack_both(
        self, shape: Shape, pieces: Iterable[Piece], conjugate: bool, allocate: Allocate
    ) -> tuple[Panels, Panels]:
        a, b = self._pack({Side.A: conjugate, Side.B: not conjugate}, shape, pieces, allocate)
        return a, b

    def multiply(
        self,
        a: Panels,
        b: Panels,
        total: PaddedSum | None,
        allocate: Allocate,
        cancellation: Cancellation,
        counts: Counter[str] | None = None,
        diagonal: int | None = None,
    ) -> PaddedSum:
        lowest, highest = -a.rows, b.rows if diagonal is None else diagonal  # of column − row
        if self.tile.transposed:
            a, b, lowest, highest = b, a, -highest, -lowest
        batch = np.broadcast_shapes(a.data.shape[:-4], b.data.shape[:-4])
        left, right = (
            x if x.shape[:-4] == batch else np.broadcast_to(x, batch + x.shape[-4:]) for x in (a.data, b.data)
        )
        new = allocate((*batch, left.shape[-3] * a.width, right.shape[-3] * b.width), self.dtype)
        old = new if total is None else total.data
        kernel = product_kernel(self.tile, self.dtype, self.planes)
        for stack in stacks(batch):
            arrays = left[stack], right[stack], old[stack], new[stack]
            kernel(
                *arrays,
                total is not None,
                a.depth,
                lowest,
                highest,
                self.target.cache_bytes,
                cancellation.flag,
            )
        return PaddedSum(new)

    def unpack(self, total: PaddedSum, region: Region, room: Array | None = None) -> Iterator[Piece]:
        values = total.data.mT if self.tile.transposed else total.data
        yield whole(shape_of(region)), values[index(region)]

    def _pack(
        self, conjugates: dict[Side, bool], shape: Shape, pieces: Iterable[Piece], allocate: Allocate
    ) -> list[Panels]:
        blocks = [self._empty_panels(side, shape, allocate) for side in conjugates]
        for region, values in self._converted(pieces):
            rows, steps = region[-2:]
            for block, conjugate in zip(blocks, conjugates.values(), strict=True):
                kernel, target = (
                    pack_kernel(block.width, self.dtype, self.planes),
                    block.data[index(region[:-2])],
                )
                padding = -block.rows % block.width if rows.stop == block.rows else 0
                for stack in stacks(values.shape[:-2]):
                    kernel(values[stack], target[stack], rows.start, steps.start, padding, conjugate)
        return blocks

    def _empty_panels(self, side: Side, shape: Shape, allocate: Allocate) -> Panels:
        *batch, rows, depth = shape
        width = self.tile.shape[side]
        depth_panels, panel_depth = self.model.depth_panels(depth)
        layout = (*batch, depth_panels, ceil_div(rows, width), panel_depth, self.planes * width)
        return Panels(allocate(layout, np.finfo(self.dtype).dtype), width, rows, depth)

    def _converted(self, pieces: Iterable[Piece]) -> Iterator[Piece]:
        room = Reused()
        for region, values in pieces:
            if values.dtype == self.dtype:
                yield region, values
                continue
            for strip, some in strips(region, values, _CONVERTED_BYTES // self.dtype.itemsize):
                yield strip, expand(some, self.dtype, room)
