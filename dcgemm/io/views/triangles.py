"""Views of square matrices of which one triangle counts."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from dcgemm.core.arrays import Array, DType, Piece
from dcgemm.core.diagonal import (
    SMALL_SIDE,
    around_diagonal,
    is_below,
    on_diagonal,
    small_parts,
    transposed,
    triangle,
    with_real_diagonal,
)
from dcgemm.core.layout import Layout
from dcgemm.core.region import Region, cut, index, intersect, size_of, within
from dcgemm.io.context import IOContext
from dcgemm.io.source import Source
from dcgemm.io.views.base import SourceView

_SCRATCH = 4 * SMALL_SIDE**2 * 16


@dataclass(frozen=True)
class Mirrored(SourceView):
    """The whole matrix. Chunks that lie in the other triangle are not touched."""

    lower: bool  # which triangle is stored
    conjugate: bool
    real_diagonal: bool

    @property
    def layout(self) -> Layout:
        layout = self.source.layout
        side = math.isqrt(math.prod(layout.unit[-2:])) if layout.exact else max(layout.unit[-2:])
        return replace(layout, unit=(*layout.unit[:-2], side, side), scratch=layout.scratch + _SCRATCH)

    def read(self, region: Region, context: IOContext) -> Iterator[Piece]:
        for part in around_diagonal(region):
            if on_diagonal(part):
                yield from self._square(part, context)
            elif is_below(part) == self.lower:
                yield from self.source.read(part, context)
            else:
                for piece in self.source.read(transposed(part), context):
                    yield from self._reflected(*piece)

    def _square(self, region: Region, context: IOContext) -> Iterator[Piece]:
        for part, values in read_triangle(self.source, region, self.lower, context):
            yield from self._filled_in(part, values)

    def _filled_in(self, region: Region, values: Array) -> Iterator[Piece]:
        """All that a stored piece says."""
        for square, small in _squares(region, values) if on_diagonal(region) else [(region, values)]:
            if on_diagonal(square):
                whole = np.where(
                    triangle(square, self.lower), small, small.conj().mT if self.conjugate else small.mT
                )
                yield square, with_real_diagonal(whole, square) if self.real_diagonal else whole
            elif is_below(square) == self.lower:
                yield square, small
                yield from self._reflected(square, small)

    def _reflected(self, region: Region, values: Array) -> Iterator[Piece]:
        if self.conjugate and values.dtype.kind == "c":
            yield from ((transposed(part), small.conj().mT) for part, small in _squares(region, values))
        else:
            yield transposed(region), values.mT


@dataclass(frozen=True)
class Weighted(SourceView):
    """The named triangle, its diagonal made real, times one number, and the other times another.

    A weight of zero also removes NaN.
    """

    lower: bool  # which triangle is named
    named: float
    other: float
    arithmetic: DType

    @property
    def dtype(self) -> DType:
        return self.arithmetic

    @property
    def layout(self) -> Layout:
        return self.source.layout.retyped(self.dtype.itemsize, _SCRATCH)

    def read(self, region: Region, context: IOContext) -> Iterator[Piece]:
        for piece in self.source.read(region, context):
            for part, values in _squares(*piece):
                weighted = with_real_diagonal(values.astype(self.dtype, order="C"), part)
                real = np.finfo(self.dtype).dtype
                weights = np.where(triangle(part, self.lower), self.named, self.other).astype(real)[
                    ..., np.newaxis
                ]
                parts = weighted.view(real).reshape(*weighted.shape, -1)
                np.copyto(parts, 0, where=weights == 0)
                yield part, np.multiply(parts, weights, out=parts).view(self.dtype)[..., 0]


def read_triangle(source: Source, region: Region, lower: bool, context: IOContext) -> Iterator[Piece]:
    """Covers a region's part of one triangle with pieces that lie in it, and squares on the diagonal."""
    *batch, rows, columns = region
    layout = source.layout
    for band in cut(rows, max(layout.unit[-2], SMALL_SIDE) if layout.exact else layout.unit[-2]):
        reach = range(band.stop) if lower else range(band.start, columns.stop)
        if size_of(wanted := (*batch, band, *intersect((columns,), (reach,)))):
            for piece, values in source.read(wanted, context):
                for part in around_diagonal(piece):
                    if on_diagonal(part) or is_below(part) == lower:
                        yield part, values[index(within(part, piece))]


def _squares(region: Region, values: Array) -> Iterator[Piece]:
    return ((part, values[index(within(part, region))]) for part in small_parts(region))
