"""Reads and makes Zarr metadata."""

import contextlib
import functools
import json
import math
import operator
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numcodecs
import numcodecs.errors
import zarr
import zarr.errors
from zarr.codecs import BloscCodec, Crc32cCodec, GzipCodec, ZstdCodec
from zarr.storage import MemoryStore, StorePath

from dcgemm.core.arrays import DType
from dcgemm.core.options import Options
from dcgemm.core.region import Region, Shape, ceil_div, cell_index
from dcgemm.errors import DcgemmError, InputNotFoundError, InputValueError
from dcgemm.io.storage.location import Location
from dcgemm.io.storage.retry import storage_errors
from dcgemm.io.zarr import internals

Json = dict[str, Any]

_METADATA_KEYS = {2: ".zarray", 3: "zarr.json"}
_LABELS = "attributes", "dimension_names"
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


def stored_document(location: Location) -> Json | None:
    """Read the metadata of an array or group in either version of Zarr, with its `attributes` inside.

    Raises ValueError if that is not a JSON object.
    """
    denied = None

    def read(key: str) -> Json | None:
        nonlocal denied
        try:
            document = location.get_json(key)
        except PermissionError as error:  # what S3 says of an absent key, to those who may not list
            if key == ".zattrs" and not denied:
                raise
            denied = denied or error
            return None
        if document is not None and not isinstance(document, dict):
            raise ValueError(f"{key} is not a JSON object")
        return document

    if (document := read("zarr.json")) is not None:
        return document
    for key, kind in ((".zarray", "array"), (".zgroup", "group")):
        if (document := read(key)) is not None:
            return document | {"node_type": kind, "attributes": read(".zattrs") or {}}
    if denied:
        raise denied
    return None


def stored_array(name: str, location: Location) -> "zarr.Array[Any] | None":
    """Open the array that is stored at a location. Return None if there is a group, or nothing."""
    with _parsing(name, location):
        document = stored_document(location)
        if document is None or document.get("node_type") == "group":
            return None
        if document.get("zarr_format") == 2:
            document.pop("node_type", None)
        return zarr.Array.from_dict(location.store_path, document)


def check_codecs(name: str, location: Location, document: Json) -> None:
    """Raise unless this process has each codec. Zarr looks for those of numcodecs only at the first chunk."""
    with _parsing(name, location):
        for codec in _all_codecs(codecs_of(document)):
            package, _, own_name = codec.get("name", "").partition(".")
            if package == "numcodecs":
                numcodecs.get_codec({"id": own_name, **codec.get("configuration", {})})


@contextlib.contextmanager
def _parsing(name: str, location: Location) -> Iterator[None]:
    try:
        yield
    except DcgemmError:
        raise
    except (zarr.errors.UnknownCodecError, numcodecs.errors.UnknownCodecError, ImportError) as error:
        raise InputValueError(
            f"{name}: {location} needs a codec that is not installed ({error}). Install the package that "
            "provides it, here and on every worker"
        ) from None
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError) as error:
        raise InputValueError(f"{name}: the metadata of {location} cannot be read: {error}") from None


def array_from_document(document: Json, chunks: Json | None = None) -> "zarr.Array[Any]":
    """An array in memory with this metadata."""
    return zarr.Array.from_dict(StorePath(MemoryStore(chunks)), document)


def planned_array(name: str, location: Location, document: Json) -> "zarr.Array[Any]":
    """The array that an unfinished run's marker describes. Unlike our own documents, it may be damaged."""
    with _parsing(name, location):
        return array_from_document(document)


def metadata_document(array: "zarr.Array[Any]") -> Json:
    key = _METADATA_KEYS[array.metadata.zarr_format]
    document: Json = json.loads(internals.encode_metadata(array, key))
    return document


def has_checksums(document: Json) -> bool:
    """Whether a codec would notice a flipped bit. A shard's index has its own, which does not count."""
    settings = (codec.get("configuration", codec) for codec in _all_codecs(codecs_of(document)))
    return not codec_names(document).isdisjoint(_CHECKSUMS) or any(each.get("checksum") for each in settings)


def codec_names(document: Json) -> set[str]:
    """Name the codecs that a chunk passes through, in a shard as well."""
    codecs = _all_codecs(codecs_of(document))
    return {(codec.get("name") or codec["id"]).removeprefix("numcodecs.") for codec in codecs}


def _all_codecs(codecs: Sequence[Json]) -> Iterator[Json]:
    for codec in codecs:
        yield codec
        yield from _all_codecs(codec.get("configuration", {}).get("codecs", ()))


def codecs_of(document: Json) -> list[Json]:
    codecs = document.get("codecs") or [*(document.get("filters") or ()), document.get("compressor")]
    return list(filter(None, codecs))


def stored_attributes(location: Location) -> Json:
    """Read the attributes of an array or group. There are none if its metadata was torn by a power cut."""
    try:
        attributes = (stored_document(location) or {}).get("attributes")
    except ValueError:
        return {}
    return attributes if isinstance(attributes, dict) else {}


def is_packed(attributes: Json) -> bool:
    """Tell whether, by the CF conventions, an array's stored numbers are not its values."""
    return bool(attributes.get("scale_factor", 1) != 1 or attributes.get("add_offset", 0) != 0)


def check_current(name: str, document: Json, location: Location) -> None:
    """Raise unless the store still holds the array that a handle's `metadata_document` describes."""

    def essentials(document: Json) -> str:
        return _normal(json.dumps({key: value for key, value in document.items() if key not in _LABELS}))

    with storage_errors(f"{name}: opening {location}"), _parsing(name, location):
        stored = location.get_json(_METADATA_KEYS[document["zarr_format"]])
        if stored is None:
            raise InputNotFoundError(f"{name}: {location} is missing")
        if essentials(stored) != essentials(document):
            raise InputValueError(f"{name}: {location} is not the array that was opened. Open it again")
        check_codecs(name, location, stored)


@functools.lru_cache(256)  # each step of a job checks all that it reads, and Zarr takes a millisecond
def _normal(document: str) -> str:
    """Zarr describes one codec in several ways, until it has read the description back."""
    return json.dumps(metadata_document(array_from_document(json.loads(document))), sort_keys=True)


def stored_unit(name: str, array: "zarr.Array[Any]") -> Shape:
    """What one key holds: a shard, or else a chunk."""
    try:
        return tuple(max(extent, 1) for extent in array.shards or array.chunks)
    except NotImplementedError:
        raise InputValueError(f"{name} has chunks of several sizes; store it with a regular grid") from None


def relocated(array: "zarr.Array[Any]", location: Location) -> "zarr.Array[Any]":
    """The array that this metadata describes at a location, whether or not the metadata is stored there."""
    return internals.with_store(array, location.store_path)


def chunk_key(array: "zarr.Array[Any]", unit: Shape, region: Region) -> str:
    """Give the key of the chunk or shard in which a region begins. `unit` is the array's `stored_unit`."""
    return internals.encode_chunk_key(array, cell_index(region, unit))


def is_chunk_key(array: "zarr.Array[Any]", key: str) -> bool:
    """Tell whether a key is that of one of an array's chunks or shards."""
    unit = stored_unit("the array", array)
    position = tuple(map(int, re.findall(r"\d+", key)))[: len(unit)]
    inside = len(position) == len(unit) and all(map(operator.lt, position, map(ceil_div, array.shape, unit)))
    return inside and key == internals.encode_chunk_key(array, position)
