"""Tells whether stored chunks have changed, without reading them."""

import contextlib
import json
import os
from collections.abc import Iterator
from typing import Any

import xxhash
from zarr.core.sync import sync
from zarr.storage import FsspecStore, MemoryStore, ZipStore

from dcgemm.io.storage import files
from dcgemm.io.storage.location import Location
from dcgemm.io.storage.retry import retried
from dcgemm.io.zarr.metadata import Json

_VERSION_FIELDS = "ETag", "etag", "generation", "mtime", "last_modified", "created"  # the best first


class _UnidentifiedError(Exception):
    """The store does not say when a chunk changes."""


def digest(value: Any) -> str:
    """Of anything that is JSON."""
    return xxhash.xxh3_128_hexdigest(json.dumps(json.loads(json.dumps(value)), sort_keys=True).encode())


def file_stamp(status: os.stat_result) -> str:
    return f"{status.st_size} {status.st_mtime_ns}"


def array_fingerprint(location: Location, document: Json) -> str | None:
    """Of the array with this metadata. Only what Zarr's version cannot change goes into it."""
    meaning = [document.get(key) for key in ("shape", "fill_value", "data_type", "dtype", "order")]
    chunks = _chunks_fingerprint(location)
    return chunks and digest([chunks, meaning])


@retried
def _chunks_fingerprint(location: Location) -> str | None:
    """Of each chunk's key, size, and modification time or ETag. A sum needs no sorted listing."""
    try:
        stamps = (f"{key} {stamp}".encode() for key, stamp in _stamps(location.unwrapped()))
        return f"{sum(map(xxhash.xxh3_128_intdigest, stamps)) % 2**128:032x}"
    except _UnidentifiedError:
        return None


def _stamps(location: Location) -> Iterator[tuple[str, str]]:
    store = location.store
    if location.folder:
        for key, entry in files.walk(location.folder):
            if _is_chunk(key):
                with contextlib.suppress(FileNotFoundError):  # a link to nowhere, which a read will report
                    yield key, file_stamp(entry.stat())
    elif isinstance(store, MemoryStore):
        for key in filter(_is_chunk, location.list_keys()):
            yield key, xxhash.xxh3_128_hexdigest(location.get(key) or b"")
    elif isinstance(store, ZipStore):
        yield "", file_stamp(os.stat(store.path))
    elif isinstance(store, FsspecStore) and "http" not in store.fs.protocol:  # which cannot list
        root = f"{store.path}/{location.path}".rstrip("/")
        store.fs.invalidate_cache()
        for path, facts in sync(store.fs._find(root, detail=True)).items():
            if _is_chunk(key := path.lstrip("/").removeprefix(root.lstrip("/")).lstrip("/")):
                version = next((facts[field] for field in _VERSION_FIELDS if facts.get(field)), None)
                if version is None:
                    raise _UnidentifiedError
                yield key, f"{facts['size']} {version}"
    else:
        raise _UnidentifiedError


def _is_chunk(key: str) -> bool:
    """As Zarr names them: c/0/1, c.0.1, 0.1 or 0/1."""
    return all(part.isdigit() for part in key.removeprefix("c").replace("/", ".").split(".") if part)
