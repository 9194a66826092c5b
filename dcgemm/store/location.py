"""A place in a store, and plain synchronous access to the keys below it."""

import asyncio
import contextlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import zarr
from zarr.abc.store import RangeByteRequest, Store, SuffixByteRequest
from zarr.core.buffer import default_buffer_prototype
from zarr.core.sync import sync
from zarr.storage import FsspecStore, LocalStore, MemoryStore, StorePath, WrapperStore

from dcgemm.errors import DcgemmError, InputValueError, StorageError
from dcgemm.spec.arrays import Array
from dcgemm.store.source import Porter

Request = tuple[str, slice]
"""A key and its bytes: [:], [start:stop] or [-count:]."""

ALL = slice(None)
_BYTE = np.dtype(np.uint8)


@contextlib.contextmanager
def storage_errors(doing: str) -> Iterator[None]:
    try:
        yield
    except DcgemmError:
        raise
    except OSError as error:
        raise StorageError(f"{doing} failed: {error}") from error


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
        try:
            return cls(FsspecStore.from_url(path.rstrip("/"), storage_options))
        except (ImportError, ValueError, TypeError) as error:
            raise InputValueError(f"cannot open {_public(path)}: {error}") from None

    @classmethod
    def of(cls, array: "zarr.Array[Any]") -> "Location":
        if type(array.store) is LocalStore:
            return cls.parse(str(array.store.root / array.path), None)
        return cls(array.store, array.path)

    def __str__(self) -> str:
        """The same for any two spellings of one place, and free of credentials."""
        store = self._innermost()
        if isinstance(store, LocalStore):
            return local_path(str(store.root / self.path))
        if isinstance(store, FsspecStore):
            url = store.fs.unstrip_protocol(f"{store.path}/{self.path}".rstrip("/"))
            return _public(url) if is_url(url) else local_path(url)
        return f"{store}/{self.path}".rstrip("/")

    @property
    def folder(self) -> Path | None:
        """Where plain file access will do. It is faster, and the store makes its folder when first read."""
        return self.store.root / self.path if type(self.store) is LocalStore else None

    @property
    def resident(self) -> bool:
        """Whether another process would get a copy of the store instead of the store."""
        return isinstance(self._innermost(), MemoryStore) or str(self).startswith("memory://")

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
            Location(LocalStore(self.folder / name))
            if self.folder
            else Location(self.store, self._full(name))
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
        [found] = self.fetch([(key, ALL)], Porter())
        return None if found is None else found.tobytes()

    def get_json(self, key: str) -> Any:
        found = self.get(key)
        return None if found is None else json.loads(found)

    def fetch(self, requests: Sequence[Request], porter: Porter) -> list[Array | None]:
        """All at once, so that a distant store's latency is paid once. Files are read one at a time."""
        if self.folder:
            assert len(requests) <= 1, "they would share one buffer"
            return [_read_file(self.folder / key, span, porter) for key, span in requests]

        async def get(key: str, part: slice) -> Array | None:
            span = (
                None
                if part == ALL
                else SuffixByteRequest(-part.start)
                if part.stop is None
                else RangeByteRequest(part.start, part.stop)
            )
            found = await self.store.get(self._full(key), default_buffer_prototype(), span)
            return None if found is None else found.as_numpy_array().view(_BYTE)

        async def get_all() -> list[Array | None]:
            return await asyncio.gather(*(get(*request) for request in requests))

        return sync(get_all())

    def exists(self, key: str) -> bool:
        return (self.folder / key).is_file() if self.folder else sync(self.store.exists(self._full(key)))

    def set(self, key: str, *parts: bytes | memoryview, via: str | None = None) -> None:
        """Readers see the old value or all of the new one, whenever the writer is killed.

        A file is first written in the folder `via`, so whoever removes that folder ends all such writes.
        """
        if not self.folder:
            sync(
                self.store.set(self._full(key), default_buffer_prototype().buffer.from_bytes(b"".join(parts)))
            )
            return
        path = self.folder / key
        if via is None:
            path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = (self.folder / via if via else path.parent) / f"{uuid.uuid4().hex}.partial"
        try:
            with unfinished.open("wb") as file:
                file.writelines(parts)
            path.parent.mkdir(parents=True, exist_ok=True)
            unfinished.replace(path)
        except BaseException:
            unfinished.unlink(missing_ok=True)
            raise

    def set_json(self, key: str, document: Any) -> None:
        self.set(key, json.dumps(document, indent=2).encode())

    def list_keys(self) -> list[str]:
        prefix = self._full("")

        async def collect() -> list[str]:
            return [key.removeprefix(prefix) async for key in self.store.list_prefix(prefix)]

        return sync(collect())

    def is_empty(self) -> bool:
        if self.folder:
            return not self.folder.exists() or not any(self.folder.iterdir())
        return sync(self.store.is_empty(self.path))

    def delete(self, keys: Sequence[str]) -> None:
        if self.folder:
            for key in keys:
                (self.folder / key).unlink(missing_ok=True)
            return

        async def delete_all(batch: Sequence[str]) -> None:
            await asyncio.gather(*(self.store.delete(self._full(key)) for key in batch))

        for start in range(0, len(keys), 64):
            sync(delete_all(keys[start : start + 64]))

    def delete_folder(self, key: str) -> None:
        if not self.folder:
            sync(self.store.delete_dir(self._full(key)))
        elif (path := self.folder / key).exists():
            # Moved first, so that a late writer cannot add to it.
            shutil.rmtree(path.rename(path.with_name(f"{path.name}-{uuid.uuid4().hex}")))

    def _full(self, key: str) -> str:
        return f"{self.path}/{key}" if self.path else key

    def _innermost(self) -> Store:
        store = self.store
        while isinstance(store, WrapperStore):
            store = store._store
        return store


def overlap(a: str, b: str) -> bool:
    """Whether one of two places, named as `Location` prints them, is or holds the other."""

    def holds(outer: Path, inner: Path) -> bool:
        # Mounts and file systems that ignore case give one folder several real paths.
        same = (path.exists() and outer.samefile(path) for path in (inner, *inner.parents))
        return inner.is_relative_to(outer) or (outer.is_absolute() and outer.exists() and any(same))

    return holds(Path(a), Path(b)) or holds(Path(b), Path(a))


def _read_file(path: Path, span: slice, porter: Porter) -> Array | None:
    try:
        with open(path, "rb", buffering=0) as file:
            start, stop, _ = span.indices(os.fstat(file.fileno()).st_size)
            data, done = porter.buffer("stored", (max(stop - start, 0),), _BYTE), 0
            file.seek(start)
            while count := file.readinto(data[done:].data):  # one call stops at 2 GiB
                done += count
            return data[:done]
    except (FileNotFoundError, NotADirectoryError):
        if os.path.islink(path):  # data that is elsewhere, as in git-annex, is not absent
            raise
        return None


def _public(url: str) -> str:
    return re.sub(r"//[^/]*@", "//", url).partition("?")[0]
