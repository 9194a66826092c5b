"""The tasks of the three streams. None changes its inputs, so any may run twice."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from dcgemm.kernels.protocol import Buffer, PackedBuffer
from dcgemm.runtime.job import Job, Outbox
from dcgemm.runtime.phase import Receipt
from dcgemm.runtime.workspace import Workspace
from dcgemm.spec.arrays import Array, Piece
from dcgemm.spec.region import Region, cells, index, intersect, leading, shape_of, size_of, whole, within
from dcgemm.spec.resources import Side
from dcgemm.store.sink import Partial, Sink
from dcgemm.store.source import Porter, read_whole

_STRIP = 1 << 14  # elements: a temporary that stays in cache


def pad(
    workspace: Workspace[Job], side: Side, region: Region, first_use: bool, sent: Array | None = None
) -> PackedBuffer:
    """Read and pack a (*batch, M or N, K) block of A or B."""
    operand, shape = workspace.job.factors[side], shape_of(region)

    def pieces(porter: Porter) -> Iterator[Piece]:
        assert operand.source
        for part, values in operand.source.read(region, porter):
            workspace.stop_if_closed()
            yield within(part, region), values

    with workspace.moving("pad") as porter, np.errstate(all="ignore"):
        given = pieces(porter) if sent is None else [(whole(shape), sent)]
        packed: PackedBuffer = workspace.job.backend.pack(
            side, shape, given, operand.conjugate, workspace.pool.allocate
        )
        if not first_use:  # the report counts each absent chunk once, however many patches read it
            del porter.counts["absent_chunks"]
    return packed


def product(
    workspace: Workspace[Job],
    a: PackedBuffer,
    a_part: Region,
    b: PackedBuffer,
    b_part: Region,
    total: Buffer | None,
) -> Buffer:
    """total + A·B for one block."""
    with workspace.multiplying() as counts:
        result: Buffer = workspace.job.backend.multiply(
            a.part(a_part), b.part(b_part), total, workspace.pool.allocate, workspace.cancellation, counts
        )
    workspace.stop_if_closed()
    return result


def combine(
    workspace: Workspace[Job],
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
    sink = replace(job.sink, parcels=[]) if isinstance(job.sink, Outbox) else job.sink
    with workspace.moving("combine") as porter, np.errstate(all="ignore"):
        addend = sent
        if job.addend and job.addend.source and not (partial and partial.start):
            addend = read_whole(job.addend.source, region, porter)
        for unit, target in sink.filling(region, partial, porter):
            workspace.stop_if_closed()
            if not blocks:
                target[...] = 0
            for block, splits in zip(blocks, sums, strict=True):
                if size_of(shared := intersect(block, unit)):
                    terms = (job.backend.unpack(split, within(shared, block)) for split in splits)
                    _scale(_add_up(terms, target[index(within(shared, unit))]), job.alpha)
            if addend is not None:
                _add_scaled(target, job.beta, addend[index(within(unit, region))])
    return Receipt(workspace.take_counts(), sink.parcels if isinstance(sink, Outbox) else None)


def fold(workspace: Workspace[Job], region: Region, partials: Sequence[range], into: Partial) -> Receipt:
    with workspace.moving("combine") as porter:
        fold_partials(workspace.job.sink, region, partials, into, porter)
    return Receipt(workspace.take_counts())


def fold_partials(
    sink: Sink, region: Region, partials: Sequence[range], into: Partial, porter: Porter
) -> None:
    """Add partial sums from left to right, so the bits do not depend on how many are folded at once."""
    for unit, target in sink.filling(region, into, porter):
        with np.errstate(all="ignore"):
            terms = ([(whole(target.shape), sink.read_partial(unit, k, porter))] for k in partials)
            _add_up(terms, target)


def _add_up(terms: Iterator[Iterable[Piece]], target: Array) -> Array:
    for part, values in next(terms):
        target[index(part)] = values
    for part, values in itertools.chain.from_iterable(terms):
        window = target[index(part)]
        window += values
    return target


def _scale(values: Array, factor: complex) -> Array:
    """In place. A real factor scales each part alone, since its 0j times infinity would give NaN."""
    if factor.imag:
        values *= factor
    elif factor != 1:
        part: Any
        for part in (values.real, values.imag) if np.iscomplexobj(values) else (values,):
            part *= factor.real
    return values


def _add_scaled(target: Array, factor: complex, addend: Array) -> None:
    for strip in map(index, cells(whole(target.shape), leading(target.shape, _STRIP))):
        target[strip] += _scale(addend[strip].astype(target.dtype), factor)
