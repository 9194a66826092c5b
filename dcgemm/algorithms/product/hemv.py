"""The tasks of a one-pass HEMV or SYMV: products that read their own rows of the stored triangle."""

from collections.abc import Iterator
from typing import Any, cast

from dask.task_spec import TaskRef

from dcgemm.algorithms.product.epilogues.scale import Combines
from dcgemm.algorithms.product.graph import ProductBuilder
from dcgemm.algorithms.product.plan.hemv import HemvPlan
from dcgemm.algorithms.product.spec import ProductSpec
from dcgemm.algorithms.product.tasks import Pad
from dcgemm.backends.model import Side
from dcgemm.backends.protocol import Buffer, Hemv
from dcgemm.core.arrays import Piece
from dcgemm.core.region import Region, cell_of, shape_of, size_of
from dcgemm.io.context import IOContext
from dcgemm.io.views.triangles import Mirrored, read_triangle
from dcgemm.runtime.plan import Share
from dcgemm.runtime.stage import Instruction, Release, Submit
from dcgemm.runtime.workers.workspace import Workspace


def hemv(workspace: Workspace[ProductSpec], side: Side, band: Region, vectors: Pad) -> Buffer:
    """Compute what one band of the stored triangle, and its mirror image, add to the product."""
    backend, matrix = cast(Hemv[Any, Buffer], workspace.spec.backend), workspace.spec.factors[side].source
    assert isinstance(matrix, Mirrored)

    def pieces(context: IOContext) -> Iterator[Piece]:
        for piece in read_triangle(matrix.source, band, matrix.lower, context):
            context.check_cancelled()
            yield piece

    with workspace.moving("product") as context:
        return backend.hemv(pieces(context), vectors[0], workspace.pool.allocate, context.counts)


class HemvBuilder(ProductBuilder):
    """A share is one product, between the usual pad of the vectors and the usual combine."""

    plan: HemvPlan

    def _share(self, share: Share) -> Iterator[Instruction]:
        problem, side = self.plan.problem, self.plan.side
        other, all_of_k = Side(1 - side), range(problem.depth)
        # A resumed share may want only some of the result's chunks, but a band adds to all of them.
        block = cell_of(share.patch, self.plan.tiling.patch, problem.shape)
        pad = other, (*problem.feeding(other, block), all_of_k)
        yield from self.keep_pads({pad})
        vectors = yield from self.pad(*pad, first_use=not share.depth.start)
        band = (*problem.feeding(side, share.patch)[:-1], share.depth, all_of_k)
        task = self.task("product", hemv, side, band, TaskRef(vectors))
        flops = round(
            self.plan.portion(share.depth) * size_of(share.patch) * problem.depth * problem.step_flops
        )
        yield Submit(task, "product", self.plan.kernel.sum_bytes(shape_of(block)), flops, block=block)
        yield from Combines(self, share).combine(share.patch, {block: [task.key]})
        yield Release(task.key)
