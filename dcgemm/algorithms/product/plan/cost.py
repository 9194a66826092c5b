"""The cost model: how many tasks a tiling takes, and how long. See docs/planning.md.

All in closed form, so that the time to plan does not depend on the size of the problem.
The rates are nominal: the same call must give the same plan, and so the same bits. Only the estimate of the
chosen plan's time is fitted to the machine.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from dcgemm.algorithms.product.plan.memory import MOST_STEPS, STEPS_IN_FLIGHT, chains
from dcgemm.algorithms.product.plan.tiling import Tiling, count, padded, pieces
from dcgemm.algorithms.product.plan.traffic import Transfer, addend_reads, factor_reads, result_writes
from dcgemm.algorithms.product.problem import Problem
from dcgemm.backends.model import DeviceModel, KernelModel
from dcgemm.core.layout import Layout
from dcgemm.core.region import ceil_div, round_up
from dcgemm.core.resources import Resources


class Overheads(NamedTuple):
    """What it costs to run a task, in seconds."""

    task: float  # of a worker's cores
    serial: float  # of the scheduler, or of the GIL: one task at a time for all workers
    hop: float  # from the end of a task to the start of one that waited for it
    beside_device: float  # one at a time on a worker with a GPU, where readers and writers contend
    contention: float  # of each of the worker's other cores, which wait for the GIL


_ON_DASK = Overheads(4e-3, 2.1e-3, 8e-3, 10e-3, 0)
_ON_THREADS = Overheads(0.4e-3, 0.3e-3, 0.5e-3, 1.5e-3, 0.25e-3)
_STREAM_RATE = 16e9  # bytes per second that a product fetches from memory beside its arithmetic

_LEAST_SHARE_SECONDS = 2.0


@dataclass(frozen=True)
class Cost:
    share_steps: int = 1  # most steps before a partial sum is stored
    shares: int = 0  # before the last wave is cut
    blocks: int = 0
    tasks: int = 0
    bytes_read: int = 0
    bytes_written: int = 0
    work: float = 0  # seconds of slots, in all
    steady: float = 0  # seconds, were the steps shared out evenly
    tail: float = 0  # the uneven end of the last wave
    ramp: float = 0  # to fill and drain the pipeline
    serial: float = 0  # to schedule all the tasks
    arithmetic: float = 0  # the part of `work` that the cores' speed decides

    def at_speed(self, speed: float) -> "Cost":
        """Give the cost on cores that are so many times as fast as the nominal ones."""
        factor = 1 + self.arithmetic * (1 / speed - 1) / (self.work or 1)
        return replace(self, work=factor * self.work, steady=factor * self.steady, tail=factor * self.tail)

    def seconds(self, imbalance: float | None = None) -> float:
        """`imbalance` is the last worker's time over the mean, if it is known better than `tail` guesses."""
        working = self.steady + self.tail if imbalance is None else self.steady * imbalance
        return _smooth_max(working, self.serial) + self.ramp


def overheads_on(resources: Resources) -> Overheads:
    return _ON_THREADS if resources.threads else _ON_DASK


def worker_rate(kernel: KernelModel, resources: Resources) -> float:
    """Flops per second, on the largest."""
    return kernel.flop_rate * (1 if isinstance(kernel, DeviceModel) else max(resources.slots))


def share_steps(
    problem: Problem, out: Layout, kernel: KernelModel, resources: Resources, tiling: Tiling
) -> int:
    """How far along K a patch goes before its sum is stored: soon, if storing costs next to nothing."""
    steps = max(1, ceil_div(problem.depth, tiling.step_depth))
    if not problem.epilogue.cuts_depth:
        return steps
    *batch, m, n = tiling.patch
    term_seconds = problem.step_flops * max(resources.slots) / worker_rate(kernel, resources)
    depth = max(
        200 * out.byte_seconds * problem.dtype.itemsize / term_seconds,  # 1% of the arithmetic
        16 * m * n / (m + n),  # an eighth of the operands' traffic
        _LEAST_SHARE_SECONDS * max(resources.slots) / (term_seconds * math.prod(batch) * m * n),
    )
    wanted = math.inf if out.resident and not resources.remote else depth / tiling.step_depth
    shares = max(int(steps / max(wanted, 1)), ceil_div(steps, MOST_STEPS))
    return ceil_div(steps, shares)


