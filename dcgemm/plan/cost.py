"""The cost model: what a tiling reads, how many tasks it takes, and how long. See docs/planning.md.

All in closed form, so that the time to plan does not depend on the size of the problem.
The rates are nominal, never measured: the same call must give the same plan, and so the same bits.
"""

import math
from dataclasses import dataclass

from dcgemm.plan.memory import STEPS_IN_FLIGHT, chains
from dcgemm.plan.tiling import Tiling, padded, pieces
from dcgemm.spec.arrays import flops_per_term
from dcgemm.spec.problem import Layout, Problem
from dcgemm.spec.region import ceil_div
from dcgemm.spec.resources import Fleet, KernelModel, Side

_TASK_SECONDS = 4e-3  # of a worker's cores
_SCHEDULER_SECONDS = 2.1e-3  # per task, one at a time for the whole cluster
_HOP_SECONDS = 8e-3  # from the end of a task to the start of one that waited for it
_STREAM_RATE = 16e9  # bytes per second that a product fetches from memory beside its arithmetic
_FRESH_RATE = 3e9  # bytes per second of memory touched for the first time

_MOST_STEPS = 512  # per share: the scheduler remembers every task behind a partial sum
_LEAST_SHARE_SECONDS = 2.0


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

    def __add__(self, other: "Transfer") -> "Transfer":
        return Transfer(
            self.tasks + other.tasks,
            self.nbytes + other.nbytes,
            self.seconds + other.seconds,
            self.waiting + other.waiting,
        )


@dataclass(frozen=True)
class Cost:
    tasks: int
    blocks: int
    bytes_read: int
    bytes_written: int
    work: float  # seconds of cores, in all
    steady: float  # seconds, were the steps shared out evenly
    tail: float  # the uneven end of the last wave
    ramp: float  # to fill and drain the pipeline
    share_steps: int  # most steps before a partial sum is stored

    def seconds(self, imbalance: float | None = None) -> float:
        """`imbalance` is the last worker's time over the mean, if it is known better than `tail` guesses."""
        working = self.steady + self.tail if imbalance is None else self.steady * imbalance
        return _smooth_max(working, self.tasks * _SCHEDULER_SECONDS) + self.ramp


def least_read(problem: Problem, memory: int) -> int:
    """In bytes: the inputs once, or 2·M·N·K/√S elements for a budget of S elements if that is more."""
    factors = (problem.a, problem.b) if problem.flops else ()
    once = sum(math.prod(x.shape) * x.itemsize for x in (*factors, problem.c) if x)
    elements = 2 * math.prod(problem.shape) * problem.depth / math.sqrt(memory / problem.dtype.itemsize)
    return max(once, round(elements * min(problem.a.itemsize, problem.b.itemsize)))


def share_steps(problem: Problem, out: Layout, kernel: KernelModel, fleet: Fleet, tiling: Tiling) -> int:
    """How far along K a patch goes before its sum is stored: soon, if storing costs next to nothing."""
    *batch, m, n = tiling.patch
    term_seconds = flops_per_term(problem.dtype) / kernel.flop_rate
    depth = max(
        200 * out.byte_seconds * problem.dtype.itemsize / term_seconds,  # 1% of the arithmetic
        16 * m * n / (m + n),  # an eighth of the operands' traffic
        _LEAST_SHARE_SECONDS * max(fleet.slots) / (term_seconds * math.prod(batch) * m * n),
    )
    wanted = math.inf if out.resident and not fleet.remote else depth / tiling.step_depth
    steps = max(1, ceil_div(problem.depth, tiling.step_depth))
    shares = max(int(steps / max(wanted, 1)), ceil_div(steps, _MOST_STEPS))
    return ceil_div(steps, shares)


