"""A `.npy` or raw binary file as a source.

It is read, not mapped: mapped pages would count against the budget, and a file cut short would be a crash.
"""

import functools
import io
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from dcgemm.core.arrays import BYTE, Array, DType, Piece
from dcgemm.core.layout import Layout
from dcgemm.core.region import Region, Shape, cells, index, intersect, leading, shape_of, whole, within
from dcgemm.errors import InputValueError
from dcgemm.io.checkpoint.fingerprint import digest
from dcgemm.io.context import IOContext
from dcgemm.io.formats.files import InputFile
from dcgemm.io.source import Source
from dcgemm.io.storage.retry import retried, storage_errors
from dcgemm.io.views.base import AxesView

_PIECE_BYTES = 1 << 20
_RUN_BYTES = 16 << 10  # shorter reads are mostly overhead
_MOST_ABREAST = _PIECE_BYTES // _RUN_BYTES


def open_npy(file: InputFile) -> Source:
    try:
        header = np.lib.format.open_memmap(file.path, mode="r")
    except ValueError as error:
        raise InputValueError(f"{file} is not a complete .npy file of numbers ({error})") from None
    if header.flags.c_contiguous:
        return FileSource(file, header.dtype, header.shape, header.offset)
    reversed_axes = tuple(range(header.ndim))[::-1]
    return AxesView(FileSource(file, header.dtype, header.shape[::-1], header.offset), reversed_axes)


@dataclass(frozen=True)
class FileSource:
    """An array in C order."""

    file: InputFile
    dtype: DType
    shape: Shape
    offset: int
    frame: tuple[int, int] | None = None  # the bytes of a header and a payload, which then take turns
    abreast: bool = False  # each piece is to have many indices of the first axis, as a product's rows

    unguarded = True

    @functools.cached_property
    def layout(self) -> Layout:
        itemsize = self.dtype.itemsize
        run = leading(self.shape, _RUN_BYTES // itemsize)
        unit = tuple(
            n if n == length else 1 << n.bit_length() - 1 for n, length in zip(run, self.shape, strict=True)
        )
        exact, scratch = math.prod(self.shape[self._outer :]) == 1, _PIECE_BYTES * (2 if self.frame else 1)
        return Layout(self.shape, itemsize, unit, 0.2e-9, unit_seconds=5e-6, scratch=scratch, exact=exact)

    @functools.cached_property
    def _outer(self) -> int:
        """The number of leading axes that a read may cut. The others are too short for that to pay."""
        sizes = (math.prod(self.shape[axis:]) * self.dtype.itemsize for axis in range(1, len(self.shape)))
        return 1 + sum(size > _RUN_BYTES for size in sizes)

    def check(self) -> None:
        self.file.check()

    def fingerprint(self) -> str:
        return digest([self.file.stamp(), self.offset, self.dtype.str, self.shape, *(self.frame or ())])

    def read(self, region: Region, context: IOContext) -> Iterator[Piece]:
        wide = (*region[: self._outer], *whole(self.shape[self._outer :]))
        most, rows = (
            _PIECE_BYTES // self.dtype.itemsize,
            min(len(wide[0]), _MOST_ABREAST) if self.abreast else 0,
        )
        box = (rows, *leading(shape_of(wide[1:]), most // rows)) if rows else leading(shape_of(wide), most)
        with storage_errors(f"{self.file.name}: reading {self.file.path}"):
            for local in cells(whole(shape_of(wide)), box) if all(region) else ():
                part = tuple(span[r.start : r.stop] for span, r in zip(wide, local, strict=True))
                values = context.buffer("stored", shape_of(part), self.dtype)
                self._read_into(values, self._run_offsets(part), context)
                context.counts["bytes_read"] += values.nbytes
                yield (wanted := intersect(part, region)), values[index(within(wanted, part))]

    @retried
    def _read_into(self, values: Array, offsets: list[int], context: IOContext) -> None:
        with self.file.open() as stream:
            for offset, run in zip(offsets, values.reshape(len(offsets), -1).view(BYTE), strict=True):
                if self.frame:
                    self._read_payloads(stream, offset, run, *self.frame, context)
                else:
                    self.file.fill(stream, self.offset + offset, run)

    def _read_payloads(
        self, stream: io.FileIO, offset: int, run: Array, header: int, payload: int, context: IOContext
    ) -> None:
        """Fill a run from the payloads, among which `offset` counts. Small frames are read many at a time."""
        while run.size:
            number, into = divmod(offset, payload)
            start = self.offset + number * (header + payload)
            if count := 0 if into else min(run.size // payload, _PIECE_BYTES // (header + payload)):
                self.file.fill(
                    stream, start, frames := context.buffer("frames", (count, header + payload), BYTE)
                )
                (done := run[: count * payload]).reshape(count, payload)[...] = frames[:, header:]
            else:
                self.file.fill(stream, start + header + into, done := run[: payload - into])
            offset, run = offset + done.size, run[done.size :]

    def _run_offsets(self, region: Region) -> list[int]:
        """Find where in the array's bytes each contiguous stretch of the region begins."""
        partial = [axis for axis, span in enumerate(region) if len(span) < self.shape[axis]]
        offsets = np.array([0])
        for axis in range(partial[-1] + 1 if partial else 0):
            span = region[axis][:1] if axis == partial[-1] else region[axis]
            stride = math.prod(self.shape[axis + 1 :]) * self.dtype.itemsize
            offsets = np.add.outer(offsets, np.arange(span.start, span.stop) * stride).ravel()
        return list(offsets.tolist())
