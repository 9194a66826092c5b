"""The tasks of a product, but for the combine, which is each epilogue's own. None changes its inputs."""

from collections.abc import Iterator, Sequence
from typing import Any, cast

import numpy as np

from dcgemm.algorithms.product.spec import Factor, ProductSpec
from dcgemm.algorithms.product.sums import fold_partials
from dcgemm.backends.model import Side
from dcgemm.backends.protocol import Buffer, PackedBuffer, Streamer
from dcgemm.core.arrays import Array, Piece
from dcgemm.core.region import Region, shape_of, whole, within
from dcgemm.errors import WorkerUnavailableError
from dcgemm.io.context import IOContext
from dcgemm.io.sink import Partial
from dcgemm.runtime.stage import Receipt
from dcgemm.runtime.workers.meter import multiplied
from dcgemm.runtime.workers.workspace import Workspace

Pad = tuple[PackedBuffer, ...]
"""A block packed for one side; or for A and then B, where B is the conjugate of A."""


def pad(
    workspace: Workspace[ProductSpec],
    side: Side | None,
    region: Region,
    first_use: bool,
    sent: Array | None = None,
) -> Pad:
    """Read and pack a (*batch, M or N, K) block of A or B. With no side, it serves both."""
    backend, operand, shape = workspace.spec.backend, workspace.spec.factors[side or Side.A], shape_of(region)
    with workspace.moving("pad") as context, np.errstate(all="ignore"):
        given = _pieces(operand, region, context) if sent is None else [(whole(shape), sent)]
        packing = shape, given, operand.conjugate, workspace.pool.allocate
        packed: Pad = backend.pack_both(*packing) if side is None else (backend.pack(side, *packing),)
        if not first_use:  # the report counts each absent chunk once, however many patches read it
            del context.counts["absent_chunks"]
    return packed


def product(
    workspace: Workspace[ProductSpec],
    a: Pad,
    a_part: Region,
    b: Pad,
    b_part: Region,
    total: Buffer | None,
    diagonal: int | None,
) -> Buffer:
    """Compute total + A·B for one block, in a new buffer."""
    factors = a[0].part(a_part), b[-1].part(b_part)
    with workspace.multiplying() as counts:
        result: Buffer = workspace.spec.backend.multiply(
            *factors, total, workspace.pool.allocate, workspace.cancellation, counts, diagonal=diagonal
        )
    workspace.cancellation.check()
    return result


def streamed_product(
    workspace: Workspace[ProductSpec],
    side: Side,
    region: Region,
    other: Pad,
    part: Region,
    total: Buffer | None,
) -> Buffer:
    """Compute total + A·B for one block, while reading a (*batch, M or N, K) region of one factor."""
    backend = cast(Streamer[Any, Buffer], workspace.spec.backend)
    with workspace.streaming("product") as context, np.errstate(all="ignore"):
        pieces = multiplied(_pieces(workspace.spec.factors[side], region, context), context.counts)
        return backend.stream(shape_of(region), pieces, other[0].part(part), total, workspace.pool.allocate)


def _pieces(factor: Factor, region: Region, context: IOContext) -> Iterator[Piece]:
    assert factor.source
    for part, values in factor.source.read(region, context):
        context.check_cancelled()
        yield within(part, region), values


def set_aside(workspace: Workspace[ProductSpec], name: int, value: Buffer) -> None:
    """Leave a sum for `take_up`, which does not depend on this task."""
    workspace.set_aside[name] = value


def take_up(workspace: Workspace[ProductSpec], name: int) -> Buffer:
    """Give the value that was set aside. If Dask has lost it, the executor gives the work out again."""
    if name not in workspace.set_aside:
        raise WorkerUnavailableError("a partial sum was lost")
    value: Buffer = workspace.set_aside.pop(name)
    return value


def fold(
    workspace: Workspace[ProductSpec], region: Region, partials: Sequence[range], into: Partial
) -> Receipt:
    """Add up stored partial sums, into a longer one or into the result."""
    with workspace.moving("combine") as context:
        fold_partials(workspace.spec.sink, region, partials, into, context, workspace.spec.sum_type)
    return Receipt(workspace.take_counts())
