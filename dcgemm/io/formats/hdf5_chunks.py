"""A chunked HDF5 dataset as a source. It reads and decodes the chunks itself, since h5py holds one lock."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numcodecs
import numpy as np
from isal import isal_zlib  # which inflates twice as fast as zlib

from dcgemm.core.arrays import BYTE, Array, DType, Piece
from dcgemm.core.layout import Layout
from dcgemm.core.region import Region, Shape, ceil_div, cell_index, cells, in_cell, index
from dcgemm.errors import DamagedChunkError, MissingChunkError
from dcgemm.io.checkpoint.fingerprint import digest
from dcgemm.io.context import IOContext
from dcgemm.io.formats.absent import filled
from dcgemm.io.formats.files import InputFile
from dcgemm.io.storage.retry import retried, storage_errors

FILTERS = DEFLATE, SHUFFLE, FLETCHER32 = 1, 2, 3  # by HDF5's numbers
_INFLATER_BYTES = 96 << 10  # its window and tables
ENTRY = np.dtype([("number", "i8"), ("offset", "i8"), ("size", "u4"), ("skipped", "u4")])


@dataclass(frozen=True, eq=False)
class Hdf5Source:
    file: InputFile
    dataset: str
    dtype: DType
    shape: Shape
    chunks: Shape
    filters: tuple[int, ...]  # in the order in which they were applied
    entries: Array  # of the stored chunks, by their number in C order
    fill: Any
    missing: str

    @functools.cached_property
    def layout(self) -> Layout:
        nbytes, deflated = math.prod(self.chunks) * self.dtype.itemsize, DEFLATE in self.filters
        seconds = 0.3e-9 + 2e-9 * deflated + 1e-9 * (len(self.filters) - deflated)
        scratch = nbytes * (1 + len(self.filters) + 2 * deflated) + _INFLATER_BYTES * deflated
        return Layout(self.shape, self.dtype.itemsize, self.chunks, seconds, 1e-4, scratch=scratch)

    @property
    def unguarded(self) -> bool:
        return not {DEFLATE, FLETCHER32} & set(self.filters)

    def check(self) -> None:
        self.file.check()

    def fingerprint(self) -> str:
        return digest([self.file.stamp(), self.dataset])

    def read(self, region: Region, context: IOContext) -> Iterator[Piece]:
        for part in cells(region, self.chunks):
            if (entry := self._entry(part)) is not None:
                with storage_errors(f"{self.file.name}: reading {self.file.path}"):
                    data = self._fetch(entry, context)
                values = self._decoded(data, int(entry["skipped"]), part, context)
                context.counts["bytes_read"] += values.nbytes
                yield part, values[index(in_cell(part, self.chunks))]
            elif self.missing == "error":
                raise MissingChunkError(
                    f'{self._name(part)} was never written. To read it as fill values, use missing="fill"'
                )
            else:
                yield part, filled(part, self.chunks, self.fill, self.dtype, context)

    def chunks_stored(self, region: Region, context: IOContext) -> Iterator[tuple[Region, bool]]:
        """Yield each chunk's part of the region, and whether that chunk exists."""
        return ((part, self._entry(part) is not None) for part in cells(region, self.chunks))

    @functools.cached_property
    def _numbers(self) -> Array:
        return np.ascontiguousarray(self.entries["number"])

    def _entry(self, part: Region) -> Any:
        number = np.ravel_multi_index(
            cell_index(part, self.chunks), [*map(ceil_div, self.shape, self.chunks)]
        )
        at = np.searchsorted(self._numbers, number)
        return self.entries[at] if at < len(self.entries) and self._numbers[at] == number else None

    @retried
    def _fetch(self, entry: Any, context: IOContext) -> Array:
        with self.file.open() as stream:
            self.file.fill(
                stream, int(entry["offset"]), data := context.buffer("stored", (int(entry["size"]),), BYTE)
            )
        return data

    def _decoded(self, data: Array, skipped: int, part: Region, context: IOContext) -> Array:
        """Undo the filters, but for those whose bit is set in `skipped`."""
        nbytes = math.prod(self.chunks) * self.dtype.itemsize
        try:
            for at, filter in reversed(list(enumerate(self.filters))):
                if not skipped >> at & 1:
                    data = self._undone(filter, data, nbytes + 4 * len(self.filters), context)
            if data.size != nbytes:
                raise ValueError(f"it holds {data.size:,} bytes instead of {nbytes:,}")
        except (ValueError, RuntimeError, isal_zlib.error) as error:  # type: ignore[misc]
            raise DamagedChunkError(f"{self._name(part)} is damaged: {error}. Restore it") from error
        return data.view(self.dtype).reshape(self.chunks)

    def _undone(self, filter: int, data: Array, most: int, context: IOContext) -> Array:
        if filter == DEFLATE:
            decoded = (stream := isal_zlib.decompressobj()).decompress(data.data, most)
            if not stream.eof:
                raise ValueError("it is cut short, or too long")
            return np.frombuffer(decoded, BYTE)
        if filter == FLETCHER32:
            if data.size < 5:
                raise ValueError("it is cut short")
            return np.frombuffer(numcodecs.Fletcher32().decode(data), BYTE)
        target, size = context.buffer("unshuffled", data.shape, BYTE), self.dtype.itemsize
        whole = data.size // size * size  # a checksum may follow, and is not shuffled
        for byte, plane in enumerate(data[:whole].reshape(size, -1)):
            target[byte:whole:size] = plane
        target[whole:] = data[whole:]
        return target

    def _name(self, part: Region) -> str:
        return f"{self.file}: chunk {cell_index(part, self.chunks)} of {self.dataset}"
