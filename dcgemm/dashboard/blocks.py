"""The map of a job's output, in a bounded number of cells."""

import bisect
import itertools
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from enum import IntEnum
from typing import Any

import numpy as np

from dcgemm.algorithms.product.plan.assignment import Share
from dcgemm.algorithms.product.plan.planner import ProductPlan
from dcgemm.algorithms.product.plan.tiling import divide, pieces
from dcgemm.algorithms.product.problem import Problem
from dcgemm.core.diagonal import on_diagonal, transposed
from dcgemm.core.region import Region, Shape, ceil_div, cut, intersect, whole
from dcgemm.runtime.plan import Plan

MOST_CELLS = 4096
_ALL = 1 - 1e-6


class State(IntEnum):
    WAITING = 0
    COMPUTING = 1
    PARTLY_STORED = 2
    STORED = 3
    RESUMED = 4


class BlockMap:
    """A cell is a block, or an even share of the output if there are too many of those.

    An operation that is no product works on plain regions, and its passes over them stand for K.
    """

    def __init__(self, edges: list[list[int]], depth: int, problem: Problem | None = None) -> None:
        self._edges, self._depth, self._problem = edges, depth, problem
        # Each layer holds fractions of a cell's work.
        shape = [len(along) - 1 for along in edges]
        self._resumed, self._stored, self._summed, self._taken = np.zeros((4, *shape))
        self._worker = np.zeros(shape, int)
        self._in_hand: dict[Share, Counter[Region]] = {}  # the flops that each block has had

    def resume(self, share: float, kept: Mapping[Region, Sequence[range]]) -> None:
        if share == 1:
            self._resumed[...] = 1
            return
        for unit, spans in kept.items():
            for cell, covered in self._cells(unit):
                self._resumed[cell] += covered * sum(map(self._part_of_k, spans))

    def take(self, work: Hashable, worker: int) -> None:
        if share := self._share(work):
            self._in_hand[share] = Counter()
            for cell, covered in self._mirrored_cells(share.patch):
                self._taken[cell] += covered
                self._worker[cell] = worker

    def advance(self, work: Hashable, block: Region | None, flops: int) -> None:
        if isinstance(work, Share) and flops:
            block = intersect(block or work.patch, work.patch)
            self._in_hand[work][block] += flops
            self._sum(block, flops)

    def release(self, work: Hashable, stored: bool) -> None:
        if share := self._share(work):
            for block, flops in self._in_hand.pop(share).items():
                self._sum(block, -flops)
            for cell, covered in self._mirrored_cells(share.patch):
                self._taken[cell] -= covered
                self._stored[cell] += covered * self._part_of_k(share.depth) * stored

    def to_dict(self) -> dict[str, Any]:
        stored = self._resumed + self._stored
        states = {
            State.RESUMED: self._resumed > _ALL,
            State.STORED: stored > _ALL,
            State.COMPUTING: self._taken > 1e-12,
            State.PARTLY_STORED: stored > 0,
        }
        return {
            "edges": self._edges,
            "state": np.select(list(states.values()), list(states)).ravel().tolist(),
            "percent": np.rint(100 * (stored + self._summed).clip(0, 1)).astype(int).ravel().tolist(),
            "worker": self._worker.ravel().tolist(),
        }

    def _share(self, work: Hashable) -> Share | None:
        if not self._problem and isinstance(work, tuple) and [*map(type, work)] == [range] * len(self._edges):
            return Share(work, range(1))
        return work if isinstance(work, Share) else None

    def _sum(self, block: Region, flops: int) -> None:
        problem = self._problem
        assert problem
        part = flops / problem.flops * problem.computed(whole(problem.shape)) / problem.computed(block)
        for cell, covered in self._mirrored_cells(block):
            self._summed[cell] += covered * part

    def _part_of_k(self, span: range) -> float:
        return len(span) / self._depth if self._depth else 1

    def _mirrored_cells(self, region: Region) -> Iterator[tuple[Shape, float]]:
        yield from self._cells(region)
        if self._problem and self._problem.hermitian and not on_diagonal(region):
            yield from self._cells(transposed(region))

    def _cells(self, region: Region) -> Iterator[tuple[Shape, float]]:
        """Those that a region touches, and how much of each it covers."""
        for along in itertools.product(*map(_overlaps, region, self._edges)):
            cell, covered = zip(*along, strict=True)
            yield cell, math.prod(covered)


def _overlaps(span: range, edges: list[int]) -> Iterator[tuple[int, float]]:
    for at in range(bisect.bisect(edges, span.start) - 1, bisect.bisect_left(edges, span.stop)):
        start, stop = edges[at : at + 2]
        yield at, (min(stop, span.stop) - max(start, span.start)) / (stop - start)


def map_of(plan: Plan) -> BlockMap | None:
    if isinstance(plan, ProductPlan):
        shape, tiling = plan.problem.shape, plan.tiling

        def blocks(axis: int) -> Iterator[range]:
            for side in divide(range(shape[axis]), tiling.patch[axis]):
                yield from (block for _, block in tiling.blocks_along(axis, side, shape[axis]))

        counts = map(pieces, shape, tiling.patch, tiling.pad, tiling.block)
        return BlockMap(_edges(shape, list(counts), blocks), plan.problem.depth, plan.problem)
    figures = plan.to_dict()
    shape, block = figures.get("shape", ()), figures.get("block", ())
    if not (shape and all(shape) and len(shape) == len(block)):
        return None
    edges = _edges(
        shape, list(map(ceil_div, shape, block)), lambda axis: cut(range(shape[axis]), block[axis])
    )
    return BlockMap(edges, figures.get("passes", 1))


def _edges(shape: Shape, counts: list[int], blocks: Callable[[int], Iterator[range]]) -> list[list[int]]:
    """Along each axis, which has so many blocks."""
    cells = list(counts)
    while math.prod(cells) > MOST_CELLS:
        longest = cells.index(max(cells))
        cells[longest] = ceil_div(cells[longest], 2)
    return [
        [0, *(block.stop for block in blocks(axis))]
        if n == count
        else [length * i // n for i in range(n + 1)]
        for axis, (length, n, count) in enumerate(zip(shape, cells, counts, strict=True))
    ]
