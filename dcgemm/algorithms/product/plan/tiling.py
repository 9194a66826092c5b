"""How a product is cut up.

The output is cut into patches. A patch stays on one worker while K streams past in steps. In each step,
pads prepare the patch's slices of A and B, and one product per block and split adds to a partial sum.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from dcgemm.algorithms.product.problem import Problem
from dcgemm.backends.model import KernelModel, Side
from dcgemm.core.region import Region, Shape, ceil_div, cell_of, cells, round_up, whole


@dataclass(frozen=True)
class Tiling:
    """Extents along (*batch, M, N), each counted from the corner of the one above, and along K."""

    patch: Shape  # whole write units, so that each has one writer
    pad: Shape  # whole input chunks, so that a step decodes each once
    block: Shape  # whole tiles, except at the edge of a pad
    depth: int  # K per pad and product
    splits: int  # ranges of K that a step sums side by side
    grain: int  # a patch may pass to another worker at any multiple of this along K
    kept: Side  # the operand that consecutive patches share
    readers: int  # pads that may run at once on a worker
    writers: int  # combines, likewise

    @property
    def step_depth(self) -> int:
        return self.depth * self.splits

    @property
    def axis_order(self) -> tuple[int, ...]:
        """The axes along which patches advance, slowest first."""
        *batch, m, n = range(len(self.patch))
        return (*batch, n, m) if self.kept is Side.B else (*batch, m, n)

    def patches(self, shape: Shape) -> Iterator[Region]:
        order = self.axis_order  # its own inverse
        for patch in cells(whole([shape[axis] for axis in order]), [self.patch[axis] for axis in order]):
            yield tuple(patch[axis] for axis in order)

    def blocks_along(self, axis: int, span: range, length: int) -> Iterator[tuple[range, range]]:
        """Yield (pad, block) for each block that touches `span`, which is all or part of a patch's side.

        A resumed part keeps the patch's blocks, since on a GPU the bits depend on a block's shape.
        """
        [side] = cell_of((span,), self.patch[axis:][:1], (length,))
        pairs = (
            (pad, block) for pad in divide(side, self.pad[axis]) for block in divide(pad, self.block[axis])
        )
        return ((pad, block) for pad, block in pairs if block.start < span.stop and span.start < block.stop)

    def combine_extent(self, unit: Shape) -> Shape:
        """What one combine writes: the write units that about one block covers."""
        return tuple(
            min(max(round(b / u), 1) * u, p) for b, u, p in zip(self.block, unit, self.patch, strict=True)
        )


def divide(span: range, extent: int) -> Iterator[range]:
    """Cut a span into parts of `extent`, counted from its start."""
    return (span[start : start + extent] for start in range(0, len(span), extent))


@functools.lru_cache(4096)
def pieces(length: int, *extents: int) -> int:
    """How many pieces result from dividing by each extent in turn."""
    if not extents or not length:
        return int(length > 0)
    full, rest = divmod(length, extents[0])
    return full * pieces(extents[0], *extents[1:]) + pieces(rest, *extents[1:])


def count(problem: Problem, *extents: Shape) -> int:
    """How many patches or blocks take work, once the result has been divided by each of these in turn."""
    *batch, down, across = map(pieces, problem.shape, *extents)
    return math.prod(batch) * problem.structure.count(down, across)


@functools.lru_cache(4096)
def padded(length: int, *extents: int) -> int:
    """The length after dividing by each extent but the last, and padding to a multiple of that."""
    if len(extents) == 1:
        return round_up(length, extents[0])
    full, rest = divmod(length, extents[0])
    return full * padded(extents[0], *extents[1:]) + padded(rest, *extents[1:])


def subdivide(
    problem: Problem, kernel: KernelModel, patch: Shape, blocks: int, aligned: Side
) -> tuple[Shape, Shape]:
    """The pad and block that cut a patch into about `blocks` blocks.

    Batches are shared out first, since that repeats nothing. Along them, pads follow the chunks of `aligned`.
    """
    *batch, m, n = patch
    parts = []
    for extent in batch:
        parts.append(min(extent, blocks))
        blocks = ceil_div(blocks, parts[-1])
    tile = problem.structure.granule(kernel.tile)
    if kernel.streamed is None:
        down = max(1, min(round(math.sqrt(blocks * m / n)), blocks, ceil_div(m, tile[0])))
        parts += [down, problem.structure.columns(down, ceil_div(blocks, down))]
    else:
        parts += [blocks if side is kernel.streamed else 1 for side in Side]
        aligned = kernel.streamed

    pad, block = [], []
    for axis, (extent, count, granule) in enumerate(
        zip(patch, parts, (*[1] * len(batch), *tile), strict=True)
    ):
        side = aligned if problem.spans(aligned, axis) else Side(1 - aligned)
        unit = problem.read_unit(side, axis)
        wanted = ceil_div(extent, count)
        pad.append(min(round_up(wanted, unit if unit > 1 else granule), extent))
        block.append(round_up(ceil_div(pad[-1], max(1, round(pad[-1] / wanted))), granule))
    return tuple(pad), tuple(block if kernel.streamed is None else pad)  # then a block is what is read
