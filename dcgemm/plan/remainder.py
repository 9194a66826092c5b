"""What is left of a plan, given what earlier runs have stored. They may have followed any other plan."""

import functools
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from dcgemm.plan.assignment import Share
from dcgemm.plan.planner import Plan
from dcgemm.spec.arrays import flops_per_term
from dcgemm.spec.region import Region, cells, cut, size_of, whole

Covered = tuple[range, ...]
"""The ranges of K for which a sum is stored, apart and in order. All of K is the result."""


@dataclass(frozen=True)
class Remainder:
    plan: Plan
    kept: Mapping[Region, Covered]  # by write unit

    @property
    def flops_done(self) -> int:
        terms = sum(size_of(unit) * len(span) for unit, covered in self.kept.items() for span in covered)
        return flops_per_term(self.plan.problem.dtype) * terms

    @property
    def share_done(self) -> float:
        depth = max(self.plan.problem.depth, 1)
        done = sum(size_of(unit) * max(len(k), 1) for unit, covered in self.kept.items() for k in covered)
        return done and done / (size_of(whole(self.plan.problem.shape)) * depth)

    def stored(self) -> Iterator[Share]:
        """The partial sums that are waiting to be folded."""
        for patch in sorted(self._begun, key=lambda patch: [span.start for span in patch]):
            for box, covered in self._boxes(patch):
                yield from (Share(box, span) for span in covered if len(span) < self.plan.problem.depth)

    def shares(self) -> Iterator[Share]:
        """Under the earlier plan they are cut along K as they were then, and so give the same bits."""
        planned = (turn.share for turn in self.plan.turns())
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
        def patch_of(unit: Region) -> Iterator[range]:
            for span, extent, length in zip(
                unit, self.plan.tiling.patch, self.plan.problem.shape, strict=True
            ):
                start = span.start - span.start % extent
                yield range(start, min(start + extent, length))

        return {tuple(patch_of(unit)) for unit in self.kept}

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
            else:
                yield box, progress(slabs[0])[0]


def _gaps(depth: range, covered: Covered) -> Iterator[range]:
    edges = [0, *(edge for span in covered for edge in (span.start, span.stop)), depth.stop]
    for start, stop in zip(edges[::2], edges[1::2], strict=True):
        if gap := range(max(start, depth.start), min(stop, depth.stop)):
            yield gap