def cost(
    problem: Problem, out: Layout, kernel: KernelModel, resources: Resources, tiling: Tiling, memory: int
) -> Cost:
    slots, handovers = max(resources.slots), len(resources.slots) - 1
    workers, overheads = sum(resources.slots) / slots, overheads_on(resources)
    hop = overheads.hop
    patches = count(problem, tiling.patch)
    blocks = count(problem, tiling.patch, tiling.pad, tiling.block)
    steps, grains = (max(1, ceil_div(problem.depth, length)) for length in (tiling.step_depth, tiling.grain))
    longest = share_steps(problem, out, kernel, resources, tiling)
    shares = patches * ceil_div(steps, longest)
    cuts = (min(shares + handovers, patches * grains) - patches) / patches  # along K, per patch

    results, addend = result_writes(problem, out, tiling), addend_reads(problem, out, tiling)
    if isinstance(kernel, DeviceModel):  # they are staged on their way out, as pads are on their way in
        results = replace(results, seconds=results.seconds + results.nbytes / kernel.pack_rate)
    combines = _with_partial_sums(results, cuts) + addend
    if not problem.depth:
        lanes = min(tiling.writers, STEPS_IN_FLIGHT * results.tasks / patches) * min(workers, patches)
        counts = round(combines.tasks), round(addend.nbytes), round(results.nbytes)
        steady = combines.tasks * (combines.task_seconds + hop) / lanes
        return Cost(
            longest,
            shares,
            blocks,
            *counts,
            combines.seconds,
            steady,
            0,
            hop,
            combines.tasks * overheads.serial,
        )

    reads = factor_reads(problem, kernel, tiling, len(resources.slots))
    streamed = Transfer(0, 0, 0, 0) if kernel.streamed is None else reads.pop(kernel.streamed)
    pads, longest_pad = sum(reads[1:], reads[0]), max(read.task_seconds for read in reads)
    products = blocks * ceil_div(problem.depth, tiling.depth)
    if grains > steps:  # a cut inside a step makes two of it
        products += handovers * blocks // patches
    load = _Load(
        pads, longest_pad, products, streamed.seconds, combines, results.tasks, patches, steps, overheads
    )
    if isinstance(kernel, DeviceModel):
        work, step, ramp = _pace_on_device(problem, kernel, tiling, load, slots, workers)
    else:
        work, step, ramp = _pace_on_cores(problem, kernel, tiling, load, slots, workers)
    ramp += memory / problem.epilogue.fresh_rate / slots
    if cuts:  # the last fold reads its partial sums one after another
        ramp += results.task_seconds * (1 + min(cuts, workers)) / 2 + 3 * hop

    # Workers finish within a grain of each other, unless there are too few grains to go round.
    tail = step * steps / grains * max(0.75, 1 - patches * grains / workers) if handovers else 0

    read, steady = round(pads.nbytes + streamed.nbytes + addend.nbytes), step * load.all_steps / workers
    counts = round(load.tasks), read, round(results.nbytes)
    arithmetic = 0 if isinstance(kernel, DeviceModel) else _product_seconds(problem, kernel, tiling)
    seconds = work, steady, tail, ramp, load.tasks * overheads.serial, arithmetic
    return Cost(longest, shares, blocks, *counts, *seconds)


@dataclass(frozen=True)
class _Load:
    """All the tasks of a job."""

    pads: Transfer
    longest_pad: float  # seconds
    products: int
    streaming: float  # seconds for which they read
    combines: Transfer
    results: float  # those of the combines that write no partial sum
    patches: int
    steps: int  # of each patch
    overheads: Overheads

    @property
    def all_steps(self) -> int:
        return self.patches * self.steps

    @property
    def tasks(self) -> float:
        return self.pads.tasks + self.products + self.combines.tasks


class _Pace(NamedTuple):
    """In seconds."""

    work: float  # of slots, in all
    step: float  # as long as the slowest thing that it needs
    ramp: float


def _pace_on_cores(
    problem: Problem, kernel: KernelModel, tiling: Tiling, load: _Load, slots: int, workers: float
) -> _Pace:
    pads, combines = load.pads, load.combines
    arithmetic = _product_seconds(problem, kernel, tiling) + load.streaming
    hop, overhead = load.overheads.hop, load.overheads.task + (slots - 1) * load.overheads.contention
    work, product = arithmetic + pads.seconds + combines.seconds, arithmetic / load.products
    reading = pads.task_seconds * pads.tasks / load.all_steps / tiling.readers
    writing = combines.task_seconds * combines.tasks / load.all_steps / tiling.writers
    written = max(combines.task_seconds / load.steps, writing)
    passage = max(load.longest_pad, reading) + product + 3 * hop + written
    step = _smooth_max(
        (work + load.tasks * overhead) / load.all_steps / slots,
        passage / STEPS_IN_FLIGHT,
        reading,
        writing,
        product + hop if load.steps > 1 else 0,
        # With no product to spare, a slot waits for the scheduler after each.
        (product + hop) * chains(tiling) / slots if load.steps > 1 and chains(tiling) <= slots else 0,
    )
    # The first products wait for their pads, the last ends alone, and its combines follow it.
    first_pads = min(2 * math.sqrt(slots), pads.tasks / min(workers, load.all_steps))
    last_combines = min(slots / 2, load.results / load.patches)
    ramp = pads.idle(first_pads, tiling.readers, slots) + combines.idle(last_combines, tiling.writers, slots)
    return _Pace(work, step, ramp + product * (1 - 1 / slots) / 2 + 4 * hop)


