"""Plans a mirrored matrix times a few vectors, in one pass over the stored triangle.

Such a product is bound by reading. So each stored piece serves its own place and its mirror image at once,
and adds to a sum as long as the whole result. A range of K then stands for those rows of the stored triangle.
"""

import bisect
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

from dcgemm.algorithms.product.plan.assignment import Assignment
from dcgemm.algorithms.product.plan.cost import Cost, overheads_on
from dcgemm.algorithms.product.plan.memory import DEVICE_PAGE, PARTIALS_HELD, chains
from dcgemm.algorithms.product.plan.planner import ProductPlan
from dcgemm.algorithms.product.plan.tiling import Tiling
from dcgemm.algorithms.product.problem import Problem
from dcgemm.backends.model import DeviceModel, Side
from dcgemm.backends.protocol import Hemv
from dcgemm.backends.provider import Triangle
from dcgemm.core.layout import Layout
from dcgemm.core.region import Shape, ceil_div
from dcgemm.core.resources import Resources
from dcgemm.runtime.memory import Footprint
from dcgemm.runtime.plan import Share
from dcgemm.runtime.stage import Needs

MOST_VECTORS = 8
_LEAST_LENGTH = 1024  # a smaller matrix takes less time to read than a task does to start
_SHARE_SECONDS = 0.02, 5.0  # the least that repays its tasks, and the most that a failure should cost
_SHARES_PER_SLOT = 2


@dataclass(frozen=True, repr=False)
class HemvPlan(ProductPlan):
    side: Side  # of the matrix
    lower: bool  # which triangle of it is stored
    shares: int  # of each matrix

    def advice(self) -> list[str]:
        """It reads the triangle once, whatever the budget and the chunks."""
        return []

    @property
    def sums(self) -> str:
        return "rows of the triangle"

    def assignments(self) -> Iterator[Assignment]:
        """Deal out shares of about equal area, cut between chunks."""
        length, grain, workers = self.problem.depth, self.tiling.grain, len(self.resources.slots)
        edges = range(0, length + grain, grain)
        cuts = {
            bisect.bisect_left(
                edges, Fraction(share, self.shares), key=lambda edge: self.portion(range(min(edge, length)))
            )
            for share in range(self.shares + 1)
        }
        spans = [range(length)[edges[a] : edges[b]] for a, b in itertools.pairwise(sorted(cuts))]
        waves = ceil_div(len(spans) * self.patches, workers)
        shares = (Share(patch, span) for patch in self.tiling.patches(self.problem.shape) for span in spans)
        for number, share in enumerate(shares):
            wave, worker = divmod(number, workers)
            yield Assignment(share, worker, wave / waves, (wave + 1) / waves)

    @property
    def needs(self) -> Needs:
        """Each share is one product, which reads."""
        needs, readers = super().needs, self.tiling.readers
        return replace(needs, contexts=needs.contexts | {"product": readers}, in_hand=readers + 1)

    def to_dict(self) -> dict[str, Any]:
        """Its `splits` run side by side, but each on a share of its own; and only a triangle must be read."""
        figures = super().to_dict()
        half = (
            math.prod(self.problem.operand(self.side).shape) * self.problem.operand(self.side).itemsize // 2
        )
        return figures | {"splits": 1, "bytes_read_bound": min(half, figures["bytes_read"])}

    def portion(self, span: range) -> Fraction:
        """Give these rows' share of the triangle."""
        start, stop = (Fraction(edge, self.problem.depth) for edge in (span.start, span.stop))
        return stop**2 - start**2 if self.lower else (1 - start) ** 2 - (1 - stop) ** 2


def plan_hemv(
    problem: Problem,
    triangle: Triangle,
    out: Callable[[Shape], Layout],
    backend: Hemv[Any, Any],
    resources: Resources,
    held: int,
) -> HemvPlan | None:
    """Plan it, unless there are too many vectors for one pass to pay, or its sums do not fit."""
    side, kernel = triangle.side, backend.model
    matrix, vectors = problem.operand(side), problem.operand(Side(1 - side))
    length, count, matrices = problem.depth, vectors.shape[-2], math.prod(problem.shape[:-2])
    if length < _LEAST_LENGTH or not 0 < count <= MOST_VECTORS or not matrices:
        return None
    if (matrix.resident and resources.remote) or math.prod(
        matrix.unit[:-2]
    ) > 1:  # sent, or decoded, many times
        return None
    chunks = (*[1] * (len(problem.shape) - 2), *problem.shape[-2:])
    layout = out(chunks)
    if math.prod(layout.unit[:-2]) > 1:
        return None

    size = length * count * problem.dtype.itemsize
    addend = size + problem.c.scratch if problem.c else 0
    budget, on_device = replace(resources, memory=resources.memory - held), isinstance(kernel, DeviceModel)
    for readers in range(max(resources.slots), 0, -1):
        # The vectors, which may have to be sent, and a sum, for each share in hand.
        window = (readers + 1) * size * (6 if resources.remote else 2)
        scratch = readers * max(matrix.scratch, vectors.scratch) + layout.scratch + addend
        scratch += (readers + PARTIALS_HELD) * size * layout.resident
        memory = Footprint(window, readers * backend.working_bytes(length * count), scratch)
        if on_device:  # every task stages its copies, and what is sent stays on the host
            scratch += (2 * readers + 1) * kernel.scratch + window * resources.remote
            memory = replace(memory, scratch=scratch, device=memory.buffers + 4 * (readers + 1) * DEVICE_PAGE)
        if memory.fits(budget):
            break
    else:
        return None

    grain = max(matrix.unit[-2], 256) if matrix.exact else matrix.unit[-2]
    stored = matrices * length * min(length, (length + grain) // 2) * matrix.itemsize
    arithmetic = problem.flops / kernel.flop_rate
    work = stored * (matrix.byte_seconds + 1 / kernel.pack_rate) + arithmetic
    shortest, longest = _SHARE_SECONDS
    wanted = max(min(_SHARES_PER_SLOT * sum(resources.slots), work / shortest), work / longest)
    shares = max(1, min(round(wanted / matrices), ceil_div(length, grain)))
    tiling = Tiling(chunks, chunks, chunks, length, readers, grain, side, readers, writers=1)
    cost = Cost(
        shares=shares * matrices,
        blocks=matrices,
        tasks=matrices * (2 * shares + 2),
        bytes_read=stored + math.prod(vectors.shape) * vectors.itemsize,
        bytes_written=math.prod(layout.shape) * layout.itemsize,
        serial=matrices * (2 * shares + 2) * overheads_on(resources).serial,
        work=arithmetic if on_device else work,
        steady=work / min(readers * len(resources.slots), shares * matrices),
    )
    planned = problem, layout, backend, budget, tiling, memory, cost, held, chunks, chunks[-1], chains(tiling)
    return HemvPlan(*planned, side, triangle.lower, shares)
