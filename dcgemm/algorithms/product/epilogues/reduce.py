"""The epilogue of a reduced product, of which only sums over groups of columns are stored.

The last product along K reduces its block, so the whole product never exists, and a combine adds those sums
up. A write unit may stand for very many columns. They then pass in strips, one after another on one worker.
"""

import math
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from dask.task_spec import List, TaskRef
from dask.typing import Key

from dcgemm.algorithms.product.epilogues.protocol import Cell, Epilogue, Finisher, Finishing
from dcgemm.algorithms.product.plan.extents import input_chunk, ladder
from dcgemm.algorithms.product.plan.memory import STEPS_IN_FLIGHT
from dcgemm.algorithms.product.plan.tiling import Tiling, pieces
from dcgemm.algorithms.product.problem import Problem
from dcgemm.algorithms.product.spec import ProductSpec, parcels_of
from dcgemm.algorithms.product.tasks import Pad
from dcgemm.backends.model import KernelModel, Side
from dcgemm.backends.protocol import Buffer, Reducer
from dcgemm.backends.provider import Request
from dcgemm.core.arrays import Array, DType, flops_per_term
from dcgemm.core.chunks import choose_chunks
from dcgemm.core.layout import Layout
from dcgemm.core.reduction import Reduction
from dcgemm.core.region import Region, Shape, ceil_div, index, intersect, shape_of, size_of, whole, within
from dcgemm.runtime.plan import Share
from dcgemm.runtime.stage import Instruction, Receipt, Release, Submit
from dcgemm.runtime.workers.pool import mapped
from dcgemm.runtime.workers.workspace import Workspace

if TYPE_CHECKING:
    from dcgemm.algorithms.product.graph import ProductBuilder

_CHUNK_FLOPS = 2e11  # a few seconds of a core: a failure costs whole chunks, and workers share out no less
_LONGEST_ROW = 1024  # that a pad need hold at once


