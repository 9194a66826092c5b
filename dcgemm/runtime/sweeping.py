"""The tasks of a sweep: a product that reads its own rows of the triangle, between a pad and a combine."""

from collections.abc import Iterator

import numpy as np
from dask.task_spec import TaskRef

from dcgemm.kernels.cpu.symmetric import add_both_ways, add_diagonal
from dcgemm.kernels.reference import Plain
from dcgemm.plan.assignment import Share
from dcgemm.plan.sweep import Sweep
from dcgemm.runtime.graph import GraphBuilder
from dcgemm.runtime.job import Job
from dcgemm.runtime.phase import Instruction, Release, Submit
from dcgemm.runtime.workspace import Workspace
from dcgemm.spec.arrays import Array, flops_per_term
from dcgemm.spec.diagonal import is_below, on_diagonal, small_parts
from dcgemm.spec.region import Region, cell_of, index, shape_of, size_of, within
from dcgemm.spec.resources import Side
from dcgemm.store.triangles import Mirrored, read_triangle


def sweep(workspace: Workspace[Job], side: Side, band: Region, vectors: tuple[Plain]) -> Array:
    """What one band of the stored triangle, and its mirror image, add to the product."""
    matrix, dtype = workspace.job.factors[side].source, workspace.job.dtype
    assert isinstance(matrix, Mirrored)
    x = vectors[0].values.reshape(vectors[0].values.shape[-2:])
    with workspace.moving("product") as porter:
        y = workspace.pool.allocate(x.shape, dtype)
        y[...] = 0
        for region, values in read_triangle(matrix.source, band, matrix.lower, porter):
            workspace.stop_if_closed()
            for part in [region] if values.dtype == dtype else small_parts(region):
                piece = (
                    values[index(within(part, region))].reshape(shape_of(part[-2:])).astype(dtype, copy=False)
                )
                rows, columns = ((slice(None), slice(span.start, span.stop)) for span in part[-2:])
                if on_diagonal(part):
                    add_diagonal(piece, x[rows], y[rows], matrix.lower, matrix.conjugate)
                elif is_below(part) == matrix.lower:
                    add_both_ways(piece, x[columns], x[rows], y[rows], y[columns], matrix.conjugate)
    return np.expand_dims(y.T if side is Side.A else y, tuple(range(len(band) - 2)))


class SweepBuilder(GraphBuilder):
    plan: Sweep

    def _share(self, share: Share) -> Iterator[Instruction]:
        problem, side = self.plan.problem, self.plan.side
        other, all_of_k = Side(1 - side), range(problem.depth)
        # A resumed share may want only some of the result's chunks, but a sweep adds to all of them.
        block = cell_of(share.patch, self.plan.tiling.patch, problem.shape)
        pad = other, (*problem.feeding(other, block), all_of_k)
        yield from (Release(self._pads.pop(old)) for old in self._pads.keys() - {pad})
        vectors = yield from self._pad(*pad, first_use=not share.depth.start)
        band = (*problem.feeding(side, share.patch)[:-1], share.depth, all_of_k)
        task = self._task("product", sweep, side, band, TaskRef(vectors))
        flops = round(
            self.plan.area(share.depth) * flops_per_term(problem.dtype) * size_of(share.patch) * problem.depth
        )
        yield Submit(task, "product", self.plan.kernel.sum_bytes(shape_of(block)), flops)
        partial = None if share.depth == all_of_k else share.depth
        yield from self._combine(share.patch, {block: [task.key]}, partial)
        yield Release(task.key)
