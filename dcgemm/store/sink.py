"""What an output must do to be written, and the simplest one: an array in memory."""

import contextlib
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Protocol

from dcgemm.spec.arrays import Array, DType
from dcgemm.spec.problem import Axes, Layout
from dcgemm.spec.region import Region, Shape, index, shape_of
from dcgemm.store.source import Porter, stored_region, viewed

Partial = range | None
"""The range of K that a stored sum covers; None for the result itself."""


class Sink(Protocol):
    """Takes whole write units, each from one writer. A unit may be written again, with the same values."""

    @property
    def layout(self) -> Layout: ...

    def check(self) -> None:
        """Raise unless this process sees the output that this run began."""

    def writing(self, unit: Region, partial: Partial, porter: Porter) -> AbstractContextManager[Array]:
        """An array to fill, which is stored unless the block raises. Counts `bytes_written`."""

    def read_partial(self, unit: Region, partial: range, porter: Porter) -> Array: ...

    def discard(self, units: Iterable[Region], partial: range) -> None: ...


def memory_layout(shape: Shape, dtype: DType) -> Layout:
    return Layout(shape, dtype.itemsize, (1,) * len(shape), 0.4e-9, exact=True, resident=True)


@dataclass(frozen=True)
class ArraySink:
    values: Array
    partials: dict[tuple[Region, range], Array] = field(default_factory=dict)

    @property
    def layout(self) -> Layout:
        return memory_layout(self.values.shape, self.values.dtype)

    def check(self) -> None:
        """The array is at hand."""

    @contextlib.contextmanager
    def writing(self, unit: Region, partial: Partial, porter: Porter) -> Iterator[Array]:
        if partial is None:
            yield (target := self.values[index(unit)])
            porter.counts["bytes_written"] += target.nbytes
        else:
            yield (target := porter.allocate(shape_of(unit), self.values.dtype))
            self.partials[unit, partial] = target

    def read_partial(self, unit: Region, partial: range, porter: Porter) -> Array:
        return self.partials[unit, partial]

    def discard(self, units: Iterable[Region], partial: range) -> None:
        for unit in units:
            del self.partials[unit, partial]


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

    @contextlib.contextmanager
    def writing(self, unit: Region, partial: Partial, porter: Porter) -> Iterator[Array]:
        with self.sink.writing(stored_region(unit, self.axes), partial, porter) as target:
            yield viewed(target, self.axes)

    def read_partial(self, unit: Region, partial: range, porter: Porter) -> Array:
        return viewed(self.sink.read_partial(stored_region(unit, self.axes), partial, porter), self.axes)

    def discard(self, units: Iterable[Region], partial: range) -> None:
        self.sink.discard((stored_region(unit, self.axes) for unit in units), partial)
