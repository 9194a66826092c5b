"""Views that make one array of several, or one axis of two."""

import bisect
import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from dcgemm.core.arrays import Array, Piece, Reused
from dcgemm.core.layout import Layout
from dcgemm.core.region import Region, along, groups_in
from dcgemm.io.context import IOContext
from dcgemm.io.source import Source
from dcgemm.io.views.base import AxesView, SourceView
from dcgemm.io.views.elementwise import wide_strip

_COSTS = "byte_seconds", "unit_seconds", "latency", "scratch", "resident", "stored_ratio"


@dataclass(frozen=True)
class Concatenated(SourceView):
    """Sources of one type, which follow one another along an axis."""

    following: tuple[Source, ...]
    axis: int

    @functools.cached_property
    def sources(self) -> tuple[Source, ...]:
        return self.source, *self.following

    @functools.cached_property
    def _starts(self) -> list[int]:
        return [0, *itertools.accumulate(source.layout.shape[self.axis] for source in self.sources)]

    @functools.cached_property
    def layout(self) -> Layout:
        """That of the costliest part, in each respect."""
        layouts = {source.layout for source in self.sources}
        chunked = [layout for layout in layouts if not layout.exact]
        unit = tuple(map(max, zip(*(layout.unit for layout in chunked or layouts), strict=True)))
        skewed = {axis for layout in layouts for axis in layout.skewed}
        skewed |= {axis for layout in chunked for axis, n in enumerate(layout.unit) if unit[axis] % n}
        skewed |= {self.axis for start in self._starts[:-1] if start % unit[self.axis]}
        first = self.source.layout
        return replace(
            first,
            shape=(*first.shape[: self.axis], self._starts[-1], *first.shape[self.axis + 1 :]),
            unit=unit,
            exact=not chunked,
            skewed=frozenset(skewed),
            **{name: max(getattr(layout, name) for layout in layouts) for name in _COSTS},
        )

    def reads(self, region: Region) -> Iterator[tuple[Source, Region]]:
        return ((source, own) for source, own, _ in self._met(region))

    def read(self, region: Region, context: IOContext) -> Iterator[Piece]:
        for source, own, start in self._met(region):
            for part, values in source.read(own, context):
                span = part[self.axis]
                yield along(part, self.axis, range(start + span.start, start + span.stop)), values

    def _met(self, region: Region) -> Iterator[tuple[Source, Region, int]]:
        span, starts = region[self.axis], self._starts
        for at in range(bisect.bisect(starts, span.start) - 1, bisect.bisect_left(starts, span.stop)):
            if own := range(max(span.start - starts[at], 0), min(span.stop, starts[at + 1]) - starts[at]):
                yield self.sources[at], along(region, self.axis, own), starts[at]


def concatenated(sources: Sequence[Source], axis: int) -> Source:
    return Concatenated(sources[0], tuple(sources[1:]), axis) if len(sources) > 1 else sources[0]


def repeated(source: Source, axis: int, count: int) -> Source:
    """Show each element so many times along an axis."""
    axes = tuple(range(len(source.layout.shape)))
    once = AxesView(source, (*axes[: axis + 1], None, *axes[axis + 1 :]))
    return Merged(concatenated([once] * count, axis + 1), axis)


@dataclass(frozen=True)
class Merged(SourceView):
    """An axis and the next as one, in C order."""

    axis: int

    @functools.cached_property
    def _length(self) -> int:
        return self.source.layout.shape[self.axis + 1]

    @functools.cached_property
    def _least_piece(self) -> int:
        """Smaller rows are copied together, since each piece costs its Python."""
        return wide_strip(self.source.layout)

    @functools.cached_property
    def layout(self) -> Layout:
        stored, axis, length = self.source.layout, self.axis, self._length
        rows, columns = (min(stored.unit[at], max(stored.shape[at], 1)) for at in (axis, axis + 1))
        # The chunks of several rows interleave, so a range that meets one of them meets all beside it.
        unit = columns if rows == 1 else rows * max(length, 1)
        skewed = axis in stored.skewed if rows > 1 else axis + 1 in stored.skewed or length % columns > 0
        merged = stored.with_axis(axis + 1).with_axis(axis, (stored.shape[axis] * length, unit, skewed))
        shown = rows * columns / (stored.unit[axis] * stored.unit[axis + 1])
        ratio = stored.stored_ratio / (1 if stored.exact else shown)
        return replace(
            merged, stored_ratio=ratio, scratch=stored.scratch + self._least_piece * stored.itemsize
        )

    def reads(self, region: Region) -> Iterator[tuple[Source, Region]]:
        for box, _ in groups_in(region[self.axis], self._length):
            yield self.source, along(region, self.axis, *box)

    def read(self, region: Region, context: IOContext) -> Iterator[Piece]:
        axis, length, room = self.axis, self._length, Reused()
        for source, box in self.reads(region):
            for part, values in source.read(box, context):
                (rows, columns), (outer, inner) = part[axis : axis + 2], values.strides[axis : axis + 2]
                in_one_run = outer == inner * length or length == 1
                small = max(self._least_piece * len(rows) // max(values.size, 1), 1)
                together = 1 if len(columns) < length else len(rows) if in_one_run else small
                for at in range(0, len(rows), together):
                    run = values[(*[slice(None)] * axis, slice(at, at + together))]
                    start, count = rows[at] * length + columns.start, run.shape[axis] * len(columns)
                    if run.shape[axis] > 1 and not in_one_run:
                        run = _packed(run, axis, room)
                    shape = along(along(run.shape, axis), axis, count)
                    yield along(along(part, axis), axis, range(start, start + count)), run.reshape(shape)


def _packed(values: Array, axis: int, room: Reused) -> Array:
    """Copy values so that an axis and the next are one run. The others keep their order in memory."""
    order = sorted(set(range(values.ndim)) - {axis}, key=lambda other: -abs(values.strides[other]))
    order.insert(order.index(axis + 1), axis)
    copy = room.like(values, values.dtype, order)
    word = f"V{values.itemsize}" if values.dtype.names else values.dtype  # NumPy copies records by field
    copy.view(word)[...] = values.view(word)
    return copy
