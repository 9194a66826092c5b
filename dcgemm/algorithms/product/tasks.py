"""The tasks that read and multiply. None changes its inputs, so any may run twice."""

from collections.abc import Iterator

import numpy as np

from dcgemm.algorithms.product.context import ProductContext
from dcgemm.backends.model import Side
from dcgemm.backends.protocol import Buffer, PackedBuffer
from dcgemm.core.arrays import Array, Piece
from dcgemm.core.region import Region, shape_of, whole, within
from dcgemm.io.context import IOContext
from dcgemm.runtime.workspace import Workspace

Pad = tuple[PackedBuffer, ...]
"""A block packed for one side; or for A and then B, where B is the conjugate of A."""


def pad(
    workspace: Workspace[ProductContext],
    side: Side | None,
    region: Region,
    first_use: bool,
    sent: Array | None = None,
) -> Pad:
    """Read and pack a (*batch, M or N, K) block of A or B. With no side, it serves both."""
    backend, operand, shape = workspace.job.backend, workspace.job.factors[side or Side.A], shape_of(region)

    def pieces(context: IOContext) -> Iterator[Piece]:
        assert operand.source
        for part, values in operand.source.read(region, context):
            workspace.stop_if_closed()
            yield within(part, region), values

    with workspace.moving("pad") as context, np.errstate(all="ignore"):
        given = pieces(context) if sent is None else [(whole(shape), sent)]
        packing = shape, given, operand.conjugate, workspace.pool.allocate
        packed: Pad = backend.pack_both(*packing) if side is None else (backend.pack(side, *packing),)
        if not first_use:  # the report counts each absent chunk once, however many patches read it
            del context.counts["absent_chunks"]
    return packed


def product(
    workspace: Workspace[ProductContext],
    a: Pad,
    a_part: Region,
    b: Pad,
    b_part: Region,
    total: Buffer | None,
    diagonal: int | None,
) -> Buffer:
    """total + A·B for one block."""
    factors = a[0].part(a_part), b[-1].part(b_part)
    with workspace.multiplying() as counts:
        result: Buffer = workspace.job.backend.multiply(
            *factors, total, workspace.pool.allocate, workspace.cancellation, counts, diagonal=diagonal
        )
    workspace.stop_if_closed()
    return result
