"""Keeps an operand's decoded chunks on the workers, from one product to the next."""

import secrets
import threading
import weakref
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from distributed import Client, Future, get_worker

from dcgemm.core.arrays import Array, Piece
from dcgemm.core.region import Region, cell_of, cells, index, shape_of, size_of, within
from dcgemm.errors import ComputeError
from dcgemm.io.context import IOContext
from dcgemm.io.source import Source
from dcgemm.io.views.base import SourceView
from dcgemm.runtime.pool import mapped

_SIDE = 512  # of what is kept of an array that has no chunks

_shelves: "weakref.WeakValueDictionary[str, Shelf]" = weakref.WeakValueDictionary()
_owners: "weakref.WeakValueDictionary[str, Shelves]" = (
    weakref.WeakValueDictionary()
)  # in the caller's process


class Shelf:
    """The result of a task, so that it goes when its caller does.

    It keeps what comes first, and never evicts: each product scans the whole operand, so whatever was thrown
    out for a newcomer would be needed before the newcomer is.
    """

    def __init__(self, token: str, room: int) -> None:
        self.chunks: dict[Region, Array] = {}
        self.worker_id, self.capacity = get_worker().id, room
        self._room, self._lock = room, threading.Lock()
        _shelves[token] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()  # the copy that Dask takes from a retiring worker is of no use

    def make_room(self, nbytes: int) -> bool:
        with self._lock:
            fits = nbytes <= self._room
            self._room -= nbytes * fits
        return fits


def kept_bytes(worker_id: str) -> int:
    """What a worker's shelves may come to hold, which jobs must leave free."""
    return sum(
        shelf.capacity for ref in _shelves.valuerefs() if (shelf := ref()) and shelf.worker_id == worker_id
    )


@dataclass(frozen=True)
class Shelved(SourceView):
    """A source that reads through this process's shelf, if it has one."""

    token: str
    original: str | None  # its fingerprint

    def combine(self, fingerprints: Sequence[str | None]) -> str | None:
        if fingerprints[0] != self.original:
            raise ComputeError("a has changed since the operator was made. Make a new one")
        return self.original

    def read(self, region: Region, context: IOContext) -> Iterator[Piece]:
        layout, shelf = self.layout, _shelves.get(self.token)
        grid = (_SIDE,) * len(region) if layout.exact else layout.unit
        for part in cells(region, grid):
            chunk = cell_of(part, grid, layout.shape)
            if shelf and chunk not in shelf.chunks and shelf.make_room(size_of(chunk) * layout.itemsize):
                values = mapped(shape_of(chunk), self.dtype.newbyteorder("="))
                for piece, found in self.source.read(chunk, context):
                    values[index(within(piece, chunk))] = found
                shelf.chunks[chunk] = values
            if shelf and chunk in shelf.chunks:
                yield part, shelf.chunks[chunk][index(within(part, chunk))]
            else:
                yield from self.source.read(part, context)


class Shelves:
    """One on each worker, of `room` bytes."""

    def __init__(self, client: Client, room: int) -> None:
        self.token, self._client, self._room = f"0{secrets.token_hex(8)}", client, room
        self._futures: dict[str, Future[Shelf]] = {}
        self.homes: dict[Hashable, str] = {}
        _owners[self.token] = self

    def put_up(self, addresses: set[str]) -> None:
        """On workers that have come since. Nothing waits for them: a shelf is only ever a saving."""
        for address in addresses - self._futures.keys():
            key = f"shelf-{self.token}", secrets.token_hex(4)
            self._futures[address] = self._client.submit(
                Shelf, self.token, self._room, key=key, workers=[address]
            )
        for address in self._futures.keys() - addresses:
            self._futures.pop(address).release()
            self.homes = {work: home for work, home in self.homes.items() if home != address}


def homes_of(source: Source | None) -> dict[Hashable, str] | None:
    """If the source reads through shelves, the worker that first did each piece of work on it."""
    if isinstance(source, Shelved):
        return _owners[source.token].homes
    return homes_of(source.source) if isinstance(source, SourceView) else None
