"""Regions of square matrices, and where they lie relative to the diagonal."""

from collections.abc import Iterator

import numpy as np

from dcgemm.core.arrays import Array
from dcgemm.core.region import Region, cells, intersect, leading, shape_of

SMALL_SIDE = 256  # a square temporary with this side stays in cache


def transposed(region: Region) -> Region:
    return (*region[:-2], region[-1], region[-2])


def on_diagonal(region: Region) -> bool:
    """Say whether a region is its own transpose."""
    return region[-2] == region[-1]


def is_below(region: Region) -> bool:
    """Say whether a region that does not meet the diagonal lies below it."""
    return region[-2].start > region[-1].start


def lower_count(rows: range, columns: range) -> int:
    """Count the elements of a rectangle that lie on or below the diagonal."""

    def from_corner(m: int, n: int) -> int:
        side = min(m, n)
        return side * (side + 1) // 2 + (m - side) * side

    inside = from_corner(rows.stop, columns.stop) - from_corner(rows.start, columns.stop)
    return inside - from_corner(rows.stop, columns.start) + from_corner(rows.start, columns.start)


def around_diagonal(region: Region) -> Iterator[Region]:
    """Cut a region into its square on the diagonal, and rectangles that each lie on one side of it."""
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
    """Cut a region into parts that fit in cache.

    Their grid is the same along both axes, so a part of a square on the diagonal is either its own transpose
    or clear of the diagonal.
    """
    *batch, m, n = shape_of(region)
    stack = leading(tuple(batch), SMALL_SIDE**2 // (min(m, SMALL_SIDE) * min(n, SMALL_SIDE)))
    return cells(region, (*stack, SMALL_SIDE, SMALL_SIDE))


def triangle(region: Region, lower: bool) -> Array:
    """Make a mask of a region's elements in the lower or upper triangle, the diagonal included."""
    rows, columns = (np.arange(span.start, span.stop) for span in region[-2:])
    return (np.greater_equal if lower else np.less_equal).outer(rows, columns)


def with_real_diagonal(values: Array, region: Region) -> Array:
    """Set the imaginary parts on the diagonal to zero, in place, and return the values."""
    rows, columns = region[-2:]
    if values.dtype.kind == "c":
        diagonal = np.arange(max(rows.start, columns.start), min(rows.stop, columns.stop))
        values.imag[..., diagonal - rows.start, diagonal - columns.start] = 0
    return values
