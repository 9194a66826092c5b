"""Floating-point products from residues on the processor. `backends/residues.py` has the arithmetic."""

import functools
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from dcgemm.backends.batches import stacks
from dcgemm.backends.cpu.fused import FusedBackend, Transposed, result_shape
from dcgemm.backends.cpu.int8.panels import AREA
from dcgemm.backends.cpu.int8.residue_kernels import pad_kernel, product_kernel
from dcgemm.backends.cpu.int8.units import TILE, Unit
from dcgemm.backends.model import KernelModel, Side
from dcgemm.backends.protocol import Cancellation
from dcgemm.backends.residues import LONGEST, Residues
from dcgemm.core.arrays import Allocate, Array, DType, Piece, flops_per_term
from dcgemm.core.region import Region, Shape, ceil_div, index

_INT8 = np.dtype(np.int8)
_PAD_SECONDS, _SUM_SECONDS = 0.45e-9, 0.7e-9  # for a byte of a block, and for one of a result's residues


@dataclass(frozen=True)
class ResidueBlock:
    """A packed block. It keeps its values beside their residues, for products that fall back to 4M."""

    plain: Transposed
    planes: Array  # (*batch, plane, panel of K, panel of rows, byte)
    scales: Array  # (*batch, row, in whole panels): what 1 stands for, or NaN if the row has no residues

    @property
    def nbytes(self) -> int:
        return self.plain.nbytes + self.planes.nbytes + self.scales.nbytes

    def part(self, region: Region) -> "ResidueBlock":
        *batch, rows = region
        panels = range(rows.start // TILE, ceil_div(rows.stop, TILE))
        return ResidueBlock(
            self.plain.part(region),
            self.planes[index(tuple(batch))][..., panels.start : panels.stop, :],
            self.scales[index((*batch, range(rows.start, panels.stop * TILE)))],
        )


@dataclass(frozen=True, kw_only=True)
class ResidueModel(KernelModel):
    unit: Unit
    planes: int  # with that of the magnitudes
    fallback: KernelModel

    @property
    def packed_itemsize(self) -> int:
        return self.itemsize + self.planes * self.unit.itemsize

    def planes_shape(self, shape: Shape) -> Shape:
        *batch, rows, depth = shape
        panels, cells = self.unit.panels(max(depth, 1))
        return *batch, self.planes, panels, ceil_div(rows, TILE), cells * self.unit.cell_bytes

    def residues_shape(self, shape: Shape) -> Shape:
        """Give that of one matrix's result, as (tile, plane × element)."""
        return ceil_div(shape[-2], TILE) * ceil_div(shape[-1], TILE), (self.planes - 1) * AREA

    def packed_bytes(self, side: Side, shape: Shape) -> int:
        scales = math.prod(shape[:-2]) * ceil_div(shape[-2], TILE) * TILE * 8
        return math.prod(shape) * self.itemsize + math.prod(self.planes_shape(shape)) + scales

    def twin_bytes(self, shape: Shape) -> int:
        return self.packed_bytes(Side.B, shape) - math.prod(shape) * self.itemsize

    def sum_bytes(self, shape: Shape) -> int:
        return math.prod(shape) * self.itemsize

    def working_bytes(self, shape: Shape, depth: int) -> int:
        return max(math.prod(self.residues_shape(shape)), self.fallback.working_bytes(shape, depth))


@dataclass(frozen=True)
class ResidueBackend:
    fallback: FusedBackend  # whose pads and sums have the type of the arithmetic
    unit: Unit
    depth: int  # of the whole product, on which its error bound depends
    guarded: bool = True

    space = None

    @property
    def dtype(self) -> DType:
        return self.fallback.dtype

    @functools.cached_property
    def system(self) -> Residues:
        return Residues(self.dtype)

    @functools.cached_property
    def model(self) -> ResidueModel:
        planes, itemsize = self.system.planes, self.dtype.itemsize
        return ResidueModel(
            f"residues on {self.unit.name}",
            (TILE, TILE),
            itemsize,
            flop_rate=flops_per_term(self.dtype) * self.unit.rate / (planes + self.guarded),
            pack_rate=1 / _PAD_SECONDS,
            scratch=self.fallback.model.scratch,
            sum_seconds=planes * _SUM_SECONDS,
            longest=LONGEST,
            unit=self.unit,
            planes=planes + 1,
            fallback=self.fallback.model,
        )

    def prepare(self) -> None:
        product_kernel(self.unit, self.system)
        for side in Side:
            pad_kernel(self.unit, self.system, side)

    def pack(
        self, side: Side, shape: Shape, pieces: Iterable[Piece], conjugate: bool, allocate: Allocate
    ) -> ResidueBlock:
        return self._reduced(side, self.fallback.pack(side, shape, pieces, conjugate, allocate), allocate)

    def pack_both(
        self, shape: Shape, pieces: Iterable[Piece], conjugate: bool, allocate: Allocate
    ) -> tuple[ResidueBlock, ResidueBlock]:
        a, b = self.fallback.pack_both(shape, pieces, conjugate, allocate)
        return self._reduced(Side.A, a, allocate), self._reduced(Side.B, b, allocate)

    def multiply(
        self,
        a: ResidueBlock,
        b: ResidueBlock,
        total: Array | None,
        allocate: Allocate,
        cancellation: Cancellation,
        counts: Counter[str] | None = None,
        diagonal: int | None = None,
    ) -> Array:
        if (result := self._from_residues(a, b, total, allocate, cancellation, diagonal)) is not None:
            return result
        if counts is not None:
            counts["fallbacks"] += 1
        return self.fallback.multiply(a.plain, b.plain, total, allocate, cancellation, counts, diagonal)

    def unpack(self, total: Array, region: Region, room: Array | None = None) -> Iterator[Piece]:
        return self.fallback.unpack(total, region, room)

    def _reduced(self, side: Side, plain: Transposed, allocate: Allocate) -> ResidueBlock:
        system, depth = self.system, plain.values.shape[-2]
        planes = allocate(self.model.planes_shape(plain.values.mT.shape), _INT8)
        scales = allocate((*planes.shape[:-4], planes.shape[-2] * TILE), np.dtype(float))
        constants = (
            system.digit_residues * np.array([[1], [1 - 2 * plain.conjugate]], np.float32),
            system.moduli,
        )
        pad_kernel(self.unit, system, side)(
            plain.values.view(np.finfo(self.dtype).dtype).reshape(math.prod(scales.shape[:-1]), depth, -1),
            planes.reshape(-1, *planes.shape[-4:]),
            scales.reshape(-1, scales.shape[-1]),
            *constants,
            system.norm,
            system.magnitude_scale(depth),
        )
        return ResidueBlock(plain, planes, scales)

    def _from_residues(
        self,
        a: ResidueBlock,
        b: ResidueBlock,
        total: Array | None,
        allocate: Allocate,
        cancellation: Cancellation,
        diagonal: int | None,
    ) -> Array | None:
        """Compute total + A·B, unless residues could miss the error bound of some element."""
        system, shape, depth = self.system, result_shape(a.plain, b.plain), a.plain.values.shape[-2]
        if depth > LONGEST or np.isnan(a.scales).any() or np.isnan(b.scales).any():
            return None
        result, room = allocate(shape, self.dtype), allocate(self.model.residues_shape(shape), _INT8)
        batch, real, failed = shape[:-2], np.finfo(self.dtype).dtype, np.zeros(1, bool)
        factors = (
            np.broadcast_to(x, batch + x.shape[len(batch) :])
            for x in (a.planes, b.planes, a.scales, b.scales)
        )
        arrays = *factors, (result if total is None else total).view(real), result.view(real)
        least = system.least_magnitude(depth, self.depth) if self.guarded else 0
        sizes = total is not None, depth, shape[-1] if diagonal is None else diagonal, least
        for stack in stacks(batch):
            constants = system.weights, system.moduli
            kernel = product_kernel(self.unit, system)
            kernel(*(x[stack] for x in arrays), *sizes, *constants, room, cancellation.flag, failed)
            if failed[0]:
                return None
        return result