def _pace_on_device(
    problem: Problem, kernel: DeviceModel, tiling: Tiling, load: _Load, cores: int, workers: float
) -> _Pace:
    pads, combines, block = load.pads, load.combines, tuple(map(min, tiling.block, tiling.patch))
    product, hop = kernel.product_seconds(block, tiling.depth), load.overheads.hop
    # Blocks at the edges are smaller, but may be no quicker: they fill the device less.
    in_full = problem.flops / (problem.step_flops * math.prod(block) * tiling.depth)
    elements = pads.nbytes / max(problem.a.itemsize, problem.b.itemsize)
    work = product * (in_full + load.products) / 2 + kernel.pad_seconds(elements, pads.tasks)
    computing = _smooth_max(work, load.tasks * load.overheads.beside_device) / load.all_steps

    def moving(tasks: Transfer, nbytes: float, contexts: int) -> float:
        """The seconds that one worker would take for them all."""
        crowded = replace(tasks, waiting=0).task_seconds / cores
        return max(tasks.tasks * max(tasks.task_seconds / contexts, crowded), nbytes / kernel.link_rate)

    # A step is read all at once, and a patch written all at once, behind the products of its last step.
    reading = moving(pads, elements * kernel.sent_itemsize, tiling.readers) / load.all_steps
    writing = moving(combines, combines.nbytes, tiling.writers) / load.patches
    read, written = max(load.longest_pad, reading), max(combines.task_seconds, writing)
    earlier = (
        1 - min(1, workers / load.patches)
    ) / load.steps  # patches per step, but for each worker's last
    passage = read + computing + 3 * hop + written * earlier
    step = _smooth_max(computing, reading + writing * earlier, passage / STEPS_IN_FLIGHT)
    stall = max(written - 2 * computing, 0) * earlier if load.steps > 1 else 0

    last = max(computing + combines.task_seconds, product + written)
    return _Pace(work, step + stall, max(read + last - step, 0) + 4 * hop)


def _with_partial_sums(results: Transfer, cuts: float) -> Transfer:
    """A patch that is cut along K writes a partial sum for each part, and a fold reads those back."""
    partials = cuts + min(cuts, 1)
    writes = 1 + cuts + min(partials, 1)
    seconds, waiting = results.seconds * (writes + partials / 2), results.waiting * (writes + partials)
    return Transfer(results.tasks * writes, results.nbytes, seconds, waiting)


def _smooth_max(*limits: float) -> float:
    """Limits that come close to each other both bite, at times. It also gives the search a slope."""
    return float(sum(limit**8 for limit in limits) ** (1 / 8))


def _product_seconds(problem: Problem, kernel: KernelModel, tiling: Tiling) -> float:
    batch, cuts = math.prod(problem.shape[:-2]), (problem.shape[-2:], tiling.patch[-2:], tiling.pad[-2:])
    m, n = map(padded, *cuts, kernel.tile)
    down, across = map(pieces, *cuts, tiling.block[-2:])
    fetched = (m * across + n * down) * problem.depth * kernel.packed_itemsize
    fetched += 2 * m * n * ceil_div(problem.depth, tiling.depth) * kernel.itemsize
    padding = 1.0
    if kernel.streamed is not None:  # each piece comes from the cache, but goes through its part of the sum
        padding, depth = _piece(problem.operand(kernel.streamed), tiling.depth, kernel.tile[kernel.streamed])
        fetched = 2 * m * n * ceil_div(problem.depth, depth) * kernel.itemsize
    arithmetic = padding * problem.step_flops * m * n * problem.depth / kernel.flop_rate
    summing = m * n * ceil_div(problem.depth, tiling.depth) * kernel.sum_seconds
    share = problem.structure.arithmetic_share(max(kernel.tile), n)
    return batch * share * (arithmetic + summing + fetched / _STREAM_RATE)


def _piece(layout: Layout, depth: int, tile: int) -> tuple[float, int]:
    """Give the factor by which a tile pads the rows of a streamed piece, and the piece's depth."""
    rows, steps = map(min, layout.unit[-2:], (layout.shape[-2], depth))
    if layout.exact:
        return 1, depth if layout.resident else steps
    return round_up(rows, tile) / rows, steps
