"""Tells whether stored chunks have changed, without reading them."""

import json
from typing import Any

import xxhash

from dcgemm.io.storage.location import Location, is_chunk
from dcgemm.io.storage.retry import retried
from dcgemm.io.zarr.metadata import Json


def digest(value: Any) -> str:
    """Hash anything that is JSON."""
    return xxhash.xxh3_128_hexdigest(json.dumps(json.loads(json.dumps(value)), sort_keys=True).encode())


def array_fingerprint(location: Location, document: Json) -> str | None:
    """Hash the state of the array with this metadata, or return None if its store does not show that.

    Of the metadata, only what Zarr's version cannot change goes into it.
    """
    meaning = [document.get(key) for key in ("shape", "fill_value", "data_type", "dtype", "order")]
    chunks = _chunks_fingerprint(location)
    return chunks and digest([chunks, meaning])


@retried
def _chunks_fingerprint(location: Location) -> str | None:
    """Hash each chunk's key and stamp. The hashes are summed, so the listing need not be sorted."""
    try:
        if (stamps := location.stamps(is_chunk)) is None:
            return None
        hashes = (xxhash.xxh3_128_intdigest(f"{key} {stamp}".encode()) for key, stamp in stamps)
        return f"{sum(hashes) % 2**128:032x}"
    except PermissionError:  # the right to read does not include the right to list
        return None