def cost(
    problem: Problem, out: Layout, kernel: KernelModel, fleet: Fleet, tiling: Tiling, buffers: int
) -> Cost:
    shape, slots = problem.shape, max(fleet.slots)
    workers = sum(fleet.slots) / slots
    patches = math.prod(map(pieces, shape, tiling.patch))
    blocks = math.prod(map(pieces, shape, tiling.patch, tiling.pad, tiling.block))
    steps = max(1, ceil_div(problem.depth, tiling.step_depth))
    longest = share_steps(problem, out, kernel, fleet, tiling)

    grains = max(1, ceil_div(problem.depth, tiling.grain))
    shares = min(patches * ceil_div(steps, longest) + len(fleet.slots) - 1, patches * grains)
    partials = 0 if shares == patches else min(shares, 2 * (shares - patches))
    # A partial sum is written, then read by the fold that writes the result.
    results = _written(problem, out, tiling)
    rounds = 1 + (shares - patches + min(partials, patches)) / patches
    combines = Transfer(
        results.tasks * rounds,
        results.nbytes,
        results.seconds * (rounds + partials / patches / 2),
        results.waiting * (rounds + partials / patches),
    )
    bytes_read = 0.0
    if problem.c:
        addend = _read(problem.c, _combine_cuts(problem, out, tiling))
        combines += Transfer(0, 0, addend.seconds, addend.waiting)
        bytes_read += addend.nbytes
    if not problem.depth:
        lanes = min(tiling.writers, STEPS_IN_FLIGHT * results.tasks / patches) * min(workers, patches)
        seconds = combines.tasks * (combines.task_seconds + _HOP_SECONDS) / lanes
        counts = round(combines.tasks), blocks, round(bytes_read), round(results.nbytes)
        return Cost(*counts, combines.seconds, seconds, 0, _HOP_SECONDS, 1)

    a, b = (_padded(problem, kernel, tiling, side, len(fleet.slots)) for side in Side)
    pads = a + b
    products = blocks * ceil_div(problem.depth, tiling.depth)
    if grains > steps:  # a cut inside a step makes two of it
        products += (len(fleet.slots) - 1) * blocks // patches
    arithmetic = _product_seconds(problem, kernel, tiling)
    tasks = pads.tasks + products + combines.tasks
    work = arithmetic + pads.seconds + combines.seconds

    # A step takes as long as the slowest thing that it needs.
    all_steps, product = patches * steps, arithmetic / products
    one_pad = max(a.task_seconds, b.task_seconds)
    reading = pads.task_seconds * pads.tasks / all_steps / tiling.readers
    writing = combines.task_seconds * combines.tasks / all_steps / tiling.writers
    passage = max(one_pad, reading) + product + 3 * _HOP_SECONDS + max(combines.task_seconds / steps, writing)
    step = _smooth_max(
        (work + tasks * _TASK_SECONDS) / all_steps / slots,
        passage / STEPS_IN_FLIGHT,
        reading,
        writing,
        product + _HOP_SECONDS if steps > 1 else 0,
        # With no product to spare, a slot waits for the scheduler after each.
        (product + _HOP_SECONDS) * chains(tiling) / slots if steps > 1 and chains(tiling) <= slots else 0,
    )
    # The first products wait for their pads, the last ends alone, and its combines follow it.
    first_pads = min(2 * math.sqrt(slots), pads.tasks / min(workers, all_steps))
    last_combines = min(slots / 2, results.tasks / patches)
    ramp = _idle(pads, first_pads, tiling.readers, slots) + _idle(
        combines, last_combines, tiling.writers, slots
    )
    ramp += product * (1 - 1 / slots) / 2 + 4 * _HOP_SECONDS + buffers / _FRESH_RATE / slots
    if partials:  # the last fold reads its partial sums one after another
        ramp += results.task_seconds * min(shares / patches, workers + 1) / 2 + 3 * _HOP_SECONDS
    # Workers finish within a grain of each other, unless there are too few grains to go round.
    grain = step * steps / grains
    tail = 0.0 if len(fleet.slots) == 1 else grain * max(0.75, 1 - patches * grains / workers)
    counts = round(tasks), blocks, round(bytes_read + pads.nbytes), round(results.nbytes)
    return Cost(*counts, work, step * all_steps / workers, tail, ramp, longest)


