"""The map of a job's output, in a bounded number of cells."""

import bisect
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from enum import IntEnum
from typing import Any

import numpy as np

from dcgemm.core.region import Region, Shape, ceil_div, intersect, whole
from dcgemm.runtime.plan import BlockGrid, Share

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

    It begins with what earlier runs have kept. Cells are cut along the edges of that, as far as they can be.
    """

    def __init__(
        self, grid: BlockGrid, total: int, share: float, kept: Mapping[Region, Sequence[range]], blocks: int
    ) -> None:
        self._blocks = blocks
        self._grid, self._total, self._edges = grid, total, _edges(grid, kept)
        # Each layer holds fractions of a cell's work.
        shape = [len(along) - 1 for along in self._edges]
        self._resumed, self._stored, self._summed, self._taken = np.zeros((4, *shape))
        self._worker = np.zeros(shape, int)
        self._in_hand: dict[Hashable, tuple[Share, Counter[Region]]] = {}  # with each block's amount so far
        self._parts: dict[Hashable, list[Share]] = defaultdict(list)  # that work in hand has stored
        if share == 1:
            self._resumed[...] = 1
            return
        for unit, spans in kept.items():
            for cell, covered in self._cells(unit):
                self._resumed[cell] += covered * sum(map(self._part_of_k, spans))

    def take(self, work: Hashable, share: Share, worker: int) -> None:
        self._in_hand[work] = share, Counter()
        for cell, covered in self._filled_cells(share.patch):
            self._taken[cell] += covered
            self._worker[cell] = worker

    def advance(self, work: Hashable, block: Region | None, amount: int, stored: Share | None) -> None:
        if work in self._in_hand and stored:
            self._parts[work].append(stored)
        if work in self._in_hand and block and amount:
            share, amounts = self._in_hand[work]
            amounts[block := intersect(block, share.patch)] += amount
            self._sum(block, amount)

    def release(self, work: Hashable, stored: bool) -> None:
        if work in self._in_hand:
            share, amounts = self._in_hand.pop(work)
            self._parts.pop(work, None)
            for block, amount in amounts.items():
                self._sum(block, -amount)
            for cell, covered in self._filled_cells(share.patch):
                self._taken[cell] -= covered
                self._stored[cell] += covered * self._part_of_k(share.depth) * stored

    def stop(self) -> float:
        """Drop the work in hand, and keep the parts that it has stored. Returns their share of all work."""
        parts, grid = list(itertools.chain(*self._parts.values())), self._grid
        for work in list(self._in_hand):
            self.release(work, stored=False)
        for part in parts:
            for cell, covered in self._cells(part.patch):
                self._stored[cell] += covered * self._part_of_k(part.depth)
        return sum(grid.work(x.patch) * self._part_of_k(x.depth) for x in parts) / grid.work(
            whole(grid.shape)
        )

    def to_dict(self) -> dict[str, Any]:
        stored = self._resumed + self._stored
        states = {
            State.RESUMED: self._resumed > _ALL,
            State.STORED: stored > _ALL,
            State.COMPUTING: self._taken > 1e-12,
            State.PARTLY_STORED: stored > 0,
        }
        return {
            "of": self._grid.of,
            "count": self._blocks,
            "triangle": self._grid.work(whole(self._grid.shape)) < math.prod(self._grid.shape),
            "edges": self._edges,
            "state": np.select(list(states.values()), list(states)).ravel().tolist(),
            "percent": np.rint(100 * (stored + self._summed).clip(0, 1)).astype(int).ravel().tolist(),
            "worker": self._worker.ravel().tolist(),
        }

    def _sum(self, block: Region, amount: int) -> None:
        part = amount / self._total * self._grid.work(whole(self._grid.shape)) / self._grid.work(block)
        for cell, covered in self._filled_cells(block):
            self._summed[cell] += covered * part

    def _part_of_k(self, span: range) -> float:
        return len(span) / self._grid.depth if self._grid.depth else 1

    def _filled_cells(self, region: Region) -> Iterator[tuple[Shape, float]]:
        return itertools.chain.from_iterable(map(self._cells, self._grid.filled(region)))

    def _cells(self, region: Region) -> Iterator[tuple[Shape, float]]:
        """Yield those that a region touches, with how much of each it covers."""
        for along in itertools.product(*map(_overlaps, region, self._edges)):
            cell, covered = zip(*along, strict=True)
            yield cell, math.prod(covered)


def _overlaps(span: range, edges: list[int]) -> Iterator[tuple[int, float]]:
    for at in range(bisect.bisect(edges, span.start) - 1, bisect.bisect_left(edges, span.stop)):
        start, stop = edges[at : at + 2]
        yield at, (min(stop, span.stop) - max(start, span.start)) / (stop - start)


def _edges(grid: BlockGrid, kept: Iterable[Region]) -> list[list[int]]:
    cells = list(grid.counts)
    while math.prod(cells) > MOST_CELLS:
        longest = cells.index(max(cells))
        cells[longest] = ceil_div(cells[longest], 2)
    edges = [
        [0, *(block.stop for block in grid.blocks(axis))]
        if n == count
        else [length * i // n for i in range(n + 1)]
        for axis, (length, n, count) in enumerate(zip(grid.shape, cells, grid.counts, strict=True))
    ]
    finer = [
        sorted({*along, *(edge for unit in kept for edge in (unit[axis].start, unit[axis].stop))})
        for axis, along in enumerate(edges)
    ]
    return finer if math.prod(len(along) - 1 for along in finer) <= MOST_CELLS else edges
