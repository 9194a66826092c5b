"""Finds a fast tiling that fits the budget, by descent from a few typical ones."""

import bisect
import functools
import itertools
import math
from collections.abc import Iterator

from dcgemm.algorithms.product.plan.cost import Cost, cost, share_steps, worker_rate
from dcgemm.algorithms.product.plan.extents import input_chunk, ladder, shallow_depths
from dcgemm.algorithms.product.plan.memory import footprint
from dcgemm.algorithms.product.plan.tiling import Tiling, subdivide
from dcgemm.algorithms.product.plan.traffic import least_read
from dcgemm.algorithms.product.problem import Problem
from dcgemm.backends.model import KernelModel, Side
from dcgemm.core.chunks import geometric
from dcgemm.core.layout import Layout
from dcgemm.core.region import ceil_div, round_up
from dcgemm.core.resources import Resources
from dcgemm.runtime.memory import Footprint

Point = tuple[int, ...]
"""A rung on each ladder: the patch's extents, then depth, splits, blocks, readers, writers, kept, aligned."""

# A trial takes about 0.1 ms, so planning costs about 1% of a short job, and half a second at most.
_LEAST_TRIALS, _TRIALS_PER_SECOND, _MOST_TRIALS = 20, 60, 3000
_BRIEF = 0.01  # seconds: to search on would take longer than such a job
_WORTHWHILE = 1e-3  # of the time: smaller gains are not followed up
_GRAINS_PER_STEP = 16


