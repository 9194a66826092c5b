"""The most memory that a tiling takes on one worker."""

import math

from dcgemm.algorithms.product.plan.tiling import Tiling, padded, pieces
from dcgemm.algorithms.product.problem import Problem
from dcgemm.algorithms.product.sums import WIDE_STRIP_BYTES
from dcgemm.backends.model import DeviceModel, KernelModel, Side
from dcgemm.core.layout import Layout
from dcgemm.core.region import shape_of, whole
from dcgemm.core.resources import Resources
from dcgemm.runtime.memory import Footprint

STEPS_IN_FLIGHT = 2
MOST_STEPS = 128  # behind a partial sum: a scheduler remembers every task that led to it
PRODUCTS_QUEUED = 2  # on a GPU, so that it need not wait for Python between them
PARTIALS_HELD = 4  # per patch: one being written, two being folded, and their sum

_TASK_RECORD = 4 << 10
DEVICE_PAGE = 2 << 20  # to which a GPU rounds each allocation


def chains(tiling: Tiling) -> int:
    """The partial sums of a full patch, which is also its number of products per step."""
    return tiling.splits * math.prod(map(pieces, tiling.patch, tiling.pad, tiling.block))


def footprint(
    problem: Problem, out: Layout, kernel: KernelModel, resources: Resources, tiling: Tiling, share_steps: int
) -> Footprint:
    on_device = isinstance(kernel, DeviceModel)
    patch, at_once = tiling.patch, PRODUCTS_QUEUED if on_device else max(resources.slots)
    cut_along_k = share_steps * tiling.step_depth < problem.depth
    combined = math.prod(tiling.combine_extent(out.unit))
    writer = out.scratch + (kernel.scratch if on_device else kernel.finishing)
    writer += WIDE_STRIP_BYTES if problem.sum_type else 0
    if problem.c:
        writer += combined * problem.c.itemsize + problem.c.scratch
    scratch = tiling.writers * writer

    finishing = problem.epilogue.memory(problem, out, kernel, tiling)
    window, patch_bytes = finishing.held + finishing.pads, finishing.result
    scratch += finishing.held * on_device
    if resources.remote:  # what is in the caller's memory travels whole, and is copied once on the way
        window += 2 * patch_bytes * out.resident
        window += 2 * math.prod(patch) * problem.c.itemsize if problem.c and problem.c.resident else 0
    elif out.resident and cut_along_k:
        scratch += PARTIALS_HELD * patch_bytes
    if not problem.depth:
        return Footprint(window, 0, scratch)

    one_step = tiling.step_depth >= problem.depth
    along = list(map(pieces, problem.shape, patch))
    tiles = map(padded, patch[-2:], tiling.pad[-2:], kernel.tile)
    rounded = whole((*patch[:-2], *tiles))
    shared = problem.structure.shares_pads(0, 0)
    for side in Side:
        layout, shape = problem.operand(side), (*shape_of(problem.feeding(side, rounded)), tiling.depth)
        twin = side is Side.B and shared and along[-1] == 1
        step = kernel.twin_bytes(shape) if twin else kernel.packed_bytes(side, shape)
        if layout.resident and resources.remote:
            step += 2 * math.prod(shape) * layout.itemsize
        constant = one_step and all(n == 1 for axis, n in enumerate(along) if problem.spans(side, axis))
        # Products go row by row, so the next step's pads of A can take the place of finished ones.
        by_rows = side is Side.A and not (one_step or shared) and tiling.pad[:-2] == patch[:-2]
        ahead = 0 if constant else (STEPS_IN_FLIGHT - 1) * (tiling.pad[-2] / patch[-2] if by_rows else 1)
        window += math.ceil(step * tiling.splits * (1 + ahead))

    sums, block = kernel.sum_bytes(shape_of(rounded)) * tiling.splits, kernel.sum_bytes(tiling.block)
    if one_step and not finishing.keeps_sums:
        sums = 0
    window += sums
    if math.prod(along) > 1 or cut_along_k:  # the next patch starts while this one is written
        window += sums if one_step else min(sums, (at_once + tiling.writers) * block)
    running = 0 if one_step else min(sums, at_once * block)
    running += at_once * kernel.working_bytes(tuple(map(min, tiling.block, patch)), tiling.depth)
    reader = (
        max(problem.operand(side).scratch for side in Side if side is not kernel.streamed) + kernel.scratch
    )
    if kernel.streamed is not None:
        scratch += at_once * (problem.operand(kernel.streamed).scratch + kernel.scratch)
    tasks = 3 * chains(tiling) * min(share_steps * finishing.strips, MOST_STEPS)
    records = 0 if resources.remote else tasks * _TASK_RECORD
    scratch += tiling.readers * reader + records
    if not on_device:
        return Footprint(window, running, scratch)
    # The window is one account, so blocks that travel to or from the caller could fill it on the host.
    travels = resources.remote and any(x and x.resident for x in (problem.a, problem.b, problem.c, out))
    pages = _buffers_held(problem, tiling) * DEVICE_PAGE
    return Footprint(window, running, scratch + window * travels, window + running + pages)


def _buffers_held(problem: Problem, tiling: Tiling) -> int:
    """At most. A pad may take three."""
    along = list(map(pieces, tiling.patch, tiling.pad))
    pads = sum(math.prod(n for axis, n in enumerate(along) if problem.spans(side, axis)) for side in Side)
    return STEPS_IN_FLIGHT * (3 * pads + chains(tiling)) + 3 * PRODUCTS_QUEUED
