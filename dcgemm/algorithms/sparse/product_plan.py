"""Plans sparse × dense. The result is seen as (*others, rows): the sparse factor's free axis comes last."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from dcgemm.algorithms.sparse.plan import SparsePlan, reader_bytes, room
from dcgemm.algorithms.sparse.slabs import Slabs
from dcgemm.core.arrays import DType, flops_per_term
from dcgemm.core.chunks import choose_chunks, geometric
from dcgemm.core.layout import Layout
from dcgemm.core.region import Shape, ceil_div, cells, cut, leading, round_up, whole
from dcgemm.core.resources import Resources
from dcgemm.errors import OverBudgetError
from dcgemm.runtime.plan import Share

_LEAST_TERMS, _MOST_TERMS = 1 << 16, 1 << 35  # of a share: worth a task, and not too much to lose
_ENTRY_COST = 64  # bytes that could be moved in the time that it takes to look at an entry
_STRIP_BYTES = 16 << 20  # of the result, which are written or folded together
_LEAST_ROWS = 64  # of a band or of a grain, where the layout allows fewer
_MOST_GRAINS = 1 << 16
_DEPTH_SHARES = 0.75, 0.5, 0.25, 0.05  # of a task's room, for its rows of the dense factor

Band = tuple[range, tuple[range, ...]]
"""Rows of the result, and the ranges of entries that separate tasks add into them."""


@dataclass(frozen=True, repr=False, kw_only=True)
class SparseProductPlan(SparsePlan):
    panel: Shape  # what a task takes of the other axes
    bands: tuple[Band, ...]
    strip: int  # rows
    depth: int  # rows of the dense factor that a task holds; 0 if it uses the caller's array as it is
    grain: int  # rows of it that are read or skipped together

    def patches(self, others: Shape) -> Iterator[list[Share]]:
        """The shares of each patch. Their ranges count entries."""
        for panel in cells(whole(others), self.panel):
            yield from ([Share((*panel, rows), span) for span in spans] for rows, spans in self.bands)


@dataclass(frozen=True)
class SparseProblem:
    dtype: DType
    shape: Shape  # (*others, rows)
    matrix: Layout
    slabs: Slabs  # of op(matrix)
    transposed: bool  # so that any entry may belong to any row
    dense: Layout  # (*others, K)
    at_hand: bool  # it lies in memory just as the kernel wants it
    c: Layout | None
    out: Callable[[Shape], Layout]
    held: int


@dataclass(frozen=True)
class _Cut:
    """One way to cut the work up, before the entries are looked at."""

    at_once: int
    panel: Shape
    panels: int
    height: int  # of a band, at most
    depth: int
    shares: int  # wanted of each panel
    split: bool  # whether the entries of a band may go to several tasks
    row_bytes: int
    fixed: int  # a task's other bytes

    def traffic(self, problem: SparseProblem, entry_bytes: int) -> tuple[int, int, int]:
        """Roughly: the tasks, and the bytes that they read and write."""
        (*others, rows), all_of_k = problem.shape, problem.dense.shape[-1]
        bands, elements = ceil_div(max(rows, 1), self.height), math.prod(problem.shape)
        if problem.transposed:
            passes, pieces = bands, max(1, round(self.shares / bands)) if self.split else 1
        else:
            passes, pieces, bands = ceil_div(all_of_k, self.depth or all_of_k), 1, max(bands, self.shares)
        partial = elements * problem.dtype.itemsize * pieces * (pieces > 1)
        read = self.panels * passes * problem.slabs.entries * entry_bytes + partial
        read += all_of_k * math.prod(others) * problem.dense.itemsize * (bands if self.depth else 1)
        read += elements * problem.c.itemsize if problem.c else 0
        return self.panels * bands * pieces, read, elements * problem.dtype.itemsize + partial


def plan_sparse_product(problem: SparseProblem, resources: Resources) -> SparseProductPlan:
    *others, rows = problem.shape
    gathered = problem.slabs.entries * math.prod(others) * problem.dtype.itemsize

    def bytes_per_slot(way: _Cut) -> float:
        tasks, read, written = way.traffic(problem, _ENTRY_COST)
        return (read + written + gathered) / max(min(_slots(resources, way.at_once), tasks), 1)

    height, width = choose_chunks((rows, math.prod(others)), problem.dtype.itemsize, resources.memory, (1, 1))
    chunks = (*leading(tuple(others), width), height)
    out = problem.out(chunks)
    for way in sorted(_cuts(problem, out, resources), key=bytes_per_slot):
        if plan := _plan(problem, out, chunks, resources, way):
            return plan
    cause = "without `out` the result counts too" if problem.held else "not even one chunk of each array fits"
    raise OverBudgetError(resources.memory, 0, cause)


def _slots(resources: Resources, at_once: int) -> int:
    return sum(min(at_once, slots) for slots in resources.slots)


def _cuts(problem: SparseProblem, out: Layout, resources: Resources) -> Iterator[_Cut]:
    """Those that fit, but for partial sums in memory."""
    (*others, rows), all_of_k, unit = problem.shape, problem.dense.shape[-1], out.unit[-1]
    units, terms = tuple(map(ceil_div, others, out.unit)), problem.slabs.entries * math.prod(others)
    fixed = reader_bytes(problem.matrix, resources.memory) + _MOST_GRAINS
    fixed += sum(layout.scratch for layout in (problem.dense, problem.c, out) if layout)
    for count, at_once in itertools.product(
        geometric(max(math.prod(units), 1)), geometric(max(resources.slots))
    ):
        panel = tuple(n * extent for n, extent in zip(leading(units, count), out.unit, strict=False))
        panels = math.prod(map(ceil_div, others, panel))
        row_bytes = max(math.prod(map(min, panel, others)), 1) * problem.dtype.itemsize
        fit = (room(resources, problem.held, at_once) - fixed) // row_bytes
        direct = problem.at_hand and panels == 1
        # Where a task has nothing to load first, small ones cost no more, and even out.
        small = direct and not problem.transposed
        wanted = min(_slots(resources, at_once) * (4 if small else 1), terms // _LEAST_TERMS)
        shares = ceil_div(max(wanted, terms // _MOST_TERMS, 1), max(panels, 1))
        for depth in [0] if direct else [min(all_of_k, int(fit * part)) for part in _DEPTH_SHARES]:
            tallest = round_up(max(_STRIP_BYTES // row_bytes if small else rows, 1), unit)
            height = min(tallest, (fit - depth) // unit * unit)
            if height >= min(max(rows, 1), _LEAST_ROWS) and (direct or depth >= min(all_of_k, _LEAST_ROWS)):
                for split in (True, False):
                    yield _Cut(at_once, panel, panels, height, depth, shares, split, row_bytes, fixed)


def _plan(
    problem: SparseProblem, out: Layout, chunks: Shape, resources: Resources, way: _Cut
) -> SparseProductPlan | None:
    (*others, _), all_of_k, entries = problem.shape, problem.dense.shape[-1], problem.slabs.entries
    bands = tuple(_bands(problem, way, out.unit[-1]))
    strip = round_up(max(_STRIP_BYTES // way.row_bytes, 1), out.unit[-1])
    shared = [(rows, spans) for rows, spans in bands if len(spans) > 1]
    partial = sum(len(rows) * len(spans) for rows, spans in shared) * math.prod(others)
    held = problem.held + (partial * problem.dtype.itemsize if out.exact else 0)
    scratch = way.fixed + (max((len(rows) for rows, _ in bands), default=0) + way.depth) * way.row_bytes
    if scratch > room(resources, held, way.at_once):
        return None
    grain = round_up(max(ceil_div(all_of_k, _MOST_GRAINS), _LEAST_ROWS), problem.dense.unit[-1])
    tasks = sum(len(spans) for _, spans in bands) + sum(len(list(cut(rows, strip))) for rows, _ in shared)
    _, read, written = way.traffic(problem, problem.matrix.itemsize + 4)
    return SparseProductPlan(
        method=f"{len(bands):,} bands of rows in {way.panels:,} panels",
        shape=problem.shape,
        entries=entries,
        chunks=chunks,
        resources=resources,
        at_once=way.at_once,
        scratch=scratch,
        held=held,
        blocks=way.panels * tasks,
        bytes_read=read,
        bytes_written=written,
        flops=entries * math.prod(others) * flops_per_term(problem.dtype),
        panel=way.panel,
        bands=bands,
        strip=strip,
        depth=way.depth // grain * grain if grain < way.depth < all_of_k else way.depth,
        grain=grain,
    )


def _bands(problem: SparseProblem, way: _Cut, unit: int) -> Iterator[Band]:
    """Of about equal work. Where the rows cannot be cut finely enough for that, their entries are."""
    slabs, rows, all_of_k = problem.slabs, problem.shape[-1], range(problem.dense.shape[-1])
    every, edges = range(slabs.entries), {0, rows}
    fair = (slabs.entries + rows * (not problem.transposed)) / way.shares
    if not problem.transposed:  # a row costs about as much as an entry
        at = np.array([0, *slabs.first[:, 0], rows])
        work = at + np.array([0, *every[:: slabs.length], slabs.entries])
        cuts = (np.interp(np.arange(1, way.shares) * fair, work, at).astype(int) // unit * unit).tolist()
        edges |= {*cuts, *(min(a + unit, rows) for a, b in itertools.pairwise(cuts) if a == b)}
    spans = [_evenly(range(*pair), way.height, unit) for pair in itertools.pairwise(sorted(edges))]
    for band in itertools.chain(*spans):
        own = every if problem.transposed else next(slabs.meeting((band, all_of_k), every), range(0))
        weight = len(own) * (len(band) / rows if problem.transposed else 1)
        count = min(round(weight / fair), len(own)) if way.split and own else 1
        inner = (own.start + len(own) * piece // count for piece in range(1, count))
        yield band, tuple(itertools.starmap(range, itertools.pairwise([0, *inner, slabs.entries])))


def _evenly(rows: range, most: int, unit: int) -> list[range]:
    height = round_up(ceil_div(len(rows), ceil_div(len(rows), most)), unit)
    return [rows[start : start + height] for start in range(0, len(rows), height)]
