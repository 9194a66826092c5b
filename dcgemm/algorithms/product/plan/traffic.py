"""What a tiling reads and writes."""

import math
from dataclasses import dataclass, replace

from dcgemm.algorithms.product.plan.tiling import Tiling, pieces
from dcgemm.algorithms.product.problem import Problem
from dcgemm.backends.model import DeviceModel, KernelModel, Side
from dcgemm.core.layout import Layout
from dcgemm.core.region import ceil_div, whole

_ADD_SECONDS = 0.25e-9  # per byte of one array added to another


@dataclass(frozen=True)
class Transfer:
    """The whole job's reads or writes of one array."""

    tasks: float
    nbytes: float
    seconds: float  # of cores
    waiting: float  # for the store

    @property
    def task_seconds(self) -> float:
        """From start to end. Pads and combines share their cores with products, so they run at half speed."""
        return (2 * self.seconds + self.waiting) / self.tasks

    def idle(self, count: float, contexts: int, slots: int) -> float:
        """The seconds lost while nothing runs but `count` of these tasks."""
        busy, waiting = self.seconds / self.tasks, self.waiting / self.tasks
        return busy * (max(1, count / min(contexts, slots)) - count / slots) + waiting * max(
            1, count / contexts
        )

    def __add__(self, other: "Transfer") -> "Transfer":
        return Transfer(
            self.tasks + other.tasks,
            self.nbytes + other.nbytes,
            self.seconds + other.seconds,
            self.waiting + other.waiting,
        )


def least_read(problem: Problem, memory: int) -> int:
    """In bytes: the inputs once, or 2·M·N·K/√S elements for a budget of S elements if that is more."""
    factors = map(problem.operand, problem.structure.sides) if problem.flops else ()
    once = sum(_bytes_once(x) for x in (*factors, problem.c) if x)
    elements = (
        2
        * problem.computed(whole(problem.shape))
        * problem.depth
        / math.sqrt(memory / problem.dtype.itemsize)
    )
    return max(once, round(elements * min(x.itemsize * x.stored_ratio for x in (problem.a, problem.b))))


def _bytes_once(layout: Layout) -> int:
    return round(math.prod(layout.shape) * layout.itemsize * layout.stored_ratio)


def factor_reads(problem: Problem, kernel: KernelModel, tiling: Tiling, workers: int) -> list[Transfer]:
    """Count the pads of each factor that is read."""
    return [_operand_reads(problem, kernel, tiling, side, workers) for side in problem.structure.sides]


def _operand_reads(
    problem: Problem, kernel: KernelModel, tiling: Tiling, side: Side, workers: int
) -> Transfer:
    layout = problem.operand(side)
    cuts = [(1, 1, 1)] * (len(problem.shape) - 1) + [(problem.depth, problem.depth, tiling.depth)]
    one_step = tiling.step_depth >= problem.depth
    repeats, in_a_row, constant = 1, 1, one_step
    for axis in reversed(tiling.axis_order):
        patches = ceil_div(problem.shape[axis], tiling.patch[axis])
        if problem.spans(side, axis):
            cuts[min(axis, len(cuts) - 2)] = problem.shape[axis], tiling.patch[axis], tiling.pad[axis]
            constant &= patches == 1
        elif constant:  # consecutive patches share these pads, once for each worker
            in_a_row *= patches
        else:
            repeats *= patches
    across = ceil_div(problem.shape[-1], tiling.patch[-1])
    reads, packs = problem.structure.passes(repeats * min(in_a_row, workers), across, workers, one_step)
    read = _one_pass(layout, cuts)
    handled = kernel.sent_itemsize if isinstance(kernel, DeviceModel) else kernel.packed_itemsize
    packing = math.prod(layout.shape) * handled / kernel.pack_rate * (side is not kernel.streamed)
    return Transfer(
        reads * read.tasks, reads * read.nbytes, reads * read.seconds + packs * packing, reads * read.waiting
    )


def result_writes(problem: Problem, out: Layout, tiling: Tiling) -> Transfer:
    """The combines, were no patch cut along K."""
    moved = _one_pass(out, _combine_cuts(problem, out, tiling))
    return replace(moved, seconds=moved.seconds + (tiling.splits - 1) * moved.nbytes * _ADD_SECONDS)


def addend_reads(problem: Problem, out: Layout, tiling: Tiling) -> Transfer:
    """Of C, by the combines. They are no tasks of their own."""
    if not problem.c:
        return Transfer(0, 0, 0, 0)
    return replace(_one_pass(problem.c, _combine_cuts(problem, out, tiling)), tasks=0)


def _combine_cuts(problem: Problem, out: Layout, tiling: Tiling) -> list[tuple[int, int, int]]:
    return list(zip(problem.shape, tiling.patch, tiling.combine_extent(out.unit), strict=True))


def _one_pass(layout: Layout, cuts: list[tuple[int, int, int]]) -> Transfer:
    """One pass over an array, each axis cut as (length, patch, piece of a patch)."""
    tasks, units = 1, 1.0
    for axis, ((length, patch, piece), unit) in enumerate(zip(cuts, layout.unit, strict=True)):
        count, patches = pieces(length, patch, piece), ceil_div(length, patch)
        # A cut inside a chunk has it read twice. In a patch that starts inside one, nearly all cuts are.
        aligned, common = 1 + (length - 1) // math.lcm(patch, unit), math.lcm(piece, unit)
        on_edges = aligned + (pieces(length, patch, common) - patches) * aligned / patches
        tasks *= count
        units *= ceil_div(length, unit) + count - (1 if axis in layout.skewed else on_edges)
    nbytes = _bytes_once(layout) if layout.exact else units * layout.unit_bytes
    requests = max(tasks, units / layout.units_per_request)
    return Transfer(
        tasks, nbytes, nbytes * layout.byte_seconds + units * layout.unit_seconds, requests * layout.latency
    )
