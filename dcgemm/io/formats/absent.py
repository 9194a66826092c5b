"""What is read where a chunk or a frame was never stored."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from dcgemm.core.arrays import Array, DType, Piece
from dcgemm.core.layout import Layout
from dcgemm.core.region import Region, Shape, in_cell, shape_of
from dcgemm.errors import MissingChunkError
from dcgemm.io.context import IOContext
from dcgemm.io.formats.array import ArraySource


def filled(part: Region, unit: Shape, value: Any, dtype: DType, context: IOContext) -> Array:
    """Fill part of an absent chunk. Of the reads that share the chunk, that of its corner counts it."""
    context.counts["absent_chunks"] += context.cropping or not any(span.start for span in in_cell(part, unit))
    return np.broadcast_to(np.array(value, dtype), shape_of(part))


def missing_frames(where: str) -> MissingChunkError:
    return MissingChunkError(f'{where} are missing or invalid. To read them as 0, use missing="fill"')


@dataclass(frozen=True)
class Constant:
    """An array of one value, which needs no storage."""

    value: np.generic
    shape: Shape

    unguarded = False

    @property
    def dtype(self) -> DType:
        return self.value.dtype

    @property
    def layout(self) -> Layout:
        return Layout(self.shape, self.dtype.itemsize, (1,) * len(self.shape), 0, exact=True)

    def check(self) -> None:
        """Nothing is stored."""

    def fingerprint(self) -> str:
        return ArraySource(np.broadcast_to(self.value, self.shape)).fingerprint()

    def read(self, region: Region, context: IOContext) -> Iterator[Piece]:
        yield region, np.broadcast_to(self.value, shape_of(region))


@dataclass(frozen=True)
class Gap(Constant):
    """The samples that a recording lacks."""

    where: str
    missing: str

    def read(self, region: Region, context: IOContext) -> Iterator[Piece]:
        if self.missing == "error":
            raise missing_frames(self.where)
        yield region, filled(region, self.shape, self.value, self.dtype, context)
