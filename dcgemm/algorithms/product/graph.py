"""Turns shares of a product into tasks, lazily, in the order in which they should run."""

import itertools
from collections import defaultdict
from collections.abc import Generator, Iterator, Set
from typing import Any

from dask.task_spec import TaskRef
from dask.typing import Key

from dcgemm.algorithms.product import tasks
from dcgemm.algorithms.product.epilogues.protocol import Cell
from dcgemm.algorithms.product.folds import Fold
from dcgemm.algorithms.product.plan.memory import MOST_STEPS
from dcgemm.algorithms.product.plan.planner import ProductPlan
from dcgemm.algorithms.product.plan.tiling import divide
from dcgemm.algorithms.product.spec import Factor, ProductSpec
from dcgemm.backends.model import Side
from dcgemm.core.region import Region, intersect, shape_of, size_of, within
from dcgemm.runtime.plan import Share
from dcgemm.runtime.stage import Builder, Instruction, Release, Send, Submit


class ProductBuilder(Builder[Share | Fold]):
    """Makes one worker's tasks. Consecutive shares use the same pads where they can."""

    def __init__(self, plan: ProductPlan, spec: ProductSpec, local: bool) -> None:
        super().__init__()
        self.plan, self.spec, self._local = plan, spec, local
        self._pads: dict[tuple[Side | None, Region], Key] = {}

    def instructions(self, work: Share | Fold) -> Iterator[Instruction]:
        return self._share(work) if isinstance(work, Share) else self._fold(work)

    def product(
        self, cell: Cell, wanted: int, k: range, total: Key | None
    ) -> Generator[Instruction, None, Key]:
        """Add a range of K to a block's sum. `wanted` of its elements count as progress."""
        problem, block, earlier = self.plan.problem, cell[1], total and TaskRef(total)
        if (large := self.plan.kernel.streamed) is None:
            operands = yield from self.factors(cell, k)
            task = self.task("product", tasks.product, *operands, earlier, problem.structure.diagonal(block))
        else:
            small = yield from self.factor(Side(1 - large), cell, k)
            region = *problem.feeding(large, block), k
            task = self.task("product", tasks.streamed_product, large, region, *small, earlier)
        nbytes = 0 if total else self.plan.kernel.sum_bytes(shape_of(block))
        yield Submit(task, "product", nbytes, problem.step_flops * wanted * len(k), total, block)
        if total:
            yield Release(total)
        return task.key

    def factors(self, cell: Cell, k: range) -> Generator[Instruction, None, list[Any]]:
        return [*(yield from self.factor(Side.A, cell, k)), *(yield from self.factor(Side.B, cell, k))]

    def factor(self, side: Side, cell: Cell, k: range) -> Generator[Instruction, None, list[Any]]:
        """Give a factor's pad, and the part of it that the block takes."""
        problem, (pad, block) = self.plan.problem, cell
        packed_for, region = self.feeding(side, pad, k)
        first = not any(span.start for axis, span in enumerate(pad) if not problem.spans(side, axis))
        key = yield from self.pad(packed_for, region, first and side in problem.structure.sides)
        return [TaskRef(key), within(problem.feeding(side, block), region[:-1])]

    def feeding(self, side: Side, pad: Region, k: range) -> tuple[Side | None, Region]:
        """Give a pad's side, or None if it serves both, and its region of the factor."""
        problem = self.plan.problem
        row, column = (span.start // self.plan.tiling.patch[-1] for span in pad[-2:])
        return None if problem.structure.shares_pads(row, column) else side, (*problem.feeding(side, pad), k)

    def pad(self, side: Side | None, region: Region, first_use: bool) -> Generator[Instruction, None, Key]:
        if (side, region) not in self._pads:
            sent = yield from self.send(self.spec.factors[side or Side.A], region)
            task = self.task("pad", tasks.pad, side, region, first_use, *map(TaskRef, sent))
            kernel, shape = self.plan.kernel, shape_of(region)
            twin = kernel.twin_bytes(shape) if side is None else 0
            yield Submit(task, "pad", kernel.packed_bytes(side or Side.A, shape) + twin)
            yield from map(Release, sent)
            self._pads[side, region] = task.key
        return self._pads[side, region]

    def detach(self, key: Key, nbytes: int) -> Generator[Instruction, None, Key]:
        """Give a sum a new key that depends on no other, so that a scheduler forgets the tasks behind it."""
        name = next(self._serial)
        giving = self.task("product", tasks.set_aside, name, TaskRef(key))
        taking = self.task("product", tasks.take_up, name)
        yield from (Submit(giving, "product"), Release(key), Release(giving.key))
        yield Submit(taking, "product", nbytes, waits=True)
        return taking.key

    def keep_pads(self, needed: Set[tuple[Side | None, Region]]) -> Iterator[Instruction]:
        """Release all others."""
        yield from (Release(self._pads.pop(pad)) for pad in self._pads.keys() - needed)

    def send(self, operand: Factor | None, region: Region) -> Generator[Instruction, None, list[Key]]:
        """Send a block that the worker cannot read for itself, and give its key."""
        if self._local or not (operand and operand.source and operand.source.layout.resident):
            return []
        key = f"sent-{self.token}-{next(self._serial)}"
        yield Send(key, operand.source, region, 2 * size_of(region) * operand.source.dtype.itemsize)
        return [key]

    def returned_bytes(self, nbytes: int) -> int:
        """Count what a result takes of the window: none, unless it is copied to the caller's memory."""
        return 2 * nbytes if self.plan.out.resident and not self._local else 0

    def _share(self, share: Share) -> Iterator[Instruction]:
        problem, tiling = self.plan.problem, self.plan.tiling
        finisher = problem.epilogue.finisher(self, share)
        steps = itertools.count()
        for cells in map(finisher.in_order, self._strips(share.patch)) if share.depth else ():
            yield from finisher.begin(cells)
            sums: dict[Region, dict[int, Key]] = defaultdict(dict)
            for step in divide(share.depth, tiling.step_depth):
                if (number := next(steps)) and not number % MOST_STEPS:
                    yield from finisher.detach()
                    yield from self._detach_sums(sums)
                splits, last = list(divide(step, tiling.depth)), step.stop == share.depth.stop
                product = finisher.last_product if last else self.product
                yield from self.keep_pads(
                    {self.feeding(side, pad, k) for pad, _ in cells for side in Side for k in splits}
                )
                for pad, block in cells:
                    wanted, totals = problem.computed(intersect(block, share.patch)), sums[block]
                    for split, k in enumerate(splits):
                        totals[split] = yield from product((pad, block), wanted, k, totals.get(split))
                    if last:
                        yield from finisher.add(block, list(totals.values()))
        yield from finisher.end()

    def _detach_sums(self, sums: dict[Region, dict[int, Key]]) -> Iterator[Instruction]:
        for block, totals in sums.items():
            for split, total in totals.items():
                totals[split] = yield from self.detach(total, self.plan.kernel.sum_bytes(shape_of(block)))

    def _strips(self, patch: Region) -> Iterator[list[Cell]]:
        """Yield the cells that are computed together. Most patches are one strip."""
        problem, tiling = self.plan.problem, self.plan.tiling
        *outer, columns = map(tiling.blocks_along, itertools.count(), patch, problem.shape)
        blocks, side = list(map(list, outer)), patch[-1].start - patch[-1].start % tiling.patch[-1]
        for _, strip in itertools.groupby(columns, lambda pair: (pair[0].start - side) // self.plan.strip):
            cells = (zip(*cell, strict=True) for cell in itertools.product(*blocks, strip))
            yield [(pad, block) for pad, block in cells if problem.computed(block)]

    def _fold(self, fold: Fold) -> Iterator[Instruction]:
        for region in self.plan.combine_regions(fold.patch):
            task = self.task("combine", tasks.fold, region, fold.partials, fold.into)
            yield Submit(task, "combine")
            yield Release(task.key)
