"""A place in a store, and plain synchronous access to the keys below it."""

import functools
import json
import os
import re
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any, ClassVar

import fsspec
import zarr
from zarr.abc.store import RangeByteRequest, Store, SuffixByteRequest
from zarr.buffer import default_buffer_prototype
from zarr.storage import FsspecStore, LocalStore, StorePath

from dcgemm.core.arrays import BYTE, Array, Bytes
from dcgemm.errors import InputValueError
from dcgemm.io.context import IOContext
from dcgemm.io.storage import deletion
from dcgemm.io.storage.retry import AT_ONCE, request, request_all, retried, without_credentials

Request = tuple[str, slice]
"""A key and its bytes: [:], [start:stop] or [-count:]."""

Stamps = Iterable[tuple[str, str]]
"""Keys, each with a text that changes when its value does."""

ALL = slice(None)
_CHUNK_KEY = re.compile(r"c?[\d./]*")


def is_url(path: str) -> bool:
    chained = "::" in path and path.partition("::")[0] in fsspec.available_protocols()
    return chained or ("://" in path and not path.startswith("file://"))


def is_chunk(key: str) -> bool:
    """Tell whether Zarr could give this name to a chunk or a folder of them: c/0/1, c.0.1, 0.1 or 0/1."""
    return _CHUNK_KEY.fullmatch(key) is not None


def local_path(path: str) -> str:
    """Resolve a path. It is made absolute, since workers may run in another directory."""
    if "\0" in path:
        raise InputValueError(f"{path!r} is not a path")
    return os.path.realpath(os.path.expanduser(path.removeprefix("file://")))


