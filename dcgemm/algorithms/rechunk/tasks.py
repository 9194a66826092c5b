"""The task of one pass of a copy."""

import numpy as np

from dcgemm.algorithms.rechunk.passes import Pass
from dcgemm.backends.cpu.transpose import copy_into
from dcgemm.core.arrays import Array, DType
from dcgemm.core.region import Region, cells, index, shape_of, within
from dcgemm.io.context import IOContext
from dcgemm.io.sink import Sink
from dcgemm.io.source import Source


def copy_region(
    source: Source, sink: Sink, plan: Pass, conjugate: bool, region: Region, context: IOContext
) -> None:
    """Copy a region block by block. The source is viewed in the sink's order of axes."""
    for block in cells(region, plan.block):
        gathered = _read(source, block, None, context) if plan.gathered else None
        for unit, target in sink.filling(block, None, context):
            context.check_cancelled()
            if gathered is None:
                _read(source, block, target, context)
            else:
                copy_into(target, gathered[index(within(unit, block))])
            if conjugate:
                np.conjugate(target, out=target)


def _read(source: Source, block: Region, target: Array | None, context: IOContext) -> Array | None:
    """Read a block into `target`, or else into a buffer."""
    for part, values in source.read(block, context):
        context.check_cancelled()
        if target is None:
            target = _ordered_like(values, block, values.dtype.newbyteorder("="), context)
        copy_into(target[index(within(part, block))], values)
    return target


def _ordered_like(piece: Array, block: Region, dtype: DType, context: IOContext) -> Array:
    """A buffer that takes such pieces without turning them: they may be too thin for that to be quick."""
    order = np.argsort([-abs(stride) for stride in piece.strides], kind="stable")
    shape = tuple(shape_of(block)[axis] for axis in order)
    return context.buffer("block", shape, dtype).transpose(np.argsort(order))
