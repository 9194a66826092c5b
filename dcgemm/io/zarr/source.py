"""A Zarr array as a source. It finds each chunk's bytes itself, so it knows which are absent or damaged."""

import contextlib
import functools
import itertools
import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import zarr

from dcgemm.core.arrays import Array, DType, Piece
from dcgemm.core.layout import Layout
from dcgemm.core.options import Options
from dcgemm.core.region import Region, Shape, cell_index, cells, in_cell, index
from dcgemm.errors import DamagedChunkError, MissingChunkError
from dcgemm.io.checkpoint.fingerprint import array_fingerprint
from dcgemm.io.checkpoint.lease import Lease
from dcgemm.io.context import IOContext
from dcgemm.io.formats.absent import filled
from dcgemm.io.storage.location import ALL, Location
from dcgemm.io.storage.retry import storage_errors
from dcgemm.io.zarr.codec import ABSENT, ArrayFormat, parse_format
from dcgemm.io.zarr.metadata import (
    Json,
    check_current,
    chunk_key,
    has_checksums,
    metadata_document,
    relocated,
    stored_unit,
)

T = TypeVar("T")

PLAIN_BYTE_SECONDS = 0.3e-9  # of a core, to read a chunk that has no codec
_MOST_READ_AHEAD, _MOST_CHUNKS_PER_REQUEST = 8 << 20, 32


@dataclass(frozen=True)
class ZarrSource:
    name: str
    array: "zarr.Array[Any]"
    location: Location
    missing: str
    read_ahead: int  # bytes to request at once from a distant store
    lease: Lease | None = None  # of an unfinished output, whose metadata is not stored yet
    attributes: Json = field(default_factory=dict, compare=False)  # as the store has them

    @classmethod
    def at(cls, name: str, array: "zarr.Array[Any]", location: Location, options: Options) -> "ZarrSource":
        read_ahead = min(_MOST_READ_AHEAD, (options.memory or sys.maxsize) // 64)
        return cls(name, relocated(array, location), location, options.missing, read_ahead)

    @functools.cached_property
    def document(self) -> Json:
        return metadata_document(self.array)

    @property
    def dtype(self) -> DType:
        return np.dtype(self.array.dtype)

    @property
    def dimension_names(self) -> Sequence[str | None]:
        names = self.document.get("dimension_names") or self.array.attrs.get("_ARRAY_DIMENSIONS")
        return (
            names if isinstance(names, list) and len(names) == self.array.ndim else [None] * self.array.ndim
        )

    @functools.cached_property
    def format(self) -> ArrayFormat:
        return parse_format(self.document, self._unit, self.dtype)

    @functools.cached_property
    def _unit(self) -> Shape:
        return stored_unit(self.name, self.array)

    @functools.cached_property
    def layout(self) -> Layout:
        chunk, table, local = self.format.chunk, self.format.index, self.location.folder is not None
        nbytes = math.prod(chunk.shape) * self.dtype.itemsize
        together = 1 if local else max(1, min(self.read_ahead // nbytes, _MOST_CHUNKS_PER_REQUEST))
        fetched = 0 if local else 3 * together  # the last batch, this one, and the store's own copy
        return Layout(
            self.array.shape,
            self.dtype.itemsize,
            chunk.shape,
            byte_seconds=PLAIN_BYTE_SECONDS if chunk.copies == 1 else 1.2e-9,
            unit_seconds=1e-4 if local else 5e-4,
            latency=self.location.latency,
            units_per_request=together,
            scratch=(chunk.copies + fetched) * nbytes + (2 + fetched) * (table.nbytes if table else 0),
            resident=self.location.resident,
        )

    @property
    def unguarded(self) -> bool:
        return not self.location.resident and not has_checksums(self.document)

    def check(self) -> None:
        if self.lease:
            self.lease.check()
        else:
            check_current(self.name, self.document, self.location)

    def fingerprint(self) -> str | None:
        with storage_errors(f"{self.name}: listing {self.location}"):
            return array_fingerprint(self.location, self.document)

    def read(self, region: Region, context: IOContext) -> Iterator[Piece]:
        chunk, any_absent = self.format.chunk, False
        with storage_errors(f"{self.name}: reading {self.location}"):
            for batch in _batches(self._locate(region, context), self.layout.units_per_request):
                fetched = iter(self.location.fetch([(key, span) for _, key, span in batch if span], context))
                for part, key, span in batch:
                    if not span or (data := next(fetched)) is None:
                        any_absent = True
                        yield part, self._fill(part, key, context)
                        continue
                    with self._decoding(key):
                        values = chunk.decode(data, context)
                    context.counts["bytes_read"] += values.nbytes
                    yield part, values[index(in_cell(part, chunk.shape))]
        if any_absent:
            self.check()  # a store that has vanished must not read as fill values

    def chunks_stored(self, region: Region, context: IOContext) -> Iterator[tuple[Region, bool]]:
        """Yield each chunk's part of the region, and whether that chunk exists."""
        with storage_errors(f"{self.name}: reading {self.location}"):
            for batch in _batches(self._locate(region, context), self.layout.units_per_request):
                asked = [(key, slice(0, 1)) for _, key, span in batch if span == ALL]
                found = iter(self.location.fetch(asked, context))
                for part, _, span in batch:
                    if not (exists := (next(found) if span == ALL else span) is not None):
                        self.check()  # the chunks of a store that has vanished are not merely absent
                    yield part, exists

    def _locate(self, region: Region, context: IOContext) -> Iterator[tuple[Region, str, slice | None]]:
        """Each chunk's part of the region, its key, and its bytes there: None if a shard lacks it."""
        known, unit = self.format, self._unit
        stored = ((part, chunk_key(self.array, unit, part)) for part in cells(region, unit))
        if not (known.index and known.index_bytes):
            yield from ((part, key, ALL) for part, key in stored)
            return
        for shards in _batches(stored, self.layout.units_per_request):
            indices = self.location.fetch([(key, known.index_bytes) for _, key in shards], context)
            for (shard, key), data in zip(shards, indices, strict=True):
                with self._decoding(key):
                    table = None if data is None else known.index.decode(data, context).copy()
                for part in cells(shard, known.chunk.shape):
                    at = cell_index(in_cell(part, unit), known.chunk.shape)
                    start, length = (ABSENT, ABSENT) if table is None else map(int, table[at])
                    if not (start == length == ABSENT or 0 < length < 2**62 - start):
                        raise self._damaged(key, f"its index has a chunk of {length:,} bytes at {start:,}")
                    yield part, key, None if start == ABSENT else slice(start, start + length)

    def _fill(self, part: Region, key: str, context: IOContext) -> Array:
        if self.missing == "error":
            raise MissingChunkError(
                f"{self.name}: chunk {key} of {self.location} is absent. Zarr leaves out chunks that "
                'equal the fill value; if that is why, use missing="fill"'
            )
        return filled(part, self.layout.unit, self.array.fill_value or 0, self.dtype, context)

    @contextlib.contextmanager
    def _decoding(self, key: str) -> Iterator[None]:
        try:
            yield
        except MemoryError:
            raise
        except Exception as error:  # each codec has errors of its own
            raise self._damaged(key, error) from error

    def _damaged(self, key: str, cause: object) -> DamagedChunkError:
        return DamagedChunkError(
            f"{self.name}: chunk {key} of {self.location} is damaged: {cause}. Restore it"
        )


def _batches(items: Iterator[T], size: int) -> Iterator[list[T]]:
    while batch := list(itertools.islice(items, size)):
        yield batch
