"""The one graph builder. It turns shares into tasks, lazily, in the order in which they should run."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Generator, Iterator, Sequence
from typing import Any

from dask.task_spec import List, TaskRef
from dask.typing import Key

from dcgemm.algorithms.product import combine as combining
from dcgemm.algorithms.product import tasks
from dcgemm.algorithms.product.context import Factor, ProductContext
from dcgemm.algorithms.product.folds import Fold
from dcgemm.algorithms.product.plan.assignment import Share
from dcgemm.algorithms.product.plan.planner import ProductPlan
from dcgemm.algorithms.product.plan.tiling import divide
from dcgemm.backends.model import Side
from dcgemm.core.diagonal import transposed
from dcgemm.core.region import Region, intersect, shape_of, size_of, within
from dcgemm.io.sink import Partial
from dcgemm.runtime.stage import Builder, Instruction, Release, Send, Submit


class GraphBuilder(Builder[Share | Fold]):
    """For one worker. Consecutive shares use the same pads where they can."""

    def __init__(self, plan: ProductPlan, job: ProductContext, local: bool) -> None:
        super().__init__()
        self.plan, self.job, self.local = plan, job, local
        self._pads: dict[tuple[Side | None, Region], Key] = {}

    def instructions(self, work: Share | Fold) -> Iterator[Instruction]:
        return self._share(work) if isinstance(work, Share) else self._fold(work)

    def _share(self, share: Share) -> Iterator[Instruction]:
        problem, tiling = self.plan.problem, self.plan.tiling
        along = [
            tiling.blocks_along(axis, span, problem.shape[axis]) for axis, span in enumerate(share.patch)
        ]
        cells = [tuple(zip(*cell, strict=True)) for cell in itertools.product(*along)]  # (pad, block)
        cells = [(pad, block) for pad, block in cells if problem.computed(block)]
        partial = None if len(share.depth) == problem.depth else share.depth
        if not share.depth:
            for region in self.plan.combine_regions(share.patch):
                yield from self._combine(region, {}, partial)
            return

        # A combine follows the last block that it needs; a block is released after its last combine.
        combines: dict[Region, list[tuple[Region, list[Region]]]] = defaultdict(list)
        users: Counter[Region] = Counter()
        for region in self.plan.combine_regions(share.patch):
            computed = region if problem.computed(region) else transposed(region)
            touched = (
                [block for _, block in axis if size_of(intersect((block,), (span,)))]
                for axis, span in zip(along, computed, strict=True)
            )
            blocks = list(filter(problem.computed, itertools.product(*touched)))
            combines[blocks[-1]].append((region, blocks))
            users.update(blocks)

        sums: dict[Region, dict[int, Key]] = defaultdict(dict)
        for step in divide(share.depth, tiling.step_depth):
            splits = divide(step, tiling.depth)
            needed = {self._feeding(side, pad, k) for pad, _ in cells for side in Side for k in splits}
            yield from (Release(self._pads.pop(pad)) for pad in self._pads.keys() - needed)
            for pad, block in cells:
                wanted = problem.computed(intersect(block, share.patch))
                for split, k in enumerate(splits):
                    sums[block][split] = yield from self._product(
                        pad, block, wanted, k, sums[block].get(split)
                    )
                for region, blocks in combines[block] if step.stop == share.depth.stop else ():
                    yield from self._combine(region, {b: list(sums[b].values()) for b in blocks}, partial)
                    users.subtract(blocks)
                    yield from (Release(key) for b in blocks if not users[b] for key in sums[b].values())

    def _product(
        self, pad: Region, block: Region, wanted: int, k: range, total: Key | None
    ) -> Generator[Instruction, None, Key]:
        """`wanted` of the block's elements count as progress."""
        problem, operands = self.plan.problem, (yield from self._factors(pad, block, k))
        diagonal = block[-2].start - block[-1].start if problem.computed(block) < size_of(block) else None
        task = self._task("product", tasks.product, *operands, total and TaskRef(total), diagonal)
        nbytes = 0 if total else self.plan.kernel.sum_bytes(shape_of(block))
        yield Submit(task, "product", nbytes, problem.step_flops * wanted * len(k), total, block)
        if total:
            yield Release(total)
        return task.key

    def _factors(self, pad: Region, block: Region, k: range) -> Generator[Instruction, None, list[Any]]:
        """Each one's pad, and the part of it that the block takes."""
        problem, operands = self.plan.problem, list[Any]()
        for side in Side:
            packed_for, region = self._feeding(side, pad, k)
            first_use = not any(span.start for axis, span in enumerate(pad) if not problem.spans(side, axis))
            key = yield from self._pad(
                packed_for, region, packed_for is None if problem.hermitian else first_use
            )
            operands += [TaskRef(key), within(problem.feeding(side, block), region[:-1])]
        return operands

    def _feeding(self, side: Side, pad: Region, k: range) -> tuple[Side | None, Region]:
        """A pad's side and region. In a patch on a Hermitian product's diagonal, it serves both sides."""
        row, column = (span.start // self.plan.tiling.patch[-1] for span in pad[-2:])
        both = self.plan.problem.hermitian and row == column
        return None if both else side, (*self.plan.problem.feeding(side, pad), k)

    def _pad(self, side: Side | None, region: Region, first_use: bool) -> Generator[Instruction, None, Key]:
        if (side, region) not in self._pads:
            sent = yield from self._send(self.job.factors[side or Side.A], region)
            task = self._task("pad", tasks.pad, side, region, first_use, *map(TaskRef, sent))
            kernel, shape = self.plan.kernel, shape_of(region)
            twin = kernel.twin_bytes(shape) if side is None else 0
            yield Submit(task, "pad", kernel.packed_bytes(side or Side.A, shape) + twin)
            yield from map(Release, sent)
            self._pads[side, region] = task.key
        return self._pads[side, region]

    def _combine(
        self, region: Region, sums: dict[Region, Sequence[Key]], partial: Partial
    ) -> Iterator[Instruction]:
        sent = [] if partial and partial.start else (yield from self._send(self.job.addend, region))
        refs = List(*(List(*map(TaskRef, keys)) for keys in sums.values()))
        task = self._task(
            "combine", combining.combine, region, list(sums), refs, partial, *map(TaskRef, sent)
        )
        returned = self.plan.out.resident and not self.local
        yield Submit(task, "combine", 2 * size_of(region) * self.job.dtype.itemsize * returned)
        yield from map(Release, [*sent, task.key])

    def _fold(self, fold: Fold) -> Iterator[Instruction]:
        for region in self.plan.combine_regions(fold.patch):
            task = self._task("combine", combining.fold, region, fold.partials, fold.into)
            yield Submit(task, "combine")
            yield Release(task.key)

    def _send(self, operand: Factor | None, region: Region) -> Generator[Instruction, None, list[Key]]:
        """The key of the block, if the worker cannot read it for itself."""
        if self.local or not (operand and operand.source and operand.source.layout.resident):
            return []
        key = f"sent-{self.token}-{next(self._serial)}"
        yield Send(key, operand.source, region, 2 * size_of(region) * operand.source.dtype.itemsize)
        return [key]
