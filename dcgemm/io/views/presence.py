"""Where a source's values are stored, and where they only stand in for an absent chunk or frame."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from dcgemm.core.arrays import DType, Piece
from dcgemm.core.layout import Layout
from dcgemm.core.region import Region, shape_of
from dcgemm.io.context import IOContext
from dcgemm.io.formats.absent import Constant, Gap
from dcgemm.io.formats.hdf5_chunks import Hdf5Source
from dcgemm.io.recordings.vdif_frames import VdifSamples
from dcgemm.io.source import Source
from dcgemm.io.views.arithmetic import Broadcast, Combined, Diagonal
from dcgemm.io.views.base import AxesView, Elementwise
from dcgemm.io.views.elementwise import IsZero, Scaled
from dcgemm.io.views.joining import Concatenated, Merged, concatenated, repeated
from dcgemm.io.views.samples import Pairs, Parts, Unpacked
from dcgemm.io.views.slicing import Sliced, Split, Squeezed
from dcgemm.io.zarr.source import ZarrSource


@dataclass(frozen=True)
class Stored(Elementwise):
    """Whether the chunk of each element exists. No chunk is decoded."""

    source: ZarrSource | Hdf5Source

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
    """Make a source of the same shape that is false where this one shows an absent chunk or frame."""
    match source:
        case ZarrSource() | Hdf5Source():
            return Stored(source)
        case VdifSamples():
            return replace(source, levels=None)
        case Gap():
            return Constant(np.False_, source.shape)
        case Sliced() | Split() | Squeezed() | AxesView() | Merged() | Broadcast() | Diagonal():
            return replace(source, source=presence(source.source))
        case Concatenated():
            return concatenated([*map(presence, source.sources)], source.axis)
        case Pairs():
            last = len(source.layout.shape)
            return Squeezed(Sliced(presence(source.source), last, range(1)), last)
        case Unpacked():
            return repeated(presence(source.source), len(source.layout.shape) - 1, source.per_byte)
        case Parts() | Combined():
            return IsZero(IsZero(Scaled(presence(source.source), presence(source.other))))
        case _ if hasattr(source, "presence"):  # a view from a layer above
            return cast(Source, source.presence())
        case Elementwise():
            return presence(source.source)
    return Constant(np.True_, source.layout.shape)
