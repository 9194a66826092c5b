"""A Zarr array as a source."""

import contextlib
import functools
import itertools
import json
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import zarr
from zarr.core.buffer import default_buffer_prototype

from dcgemm.errors import DamagedChunkError, InputNotFoundError, InputValueError, MissingChunkError
from dcgemm.spec.arrays import Array, DType, Piece
from dcgemm.spec.problem import Layout
from dcgemm.spec.region import Region, Shape, cell_index, cells, in_cell, index, shape_of
from dcgemm.store.codec import ABSENT, BYTE, ArrayFormat, Json, parse_format
from dcgemm.store.location import ALL, Location, Request, storage_errors
from dcgemm.store.source import Porter

REMOTE_LATENCY = 0.05
_BYTES_PER_REQUEST, _MOST_CHUNKS_PER_REQUEST = 8 << 20, 32
ZARR_COPIES = 6  # of a chunk, that Zarr's pipeline holds at once or leaves with the allocator


def metadata_key(array: "zarr.Array[Any]") -> str:
    return "zarr.json" if array.metadata.zarr_format == 3 else ".zarray"


def metadata_document(array: "zarr.Array[Any]") -> Json:
    documents = array.metadata.to_buffer_dict(default_buffer_prototype())
    document: Json = json.loads(documents[metadata_key(array)].to_bytes())
    return document


def stored_unit(name: str, array: "zarr.Array[Any]") -> Shape:
    """What one key holds: a shard, or else a chunk."""
    try:
        return tuple(max(extent, 1) for extent in array.shards or array.chunks)
    except NotImplementedError:
        raise InputValueError(f"{name} has chunks of several sizes; store it with a regular grid") from None


def relocated(array: "zarr.Array[Any]", location: Location) -> "zarr.Array[Any]":
    """The array that this metadata describes at a location, whether or not the metadata is stored there."""
    # Every chunk is written, so that an absent one always means a fault.
    metadata: Any = array.metadata
    return zarr.Array(zarr.AsyncArray(metadata, location.store_path, {"write_empty_chunks": True}))


