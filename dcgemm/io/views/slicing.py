"""Views that pick some indices of a source, or turn one of its axes into two."""

import bisect
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from dcgemm.core.arrays import Array, Piece
from dcgemm.core.layout import Layout
from dcgemm.core.region import Region, along, ceil_div, groups_in, intersect
from dcgemm.io.context import IOContext
from dcgemm.io.source import Source
from dcgemm.io.views.base import SourceView

_SMALL_GAP = 1 << 14  # elements: reading through it costs less than another request


@dataclass(frozen=True)
class Sliced(SourceView):
    """Along one axis."""

    axis: int
    picked: range

    @property
    def layout(self) -> Layout:
        layout, picked = self.source.layout, self.picked
        chunk, step = layout.unit[self.axis], abs(picked.step)
        unit = max(1, chunk // step)
        into_chunk = picked.start % chunk if picked.step > 0 else -(picked.start + 1) % chunk
        several = into_chunk + (len(picked) - 1) * step >= chunk
        skewed = self.axis in layout.skewed or (several and unit > 1 and (into_chunk >= step or chunk % step))
        return layout.with_axis(self.axis, (len(picked), unit, bool(skewed)))

    def reads(self, region: Region) -> Iterator[tuple[Source, Region]]:
        wanted = self.picked[region[self.axis].start : region[self.axis].stop]
        rising = wanted if wanted.step > 0 else wanted[::-1]
        if (layout := self.source.layout).exact:  # whether it reads through a gap depends on the region
            layout = replace(layout, unit=layout.shape)
        for run in _runs(layout, region, self.axis, rising, 1):
            yield self.source, along(region, self.axis, run)

    def read(self, region: Region, context: IOContext) -> Iterator[Piece]:
        axis, context = self.axis, replace(context, cropping=True)
        wanted = self.picked[region[axis].start : region[axis].stop]
        rising = wanted if wanted.step > 0 else wanted[::-1]
        for run in _runs(self.source.layout, region, axis, rising, 1):
            for part, values in self.source.read(along(region, axis, run), context):
                held = part[axis]
                start, stop = (bisect.bisect_left(rising, edge) for edge in (held.start, held.stop))
                if found := rising[start:stop]:
                    first = found[0] if wanted.step > 0 else found[-1]
                    place = range(at := self.picked.index(first), at + len(found))
                    values = _cut(values, axis, slice(first - held.start, None, wanted.step))
                    yield along(part, axis, place), _cut(values, axis, slice(len(found)))


@dataclass(frozen=True)
class Squeezed(SourceView):
    """Without an axis of length 1."""

    axis: int

    @property
    def layout(self) -> Layout:
        return self.source.layout.with_axis(self.axis)

    def reads(self, region: Region) -> Iterator[tuple[Source, Region]]:
        yield self.source, (*region[: self.axis], range(1), *region[self.axis :])

    def read(self, region: Region, context: IOContext) -> Iterator[Piece]:
        [(source, stored)] = self.reads(region)
        for part, values in source.read(stored, context):
            yield along(part, self.axis), values.squeeze(self.axis)


@dataclass(frozen=True)
class Split(SourceView):
    """One axis as two: whole groups of `length`, and the place in a group."""

    axis: int
    length: int

    @property
    def layout(self) -> Layout:
        layout, length = self.source.layout, self.length
        stored, chunk = layout.shape[self.axis], layout.unit[self.axis]
        skewed = self.axis in layout.skewed or (
            chunk < stored and max(chunk, length) % min(chunk, length) > 0
        )
        groups = stored // length, ceil_div(chunk, length), skewed and chunk > length
        return layout.with_axis(self.axis, groups, (length, min(chunk, length), skewed and chunk <= length))

    def reads(self, region: Region) -> Iterator[tuple[Source, Region]]:
        span = range(region[self.axis].start * self.length, region[self.axis].stop * self.length)
        yield self.source, along(along(region, self.axis), self.axis, span)

    def read(self, region: Region, context: IOContext) -> Iterator[Piece]:
        axis, length = self.axis, self.length
        groups, places = region[axis : axis + 2]
        starts = range(groups.start * length + places.start, groups.stop * length, length)
        unsplit = along(region, axis)
        for run in _runs(self.source.layout, unsplit, axis, starts, len(places)):
            for part, values in self.source.read(along(unsplit, axis, run), context):
                for box, span in groups_in(part[axis], length):
                    [kept] = intersect(box[1:], (places,))
                    if kept:
                        shape = (*values.shape[:axis], *map(len, box), *values.shape[axis + 1 :])
                        grouped = _cut(values, axis, span).reshape(shape)
                        within = slice(kept.start - box[1].start, kept.stop - box[1].start)
                        yield along(part, axis, box[0], kept), _cut(grouped, axis + 1, within)


def _runs(layout: Layout, region: Region, axis: int, starts: range, length: int) -> Iterator[range]:
    """What to read for `length` indices at each of `starts`: the gaps too, unless they are worth skipping."""
    gap = starts.step - length
    across = math.prod(len(span) for other, span in enumerate(region) if other != axis)
    if starts and length and (gap < layout.unit[axis] or (layout.exact and gap * across < _SMALL_GAP)):
        yield range(starts[0], starts[-1] + length)
    elif length:
        yield from (range(start, start + length) for start in starts)


def _cut(values: Array, axis: int, span: slice) -> Array:
    return values[(*[slice(None)] * axis, span)]
