"""Decodes the common kinds of Zarr chunk in the calling thread, into a reused buffer.

Zarr's own pipeline copies each chunk twice more, in one thread for the whole process.
"""

import bz2
import lzma
import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import fastcrc
import numcodecs
import numpy as np
from zarr.buffer import default_buffer_prototype

from dcgemm.core.arrays import BYTE, Array, DType
from dcgemm.core.region import Shape, ceil_div
from dcgemm.io.context import IOContext
from dcgemm.io.zarr.internals import encode_chunk_key
from dcgemm.io.zarr.metadata import Json, array_from_document

ABSENT = 2**64 - 1  # in a shard's index
ZARR_COPIES = 6  # of a chunk, that Zarr's pipeline holds at once or leaves with the allocator
_CANARY = 0x7F  # as a float's last byte it means 1e38 or more, so sound chunks seldom end in it
_DECODE_IN_PLACE = "zstd", "blosc", "lz4"
# numcodecs would let these grow without limit, and a few bytes can stand for gigabytes.
_STREAMS: dict[str, Callable[[Any], Any]] = {
    "zlib": lambda _: zlib.decompressobj(),
    "bz2": lambda _: bz2.BZ2Decompressor(),
    "lzma": lambda codec: lzma.LZMADecompressor(codec.format, filters=codec.filters),
}


def checksum(data: Array) -> bytes:
    """CRC32C. Zarr's own library for it holds the GIL."""
    return int(fastcrc.crc32.iscsi(data.data)).to_bytes(4, "little")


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

    def decode(self, data: Array, context: IOContext) -> Array:
        """Raises ValueError, or whatever a decompressor does, if the chunk is damaged."""
        if self.checksummed:
            data, stored = data[:-4], data[-4:].tobytes()
            if checksum(data) != stored:
                raise ValueError("its checksum does not match")
        if self.compressor:
            data = self._decompress(self.compressor, data, context)
        if data.size != self.nbytes:
            raise ValueError(f"it holds {data.size:,} bytes instead of {self.nbytes:,}")
        values = data.view(self.dtype).reshape([self.shape[axis] for axis in self.order])
        return values.transpose([*map(self.order.index, range(len(self.order)))])

    def _decompress(self, compressor: Json, data: Array, context: IOContext) -> Array:
        codec = numcodecs.get_codec(compressor)
        # Blosc trusts the length in its header, and would read past the end.
        if codec.codec_id == "blosc" and (data.size < 16 or data[12:16].view("<u4")[0] != data.size):
            raise ValueError("it is cut short")
        if codec.codec_id in _STREAMS:
            decoded = (stream := _STREAMS[codec.codec_id](codec)).decompress(data.data, self.nbytes + 1)
            if not stream.eof:
                raise ValueError(f"it is cut short, or holds more than {self.nbytes:,} bytes")
            return np.frombuffer(decoded, BYTE)
        if codec.codec_id not in (*_DECODE_IN_PLACE, "gzip"):
            return np.frombuffer(codec.decode(data), BYTE)
        # numcodecs does not say how much it wrote, and the buffer still holds the last chunk.
        target = context.buffer("decoded", (self.nbytes,), BYTE)
        target[-1] = _CANARY
        codec.decode(data, out=target)
        if target[-1] == _CANARY:  # too short, or a coincidence: decoding again tells which
            target[-1] = 0
            codec.decode(data, out=target)
            if target[-1] != _CANARY:
                raise ValueError(f"it holds fewer than {self.nbytes:,} bytes")
        return target


@dataclass(frozen=True)
class ForeignFormat:
    """Any other chunk. Zarr decodes it, as the only chunk of an array in memory."""

    shape: Shape
    document: Json  # of the whole array, with the codecs of one chunk

    copies = ZARR_COPIES

    def decode(self, data: Array, context: IOContext) -> Array:
        if not data.size:
            raise ValueError("it is empty")
        grid = {"name": "regular", "configuration": {"chunk_shape": self.shape}}
        chunking = {"chunks": self.shape} if self.document["zarr_format"] == 2 else {"chunk_grid": grid}
        chunks: Json = {}
        array = array_from_document(self.document | {"shape": self.shape} | chunking, chunks)
        key = encode_chunk_key(array, (0,) * len(self.shape))
        chunks[key] = default_buffer_prototype().buffer.from_bytes(data.tobytes())
        return np.asarray(array[...])


@dataclass(frozen=True)
class ArrayFormat:
    chunk: ChunkFormat | ForeignFormat
    index: ChunkFormat | None = None  # of a shard: (offset, length) for each chunk
    index_bytes: slice | None = None


def parse_format(document: Json, unit: Shape, dtype: DType) -> ArrayFormat:
    """The format of an array with this metadata, each of whose keys holds a `unit`."""
    foreign = ForeignFormat(unit, document)
    if document["zarr_format"] == 2:
        axes = tuple(range(len(unit)))
        order = axes[::-1] if document["order"] == "F" else axes
        stored = dtype if dtype.names else np.dtype(document["dtype"])  # which keeps the byte order
        chunk = ChunkFormat(unit, stored, order, document["compressor"])
        return ArrayFormat(foreign if document.get("filters") else chunk)
    codecs = document["codecs"]
    if [codec["name"] for codec in codecs] != ["sharding_indexed"]:
        return ArrayFormat(_parse_codecs(codecs, unit, dtype) or foreign)
    shard = codecs[0]["configuration"]
    shape = tuple(shard["chunk_shape"])
    index = _parse_codecs(shard["index_codecs"], (*map(ceil_div, unit, shape), 2), np.dtype(np.uint64))
    if not index:
        return ArrayFormat(foreign)
    inner = _parse_codecs(shard["codecs"], shape, dtype)
    size = index.nbytes + 4 * index.checksummed
    index_bytes = slice(0, size) if shard.get("index_location") == "start" else slice(-size, None)
    return ArrayFormat(
        inner or ForeignFormat(shape, document | {"codecs": shard["codecs"]}), index, index_bytes
    )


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
