"""A product of which one factor is a CSR matrix."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from dcgemm.algorithms.product.folds import Fold
from dcgemm.algorithms.product.operation import clear_of_operands, contents_of
from dcgemm.algorithms.product.plan.assignment import Share
from dcgemm.algorithms.product.statement import Product
from dcgemm.algorithms.sparse.operation import SparseOperation
from dcgemm.algorithms.sparse.product_plan import SparseProblem, SparseProductPlan, plan_sparse_product
from dcgemm.algorithms.sparse.product_tasks import SparseJob
from dcgemm.core.arrays import Array, DType
from dcgemm.core.layout import Layout
from dcgemm.core.options import Options
from dcgemm.core.region import Region, Shape, cells, cut
from dcgemm.errors import InputTypeError, InputValueError
from dcgemm.io.formats.array import ArraySource
from dcgemm.io.formats.csr import Csr
from dcgemm.io.operand import Operand
from dcgemm.io.outputs.protocol import Output, Run
from dcgemm.io.sink import AxesSink, Partial, Sink
from dcgemm.io.source import Source
from dcgemm.io.views.base import AxesView, viewed, viewed_region
from dcgemm.runtime.dask.survey import WorkerInfo, resources_of
from dcgemm.runtime.executor import Executor
from dcgemm.runtime.operation import LookForGpus


def has_sparse_factor(product: Product) -> bool:
    """That is read."""
    return any(isinstance(factor.stored, Csr) for factor in product.factors)


class SparseMultiplication(SparseOperation[SparseProductPlan]):
    """Dense × sparse, the transpose of sparse × dense, is the same work on a view of the result."""

    def __init__(self, product: Product, output: Output, options: Options) -> None:
        on_left = isinstance(product.a.stored, Csr)
        sparse, self._dense = (product.a, product.b) if on_left else (product.b, product.a)
        assert isinstance(sparse.stored, Csr)
        if isinstance(self._dense.stored, Csr):
            raise InputTypeError("a and b are both sparse, and one of them must be dense")
        if options.verify:
            raise InputValueError(f"verify checks dense products only, and {sparse.name} is sparse")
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

    def choose(self, offers: Sequence[WorkerInfo], look_for_gpus: LookForGpus | None) -> SparseProductPlan:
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
        plan = plan_sparse_product(problem, resources_of(self.able(offers), self.options.memory))
        return replace(plan, shape=self.contents.shape, chunks=stored(plan.chunks))

    def compute(self, choice: SparseProductPlan, run: Run, executor: Executor) -> None:
        product, sink = self.product, AxesSink(run.sink, self._out_axes)
        kept = {viewed_region(unit, self._out_axes): sums for unit, sums in run.kept(executor.each).items()}
        left = list(_remainder(choice, sink.layout, kept))
        job = SparseJob(
            product.dtype,
            self.entries(choice),
            self._transposed,
            self._dense.source,
            self._dense.conjugate,
            None if choice.depth else self._at_hand,
            self._addend,
            sink,
            product.alpha,
            product.beta,
            choice.strip,
            choice.depth,
            choice.grain,
        )
        stores: tuple[Source | Sink, ...] = (*(operand.stored for operand in product.read), sink)
        with self.working(choice, executor, stores, "product", choice.blocks - len(left)) as work:
            work("multiply", job.multiply, (task for task in left if isinstance(task, Share)))
            work("fold", job.fold, (task for task in left if isinstance(task, Fold)))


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
