"""Views that find samples in what an instrument stored. `core/samples.py` has their types."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from dcgemm.core.arrays import BYTE, Array, DType, Piece, Reused, strips
from dcgemm.core.layout import Layout
from dcgemm.core.region import Region, ceil_div, index, intersect, shape_of, within
from dcgemm.core.samples import code_table, decode, pair_type, parts_of
from dcgemm.io.checkpoint.fingerprint import digest
from dcgemm.io.context import IOContext
from dcgemm.io.source import Source, read_whole
from dcgemm.io.views.base import Elementwise, SourceView
from dcgemm.io.views.elementwise import STRIP, Joint, in_strips

_code_table = functools.lru_cache(16)(code_table)  # each block of a recording has a view of its own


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
class Unpacked(SourceView):
    """Bytes that hold codes of 1, 2, 4 or 8 bits, as the `levels` of the codes. The last axis grows."""

    levels: tuple[float, ...]
    high_first: bool

    @property
    def _table(self) -> Array:
        return _code_table(self.levels, self.high_first)

    @property
    def per_byte(self) -> int:
        return int(self._table.shape[1])

    @property
    def dtype(self) -> DType:
        return self._table.dtype

    @functools.cached_property
    def layout(self) -> Layout:
        stored, count = self.source.layout, self.per_byte
        return replace(
            in_strips(replace(stored, stored_ratio=stored.stored_ratio / count), self.dtype),
            shape=(*stored.shape[:-1], count * stored.shape[-1]),
            unit=(*stored.unit[:-1], count * stored.unit[-1]),
            byte_seconds=stored.byte_seconds + 2e-9,
            scratch=stored.scratch + 16 * STRIP,
        )

    def combine(self, fingerprints: Sequence[str | None]) -> str | None:
        return fingerprints[0] and digest([fingerprints[0], self.levels, self.high_first])

    def reads(self, region: Region) -> Iterator[tuple[Source, Region]]:
        span = range(region[-1].start // self.per_byte, ceil_div(region[-1].stop, self.per_byte))
        yield self.source, (*region[:-1], span)

    def read(self, region: Region, context: IOContext) -> Iterator[Piece]:
        [(source, stored)], table, count, room = self.reads(region), self._table, self.per_byte, Reused()
        for piece in source.read(stored, context):
            for (*outer, span), codes in strips(*piece, 2 * STRIP // count):
                values = decode(codes.view(BYTE), table, room.empty((*codes.shape, count), table.dtype))
                held = (*outer, range(count * span.start, count * span.stop))
                part = intersect(held, region)
                yield part, values.reshape(shape_of(held))[index(within(part, held))]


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
