"""What is left of a plan, given what earlier runs have stored. They may have followed any other plan."""

import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from fractions import Fraction

from dcgemm.algorithms.product.plan.planner import ProductPlan
from dcgemm.core.region import Region, cell_of, cells, cut, size_of, whole
from dcgemm.runtime.plan import Share

Covered = tuple[range, ...]
"""The ranges of K for which a sum is stored, apart and in order. All of K is the result."""


class Remainder:
    def __init__(self, plan: ProductPlan, kept: Mapping[Region, Covered]) -> None:
        """`kept` is by write unit."""
        self.plan, self.kept = plan, _complete(plan, kept)

    @property
    def flops_done(self) -> int:
        return round(self.share_done * self.plan.problem.flops)

    @functools.cached_property
    def share_done(self) -> Fraction:
        problem = self.plan.problem
        portion = functools.cache(self.plan.portion)
        done = sum(problem.computed(unit) * portion(k) for unit, ranges in self.kept.items() for k in ranges)
        return Fraction(done, problem.computed(whole(problem.shape)) or 1)

    def stored(self) -> Iterator[Share]:
        """The partial sums that are waiting to be folded."""
        for patch in sorted(self._begun, key=lambda patch: [span.start for span in patch]):
            for box, covered in self._boxes(patch):
                yield from (Share(box, span) for span in covered if len(span) < self.plan.problem.depth)

    def shares(self) -> Iterator[Share]:
        """Under the earlier plan they are cut along K as they were then, and so give the same bits."""
        planned = (turn.share for turn in self.plan.assignments())
        for patch, shares in itertools.groupby(planned, lambda share: share.patch):
            if patch not in self._begun:
                yield from shares
                continue
            boxes = list(self._boxes(patch))
            for share, (box, covered) in ((share, box) for share in shares for box in boxes):
                yield from (
                    Share(box, gap) for gap in (_gaps(share.depth, covered) if covered else [share.depth])
                )

    @functools.cached_property
    def _begun(self) -> set[Region]:
        problem = self.plan.problem
        patches = {cell_of(unit, self.plan.tiling.patch, problem.shape) for unit in self.kept}
        return set(filter(problem.computed, patches))

    def _boxes(self, region: Region, axis: int = 0) -> Iterator[tuple[Region, Covered]]:
        """Cut a region into few boxes, in each of which all units have come equally far."""
        grid = self.plan.out.unit

        def along(span: range) -> Region:
            return (*region[:axis], span, *region[axis + 1 :])

        def progress(span: range) -> list[Covered]:
            return [self.kept.get(unit, ()) for unit in cells(along(span), grid)]

        for _, group in itertools.groupby(cut(region[axis], grid[axis]), progress):
            slabs = list(group)
            box = along(range(slabs[0].start, slabs[-1].stop))
            if axis + 1 < len(region):
                yield from self._boxes(box, axis + 1)
                continue
            for part in self.plan.problem.structure.parts(box):
                if self.plan.problem.computed(part):
                    yield part, progress(slabs[0])[0]


def _complete(plan: ProductPlan, kept: Mapping[Region, Covered]) -> dict[Region, Covered]:
    """Find, by the plan's units, the ranges that are stored for all of a unit and all that it fills."""
    elements: dict[Region, Counter[range]] = defaultdict(Counter)
    for unit, covered in kept.items():
        elements[cell_of(unit, plan.out.unit, plan.problem.shape)].update(
            dict.fromkeys(covered, size_of(unit))
        )

    def stored(unit: Region) -> set[range]:
        return {span for span, count in elements.get(unit, {}).items() if count == size_of(unit)}

    found = ((unit, set.intersection(*map(stored, plan.problem.structure.filled(unit)))) for unit in elements)
    return {unit: tuple(sorted(spans, key=lambda k: k.start)) for unit, spans in found if spans}


def _gaps(depth: range, covered: Covered) -> Iterator[range]:
    edges = [0, *(edge for span in covered for edge in (span.start, span.stop)), depth.stop]
    for start, stop in zip(edges[::2], edges[1::2], strict=True):
        if gap := range(max(start, depth.start), min(stop, depth.stop)):
            yield gap
