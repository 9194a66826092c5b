"""Finds a fast tiling that fits the budget, by descent from a few typical ones."""

import bisect
import itertools
import math
from collections.abc import Iterator

from dcgemm.plan.cost import cost, share_steps
from dcgemm.plan.extents import geometric, input_chunk, ladder
from dcgemm.plan.memory import Footprint, footprint
from dcgemm.plan.tiling import Tiling, subdivide
from dcgemm.spec.problem import Layout, Problem
from dcgemm.spec.region import ceil_div
from dcgemm.spec.resources import Fleet, KernelModel, Side

Point = tuple[int, ...]
"""A rung on each ladder: the patch's extents, then depth, splits, blocks, readers, writers, kept, aligned."""

# A trial takes about 0.1 ms, so planning costs some 3% of a short job and under a second of a long one.
_TRIALS_PER_SECOND, _MOST_TRIALS = 300, 5000
# Storage is shared, and often slower than the page cache that the rates assume. So between two tilings
# of nearly the same speed, take the one that reads less.
_READ_PENALTY = 0.5e-9


class Search:
    def __init__(self, problem: Problem, out: Layout, kernel: KernelModel, fleet: Fleet) -> None:
        self.problem, self.out, self.kernel, self.fleet = problem, out, kernel, fleet
        self.axes = len(problem.shape)
        slots, depth = max(fleet.slots), max(problem.depth, 1)
        # A result in memory has no chunks, but patches much smaller than this are all overhead.
        granules = (*[1] * (self.axes - 2), 64, 64) if out.exact else out.unit
        depth_chunk = max(problem.a.unit[-1], problem.b.unit[-1])
        self.ladders: list[list[int]] = [
            *(ladder(n, input_chunk(problem, axis), granules[axis]) for axis, n in enumerate(problem.shape)),
            ladder(depth, depth_chunk if depth_chunk > 1 else 256, 1),
            list(geometric(2 * slots)),
            list(geometric(32 * slots)),
            list(geometric(4 * slots)),
            list(geometric(2 * slots)),
            list(Side),
            list(Side),
        ]
        self.scores: dict[Point, float] = {}

    def smallest(self) -> Tiling:
        return self._tiling((0,) * len(self.ladders))

    def footprint(self, tiling: Tiling) -> Footprint:
        given = self.problem, self.out, self.kernel, self.fleet, tiling
        return footprint(*given, share_steps(*given) * tiling.step_depth < self.problem.depth)

    def best(self) -> Tiling:
        """The caller has made sure that the smallest tiling fits."""
        for start in sorted({*self._starts(), (0,) * len(self.ladders)}, key=lambda p: (self._score(p), p)):
            self._descend(start)
        return self._tiling(min(self.scores, key=self.scores.__getitem__))

    def _descend(self, point: Point) -> None:
        """Go on for as long as a move helps. Moves on two ladders trade one use of memory for another."""
        while len(self.scores) < min(_TRIALS_PER_SECOND * min(self.scores.values()), _MOST_TRIALS):
            for moves in (self._single_moves(point), self._double_moves(point)):
                better = min(moves, key=self._score, default=point)
                if self._score(better) < self._score(point):
                    point = better
                    break
            else:
                return

    def _single_moves(self, point: Point) -> Iterator[Point]:
        for which, by in itertools.product(range(len(point)), (-2, -1, 1, 2)):
            yield from self._moved(point, which, by)

    def _double_moves(self, point: Point) -> Iterator[Point]:
        for first, second in itertools.combinations(range(len(point)), 2):
            for by_first, by_second in itertools.product((-1, 1), repeat=2):
                for halfway in self._moved(point, first, by_first):
                    yield from self._moved(halfway, second, by_second)

    def _moved(self, point: Point, which: int, by: int) -> Iterator[Point]:
        if 0 <= point[which] + by < len(self.ladders[which]):
            yield (*point[:which], point[which] + by, *point[which + 1 :])

    def _starts(self) -> Iterator[Point]:
        """Patches of falling size, with a short K streaming past, or with all of K and one operand kept."""
        *batch, m, n = self.problem.shape
        slots, depth = max(self.fleet.slots), max(self.problem.depth, 1)
        for shrink in (4**power for power in itertools.count()):
            area = max(1, math.prod(self.problem.shape) // shrink)
            side = math.isqrt(area)
            rows = min(m, max(side, area // n))
            columns = min(n, area // rows)
            matrices, extents = area // (rows * columns), list[int]()
            for length in reversed(batch):
                extents.insert(0, min(length, max(matrices, 1)))
                matrices //= length
            # Enough of K for products of a fifth of a second.
            long_enough = max(256, round(0.05 * self.kernel.flop_rate * slots / area))
            for k, rows_, columns_, kept in (
                (long_enough, rows, columns, Side.A),
                (depth, m, area // m, Side.A),
                (depth, area // n, n, Side.B),
            ):
                for blocks in (1, 2 * slots):
                    yield self._nearest(
                        *extents, rows_, columns_, k, 1, blocks, slots, ceil_div(slots, 2), kept, 0
                    )
            if area < 1 << 14:
                return

    def _nearest(self, *values: int) -> Point:
        return tuple(
            max(0, bisect.bisect(rungs, v) - 1) for rungs, v in zip(self.ladders, values, strict=True)
        )

    def _tiling(self, point: Point) -> Tiling:
        *patch, depth, splits, blocks, readers, writers, kept, aligned = map(
            list.__getitem__, self.ladders, point
        )
        pad, block = subdivide(self.problem, self.kernel.tile, tuple(patch), blocks, Side(aligned))
        splits = max(1, min(splits, ceil_div(self.problem.depth, depth)))
        return Tiling(tuple(patch), pad, block, depth, splits, Side(kept), readers, writers)

    def _score(self, point: Point) -> float:
        if point not in self.scores:
            tiling = self._tiling(point)
            memory = self.footprint(tiling)
            self.scores[point] = math.inf
            if memory.total <= self.fleet.memory:
                found = cost(self.problem, self.out, self.kernel, self.fleet, tiling, memory.total)
                self.scores[point] = found.seconds + found.bytes_read * _READ_PENALTY / sum(self.fleet.slots)
        return self.scores[point]