def _idle(transfer: Transfer, count: float, porters: int, slots: int) -> float:
    """The seconds lost while nothing runs but `count` tasks of a transfer."""
    busy, waiting = transfer.seconds / transfer.tasks, transfer.waiting / transfer.tasks
    rounds = max(1, count / min(porters, slots))
    return busy * (rounds - count / slots) + waiting * max(1, count / porters)


def _smooth_max(*limits: float) -> float:
    """Limits that come close to each other both bite, at times. It also gives the search a slope."""
    return float(sum(limit**8 for limit in limits) ** (1 / 8))


def _product_seconds(problem: Problem, kernel: KernelModel, tiling: Tiling) -> float:
    batch, cuts = math.prod(problem.shape[:-2]), (problem.shape[-2:], tiling.patch[-2:], tiling.pad[-2:])
    m, n = map(padded, *cuts, kernel.tile)
    down, across = map(pieces, *cuts, tiling.block[-2:])
    fetched = (m * across + n * down) * problem.depth + 2 * m * n * ceil_div(problem.depth, tiling.depth)
    arithmetic = flops_per_term(problem.dtype) * m * n * problem.depth / kernel.flop_rate
    return batch * (arithmetic + fetched * kernel.itemsize / _STREAM_RATE)


def _padded(problem: Problem, kernel: KernelModel, tiling: Tiling, side: Side, workers: int) -> Transfer:
    """The pads of one operand."""
    layout = problem.operand(side)
    cuts = [(1, 1, 1)] * (len(problem.shape) - 1) + [(problem.depth, problem.depth, tiling.depth)]
    repeats, in_a_row, constant = 1, 1, tiling.step_depth >= problem.depth
    for axis in reversed(tiling.axis_order):
        patches = ceil_div(problem.shape[axis], tiling.patch[axis])
        if problem.spans(side, axis):
            cuts[min(axis, len(cuts) - 2)] = problem.shape[axis], tiling.patch[axis], tiling.pad[axis]
            constant &= patches == 1
        elif constant:  # consecutive patches share these pads, once for each worker
            in_a_row *= patches
        else:
            repeats *= patches
    repeats *= min(in_a_row, workers)
    read = _read(layout, cuts)
    packing = math.prod(layout.shape) * kernel.itemsize / kernel.pack_rate
    return Transfer(*(repeats * x for x in (read.tasks, read.nbytes, read.seconds + packing, read.waiting)))


def _combine_cuts(problem: Problem, out: Layout, tiling: Tiling) -> list[tuple[int, int, int]]:
    return list(zip(problem.shape, tiling.patch, tiling.combine_extent(out.unit), strict=True))


def _written(problem: Problem, out: Layout, tiling: Tiling) -> Transfer:
    moved = _read(out, _combine_cuts(problem, out, tiling))
    extra_splits = (tiling.splits - 1) * moved.nbytes * 4 / _STREAM_RATE
    return Transfer(moved.tasks, moved.nbytes, moved.seconds + extra_splits, moved.waiting)


def _read(layout: Layout, cuts: list[tuple[int, int, int]]) -> Transfer:
    """One pass over an array, each axis cut as (length, patch, piece of a patch)."""
    tasks, units = 1, 1.0
    for (length, patch, piece), unit in zip(cuts, layout.unit, strict=True):
        count, patches = pieces(length, patch, piece), ceil_div(length, patch)
        # A cut inside a chunk has it read twice. In a patch that starts inside one, nearly all cuts are.
        aligned, common = 1 + (length - 1) // math.lcm(patch, unit), math.lcm(piece, unit)
        on_edges = aligned + (pieces(length, patch, common) - patches) * aligned / patches
        tasks *= count
        units *= ceil_div(length, unit) + count - on_edges
    nbytes = layout.itemsize * (math.prod(layout.shape) if layout.exact else units * math.prod(layout.unit))
    requests = max(tasks, units / layout.units_per_request)
    return Transfer(
        tasks, nbytes, nbytes * layout.byte_seconds + units * layout.unit_seconds, requests * layout.latency
    )
