"""Regions of square matrices, and where they lie to the diagonal."""

from collections.abc import Iterator

import numpy as np

from dcgemm.core.arrays import Array
from dcgemm.core.region import Region, cells, intersect, leading, shape_of

SMALL_SIDE = 256  # a temporary of this many elements squared stays in cache


def transposed(region: Region) -> Region:
    return (*region[:-2], region[-1], region[-2])


def on_diagonal(region: Region) -> bool:
    """Whether it is its own mirror image."""
    return region[-2] == region[-1]


def is_below(region: Region) -> bool:
    """Of a region that does not meet the diagonal."""
    return region[-2].start > region[-1].start


def lower_count(rows: range, columns: range) -> int:
    """Of the elements on or below the diagonal."""

    def from_corner(m: int, n: int) -> int:
        side = min(m, n)
        return side * (side + 1) // 2 + (m - side) * side

    inside = from_corner(rows.stop, columns.stop) - from_corner(rows.start, columns.stop)
    return inside - from_corner(rows.stop, columns.start) + from_corner(rows.start, columns.start)


def around_diagonal(region: Region) -> Iterator[Region]:
    """The region's square on the diagonal, and the rectangles around that, each on one side of it."""
    *batch, rows, columns = region
    [side] = intersect((rows,), (columns,))
    if not side:
        yield region
        return
    before, after = range(rows.start, side.start), range(side.stop, rows.stop)
    left, right = range(columns.start, side.start), range(side.stop, columns.stop)
    for spans in ((before, columns), (side, left), (side, side), (side, right), (after, columns)):
        if all(spans):
            yield (*batch, *spans)


def small_parts(region: Region) -> Iterator[Region]:
    """Their grid is the same along both axes, so those of a square on the diagonal lie on it or beside it."""
    *batch, m, n = shape_of(region)
    stack = leading(tuple(batch), SMALL_SIDE**2 // (min(m, SMALL_SIDE) * min(n, SMALL_SIDE)))
    return cells(region, (*stack, SMALL_SIDE, SMALL_SIDE))


def triangle(region: Region, lower: bool) -> Array:
    """A mask of one triangle, with the diagonal."""
    rows, columns = (np.arange(span.start, span.stop) for span in region[-2:])
    return (np.greater_equal if lower else np.less_equal).outer(rows, columns)


def with_real_diagonal(values: Array, region: Region) -> Array:
    """In place."""
    rows, columns = region[-2:]
    if values.dtype.kind == "c":
        diagonal = np.arange(max(rows.start, columns.start), min(rows.stop, columns.stop))
        values.imag[..., diagonal - rows.start, diagonal - columns.start] = 0
    return values
