"""Deals out the work in shares, so that all workers finish together."""

import heapq
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from dcgemm.algorithms.product.plan.tiling import Tiling
from dcgemm.core.region import Region, Shape, size_of, whole
from dcgemm.runtime.plan import Share


@dataclass(frozen=True)
class Assignment:
    """When a share is expected to run, in fractions of the time that a perfect balance would take."""

    share: Share
    worker: int
    start: float
    stop: float


def assign(
    shape: Shape,
    depth: int,
    tiling: Tiling,
    share_steps: int,
    slots: Sequence[int],
    computed: Callable[[Region], int] = size_of,
) -> Iterator[Assignment]:
    """Give each patch to the worker that is free first, and cut it along K where it would overrun.

    The cut shares out the last wave by work instead of by patches, as Stream-K does. The run hands shares
    out in this order to whoever is really free, so the result does not depend on who that is.
    `computed` counts the elements of a region that take work.
    """
    fair = computed(whole(shape)) * max(depth, 1) / sum(slots)
    free = [(0.0, worker) for worker in range(len(slots))]
    for patch in filter(computed, tiling.patches(shape)):
        done = 0
        while True:
            start, worker = free[0]
            pace = computed(patch) / slots[worker] / fair
            length = share_steps * tiling.step_depth
            if len(slots) > 1:
                grains = math.ceil((1 - start) / (pace * tiling.grain) - 1e-6)
                length = min(length, max(grains, 1) * tiling.grain)
            span = range(depth)[done : done + length]
            stop = start + pace * max(len(span), 1)
            heapq.heapreplace(free, (stop, worker))
            yield Assignment(Share(patch, span), worker, start, stop)
            if (done := span.stop) == depth:
                break
