"""The phase that computes a planned product."""

import math
from collections.abc import Iterable

from dcgemm.algorithms.product.combine import fold_partials
from dcgemm.algorithms.product.context import ProductContext
from dcgemm.algorithms.product.folds import Fold, Folds
from dcgemm.algorithms.product.graph import GraphBuilder
from dcgemm.algorithms.product.plan.assignment import Share
from dcgemm.algorithms.product.plan.memory import PRODUCTS_QUEUED, STEPS_IN_FLIGHT, chains
from dcgemm.algorithms.product.plan.planner import ProductPlan
from dcgemm.core.region import index, within
from dcgemm.io.context import IOContext
from dcgemm.runtime.chunk_cache import homes_of
from dcgemm.runtime.events import Counted, Listener
from dcgemm.runtime.stage import Needs, Receipt, Stage


class Multiplying(Stage[Share | Fold]):
    """`stored` are the shares whose partial sums an earlier run has left."""

    job: ProductContext

    def __init__(
        self,
        plan: ProductPlan,
        job: ProductContext,
        shares: Iterable[Share],
        stored: Iterable[Share],
        emit: Listener,
    ) -> None:
        super().__init__(job, self._needs_of(plan, job), iter(shares))
        self._plan, self._emit, self._folds = plan, emit, Folds(plan.problem.depth)
        self.homes = homes_of(job.factors[0].source) if job.factors else None
        for share in stored:
            self._follow_up(share)

    def _needs_of(self, plan: ProductPlan, job: ProductContext) -> Needs:
        gpu = getattr(job.backend, "gpu", None)
        contexts = {"pad": plan.tiling.readers, "combine": plan.tiling.writers}
        return Needs(
            plan.memory,
            contexts | ({"product": PRODUCTS_QUEUED} if gpu else {}),
            in_hand=2 * STEPS_IN_FLIGHT,
            products=STEPS_IN_FLIGHT * chains(plan.tiling),
            # Dask asks for no more threads than tasks.
            demand=math.ceil(2 * plan.cost.work) + plan.cost.shares if plan.resources.remote else 0,
            gpu=gpu,
            space=job.backend.space,
        )

    def builder(self, local: bool) -> GraphBuilder:
        return GraphBuilder(self._plan, self.job, local)

    def receive(self, work: Share | Fold, receipt: Receipt) -> None:
        context = IOContext(counts=receipt.counts)
        for region, partial, values in receipt.value or ():
            for unit, target in self.job.sink.filling(region, partial, context):
                target[...] = values[index(within(unit, region))]
        self._emit(Counted(context.counts))

    def finish(self, work: Share | Fold) -> None:
        super().finish(work)
        self._follow_up(work)

    def _follow_up(self, work: Share | Fold) -> None:
        if isinstance(work, Share):
            fold = self._folds.after_share(work.patch, work.depth)
        else:
            self.job.sink.discard(list(self._plan.combine_regions(work.patch)), work.partials)
            fold = self._folds.after_fold(work)
        if fold and self._plan.out.resident:
            self._fold_here(fold)
        elif fold:
            self._urgent.append(fold)

    def _fold_here(self, fold: Fold) -> None:
        """Partial sums in the caller's memory are not sent out again."""
        context = IOContext()
        for region in self._plan.combine_regions(fold.patch):
            fold_partials(self.job.sink, region, fold.partials, fold.into, context)
        self._emit(Counted(context.counts))
        self._follow_up(fold)
