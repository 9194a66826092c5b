"""A job's large buffers on one worker."""

import contextlib
import math
import mmap
import threading
import weakref

import numpy as np

from dcgemm.spec.arrays import Array, DType
from dcgemm.spec.region import Shape

_SMALL = 64 << 10
_PATIENCE = 5.0  # seconds


def mapped(shape: Shape, dtype: DType) -> Array:
    """Like `numpy.empty`, but the memory goes back to the system when freed; malloc would keep some."""
    nbytes = math.prod(shape) * dtype.itemsize
    return np.empty(shape, dtype) if nbytes < _SMALL else np.frombuffer(_map(nbytes), dtype).reshape(shape)


def _map(nbytes: int) -> mmap.mmap:
    memory = mmap.mmap(-1, nbytes, access=mmap.ACCESS_COPY)
    with contextlib.suppress(AttributeError, OSError):  # only Linux has huge pages on request
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


class Pool:
    """Reuses buffers, since a fresh page costs more than filling it, and holds no more than `limit` bytes.

    The window never needs more than the limit. But a dead value lives on until the scheduler has told the
    worker to drop it, so a request that would pass the limit waits for that message.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._held = 0  # in use or idle
        self._idle: list[mmap.mmap] = []
        self._closed = False
        self._changed = threading.Condition()  # re-entrant: the collector may free a buffer at any point

    def allocate(self, shape: Shape, dtype: DType) -> Array:
        nbytes = math.prod(shape) * dtype.itemsize
        if nbytes < _SMALL:
            return np.empty(shape, dtype)
        with self._changed:
            # Passing the limit is better than hanging, if the scheduler has fallen silent.
            self._changed.wait_for(lambda: self._closed or self._make_room(nbytes), _PATIENCE)
            memory = next((idle for idle in reversed(self._idle) if len(idle) == nbytes), None)
            if memory is None:
                memory = _map(nbytes)
                self._held += nbytes
            else:
                self._idle.remove(memory)
        flat = np.frombuffer(memory, dtype)
        weakref.finalize(flat, self._give_back, memory).atexit = False  # every view keeps `flat` alive
        return flat.reshape(shape)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._idle.clear()
            self._changed.notify_all()

    def _make_room(self, nbytes: int) -> bool:
        if any(len(idle) == nbytes for idle in self._idle):
            return True
        while self._idle and self._held + nbytes > self.limit:
            self._held -= len(self._idle.pop(0))
        return self._held + nbytes <= self.limit

    def _give_back(self, memory: mmap.mmap) -> None:
        with self._changed:
            if not self._closed:
                self._idle.append(memory)
                self._changed.notify_all()
