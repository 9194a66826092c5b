"""Every use of an interface that Zarr keeps private or calls experimental.

`tests/io/test_internals.py` fails, and names the function, when a release of Zarr changes one.
"""

from collections.abc import Coroutine
from typing import Any, TypeVar

import zarr
from zarr.abc.store import Store
from zarr.buffer import default_buffer_prototype
from zarr.core.sync import sync
from zarr.experimental.cache_store import CacheStore
from zarr.storage import StorePath, WrapperStore

T = TypeVar("T")


def run(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine on Zarr's event loop, to which the stores' connections belong, and wait for it."""
    return sync(coroutine)


def wrapped_store(store: WrapperStore[Store]) -> Store:
    """Return the store that a wrapper passes its requests to."""
    return store._store


def is_cache(store: Store) -> bool:
    """Tell whether a store only keeps copies of what another one holds."""
    return type(store) is CacheStore


def encode_chunk_key(array: "zarr.Array[Any]", position: tuple[int, ...]) -> str:
    """Return the key of the chunk or shard at this position in the array's grid."""
    return array.metadata.encode_chunk_key(position)


def encode_metadata(array: "zarr.Array[Any]", key: str) -> bytes:
    """Return what Zarr would store for an array under `zarr.json` or `.zarray`."""
    return array.metadata.to_buffer_dict(default_buffer_prototype())[key].to_bytes()


def with_store(array: "zarr.Array[Any]", store_path: StorePath) -> "zarr.Array[Any]":
    """Make an array with the same metadata elsewhere, without reading or writing anything.

    It writes every chunk, even one of zeros, so that an absent chunk always means a fault.
    """
    metadata: Any = array.metadata
    return zarr.Array(zarr.AsyncArray(metadata, store_path, {"write_empty_chunks": True}))


def set_handle_attribute(array: "zarr.Array[Any]", name: str, value: Any) -> None:
    """Change an attribute in a handle's copy of the metadata, and not in the store."""
    array.metadata.attributes[name] = value
