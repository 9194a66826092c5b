"""The dense product as an operation: chooses its device and back end, plans it, and runs its stage."""

import contextlib
import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

from dask.utils import format_bytes

from dcgemm.algorithms.product.graph import ProductBuilder
from dcgemm.algorithms.product.hemv import HemvBuilder
from dcgemm.algorithms.product.plan.hemv import HemvPlan, plan_hemv
from dcgemm.algorithms.product.plan.planner import ProductPlan, plan_product
from dcgemm.algorithms.product.plan.remainder import Remainder
from dcgemm.algorithms.product.plan.traffic import least_read
from dcgemm.algorithms.product.spec import Factor, ProductSpec
from dcgemm.algorithms.product.stage import ProductStage
from dcgemm.algorithms.product.statement import Product
from dcgemm.algorithms.verify.check import ProductCheck
from dcgemm.backends.protocol import Hemv
from dcgemm.backends.registry import offers
from dcgemm.core.layout import Layout
from dcgemm.core.options import Options
from dcgemm.core.region import Shape
from dcgemm.core.resources import Resources
from dcgemm.errors import InputValueError, OverBudgetError
from dcgemm.io.labels import MATRIX_AXES, coordinates, name_axes
from dcgemm.io.outputs.destination import in_place, refuse_overlap
from dcgemm.io.outputs.protocol import Contents, Output, Run
from dcgemm.io.sink import AxesSink
from dcgemm.io.source import Source
from dcgemm.io.views.base import viewed_region
from dcgemm.runtime.executor import Executor
from dcgemm.runtime.operation import Operation, Verification
from dcgemm.runtime.reporting.events import Resumed
from dcgemm.runtime.workers.info import WorkerInfo, Workers

# Seconds on the cores. Waking a GPU takes a second or two, and measuring the cores a thirtieth.
_WORTH_ASKING = 0.25
_CLEAR_GAIN = 1.1
_SERIES_IS_UNCHECKED = (
    "verify checks only what is linear in its operands, which a series is not. Leave it out"
)


