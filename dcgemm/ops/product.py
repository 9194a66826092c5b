"""The path that every product takes: look at the output, plan, compute what is left, check it, seal it."""

from dataclasses import replace
from functools import partial

from dcgemm.errors import ComputeError
from dcgemm.ops.labels import MATRIX_AXES, coordinates, name_axes
from dcgemm.ops.operands import open_input
from dcgemm.ops.planning import Planned, plan_product, warn_of_rereading
from dcgemm.ops.result import Result
from dcgemm.ops.session import executor_for, look_for_gpus, staged
from dcgemm.ops.statement import Product
from dcgemm.ops.verdict import verify_product
from dcgemm.ops.witness import Witness
from dcgemm.plan.remainder import Remainder
from dcgemm.runtime.events import Resumed
from dcgemm.runtime.executor import Executor
from dcgemm.runtime.job import Job, Operand
from dcgemm.runtime.multiplying import Multiplying
from dcgemm.runtime.progress import progress_bar
from dcgemm.runtime.report import Tally
from dcgemm.runtime.survey import own_offer
from dcgemm.spec.limits import check_chunks, check_shape
from dcgemm.spec.options import Options
from dcgemm.spec.region import Region, Shape
from dcgemm.store.destination import in_place, refuse_overlap
from dcgemm.store.metadata import Json
from dcgemm.store.output import Contents, Output, Run
from dcgemm.store.sink import AxesSink
from dcgemm.store.source import Source, viewed_region


def run_product(product: Product, output: Output, options: Options, tally: Tally) -> Result:
    output = _clear_of_operands(product, output, options)
    _check_limits(product)
    parameters = {"dtype": product.dtype.name, "method": options.method, "missing": options.missing}
    named = {"run_id": options.run_id} if options.run_id else {}
    if options.precision == "fast":
        parameters["precision"] = "fast"
    witness = Witness(product.inputs, product.read, product.parameters | parameters | named)
    contents = _contents(product, output, options, witness)

    finished, verification = output.check(contents), None
    if finished is None:
        with executor_for(product.read, options) as executor:
            look = partial(look_for_gpus, executor)
            planned = plan_product(product, output, contents, executor.offers, options, look)
            if not options.dry_run:
                executor.listeners.append(tally)
                verification = _produce(product, output, contents, planned, witness, executor)
    else:  # which needs no workers
        planned = plan_product(product, output, contents, [own_offer(options.threads)], options)
        tally(Resumed(1, planned.plan.problem.flops))
        verification = finished.get("verification")
        if options.verify and not verification and not options.dry_run and finished.get("into") != "c":
            verification = _verify_finished(product, output, options)

    if options.dry_run:
        return Result(None, None, planned.plan, contents.dims, contents.coordinates)
    unguarded = tuple(operand.name for operand in product.read if operand.stored.unguarded)
    report = tally.report(planned.plan, unguarded, verification)
    return Result(output.array(), report, planned.plan, contents.dims, contents.coordinates)


def _produce(
    product: Product,
    output: Output,
    contents: Contents,
    planned: Planned,
    witness: Witness,
    executor: Executor,
) -> Json | None:
    """Returns the verdict, if there was a verification."""
    warn_of_rereading(planned.plan)
    verification = None
    witness.call()  # before anything is read
    contents = replace(contents, sums=planned.plan.sums)
    with staged(product.read, executor), output.writing(contents, planned.chunks) as run:
        if run.computed:
            executor.emit(Resumed(1, planned.plan.problem.flops))
        else:
            _compute(product, planned, run, executor)
            verdict = None
            if executor.options.verify:
                held, on_gpu = planned.plan.held, planned.plan.device == "cuda"
                verdict = verify_product(product, run.result(), executor, held=held, on_gpu=on_gpu)
            witness.confirm(run, contents.shape)
            if verdict is not None and not verdict.ok:
                run.forget([_region(block, contents.shape) for block in verdict.bad_blocks])
                raise ComputeError(f"the result was not finished, as it failed its check. {verdict}")
            verification = None if verdict is None else verdict.to_dict()
        return run.seal(executor.each, verification)


def _compute(product: Product, planned: Planned, run: Run, executor: Executor) -> None:
    plan, all_of_k = planned.plan, range(product.depth)
    kept = {
        viewed_region(unit, product.out_axes): tuple(span or all_of_k for span in partials)
        for unit, partials in run.kept(executor.each).items()
    }
    remainder = Remainder(plan, kept)
    executor.emit(Resumed(remainder.share_done, remainder.flops_done))
    job = Job(
        product.dtype,
        planned.backend,
        tuple(Operand(factor.source, factor.conjugate) for factor in product.factors),
        Operand(product.addend.source) if product.addend else None,
        AxesSink(run.sink, product.out_axes),
        product.alpha,
        product.beta,
        product.uplo,
    )
    with progress_bar(plan.problem.flops, remainder.flops_done, executor.options.progress) as bar:
        executor.listeners.append(bar)
        executor.run(Multiplying(plan, job, remainder.shares(), remainder.stored(), executor.emit))
        executor.listeners.remove(bar)


def _verify_finished(product: Product, output: Output, options: Options) -> Json:
    result: Source = open_input("out", output.array(), options, None).stored
    with executor_for(product.read, options) as executor:
        verdict = verify_product(product, result, executor)
    if not verdict.ok:
        raise ComputeError(f"the finished result fails its check. {verdict}")
    return verdict.to_dict()


def _region(block: tuple[slice, ...], shape: Shape) -> Region:
    return tuple(range(length)[part] for length, part in zip(shape, block, strict=True))


def _clear_of_operands(product: Product, output: Output, options: Options) -> Output:
    others = product.inputs
    if product.c and output.location and product.c.place == str(output.location):
        output, others = in_place(output, bool(product.beta), options), [product.a, product.b]
    refuse_overlap(output.location, [(operand.name, place) for operand in others for place in operand.places])
    return output


def _check_limits(product: Product) -> None:
    for operand in product.read:
        check_shape(operand.name, operand.shape)
        check_chunks(operand.name, operand.stored.layout)
    check_shape("the result", product.stored(product.shape))


def _contents(product: Product, output: Output, options: Options, witness: Witness) -> Contents:
    unnamed = (*(f"batch_{axis}" for axis in range(len(product.shape) - 2)), *MATRIX_AXES)
    labels = product.stored(product.labels)
    dims = name_axes(labels, [output.axis_prefix + name for name in product.stored(unnamed)], options.dims)
    shape = product.stored(product.shape)
    return Contents(shape, product.dtype, dims, coordinates(labels, dims), witness.call, product.depth)
