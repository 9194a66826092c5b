"""The tasks that transpose a CSR matrix into the caller's memory: count, scan and scatter."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from dcgemm.algorithms.sparse.entries import INDEX, Entries
from dcgemm.backends.cpu.sparse import count, place, scatter
from dcgemm.backends.cuda.kernels.transposition import on_device, transposed
from dcgemm.core.arrays import Array
from dcgemm.io.context import IOContext
from dcgemm.io.formats.csr import Members


@dataclass(frozen=True)
class CountingSort:
    """Each part of the entries is counted by one task, and scattered by another."""

    entries: Entries
    result: Members[Array]
    cursors: dict[range, Array]  # by part and column: first its count, and after the scan its first place

    def count(self, part: range, context: IOContext) -> None:
        counts = np.zeros(self.entries.matrix.shape[1], self.result.indptr.dtype)
        for columns in self.entries.columns(part, context):
            context.check_cancelled()
            count(columns, counts)
        self.cursors.setdefault(part, counts)  # a task that was run twice may end after the scan

    def scan(self, parts: Sequence[range]) -> None:
        indptr = self.result.indptr
        indptr[...] = 0
        for part in parts:
            indptr[1:] += self.cursors[part]
        np.cumsum(indptr, dtype=indptr.dtype, out=indptr)
        following = indptr[1:]
        for part in reversed(parts):
            following = np.subtract(following, self.cursors[part], out=self.cursors[part])

    def scatter(self, part: range, context: IOContext) -> None:
        data, indices, _ = self.result
        cursors, buffer = self.cursors[part].copy(), np.empty(self.entries.block, INDEX)
        for rows, columns, values in self.entries.read(part, data.dtype, context):
            context.check_cancelled()
            place(columns, cursors, places := buffer[: len(columns)])
            scatter(places, rows.astype(indices.dtype, copy=False), indices)
            scatter(places, values, data)

    def on_gpu(self, every: range, context: IOContext) -> None:
        """All three steps."""
        entries, (data, indices, indptr) = self.entries, self.result
        pointers = range(entries.matrix.shape[0] + 1)
        sources = [
            (len(pointers), indptr.dtype, entries.pointers(pointers, context)),
            (len(every), indices.dtype, entries.columns(every, context)),
            (len(every), data.dtype, entries.values(every, data.dtype, context)),
        ]
        on_device(partial(transposed, width=len(indptr) - 1), sources, (indptr, indices, data))