class Search:
    def __init__(self, problem: Problem, out: Layout, kernel: KernelModel, resources: Resources) -> None:
        self.problem, self.out, self.kernel, self.resources = problem, out, kernel, resources
        self.axes = len(problem.shape)
        slots, depth = max(resources.slots), max(problem.depth, 1)
        # A result in memory has no chunks, but patches much smaller than this are all overhead.
        granules = (*[1] * (self.axes - 2), 64, round_up(64, out.unit[-1])) if out.exact else out.unit
        depth_chunk = max(problem.a.unit[-1], problem.b.unit[-1])
        self._depth_chunk = depth_chunk if depth_chunk > 1 else 256
        self._least_read = least_read(problem, resources.buffer_memory)
        self.ladders: list[list[int]] = [
            *(ladder(n, input_chunk(problem, axis), granules[axis]) for axis, n in enumerate(problem.shape)),
            sorted({*ladder(depth, self._depth_chunk, 1), *shallow_depths(problem)}),
            list(geometric(2 * slots)) if problem.epilogue.cuts_depth else [1],
            list(geometric(32 * slots)),
            list(geometric(4 * slots)),
            list(geometric(2 * slots)),
            list(problem.structure.sides),
            list(Side) if self.axes > 2 else [Side.A],
        ]
        columns = self.ladders[self.axes - 1]
        strips = (width for width in problem.epilogue.strip_widths(problem, out) if width < columns[0])
        columns[:] = sorted({problem.structure.columns(0, width) for width in (*strips, *columns)})
        if kernel.streamed is not None:  # another patch beside it would read the same again
            self.ladders[self.axes - 1 - kernel.streamed] = [problem.shape[-1 - kernel.streamed]]
        self.scores: dict[Point, float] = {}
        self._trials = 0.0

    def smallest(self) -> Tiling:
        return self._tiling(self._smallest)

    @functools.cached_property
    def _smallest(self) -> Point:
        """The lowest rungs. But where K is never cut into shares, tiny steps would pile up tasks."""
        point = (0,) * len(self.ladders)
        for which in () if self.problem.epilogue.cuts_depth else (self.axes, self.axes - 1) * 2:
            moves = ((*point[:which], rung, *point[which + 1 :]) for rung in range(len(self.ladders[which])))
            point = min(moves, key=lambda move: self.footprint(self._tiling(move)).total)
        return point

    def footprint(self, tiling: Tiling) -> Footprint:
        given = self.problem, self.out, self.kernel, self.resources, tiling
        return footprint(*given, share_steps(*given))

    def best(self) -> Tiling:
        """The caller has made sure that the smallest tiling fits."""
        for start in itertools.chain(self._starts(), [self._smallest]):
            if self._score(start) < _BRIEF:
                return self._tiling(start)
        starts = sorted(self.scores, key=lambda p: (self._score(p), p))
        self._trials = len(starts) + min(
            _LEAST_TRIALS + _TRIALS_PER_SECOND * self._score(starts[0]), _MOST_TRIALS
        )
        for start in starts:
            self._descend(start)
        return self._tiling(min(self.scores, key=self.scores.__getitem__))

    def _descend(self, point: Point) -> None:
        """Go on for as long as a move helps. Moves on two ladders trade one use of memory for another."""
        while self._may_go_on():
            better = min(self._single_moves(point), key=self._score, default=point)
            to_beat = self._score(point) * (1 - _WORTHWHILE)
            if self._score(better) >= to_beat:
                doubles = itertools.takewhile(lambda _: self._may_go_on(), self._double_moves(point))
                better = next((move for move in doubles if self._score(move) < to_beat), point)
            if better == point:
                return
            point = better

    def _may_go_on(self) -> bool:
        return len(self.scores) < self._trials

    def _single_moves(self, point: Point) -> Iterator[Point]:
        for which, by in itertools.product(range(len(point)), (-2, -1, 1, 2)):
            yield from self._moved(point, which, by)

    def _double_moves(self, point: Point) -> Iterator[Point]:
        for first, second in itertools.combinations(range(self.axes + 4), 2):
            for by_first, by_second in itertools.product((-1, 1), repeat=2):
                for halfway in self._moved(point, first, by_first):
                    yield from self._moved(halfway, second, by_second)

    def _moved(self, point: Point, which: int, by: int) -> Iterator[Point]:
        if 0 <= point[which] + by < len(self.ladders[which]):
            yield (*point[:which], point[which] + by, *point[which + 1 :])

    def _starts(self) -> Iterator[Point]:
        """Patches of falling size, with a short K streaming past, or with all of K and one operand kept."""
        *batch, m, n = self.problem.shape
        slots, depth = max(self.resources.slots), max(self.problem.depth, 1)
        with_pads = Side(self.kernel.streamed is Side.A)
        sample = self.kernel.tile[with_pads], 256
        packed = self.kernel.packed_bytes(with_pads, sample) // math.prod(sample)  # bytes per element
        if self.kernel.streamed is not None:  # a small result, so the slots may share out K alone
            for steps in 1, 4, 16:
                yield self._nearest(*batch, m, n, depth // (steps * slots), slots, 1, slots, 1, Side.A, 0)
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
            long_enough = max(256, round(0.05 * worker_rate(self.kernel, self.resources) / area))
            # Or as much as fits, when two steps' pads take a third of the memory.
            deepest = self.resources.buffer_memory // (6 * packed * (rows + columns) * math.prod(extents))
            for k, rows_, columns_, kept in (
                (long_enough, rows, columns, Side.A),
                (deepest, rows, columns, Side.A),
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
        patch[-1] = self.problem.structure.columns(*patch[-2:])
        pad, block = subdivide(self.problem, self.kernel, tuple(patch), blocks, Side(aligned))
        splits = max(1, min(splits, ceil_div(self.problem.depth, depth)))
        grain = step = depth * splits
        if not self.problem.epilogue.cuts_depth:
            grain = max(step, self.problem.depth)
        elif step < self.problem.depth and depth % self._depth_chunk == 0:
            grain = round_up(ceil_div(step, _GRAINS_PER_STEP), self._depth_chunk)
        return Tiling(tuple(patch), pad, block, depth, splits, grain, Side(kept), readers, writers)

    def _score(self, point: Point) -> float:
        if point not in self.scores:
            tiling = self._tiling(point)
            memory = self.footprint(tiling)
            self.scores[point] = math.inf
            sizes = math.prod(tiling.pad[:-2]), *tiling.pad[-2:], tiling.depth
            if memory.fits(self.resources) and max(sizes) <= self.kernel.longest:
                found = cost(self.problem, self.out, self.kernel, self.resources, tiling, memory.total)
                self.scores[point] = found.seconds() * self._caution(found)
        return self.scores[point]

    def _caution(self, found: Cost) -> float:
        """A factor on the time, for what the cost model cannot foresee."""
        # Storage is shared, and often slower than the page cache that the rates assume. So reading less is
        # worth a little time, and staying within twice the lower bound is worth more.
        doublings = math.log2(max(found.bytes_read, 1) / max(self._least_read, 1))
        rereading = 0.01 * max(doublings, 0) + 0.4 * max(doublings - 1, 0)
        # Workers lag, die and join late. With several shares each, the others can make up for that.
        rigidity = 0.04 * min(1, len(self.resources.slots) / found.shares) if self.resources.remote else 0
        return 1 + rereading + rigidity
