"""The tasks of a reduced product. The last product along K reduces its block, and a combine adds those up."""

import itertools
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np
from dask.task_spec import List, TaskRef
from dask.typing import Key

from dcgemm.algorithms.product.context import ProductContext, parcels_of
from dcgemm.algorithms.product.graph import GraphBuilder
from dcgemm.algorithms.product.plan.assignment import Share
from dcgemm.algorithms.product.plan.memory import STEPS_IN_FLIGHT
from dcgemm.algorithms.product.plan.planner import ProductPlan
from dcgemm.algorithms.product.plan.tiling import divide
from dcgemm.algorithms.product.reduced_plan import Reduced
from dcgemm.algorithms.product.stage import Multiplying
from dcgemm.algorithms.product.tasks import Pad
from dcgemm.backends.model import Side
from dcgemm.backends.protocol import Buffer, Reducer
from dcgemm.core.arrays import Array, flops_per_term
from dcgemm.core.reduction import Reduction
from dcgemm.core.region import Region, index, intersect, shape_of, size_of, within
from dcgemm.runtime.pool import mapped
from dcgemm.runtime.stage import Instruction, Needs, Receipt, Release, Submit
from dcgemm.runtime.workspace import Workspace


def reduce(
    workspace: Workspace[ProductContext],
    a: Pad,
    a_part: Region,
    b: Pad,
    b_part: Region,
    total: Buffer | None,
    mate: Pad | None,
    first_column: int,
) -> Array:
    """What total + A·B, for one block, adds to its groups."""
    backend, reduction = cast(Reducer[Any, Any], workspace.job.backend), workspace.job.reduction
    assert reduction
    blocks = a[0].part(a_part), b[-1].part(b_part), total, mate[0].part(a_part) if mate else None
    with workspace.multiplying() as counts:
        sums = backend.reduce(
            *blocks, reduction, first_column, workspace.pool.allocate, workspace.cancellation, counts
        )
    workspace.stop_if_closed()
    return sums


def carry(
    workspace: Workspace[ProductContext], region: Region, parts: Sequence[Region], sums: Sequence[Array]
) -> Array:
    """The strips so far as one array, so that a long integration takes no more memory than a short one."""
    allocate = mapped if workspace.job.backend.space else workspace.pool.allocate
    with workspace.working("product"):
        return _add_up(allocate(shape_of(region), sums[0].dtype), region, parts, sums, 1)


def combine(
    workspace: Workspace[ProductContext], region: Region, parts: Sequence[Region], sums: Sequence[Array]
) -> Receipt:
    job = workspace.job
    sink = job.sink_for_task()
    with workspace.moving("combine") as context:
        for unit, target in sink.filling(region, None, context):
            workspace.stop_if_closed()
            _add_up(target, unit, parts, sums, job.alpha.real)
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


class ReducingBuilder(GraphBuilder):
    plan: Reduced

    @property
    def _reduction(self) -> Reduction:
        assert self.job.reduction
        return self.job.reduction

    def _share(self, share: Share) -> Iterator[Instruction]:
        region, reduced = self._reduction.groups(share.patch), list[tuple[Region, Key]]()
        for cells in self._strips(share.patch) if share.depth else ():
            if reduced:
                key = yield from self._gather("product", carry, region, reduced)
                reduced = [(region, key)]
            totals: dict[Region, Key] = {}
            for k in divide(share.depth, self.plan.tiling.depth):
                needed = {self._feeding(side, pad, k) for pad, _ in cells for side in Side}
                yield from (Release(self._pads.pop(pad)) for pad in self._pads.keys() - needed)
                for pad, block in cells:
                    step = self._reduce if k.stop == share.depth.stop else self._product
                    wanted = size_of(intersect(block, share.patch))
                    totals[block] = yield from step(pad, block, wanted, k, totals.get(block))
            reduced += [(self._reduction.groups(block), key) for block, key in totals.items()]
        yield Release((yield from self._gather("combine", combine, region, reduced)))

    def _strips(self, patch: Region) -> Iterator[list[tuple[Region, Region]]]:
        """The (pad, block) of each block in each."""
        *outer, columns = map(
            self.plan.tiling.blocks_along, itertools.count(), patch, self.plan.problem.shape
        )
        pads = [list(blocks) for _, blocks in itertools.groupby(columns, lambda pair: pair[0])]
        for first in range(0, len(pads), self.plan.strip):
            strip = itertools.chain(*pads[first : first + self.plan.strip])
            cells = (zip(*cell, strict=True) for cell in itertools.product(*outer, strip))
            yield [(pad, block) for pad, block in cells]

    def _reduce(
        self, pad: Region, block: Region, wanted: int, k: range, total: Key | None
    ) -> Generator[Instruction, None, Key]:
        problem, factors, mate = self.plan.problem, (yield from self._factors(pad, block, k)), None
        if self._reduction.with_a:
            mate = TaskRef((yield from self._pad(*self._feeding(Side.A, pad, block[-1]), first_use=False)))
        task = self._task("product", reduce, *factors, total and TaskRef(total), mate, block[-1].start)
        flops = flops_per_term(problem.dtype) * wanted * len(k)
        yield Submit(task, "product", self._bytes(self._reduction.groups(block)), flops, block=block)
        if total:
            yield Release(total)
        return task.key

    def _gather(
        self, stream: str, function: Any, region: Region, reduced: list[tuple[Region, Key]]
    ) -> Generator[Instruction, None, Key]:
        refs = List(*(TaskRef(key) for _, key in reduced))
        task = self._task(stream, function, region, [part for part, _ in reduced], refs)
        returned = self.plan.out.resident and not self.local
        yield Submit(task, stream, self._bytes(region) * (1 if function is carry else 2 * returned))
        yield from (Release(key) for _, key in reduced)
        return task.key

    def _bytes(self, region: Region) -> int:
        return size_of(region) * self._reduction.sum_type(self.job.dtype).itemsize


class Reducing(Multiplying):
    _plan: Reduced

    def _needs_of(self, plan: ProductPlan, job: ProductContext) -> Needs:
        assert isinstance(plan, Reduced)
        return replace(super()._needs_of(plan, job), products=STEPS_IN_FLIGHT * plan.chains)

    def builder(self, local: bool) -> GraphBuilder:
        return ReducingBuilder(self._plan, self.job, local)
