"""Samples under weights of 0 and 1, which stay as narrow as they are stored."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from dcgemm.core.arrays import Piece, Reused
from dcgemm.core.layout import Layout
from dcgemm.core.region import Region
from dcgemm.core.samples import holds_bytes, nibble_coding
from dcgemm.io.context import IOContext
from dcgemm.io.formats.array import ArraySource
from dcgemm.io.source import Source
from dcgemm.io.views.base import AxesView
from dcgemm.io.views.elementwise import Joint, Scaled
from dcgemm.io.views.joining import Merged
from dcgemm.io.views.slicing import Sliced, Split, Squeezed

_STRIP = 1 << 20  # elements: so narrow a strip needs this many to repay its Python
_MOST_INSPECTED = 1 << 24  # weights in memory


@dataclass(frozen=True)
class Masked(Joint):
    """The first where the other is not zero, and zero elsewhere."""

    @property
    def layout(self) -> Layout:
        layout = super().layout
        return replace(layout, scratch=layout.scratch + _STRIP * (self.dtype.itemsize + 1))

    def read(self, region: Region, context: IOContext) -> Iterator[Piece]:
        word, room, coding = np.dtype(f"u{self.dtype.itemsize}"), Reused(), nibble_coding(self.dtype)
        zero = 0x11 * coding[1] if coding else 0
        for part, values, weights in self.side_by_side(region, context, _STRIP):
            if weights.all():
                yield part, values
                continue
            words, masked = values.view(word), room.like(values, word)
            np.multiply(np.bitwise_xor(words, zero, out=masked) if zero else words, weights != 0, out=masked)
            yield part, (np.bitwise_xor(masked, zero, out=masked) if zero else masked).view(self.dtype)


def is_binary(source: Source) -> bool:
    """Say whether each value is known to be 0 or 1, without reading a store."""
    match source:
        case _ if source.dtype.kind == "b":
            return True
        case Sliced() | Split() | Squeezed() | AxesView() | Merged():
            return is_binary(source.source)
        case Scaled():
            return source.binary and is_binary(source.source)
        case ArraySource(values) if values.size <= _MOST_INSPECTED and values.dtype.kind in "iuf":
            return bool(((values == 0) | (values == 1)).all())
    return False


def narrowed(source: Source) -> Source:
    """Give a source of the same values, in which flags leave 4- and 8-bit samples in their own type."""
    match source:
        case Sliced() | Split() | Squeezed() | AxesView() | Merged():
            inner = narrowed(source.source)
            return source if inner is source.source else replace(source, source=inner)
        case Scaled(binary=True) if holds_bytes((inner := narrowed(source.source)).dtype):
            return Masked(inner, narrowed(source.other))
    return source
