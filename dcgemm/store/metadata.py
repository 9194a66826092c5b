"""The metadata of a new output."""

import math
from collections.abc import Sequence
from typing import Any

import zarr
from zarr.codecs import BloscCodec, Crc32cCodec, GzipCodec, ZstdCodec
from zarr.storage import MemoryStore, StorePath

from dcgemm.errors import InputValueError
from dcgemm.spec.arrays import DType
from dcgemm.spec.options import Options
from dcgemm.spec.region import Shape

_COMPRESSORS = {"zstd": ZstdCodec, "blosc": BloscCodec, "gzip": GzipCodec}


def describe_array(
    shape: Shape, dtype: DType, chunks: Shape, dims: Sequence[str] | None, options: Options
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
            attributes=options.attrs,
            zarr_format=3,
        )
    except InputValueError:
        raise
    except (ValueError, TypeError, KeyError) as error:
        raise InputValueError(
            f"chunks, shards and compressors do not describe a Zarr v3 array: {error}"
        ) from None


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


def array_from_document(document: dict[str, Any]) -> "zarr.Array[Any]":
    """An empty array in memory with this metadata."""
    return zarr.Array.from_dict(StorePath(MemoryStore()), document)