@dataclass(frozen=True)
class ZarrSource:
    name: str
    array: "zarr.Array[Any]"
    location: Location
    missing: str = "fill"

    @classmethod
    def at(cls, name: str, array: "zarr.Array[Any]", location: Location, missing: str) -> "ZarrSource":
        return cls(name, relocated(array, location), location, missing)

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
    def format(self) -> ArrayFormat | None:
        return parse_format(self.document, stored_unit(self.name, self.array), self.dtype)

    @functools.cached_property
    def layout(self) -> Layout:
        known, local = self.format, self.location.folder is not None
        unit = known.chunk.shape if known else stored_unit(self.name, self.array)
        nbytes = math.prod(unit) * self.dtype.itemsize
        together = (
            1 if local or not known else max(1, min(_BYTES_PER_REQUEST // nbytes, _MOST_CHUNKS_PER_REQUEST))
        )
        copies = known.chunk.copies + (0 if local else 3 * together) if known else ZARR_COPIES
        return Layout(
            self.array.shape,
            self.dtype.itemsize,
            unit,
            byte_seconds=0.3e-9 if known and not known.chunk.compressor else 1.2e-9,
            unit_seconds=1e-4 if known and local else 5e-4,
            latency=0 if local or self.location.resident else REMOTE_LATENCY,
            units_per_request=together,
            scratch=copies * nbytes + (2 * known.index.nbytes if known and known.index else 0),
            resident=self.location.resident,
        )

    def check(self) -> None:
        with storage_errors(f"{self.name}: opening {self.location}"):
            found = self.location.get_json(metadata_key(self.array))
        if found is None or tuple(found.get("shape", [None])) != self.array.shape:
            raise InputNotFoundError(f"{self.name}: {self.location} is missing or is another array")

    def read(self, region: Region, porter: Porter) -> Iterator[Piece]:
        unit, any_absent = self.layout.unit, False
        with storage_errors(f"{self.name}: reading {self.location}"):
            for stored in _batches(
                cells(region, stored_unit(self.name, self.array)), self.layout.units_per_request
            ):
                for part, key, values in self._chunks(stored, porter):
                    porter.counts["bytes_read"] += (
                        math.prod(unit) * self.dtype.itemsize * (values is not None)
                    )
                    if values is None:
                        values, any_absent = self._fill(part, key, porter), True
                    yield part, values
        if any_absent:
            self.check()  # a store that has vanished must not read as fill values

    def _chunks(self, stored: Sequence[Region], porter: Porter) -> Iterator[tuple[Region, str, Array | None]]:
        """The part of each chunk that lies in some stored units, with its key. None if it is absent."""
        known = self.format
        if not known:
            for part in stored:
                with self._decoding(key := self._key(part)):
                    values = np.asarray(self.array[index(part)]) if self.location.exists(key) else None
                yield part, key, values
            return
        for batch in _batches(self._locate(stored, known, porter), self.layout.units_per_request):
            fetched = iter(self._fetch([(key, span) for _, key, span in batch if span], porter))
            for part, key, span in batch:
                data = next(fetched) if span else None
                if data is not None:
                    with self._decoding(key):
                        data = known.chunk.decode(data, porter)[index(in_cell(part, known.chunk.shape))]
                yield part, key, data

    def _locate(
        self, stored: Sequence[Region], known: ArrayFormat, porter: Porter
    ) -> Iterator[tuple[Region, str, slice | None]]:
        """The key and bytes of each chunk. None where a shard's index says that it is absent."""
        keys = [self._key(part) for part in stored]
        if not known.index:
            yield from zip(stored, keys, itertools.repeat(ALL))
            return
        shard = stored_unit(self.name, self.array)
        indices = self._fetch([(key, known.index_bytes) for key in keys], porter)
        for part, key, data in zip(stored, keys, indices, strict=True):
            with self._decoding(key):
                table = None if data is None else known.index.decode(data, porter).copy()
            for chunk in cells(part, known.chunk.shape):
                at = cell_index(in_cell(chunk, shard), known.chunk.shape)
                start, length = (ABSENT, 0) if table is None else map(int, table[at])
                yield chunk, key, None if start == ABSENT else slice(start, start + length)

    def _fetch(self, requests: Sequence[Request], porter: Porter) -> list[Array | None]:
        if not self.location.folder:
            return self.location.get_many(requests)
        assert len(requests) <= 1, "local chunks share one buffer"
        return [read_file(self.location.folder / key, span, porter) for key, span in requests]

    def _key(self, part: Region) -> str:
        return chunk_key(self.array, part)

    def _fill(self, part: Region, key: str, porter: Porter) -> Array:
        if self.missing == "error":
            raise MissingChunkError(
                f"{self.name}: chunk {key} of {self.location} is absent. Zarr leaves out chunks that "
                'equal the fill value; if that is why, use missing="fill"'
            )
        porter.counts["absent_chunks"] += 1
        return np.broadcast_to(np.array(self.array.fill_value or 0, self.dtype), shape_of(part))

    @contextlib.contextmanager
    def _decoding(self, key: str) -> Iterator[None]:
        try:
            yield
        except MemoryError:
            raise
        except Exception as error:  # each codec has errors of its own
            if isinstance(error, OSError) and error.errno:
                raise
            raise DamagedChunkError(
                f"{self.name}: chunk {key} of {self.location} is damaged: {error}. Restore it"
            ) from error


def chunk_key(array: "zarr.Array[Any]", region: Region) -> str:
    """Of the chunk or shard in which a region begins."""
    key: str = array.metadata.encode_chunk_key(cell_index(region, stored_unit("the array", array)))
    return key


def read_file(path: os.PathLike[str], span: slice, porter: Porter) -> Array | None:
    try:
        with open(path, "rb", buffering=0) as file:
            start, stop, _ = span.indices(os.fstat(file.fileno()).st_size)
            data, done = porter.buffer("stored", (max(stop - start, 0),), BYTE), 0
            file.seek(start)
            while count := file.readinto(data[done:].data):  # one call stops at 2 GiB
                done += count
            return data[:done]
    except FileNotFoundError:
        if os.path.islink(path):  # data that is elsewhere, as in git-annex, is not absent
            raise
        return None


def _batches(items: Iterator[Any], size: int) -> Iterator[list[Any]]:
    while batch := list(itertools.islice(items, size)):
        yield batch
