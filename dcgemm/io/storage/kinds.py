"""Chooses the class of location for a store, and holds the classes that are too small for a module."""

import functools
import os
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import fsspec
import xxhash
from fsspec.implementations.asyn_wrapper import AsyncFileSystemWrapper
from fsspec.implementations.cached import CachingFileSystem
from fsspec.implementations.local import LocalFileSystem
from zarr.abc.store import Store
from zarr.storage import FsspecStore, LocalStore, MemoryStore, ObjectStore, WrapperStore, ZipStore

from dcgemm.io.storage import fsspec_internals
from dcgemm.io.storage.files import Folder, file_stamp
from dcgemm.io.storage.location import Location, Stamps, local_path
from dcgemm.io.storage.remote import Http, References, Remote
from dcgemm.io.storage.retry import request
from dcgemm.io.storage.s3 import S3
from dcgemm.io.zarr import internals

_PROTOCOLS = {"s3": S3, "http": Http, "https": Http, "reference": References}


def locate(store: Store, path: str) -> Location:
    """Find the plainest way to a place in a store.

    Caches are passed over, since they may hold older values than a listing or a lease describes.
    """
    if type(store) is LocalStore:
        return _folder(store.root, path)
    if isinstance(store, WrapperStore) and internals.is_cache(store):
        return locate(internals.wrapped_store(store), path)
    if isinstance(store, WrapperStore | LocalStore):
        return Wrapped(store, path)
    if isinstance(store, FsspecStore):
        return _locate_in_fsspec(store, path)
    if isinstance(store, ObjectStore):
        is_local = type(store.store).__name__ == "LocalStore"
        return _folder(store.store.prefix or "/", path) if is_local else Obstore(store, path)
    if isinstance(store, MemoryStore):
        return Memory(store, path)
    if isinstance(store, ZipStore):
        return Zip(store, path)
    return (Icechunk if type(store).__module__.startswith("icechunk") else Location)(store, path)


def locate_in_zip(path: Path) -> Location | None:
    """Find the place that a path names in a zip file, if it is or reaches into a zipped Zarr store."""
    file = next((part for part in (path, *path.parents) if os.path.isfile(part)), None)
    if file is None or not zipfile.is_zipfile(file):
        return None
    root = _zip(str(file), "")
    if not any(key.rpartition("/")[2] in ("zarr.json", ".zarray") for key in root.list_keys()):
        return None
    names, parts = set(root.list_names()) - {"__MACOSX"}, path.relative_to(file).parts
    # Whoever zips a folder gets that folder inside the file, and not only its contents.
    if len(names) == 1 and names != set(parts[:1]) and root.child(*names).list_names():
        parts = (*names, *parts)
    return Zip(root.store, "/".join(parts))


def is_cached(store: Store) -> bool:
    """Tell whether `locate` passes over a cache on its way into this store."""
    layers = fsspec_internals.layers(store.fs, store.path) if isinstance(store, FsspecStore) else []
    return internals.is_cache(store) or any(isinstance(fs, CachingFileSystem) for fs, _ in layers[:-1])


def _locate_in_fsspec(store: FsspecStore, path: str) -> Location:
    *outer, (fs, root) = fsspec_internals.layers(store.fs, store.path)
    if type(fs) is LocalFileSystem:
        return _folder(root or "/", path)
    if archive := fsspec_internals.local_archive(fs):
        return _zip(archive, f"{root}/{path}".strip("/"))
    if not all(isinstance(layer, AsyncFileSystemWrapper) for layer, _ in outer):
        store = FsspecStore.from_mapper(fsspec.FSMap(root, fs))
    protocol = fs.protocol if isinstance(fs.protocol, str) else fs.protocol[0]
    return _PROTOCOLS.get(protocol, Remote)(store, path)


def _folder(root: Path | str, path: str) -> Folder:
    return Folder(LocalStore(local_path(os.path.join(root, path))))


def _zip(file: str, path: str) -> "Zip":
    return Zip(request(ZipStore.open(local_path(file))), path)


class Wrapped(Location):
    """Requests go through the caller's wrapper or subclass. The store inside says where they lead."""

    def unwrapped(self) -> Location:
        return self._inner

    @functools.cached_property
    def _inner(self) -> Location:
        store: Any = self.store
        inner = internals.wrapped_store(store) if isinstance(store, WrapperStore) else LocalStore(store.root)
        return locate(inner, self.path).unwrapped()

    @functools.cached_property
    def url(self) -> str:
        return self._inner.url

    @property
    def resident(self) -> bool:
        return self._inner.resident

    def stamps(self, wanted: Callable[[str], bool]) -> Stamps | None:
        return self._inner.stamps(wanted)

    def forget_listings(self) -> None:
        self._inner.forget_listings()


class Memory(Location):
    """Zarr's store in memory. Its stamps are hashes of the values."""

    transparent = True

    @property
    def resident(self) -> bool:
        return True

    def stamps(self, wanted: Callable[[str], bool]) -> Stamps:
        return ((key, xxhash.xxh3_128_hexdigest(self.get(key) or b"")) for key in filter(wanted, self.keys()))


@dataclass(frozen=True)
class Zip(Location):
    """A local zip file, which has one stamp for all its keys."""

    store: ZipStore

    transparent = True

    @property
    def resident(self) -> bool:
        return not self.store.read_only  # another process would open it for writing again, and empty it

    def targets(self) -> Iterator[str]:
        yield local_path(str(self.store.path))

    def stamps(self, wanted: Callable[[str], bool]) -> Stamps:
        return [("", file_stamp(os.stat(self.store.path)))]


@dataclass(frozen=True)
class Obstore(Location):
    """One of obstore's stores, other than that for local files."""

    store: "ObjectStore[Any]"

    transparent = True

    @functools.cached_property
    def url(self) -> str:
        inner = self.store.store
        if type(inner).__name__ != "S3Store":
            return super().url
        return "s3://" + "/".join(filter(None, [inner.config["bucket"], inner.prefix, self.path]))

    @property
    def resident(self) -> bool:
        return type(self.store.store).__name__ == "MemoryStore"

    def stamps(self, wanted: Callable[[str], bool]) -> Stamps | None:
        async def listing() -> list[Any]:
            return list(await self.store.store.list(self.path or None).collect_async())

        try:
            stamps = {each["path"].removeprefix(self.full("")): each["e_tag"] for each in request(listing())}
        except OSError:  # it may not or cannot list, and its errors do not say which
            return None
        return [(key, stamps[key]) for key in filter(wanted, stamps)] if all(stamps.values()) else None


@dataclass(frozen=True)
class Icechunk(Location):
    """A session of an Icechunk repository, which holds Zarr's keys and no others."""

    store: Any

    transparent = True  # but for its targets

    @functools.cached_property
    def url(self) -> str:
        return f"icechunk://{self.store.session.snapshot_id}/{self.path}".rstrip("/")

    @property
    def resident(self) -> bool:
        return not self.store.session.read_only  # Icechunk refuses to pickle it

    def stamps(self, wanted: Callable[[str], bool]) -> Stamps | None:
        """A snapshot never changes, but the files that it refers to may."""
        session = self.store.session
        return None if session.has_uncommitted_changes or any(self.targets()) else [("", session.snapshot_id)]

    def targets(self) -> Iterator[str]:
        return (url.removeprefix("file://") for url in self.store.session.all_virtual_chunk_locations())
