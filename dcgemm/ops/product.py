"""What every product does on the path of `lifecycle.py`."""

from collections.abc import Sequence

from dcgemm.errors import InputValueError
from dcgemm.ops.labels import MATRIX_AXES, coordinates, name_axes
from dcgemm.ops.lifecycle import LookForGpus, Operation
from dcgemm.ops.planning import Planned, plan_product, warn_of_rereading
from dcgemm.ops.result import Result
from dcgemm.ops.statement import Product
from dcgemm.ops.verdict import REDUCED_IS_UNCHECKED, Verdict, verify_product
from dcgemm.plan.remainder import Remainder
from dcgemm.runtime.events import Resumed
from dcgemm.runtime.executor import Executor
from dcgemm.runtime.job import Job, Operand
from dcgemm.runtime.progress import progress_bar
from dcgemm.runtime.report import Tally
from dcgemm.runtime.survey import Offer
from dcgemm.spec.options import Options
from dcgemm.spec.region import shape_of, whole
from dcgemm.store.destination import in_place, refuse_overlap
from dcgemm.store.output import Contents, Output, Run
from dcgemm.store.sink import AxesSink
from dcgemm.store.source import Source, viewed_region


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

    def choose(self, offers: Sequence[Offer], look_for_gpus: LookForGpus | None) -> Planned:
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
        job = Job(
            product.dtype,
            choice.backend,
            tuple(Operand(*factor.for_pads) for factor in product.factors),
            Operand(product.addend.source) if product.addend else None,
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
