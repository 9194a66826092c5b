"""Where a sparse matrix's entries lie, in a fixed amount of memory."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from dcgemm.core.arrays import Array
from dcgemm.core.region import Region


@dataclass(frozen=True, eq=False)
class Slabs:
    """The entries in their stored order, cut into slabs of equal `length`, each with a box around it."""

    entries: int
    length: int
    first: Array  # (slab, axis): the least row and column
    last: Array

    def transposed(self) -> "Slabs":
        return Slabs(self.entries, self.length, self.first[:, ::-1], self.last[:, ::-1])

    def box(self, span: range) -> Region:
        """Around some entries."""
        slabs = slice(span.start // self.length, (span.stop - 1) // self.length + 1)
        return tuple(map(range, self.first[slabs].min(0).tolist(), (self.last[slabs].max(0) + 1).tolist()))

    def meeting(self, region: Region, among: range) -> Iterator[range]:
        """The stretches of these entries that may reach into a region."""
        starts, stops = zip(*((span.start, span.stop) for span in region), strict=True)
        rows, columns = ((self.first < stops) & (self.last >= starts)).T
        for slabs in stretches(rows & columns):
            start, stop = slabs.start * self.length, slabs.stop * self.length
            if span := range(max(start, among.start), min(stop, among.stop)):
                yield span


def stretches(flags: Array) -> Iterator[range]:
    """Of consecutive flags that are set."""
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False)).tolist()
    return map(range, edges[::2], edges[1::2])
