"""What every product does on the path of `lifecycle.py`."""

from collections.abc import Sequence

from dcgemm.algorithms.product.context import Factor, ProductContext
from dcgemm.algorithms.product.plan.remainder import Remainder
from dcgemm.algorithms.product.planning import Planned, plan_product, warn_of_rereading
from dcgemm.algorithms.product.statement import Product
from dcgemm.algorithms.verify.verdict import REDUCED_IS_UNCHECKED, Verdict, verify_product
from dcgemm.api.result import Result
from dcgemm.core.options import Options
from dcgemm.core.region import shape_of, whole
from dcgemm.errors import InputValueError
from dcgemm.io.labels import MATRIX_AXES, coordinates, name_axes
from dcgemm.io.outputs.destination import in_place, refuse_overlap
from dcgemm.io.outputs.protocol import Contents, Output, Run
from dcgemm.io.sink import AxesSink
from dcgemm.io.source import Source
from dcgemm.io.views.base import viewed_region
from dcgemm.runtime.dask.survey import WorkerInfo
from dcgemm.runtime.events import Resumed
from dcgemm.runtime.executor import Executor
from dcgemm.runtime.operation import LookForGpus, Operation
from dcgemm.runtime.progress import progress_bar
from dcgemm.runtime.report import Tally


def run_product(product: Product, output: Output, options: Options, tally: Tally) -> Result:
    return Multiplication(product, output, options).run(tally)


class Multiplication(Operation[Planned]):
    def __init__(self, product: Product, output: Output, options: Options) -> None:
        output = clear_of_operands(product, output, options)
        parameters = product.parameters | {"dtype": product.dtype.name, "method": options.method}
        if options.precision == "fast":
            parameters["precision"] = "fast"
        if product.reduction and options.verify:
            raise InputValueError(REDUCED_IS_UNCHECKED)
        contents = contents_of(product, output, options)
        super().__init__(product.inputs, product.read, parameters, contents, output, options)
        self.product = product

    def choose(self, offers: Sequence[WorkerInfo], look_for_gpus: LookForGpus | None) -> Planned:
        return plan_product(self.product, self.output, self.contents, offers, self.options, look_for_gpus)

    def compute(self, choice: Planned, run: Run, executor: Executor) -> None:
        product, plan, all_of_k = self.product, choice.plan, range(self.product.depth)
        warn_of_rereading(plan)
        columns = product.reduction.columns if product.reduction else lambda region: region
        kept = {
            columns(viewed_region(unit, product.out_axes)): tuple(span or all_of_k for span in partials)
            for unit, partials in run.kept(executor.each).items()
        }
        remainder = Remainder(plan, kept)
        executor.emit(Resumed(float(remainder.share_done), remainder.flops_done, remainder.kept))
        job = ProductContext(
            product.dtype,
            choice.backend,
            tuple(Factor(*factor.for_pads) for factor in product.factors),
            Factor(product.addend.source) if product.addend else None,
            AxesSink(run.sink, product.out_axes),
            abs(product.alpha) ** 2 if product.reduction else product.alpha,
            product.beta,
            product.uplo,
            product.reduction,
        )
        with progress_bar(plan.problem.flops, remainder.flops_done, executor.options.progress) as bar:
            executor.listeners.append(bar)
            executor.run(choice.phase(plan, job, remainder.shares(), remainder.stored(), executor.emit))
            executor.listeners.remove(bar)

    def verify(self, choice: Planned | None, result: Source, executor: Executor) -> Verdict:
        held, on_gpu = (choice.plan.held, choice.plan.device == "cuda") if choice else (0, False)
        return verify_product(self.product, result, executor, held=held, on_gpu=on_gpu)


def clear_of_operands(product: Product, output: Output, options: Options) -> Output:
    others = product.inputs
    if product.c and not product.c.steps and output.location and product.c.place == str(output.location):
        output, others = in_place(output, bool(product.beta), options), [product.a, product.b]
    refuse_overlap(output.location, [(operand.name, place) for operand in others for place in operand.places])
    return output


def contents_of(product: Product, output: Output, options: Options) -> Contents:
    unnamed = (*(f"batch_{axis}" for axis in range(len(product.shape) - 2)), *MATRIX_AXES)
    labels = product.stored(product.labels)
    dims = name_axes(labels, [output.axis_prefix + name for name in product.stored(unnamed)], options.dims)
    shape, dtype = product.shape, product.dtype
    if reduction := product.reduction:
        shape, dtype = shape_of(reduction.groups(whole(shape))), reduction.result_type(dtype)
    return Contents(product.stored(shape), dtype, dims, coordinates(labels, dims), depth=product.depth)
