"""Finds chunks that lie under other keys than their array's metadata says, and so would be read as absent."""

import contextlib
import re
from typing import Any

import zarr

from dcgemm.errors import InputValueError
from dcgemm.io.context import IOContext
from dcgemm.io.storage.location import Location
from dcgemm.io.zarr.internals import encode_chunk_key


def check_chunk_keys(name: str, array: "zarr.Array[Any]", location: Location) -> None:
    """Raise if an array has no chunk under its own kind of key, and some under another of Zarr's kinds.

    Early versions of Zarr wrote keys such as 0/0 without saying so in the metadata.
    """
    own = encode_chunk_key(array, (0,) * array.ndim)
    kinds = {mark.join([*head, *"0" * array.ndim]) for head in ("", "c") for mark in "./"}
    if not array.ndim or (stray := _stray_key(location, own, kinds)) is None:
        return
    remedy = (
        f'Set "dimension_separator": "{"/" if "/" in stray else "."}" in its .zarray'
        if array.metadata.zarr_format == 2
        else "Correct the chunk_key_encoding in its zarr.json"
    )
    raise InputValueError(
        f"{name}: {location} has chunks with keys such as {stray}, but by its metadata they are like {own}, "
        f"so all would be read as absent. {remedy}"
    )


def _stray_key(location: Location, own: str, kinds: set[str]) -> str | None:
    def kind(key: str) -> str:
        return re.sub(r"\d+", "0", key)

    def exists(key: str) -> bool:
        return location.fetch([(key, slice(0, 1))], IOContext())[0] is not None

    with contextlib.suppress(OSError):
        if own.partition("/")[0] in map(kind, location.names()):
            return None
        return next((key for key in location.keys() if kind(key) in kinds), None)  # noqa: SIM118
    # It cannot be listed, so only the first chunk is sought. If that fails, so will reading an absent one.
    with contextlib.suppress(OSError):
        return None if exists(own) else next(filter(exists, sorted(kinds - {own})), None)
    return None
