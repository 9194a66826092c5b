"""The tasks that transpose a CSR matrix out of core: sort runs of its entries by column, then merge them.

Sorting is stable throughout, so a column's entries stay in the order of their rows.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from dcgemm.algorithms.sparse.entries import INDEX, Entries
from dcgemm.algorithms.sparse.sorted_runs import FIELDS, Excerpt, SortedRuns
from dcgemm.backends.cpu.sparse import count, sort_by_column
from dcgemm.backends.cuda.kernels.transposition import sort_on_gpu
from dcgemm.core.arrays import Array
from dcgemm.core.region import ceil_div, round_up
from dcgemm.io.context import IOContext
from dcgemm.io.formats.csr import Members
from dcgemm.io.outputs.csr import write_span
from dcgemm.io.sink import Sink

Merge = tuple[range, tuple[Excerpt, ...]]
"""Elements of the result, and the pages that decide them. All earlier pages lie wholly before them."""


@dataclass(frozen=True)
class MergeSort:
    entries: Entries
    runs: SortedRuns
    sinks: Members[Sink]
    on_gpu: bool

    def sort(self, run: range, context: IOContext) -> Array:
        """Returns the first column on each of the run's pages."""
        if (pages := self.runs.find(run, context)) is not None:
            return pages["columns"][:, 0].copy()
        arrays = self._buffers("unsorted", round_up(len(run), self.runs.page), context)
        arrays[0][len(run) :] = self.entries.matrix.shape[1]  # the last page's padding sorts after everything
        blocks = self.entries.read(run, arrays[2].dtype, context)
        for at, (rows, columns, values) in zip(range(0, len(run), self.entries.block), blocks, strict=True):
            context.check_cancelled()
            for array, block in zip(arrays, (columns, rows, values), strict=True):
                array[at : at + len(block)] = block
        arrays = self._sorted(arrays, context)
        self.runs.put(run, arrays, context)
        return arrays[0][:: self.runs.page].copy()

    def merge(self, work: Merge, context: IOContext) -> None:
        """Write some of `data` and `indices`."""
        span, excerpts = work
        page, at = self.runs.page, 0
        arrays = self._buffers("unsorted", sum(len(pages) for _, pages in excerpts) * page, context)
        for pages in self.runs.read(excerpts, context):
            context.check_cancelled()
            for name, array in zip(FIELDS, arrays, strict=True):
                array.reshape(-1, page)[at : at + len(pages)] = pages[name]
            at += len(pages)
        _, rows, values = self._sorted(arrays, context)
        start = span.start - self._before(excerpts)
        write_span(self.sinks.data, span, values[start:], context)
        write_span(self.sinks.indices, span, rows[start:], context)

    def point(self, work: Merge, context: IOContext) -> None:
        """Write some of `indptr`."""
        span, excerpts = work
        counts = np.zeros(len(span) + 1, INDEX)
        counts[0] = self._before(excerpts)
        for pages in self.runs.read(excerpts, context):
            context.check_cancelled()
            columns = pages["columns"].astype(INDEX).reshape(-1)
            columns -= span.start - 1  # an entry counts in the pointers after its column
            count(columns.clip(0, len(span), out=columns), counts)
        write_span(self.sinks.indptr, span, counts.cumsum(), context)

    def _sorted(self, arrays: Sequence[Array], context: IOContext) -> Sequence[Array]:
        if self.on_gpu:
            return sort_on_gpu(arrays)
        spare = self._buffers("spare", len(arrays[0]), context)
        return sort_by_column(arrays, spare, context.buffer("places", arrays[0].shape, INDEX))

    def _buffers(self, purpose: str, length: int, context: IOContext) -> Sequence[Array]:
        fields = zip(FIELDS, self.runs.types, strict=True)
        return [context.buffer(f"{purpose} {name}", (length,), kind) for name, kind in fields]

    def _before(self, excerpts: Sequence[Excerpt]) -> int:
        return sum(pages.start for _, pages in excerpts) * self.runs.page


class PageIndex:
    """Finds the pages that a merge needs, from the first column on each."""

    def __init__(self, firsts: Mapping[range, Array], page: int) -> None:
        self._runs, self._page = sorted(firsts, key=lambda run: run.start), page
        self._firsts = [firsts[run] for run in self._runs]
        order = np.argsort(np.concatenate([np.empty(0, INDEX), *self._firsts]), kind="stable")
        ends = np.cumsum([len(columns) for columns in self._firsts], dtype=int)
        self._ranks = np.split(np.argsort(order), ends)[:-1]  # of the pages, by their first entries

    def of_entries(self, span: range) -> Merge:
        """Before the page of rank r lie at most r pages' entries, and at most a page of each run fewer."""
        ranks = range(span.start // self._page, ceil_div(span.stop, self._page) + len(self._runs))
        return span, self._excerpts(self._ranks, ranks)

    def of_columns(self, span: range) -> Merge:
        return span, self._excerpts(self._firsts, span)

    def _excerpts(self, keys: Sequence[Array], wanted: range) -> tuple[Excerpt, ...]:
        bounds = (np.searchsorted(own, [wanted.start, wanted.stop]).tolist() for own in keys)
        pages = (range(max(start - 1, 0), stop) for start, stop in bounds)
        return tuple(excerpt for excerpt in zip(self._runs, pages, strict=True) if excerpt[1])
