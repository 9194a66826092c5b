"""Views that find complex samples in what an instrument stored. `core/samples.py` has their types."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from dcgemm.core.arrays import Array, DType, Piece, Reused, strips
from dcgemm.core.layout import Layout
from dcgemm.core.region import Region, index, within
from dcgemm.core.samples import pair_type, parts_of
from dcgemm.io.context import IOContext
from dcgemm.io.source import Source, read_whole
from dcgemm.io.views.base import Elementwise, SourceView
from dcgemm.io.views.elementwise import STRIP, Joint, in_strips


@dataclass(frozen=True)
class Pairs(SourceView):
    """Of a last axis of (re, im), which lie in one chunk."""

    @property
    def dtype(self) -> DType:
        return pair_type(self.source.dtype)

    @property
    def layout(self) -> Layout:
        stored = self.source.layout
        pairs = in_strips(stored.with_axis(len(stored.shape) - 1), self.dtype)
        if not stored.exact:
            return pairs
        apart = 2 * stored.scratch * (stored.unit[-1] == 1)  # to read the imaginary parts too
        return replace(pairs, stored_ratio=stored.stored_ratio, scratch=pairs.scratch + apart)

    def reads(self, region: Region) -> Iterator[tuple[Source, Region]]:
        yield self.source, (*region, range(2))

    def read(self, region: Region, context: IOContext) -> Iterator[Piece]:
        dtype, room = self.dtype, Reused()
        for part, values in self.source.read((*region, range(2)), context):
            if part[-1] == range(2) and values.dtype.isnative and values.strides[-1] == values.itemsize:
                yield part[:-1], values.view(dtype)[..., 0]
            elif not part[-1].start:
                rest = values
                if len(part[-1]) == 1:  # a piece of a file or of a view may end between the two
                    rest = read_whole(self.source, (*part[:-1], range(1, 2)), context.beside("imaginary"))
                yield from _joined(part[:-1], values[..., 0], rest[..., -1], dtype, room)


@dataclass(frozen=True)
class Records(Elementwise):
    real: str
    imaginary: str

    @property
    def dtype(self) -> DType:
        return pair_type(np.result_type(self.source.dtype[self.real], self.source.dtype[self.imaginary]))

    @property
    def layout(self) -> Layout:
        return in_strips(self.source.layout, self.dtype)

    def read(self, region: Region, context: IOContext) -> Iterator[Piece]:
        dtype, room = self.dtype, Reused()
        part_type = parts_of(np.empty((), dtype)).dtype
        as_they_lie = np.dtype([(self.real, part_type), (self.imaginary, part_type)])
        for part, values in self.source.read(region, context):
            if values.dtype == as_they_lie:
                yield part, values.view(dtype)
            else:
                yield from _joined(part, values[self.real], values[self.imaginary], dtype, room)


@dataclass(frozen=True)
class Nibbles(Elementwise):
    coding: DType

    @property
    def dtype(self) -> DType:
        return self.coding

    def read(self, region: Region, context: IOContext) -> Iterator[Piece]:
        return ((part, values.view(self.coding)) for part, values in self.source.read(region, context))


@dataclass(frozen=True)
class Parts(Joint):
    """The first source is the real part, and the other the imaginary."""

    @property
    def dtype(self) -> DType:
        return pair_type(np.result_type(self.source.dtype, self.other.dtype))

    def read(self, region: Region, context: IOContext) -> Iterator[Piece]:
        dtype, room = self.dtype, Reused()
        for strip in self.side_by_side(region, context):
            yield from _joined(*strip, dtype, room)


def _joined(region: Region, real: Array, imaginary: Array, dtype: DType, room: Reused) -> Iterator[Piece]:
    for part, values in strips(region, real, STRIP):
        pairs = room.like(values, dtype)
        parts_of(pairs)[..., 0] = values
        parts_of(pairs)[..., 1] = imaginary[index(within(part, region))]
        yield part, pairs
