"""Where a source's values are stored, and where they are only the fill value of an absent chunk."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from dcgemm.core.arrays import DType, Piece
from dcgemm.core.layout import Layout
from dcgemm.core.region import Region, shape_of
from dcgemm.io.context import IOContext
from dcgemm.io.formats.array import ArraySource
from dcgemm.io.source import Source
from dcgemm.io.views.base import AxesView, Elementwise
from dcgemm.io.views.elementwise import IsZero, Scaled
from dcgemm.io.views.samples import Pairs, Parts
from dcgemm.io.views.slicing import Sliced, Split, Squeezed
from dcgemm.io.zarr.source import ZarrSource


@dataclass(frozen=True)
class Stored(Elementwise):
    """Whether the chunk of each element exists. No chunk is decoded."""

    source: ZarrSource

    @property
    def dtype(self) -> DType:
        return np.dtype(bool)

    @property
    def layout(self) -> Layout:
        return self.source.layout.retyped(1, 0)

    def read(self, region: Region, context: IOContext) -> Iterator[Piece]:
        for part, exists in self.source.chunks_stored(region, context):
            yield part, np.broadcast_to(exists, shape_of(part))


def presence(source: Source) -> Source:
    """Make a source of the same shape that is false where this one shows an absent chunk."""
    match source:
        case ZarrSource():
            return Stored(source)
        case Sliced() | Split() | Squeezed() | AxesView():
            return replace(source, source=presence(source.source))
        case Pairs():
            last = len(source.layout.shape)
            return Squeezed(Sliced(presence(source.source), last, range(1)), last)
        case Parts():
            return IsZero(IsZero(Scaled(presence(source.source), presence(source.other))))
        case Elementwise():
            return presence(source.source)
    return ArraySource(np.broadcast_to(True, source.layout.shape))
