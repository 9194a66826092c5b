"""The two passes over a patch of a result, or over one share of it."""

import cmath
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from dcgemm.algorithms.verify.plan import Scheme
from dcgemm.algorithms.verify.probes import (
    DUE,
    FACTOR_FIELDS,
    FIELDS,
    MISSED,
    PEAK,
    STRAY,
    TILE,
    Probes,
    Tile,
    add_product,
    tiles,
)
from dcgemm.algorithms.verify.tolerance import Scales, Tolerance
from dcgemm.core.arrays import Array
from dcgemm.core.region import Region, ceil_div, cut, shape_of, within
from dcgemm.io.context import IOContext
from dcgemm.io.source import Source


@dataclass(frozen=True)
class Matrix:
    source: Source
    conjugate: bool = False


@dataclass(frozen=True)
class Claim:
    """That result = alpha·A·B + beta·C. Operands that take no part are left out."""

    factors: tuple[Matrix, ...]  # (*batch, M, K) and (*batch, K, N)
    addend: Matrix | None
    result: Matrix
    alpha: complex
    beta: complex
    tolerance: Tolerance
    seed: int

    @property
    def operands(self) -> list[Matrix]:
        return [*self.factors, *filter(None, [self.addend]), self.result]

    @property
    def resident(self) -> bool:
        return any(operand.source.layout.resident for operand in self.operands)


@dataclass(frozen=True)
class Sketcher:
    """Takes one share of K, and one of c and the result. The shares' values add up to the patch's."""

    claim: Claim
    scheme: Scheme
    patch: Region
    share: int
    context: IOContext

    @np.errstate(all="ignore")
    def weigh(self) -> Scales:
        claim, (*batch, m, n) = self.claim, shape_of(self.patch)
        spoilt = not cmath.isfinite(claim.beta) or (bool(claim.factors) and not cmath.isfinite(claim.alpha))
        scales = Scales(np.zeros((*batch, n)), np.full((*batch, m), spoilt), np.zeros((*batch, n), bool))
        for slab in self._slabs():
            steps = np.zeros((*batch, len(slab)))  # Σ|a| for each k
            for tile in self._of_a(slab):
                steps[(*tile.batch, tile.columns)] += tile.moduli.sum(axis=-2)
                if tile.blind is not None:
                    scales.spoilt_rows[(*tile.batch, tile.rows)] |= tile.blind.any(axis=-1)
            for tile in self._of_b(slab):
                sums = np.einsum("...k,...kn->...n", steps[(*tile.batch, tile.rows)], tile.moduli)
                scales.columns[(*tile.batch, tile.columns)] += abs(claim.alpha) * sums
                if tile.blind is not None:
                    scales.spoilt_columns[(*tile.batch, tile.columns)] |= tile.blind.any(axis=-2)
        for tile in self._of_patch(claim.addend):
            scales.columns[(*tile.batch, tile.columns)] += abs(claim.beta) * tile.moduli.sum(axis=-2)
        return scales

    @np.errstate(all="ignore")
    def sketch(self, scales: Scales) -> Array:
        """Of alpha·A·B + beta·C − result."""
        claim, (*batch, m, n) = self.claim, shape_of(self.patch)
        probes = Probes.draw([claim.seed, *(s.start for s in self.patch)], scales.weights, self.scheme.width)
        groups = ceil_div(n, probes.width)
        sketch = np.zeros((*batch, groups, FIELDS, m))
        any_spoilt = scales.spoilt_rows.any() or scales.spoilt_columns.any()

        def spoilt(tile: Tile) -> Array:
            rows: Array = scales.spoilt_rows[(*tile.batch, tile.rows, None)]
            return rows | scales.spoilt_columns[(*tile.batch, None, tile.columns)]

        for tile in self._of_patch(claim.addend):
            probes.add(sketch, tile, claim.beta)
            if tile.blind is not None:
                probes.count(sketch, tile, DUE, tile.blind & ~spoilt(tile))
        for slab in self._slabs():
            factor = self._buffer("factor", *batch, groups, FACTOR_FIELDS, len(slab))
            factor.fill(0)
            for tile in self._of_b(slab):
                probes.add(factor, tile, claim.alpha)
            for tile in self._of_a(slab):
                add_product(sketch, tile, factor)
        for tile in self._of_patch(claim.result):
            probes.add(sketch, tile, -1, PEAK)  # it is the last of the running sums
            if any_spoilt or tile.blind is not None:
                blind = np.False_ if tile.blind is None else tile.blind
                probes.count(sketch, tile, MISSED, ~blind & spoilt(tile))
                probes.count(sketch, tile, STRAY, blind & ~spoilt(tile))
        return sketch

    def _buffer(self, purpose: str, *shape: int) -> Array:
        return self.context.buffer(purpose, shape, np.dtype(np.float64))

    def _slabs(self) -> Iterator[range]:
        depth = self._our_part(range(self.scheme.problem.depth), self.scheme.unit(-1))
        return cut(depth, self.scheme.extents[-1])

    def _our_part(self, span: range, unit: int) -> range:
        units, shares = ceil_div(len(span), unit), self.scheme.shares
        return span[units * self.share // shares * unit : units * (self.share + 1) // shares * unit]

    def _of_a(self, slab: range) -> Iterator[Tile]:
        region = (*self.patch[:-1], slab)
        return self._read(self.claim.factors[0], region, region)

    def _of_b(self, slab: range) -> Iterator[Tile]:
        region = (*self.patch[:-2], slab, self.patch[-1])
        return self._read(self.claim.factors[1], region, region)

    def _of_patch(self, operand: Matrix | None) -> Iterator[Tile]:
        if operand:
            patch, units = self.patch, operand.source.layout.unit
            axis = max(range(len(patch)), key=lambda axis: len(patch[axis]) / units[axis])
            if part := self._our_part(patch[axis], units[axis]):
                yield from self._read(operand, (*patch[:axis], part, *patch[axis + 1 :]), patch)

    def _read(self, operand: Matrix, region: Region, frame: Region) -> Iterator[Tile]:
        """Tiles of a region, placed within `frame`."""
        shared = [length == 1 for length in operand.source.layout.shape[:-2]]
        batch = (range(1) if by_all else span for span, by_all in zip(region[:-2], shared, strict=True))
        buffer = self._buffer("tile", 3 * TILE)
        for part, values in operand.source.read((*batch, *region[-2:]), self.context):
            for tile in tiles(values, within(part, frame), shared, operand.conjugate, buffer):
                self.context.check_cancelled()
                yield tile
