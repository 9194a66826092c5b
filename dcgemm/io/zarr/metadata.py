"""Reads and makes Zarr metadata."""

import json
import math
from collections.abc import Sequence
from typing import Any

import zarr
from zarr.codecs import BloscCodec, Crc32cCodec, GzipCodec, ZstdCodec
from zarr.core.buffer import default_buffer_prototype
from zarr.storage import MemoryStore, StorePath

from dcgemm.core.arrays import DType
from dcgemm.core.options import Options
from dcgemm.core.region import Region, Shape, cell_index
from dcgemm.errors import InputNotFoundError, InputValueError
from dcgemm.io.storage.location import Location
from dcgemm.io.storage.retry import storage_errors

Json = dict[str, Any]

_COMPRESSORS = {"zstd": ZstdCodec, "blosc": BloscCodec, "gzip": GzipCodec}
_CHECKSUMS = "adler32", "bz2", "crc32", "crc32c", "fletcher32", "gzip", "jenkins_lookup3", "lzma", "zlib"


def describe_array(
    shape: Shape, dtype: DType, chunks: Shape, dims: Sequence[str] | None, attributes: Json, options: Options
) -> "zarr.Array[Any]":
    """An empty array in memory. `chunks` is our own choice, which the options may overrule."""
    shards = _per_axis("shards", options.shards, shape)
    if shards:
        chunks = tuple(map(_largest_divisor, shards, chunks))
    try:
        return zarr.create_array(
            {},
            shape=shape,
            dtype=dtype,
            chunks=_per_axis("chunks", options.chunks, shape) or chunks,
            shards=shards,
            compressors=_checksummed(options.compressors),
            fill_value=0,
            dimension_names=dims,
            attributes=attributes,
            zarr_format=3,
        )
    except InputValueError:
        raise
    except (ValueError, TypeError, KeyError) as error:
        raise InputValueError(
            f"chunks, shards and compressors do not describe a Zarr v3 array: {error}"
        ) from None


def describe_compressors(compressors: Any) -> Any:
    """As JSON, for the record of the call."""
    if not compressors:
        return None
    described = [
        codec.to_dict() if hasattr(codec, "to_dict") else codec for codec in _checksummed(compressors)
    ]
    return json.loads(json.dumps(described, default=str))


def _per_axis(name: str, extents: Shape | None, shape: Shape) -> Shape | None:
    if extents and len(extents) not in (1, len(shape)):
        raise InputValueError(
            f"{name}={extents} needs one length, or one for each axis of the result, {shape}"
        )
    return extents * len(shape) if extents and len(extents) == 1 else extents or None


def _largest_divisor(number: int, most: int) -> int:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return max(n for n in (*small, *(number // n for n in small)) if n <= most)


def _checksummed(compressors: Any) -> list[Any]:
    given = compressors if isinstance(compressors, list | tuple) else [compressors] if compressors else []
    for name in given:
        if isinstance(name, str) and name not in _COMPRESSORS:
            raise InputValueError(
                f"compressors={name!r}: expected {', '.join(_COMPRESSORS)} or a Zarr v3 codec"
            )
    codecs = [_COMPRESSORS[codec]() if isinstance(codec, str) else codec for codec in given]
    return codecs if any(isinstance(codec, Crc32cCodec) for codec in codecs) else [*codecs, Crc32cCodec()]


def stored_array(location: Location) -> "zarr.Array[Any] | None":
    document = location.get_json("zarr.json")
    if document is None and (v2 := location.get_json(".zarray")) is not None:
        document = v2 | {"attributes": location.get_json(".zattrs")}
    return None if document is None else zarr.Array.from_dict(location.store_path, document)


def array_from_document(document: Json, chunks: Json | None = None) -> "zarr.Array[Any]":
    """An array in memory with this metadata."""
    return zarr.Array.from_dict(StorePath(MemoryStore(chunks)), document)


def metadata_key(array: "zarr.Array[Any]") -> str:
    return "zarr.json" if array.metadata.zarr_format == 3 else ".zarray"


def metadata_document(array: "zarr.Array[Any]") -> Json:
    documents = array.metadata.to_buffer_dict(default_buffer_prototype())
    document: Json = json.loads(documents[metadata_key(array)].to_bytes())
    return document


def has_checksums(document: Json) -> bool:
    """Whether a codec would notice a flipped bit. A shard's index has its own, which does not count."""

    def guards(codec: Json) -> bool:
        name, settings = codec.get("name") or codec["id"], codec.get("configuration", codec)
        inner = settings.get("codecs", ())
        return (
            name.removeprefix("numcodecs.") in _CHECKSUMS
            or settings.get("checksum")
            or any(map(guards, inner))
        )

    return any(map(guards, codecs_of(document)))


def codecs_of(document: Json) -> list[Json]:
    codecs = document.get("codecs") or [*(document.get("filters") or ()), document.get("compressor")]
    return list(filter(None, codecs))


def stored_attributes(location: Location) -> Json:
    """Of an array in either version of Zarr."""
    try:
        document = location.get_json("zarr.json")
        return (location.get_json(".zattrs") if document is None else document.get("attributes")) or {}
    except (ValueError, AttributeError):  # torn by a power cut
        return {}


def check_current(name: str, array: "zarr.Array[Any]", location: Location) -> None:
    """Raise unless the store still holds what a handle describes."""

    def essentials(document: Json) -> Json:
        # Zarr describes one codec in several ways, until it has read the description back.
        normal = metadata_document(array_from_document(document))
        return {key: value for key, value in normal.items() if key not in ("attributes", "dimension_names")}

    with storage_errors(f"{name}: opening {location}"):
        stored = location.get_json(metadata_key(array))
        if stored is None:
            raise InputNotFoundError(f"{name}: {location} is missing")
        if essentials(stored) != essentials(metadata_document(array)):
            raise InputValueError(f"{name}: {location} is not the array that was opened. Open it again")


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


def chunk_key(array: "zarr.Array[Any]", region: Region) -> str:
    """Of the chunk or shard in which a region begins."""
    key: str = array.metadata.encode_chunk_key(cell_index(region, stored_unit("the array", array)))
    return key
