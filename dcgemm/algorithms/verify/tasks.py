"""Checks a result on the workers, patch by patch."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from dcgemm.algorithms.product.problem import Problem
from dcgemm.algorithms.verify.boxes import cover, fewer
from dcgemm.algorithms.verify.plan import WIDTHS, Scheme, plan_check
from dcgemm.algorithms.verify.probes import placed
from dcgemm.algorithms.verify.sketch import Claim, Sketcher
from dcgemm.algorithms.verify.tolerance import Scales, judge
from dcgemm.core.arrays import Array
from dcgemm.core.region import Region, cells, shape_of, size_of, whole
from dcgemm.io.context import IOContext
from dcgemm.io.tasks import MapTasks
from dcgemm.runtime.executor import Executor


@dataclass
class Findings:
    error: float = 0
    floor: float = 0
    bad: list[Region] = field(default_factory=list)
    doubtful: list[Region] = field(default_factory=list)

    def add(self, other: "Findings") -> None:
        self.error, self.floor = max(self.error, other.error), max(self.floor, other.floor)
        self.bad, self.doubtful = fewer(self.bad + other.bad), fewer(self.doubtful + other.doubtful)


def examine(claim: Claim, problem: Problem, executor: Executor, held: int) -> Findings:
    """Check a claim. `held` bytes of the budget are taken already."""
    resources = executor.workers.able_to_use(claim.resident).resources
    findings = Findings()

    def check(box: Region, widths: tuple[int, ...]) -> None:
        scheme = plan_check(problem, claim.result.source.layout, shape_of(box), resources, held, widths)
        patches = (placed(cell, box) for cell in cells(whole(shape_of(box)), scheme.extents[:-1]))
        if scheme.shares == 1:
            executor.map(_tasks(claim, scheme, _both_passes, ((patch, 0) for patch in patches), findings.add))
        else:
            for patch in patches:
                findings.add(_check_in_shares(claim, scheme, patch, executor))

    if size_of(everything := whole(problem.shape)):
        check(everything, WIDTHS)
    # A probe cannot skip one element. Groups of one column can, at the cost of computing them all again.
    for box in list(findings.doubtful):
        check(box, (1,))
    return findings


def _tasks(
    claim: Claim,
    scheme: Scheme,
    work: Callable[[Sketcher], Any],
    shares: Iterable[tuple[Region, int]],
    deliver: Callable[[Any], None],
) -> MapTasks[tuple[Region, int], Any]:
    """Describe one task for each share of a patch."""
    stores, function = [operand.source for operand in claim.operands], partial(_sketch, claim, scheme, work)
    return MapTasks("verify", function, shares, stores, scheme.scratch, lambda _, value: deliver(value))


def _sketch(
    claim: Claim,
    scheme: Scheme,
    work: Callable[[Sketcher], Any],
    share: tuple[Region, int],
    context: IOContext,
) -> Any:
    return work(Sketcher(claim, scheme, *share, context))


def _both_passes(sketcher: Sketcher) -> Findings:
    scales = sketcher.weigh()
    return _findings(sketcher.claim, sketcher.scheme, sketcher.patch, scales, sketcher.sketch(scales))


def _check_in_shares(claim: Claim, scheme: Scheme, patch: Region, executor: Executor) -> Findings:
    def summed(work: Callable[[Sketcher], Sequence[Array]]) -> list[Array]:
        totals: list[Array] = []

        @np.errstate(all="ignore")
        def add(terms: Sequence[Array]) -> None:
            totals[:] = totals or map(np.zeros_like, terms)
            for total, term in zip(totals, terms, strict=True):
                total += term

        executor.map(_tasks(claim, scheme, work, ((patch, share) for share in range(scheme.shares)), add))
        return totals

    scales = Scales(*summed(Sketcher.weigh))
    (sketch,) = summed(partial(_second_pass, scales))
    return _findings(claim, scheme, patch, scales, sketch)


def _second_pass(scales: Scales, sketcher: Sketcher) -> list[Array]:
    return [sketcher.sketch(scales)]


@np.errstate(all="ignore")
def _findings(claim: Claim, scheme: Scheme, patch: Region, scales: Scales, sketch: Array) -> Findings:
    def boxes(marked: Array) -> list[Region]:
        found = ((*box[:-1], range(box[-1].start * width, box[-1].stop * width)) for box in cover(marked))
        return [placed(box, patch) for box in found]

    width = scheme.width
    judgement = judge(sketch, scales, width, claim.tolerance)
    return Findings(judgement.error, judgement.floor, boxes(judgement.bad), boxes(judgement.doubtful))
