"""Regions: boxes of array indices, one range per axis."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

T = TypeVar("T")

Shape = tuple[int, ...]
Region = tuple[range, ...]


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


def whole(shape: Sequence[int]) -> Region:
    return tuple(range(length) for length in shape)


def shape_of(region: Region) -> Shape:
    return tuple(map(len, region))


def size_of(region: Region) -> int:
    return math.prod(map(len, region))


def intersect(a: Region, b: Region) -> Region:
    return tuple(range(max(x.start, y.start), min(x.stop, y.stop)) for x, y in zip(a, b, strict=True))


def within(region: Region, outer: Region) -> Region:
    """Express `region` in indices that count from the corner of `outer`."""
    return tuple(range(r.start - o.start, r.stop - o.start) for r, o in zip(region, outer, strict=True))


def along(region: tuple[T, ...], axis: int, *spans: T) -> tuple[T, ...]:
    """Replace the span or length of one axis by any number of others."""
    return (*region[:axis], *spans, *region[axis + 1 :])


def unbroadcast(region: Region, shape: Shape) -> Region:
    """Give the part of an array of this shape that broadcasts to the region."""
    return tuple(range(1) if length == 1 else span for span, length in zip(region, shape, strict=True))


def index(region: Region) -> Any:
    """Make an index that selects the region as a view, even of an array with no axes."""
    return tuple(slice(r.start, r.stop) for r in region) or ...


def cut(span: range, spacing: int) -> Iterator[range]:
    """Cut `span` at every multiple of `spacing`."""
    if span:
        for start in range(span.start - span.start % spacing, span.stop, spacing):
            yield range(max(start, span.start), min(start + spacing, span.stop))


def groups_in(span: range, length: int) -> Iterator[tuple[Region, slice]]:
    """Cut `span` into the end of one group of `length` indices, whole groups, and the start of another.

    Each part comes as a region of (groups, places in a group), with the slice of `span` that it covers.
    """
    at = span.start
    while at < span.stop:
        group, place = divmod(at, length)
        count = 1 if place else max(1, (span.stop - at) // length)
        box = range(group, group + count), range(place, min(length, place + span.stop - at))
        yield box, slice(at - span.start, at - span.start + size_of(box))
        at += size_of(box)


def cells(region: Region, grid: Sequence[int]) -> Iterator[Region]:
    """Yield the parts of `region` that lie in each cell of a regular grid, in C order.

    It is lazy along every axis, which `itertools.product` is not.
    """
    if not region:
        yield ()
        return
    for span in cut(region[0], grid[0]):
        yield from map((span,).__add__, cells(region[1:], grid[1:]))


def cell_index(region: Region, grid: Sequence[int]) -> tuple[int, ...]:
    """Give the index of the cell of a regular grid in which a region lies."""
    return tuple(span.start // extent for span, extent in zip(region, grid, strict=True))


def cell_of(region: Region, grid: Sequence[int], shape: Shape) -> Region:
    """Give the whole grid cell in which a region lies, cropped to an array of this shape."""
    corner = zip(cell_index(region, grid), grid, shape, strict=True)
    return tuple(range(length)[at * extent :][:extent] for at, extent, length in corner)


def in_cell(region: Region, grid: Sequence[int]) -> Region:
    """Express a region in indices that count from the corner of its grid cell."""
    starts = (span.start % extent for span, extent in zip(region, grid, strict=True))
    return tuple(range(start, start + len(span)) for start, span in zip(starts, region, strict=True))


def leading(shape: Shape, most: int) -> Shape:
    """Find the largest box of at most `most` elements that is contiguous in a C-ordered array."""
    inner = itertools.accumulate(reversed(shape), lambda size, length: size * max(length, 1), initial=1)
    return tuple(max(1, min(n, most // size)) for n, size in zip(reversed(shape), inner, strict=False))[::-1]
