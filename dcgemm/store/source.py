"""What an operand must do to be read, and a view that reorders its axes."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np

from dcgemm.spec.arrays import Allocate, Array, DType, Piece
from dcgemm.spec.problem import Axes, Layout
from dcgemm.spec.region import Region, Shape, index, shape_of, within


@dataclass
class Porter:
    """One reader's or writer's buffers, reused from chunk to chunk, and its count of what it moved."""

    allocate: Allocate = np.empty
    counts: Counter[str] = field(default_factory=Counter)
    cropping: bool = False  # a view leaves out some of the source, so no read may meet a chunk's corner
    _buffers: dict[str, Array] = field(default_factory=dict)
    _prefix: str = ""

    def beside(self, name: str) -> "Porter":
        """With other buffers, to read a second source while a piece of the first is in use."""
        return replace(self, _prefix=f"{self._prefix}{name}/")

    def buffer(self, purpose: str, shape: Shape, dtype: DType) -> Array:
        """Valid until the next one is taken for the same purpose."""
        purpose, nbytes = self._prefix + purpose, math.prod(shape) * dtype.itemsize
        if purpose not in self._buffers or self._buffers[purpose].size < nbytes:
            self._buffers.pop(purpose, None)
            # Compressed chunks differ a little in size. Pages that are never touched cost nothing.
            self._buffers[purpose] = self.allocate((nbytes + nbytes // 16,), np.dtype(np.uint8))
        return self._buffers[purpose][:nbytes].view(dtype).reshape(shape)


class Source(Protocol):
    """An array that can be read in pieces. Unless it is resident, it pickles as a description."""

    @property
    def dtype(self) -> DType: ...

    @property
    def layout(self) -> Layout: ...

    @property
    def unguarded(self) -> bool:
        """Whether it is stored without checksums, so that damage could pass for data."""

    def check(self) -> None:
        """Raise unless this process sees the same array that the caller opened."""

    def fingerprint(self) -> str | None:
        """Changes when the values do. None if there is no way to tell."""

    def read(self, region: Region, porter: Porter) -> Iterator[Piece]:
        """Pieces that cover the region once, within `layout.scratch` bytes. Counts `bytes_read`."""


def read_whole(source: Source, region: Region, porter: Porter) -> Array:
    return read_into(porter.buffer("whole", shape_of(region), source.dtype), source, region, porter)


def read_into(target: Array, source: Source, region: Region, porter: Porter) -> Array:
    for part, piece in source.read(region, porter) if target.size else ():
        target[index(within(part, region))] = piece
    return target


def stored_region(region: Region, axes: Axes) -> Region:
    spans = {axis: span for axis, span in zip(axes, region, strict=True) if axis is not None}
    return tuple(spans[axis] for axis in range(len(spans)))


def viewed_region(region: Region, axes: Axes) -> Region:
    return tuple(range(1) if axis is None else region[axis] for axis in axes)


def viewed(values: Array, axes: Axes) -> Array:
    ordered = values.transpose([axis for axis in axes if axis is not None])
    return np.expand_dims(ordered, [position for position, axis in enumerate(axes) if axis is None])


@dataclass(frozen=True)
class View:
    """The base of a source that shows another in its own way."""

    source: Source

    @property
    def dtype(self) -> DType:
        return self.source.dtype

    @property
    def layout(self) -> Layout:
        return self.source.layout

    @property
    def unguarded(self) -> bool:
        return self.source.unguarded

    def check(self) -> None:
        self.source.check()

    def fingerprint(self) -> str | None:
        return self.source.fingerprint()


@dataclass(frozen=True)
class AxesView(View):
    """A source with its axes permuted, and new ones of length 1 among them."""

    axes: Axes

    @property
    def layout(self) -> Layout:
        return self.source.layout.viewed(self.axes)

    def read(self, region: Region, porter: Porter) -> Iterator[Piece]:
        for part, values in self.source.read(stored_region(region, self.axes), porter):
            yield viewed_region(part, self.axes), viewed(values, self.axes)
