"""A `.npy` or raw binary file as a source.

It is read, not mapped: mapped pages would count against the budget, and a file cut short would be a crash.
"""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from dcgemm.core.arrays import BYTE, Array, DType, Piece
from dcgemm.core.layout import Layout
from dcgemm.core.region import Region, Shape, cells, leading, shape_of
from dcgemm.errors import DamagedChunkError, InputNotFoundError, InputValueError
from dcgemm.io.checkpoint.fingerprint import digest
from dcgemm.io.context import IOContext
from dcgemm.io.source import Source
from dcgemm.io.storage.files import file_stamp
from dcgemm.io.storage.retry import retried, storage_errors
from dcgemm.io.views.base import AxesView

_PIECE_BYTES = 1 << 20
_RUN_BYTES = 16 << 10  # shorter reads are mostly overhead


def open_npy(name: str, path: str) -> Source:
    try:
        header = np.lib.format.open_memmap(path, mode="r")
    except ValueError as error:
        raise InputValueError(f"{name}: {path} is not a complete .npy file of numbers ({error})") from None
    return open_raw(name, path, header.dtype, header.shape, header.offset, not header.flags.c_contiguous)


def open_raw(name: str, path: str, dtype: DType, shape: Shape, offset: int, fortran_order: bool) -> Source:
    source = FileSource(
        name, path, dtype, shape[::-1] if fortran_order else shape, offset, os.path.getsize(path)
    )
    return AxesView(source, tuple(reversed(range(len(shape))))) if fortran_order else source


@dataclass(frozen=True)
class FileSource:
    """An array in C order."""

    name: str
    path: str
    dtype: DType
    shape: Shape
    offset: int
    file_size: int

    unguarded = True

    @property
    def layout(self) -> Layout:
        itemsize = self.dtype.itemsize
        unit = leading(self.shape, _RUN_BYTES // itemsize)
        return Layout(self.shape, itemsize, unit, 0.2e-9, unit_seconds=5e-6, scratch=_PIECE_BYTES, exact=True)

    def check(self) -> None:
        if not os.path.isfile(self.path) or os.path.getsize(self.path) != self.file_size:
            raise InputNotFoundError(f"{self.name}: {self.path} is missing or is another file")

    def fingerprint(self) -> str:
        with storage_errors(f"{self.name}: opening {self.path}"):
            return digest([file_stamp(os.stat(self.path)), self.offset, self.dtype.str, self.shape])

    def read(self, region: Region, context: IOContext) -> Iterator[Piece]:
        box = leading(shape_of(region), _PIECE_BYTES // self.dtype.itemsize)
        with storage_errors(f"{self.name}: reading {self.path}"):
            for local in cells(tuple(range(len(span)) for span in region), box):
                part = tuple(span[r.start : r.stop] for span, r in zip(region, local, strict=True))
                values = context.buffer("stored", shape_of(part), self.dtype)
                self._read_into(values, self._run_offsets(part))
                context.counts["bytes_read"] += values.nbytes
                yield part, values

    @retried
    def _read_into(self, values: Array, offsets: list[int]) -> None:
        with open(self.path, "rb", buffering=0) as file:
            for offset, run in zip(offsets, values.reshape(len(offsets), -1).view(BYTE), strict=True):
                file.seek(offset)
                if file.readinto(run.data) < run.size:
                    raise DamagedChunkError(f"{self.name}: {self.path} was cut short during the run")

    def _run_offsets(self, region: Region) -> list[int]:
        """Where each stretch of the region that is contiguous in the file begins."""
        partial = [axis for axis, span in enumerate(region) if len(span) < self.shape[axis]]
        offsets = np.array([self.offset])
        for axis in range(partial[-1] + 1 if partial else 0):
            span = region[axis][:1] if axis == partial[-1] else region[axis]
            stride = math.prod(self.shape[axis + 1 :]) * self.dtype.itemsize
            offsets = np.add.outer(offsets, np.arange(span.start, span.stop) * stride).ravel()
        return [int(offset) for offset in offsets]
