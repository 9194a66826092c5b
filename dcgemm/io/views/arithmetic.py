"""Views that combine two sources element by element, broadcast one, or take its diagonal."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dcgemm.core.arrays import DType, Piece, Reused
from dcgemm.core.layout import Layout
from dcgemm.core.region import Region, Shape, along, cut, index, intersect, shape_of, unbroadcast, within
from dcgemm.io.context import IOContext
from dcgemm.io.source import Source
from dcgemm.io.views.base import Elementwise, SourceView
from dcgemm.io.views.elementwise import STRIP, Joint, wide_strip

_SQUARE = 64  # its side, where a source has no chunks to go by


@dataclass(frozen=True)
class Combined(Joint):
    """A function of two elements, which is called as a ufunc is."""

    function: Callable[..., Any]
    kind: DType
    swapped: bool = False  # the other source is its first argument

    @property
    def dtype(self) -> DType:
        return self.kind

    @property
    def layout(self) -> Layout:
        layout, wider = super().layout, wide_strip(self.source.layout) - STRIP
        return replace(layout, scratch=layout.scratch + 2 * wider * self.kind.itemsize)

    def read(self, region: Region, context: IOContext) -> Iterator[Piece]:
        room = Reused()
        for part, *both in self.side_by_side(region, context, wide_strip(self.source.layout)):
            with np.errstate(all="ignore"):
                result = room.like(both[0], self.kind)
                self.function(*both[:: -1 if self.swapped else 1], out=result, dtype=self.kind)
            yield part, result


@dataclass(frozen=True)
class Broadcast(Elementwise):
    shape: Shape

    @property
    def layout(self) -> Layout:
        return replace(self.source.layout, shape=self.shape)

    def read(self, region: Region, context: IOContext) -> Iterator[Piece]:
        own = self.source.layout.shape
        for part, values in self.source.read(unbroadcast(region, own), context):
            spread = tuple(
                wanted if n == 1 else span for span, wanted, n in zip(part, region, own, strict=True)
            )
            yield spread, np.broadcast_to(values, shape_of(spread))


@dataclass(frozen=True)
class Diagonal(SourceView):
    """The elements whose indices along two axes are equal. The `second` axis, which is the later, goes."""

    first: int
    second: int

    @property
    def layout(self) -> Layout:
        return self.source.layout.with_axis(self.second)

    def reads(self, region: Region) -> Iterator[tuple[Source, Region]]:
        layout = self.source.layout
        for span in cut(
            region[self.first], max(layout.unit[self.first], layout.unit[self.second], _SQUARE * layout.exact)
        ):
            square = along(region, self.first, span)
            yield self.source, (*square[: self.second], span, *square[self.second :])

    def read(self, region: Region, context: IOContext) -> Iterator[Piece]:
        first, second = self.first, self.second
        for source, square in self.reads(region):
            for part, values in source.read(square, context):
                if span := intersect(part[first:][:1], part[second:][:1])[0]:
                    inside = along(along(part, first, span), second, span)
                    diagonal = values[index(within(inside, part))].diagonal(0, first, second)
                    yield along(inside, second), np.moveaxis(diagonal, -1, first)
