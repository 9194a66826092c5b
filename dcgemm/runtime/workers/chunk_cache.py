"""Keeps an operand's decoded chunks on the workers, from one product to the next."""

import secrets
import threading
import weakref
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from dcgemm.core.arrays import Array, Piece
from dcgemm.core.region import Region, cell_of, cells, index, shape_of, size_of, within
from dcgemm.errors import ComputeError
from dcgemm.io.context import IOContext
from dcgemm.io.source import Source, read_into
from dcgemm.io.views.base import SourceView
from dcgemm.runtime.workers.pool import mapped

if TYPE_CHECKING:
    from dcgemm.runtime.cluster import Cluster

_SIDE = 512  # of what is kept of an array that has no chunks
_caches: "weakref.WeakValueDictionary[str, ChunkCache]" = weakref.WeakValueDictionary()
_owners: "weakref.WeakValueDictionary[str, ChunkCaches]" = weakref.WeakValueDictionary()


class ChunkCache:
    """One worker's chunks. It is the result of a task, so that it goes when its caller does.

    It keeps what comes first, and never evicts: each product scans the whole operand, so whatever was thrown
    out for a newcomer would be needed before the newcomer is.
    """

    def __init__(self, token: str, room: int, worker_id: str) -> None:
        self.chunks: dict[Region, Array] = {}
        self.worker_id, self.capacity = worker_id, room
        self._room, self._lock = room, threading.Lock()
        _caches[token] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()  # the copy that Dask takes from a retiring worker is of no use

    def make_room(self, nbytes: int) -> bool:
        with self._lock:
            fits = nbytes <= self._room
            self._room -= nbytes * fits
        return fits


def cached_bytes(worker_id: str) -> int:
    """Add up what a worker's caches may come to hold, which jobs must leave free."""
    caches = (ref() for ref in _caches.valuerefs())
    return sum(cache.capacity for cache in caches if cache and cache.worker_id == worker_id)


@dataclass(frozen=True)
class Cached(SourceView):
    """A source that reads through this process's cache, if it has one."""

    token: str
    original: str  # its fingerprint

    def combine(self, fingerprints: Sequence[str | None]) -> str:
        if fingerprints[0] != self.original:
            raise ComputeError("a has changed since the operator was made. Make a new one")
        return self.original

    def read(self, region: Region, context: IOContext) -> Iterator[Piece]:
        layout, cache = self.layout, _caches.get(self.token)
        grid = (_SIDE,) * len(region) if layout.exact else layout.unit
        for part in cells(region, grid):
            chunk = cell_of(part, grid, layout.shape)
            if cache and chunk not in cache.chunks and cache.make_room(size_of(chunk) * layout.itemsize):
                values = mapped(shape_of(chunk), self.dtype.newbyteorder("="))
                cache.chunks[chunk] = read_into(values, self.source, chunk, context)
            if cache and chunk in cache.chunks:
                yield part, cache.chunks[chunk][index(within(part, chunk))]
            else:
                yield from self.source.read(part, context)


class ChunkCaches:
    """The caller's handle on one cache of `room` bytes on each worker."""

    def __init__(self, cluster: "Cluster", room: int) -> None:
        self.token, self._cluster, self._room = f"0{secrets.token_hex(8)}", cluster, room
        self._held: dict[str, object] = {}
        self.affinity: dict[Hashable, str] = {}  # the worker that first did each piece of work
        _owners[self.token] = self

    def follow_workers(self) -> None:
        """Make a cache on each new worker. Nothing waits for it, as it is only ever a saving."""
        addresses = self._cluster.working()
        for address in addresses - self._held.keys():
            self._held[address] = self._cluster.hold(address, partial(ChunkCache, self.token, self._room))
        for address in self._held.keys() - addresses:
            del self._held[address]
            self.affinity = {work: home for work, home in self.affinity.items() if home != address}


def affinity_of(source: Source | None) -> dict[Hashable, str] | None:
    """Give the worker that first did each piece of work on a source, if that reads through caches."""
    if isinstance(source, Cached):
        return _owners[source.token].affinity
    return affinity_of(source.source) if isinstance(source, SourceView) else None
