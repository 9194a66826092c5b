"""The epilogue of an ordinary product, and its combine task: alpha·Σ + beta·C is stored."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from dask.task_spec import List, TaskRef
from dask.typing import Key

from dcgemm.algorithms.product.epilogues.protocol import Cell, Epilogue, Finisher, Finishing
from dcgemm.algorithms.product.plan.extents import output_chunks
from dcgemm.algorithms.product.plan.tiling import Tiling
from dcgemm.algorithms.product.problem import Problem
from dcgemm.algorithms.product.spec import ProductSpec, parcels_of
from dcgemm.algorithms.product.sums import add_scaled, add_up, rounded_once, scale
from dcgemm.backends.model import KernelModel
from dcgemm.backends.protocol import Buffer
from dcgemm.core.arrays import Array
from dcgemm.core.layout import Layout
from dcgemm.core.region import Region, Shape, index, intersect, size_of, within
from dcgemm.io.sink import Partial
from dcgemm.io.source import read_whole
from dcgemm.runtime.plan import Share
from dcgemm.runtime.stage import Instruction, Receipt, Release, Submit
from dcgemm.runtime.workers.workspace import Workspace

if TYPE_CHECKING:
    from dcgemm.algorithms.product.graph import ProductBuilder


@dataclass(frozen=True)
class Scale(Epilogue):
    def chunks(self, problem: Problem, memory: int, large: bool) -> Shape:
        return output_chunks(problem, memory, large)

    def memory(self, problem: Problem, out: Layout, kernel: KernelModel, tiling: Tiling) -> Finishing:
        return Finishing(math.prod(tiling.patch) * (problem.sum_type or problem.dtype).itemsize)

    def finisher(self, builder: "ProductBuilder", share: Share) -> Finisher:
        return Combines(builder, share)


class Combines(Finisher):
    """A combine follows the last block that it needs, and a block is released after its last combine."""

    def __init__(self, builder: "ProductBuilder", share: Share) -> None:
        super().__init__(builder, share)
        self._after: dict[Region, list[tuple[Region, list[Region]]]] = defaultdict(list)
        self._users: Counter[Region] = Counter()
        self._sums: dict[Region, Sequence[Key]] = {}

    def in_order(self, cells: Sequence[Cell]) -> Sequence[Cell]:
        """Grow a square from the corner, so that the first pads that arrive make the most products."""
        plan = self.builder.plan
        if plan.tiling.step_depth < plan.problem.depth:  # the account of memory then relies on rows
            return cells

        def distance(cell: Cell) -> tuple[int, ...]:
            *batch, row, column = (span.start for span in within(cell[0], self.share.patch))
            return *batch, max(row, column)

        return sorted(cells, key=distance)

    def begin(self, cells: Sequence[Cell]) -> Iterator[Instruction]:
        plan = self.builder.plan
        along = [list(dict.fromkeys(spans)) for spans in zip(*(block for _, block in cells), strict=True)]
        for region in plan.combine_regions(self.share.patch):
            origin = zip(along, plan.problem.structure.origin(region), strict=True)
            touched = ([x for x in spans if size_of(intersect((x,), (span,)))] for spans, span in origin)
            blocks = list(filter(plan.problem.computed, itertools.product(*touched)))
            self._after[blocks[-1]].append((region, blocks))
            self._users.update(blocks)
        return iter(())

    def add(self, block: Region, sums: Sequence[Key]) -> Iterator[Instruction]:
        self._sums[block] = sums
        for region, blocks in self._after[block]:
            yield from self.combine(region, {b: self._sums[b] for b in blocks})
            self._users.subtract(blocks)
            yield from (Release(key) for b in blocks if not self._users[b] for key in self._sums[b])

    def end(self) -> Iterator[Instruction]:
        if not self.share.depth:
            for region in self.builder.plan.combine_regions(self.share.patch):
                yield from self.combine(region, {})

    def combine(self, region: Region, sums: Mapping[Region, Sequence[Key]]) -> Iterator[Instruction]:
        builder, depth = self.builder, self.share.depth
        partial = None if len(depth) == builder.plan.problem.depth else depth
        sent = [] if depth.start else (yield from builder.send(builder.spec.addend, region))
        refs = List(*(List(*map(TaskRef, keys)) for keys in sums.values()))
        task = builder.task("combine", combine, region, list(sums), refs, partial, *map(TaskRef, sent))
        returned = builder.returned_bytes(
            size_of(region) * (builder.spec.sum_type or builder.spec.dtype).itemsize
        )
        yield Submit(
            task, "combine", returned, amount=0 if depth else size_of(region), stores=Share(region, depth)
        )
        yield from map(Release, [*sent, task.key])


def combine(
    workspace: Workspace[ProductSpec],
    region: Region,
    blocks: Sequence[Region],
    sums: Sequence[Sequence[Buffer]],
    partial: Partial,
    sent: Array | None = None,
) -> Receipt:
    """Write alpha·Σ + beta·C to whole units. `sums` has each block's splits, in the order of K.

    Of the partial sums that will be folded into a result, the first takes the beta·C.
    """
    spec = workspace.spec
    sink = spec.sink_for_task()

    def assemble(part: Region, target: Array) -> None:
        for block, splits in zip(blocks, sums, strict=True):
            if size_of(shared := intersect(block, part)):
                taken, room = within(shared, block), target[index(within(shared, part))]
                first = spec.backend.unpack(splits[0], taken, room)
                others = (spec.backend.unpack(split, taken) for split in splits[1:])
                scale(add_up(itertools.chain([first], others), room), spec.alpha)

    with workspace.moving("combine") as context, np.errstate(all="ignore"):
        addend = sent
        if spec.addend and spec.addend.source and not (partial and partial.start):
            addend = read_whole(spec.addend.source, region, context)
        for unit, target in sink.filling(region, partial, context):
            context.check_cancelled()
            for part, values in rounded_once(unit, target, spec.sum_type, context):
                if blocks:
                    spec.structure.fill(assemble, part, values)
                else:
                    values[...] = 0
                if addend is not None:
                    add_scaled(values, spec.beta, addend[index(within(part, region))])
    return Receipt(workspace.take_counts(), parcels_of(sink))