@dataclass(frozen=True)
class Location:
    """A place in any Zarr store. A subclass for each known kind of store says more, or does better."""

    store: Store
    path: str = ""

    fenced: ClassVar[bool] = False  # a write through a fence fails once that is closed, however late it is
    transparent: ClassVar[bool] = False  # it shows no other store's keys, or else shows a new one at once

    @staticmethod
    def parse(path: str, storage_options: dict[str, Any] | None) -> "Location":
        if not is_url(path):
            return Location.within(LocalStore(local_path(path)))
        if re.match(r"s3a?://[^/]*:.*@", path):  # s3fs would take them for the bucket's name
            raise InputValueError("an s3:// URL cannot hold credentials. Give them in storage_options")
        try:
            return Location.within(FsspecStore.from_url(path.rstrip("/"), storage_options))
        except (ImportError, ValueError, TypeError, OSError) as error:
            remedy = ". Install dcgemm's `s3` extra" * (isinstance(error, ImportError) and path[:2] == "s3")
            raise InputValueError(without_credentials(f"cannot open {path}: {error}{remedy}")) from None

    @staticmethod
    def of(node: "zarr.Array[Any] | zarr.Group") -> "Location":
        return Location.within(node.store, node.path)

    @staticmethod
    def within(store: Store, path: str = "") -> "Location":
        from dcgemm.io.storage.kinds import locate  # the subclasses import this module

        return locate(store, path)

    def __str__(self) -> str:
        return self.url

    @functools.cached_property
    def url(self) -> str:
        """Its name, which is the same for all spellings of one place, and free of credentials."""
        return without_credentials(f"{self.store}/{self.path}".rstrip("/"))

    @property
    def place(self) -> "Place":
        return Place(self)

    @property
    def name(self) -> str:
        return PurePosixPath(self.url).name

    @property
    def folder(self) -> Path | None:
        """Its path, if plain file access will do."""
        return None

    @property
    def resident(self) -> bool:
        """Whether only this process can use the store."""
        return False

    @property
    def latency(self) -> float:
        """The planner's guess of the seconds that a request takes."""
        return 0 if self.folder or self.resident else 0.05

    @property
    def store_path(self) -> StorePath:
        return StorePath(self.store, self.path)

    def full(self, key: str) -> str:
        """Count a key from the store's root."""
        return f"{self.path}/{key}" if self.path else key

    def child(self, name: str) -> "Location":
        return replace(self, path=self.full(name))

    def parents(self) -> Iterator["Location"]:
        """Yield the places that hold this one, the nearest first."""
        if self.path:
            yield (parent := replace(self, path=self.path.rpartition("/")[0]))
            yield from parent.parents()

    def unwrapped(self) -> "Location":
        """Return the same place without the wrappers around its store."""
        return self

    def targets(self) -> Iterator[str]:
        """Yield the paths and URLs elsewhere from which it takes data, such as the targets of links."""
        return iter(())

    def stamps(self, wanted: Callable[[str], bool]) -> Stamps | None:
        """Return the stamps of the wanted keys, or None if the store does not say when a value changes."""
        return None

    def is_absent(self) -> bool:
        """Tell whether the folder or bucket is known not to exist."""
        return False

    def forget_listings(self) -> None:
        """Make the store ask its server again for what it has listed before."""

    # Reading

    def get(self, key: str) -> bytes | None:
        [found] = self.fetch([(key, ALL)], IOContext())
        return None if found is None else found.tobytes()

    def get_json(self, key: str) -> Any:
        found = self.get(key)
        try:
            return None if found is None else json.loads(found)
        except RecursionError:
            raise ValueError(f"{key} is nested too deeply") from None

    def get_many(self, keys: Sequence[str]) -> Iterator[bytes | None]:
        """Read many small values."""
        at_once = 1 if self.folder else AT_ONCE
        for start in range(0, len(keys), at_once):
            for found in self.fetch([(key, ALL) for key in keys[start : start + at_once]], IOContext()):
                yield None if found is None else found.tobytes()

    def exists(self, key: str) -> bool:
        """Tell whether a key exists, by reading its value, which should be small."""
        return self.get(key) is not None

    def fetch(self, requests: Sequence[Request], context: IOContext) -> list[Array | None]:
        """Send the requests at once, so that a distant store's latency is paid once."""
        found: dict[int, Array | None] = {}

        async def get(number: int) -> None:
            found[number] = await self._get(*requests[number])

        self.forget_listings()
        retried(lambda: request_all(get(number) for number in range(len(requests)) if number not in found))()
        return [found.pop(number) for number in range(len(requests))]

    @retried
    def list_keys(self) -> list[str]:
        """List all keys below this location."""
        return list(self.keys())

    @retried
    def list_names(self) -> list[str]:
        """List the keys and folders directly in this location."""
        return list(self.names())

    def keys(self) -> Iterator[str]:
        """Yield what `list_keys` lists, without retrying, and where possible without holding it all."""
        prefix = self.full("")
        return (key.removeprefix(prefix) for key in self._listed(lambda: self.store.list_prefix(prefix)))

    def names(self) -> Iterator[str]:
        """Yield what `list_names` lists, in the same way."""
        return iter(self._listed(lambda: self.store.list_dir(self.path)))

    # Writing

    @retried
    def set(self, key: str, *parts: Bytes, via: str = "", durable: bool = False) -> None:
        """Store a value, so that readers see the old one or all of the new one.

        On a file system it is first written in the folder `via`, and is synced to disk if `durable`.
        """
        value = default_buffer_prototype().buffer.from_bytes(b"".join(parts))
        request(self.store.set(self.full(key), value))

    def create(self, key: str, data: bytes) -> None:
        """Store a value unless the key exists. That is atomic where the store is `fenced`."""
        if not self.exists(key):
            self.set(key, data)

    def move(self, key: str, source: str) -> bool:
        """Rename `source` to `key` for good, or return False if the store cannot rename."""
        return False

    @retried
    def delete(self, keys: Sequence[str], via: str = "") -> None:
        """Delete these keys. See `deletion.delete_keys`."""
        deletion.delete_keys(self, keys, via)

    @retried
    def delete_all(self, via: Path | None = None) -> None:
        """Delete this folder, which must be one of dcgemm's own. See `deletion.delete_folder`."""
        deletion.delete_folder(self, via)

    # Fencing. A fence is a folder that belongs to one lease, and that the next lease closes.

    def open_fence(self, fence: str) -> None:
        """Make it possible to write through a fence."""

    def set_fenced(
        self, key: str, parts: Sequence[Bytes], fence: str, check: Callable[[], None], durable: bool
    ) -> None:
        """Store a value unless `check` raises, or the fence is closed at any time after it has passed."""
        check()
        self.set(key, *parts, via=fence, durable=durable)

    def close_fence(self, fence: str) -> None:
        """End the writes that are on their way through a fence, and remove it."""

    async def _get(self, key: str, part: slice) -> Array | None:
        span = (
            None
            if part == ALL
            else SuffixByteRequest(-part.start)
            if part.stop is None
            else RangeByteRequest(part.start, part.stop)
        )
        found = await self.store.get(self.full(key), default_buffer_prototype(), span)
        return None if found is None else found.as_numpy_array().view(BYTE)

    def _listed(self, listing: Callable[[], AsyncIterator[str]]) -> list[str]:
        async def collect() -> list[str]:
            return [name async for name in listing()]

        self.forget_listings()
        return request(collect())


class Place(str):
    """The name of a location, which remembers the location for the check that an output is clear of it."""

    location: Location

    def __new__(cls, location: Location) -> "Place":
        place = super().__new__(cls, location.url)
        place.location = location
        return place

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return str, (self.location.url,)  # the location may hold credentials
