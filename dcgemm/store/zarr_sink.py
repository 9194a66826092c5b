"""A Zarr array as a sink. It carries the metadata, which need not be stored yet."""

import contextlib
import functools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import zarr
from zarr.storage import MemoryStore

from dcgemm.errors import StorageError
from dcgemm.spec.arrays import Array, DType
from dcgemm.spec.problem import Layout
from dcgemm.spec.region import Region, index, shape_of, whole
from dcgemm.store.codec import BYTE, ZARR_COPIES, ChunkFormat, checksum, parse_format
from dcgemm.store.location import ALL, Location, storage_errors
from dcgemm.store.marker import RUN_FOLDER, check_run
from dcgemm.store.metadata import chunk_key, metadata_document, relocated, stored_unit
from dcgemm.store.sink import Partial
from dcgemm.store.source import Porter


@dataclass(frozen=True)
class ZarrSink:
    array: "zarr.Array[Any]"
    location: Location
    dtype: DType  # of the arithmetic
    run: str

    @functools.cached_property
    def plain(self) -> ChunkFormat | None:
        """The format of the chunks, if a buffer of results can be stored as it is."""
        known = parse_format(metadata_document(self.array), stored_unit("out", self.array), self.array.dtype)
        chunk = known.chunk
        if known.index or not isinstance(chunk, ChunkFormat):
            return None
        return chunk if chunk.plain and chunk.dtype == self.dtype else None

    @functools.cached_property
    def layout(self) -> Layout:
        unit, local = stored_unit("out", self.array), self.location.folder is not None
        copies = (
            (2 if local else 4) if self.plain else 2 + ZARR_COPIES
        )  # with one for a partial sum being folded
        return Layout(
            self.array.shape,
            self.array.dtype.itemsize,
            unit,
            byte_seconds=0.8e-9 if self.plain else 3e-9,
            unit_seconds=2e-4 if self.plain and local else 1e-3,
            latency=self.location.latency,
            scratch=copies * math.prod(unit) * max(self.dtype.itemsize, self.array.dtype.itemsize),
            resident=self.location.resident,
        )

    def check(self) -> None:
        check_run(self.location, self.run)

    @contextlib.contextmanager
    def writing(self, unit: Region, partial: Partial, porter: Porter) -> Iterator[Array]:
        shape = shape_of(unit)
        stored = porter.buffer(
            "unit", self.plain.shape if self.plain and partial is None else shape, self.dtype
        )
        if stored.shape != shape:  # Zarr stores a chunk at the edge in full
            stored[...] = self.array.fill_value or 0
        yield stored[index(whole(shape))]
        data = stored.reshape(-1).view(BYTE)
        if partial is not None:
            self._put(self._partial_key(unit, partial), data.data, checksum(data))
            return
        key = chunk_key(self.array, unit)
        if self.plain:
            self._put(key, data.data, checksum(data) if self.plain.checksummed else b"")
        else:
            encoded: dict[str, Any] = {}
            relocated(self.array, Location(MemoryStore(encoded)))[index(unit)] = stored
            self._put(key, encoded[key].as_numpy_array().data)
        porter.counts["bytes_written"] += math.prod(self.layout.unit) * self.layout.itemsize

    def read_partial(self, unit: Region, partial: range, porter: Porter) -> Array:
        key = self._partial_key(unit, partial)
        with storage_errors(f"out: reading {self.location}"):
            [data] = self.location.fetch([(key, ALL)], porter)
        try:
            stored = ChunkFormat(shape_of(unit), self.dtype, tuple(range(len(unit))), checksummed=True)
            return stored.decode(np.empty(0, BYTE) if data is None else data, porter)
        except ValueError:
            raise StorageError(
                f"out: the partial sum {key} in {self.location} is missing or damaged"
            ) from None

    def discard(self, units: Iterable[Region], partial: range) -> None:
        with storage_errors(f"out: tidying {self.location}"):
            self.location.delete([self._partial_key(unit, partial) for unit in units])

    def _put(self, key: str, *parts: bytes | memoryview) -> None:
        self.check()
        with storage_errors(f"out: writing {self.location}"):
            self.location.set(key, *parts, via=f"{RUN_FOLDER}/{self.run}")

    def _partial_key(self, unit: Region, partial: range) -> str:
        corner = "_".join(str(span.start) for span in unit)
        return f"{RUN_FOLDER}/{self.run}/at{corner}_k{partial.start}-{partial.stop}"
