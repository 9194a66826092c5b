"""The tasks that write: combines, which finish blocks, and folds, which add stored partial sums."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from dcgemm.algorithms.product.context import ProductContext, parcels_of
from dcgemm.backends.protocol import Buffer
from dcgemm.core.arrays import Array, Piece
from dcgemm.core.diagonal import (
    around_diagonal,
    is_below,
    on_diagonal,
    small_parts,
    transposed,
    triangle,
    with_real_diagonal,
)
from dcgemm.core.region import Region, cells, index, intersect, leading, size_of, whole, within
from dcgemm.io.context import IOContext
from dcgemm.io.sink import Partial, Sink
from dcgemm.io.source import read_whole
from dcgemm.runtime.stage import Receipt
from dcgemm.runtime.workspace import Workspace

_STRIP = 1 << 14  # elements: a temporary that stays in cache

Assemble = Callable[[Region, Array], None]
"""Fills an array with a region of the product, as far as that was computed."""


def combine(
    workspace: Workspace[ProductContext],
    region: Region,
    blocks: Sequence[Region],
    sums: Sequence[Sequence[Buffer]],
    partial: Partial,
    sent: Array | None = None,
) -> Receipt:
    """Write alpha·Σ + beta·C to whole units. `sums` has each block's splits, in the order of K.

    Of the partial sums that will be folded into a result, the first takes the beta·C.
    """
    job = workspace.job
    sink = job.sink_for_task()

    def assemble(part: Region, target: Array) -> None:
        for block, splits in zip(blocks, sums, strict=True):
            if size_of(shared := intersect(block, part)):
                terms = (job.backend.unpack(split, within(shared, block)) for split in splits)
                scale(_add_up(terms, target[index(within(shared, part))]), job.alpha)

    with workspace.moving("combine") as context, np.errstate(all="ignore"):
        addend = sent
        if job.addend and job.addend.source and not (partial and partial.start):
            addend = read_whole(job.addend.source, region, context)
        for unit, target in sink.filling(region, partial, context):
            workspace.stop_if_closed()
            if not blocks:
                target[...] = 0
            elif job.uplo:
                for part in around_diagonal(unit):
                    _from_lower_triangle(assemble, job.uplo, part, target[index(within(part, unit))])
            else:
                assemble(unit, target)
            if addend is not None:
                add_scaled(target, job.beta, addend[index(within(unit, region))])
    return Receipt(workspace.take_counts(), parcels_of(sink))


def _from_lower_triangle(assemble: Assemble, uplo: str, region: Region, target: Array) -> None:
    """Fill a square on the diagonal of a Hermitian product, or a rectangle beside it."""
    if not on_diagonal(region):
        if uplo == ("U" if is_below(region) else "L"):
            target[...] = 0
        elif is_below(region):
            assemble(region, target)
        else:
            assemble(transposed(region), target.mT)
            np.conjugate(target, out=target)
        return
    assemble(region, target)
    for part in small_parts(region):
        if on_diagonal(part) or is_below(part):
            lower, upper = (target[index(within(side, region))] for side in (part, transposed(part)))
            with_real_diagonal(lower, part)
            np.copyto(upper, 0 if uplo == "L" else lower.conj().mT, where=~triangle(transposed(part), True))
            if uplo == "U":
                np.copyto(lower, 0, where=~triangle(part, lower=False))


def fold(
    workspace: Workspace[ProductContext], region: Region, partials: Sequence[range], into: Partial
) -> Receipt:
    with workspace.moving("combine") as context:
        fold_partials(workspace.job.sink, region, partials, into, context)
    return Receipt(workspace.take_counts())


def fold_partials(
    sink: Sink, region: Region, partials: Sequence[range], into: Partial, context: IOContext
) -> None:
    """Add partial sums from left to right, so the bits do not depend on how many are folded at once."""
    for unit, target in sink.filling(region, into, context):
        with np.errstate(all="ignore"):
            terms = ([(whole(target.shape), sink.read_partial(unit, k, context))] for k in partials)
            _add_up(terms, target)


def _add_up(terms: Iterator[Iterable[Piece]], target: Array) -> Array:
    for part, values in next(terms):
        target[index(part)] = values
    for part, values in itertools.chain.from_iterable(terms):
        window = target[index(part)]
        window += values
    return target


def scale(values: Array, factor: complex) -> Array:
    """In place. A real factor scales each part alone, since its 0j times infinity would give NaN."""
    if factor.imag:
        values *= factor
    elif factor != 1:
        part: Any
        for part in (values.real, values.imag) if np.iscomplexobj(values) else (values,):
            part *= factor.real
    return values


def add_scaled(target: Array, factor: complex, addend: Array) -> None:
    for strip in map(index, cells(whole(target.shape), leading(target.shape, _STRIP))):
        target[strip] += scale(addend[strip].astype(target.dtype), factor)