@dataclass(frozen=True)
class Reduce(Epilogue):
    reduction: Reduction

    cuts_depth = False
    # It gains little from more memory, so it is planned for virtual machines whose host has taken pages back.
    fresh_rate = 0.4e9
    unverifiable = (
        "verify needs the whole product, which a reduction never stores. Verify a slice of it instead"
    )

    def result(self, shape: Shape, arithmetic: DType) -> tuple[Shape, DType]:
        return shape_of(self.reduction.groups(whole(shape))), self.reduction.result_type(arithmetic)

    def product_region(self, region: Region) -> Region:
        return self.reduction.columns(region)

    def product_layout(self, result: Layout) -> Layout:
        return self.reduction.stretched(result)

    def request(self, request: Request) -> Request:
        return replace(request, reduction=self.reduction)

    def strip_widths(self, problem: Problem, out: Layout) -> list[int]:
        widths = ladder(problem.shape[-1], input_chunk(problem, len(problem.shape) - 1), 64)
        return [width for width in widths if width < out.unit[-1]]

    def chunks(self, problem: Problem, memory: int, large: bool) -> Shape:
        """Propose small ones, since each element stands for a row of A and a group of B's columns."""
        (*outer, columns), length = problem.shape, self.reduction.length
        *nesting, along = (input_chunk(problem, axis) for axis in range(len(problem.shape)))
        matrices = math.prod(map(min, nesting[:-1], outer))
        group_flops = flops_per_term(problem.dtype) * matrices * outer[-1] * length * problem.depth
        least = max(1, min(along // math.gcd(along, length), 4 * along // length))
        groups = least << max(0, int(math.log2(_CHUNK_FLOPS / max(group_flops * least, 1))))
        shape = (*outer, min(groups, columns // length))
        row = max(
            1, min(problem.depth, _LONGEST_ROW) // max(shape[-1], 1)
        )  # of A, for each element of a chunk
        itemsize = self.reduction.sum_type(problem.dtype).itemsize
        return choose_chunks(shape, itemsize, min(memory, 8 * memory // row), (*nesting, least))

    def memory(self, problem: Problem, out: Layout, kernel: KernelModel, tiling: Tiling) -> Finishing:
        reduction, patch = self.reduction, tiling.patch
        strips = ceil_div(min(out.unit[-1], problem.shape[-1]), patch[-1])
        blocks = pieces(patch[-1], tiling.pad[-1], tiling.block[-1])  # each may cut a group at both ends
        groups = strips * patch[-1] // reduction.length + 2 * blocks
        result = math.prod(patch[:-1]) * groups * reduction.sum_type(problem.dtype).itemsize
        own_mates = (
            reduction.with_a and min(tiling.depth, tiling.block[-1]) < problem.depth
        )  # no pad of A will do
        return Finishing(
            result,
            (STEPS_IN_FLIGHT + (strips > 1)) * result,
            STEPS_IN_FLIGHT * kernel.packed_bytes(Side.A, patch) if own_mates else 0,
            strips,
            keeps_sums=False,
        )

    def finisher(self, builder: "ProductBuilder", share: Share) -> Finisher:
        return _Reductions(builder, share, self.reduction)


class _Reductions(Finisher):
    def __init__(self, builder: "ProductBuilder", share: Share, reduction: Reduction) -> None:
        super().__init__(builder, share)
        self._reduction, self._region = reduction, reduction.groups(share.patch)
        self._reduced: dict[Key, Region] = {}

    def begin(self, cells: Sequence[Cell]) -> Iterator[Instruction]:
        if self._reduced:
            key = yield from self._gather("product", carry, self._bytes(self._region), 0)
            self._reduced = {key: self._region}

    def detach(self) -> Iterator[Instruction]:
        for key in list(self._reduced):
            region = self._reduced.pop(key)
            self._reduced[(yield from self.builder.detach(key, self._bytes(region)))] = region

    def last_product(
        self, cell: Cell, wanted: int, k: range, total: Key | None
    ) -> Generator[Instruction, None, Key]:
        builder, (pad, block) = self.builder, cell
        factors, mate = (yield from builder.factors(cell, k)), None
        if self._reduction.with_a:
            mate = TaskRef(
                (yield from builder.pad(*builder.feeding(Side.A, pad, block[-1]), first_use=False))
            )
        arguments = *factors, total and TaskRef(total), mate, self._reduction, block[-1].start
        task, flops = (
            builder.task("product", reduce, *arguments),
            builder.plan.problem.step_flops * wanted * len(k),
        )
        yield Submit(task, "product", self._bytes(self._reduction.groups(block)), flops, block=block)
        if total:
            yield Release(total)
        return task.key

    def add(self, block: Region, sums: Sequence[Key]) -> Iterator[Instruction]:
        self._reduced |= dict.fromkeys(sums, self._reduction.groups(block))
        return iter(())

    def end(self) -> Iterator[Instruction]:
        returned = self.builder.returned_bytes(self._bytes(self._region))
        amount = 0 if self.share.depth else size_of(self.share.patch)
        yield Release((yield from self._gather("combine", combine, returned, amount)))

    def _gather(
        self, stream: str, function: Any, nbytes: int, amount: int
    ) -> Generator[Instruction, None, Key]:
        parts, refs = list(self._reduced.values()), List(*map(TaskRef, self._reduced))
        task = self.builder.task(stream, function, self._region, parts, refs)
        yield Submit(task, stream, nbytes, amount)
        yield from map(Release, self._reduced)
        return task.key

    def _bytes(self, region: Region) -> int:
        return size_of(region) * self._reduction.sum_type(self.builder.plan.problem.dtype).itemsize


def reduce(
    workspace: Workspace[ProductSpec],
    a: Pad,
    a_part: Region,
    b: Pad,
    b_part: Region,
    total: Buffer | None,
    mate: Pad | None,
    reduction: Reduction,
    first_column: int,
) -> Array:
    """Compute what total + A·B, for one block, adds to its groups."""
    backend = cast(Reducer[Any, Any], workspace.spec.backend)
    blocks = a[0].part(a_part), b[-1].part(b_part), total, mate[0].part(a_part) if mate else None
    with workspace.multiplying() as counts:
        sums = backend.reduce(
            *blocks, reduction, first_column, workspace.pool.allocate, workspace.cancellation, counts
        )
    workspace.cancellation.check()
    return sums


def carry(
    workspace: Workspace[ProductSpec], region: Region, parts: Sequence[Region], sums: Sequence[Array]
) -> Array:
    """Add up the strips so far, so that a long integration takes no more memory than a short one."""
    allocate = mapped if workspace.spec.backend.space else workspace.pool.allocate
    with workspace.working("product"):
        return _add_up(allocate(shape_of(region), sums[0].dtype), region, parts, sums, 1)


def combine(
    workspace: Workspace[ProductSpec], region: Region, parts: Sequence[Region], sums: Sequence[Array]
) -> Receipt:
    """Write |alpha|² times the sum of the blocks' sums."""
    sink = workspace.spec.sink_for_task()
    with workspace.moving("combine") as context:
        for unit, target in sink.filling(region, None, context):
            context.check_cancelled()
            _add_up(target, unit, parts, sums, abs(workspace.spec.alpha) ** 2)
    return Receipt(workspace.take_counts(), parcels_of(sink))


@np.errstate(all="ignore")
def _add_up(
    target: Array, region: Region, parts: Sequence[Region], sums: Sequence[Array], factor: float
) -> Array:
    target[...] = 0
    for part, values in zip(parts, sums, strict=True):
        if size_of(shared := intersect(part, region)):
            window = target[index(within(shared, region))]
            window += values[index(within(shared, part))]
    return target if factor == 1 else np.multiply(target, factor, out=target)
