"""The tasks of sparse × dense. The dense factor is seen as (*others, K), the result as (*others, rows)."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from dcgemm.algorithms.product.folds import Fold
from dcgemm.algorithms.product.sums import add_scaled, fold_partials, scale
from dcgemm.algorithms.sparse.entries import Entries
from dcgemm.algorithms.sparse.slabs import Slabs, stretches
from dcgemm.backends.cpu.sparse import add_product
from dcgemm.core.arrays import Array, DType
from dcgemm.core.region import Region, ceil_div, cut, index, shape_of, size_of, within
from dcgemm.io.context import IOContext
from dcgemm.io.sink import Sink
from dcgemm.io.source import Source
from dcgemm.runtime.plan import Share


@dataclass(frozen=True)
class SparseProduct:
    """sink = alpha·op(S)·X + beta·C."""

    dtype: DType
    entries: Entries
    transposed: bool
    dense: Source
    conjugate: bool  # the dense factor
    at_hand: Array | None  # it, as (K, width), if tasks need no copy of their own
    addend: Source | None
    sink: Sink
    alpha: complex
    beta: complex
    strip: int
    depth: int
    grain: int

    @property
    def _slabs(self) -> Slabs:
        return self.entries.slabs.transposed() if self.transposed else self.entries.slabs

    def multiply(self, share: Share, context: IOContext) -> None:
        """Of the partial sums that will be folded into a result, the first takes the beta·C."""
        *panel, band = share.patch
        y, total = self._buffer("sum", share.patch, context)
        y[...] = 0
        with np.errstate(all="ignore"):
            for depth, x in self._dense_blocks(share, context):
                for rows, columns, values in self._entries((band, depth), share.depth, context):
                    context.check_cancelled()
                    add_product(rows, columns, values, x, y, (band.start, depth.start))
            scale(y, self.alpha)
            if self.addend and not share.depth.start:
                for part, values in self.addend.read(share.patch, context):
                    add_scaled(total[index(within(part, share.patch))], self.beta, values)
        partial = None if len(share.depth) == self.entries.slabs.entries else share.depth
        for strip in cut(band, self.strip):
            context.check_cancelled()
            for unit, target in self.sink.filling((*panel, strip), partial, context):
                target[...] = total[index(within(unit, share.patch))]

    def fold(self, fold: Fold, context: IOContext) -> None:
        fold_partials(self.sink, fold.patch, fold.partials, fold.into, context)

    def _entries(
        self, block: Region, among: range, context: IOContext
    ) -> Iterator[tuple[Array, Array, Array]]:
        """Of op(S): all in the block, and some others."""
        # A real value scales each part alone: it is quicker, and its 0j times infinity would give NaN.
        dtype = self.dtype if self.entries.matrix.dtype.kind == "c" else np.finfo(self.dtype).dtype
        for span in self._slabs.meeting(block, among):
            for rows, columns, values in self.entries.read(span, dtype, context):
                yield (columns, rows, values) if self.transposed else (rows, columns, values)

    def _dense_blocks(self, share: Share, context: IOContext) -> Iterator[tuple[range, Array]]:
        """Ranges of K with their rows of X, of which only those are read that an entry will meet."""
        all_of_k = range(self.dense.layout.shape[-1])
        if self.at_hand is not None:
            yield all_of_k, self.at_hand
            return
        grains = stretches(self._grains_met(share, all_of_k, context))
        needed = (all_of_k[met.start * self.grain : met.stop * self.grain] for met in grains)
        pieces = (piece for span in needed for piece in cut(span, self.depth))
        for number, group in itertools.groupby(pieces, lambda piece: piece.start // self.depth):
            region = (*share.patch[:-1], all_of_k[number * self.depth :][: self.depth])
            x, block = self._buffer("dense", region, context)
            for piece in group:
                for part, values in self.dense.read((*region[:-1], piece), context):
                    context.check_cancelled()
                    target = block[index(within(part, region))]
                    target[...] = values
                    if self.conjugate:
                        np.conjugate(target, out=target)
            yield region[-1], x

    def _grains_met(self, share: Share, all_of_k: range, context: IOContext) -> Array:
        band, met = share.patch[-1], np.zeros(ceil_div(len(all_of_k), self.grain), bool)
        for span in self._slabs.meeting((band, all_of_k), share.depth):
            reach = self._slabs.box(span)[1]
            possible = met[reach.start // self.grain : ceil_div(reach.stop, self.grain)]
            indices = self.entries.rows(span, context), self.entries.columns(span, context)
            for rows, columns in zip(*(indices[::-1] if self.transposed else indices), strict=True):
                context.check_cancelled()
                met[columns[(rows >= band.start) & (rows < band.stop)] // self.grain] = True
                if possible.all():
                    break
        return met

    def _buffer(self, purpose: str, region: Region, context: IOContext) -> tuple[Array, Array]:
        """With the last axis slowest, as the kernel takes it; and the same memory in the region's shape."""
        rows = context.buffer(purpose, (len(region[-1]), size_of(region[:-1])), self.dtype)
        return rows, np.moveaxis(rows.reshape(len(rows), *shape_of(region[:-1])), 0, -1)
