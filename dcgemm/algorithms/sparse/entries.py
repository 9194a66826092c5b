"""Reads a CSR matrix's entries a block at a time, and checks every index before a kernel sees it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from dcgemm.algorithms.sparse.slabs import Slabs
from dcgemm.backends.cpu.sparse import expand
from dcgemm.core.arrays import Array, DType
from dcgemm.core.region import ceil_div, cut, round_up
from dcgemm.io.context import IOContext
from dcgemm.io.formats.csr import Csr
from dcgemm.io.source import Source
from dcgemm.io.tasks import MapTasks
from dcgemm.runtime.executor import Executor

INDEX = np.dtype(np.int64)

_MOST_SLABS, _LEAST_SLAB = 4096, 16
_OUTLINE_BLOCK = 1 << 15
_SURVEYED = 1 << 25  # entries in one task


@dataclass(frozen=True)
class Entries:
    """Each block is valid until the next is asked for."""

    matrix: Csr
    slabs: Slabs
    block: int
    conjugate: bool = False

    def read(self, span: range, dtype: DType, context: IOContext) -> Iterator[tuple[Array, Array, Array]]:
        blocks = self.rows(span, context), self.columns(span, context), self.values(span, dtype, context)
        return zip(*blocks, strict=True)

    def rows(self, span: range, context: IOContext) -> Iterator[Array]:
        return _regrouped(self._expanded(span, context), context.allocate((self.block,), INDEX))

    def columns(self, span: range, context: IOContext) -> Iterator[Array]:
        width, at = self.matrix.shape[1], span.start
        for columns in _blocks(self.matrix.members.indices, span, INDEX, self.block, context):
            if (unsigned := columns.view(np.uint64)).max() >= width:
                wrong = int(np.argmax(unsigned >= width))
                raise self.matrix.malformed(
                    f"indices[{at + wrong}] is {columns[wrong]}, out of range for {width} columns"
                )
            at += len(columns)
            yield columns

    def values(self, span: range, dtype: DType, context: IOContext) -> Iterator[Array]:
        for values in _blocks(self.matrix.members.data, span, dtype, self.block, context):
            yield np.conjugate(values, out=values) if self.conjugate and dtype.kind == "c" else values

    def pointers(self, rows: range, context: IOContext) -> Iterator[Array]:
        return _blocks(self.matrix.members.indptr, rows, INDEX, self.block, context)

    def _expanded(self, span: range, context: IOContext) -> Iterator[Array]:
        rows, at, buffer = self.slabs.box(span)[0], span.start, context.allocate((self.block,), INDEX)
        blocks = self.pointers(range(rows.start + 1, rows.stop + 1), context)
        for first, ends in zip(rows[:: self.block], blocks, strict=True):
            for part in cut(range(at, min(int(ends[-1]), span.stop)), self.block):
                skipped = int(np.searchsorted(ends, part.start, "right"))
                expand(ends[skipped:], first + skipped, part.start, buffer[: len(part)])
                yield buffer[: len(part)]
                at = part.stop
        if at < span.stop:
            raise self.matrix.malformed("indptr changed while it was being read")


def outline(matrix: Csr) -> Slabs:
    """From `indptr` alone, which it checks. So each slab's box has all the columns."""
    length = max(ceil_div(matrix.entries, _MOST_SLABS), _LEAST_SLAB)
    starts = np.arange(0, matrix.entries, length)
    edges = np.stack([starts, np.minimum(starts + length, matrix.entries) - 1], axis=1).reshape(-1)
    rows, reached, every = np.empty_like(edges), 0, range(matrix.shape[0] + 1)
    blocks = _blocks(matrix.members.indptr, every, INDEX, _OUTLINE_BLOCK, IOContext())
    for at, pointers in zip(every[::_OUTLINE_BLOCK], blocks, strict=True):
        if not at and pointers[0]:
            raise matrix.malformed(f"indptr starts at {pointers[0]}, not at 0")
        if pointers[0] < reached or (pointers[1:] < pointers[:-1]).any():
            fall = int(np.argmax(pointers < np.append(reached, pointers[:-1])))
            raise matrix.malformed(f"indptr falls to {pointers[fall]} at indptr[{at + fall}]")
        here = slice(*np.searchsorted(edges, [reached, pointers[-1]]))
        rows[here], reached = at - 1 + np.searchsorted(pointers, edges[here], "right"), int(pointers[-1])
    if reached != matrix.entries:
        raise matrix.malformed(f"indptr ends at {reached}, but there are {matrix.entries} entries")
    first, last = (
        np.stack([rows[end::2], np.full_like(starts, end * (matrix.shape[1] - 1))], 1) for end in (0, 1)
    )
    return Slabs(matrix.entries, length, first, last)


def _column_bounds(entries: Entries, span: range, context: IOContext) -> tuple[Array, Array]:
    """Of each slab."""
    length, at = entries.slabs.length, 0
    first, last = (np.full(ceil_div(len(span), length), fill) for fill in (np.iinfo(INDEX).max, 0))
    for columns in entries.columns(span, context):
        context.check_cancelled()
        starts = np.arange(-(at % length), len(columns), length).clip(0)
        for bound, outer in ((first, np.minimum), (last, np.maximum)):
            known = bound[at // length :][: len(starts)]
            outer(known, outer.reduceat(columns, starts), out=known)
        at += len(columns)
    return first, last


def surveyed(entries: Entries, scratch: int, executor: Executor) -> Slabs:
    """Check all the indices, and narrow each slab's box to the columns that it has."""
    slabs = replace(entries.slabs, first=entries.slabs.first.copy(), last=entries.slabs.last.copy())

    def narrow(span: range, bounds: tuple[Array, Array]) -> None:
        for corner, bound in zip((slabs.first, slabs.last), bounds, strict=True):
            corner[span.start // slabs.length :][: len(bound), 1] = bound

    each = round_up(min(slabs.entries // sum(executor.workers.resources.slots) + 1, _SURVEYED), slabs.length)
    spans = cut(range(slabs.entries), each)
    executor.map(
        MapTasks("survey", partial(_column_bounds, entries), spans, [entries.matrix], scratch, narrow)
    )
    return slabs


def _blocks(source: Source, span: range, dtype: DType, length: int, context: IOContext) -> Iterator[Array]:
    own = IOContext(context.allocate, context.counts)  # several members are read side by side
    return _regrouped((values for _, values in source.read((span,), own)), context.allocate((length,), dtype))


def _regrouped(pieces: Iterable[Array], buffer: Array) -> Iterator[Array]:
    """The same values, a bufferful at a time."""
    filled = 0
    for piece in pieces:
        while len(piece):
            taken, piece = piece[: len(buffer) - filled], piece[len(buffer) - filled :]
            buffer[filled : filled + len(taken)] = taken
            if not (filled := (filled + len(taken)) % len(buffer)):
                yield buffer
    if filled:
        yield buffer[:filled]
