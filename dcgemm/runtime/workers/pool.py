"""A job's large buffers on one worker."""

import contextlib
import gc
import math
import mmap
import threading
import weakref
from typing import Any, NamedTuple

import numpy as np

from dcgemm.backends.protocol import Space
from dcgemm.core.arrays import Allocate, Array, DType
from dcgemm.core.region import Shape

_SMALL = 64 << 10
_USUAL_WAIT, _PATIENCE = 0.25, 5.0  # seconds


def mapped(shape: Shape, dtype: DType) -> Array:
    """Like `numpy.empty`, but the memory goes back to the system when freed; malloc would keep some."""
    nbytes = math.prod(shape) * dtype.itemsize
    return np.empty(shape, dtype) if nbytes < _SMALL else np.frombuffer(_map(nbytes), dtype).reshape(shape)


def _map(nbytes: int) -> mmap.mmap:
    memory = mmap.mmap(-1, nbytes, access=mmap.ACCESS_COPY)
    with contextlib.suppress(AttributeError, OSError):  # only Linux has huge pages on request
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


class _HostSpace:
    def reserve(self, nbytes: int) -> mmap.mmap:
        return _map(nbytes)

    def view(self, memory: mmap.mmap, dtype: DType) -> Array:
        return np.frombuffer(memory, dtype)

    def pinned(self, allocate: Allocate) -> Allocate:
        return allocate


class _Reserved(NamedTuple):
    nbytes: int
    memory: Any


class Pool:
    """Reuses buffers, since a fresh page costs more than filling it, and holds no more than `limit` bytes.

    The window never needs more than the limit. But a dead value lives on until the scheduler has told the
    worker to drop it, so a request that would pass the limit waits for that message.
    """

    def __init__(self, limit: int, space: Space | None = None) -> None:
        self.limit = limit
        self.held = 0  # in use or idle
        self._space = space or _HostSpace()
        self._idle: list[_Reserved] = []
        self._closed = False
        self._changed = threading.Condition()  # re-entrant: the collector may free a buffer at any point

    def allocate(self, shape: Shape, dtype: DType) -> Array:
        nbytes = math.prod(shape) * dtype.itemsize
        if nbytes < _SMALL and isinstance(self._space, _HostSpace):
            return np.empty(shape, dtype)
        with self._changed:
            self._wait_for_room(nbytes)
            reserved = next((idle for idle in reversed(self._idle) if idle.nbytes == nbytes), None)
            if reserved is None:
                self.held += nbytes
            else:
                self._idle.remove(reserved)
        # Not under the lock: a system call gives up the GIL, and every task would queue behind it.
        reserved = reserved or self._reserve(nbytes)
        flat = self._space.view(reserved.memory, dtype)
        weakref.finalize(flat, self._give_back, reserved).atexit = False  # every view keeps `flat` alive
        return flat.reshape(shape)

    @property
    def for_chunks(self) -> Allocate:
        """What allocates the buffers of readers and writers, which the limit does not count."""
        return self._space.pinned(mapped)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._idle.clear()
            self._changed.notify_all()

    def _reserve(self, nbytes: int) -> _Reserved:
        try:
            return _Reserved(nbytes, self._space.reserve(nbytes))
        except BaseException:
            with self._changed:
                self.held -= nbytes
            raise

    def _wait_for_room(self, nbytes: int) -> None:
        """Passing the limit in the end is better than hanging, if the scheduler has fallen silent."""

        def has_room() -> bool:
            return self._closed or self._make_room(nbytes)

        if not self._changed.wait_for(has_room, _USUAL_WAIT):
            # Numba's compiler leaves frames in cycles, and with them whatever their callers held.
            gc.collect()
            self._changed.wait_for(has_room, _PATIENCE)

    def _make_room(self, nbytes: int) -> bool:
        if any(idle.nbytes == nbytes for idle in self._idle):
            return True
        while self._idle and self.held + nbytes > self.limit:
            self.held -= self._idle.pop(0).nbytes
        return self.held + nbytes <= self.limit

    def _give_back(self, reserved: _Reserved) -> None:
        with self._changed:
            if not self._closed:
                self._idle.append(reserved)
                self._changed.notify_all()
