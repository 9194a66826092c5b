"""The errand that makes one pass of a transposition."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from dcgemm.algorithms.rechunk.passes import Pass
from dcgemm.backends.cpu.transpose import copy_into
from dcgemm.core.arrays import Array, DType
from dcgemm.core.region import Region, cells, index, shape_of, within
from dcgemm.io.context import IOContext
from dcgemm.io.sink import Sink
from dcgemm.io.source import Source


@dataclass(frozen=True)
class Transposing:
    """The source is viewed in the sink's order of axes."""

    source: Source
    sink: Sink
    plan: Pass
    conjugate: bool

    stream = "transpose"

    @property
    def scratch(self) -> int:
        return self.plan.scratch

    @property
    def resident(self) -> bool:
        return self.source.layout.resident or self.sink.layout.resident

    def check(self) -> None:
        self.source.check()
        self.sink.check()

    def __call__(self, item: Region, context: IOContext, stop_if_closed: Callable[[], None]) -> None:
        for block in cells(item, self.plan.block):
            self._copy(block, context, stop_if_closed)

    def _copy(self, block: Region, context: IOContext, stop_if_closed: Callable[[], None]) -> None:
        def read(gathered: Array | None) -> Array | None:
            for part, values in self.source.read(block, context):
                stop_if_closed()
                if gathered is None:
                    gathered = _ordered_like(values, block, values.dtype.newbyteorder("="), context)
                copy_into(gathered[index(within(part, block))], values)
            return gathered

        gathered = read(None) if self.plan.gathered else None
        for unit, target in self.sink.filling(block, None, context):
            stop_if_closed()
            if gathered is None:
                read(target)
            else:
                copy_into(target, gathered[index(within(unit, block))])
            if self.conjugate:
                np.conjugate(target, out=target)


def _ordered_like(piece: Array, block: Region, dtype: DType, context: IOContext) -> Array:
    """A buffer that takes such pieces without turning them: they may be too thin for that to be quick."""
    order = np.argsort([-abs(stride) for stride in piece.strides], kind="stable")
    shape = tuple(shape_of(block)[axis] for axis in order)
    return context.buffer("block", shape, dtype).transpose(np.argsort(order))
