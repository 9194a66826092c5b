"""Decodes the common kinds of Zarr chunk in the calling thread, into a reused buffer.

Zarr's own pipeline copies each chunk twice more, in one thread for the whole process, and cannot say which
chunks were absent or damaged. Anything that this file does not know is left to it all the same.
"""

import math
from dataclasses import dataclass
from typing import Any

import google_crc32c
import numcodecs
import numpy as np

from dcgemm.spec.arrays import Array, DType
from dcgemm.spec.region import Shape
from dcgemm.store.source import Porter

Json = dict[str, Any]

BYTE = np.dtype(np.uint8)
ABSENT = 2**64 - 1  # in a shard's index
_CANARY = 0x7F  # as a float's last byte it means 1e38 or more, so sound chunks seldom end in it
_DECODE_IN_PLACE = ("zstd", "blosc")


def checksum(data: Array) -> bytes:
    return int(google_crc32c.value(data)).to_bytes(4, "little")


@dataclass(frozen=True)
class ChunkFormat:
    shape: Shape
    dtype: DType  # in the stored byte order
    order: tuple[int, ...]  # of the axes, slowest first
    compressor: Json | None = None  # as numcodecs describes it
    checksummed: bool = False

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def plain(self) -> bool:
        """Whether a chunk is the bytes of a C-ordered array, and perhaps a checksum."""
        return not self.compressor and self.dtype.isnative and self.order == tuple(range(len(self.shape)))

    @property
    def copies(self) -> int:
        """Of a chunk, held at once while it is decoded."""
        return 1 if not self.compressor else 2 if self.compressor["id"] in _DECODE_IN_PLACE else 5

    def decode(self, data: Array, porter: Porter) -> Array:
        """Raises ValueError, or whatever a decompressor does, if the chunk is damaged."""
        if self.checksummed:
            data, stored = data[:-4], data[-4:].tobytes()
            if checksum(data) != stored:
                raise ValueError("its checksum does not match")
        if self.compressor:
            data = self._decompress(self.compressor, data, porter)
        if data.size != self.nbytes:
            raise ValueError(f"it holds {data.size:,} bytes instead of {self.nbytes:,}")
        values = data.view(self.dtype).reshape([self.shape[axis] for axis in self.order])
        return values.transpose(np.argsort(self.order))

    def _decompress(self, compressor: Json, data: Array, porter: Porter) -> Array:
        codec = numcodecs.get_codec(compressor)
        # Blosc trusts the length in its header, and would read past the end.
        if codec.codec_id == "blosc" and (data.size < 16 or data[12:16].view("<u4")[0] != data.size):
            raise ValueError("it is cut short")
        if codec.codec_id not in _DECODE_IN_PLACE:
            return np.frombuffer(codec.decode(data), BYTE)
        # numcodecs does not say how much it wrote, and the buffer still holds the last chunk.
        target = porter.buffer("decoded", (self.nbytes,), BYTE)
        target[-1] = _CANARY
        codec.decode(data, out=target)
        if target[-1] == _CANARY:  # too short, or a coincidence: decoding again tells which
            target[-1] = 0
            codec.decode(data, out=target)
            if target[-1] != _CANARY:
                raise ValueError(f"it holds fewer than {self.nbytes:,} bytes")
        return target


@dataclass(frozen=True)
class ArrayFormat:
    chunk: ChunkFormat
    index: ChunkFormat | None = None  # of a shard: (offset, length) for each chunk
    index_first: bool = False

    @property
    def index_bytes(self) -> slice:
        assert self.index
        size = self.index.nbytes + 4 * self.index.checksummed
        return slice(0, size) if self.index_first else slice(-size, None)


def parse_format(metadata: Json, unit: Shape, dtype: DType) -> ArrayFormat | None:
    """The format of an array with this metadata document, if it is one that we decode."""
    if metadata["zarr_format"] == 2:
        axes = tuple(range(len(unit)))
        order = axes[::-1] if metadata["order"] == "F" else axes
        chunk = ChunkFormat(unit, np.dtype(metadata["dtype"]), order, metadata["compressor"])
        return None if metadata.get("filters") else ArrayFormat(chunk)
    codecs = metadata["codecs"]
    if [codec["name"] for codec in codecs] != ["sharding_indexed"]:
        plain = _parse_codecs(codecs, unit, dtype)
        return ArrayFormat(plain) if plain else None
    shard = codecs[0]["configuration"]
    inner = _parse_codecs(shard["codecs"], tuple(shard["chunk_shape"]), dtype)
    grid = (outer // extent for outer, extent in zip(unit, shard["chunk_shape"], strict=True))
    index = _parse_codecs(shard["index_codecs"], (*grid, 2), np.dtype(np.uint64))
    return ArrayFormat(inner, index, shard.get("index_location") == "start") if inner and index else None


def _parse_codecs(codecs: list[Json], shape: Shape, dtype: DType) -> ChunkFormat | None:
    """Knows [transpose] bytes [zstd | blosc | gzip] [crc32c]."""
    rest = list(codecs)

    def take(*names: str) -> Json | None:
        if rest and rest[0]["name"] in names:
            codec = rest.pop(0)
            return {"id": codec["name"], **codec.get("configuration", {})}
        return None

    transpose, serializer, compressor, crc = (
        take("transpose"),
        take("bytes"),
        take("zstd", "blosc", "gzip"),
        take("crc32c"),
    )
    if rest or not serializer:
        return None
    order = tuple(transpose["order"] if transpose else range(len(shape)))
    stored = dtype.newbyteorder(">" if serializer.get("endian") == "big" else "<")
    return ChunkFormat(shape, stored, order, compressor and {"id": compressor["id"]}, crc is not None)
