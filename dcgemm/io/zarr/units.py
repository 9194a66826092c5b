"""Turns a write unit's values into the bytes that Zarr stores."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import zarr
from zarr.storage import MemoryStore

from dcgemm.core.arrays import BYTE, Array, Bytes, DType
from dcgemm.core.layout import Layout
from dcgemm.core.limits import check_units
from dcgemm.core.region import Region, index, shape_of
from dcgemm.errors import InputValueError
from dcgemm.io.context import IOContext
from dcgemm.io.storage.location import Location
from dcgemm.io.zarr.codec import ZARR_COPIES, ChunkFormat, checksum, parse_format
from dcgemm.io.zarr.metadata import (
    check_codecs,
    chunk_key,
    codec_names,
    is_chunk_key,
    metadata_document,
    relocated,
    stored_unit,
)

_MOST_BYTES = {"blosc": 2**31 - 17, "lz4": 0x7E000000}  # that these compress at once


@dataclass(frozen=True)
class UnitFormat:
    array: "zarr.Array[Any]"  # for its metadata, which need not be stored yet
    location: Location
    dtype: DType  # of the arithmetic
    sum_type: DType | None = None  # of partial sums, if it is wider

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
        # With one for a partial sum being folded.
        copies = (2 if local else 4) if self.plain else 2 + ZARR_COPIES
        itemsize = max((self.sum_type or self.dtype).itemsize, self.array.dtype.itemsize)
        return Layout(
            self.array.shape,
            self.array.dtype.itemsize,
            unit,
            byte_seconds=0.8e-9 if self.plain else 3e-9,
            unit_seconds=2e-4 if self.plain and local else 1e-3,
            latency=3 * self.location.latency,  # a write under a lease takes several requests
            scratch=(copies + bool(self.sum_type)) * math.prod(unit) * itemsize,
            resident=self.location.resident,
        )

    def check(self) -> None:
        """Raise if such units cannot be written, which a codec would say only after they were computed."""
        check_units("out", self.layout)
        check_codecs("out", self.location, document := metadata_document(self.array))
        nbytes = math.prod(self.array.chunks) * self.array.dtype.itemsize
        for name in codec_names(document):
            if nbytes > _MOST_BYTES.get(name, nbytes):
                raise InputValueError(
                    f"out has chunks of {nbytes:,} bytes, and {name} compresses at most "
                    f"{_MOST_BYTES[name]:,}. Use smaller chunks, or zstd"
                )

    def key(self, unit: Region) -> str:
        return chunk_key(self.array, self.layout.unit, unit)

    def is_key(self, key: str) -> bool:
        return is_chunk_key(self.array, key)

    def blank(self, unit: Region, context: IOContext) -> Array:
        """A buffer for `encode`. The unit's values go in its corner."""
        buffer = context.buffer("unit", self.plain.shape if self.plain else shape_of(unit), self.dtype)
        if buffer.shape != shape_of(unit):  # Zarr stores a chunk at the edge in full
            buffer[...] = self.array.fill_value or 0
        return buffer

    def encode(self, unit: Region, buffer: Array) -> list[Bytes]:
        if self.plain:
            data = buffer.reshape(-1).view(BYTE)
            return [data.data, checksum(data) if self.plain.checksummed else b""]
        encoded: dict[str, Any] = {}
        relocated(self.array, Location(MemoryStore(encoded)))[index(unit)] = buffer
        return [encoded[self.key(unit)].as_numpy_array().data]
