"""Turns a COO or CSC matrix into CSR, in memory that does not grow with its number of rows."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from dcgemm.core.arrays import Array, DType, Piece
from dcgemm.core.layout import Layout
from dcgemm.core.region import Region, cut, whole
from dcgemm.io.context import IOContext
from dcgemm.io.formats.array import ArraySource, new_hash
from dcgemm.io.formats.csr import Csr, Members, checked

_BLOCK = 1 << 15


@dataclass(frozen=True)
class RowPointers:
    """A matrix's `indptr`, made as it is read from that of the rows which have entries."""

    height: int
    rows: Array
    pointers: Array

    unguarded = False

    @property
    def dtype(self) -> DType:
        return self.pointers.dtype

    @property
    def layout(self) -> Layout:
        shape = (self.height + 1,)
        return Layout(shape, self.dtype.itemsize, (1,), 0, scratch=24 * _BLOCK, exact=True, resident=True)

    def check(self) -> None:
        """The arrays are at hand."""

    def fingerprint(self) -> str:
        """Give that of the whole array in memory."""
        hashed = new_hash(self.dtype, shape := self.layout.shape, [0], shape)
        for _, values in self.read(whole(shape), IOContext()):
            hashed.update(values.tobytes())
        return hashed.hexdigest()

    def read(self, region: Region, context: IOContext) -> Iterator[Piece]:
        for span in cut(region[0], _BLOCK):
            first, last = np.searchsorted(self.rows, np.array([span.start, span[-1]], self.rows.dtype))
            edges = np.concatenate([[span.start - 1], self.rows[first:last], [span[-1]]])
            yield (span,), self.pointers[first : last + 1].repeat(np.diff(edges))
            context.counts["bytes_read"] += len(span) * self.dtype.itemsize


def by_rows(name: str, matrix: Any) -> Csr:
    """Let SciPy convert it without its empty rows."""
    is_coo = matrix.format == "coo"
    rows, numbers = np.unique(matrix.row if is_coo else matrix.indices, return_inverse=True)
    numbers = numbers.astype(rows.dtype)
    arrays = (matrix.data, (numbers, matrix.col)) if is_coo else (matrix.data, numbers, matrix.indptr)
    full = type(matrix)(arrays, shape=(len(rows), matrix.shape[1])).tocsr()
    height, width = map(int, matrix.shape)
    pointers = RowPointers(height, rows.astype(np.int64), full.indptr)
    return checked(
        Csr(name, (height, width), Members(ArraySource(full.data), ArraySource(full.indices), pointers))
    )
