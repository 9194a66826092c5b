"""Plans a product of which only a reduction is stored.

It is planned as any product is, but a patch may be narrower than a write unit. Such patches are strips, which
follow each other on one worker until the unit is complete.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from dcgemm.algorithms.product.plan.extents import input_chunk
from dcgemm.algorithms.product.plan.memory import chains
from dcgemm.algorithms.product.plan.planner import ProductPlan, make_plan
from dcgemm.algorithms.product.plan.traffic import result_writes
from dcgemm.algorithms.product.problem import Problem
from dcgemm.backends.model import KernelModel
from dcgemm.core.arrays import flops_per_term
from dcgemm.core.chunks import choose_chunks
from dcgemm.core.layout import Layout
from dcgemm.core.reduction import Reduction
from dcgemm.core.region import Shape, ceil_div
from dcgemm.core.resources import Resources
from dcgemm.errors import InputValueError

_CHUNK_FLOPS = 2e11  # a few seconds of a core: a failure costs whole chunks, and workers share out no less
_LONGEST_ROW = 1024  # that a pad need hold at once


@dataclass(frozen=True, repr=False)
class Reduced(ProductPlan):
    """Its patches are whole write units, and `out` is stretched to the product's columns."""

    strip: int  # pads along N that are worked on together
    chains: int  # blocks in a strip


def plan_reduced(
    problem: Problem, out: Callable[[Shape], Layout], kernel: KernelModel, resources: Resources, held: int
) -> tuple[Reduced, Shape]:
    """A plan, and the chunks that it proposes for the output."""
    reduction = problem.reduction
    assert reduction

    def planned(memory: int) -> tuple[ProductPlan, Shape]:
        chunks = _chunks(problem, reduction, memory)
        return make_plan(problem, reduction.stretched(out(chunks)), kernel, resources, held), chunks

    try:
        plan, chunks = planned(min(resources.memory - held, resources.buffer_memory))
    except InputValueError:
        plan, chunks = planned(0)  # the smallest, so that a refusal names the true least budget
    *outer, strip = plan.tiling.patch
    columns = max(strip, min(plan.out.unit[-1], problem.shape[-1]))
    # Whole units, or one would have two writers.
    assert columns % plan.out.unit[-1] == 0 or columns >= problem.shape[-1] or not all(problem.shape)
    tiling, pad = replace(plan.tiling, patch=(*outer, columns)), plan.tiling.pad[-1]
    written = all(problem.shape) and result_writes(problem, plan.out, tiling).nbytes
    cost = replace(plan.cost, bytes_written=round(written))
    pads = ceil_div(strip, pad) if columns == strip else strip // pad
    given = problem, plan.out, kernel, plan.resources, tiling, plan.memory, cost, held
    return Reduced(*given, pads, chains(plan.tiling)), chunks


def _chunks(problem: Problem, reduction: Reduction, memory: int) -> Shape:
    """Small ones, since each element stands for a row of A and a group of B's columns."""
    *outer, columns = problem.shape
    *nesting, along = (input_chunk(problem, axis) for axis in range(len(problem.shape)))
    matrices = math.prod(map(min, nesting[:-1], outer))
    group_flops = flops_per_term(problem.dtype) * matrices * outer[-1] * reduction.length * problem.depth
    least = max(1, min(along // math.gcd(along, reduction.length), 4 * along // reduction.length))
    groups = least << max(0, int(math.log2(_CHUNK_FLOPS / max(group_flops * least, 1))))
    shape = (*outer, min(groups, columns // reduction.length))
    row = max(1, min(problem.depth, _LONGEST_ROW) // max(shape[-1], 1))  # of A, for each element of a chunk
    itemsize = reduction.sum_type(problem.dtype).itemsize
    return choose_chunks(shape, itemsize, min(memory, 8 * memory // row), (*nesting, least))
