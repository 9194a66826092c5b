"""A place on any of fsspec's file systems."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from zarr.storage import FsspecStore

from dcgemm.io.storage import fsspec_internals
from dcgemm.io.storage.location import Location, Stamps
from dcgemm.io.storage.retry import request, without_credentials

_VERSION_FIELDS = "ETag", "etag", "generation", "mtime", "last_modified", "created"  # the best first


@dataclass(frozen=True)
class Remote(Location):
    """A server's folder or bucket, or fsspec's own memory."""

    store: FsspecStore

    transparent = True

    @property
    def root(self) -> str:
        """Its path in the file system."""
        return f"{self.store.path}/{self.path}".rstrip("/")

    @functools.cached_property
    def url(self) -> str:
        return str(self.store.fs.unstrip_protocol(self.root))

    @property
    def resident(self) -> bool:
        return self.url.startswith("memory://")

    def parents(self) -> Iterator[Location]:
        path = self.root
        while (path := path.rpartition("/")[0]).strip("/").removesuffix(":") not in ("", "http", "https"):
            yield replace(self, store=FsspecStore(self.store.fs, path=path), path="")

    def forget_listings(self) -> None:
        self.store.fs.invalidate_cache()

    def stamps(self, wanted: Callable[[str], bool]) -> Stamps | None:
        self.forget_listings()
        stamps = []
        for path, facts in request(fsspec_internals.find(self.store.fs, self.root)).items():
            if wanted(key := path.lstrip("/").removeprefix(self.root.lstrip("/")).lstrip("/")):
                version = next((facts[field] for field in _VERSION_FIELDS if facts.get(field)), None)
                if version is None:
                    return None
                stamps.append((key, f"{facts['size']} {version}"))
        return stamps


class Http(Remote):
    """A web server, which cannot list, and whose URLs may hold credentials."""

    @functools.cached_property
    def url(self) -> str:
        return without_credentials(self.root)

    def names(self) -> Iterator[str]:
        raise PermissionError("a web server cannot list")

    def stamps(self, wanted: Callable[[str], bool]) -> None:
        return None


class References(Remote):
    """Kerchunk's fixed list of keys, whose values lie in other files."""

    transparent = False