class Multiplication(Operation[ProductPlan]):
    def __init__(self, product: Product, output: Output, options: Options) -> None:
        output = clear_of_operands(product, output, options)
        parameters = product.parameters | {"dtype": product.dtype.name, "method": options.method}
        if options.precision == "fast":
            parameters["precision"] = "fast"
        super().__init__(
            product.inputs, product.read, parameters, contents_of(product, output, options), output, options
        )
        self.product = product
        self.unverifiable = _SERIES_IS_UNCHECKED if product.expansions else product.epilogue.unverifiable

    def plan(self, workers: Workers) -> ProductPlan:
        """Plan for the device that the options name, or for the faster by the cost model."""
        device = self.options.device if workers.ask else "cpu"
        if device == "cuda":
            return self._plan_on_gpus(workers.with_gpus())
        best = self._plan_on("cpu", workers.infos, workers.resources)
        if best.cost.seconds() <= _WORTH_ASKING:
            return best
        if device == "auto":
            with contextlib.suppress(InputValueError):  # there is none, or a budget is too small for it
                other = self._plan_on_gpus(workers.with_gpus())
                if other.seconds * _CLEAR_GAIN < best.seconds:
                    return other
        return replace(best, speed=workers.speed())

    def compute(self, plan: ProductPlan, run: Run, executor: Executor) -> None:
        product, all_of_k = self.product, range(self.product.depth)
        _warn_of_rereading(plan)
        kept = {
            product.epilogue.product_region(viewed_region(unit, product.out_axes)): tuple(
                k or all_of_k for k in sums
            )
            for unit, sums in run.kept(executor.map).items()
        }
        remainder = Remainder(plan, kept)
        executor.emit(Resumed(float(remainder.share_done), remainder.flops_done, remainder.kept))
        spec = ProductSpec(
            self.contents.dtype,
            plan.backend,
            tuple(Factor(*factor.for_pads) for factor in product.factors),
            Factor(product.addend.source) if product.addend else None,
            AxesSink(run.sink, product.out_axes),
            product.alpha,
            product.beta,
            product.structure,
            product.sum_type,
        )
        executor.run(
            ProductStage(plan, spec, remainder, HemvBuilder if isinstance(plan, HemvPlan) else ProductBuilder)
        )

    def verification(self, plan: ProductPlan | None, result: Source) -> Verification:
        device, held = (plan.device, plan.held) if plan else (None, 0)
        return ProductCheck(self.product, result, self.options, device, held)

    def _plan_on_gpus(self, workers: Workers) -> ProductPlan:
        """Plan for the workers that have a GPU. The others stay idle."""
        if not (able := [info for info in workers.infos if info.gpu]):
            first = workers.infos[0]
            raise InputValueError(
                f'device="cuda", but no worker has a usable GPU. In {first.name}, {first.no_gpu}'
            )
        return self._plan_on("cuda", able, workers.gpu_resources)

    def _plan_on(self, device: str, infos: Sequence[WorkerInfo], resources: Resources) -> ProductPlan:
        """Plan with each back end that the registry offers, and take the quickest."""
        product, problem, request = self.product, self.product.problem, self.product.request(self.options)
        held, hardware = self.held_bytes(resources), [info.hardware for info in infos]
        request = replace(request, streamed=product.streamed(resources.remote))
        plans: list[ProductPlan] = []
        if product.factors and (triangle := product.triangle):
            for backend, needed in offers(replace(request, triangle=triangle), device, hardware):
                if one_pass := plan_hemv(
                    problem, triangle, self._out, cast(Hemv[Any, Any], backend), resources, held
                ):
                    plans.append(replace(one_pass, hardware=needed))
        refusals = []
        for backend, needed in () if plans else offers(request, device, hardware):
            try:
                plan = plan_product(problem, self._out, backend, resources, held)
                plans.append(replace(plan, hardware=needed))
            except OverBudgetError as error:  # another back end may need less
                refusals.append(error)
        if not plans:
            raise min(refusals, key=lambda error: error.least)
        # The first is the ordinary kernel, which takes less memory and never falls back, so it wins a tie.
        best = min(plans, key=lambda plan: plan.cost.seconds() * (1 if plan is plans[0] else _CLEAR_GAIN))
        return replace(best, chunks=product.stored(best.chunks))

    def _out(self, chunks: Shape) -> Layout:
        return self.output.layout(self.contents, self.product.stored(chunks)).viewed(self.product.out_axes)


def clear_of_operands(product: Product, output: Output, options: Options) -> Output:
    """Refuse an output that overlaps an operand, unless it is `c` itself: that is an update in place."""
    others = product.inputs
    if product.c and not product.c.steps and output.location and product.c.place == str(output.location):
        output, others = in_place(output, bool(product.beta), options), [product.a, product.b]
    refuse_overlap(output.location, [(operand.name, place) for operand in others for place in operand.places])
    return output


def contents_of(product: Product, output: Output, options: Options) -> Contents:
    unnamed = (*(f"batch_{axis}" for axis in range(len(product.shape) - 2)), *MATRIX_AXES)
    labels = product.stored(product.labels)
    dims = name_axes(labels, [output.axis_prefix + name for name in product.stored(unnamed)], options.dims)
    shape, dtype = product.epilogue.result(product.shape, product.dtype)
    found = coordinates(labels, dims)
    return Contents(
        product.stored(shape),
        dtype,
        dims,
        found,
        depth=product.depth,
        units=product.units,
        sum_type=product.sum_type,
    )


def _warn_of_rereading(plan: ProductPlan) -> None:
    read, least = plan.cost.bytes_read, least_read(plan.problem, plan.resources.buffer_memory)
    if read > max(8 * least, 16 << 30):
        logging.getLogger("dcgemm").warning(
            f"This product will decode {format_bytes(read)}, {read // least} times what it must, because its "
            "operands' chunks do not suit its budget. Squarer chunks or more memory would make it faster"
        )
