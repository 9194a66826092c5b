"""A product of which one factor is a CSR matrix."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from dcgemm.algorithms.product.folds import Fold
from dcgemm.algorithms.product.operation import clear_of_operands, contents_of
from dcgemm.algorithms.product.statement import Product
from dcgemm.algorithms.sparse.operation import SparseOperation
from dcgemm.algorithms.sparse.product_plan import SparseProblem, SparseProductPlan, plan_sparse_product
from dcgemm.algorithms.sparse.product_tasks import SparseProduct
from dcgemm.core.arrays import Array, DType
from dcgemm.core.layout import Layout
from dcgemm.core.options import Options
from dcgemm.core.region import Region, Shape, cells, cut
from dcgemm.errors import InputTypeError, InputValueError
from dcgemm.io.formats.array import ArraySource
from dcgemm.io.formats.csr import Csr
from dcgemm.io.operand import Operand
from dcgemm.io.outputs.protocol import Output, Run
from dcgemm.io.sink import AxesSink, Partial
from dcgemm.io.views.base import AxesView, viewed, viewed_region
from dcgemm.runtime.executor import Executor
from dcgemm.runtime.plan import Share
from dcgemm.runtime.workers.info import Workers


def has_sparse_factor(product: Product) -> bool:
    """Say whether a factor that is read is sparse."""
    return any(isinstance(factor.stored, Csr) for factor in product.factors)


class SparseMultiplication(SparseOperation[SparseProductPlan]):
    """Dense × sparse, the transpose of sparse × dense, is the same work on a view of the result."""

    counts_as, reads_to_plan = "product", True

    def __init__(self, product: Product, output: Output, options: Options) -> None:
        on_left = isinstance(product.a.stored, Csr)
        sparse, self._dense = (product.a, product.b) if on_left else (product.b, product.a)
        assert isinstance(sparse.stored, Csr)
        if isinstance(self._dense.stored, Csr):
            raise InputTypeError("a and b are both sparse, and one of them must be dense")
        self.unverifiable = f"verify checks dense products only, and {sparse.name} is sparse"
        if options.device == "cuda":
            raise InputValueError(
                f'device="cuda": {sparse.name} is sparse, and is multiplied on the CPU only'
            )
        self.product, self.matrix, self.conjugate = product, sparse.stored, sparse.conjugate
        self._transposed = sparse.axes[-1] == 0
        *batch, m, n = range(len(product.shape))
        self._order = (*batch, n, m) if on_left else (*batch, m, n)  # the sparse factor's axis last
        self._out_axes = tuple(product.out_axes[axis] for axis in self._order)
        self._addend = AxesView(product.addend.source, self._order) if product.addend else None
        self._at_hand = _as_rows(self._dense, product.dtype)

        output = clear_of_operands(product, output, options)
        contents = replace(contents_of(product, output, options), depth=self.matrix.entries)
        parameters = product.parameters | {"dtype": product.dtype.name}
        super().__init__(product.inputs, product.read, parameters, contents, output, options)

    def plan(self, workers: Workers) -> SparseProductPlan:
        def stored(extents: Shape) -> Shape:
            return self.product.stored(tuple(extents[axis] for axis in self._order))

        def out(chunks: Shape) -> Layout:
            return self.output.layout(self.contents, stored(chunks)).viewed(self._out_axes)

        problem = SparseProblem(
            self.product.dtype,
            tuple(self.product.shape[axis] for axis in self._order),
            self.matrix.layout,
            self.slabs.transposed() if self._transposed else self.slabs,
            self._transposed,
            self._dense.source.layout,
            self._at_hand is not None,
            self._addend.layout if self._addend else None,
            out,
            self.output.held_bytes(self.contents),
        )
        plan = plan_sparse_product(problem, self.able(workers).resources)
        return replace(plan, shape=self.contents.shape, chunks=stored(plan.chunks))

    def compute(self, plan: SparseProductPlan, run: Run, executor: Executor) -> None:
        product, sink = self.product, AxesSink(run.sink, self._out_axes)
        kept = {viewed_region(unit, self._out_axes): sums for unit, sums in run.kept(executor.map).items()}
        left = list(_remainder(plan, sink.layout, kept))
        tasks = SparseProduct(
            product.dtype,
            self.entries(plan),
            self._transposed,
            self._dense.source,
            self._dense.conjugate,
            None if plan.depth else self._at_hand,
            self._addend,
            sink,
            product.alpha,
            product.beta,
            plan.strip,
            plan.depth,
            plan.grain,
        )
        work = self.mapper(plan, executor, [sink], plan.blocks - len(left))
        work("multiply", tasks.multiply, (task for task in left if isinstance(task, Share)))
        work("fold", tasks.fold, (task for task in left if isinstance(task, Fold)))


def _remainder(
    plan: SparseProductPlan, out: Layout, kept: Mapping[Region, tuple[Partial, ...]]
) -> Iterator[Share | Fold]:
    """The tasks that earlier runs have left to do."""

    def has(region: Region, partial: Partial) -> bool:
        return all(partial in kept.get(unit, ()) for unit in cells(region, out.unit))

    for shares in plan.patches(out.shape[:-1]):
        (*panel, band), partials = shares[0].patch, tuple(share.depth for share in shares)
        strips = [strip for rows in cut(band, plan.strip) if not has(strip := (*panel, rows), None)]
        yield from (share for share in shares if not all(has(strip, share.depth) for strip in strips))
        if len(shares) > 1:
            yield from (Fold(strip, partials, None) for strip in strips)


def _as_rows(dense: Operand, dtype: DType) -> Array | None:
    """The factor as (K, width), if it lies in memory just so. A memmap's pages would break the budget."""
    source = dense.source
    if not (isinstance(source, AxesView) and isinstance(source.source, ArraySource)) or source.layout.scratch:
        return None
    rows = np.moveaxis(viewed(np.asarray(source.source.values), source.axes), -1, 0)
    fits = rows.dtype == dtype and rows.flags.c_contiguous and rows.flags.aligned
    needs_conjugate = dense.conjugate and dtype.kind == "c"
    return rows.reshape(len(rows), math.prod(rows.shape[1:])) if fits and not needs_conjugate else None
