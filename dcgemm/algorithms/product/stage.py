"""The stage that computes a planned product."""

from collections import Counter

from dcgemm.algorithms.product.folds import Fold, Folds
from dcgemm.algorithms.product.graph import ProductBuilder
from dcgemm.algorithms.product.plan.planner import ProductPlan
from dcgemm.algorithms.product.plan.remainder import Remainder
from dcgemm.algorithms.product.spec import ProductSpec
from dcgemm.algorithms.product.sums import fold_partials
from dcgemm.core.region import index, within
from dcgemm.io.context import IOContext
from dcgemm.runtime.plan import Share
from dcgemm.runtime.stage import Receipt, Stage
from dcgemm.runtime.workers.chunk_cache import affinity_of


class ProductStage(Stage[Share | Fold]):
    """Its work is the shares that earlier runs have left, and the folds of their partial sums."""

    spec: ProductSpec

    def __init__(
        self, plan: ProductPlan, spec: ProductSpec, remainder: Remainder, builder: type[ProductBuilder]
    ) -> None:
        super().__init__("multiply", spec, plan.needs, remainder.shares(), planned=True)
        self._plan, self._builder, self._folds = plan, builder, Folds(plan.problem.depth)
        self.affinity = affinity_of(spec.factors[0].source) if spec.factors else None
        for share in remainder.stored():
            self._follow_up(share, IOContext())

    def builder(self, local: bool) -> ProductBuilder:
        return self._builder(self._plan, self.spec, local)

    def share_of(self, work: Share | Fold) -> Share | None:
        return work if isinstance(work, Share) else None

    def receive(self, work: Share | Fold, receipt: Receipt) -> Counter[str]:
        context = IOContext(counts=receipt.counts)
        for region, partial, values in receipt.value or ():
            for unit, target in self.spec.sink.filling(region, partial, context):
                target[...] = values[index(within(unit, region))]
        return context.counts

    def finish(self, work: Share | Fold) -> Counter[str]:
        context = IOContext(counts=super().finish(work))
        self._follow_up(work, context)
        return context.counts

    def _follow_up(self, work: Share | Fold, context: IOContext) -> None:
        """Fold a patch's partial sums as soon as some can be."""
        if isinstance(work, Share):
            fold = self._folds.after_share(work.patch, work.depth)
        else:
            self.spec.sink.discard(list(self._plan.combine_regions(work.patch)), work.partials)
            fold = self._folds.after_fold(work)
        if fold and self._plan.out.resident:  # partial sums in the caller's memory are not sent out again
            for region in self._plan.combine_regions(fold.patch):
                fold_partials(self.spec.sink, region, fold.partials, fold.into, context, self.spec.sum_type)
            self._follow_up(fold, context)
        elif fold:
            self._urgent.append(fold)
