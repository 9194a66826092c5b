"""Sizes the check of a result: its groups, patches and slabs."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from dcgemm.algorithms.product.problem import Problem
from dcgemm.core.layout import Layout
from dcgemm.core.region import Shape, ceil_div, round_up
from dcgemm.core.resources import Resources
from dcgemm.errors import OverBudgetError
from dcgemm.runtime.memory import peak_memory, scratch_allowed

WIDTHS = (256, 512)  # of groups. The arithmetic falls as the width, and the floor grows as its square root.

# Bytes. A sketch may be held by its task, on the way, and by the caller.
_PER_ROW_AND_GROUP, _PER_STEP_AND_GROUP, _PER_COLUMN, _TILES = 3 * 80, 52, 128, 3 << 20
_LEAST_STATE, _FAIR_STATE = 1 << 20, 24 << 20  # fewer tasks run at once, if each would get less than is fair
_SLAB = 8192  # steps of K, if chunks are shorter
_SLAB_COST, _TASK_COST = 256 << 10, 8 << 20  # as bytes read
_MOST_SHARES = 32  # each sends the caller a sketch of the whole patch
_SLACK = 1.1  # rereading that is not worth avoiding


@dataclass(frozen=True)
class Scheme:
    """How a box of the result is checked."""

    problem: Problem
    result: Layout  # (*batch, M, N)
    lengths: Shape  # (*batch, M, N, K) of the box
    extents: Shape  # the same of a patch, and of the slabs in which it takes K
    width: int
    reserved: int = 0  # each task's part of the bytes that were taken already
    shares: int = 1  # tasks that work on one patch together

    @property
    def patches(self) -> int:
        return math.prod(map(ceil_div, self.lengths[:-1], self.extents[:-1]))

    @property
    def state(self) -> int:
        """Bytes for one patch."""
        *batch, rows, columns, depth = self.extents
        per_group = rows * _PER_ROW_AND_GROUP + depth * _PER_STEP_AND_GROUP
        return math.prod(batch) * (ceil_div(columns, self.width) * per_group + columns * _PER_COLUMN)

    @property
    def scratch(self) -> int:
        """Bytes for one task."""
        return self.state + self.reserved + _TILES + max(layout.scratch for layout, _ in self._arrays())

    @property
    def cost(self) -> float:
        return self.bytes_read + _SLAB_COST * math.prod(map(ceil_div, self.lengths, self.extents))

    @property
    def bytes_read(self) -> int:
        """Bytes decoded in one pass."""
        counts, total = list(map(ceil_div, self.lengths, self.extents)), 0
        for layout, units in self._arrays():
            nbytes = layout.itemsize
            for axis, (unit, count) in enumerate(zip(units, counts, strict=True)):
                if unit:  # a chunk that is cut is decoded again
                    nbytes *= self.lengths[axis] + (count - 1) * (unit - math.gcd(unit, self.extents[axis]))
                elif axis < len(counts) - 1:  # each patch reads it again, but each slab does not
                    nbytes *= count
            total += nbytes
        return total

    def unit(self, axis: int) -> int:
        """The longest chunk along an axis."""
        return max(1, *(units[axis] for _, units in self._arrays()))

    def halves(self) -> Iterator["Scheme"]:
        for axis, extent in enumerate(self.extents):
            if extent > 1:
                half = round_up(ceil_div(extent, 2), self.unit(axis) if extent > self.unit(axis) else 1)
                yield replace(self, extents=(*self.extents[:axis], half, *self.extents[axis + 1 :]))

    def _arrays(self) -> Iterator[tuple[Layout, Shape]]:
        """With their chunks along (*batch, M, N, K): 0 where an array does not change."""
        a, b, c = self.problem.a, self.problem.b, self.problem.c
        for layout in (self.result, c) if c else (self.result,):
            yield layout, (*map(min, layout.unit, layout.shape), 0)
        for side, layout in enumerate((a, b) if self.problem.depth else ()):
            *batch, free, depth = map(min, layout.unit, layout.shape)
            batch = [unit if length > 1 else 0 for unit, length in zip(batch, layout.shape, strict=False)]
            yield layout, (*batch, *((0, free) if side else (free, 0)), depth)


def plan_check(
    problem: Problem, result: Layout, box: Shape, resources: Resources, held: int, widths: Shape
) -> Scheme:
    """The narrowest groups with which nothing is read again, or else the widest. `held` bytes are taken."""
    lengths = (*box, max(problem.depth, 1))
    entire = Scheme(problem, result, lengths, lengths, widths[0])
    entire = replace(entire, extents=(*box, min(lengths[-1], round_up(_SLAB, entire.unit(-1)))))
    at_once, room = _room(entire.scratch - entire.state, resources, held)
    entire, enough = replace(entire, reserved=held // at_once), _SLACK * entire.cost
    for width in widths:
        scheme = replace(entire, width=width)
        while scheme.state > room:
            scheme = _cheapest_cut(scheme)
        if scheme.cost <= enough:
            break
    return _spread(scheme, min(sum(resources.slots), int(entire.cost // _TASK_COST)))


def _room(fixed: int, resources: Resources, held: int) -> tuple[int, int]:
    """Find how many tasks run at once on a worker, and the bytes for the state of each."""
    if (usable := scratch_allowed(resources.memory, 1) - held) < fixed + _LEAST_STATE:
        least = peak_memory(1, fixed + _LEAST_STATE + held) + 2
        raise OverBudgetError(resources.memory, least, "the check of the result does not fit")
    at_once = max(1, min(usable // (fixed + _FAIR_STATE), max(resources.slots)))
    return at_once, usable // at_once - fixed


def _cheapest_cut(scheme: Scheme) -> Scheme:
    smaller = (half for half in scheme.halves() if half.state < scheme.state)
    return min(smaller, key=lambda half: (half.cost - scheme.cost) / (scheme.state - half.state))


def _spread(scheme: Scheme, slots: int) -> Scheme:
    """Find work for every slot: more patches while they are cheap, or else shares of each."""
    enough = _SLACK * scheme.cost
    while slots > 1 and scheme.patches < 4 * slots:
        cheap = [half for half in scheme.halves() if half.patches > scheme.patches and half.cost <= enough]
        if not cheap:
            break
        scheme = min(cheap, key=lambda half: half.cost)
    shares = min(slots, _MOST_SHARES)
    return replace(scheme, shares=shares) if scheme.patches < shares else scheme
