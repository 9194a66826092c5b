"""The phase of a sweep: products that read their own rows of the triangle, between a pad and a combine."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from dask.task_spec import TaskRef

from dcgemm.algorithms.product.context import ProductContext
from dcgemm.algorithms.product.graph import GraphBuilder
from dcgemm.algorithms.product.hemv_plan import HemvPlan
from dcgemm.algorithms.product.plan.assignment import Share
from dcgemm.algorithms.product.plan.planner import ProductPlan
from dcgemm.algorithms.product.stage import Multiplying
from dcgemm.backends.cpu.hemv import CpuHemv
from dcgemm.backends.cuda.hemv import CudaHemv
from dcgemm.backends.model import Side
from dcgemm.backends.protocol import Buffer
from dcgemm.core.arrays import Piece, flops_per_term
from dcgemm.core.region import Region, cell_of, shape_of, size_of
from dcgemm.io.context import IOContext
from dcgemm.io.views.triangles import Mirrored, read_triangle
from dcgemm.runtime.stage import Instruction, Needs, Release, Submit
from dcgemm.runtime.workspace import Workspace

Sweeper = CpuHemv | CudaHemv


def sweep(workspace: Workspace[ProductContext], band: Region, vectors: tuple[Any]) -> Buffer:
    """What one band of the stored triangle, and its mirror image, add to the product."""
    sweeper = workspace.job.backend
    assert isinstance(sweeper, Sweeper)

    def pieces(context: IOContext) -> Iterator[Piece]:
        matrix = workspace.job.factors[sweeper.side].source
        assert isinstance(matrix, Mirrored)
        for piece in read_triangle(matrix.source, band, matrix.lower, context):
            workspace.stop_if_closed()
            yield piece

    with workspace.moving("product") as context:
        return sweeper.sweep(pieces(context), *vectors, workspace.pool.allocate, context.counts)


class HemvBuilder(GraphBuilder):
    plan: HemvPlan

    def _share(self, share: Share) -> Iterator[Instruction]:
        problem, side = self.plan.problem, self.plan.side
        other, all_of_k = Side(1 - side), range(problem.depth)
        # A resumed share may want only some of the result's chunks, but a sweep adds to all of them.
        block = cell_of(share.patch, self.plan.tiling.patch, problem.shape)
        pad = other, (*problem.feeding(other, block), all_of_k)
        yield from (Release(self._pads.pop(old)) for old in self._pads.keys() - {pad})
        vectors = yield from self._pad(*pad, first_use=not share.depth.start)
        band = (*problem.feeding(side, share.patch)[:-1], share.depth, all_of_k)
        task = self._task("product", sweep, band, TaskRef(vectors))
        terms = self.plan.portion(share.depth) * size_of(share.patch) * problem.depth
        flops = round(terms * flops_per_term(problem.dtype))
        yield Submit(task, "product", self.plan.kernel.sum_bytes(shape_of(block)), flops)
        partial = None if share.depth == all_of_k else share.depth
        yield from self._combine(share.patch, {block: [task.key]}, partial)
        yield Release(task.key)


class Sweeping(Multiplying):
    def _needs_of(self, plan: ProductPlan, job: ProductContext) -> Needs:
        """Each share is one product, which reads."""
        needs, readers = super()._needs_of(plan, job), plan.tiling.readers
        return replace(needs, contexts=needs.contexts | {"product": readers}, in_hand=readers + 1)

    def builder(self, local: bool) -> GraphBuilder:
        return HemvBuilder(self._plan, self.job, local)
