"""What an output must do to be written, and the simplest one: an array in memory."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from dcgemm.core.arrays import Array, DType, Piece
from dcgemm.core.layout import Axes, Layout
from dcgemm.core.region import Region, Shape, index, shape_of
from dcgemm.io.context import IOContext
from dcgemm.io.views.base import stored_region, viewed, viewed_region

Partial = range | None
"""The range of K that a stored sum covers; None for the result itself."""


class Sink(Protocol):
    """Takes whole write units, each from one writer. A unit may be written again, with the same values."""

    @property
    def layout(self) -> Layout: ...

    def check(self) -> None:
        """Raise unless this process sees the output that this run began."""

    def filling(self, region: Region, partial: Partial, context: IOContext) -> Iterator[Piece]:
        """Each unit with an array to fill, stored when the next is asked for. Counts `bytes_written`."""

    def read_partial(self, unit: Region, partial: range, context: IOContext) -> Array: ...

    def discard(self, regions: Sequence[Region], partials: Sequence[range]) -> None: ...


def memory_layout(shape: Shape, dtype: DType) -> Layout:
    return Layout(shape, dtype.itemsize, (1,) * len(shape), 0.4e-9, exact=True, resident=True)


@dataclass(frozen=True)
class ArraySink:
    values: Array
    sum_type: DType | None = None  # of partial sums, if it is wider than the values'
    partials: dict[tuple[Region, range], Array] = field(default_factory=dict)

    @property
    def layout(self) -> Layout:
        return memory_layout(self.values.shape, self.values.dtype)

    def check(self) -> None:
        """The array is at hand."""

    def filling(self, region: Region, partial: Partial, context: IOContext) -> Iterator[Piece]:
        if partial is None:
            yield region, (target := self.values[index(region)])
            context.counts["bytes_written"] += target.nbytes
        else:
            yield region, (target := context.allocate(shape_of(region), self.sum_type or self.values.dtype))
            self.partials[region, partial] = target

    def read_partial(self, unit: Region, partial: range, context: IOContext) -> Array:
        return self.partials[unit, partial]

    def discard(self, regions: Sequence[Region], partials: Sequence[range]) -> None:
        for key in itertools.product(regions, partials):
            del self.partials[key]


@dataclass(frozen=True)
class AxesSink:
    """A sink with new axes of length 1, as the result of a product with a vector needs."""

    sink: Sink
    axes: Axes

    @property
    def layout(self) -> Layout:
        return self.sink.layout.viewed(self.axes)

    def check(self) -> None:
        self.sink.check()

    def filling(self, region: Region, partial: Partial, context: IOContext) -> Iterator[Piece]:
        for unit, target in self.sink.filling(stored_region(region, self.axes), partial, context):
            yield viewed_region(unit, self.axes), viewed(target, self.axes)

    def read_partial(self, unit: Region, partial: range, context: IOContext) -> Array:
        return viewed(self.sink.read_partial(stored_region(unit, self.axes), partial, context), self.axes)

    def discard(self, regions: Sequence[Region], partials: Sequence[range]) -> None:
        self.sink.discard([stored_region(region, self.axes) for region in regions], partials)
