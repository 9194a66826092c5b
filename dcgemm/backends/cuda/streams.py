"""Copies between host and device, through pinned memory and on streams of their own.

Numbers are moved by the copy engines, since a kernel would wait for a multiprocessor, and products fill them
all. Samples are worth that wait: they cross at a fraction of the size, and the host need neither widen nor
transpose them.
"""

import contextlib
import itertools
import math
import weakref
from collections.abc import Iterable, Iterator

import numpy as np

from dcgemm.backends.batches import stacks
from dcgemm.backends.cuda.kernels import elements
from dcgemm.backends.cuda.library import DeviceArray, cupy
from dcgemm.core.arrays import Allocate, Array, DType, Piece
from dcgemm.core.region import Region, Shape, cells, index, leading, whole

STAGING_BYTES = 8 << 20
_LEAST_PINNED = 1 << 20  # bytes: a smaller buffer is staged sooner than it is pinned
_LONGEST_PITCH = 2**31 - 1
_AHEAD_OF_PRODUCTS = -1  # a stream's priority


def pinned(values: Array) -> Array:
    """Pin an array for as long as it or a view of it lives, so that its values need no staging."""
    if values.nbytes < _LEAST_PINNED:
        return values
    flat = np.frombuffer(values.data, values.dtype)  # every view keeps this one alive
    cupy.cuda.runtime.hostRegister(flat.ctypes.data, flat.nbytes, 0)
    weakref.finalize(flat, _unpin, values).atexit = False
    return flat.reshape(values.shape)


def _unpin(values: Array) -> None:
    cupy.cuda.runtime.hostUnregister(values.ctypes.data)


def _is_pinned(values: Array) -> bool:
    runtime = cupy.cuda.runtime
    return bool(runtime.pointerGetAttributes(values.ctypes.data).type == runtime.memoryTypeHost)


def _needs_no_staging(values: Array, box: DeviceArray) -> bool:
    return (
        values.dtype == box.dtype
        and values.flags.c_contiguous
        and max(box.strides) <= _LONGEST_PITCH
        and _is_pinned(values)
    )


class CopyStream:
    """A stream and a pinned buffer, for one pad or combine at a time."""

    def __init__(self) -> None:
        self.stream = cupy.cuda.Stream(priority=_AHEAD_OF_PRODUCTS)
        self._pinned = np.frombuffer(cupy.cuda.alloc_pinned_memory(STAGING_BYTES), np.uint8, STAGING_BYTES)

    def upload(
        self, shape: Shape, dtype: DType, pieces: Iterable[Piece], conjugate: bool, allocate: Allocate
    ) -> DeviceArray:
        """Copy pieces into a new dense block on the device.

        Its last two axes lie in memory as the first piece's do, so the host need not transpose.
        """
        pieces = iter(pieces)
        first = next(pieces)
        down, along = map(abs, first[1].strides[-2:])
        flipped = down < along
        stored: DeviceArray = allocate((*shape[:-2], shape[-1], shape[-2]) if flipped else shape, dtype)
        block = stored.mT if flipped else stored
        for region, values in itertools.chain([first], pieces):
            target = block[index(region)]
            self.send(*((values.mT, target.mT) if flipped else (values, target)), conjugate)
        return block

    def download(self, values: DeviceArray, room: Array | None = None) -> Iterator[Piece]:
        if room is not None and _needs_no_staging(room, values):
            self._copy(room, values, to_device=False)
            self.stream.synchronize()
            yield whole(room.shape), room
            return
        for strip in _strips(values):
            part = values[index(strip)]
            self._copy(staged := self._staged(part), part, to_device=False)
            self.stream.synchronize()
            yield strip, staged

    def send(self, values: Array, target: DeviceArray, conjugate: bool) -> None:
        """Copy values to the device. The last transfer runs on after the return, during the next read."""
        if values.dtype.names:
            for part, samples, order in self.pinned_parts(whole(values.shape), values):
                elements.expand(samples, target[index(part)].transpose(order), conjugate)
            return
        if not conjugate and _needs_no_staging(values, target):
            self._copy(values, target, to_device=True)
            self.stream.synchronize()
            return
        for strip in map(index, _strips(target)):
            self.stream.synchronize()
            staged = self._staged(target[strip])
            np.copyto(staged, values[strip], casting="unsafe")
            if conjugate:
                np.conjugate(staged, out=staged)
            self._copy(staged, target[strip], to_device=True)

    def pinned_parts(self, region: Region, values: Array) -> Iterator[tuple[Region, Array, list[int]]]:
        """Yield parts of a piece for a kernel to read: dense and pinned, with the order of their axes."""
        order = sorted(range(values.ndim), key=lambda axis: -abs(values.strides[axis]))
        raw = values.view(f"V{values.itemsize}").transpose(order)  # NumPy copies records field by field
        if raw.flags.c_contiguous and not raw.ctypes.data % 16 and _is_pinned(raw):
            yield region, raw.view(values.dtype), order
            self.stream.synchronize()
            return
        for strip in cells(whole(raw.shape), leading(raw.shape, STAGING_BYTES // raw.itemsize)):
            self.stream.synchronize()
            np.copyto(staged := self._staged(raw[index(strip)]), raw[index(strip)])
            spans = (strip[order.index(axis)] for axis in range(values.ndim))
            part = tuple(outer[span.start : span.stop] for outer, span in zip(region, spans, strict=True))
            yield part, staged.view(values.dtype), order

    def _staged(self, like: DeviceArray) -> Array:
        return np.ndarray(like.shape, like.dtype, self._pinned)

    def _copy(self, staged: Array, box: DeviceArray, to_device: bool) -> None:
        """Queue a copy between pinned memory and a box on the device, two dimensions in each call."""
        runtime = cupy.cuda.runtime
        spacings = zip(box.shape, box.strides, staged.strides, strict=True)
        outer = max((axis + 1 for axis, (n, s, t) in enumerate(spacings) if n > 1 and s != t), default=0)
        run = math.prod(box.shape[outer:]) * box.itemsize
        kind = runtime.memcpyHostToDevice if to_device else runtime.memcpyDeviceToHost
        for stack in stacks(box.shape[:outer]):
            here, there = staged[stack], box[stack]
            host = here.ctypes.data, here.strides[0] if outer else run
            device = there.data.ptr, there.strides[0] if outer else run
            target, source = (device, host) if to_device else (host, device)
            runtime.memcpy2DAsync(*target, *source, run, len(here), kind, self.stream.ptr)


def _strips(box: DeviceArray) -> Iterator[Region]:
    reach = tuple(
        n if stride <= _LONGEST_PITCH else 1 for n, stride in zip(box.shape, box.strides, strict=True)
    )
    return cells(whole(box.shape), leading(reach, STAGING_BYTES // box.itemsize))


_idle: list[CopyStream] = []  # kept for the next job, since pinning memory is slow


@contextlib.contextmanager
def borrowed_stream() -> Iterator[CopyStream]:
    """Lend a `CopyStream`, and wait for its work on leaving, so that its buffers may then be reused."""
    try:
        copier = _idle.pop()
    except IndexError:
        copier = CopyStream()
    try:
        yield copier
    finally:
        copier.stream.synchronize()
        _idle.append(copier)
