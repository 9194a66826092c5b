"""A place in a store, and plain synchronous access to the keys below it."""

import asyncio
import contextlib
import json
import os
import re
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import zarr
from zarr.abc.store import RangeByteRequest, Store, SuffixByteRequest
from zarr.core.buffer import Buffer, default_buffer_prototype
from zarr.core.sync import sync
from zarr.storage import FsspecStore, LocalStore, MemoryStore, StorePath, WrapperStore

from dcgemm.core.arrays import BYTE, Array, Bytes
from dcgemm.errors import InputValueError
from dcgemm.io.context import IOContext
from dcgemm.io.storage import files, s3
from dcgemm.io.storage.retry import retried, without_credentials

Request = tuple[str, slice]
"""A key and its bytes: [:], [start:stop] or [-count:]."""

ALL = slice(None)
AT_ONCE = 64  # small requests


def is_url(path: str) -> bool:
    return "://" in path and not path.startswith("file://")


def local_path(path: str) -> str:
    """Absolute, since workers may run in another directory."""
    if "\0" in path:
        raise InputValueError(f"{path!r} is not a path")
    return os.path.realpath(os.path.expanduser(path.removeprefix("file://")))


@dataclass(frozen=True)
class Location:
    store: Store
    path: str = ""

    @classmethod
    def parse(cls, path: str, storage_options: dict[str, Any] | None) -> "Location":
        if not is_url(path):
            return cls(LocalStore(local_path(path)))
        if re.match(r"s3a?://[^?]*:[^?]*@", path):  # s3fs would take them for the bucket's name
            raise InputValueError("an s3:// URL cannot hold credentials. Give them in storage_options")
        try:
            return cls(FsspecStore.from_url(path.rstrip("/"), storage_options))
        except (ImportError, ValueError, TypeError) as error:
            remedy = ". Install dcgemm's `s3` extra" * (isinstance(error, ImportError) and path[:2] == "s3")
            raise InputValueError(without_credentials(f"cannot open {path}: {error}{remedy}")) from None

    @classmethod
    def of(cls, array: "zarr.Array[Any] | zarr.Group") -> "Location":
        if type(array.store) is LocalStore:
            return cls.parse(str(array.store.root / array.path), None)
        return cls(array.store, array.path)

    def __str__(self) -> str:
        """The same for any two spellings of one place, and free of credentials."""
        store = self.unwrapped().store
        if isinstance(store, LocalStore):
            return local_path(str(store.root / self.path))
        if isinstance(store, FsspecStore):
            url = store.fs.unstrip_protocol(f"{store.path}/{self.path}".rstrip("/"))
            return without_credentials(url) if is_url(url) else local_path(url)
        return f"{store}/{self.path}".rstrip("/")

    @property
    def folder(self) -> Path | None:
        """Where plain file access will do. It is faster, and the store makes its folder when first read."""
        return self.store.root / self.path if type(self.store) is LocalStore else None

    @property
    def resident(self) -> bool:
        """Whether another process would get a copy of the store instead of the store."""
        return isinstance(self.unwrapped().store, MemoryStore) or str(self).startswith("memory://")

    @property
    def latency(self) -> float:
        """A guess, for the planner."""
        return 0 if self.folder or self.resident else 0.05

    @property
    def store_path(self) -> StorePath:
        return StorePath(self.store, self.path)

    @property
    def name(self) -> str:
        return PurePosixPath(str(self)).name

    def child(self, name: str) -> "Location":
        return (
            Location(LocalStore(self.folder / name)) if self.folder else Location(self.store, self.full(name))
        )

    def parents(self) -> Iterator["Location"]:
        """Of a location made by `parse`, nearest first."""
        if self.folder:
            yield from (Location(LocalStore(parent)) for parent in self.folder.parents)
        elif isinstance(self.store, FsspecStore):
            path = self.store.path
            while (path := path.rpartition("/")[0]).strip("/").removesuffix(":") not in ("", "http", "https"):
                yield Location(FsspecStore(self.store.fs, path=path))

    def get(self, key: str) -> bytes | None:
        [found] = self.fetch([(key, ALL)], IOContext())
        return None if found is None else found.tobytes()

    def get_json(self, key: str) -> Any:
        found = self.get(key)
        return None if found is None else json.loads(found)

    def get_many(self, keys: Sequence[str]) -> Iterator[bytes | None]:
        """Of small values."""
        at_once = 1 if self.folder else AT_ONCE
        for start in range(0, len(keys), at_once):
            for found in self.fetch([(key, ALL) for key in keys[start : start + at_once]], IOContext()):
                yield None if found is None else found.tobytes()

    def fetch(self, requests: Sequence[Request], context: IOContext) -> list[Array | None]:
        """All at once, so that a distant store's latency is paid once. Files are read one at a time."""
        if self.folder:
            assert len(requests) <= 1, "they would share one buffer"
            return [_read_file(self.folder / key, span, context) for key, span in requests]

        found: dict[int, Array | None] = {}

        async def get(number: int) -> None:
            found[number] = await self._get(*requests[number])

        async def get_the_rest() -> None:
            rest = [get(number) for number in range(len(requests)) if number not in found]
            for error in filter(None, await asyncio.gather(*rest, return_exceptions=True)):
                raise error

        self._forget_listings()
        retried(lambda: sync(get_the_rest()))()
        return [found.pop(number) for number in range(len(requests))]

    def exists(self, key: str) -> bool:
        """Of a small value."""
        return self.get(key) is not None

    @retried
    def set(self, key: str, *parts: Bytes, via: str = "", durable: bool = False) -> None:
        """Readers see the old value or all of the new one. See `files.write`."""
        if self.folder:
            files.write(self.folder / key, parts, self.folder / via, durable)
        else:
            sync(self.store.set(self.full(key), _buffer(b"".join(parts))))

    @retried
    def create(self, key: str, data: bytes) -> None:
        """Unless the key exists. Atomic on a file system and on S3."""
        if self.folder:
            files.create(self.folder / key, data)
        elif s3.is_s3(self.store):
            sync(s3.create(self.store, self.full(key), data))
        elif not self.exists(key):
            self.set(key, data)

    def list_keys(self) -> list[str]:
        """All below this location."""
        if self.folder:
            return retried(lambda folder: [key for key, _ in files.walk(folder)])(self.folder)
        prefix = self.full("")
        return [key.removeprefix(prefix) for key in self._listed(lambda: self.store.list_prefix(prefix))]

    def list_names(self) -> list[str]:
        """Of the keys and folders directly in this location."""
        if not self.folder:
            return self._listed(lambda: self.store.list_dir(self.path))
        with contextlib.suppress(FileNotFoundError):
            return os.listdir(self.folder)
        return []

    @retried
    def delete(self, keys: Sequence[str]) -> None:
        if self.folder:
            for key in keys:
                (self.folder / key).unlink(missing_ok=True)
            return

        async def delete_all(batch: Sequence[str]) -> None:
            await asyncio.gather(*(self.store.delete(self.full(key)) for key in batch))

        for start in range(0, len(keys), AT_ONCE):
            sync(delete_all(keys[start : start + AT_ONCE]))

    def delete_all(self) -> None:
        if self.folder:
            retried(files.remove_folder)(self.folder)
        else:
            self.delete(self.list_keys())

    def full(self, key: str) -> str:
        """The key, counted from the store's root."""
        return f"{self.path}/{key}" if self.path else key

    def unwrapped(self) -> "Location":
        store = self.store
        while isinstance(store, WrapperStore):
            store = store._store
        return Location(store, self.path)

    async def _get(self, key: str, part: slice) -> Array | None:
        if s3.is_s3(self.store):
            data = await s3.get(self.store, self.full(key), part)
            return None if data is None else np.frombuffer(data, BYTE)
        span = (
            None
            if part == ALL
            else SuffixByteRequest(-part.start)
            if part.stop is None
            else RangeByteRequest(part.start, part.stop)
        )
        found = await self.store.get(self.full(key), default_buffer_prototype(), span)
        return None if found is None else found.as_numpy_array().view(BYTE)

    @retried
    def _listed(self, listing: Callable[[], AsyncIterator[str]]) -> list[str]:
        self._forget_listings()

        async def collect() -> list[str]:
            return [name async for name in listing()]

        return sync(collect())

    def _forget_listings(self) -> None:
        """fsspec answers from them, however old they are."""
        if isinstance(store := self.unwrapped().store, FsspecStore):
            store.fs.invalidate_cache()


def overlap(a: str, b: str) -> bool:
    """Whether one of two places, named as `Location` prints them, is or holds the other."""

    def holds(outer: Path, inner: Path) -> bool:
        # Mounts and file systems that ignore case give one folder several real paths.
        same = (path.exists() and outer.samefile(path) for path in (inner, *inner.parents))
        return inner.is_relative_to(outer) or (outer.is_absolute() and outer.exists() and any(same))

    return holds(Path(a), Path(b)) or holds(Path(b), Path(a))


_read_file = retried(files.read)


def _buffer(data: bytes) -> Buffer:
    return default_buffer_prototype().buffer.from_bytes(data)
