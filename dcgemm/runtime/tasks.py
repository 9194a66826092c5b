"""The tasks of the three streams. None changes its inputs, so any may run twice."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dcgemm.kernels.protocol import Buffer, PackedBuffer
from dcgemm.runtime.job import Outbox
from dcgemm.runtime.workspace import Workspace
from dcgemm.spec.arrays import Array, Piece
from dcgemm.spec.problem import Layout
from dcgemm.spec.region import Region, cells, index, intersect, leading, shape_of, size_of, whole, within
from dcgemm.spec.resources import Side
from dcgemm.store.sink import Partial, Sink
from dcgemm.store.source import Porter, read_whole

_STRIP = 1 << 14  # elements: a temporary that stays in cache


@dataclass(frozen=True)
class Receipt:
    """What a task that writes sends back."""

    counts: Counter[str]
    parcels: Sequence[tuple[Region, Partial, Array]] = ()


def pad(workspace: Workspace, side: Side, region: Region, sent: Array | None = None) -> PackedBuffer:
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
    return packed


def product(
    workspace: Workspace,
    a: PackedBuffer,
    a_part: Region,
    b: PackedBuffer,
    b_part: Region,
    total: Buffer | None,
) -> Buffer:
    """total + A·B for one block."""
    with workspace.working("product"):
        result: Buffer = workspace.job.backend.multiply(
            a.part(a_part), b.part(b_part), total, workspace.pool.allocate, workspace.cancellation
        )
    workspace.stop_if_closed()
    return result


def combine(
    workspace: Workspace,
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
        unpacked = [[job.backend.unpack(total) for total in splits] for splits in sums]
        for unit in write_units(sink.layout, region):
            workspace.stop_if_closed()
            with sink.writing(unit, partial, porter) as target:
                if not blocks:
                    target[...] = 0
                for block, splits in zip(blocks, unpacked, strict=True):
                    if size_of(shared := intersect(block, unit)):
                        terms = (split[index(within(shared, block))] for split in splits)
                        _scale(_add_up(terms, target[index(within(shared, unit))]), job.alpha)
                if addend is not None:
                    _add_scaled(target, job.beta, addend[index(within(unit, region))])
    return Receipt(workspace.take_counts(), sink.parcels if isinstance(sink, Outbox) else ())


def fold(workspace: Workspace, region: Region, partials: Sequence[range], into: Partial) -> Receipt:
    with workspace.moving("combine") as porter:
        fold_partials(workspace.job.sink, region, partials, into, porter)
    return Receipt(workspace.take_counts())


def fold_partials(
    sink: Sink, region: Region, partials: Sequence[range], into: Partial, porter: Porter
) -> None:
    """Add partial sums from left to right, so the bits do not depend on how many are folded at once."""
    for unit in write_units(sink.layout, region):
        with sink.writing(unit, into, porter) as target, np.errstate(all="ignore"):
            _add_up((sink.read_partial(unit, partial, porter) for partial in partials), target)


def write_units(layout: Layout, region: Region) -> Iterable[Region]:
    return [region] if layout.exact else cells(region, layout.unit)


def _add_up(terms: Iterator[Array], target: Array) -> Array:
    target[...] = next(terms)
    for term in terms:
        target += term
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
