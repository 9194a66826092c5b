"""States what must hold of a product's result, and checks it."""

import secrets
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from dcgemm.algorithms.product.problem import Problem
from dcgemm.algorithms.product.statement import Product
from dcgemm.algorithms.verify.plan import WIDTHS, plan_check
from dcgemm.algorithms.verify.sketch import Claim, Matrix
from dcgemm.algorithms.verify.tasks import Findings, examine
from dcgemm.algorithms.verify.tolerance import Tolerance
from dcgemm.backends.registry import loosest_accuracy
from dcgemm.core.options import Options
from dcgemm.core.region import index
from dcgemm.io.source import Source
from dcgemm.io.views.base import AxesView
from dcgemm.runtime.executor import Executor
from dcgemm.runtime.reporting.events import CheckBegan, Verified
from dcgemm.runtime.reporting.verdict import Verdict
from dcgemm.runtime.workers.info import Workers


@dataclass(frozen=True)
class ProductCheck:
    """The verification of `result`, which has its stored shape."""

    product: Product
    result: Source
    options: Options
    device: str | None = None  # that computed it, if that is known
    held: int = 0  # bytes of the budget that are taken already

    def plan(self, workers: Workers) -> int:
        nbytes = 0
        for claim, problem in self._claims() if all(self.product.shape) else ():
            resources, result = workers.able_to_use(claim.resident).resources, claim.result.source.layout
            nbytes += 2 * plan_check(problem, result, problem.shape, resources, self.held, WIDTHS).bytes_read
        return nbytes

    def run(self, executor: Executor) -> Verdict:
        executor.emit(CheckBegan(self.plan(executor.workers)))
        found = Findings()
        for claim, problem in self._claims():
            found.add(examine(claim, problem, executor, self.held))
        bad = tuple(self.product.stored(index(box)) for box in found.bad)
        verdict = Verdict(not found.bad, found.error, found.floor, bad)
        executor.emit(Verified(verdict.ok, str(verdict)))
        return verdict

    def _claims(self) -> Iterator[tuple[Claim, Problem]]:
        product, tolerance, seed = self.product, self._tolerance(), secrets.randbits(128)
        *batch, free, depth = range(len(product.shape))
        a = Matrix(product.a.source, product.a.conjugate)
        b = Matrix(AxesView(product.b.source, (*batch, depth, free)), product.b.conjugate)
        for view, with_product in product.structure.statements(
            np.result_type(product.dtype, self.result.dtype)
        ):
            factors = (a, b) if with_product and product.depth else ()
            addend = Matrix(view(product.addend.source)) if product.addend else None
            result = Matrix(view(AxesView(self.result, product.out_axes)))
            problem = replace(
                product.problem,
                depth=product.depth * with_product,
                c=addend.source.layout if addend else None,
            )
            yield Claim(factors, addend, result, product.alpha, product.beta, tolerance, seed), problem

    def _tolerance(self) -> Tolerance:
        product, options = self.product, self.options
        device = self.device or ("cuda" if options.device == "cuda" or options.precision == "fast" else "cpu")
        accuracy = loosest_accuracy(product.request(options), device)
        tolerance = Tolerance.of(
            product.dtype, self.result.dtype, product.depth, product.alpha, accuracy.term_error
        )
        if accuracy.one_chain:
            return replace(tolerance, drift=product.depth / 2 * float(np.finfo(product.dtype).eps))
        return tolerance
